"""One call of `run`: its request, and the answers to what the job asks of this process."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from dropcast._binding import Binder, Parameter, parameters_of
from dropcast._cases import window_like
from dropcast._columns import ArrayColumn, StreamColumn
from dropcast._errors import ExportError, RunError
from dropcast._loaders import RaggedError
from dropcast._maps import find_cases
from dropcast._models import Exports, SentModel, send_script
from dropcast._options import flags_for
from dropcast._ranks import Ranks
from dropcast._results import Results
from dropcast._seeded import preserving
from dropcast._sets import Column, RowSet, SetReader, asks_for_cases, column_of, is_loaded
from dropcast._text_run import TEXT_OPTIONS, tokenise
from dropcast._tokens import short_example
from dropcast._twin import unwrap
from dropcast._wire import Block, Wire

# The options that give each set's inputs and labels.
_SETS = {
    "input": "labels",
    "calibration_input": "calibration_labels",
    "ood_input": "",
    "target_input": "",
}
_READING = (
    "input_scale",
    "header",
    "decimal",
    "id_column",
    "resize",
    "crop",
    "interpolation",
    "task",
    "class_names",
    "orientation",
    "spacing",
    "clip",
    "cases",
    "window",
)


def _is_exported(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)


def _class_name(model: Any) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return str(model.original_name)
    return type(unwrap(model)).__name__ if isinstance(model, nn.Module) else Path(model).name


def _shows_bar() -> bool:
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


class _Example(NamedTuple):
    arguments: Any  # Of the first rows, as the job will have them.
    has_images: bool  # Whether those are files.
    are_cases: bool


class Job(contextlib.ExitStack):
    def __init__(
        self, ranks: Ranks, exports: Exports, models: Sequence[Any], options: dict[str, Any]
    ) -> None:
        super().__init__()
        self._ranks, self._exports, self._models, self._options = ranks, exports, models, options
        self._keep_eval = options.pop("keep_eval", ())
        if self._keep_eval and not any(map(_is_exported, models)):
            raise ValueError(
                "keep_eval is for a module that is to be exported, not for a saved model"
            )
        self._is_text = "tokenizer" in options
        self._is_scratch = "out" not in options
        self._columns: dict[str, ArrayColumn | StreamColumn] = {}
        self._sent: dict[str, SentModel] = {}
        self._error: Exception | None = None  # Of the user's code, while the job was reading.
        self._folder = Path()

    def run(self, data: Any, may_repeat: bool) -> Results:
        if self._is_text:
            data = tokenise(self._models[0], data, _SETS, self._options)
        elif given := self._options.keys() & {*TEXT_OPTIONS}:
            raise ValueError(f"{min(given)} is for texts, which need a tokenizer")
        binder = Binder(self._parameters)
        sets = self._read_sets(data, binder)
        arguments = ["run", *self._model_flags(sets["input"], may_repeat), *self._data_flags(sets)]
        arguments += [
            flag for name, value in self._options.items() for flag in flags_for(name, value)
        ]
        if binder.left_out and not self._options.get("quiet"):
            print(
                f"dropcast: forward does not take {', '.join(sorted(binder.left_out))}",
                file=sys.stderr,
            )
        self._choose_folder()
        request = {
            "do": "run",
            "arguments": arguments,
            "sources": {
                name: column.describe(not self._is_scratch)
                for name, column in self._columns.items()
            },
            "models": {
                name: model.describe(not self._is_scratch) for name, model in self._sent.items()
            },
            "kept_models": self._exports.keys_to_keep(list(self._sent.values())),
            "is_scratch": self._is_scratch,
            "wants_files": self._is_scratch and not self._ranks.is_here,
            "is_terminal": _shows_bar(),
        }
        try:
            self._ranks.request(request, self._answer)
        except RunError:
            if self._error is None:
                raise
        if self._error is not None:
            raise self._error
        results = Results(self._folder)
        if self._is_scratch and results.cases:
            # There may be more files than a process can hold open.
            kept = tempfile.TemporaryDirectory(prefix="dropcast-")
            shutil.move(self._folder / "cases", kept.name)
            results.cases = find_cases(Path(kept.name), results.summary["files"], kept)
        return results

    def _choose_folder(self) -> None:
        self._ranks.connect()
        if not self._is_scratch:
            self._folder = Path(self._options["out"])
        elif self._ranks.is_here:
            self._folder = Path(self._ranks.scratch, "results")
            self.callback(shutil.rmtree, self._folder, ignore_errors=True)
        else:
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="dropcast-")))

    def _parameters(self) -> list[Parameter]:
        if isinstance(model := self._models[0], nn.Module):
            return parameters_of(model)
        reply, _ = self._ranks.request({"do": "inputs", "arguments": [os.path.abspath(model)]})
        return [
            Parameter(name, not is_optional)
            for name, is_optional in zip(reply["names"], reply["is_optional"], strict=True)
        ]

    def _read_sets(self, data: Any, binder: Binder) -> dict[str, RowSet]:
        options, sets = self._options, {}
        if not isinstance(options.get("class_names", ""), str | os.PathLike):
            options["class_names"] = list(options["class_names"])
        if options.get("task") == "segmentation" and options.keys() & {"orientation", "spacing"}:
            options["cases"] = True
        options["input"] = data
        reader = SetReader(binder, options, _is_exported(self._models[0]))
        has_task = options.get("task", "raw") != "raw" or "config" in options
        for name, labels in _SETS.items():
            if name not in options:
                continue
            given = options.pop(name)
            if is_loaded(given) and hasattr(
                dataset := getattr(given, "dataset", given), "__getitem__"
            ):
                self.enter_context(preserving(dataset))
            call = (
                given,
                options.pop(labels, None),
                "data" if name == "input" else name,
                has_task and bool(labels),
            )
            try:
                sets[name] = reader.read(*call)
            except RaggedError:
                if options.get("task") != "segmentation":
                    raise
                options["cases"] = True
                sets[name] = reader.read(*call)
            if (stream := sets[name].stream) is not None:
                self.callback(stream.close)
            # fp16 may have to be given up half way, which needs the rows again.
            if (batches := sets[name].batches) is not None and not batches.can_restart:
                options.setdefault("precision", "fp32")
        if sets["input"].class_names and options.get("task") == "classification":
            options.setdefault("class_names", sets["input"].class_names)
        return sets

    def _source(self, column: Column, name: str) -> str:
        if isinstance(column, Path):
            return str(column)
        self._columns[f"<{name}>"] = column
        return f"<{name}>"

    def _data_flags(self, sets: dict[str, RowSet]) -> list[str]:
        flags = []
        for option, rows in sets.items():
            names = self._input_names(rows)
            for name, column in zip(names, rows.inputs, strict=True):
                source = self._source(column, f"{option} {name}".strip())
                flags += flags_for(option, f"{name}={source}" if name else source)
            if rows.labels is not None:
                flags += flags_for(_SETS[option], self._source(rows.labels, _SETS[option]))
        chosen, batches = self._options.pop("rows", None), sets["input"].batches
        if batches is not None and batches.order is not None:
            if chosen is not None:
                raise ValueError(
                    "give either rows or a sampler that takes only some rows, not both"
                )
            chosen = batches.order
        if chosen is not None:
            flags += flags_for("rows", self._source(column_of(chosen, "rows"), "rows"))
        for name in self._options.keys() & {"targets", "texts"}:
            flags += flags_for(name, self._source(column_of(self._options.pop(name), name), name))
        if "calibration_labels" in self._options:
            raise ValueError("calibration_input and calibration_labels go together")
        return flags

    def _input_names(self, rows: RowSet) -> list[str]:
        """As the first model's file has them."""
        arguments, model = rows.arguments, self._models[0]
        if list(arguments) == [None] and isinstance(arguments[None], Column):
            return [""]
        if not _is_exported(model):
            for key, value in arguments.items():
                if value is not None and not isinstance(value, Column):
                    raise ValueError(
                        f"a saved model takes only tensors, and {key} is {value!r}. Give the "
                        "module itself"
                    )
            return [str(key) for key, value in arguments.items() if value is not None]
        by_place, by_key = next(iter(self._sent.values())).archive.input_names
        names = {**dict(enumerate(by_place)), **by_key}
        found = []
        for path, leaf in pytree.tree_leaves_with_path(
            {0 if key is None else key: x for key, x in arguments.items()}
        ):
            try:
                name = pytree.key_get(names, path)
            except LookupError:
                raise ValueError(
                    "every set must give the model the arguments that data does"
                ) from None
            if isinstance(leaf, Column):
                found.append(name)
            elif leaf != name:
                raise ValueError(
                    f"a constant must be the same for every set, and is {name!r} and {leaf!r}"
                )
        return found

    def _model_flags(self, rows: RowSet, may_repeat: bool) -> list[str]:
        flags, names = [], list(map(_class_name, self._models))
        for number, model in enumerate(self._models):
            if not isinstance(model, nn.Module):
                flags.append(f"--model={os.path.abspath(model)}")
                continue
            name = f"<{names[number]}{f' {number}' if len(names) > 1 else ''}>"
            self._sent[name] = self._send(model, rows, may_repeat or len(names) > 1)
            flags.append(f"--model={name}")
        if self._sent:
            title = ", ".join(dict.fromkeys(names))
            self._options.setdefault(
                "title", f"An ensemble of {len(names)}: {title}" if len(names) > 1 else title
            )
        return flags

    def _send(self, model: nn.Module, rows: RowSet, may_repeat: bool) -> SentModel:
        if isinstance(model, torch.jit.ScriptModule):
            return send_script(model)
        example = self._example(model, rows, is_grey=False)
        try:
            return self._export(model, example, may_repeat)
        except ExportError as error:
            if not example.has_images or "fails in eval mode" not in str(error):
                raise
            with contextlib.suppress(ExportError):
                return self._export(model, self._example(model, rows, is_grey=True), may_repeat)
            raise

    def _export(self, model: nn.Module, example: _Example, may_repeat: bool) -> SentModel:
        if self._is_text:
            return self._exports.send(
                model, short_example(example.arguments), [1], self._keep_eval, may_repeat
            )
        # Without a window, the model gets each case at its own size.
        axes = (2, 3, 4) if example.are_cases and "window" not in self._options else ()
        return self._exports.send(model, example.arguments, axes, self._keep_eval, may_repeat)

    def _example(self, model: nn.Module, rows: RowSet, is_grey: bool) -> _Example:
        like = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))
        paths = [x for x in rows.inputs if isinstance(x, Path)]
        reply = {"has_images": False, "are_cases": asks_for_cases(self._options)}
        blocks: list[Block] = []
        if paths:
            flags = [f"--input=x{number}={path}" for number, path in enumerate(paths)]
            flags += [f"--labels={rows.labels}"] if isinstance(rows.labels, Path) else []
            flags += [
                flag
                for name in _READING
                if name in self._options
                for flag in flags_for(name, self._options[name])
            ]
            reply, blocks = self._ranks.request(
                {"do": "read", "arguments": ["run", *flags], "is_grey": is_grey}
            )

        def first_rows(column: Any) -> torch.Tensor:
            tensor = blocks.pop(0).tensor() if isinstance(column, Path) else column.example()
            if "window" in self._options and not isinstance(column, Path):
                tensor = window_like(tensor, self._options["window"])
            is_scaled = "input_scale" in self._options and column is rows.inputs[0]
            is_table = isinstance(column, ArrayColumn) and column.is_table
            takes_ids = any(
                isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules()
            )
            is_float = tensor.is_floating_point() or is_scaled or (is_table and not takes_ids)
            return tensor.to(like) if is_float else tensor.to(like.device)

        arguments = pytree.tree_map(
            lambda leaf: first_rows(leaf) if isinstance(leaf, Column) else leaf, rows.arguments
        )
        is_named = all(isinstance(key, str) for key in arguments)
        return _Example(
            arguments if is_named else tuple(arguments.values()),
            reply["has_images"],
            reply["are_cases"],
        )

    def _answer(self, wire: Wire, fields: dict[str, Any], blocks: list[Block]) -> None:
        if "say" in fields:
            print(fields["say"], end="", file=sys.stderr, flush=True)
        elif "file" in fields:
            path = self._folder.joinpath(
                *(part for part in fields["file"].split("/") if part != "..")
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(blocks[0].content)
        elif fields["ask"] == "archive":
            wire.send({}, [self._sent[fields["model"]].archive.content])
        elif fields["ask"] == "weights":
            weights = self._sent[fields["model"]].weights_to_send()
            wire.send({"names": list(weights)}, list(map(Block.of, weights.values())))
        else:
            self._answer_for(
                self._columns[fields["source"]],
                wire,
                fields["ask"],
                np.frombuffer(blocks[0].content, np.int64),
            )

    def _answer_for(self, column: Any, wire: Wire, question: str, ids: Any) -> None:
        """The user's own errors wait until the job has stopped in good order."""
        fields: dict[str, Any] = {}
        blocks = []
        with self._noting_errors():
            if self._error is None and question == "rows":
                blocks.append(column.rows(ids))
            elif question == "names":
                fields["names"] = column.names(ids)
            elif question == "space":
                fields, blocks = column.stream.space()
            elif question == "order":
                column.stream.expect(ids)
        wire.send(fields if self._error is None else {"error": repr(self._error)}, blocks)
        blocks.clear()
        if (
            question == "rows"
            and isinstance(column, StreamColumn)
            and column.is_last
            and self._error is None
        ):
            with self._noting_errors():
                column.stream.load_ahead(len(ids))

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error
