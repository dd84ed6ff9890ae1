"""Kills, freezes, requests to stop, full disks and launch mistakes."""

import contextlib
import functools
import json
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dropcast
from harness import LAUNCHER, PROGRAM, Lab, assert_close, call, command, error_of


class LongJob:
    """A job of many short steps, with the results of an unbroken run on two ranks."""

    def __init__(self, lab, model):
        self.lab = lab
        self.model = model
        self.data = lab.array(torch.randn(6000, 12))
        labels = lab.array(torch.randint(5, (6000,)))
        self.options = [
            "--task",
            "classification",
            "--labels",
            labels,
            "--samples",
            600,
            "--batch-size",
            10,
            "--threads",
            1,
        ]
        self.whole = lab.run(model, self.data, *self.options, ranks=2)

    def arguments(self, out, *options):
        return self.lab.arguments(self.model, self.data, *self.options, *options, out=out)

    @contextlib.contextmanager
    def running(self, out, *options, ranks=2):
        """Gives the launcher and its ranks' process ids once the first rows are checkpointed."""
        start = command(*self.arguments(out, "--checkpoint-every", 0, *options), ranks=ranks)
        with subprocess.Popen(
            start, stderr=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True
        ) as launcher:
            try:
                wait_for(lambda: rows_done(out) > 0)
                yield launcher, rank_pids(launcher.pid) or {0: launcher.pid}
            finally:
                launcher.terminate()

    def check_resumes(self, out, ranks=2):
        process = call(*self.arguments(out, "--resume"), ranks=ranks)
        assert process.returncode == 0, process.stderr
        results = dropcast.Results(out)
        assert set(results) == set(self.whole)
        assert_close(results.mean, self.whole.mean)
        assert results.summary["metrics"] == pytest.approx(self.whole.summary["metrics"], abs=1e-5)
        for name in self.whole.summary["files"] if ranks == 2 else ():
            assert (
                name == "report.html"
                or (out / name).read_bytes() == (self.whole.folder / name).read_bytes()
            )
        return results


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def rows_done(out):
    try:
        return json.loads((out / ".partial/checkpoint.json").read_text())["rows_done"]
    except FileNotFoundError:
        return 0


def rank_pids(launcher):
    """The launcher's descendants that are ranks, by rank."""
    pids = {}
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{launcher}/task").glob("*/children"):
            for pid in map(int, children.read_text().split()):
                pids |= rank_pids(pid)
                for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    if entry.startswith((b"OMPI_COMM_WORLD_RANK=", b"PMI_RANK=")):
                        pids[int(entry.split(b"=")[1])] = pid
    return pids


def has_reached(launcher, out, row):
    is_running = len(rank_pids(launcher.pid)) == 2
    return launcher.poll() is not None or (is_running and rows_done(out) > row)


def ended(launcher):
    errors = launcher.communicate(timeout=60)[1]
    return subprocess.CompletedProcess(launcher.args, launcher.returncode, "", errors)


@pytest.fixture(scope="module")
def job(tmp_path_factory, small):
    torch.manual_seed(0)
    return LongJob(Lab(tmp_path_factory.mktemp("long")), small)


@pytest.mark.parametrize("ranks_after", [2, 3])
def test_a_request_to_stop_checkpoints_and_resumes(lab, job, ranks_after):
    out = lab.path()
    with job.running(out) as (launcher, pids):
        os.kill(pids[1], signal.SIGUSR1)
        assert ended(launcher).returncode == 75
    assert not (out / "summary.json").exists()
    done = rows_done(out)
    assert "--resume" in error_of(call(*job.arguments(out)))
    assert job.check_resumes(out, ranks_after).summary["resumed_from_row"] == done > 0


def test_a_checkpoint_of_the_first_format_resumes(lab, job):
    out = lab.path()
    with job.running(out) as (launcher, pids):
        os.kill(pids[1], signal.SIGUSR1)
        assert ended(launcher).returncode == 75
    path = out / ".partial/checkpoint.json"
    record = json.loads(path.read_text())
    path.write_text(
        json.dumps({key: record[key] for key in ("format_version", "rows_done", "identity")})
    )
    # A file saved in eval mode needs this option, and was begun without it.
    assert call(*job.arguments(out, "--resume", "--sites=*"), ranks=2).returncode == 0
    results = dropcast.Results(out)
    assert results.summary["resumed_from_row"] == record["rows_done"]
    assert np.array_equal(results.mean, job.whole.mean)


def test_fifty_kills_at_random_instants_lose_nothing(lab, job):
    chance, out, n_kills = random.Random(0), lab.path(), 0
    while n_kills < 50:
        before = rows_done(out)
        start = command(*job.arguments(out, "--resume", "--checkpoint-every", 0), ranks=2)
        with subprocess.Popen(
            start, stderr=subprocess.DEVNULL, stdin=subprocess.DEVNULL
        ) as launcher:
            # During start-up, during the steps, or as the results are put in place.
            goal = chance.choice([-1, before, before + chance.randrange(1500), before + 900, 5999])
            wait_for(functools.partial(has_reached, launcher, out, goal))
            time.sleep(chance.uniform(0, 0.8 if goal < 0 else 0.02))
            with contextlib.suppress(KeyError, ProcessLookupError):
                os.kill(rank_pids(launcher.pid)[chance.randrange(2)], signal.SIGKILL)
            n_kills += launcher.wait(60) != 0
        if (out / "summary.json").exists():
            job.check_resumes(out)
            out = lab.path()
    job.check_resumes(out)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_ends_the_job_and_is_named(lab, job, frozen):
    with job.running(lab.path(), "--timeout", 2) as (launcher, pids):
        os.kill(pids[frozen], signal.SIGSTOP)
        assert f"rank {frozen} on {os.uname().nodename} has given no sign of life" in error_of(
            ended(launcher), 1
        )
    assert not any(Path(f"/proc/{pid}/cwd").exists() for pid in pids.values())


def test_a_slow_rank_is_no_failure(lab, small):
    # One rank has the only row, and the other waits for several time-outs.
    options = ["--split", "rows", "--timeout", 1, "--threads", 1]
    x, n_samples = torch.randn(1, 12), 2_000_000
    while (results := lab.run(small, x, *options, "--samples", n_samples, ranks=2)).summary[
        "seconds"
    ]["steps"] < 2:
        n_samples *= 4
    assert results.variance.all()


def test_one_job_at_a_time_writes_to_a_folder(lab, job):
    out = lab.path()
    with job.running(out, ranks=1) as (launcher, _):
        launcher.send_signal(signal.SIGSTOP)
        for option in ("--resume", "--overwrite"):
            assert "another dropcast job" in error_of(call(*job.arguments(out, option)))
        launcher.kill()
    job.check_resumes(out, ranks=1)


def test_a_claim_from_another_node_holds_while_it_beats(lab, small):
    out, x = lab.path(), torch.ones(2, 12)
    (out / ".partial").mkdir(parents=True)
    claim = out / ".partial/lock.elsewhere.1-1.1"
    claim.write_text("0")
    start = command(*lab.arguments(small, x, "--timeout", 3, out=out))
    with subprocess.Popen(start, stderr=subprocess.PIPE, text=True) as newcomer:
        while newcomer.poll() is None:
            claim.write_text(str(time.monotonic()))
            time.sleep(0.5)
        assert "another dropcast job" in error_of(ended(newcomer))
    assert list((out / ".partial").iterdir()) == [claim]
    lab.run(small, x, "--timeout", 3, out=out)
    assert not (out / ".partial").exists()


def test_a_frozen_job_whose_folder_was_taken_writes_no_more(lab, job):
    out = lab.path()
    with job.running(out, ranks=1) as (launcher, _):
        launcher.send_signal(signal.SIGSTOP)
        done = rows_done(out)
        (claim,) = (out / ".partial").glob("lock.*")
        claim.unlink()
        launcher.send_signal(signal.SIGCONT)
        assert "has taken over" in error_of(ended(launcher), 1)
    assert rows_done(out) <= done + 10


def test_mending_an_image_costs_no_rows(lab):
    folder, out = lab.path(), lab.path()
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype="uint8")
    for i, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{i:02}.png")
    job = lab.export(torch.nn.Dropout(), torch.ones(2, 3, 8, 8)), folder, "--batch-size", 2
    whole = lab.run(*job)
    first, late = (folder / "01.png").read_bytes(), (folder / "09.png").read_bytes()
    (folder / "09.png").write_bytes(late[:60])
    assert "09.png is corrupt" in lab.refusal(*job, "--split", "rows", ranks=2, out=out)
    (folder / "09.png").write_bytes(late)
    (folder / "01.png").write_bytes(late)
    assert "input has changed" in lab.refusal(*job, "--resume", out=out)
    (folder / "01.png").write_bytes(first)
    results = lab.run(*job, "--resume", out=out)
    assert results.summary["resumed_from_row"] == 8
    assert np.array_equal(results.mean, whole.mean)
    (folder / "11.png").write_bytes(first)
    assert "input has changed" in lab.refusal(*job, "--resume", out=out)


def test_an_image_that_is_replaced_ends_the_run(lab):
    folder, out = lab.path(), lab.path()
    folder.mkdir()
    for i in range(40):
        Image.new("L", (8, 8), i).save(folder / f"{i:02}.png")
    model = lab.export(torch.nn.Dropout(), torch.ones(2, 3, 8, 8))
    options = "--batch-size", 1, "--samples", 200_000, "--checkpoint-every", 0, "--workers", 1
    start = command(*lab.arguments(model, folder, *options, "--device", "cpu", out=out))
    with subprocess.Popen(start, stderr=subprocess.PIPE, text=True) as launcher:
        wait_for(lambda: rows_done(out) > 0)
        launcher.send_signal(signal.SIGSTOP)
        Image.new("L", (8, 8), 255).save(folder / f"{rows_done(out) + 8:02}.png")
        launcher.send_signal(signal.SIGCONT)
        assert "has changed while it was being read" in error_of(ended(launcher))


def test_an_input_that_is_rewritten_ends_the_run(lab, job):
    out, content = lab.path(), job.data.read_bytes()
    with job.running(out, ranks=1) as (launcher, _):
        launcher.send_signal(signal.SIGSTOP)
        with job.data.open("r+b") as file:
            file.seek(128)
            file.write(bytes(len(content) - 128))
        launcher.send_signal(signal.SIGCONT)
        message = launcher.communicate()[1]
    job.data.write_bytes(content)
    assert "has changed while it was being read" in message
    job.check_resumes(out, ranks=1)


def test_resume_refuses_other_class_names(lab, small):
    out, names = lab.path(), lab.text("a\nb\nc\nd\ne\n")
    job = small, torch.ones(2, 12), "--task", "classification", "--class-names", names, "--resume"
    lab.run(*job, out=out)
    names.write_text("b\na\nc\nd\ne\n")
    assert "class names has changed" in lab.refusal(*job, out=out)


def test_resume_starts_checks_and_refuses_changes(lab, small):
    out, x = lab.path(), torch.randn(9, 12)
    out.mkdir()
    (out / "slurm-1.out").touch()
    lab.run(small, x, "--resume", out=out)
    stamp = (out / "summary.json").stat().st_mtime_ns
    lab.run(small, x, "--resume", out=out, ranks=2)
    assert "seed (1, not 0)" in lab.refusal(small, x, "--resume", "--seed", 1, out=out, ranks=2)
    x[8, 11] += 1
    assert "input has changed" in lab.refusal(small, x, "--resume", out=out)
    other = lab.export(torch.nn.Dropout(), x)
    assert "model has changed" in lab.refusal(other, x, "--resume", out=out)
    assert (out / "summary.json").stat().st_mtime_ns == stamp


def test_a_write_that_fails_is_a_clear_error_and_resumable(lab, job):
    out = lab.path()
    with job.running(out) as (launcher, pids):
        resource.prlimit(pids[0], resource.RLIMIT_FSIZE, (100_000, 100_000))
        assert "can't write" in error_of(ended(launcher), 1)
    assert job.check_resumes(out).summary["resumed_from_row"] > 0


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "--mpi=pmix"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "launch/mpirun.sh"),
    ],
)
def test_copies_of_rank_zero_are_refused(variables, remedy):
    assert remedy in error_of(call("devices", env={**os.environ, **variables}))


def test_one_process_in_a_larger_allocation_is_fine():
    assert (
        call("devices", env={**os.environ, "SLURM_NTASKS": "4", "SLURM_JOB_ID": "1"}).returncode
        == 0
    )


@pytest.mark.parametrize("differs", ["options", "model file"])
def test_ranks_that_differ_are_refused(lab, small, differs):
    x, out = lab.array(np.ones((2, 12), "float32")), lab.path()
    first = lab.arguments(small, x, "--device", "cpu", out=out)
    other = lab.export(torch.nn.Dropout(), torch.ones(2, 12))
    second = (
        [*first, "--seed", 1]
        if differs == "options"
        else lab.arguments(other, x, "--device", "cpu", out=out)
    )
    start = [LAUNCHER, "-n", 1, *first, ":", "-n", 1, PROGRAM, *second]
    message = error_of(
        subprocess.run(
            list(map(str, start)), capture_output=True, text=True, timeout=60, check=False
        )
    )
    assert "rank 1 on" in message
    assert f"differs from rank 0 in its {differs}" in message
