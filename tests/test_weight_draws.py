"""One draw of the weights serves all rows, and is the one that the manual specifies."""

import numpy as np
import pytest
import torch
from scipy.special import ndtri
from torch import nn
from torch.nn import functional as F

from harness import Function, assert_close
from reference_masks import keep_masks, uniforms

ALL_ROWS = [2**32 - 1]


def factors(site, rate, n_samples, like):
    return torch.tensor(
        keep_masks(0, site, rate, n_samples, ALL_ROWS, like.shape)[:, 0] / (1 - rate)
    ).float()


def normals(site, n_samples, like):
    return torch.tensor(ndtri(uniforms(0, site, n_samples, ALL_ROWS, like.shape)[:, 0])).float()


@pytest.mark.parametrize(("ranks", "width"), [(1, 7), (1, 200), (3, 200)])
def test_linear_layers(run, ranks, width):
    def forward(m, x):
        h = F.linear(
            x, F.dropout(m.a.weight, 0.3, m.training), m.a.bias + torch.randn_like(m.a.bias)
        )
        return F.linear(m.drop(h.relu()), m.b.weight + 0.1 * torch.randn_like(m.b.weight))

    model = Function(forward, a=nn.Linear(90, width), b=nn.Linear(width, 3), drop=nn.Dropout())
    x, n = torch.randn(23, 90), 19
    results = run(model, x, samples=n, save_samples=True, batch_size=10, ranks=ranks)
    assert results.summary["work"]["rewrites"] == "all"
    h = (
        x @ (model.a.weight * factors(0, 0.3, n, model.a.weight)).mT
        + (model.a.bias + normals(1, n, model.a.bias))[:, None]
    )
    h = h.relu() * 2 * torch.tensor(keep_masks(0, 2, 0.5, n, range(23), (width,)))
    assert_close(results.samples, h @ (model.b.weight + 0.1 * normals(3, n, model.b.weight)).mT)


@pytest.mark.parametrize(("channels", "stride"), [(2, 1), (16, 1), (16, 2)])
def test_convolutions(run, channels, stride):
    def convolve(x, weight):
        return F.conv2d(x, weight, layer.bias, stride, 1).relu()

    def forward(m, x):
        return F.conv2d(x, F.dropout(m.c.weight, 0.4, m.training), m.c.bias, stride, 1).relu()

    layer, x = nn.Conv2d(channels, 16, 3), torch.randn(5, channels, 12, 12)
    results = run(Function(forward, c=layer), x, samples=10, save_samples=True, batch_size=2)
    assert results.summary["work"]["rewrites"] == "all"
    weights = layer.weight * factors(0, 0.4, 10, layer.weight)
    assert_close(results.samples, torch.stack([convolve(x, weight) for weight in weights]))


def test_a_weight_dropped_lstm(run):
    def steps(x, lstm, recurrent):
        weights, state = list(lstm.parameters()), x.new_zeros(1, x.shape[0], 20)
        return torch.lstm(
            x,
            (state, state),
            [weights[0], recurrent, *weights[2:]],
            True,
            1,
            0.0,
            False,
            False,
            True,
        )[0]

    lstm, x = nn.LSTM(6, 20), torch.randn(7, 5, 6)
    model = Function(
        lambda m, x: steps(x, m.l, F.dropout(m.l.weight_hh_l0, 0.5, m.training)), l=lstm
    )
    results = run(model, x, samples=9, save_samples=True)
    assert results.summary["work"]["rewrites"] == "all"
    weights = lstm.weight_hh_l0 * factors(0, 0.5, 9, lstm.weight_hh_l0)
    assert_close(results.samples, torch.stack([steps(x, lstm, weight) for weight in weights]))


def test_stratified_masks_and_the_plain_pass(run):
    model = Function(lambda m, x: x @ F.dropout(m.a.weight, 0.25, m.training), a=nn.Linear(4, 4))
    x = torch.randn(30, 4)
    exact = (x @ model.a.weight).detach()
    results = run(
        model,
        x,
        labels=exact,
        task="regression",
        sampler="stratified",
        samples=32,
        batch_size=8,
        ranks=2,
    )
    assert_close(results.mean, exact)
    assert_close(results.plain_mean, exact)
    assert np.min(results.variance) > 0
