"""Runs a model on fixed draws, and notes what its modules do."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils import _pytree as pytree

from dropcast._errors import ExportError, module_text, running_line
from dropcast._flow import Draw, Flow
from dropcast._generators import ForeignGenerators
from dropcast._outputs import plain, tensors_in
from dropcast._shims import Shims
from dropcast._twin import Bindings, attributes

Call = tuple[tuple[Any, ...], dict[str, Any]]
OWN_CODE = ":own"


def call_model(model: Callable[..., Any], call: Call) -> Any:
    """The frames within this one are the model's."""
    return model(*call[0], **call[1])


@dataclass
class Run:
    bindings: Bindings  # From before it.
    output: Any = None
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # By caller and callee.
    # What the modules that it was asked to note have returned, in that order.
    results: list[tuple[str, Any]] = field(default_factory=list)
    # The tensors and numbers that it has changed, by module and attribute, as they were after it.
    changes: dict[tuple[str, str], Any] = field(default_factory=dict)
    # The attributes among those that were written to in place, each with its content before.
    overwritten: dict[tuple[str, str], tuple[Tensor, Tensor]] = field(default_factory=dict)
    uses_foreign_generators: bool = False

    def undo(self) -> None:
        self.bindings.restore()
        for tensor, content in self.overwritten.values():
            tensor.copy_(content)


class Runner:
    def __init__(self, original: nn.Module, twin: nn.Module) -> None:
        self.twin = twin
        self.modules = dict(twin.named_modules())
        self.shims = Shims()
        self.flow = Flow(lambda: tuple(self._running), self._refuse_running)
        # These may use Python's and NumPy's generators, as long as no output shows it.
        self.excused: set[str] = set()
        # Eval mode is no remedy for these.
        self.always_drawing: set[str] = set()
        self._names = {id(module): name for name, module in self.modules.items()}
        self._originals = {id(module): name for name, module in original.named_modules()}
        self._foreign = ForeignGenerators(twin)
        self._running: list[str] = []
        self.last = Run(Bindings(()))  # Also one that has failed.

    def refuse(self, name: str, cause: str, line: str = "", remedy: str = "") -> NoReturn:
        module = self.modules[name]
        if not line and hasattr(code := getattr(module.forward, "__code__", None), "co_filename"):
            line = f"\n  {code.co_filename}:{code.co_firstlineno}: def forward"  # type: ignore[union-attr]
        pattern = name + OWN_CODE if next(module.children(), None) is not None or not name else name
        remedy = (
            remedy or "Build it from torch.rand, torch.randn or torch.bernoulli, and torch.where"
        )
        if module.training and name not in self.always_drawing:
            remedy += f", or leave it in eval mode with keep_eval=[{pattern!r}]"
        raise ExportError(f"{module_text(name, module)} {cause}{line}\n{remedy}")

    def refuse_draw(self, draw: Draw, cause: str, remedy: str = "") -> NoReturn:
        self.refuse(draw.callers[-1] if draw.callers else "", cause, draw.line, remedy)

    def _refuse_running(self, cause: str) -> NoReturn:
        self.refuse(self._running[-1] if self._running else "", cause, running_line())

    def run(
        self,
        call: Call,
        seed: int = 0,
        *,
        noted: Callable[[str], bool] = lambda _: False,
        blames: bool = False,
    ) -> Run:
        """With `blames`, the module that uses a foreign generator is refused."""
        held = {
            (name, key): value
            for name, module in self.modules.items()
            for key, value in attributes(module)
        }
        run, states = Run(Bindings(self.modules.values())), self._foreign.states()
        call = pytree.tree_map_only(Tensor, Tensor.clone, call)
        self.flow.begin(seed, tensors_in(call), (x for x in held.values() if isinstance(x, Tensor)))
        try:
            with self._watching(run, noted, blames), self.shims.applied(), self.flow:
                run.output = plain(call_model(self.twin, call))
        finally:
            written = self.flow.overwritten
            run.overwritten = {key: written[id(x)] for key, x in held.items() if id(x) in written}
            self.last = run
        run.uses_foreign_generators = self._foreign.states() != states
        for name, module in self.modules.items():
            for key, value in attributes(module):
                before = held.get((name, key))
                if isinstance(value, Tensor) and (
                    value is not before or (name, key) in run.overwritten
                ):
                    run.changes[name, key] = value.clone()
                elif (
                    isinstance(value, int | float)
                    and value is not before
                    and (not isinstance(before, int | float) or value != before)
                ):
                    run.changes[name, key] = torch.tensor(value, dtype=torch.float64)
        return run

    @contextlib.contextmanager
    def _watching(self, run: Run, noted: Callable[[str], bool], blames: bool) -> Iterator[None]:
        thread, states = threading.get_ident(), self._foreign.states()

        def check_generators() -> None:
            nonlocal states
            before, states = states, self._foreign.states()
            if states != before and self._running and self._running[-1] not in self.excused:
                self.refuse(
                    self._running[-1], "draws with Python or NumPy, which a file can't hold"
                )

        def enter(module: nn.Module, _: object) -> None:
            if threading.get_ident() != thread:
                return
            if id(module) in self._originals:
                name = module_text(self._originals[id(module)], module)
                raise ExportError(
                    f"{name} is called through a reference that a copy of the model shares"
                    f"{running_line()}\nCall it as an attribute of self"
                )
            if id(module) in self._names:
                if blames:
                    check_generators()
                run.calls.update((caller, self._names[id(module)]) for caller in self._running[-1:])
                self._running.append(self._names[id(module)])

        def leave(module: nn.Module, _: object, output: Any) -> None:
            if threading.get_ident() != thread or id(module) not in self._names:
                return
            if blames:
                check_generators()
            if noted(name := self._running.pop()):
                run.results.append((name, pytree.tree_map_only(Tensor, Tensor.clone, output)))

        self._running.clear()
        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave),
            self._foreign.counting_fresh_seeds(),
        ):
            yield
