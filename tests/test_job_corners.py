"""Labels, tables and settings that are easy to take for something else."""

import os

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import dropcast
from harness import Lab, assert_close, call

CLASSIFY = "--task", "classification", "--samples", 2


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """With --no-dropout, its mean is its input, of any shape."""
    return Lab(tmp_path_factory.mktemp("echo")).save(torch.jit.script(nn.Dropout().eval()))


@pytest.fixture(scope="module")
def three_classes(tmp_path_factory):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(12, 3))
    return Lab(tmp_path_factory.mktemp("three")).export(model, torch.ones(2, 3, 2, 2))


def refusal(lab, *job):
    """On ranks that are up where `Lab.run` has any, since a launch takes longer than these jobs."""
    with pytest.raises((dropcast.RunError, AssertionError)) as raised:
        lab.run(*job)
    return str(raised.value)


def folder_of(lab, *classes):
    folder = lab.path()
    for name in classes:
        (folder / name).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(folder / name / "1.png")
    return folder


def test_a_class_name_that_repeats_shifts_no_other(lab, small):
    names = lab.text("ant\ncrane\ncrane\ndog\neel\n")
    job = small, torch.ones(3, 12), *CLASSIFY, "--class-names", names, "--labels"
    assert list(lab.run(*job, lab.text("y\ndog\nant\neel\n")).labels) == [3, 0, 4]
    assert "names several classes" in refusal(lab, *job, lab.text("y\ndog\ncrane\neel\n"))


def test_class_names_number_the_folders_that_they_name(lab, three_classes):
    folder = folder_of(lab, "ant", "cat")
    job = three_classes, folder, *CLASSIFY, "--labels", folder, "--class-names"
    assert list(lab.run(*job, lab.text("cat\nbee\nant\n")).labels) == [2, 0]


def test_a_folder_that_lacks_a_class(lab, three_classes):
    whole, short = folder_of(lab, "ant", "bee", "cat"), folder_of(lab, "ant", "cat")
    assert "2 class folders" in refusal(lab, three_classes, short, *CLASSIFY, "--labels", short)
    calibration = "--calibration-input", short, "--calibration-labels", short
    job = three_classes, whole, *CLASSIFY, "--labels", whole, *calibration
    assert "2 class folders" in refusal(lab, *job)


@pytest.mark.parametrize(
    ("cells", "sign", "expected"),
    [
        ("1,5 12,25 3,75", "comma", [1.5, 12.25, 3.75]),
        ("250,000 180,500 1,200", "point", [250000, 180500, 1200]),
        ("1,5 2,25 3,75", "point", [5, 25, 75]),
    ],
)
def test_one_column_with_commas(lab, echo, cells, sign, expected):
    job = echo, lab.text("price\n" + cells.replace(" ", "\n")), "--no-dropout"
    assert "--decimal" in refusal(lab, *job)
    assert_close(lab.run(*job, "--decimal", sign).mean[:, 0], expected)


def test_rows_that_end_with_a_separator(lab, echo):
    table = lab.text("a,b,c\n1,2,3,\n4,5,6,\n")
    assert_close(lab.run(echo, table.with_suffix(".txt:a"), "--no-dropout").mean, [[1], [4]])
    assert_close(lab.run(echo, table, "--no-dropout").mean, [[1, 2, 3], [4, 5, 6]])


def test_a_span_that_runs_backwards(lab, echo):
    table = lab.text("a,b,c\n1,2,3\n4,5,6\n").with_suffix(".txt:a,c..b")
    assert "c..b runs backwards" in refusal(lab, echo, table, "--no-dropout")


def test_a_fill_value_among_plain_floats(lab, echo):
    with h5py.File(path := lab.path(".nc"), "w") as file:
        file["x"] = np.float32([[1, 2], [3, -9999.9]])
        file["x"].attrs["_FillValue"] = np.float32(-9999.9)
    assert "row 1 of" in refusal(lab, echo, path, "--no-dropout")


def test_a_hash_between_quotes_starts_no_comment(lab, echo):
    config = lab.text('title = "Run #3"  # The third\n')
    results = lab.run(echo, torch.ones(2, 2), "--no-dropout", "--config", config)
    assert results.summary["settings"]["title"] == "Run #3"


def test_a_run_without_mpirun_leaves_no_shared_memory_behind(tmp_path):
    variables = {**os.environ, "OMPI_MCA_btl_sm_backing_directory": str(tmp_path)}
    assert call("devices", "--device", "cpu", env=variables).returncode == 0
    assert list(tmp_path.iterdir()) == []
