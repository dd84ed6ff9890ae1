"""Choosing rows, sites and rates."""

import numpy as np
import pytest
import torch
from torch import nn

from harness import Function, Lab, assert_close
from reference_masks import keep_masks

X = torch.ones(4, 30)


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory):
    """Each of three sites masks its own copy of the input."""
    parts = {"encoder": nn.ModuleList([nn.Dropout(0.5), nn.Dropout(0.2)]), "head": nn.Dropout(0.4)}
    model = Function(
        lambda m, x: torch.stack([m.encoder[0](x), m.encoder[1](x), m.head(x)], 1), **parts
    )
    return Lab(tmp_path_factory.mktemp("sites")).export(model, X)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        (["--sites", "encoder"], [0.5, 0.2, 0]),
        (["--sites", "*.1", "--sites", "head"], [0, 0.2, 0.4]),
        (["--skip-sites", "encoder.0"], [0, 0.2, 0.4]),
        (["--last-site"], [0, 0, 0.4]),
        (["--rate", "0.1", "--rate", "head=0.9"], [0.1, 0.1, 0.9]),
    ],
)
def test_a_choice_of_sites_changes_no_other_mask(lab, side_by_side, options, rates):
    expected = [
        keep_masks(0, site, p, 6, range(4), (30,)) / (1 - p) for site, p in enumerate(rates)
    ]
    assert_close(lab.samples(side_by_side, X, 6, *options), np.stack(expected, 2))


@pytest.mark.parametrize(
    "options",
    [
        ["--sites", "decoder"],
        ["--skip-sites", "decoder"],
        ["--rate", "decoder=0.1"],
        ["--add-dropout", "decoder=0.1"],
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(lab, side_by_side, options):
    message = lab.refusal(side_by_side, X, *options)
    assert "decoder matches no" in message
    assert "encoder.0" in message


def test_same_masks_for_all_rows(lab, side_by_side):
    samples = lab.samples(side_by_side, X, 6, "--same-masks", "--batch-size", 3, ranks=2)
    assert (samples == samples[:, :1]).all()
    assert len(np.unique(samples[:, 0], axis=0)) == 6


def test_dropout_is_added_before_a_module(lab):
    model, x = nn.Sequential(nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 3)), torch.randn(3, 8)
    results = lab.run(
        lab.export(model, x), x, "--add-dropout", "2=0.25", "--samples", 9, "--save-samples"
    )
    (site,) = results.summary["sites"]
    masks = torch.tensor(keep_masks(0, site["number"], 0.25, 9, range(3), (20,)))
    assert_close(results.samples, model[2](model[:2](x) * masks / 0.75))


@pytest.mark.parametrize(
    "text",
    [None, "7\n2\n3\n", "\ufeffrow\r\n7\r\n\r\n2\r\n3", "7, 2, 3", "7.0e+00\n2.0e+00\n3.0e+00\n"],
)
def test_chosen_rows_keep_their_masks_and_ids(lab, small, text):
    x = torch.randn(9, 12)
    rows = lab.text(text) if text else np.array([7, 2, 3])
    results = lab.run(small, x, "--rows", rows, "--save-samples")
    assert_close(results.samples, lab.samples(small, x, 30)[:, [7, 2, 3]])
    assert list(results.rows) == [7, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\n9", "row 9"),
        ("2\n2", "twice"),
        ("", "no rows"),
        ("1\nx", "not a row index"),
        ("0,5\n1,6", "several columns"),
    ],
)
def test_a_bad_list_of_rows_is_refused(lab, small, text, cause):
    assert cause in lab.refusal(small, torch.randn(9, 12), "--rows", lab.text(text))


def test_a_config_file_is_relative_to_itself_and_the_command_line_wins(lab, small):
    x = lab.array(torch.randn(3, 12))
    labels = lab.array(np.array([0, 1, 2]))
    config = lab.text(
        f"[run]\n# A note\nTask = classification\nlabels = {labels.name}\nsamples = 5\n"
        "seed = 3\nsave_samples = true\nlast-site = false\n",
        ".ini",
    )
    results = lab.run(small, x, "--config", config, "--samples", 7)
    assert results.samples.shape == (7, 3, 5)
    assert (results.summary["settings"]["seed"], len(results.summary["sites"])) == (3, 2)
    assert "accuracy" in results.summary["metrics"]


def test_each_call_of_a_module_gets_added_dropout_at_the_last_rate_given(lab):
    double = nn.Linear(8, 8, bias=False)
    double.weight.data = 2 * torch.eye(8)
    model, x = Function(lambda m, x: m.fc(m.fc(x)), fc=double), torch.ones(4, 8)
    options = (
        "--add-dropout",
        "f*=0.1",
        "--add-dropout",
        "fc=0.5",
        "--samples",
        9,
        "--save-samples",
    )
    results = lab.run(lab.export(model, x), x, *options)
    first, second = (
        keep_masks(0, site["number"], 0.5, 9, range(4), (8,)) for site in results.summary["sites"]
    )
    assert_close(results.samples, 16.0 * first * second)
