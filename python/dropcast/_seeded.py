"""Loads a Dataset's rows, each with random draws that depend on the seed and the row alone."""

import contextlib
import hashlib
import os
import random
import types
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


def _seed(generator: Any, *words: int) -> None:
    number = int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest(), "little")
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.seed(
            number
            if generator is random or isinstance(generator, random.Random)
            else number % 2**32
        )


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
        self._generators: list[Any] = []
        self._drawing: set[int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": 0, "_generators": []}

    def __getitem__(self, rows: Sequence[int]) -> Any:
        if self._process != os.getpid():
            self._process, self._generators, self._drawing = (
                os.getpid(),
                find_generators(self.dataset),
                None,
            )
        if self._drawing is None:
            return self._load_first(rows)
        idle = [number for number in range(len(self._generators)) if number not in self._drawing]
        marks = [_mark(self._generators[number]) for number in idle]
        batch = self._load(rows)
        drawn = {
            number
            for number, mark in zip(idle, marks, strict=True)
            if _mark(self._generators[number]) != mark
        }
        self._drawing |= drawn
        return self[rows] if drawn else batch

    def _reseed(self, numbers: Any, *words: int) -> None:
        for number in numbers:
            _seed(self._generators[number], self._seed, number, *words)

    def _load(self, rows: Sequence[int]) -> Any:
        if not self._drawing and getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(list(rows)))
        if not self._drawing:
            return self._collate([self.dataset[row] for row in rows])
        items = []
        for row in rows:
            self._reseed(self._drawing, row)
            items.append(self.dataset[row])
        self._reseed(self._drawing, rows[0], 1)
        return self._collate(items)

    def _load_first(self, rows: Sequence[int]) -> Any:
        """With all generators seeded, to see which of them draw."""
        self._drawing, numbers = set(), range(len(self._generators))

        def watched(load: Callable[[Any], Any], given: Any, *words: int) -> Any:
            self._reseed(numbers, *words)
            marks = list(map(_mark, self._generators))
            result = load(given)
            self._drawing = {
                *(self._drawing or ()),
                *(n for n in numbers if _mark(self._generators[n]) != marks[n]),
            }
            return result

        return watched(
            self._collate, [watched(self.dataset.__getitem__, row, row) for row in rows], rows[0], 1
        )
