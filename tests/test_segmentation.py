"""Segmentation, against scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import metrics as sk
from torch import nn

from harness import assert_close


@pytest.mark.parametrize(
    ("size", "n_outputs", "ranks"),
    [((9, 11), 4, 1), ((9, 11), 4, 3), ((4, 5, 6), 3, 2), ((9, 11), 1, 1)],
)
def test_maps_and_metrics(lab, size, n_outputs, ranks):
    conv = nn.Conv2d if len(size) == 2 else nn.Conv3d
    model = nn.Sequential(conv(2, 6, 3, padding=1), nn.Dropout(), conv(6, n_outputs, 1))
    x, y = (
        torch.randn(5, 2, *size) * 4,
        torch.randint(max(n_outputs, 2), (5, *size)).to(torch.uint8).numpy(),
    )
    y[:, 0] = 255
    path = lab.export(model, x)
    options = ["--task", "segmentation", "--labels", y]
    assert "--ignore-index" in lab.refusal(path, x, *options)
    results = lab.run(path, x, *options, "--ignore-index", 255, ranks=ranks)

    logits = lab.samples(path, x, 30).astype(float)
    samples = special.softmax(
        logits if n_outputs > 1 else np.concatenate([0 * logits, logits], 2), 2
    )
    assert_close(results.mean, samples.mean(0))
    assert_close(results.entropy, stats.entropy(samples.mean(0), axis=1))
    assert_close(
        results.mutual_information, results.entropy - stats.entropy(samples, axis=2).mean(0)
    )
    truth, predicted, confidence = (
        y[y != 255],
        results.prediction[y != 255],
        results.mean.max(1)[y != 255],
    )
    gaps = np.bincount(
        np.minimum(confidence * 15, 14).astype(int), (truth == predicted) - confidence
    )
    expected = {
        "accuracy": sk.accuracy_score(truth, predicted),
        "miou": sk.jaccard_score(truth, predicted, average="macro"),
        "dice": sk.f1_score(truth, predicted, average="macro"),
        "ece": np.abs(gaps).sum() / len(truth),
    }
    assert {name: results.summary["metrics"][name] for name in expected} == pytest.approx(
        expected, abs=1e-5
    )
