"""The ways of doing MC dropout in PyTorch. Each maps rows to outputs of [samples, rows, ...]."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workloads import Split

Sampler = Callable[[Tensor], Tensor]
DRAWING = (
    nn.modules.dropout._DropoutNd,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.RNNBase,
)


def with_dropout(model: Split) -> Split:
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        module.training = isinstance(module, DRAWING)
    return model


def loop(model: Split, n: int) -> Sampler:
    model = with_dropout(model)
    return lambda x: torch.stack([model(x) for _ in range(n)])


def torch_uncertainty(model: Split, n: int) -> Sampler:
    from torch_uncertainty.methods import mc_dropout

    wrapped = mc_dropout(copy.deepcopy(model), n).eval()
    return lambda x: wrapped(x).unflatten(0, (n, -1))


def baal(model: Split, n: int) -> Sampler:
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule

    wrapped = MCDropoutModule(MCCachingModule(copy.deepcopy(model))).eval()
    return lambda x: torch.stack([wrapped(x) for _ in range(n)])


def vmap(model: Split, n: int) -> Sampler:
    model = with_dropout(model)
    return lambda x: torch.func.vmap(lambda _: model(x), randomness="different")(x.new_empty(n))


def split(model: Split, n: int) -> Sampler:
    model = with_dropout(model)

    def sample(x: Tensor) -> Tensor:
        copies = [value.expand(n, *value.shape).flatten(0, 1) for value in model.shared(x)]
        return torch.unflatten(model.sampled(copies), 0, (n, -1))

    return sample


def split_compiled(model: Split, n: int) -> Sampler:
    torch.compiler.reset()
    has_gpu = next(model.parameters()).is_cuda
    options: dict[str, Any] = {"freezing": True, "triton.cudagraphs": has_gpu}
    return torch.compile(split(model, n), dynamic=False, options=options)


PEERS: dict[str, Callable[[Split, int], Sampler]] = {
    "loop": loop,
    "one batch": torch_uncertainty,
    "Baal": baal,
    "vmap": vmap,
    "split": split,
    "compiled": split_compiled,
}
