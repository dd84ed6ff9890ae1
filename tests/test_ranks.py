"""The division of work changes no sample."""

import numpy as np
import pytest
import torch
from torch import nn

from harness import assert_close, call


@pytest.mark.parametrize("seed", range(8))
def test_any_division_gives_the_same_samples(lab, small, seed):
    random = np.random.default_rng(seed)
    n_rows, n_samples = [(1, 11), (2, 2), (5, 1), (23, 37), (9, 70), (40, 8), (3, 200), (17, 13)][
        seed
    ]
    x = lab.array(torch.randn(n_rows, 12))
    expected = lab.samples(small, x, n_samples + 3)[:n_samples].astype(float)
    for ranks in (2, 3):
        options = [
            "--batch-size",
            random.choice([1, 2, 7, 64]),
            "--threads",
            random.choice([1, 2, 3]),
        ]
        options += [
            "--split",
            random.choice(["samples", "samples", "rows"]),
            "--workers",
            random.choice([0, 1, 5]),
        ]
        results = lab.run(small, x, "--samples", n_samples, "--save-samples", *options, ranks=ranks)
        assert_close(results.samples, expected)
        saved = results.samples.astype(float)
        assert_close(results.mean, saved.mean(0), 1e-6)
        assert_close(results.variance, saved.var(0, ddof=1 if n_samples > 1 else 0), 1e-6)


def test_sixteen_ranks_give_the_result_of_one(lab, small):
    x = lab.array(torch.randn(50, 12))
    one, many = (lab.run(small, x, "--samples", 10, ranks=ranks) for ranks in (1, 16))
    assert_close(many.mean, one.mean)
    assert_close(many.variance, one.variance)
    assert (many.summary["work"]["row_groups"], many.summary["work"]["sample_groups"]) == (2, 8)


def test_the_same_command_gives_the_same_bytes(lab, small):
    x = lab.array(torch.randn(3000, 12))
    first, second = (lab.run(small, x, "--threads", 2, ranks=2) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


def test_a_mostly_shared_model_is_divided_by_rows(lab):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 8, 3),
        nn.AdaptiveAvgPool2d(2),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(32, 3),
    )
    x = torch.randn(8, 3, 20, 20)
    path = lab.export(model, x)
    results = lab.run(path, x, "--save-samples", "--batch-size", 7, "--threads", 1, ranks=3)
    assert results.summary["work"]["shared_part_divided"]
    assert_close(results.samples, lab.samples(path, x, 30))


def test_the_summary_has_each_rank_and_its_phases(lab, small):
    ranks = lab.run(small, torch.randn(9, 12), "--samples", 7, ranks=2).summary["ranks"]
    assert [rank["samples"] for rank in ranks] == [[0, 4], [4, 7]]
    for rank in ranks:
        assert list(rank["seconds"]) == [
            "reading",
            "broadcast",
            "compute",
            "waiting",
            "gather",
            "writing",
            "audit",
        ]
        assert rank["seconds"]["compute"] > 0


def test_devices_lists_each_rank():
    lines = call("devices", "--device", "cpu", "--threads", 3, ranks=2).stdout.splitlines()
    assert lines[0].split()[:6] == ["rank", "host", "local_rank", "device", "bus_id", "threads"]
    assert [line.split()[2:6] for line in lines[1:]] == [
        ["0", "cpu", "-", "3"],
        ["1", "cpu", "-", "3"],
    ]
