"""`dropcast compare`, against SciPy."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from harness import call, error_of, mlp

NAME = "=1+1 <b>&_%\\x p=0.5"


@pytest.fixture
def study(run, lab):
    def results(x, y, **options):
        out = lab.path()
        return run(options.pop("model"), x, labels=y, out=out, **options), str(out)

    def compare(**methods):
        out = lab.path()
        words = [
            f"{name}={','.join(folder for _, folder in runs)}" for name, runs in methods.items()
        ]
        process = call("compare", *words, "--out", out)
        assert process.returncode == 0, process.stderr
        tables = [pd.read_csv(out / name) for name in ("compare.csv", "differences.csv")]
        return *tables, out, process.stdout

    return results, compare


def test_means_and_paired_differences_over_splits(study):
    results, compare = study
    model, options = mlp(), {"task": "classification"}
    splits = [(torch.randn(30, 12), torch.arange(30) % 5) for _ in range(4)]
    plain = [results(*split, model=model, no_dropout=True, **options) for split in splits]
    sampled = [results(*split, model=model, samples=3, **options) for split in splits]
    table, pairs, out, text = compare(plain=plain, **{NAME: sampled[::-1]})
    first, second = (np.array([run.metrics["nll"] for run, _ in runs]) for runs in (plain, sampled))
    assert table.nll.tolist() == pytest.approx([first.mean(), second.mean()])
    assert table.nll_standard_error.tolist() == pytest.approx([stats.sem(first), stats.sem(second)])
    pair = pairs.set_index("metric").loc["nll"]
    assert (pair.lower, pair.upper) == pytest.approx(
        stats.ttest_rel(second, first).confidence_interval()
    )
    assert pair.over == "4 splits"
    assert NAME in text
    assert table.method[1] == "'" + NAME
    assert (
        r"=1+1 \textless{}b\textgreater{}\&\_\%\textbackslash{}x p=0.5 & 4 &"
        in (out / "compare.tex").read_text()
    )
    page = (out / "compare.html").read_text()
    assert "<b>&_" not in page
    assert [figure.count("plain") for figure in page.split("<svg")[1:2]] == [1]
    assert page.count("<svg") == 2


@pytest.mark.parametrize(("n_rows", "slack"), [(60, 1e-5), (1003, 0.15)])
def test_one_split_is_paired_row_by_row(study, n_rows, slack):
    results, compare = study
    x, y = torch.randn(n_rows, 12), torch.randn(n_rows, 1)
    a, b = (
        results(x, y, model=mlp(n_outputs=1), task="regression", noise_precision=1)
        for _ in range(2)
    )
    pairs = compare(a=[a], b=[b])[1].set_index("metric")
    for metric, values in (
        ("mae", lambda run: abs(run.mean - y.numpy())[:, 0]),
        ("log_likelihood", lambda run: run.log_likelihood),
    ):
        low, high = stats.ttest_rel(values(b[0]), values(a[0])).confidence_interval()
        assert pairs.difference[metric] == pytest.approx((low + high) / 2, abs=1e-6)
        assert pairs.upper[metric] - pairs.lower[metric] == pytest.approx(high - low, slack)
    assert pairs.upper.notna().all()


def test_other_rows_are_not_paired_and_other_tasks_not_compared(study, lab):
    results, compare = study
    y = torch.arange(10) % 5
    a, b = (results(torch.randn(10, 12), y, model=mlp(), task="classification") for _ in range(2))
    table, pairs, out, text = compare(a=[a], b=[b])
    assert pairs.empty
    assert table.nll_standard_error.isna().all()
    assert "none are paired" in text
    other = results(torch.ones(10, 12), y, model=mlp(n_outputs=1), task="regression")
    bare = results(torch.ones(10, 12), None, model=mlp())
    for words, message in (
        ([f"a={a[1]}", f"b={other[1]}"], 'has the task "regression"'),
        ([f"a={bare[1]}"], "no metrics"),
        ([f"a={a[1]},{a[1]}"], "twice"),
        ([a[1]], "takes NAME=DIR"),
        ([f"a={lab.path()}"], "no summary.json"),
        ([f"a={a[1]}", "--out", out], "already exists"),
    ):
        assert message in error_of(call("compare", *words, cwd=lab.folder))
