"""Where a model's rows are follows from its structure, whatever the first of them hold."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zoo
from harness import Function, assert_close, assert_same_distribution, call

WAYS = ["ours", "fixed at 1", "fixed at 2", "fixed at 4", "trace of 1", "trace of 4"]


def save(lab, way, model, x):
    if way == "ours":
        return lab.export(model, x)
    example = x[: int(way[-1])].clone()
    if way.startswith("fixed"):
        return lab.torch_export(model.train(), example, dynamic=False)
    return lab.save(torch.jit.trace(model.train(), example, check_trace=False))


def dropping(function, **parts):
    return Function(lambda m, x: function(m, m.drop(x)), drop=nn.Dropout(0.3), **parts)


def rows_with_blank_start(*shape):
    x = torch.randn(7, *shape)
    x[:4] = 0
    return x


def last_positive(h):
    return (h[:, :, 0] > 0).sum(1).clamp_min(1) - 1


def by_flat_index(_, h):
    return h.reshape(-1, 4)[torch.arange(h.size(0)) * 4 + last_positive(h)]


def write_by_index(_, h):
    h = h.clone()
    h[torch.arange(h.size(0)), last_positive(h)] = 7.0
    return h


def write_to_a_diagonal(_, h):
    h = h.clone()
    h.diagonal(0, 1, 2).mul_(3)
    return h


SEPARATE = {
    "indexed by row number": lambda _, h: h[torch.arange(h.size(0)), last_positive(h)],
    "indexed by flat offset": by_flat_index,
    "written by row number": write_by_index,
    "written through a diagonal": write_to_a_diagonal,
    "heads first": lambda _, h: torch.cat(torch.cat(h.chunk(2, 2)).softmax(1).chunk(2), 2),
    "rows last": lambda _, h: h.permute(1, 2, 0).cumsum(0).reshape(16, -1).t(),
    "sequence first out": lambda _, h: h.transpose(0, 1).tanh().transpose(0, 1),
    "repeated": lambda _, h: h.repeat_interleave(2, 0).view(-1, 8, 4) + h.repeat(1, 2, 1),
    "without a rule": lambda _, h: torch.linalg.matrix_exp(h / 4) + torch.cdist(h, h.flip(1) + 9),
    "squeezed": lambda _, h: h.mean(1, keepdim=True).squeeze().view(-1, 4),
    "sizes from data": lambda _, h: torch.zeros_like(h).masked_scatter(h > 0, h[h > 0] * 2),
    "in bags": lambda _, h: F.embedding_bag((h[:, 0] > 0).long(), torch.arange(6.0).view(2, 3)),
    "repeated unevenly": lambda _, h: h.repeat_interleave(torch.tensor([1, 0, 3, 2]), 1),
    "shaped like one row": lambda _, h: h + torch.ones_like(h[0]),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_rows_that_stay_apart_give_the_same_samples_from_every_file(lab, name):
    model, x = dropping(SEPARATE[name]), rows_with_blank_start(4, 4)
    dropped = torch.tensor(lab.samples(lab.export(model.drop, x), x, 3))
    expected = torch.stack([SEPARATE[name](None, sample) for sample in dropped])
    for way in WAYS:
        results = lab.run(save(lab, way, model, x), x, "--samples", 3, "--save-samples")
        assert_close(results.samples, expected)
        assert results.summary["audit"]["mismatches"] == []


MIXING = {
    "aten::roll": lambda _, z: z + z.roll(1, 0) + torch.tensor([0, 0, -1e9]),
    "aten::flip": lambda _, z: torch.where(z == -999, z.flip(0), z),
    "aten::softmax": lambda _, z: z + 0 * z.softmax(0),
    "aten::matmul": lambda _, z: z @ z.t() @ z,
    "aten::slice": lambda _, z: z - z[:1],
    "aten::add": lambda _, z: z + torch.arange(z.size(0))[:, None] / 2,
    "aten::sum": lambda _, z: z * (z > 1e6).sum().clamp_min(1),
    "aten::index": lambda _, z: z[(z[:, 0] > 1e6).long()],
}


@pytest.mark.parametrize("way", ["ours", "fixed at 4", "trace of 4"])
@pytest.mark.parametrize("culprit", MIXING)
def test_mixing_is_refused_whatever_the_rows_hold(lab, culprit, way):
    x = torch.zeros(4, 3)
    message = lab.refusal(save(lab, way, dropping(MIXING[culprit]), x), x)
    assert culprit in message
    assert "mixes rows" in message


@pytest.mark.parametrize(
    "function",
    [
        lambda _, z: z / z.size(0),
        lambda _, z: z - z[z > 0].sum(),
        lambda _, z: z.reshape(3, -1).softmax(1).view(-1, 3),
    ],
    ids=["the batch size", "a size from the data", "a reshape across rows"],
)
def test_what_the_structure_leaves_open_is_compared_with_rows_alone(lab, function):
    x = torch.zeros(4, 3)
    assert "mixes rows" in lab.refusal(lab.export(dropping(function), x), x)


def test_a_trace_with_its_batch_size_built_in(lab):
    model, x = dropping(lambda _, h: h.view(len(h), -1).softmax(1).view_as(h)), torch.randn(7, 2, 4)
    traced = save(lab, "trace of 4", model, x)
    assert_close(lab.samples(traced, x, 3), lab.samples(lab.export(model, x), x, 3))


def bayesian_layer(m, x):
    return F.linear(x, m.weight + 0.3 * torch.randn_like(m.weight), torch.randn(2))


def noise_on_folded_rows(_, x):
    folded = x.view(-1, 4, 2).transpose(0, 1).reshape(-1, 2)
    return (folded + torch.randn(folded.shape)).view(4, -1, 2).transpose(0, 1).flatten(1)


DRAWS = {
    "on weights with two lines": bayesian_layer,
    "on folded rows": noise_on_folded_rows,
    "once for all rows": lambda _, x: x * torch.rand(1, 8).expand(x.size(0), -1),
    "on weights that meet a blank state": lambda m, x: x
    + torch.ones(x.size(0), 2) @ F.dropout(m.weight),
    "an integer mask": lambda _, x: x * (torch.rand_like(x) > 0.3).int() / 0.7,
    "before a power in place": lambda _, x: F.dropout(x).abs().pow_(0.5),
}


@pytest.mark.parametrize("way", ["dynamic", "fixed at 1", "fixed at 2", "trace of 2"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_rows_where_its_uses_need_them(lab, name, way):
    model = Function(DRAWS[name], weight=nn.Parameter(torch.randn(2, 8)))
    x = torch.randn(5, 8)
    path = lab.torch_export(model, x) if way == "dynamic" else save(lab, way, model, x)
    results = lab.run(path, x, "--samples", 800)
    assert_same_distribution(results, torch.stack([model(x) for _ in range(800)]))
    assert results.summary["work"]["rewrites"] == "all"


@pytest.mark.parametrize(
    "size",
    [
        lambda n: (n + 7) & ~7,
        lambda n: n | 8,
        lambda n: n + (-n & 7),
        lambda n: n << 1,
        lambda n: n + (n >> 1),
    ],
)
def test_bit_arithmetic_on_sizes(lab, size):
    model = dropping(lambda _, x: F.pad(x, (0, size(x.shape[1]) - x.shape[1])).mean(1, True))
    path, x = lab.export(model, torch.randn(2, 6), dynamic_axes=[1]), torch.randn(5, 7)
    assert_close(lab.run(path, x, "--no-dropout").mean, model.eval()(x))


@pytest.mark.parametrize("name", ["unet", "lstm", "encoder", "multihead attention alone"])
def test_every_kind_of_file_gets_the_same_plan(lab, name):
    model, inputs = zoo.MODELS[name]()
    x = torch.randn(4, *inputs["x"].shape[1:])
    plans = []
    for way in ("ours", "fixed at 4", "trace of 4"):
        text = call("inspect", save(lab, way, model, x), "--input", lab.array(x), "--graph").stdout
        plans.append(re.sub("  #.*", "", text[text.index("shared part:") :]))
    assert plans[0] == plans[1] == plans[2]


def test_a_fill_value_stays_in_its_receptive_field(lab):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Dropout(1e-9))
    x = torch.randn(6, 16, 24, 24)
    x[3, :, 9, 9], x[4, 5, :13], x[5] = 1e9, -9999, x[5] * 1e-4
    x[5, :, 4, 4] = 100
    results = lab.run(lab.export(model, x), x, "--no-audit")
    np.testing.assert_allclose(results.mean, model.eval()(x).detach(), atol=2e-3)
