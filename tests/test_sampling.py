"""What one site does, against closed forms and the specified masks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import Function, assert_close, assert_same_distribution, mlp
from reference_masks import keep_masks


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.9])
def test_linear_after_dropout_matches_the_closed_form(lab, rate):
    layer, x, n = nn.Linear(40, 6), torch.randn(5, 40), 200_000
    results = lab.run(lab.export(nn.Sequential(nn.Dropout(rate), layer), x), x, "--samples", n)
    variance = (x**2 @ layer.weight.T**2 * rate / (1 - rate)).detach().numpy()
    assert np.abs((results.mean - layer(x).detach().numpy()) / np.sqrt(variance / n)).max() < 4.5
    np.testing.assert_allclose(results.variance, variance, rtol=0.04)


def test_rates_of_zero_and_one(lab):
    model = Function(lambda m, x: torch.cat([F.dropout(x, 0.0), F.dropout(x, 1.0) + 3], 1))
    x = torch.randn(3, 20)
    results = lab.run(lab.torch_export(model, x), x)
    assert np.array_equal(results.mean, torch.cat([x, torch.full_like(x, 3)], 1))
    assert not results.variance.any()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((37,), torch.float32), ((3, 2, 5, 7), torch.float32), ((4, 9), torch.float64)],
)
def test_masks_are_those_of_the_specification(lab, shape, dtype):
    seed, x = 2**40 + 5, torch.ones(3, *shape, dtype=dtype)
    samples = lab.samples(lab.export(nn.Dropout(0.3), x), x, 43, "--seed", seed)
    assert_close(samples, keep_masks(seed, 0, 0.3, 43, range(3), shape) / 0.7, 1e-6)


@pytest.mark.parametrize("is_training", [False, True])
def test_every_kind_of_dropout_is_sampled_in_either_mode(lab, is_training):
    kinds = [
        nn.Dropout(0.3),
        nn.Dropout(0.4, inplace=True),
        nn.Dropout1d(0.3),
        nn.Dropout2d(0.2),
        nn.Dropout3d(0.5),
        nn.AlphaDropout(0.2),
        nn.FeatureAlphaDropout(0.3),
    ]
    shapes = [(24,), (24,), (4, 6), (4, 2, 3), (2, 2, 2, 3), (24,), (4, 6)]

    def forward(m, x):
        parts = [
            kind((x + 1).view(-1, *shape)) for kind, shape in zip(m.kinds, shapes, strict=True)
        ]
        return torch.cat([*(part.flatten(1) for part in parts), F.dropout(x, 0.6, m.training)], 1)

    model, x = Function(forward, kinds=nn.ModuleList(kinds)), torch.randn(2, 24)
    path = lab.torch_export(model.train(is_training), x)
    results = lab.run(path, x, "--samples", 4000, "--save-samples", "--sites", "*")
    reference = model.train()(x.repeat(4000, 1)).view(4000, 2, -1)
    assert_same_distribution(results, reference)
    np.testing.assert_allclose(results.variance, reference.var(0), rtol=0.25)
    channels = results.samples[:, :, 72:96].reshape(4000, 2, 4, 6) == 0
    assert (channels == channels[..., :1]).all()


@pytest.mark.parametrize("is_training", [False, True])
def test_no_dropout_is_eval_and_norms_stay_frozen(lab, is_training):
    model = nn.Sequential(
        nn.InstanceNorm1d(3, track_running_stats=True), nn.Flatten(), nn.LayerNorm(12), *mlp()
    ).train()
    model(torch.randn(64, 3, 4) * 3 + 2)
    x = torch.randn(9, 3, 4)
    expected = model.eval()(x)
    results = lab.run(lab.torch_export(model.train(is_training), x), x, "--no-dropout", ranks=2)
    assert_close(results.mean, expected)
    assert results.summary["frozen_norms"] == ["0", "4"]
    assert not results.variance.any()


@pytest.mark.parametrize("example_rows", [1, 4])
@pytest.mark.parametrize("n_rows", [1, 7])
def test_a_fixed_batch_takes_any_number_of_rows(lab, example_rows, n_rows):
    model = Function(
        lambda m, x: m.body(x.view(len(x), -1)).view(len(x), 5, 1).squeeze(-1), body=mlp()
    ).eval()
    x = torch.randn(n_rows, 3, 4)
    fixed = lab.torch_export(model, torch.randn(example_rows, 3, 4), dynamic=False)
    assert_close(lab.samples(fixed, x, 9, "--sites", "*"), lab.samples(lab.export(model, x), x, 9))


def test_a_large_mean_keeps_its_variance(lab):
    model, x = Function(lambda m, x: F.dropout(x, 0.5) + 1e4), torch.full((2, 8), 0.1)
    results = lab.run(lab.torch_export(model, x), x, "--samples", 5000, "--save-samples", ranks=3)
    assert_close(results.variance, results.samples.astype(float).var(0, ddof=1), 1e-6)
    assert_close(results.variance, np.full((2, 8), 0.01), 0.02)


def test_samples_rows_and_seeds_are_unrelated(lab):
    x = torch.ones(6, 256)
    model = lab.export(nn.Dropout(0.5), x)
    masks = np.concatenate([lab.samples(model, x, 20, "--seed", seed, ranks=2) for seed in (0, 1)])
    signs = np.sign(masks.reshape(-1, 256) - 1)
    overlap = signs @ signs.T / 256 - np.eye(len(signs))
    assert np.abs(overlap).max() < 0.35
    assert overlap.std() == pytest.approx(1 / 16, rel=0.03)


def test_a_write_through_a_view_reaches_the_output(lab):
    def forward(m, x):
        h = x * 2
        seen = h.view(-1, 3, 4)
        h += m.drop(x)
        h[:, :2].mul_(3)
        return seen

    x = torch.randn(3, 12)
    samples = lab.samples(lab.export(Function(forward, drop=nn.Dropout(0.5)), x), x, 8)
    expected = x.numpy() * (2 + 2 * keep_masks(0, 0, 0.5, 8, range(3), (12,)))
    expected[:, :, :2] *= 3
    assert_close(samples, expected.reshape(8, 3, 3, 4))


def test_dropout_on_a_weight_is_one_draw_for_each_sample(lab):
    model = Function(
        lambda m, x: x @ F.dropout(m.weight, 0.5), weight=nn.Parameter(torch.randn(6, 4))
    )
    x = torch.randn(5, 6)
    masks = keep_masks(0, 0, 0.5, 7, [2**32 - 1], (6, 4))[:, 0]
    samples = lab.samples(lab.torch_export(model, x), x, 7, "--batch-size", 2, ranks=2)
    assert_close(samples, x.numpy() @ (2 * masks * model.weight.detach().numpy()))
