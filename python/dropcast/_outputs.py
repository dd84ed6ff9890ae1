"""A model's outputs as plain containers, and those of them that eval() has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def plain(output: Any) -> Any:
    if isinstance(output, Mapping):
        return {str(key): plain(value) for key, value in output.items() if value is not None}
    if dataclasses.is_dataclass(output):
        fields = dataclasses.fields(output)
        return plain({field.name: getattr(output, field.name) for field in fields})
    if hasattr(output, "_asdict"):
        return plain(output._asdict())
    return tuple(map(plain, output)) if isinstance(output, tuple | list) else output


def match(output: Any, expected: Any) -> list[int] | None:
    """For each tensor of `expected`, the number of the one that stands for it in `output`.

    Training may add a loss or an auxiliary head. So it is the one in the same place, or else the
    first that is left, of the same shape.
    """

    def by_path(tree: Any) -> dict[str, Tensor]:
        leaves = pytree.tree_leaves_with_path(tree)
        return {pytree.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}

    given, chosen = by_path(output), []
    for path, tensor in by_path(expected).items():
        fitting = [key for key in given if given[key].shape == tensor.shape and key not in chosen]
        if not fitting:
            return None
        chosen.append(path if path in fitting else fitting[0])
    return [list(given).index(path) for path in chosen]


def shaped_like(expected: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), expected)


def agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    """Element by element, on a scale that a few huge values can't move."""

    def is_close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        if torch.equal(a, b) or not (b.is_floating_point() or b.is_complex()):
            return torch.equal(a, b)
        tolerance = 1e-3 if b.element_size() > 2 else 5e-2
        typical = b[b.isfinite() & (b != 0)].abs().float().median().nan_to_num(0).item()
        return torch.allclose(a, b, tolerance, tolerance * typical, equal_nan=True)

    return len(actual) == len(expected) and all(map(is_close, actual, expected))
