"""Draws on weights, beside a loop and vmap, and an ensemble beside its members' own runs."""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dropcast
from timing import best_seconds, job_seconds, print_header, print_row

SAMPLES = 32


class DropConnect(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, F.dropout(self.weight, 0.3, self.training), self.bias)


def noisy(mean: Tensor, rho: Tensor) -> Tensor:
    return mean + F.softplus(rho) * torch.randn_like(mean)


class BayesLinear(nn.Linear):
    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__(n_inputs, n_outputs)
        self.rho = nn.Parameter(torch.randn(n_outputs, n_inputs + 1) - 5)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, noisy(self.weight, self.rho[:, 1:]), noisy(self.bias, self.rho[:, 0]))


class BayesConv(nn.Conv2d):
    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__(n_inputs, n_outputs, 3, padding=1)
        self.rho = nn.Parameter(torch.randn_like(self.weight) - 5)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, noisy(self.weight, self.rho), self.bias, padding=1)


class WeightDropped(nn.Module):
    def __init__(self, n_inputs: int, n_units: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(n_inputs, n_units, batch_first=True), nn.Linear(n_units, 10)

    def forward(self, x: Tensor) -> Tensor:
        weights: list[Tensor] = list(self.lstm.parameters())
        weights[1] = F.dropout(weights[1], 0.5, self.training)
        state = x.new_zeros(1, x.shape[0], self.lstm.hidden_size)
        steps = torch.lstm(x, (state, state), weights, True, 1, 0.0, False, False, True)[0]
        logits: Tensor = self.head(steps[:, -1])
        return logits


def stack_of(layer: Callable[[int, int], nn.Module], *sizes: int) -> nn.Module:
    layers = [part for pair in itertools.pairwise(sizes) for part in (layer(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def bayesian_cnn() -> nn.Module:
    blocks = [(BayesConv(*pair), nn.ReLU(), nn.MaxPool2d(2)) for pair in ((3, 32), (32, 64))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), BayesLinear(1024, 10))


# The model, a row's shape, and the rows of a small and a large run.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[int, int]]] = {
    "DropConnect, 784-400-400-10": (
        lambda: stack_of(DropConnect, 784, 400, 400, 10),
        (784,),
        (100, 4000),
    ),
    "Bayesian, 784-400-400-10": (
        lambda: stack_of(BayesLinear, 784, 400, 400, 10),
        (784,),
        (100, 4000),
    ),
    "Bayesian, 13-50-50-2": (lambda: stack_of(BayesLinear, 13, 50, 50, 2), (13,), (2000, 50_000)),
    "Bayesian CNN": (bayesian_cnn, (3, 16, 16), (100, 1000)),
    "Weight-dropped LSTM, 128 units": (lambda: WeightDropped(128, 128), (20, 128), (50, 500)),
}


@torch.inference_mode()
def peer_seconds(model: nn.Module, x: Tensor) -> dict[str, float]:
    """Each at its best size of batch. It draws again for each batch, as users' loops do."""

    def loop(rows: Tensor) -> Tensor:
        return torch.stack([model(rows) for _ in range(SAMPLES)])

    def vmap(rows: Tensor) -> Tensor:
        samples: Tensor = torch.func.vmap(lambda _: model(rows), randomness="different")(
            torch.empty(SAMPLES)
        )
        return samples

    def timed(sample: Callable[[Tensor], Tensor], size: int) -> float:
        try:
            return (
                best_seconds(lambda: torch.var_mean(sample(x[:size]).softmax(-1), 0))
                * len(x)
                / size
            )
        except RuntimeError:
            return float("inf")

    sizes = {min(len(x), size) for size in (128, 1024, 8192)}
    return {way.__name__: min(timed(way, size) for size in sizes) for way in (loop, vmap)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(threads := parser.parse_args().threads)
    with (
        dropcast.Cluster(device="cpu", threads=threads, quiet=True) as cluster,
        tempfile.TemporaryDirectory() as folder,
    ):

        def seconds(models: Path | list[Path], x: Tensor) -> float:
            return min(
                job_seconds(cluster.run(models, x, task="classification", samples=SAMPLES))
                for _ in range(3)
            )

        print_header("Model", "Rows", "Loop (s)", "vmap (s)", "dropcast (s)", "Speed-up")
        for name, (make, shape, sizes) in MODELS.items():
            path = dropcast.export(
                model := make(), torch.randn(2, *shape), Path(folder, "model.pt2")
            )
            for x in (torch.randn(n_rows, *shape) for n_rows in sizes):
                peers, own = peer_seconds(model, x), seconds(path, x)
                print_row((name, len(x), *peers.values(), own, min(peers.values()) / own))

        print_header("Members", "Rows", "Apart (s)", "Together (s)")
        for width, n_rows in ((50, 20_000), (512, 2000)):
            layers = [
                nn.Sequential(
                    nn.Linear(64, width),
                    nn.ReLU(),
                    nn.Dropout(),
                    nn.Linear(width, width),
                    nn.ReLU(),
                    nn.Dropout(),
                    nn.Linear(width, 10),
                )
                for _ in range(5)
            ]
            x = torch.randn(n_rows, 64)
            paths = [
                dropcast.export(model, x, Path(folder, f"{i}.pt2"))
                for i, model in enumerate(layers)
            ]
            print_row(
                (
                    f"5 of 64-{width}-{width}-10",
                    n_rows,
                    sum(seconds(path, x) for path in paths),
                    seconds(paths, x),
                )
            )


if __name__ == "__main__":
    main()
