"""What --precision chooses on a GPU, and what it then gives. Without one, it runs on the mock."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from harness import Function, Lab, assert_close, mlp
from reference_masks import keep_masks

AUTO = ("--precision", "auto")


def used(results):
    return results.summary["precision"]["used"]


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    """Its spread drowns in fp16's rounding where a row's first number is large."""
    torch.manual_seed(0)
    model = Function(
        lambda m, x: m.last(m.body(x[:, 1:]) + x[:, :1]), body=mlp(11, 8), last=nn.Linear(8, 2)
    )
    return Lab(tmp_path_factory.mktemp("shifted")).export(model, torch.randn(2, 12))


def test_auto_is_the_default_and_within_its_bounds(gpu, lab, small):
    x, options = torch.randn(40, 12), ("--samples", 200)
    gpu.is_float32 = False
    ours, exact = gpu.run(small, x, *options), lab.run(small, x, *options, "--device", "cpu")
    assert (used(ours), used(exact)) == ("fp16", "fp32")
    shift = (ours.mean - exact.mean) / np.sqrt(exact.variance / 200)
    assert 0 < np.abs(shift).max() < 0.1
    assert np.abs(ours.variance / exact.variance - 1).max() < 0.02
    measured = ours.summary["precision"]["rounding"]
    assert measured["rows"] > 3
    assert 0.3 < measured["mean_shift"] / np.sqrt(np.mean(shift**2, 1)).max() < 3
    assert "computed in fp16" in (ours.folder / "report.html").read_text()
    assert "in fp16" in ours.log


@pytest.mark.parametrize("option", ["--no-dropout", "--no-audit", "--no-rewrites"])
def test_auto_is_float32_without_draws_or_checks(gpu, small, option):
    x = torch.randn(5, 12)
    results = gpu.run(small, x, *AUTO, option)
    assert used(results) == "fp32"
    assert results.summary["precision"]["why"]
    np.testing.assert_array_equal(results.mean, gpu.run(small, x, option).mean)


@pytest.mark.parametrize("first_row", [0, 40])
def test_auto_takes_float32_where_rounding_shows_on_any_number_of_ranks(gpu, shifted, first_row):
    x = torch.randn(60, 12)
    assert used(gpu.run(shifted, x, *AUTO)) == "fp16"
    x[first_row:, 0] = 300
    exact = gpu.run(shifted, x, "--batch-size", 7)
    for ranks, split in [(1, "auto"), (3, "samples"), (2, "rows")]:
        results = gpu.run(shifted, x, *AUTO, "--batch-size", 7, "--split", split, ranks=ranks)
        assert used(results) == "fp32"
        assert results.log.count("fp16 won't do: its rounding") == 1
        assert results.summary["precision"]["rounding"]["mean_shift"] > 0.1
        assert_close(results.mean, exact.mean, 1e-6)


def test_more_samples_leave_less_room_for_rounding(gpu, shifted):
    x = torch.randn(3, 12) + 2 * torch.eye(12)[0]
    assert used(gpu.run(shifted, x, *AUTO, "--samples", 10)) == "fp16"
    assert used(gpu.run(shifted, x, *AUTO, "--samples", 100_000)) == "fp32"


def squashed():
    return nn.Sequential(nn.Dropout(), nn.Linear(64, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2))


def rectified():
    """cuDNN's ReLU turns the NaN that comes of an overflow into 0."""
    layers = [layer for _ in range(4) for layer in (nn.Conv1d(8, 8, 3, padding=1), nn.ReLU())]
    layers[0].weight.data *= 30
    return nn.Sequential(
        nn.Unflatten(1, (8, 8)), *layers, nn.Flatten(), nn.Dropout(), nn.Linear(64, 2)
    )


@pytest.mark.parametrize("make", [squashed, rectified])
def test_an_overflow_in_one_row_is_found_though_the_output_hides_it(gpu, make):
    x = torch.randn(200, 64)
    model = make()
    if make is squashed:
        model[1].weight.data *= 10
    path = gpu.export(model, x)
    # The audit takes the largest row, which is not the one that overflows.
    x[20, 5] = 2.1e4
    x[150] = 2e4 * x[150].sign()
    exact = gpu.run(path, x, "--batch-size", 100)
    results = gpu.run(path, x, *AUTO, "--batch-size", 100, ranks=2)
    assert results.summary["precision"]["why"] == "a value is NaN or too large for it"
    assert_close(results.mean, exact.mean)
    assert "too large for --precision fp16" in gpu.refusal(path, x, "--precision", "fp16")


def test_a_nan_that_rounding_makes_is_no_error(gpu):
    def forward(m, x):
        return m.last(m.drop(x[:, 1:])) + 0 * m.one(x[:, :1].abs()).log()[:, :1] @ m.row

    one = nn.Linear(1, 1, bias=False)
    nn.init.ones_(one.weight)
    parts = {"drop": nn.Dropout(), "last": nn.Linear(11, 2), "row": nn.Parameter(torch.ones(1, 2))}
    x = torch.randn(300, 12)
    x[177, 0] = 1e-12
    results = gpu.run(gpu.export(Function(forward, one=one, **parts), x), x, *AUTO)
    assert used(results) == "fp32"


def interrupted(results, lab, n_rows, **changes):
    """The folder as a kill after `n_rows` would have left it, with zeros in the other means."""
    out = lab.path()
    shutil.copytree(results.folder, out / ".partial")
    (out / ".partial/summary.json").unlink()
    np.load(out / ".partial/mean.npy", "r+")[n_rows:] = 0
    record = {"format_version": 1, "rows_done": n_rows, "identity": results.summary["identity"]}
    (out / ".partial/checkpoint.json").write_text(json.dumps(record | changes))
    return out


def test_a_resumed_run_keeps_the_choice(gpu, shifted):
    x, options = torch.randn(60, 12), (*AUTO, "--batch-size", 10)
    rounded, exact = gpu.run(shifted, x, *options), gpu.run(shifted, x, "--batch-size", 10)
    out = interrupted(rounded, gpu, 30, precision={"arithmetic": "fp16", "why": ""})
    resumed = gpu.run(shifted, x, *options, "--resume", out=out)
    assert (used(resumed), resumed.summary["resumed_from_row"]) == ("fp16", 30)
    np.testing.assert_array_equal(resumed.mean, rounded.mean)

    kept = {"arithmetic": "split", "why": "a later row"}
    out = interrupted(exact, gpu, 30, precision=kept, identity=rounded.summary["identity"])
    resumed = gpu.run(shifted, x, *options, "--resume", out=out)
    assert resumed.summary["precision"]["why"] == "a later row"
    np.testing.assert_array_equal(resumed.mean, exact.mean)

    # Release 0.1's checkpoints name no arithmetic, and its default was fp32.
    resumed = gpu.run(shifted, x, *options, "--resume", out=interrupted(exact, gpu, 30))
    assert (used(resumed), resumed.summary["resumed_from_row"]) == ("fp32", 30)
    assert_close(resumed.mean, exact.mean, 1e-6)


def test_the_checkpoint_has_the_choice(mock, shifted):
    x = torch.randn(60, 12)
    x[20:40, 0] = 300
    x[55] = torch.nan
    out = mock.path()
    options = (*AUTO, "--batch-size", 5, "--checkpoint-every", 0)
    assert "row 55" in mock.refusal(shifted, x, *options, out=out)
    kept = json.loads((out / ".partial/checkpoint.json").read_text())["precision"]
    assert kept["arithmetic"] == "split"
    assert "its rounding" in kept["why"]


@pytest.mark.parametrize("shape", [(256,), (16, 40), (16, 9, 8), (8, 5, 4, 6)])
def test_float32_is_within_2e_5_of_float64(gpu, shape):
    def layer():
        if len(shape) == 1:
            return nn.Linear(256, 256)
        kind = f"Conv{'Transpose' * (len(layers) == 4)}{len(shape) - 1}d"
        return getattr(nn, kind)(shape[0], shape[0], 3, padding=1)

    layers = []
    for _ in range(4):
        layers += [layer(), nn.LeakyReLU(0.3)]
        layers[-2].weight.data *= 2
    model, x = nn.Sequential(nn.Dropout(0.25), *layers), torch.randn(3, *shape)
    results = gpu.run(gpu.export(model, x), x, "--samples", 4, "--save-samples")
    assert results.summary["precision"]["split_products"]
    masked = x.double() * torch.tensor(keep_masks(0, 0, 0.25, 4, range(3), shape)) / 0.75
    expected = model[1:].double()(masked.flatten(0, 1)).detach().numpy()
    error = np.linalg.norm(results.samples.ravel() - expected.ravel()) / np.linalg.norm(expected)
    assert error < 2e-5


def test_split_products_give_way_where_terms_cancel(gpu):
    first = nn.Linear(256, 256, bias=False)
    first.weight.data -= first.weight.data.mean(1, keepdim=True)
    model = Function(lambda m, x: m.first(m.drop(x) + 30), drop=nn.Dropout(), first=first)
    x = torch.randn(3, 256)
    results = gpu.run(gpu.export(model, x), x)
    assert results.summary["precision"] == {"used": "fp32", "split_products": False}
    assert results.summary["work"]["rewrites"] == "all"


@pytest.mark.parametrize("name", ["unet", "bert"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.15), ("tf32", 0.02)])
def test_an_explicit_precision_is_honoured(gpu, name, precision, tolerance):
    model, inputs = zoo.MODELS[name]()
    path, options = gpu.export(model, inputs), ("--output", 0, "--samples", 3, "--save-samples")
    results = gpu.run(path, inputs, *options, "--precision", precision)
    assert (used(results), results.summary["work"]["rewrites"]) == (precision, "all")
    assert_close(results.samples, gpu.run(path, inputs, *options).samples, tolerance)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_precision_that_changes_the_spread_is_refused(gpu, is_late):
    model, x = mlp(12, 1), torch.randn(60, 12)
    model = Function(lambda m, x: m.last(m.body(x) + x[:, :1]), body=model, last=nn.Linear(1, 1))
    path = gpu.export(model, x)
    assert gpu.run(path, x, "--precision", "bf16").summary["work"]["rewrites"] == "all"
    x[50 if is_late else 0 :, 0] = 3000
    x[50 if is_late else 0 :, 1:] *= 1000
    assert "changes the spread" in gpu.refusal(path, x, "--precision", "bf16")
