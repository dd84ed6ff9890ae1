"""What the benchmarks share."""

import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import dropcast


def best_seconds(work: Callable[[], object], budget_s: float = 0.5) -> float:
    """The shortest of at least two runs, or one run that is too long for warming up to matter."""
    times: list[float] = []
    while sum(times) < (3 if len(times) < 2 else budget_s):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def run(model: Path, data: Any, **options: Any) -> dropcast.Results:
    return dropcast.run(model, data, quiet=True, **options)


def job_seconds(results: dropcast.Results) -> float:
    """All but start-up: reading, sampling, writing, and the metrics."""
    seconds = results.summary["seconds"]
    return float(seconds["steps"] + seconds["metrics"])


def seconds_per_row(model: Path, rows: torch.Tensor, **options: Any) -> float:
    """From the difference of two sizes, the larger taking about two seconds."""

    def timed(n_rows: int, n_runs: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.pt")
            torch.save(rows[torch.arange(n_rows) % len(rows)], path)
            return min(job_seconds(run(model, path, **options)) for _ in range(n_runs))

    n_rows = 8
    while (seconds := timed(n_rows, 1)) < 0.3 and n_rows * rows[0].nbytes < 2**26:
        n_rows *= 4
    n_rows = 8 * max(1, round(n_rows * min(0.5 / seconds, 2) / 8))
    return (timed(4 * n_rows, 2) - timed(n_rows, 2)) / (3 * n_rows)


def print_row(cells: Iterable[object]) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print_row("---" for _ in names)
