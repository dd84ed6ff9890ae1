"""Stratified sampling, stopping at a tolerance, and lower precision."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from harness import SHARES_GPU, Function, assert_close

STRATIFIED = ("--sampler", "stratified")


@pytest.mark.parametrize(("rate", "block"), [(0.5, 32), (0.3, 32), (0.1, 8), (0.37, 72)])
def test_a_block_drops_each_unit_as_often_as_its_rate_says(lab, rate, block):
    x = torch.ones(4, 2000)
    dropped = (
        lab.samples(
            lab.export(nn.Dropout(rate), x), x, 2 * block, *STRATIFIED, "--block-size", block
        )
        == 0
    )
    counts = dropped.reshape(2, block, -1).sum(1)
    assert set(np.unique(counts)) == {np.floor(rate * block), np.ceil(rate * block)}
    # Each sample is an exact dropout draw: the right rate, and units that are independent.
    assert np.abs(dropped.mean((1, 2)) - rate).max() < 5 * np.sqrt(rate * (1 - rate) / 8000)
    assert (dropped[..., ::2] & dropped[..., 1::2]).mean() == pytest.approx(rate**2, abs=0.004)


@pytest.mark.parametrize("n_samples", [45, 170])
def test_ranks_and_the_count_change_no_stratified_sample(lab, small, n_samples):
    x = torch.randn(5, 12)
    one, three = (
        lab.run(small, x, *STRATIFIED, "--samples", n_samples, "--save-samples", ranks=n)
        for n in (1, 3)
    )
    for name in ("samples", "mean", "variance", "standard_error"):
        assert_close(three[name], one[name])
    assert_close(lab.samples(small, x, 11, *STRATIFIED), one.samples[:11])


@pytest.mark.parametrize("n_samples", [32, 256, 270])
def test_stratified_variance_and_errors_are_honest(lab, n_samples):
    # Equal rows get unrelated masks, so they are repeats of one experiment.
    layer, x = nn.Linear(20, 1), torch.randn(1, 20).repeat(4000, 1)
    results = lab.run(
        lab.export(nn.Sequential(nn.Dropout(0.3), layer), x), x, *STRATIFIED, "--samples", n_samples
    )
    variance = (x[0] ** 2 @ layer.weight[0] ** 2 * 0.3 / 0.7).item()
    squared_error = np.mean((results.mean - layer(x).detach().numpy()) ** 2)
    assert squared_error < variance / n_samples / 10
    assert results.variance.mean() == pytest.approx(variance, rel=0.05 if n_samples == 32 else 0.01)
    claimed = np.mean(results.standard_error**2)
    if n_samples == 256:
        widening = stats.t.ppf(0.975, 7) / stats.norm.ppf(0.975)
        assert claimed == pytest.approx(squared_error * widening**2, rel=0.1)
    assert 0.9 * squared_error < claimed < 1.05 * variance / n_samples


@pytest.mark.parametrize("sampler", ["independent", "stratified"])
def test_rows_stop_at_their_tolerance_on_any_ranks(lab, small, sampler):
    x = torch.randn(40, 12)
    options = ["--task", "classification", "--sampler", sampler, "--samples", 400, "--save-samples"]
    every = lab.run(small, x, *options).samples
    one, three = (lab.run(small, x, *options, "--tolerance", 0.015, ranks=n) for n in (1, 3))
    assert np.array_equal(one.n_samples, three.n_samples)
    assert len(set(one.n_samples)) > 1
    for row, n in enumerate(one.n_samples):
        assert n == 400 or (n % 32 == 0 and one.standard_error[row] < 0.015)
        assert_close(three.mean[row], every[:n, row].mean(0))
        assert_close(three.samples[:n, row], every[:n, row])
        assert np.isnan(three.samples[n:, row]).all()
        if sampler == "independent" and n > 32:
            earlier = every[: (n - 1) // 32 * 32, row]
            squares = earlier.var(0).max() * len(earlier) + 3  # With three unseen changes of 1.
            assert np.sqrt(squares / len(earlier) / (len(earlier) - 1)) >= 0.015


def flipping(rate, n_units=1):
    """On rows of ones, class 1 is near certain if the first unit is dropped, and else class 0."""
    model = nn.Sequential(nn.Dropout(rate), nn.Linear(n_units, 2))
    model[1].weight.data *= 0.01
    model[1].weight.data[0, 0], model[1].bias.data = 30 * (1 - rate), torch.tensor([0.0, 15.0])
    return model


@pytest.mark.parametrize("sampler", ["independent", "stratified"])
@pytest.mark.parametrize(("rate", "tolerance"), [(0.02, 0.005), (0.005, 0.01), (0.1, 0.03)])
@pytest.mark.parametrize("task", ["classification", "raw"])
def test_a_tolerance_covers_rare_flips(lab, task, rate, tolerance, sampler):
    model, x = flipping(rate, 3), torch.ones(1500, 3)
    scale, truth = (1, rate) if task == "classification" else (30, model.eval()(x)[0, 0].item())
    options = ("--task", task, "--sampler", sampler, "--tolerance", scale * tolerance)
    results = lab.run(lab.export(model, x), x, "--samples", 4096, *options)
    errors = results.mean[:, int(task == "classification")] - truth
    assert abs(errors.mean()) < 0.3 * scale * tolerance
    assert np.mean(np.abs(errors) > 1.96 * results.standard_error) < 0.065
    assert results.n_samples.max() < 4096


@pytest.mark.parametrize("n_samples", [128, 160, 512])
@pytest.mark.parametrize("rate", [0.02, 0.3, 0.5])
@pytest.mark.parametrize("n_units", [1, 12])
def test_stratified_errors_cover_as_they_claim(lab, n_units, rate, n_samples):
    model = nn.Sequential(nn.Dropout(rate), nn.Linear(n_units, 1), nn.Tanh())
    model[1].weight.data *= 4
    x = torch.ones(3000, n_units)
    masks = (torch.arange(2**n_units)[:, None] >> torch.arange(n_units) & 1).float()
    chances = (masks * (1 - rate) + (1 - masks) * rate).prod(1).double()
    truth = (chances @ model[1:](masks / (1 - rate)).double()).item()
    results = lab.run(lab.export(model, x), x, *STRATIFIED, "--samples", n_samples)
    is_outside = np.abs(results.mean[:, 0] - truth) > 1.96 * results.standard_error + 1e-6
    assert is_outside.mean() < 0.065


@pytest.mark.parametrize(
    "options", [(*STRATIFIED, "--samples", 128), ("--samples", 999, "--tolerance", 0.03)]
)
def test_a_tie_may_flip(lab, options):
    # The two classes are alike, so each row's lead is Monte Carlo error alone.
    model = Function(lambda m, x: m.drop(x).view(-1, 2, 6).sum(2), drop=nn.Dropout(0.3))
    x = torch.ones(3000, 12)
    results = lab.run(lab.export(model, x), x, "--task", "classification", *options)
    assert results.may_flip.mean() > 0.935


@pytest.mark.parametrize(
    ("precision", "flag"),
    [("bf16", "avx512_bf16"), ("fp16", "avx512_fp16"), ("tf32", "no cpu has it")],
)
def test_a_precision_is_honoured_or_refused(lab, small, precision, flag):
    x = torch.randn(9, 12)
    if not SHARES_GPU and flag not in Path("/proc/cpuinfo").read_text():
        assert "needs hardware" in lab.refusal(small, x, "--precision", precision)
        return
    low, full = lab.samples(small, x, 9, "--precision", precision), lab.samples(small, x, 9)
    assert_close(low, full, 0.05)
    assert np.abs(low - full).max() > 1e-5
