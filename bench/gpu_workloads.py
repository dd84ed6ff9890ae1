"""Models of the size that people take to a GPU, each split by hand for the peers.

A `shrink` above 1 makes them narrower, for the tests on the mock GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from workloads import Chain, Split


def mlp(shrink: int) -> Split:
    width = 512 // min(shrink, 2)
    return Chain(
        *(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, 10)),
    )


def lenet(_: int) -> Split:
    return Chain(
        *(nn.Conv2d(1, 20, 5), nn.Dropout(0.3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.Dropout(0.3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(800, 500), nn.ReLU(), nn.Dropout(0.5), nn.Linear(500, 10)),
    )


class Residual(nn.Module):
    def __init__(self, body: nn.Module, skip: nn.Module) -> None:
        super().__init__()
        self.body, self.skip = body, skip

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.body(x) + self.skip(x)
        return result


def normed(n_in: int, n_out: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(n_out)
    )


def head(shrink: int) -> Split:
    """ResNet-50, with dropout before its last layer."""
    n_in = 64 // shrink
    layers: list[nn.Module] = [normed(3, n_in, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, n_blocks in enumerate((3, 4, 6, 3)):
        width = (64 << stage) // shrink
        for index in range(n_blocks):
            stride = 2 if stage and not index else 1
            body = nn.Sequential(
                *(normed(n_in, width, 1), nn.ReLU(), normed(width, width, 3, stride), nn.ReLU()),
                normed(width, 4 * width, 1),
            )
            skip = nn.Identity() if index else normed(n_in, 4 * width, 1, stride)
            layers += [Residual(body, skip), nn.ReLU()]
            n_in = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.5)]
    return Chain(*layers, nn.Linear(n_in, 1000 // shrink))


def wide_resnet(shrink: int) -> Split:
    """WRN-28-10."""
    n_in = 16
    layers: list[nn.Module] = []
    for stage in range(3):
        width = (160 << stage) // (5 if shrink > 1 else 1)
        for index in range(4):
            stride = 2 if stage and not index else 1
            body = nn.Sequential(
                *(nn.BatchNorm2d(n_in), nn.ReLU(), *normed(n_in, width, 3, stride), nn.ReLU()),
                *(nn.Dropout(0.3), nn.Conv2d(width, width, 3, 1, 1, bias=False)),
            )
            skip = nn.Identity() if index else nn.Conv2d(n_in, width, 1, stride, bias=False)
            layers.append(Residual(body, skip))
            n_in = width
    layers += [nn.BatchNorm2d(n_in), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Chain(nn.Conv2d(3, 16, 3, 1, 1), *layers, nn.Linear(n_in, 10))


class UNet(Split):
    """Dropout follows every block from level `first` down, and back up to it."""

    def __init__(self, n_axes: int, widths: list[int], first: int) -> None:
        super().__init__()
        conv, grow, pool = (
            getattr(nn, f"{name}{n_axes}d") for name in ("Conv", "ConvTranspose", "MaxPool")
        )

        def layer(n_in: int, n_out: int) -> list[nn.Module]:
            if n_axes == 2:
                return [conv(n_in, n_out, 3, padding=1), nn.BatchNorm2d(n_out), nn.ReLU()]
            norm = nn.InstanceNorm3d(n_out, affine=True)
            return [conv(n_in, n_out, 3, padding=1), norm, nn.LeakyReLU()]

        def block(n_in: int, n_out: int) -> nn.Module:
            return nn.Sequential(*layer(n_in, n_out), *layer(n_out, n_out))

        self.first, self.drop, self.pool = first, nn.Dropout(0.3), pool(2)
        self.down = nn.ModuleList(block(a, b) for a, b in pairwise([1, *widths]))
        self.grow = nn.ModuleList(grow(b, a, 2, 2) for a, b in pairwise(widths))
        self.up = nn.ModuleList(block(2 * a, a) for a in widths[:-1])
        self.last = conv(widths[0], 4, 1)

    def shared(self, x: Tensor) -> list[Tensor]:
        skips = [self.down[0](x)]
        for level in range(1, self.first + 1):
            skips.append(self.down[level](self.pool(skips[-1])))
        return skips

    def sampled(self, values: list[Tensor]) -> Tensor:
        skips = [*values[:-1], self.drop(values[-1])]
        for level in range(self.first + 1, len(self.down)):
            skips.append(self.drop(self.down[level](self.pool(skips[-1]))))
        x = skips.pop()
        for level in reversed(range(len(self.up))):
            x = self.up[level](torch.cat([self.grow[level](x), skips[level]], 1))
            x = self.drop(x) if level >= self.first else x
        result: Tensor = self.last(x)
        return result


def unet(shrink: int) -> Split:
    return UNet(2, [(32 << level) // min(shrink, 4) for level in range(5)], 2)


def unet3d(shrink: int) -> Split:
    return UNet(3, [(32 << level) // min(shrink, 4) for level in range(4)], 1)


class Bert(Split):
    def __init__(self, shrink: int) -> None:
        super().__init__()
        import transformers

        n_heads = max(12 // shrink, 2)
        config = transformers.BertConfig(
            num_hidden_layers=6 if shrink == 1 else 2,
            vocab_size=2000,
            hidden_size=64 * n_heads,
            num_attention_heads=n_heads,
            intermediate_size=256 * n_heads,
        )
        self.model = transformers.BertForSequenceClassification(config)

    def shared(self, x: Tensor) -> list[Tensor]:
        return [x]

    def sampled(self, values: list[Tensor]) -> Tensor:
        logits: Tensor = self.model(input_ids=values[0]).logits
        return logits


@dataclass
class Workload:
    build: Callable[[int], Split]
    shape: tuple[int, ...]
    n_samples: int
    n_rows: int  # For dropcast.
    peer_rows: int  # In one batch of the peers,
    peer_samples: int  # with this many samples at a time.
    task: str = "classification"

    def model(self, example: Tensor, shrink: int = 1) -> Split:
        """With random weights."""
        torch.manual_seed(0)
        model = self.build(shrink)
        if self.build is unet:
            # With the norms as they start, dropout would hardly reach the output. There would be
            # next to no Monte Carlo error, and so auto would take float32.
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.momentum = 1.0
            with torch.no_grad():
                model.train()(example)
        return model.eval()

    def rows(self, n_rows: int, shape: tuple[int, ...] | None = None) -> Tensor:
        size = (n_rows, *(shape or self.shape))
        return torch.randint(5, 2000, size) if self.build is Bert else torch.rand(size)


WORKLOADS = {
    "mlp": Workload(mlp, (1, 28, 28), 512, 100_000, 512, 512),
    "lenet": Workload(lenet, (1, 28, 28), 64, 50_000, 512, 64),
    "head": Workload(head, (3, 224, 224), 100, 4096, 256, 100),
    "wide-resnet": Workload(wide_resnet, (3, 32, 32), 32, 512, 32, 32),
    "unet": Workload(unet, (1, 256, 256), 24, 192, 4, 24, "segmentation"),
    "unet3d": Workload(unet3d, (1, 96, 96, 96), 16, 8, 1, 8, "segmentation"),
    "bert": Workload(Bert, (256,), 16, 256, 16, 16),
}
