"""Classification and its metrics, against scikit-learn, SciPy and the definitions."""

import csv

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from sklearn import metrics as sk
from torch import nn

from harness import Function, assert_close, mlp

TASK = ("--task", "classification")


def labelled_rows(lab, model, n_rows):
    """Labels that follow the model's own probabilities, sharpened."""
    x = torch.randn(n_rows, 12)
    p = torch.tensor(lab.run(model, x, *TASK).mean) ** 2
    return x, torch.multinomial(p, 1)[:, 0].numpy()


def calibration_gap(confidence, right, bins):
    return sum(abs(right[rows].sum() - confidence[rows].sum()) for rows in bins) / len(right)


def reference_metrics(p, y):
    p, classes, n = p.astype(float), range(p.shape[1]), len(y)
    confidence, right = p.max(1), p.argmax(1) == y
    coverage = np.arange(1, n + 1) / n
    risk = np.cumsum(~right[np.argsort(-confidence)]) / np.arange(1, n + 1)
    width_bins = [np.minimum(confidence * 15, 14).astype(int) == i for i in range(15)]
    return {
        "accuracy": sk.accuracy_score(y, p.argmax(1)),
        "top_2_accuracy": sk.top_k_accuracy_score(y, p, k=2, labels=classes),
        "nll": sk.log_loss(y, p / p.sum(1, keepdims=True), labels=classes),
        "brier": sk.brier_score_loss(y, p / p.sum(1, keepdims=True), labels=classes),
        "ece": calibration_gap(confidence, right, width_bins),
        "adaptive_ece": calibration_gap(
            confidence, right, np.array_split(np.argsort(confidence), 15)
        ),
        "aurc": sk.auc(coverage, risk) / (1 - 1 / n),
        "augrc": sk.auc(coverage, risk * coverage) / (1 - 1 / n),
        "risk_at_80_coverage": risk[int(np.ceil(0.8 * n)) - 1],
    }


@pytest.mark.parametrize("ranks", [1, 3])
def test_metrics_and_row_scores(lab, small, ranks):
    x, y = labelled_rows(lab, small, 403)
    results = lab.run(
        small, x, *TASK, "--labels", y[:, None], "--top-k", 2, "--save-samples", ranks=ranks
    )
    assert results.summary["metrics"] == pytest.approx(reference_metrics(results.mean, y), abs=1e-5)
    plain = lab.run(small, x, *TASK, "--no-dropout").mean
    assert results.summary["plain_metrics"] == pytest.approx(reference_metrics(plain, y), abs=1e-5)

    samples = results.samples.astype(float)
    assert_close(samples, special.softmax(lab.samples(small, x, 30), -1))
    entropy, expected = (
        stats.entropy(samples.mean(0), axis=1),
        stats.entropy(samples, axis=2).mean(0),
    )
    top = np.sort(samples.mean(0), 1)
    wanted = {
        "entropy": entropy,
        "expected_entropy": expected,
        "mutual_information": entropy - expected,
        "variation_ratio": 1 - stats.mode(samples.argmax(2)).count / 30,
        "margin": top[:, -1] - top[:, -2],
        "standard_error": stats.sem(samples).max(1),
    }
    with open(results.folder / "predictions.csv", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    for name, values in wanted.items():
        np.testing.assert_allclose(results[name], values, atol=1e-5)
        np.testing.assert_allclose([float(row[name]) for row in table], values, atol=1e-5)
    assert [int(row["label"]) for row in table] == list(y)


ENDINGS = {
    "softmax": lambda z: z.softmax(1),
    "log_softmax": lambda z: z.log_softmax(1),
    "exp of log_softmax": lambda z: z.log_softmax(1).exp().unsqueeze(2).squeeze(2),
    "log of softmax": lambda z: (z.softmax(1) + 1e-12).log(),
    "shifted logits": lambda z: z + 3,
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_kind_of_output_comes_from_the_graph(lab, name):
    body, x = mlp(), torch.randn(4, 12)
    path = lab.export(Function(lambda m, x: ENDINGS[name](m.body(x)), body=body), x)
    assert_close(lab.run(path, x, *TASK).mean, lab.run(lab.export(body, x), x, *TASK).mean)


def test_logits_that_look_like_probabilities_are_still_logits(lab):
    x = torch.tensor([[0.25, 0.75]])
    assert_close(lab.run(lab.export(nn.Dropout(), x), x, *TASK, "--no-dropout").mean, x.softmax(1))


def test_an_unclear_output_must_be_named(lab):
    model = Function(lambda m, x: (e := m.body(x).exp()) / e.sum(1, keepdim=True), body=mlp())
    x = torch.randn(4, 12)
    path = lab.export(model, x)
    assert "--output-kind" in lab.refusal(path, x, *TASK)
    named = lab.run(path, x, *TASK, "--output-kind", "probabilities", "--no-dropout")
    assert_close(named.mean, model.eval()(x))
    assert "don't sum to 1" in lab.refusal(
        lab.export(model.body, x), x, *TASK, "--output-kind", "probabilities"
    )


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_a_single_logit_is_two_classes(lab, ending):
    body, x = mlp(n_outputs=1), torch.randn(5, 12)
    results = lab.run(lab.export(nn.Sequential(body, ending), x), x, *TASK, "--no-dropout")
    assert_close(results.mean, torch.cat([1 - body(x).sigmoid(), body(x).sigmoid()], 1))


@pytest.mark.parametrize("n_samples", [1, 30])
def test_extreme_logits_give_finite_scores(lab, n_samples):
    offsets = nn.Buffer(torch.tensor([0, 0, -torch.inf]))
    model = Function(lambda m, x: m.drop(x) * 1e4 + m.offsets, drop=nn.Dropout(), offsets=offsets)
    x = torch.cat([torch.randn(40, 3), torch.randn(40, 3) * 1e-8])
    results = lab.run(
        lab.export(model, x), x, *TASK, "--samples", n_samples, "--labels", np.full(80, 2)
    )
    assert all(np.isfinite(results[name]).all() for name in results)
    assert np.isfinite(list(results.summary["metrics"].values())).all()
    assert results.mutual_information.min() >= 0
    assert results.mutual_information.any() == (n_samples > 1)


def test_a_confidence_of_one_is_in_the_last_bin(lab):
    x = torch.tensor([[99.0, 0], [3.0, 0]])
    results = lab.run(
        lab.export(nn.Dropout(), x), x, *TASK, "--no-dropout", "--labels", np.array([1, 0])
    )
    assert results.summary["metrics"]["ece"] == pytest.approx(x[1, 0].sigmoid().item() / 2)


def test_labels_of_tokens_with_some_ignored(lab):
    x, y = torch.randn(9, 7, 4), torch.randint(4, (9, 7)).numpy()
    y[:, 5:] = -100
    results = lab.run(
        lab.export(nn.Sequential(nn.Dropout(), nn.Linear(4, 4)), x),
        x,
        *TASK,
        "--labels",
        y,
        "--top-k",
        2,
        ranks=2,
    )
    assert results.entropy.shape == (9, 7)
    expected = reference_metrics(results.mean[y >= 0], y[y >= 0])
    assert results.summary["metrics"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("ending", "options"), [(nn.Sigmoid(), []), (nn.Identity(), ["--multi-label"])]
)
def test_multi_label(lab, ending, options):
    body, x, y = mlp(), torch.randn(60, 12), torch.randint(2, (60, 5)).numpy()
    results = lab.run(lab.export(nn.Sequential(body, ending), x), x, *TASK, "--labels", y, *options)
    assert_close(results.mean, special.expit(lab.samples(lab.export(body, x), x, 30)).mean(0))
    p = results.mean.astype(float)
    expected = {
        "accuracy": 1 - sk.hamming_loss(y, p > 0.5),
        "nll": sk.log_loss(y.ravel(), p.ravel()),
        "f1_macro": sk.f1_score(y, p > 0.5, average="macro"),
        "f1_micro": sk.f1_score(y, p > 0.5, average="micro"),
        "subset_accuracy": sk.accuracy_score(y, p > 0.5),
    }
    assert {name: results.summary["metrics"][name] for name in expected} == pytest.approx(
        expected, abs=1e-5
    )


def test_out_of_distribution_scores(lab, small):
    inside, outside = torch.randn(150, 12) * 2, torch.randn(70, 12)
    results = lab.run(small, inside, *TASK, "--ood-input", outside, "--batch-size", 64, ranks=3)
    assert_close(results.ood_mean, lab.run(small, outside, *TASK).mean)
    truth = np.arange(220) >= 150
    for name, sign in {
        "entropy": 1,
        "mutual_information": 1,
        "variation_ratio": 1,
        "margin": -1,
    }.items():
        scores = sign * np.concatenate([results[name], results["ood_" + name]])
        false, true, _ = sk.roc_curve(truth, scores, drop_intermediate=False)
        expected = {
            "auroc": sk.roc_auc_score(truth, scores),
            "aupr": sk.average_precision_score(truth, scores),
            "fpr95": false[true >= 0.95][0],
        }
        assert results.summary["ood"][name] == pytest.approx(expected, abs=1e-5)


def test_temperature_and_conformal_sets(lab, small):
    (x, y), (held, truth) = labelled_rows(lab, small, 200), labelled_rows(lab, small, 99)
    results = lab.run(
        small,
        x,
        *TASK,
        "--labels",
        y,
        "--calibration-input",
        held,
        "--calibration-labels",
        truth,
        ranks=2,
    )
    calibration, logs = (
        results.summary["calibration"],
        np.log(results.calibration_mean.astype(float)),
    )
    best = optimize.minimize_scalar(
        lambda t: sk.log_loss(truth, special.softmax(logs / t, 1)),
        bounds=(0.05, 20),
        options={"xatol": 1e-8},
    )
    assert calibration["temperature"] == pytest.approx(best.x, abs=1e-5)
    assert_close(results.calibrated_mean, special.softmax(np.log(results.mean) / best.x, 1))
    # With 99 rows, the bound for 90% is the 90th score, not the 89.1th.
    least = np.sort(results.calibration_mean[np.arange(99), truth])[-90]
    assert np.array_equal(results.conformal_sets, results.mean >= least)
    assert calibration["conformal"]["coverage"] == results.conformal_sets[np.arange(200), y].mean()


def test_conformal_coverage_holds_over_repeated_splits(lab, small):
    x, y = labelled_rows(lab, small, 1000)
    coverages = []
    for _ in range(12):
        order = torch.randperm(1000).numpy()
        held, rest = order[:199], order[199:]
        options = [
            "--labels",
            y[rest],
            "--calibration-input",
            x[held],
            "--calibration-labels",
            y[held],
            "--coverage",
            0.8,
        ]
        coverages.append(
            lab.run(small, x[rest], *TASK, *options).summary["calibration"]["conformal"]["coverage"]
        )
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.03)


def test_predictions_that_more_samples_flip_were_flagged(lab, small):
    x = torch.randn(2000, 12)
    few, many = (lab.run(small, x, *TASK, "--samples", n) for n in (20, 2000))
    flipped = few.prediction != many.prediction
    assert flipped.sum() > 50
    assert few.may_flip[flipped].mean() > 0.95
    assert (
        few.summary["convergence"]["share_may_flip"]
        == few.may_flip.mean()
        > 4 * many.may_flip.mean()
    )


def test_the_most_uncertain_rows_can_be_run_again(lab, small):
    x = torch.randn(80, 12)
    results = lab.run(small, x, *TASK, "--most-uncertain", 30, "--rank-by", "mutual_information")
    again = lab.run(small, x, *TASK, "--rows", results.folder / "most_uncertain.csv")
    assert list(again.rows) == list(np.argsort(-results.mutual_information)[:30])
