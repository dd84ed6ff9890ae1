"""Draws that are no dropout module's, against SciPy and PyTorch."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from harness import Function, assert_close, assert_same_distribution, call

# Each takes ones, and has the distribution that SciPy gives.
COUNTS = {
    "integers": (lambda x: torch.randint_like(x, -2, 5), stats.randint(-2, 5)),
    "integers by size": (lambda x: torch.randint(3, x.shape).float(), stats.randint(0, 3)),
    "integers in place": (lambda x: torch.empty_like(x).random_(4), stats.randint(0, 4)),
    "one trial": (lambda x: D.Binomial(probs=0.3).sample(x.shape), stats.binom(1, 0.3)),
    "likely trials": (lambda x: torch.binomial(12 * x, 0.9 * x), stats.binom(12, 0.9)),
    "many trials": (lambda x: torch.binomial(5000 * x, 0.4 * x), stats.binom(5000, 0.4)),
    "rare events": (lambda x: torch.poisson(0.2 * x), stats.poisson(0.2)),
    "many events": (lambda x: D.Poisson(3000 * x).sample(), stats.poisson(3000)),
    "geometric": (lambda x: torch.empty_like(x).geometric_(0.3), stats.geom(0.3)),
    "categorical": (
        lambda x: D.Categorical(x[..., None] * torch.tensor([1.0, 0, 3, 4])).sample().float(),
        stats.rv_discrete(values=([0, 2, 3], [1 / 8, 3 / 8, 4 / 8])),
    ),
}
REALS = {
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), stats.expon(scale=0.5)),
    "Laplace": (lambda x: D.Laplace(x, 2 * x).rsample(), stats.laplace(1, 2)),
    "Gumbel": (lambda x: D.Gumbel(x, 2 * x).sample(), stats.gumbel_r(1, 2)),
    "Cauchy": (lambda x: D.Cauchy(x, 2 * x).sample(), stats.cauchy(1, 2)),
    "Weibull": (lambda x: D.Weibull(2 * x, 3 * x).sample(), stats.weibull_min(3, scale=2)),
    "log-normal": (lambda x: torch.empty_like(x).log_normal_(0, 0.5), stats.lognorm(0.5)),
    "normal": (lambda x: D.Normal(x, 2 * x).sample(), stats.norm(1, 2)),
    "random slope": (lambda x: F.rrelu(-x, 0.1, 0.3, True), stats.uniform(-0.3, 0.2)),
}


@pytest.mark.parametrize("name", COUNTS | REALS)
def test_a_draw_has_its_distribution_on_any_ranks(lab, name):
    draw, distribution = (COUNTS | REALS)[name]
    x = torch.ones(5, 8)
    path = lab.export(Function(lambda m, x: draw(x)), x)
    samples = lab.samples(path, x, 1000)
    places = np.unique(samples)
    share_below = np.searchsorted(np.sort(samples, None), places, "right") / samples.size
    assert np.abs(share_below - distribution.cdf(places)).max() < 1.95 / np.sqrt(samples.size)
    assert_close(lab.samples(path, x, 9, "--batch-size", 2, ranks=2), samples[:9], 1e-6)


def test_counts_at_their_ends_and_on_a_gpu(gpu, lab):
    def forward(_, x):
        return torch.stack(
            [torch.binomial(x, x * 0), torch.binomial(x, x.sign()), torch.poisson(x)], 1
        )

    x = torch.tensor([[0.0, 1.0, 7.0]] * 2)
    path = lab.export(Function(forward), x)
    samples = lab.samples(path, x, 50, "--device", "cpu")
    assert (samples[:, :, 0] == 0).all()
    assert (samples[:, :, 1] == x.numpy()).all()
    assert (samples[:, :, 2, 0] == 0).all()
    assert np.array_equal(gpu.samples(path, x, 50), samples)


def test_too_many_integers_are_refused(lab):
    x = torch.ones(2, 3)
    path = lab.export(Function(lambda m, x: torch.randint_like(x, 10**6)), x)
    assert "from 1 to 65536 values" in lab.refusal(path, x)


P = torch.tensor(0.3)
BY_HAND = {
    "concrete": lambda h: h * torch.sigmoid(-(P.logit() + torch.rand_like(h).logit(1e-7)) / 0.1),
    "masked_fill": lambda h: h.masked_fill(torch.rand_like(h) < 0.3, 0) / 0.7,
    "where": lambda h: torch.where(torch.rand_like(h) > 0.3, h / 0.7, 0.0),
    "relaxed": lambda h: h * D.RelaxedBernoulli(torch.tensor(0.2), logits=h).rsample(),
    "gumbel softmax": lambda h: h * F.gumbel_softmax(h, hard=True),
    "keywords": lambda h: h * torch.normal(mean=1.0, std=0.5, size=h.shape),
    "not inverted": lambda h: h * torch.bernoulli(torch.full_like(h, 0.6)),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_mask_without_an_evaluation_form_lacks_only_the_plain_pass(lab, name):
    layer = Function(lambda m, h: BY_HAND[name](h) if m.training else 0.6 * h)
    model, x = nn.Sequential(nn.Linear(6, 16), layer, nn.Linear(16, 3)), torch.randn(4, 6)
    options = ("--samples", 2000, "--task", "regression", "--labels", torch.randn(4, 3))
    results = lab.run(lab.export(model, x), x, *options)
    assert_same_distribution(results, model(x.repeat(2000, 1)).view(2000, 4, 3))
    assert "plain_metrics" not in results.summary


class Masking(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, x):
        mask = x.new_empty(x.size(0), *self.shape).bernoulli_(0.7) / 0.7
        return mask.expand_as(x) * x if self.training else x


def test_a_site_shows_its_class_and_its_true_kind(lab):
    model = nn.Sequential(*map(Masking, [(1, 4), (5, 1), (1, 1), (5, 4)]), nn.Dropout1d())
    x = torch.ones(3, 5, 4)
    path = lab.export(model, x)
    kinds = ["locked", "channel", "stochastic depth", "element", "channel"]
    classes = ["Masking"] * 4 + ["Dropout1d"]
    sites = lab.run(path, x).summary["sites"]
    assert [(site["kind"], site["class"]) for site in sites] == list(
        zip(kinds, classes, strict=True)
    )
    assert "locked 0.3 Masking" in " ".join(call("inspect", path).stdout.split())


def test_a_mask_that_is_scaled_by_its_own_sum_is_so_for_each_row(lab):
    def blocks(_, h):
        keep = 1 - F.max_pool2d((torch.rand_like(h) < 0.02).float(), 3, 1, 1)
        return h * keep * keep.numel() / keep.sum()

    x = torch.ones(3, 1, 8, 8)
    samples = lab.samples(lab.export(Function(blocks), x), x, 64)
    np.testing.assert_allclose(samples.mean((2, 3, 4)), 1, 1e-5)
    assert samples.std() > 0.1
