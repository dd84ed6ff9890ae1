"""The timed models. Those on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) are trained."""

import functools
import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kinds import KINDS

CACHE = Path(__file__).resolve().parents[1] / "build-bench"
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
C, L, R, D, D2, F = nn.Conv2d, nn.Linear, nn.ReLU, nn.Dropout, nn.Dropout2d, nn.Flatten


class Split(nn.Module):
    """A model whose shared layers have been split off by hand."""

    def shared(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def sampled(self, values: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.sampled(self.shared(x))


class Chain(Split):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        first = next(i for i, layer in enumerate(layers) if "Dropout" in str(layer))
        self.before, self.after = nn.Sequential(*layers[:first]), nn.Sequential(*layers[first:])

    def shared(self, x: Tensor) -> list[Tensor]:
        return [self.before(x)]

    def sampled(self, values: list[Tensor]) -> Tensor:
        output: Tensor = self.after(values[0])
        return output


def block(n_in: int, n_out: int) -> nn.Sequential:
    return nn.Sequential(
        *(C(n_in, n_out, 3, padding=1), nn.BatchNorm2d(n_out), R()),
        *(C(n_out, n_out, 3, padding=1), nn.BatchNorm2d(n_out), R()),
    )


class UNet(Split):
    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2 = block(1, 16), nn.Sequential(nn.MaxPool2d(2), block(16, 32))
        self.inner = nn.Sequential(
            nn.MaxPool2d(2), D(0.3), block(32, 64), D(0.3), nn.ConvTranspose2d(64, 32, 2, 2)
        )
        self.up2 = nn.Sequential(block(64, 32), D(0.3), nn.ConvTranspose2d(32, 16, 2, 2))
        self.up1 = nn.Sequential(block(32, 16), C(16, 4, 1))

    def shared(self, x: Tensor) -> list[Tensor]:
        first = self.down1(x)
        return [first, self.down2(first)]

    def sampled(self, values: list[Tensor]) -> Tensor:
        second = self.up2(torch.cat([self.inner(values[1]), values[1]], 1))
        output: Tensor = self.up1(torch.cat([second, values[0]], 1))
        return output


def resnet_head() -> Split:
    import torchvision

    *body, classifier = torchvision.models.resnet50().children()
    return Chain(*body, F(), D(0.5), classifier)


def encoder() -> Split:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.1, "gelu", batch_first=True)
    return Chain(D(0.1), nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), L(768, 2))


@dataclass
class Workload:
    build: Callable[[], Split]
    n_samples: int = 64
    row_shape: tuple[int, ...] = (1, 28, 28)
    task: str = "classification"
    batch_sizes: tuple[int, ...] = (2, 8, 32, 128)  # For the peers to choose from.
    batch_rows: int | None = None  # If set, dropcast too gets this many rows at a time.


def pool() -> nn.Module:
    return nn.MaxPool2d(2)


WORKLOADS = {
    "mlp": Workload(
        lambda: Chain(F(), L(784, 512), R(), D(0.5), L(512, 512), R(), D(0.5), L(512, 10))
    ),
    "convnet": Workload(
        lambda: Chain(
            C(1, 32, 3),
            R(),
            C(32, 64, 3),
            R(),
            pool(),
            D(0.25),
            F(),
            L(9216, 128),
            R(),
            D(0.5),
            L(128, 10),
        ),
        batch_sizes=(2, 8, 32),
    ),
    "lenet": Workload(
        lambda: Chain(
            C(1, 20, 5),
            D(0.3),
            pool(),
            R(),
            C(20, 50, 5),
            D(0.3),
            pool(),
            R(),
            F(),
            L(800, 500),
            R(),
            D(0.5),
            L(500, 10),
        ),
        batch_sizes=(2, 8, 32),
    ),
    "channels": Workload(
        lambda: Chain(
            C(1, 32, 5),
            D2(0.5),
            pool(),
            R(),
            C(32, 64, 5),
            D2(0.5),
            pool(),
            R(),
            F(),
            L(1024, 128),
            D(0.5),
            R(),
            L(128, 10),
        ),
        batch_sizes=(2, 8, 32),
    ),
    "tabular": Workload(
        lambda: Chain(D(0.05), L(8, 50), R(), D(0.05), L(50, 1)),
        10_000,
        (8,),
        "regression",
        (2, 10, 100),
        100,
    ),
    "head": Workload(resnet_head, 100, (3, 224, 224), batch_sizes=(1, 4)),
    "unet": Workload(UNet, 20, (1, 64, 64), "segmentation", (1, 4)),
}
# These were written after tuning, and not tuned to.
WORKLOADS |= {
    "gelu": Workload(
        lambda: Chain(
            F(),
            L(784, 300),
            nn.LayerNorm(300),
            nn.GELU(),
            D(0.2),
            L(300, 300),
            nn.LayerNorm(300),
            nn.GELU(),
            D(0.2),
            L(300, 100),
            nn.GELU(),
            L(100, 10),
        ),
        30,
    ),
    "selu": Workload(
        lambda: Chain(
            L(40, 256),
            nn.SELU(),
            nn.AlphaDropout(0.1),
            L(256, 256),
            nn.SELU(),
            nn.AlphaDropout(0.1),
            L(256, 3),
        ),
        100,
        (40,),
        "regression",
    ),
    "vgg": Workload(
        lambda: Chain(
            block(3, 48),
            pool(),
            D2(0.2),
            block(48, 96),
            pool(),
            D(0.3),
            F(),
            L(6144, 200),
            nn.BatchNorm1d(200),
            nn.SiLU(),
            D(0.5),
            L(200, 100),
        ),
        20,
        (3, 32, 32),
        batch_sizes=(2, 8),
    ),
    "signal": Workload(
        lambda: Chain(
            nn.Conv1d(2, 24, 7),
            nn.GroupNorm(4, 24),
            nn.ELU(),
            D(0.1),
            nn.Conv1d(24, 40, 5, 2),
            nn.ELU(),
            nn.Dropout1d(0.2),
            nn.AdaptiveAvgPool1d(4),
            F(),
            L(160, 6),
        ),
        50,
        (2, 256),
        batch_sizes=(2, 8),
    ),
    "strided": Workload(
        lambda: Chain(
            D(0.1),
            C(3, 12, 4, 2),
            nn.LeakyReLU(),
            D(0.2),
            C(12, 36, 4, 2),
            nn.Tanh(),
            nn.AvgPool2d(2),
            F(),
            D(0.4),
            L(900, 7),
        ),
        16,
        (3, 48, 48),
        batch_sizes=(2, 16),
    ),
}
WORKLOADS |= {
    name: Workload(
        functools.partial(lambda layers: Chain(*layers()), layers),
        32,
        shape,
        batch_sizes=(1, 4, 16),
    )
    for name, (layers, shape) in KINDS.items()
}
# DistilBERT's layers on 192 tokens, for a host that can't fetch the real model.
WORKLOADS["encoder"] = Workload(encoder, 8, (192, 768), "regression", (1, 2))


def fashion(part: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def load(name: str) -> tuple[Split, Tensor]:
    """The model in eval mode, and rows for it."""
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    model = workload.build()
    if workload.row_shape != (1, 28, 28):
        return model.eval(), torch.rand(100, *workload.row_shape)
    weights = CACHE / f"{name}.pt"
    if not weights.exists():
        images, labels = fashion("train")
        optimiser = torch.optim.Adam(model.parameters())
        for rows in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
        CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    return model.eval(), fashion("t10k")[0]
