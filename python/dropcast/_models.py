"""The models that the ranks get from this process, and the exports that serve again."""

import hashlib
import mmap
import secrets
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dropcast._export import as_call, pick_rows, write_model
from dropcast._trace import Snapshot, digest_of, take_snapshot
from dropcast._twin import unwrap
from dropcast._wire import Block

# The ranks hold the weights of each.
_MOST_IDLE_EXPORTS = 3


def _held(path: Path) -> Block:
    """The file's bytes, which outlast its name."""
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Block("uint8", (len(content),), content)


@dataclass
class Archive:
    content: Block
    input_names: Any = None  # Laid out as the example's (args, kwargs).
    weight_names: Sequence[str] = ()
    graph_digest: bytes = b""
    trace: list[Any] | None = None  # Of the modules that it serves for, given their weights.
    key: str = field(default_factory=secrets.token_hex)


@dataclass
class SentModel:
    archive: Archive
    weights: dict[str, Tensor] = field(default_factory=dict)

    def weights_to_send(self) -> dict[str, Tensor]:
        return {} if self.archive.trace is None else self.weights

    def describe(self, is_hashed: bool) -> dict[str, str]:
        if not is_hashed or not self.archive.graph_digest:
            return {"key": self.archive.key}
        parts = [self.archive.graph_digest, *map(digest_of, self.weights.values())]
        return {"key": self.archive.key, "digest": hashlib.sha256(repr(parts).encode()).hexdigest()}


def send_script(model: torch.jit.ScriptModule) -> SentModel:
    with tempfile.TemporaryDirectory(prefix="dropcast-") as folder:
        model.save(str(path := Path(folder, "model.pt2")))
        return SentModel(Archive(_held(path)))


def _export(
    model: nn.Module, example: Any, dynamic_axes: Sequence[int], keep_eval: Sequence[str]
) -> SentModel:
    with tempfile.TemporaryDirectory(prefix="dropcast-") as folder:
        program, _ = write_model(
            model, example, path := Path(folder, "model.pt2"), dynamic_axes, keep_eval
        )
        with zipfile.ZipFile(path) as archive:
            graph = archive.read(
                next(name for name in archive.namelist() if name.endswith("/model.json"))
            )
        content = _held(path)
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    names = sorted({*signature.parameters, *signature.buffers})
    constants = [digest_of(stored[name]) for name in signature.lifted_tensor_constants]
    input_names = pytree.tree_unflatten(signature.user_inputs, program.call_spec.in_spec)
    digest = hashlib.sha256(graph + repr(constants).encode()).digest()
    return SentModel(
        Archive(content, input_names, names, digest), {name: stored[name] for name in names}
    )


def _has_weights(snapshot: Snapshot, weights: dict[str, Tensor]) -> bool:
    return all(
        name in snapshot.weights and torch.equal(snapshot.weights[name], x)
        for name, x in weights.items()
    )


class Exports:
    """The latest last."""

    def __init__(self) -> None:
        self._archives: list[Archive] = []

    def send(
        self,
        model: nn.Module,
        example: Any,
        dynamic_axes: Sequence[int],
        keep_eval: Sequence[str],
        may_repeat: bool,
    ) -> SentModel:
        model = unwrap(model)
        snapshot = (
            take_snapshot(model, pick_rows(as_call(example), [0, -1]), keep_eval)
            if may_repeat
            else None
        )
        if snapshot:
            snapshot.trace.append(tuple(dynamic_axes))
            for place, archive in enumerate(self._archives):
                if archive.trace == snapshot.trace:
                    self._archives.append(self._archives.pop(place))
                    weights = {name: snapshot.weights[name] for name in archive.weight_names}
                    return SentModel(archive, weights)
        sent = _export(model, example, dynamic_axes, keep_eval)
        if snapshot and _has_weights(snapshot, sent.weights):
            sent.archive.trace = snapshot.trace
            self._archives.append(sent.archive)
        return sent

    def keys_to_keep(self, in_use: Sequence[SentModel]) -> list[str]:
        """Forgets the others."""
        keys = {model.archive.key for model in in_use}
        self._archives = self._archives[-_MOST_IDLE_EXPORTS - len(keys) :]
        return [*keys, *(archive.key for archive in self._archives)]
