"""Messages between Python and rank 0, as src/support/connection.h lays them out."""

import json
import os
import socket
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go_of_sockets() -> None:
    """Rank 0 must see the connection close when this process dies, though its workers live on."""
    for held in _open_sockets:
        if held.fileno() >= 0:
            os.close(held.detach())


os.register_at_fork(after_in_child=_let_go_of_sockets)


def not_inherited(held: socket.socket) -> socket.socket:
    _open_sockets.add(held)
    return held


class Block(NamedTuple):
    """A tensor as it travels."""

    dtype: str
    shape: tuple[int, ...]
    content: Any  # A buffer of bytes.

    @classmethod
    def of(cls, values: Any) -> "Block":
        if isinstance(values, torch.Tensor):
            is_bfloat = values.dtype == torch.bfloat16
            block = cls.of(
                (values.detach().view(torch.int16) if is_bfloat else values).numpy(force=True)
            )
            return block._replace(dtype="bfloat16") if is_bfloat else block
        array = np.asarray(values, values.dtype.newbyteorder("="), order="C")
        return cls(array.dtype.name, array.shape, array.reshape(-1).view(np.uint8).data)

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.content), dtype=getattr(torch, self.dtype)).view(
            self.shape
        )


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = not_inherited(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, fields: Mapping[str, Any], blocks: Sequence[Block] = ()) -> None:
        text = json.dumps({**fields, "tensors": [block[:2] for block in blocks]}).encode()
        self.socket.sendall(len(text).to_bytes(8, "little") + text)
        for block in blocks:
            self.socket.sendall(block.content)

    def receive(self) -> tuple[dict[str, Any], list[Block]]:
        """Raises `ConnectionError` if the other end has gone."""
        length = int.from_bytes(self._read(8), "little")
        fields = json.loads(self._read(length))
        blocks = []
        for dtype, shape in fields.pop("tensors"):
            n_bytes = torch.Size(shape).numel() * getattr(torch, dtype).itemsize
            blocks.append(Block(dtype, tuple(shape), self._read(n_bytes)))
        return fields, blocks

    def greeting(self) -> Any:
        """The first message, from someone who may be a stranger."""
        length = int.from_bytes(self._read(8), "little")
        return json.loads(self._read(min(length, 8192)))

    def _read(self, n_bytes: int) -> bytearray:
        content = bytearray(n_bytes)
        rest = memoryview(content)
        while rest:
            if not (n_read := self.socket.recv_into(rest)):
                raise ConnectionResetError
            rest = rest[n_read:]
        return content
