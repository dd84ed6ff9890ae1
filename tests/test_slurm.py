"""The batch scripts on a real Slurm cluster of two nodes."""

import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

import dropcast
from harness import PROGRAM, ROOT, assert_close
from manual import command_with

CLUSTER = ROOT / "tests/slurm-cluster.sh"
pytestmark = [
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "ip"))),
        reason="the Slurm tests need root, slurmctld, slurmd, slurm-client and iproute2",
    ),
    pytest.mark.xdist_group("slurm"),
]


class Slurm:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *command, check=True):
        start = list(map(str, (CLUSTER, "run", self.folder, *command)))
        return subprocess.run(
            start,
            capture_output=True,
            text=True,
            timeout=200,
            check=check,
            stdin=subprocess.DEVNULL,
        )

    def submit(self, script, options, arguments, log):
        return self(
            "sbatch", "--parsable", f"--output={log}", *options, ROOT / "slurm" / script, *arguments
        ).stdout.strip()

    def wait(self, job, *states):
        for _ in range(900):
            facts = dict(
                word.partition("=")[::2]
                for word in self("scontrol", "show", "job", job).stdout.split()
            )
            if facts["JobState"] in (states or ("COMPLETED", "FAILED")):
                return facts
            time.sleep(0.2)
        raise TimeoutError(facts)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    try:
        subprocess.run([CLUSTER, "up", folder], check=True, timeout=60)
        yield Slurm(folder)
    finally:
        subprocess.run([CLUSTER, "down", folder], check=False)


@pytest.mark.parametrize(
    ("script", "launcher", "hosts"),
    [
        ("one-node.sbatch", "", 1),
        ("multi-node.sbatch", "srun", 2),
        ("multi-node.sbatch", "mpirun", 2),
    ],
)
def test_a_batch_script_gives_the_result_of_one_rank(
    lab, small, slurm, monkeypatch, script, launcher, hosts
):
    monkeypatch.setenv("DROPCAST_LAUNCHER", launcher)
    x, out, log = torch.randn(40, 12), lab.folder / "with space", lab.path()
    job = slurm.submit(script, ["--ntasks-per-node=2"], lab.arguments(small, x, out=out), log)
    assert slurm.wait(job)["ExitCode"] == "0:0", log.read_text()
    results = dropcast.Results(out)
    assert_close(results.mean, lab.run(small, x).mean)
    places = {(rank["host"], rank["local_rank"]) for rank in results.summary["ranks"]}
    assert places == {(f"node{node + 1}", local) for node in range(hosts) for local in (0, 1)}


@pytest.mark.parametrize(("option", "n_threads"), [("--exclusive", 2), ("--cpus-per-task=1", 1)])
def test_a_rank_gets_the_cpus_of_its_job(lab, small, slurm, option, n_threads):
    out, log = lab.path(), lab.path()
    arguments = lab.arguments(small, torch.ones(2, 12), out=out)
    job = slurm.submit("one-node.sbatch", [option], arguments, log)
    assert slurm.wait(job)["ExitCode"] == "0:0", log.read_text()
    threads = dropcast.Results(out).summary["ranks"][0]["threads"]
    assert min(threads, 2) == min(n_threads, len(os.sched_getaffinity(0)))


def test_a_pmix_that_is_listed_and_does_not_load(lab, small, slurm, monkeypatch):
    (srun := lab.folder / "srun").write_text(
        '#!/bin/sh\n[ "$1" != --mpi=list ] || exec echo pmix\n[ "$1" != --mpi=pmix ] || exit 1\n'
        f'exec {shutil.which("srun")} "$@"\n'
    )
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder}:{os.environ['PATH']}")
    log = lab.path()
    job = slurm.submit("multi-node.sbatch", [], lab.arguments(small, torch.ones(2, 12)), log)
    assert slurm.wait(job)["ExitCode"] == "0:0", log.read_text()


def test_a_script_ends_with_the_status_of_its_job(lab, small, slurm):
    log = lab.path()
    job = slurm.submit("requeue.sbatch", ["--nodes=2"], lab.arguments(small, torch.ones(3, 5)), log)
    assert slurm.wait(job)["ExitCode"] == "2:0"
    assert log.read_text().count("dropcast: error:") == 1


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_signalled_job_checkpoints_and_requeues_itself(lab, small, slurm, monkeypatch, launcher):
    monkeypatch.setenv("DROPCAST_LAUNCHER", launcher)
    x, out, log = torch.randn(4000, 12), lab.path(), lab.path()
    options = ["--samples", 3000, "--batch-size", 10, "--threads", 1]
    job = slurm.submit(
        "requeue.sbatch",
        ["--nodes=2"],
        lab.arguments(small, x, *options, "--checkpoint-every", 0, out=out),
        log,
    )
    while not (out / ".partial/checkpoint.json").exists():
        assert slurm.wait(job, "RUNNING", "FAILED", "COMPLETED")["JobState"] == "RUNNING", (
            log.read_text()
        )
    slurm("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait(job, "PENDING", "COMPLETED", "FAILED")["Restarts"] == "1", log.read_text()
    time.sleep(3)  # The nodes refuse a job in the second in which they ended it.
    slurm("scontrol", "update", f"jobid={job}", "StartTime=now")
    assert slurm.wait(job)["ExitCode"] == "0:0", log.read_text()
    results = dropcast.Results(out)
    assert results.summary["resumed_from_row"] > 0
    assert results.mean.tobytes() == lab.run(small, x, *options, ranks=2).mean.tobytes()
    assert "stopped on request" in log.read_text()


def test_the_scaling_sweep(lab, small, slurm):
    study, log = lab.path(), lab.path()
    arguments = [
        "strong",
        study,
        "--model",
        small,
        "--input",
        lab.array(torch.randn(50, 12)),
        "--samples",
        2,
    ]
    job = slurm.submit("scaling.sbatch", ["--nodes=2", "--ntasks-per-node=2"], arguments, log)
    assert slurm.wait(job)["ExitCode"] == "0:0", log.read_text()
    assert [
        line.split(",")[0] for line in (study / "scaling.csv").read_text().split("\n")[1:-1]
    ] == ["1", "2", "4"]
    assert "the split changes" in log.read_text()


def test_srun_without_pmix_is_refused(slurm):
    process = slurm(
        "srun", "--mpi=none", "--nodes=2", "--ntasks=2", PROGRAM, "devices", check=False
    )
    assert process.returncode == 2
    assert process.stderr.count("--mpi=pmix") == 1


def test_the_manuals_commands_for_two_nodes(lab, small, slurm, monkeypatch):
    monkeypatch.chdir(lab.folder)
    x = torch.randn(9, 12)
    for name, target in {
        "launch": ROOT / "launch",
        "slurm": ROOT / "slurm",
        "model.pt2": small,
        "x.npy": lab.array(x),
    }.items():
        os.symlink(target, name)
    # In place of ssh, which takes a host and a command for its shell.
    shell = lab.text(
        f'#!/bin/sh\nhost=$1\nshift\nexec "{CLUSTER}" on "{slurm.folder}" "$host" sh -c "$*"\n'
    )
    shell.chmod(0o755)
    monkeypatch.setenv("DROPCAST_MPIRUN_FLAGS", f"--prtemca plm_ssh_agent {shell}")
    # The nodes here have two cores and no GPU.
    submit = command_with("sbatch").replace("-per-node=4 --gpus-per-node=4", "-per-node=2 --wait")
    for command, n_ranks in ((command_with("--hosts"), 8), (submit, 4)):
        process = slurm("bash", "-c", command, check=False)
        assert process.returncode == 0, process.stderr
        results = dropcast.Results("results")
        assert_close(results.mean, lab.run(small, x).mean)
        assert sorted(rank["host"] for rank in results.summary["ranks"]) == sorted(
            ["node1", "node2"] * (n_ranks // 2)
        )
        shutil.rmtree("results")


ON_CLUSTER = """
import torch, dropcast
from harness import mlp
torch.manual_seed(0)
with dropcast.Cluster(device="cpu", quiet=True) as cluster:
    for _ in range(2):
        results = cluster.run(mlp(), iter(torch.randn(9, 12).split(4)))
hosts = "+".join(sorted(rank["host"] for rank in results.summary["ranks"]))
print(f"{hosts}:{results.mean.sum():.3f}")
"""


def test_python_has_an_allocations_nodes_and_a_task_its_own(lab, slurm, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT / 'tests'}")
    python = (sys.executable, lab.text(ON_CLUSTER, ".py"))
    spread = slurm("salloc", "--nodes=2", "--ntasks-per-node=2", *python, check=False)
    hosts, _, total = spread.stdout.strip().partition(":")
    assert hosts == "node1+node1+node2+node2", spread.stderr
    tasks = slurm("srun", "--mpi=pmix", "--nodes=2", "--ntasks=2", *python, check=False)
    assert sorted(tasks.stdout.split()) == [f"node1:{total}", f"node2:{total}"], tasks.stderr
