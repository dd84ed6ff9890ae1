"""Signatures, dtypes and random operations that real models have, and those that are refused."""

import json
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zoo
from harness import Function, assert_close, assert_same_distribution, call, mlp


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 9)
        self.head.weight = self.embed.weight

    def forward(self, ids, extra):
        hidden = self.embed(ids) + extra
        return {"logits": self.head(self.drop(hidden)), "a/b": hidden}


@pytest.mark.parametrize("is_scripted", [False, True])
def test_named_inputs_dict_outputs_and_tied_weights(lab, is_scripted):
    model, inputs = (
        TwoWay().eval(),
        {"extra": torch.randn(5, 4), "ids": torch.randint(9, (5,), dtype=torch.int32)},
    )
    path = lab.save(torch.jit.script(model)) if is_scripted else lab.export(model, inputs)
    results = lab.run(path, inputs, "--no-dropout")
    assert_close(results.mean, model(**inputs)["logits"])
    assert_close(results["mean.a_b"], model(**inputs)["a/b"])
    assert "logits, a/b" in lab.refusal(path, inputs, "--task", "classification")
    assert lab.run(path, inputs, "--task", "classification", "--output", "logits").mean.shape == (
        5,
        9,
    )
    assert "extra has no file" in lab.refusal(path, {"ids": inputs["ids"]})


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def test_a_tuple_output_is_picked_by_position_or_field(lab):
    model, x = Function(lambda m, x: Pair(m.drop(x), x + 1), drop=nn.Dropout()), torch.randn(3, 4)
    path = lab.export(model, x)
    assert_close(lab.run(path, x, "--output", "second", "--no-dropout").mean, x + 1)
    assert "no dropout" in lab.refusal(path, x, "--output", "1")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_take_float32_files_and_keep_their_masks(lab, dtype):
    model, x = mlp(), torch.randn(6, 12)
    expected = lab.samples(lab.export(model, x), x, 9)
    assert_close(lab.samples(lab.export(model.to(dtype), x.to(dtype)), x, 9), expected, 0.06)


def edit_archive(path, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(
                name, change(json.dumps(json.loads(data))) if name.endswith(".json") else data
            )
    return path


def test_a_model_saved_on_a_gpu_runs_on_the_ranks_device(lab):
    model = Function(
        lambda m, x: m.body(x.to(x.device, torch.float32)) + torch.arange(5, device=x.device),
        body=mlp(),
    )
    x = torch.randn(4, 12)
    on_gpu = '"type": "cuda", "index": 0'
    path = edit_archive(
        lab.export(model, x), lambda text: text.replace('"type": "cpu", "index": null', on_gpu)
    )
    assert on_gpu.encode() in path.read_bytes()
    assert_close(lab.run(path, x, "--no-dropout").mean, model.eval()(x))


def test_blocks_and_sizes_that_depend_on_data(lab):
    def forward(m, x):
        with torch.no_grad():
            scale = x.abs().amax(1, keepdim=True)
        y = m.drop(x / scale).clone()
        y[x > 0] = 0
        return y.squeeze()

    model, x = Function(forward, drop=nn.Dropout()), torch.randn(3, 6)
    assert_close(
        lab.run(lab.torch_export(model.eval(), x), x[:1], "--no-dropout").mean, model(x)[:1]
    )


DEPTH = {
    "bernoulli": lambda x: x * x.new_empty(x.shape[0], 1).bernoulli_(0.7).div_(0.7),
    "floor": lambda x: (lambda noise: x.div(0.7) * noise.floor_())(0.7 + torch.rand(x.shape[0], 1)),
    "compare": lambda x: x * (torch.rand_like(x) > 0.3).float() / 0.7,
}


@pytest.mark.parametrize("name", DEPTH)
def test_hand_written_dropout_is_one_site(lab, name):
    model, x = Function(lambda m, x: DEPTH[name](x) if m.training else x * 1), torch.randn(4, 5)
    path = lab.export(model, x)
    results = lab.run(path, x, "--samples", 2000)
    assert [(site["kind"], round(site["rate"], 6)) for site in results.summary["sites"]] == [
        ("element" if name == "compare" else "stochastic depth", 0.3)
    ]
    assert_same_distribution(results, zoo.sample_in_pytorch(model, {"x": x}, 2000))
    assert_close(lab.run(path, x, "--no-dropout").mean, x)


def test_other_draws_are_seeded_and_have_no_plain_pass(lab):
    def forward(m, x):
        draws = [
            torch.randn_like(x) * x,
            torch.rand(x.shape),
            torch.bernoulli(x.sigmoid()),
            torch.normal(x, 2.0),
            torch.empty_like(x).uniform_(-1, 3),
        ]
        return torch.cat(draws, 1)

    model, x = Function(forward), torch.randn(3, 4)
    path = lab.export(model, x)
    results = lab.run(path, x, "--samples", 3000, "--save-samples")
    assert_same_distribution(results, zoo.sample_in_pytorch(model, {"x": x}, 3000))
    assert np.array_equal(
        lab.samples(path, x, 20, "--batch-size", 2, ranks=2), results.samples[:20]
    )
    assert "can't turn off" in lab.refusal(path, x, "--no-dropout")


def test_a_query_that_sees_no_key_gives_zeros(lab):
    def forward(m, x):
        mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)
        return F.scaled_dot_product_attention(
            x, x[:, :1], x[:, 1:], mask, 0.3 if m.training else 0.0, enable_gqa=True
        )

    model, x = Function(forward), torch.randn(2, 2, 4, 3)
    results = lab.run(lab.export(model, x), x, "--samples", 2000)
    assert_same_distribution(results, zoo.sample_in_pytorch(model, {"x": x}, 2000))
    assert not results.mean[:, :, 0].any()


def counting(m, x):
    m.count.add_(1)
    return F.dropout(x) * m.count


REFUSED = {
    "aten::mean": Function(lambda m, x: F.dropout(x - x.mean(0))),
    "aten::cumsum": Function(lambda m, x: F.dropout(x).cumsum(0)),
    "aten::max": Function(lambda m, x: F.dropout(x) / x.max()),
    "without stored statistics": nn.Sequential(
        nn.BatchNorm1d(4, track_running_stats=False), nn.Dropout()
    ),
    "aten::randperm": Function(lambda m, x: F.dropout(x) + torch.randperm(4)),
    "aten::_standard_gamma": Function(lambda m, x: F.dropout(torch._standard_gamma(x.exp()))),
    "changes count": Function(counting, count=nn.Buffer(torch.zeros(()))),
    "training behaviour": nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Dropout()
    ),
    "depends on data": Function(
        lambda m, x: F.dropout(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    ),
    "look certain": nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)),
    "reaches the model's output": Function(lambda m, x: (F.dropout(x), x * 2)[1]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_right_is_refused(lab, cause):
    x = torch.randn(4, 4)
    assert cause in lab.refusal(lab.torch_export(REFUSED[cause], x), x)


def test_mixing_is_found_where_all_rows_are_alike(lab):
    x = torch.zeros(4, 4)
    assert "mixes rows" in lab.refusal(
        lab.torch_export(REFUSED["aten::cumsum"], x, dynamic=False), x[:1]
    )


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = -x
        return F.dropout(x, 0.5, self.training)


class Reading(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training) + torch.from_file("numbers", size=4)


class Doubling(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training) * (2 if self.training else 1)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Branching, "depends on data"),
        (Reading, "touches files"),
        (Doubling, "something else in training mode"),
    ],
)
def test_scripts_that_cannot_be_right_are_refused(lab, model, cause):
    assert cause in lab.refusal(lab.save(torch.jit.script(model())), torch.randn(3, 4))


def test_a_fused_trace_is_refused_with_the_remedy(lab):
    model, inputs = zoo.MODELS["encoder"]()
    with torch.no_grad():
        path = lab.save(torch.jit.trace(model.eval(), inputs["x"], check_trace=False))
    assert "hides its dropout. Save the model with dropcast.export" in lab.refusal(path, inputs)


def test_inspect_lists_what_the_model_has(lab, small):
    words = " ".join(call("inspect", small).stdout.split())
    for part in (
        "input float32 rows of [12]",
        "output float32 rows of [5]",
        "3 element 0.3 Dropout 6 element 0.3 Dropout",
        "frozen norms: 1 1",
        "shared arithmetic: 2",
    ):
        assert part in words
    script = lab.save(torch.jit.script(mlp()))
    assert "3 Dropout 0.3" in " ".join(call("inspect", script).stdout.split())
    assert "3 element 0.3" in " ".join(
        call("inspect", script, "--input", lab.array(torch.ones(1, 12))).stdout.split()
    )
