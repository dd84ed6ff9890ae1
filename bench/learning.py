"""Active learning from Python: a repeated call, a loader, and choosing rows beside the peers."""

import argparse
import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from baal.active.heuristics import EPIG
from batchbald_redux import batchbald, joint_entropy
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import dropcast
from timing import print_header, print_row


def seconds(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def classifier(n_inputs: int = 64) -> nn.Module:
    hidden = [
        nn.Linear(n_inputs, 128),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Dropout(),
    ]
    return nn.Sequential(*hidden, nn.Linear(128, 10))


def digits_network() -> nn.Module:
    """The manual's."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout2d(0.25), nn.Flatten()),
        *(nn.Linear(1024, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10)),
    )


def train(model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model


def repeated_calls() -> None:
    print_header("Ranks", "First call (s)", "Later calls (ms, median)")
    for ranks in (1, 2):
        x = torch.randn(100, 64)
        with dropcast.Cluster(ranks, task="classification", quiet=True) as cluster:
            models = [classifier() for _ in range(21)]
            times = [seconds(cluster.run, model, x) for model in models]
        print_row((ranks, times[0], 1000 * statistics.median(times[1:])))


class Slow(Dataset[Any]):
    """Each row takes a crop of a noisy image, as a transform would."""

    def __init__(self, side: int, n_rows: int) -> None:
        self.side, self.n_rows = side, n_rows

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return torch.randn(self.side, self.side).cumsum(0)[:8, :8].flatten().clone(), row % 10


def loaders(cluster: dropcast.Cluster) -> None:
    print_header(
        "A row takes (us)", "Workers", "Loader alone (s)", "With dropcast (s)", "Share of its speed"
    )
    model = classifier()
    cluster.run(model, torch.ones(2, 64))
    for side, n_rows in ((16, 100_000), (256, 5000)):
        for workers in (0, 1):
            loader = DataLoader(Slow(side, n_rows), 64, num_workers=workers)
            alone = min(seconds(collections.deque, loader, 0) for _ in range(2))
            own = min(seconds(cluster.run, model, loader, samples=8) for _ in range(2))
            print_row((1e6 * alone / n_rows, workers, alone, own, alone / own))


def selection(cluster: dropcast.Cluster, x: Tensor, y: Tensor) -> None:
    trained = train(classifier(), x[:50], y[:50])
    untrained = classifier()
    untrained[-1].weight.data *= 20  # type: ignore[index]
    pool = x[torch.randint(len(x), (50_000,))] + 0.2 * torch.randn(50_000, 64)
    print_header(
        "Model",
        "Same exact picks",
        "EPIG's largest difference",
        "batchbald_redux (s a pick)",
        "dropcast",
        "Speed-up",
    )
    for name, model in (("trained", trained), ("untrained", untrained)):
        options: Any = {"samples": 20, "rank_by": "batch_bald", "save_samples": True}
        few = cluster.run(model, pool[:1000], most_uncertain=5, target_input=x[:100], **options)
        logs = torch.tensor(few.samples).transpose(0, 1).double().log()
        picks = batchbald.get_batchbald_batch(logs, 5, 10_000, dtype=torch.double).indices
        theirs = EPIG().compute_score(
            *(np.array(p).transpose(1, 2, 0) for p in (few.samples, few.target_samples))
        )

        # From the sixth pick on, outcomes are drawn. The peer gets a fiftieth of the pool.
        runs = [cluster.run(model, pool, most_uncertain=n, **options) for n in (5, 15)]
        own = (
            runs[1].summary["seconds"]["selection"] - runs[0].summary["seconds"]["selection"]
        ) / 10
        chosen = (
            torch.tensor(runs[1].samples[:, runs[1].most_uncertain[:8]])
            .transpose(0, 1)
            .double()
            .log()
        )
        joint = joint_entropy.DynamicJointEntropy(10_000, 8, 20, 10, dtype=torch.double)
        joint.add_variables(chosen)
        peer = 50 * seconds(joint.compute_batch, logs)
        print_row(
            (
                name,
                picks == few.most_uncertain.tolist(),
                float(abs(theirs - few.epig).max()),
                peer,
                own,
                peer / own,
            )
        )


@torch.no_grad()
def plain_choice(model: nn.Module, pool: Tensor) -> Tensor:
    p = torch.stack([torch.cat([model(x) for x in pool.split(256)]).softmax(1) for _ in range(100)])
    information = torch.special.entr(p.mean(0)).sum(1) - torch.special.entr(p).sum(2).mean(0)
    best: Tensor = information.topk(10).indices
    return best


def rounds(x: Tensor, y: Tensor) -> None:
    print_header("Ten rounds' scoring", "Plain loop (s)", "dropcast (s)", "Speed-up")
    x, order = x.view(-1, 1, 8, 8), torch.randperm(len(x))
    labelled, pool, plain, own = order[:20], order[20:], 0.0, 0.0
    with dropcast.Cluster(task="classification", quiet=True) as cluster:
        for _ in range(10):
            model = train(digits_network(), x[labelled], y[labelled])
            start = time.perf_counter()
            chosen = cluster.run(
                model, x, rows=pool, samples=100, most_uncertain=10, rank_by="mutual_information"
            ).most_uncertain
            own += time.perf_counter() - start
            plain += seconds(plain_choice, model, x[pool])
            labelled, pool = (
                torch.cat([labelled, torch.tensor(chosen)]),
                pool[~np.isin(pool, chosen)],
            )
    print_row(("the digits, with the first export", plain, own, plain / own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["rounds", "calls", "loaders", "selection"])
    part = parser.parse_args().part
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16).float(), torch.tensor(classes)
    if part in (None, "rounds"):
        rounds(x, y)
    if part in (None, "calls"):
        repeated_calls()
    with dropcast.Cluster(task="classification", quiet=True) as cluster:
        if part in (None, "loaders"):
            loaders(cluster)
        if part in (None, "selection"):
            selection(cluster, x, y)


if __name__ == "__main__":
    main()
