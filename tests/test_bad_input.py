"""Bad input ends all ranks with one message that names the cause, and leaves nothing behind."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from harness import SHARES_GPU, Function, call, error_of, mlp

X = np.random.default_rng(0).normal(size=(50, 12)).astype("float32")


def cut(lab, path):
    short = lab.path(path.suffix)
    short.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return short


def with_value(value):
    x = X.copy()
    x[41, 3] = value
    return x


def test_bad_model_files(lab, small):
    weights = lab.path(".pt")
    torch.save(mlp().state_dict(), weights)
    cases = {
        lab.path(): "No such file",
        cut(lab, small): "cut short",
        weights: "state_dict",
        lab.text(""): "empty",
        lab.folder: "a folder",
    }
    for path, cause in cases.items():
        out = lab.path()
        assert cause in lab.refusal(path, X, ranks=2, out=out)
        assert not out.exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (X[:, :11], 'rows of shape [11], but the model\'s input "input" takes [12]'),
        (X[:0], "no rows"),
        (with_value(np.nan), "row 41 of"),
        (with_value(np.inf), "infinite"),
        (np.array(["a", "b"]), "not plain numbers"),
        (X.astype("uint8"), "uint8"),
    ],
)
def test_bad_arrays(lab, small, data, cause):
    assert cause in lab.refusal(small, data, "--batch-size", 8, ranks=3)


def test_a_model_that_is_too_large_is_named_as_such(lab):
    with open(path := lab.path(".pt2"), "wb") as sparse:
        sparse.truncate(2**42)
    assert "too large for the device" in lab.refusal(path, X)


def test_a_cut_or_missing_input(lab, small):
    assert "cut short" in lab.refusal(small, cut(lab, lab.array(X)), ranks=2)
    assert "No such file" in lab.refusal(small, lab.path(".npy"), ranks=2)


def test_a_nan_that_another_rank_reads(lab, small):
    assert "row 41 of" in lab.refusal(small, with_value(np.nan), "--split", "rows", ranks=2)


def test_a_nan_in_the_output_names_its_row(lab):
    model = lab.torch_export(Function(lambda m, x: F.dropout((x + 10).log())), torch.tensor(X))
    out = lab.path()
    assert "row 41 is NaN" in lab.refusal(model, with_value(-11), ranks=2, out=out)
    assert not (out / "summary.json").exists()
    options = ["--split", "rows", "--save-samples", "--batch-size", 2]
    assert "row 41 is NaN" in lab.refusal(model, with_value(-11), *options, ranks=3)
    assert lab.run(model, X, out=out).mean.shape == X.shape


def test_an_id_outside_the_vocabulary_names_its_row(lab):
    ids = torch.randint(9, (50, 4))
    model = lab.export(torch.nn.Sequential(torch.nn.Embedding(9, 3), torch.nn.Dropout()), ids)
    assert "can't hold" in lab.refusal(model, ids + 0.5)
    ids[41, 2] = 9
    if not SHARES_GPU:  # On a GPU, the assertion in the kernel leaves no way to look for the row.
        assert "row 41" in lab.refusal(model, ids, ranks=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--samples", "-3"], "--samples must be from 1"),
        (["--batch-size", "0"], "--batch-size must be at least 1"),
        (["--seed", "-1"], "--seed takes a whole number"),
        (["--task", "guess"], "--task must be one of"),
        (["--sample", "3"], "--sample"),
        (["--rate", "1.5"], "--rate must be from 0 to 1"),
        (["--labels", X[:, 0]], "no use for labels"),
        (["--task", "classification", "--labels", np.zeros(49)], "49 rows, but the input has 50"),
        (
            ["--task", "classification", "--labels", np.arange(50) // 8],
            "row 40 of the labels has 5",
        ),
    ],
)
def test_bad_options(lab, small, options, cause):
    assert cause in lab.refusal(small, X, *options, ranks=2)


def test_an_explicit_request_is_never_replaced(lab, small, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs a GPU" in lab.refusal(small, X, "--device", "cuda")
    assert "needs a GPU" in lab.refusal(small, X, "--devices", "1,2")
    assert "nccl can't be used" in lab.refusal(small, X, "--transport", "nccl")


def test_nothing_is_overwritten_unasked(lab, small):
    out = lab.run(small, X, "--save-samples").folder
    before = (out / "mean.npy").read_bytes()
    (out / "notes.txt").write_text("mine")
    assert "already exists" in lab.refusal(small, X, ranks=2, out=out)
    lab.refusal(small, with_value(np.nan), "--overwrite", "--batch-size", 4, out=out)
    assert (out / "mean.npy").read_bytes() == before
    assert (out / "summary.json").exists()
    lab.run(small, X, "--overwrite", "--seed", 1, out=out)
    assert (out / "mean.npy").read_bytes() != before
    assert (out / "notes.txt").read_text() == "mine"
    assert not (out / "samples.npy").exists()


@pytest.mark.parametrize(
    "name", ["samples.npy", "mean.npy", "predictions.csv", "most_uncertain.csv", "summary.json"]
)
def test_overwrite_spares_files_that_no_run_wrote(lab, small, name):
    out = lab.path()
    out.mkdir()
    (out / name).write_text("{}")
    options = "--overwrite", "--save-samples", "--most-uncertain", 2
    assert f"replace {out / name}" in lab.refusal(small, X, *options, ranks=2, out=out)
    assert [path.read_text() for path in out.glob("[!.]*")] == ["{}"]


def test_help_and_usage():
    assert "inspect MODEL" in call("--help").stdout
    assert "--samples M (=30)" in call("run", "--help").stdout
    assert "not a command" in error_of(call("walk"))
    assert "--model is needed" in error_of(call("run", ranks=2))
