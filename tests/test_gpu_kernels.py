"""Which kernels a GPU's plan takes, what they move, and what stands in for one that fails."""

import collections

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gpu_workloads import WORKLOADS
from harness import Function, assert_close
from reference_masks import keep_masks


def launches(mock, monkeypatch, *arguments):
    """The results, and the name and the bytes of each launch while computing."""
    log = mock.path(".log")
    monkeypatch.setenv("MOCK_GPU_LOG", str(log))
    monkeypatch.setenv("MOCK_GPU_FAULT", "capture")  # A replay would count as no launch.
    monkeypatch.setenv("MOCK_GPU_TOTAL_BYTES", str(80 << 30))
    results = mock.run(*arguments)
    lines = [line.split() for line in log.read_text().splitlines()]
    return results, [(name, int(n_bytes)) for name, n_bytes in lines]


# A row's shape, the rows and the samples, which make one tile.
SIZES = {
    "mlp": ((1, 28, 28), 4, 64),
    "lenet": ((1, 28, 28), 2, 16),
    "head": ((3, 64, 64), 8, 8),
    "wide-resnet": ((3, 16, 16), 2, 8),
    "unet": ((1, 32, 32), 2, 8),
    "unet3d": ((1, 16, 16, 16), 1, 8),
    "bert": ((64,), 2, 8),
}
# The launches and bytes of hand-written prototypes, which ran on an H100 at 1.8 to 8.5 times
# PyTorch's speed, counted in the same way on the same narrow models and sizes. Then the launches
# that they leave out: sending the rows' ids, and the last layers and statistics of all but the
# mlp and the U-Nets. There is no prototype of lenet, whose figures are this plan's.
PROTOTYPES = {
    ("mlp", "auto"): (10, 1_841_456, 6),
    ("mlp", "fp32"): (10, 3_448_720, 6),
    ("lenet", "auto"): (22, 7_132_688, 0),
    ("head", "auto"): (88, 6_306_848, 6),
    ("wide-resnet", "auto"): (66, 21_482_496, 9),
    ("unet", "auto"): (51, 8_778_864, 3),
    ("unet3d", "auto"): (232, 17_666_032, 0),
    ("bert", "auto"): (31, 21_129_728, 7),
    ("bert", "fp32"): (33, 57_316_352, 7),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_launches_and_traffic_are_the_prototypes(mock, monkeypatch, name):
    work, (shape, n_rows, n_samples) = WORKLOADS[name], SIZES[name]
    x = work.rows(n_rows, shape)
    example = work.rows(4, shape)
    path = mock.export(work.model(example, shrink=8), example)
    for precision in [precision for key, precision in PROTOTYPES if key == name]:
        options = ("--task", work.task, "--samples", n_samples, "--precision", precision)
        results, all_calls = launches(mock, monkeypatch, path, x, *options)
        assert results.summary["precision"]["used"] == precision.replace("auto", "fp16")
        assert results.summary["work"]["plain_paths"] == []
        # The prototypes don't look for overflow, which costs one read of a fused layer's result.
        watched = [n_bytes for kernel, n_bytes in all_calls if kernel == "watch"]
        fused = [n_bytes for kernel, n_bytes in all_calls if "cudnn" in kernel]
        assert sum(watched) <= 0.4 * sum(fused)
        calls = [call for call in all_calls if call[0] != "watch"]
        n_launches, n_bytes, n_left_out = PROTOTYPES[name, precision]
        assert len(calls) <= n_launches + n_left_out, calls
        assert sum(n for _, n in calls) <= 1.07 * n_bytes, calls


def written(scores, values, drop):
    return drop(scores.softmax(-1)) @ values


CAUSAL = torch.ones(20, 20).triu(1).bool()
ATTENTION = {
    "scaled": lambda q, k, v, drop: written(q @ k.mT / 3, v, drop),
    "biased": lambda q, k, v, drop: written(CAUSAL.cumsum(1).sin() + q @ k.mT * 0.2, v, drop),
    "filled": lambda q, k, v, drop: written((q @ k.mT).masked_fill(CAUSAL, -torch.inf), v, drop),
    "filled by row": lambda q, k, v, drop: written(
        torch.where(k[:, :1, None, :, 0] > 2, q @ k.mT, -1e4), v, drop
    ),
    "einsum": lambda q, k, v, drop: torch.einsum(
        "bhij,bhjd->bhid", drop(torch.einsum("b h i d, b h j d -> b h i j", q, k).softmax(-1)), v
    ),
    "without dropout": lambda q, k, v, drop: written(q @ k.mT, drop(v), lambda x: x),
}
NOT_ATTENTION = {
    "over the queries": lambda q, k, v, drop: drop((q @ k.mT).softmax(-2)) @ v,
    "scaled last": lambda q, k, v, drop: written((q @ k.mT + CAUSAL.float()) * 3, v, drop),
    "read twice": lambda q, k, v, drop: (w := (q @ k.mT).softmax(-1)) @ v + drop(w[..., :8]),
}


@pytest.mark.parametrize("cases", [ATTENTION, NOT_ATTENTION])
def test_written_out_attention_is_fused_where_it_is_the_same(mock, lab, monkeypatch, cases):
    def forward(m, x):
        x = m.drop(x)
        return torch.stack(
            [
                case(x + i, (x - i).sin() * 3, x.cos(), m.drop)
                for i, case in enumerate(cases.values())
            ],
            1,
        )

    x = torch.randn(2, 3, 20, 8)
    path = lab.export(Function(forward, drop=nn.Dropout(0.2)), x)
    options = ("--samples", 3, "--save-samples")
    results, calls = launches(mock, monkeypatch, path, x, *options)
    n_fused = collections.Counter(name for name, _ in calls)["attention"]
    assert n_fused == (len(cases) if cases is ATTENTION else 0)
    assert_close(results.samples, lab.run(path, x, *options, "--device", "cpu").samples, 1e-3)


class Everything(nn.Module):
    """It has a use for each kernel."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 128, 1)
        self.norm, self.wide, self.last = (
            nn.GroupNorm(4, 128),
            nn.Linear(128, 128),
            nn.Linear(128, 4),
        )

    def forward(self, x):
        h = self.norm(self.second(self.first(F.dropout(x, 0.2, self.training)).relu()))
        h = self.wide(h.flatten(2).mT).unflatten(2, (4, 32)).transpose(1, 2)
        h = F.scaled_dot_product_attention(h, h, h, dropout_p=0.2 * self.training)
        return self.last(h.mean(2).flatten(1))


FAULTS = {
    "bits": ["chains"],
    "chain": ["chains"],
    "group_pieces": ["group norms"],
    "attention": ["attention"],
    "aten::mm.dtype": ["wide products", "split products"],
    "aten::cudnn_convolution_relu": ["fused ReLU"],
    "moments": ["statistics"],
    "old": ["attention", "split products"],
}


def test_a_faulty_kernel_or_an_old_card_takes_the_plain_path_and_says_so(mock, lab, monkeypatch):
    x = torch.randn(3, 3, 6, 5)
    path, options = lab.export(Everything(), x), ("--task", "classification", "--samples", 5)
    expected = lab.run(path, x, *options, "--device", "cpu")
    for fault, kernels in {"": [], **FAULTS}.items():
        monkeypatch.setenv("MOCK_GPU_FAULT", fault)
        results = mock.run(path, x, *options, "--precision", "auto")
        notes = results.summary["work"]["plain_paths"]
        assert [note.split(":")[0] for note in notes] == kernels
        assert all(f"taking the plain path for {note}" in results.log for note in notes)
        assert results.summary["precision"]["used"] == ("fp32" if "chains" in kernels else "fp16")
        assert results.summary["work"]["rewrites"] == "all"
        assert_close(results.mean, expected.mean, 2e-3)


def test_odd_shapes_and_dtypes_take_the_plain_path_and_say_so(gpu, lab):
    def forward(m, x):
        h = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)
        return m.exact(m.drop(h).double())

    x = torch.randn(2, 1, 5, 130)
    path = lab.torch_export(Function(forward, drop=nn.Dropout(), exact=nn.Dropout()), x)
    results = gpu.run(path, x)
    (note,) = results.summary["work"]["plain_paths"]
    assert "scaled_dot_product_attention, exact: no fast kernel" in note
    assert_close(results.mean, lab.run(path, x, "--device", "cpu").mean)


@pytest.mark.parametrize("n_axes", [1, 2, 3])
def test_images_stay_channels_last(mock, lab, monkeypatch, n_axes):
    conv, pool, norm, drop = (
        getattr(nn, f"{name}{n_axes}d") for name in ("Conv", "MaxPool", "BatchNorm", "Dropout")
    )

    def forward(m, x):
        h = m.first(m.drop(x)).relu()
        h = (m.second(h) + h).relu()
        h = m.norm(m.pool(m.joined(torch.cat([h, m.other(h)], 1))))
        return m.last(m.channels(F.silu(h)))

    layers = {name: conv(8, 8, 3, padding=1) for name in ("first", "second", "other", "last")}
    parts = {"drop": nn.Dropout(), "pool": pool(2), "norm": norm(8), "channels": drop(0.3)}
    x = torch.randn(2, 8, *[5] * n_axes)
    path = lab.export(Function(forward, joined=conv(16, 8, 1), **layers, **parts), x)
    options = ("--samples", 4, "--save-samples")
    results, calls = launches(mock, monkeypatch, path, x, *options, "--precision", "auto")
    names = [name for name, _ in calls]
    model_names = set(names[names.index("bits") : len(names) - names[::-1].index("chain")])
    assert model_names == {
        *("bits", "chain", "watch", "aten::fill_", "aten::amax", "aten::_convolution"),
        *("aten::cudnn_convolution_relu", "aten::cudnn_convolution_add_relu"),
    }
    assert_close(results.samples, lab.run(path, x, *options, "--device", "cpu").samples, 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_workers_read_a_batch_side_by_side(gpu, lab, dtype):
    x, y = torch.randn(90, 5000, dtype=dtype), torch.arange(90) % 3
    path = lab.export(nn.Sequential(nn.Linear(5000, 3), nn.Dropout()), x.float())
    options = ["--task", "classification", "--labels", y, "--ood-input", x.flip(0)[:30]]
    results = gpu.run(path, x, *options, "--workers", 3, "--batch-size", 50)
    expected = lab.run(path, x, *options, "--device", "cpu")
    for name in ("mean", "ood_mean", "labels", "rows"):
        assert_close(results[name], expected[name], 1e-3)
    x[77, 4000] = torch.nan
    assert "row 77 of" in gpu.refusal(path, x, "--workers", 3)


@pytest.mark.parametrize("device", ["lab", "gpu"])
def test_each_step_of_a_chain_is_pytorchs(request, device):
    def steps(h):
        layers = [F.relu6, F.hardtanh, F.hardsigmoid, F.hardswish, F.selu, F.celu, F.elu, F.silu]
        return torch.stack(
            [
                *(layer(h) for layer in layers),
                F.leaky_relu(h, 0.2),
                F.gelu(h, approximate="tanh"),
                F.rms_norm(h, [7]),
                h.softmax(-1),
                torch.sub(h.tanh(), h, alpha=3),
                torch.add(h, h.sigmoid(), alpha=0.5),
                h.clamp(-1, 2),
                h / (h * h + 1),
                (h.sign() * 41 / 41).floor(),
            ],
            1,
        )

    lab, x = request.getfixturevalue(device), 3 * torch.randn(2, 3, 7)
    path = lab.export(Function(lambda m, x: steps(m.drop(x)), drop=nn.Dropout()), x)
    results = lab.run(path, x, "--samples", 5, "--save-samples", "--precision", "fp32")
    assert results.summary["work"]["rewrites"] == "all"
    masks = torch.as_tensor(keep_masks(0, 0, 0.5, 5, range(2), (3, 7)))
    assert_close(results.samples, torch.stack([steps(x * mask * 2) for mask in masks]), 1e-5)
