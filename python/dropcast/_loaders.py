"""A Dataset, a DataLoader or another iterable, as batches in the order of its rows."""

import copy
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate

from dropcast._results import Array
from dropcast._seeded import SeededRows, preserving

_BATCH_BYTES = 1 << 20
RAGGED_REMEDY = (
    "Pad or resize all rows to one shape, or for a segmentation give window or cases=True"
)


@dataclass
class Batches:
    """`start(rows)` gives the batches of those rows, or for None of all that an iterable has."""

    start: Callable[[Any], Iterable[Any]]
    dataset: Any = None  # None for an iterable.
    order: Array | None = None  # The rows that a sampler takes, unless that is all.
    unit: int = 1  # A batch must start at a multiple of this many rows.
    can_restart: bool = True


@dataclass
class Unusable:
    """In a batch, in place of values that can't be stacked. It does no harm unless it is needed."""

    why: str
    is_ragged: bool = False


class RaggedError(ValueError):
    """The rows differ in shape."""


def collate(items: list[Any]) -> Any:
    """As PyTorch's, but a list of numbers is a row, and None and text are left alone."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items]) for key in first}
    if first is None or isinstance(first, str):
        return items
    try:
        if isinstance(first, list) and first and isinstance(first[0], numbers.Number | list):
            return np.array(items)
        if isinstance(first, tuple | list):
            return tuple(collate(list(part)) for part in zip(*items, strict=True))
        return default_collate(items)
    except TypeError:
        return Unusable(f"holds a {type(first).__name__}. Have the Dataset make a tensor of it")
    except (RuntimeError, ValueError):
        return Unusable(f"differs in shape between rows. {RAGGED_REMEDY}", is_ragged=True)


def batches_of(data: Any, seed: int, n_workers: int) -> Batches:
    if isinstance(data, DataLoader):
        return _of_loader(data, seed)
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if is_indexed and not isinstance(data, list | IterableDataset):
        if n_workers and _tensors_of(data) is None:
            return _of_loader(DataLoader(data, 16, num_workers=n_workers), seed)
        return Batches(functools.partial(_load_here, data, seed), data)
    if isinstance(data, IterableDataset):
        data = DataLoader(data, 16, collate_fn=collate)
    return Batches(lambda _: data, can_restart=not isinstance(data, Iterator))


def cases_of(data: Any, seed: int, n_workers: int) -> Batches:
    """Each batch is one item."""
    order, join = None, collate
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        order, n_workers = _sampled_rows(data, seed), data.num_workers
        is_usual = data.collate_fn is default_collate or data.batch_sampler is None
        data, join = data.dataset, collate if is_usual else data.collate_fn
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        raise ValueError("cases must have an index. Give a Dataset or a list, and not an iterable")
    batches = _of_loader(DataLoader(data, 1, num_workers=n_workers, collate_fn=join), seed)
    batches.order = order
    return batches


def _tensors_of(dataset: Any) -> Callable[[Any], Any] | None:
    """For a dataset that only indexes tensors: a function that takes many rows at once."""
    if type(dataset) is torch_data.TensorDataset:
        return lambda rows: dataset[torch.as_tensor(rows)]
    if type(dataset) is torch_data.Subset and (inner := _tensors_of(dataset.dataset)):
        indices = np.asarray(dataset.indices)
        return lambda rows: inner(indices[rows])
    return None


def _load_here(dataset: Any, seed: int, rows: Array) -> Iterator[Any]:
    """The batches grow while they are small."""
    at_once = _tensors_of(dataset)
    seeded = SeededRows(dataset, collate, seed)
    done, size = 0, 2
    while done < len(rows):
        some = rows[done : done + size]
        batch = at_once(some) if at_once else seeded[some.tolist()]
        done += size
        n_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in torch.utils._pytree.tree_leaves(batch))
        size = int(np.clip(_BATCH_BYTES * size // (n_bytes + 1), 1, 1 << 16 if at_once else 128))
        yield batch


def _sampled_rows(loader: DataLoader[Any], seed: int) -> Array | None:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler).__iter__ is torch_data.BatchSampler.__iter__:
        sampler = sampler.sampler
    if type(sampler) is torch_data.WeightedRandomSampler and len(sampler) >= len(sampler.weights):
        rows = np.flatnonzero(sampler.weights.numpy(force=True))
    elif type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler) and len(
        sampler
    ) >= len(sampler.data_source):
        rows = np.arange(len(sampler.data_source))
    else:
        if getattr(sampler, "drop_last", False) and sampler is loader.batch_sampler:
            sampler = copy.copy(sampler)
            sampler.drop_last = False
        with preserving(sampler):
            torch.default_generator.manual_seed(seed)
            drawn = list(sampler)
        is_batched = bool(drawn) and np.ndim(drawn[0]) > 0
        rows = np.concatenate(drawn) if is_batched else np.array(drawn)
    if len(rows) == 0 or rows.dtype.kind not in "iu":
        raise ValueError("the DataLoader's sampler must give the indices of rows, and at least one")
    n_rows = len(loader.dataset)  # type: ignore[arg-type]
    rows = np.unique(np.where(rows < 0, rows + n_rows, rows)).astype(np.int64)
    return None if np.array_equal(rows, np.arange(n_rows)) else rows


def _start_worker(then: Callable[[int], None] | None, number: int) -> None:
    """A worker's own code expects to find the user's dataset."""
    worker: Any = torch_data.get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)
    if then is not None:
        then(number)


def _unchanged(batch: Any) -> Any:
    return batch


def _like(loader: DataLoader[Any], dataset: Any, **changes: Any) -> DataLoader[Any]:
    names = (
        "num_workers",
        "collate_fn",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "prefetch_factor",
    )
    return DataLoader(dataset, **{name: getattr(loader, name) for name in names} | changes)


def _of_unbatched(loader: DataLoader[Any]) -> Batches:
    """For batch_size=None, where the Dataset makes the batches."""
    keys = list(loader.sampler)
    if np.ndim(keys[0]) == 0:
        keys = sorted(set(keys))
        return Batches(lambda _: _like(loader, loader.dataset, batch_size=None, sampler=keys))
    size = len(keys[0])

    def start(rows: Array) -> Iterable[Any]:
        lists = (rows[first : first + size].tolist() for first in range(0, len(rows), size))
        return _like(loader, loader.dataset, batch_size=None, sampler=lists)

    return Batches(start, loader.dataset, _sampled_rows(loader, 0), size)


def _of_loader(loader: DataLoader[Any], seed: int) -> Batches:
    dataset = loader.dataset
    if type(loader).__iter__ is not DataLoader.__iter__:
        if loader.drop_last or isinstance(loader.sampler, torch_data.RandomSampler):
            raise ValueError(
                f"a {type(loader).__name__} iterates in a way of its own, so its rows can't be "
                "put in order. Make it without shuffle and drop_last, or give its dataset"
            )
        return Batches(lambda _: loader)
    if isinstance(dataset, IterableDataset):
        return Batches(lambda _: _like(loader, dataset, batch_size=loader.batch_size))
    if loader.batch_sampler is None:
        return _of_unbatched(loader)
    order, is_usual = _sampled_rows(loader, seed), loader.collate_fn is default_collate
    if is_usual and (loader.num_workers == 0 or _tensors_of(dataset)):
        return Batches(functools.partial(_load_here, dataset, seed), dataset, order)
    size: int = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 16
    seeded = SeededRows(dataset, collate if is_usual else loader.collate_fn, seed)

    def start(rows: Array) -> Iterable[Any]:
        lists = (rows[first : first + size].tolist() for first in range(0, len(rows), size))
        if loader.num_workers == 0:
            return map(seeded.__getitem__, lists)
        begin = functools.partial(_start_worker, loader.worker_init_fn)
        return _like(
            loader,
            seeded,
            batch_size=None,
            sampler=lists,
            collate_fn=_unchanged,
            worker_init_fn=begin,
        )

    return Batches(start, dataset, order, size)
