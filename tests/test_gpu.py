"""The GPU's path against the CPU's, on the same masks. Without a GPU, it runs on the mock."""

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from harness import Function, assert_close, error_of, mlp


@pytest.fixture(autouse=True)
def _never_wait_while_computing(monkeypatch):
    monkeypatch.setenv("MOCK_GPU_FAULT", "waits")


def compare(gpu, lab, model, data, *options, ranks=1):
    """Every array but those that rounding can flip."""
    ours = gpu.run(model, data, *options, ranks=ranks)
    theirs = lab.run(model, data, *options, "--device", "cpu")
    assert ours.summary["ranks"][0]["device"] != "cpu"
    assert ours.summary["work"]["rewrites"] == theirs.summary["work"]["rewrites"]
    assert set(ours) == set(theirs)
    for name, expected in theirs.items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(
                ours[name], expected, 2e-3, 1e-3 * np.nanmean(np.abs(expected)) + 1e-6, err_msg=name
            )
        else:
            assert np.mean(ours[name] != expected) < 0.01, name
    return ours


@pytest.mark.parametrize("name", zoo.MODELS)
def test_architectures(gpu, lab, name):
    model, inputs = zoo.MODELS[name]()
    options = ("--output", 0, "--samples", 11, "--save-samples", "--batch-size", 1)
    path = lab.export(model, inputs)
    exact = compare(gpu, lab, path, inputs, *options)
    assert exact.summary["work"]["plain_paths"] == []
    assert exact.summary["precision"] == {"used": "fp32", "split_products": True}
    rounded = gpu.run(path, inputs, *options, "--precision", "auto")
    assert rounded.summary["precision"]["used"] == "fp16", rounded.log
    assert_close(rounded.samples, exact.samples, 2e-2)


@pytest.mark.parametrize("name", ["encoder", "lstm"])
def test_scripted_and_fixed_batch_files(gpu, lab, name):
    model, inputs = zoo.MODELS[name]()
    for program in (torch.jit.script(model), torch.export.export(model.train(), (), inputs)):
        compare(gpu, lab, lab.save(program), inputs, "--samples", 5)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, []),
        (3, ["--sampler", "stratified", "--block-size", 8]),
        (2, ["--split", "rows", "--same-masks", "--save-samples"]),
        (2, ["--transport", "mpi"]),
    ],
)
def test_classification_replays_its_tiles(gpu, lab, small, ranks, options):
    x, y = torch.randn(50, 12), torch.randint(5, (50,))
    options = ["--task", "classification", "--labels", y, "--samples", 37, *options]
    results = compare(gpu, lab, small, x, *options, "--batch-size", 4, ranks=ranks)
    assert all(rank["replayed_tiles"] > 3 for rank in results.summary["ranks"])
    assert {"cuda", "nccl", "libtorch", "mpi"} <= set(results.summary["versions"])


def test_a_tolerance(gpu, lab, small, monkeypatch):
    monkeypatch.delenv("MOCK_GPU_FAULT")  # The host must learn which rows go on.
    options = ("--task", "classification", "--samples", 400, "--tolerance", 0.015)
    assert len(set(compare(gpu, lab, small, torch.randn(30, 12), *options).n_samples)) > 1


def test_regression(gpu, lab):
    x, y = torch.randn(20, 12), torch.randn(20, 1)
    options = ("--task", "regression", "--labels", y, "--output-kind", "mean-log-variance")
    compare(gpu, lab, lab.export(mlp(12, 2), x), x, *options, "--batch-size", 3, ranks=2)


@pytest.mark.parametrize(
    "transforms", [[], ["hflip", "crop:1", "color-jitter:0.2,0.2,0.2,0.1", "cutout:1,2", "noise"]]
)
def test_segmentation(gpu, lab, transforms):
    x, y = torch.rand(6, 3, 8, 8), torch.randint(3, (6, 8, 8))
    options = [f"--augment={spec}" for spec in transforms]
    options += ["--task", "segmentation", "--labels", y, "--normalize", "imagenet"]
    compare(gpu, lab, lab.export(zoo.unet()[0], x), x, *options, "--batch-size", 2)


@pytest.mark.parametrize(
    ("drop", "convolve", "shape"),
    [(nn.Dropout2d, nn.Conv2d, (9, 8)), (nn.Dropout1d, nn.Conv1d, (9,))],
)
def test_a_convolution_after_channel_dropout(gpu, lab, drop, convolve, shape):
    model = nn.Sequential(
        convolve(2, 6, 3), drop(0.4), nn.ReLU(), convolve(6, 5, 3, 2, 1), nn.ReLU(), nn.Dropout()
    )
    x = torch.randn(5, 2, *shape)
    compare(gpu, lab, lab.export(model, x), x, "--samples", 21, "--save-samples")


def test_padded_sequences(gpu, lab):
    model, _ = zoo.bert()
    mask = (torch.arange(16) < torch.randint(3, 17, (20, 1))).long()
    inputs = {"input_ids": torch.randint(1, 20, (20, 16)) * mask, "attention_mask": mask}
    path = lab.export(model, inputs, dynamic_axes=[1])
    results = compare(gpu, lab, path, inputs, "--output", 0, "--save-samples", "--batch-size", 5)
    assert results.summary["work"]["padding_trimmed"]


def test_a_replay_draws_new_masks_for_each_sample(gpu, lab):
    model = Function(
        lambda m, x: x @ nn.functional.dropout(m.weight), weight=nn.Parameter(torch.randn(6, 4))
    )
    x = torch.randn(5, 6)
    results = compare(gpu, lab, lab.torch_export(model, x), x, "--samples", 20, "--save-samples")
    assert results.summary["ranks"][0]["replayed_tiles"] == 19


def test_a_model_that_waits_for_the_gpu_runs_without_graphs(gpu, lab, monkeypatch):
    monkeypatch.delenv("MOCK_GPU_FAULT")

    def forward(m, x):
        h = m.drop(x)
        return torch.zeros_like(h).masked_scatter(h > 0, h[h > 0])

    x = torch.randn(9, 6)
    model = lab.torch_export(Function(forward, drop=nn.Dropout()), x)
    assert compare(gpu, lab, model, x, "--batch-size", 1).summary["ranks"][0]["replayed_tiles"] == 0


def test_a_failed_capture_costs_no_result(mock, lab, small, monkeypatch):
    monkeypatch.setenv("MOCK_GPU_FAULT", "capture")
    results = compare(mock, lab, small, torch.randn(9, 12), "--batch-size", 1)
    assert results.summary["ranks"][0]["replayed_tiles"] == 0


@pytest.mark.parametrize("free_bytes", [3_000_000, 200_000])
def test_tiles_shrink_when_memory_runs_out(mock, lab, small, monkeypatch, free_bytes):
    monkeypatch.setenv("MOCK_GPU_FREE_BYTES", str(free_bytes))
    results = compare(
        mock, lab, small, torch.randn(40, 12), "--samples", 1000, "--task", "classification"
    )
    shrunk = results.summary["ranks"][0]["shrunk_to"]
    assert shrunk["tile_rows"] * shrunk["tile_samples"] < 40 * 1000 / 4
    assert "is out of memory, and goes on with the same masks" in results.log


def test_memory_that_no_tile_fits_is_an_error(mock, monkeypatch):
    monkeypatch.setenv("MOCK_GPU_FREE_BYTES", "2000000")
    x = torch.randn(300, 1000)
    assert "out of memory" in error_of(mock.call(mock.export(nn.Dropout(), x), x), 1)


def test_a_faulty_kernel_is_found_at_the_start(mock, small, monkeypatch):
    monkeypatch.setenv("MOCK_GPU_FAULT", "kernel")
    out = mock.path()
    assert "can't be trusted" in error_of(mock.call(small, torch.ones(3, 12), out=out), 1)
    assert not out.exists()


@pytest.mark.parametrize(
    ("fault", "devices", "reason"),
    [
        ("nccl", "0,1,2", "damaged data"),
        ("mig", "0,1,2", "MIG"),
        ("", "0,1,1", "ranks 1 and 2 share"),
    ],
)
def test_all_ranks_move_to_mpi_where_nccl_cannot_serve(
    mock, lab, small, monkeypatch, fault, devices, reason
):
    monkeypatch.setenv("MOCK_GPU_FAULT", fault)
    x, options = torch.randn(9, 12), ["--device", "cuda", "--devices", devices]
    results = mock.run(small, x, *options, ranks=3)
    assert_close(results.mean, lab.run(small, x).mean)
    assert results.summary["transport"] == "mpi"
    assert reason in results.summary["why_not_nccl"]
    assert results.log.count(reason) == 1
    assert reason in mock.refusal(small, x, *options, "--transport", "nccl", ranks=3)


def test_ranks_take_their_gpus_in_bus_order(mock, small):
    summary = mock.run(small, torch.ones(3, 12), "--device", "cuda", ranks=3).summary
    assert [rank["device"] for rank in summary["ranks"]] == ["mock:3", "mock:2", "mock:1"]
    assert summary["transport"] == "nccl"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_state_that_is_repeated_or_a_view(gpu, lab, kind):
    def forward(m, x):
        state = m.start(x[:, 0]).view(-1, 2, 6).transpose(0, 1)
        return m.rnn(x, (state, state.tanh()) if kind is nn.LSTM else state)[0]

    rnn = kind(8, 6, 2, dropout=0.4, batch_first=True)
    model, x = Function(forward, rnn=rnn, start=nn.Linear(8, 12)), torch.randn(3, 5, 8)
    results = compare(gpu, lab, lab.export(model, x), x, "--save-samples")
    assert results.summary["work"]["rewrites"] == "all"


def test_float32_is_never_tf32_whatever_the_file_says(gpu, lab):
    model, inputs = zoo.unet()
    path = lab.save(torch.jit.trace(model.train(), inputs["x"], check_trace=False))
    expected = lab.samples(path, inputs, 4, "--device", "cpu")
    for options in ([], ["--no-rewrites"]):
        assert_close(gpu.samples(path, inputs, 4, *options), expected, 2e-5)
    coarse = gpu.run(path, inputs, "--samples", 4, "--save-samples", "--precision", "tf32")
    assert_close(coarse.samples, expected, 2e-2)
    assert coarse.summary["audit"]["largest_difference"] > 1e-5
    assert coarse.summary["work"]["rewrites"] == "all"
