"""A copy of the user's model that export is free to change."""

import copy
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dropcast._errors import ExportError, explained


def unwrap(model: nn.Module) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if isinstance(model, torch.jit.ScriptModule):
        raise ExportError("dropcast reads TorchScript as it is: save this model with its save()")
    return model


def copy_of(model: nn.Module) -> nn.Module:
    """It shares no storage with `model`, and has neither a cache of keys nor checkpointing."""
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for _, value in attributes(module)
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with explained("the model can't be copied", "Remove that attribute before exporting"):
        twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        for name, value in vars(module).items():
            if isinstance(value, types.FunctionType) and value.__closure__:
                vars(module)[name] = _with_copies(value, copies)
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False  # type: ignore[union-attr]
        if getattr(module, "gradient_checkpointing", None) is True:
            vars(module)["gradient_checkpointing"] = False
    return twin


def _with_copies(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """deepcopy leaves a closure pointing at the original modules."""

    def cell_for(cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(copies[id(cell.cell_contents)])
        except (KeyError, ValueError):
            return cell

    closure = tuple(map(cell_for, function.__closure__ or ()))
    result = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), module._buffers, module._parameters]


def attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The module's own: its buffers and parameters too."""
    for table in _tables(module):
        yield from table.items()


def rebind(module: nn.Module, name: str, value: Any) -> None:
    """Sets an attribute that is there, with none of the checks of `setattr`."""
    next(table for table in _tables(module) if name in table)[name] = value


class Bindings:
    """What the attributes of some modules are bound to at one time."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [(table, dict(table)) for module in modules for table in _tables(module)]

    def restore(self) -> None:
        for table, saved in self._saved:
            for name in table.keys() - saved.keys():
                del table[name]
            table.update(saved)
