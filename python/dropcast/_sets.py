"""What the user gives as data, as a call of the model on columns, paths and constants."""

import collections
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dropcast._binding import Arguments, Binder
from dropcast._cases import CaseStream
from dropcast._columns import ArrayColumn, Stream, StreamColumn
from dropcast._loaders import Batches, RaggedError, Unusable, batches_of, cases_of

Column = ArrayColumn | StreamColumn | Path


@dataclass
class RowSet:
    arguments: Arguments  # The leaves that are no `Column` are constants.
    labels: Column | None = None
    stream: Stream | CaseStream | None = None
    batches: Batches | None = None
    class_names: Sequence[Any] = field(default_factory=list)  # That the data bring.

    @property
    def inputs(self) -> list[Column]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Column)]


def _is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def is_loaded(data: Any) -> bool:
    """Whether it gives items or batches, unlike arrays, tables and paths."""
    if isinstance(data, list):
        leaves = pytree.tree_leaves(data[:1])
        return any(len(getattr(leaf, "shape", ())) > 0 for leaf in leaves) or bool(
            data and isinstance(data[0], Mapping)
        )
    if isinstance(data, torch.utils.data.Dataset) or hasattr(data, "__getitems__"):
        return True
    if isinstance(data, str | os.PathLike | tuple | Mapping | range) or hasattr(data, "__array__"):
        return False
    return hasattr(data, "__iter__") or hasattr(data, "__getitem__")


def asks_for_cases(options: Mapping[str, Any]) -> bool:
    return bool(options.get("cases")) or "window" in options


def class_names_in(options: Mapping[str, Any]) -> list[str]:
    names = options.get("class_names", ())
    if isinstance(names, str | os.PathLike):
        names = filter(None, map(str.strip, Path(names).read_text("utf-8-sig").splitlines()))
    return list(map(str, names))


def _class_numbers(labels: Any, class_names: Sequence[str]) -> Any:
    if isinstance(labels, torch.Tensor) or (values := np.asarray(labels)).dtype.kind not in "OUST":
        return labels
    numbers_by_name = {name: number for number, name in enumerate(class_names)}
    counts = collections.Counter(class_names)
    names, places = np.unique(values.astype(str), return_inverse=True)
    for name in names:
        if name not in numbers_by_name:
            raise ValueError(
                f"the labels hold {str(name)!r}, which is no number. Give class_names with each "
                "such name, in the order of the model's outputs"
            )
        if counts[name] > 1:
            raise ValueError(
                f"the labels hold {str(name)!r}, which names several classes. Give their numbers"
            )
    return np.array([numbers_by_name[name] for name in names])[places].reshape(values.shape)


def _table(frame: Any, name: str, row_names: Any = None) -> ArrayColumn:
    for column, dtype in frame.dtypes.items():
        if dtype.kind not in "biuf":
            raise ValueError(
                f"the column {column!r} of {name} holds {dtype}, not numbers. Drop it, or name it "
                "as labels or id_column"
            )
    is_whole = all(dtype.kind != "f" for dtype in frame.dtypes) and not frame.isna().any(axis=None)
    is_single = all(dtype == np.float32 for dtype in frame.dtypes)
    values = (
        frame.to_numpy(np.int64)
        if is_whole
        else frame.to_numpy(np.float32 if is_single else np.float64, na_value=np.nan)
    )
    return ArrayColumn(values, name, is_table=True, row_names=row_names)


def column_of(values: Any, name: str) -> Column:
    if isinstance(values, str | os.PathLike):
        return Path(os.path.abspath(values))
    return _table(values, name) if _is_frame(values) else ArrayColumn(values, name)


class SetReader:
    """Reads the sets of one job, the main one first."""

    def __init__(self, binder: Binder, options: Mapping[str, Any], takes_constants: bool) -> None:
        self._binder, self._options, self._takes_constants = binder, options, takes_constants
        self._label_key: Any = None
        self._class_names = class_names_in(options)

    def read(self, data: Any, labels: Any, name: str, wants_labels: bool) -> RowSet:
        """`labels` are data of their own, or say where in `data` they are, or are None."""
        if _is_frame(data):
            return self._read_frame(data, labels, name, wants_labels)
        is_key = isinstance(labels, int) or (
            isinstance(labels, str)
            and is_loaded(data)
            and not os.path.exists(labels.partition(":")[0])
        )
        key, apart = (labels, None) if is_key else (None, labels)
        if is_loaded(data):
            if is_key or self._label_key is None:
                self._label_key = key if isinstance(key, str) else None
            return self._read_loaded(data, key, apart, name, wants_labels)
        arguments, found = self._binder.bind(
            data if isinstance(data, tuple | Mapping) else (data,), key, is_explicit=True
        )
        columns = {
            key: self._argument(key, value, name, number == 0)
            for number, (key, value) in enumerate(arguments.items())
        }
        return RowSet(columns, self._labels(found if apart is None and wants_labels else apart))

    def _labels(self, labels: Any) -> Column | None:
        if labels is None:
            return None
        is_ready = isinstance(labels, str | os.PathLike) or _is_frame(labels)
        return column_of(
            labels if is_ready else _class_numbers(labels, self._class_names), "labels"
        )

    def _argument(self, key: Any, value: Any, name: str, is_first: bool) -> Any:
        is_constant = value is None or isinstance(value, numbers.Number)
        if isinstance(value, str) and self._takes_constants:
            parameter = self._binder.parameters.get(key)
            is_constant = (parameter is not None and parameter.takes_text) or not (
                is_first or {".", "/"} & set(value)
            )
        if is_constant:
            return value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Mapping):
            return {
                inner: self._argument(inner, item, name, False) for inner, item in value.items()
            }
        if isinstance(value, tuple):
            return tuple(self._argument(None, item, name, False) for item in value)
        return column_of(value, name if key is None else f"{name} {key}")

    def _read_frame(self, frame: Any, labels: Any, name: str, wants_labels: bool) -> RowSet:
        if labels is None:
            labels = self._label_key if self._label_key is not None else "labels"
            labels = (
                labels
                if set(labels if isinstance(labels, list) else [labels]) <= set(frame.columns)
                else None
            )
        names = labels if isinstance(labels, list) else [labels]
        taken = []
        if len(names) < frame.shape[1] and all(
            isinstance(x, str) and x in frame.columns for x in names
        ):
            taken, self._label_key = names, labels
            labels = frame[labels] if wants_labels else None
        elif isinstance(labels, str) and not os.path.exists(labels.partition(":")[0]):
            raise ValueError(f"labels={labels!r} is no file, and no column of the DataFrame")
        index, id_column = frame.index, self._options.get("id_column")
        row_names = None if np.array_equal(index, np.arange(len(frame))) else index.to_numpy()
        if id_column is not None and (id_column in frame.columns or name == "data"):
            row_names, taken = frame[id_column].to_numpy(), [*taken, id_column]
        return RowSet(
            {None: _table(frame.drop(columns=taken), name, row_names)}, self._labels(labels)
        )

    def _read_loaded(
        self, data: Any, key: Any, apart: Any, name: str, wants_labels: bool
    ) -> RowSet:
        are_cases = asks_for_cases(self._options)
        batches = (cases_of if are_cases else batches_of)(
            data, int(self._options.get("seed", 0)), self._options.get("workers", 0)
        )
        splitter = _Splitter(
            self._binder,
            name,
            key,
            self._label_key,
            self._class_names,
            wants_labels and apart is None,
        )
        stream = CaseStream(batches, splitter) if are_cases else Stream(batches, splitter, name)
        columns = (StreamColumn(stream, number) for number in range(len(stream.layouts)))
        arguments = pytree.tree_map(
            lambda leaf: next(columns) if leaf is _ROWS else leaf, splitter.call
        )
        labels = next(columns, None) or self._labels(apart)
        if isinstance(labels, ArrayColumn) and not stream.is_indexed:
            stream.n_rows = labels.values.shape[0]
        classes = getattr(batches.dataset, "classes", [])
        return RowSet(
            arguments, labels, stream, batches, classes if isinstance(classes, list) else []
        )


_ROWS = object()


@dataclass
class _Splitter:
    """From a batch to its columns: the inputs, and then any labels."""

    binder: Binder
    name: str
    key: Any
    main_key: Any  # Of the main set's labels, which another set may have too.
    class_names: Sequence[str]
    wants_labels: bool
    call: Any = None  # The first batch's, with `_ROWS` for each column.

    def __call__(self, batch: Any) -> list[Any]:
        has_main_key = self.key is None and isinstance(batch, Mapping) and self.main_key in batch
        arguments, labels = self.binder.bind(batch, self.main_key if has_main_key else self.key)
        columns: list[Any] = []
        call = {key: self._take(value, key, columns) for key, value in arguments.items()}
        if self.call is None:
            self.call = call
        if call != self.call or not columns:
            raise ValueError(
                f"the batches of {self.name} must hold tensors, and an argument that is no tensor "
                "must be the same in all of them"
            )
        if isinstance(labels, Unusable) and self.wants_labels:
            raise ValueError(f"the label of {self.name} {labels.why}")
        if labels is not None and self.wants_labels:
            labels = _class_numbers(labels, self.class_names)
            columns.append(labels if isinstance(labels, torch.Tensor) else np.asarray(labels))
        return columns

    def _take(self, value: Any, key: Any, columns: list[Any]) -> Any:
        if len(getattr(value, "shape", ())) > 0:
            columns.append(value if isinstance(value, torch.Tensor) else np.asarray(value))
            return _ROWS
        what = f"the input {'' if key is None else f'{key} '}of {self.name}"
        if isinstance(value, Unusable):
            raise (RaggedError if value.is_ragged else ValueError)(f"{what} {value.why}")
        if isinstance(value, Mapping):
            return {inner: self._take(item, inner, columns) for inner, item in value.items()}
        if not isinstance(value, tuple | list):
            return value.item() if hasattr(value, "item") else value
        if not all(item is None or isinstance(item, str) for item in value):
            return tuple(self._take(item, key, columns) for item in value)
        if len(set(value)) != 1:
            raise ValueError(
                f"{what} is text that differs between rows. Have the Dataset make numbers of it"
            )
        return value[0]
