"""BatchBALD, PowerBALD and EPIG, against their definitions in float64."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import entr
from torch import nn

import dropcast
from harness import assert_close, mlp

OPTIONS = {"task": "classification", "save_samples": True}


def classifier(n_classes=5):
    model = mlp(n_outputs=n_classes)
    model[-1].weight.data *= 12
    return model


def joint_information(samples, rows):
    """For each row, of its label and those of `rows`. `samples` is [samples, rows, classes]."""
    p, joint = samples.astype(float), np.ones((len(samples), 1))
    for row in rows:
        joint = (joint[:, :, None] * p[:, row, None]).reshape(len(p), -1)
    own = entr(p).sum(2).mean(0)
    together = [entr(joint.T @ p[:, row] / len(p)).sum() for row in range(p.shape[1])]
    information = together - own - own[rows].sum()
    information[rows] = -np.inf
    return information


@pytest.mark.parametrize(
    ("n_classes", "n_picks", "n_rows"), [(2, 11, 400), (5, 6, 300), (17, 4, 60)]
)
def test_batch_bald_is_exact_while_the_outcomes_are_few(run, n_classes, n_picks, n_rows):
    x = torch.randn(n_rows, 12)
    results = run(
        classifier(n_classes),
        x,
        samples=13,
        most_uncertain=n_picks,
        rank_by="batch_bald",
        **OPTIONS,
    )
    assert results.summary["settings"]["same_masks"]
    picks, totals = (
        results.most_uncertain.tolist(),
        np.cumsum(results.summary["most_uncertain"]["gains"]),
    )
    assert len(picks) == n_picks
    for number, pick in enumerate(picks):
        information = joint_information(results.samples, picks[:number])
        assert pick == information.argmax()
        assert totals[number] == pytest.approx(information[pick], abs=2e-5)


def test_drawn_outcomes_choose_nearly_as_well(run):
    results = run(
        classifier(3),
        torch.randn(80, 12),
        samples=40,
        most_uncertain=9,
        rank_by="batch_bald",
        joint_draws=700,
        **OPTIONS,
    )
    picks, gains = results.most_uncertain.tolist(), results.summary["most_uncertain"]["gains"]
    for number in (6, 7, 8):
        information = joint_information(results.samples, picks[:number])
        true_gain = (
            information[picks[number]]
            - joint_information(results.samples, picks[: number - 1])[picks[number - 1]]
        )
        assert information.max() - information[picks[number]] < 0.05 * true_gain
        assert gains[number] == pytest.approx(true_gain, rel=0.1)


@pytest.mark.parametrize("score", ["batch_bald", "power_bald", "epig"])
def test_any_ranks_choose_the_same_rows(run, score):
    model, x = classifier(), torch.randn(150, 12).repeat(2, 1)
    options = {"task": "classification", "samples": 20, "most_uncertain": 25, "rank_by": score}
    if score == "epig":
        x, options["target_input"] = x[:150], torch.randn(30, 12)
    first = run(model, x, **options)
    assert len(set(first.most_uncertain)) == 25
    assert "samples" not in first
    for ranks, split in ((2, "rows"), (3, "auto")):
        again = run(model, iter(x.split(70)), ranks=ranks, split=split, keep=["entropy"], **options)
        assert np.array_equal(again.most_uncertain, first.most_uncertain)


def test_batch_bald_passes_over_copies_and_starts_again_when_all_is_known(run):
    model, x = classifier(), torch.randn(30, 12)
    copies = run(
        model,
        x.repeat(4, 1),
        task="classification",
        most_uncertain=4,
        rank_by="mutual_information",
        same_masks=True,
    )
    assert len(set(copies.most_uncertain % 30)) == 1
    chosen = run(
        model, x.repeat(4, 1), task="classification", most_uncertain=4, rank_by="batch_bald"
    )
    assert len(set(chosen.most_uncertain % 30)) > 2
    model[-1].weight.data *= 50
    every = run(model, x, task="classification", samples=2, most_uncertain=99, rank_by="batch_bald")
    assert sorted(every.most_uncertain) == list(range(30))
    assert sum(every.summary["most_uncertain"]["gains"]) > 3 * np.log(2)


def epig(pool, targets):
    joint = np.einsum("kic,kjd->ijcd", pool.astype(float), targets.astype(float)) / len(pool)
    apart = joint.sum(3, keepdims=True) * joint.sum(2, keepdims=True)
    return (joint * np.log(joint / apart)).sum((2, 3)).mean(1)


def test_epig_of_an_ensemble_on_some_rows(run):
    members, x = [classifier(), classifier()], torch.randn(60, 12)
    options = {"samples": 9, "most_uncertain": 5, "rank_by": "epig", "rows": range(59, 9, -1)}
    results = run(members, x, target_input=torch.randn(23, 12), ranks=3, **options, **OPTIONS)
    expected = epig(results.samples, results.target_samples)
    assert_close(results.epig, expected)
    assert_close(results.to_pandas().epig, expected)
    assert results.most_uncertain.tolist() == results.rows[np.argsort(-expected)[:5]].tolist()


def test_selection_on_a_gpu(gpu, lab):
    x, target = torch.randn(400, 12), torch.randn(9, 12)
    path = lab.export(classifier(), x)
    options = (
        "--task",
        "classification",
        "--most-uncertain",
        6,
        "--rank-by",
        "batch_bald",
        "--target-input",
        target,
        "--samples",
        8,
    )
    results, expected = (
        gpu.run(path, x, *options, ranks=2),
        lab.run(path, x, *options, "--device", "cpu"),
    )
    assert np.array_equal(results.most_uncertain, expected.most_uncertain)
    assert_close(results.epig, expected.epig, 1e-3)


def test_power_bald_draws_in_proportion_to_the_information(run):
    sizes = torch.tensor([0.3, 0.6, 3.0])
    x = sizes.repeat(4000)[:, None] * torch.tensor([1.0, -1.0])
    results = run(
        nn.Dropout(),
        x,
        task="classification",
        same_masks=True,
        most_uncertain=200,
        rank_by="power_bald",
    )
    weights = results.mutual_information[:3].astype(float)
    counts = np.bincount(results.most_uncertain % 3, minlength=3)
    assert stats.chisquare(counts, 200 * weights / weights.sum()).pvalue > 0.001
    assert counts.min() > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank_by": "epig"}, "needs --target-input"),
        ({"rank_by": "batch_bald", "most_uncertain": None}, "needs --most-uncertain"),
        ({"rank_by": "batch_bald", "task": "regression"}, "is for --task classification"),
        ({"rank_by": "batch_bald", "multi_label": True}, "one label for each row"),
        ({"rank_by": "batch_bald", "tolerance": 0.1}, "does not go with --tolerance"),
        ({"rank_by": "batch_bald", "no_dropout": True}, "needs several samples"),
        ({"rank_by": "power_bald", "task": "raw"}, "not a score of this task"),
    ],
)
def test_what_selection_refuses(run, small, options, words):
    with pytest.raises(dropcast.RunError, match=words):
        run(small, torch.ones(4, 12), **{"task": "classification", "most_uncertain": 2, **options})
