"""Which files a run writes, how much room it says they take, and rows that are taken in parts."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from harness import Function, assert_close, mlp

UNITS = {"bytes": 1, "kB": 1e3, "MB": 1e6}


def announced_bytes(results):
    number, unit = re.search(r"writing about ([\d.]+) (\w+)", results.log).groups()
    return float(number) * UNITS[unit]


def figures(results):
    keys = ("metrics", "plain_metrics", "curves", "convergence", "ood", "calibration")
    return {key: results.summary.get(key) for key in (*keys, "most_uncertain")}


def job_for(task, lab):
    x = torch.randn(3000, 12)
    model, y = {
        "classification": (mlp(), torch.randint(5, (3000,))),
        "regression": (mlp(12, 2), torch.randn(3000, 2)),
        "segmentation": (nn.Sequential(mlp(12, 12), nn.Unflatten(1, (3, 4))), x[:, :4] > 0),
    }[task]
    others = [
        "--calibration-input",
        x[:99],
        "--calibration-labels",
        y[:99],
        "--ood-input",
        2 * x[:50],
    ]
    job = lab.export(model, x), x, "--task", task, "--samples", 4, "--most-uncertain", 30
    return job, ["--labels", y, *others]


@pytest.mark.parametrize(
    ("task", "names"),
    [
        ("classification", "entropy,mutual_information"),
        ("regression", "conformal_lower,ood_variance,predictions"),
        ("segmentation", "prediction,predictions"),
    ],
)
def test_keep_leaves_only_the_named_results_and_all_figures(lab, task, names):
    job, sets = job_for(task, lab)
    whole, kept = lab.run(*job, *sets), lab.run(*job, *sets, "--keep", names)
    files = {
        f"{name}.npy".replace("predictions.npy", "predictions.csv") for name in names.split(",")
    }
    files.add("most_uncertain.csv")
    assert {path.name for path in kept.folder.iterdir()} == {*files, "summary.json", "report.html"}
    for name in files:
        assert (kept.folder / name).read_bytes() == (whole.folder / name).read_bytes()
    assert figures(kept) == figures(whole)
    for results in (whole, kept):
        paths = [path for path in results.folder.iterdir() if path.suffix in (".npy", ".csv")]
        n_bytes = sum(path.stat().st_size for path in paths)
        assert announced_bytes(results) == pytest.approx(n_bytes, rel=0.15)


def test_an_array_that_nothing_needs_is_never_written(lab, small):
    out, x = lab.path(), torch.randn(40, 12)
    x[39] = torch.nan
    options = "--task", "classification", "--batch-size", 2, "--checkpoint-every", 0
    lab.refusal(small, x, *options, "--keep", "entropy", out=out)
    written = {path.stem for path in (out / ".partial").glob("*.npy")}
    assert "entropy" in written
    assert not written & {"mean", "variance", "margin", "prediction"}
    assert "setting keep" in lab.refusal(small, x, *options, "--resume", out=out)
    assert "It has: mean, variance" in lab.refusal(small, x, *options, "--keep", "entrpy")


def test_a_disk_that_is_too_small_is_refused_before_sampling(lab, small):
    out = lab.path()
    message = lab.refusal(
        small, torch.ones(9000, 12), "--samples", 2**32, "--save-samples", out=out
    )
    assert "writing about 773 TB, and the disk" in message
    assert not out.exists()


@pytest.mark.parametrize("name", ["conformal_sets.npy", "ood_margin.npy", "most_uncertain.csv"])
def test_a_file_in_the_way_is_refused_before_any_work(lab, name):
    job, sets = job_for("classification", lab)
    (out := lab.path()).mkdir()
    (out / name).write_text("mine")
    process = lab.call(*job, *sets, "--overwrite", out=out)
    assert f"would replace {out / name}" in process.stderr
    assert "dropcast: writing" not in process.stderr
    assert [path.name for path in out.iterdir()] == [name]


@pytest.mark.parametrize(
    ("where", "ranks", "options"),
    [
        ("lab", 2, ["--task", "classification", "--save-samples", "--batch-size", 2]),
        ("lab", 2, ["--split", "rows"]),
        ("gpu", 1, ["--task", "classification", "--keep", "entropy,predictions"]),
    ],
)
def test_a_row_in_parts_gives_what_it_gives_whole(request, lab, where, ranks, options):
    def forward(m, x):
        return (m.words(m.drop(x).flatten(0, 1)) * 0.5).unflatten(0, x.shape[:2]).log_softmax(2)

    x, y = torch.randn(2, 70, 8), torch.randint(30_500, (2, 70))
    model = lab.export(Function(forward, drop=nn.Dropout(), words=nn.Linear(8, 30_500)), x)
    options = [*options, "--samples", 2, *(["--labels", y] if "--task" in options else [])]
    parts = request.getfixturevalue(where).run(model, x, *options, ranks=ranks)
    whole = lab.run(model, x, *options, "--tolerance", 1e-9, "--device", "cpu")
    assert (parts.summary["work"]["part_tokens"], parts.summary["work"]["rewrites"]) == (17, "all")
    assert "part_tokens" not in whole.summary["work"]
    for name in set(parts) - {"standard_error", "may_flip"}:
        assert_close(parts[name], whole[name], 1e-3)
    if "variance" in parts:
        assert_close(parts.standard_error, np.sqrt(whole.variance.max((1, 2)) / 2), 1e-3)
    assert parts.summary["metrics"] == pytest.approx(whole.summary["metrics"], rel=1e-4)
    for ours, theirs in zip(
        *(r.summary["most_uncertain"]["rows"] for r in (parts, whole)), strict=True
    ):
        for key in set(ours) - {"standard_error"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3)
