"""Runs jobs from Python, on ranks that stay up between them."""

import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from typing_extensions import Self, Unpack

from dropcast import _launch
from dropcast._job import Job
from dropcast._models import Exports
from dropcast._options import Options, PathLike, given_options, shows_options
from dropcast._ranks import Ranks
from dropcast._results import Results

Models = nn.Module | PathLike | Sequence[nn.Module | PathLike]


class Cluster:
    """Ranks that stay up until `close`, or the end of a `with` block or of Python.

    There is one by default, and in a Slurm job one for each of its tasks. `hosts` names other nodes
    to start them on. `options` are defaults for each `run`.
    """

    def __init__(
        self, ranks: int | None = None, *, hosts: Sequence[str] = (), **options: Unpack[Options]
    ) -> None:
        self.ranks = _launch.default_ranks() if ranks is None else operator.index(ranks)
        if self.ranks < 1:
            raise ValueError(f"ranks must be at least 1, not {ranks}")
        self._hosts = hosts.split(",") if isinstance(hosts, str) else list(hosts)
        self._defaults = given_options(options)
        self._exports = Exports()
        self._lock = threading.Lock()
        self._is_closed = False
        self._start()

    @shows_options
    def run(
        self, model: Models, data: Any, *, ranks: int | None = None, **options: Unpack[Options]
    ) -> Results:
        """As `dropcast.run`. A module that differs from an earlier one only in its weights is not
        exported again. If an error or Ctrl-C has ended the ranks, it starts new ones."""
        if ranks not in (None, self.ranks):
            raise ValueError(f"this cluster has {self.ranks} ranks, not {ranks}")
        return self._run(model, data, options, may_repeat=True)

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster(ranks={self.ranks}){', closed' * self._is_closed}"

    def _start(self) -> None:
        self._running = Ranks(self.ranks, self._hosts)
        self._stop = weakref.finalize(self, self._running.close)

    def _run(self, model: Models, data: Any, options: Options, may_repeat: bool) -> Results:
        if self._is_closed:
            raise ValueError("this cluster is closed")
        given = self._defaults | given_options(options)
        if given.get("device") != "cpu" and (devices := _launch.default_devices(self.ranks)):
            given.setdefault("devices", devices)
        models = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
        if not models:
            raise ValueError("an ensemble needs at least one model")
        with self._lock:
            if not self._running.are_up:
                self._stop()
                self._start()
            with Job(self._running, self._exports, models, given) as job:
                return job.run(data, may_repeat)


@shows_options
def run(model: Models, data: Any, *, ranks: int = 1, **options: Unpack[Options]) -> Results:
    """Draws samples of `model` for each row of `data`, on `ranks` ranks.

    `model` is a module or a saved file, or a list of them for an ensemble. `data` is an array, a
    tensor, a DataFrame or a path, or a dict or tuple of them for a model with several inputs; or a
    Dataset, a DataLoader or another iterable of batches. `labels` are an array or a path, or name
    the part of `data` that holds them. The other keywords are the options of `dropcast run`, and
    `keep_eval` is as for `export`. Without `out`, the files last only as long as the results.
    """
    with Cluster(ranks) as cluster:
        return cluster._run(model, data, options, may_repeat=False)
