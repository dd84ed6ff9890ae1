"""The random generators that a model can reach."""

import contextlib
import os
import pickle
import random
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from dropcast._twin import attributes

_KINDS = (random.Random, np.random.Generator, np.random.RandomState)


class ForeignGenerators:
    """Python's and NumPy's own, those that a module or its file holds, and new ones."""

    def __init__(self, model: nn.Module) -> None:
        self._n_fresh_seeds = 0
        files = {}
        values: list[Any] = []
        for module in model.modules():
            own = [value for _, value in attributes(module)]
            values += own
            for function in (module.forward, *own):
                if isinstance(names := getattr(function, "__globals__", None), dict):
                    files[id(names)] = names
        values += [value for names in files.values() for value in names.values()]
        found = [v for v in values if issubclass(type(v), _KINDS)]
        self._generators = [
            random,
            np.random,
            *(g for g in found if type(g) is not random.SystemRandom),
        ]

    @contextlib.contextmanager
    def counting_fresh_seeds(self) -> Iterator[None]:
        """Makes it a change of `states` when this thread takes a seed or a number from the system.

        NumPy and `secrets` take theirs through `SystemRandom`.
        """
        thread, seed, urandom = threading.get_ident(), random.Random.seed, os.urandom

        def counted_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._n_fresh_seeds += a is None and threading.get_ident() == thread
            seed(generator, a, version)

        def counted_urandom(size: int) -> bytes:
            self._n_fresh_seeds += threading.get_ident() == thread
            return urandom(size)

        with (
            mock.patch.object(random.Random, "seed", counted_seed),
            mock.patch.object(random, "_urandom", counted_urandom),
        ):
            yield

    def states(self) -> bytes:
        return pickle.dumps((self._n_fresh_seeds, [state_of(g) for g in self._generators]))

    def restore(self, states: bytes) -> None:
        for generator, state in zip(self._generators, pickle.loads(states)[1], strict=True):
            set_state(generator, state)


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return (
        generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state
    )


def torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]


@contextlib.contextmanager
def preserved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Leaves all generators as they were."""
    foreign = ForeignGenerators(model)
    states = foreign.states()
    own = [(generator, generator.get_state()) for generator in torch_generators(device)]
    try:
        yield
    finally:
        foreign.restore(states)
        for generator, state in own:
            generator.set_state(state)
