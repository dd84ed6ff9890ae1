"""Saves a model with every draw of its training mode, and checks the file against the model."""

import contextlib
import gc
import io
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils import _pytree as pytree

from dropcast import _generators
from dropcast._errors import ExportError, explained
from dropcast._modes import Modes
from dropcast._outputs import agree, plain, shaped_like, tensors_in
from dropcast._runner import Call, Runner, call_model
from dropcast._shims import plain_paths, shapes_of_counts
from dropcast._twin import Bindings, attributes, copy_of, rebind, unwrap

# A larger model is first tried quickly: on two seeds, one row, short dynamic axes, and with
# cheap stand-ins for its wide products and large masks.
_LARGE_MODEL = 10_000_000
_SHORT_LENGTH = 32


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_axes: Sequence[int] = (),
    keep_eval: Sequence[str] = (),
) -> Path:
    """Writes `model` to `path` as a torch.export file for any batch size, leaving `model` as it is.

    `example_inputs` is a tensor, a tuple of positional arguments or a dict of named ones, with the
    rows along axis 0. Those that are no tensors become constants. `dynamic_axes` names other axes
    whose size may vary, such as 1 for a length.
    `keep_eval` has patterns for the modules that are to stay in eval mode.

    Raises `ExportError` unless the file, on the same draws, gives what the model gives in training
    mode with its norms frozen.
    """
    write_model(model, example_inputs, Path(path), dynamic_axes, keep_eval)
    return Path(path)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """torch.export makes so many objects that looking for garbage among them shows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def write_model(
    model: nn.Module,
    example_inputs: Any,
    path: Path,
    dynamic_axes: Sequence[int],
    keep_eval: Sequence[str] = (),
) -> tuple[ExportedProgram, bool]:
    """As `export`. Returns what it has saved, and whether any draw reaches the outputs."""
    model, example = unwrap(model), as_call(example_inputs)
    with _generators.preserved(model, tensors_in(example)[0].device), plain_paths():
        is_large = sum(weight.numel() for weight in model.parameters()) > _LARGE_MODEL
        try:
            program, modes = _checked_program(model, example, dynamic_axes, keep_eval, is_large)
        except ExportError:
            if not is_large:
                raise
            program, modes = _checked_program(model, example, dynamic_axes, keep_eval, False)
    _tidy(program)
    kept = [{"module": name, "why": why} for name, why in modes.kept.items()]
    notes = json.dumps({"training_rates": True, "kept_in_eval": kept})
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "model.pt2")
        with explained(
            "the graph can't be saved", "Build the model from PyTorch's own tensors and operations"
        ):
            torch.export.save(program, draft, extra_files={"dropcast.json": notes})
        draft.replace(path)
    return program, bool(modes.sampling.draws)


def as_call(inputs: Any) -> Call:
    if isinstance(inputs, Mapping):
        call: Call = ((), dict(inputs))
    else:
        call = (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
    sizes = {len(tensor) if tensor.dim() else 0 for tensor in tensors_in(call)}
    if len(sizes) != 1 or 0 in sizes:
        raise ExportError(
            "the example inputs must be tensors with the same rows along axis 0. Keep any other "
            "tensor in the model, as a buffer"
        )
    return call


def pick_rows(example: Call, rows: list[int], short_axes: Sequence[int] = ()) -> Call:
    def pick(tensor: Tensor) -> Tensor:
        for axis in (axis for axis in short_axes if 0 < axis < tensor.dim()):
            tensor = tensor.narrow(axis, 0, min(tensor.shape[axis], _SHORT_LENGTH))
        return tensor.detach()[[row % len(tensor) for row in rows]]

    picked: Call = pytree.tree_map_only(Tensor, pick, example)
    return picked


def _checked_program(
    model: nn.Module,
    example: Call,
    dynamic_axes: Sequence[int],
    keep_eval: Sequence[str],
    is_quick: bool,
) -> tuple[ExportedProgram, Modes]:
    # Export takes a size of 1 to be fixed, and more rows than two only cost time.
    recorded = pick_rows(example, [0, -1])
    if is_quick:
        calls = [pick_rows(example, [row], dynamic_axes) for row in (0, -1)]
    else:
        calls = [recorded, *(pick_rows(example, [row, row + 1, 0]) for row in range(3))]
    runner = Runner(model, copy_of(model))
    runner.flow.cuts_corners = is_quick
    modes = Modes(runner, calls[0], keep_eval, is_quick)
    program = _record(runner, modes, recorded, dynamic_axes)
    if is_quick or not _has_fixed_batch(program):
        _check(program, runner, modes, calls)
    else:
        _check(program, runner, modes, [recorded] * len(calls))
        modes.check_other_batch(pick_rows(example, [0, -1, 0]))
    return program, modes


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch.export prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _record(
    runner: Runner, modes: Modes, call: Call, dynamic_axes: Sequence[int]
) -> ExportedProgram:
    """The recorded call changes nothing in the model, and returns eval()'s outputs alone."""
    modules, run, bindings = runner.modules, modes.sampling.run, []

    def before(*_: object) -> None:
        bindings.append(Bindings({modules[name] for name, _ in run.changes}))
        copies: dict[int, Tensor] = {}
        for name, key in run.overwritten:
            tensor = dict(attributes(modules[name]))[key]
            rebind(modules[name], key, copies.setdefault(id(tensor), tensor.clone()))

    def after(_module: object, _args: object, output: Any) -> Any:
        bindings.pop().restore()
        tensors = tensors_in(plain(output))
        return shaped_like(modes.evaluation.output, [tensors[i] for i in modes.sampling.places])

    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(call):
        axes = [axis for axis in (0, *dynamic_axes) if axis < tensor.dim()]
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    remedy = "Write that line with PyTorch's operations on whole tensors"
    with (
        runner.twin.register_forward_pre_hook(before, prepend=True),
        runner.twin.register_forward_hook(after),
        explained("torch.export can't record the model", remedy),
        _quietly(),
        shapes_of_counts(),
        runner.shims.applied(),
    ):
        arguments = (runner.twin, *call)
        program: ExportedProgram = call_model(
            torch.export.export, (arguments, {"dynamic_shapes": shapes})
        )
    return program


def _has_fixed_batch(program: ExportedProgram) -> bool:
    values = [
        node.meta["val"]
        for node in program.graph.nodes
        if node.name in program.graph_signature.user_inputs
    ]
    return is_concrete_int(tensors_in(values)[0].shape[0])


def _check(program: ExportedProgram, runner: Runner, modes: Modes, calls: list[Call]) -> None:
    """Each call has a seed of its own. The first is the one that the modes were chosen on."""
    recorded = program.module(check_guards=False)
    for seed, call in enumerate(calls):
        expected = modes.sampling.outputs if seed == 0 else modes.outputs_for(call, seed)
        call = pytree.tree_map_only(Tensor, Tensor.clone, call)
        runner.flow.begin(seed, tensors_in(call), ())
        with (
            explained("the exported graph fails", "Take sizes from the input's shape"),
            runner.flow,
        ):
            actual = tensors_in(call_model(recorded, call))
        has_all_draws = len(runner.flow.draws_in(actual)[0]) == len(modes.sampling.draws)
        if not agree(actual, expected) or not has_all_draws:
            modes.check_repeats()
            raise ExportError(
                "on the same draws, the exported graph differs from the model. Some value leaves "
                "PyTorch on the way, as through .numpy(), .tolist() or an assignment to .data.\n"
                "Compute it with PyTorch's operations"
            )


def _tidy(program: ExportedProgram) -> None:
    """Drops the user's data, paths and source lines, and the rate of dropout that is off."""
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
            schema = getattr(node.target, "_schema", None)
            names = [argument.name for argument in schema.arguments] if schema else []
            given = dict(zip(names, node.args, strict=False))
            for rate in {"p", "dropout"} & given.keys() if given.get("train") is False else ():
                node.update_arg(names.index(rate), 0.0)
