"""Regression, against SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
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


def noisy_head():
    def forward(m, x):
        mean, log_variance = m.body(x).chunk(2, 1)
        return {"features": x, "log_variance": log_variance, "mean": mean}

    return Function(forward, body=mlp(n_outputs=4))


def test_a_target_scale_gives_real_units(run):
    model, x, y = noisy_head(), torch.randn(30, 12), torch.randn(30, 2).double()
    means, deviations = np.array([1e6, -3]), np.array([0.01, 40])
    options = {
        "task": "regression",
        "output": ["mean", "log_variance"],
        "output_kind": "mean-log-variance",
    }
    scaled = run(model, x, labels=y, **options)
    real = run(model, x, labels=y * deviations + means, target_scale=(means, deviations), **options)
    assert_close((real.mean - means) / deviations, scaled.mean)
    for name in ("variance", "aleatoric_variance"):
        assert_close(real[name] / deviations**2, scaled[name])
    assert_close(real.log_likelihood + np.log(deviations).sum(), scaled.log_likelihood)
    table, deviation = real.to_pandas(), np.sqrt(real.variance + real.aleatoric_variance)[:, 1]
    assert_close(table.deviation_1, deviation)
    assert_close(
        np.stack([table.lower_1, table.upper_1]),
        stats.norm.interval(0.9, real.mean[:, 1], deviation),
    )


@pytest.mark.parametrize(
    ("mean", "deviation", "warns"), [(0, 1, False), (150, 70, True), (0, 20, True), (5, 1, True)]
)
def test_labels_on_another_scale_get_a_message(run, capsys, mean, deviation, warns):
    x = torch.randn(60, 1)
    y = (x + 0.5 * torch.randn(60, 1)) * deviation + mean
    results = run(torch.nn.Dropout(0.1), x, labels=y, task="regression")
    assert (
        ("--target-scale" in capsys.readouterr().err)
        == ("another scale" in results.report)
        == warns
    )
    again = run(
        torch.nn.Dropout(0.1), x, labels=y, task="regression", target_scale=(mean, deviation)
    )
    assert "warnings" not in again.summary


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_fitted_noise_makes_the_calibration_labels_most_likely(run, ranks):
    model, x = mlp(n_outputs=2), torch.randn(90, 12)
    y = (model(x).detach() + 0.3 * torch.randn(90, 2)) * 10 + 5
    options = {"task": "regression", "target_scale": (5, 10), "samples": 12, "ranks": ranks}
    sets = {"labels": y[:20], "calibration_input": x, "calibration_labels": y}
    results = run(model, x[:20], noise_precision="fit", **sets, **options)
    samples = run(model, x, save_samples=True, **options).samples

    def cost(log_precision):
        logs = stats.norm.logpdf(y.numpy(), samples, 10 * np.exp(-log_precision / 2)).sum(2)
        return -special.logsumexp(logs, 0).sum()

    best = np.exp(optimize.minimize_scalar(cost, (0, 3)).x)
    assert results.summary["calibration"]["noise_precision"] == pytest.approx(best, 1e-4)
    given = run(model, x[:20], noise_precision=best, **sets, **options)
    assert results.metrics == pytest.approx(given.metrics, 1e-3)
    assert sorted(results) == sorted(given)
