"""Tells whether a module would be exported as it was before, but for the values of its weights.

An export holds the operations that the module calls on its example, and has no branch on data. So
two modules that call the same ones, in both modes, on the same constants, have the same export.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dropcast._generators import ForeignGenerators, preserved
from dropcast._modes import put_in_training_mode
from dropcast._outputs import plain, tensors_in
from dropcast._runner import Call, call_model
from dropcast._shims import Shims, plain_paths
from dropcast._twin import copy_of
from dropcast._wire import Block


@dataclass
class Snapshot:
    trace: list[Any]
    weights: dict[str, Tensor]  # As an export would hold them now.


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
    )


def digest_of(tensor: Tensor) -> tuple[Any, ...]:
    block = Block.of(tensor.to_dense())
    return block.dtype, block.shape, hashlib.sha256(block.content).digest()


class _Recorder(TorchDispatchMode):
    """A tensor is recorded as its name, or the call that made it, or else its content."""

    def __init__(self) -> None:
        super().__init__()
        self.trace: list[Any] = []
        self.before_writing: dict[int, Tensor] = {}  # The parameters that a call has written to.
        self._known: dict[int, tuple[Any, Tensor]] = {}
        self._parameters: dict[int, Tensor] = {}

    def name(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            first = self._known.setdefault(id(tensor), (name, tensor))[0]
            self.trace.append((name, first, tensor.shape, tensor.stride(), tensor.dtype))
            if isinstance(tensor, nn.Parameter):
                self._parameters[tensor.untyped_storage().data_ptr()] = tensor

    def token(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._known[id(value)][0] if id(value) in self._known else digest_of(value)
        return tuple(map(self.token, value)) if isinstance(value, list | tuple) else repr(value)

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.trace.append((func, self.token(args), self.token(list(kwargs.items()))))
        for tensor in tensors_in((args[:1], kwargs.get("out"))) if func._schema.is_mutable else ():
            if (whole := self._parameters.get(tensor.untyped_storage().data_ptr())) is not None:
                self.before_writing.setdefault(id(whole), whole.clone())
        result = func(*args, **kwargs)
        for number, tensor in enumerate(
            [result] if isinstance(result, Tensor) else tensors_in(result)
        ):
            self._known.setdefault(id(tensor), ((len(self.trace), number), tensor))
        return result

    def run(self, twin: nn.Module, call: Call) -> None:
        """In inference mode, the dispatcher shows operations whole, even dropout that is off."""
        call = pytree.tree_map_only(Tensor, Tensor.clone, call)
        self.name({f"input {number}": tensor for number, tensor in enumerate(tensors_in(call))})
        self.name(weights_of(twin))
        torch.default_generator.manual_seed(0)
        # A site is named after the modules that are running.
        hooks = [
            register(lambda *_, name=name: self.trace.append(name))
            for name, module in twin.named_modules()
            for register in (module.register_forward_pre_hook, module.register_forward_hook)
        ]
        with contextlib.ExitStack() as stack, torch.inference_mode(), Shims().applied(), self:
            for hook in hooks:
                stack.enter_context(hook)
            leaves, structure = pytree.tree_flatten(plain(call_model(twin, call)))
        self.trace.append((str(structure), self.token(leaves)))


def take_snapshot(model: nn.Module, call: Call, keep_eval: Sequence[str]) -> Snapshot | None:
    """None if the module does anything that a trace can't vouch for."""
    twin, recorder = copy_of(model), _Recorder()
    recorder.trace += [(name, type(module).__qualname__) for name, module in twin.named_modules()]
    recorder.trace += [repr(keep_eval), repr(pytree.tree_map_only(Tensor, lambda _: ..., call))]
    foreign = ForeignGenerators(twin)
    with (
        preserved(model, tensors_in(call)[0].device),
        plain_paths(),
        foreign.counting_fresh_seeds(),
    ):
        states = foreign.states()
        try:
            twin.eval()
            recorder.run(twin, call)
            with recorder:
                put_in_training_mode(twin)
            recorder.before_writing.clear()
            weights = {
                name: x if isinstance(x, nn.Parameter) else x.clone()
                for name, x in weights_of(twin).items()
            }
            recorder.run(twin, call)
        except Exception:
            return None  # The export will say what is wrong, if anything is.
        if foreign.states() != states:
            return None
    return Snapshot(
        recorder.trace, {name: recorder.before_writing.get(id(x), x) for name, x in weights.items()}
    )
