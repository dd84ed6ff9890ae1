"""The arrays that the job reads from this process."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dropcast._cases import CaseStream
from dropcast._loaders import RAGGED_REMEDY, Batches
from dropcast._results import Array
from dropcast._wire import Block


class ArrayColumn:
    """For a tensor, or anything with a shape and a dtype that slices as NumPy's arrays do."""

    def __init__(
        self, values: Any, name: str, *, is_table: bool = False, row_names: Any = None
    ) -> None:
        if not isinstance(values, torch.Tensor) and not isinstance(
            getattr(values, "dtype", None), np.dtype
        ):
            values = np.asarray(values)
        if hasattr(values, "iloc"):
            values = values.to_numpy()
        if len(values.shape) == 0 or 0 in values.shape:
            raise ValueError(f"{name} has no rows: its shape is {list(values.shape)}")
        if not isinstance(values, torch.Tensor) and values.dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {values.dtype}, not plain numbers")
        self.values, self.is_table, self._row_names = values, is_table, row_names

    def describe(self, is_hashed: bool) -> dict[str, Any]:
        dtype = self.rows(np.arange(1)).dtype
        shape, header = tuple(map(int, self.values.shape)), io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        return {
            "shape": shape,
            "dtype": dtype,
            "npy_header": list(header.getvalue()),
            "is_table": self.is_table,
            "has_names": self._row_names is not None,
        }

    def example(self) -> torch.Tensor:
        return self.rows(np.arange(min(2, self.values.shape[0]))).tensor()

    def rows(self, ids: Array) -> Block:
        if _is_run(ids):
            rows = self.values[int(ids[0]) : int(ids[-1]) + 1]
        elif isinstance(self.values, torch.Tensor | np.ndarray):
            rows = self.values[ids]
        else:
            rows = np.stack([self.values[int(row)] for row in ids])
        if isinstance(rows, torch.Tensor):
            return Block.of(rows.float() if rows.dtype == torch.bfloat16 else rows)
        return Block.of(np.asarray(rows))

    def names(self, ids: Array) -> list[str]:
        return list(map(str, self._row_names[ids]))


def _is_run(numbers: Array) -> bool:
    return bool(numbers[-1] - numbers[0] == len(numbers) - 1 and (np.diff(numbers) == 1).all())


class Stream:
    """Holds only the rows from the last that were asked for to those that come next."""

    def __init__(self, batches: Batches, split: Callable[[Any], Sequence[Any]], name: str) -> None:
        """`split` gives a batch's columns."""
        self._batches, self._split, self._name = batches, split, name
        self.is_indexed = batches.dataset is not None
        self.n_rows = len(batches.dataset) if self.is_indexed else -1
        self.layouts: list[tuple[str, tuple[int, ...]]] = []  # The dtype and a row's shape.
        self._iterator: Iterator[Any] | None = None
        self._window: list[bytearray] = []
        self._first = self._end = 0  # The positions of the window's rows.
        self._order = self._positions = np.empty(0, np.int64)
        if self.is_indexed:
            self.expect(np.arange(self.n_rows) if batches.order is None else batches.order)
        else:
            self._restart(0)
        self.load_up_to(2)
        if self._end == 0:
            raise ValueError(
                f"{name} has no rows" + ". It may have been used up" * (not batches.can_restart)
            )

    def expect(self, ids: Array) -> None:
        """The rows that will be asked for, in that order."""
        if not self.is_indexed or np.array_equal(ids, self._order):
            return
        self._order, self._positions = ids, np.full(self.n_rows, -2)
        self._positions[ids] = np.arange(len(ids))
        self._restart(0)

    def example(self, column: int) -> torch.Tensor:
        return self._block(column, min(2, self._end)).tensor()

    def rows(self, column: int, ids: Array) -> Block:
        """Fewer than asked for, if an iterable without a length ends."""
        positions = self._positions[ids] if self.is_indexed else ids
        if positions[0] < 0 or not _is_run(positions):
            self.expect(ids)
            positions = np.arange(len(ids))
        first = int(positions[0])
        if first < self._first or (first > self._end and self.is_indexed):
            self._restart(first)
        self.load_up_to(first + len(ids))
        n_dropped = min(first, self._end) - self._first
        for number, content in enumerate(self._window):
            del content[: n_dropped * self._row_bytes(number)]
        self._first += n_dropped
        return self._block(column, min(len(ids), self._end - self._first))

    def load_up_to(self, end: int) -> None:
        # An iterable that is to have a length must be seen to end there.
        end += end >= self.n_rows and not self.is_indexed and self.n_rows >= 0
        while self._end < end and self._iterator is not None:
            try:
                batch = next(self._iterator)
            except StopIteration:
                self._iterator = None
                self._check_length()
            else:
                self._add([Block.of(values) for values in self._split(batch)])

    def load_ahead(self, n_rows: int) -> None:
        """While the job works on the `n_rows` that it has last asked for."""
        self.load_up_to(self._first + 2 * n_rows)

    def close(self) -> None:
        self._iterator = None  # Which ends a DataLoader's workers.

    def _row_bytes(self, column: int) -> int:
        dtype, shape = self.layouts[column]
        return math.prod(shape) * int(getattr(torch, dtype).itemsize)

    def _block(self, column: int, n_rows: int) -> Block:
        dtype, shape = self.layouts[column]
        return Block(
            dtype,
            (n_rows, *shape),
            memoryview(self._window[column])[: n_rows * self._row_bytes(column)],
        )

    def _restart(self, position: int) -> None:
        if not self._batches.can_restart and self._end > 0:
            raise ValueError(
                f"the job must read {self._name} again, and an iterator can be read only once. "
                "Give a Dataset, a DataLoader or a list"
            )
        self._first = self._end = position - position % self._batches.unit if self.is_indexed else 0
        self._window = [bytearray() for _ in self.layouts]
        self._iterator = iter(
            self._batches.start(self._order[self._first :] if self.is_indexed else None)
        )

    def _add(self, blocks: list[Block]) -> None:
        layouts = [(block.dtype, block.shape[1:]) for block in blocks]
        if len({block.shape[:1] for block in blocks}) != 1:
            raise ValueError(
                f"a batch of {self._name} has the shapes "
                f"{[list(block.shape) for block in blocks]}. "
                "All must have the rows along axis 0"
            )
        if not self.layouts:
            self.layouts, self._window = layouts, [bytearray() for _ in layouts]
        if layouts != self.layouts:
            row = self._order[self._end] if self.is_indexed else self._end
            raise ValueError(
                f"from row {row} on, {self._name} has rows of {layouts}, and before that of "
                f"{self.layouts}. {RAGGED_REMEDY}"
            )
        for content, block in zip(self._window, blocks, strict=True):
            content.extend(block.content)
        self._end += blocks[0].shape[0]
        self._check_length()

    def _check_length(self) -> None:
        n_expected = len(self._order) if self.is_indexed else self.n_rows
        has_ended = self._iterator is None
        if n_expected >= 0 and (self._end > n_expected or (has_ended and self._end < n_expected)):
            reason = (
                "its collate_fn must keep each row"
                if self.is_indexed
                else "its labels have so many"
            )
            raise ValueError(
                f"{self._name} gives {'only ' if has_ended else 'at least '}{self._end} rows, not "
                f"{n_expected}: {reason}"
            )
        # A collate_fn that drops a row would shift all later ones.
        if self.is_indexed and self._end < n_expected and self._end % self._batches.unit:
            raise ValueError(
                f"a batch of {self._name} lacks a row: its collate_fn must keep each row"
            )


class StreamColumn:
    def __init__(self, stream: Stream | CaseStream, number: int) -> None:
        self.stream, self._number = stream, number
        self.is_last = number + 1 == len(stream.layouts)

    def describe(self, is_hashed: bool) -> dict[str, Any]:
        dtype, shape = self.stream.layouts[self._number]
        return {
            "shape": (self.stream.n_rows, *shape),
            "dtype": dtype,
            "is_stream": True,
            "has_affine": self._number == 0 and getattr(self.stream, "has_affine", False),
            "can_go_back": self.stream.is_indexed,
            "is_hashed": is_hashed and self.stream.n_rows >= 0,
        }

    def example(self) -> torch.Tensor:
        return self.stream.example(self._number)

    def rows(self, ids: Array) -> Block:
        return self.stream.rows(self._number, ids)
