"""Reading on one core: images beside DataLoader with PIL, and tables beside pandas."""

import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import datasets, transforms

import dropcast
from timing import best_seconds, print_header, print_row, run


def write_photos(folder: Path, n_images: int) -> None:
    """Crops of scikit-learn's two sample photographs, at ImageNet's typical size."""
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for i in range(n_images):
        (folder / str(i % 2)).mkdir(parents=True, exist_ok=True)
        photos[i % 2].crop((i % 130, i % 50, i % 130 + 500, i % 50 + 375)).save(
            folder / f"{i % 2}/{i}.jpg", quality=90
        )


def count_batches(loader: Iterable[object]) -> int:
    return sum(1 for _ in loader)


def our_seconds(model: Path, data: Path, *phases: str, **options: Any) -> float:
    """Those phases of the job, and its start-up, in which a table is indexed. The best of two."""
    runs = (run(model, data, no_dropout=True, threads=1, workers=0, **options) for _ in range(2))
    return min(
        float(
            summary["seconds"]["start_up"] + sum(summary["ranks"][0]["seconds"][p] for p in phases)
        )
        for summary in (results.summary for results in runs)
    )


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    steps = [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    print_header("seconds", "rows", "peer", "dropcast", "ratio")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = dropcast.export(nn.MaxPool2d(1, 224), torch.ones(2, 3, 224, 224), folder / "a.pt2")
        for n_rows in (200, 2000):
            write_photos(folder / str(n_rows), n_rows)
            loader = torch.utils.data.DataLoader(
                datasets.ImageFolder(folder / str(n_rows), transforms.Compose(steps)), 32
            )
            peer = best_seconds(functools.partial(count_batches, loader))
            # Normalising counts as compute.
            ours = our_seconds(
                model,
                folder / str(n_rows),
                "reading",
                "compute",
                resize=256,
                crop=224,
                normalize="imagenet",
            )
            print_row(["JPEG", n_rows, peer, ours, peer / ours])
        model = dropcast.export(nn.Linear(40, 1), torch.ones(2, 40), folder / "b.pt2")
        for n_rows in (30_000, 300_000):
            table = folder / "table.csv"
            pd.DataFrame(
                np.random.default_rng(0).normal(size=(30_000, 40)).astype("float32")
            ).add_prefix("x").to_csv(table, index=False)
            head, body = table.read_text().split("\n", 1)
            table.write_text(head + "\n" + body * (n_rows // 30_000))
            peer, ours = (
                best_seconds(functools.partial(pd.read_csv, table)),
                our_seconds(model, table, "reading"),
            )
            print_row(["CSV of 40 columns", n_rows, peer, ours, peer / ours])


if __name__ == "__main__":
    main()
