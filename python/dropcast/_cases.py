"""Volumes and images that each have their own size, as the job reads them from this process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dropcast._loaders import Batches
from dropcast._results import Array
from dropcast._wire import Block


class CaseStream:
    """As `Stream`, for batches of one row. It holds only the last."""

    is_indexed = True

    def __init__(self, batches: Batches, split: Callable[[Any], Sequence[Any]]) -> None:
        self._batches, self._split = batches, split
        self.n_rows = len(batches.dataset)
        self._order = np.arange(self.n_rows) if batches.order is None else batches.order
        if len(self._order) == 0:
            raise ValueError("data has no cases")
        self._coming: Iterator[tuple[int, Any]] = iter(())
        self._row = -1
        self._load(int(self._order[0]))
        self.layouts = [(block.dtype, block.shape[1:]) for block in self._blocks]
        self.has_affine = self._affine is not None

    def expect(self, ids: Array) -> None:
        if not np.array_equal(ids, self._order):
            self._order, self._coming = ids, iter(())

    def example(self, column: int) -> torch.Tensor:
        return self._blocks[column].tensor()

    def rows(self, column: int, ids: Array) -> Block:
        self._load(int(ids[0]))
        return self._blocks[column]

    def space(self) -> tuple[dict[str, Any], list[Block]]:
        """Of the row last read."""
        if self._affine is None:
            raise ValueError(f"the case {self._row} has no affine, and the first has one")
        affine = torch.as_tensor(self._affine).double().reshape(4, 4)
        return {"shape": self._blocks[0].shape[2:]}, [Block.of(affine)]

    def load_ahead(self, n_rows: int) -> None:
        """The job itself reads a case ahead."""

    def close(self) -> None:
        self._coming = iter(())  # Which ends a DataLoader's workers.

    def _load(self, row: int) -> None:
        if row == self._row:
            return
        self._row, batch = next(self._coming, (-1, None))
        if self._row != row:
            rest = self._order[np.flatnonzero(self._order == row)[0] :]
            self._coming = zip(rest.tolist(), self._batches.start(rest), strict=True)
            self._row, batch = next(self._coming)
        columns = self._split(batch)
        if any(len(column) != 1 for column in columns):
            raise ValueError("the collate_fn must make a batch of one row from one case")
        self._blocks = list(map(Block.of, columns))
        # MONAI's tensors have one.
        self._affine = getattr(columns[0], "affine", None) if columns[0].ndim == 5 else None


def window_like(rows: torch.Tensor, window: Any) -> torch.Tensor:
    """The middle of the first row, at the size of `window`, as an example for the model."""
    sizes = (
        np.array(window.split(",") if isinstance(window, str) else window, int).reshape(-1).tolist()
    )
    sizes *= rows.dim() - 2 if len(sizes) == 1 else 1
    if len(sizes) > rows.dim() - 2:
        raise ValueError(
            f"a case has the shape {list(rows.shape[1:])}, and the window has {len(sizes)} axes. "
            "Does the case lack an axis for its channels?"
        )
    for axis, size in enumerate(sizes, 2):
        places = torch.arange(size) + (rows.shape[axis] - size) // 2
        rows = rows[:1].index_select(axis, places % rows.shape[axis])
    while rows.dim() > len(sizes) + 2:
        rows = rows[..., rows.shape[-1] // 2]
    return rows.contiguous()
