"""Ten untrained models of kinds that users have, with dropout in every block."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

D, L, R = nn.Dropout, nn.Linear, nn.ReLU
Layers = list[nn.Module]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = super().forward(x)
        return x + change


class Dense(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


class Gated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = super().forward(x)
        return x * gate


class Step(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Positions(nn.Module):
    def __init__(self, n_tokens: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(n_tokens, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


def pooled(n_axes: int, width: int) -> Layers:
    pool = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)[n_axes - 1]
    return [pool(1), nn.Flatten(), L(width, 10)]


def transformer(n_tokens: int, width: int, n_layers: int) -> Layers:
    layer = nn.TransformerEncoderLayer(
        width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True
    )
    body = nn.TransformerEncoder(layer, n_layers, enable_nested_tensor=False)
    return [Positions(n_tokens, width), D(0.1), body, Step(lambda x: x.mean(1)), L(width, 10)]


def dilated() -> Layers:
    def layer(dilation: int) -> Layers:
        return [nn.Conv1d(48, 48, 3, padding=dilation, dilation=dilation), R(), D(0.1)]

    blocks = [Residual(*layer(2**level), *layer(2**level)) for level in range(4)]
    return [nn.Conv1d(4, 48, 1), *blocks, *pooled(1, 48)]


def recurrent(layer: nn.Module, width: int) -> Layers:
    return [D(0.1), layer, Step(lambda x: x[0][:, -1]), D(0.2), L(width, 10)]


def depthwise() -> Layers:
    def inverted() -> nn.Module:
        return Residual(
            *(nn.Conv2d(24, 144, 1), nn.BatchNorm2d(144), nn.ReLU6()),
            *(nn.Conv2d(144, 144, 3, padding=1, groups=144), nn.BatchNorm2d(144), nn.ReLU6()),
            *(nn.Conv2d(144, 24, 1), nn.BatchNorm2d(24), D(0.1)),
        )

    return [nn.Conv2d(3, 24, 3, 2, 1), D(0.1), *(inverted() for _ in range(4)), *pooled(2, 24)]


def vit() -> Layers:
    return [
        nn.Conv2d(3, 128, 4, 4),
        Step(lambda x: x.flatten(2).transpose(1, 2)),
        *transformer(64, 128, 4),
    ]


def volume() -> Layers:
    def layer(n_in: int, n_out: int, stride: int = 1) -> Layers:
        return [nn.Conv3d(n_in, n_out, 3, stride, 1), nn.InstanceNorm3d(n_out), D(0.1), nn.PReLU()]

    inner = Dense(*layer(16, 32, 2), *layer(32, 32), nn.ConvTranspose3d(32, 16, 2, 2))
    return [*layer(1, 16), inner, *layer(32, 16), *pooled(3, 16)]


def dense() -> Layers:
    def layer(width: int) -> nn.Module:
        return Dense(
            *(nn.BatchNorm2d(width), R(), nn.Conv2d(width, 48, 1), nn.BatchNorm2d(48), R()),
            *(nn.Conv2d(48, 12, 3, padding=1), D(0.2)),
        )

    return [nn.Conv2d(3, 24, 3, padding=1), *map(layer, range(24, 96, 12)), *pooled(2, 96)]


def squeezed() -> Layers:
    def block() -> nn.Module:
        gate = Gated(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(64, 8, 1),
            nn.SiLU(),
            nn.Conv2d(8, 64, 1),
            nn.Sigmoid(),
        )
        return Residual(
            *(
                nn.GroupNorm(8, 64),
                nn.SiLU(),
                nn.Conv2d(64, 64, 3, padding=1),
                nn.GroupNorm(8, 64),
                nn.SiLU(),
            ),
            *(D(0.1), nn.Conv2d(64, 64, 3, padding=1), gate),
        )

    return [nn.Conv2d(3, 64, 4, 2, 1), block(), block(), block(), *pooled(2, 64)]


def residual_mlp() -> Layers:
    blocks = [
        Residual(nn.BatchNorm1d(192), L(192, 384), R(), D(0.2), L(384, 192), D(0.1))
        for _ in range(3)
    ]
    return [L(54, 192), *blocks, nn.BatchNorm1d(192), R(), L(192, 7)]


# Each with the shape of a row.
KINDS: dict[str, tuple[Callable[[], Layers], tuple[int, ...]]] = {
    "dilated": (dilated, (4, 256)),
    "lstm": (lambda: recurrent(nn.LSTM(16, 128, 2, dropout=0.2, batch_first=True), 128), (48, 16)),
    "gru": (lambda: recurrent(nn.GRU(32, 64, bidirectional=True, batch_first=True), 128), (40, 32)),
    "depthwise": (depthwise, (3, 56, 56)),
    "vit": (vit, (3, 32, 32)),
    "short": (lambda: [L(8, 64), *transformer(12, 64, 3)], (12, 8)),
    "volume": (volume, (1, 24, 24, 24)),
    "dense": (dense, (3, 32, 32)),
    "squeezed": (squeezed, (3, 32, 32)),
    "residual": (residual_mlp, (54,)),
}
