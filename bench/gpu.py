"""Milliseconds per row on one GPU, for dropcast and for PyTorch, and whether the targets hold.

The peers are split by hand and channels-last, eager and compiled, with their input on the GPU and
warm-up left out. dropcast's time has reading and writing in it, and start-up left out.
"""

import argparse
import fcntl
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import dropcast
from gpu_workloads import WORKLOADS
from timing import print_header, print_row, run
from workloads import Split

# For each precision of the peers: dropcast's own, and the least ratio for a workload.
RACES: dict[str, tuple[str, Callable[[str], float]]] = {
    "default": ("auto", lambda _: 1.5),
    "bf16": ("auto", lambda _: 1.0),
    "fp32": ("fp32", lambda name: 2.0 if name in ("mlp", "bert") else 1.0),
}
LEAST_MEAN = 2.5  # Geometric, at the defaults.


@contextmanager
def turn(path: Path, alone: bool) -> Iterator[None]:
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def wait_for(x: Tensor) -> None:
    if x.is_cuda:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def as_peer(model: Split, x: Tensor, precision: str) -> tuple[Split, Tensor]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = model.to(device).train(), x.to(device)
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)
    if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in model.modules()):
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        model = model.to(memory_format=layout)
        x = x.contiguous(memory_format=layout)
    if precision != "bf16":
        return model, x
    return model.bfloat16(), x.bfloat16() if x.is_floating_point() else x


def best_seconds(job: Callable[[Tensor], tuple[Tensor, ...]], x: Tensor) -> float:
    times = []
    for _ in range(4):  # The first may have memory to allocate.
        start = time.perf_counter()
        job(x)
        job(x)[0].sum().item()
        times.append((time.perf_counter() - start) / 2)
    return min(times)


@torch.no_grad()
def prepare(name: str, precision: str, folder: Path, shrink: int) -> list[float]:
    """Saves dropcast's files, and gives the peers' ms per row, eager and compiled.

    The workloads' processes compile side by side, and then take turns on the card.
    """
    warnings.simplefilter("ignore")
    torch.set_num_threads(4)
    work = WORKLOADS[name]
    rows = work.rows(max(work.n_rows // shrink**2, 2))
    model = work.model(rows[:2], shrink)
    dropcast.export(model, rows[:2], folder / f"{name}.pt2")
    np.save(folder / f"{name}.npy", rows.numpy())
    model, x = as_peer(model, rows[: work.peer_rows], precision)
    n = work.peer_samples

    def job(x: Tensor) -> tuple[Tensor, ...]:
        copies = [
            torch.cat([value] * n) if n <= 32 else value.expand(n, *value.shape).flatten(0, 1)
            for value in model.shared(x)
        ]
        p = torch.unflatten(model.sampled(copies).float().softmax(1), 0, (n, -1))
        return p.mean(0), p.var(0), torch.special.entr(p).sum(2).mean(0)

    compiled = torch.compile(job, dynamic=False, options={"freezing": True})
    with turn(folder / "card", alone=False):
        with turn(folder / "memory", alone=True):  # Eager's peak is large.
            job(x)
            wait_for(x)
        compiled(x)
        wait_for(x)
    with turn(folder / "card", alone=True):
        seconds = [best_seconds(peer, x) for peer in (job, compiled)]
        wait_for(x)
    return [1e3 * s / len(x) * work.n_samples / n for s in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--peers", choices=RACES, default="default", help="their precision")
    parser.add_argument("--shrink", type=int, default=1, help="for a trial without a GPU")
    options = parser.parse_args()
    precision, least_ratio = RACES[options.peers]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with ProcessPoolExecutor(len(options.names), multiprocessing.get_context("spawn")) as pool:
            jobs = [
                pool.submit(prepare, name, options.peers, folder, options.shrink)
                for name in options.names
            ]
        peers = [job.result() for job in jobs]
        hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
        title = f"ms per row, {hardware}, peers in {options.peers}"
        print_header(title, "eager", "compiled", "dropcast", "in", "ratio", "target")
        ratios = []
        for name, times in zip(options.names, peers, strict=True):
            work = WORKLOADS[name]
            summary = run(
                folder / f"{name}.pt2",
                folder / f"{name}.npy",
                task=work.task,
                samples=work.n_samples,
                precision=precision,
            ).summary
            ours = 1e3 * summary["seconds"]["steps"] / summary["rows"]
            ratios.append(min(times) / ours)
            verdict = (
                f"{least_ratio(name):g}, {'met' if ratios[-1] >= least_ratio(name) else 'MISSED'}"
            )
            print_row([name, *times, ours, summary["precision"]["used"], ratios[-1], verdict])
    mean = statistics.geometric_mean(ratios)
    target = f", with a target of {LEAST_MEAN}" if options.peers == "default" else ""
    print(f"\nThe geometric mean of the ratios is {mean:.2f}{target}.")


if __name__ == "__main__":
    main()
