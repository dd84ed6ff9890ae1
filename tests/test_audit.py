"""The audit finds the faults that tests/checks plants, and the results are still right."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from harness import Function, assert_close, call, error_of


def run_with_fault(mock, monkeypatch, fault, *arguments, ranks=1):
    """The results with the fault, once it is shown to do harm without the audit."""
    options = ("--device", "cpu", "--save-samples", "--samples", 9)
    right = mock.run(*arguments, *options, ranks=ranks)
    assert right.summary["audit"]["mismatches"] == []
    monkeypatch.setenv("DROPCAST_TEST_FAULT", fault)
    unchecked = mock.run(*arguments, *options, "--no-audit", ranks=ranks)
    assert np.abs(unchecked.samples - right.samples).max() > 1e-3
    results = mock.run(*arguments, *options, ranks=ranks)
    assert_close(results.samples, right.samples)
    assert_close(results.mean, right.mean)
    mismatches = results.summary["audit"]["mismatches"]
    assert results.log.count("rewrites off") == len(mismatches) > 0
    return results


def test_a_fault_in_a_kernel_is_found_at_the_start(mock, small, monkeypatch):
    results = run_with_fault(mock, monkeypatch, "weights", small, torch.randn(9, 12))
    assert results.summary["work"]["rewrites"] == "batching"


@pytest.mark.parametrize(("ranks", "split"), [(1, "samples"), (3, "samples"), (3, "rows")])
def test_a_fault_late_in_the_run_has_all_rows_redone(mock, small, monkeypatch, ranks, split):
    arguments = (small, torch.randn(2000, 12), "--batch-size", 70, "--split", split)
    results = run_with_fault(mock, monkeypatch, "late kernel", *arguments, ranks=ranks)
    assert results.summary["work"]["rewrites"] == "batching"


def test_a_fault_in_lifting_that_only_the_largest_row_shows(mock, small, monkeypatch):
    x = torch.randn(300, 12)
    x[217, 3] = 99
    results = run_with_fault(mock, monkeypatch, "lifting", small, x, "--batch-size", 16, ranks=2)
    assert results.summary["work"]["rewrites"] == "none"
    assert all("row 217" in text for text in results.summary["audit"]["mismatches"])


def test_a_fault_in_trimming_that_only_the_shortest_row_shows(mock, monkeypatch):
    lengths = torch.randint(6, 17, (90, 1))
    lengths[61] = 2
    mask = (torch.arange(16) < lengths).long()
    inputs = {"input_ids": torch.randint(1, 20, (90, 16)) * mask, "attention_mask": mask}
    path = mock.export(zoo.bert()[0], inputs)
    results = run_with_fault(mock, monkeypatch, "trimming", path, inputs, "--batch-size", 1)
    assert not results.summary["work"]["padding_trimmed"]
    assert "row 61" in results.summary["audit"]["mismatches"][0]


def test_a_resumed_run_keeps_its_rewrites_off(mock, small, monkeypatch):
    x, out = torch.randn(2000, 12), mock.path()
    x[1990, 0] = np.nan  # The run ends there, and leaves its checkpoint.
    monkeypatch.setenv("DROPCAST_TEST_FAULT", "weights")
    options = ("--device", "cpu", "--batch-size", 100, "--checkpoint-every", 0)
    assert "1990" in mock.refusal(small, x, *options, out=out)
    assert len(json.loads((out / ".partial/checkpoint.json").read_text())["mismatches"]) == 1
    monkeypatch.delenv("DROPCAST_TEST_FAULT")
    assert "1990" in mock.refusal(small, x, *options, "--resume", out=out)
    assert len(json.loads((out / ".partial/checkpoint.json").read_text())["mismatches"]) == 1


def test_the_job_ends_if_the_files_own_graph_fails_too(mock, small, monkeypatch):
    monkeypatch.setenv("MOCK_GPU_FAULT", "drift")
    out = mock.path()
    assert "can't be trusted" in error_of(mock.call(small, torch.ones(3, 12), out=out), 1)
    assert not out.exists()


def test_the_summary_says_what_was_checked_and_the_same_each_time(lab, small):
    x = torch.randn(500, 12)
    first, second = (
        lab.run(small, x, "--batch-size", 20, ranks=2).summary["audit"] for _ in range(2)
    )
    assert first == second
    assert 8 <= first["rows"] <= 50
    assert first["values"] == 5 * first["rows"]
    assert 0 < first["largest_difference"] < first["tolerance"] == 2e-4
    assert lab.run(small, x, "--no-audit").summary["audit"]["rows"] == 0


def test_a_threshold_that_rounding_flips_is_no_mismatch(lab):
    def forward(m, x):
        h = m.drop(x)
        return (m.first(h) - m.second(h.flip(1)) > 0).float()

    first, second = nn.Linear(200, 30, bias=False), nn.Linear(200, 30, bias=False)
    second.weight.data = first.weight.data.flip(1)
    model, x = Function(forward, first=first, second=second, drop=nn.Dropout()), torch.randn(9, 200)
    summary = lab.run(lab.export(model, x), x).summary
    assert summary["work"]["rewrites"] == "all"
    assert summary["audit"]["sensitive_values"] > 0


@pytest.mark.parametrize("name", ["unet", "bert", "encoder, sequence first", "lstm"])
def test_without_rewrites_the_samples_are_the_same(lab, name):
    model, inputs = zoo.MODELS[name]()
    path, options = lab.export(model, inputs), ("--samples", 9, "--save-samples", "--output", 0)
    plain = lab.run(path, inputs, *options, "--no-rewrites", ranks=2)
    assert plain.summary["work"]["rewrites"] == "none"
    assert_close(plain.samples, lab.run(path, inputs, *options).samples)


def test_a_precision_is_not_dropped_with_the_rewrites(lab, small):
    arguments = lab.arguments(small, torch.ones(2, 12), "--precision", "bf16", "--no-rewrites")
    assert "does not go with --no-rewrites" in error_of(call(*arguments))
