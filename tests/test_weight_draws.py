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


@pytest.mark.parametrize(
    "options",
    [
        {"batch_first": True},
        {"bidirectional": True},
        {"num_layers": 2, "bidirectional": True, "bias": False, "batch_first": True},
        {"proj_size": 4},
    ],
)
def test_a_weight_dropped_lstm(run, options):
    def steps(x, lstm, recurrent):
        weights, n = list(lstm.parameters()), lstm.num_layers * (1 + lstm.bidirectional)
        first = x[:, 0, :1].expand(n, -1, 21)
        states = (first[..., : lstm.proj_size or 21], -first)
        flags = (lstm.bias, lstm.num_layers, 0.0, False, lstm.bidirectional, lstm.batch_first)
        x = x if lstm.batch_first else x.transpose(0, 1)
        output, *last = torch.lstm(x, states, [weights[0], recurrent, *weights[2:]], *flags)
        parts = [
            output if lstm.batch_first else output.transpose(0, 1),
            *(h.transpose(0, 1) for h in last),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)

    lstm, x = nn.LSTM(6, 21, **options), torch.randn(30, 5, 6)
    model = Function(
        lambda m, x: steps(x, m.l, F.dropout(m.l.weight_hh_l0, 0.5, m.training)), l=lstm
    )
    results = run(model, x, samples=9, save_samples=True)
    assert results.summary["work"]["rewrites"] == "all"
    weights = lstm.weight_hh_l0 * factors(0, 0.5, 9, lstm.weight_hh_l0)
    assert_close(results.samples, torch.stack([steps(x, lstm, weight) for weight in weights]))


def test_normal_draws_are_exact_into_the_tails(run):
    x = torch.zeros(2, 30_001)
    results = run(Function(lambda _, x: x + torch.randn_like(x)), x, samples=9, save_samples=True)
    np.testing.assert_allclose(results.samples, ndtri(uniforms(0, 0, 9, range(2), (30_001,))), 2e-6)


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
