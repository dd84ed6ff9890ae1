"""Saves a model with all of its dropout, and nothing else of its training mode."""

import contextlib
import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from dropcast._draws import MeanDraws

Call = tuple[tuple[Any, ...], dict[str, Any]]


class ExportError(ValueError):
    """The model can't be saved in a way that is known to be right."""


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_axes: Sequence[int] = (),
) -> Path:
    """Writes `model` to `path` as a torch.export file for any batch size, leaving `model` as it is.

    `example_inputs` is a tensor, a tuple of positional arguments or a dict of named ones, with the
    rows along axis 0. `dynamic_axes` names other axes whose size may vary, such as 1 for a length.
    Raises `ExportError` unless the file, with its dropout off, gives what `model.eval()` gives.
    """
    call = _two_rows(example_inputs)
    twin = _copy_of(model)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _slow_attention():
        expected, _ = _observe(twin, call)
        for name in _modules_to_train(twin, call, expected):
            twin.get_submodule(name).training = True
        shapes = torch.export.ShapesCollection()
        for tensor in _tensors(call):
            axes = [axis for axis in (0, *dynamic_axes) if axis < tensor.dim()]
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        with _DistinctDropout():
            program = torch.export.export(twin, *call, dynamic_shapes=shapes)
        if not _agree(_observe(program.module(), call)[0], expected):
            trained = [name or "the model" for name, m in twin.named_modules() if m.training]
            raise ExportError(
                "with its dropout off, the exported model differs from eval(). Training mode must "
                f"switch on dropout alone in: {', '.join(trained) or 'no module'}"
            )
    program.example_inputs = None  # They are the user's data, and of no use in the file.
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "model.pt2")
        torch.export.save(program, draft, extra_files={"dropcast.json": '{"training_rates": true}'})
        draft.replace(path)
    return path


class _DistinctDropout(TorchFunctionMode):
    """Dropout that is off returns its very input, whose later uses export would then misrecord."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and args and not name.endswith("_") and not kwargs.get("inplace"):
            args = (args[0].clone(), *args[1:])
        return func(*args, **kwargs)


def _two_rows(inputs: Any) -> Call:
    """Export takes a size of 1 to be fixed, and more rows than two only cost time."""
    if isinstance(inputs, Mapping):
        call: Call = ((), dict(inputs))
    else:
        call = (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
    sizes = {len(tensor) if tensor.dim() else 0 for tensor in _tensors(call)}
    if len(sizes) != 1 or 0 in sizes:
        raise ExportError("the example inputs must be tensors with the same rows along axis 0")
    picked: Call = pytree.tree_map_only(Tensor, lambda x: x.detach()[[0, -1]], call)
    return picked


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy_of(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the parameters and returns plain containers."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if isinstance(model, torch.jit.ScriptModule):
        raise ExportError("dropcast reads TorchScript as it is: save this model with its save()")
    shared: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                shared[id(value)] = value.detach()
    twin = copy.deepcopy(model, shared)
    for module in twin.modules():
        module.training = False
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False  # type: ignore[union-attr]
    twin.register_forward_hook(lambda _module, _args, output: _plain(output))
    return twin


def _plain(output: Any) -> Any:
    if isinstance(output, Mapping):
        return {str(key): _plain(value) for key, value in output.items() if value is not None}
    if dataclasses.is_dataclass(output):
        return _plain(
            {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
        )
    if hasattr(output, "_asdict"):
        return _plain(output._asdict())
    return tuple(map(_plain, output)) if isinstance(output, tuple | list) else output


@contextlib.contextmanager
def _slow_attention() -> Iterator[None]:
    """PyTorch's fast path for transformers has no dropout in it."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _observe(model: nn.Module, call: Call) -> tuple[list[Tensor], MeanDraws]:
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, call)
    with MeanDraws(model.named_modules()) as draws:
        return _tensors(model(*args, **kwargs)), draws


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        tolerance = 1e-4 if b.element_size() > 2 else 5e-2
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm())

    return len(actual) == len(expected) and all(map(close, actual, expected))


def _in_training(model: nn.Module, names: set[str]) -> nn.Module:
    """A copy, since a pass in training mode may change the model's buffers."""
    twin = _copy_of(model)
    for name in names:
        twin.get_submodule(name).training = True
    return twin


def _modules_to_train(model: nn.Module, call: Call, expected: list[Tensor]) -> set[str]:
    """The fewest modules that must be in training mode for the file to hold all of the dropout."""
    frozen = (nn.modules.batchnorm._NormBase, parametrize.ParametrizationList)
    kept = {inner for m in model.modules() if isinstance(m, frozen) for inner in m.modules()}
    names = {name for name, module in model.named_modules() if module not in kept}
    _, quiet = _observe(model, call)
    try:
        _, loud = _observe(_in_training(model, names), call)
    except (AssertionError, TypeError, ValueError):  # Some models want targets while training.
        _, loud = _observe(_in_training(model, names - {""}), call)
    chosen = {name for name in names if loud.own[name] != quiet.own[name]}
    # A module may call its dropout only while training. An auxiliary head changes the outputs.
    for name in sorted(names - chosen):
        if loud.called[name] != quiet.called[name]:
            outputs, _ = _observe(_in_training(model, chosen | {name}), call)
            chosen |= {name} if _agree(outputs, expected) else set()
    return chosen
