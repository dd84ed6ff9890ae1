"""Loads a Dataset's rows, each with random draws that depend on the seed and the row alone."""

import contextlib
import os
import random
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dropcast._generators import set_state, state_of

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GLOBAL = (torch.default_generator, random, np.random)
# A longer list holds rows, not transforms.
_MOST_ITEMS = 200


def find_generators(dataset: Any) -> list[Any]:
    """The global ones, and those that the dataset, its transforms or their files hold."""
    found, seen, waiting = list(_GLOBAL), set(map(id, _GLOBAL)), [dataset]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(
            value, types.ModuleType | torch.Tensor | random.SystemRandom
        ):
            continue
        seen.add(id(value))
        if isinstance(value, _KINDS):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            waiting += items if len(items) <= _MOST_ITEMS else ()
        elif isinstance(value, types.FunctionType):
            names = (value.__globals__.get(name) for name in value.__code__.co_names)
            waiting += [
                x
                for x in names
                if isinstance(x, _KINDS) or value.__module__ == getattr(x, "__module__", "")
            ]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):
                    waiting.append(cell.cell_contents)
        elif hasattr(value, "__dict__") and not isinstance(value, type):
            waiting += vars(value).values()
            for kind in type(value).__mro__:
                waiting += [
                    x
                    for name, x in vars(kind).items()
                    if isinstance(x, _KINDS) or name in ("__getitem__", "__call__")
                ]
    return found


@contextlib.contextmanager
def preserving(dataset: Any) -> Iterator[None]:
    states = [(generator, state_of(generator)) for generator in find_generators(dataset)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def _seeder(generator: Any, seed: int, number: int) -> Callable[[int], object]:
    """Seeds the generator for a row. Some take only 32 bits, in which no two rows are alike."""
    first = zlib.crc32(f"{seed} {number}".encode())
    if isinstance(generator, np.random.Generator):
        source = generator.bit_generator
        return lambda row: setattr(source, "state", type(source)([first, row]).state)
    set_seed = generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed
    return lambda row: set_seed((first + row * 0x9E3779B1) & 0xFFFFFFFF)


def _mark(generator: Any) -> Any:
    """What changes with each draw, in a form that compares quickly."""
    state = state_of(generator)
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    if isinstance(state, tuple) and isinstance(state[1], np.ndarray):
        return state[1][:2].tobytes(), *state[2:]
    return state if isinstance(state, tuple) else repr(state)


class SeededRows(torch.utils.data.Dataset[Any]):
    """Indexed by a list of rows, it gives their batch.

    Seeding takes longer than many a row, so only the generators that have been seen to draw are
    seeded. If another one draws, the batch is loaded again.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset, self._collate, self._seed = dataset, collate, seed
        self._process = 0
        # The seeders of those that have drawn, and the others with theirs.
        self._drawing: list[Callable[[int], object]] = []
        self._idle: list[tuple[Any, Callable[[int], object]]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": 0, "_drawing": [], "_idle": []}

    def __getitem__(self, rows: Sequence[int]) -> Any:
        if self._process != os.getpid():
            return self._load_first(rows)
        n_drawing = len(self._drawing)
        batch = self._watched(self._load, rows)
        return batch if len(self._drawing) == n_drawing else self[rows]

    def _watched(self, load: Callable[[Any], Any], given: Any) -> Any:
        marks = [_mark(generator) for generator, _ in self._idle]
        result = load(given)
        for entry, mark in zip(list(self._idle), marks, strict=True):
            if _mark(entry[0]) != mark:
                self._idle.remove(entry)
                self._drawing.append(entry[1])
        return result

    def _load(self, rows: Sequence[int]) -> Any:
        if not self._drawing and getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(list(rows)))
        items = []
        for row in rows:
            for seed in self._drawing:
                seed(row)
            items.append(self.dataset[row])
        return self._collate(items)

    def _load_first(self, rows: Sequence[int]) -> Any:
        """With all generators seeded, so that no row need be loaded twice."""
        self._process, self._drawing, items = os.getpid(), [], []
        generators = enumerate(find_generators(self.dataset))
        self._idle = [(each, _seeder(each, self._seed, number)) for number, each in generators]
        seeders = [seed for _, seed in self._idle]
        for row in rows:
            for seed in seeders:
                seed(row)
            items.append(self._watched(self.dataset.__getitem__, row))
        return self._watched(self._collate, items)
