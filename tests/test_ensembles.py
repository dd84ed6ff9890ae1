"""Several members, pooled."""

import numpy as np
import pytest
import torch
from scipy.special import entr, logsumexp
from scipy.stats import norm
from sklearn.metrics import log_loss
from torch import nn

import dropcast
from harness import Function, assert_close, mlp

torch.manual_seed(0)
X, Y = torch.randn(37, 12), torch.arange(37) % 5
MEMBERS = [mlp(), nn.Sequential(nn.Dropout(0.2), nn.Linear(12, 5), nn.Softmax(1)), mlp(rate=0.5)]


def test_statistics_pool_all_samples_and_split_by_member(run):
    options = {"labels": Y, "task": "classification", "samples": 7, "save_samples": True}
    results = run(MEMBERS, X, **options)
    samples = results.samples.astype(float)
    by_member = samples.reshape(3, 7, 37, 5)
    assert_close(by_member[0], run(MEMBERS[0], X, **options).samples, 1e-5)
    assert_close(results.mean, samples.mean(0))
    assert_close(results.variance, samples.var(0, ddof=1))
    assert_close(results.within_variance, by_member.var(1).mean(0) * 21 / 20)
    assert_close(results.between_variance, by_member.mean(1).var(0) * 21 / 20)
    assert_close(results.standard_error, np.sqrt(by_member.var(1, ddof=1).sum(0) / 7).max(1) / 3)
    pooled, own, single = (entr(p).sum(-1) for p in (samples.mean(0), by_member.mean(1), samples))
    assert_close(results.between_mutual_information, pooled - own.mean(0), 1e-3)
    assert_close(results.within_mutual_information, own.mean(0) - single.mean(0), 1e-3)
    for member, p in zip(results.summary["members"], by_member.mean(1), strict=True):
        assert member["metrics"]["nll"] == pytest.approx(log_loss(Y, p.astype(np.float32)), 1e-5)
    assert [len(member["sites"]) for member in results.summary["members"]] == [2, 1, 2]
    assert "<h2>Members</h2>" in results.report

    plain = run(MEMBERS, X, **options, no_dropout=True)
    outputs = [member.eval()(X) for member in MEMBERS]
    assert_close(
        plain.samples, torch.stack([outputs[0].softmax(1), outputs[1], outputs[2].softmax(1)])
    )
    assert plain.metrics == pytest.approx(results.summary["plain_metrics"], 1e-4)
    assert_close(plain.between_mutual_information, plain.mutual_information)


def test_each_member_has_masks_of_its_own(run):
    kept = run([nn.Dropout()] * 3, torch.ones(8, 500), samples=2, save_samples=True).samples > 0
    agreement = (kept[:, None] == kept).mean((2, 3))
    assert np.abs(agreement[np.triu_indices(6, 1)] - 0.5).max() < 0.04


@pytest.mark.parametrize(
    "options",
    [
        {"samples": 5},
        {"samples": 1},
        {"samples": 35, "sampler": "stratified", "block_size": 8},
        {"samples": 64, "tolerance": 0.08, "block_size": 8},
        {"samples": 5, "split": "rows"},
    ],
)
@pytest.mark.parametrize("n_members", [2, 5])
def test_results_do_not_depend_on_the_ranks(run, n_members, options):
    members = (MEMBERS * 2)[:n_members]
    options = {
        "labels": Y,
        "task": "classification",
        "save_samples": True,
        "batch_size": 16,
        **options,
    }
    first = run(members, X, **options)
    for ranks in (2, 3):
        results = run(members, X, ranks=ranks, **options)
        assert sorted(results) == sorted(first)
        for name in first.keys() - {"may_flip"}:
            np.testing.assert_allclose(results[name], first[name], 1e-4, 1e-6, err_msg=name)


def test_a_rank_opens_only_its_members(lab, small):
    other = lab.export(MEMBERS[1], X)
    results = lab.run(
        small, X, "--model", other, "--model", small, "--task", "classification", ranks=2
    )
    assert [rank["members"] for rank in results.summary["ranks"]] == [[0, 1], [1, 2]]
    missing = lab.path()
    assert "rank 1 on" in lab.refusal(small, X, "--model", missing, ranks=2)


def test_regression_is_the_mixture_of_all_samples(run):
    y = torch.randn(37, 1)
    members = [mlp(n_outputs=1), mlp(n_outputs=1)]
    results = run(
        members,
        X,
        labels=y,
        task="regression",
        noise_precision=2,
        samples=5,
        save_samples=True,
        ranks=3,
    )
    logs = norm.logpdf(y.numpy(), results.samples, 0.5**0.5)[..., 0]
    assert_close(results.log_likelihood, logsumexp(logs, 0) - np.log(10))
    second = (logsumexp(logs[5:], 0) - np.log(5)).mean()
    assert results.summary["members"][1]["metrics"]["log_likelihood"] == pytest.approx(second, 1e-5)


def test_segmentation_with_flips(run):
    members = [
        nn.Sequential(nn.Conv2d(1, 3, side, padding="same"), nn.Dropout2d()) for side in (1, 3)
    ]
    x = torch.rand(5, 1, 8, 8)
    options = {"task": "segmentation", "augment": "hflip", "samples": 4, "save_samples": True}
    results = run(members, x, labels=(x[:, 0] * 3).long(), ranks=3, **options)
    assert_close(results.variance, results.samples.var(0, ddof=1), 1e-3)
    assert_close(results.within_variance + results.between_variance, results.variance)
    assert "dice" in results.summary["members"][1]["metrics"]


def test_an_ensemble_resumes_on_other_ranks(run, lab):
    options = {"task": "classification", "batch_size": 8, "save_samples": True}
    kept, broken = {"out": lab.path(), "resume": True}, X.clone()
    broken[20] = torch.nan
    rows = torch.utils.data.TensorDataset
    with pytest.raises(dropcast.RunError, match="give --resume"):
        run(MEMBERS, rows(broken), **options, **kept)
    with pytest.raises(dropcast.RunError, match="the model has changed"):
        run(MEMBERS[::-1], rows(X), **options, **kept)
    results, whole = run(MEMBERS, rows(X), ranks=2, **options, **kept), run(MEMBERS, X, **options)
    assert results.summary["resumed_from_row"] == 16
    for name in ("samples", "between_variance"):
        assert_close(results[name], whole[name])


def test_an_ensemble_on_gpus(gpu, lab, small):
    options = ("--model", lab.export(MEMBERS[2], X), "--task", "classification", "--labels", Y)
    results = gpu.run(small, X, *options, "--precision", "auto", ranks=3)
    expected = lab.run(small, X, *options, "--device", "cpu")
    assert results.summary["precision"]["used"] == "fp16"
    for name in ("mean", "plain_mean", "member_1_mean"):
        assert_close(results[name], expected[name], 5e-3)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: mlp(n_outputs=4), "member 1, <Sequential 1>: its outputs differ"),
        (lambda: mlp().double(), "member 1.*takes float64"),
        (lambda: nn.Linear(12, 5), "member 1.*no dropout"),
        (lambda: Function(lambda m, x: m.a(x).log(), a=mlp()), "member 1.*is NaN"),
    ],
)
def test_a_refusal_names_the_member(run, other, words):
    with pytest.raises(dropcast.RunError, match=words):
        run([MEMBERS[0], other()], X)
