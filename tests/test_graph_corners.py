"""Graphs that were once read as another model than the one that was saved."""

import warnings

import pytest
import torch
from torch import nn

from harness import Function, assert_close, call
from reference_masks import keep_masks


def trace(model, x):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(model, x, check_trace=False)


def sites_of(results):
    return [(site["name"], site["kind"], site["rate"]) for site in results.summary["sites"]]


def test_written_attention_is_attention_in_any_file(lab):
    def attend(m, x):
        h = m.before(x)
        return m.drop((h @ h.mT).softmax(2)) @ h

    model = Function(attend, before=nn.Dropout(0.1), drop=nn.Dropout(0.2))
    x = torch.randn(3, 5, 4)
    results = lab.run(lab.export(model, x), x, "--attention-dropout", 0.5, "--samples", 2)
    assert sites_of(results) == [("before", "element", 0.1), ("drop", "attention", 0.5)]
    path = lab.save(trace(model.train(), x))
    plan = call("inspect", path, "--input", lab.array(x), "--graph").stdout
    assert "dropcast::written_attention(" in plan


def test_a_mask_that_is_applied_in_place_leaves_the_input_alone(lab):
    def drop_and_skip(_, x):
        mask = torch.empty_like(x).bernoulli_(0.5)
        return (x / 0.5).mul_(mask) + x

    x = torch.ones(4, 8)
    samples = lab.samples(lab.save(trace(Function(drop_and_skip), x)), x, 4)
    assert set(samples.flat) == {1, 3}


def test_a_scripted_rrelu_draws(lab):
    path = lab.save(torch.jit.script(nn.Sequential(nn.RReLU(0.1, 0.9)).eval()))
    samples = lab.samples(path, -torch.ones(4, 8), 8)
    assert -0.9 <= samples.min() < -0.8
    assert -0.2 < samples.max() <= -0.1


def test_a_script_that_holds_a_trace_in_eval_mode_is_refused(lab):
    x = torch.randn(3, 4)
    skip = Function(lambda m, h: h + m.drop(h).tanh(), drop=nn.Dropout()).eval()
    path = lab.save(torch.jit.script(nn.Sequential(trace(skip, x), nn.Dropout())))
    assert "which is which" in lab.refusal(path, x, "--sites=*")


@pytest.mark.parametrize(
    "module",
    [lambda _, x: x.mean(1).tanh(), lambda m, x: m.scale * x],
    ids=["a mean first", "a weight first"],
)
def test_added_dropout_is_on_the_input_whatever_comes_first(lab, module):
    model = nn.Sequential(Function(module, scale=nn.Parameter(torch.randn(4))))
    x = torch.randn(3, 5, 4)
    options = "--add-dropout", "0=0.5", "--samples", 2, "--save-samples"
    results = lab.run(lab.save(trace(model, x)), x, *options)
    (site,) = results.summary["sites"]
    masks = torch.tensor(keep_masks(0, site["number"], 0.5, 2, range(3), (5, 4)))
    assert_close(results.samples, torch.stack([model(x * mask * 2) for mask in masks]))


@pytest.mark.parametrize(
    "mix",
    [lambda x: torch.isin(x.long(), x.long() + 2).float(), lambda x: x.renorm(2, 1, 10.0)],
    ids=["isin", "renorm"],
)
def test_mixing_that_small_values_hide_is_refused(lab, mix):
    model, x = Function(lambda m, x: m.drop(mix(x)), drop=nn.Dropout()), torch.rand(4, 6)
    assert "mixes rows" in lab.refusal(lab.save(trace(model, x)), x)
