"""Runs the real program through the real mpirun: afresh, or on ranks that are up already."""

import functools
import itertools
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import dropcast

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = Path(os.environ.setdefault("DROPCAST_BIN", str(ROOT / "build/bin/dropcast")))
LAUNCHER = PROGRAM.with_name("dropcast-mpirun")
MOCK_PROGRAM = PROGRAM.parents[1] / "mock/dropcast"
# On a machine with one GPU, the ranks of a test share it.
SHARES_GPU = os.environ.get("DROPCAST_TEST_SHARED_GPU") == "1"
USUAL_VARIABLES = {}  # As they are before the first test.
IS_SANITIZED = "DROPCAST_TEST_SANITIZED" in os.environ


def command(*arguments, ranks=1, program=PROGRAM):
    is_alone = ranks == 1 and "DROPCAST_WRAPPER" not in os.environ
    start = [program] if is_alone else [program.with_name(LAUNCHER.name), "-n", ranks]
    if SHARES_GPU and ranks > 1 and arguments[0] == "run" and "--device" not in arguments:
        arguments = (*arguments, "--devices", ",".join("0" * ranks))
    return [str(part) for part in (*start, *arguments)]


def call(*arguments, ranks=1, program=PROGRAM, **options):
    return subprocess.run(
        command(*arguments, ranks=ranks, program=program),
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
        timeout=240,
        check=False,
        **options,
    )


def error_of(process, code=2):
    """The one error line that a failed run must print."""
    lines = [line for line in process.stderr.splitlines() if line.startswith("dropcast: error: ")]
    assert (process.returncode, len(lines)) == (code, 1), process.stderr
    return lines[0]


def variables():
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


@functools.cache
def cluster_of(ranks, program=PROGRAM):
    """It stays up, since a launch takes longer than a small job."""
    on_gpu = {"devices": [0] * ranks, "precision": "fp32"} if SHARES_GPU else {}
    with mock.patch.dict(os.environ, {**USUAL_VARIABLES, "DROPCAST_BIN": str(program)}, clear=True):
        return dropcast.Cluster(ranks, quiet=True, **on_gpu)


def _serve(arguments, ranks, program):
    """Gives the log of that command line, run on ranks that are up."""
    lines = []
    request = {
        "do": "run",
        "arguments": list(map(str, arguments)),
        "sources": {},
        "models": {},
        "kept_models": [],
    }
    request |= dict.fromkeys(("is_scratch", "wants_files", "is_terminal"), False)
    if not cluster_of(ranks, program)._running.are_up:
        cluster_of.cache_clear()
    cluster_of(ranks, program)._running.request(
        request, lambda _, fields, __: lines.append(fields["say"])
    )
    return "".join(lines)


class Lab:
    """Files and runs in one folder."""

    def __init__(self, folder, program=PROGRAM):
        self.folder = folder
        # The tests' tolerances are float32's, so on a GPU they ask for it.
        self.is_float32 = SHARES_GPU or program != PROGRAM
        self.program = program
        self._numbers = itertools.count()

    def path(self, suffix=""):
        return self.folder / f"{next(self._numbers)}{suffix}"

    def array(self, values):
        if isinstance(values, Path):
            return values
        path = self.path(".npy")
        np.save(path, values.numpy() if isinstance(values, torch.Tensor) else values)
        return path

    def text(self, text, suffix=".txt"):
        path = self.path(suffix)
        path.write_bytes(text.encode())
        return path

    def export(self, model, example, **options):
        return dropcast.export(model, example, self.path(".pt2"), **options)

    def torch_export(self, model, *example, dynamic=True):
        """As a user without our package would."""
        shapes = [{0: torch.export.Dim.DYNAMIC}] * len(example) if dynamic else None
        return self.save(torch.export.export(model, example, dynamic_shapes=shapes))

    def save(self, program):
        path = self.path(".pt2")
        (torch.jit if isinstance(program, torch.jit.ScriptModule) else torch.export).save(
            program, path
        )
        return path

    def arguments(self, model, data, *options, out=None):
        named = data.items() if isinstance(data, dict) else [(None, data)]
        inputs = [f"--input={name + '=' if name else ''}{self.array(x)}" for name, x in named]
        options = [
            self.array(x) if isinstance(x, np.ndarray | torch.Tensor) else x for x in options
        ]
        if self.is_float32 and "--precision" not in options:
            options += ["--precision", "fp32"]
        return ["run", "--model", model, *inputs, "--out", out or self.path(), *options]

    def call(self, model, data, *options, ranks=1, out=None):
        arguments = self.arguments(model, data, *options, out=out)
        return call(*arguments, ranks=ranks, program=self.program)

    def run(self, model, data, *options, ranks=1, out=None):
        out = out or self.path()
        is_usual = variables() == USUAL_VARIABLES and Path.cwd() == ROOT and ranks <= 3
        if is_usual and not (SHARES_GPU or IS_SANITIZED or "DROPCAST_WRAPPER" in os.environ):
            log = _serve(self.arguments(model, data, *options, out=out), ranks, self.program)
        else:
            process = self.call(model, data, *options, ranks=ranks, out=out)
            assert process.returncode == 0, process.stderr
            log = process.stderr
        results = dropcast.Results(out)
        results.folder, results.log = out, log
        return results

    def samples(self, model, data, n, *options, ranks=1):
        return self.run(
            model, data, "--samples", n, "--save-samples", *options, ranks=ranks
        ).samples

    def refusal(self, model, data, *options, ranks=1, out=None):
        return error_of(self.call(model, data, *options, ranks=ranks, out=out))


class Function(torch.nn.Module):
    """A model made of `function(self, x)` and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def mlp(n_inputs=12, n_outputs=5, rate=0.3):
    nn = torch.nn
    return nn.Sequential(
        *(nn.Linear(n_inputs, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(rate)),
        *(nn.Linear(48, 40), nn.Tanh(), nn.Dropout(rate), nn.Linear(40, n_outputs)),
    ).eval()


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the typical size of `expected`."""
    expected = (
        expected.detach().double().numpy() if isinstance(expected, torch.Tensor) else expected
    )
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * np.abs(expected).mean())


def assert_same_distribution(results, reference):
    """The mean and variance agree with those of `reference`, [samples, rows, ...], within error."""
    reference = reference.detach().double().numpy()
    mean, variance = reference.mean(0), reference.var(0, ddof=1)
    n_ours = results.summary["settings"]["samples"]
    error = (
        np.sqrt(results.variance / n_ours + variance / len(reference)) + 1e-5 * np.abs(mean) + 1e-12
    )
    z = (results.mean - mean) / error
    assert np.abs(z).max() < 6
    assert np.mean(z**2) < 4
    totals = ((reference - mean) ** 2).reshape(len(reference), -1).sum(1)
    slack = 5 * totals.std() * np.sqrt(1 / len(reference) + 1 / n_ours)
    assert abs(results.variance.sum() - variance.sum()) < slack + 0.02 * variance.sum()
    assert variance.sum() > 0
