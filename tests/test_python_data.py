"""Datasets, loaders, iterables, DataFrames and paths give the results of their arrays."""

import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import dropcast
from harness import IS_SANITIZED, ROOT, Lab, assert_close, cluster_of, mlp

torch.manual_seed(0)
MODEL, X, Y = mlp(), torch.randn(53, 12), torch.randint(5, (53,))
OPTIONS = {"task": "classification", "samples": 6, "save_samples": True, "batch_size": 10}


class Items(data.Dataset):
    def __init__(self, item=lambda i: (X[i], int(Y[i])), n_rows=53):
        self.item, self.n_rows, self.loaded = item, n_rows, []

    def __len__(self):
        return self.n_rows

    def __getitem__(self, row):
        self.loaded.append(row)
        return self.item(row)


class Iterated(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def batches(size=7):
    return zip(X.split(size), Y.split(size), strict=True)


def frame():
    return pd.DataFrame(X.numpy(), columns=list("abcdefghijkl")).assign(labels=Y.numpy())


FORMS = {
    "dataset": Items,
    "tensors": lambda: TensorDataset(X, Y),
    "shuffled": lambda: DataLoader(Items(), 8, shuffle=True, drop_last=True),
    "workers": lambda: DataLoader(Items(), 8, shuffle=True, drop_last=True, num_workers=2),
    "replaced": lambda: DataLoader(Items(), 4, sampler=data.WeightedRandomSampler(Y + 1, 53)),
    "collated": lambda: DataLoader(range(53), 5, True, collate_fn=lambda i: (X[i], Y[i])),
    "unbatched": lambda: DataLoader(Items(list(batches()).__getitem__, 8), None, shuffle=True),
    "dicts": lambda: Items(lambda i: {"input": X[i].numpy(), "labels": Y[i], "note": str(i)}),
    "other key": lambda: Items(lambda i: {"image": X[i].tolist(), "label": int(Y[i])}),
    "iterated": lambda: DataLoader(Iterated(), 8, drop_last=True),
    "generator": batches,
    "whole steps": lambda: [(X[:50], Y[:50]), (X[50:], Y[50:])],
    "tuple": lambda: (X, Y),
    "frame": frame,
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("arrays"))
    options = ("--task", "classification", "--labels", Y, "--samples", 6, "--save-samples")
    return lab.run(lab.export(MODEL, X), X, *options)


@pytest.mark.parametrize(("ranks", "split"), [(1, "auto"), (3, "auto"), (3, "rows")])
def test_each_form_gives_the_results_of_the_array(run, expected, ranks, split):
    for name, make in FORMS.items():
        results = run(MODEL, make(), ranks=ranks, split=split, **OPTIONS)
        assert sorted(results) == sorted(expected), name
        for array in ("samples", "mean", "plain_mean", "labels", "rows"):
            assert_close(results[array], expected[array], 1e-5)


@pytest.mark.parametrize("n_rows", [1, 2, 10, 30, 31])
def test_an_iterable_may_end_anywhere(run, expected, n_rows):
    results = run(
        MODEL,
        iter(X[:n_rows].split(4)),
        ood_input=iter(X.split(9)),
        ranks=3,
        split="rows",
        **OPTIONS,
    )
    assert_close(results.samples, expected.samples[:, :n_rows], 1e-5)
    assert_close(results.ood_mean, expected.mean, 1e-5)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_subset_has_its_rows_in_the_datasets_order(run, expected, workers):
    rows = [40, 3, 17, 52, 5]
    loader = DataLoader(Items(), 2, sampler=data.SubsetRandomSampler(rows), num_workers=workers)
    results = run(MODEL, loader, **OPTIONS)
    assert results.rows.tolist() == sorted(rows)
    assert_close(results.samples, expected.samples[:, sorted(rows)], 1e-5)
    assert_close(
        run(MODEL, Items(), rows=rows, workers=workers, **OPTIONS).mean, expected.mean[rows], 1e-5
    )


def test_each_row_is_loaded_once(run):
    run(MODEL, items := Items(), ranks=3, **OPTIONS)
    assert items.loaded == list(range(53))


class Noisy(Items):
    def __init__(self):
        super().__init__(n_rows=40)
        self.own = np.random.default_rng()

    def __getitem__(self, row):
        rare = np.random.rand() if row == 31 else 0
        return torch.tensor([torch.rand(()), random.random(), self.own.random(), rare])


def test_transforms_are_drawn_from_the_seed_and_the_row(run):
    def drawn(given, **options):
        return np.array(run(nn.Dropout(), given, no_dropout=True, **options).mean)

    state = torch.get_rng_state(), random.getstate()
    first = drawn(Noisy())
    assert torch.equal(state[0], torch.get_rng_state())
    assert state[1] == random.getstate()
    assert len(np.unique(first)) == 3 * 40 + 2
    for size, workers in ((3, 0), (7, 2)):
        assert np.array_equal(drawn(DataLoader(Noisy(), size, True, num_workers=workers)), first)
    assert np.array_equal(drawn(Noisy(), rows=[31, 2]), first[[31, 2]])
    assert not np.isin(drawn(Noisy(), seed=1)[:, :3], first).any()


class Several(nn.Module):
    def forward(self, X, mask=None, doubles=False, scale=1.0, mode="a"):
        h = X * (1 if mask is None else mask) * (2 if doubles else 1) * scale
        return nn.functional.dropout(h + (mode == "b"), 0.5, self.training)


def test_arguments_that_are_no_tensors_are_constants(run):
    model, mask = Several(), torch.rand(53, 12)
    for given, arguments in (
        ((X, None, True, 2.0, "b"), (X, None, True, 2.0, "b")),
        ({"mode": "b", "mask": mask, "X": X}, (X, mask, False, 1.0, "b")),
        ([(x, None, True) for x in X.split(9)], (X, None, True)),
        (Items(lambda i: {"mask": mask[i], "X": X[i], "mode": "b"}), (X, mask, False, 1.0, "b")),
    ):
        assert_close(run(model, given, no_dropout=True).mean, model.eval()(*arguments))


def test_a_last_item_that_could_be_an_input_needs_a_word(run):
    model, mask = Several().eval(), torch.rand(53, 12)
    with pytest.raises(ValueError, match="could be its labels, or forward's mask"):
        run(model, TensorDataset(X, mask))
    plain = {"no_dropout": True, "task": "regression"}
    assert_close(run(model, TensorDataset(X, mask), labels=False, **plain).mean, X * mask)
    assert_close(run(model, TensorDataset(X, mask), labels=-1, **plain).labels, mask)


def test_a_saved_model_takes_a_loader(run, lab, expected):
    for model in (lab.export(MODEL, X), torch.jit.script(MODEL)):
        assert_close(run(model, DataLoader(Items(), 9), **OPTIONS).mean, expected.mean, 1e-5)


def test_a_frame_with_ids_and_named_labels(run, expected):
    names = ["ant", "=bee", "NA", "7", "e,f"]
    table = (
        frame()
        .drop(columns="labels")
        .assign(kind=np.array(names)[Y], id=[f"0{i}" for i in range(53)])
    )
    results = run(MODEL, table, labels="kind", id_column="id", class_names=names, **OPTIONS)
    assert results.metrics == pytest.approx(expected.metrics)
    listed = results.to_pandas()
    assert listed.name.tolist() == table.id.tolist()
    assert listed.label_name.tolist() == table.kind.tolist()
    assert_close(listed.entropy, expected.entropy)
    with pytest.raises(ValueError, match="the column 'id' of data holds"):
        run(MODEL, table, labels="kind", class_names=names, **OPTIONS)


def test_a_module_takes_the_paths_of_the_command_line(run, lab, expected):
    frame().to_csv(table := lab.path(".csv"), index=False)
    np.savez(archive := lab.path(".npz"), x=X, y=Y)
    for rows, labels in ((table, f"{table}:labels"), (f"{archive}:x", f"{archive}:y")):
        assert run(MODEL, rows, labels=labels, **OPTIONS).metrics == pytest.approx(
            expected.metrics, 1e-4
        )
    pixels = np.random.default_rng(0).integers(256, size=(3, 9, 9), dtype=np.uint8)
    (folder := lab.path()).mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number}.png")
    grey = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout()).eval()
    assert_close(run(grey, folder, no_dropout=True).mean, grey(torch.tensor(pixels)[:, None] / 255))


def test_the_report_has_a_datasets_pictures(run):
    images = torch.rand(40, 1, 8, 8)
    model = nn.Sequential(nn.Flatten(), mlp(64))
    results = run(model, Items(images.__getitem__, 40), task="classification")
    expected = run(model, images, task="classification")
    assert np.array_equal(results.most_uncertain_pictures, expected.most_uncertain_pictures)


def failing(row):
    if row == 33:
        raise KeyError("the user's own")
    return X[row]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Items(failing), KeyError, "the user's own"),
        (
            lambda: Items(lambda i: X[i] * (np.nan if i == 44 else 1)),
            dropcast.RunError,
            "row 44 of <input> has a NaN",
        ),
        (
            lambda: Items(lambda i: (X[i], 5 * (i == 41))),
            dropcast.RunError,
            "row 41 of the labels has 5",
        ),
        (lambda: Items(lambda i: X[i, : 12 - (i == 40)]), ValueError, "one shape"),
        (lambda: Items(lambda i: Image.new("L", (2, 2))), ValueError, "holds a Image"),
        (
            lambda: DataLoader(X, 8, collate_fn=lambda x: torch.stack(x[1:])),
            ValueError,
            "must keep each row",
        ),
        (lambda: iter(()), ValueError, "has no rows"),
    ],
)
def test_bad_data_is_named_and_the_ranks_stay_up(make, error, words):
    ranks = cluster_of(3)._running
    with pytest.raises(error, match=words):
        cluster_of(3).run(MODEL, make(), **OPTIONS)
    assert ranks.are_up


@pytest.mark.parametrize("n_labels", [52, 54])
def test_labels_apart_must_match_an_iterable(run, n_labels):
    with pytest.raises(ValueError, match=f"rows, not {n_labels}"):
        run(MODEL, iter(X.split(4)), labels=torch.zeros(n_labels), **OPTIONS)


def test_a_dataset_resumes_unless_its_done_rows_have_changed(run, lab):
    options = {**OPTIONS, "out": lab.path(), "resume": True}
    with pytest.raises(KeyError):
        run(
            MODEL,
            DataLoader(X, 1, collate_fn=lambda x: failing(33 * x[0].equal(X[33])) * 0 + x[0][None]),
            **options,
        )
    with pytest.raises(dropcast.RunError, match="the input has changed"):
        run(MODEL, Items(lambda i: X[i] + (i == 7)), **options)
    results = run(MODEL, TensorDataset(X), **options)
    assert results.summary["resumed_from_row"] == 30
    assert np.array_equal(results.samples, run(MODEL, X, **OPTIONS).samples)
    with pytest.raises(dropcast.RunError, match="the input has changed"):
        run(MODEL, Items(lambda i: X[i] + (i == 52)), **options)
    with pytest.raises(dropcast.RunError, match="without a length can't be resumed"):
        run(MODEL, iter([X]), **options)


def test_an_array_resumes_the_run_of_its_file(run, lab, small):
    first = lab.run(small, X, "--task", "classification", "--labels", Y)
    assert (
        run(small, X, labels=Y, task="classification", out=first.folder, resume=True).summary
        == first.summary
    )


FLAT = """
import re, sys, torch, dropcast
from pathlib import Path
def peak_kb(pid):
    own = re.search(r"VmHWM:\\s*(\\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return int(own) + sum(map(peak_kb, children.split()))
class Rows(torch.utils.data.Dataset):
    def __len__(self): return n_rows
    def __getitem__(self, row): return torch.full((20_000,), row / n_rows)
model = torch.nn.Sequential(torch.nn.Linear(20_000, 2), torch.nn.Dropout())
for n_rows in (1000, 10_000):
    with dropcast.Cluster(device="cpu") as cluster:
        cluster.run(model, torch.utils.data.DataLoader(Rows(), 16), samples=2)
        print(peak_kb("self"))
"""


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer holds freed memory")
def test_memory_is_flat_at_ten_times_the_rows():
    process = subprocess.run(
        [sys.executable, "-c", FLAT],
        cwd=ROOT / "python",
        capture_output=True,
        text=True,
        check=True,
    )
    few, many = map(int, process.stdout.split())
    assert many - few < 40_000  # In kB. The further rows are 720 MB.
