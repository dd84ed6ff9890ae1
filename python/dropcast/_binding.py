"""Which parts of an item are a model's inputs, and which are its labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from dropcast._twin import unwrap

_LABEL_KEYS = ("labels", "label")
_LABEL_PARAMETERS = {*_LABEL_KEYS, "y", "target", "targets"}
# By parameter, or by place where `forward` does not name them. None stands for its first.
Arguments = dict[str | int | None, Any]


@dataclass(frozen=True)
class Parameter:
    name: str
    is_required: bool = True
    is_positional: bool = True
    default: Any = None
    annotation: str = ""

    @property
    def may_take_rows(self) -> bool:
        """Whether it could be meant for a last item, which is otherwise the labels."""
        return self.default is None and self.name not in _LABEL_PARAMETERS

    @property
    def takes_text(self) -> bool:
        return isinstance(self.default, str) or self.annotation in ("str", "<class 'str'>")


def parameters_of(model: nn.Module) -> list[Parameter]:
    """A name of "*" or "**" stands for any further ones."""
    if isinstance(model, torch.jit.ScriptModule):
        arguments = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return [
            Parameter(a.name, not a.has_default_value(), True, a.default_value) for a in arguments
        ]
    parameters = []
    for p in inspect.signature(unwrap(model).forward).parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            parameters.append(Parameter("*" if p.kind == p.VAR_POSITIONAL else "**", False, False))
        else:
            is_required = p.default is p.empty
            default = None if is_required else p.default
            parameters.append(
                Parameter(p.name, is_required, p.kind != p.KEYWORD_ONLY, default, str(p.annotation))
            )
    return parameters


def _has_rows(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0 or getattr(value, "is_ragged", False)


class Binder:
    """One job's, since all of its sets are read as the first is."""

    def __init__(self, find_parameters: Callable[[], list[Parameter]]) -> None:
        self._find_parameters = find_parameters
        self._n_inputs: int | None = None
        self.left_out: set[str] = set()  # The keys of tensors that are neither.

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in self._find_parameters()}

    def bind(
        self, item: Any, labels: int | str | bool | None, *, is_explicit: bool = False
    ) -> tuple[Arguments, Any]:
        """`labels` is their key or place, False for none, or None if that is to be found.

        The user has listed an item that `is_explicit` for this call, so all of it is meant.
        """
        if isinstance(item, Mapping):
            return self._bind_keys(dict(item), labels, is_explicit)
        if not isinstance(item, tuple | list):
            return {None: item}, None
        values, found = list(item), None
        if type(labels) is int:
            found = values.pop(labels)
        elif isinstance(labels, str):
            raise ValueError(f"labels={labels!r} is no file, and the items have no keys")
        elif labels is None and self._ends_in_labels(values, is_explicit):
            found = values.pop()
        if len(values) == 1 and self._is_spread(values[0]):
            arguments, inner = self.bind(
                values[0], None if isinstance(values[0], Mapping) else False
            )
            return arguments, inner if found is None else found
        if self._n_inputs is None:
            self._n_inputs = len(values)
        if len(values) == self._n_inputs + 1:
            found = values.pop()
        return self._by_place(values), found

    def _positional(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters.values() if parameter.is_positional]

    def _is_spread(self, value: Any) -> bool:
        """Whether it holds several arguments, and is not one itself."""
        return isinstance(value, Mapping) or (
            isinstance(value, tuple | list) and len(self._positional()) > 1
        )

    def _ends_in_labels(self, values: Sequence[Any], is_explicit: bool) -> bool:
        if len(values) == 1 or self._n_inputs is not None:
            return self._n_inputs is not None and len(values) > self._n_inputs
        if len(values) == 2 and self._is_spread(values[0]):
            return True
        positional = self._positional()
        if len(values) <= len(positional):
            last = positional[len(values) - 1]
        elif "*" in self.parameters:
            last = Parameter("*args", False)
        else:
            return True
        if last.is_required or is_explicit or not _has_rows(values[-1]):
            return False
        if last.may_take_rows:
            raise ValueError(
                f"the last of the {len(values)} parts of an item could be its labels, or forward's "
                f"{last.name}. Give labels=-1 if it is the labels, or labels=False if it is an "
                "input"
            )
        return True

    def _by_place(self, values: Sequence[Any]) -> Arguments:
        if len(values) == 1:
            return {None: values[0]}
        names = [parameter.name for parameter in self._positional()]
        if len(values) <= len(names):
            return dict(zip(names, values, strict=False))
        if "*" in self.parameters:
            return dict(enumerate(values))
        raise ValueError(
            f"an item has {len(values)} parts beside its labels, and forward takes only "
            f"{', '.join(names)}. Return only those, or a dict"
        )

    def _bind_keys(
        self, item: dict[Any, Any], labels: int | str | bool | None, is_explicit: bool
    ) -> tuple[Arguments, Any]:
        if labels is None:
            keys = (key for key in _LABEL_KEYS if key in item)
            labels = next((key for key in keys if not self._requires(key)), False)
        if labels is not False and labels not in item:
            raise ValueError(
                f"labels={labels!r} is no file, and none of the keys {', '.join(map(str, item))}"
            )
        found = None if labels is False else item.pop(labels)
        if is_explicit:
            return item, found
        rest = {
            key: value
            for key, value in item.items()
            if key not in _LABEL_KEYS or self._requires(key)
        }
        taken = {key: value for key, value in rest.items() if key in self.parameters}
        tensors = {key: value for key, value in rest.items() if _has_rows(value)}
        if any(map(_has_rows, taken.values())):
            self.left_out |= tensors.keys() - taken.keys()
            return taken, found
        first = next(iter(self._positional()), None)
        if first is None and "**" in self.parameters:
            return tensors, found
        if first is not None and (first.name == "batch" or "dict" in first.annotation.lower()):
            return {first.name: tensors, **taken}, found
        if len(tensors) != 1:
            raise ValueError(
                f"forward takes {', '.join(self.parameters)}, and the items have the keys "
                f"{', '.join(map(str, item))}. Name them alike"
            )
        return {first.name if first and taken else None: tensors.popitem()[1], **taken}, found

    def _requires(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].is_required
