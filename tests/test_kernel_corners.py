"""Corners of the CPU's kernels, and of the exporter's watch over draws."""

import numpy as np
import pytest
import torch
from torch import nn

import dropcast
from harness import Function
from test_layers import check


@pytest.mark.parametrize("size", [1, 3])
def test_a_nan_stays_within_the_reach_of_a_narrow_kernel(lab, size):
    def run(m, x):
        return m.layers(x.sqrt()).nan_to_num(0).flatten(1)

    layers = nn.Sequential(nn.Dropout(0.2), nn.Conv1d(2, 2, size), nn.Tanh(), nn.Conv1d(2, 20, 1))
    x = torch.rand(4, 2, 21)
    x[2, 0, -1] = -1
    check(lab, Function(run, layers=layers), x, "convolve_lines")


def test_a_deep_stack_of_dilated_convolutions_ends(lab):
    """Unless each line is made once, the work grows exponentially with the depth."""
    layers = [nn.Conv2d(1, 1, 3, 1, (n, 1), (n, 1)) for n in [*range(1, 11)] * 3]
    for layer in layers:
        nn.init.constant_(layer.weight, 1 / 9)
        nn.init.zeros_(layer.bias)
    model = nn.Sequential(nn.Dropout(), *layers, nn.Flatten())
    check(lab, model, torch.rand(2, 1, 128, 64), "convolve_lines")


def own_draw(*shape):
    return torch.rand(shape, generator=torch.Generator())


RARE_EVENTS = {
    "list": (lambda _: own_draw(1).tolist()[0] < 1e-9, "out of PyTorch"),
    "numpy": (lambda _: torch.rand(1).numpy()[0] < 1e-9, "out of PyTorch"),
    "array": (lambda _: np.asarray(torch.rand(1))[0] < 1e-9, "out of PyTorch"),
    "with the input": (lambda h: own_draw() < 1e-9 * h.mean(), "generator of its own"),
    "size": (lambda h: h[0][own_draw(4) < 1e-9].numel(), "generator of its own"),
}


@pytest.mark.parametrize("name", RARE_EVENTS)
def test_a_draw_that_python_reads_is_refused_however_rarely_it_shows(lab, name):
    happens, cause = RARE_EVENTS[name]
    model = nn.Sequential(
        nn.Dropout(), Function(lambda m, h: -h if m.training and happens(h) else h)
    )
    with pytest.raises(dropcast.ExportError, match=rf"1 \(Function\) .*{cause}"):
        lab.export(model, torch.randn(3, 4))
