"""What a run finds beyond its metrics, against scikit-learn, and how the report says it."""

import html
import re

import numpy as np
import pytest
import torch
from scipy import special
from sklearn import metrics
from torch import nn

from harness import assert_close, call, mlp

CLASSIFY = ("--task", "classification")


def lead_of(results):
    return html.unescape(re.search(r"<p class=lead>(.*?)</p>", results.report)[1])


def labelled(n_rows, sharpness=8):
    """A model whose plain pass is the truth, and labels drawn from it."""
    model, x = nn.Sequential(nn.Dropout(0.6), nn.Linear(12, 4)).eval(), torch.randn(n_rows, 12)
    model[1].weight.data *= sharpness
    return model, x, torch.distributions.Categorical(logits=model(x)).sample()


def test_confusion_error_detection_and_the_count_of_samples(lab):
    model, x, y = labelled(300)
    y[::7] = -100
    file, options = lab.export(model, x), (*CLASSIFY, "--labels", y, "--samples", 12)
    results = lab.run(file, x, *options, "--save-samples", ranks=3)
    summary, known = results.summary, y.numpy() >= 0
    truth, guess = y.numpy()[known], results.prediction[known]
    assert summary["confusion"] == metrics.confusion_matrix(truth, guess).tolist()
    for name, sign in (("entropy", 1), ("mutual_information", 1), ("margin", -1)):
        expected = metrics.roc_auc_score(truth != guess, sign * results[name][known])
        assert summary["error_detection"]["auroc"][name] == pytest.approx(expected)

    curve = dict(summary["by_samples"]["metrics"]["nll"])
    assert list(curve) == [1, 2, 4, 8, 12]
    assert curve[12] == pytest.approx(results.metrics["nll"], rel=1e-5)
    thirds = results.samples[:, known].reshape(3, 4, -1, 4).mean(1)
    assert curve[4] == pytest.approx(
        np.mean([metrics.log_loss(truth, p) for p in thirds]), rel=1e-4
    )

    brief = lab.run(file, x, *options, "--keep", "entropy", "--batch-size", 7)
    assert_close(brief.summary["by_samples"]["metrics"]["nll"], list(map(list, curve.items())))
    assert [path.name for path in brief.folder.glob("*.npy")] == ["entropy.npy"]


@pytest.mark.parametrize("n_rows", [400, 30_000])
def test_intervals_are_those_of_a_mean(lab, n_rows):
    model, x, y = labelled(n_rows)
    results = lab.run(lab.export(model, x), x, *CLASSIFY, "--labels", y, "--samples", 16)
    rows = np.arange(n_rows)
    sampled, plain = (
        -np.log(results.mean[rows, y]),
        -model(x).log_softmax(1).detach().numpy()[rows, y],
    )
    for part, losses in (("sampled", sampled), ("plain", plain), ("difference", sampled - plain)):
        # An error that is estimated from 20 groups is itself uncertain by a sixth.
        expected = 2.09 * losses.std() / n_rows**0.5
        assert results.summary["intervals"][part]["nll"] == pytest.approx(expected, rel=0.5)


def test_the_first_sentence_says_whether_sampling_helped(lab):
    model, x, y = labelled(3000)
    file = lab.export(model, x)
    harmed = lab.run(file, x, *CLASSIFY, "--labels", y, "--samples", 200)
    assert re.search("made the calibration worse .* 200 samples were enough", lead_of(harmed))
    noisy = torch.distributions.Categorical(torch.tensor(harmed.mean)).sample()
    assert "made the calibration better" in lead_of(lab.run(file, x, *CLASSIFY, "--labels", noisy))
    few = lab.run(file, x, *CLASSIFY, "--labels", y, "--samples", 2)
    assert "more than 2 samples would still change the NLL" in lead_of(few)

    unlabelled = lab.run(file, x, *CLASSIFY)
    assert lead_of(unlabelled).startswith("Without labels")
    assert unlabelled.report.count("<svg") == 2


def test_a_regression_has_its_own_plots(lab):
    model, x = mlp(12, 1), torch.randn(200, 12)
    y = model.eval()(x).detach() + 0.2 * torch.randn(200, 1)
    options = "--task", "regression", "--labels", y, "--noise-precision", 25, "--save-samples"
    results = lab.run(lab.export(model, x), x, *options, "--samples", 8)
    page = results.report
    for part in ("Predicted against true", "Error against uncertainty", "target 0.9"):
        assert part in page
    logs = (
        -12.5 * (results.samples.reshape(4, 2, -1) - y.numpy().ravel()) ** 2
        + np.log(25 / 2 / np.pi) / 2
    )
    curve = dict(results.summary["by_samples"]["metrics"]["nll"])
    assert curve[2] == pytest.approx(np.log(2) - special.logsumexp(logs, 1).mean(), abs=1e-5)
    assert curve[8] == pytest.approx(results.metrics["nll"], abs=1e-5)
    assert call("report", results.folder).returncode == 0
    assert (results.folder / "report.html").read_text("utf-8") == page
