"""Ranks that stay up, and what a Python user sees of them."""

import inspect
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import dropcast
from dropcast import _models
from harness import LAUNCHER, ROOT, Function, assert_close, call, mlp

X = torch.linspace(-2, 2, 9 * 12).view(9, 12)
SHIFT = 0.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale, self.table = mlp(), 1.0, torch.ones(5)
        self.register_buffer("offset", torch.zeros(5), persistent=False)

    def forward(self, x):
        return self.body(x) * self.scale * self.table + self.offset + SHIFT


@pytest.fixture
def exports(monkeypatch):
    calls, export = [], _models._export
    monkeypatch.setattr(_models, "_export", lambda *given: calls.append(1) or export(*given))
    return calls


def assert_is_fresh(run, lab, model):
    results = run(model, X, ranks=3, samples=4, save_samples=True)
    fresh = run(lab.export(model, X), X, samples=4, save_samples=True)
    assert_close(results.samples, fresh.samples, 1e-5)
    assert results.summary["sites"] == fresh.summary["sites"]


def test_only_new_weights_travel(run, lab, exports):
    run(model := Net(), X, ranks=3)
    exports.clear()
    model.body[0].weight.data.mul_(2)
    model.offset += 1
    model.train()(X)  # Which moves the norm's statistics.
    for each in (model, Net()):
        assert_is_fresh(run, lab, each)
    assert not exports


CHANGES = {
    "rate": lambda m, _: setattr(m.body[3], "p", 0.6),
    "number": lambda m, _: setattr(m, "scale", 2.0),
    "tensor": lambda m, _: m.table.data.mul_(3),
    "layer": lambda m, _: m.body.__setitem__(2, nn.SiLU()),
    "hook": lambda m, _: m.body[0].register_forward_hook(lambda _, x, y: y + 1),
    "tie": lambda m, _: setattr(m.body[1], "bias", m.body[0].bias),
    "global": lambda _, patch: patch.setattr(sys.modules[__name__], "SHIFT", 1.0),
    "code": lambda _, patch: patch.setattr(Net, "forward", lambda m, x: -m.body(x)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_change_is_noticed(run, lab, monkeypatch, change):
    run(model := Net(), X, ranks=3)
    CHANGES[change](model, monkeypatch)
    assert_is_fresh(run, lab, model)


def test_dropout_that_comes_on_only_in_training_is_noticed(run, lab):
    model = Function(
        lambda m, x: nn.functional.dropout(m.a(x), m.p) if m.training else m.a(x), a=mlp(), p=0.0
    )
    run(model, X, ranks=3)
    model.p = 0.5
    assert_is_fresh(run, lab, model)


def test_other_weights_are_another_model_to_resume(run, lab):
    options = {"out": lab.path(), "resume": True}
    first = dropcast.run(model := Net(), X, **options)
    run(Net(), X)
    assert run(model, X, **options).summary == first.summary
    with pytest.raises(dropcast.RunError, match="the model has changed"):
        run(Net(), X, **options)


def test_an_error_leaves_it_usable(run):
    model = Function(lambda m, x: m.drop(1 / x), drop=nn.Dropout())
    x = torch.ones(40, 2)
    with pytest.raises(dropcast.RunError, match="matches no dropout site"):
        run(model, x, sites="none", ranks=2)
    x[30] = 0
    with pytest.raises(dropcast.RunError, match="output for row 30 is NaN") as error:
        run(model, x, ranks=2)
    assert error.value.exit_code == 2
    assert_close(run(model, x + 1, no_dropout=True, ranks=2).mean, 1 / (x + 1))


BUSY = """
import signal, sys, torch, dropcast
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 10**6
    def __getitem__(self, row):
        if row == 200: print("busy", flush=True)
        return torch.ones(12)
loader = torch.utils.data.DataLoader(Rows(), 8, num_workers=1)
with dropcast.Cluster(2, device="cpu", quiet=True) as cluster:
    cluster.run(sys.argv[1], loader, samples=3000, batch_size=20)
"""


def processes_with(variable):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path.parent] * (variable.encode() in path.read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_python(small, tmp_path_factory, ending):
    scratch = tmp_path_factory.mktemp("t")
    with subprocess.Popen(
        [sys.executable, "-c", BUSY, small],
        cwd=ROOT / "python",
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout.readline() == b"busy\n"
        running = processes_with(f"TMPDIR={scratch}")
        shared = {
            name
            for path in running
            for name in re.findall(r"/dev/shm/sm_\S+", (path / "maps").read_text())
        }
        assert len(running) >= 5
        assert shared
        process.send_signal(ending)
    deadline = time.monotonic() + 30
    while processes_with(f"TMPDIR={scratch}") and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not processes_with(f"TMPDIR={scratch}")
    assert not any(map(os.path.exists, shared))
    assert not list(scratch.glob("dropcast-*"))


def test_a_connection_without_the_secret_gets_nothing(small):
    with dropcast.Cluster(device="cpu") as cluster:
        stranger = socket.create_connection(cluster._running._listener.getsockname())
        text = b'{"secret": "guess", "scratch": "", "tensors": []}'
        stranger.sendall(len(text).to_bytes(8, "little") + text)
        assert cluster.run(small, X).mean.shape == (9, 5)
    with stranger:
        assert stranger.recv(1) == b""
    with pytest.raises(ValueError, match="closed"):
        cluster.run(small, X)


IN_TASK = """
import sys, torch, dropcast
with dropcast.Cluster(2, device="cpu", quiet=True) as cluster:
    print("ranks", len(cluster.run(sys.argv[1], torch.ones(3, 12)).summary["ranks"]))
"""


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_each_task_of_a_launcher_has_its_own(small, lab, launcher):
    start = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    if launcher == "mpirun":
        mpirun = re.search(r'mpirun="(.*)"', LAUNCHER.read_text())[1]
        start = [mpirun, "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable]
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    process = subprocess.run(
        [*start, lab.text(IN_TASK, ".py"), small],
        env=variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.stdout.count("ranks") == process.stdout.count("2") == 2, process.stderr


def test_the_keywords_are_the_programs_options():
    options = set(re.findall(r"^  --([a-z-]+)", call("run", "--help").stdout, re.M))
    keywords = {name.replace("_", "-") for name in inspect.signature(dropcast.run).parameters}
    for_texts = {"tokenizer", "max-length", "truncate", "text-column", "pair-column"}
    assert keywords ^ options == {"data", "ranks", "keep-eval", "input", "class-name"} | for_texts
    assert inspect.signature(dropcast.Cluster.run).parameters["samples"].annotation is int
    with pytest.raises(TypeError, match=r"no option sample\. Is it samples"):
        dropcast.run(mlp(), X, sample=3)


def test_results_show_themselves(run, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    results = run(Net(), X, labels=[1] * 9, task="classification", quiet=False)
    assert "\r[########################] 9/9 rows" in capsys.readouterr().err
    assert "<h1>Net</h1>" in results.report
    assert re.search(
        r"classification, 9 rows x 30 samples.*accuracy.*mean +float32 \[9, 5\]",
        repr(results),
        re.S,
    )
    assert {"mutual_information", "to_pandas"} <= set(dir(results))
    assert pickle.loads(pickle.dumps(results)).to_pandas().equals(results.to_pandas())
    with pytest.raises(AttributeError, match="most_uncertain=K"):
        _ = results.most_uncertain
