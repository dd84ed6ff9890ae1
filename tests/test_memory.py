"""Resident memory is flat in the rows and in the samples."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from harness import SHARES_GPU, Function, command, mlp

# A child's peak starts from its parent's, so the parent must be small.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def peak_kb(lab, *arguments, ranks=1):
    start = [sys.executable, "-S", "-c", MEASURE, *command(*lab.arguments(*arguments), ranks=ranks)]
    return int(subprocess.run(start, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ten_times_the_rows(lab, ranks):
    model = lab.export(mlp(400), torch.ones(2, 400))
    options = ["--task", "classification", "--samples", 8, "--save-samples"]
    if SHARES_GPU:  # Its own batches would take the smaller set whole.
        options += ["--batch-size", 1000]
    few, many = (
        peak_kb(lab, model, np.ones((n, 400), "float32"), *options, ranks=ranks)
        for n in (10_000, 100_000)
    )
    assert many < 1.15 * few


@pytest.mark.parametrize("options", [[], ["--save-samples"]])
def test_a_thousand_times_the_samples(lab, small, options):
    x = torch.randn(200, 12)
    few, many = (peak_kb(lab, small, x, "--samples", n, *options, ranks=2) for n in (30, 30_000))
    assert many < 1.15 * few


def test_attention_on_a_long_sequence(lab):
    model = Function(
        lambda m, x: torch.nn.functional.scaled_dot_product_attention(x, x, x, None, 0.1)
    )
    few, many = (
        peak_kb(lab, lab.torch_export(model, x), x, "--samples", 8, "--device", "cpu")
        for x in (torch.randn(2, 2, 64, 4), torch.randn(2, 2, 4048, 4))
    )
    weights_kb = 2 * 4048**2 * 4 / 1024  # Of one sample of one row.
    assert many - few < weights_kb


def test_long_rows_over_a_large_vocabulary(lab):
    layers = torch.nn.Dropout(), torch.nn.Linear(8, 50_000)
    options = "--task", "classification", "--samples", 2, "--keep", "entropy", "--device", "cpu"
    few, many = (
        peak_kb(lab, lab.export(torch.nn.Sequential(*layers), x), x, *options)
        for x in (torch.randn(2, 48, 8), torch.randn(2, 192, 8))
    )
    # Planning and the audit run the file's own graph on up to three whole rows.
    row_kb = (192 - 48) * 50_000 * 4 / 1024
    assert many - few < 4 * row_kb
