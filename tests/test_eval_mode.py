"""In eval mode, PyTorch loses draws, and takes a dropout's input for its output."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import Function, assert_close, mlp


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.Linear(6, 6), nn.Linear(6, 6), nn.Dropout(0.4)
        self.block = nn.Sequential(nn.Dropout(0.4), nn.Linear(6, 6))


class Skip(Parts):
    def forward(self, x):
        h = self.first(x)
        return h + self.second(self.drop(h))


class SkipAroundModule(Parts):
    def forward(self, x):
        h = self.first(x)
        return h + self.block(h)


class Sum(Parts):
    def forward(self, x):
        h = self.first(x)
        return h + F.dropout(h, 0.4, self.training)


class Named(Parts):
    def forward(self, x):
        h = self.first(x)
        dropped = self.drop(h)
        clean = h.tanh()
        return clean * self.second(dropped)


class Rebound(Parts):
    def forward(self, x):
        h = self.first(x)
        h = self.drop(h)
        return h + self.second(h)


class OfTemporary(Parts):
    def forward(self, x):
        h = self.drop(self.first(x))
        return h + self.second(h)


class Joined(Parts):
    def forward(self, x):
        h = self.first(x)
        return torch.cat([h, self.drop(h)], 1)


class Aliased(Parts):
    def forward(self, x):
        residual = x = self.second(x)
        x = self.drop(x)
        x = self.first(x)
        return x + residual


class TwoBranches(Parts):
    def forward(self, x):
        return self.drop(x).abs() + self.block[0](x).abs()


class Renamed(Parts):
    def forward(self, x):
        h = self.first(x)
        return self.second(self.drop(h).contiguous()) + h


def save_in_eval_mode(lab, model, x, way):
    model.eval()
    return lab.save(torch.jit.trace(model, x)) if way == "trace" else lab.torch_export(model, x)


WAYS = pytest.mark.parametrize("way", ["export", "trace"])


@WAYS
@pytest.mark.parametrize(
    "kind",
    [
        Skip,
        SkipAroundModule,
        Sum,
        Named,
        Rebound,
        OfTemporary,
        Joined,
        Aliased,
        TwoBranches,
        Renamed,
    ],
)
def test_dropout_that_was_off_and_has_several_uses_is_refused(lab, kind, way):
    model, x = kind(), torch.randn(3, 6)
    expected = lab.samples(lab.export(model, x), x, 8)
    if way == "export":
        assert_close(lab.samples(lab.torch_export(model.train(), x), x, 8), expected)
    path = save_in_eval_mode(lab, model, x, way)
    if way == "export" and torch.__version__.startswith(("2.10.", "2.11.")):  # These copy.
        assert_close(lab.samples(path, x, 8, "--sites=*"), expected)
    else:
        assert "which is which" in lab.refusal(path, x, "--sites=*")


def test_the_first_of_two_branches_is_tangled_too(lab):
    x = torch.randn(3, 6)
    path = save_in_eval_mode(lab, TwoBranches(), x, "trace")
    assert "which is which" in lab.refusal(path, x, "--sites", "drop")


@WAYS
def test_an_eval_mode_file_needs_its_sites_named(lab, way):
    model, x = mlp(), torch.randn(3, 12)
    path = save_in_eval_mode(lab, model, x, way)
    assert lab.refusal(path, x).endswith("give --sites '*'. It holds: 3, 6")
    assert_close(lab.samples(path, x, 8, "--sites=*"), lab.samples(lab.export(model, x), x, 8))
    assert_close(lab.run(path, x, "--no-dropout").mean, model(x))


@WAYS
def test_a_frozen_norm_shows_eval_mode_where_dropout_is_always_on(lab, way):
    model = Function(lambda m, x: F.dropout(m.norm(x)), norm=nn.BatchNorm1d(6))
    x = torch.randn(3, 6)
    with warnings.catch_warnings(action="ignore"):
        assert "saved in eval mode" in lab.refusal(save_in_eval_mode(lab, model, x, way), x)


class WhileTraining(Parts):
    def forward(self, x):
        if self.training:
            x = self.drop(x)
        return self.block(x)


def test_a_script_needs_no_such_step_and_keeps_what_it_calls_only_while_training(lab):
    model, x = WhileTraining().eval(), torch.randn(3, 6)
    results = lab.run(lab.save(torch.jit.script(model)), x, "--save-samples")
    assert [site["name"] for site in results.summary["sites"]] == ["drop", "block.0"]
    assert_close(results.samples, lab.samples(lab.export(model, x), x, 30))
