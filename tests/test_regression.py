"""Regression, against SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import metrics as sk

from harness import Function, assert_close, mlp

TASK = ("--task", "regression", "--save-samples")


def reference_metrics(samples, deviation, y):
    mean, levels = samples.mean(0), np.linspace(0.05, 0.95, 15)
    likelihood = special.logsumexp(
        stats.norm.logpdf(y, samples, deviation).sum(2), 0, b=1 / len(samples)
    ).mean()
    width = np.abs(2 * stats.norm.cdf(y, samples, deviation).mean(0) - 1)
    return {
        "rmse": np.sqrt(sk.mean_squared_error(y, mean)),
        "mae": sk.mean_absolute_error(y, mean),
        "log_likelihood": likelihood,
        "nll": -likelihood,
        "coverage": np.mean(width <= 0.9),
        "calibration_error": np.mean([abs(np.mean(width <= level) - level) for level in levels]),
    }


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_given_noise_precision(lab, ranks):
    x, y = torch.randn(70, 12), np.random.default_rng(0).normal(size=(70, 1)) / 2
    y[3] = 60  # Its density underflows even in float64.
    results = lab.run(
        lab.export(mlp(n_outputs=1), x),
        x,
        *TASK,
        "--labels",
        y[:, 0],
        "--noise-precision",
        4,
        ranks=ranks,
    )
    expected = reference_metrics(results.samples.astype(float), 0.5, y)
    assert results.summary["metrics"] == pytest.approx(expected, abs=1e-5)
    assert_close(results.aleatoric_variance, np.full((70, 1), 0.25))


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("mean-log-variance", lambda z: z),
        ("mean-variance", lambda z: (z[:, :2], z[:, 2:].exp())),
        ("mean-std", lambda z: (z[:, :2], (z[:, 2:] / 2).exp())),
    ],
)
def test_a_predicted_variance(lab, kind, ending):
    body, x, y = mlp(n_outputs=4), torch.randn(50, 12), torch.randn(50, 2).double().numpy()
    path = lab.export(Function(lambda m, x: ending(m.body(x)), body=body), x)
    results = lab.run(path, x, *TASK, "--labels", y, "--output-kind", kind, ranks=2)
    means, logs = np.split(lab.samples(lab.export(body, x), x, 30).astype(float), 2, 2)
    assert results.summary["metrics"] == pytest.approx(
        reference_metrics(means, np.exp(logs / 2), y), abs=1e-5
    )
    assert_close(results.variance, means.var(0, ddof=1))
    assert_close(results.aleatoric_variance, np.exp(logs).mean(0))


def test_conformal_intervals(lab):
    x, y = torch.randn(1059, 12), torch.randn(1059, 2).numpy()
    options = ["--labels", y[59:], "--calibration-input", x[:59], "--calibration-labels", y[:59]]
    results = lab.run(lab.export(mlp(n_outputs=2), x), x[59:], *TASK, *options)
    scores = np.abs(y[:59] - results.calibration_mean) / np.sqrt(results.calibration_variance)
    assert_close(
        results.conformal_upper, results.mean + np.sort(scores, 0)[53] * np.sqrt(results.variance)
    )
    inside = (results.conformal_lower <= y[59:]) & (y[59:] <= results.conformal_upper)
    assert results.summary["calibration"]["conformal"]["coverage"] == pytest.approx(inside.mean())
    assert inside.mean() == pytest.approx(0.9, abs=0.08)


def test_labels_of_the_wrong_shape_or_with_a_nan(lab):
    x = torch.randn(6, 12)
    path = lab.export(mlp(n_outputs=2), x)
    assert "calls for [2]" in lab.refusal(path, x, *TASK, "--labels", np.zeros((6, 1)))
    assert "row 0 of the labels is NaN" in lab.refusal(
        path, x, *TASK, "--labels", np.full((6, 2), np.nan)
    )
