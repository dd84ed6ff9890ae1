"""Holds one saved random model against PyTorch."""

import copy

import numpy as np

from random_models import sample_in_pytorch

N_SAMPLES = 500
# What an eval-mode file may be refused for, once its sites are said to be the wanted ones.
LOST = ("attention has no dropout rate", "which is which")


class RefusedError(Exception):
    pass


class Truth:
    """What PyTorch gives for a model and its rows."""

    def __init__(self, model, rows):
        self.samples = sample_in_pytorch(model, rows, N_SAMPLES).double().numpy()
        # With gradients on, attention stays off its fused path.
        plain = copy.deepcopy(model).eval()
        passes = [plain(**rows).detach().numpy() for _ in range(2)]
        self.plain = passes[0] if np.array_equal(*passes) else None
        # A few models amplify their own rounding, as a norm of what is 0 does.
        doubles = {name: x.double() if x.is_floating_point() else x for name, x in rows.items()}
        self.rounding = np.abs(plain.double()(**doubles).detach().numpy() - passes[0]).max()


def same_distribution(ours, theirs):
    """Each row's mean, and its spread, agree within their sampling error."""

    def z_scores(a, b):
        error = np.sqrt(a.var(0) / len(a) + b.var(0) / len(b))
        return np.abs(a.mean(0) - b.mean(0)) / (error + 1e-4 * np.abs(b).mean() + 1e-12)

    centre = (ours.mean(0) + theirs.mean(0)) / 2
    spreads = [np.abs(x - centre).reshape(*x.shape[:2], -1).mean(2) for x in (ours, theirs)]
    totals = [(spread / (spreads[1].mean(0) + 1e-3)).mean(1) for spread in spreads]
    return max(z_scores(*pair).max() for pair in ((ours, theirs), spreads, totals)) < 6


def assert_close(actual, expected, slack=0):
    atol = 1e-3 * np.abs(expected).mean() + 1e-6 + slack
    np.testing.assert_allclose(actual, expected, 1e-3, atol)


def judge(run, truth, way, holds_all_draws):
    """`run(*options, ranks=1)` gives results or raises RefusedError. Returns the file's fate."""
    if truth.plain is not None:
        assert_close(run("--no-dropout", "--no-audit").mean, truth.plain, 10 * truth.rounding)
    options = ["--save-samples"]
    if way == "eval":
        try:
            run()
        except RefusedError as error:
            assert "saved in eval mode" in str(error)
        else:
            raise AssertionError("an eval-mode file was not refused")
        if not holds_all_draws:
            return "refused"
        options += ["--sites", "*"]
    try:
        results = run("--samples", N_SAMPLES, "--no-audit", *options)
    except RefusedError as error:
        assert way == "eval" and any(cause in str(error) for cause in LOST), error
        return "refused"
    assert same_distribution(results.samples.astype(float), truth.samples)
    divided = run("--samples", 7, "--batch-size", 5, *options, ranks=2)
    assert_close(divided.samples, results.samples[:7])
    assert divided.summary["audit"]["mismatches"] == []
    assert divided.summary["work"]["rewrites"] == "all"
    return "trimmed" if results.summary["work"]["padding_trimmed"] else "right"


def keeps_its_draws_in_eval_mode(source):
    """From the model's source: none of its draws is there only while training."""
    body = source[source.index("class Model") :]
    return not any(part in body for part in ("Depth(", "ByHand(", "WhileTraining(", "else 0.0"))
