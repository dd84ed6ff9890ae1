"""Milliseconds per row, for dropcast and its peers, on the same cores in one run."""

import argparse
import functools
import math
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

import dropcast
from peers import PEERS, Sampler
from plain import plain_seconds
from timing import best_seconds, print_header, print_row, run, seconds_per_row
from workloads import CACHE, WORKLOADS, Split, Workload, load

# These leave the dropout inside attention and between recurrent layers off, and so do less.
BLIND = ("one batch", "Baal")


def statistics(sampler: Sampler, workload: Workload, x: Tensor) -> tuple[Tensor, Tensor]:
    samples = sampler(x)
    if workload.task != "regression":
        samples = samples.softmax(2)
    mean = samples.mean(0)
    return mean, (samples - mean).square().mean(0)


def time_peer(
    sampler: Sampler, workload: Workload, rows: Tensor, batch_size: int, is_compiled: bool
) -> float:
    # Two batches take turns, since Baal would remember a single one.
    first = rows[torch.arange(batch_size) % len(rows)]
    batches = [first, first.flip(0) * 0.99]

    def one_batch() -> None:
        batches.reverse()
        statistics(sampler, workload, batches[0])

    for _ in range(
        3 if rows.is_cuda else int(is_compiled)
    ):  # A CUDA graph is recorded on the second.
        one_batch()
    return best_seconds(one_batch, 0.3) / batch_size


def time_peers(model: Split, workload: Workload, rows: Tensor) -> dict[str, float]:
    """Each at its best batch size. One that is far behind is not tried at larger ones."""
    best: dict[str, float] = {}
    for name, make in reversed(PEERS.items()):
        sampler = make(model, workload.n_samples)
        if name in BLIND and any(
            isinstance(x, nn.MultiheadAttention | nn.LSTM) for x in model.modules()
        ):
            continue
        if name == "vmap" and any(isinstance(x, nn.RNNBase) for x in model.modules()):  # It fails.
            continue
        sizes = workload.batch_sizes
        if rows.is_cuda and workload.batch_rows is None:
            sizes = tuple(sizes[-1] * factor for factor in (1, 8, 32))
        if name in ("loop", "Baal"):  # These need many rows to hide their overhead.
            sizes = sizes[-1:] if min(best.values()) < 0.03 else sizes
        for size in sizes:
            try:
                seconds = time_peer(sampler, workload, rows, size, name == "compiled")
            except torch.OutOfMemoryError:
                break
            best[name] = min(best.get(name, seconds), seconds)
            if best[name] > 3 * min(best.values()) or seconds > 1.1 * best[name]:
                break
    return best


def check(path: Path, model: Split, workload: Workload, rows: Tensor) -> dropcast.Results:
    """The statistics must agree before any time counts."""
    n = max(workload.n_samples, 200)
    results = run(path, rows[:1].cpu(), task=workload.task, samples=n)
    mean, variance = (x.cpu() for x in statistics(PEERS["split"](model, n), workload, rows[:1]))
    error = ((variance + torch.tensor(results["variance"])) / n).sqrt() + 1e-5
    assert ((torch.tensor(results["mean"]) - mean).abs() < 6 * error).all()
    return results


def peak_flops(device: str) -> float:
    """Of a large convolution, the fastest dense arithmetic that PyTorch has."""
    x = torch.rand(16, 256, 32, 32, device=device).to(memory_format=torch.channels_last)
    weight = torch.rand(256, 256, 3, 3, device=device).to(memory_format=torch.channels_last)
    return (
        2
        * x.numel()
        * 256
        * 9
        / best_seconds(functools.partial(torch.conv2d, x, weight, padding=1))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=[name for name in WORKLOADS if name != "encoder"],
        metavar="WORKLOAD",
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--threads", type=int, nargs="+", default=[1, 2] if device == "cpu" else [8]
    )
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    hardware = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    CACHE.mkdir(exist_ok=True)
    for n_threads in options.threads:
        torch.set_num_threads(n_threads)
        speed = peak_flops(device)
        print_header(
            f"ms per row, {n_threads} threads, {hardware}",
            *PEERS,
            "dropcast",
            "ratio",
            "M plain passes",
            "ratio",
            f"floor at {speed / 1e9:.0f} GFLOP/s",
        )
        for name in options.names:
            workload, (model, rows) = WORKLOADS[name], load(name)
            path = dropcast.export(model, rows, CACHE / f"{name}.pt2")
            with torch.no_grad():
                work = check(path, model.to(device), workload, rows.to(device)).summary["work"]
                peers = {} if options.alone else time_peers(model, workload, rows.to(device))
            ours = seconds_per_row(
                path,
                rows,
                task=workload.task,
                samples=workload.n_samples,
                threads=n_threads,
                batch_size=workload.batch_rows,
            )
            flops = (
                work["shared_flops_per_row"] + workload.n_samples * work["sampled_flops_per_row"]
            )
            times = [1e3 * peers[peer] if peer in peers else "" for peer in PEERS]
            ratio = f"**{min(peers.values()) / ours:.1f}x**" if peers else ""
            sizes = [1, 8, 64, 1024][: 2 + (flops < 1e10) + (flops < 1e8)]
            plain = (
                workload.n_samples * plain_seconds(model, rows, sizes)
                if device == "cpu"
                else math.nan
            )
            print_row(
                [name, *times, 1e3 * ours, ratio, 1e3 * plain, plain / ours, 1e3 * flops / speed]
            )


if __name__ == "__main__":
    main()
