"""Start-up, two ranks against one, and the cost of metrics and report on a million rows."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch

import dropcast
from timing import best_seconds, print_header, print_row, run, seconds_per_row
from workloads import CACHE, WORKLOADS, fashion, load


def main() -> None:
    models = {name: load(name) for name in ("mlp", "lenet", "head")}
    paths = {name: dropcast.export(*pair, CACHE / f"{name}.pt2") for name, pair in models.items()}
    print_header("what", "figure")
    for ranks in (1, 2):
        launch = functools.partial(run, paths["mlp"], models["mlp"][1][:10], ranks=ranks)
        print_row([f"seconds from launch to results, mlp, {ranks} ranks", best_seconds(launch, 2)])
    for name in ("lenet", "head"):
        options = {"samples": WORKLOADS[name].n_samples, "task": "classification", "threads": 1}
        one, two = (
            seconds_per_row(paths[name], models[name][1], ranks=n, **options) for n in (1, 2)
        )
        print_row([f"speed-up of 2 ranks, {name}", one / two])
    images, labels = fashion("t10k")
    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float16, (100, *images.shape))
        x[:] = images.numpy()
        x.flush()
        with open(Path(folder, "x.npy"), "r+b") as file:
            header = {"descr": "<f2", "fortran_order": False, "shape": (10**6, 1, 28, 28)}
            np.lib.format.write_array_header_1_0(file, header)
        results = run(
            paths["mlp"],
            Path(folder, "x.npy"),
            task="classification",
            samples=64,
            threads=1,
            labels=torch.cat([labels] * 100),
        )
    seconds = results.summary["seconds"]
    print_row(["seconds of sampling, a million rows of mlp", seconds["steps"]])
    print_row(["seconds of metrics, table and report", seconds["metrics"]])


if __name__ == "__main__":
    main()
