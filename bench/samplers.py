"""Error against time for both samplers, and what stopping at a tolerance saves."""

from typing import Any

import numpy as np

import dropcast
from timing import job_seconds, print_header, print_row, run
from workloads import CACHE, load

NAMES = ("mlp", "convnet", "lenet", "channels")


def main() -> None:
    lines = []
    print_header(
        "squared error of the mean, and ms per row",
        "M",
        "independent",
        "ms",
        "stratified",
        "ms",
        "error ratio",
        "time ratio",
    )
    for name in NAMES:
        model, rows = load(name)
        path = dropcast.export(model, rows, CACHE / f"{name}.pt2")
        rows = rows[:3000] if name == "mlp" else rows[:400]
        options: dict[str, Any] = {"task": "classification", "threads": 1}
        truth = run(
            path, rows[:400], task="classification", samples=2048, sampler="stratified", seed=99
        )["mean"]
        for n_samples in (32, 128):
            pair = [
                run(path, rows, samples=n_samples, sampler=kind, **options)
                for kind in ("independent", "stratified")
            ]
            errors = [float(np.mean((results["mean"][:400] - truth) ** 2)) for results in pair]
            times = [1e3 * job_seconds(results) / len(rows) for results in pair]
            print_row(
                [
                    name,
                    n_samples,
                    errors[0],
                    times[0],
                    errors[1],
                    times[1],
                    errors[0] / errors[1],
                    times[1] / times[0],
                ]
            )
        capped, stopped = (
            run(path, rows[:400], samples=512, tolerance=e, **options) for e in (None, 0.01)
        )
        worst = np.abs(stopped["mean"] - truth).max(1)
        lines.append(
            [
                name,
                float(stopped["n_samples"].mean()),
                job_seconds(capped) / job_seconds(stopped),
                float(np.sqrt(np.mean(worst**2))),
                float(np.mean(worst < 0.02)),
            ]
        )
    print_header(
        "--tolerance 0.01, at most 512",
        "mean samples",
        "speed-up",
        "true error (RMS of each row's largest)",
        "share within 0.02",
    )
    for line in lines:
        print_row(line)


if __name__ == "__main__":
    main()
