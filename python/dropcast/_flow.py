"""Watches the dispatcher: which draws are made, and which values they flow into."""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import Self

from dropcast._errors import running_line
from dropcast._generators import torch_generators
from dropcast._outputs import tensors_in

# The dispatcher's names of the draws that dropcast samples, without the mark of being in place.
_SAMPLED = {
    *("bernoulli", "rand", "rand_like", "uniform", "randn", "randn_like", "normal"),
    *("randint", "randint_like", "random", "binomial", "poisson", "multinomial"),
    *("exponential", "geometric", "cauchy", "log_normal", "rrelu_with_noise"),
    *("native_dropout", "_cudnn_rnn", "miopen_rnn"),
}
# These leave nothing of what their target held, and neither does a draw in place.
_OVERWRITING = {"copy_", "fill_", "zero_"}
# These read a tensor's content without the dispatcher.
_CONVERSIONS = {"tolist", "numpy", "__array__", "__dlpack__"}
_FEW_COLUMNS = 16
_FEW_DRAWS = 65521
# A bit in the set of a value's sources. The draws have the others.
_INPUT = 1


@dataclass(frozen=True, eq=False)
class Draw:
    op: str
    callers: tuple[str, ...]  # The modules that were running, the model first.
    line: str
    obstacle: str  # Why a file can't hold it, if it can't.


def _memory(tensor: Tensor) -> Hashable:
    return (
        StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)
    )


def _is_draw(func: Any, given: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    is_off = any(
        given.get(name) in (False, 0)
        for name in ("train", "training", "dropout", "dropout_p")
        if name in given
    )
    return not is_off


def _obstacle(op: str, given: dict[str, Any]) -> str:
    if given.get("generator") is not None:
        return "draws from a generator of its own"
    if op == "multinomial" and given["num_samples"] > 1 and not given["replacement"]:
        return "draws without replacement"
    return (
        ""
        if op in _SAMPLED or "dropout_p" in given
        else f"draws with {op}, which dropcast can't put under its seed"
    )


def _narrowed_product(func: Any, *args: Tensor, **kwargs: Any) -> Tensor:
    """A few columns of a matrix product, repeated. They still depend on all of the left operand."""
    *bias, left, right = args
    n_columns = right.shape[-1]
    few = func(
        *(part[..., :_FEW_COLUMNS] for part in bias), left, right[..., :_FEW_COLUMNS], **kwargs
    )
    columns: Tensor = few.tile(-(-n_columns // _FEW_COLUMNS))[..., :n_columns].contiguous()
    return columns


class _Conversions(TorchFunctionMode):
    def __init__(self, notice: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", "") in _CONVERSIONS:
            self._notice(args[0])
        return func(*args, **(kwargs or {}))


class Flow(TorchDispatchMode):
    """A draw depends on the seed, its op, its shape and how many such came before, and on no other
    draw. So two programs that differ in what else they draw still make the same."""

    def __init__(
        self, callers: Callable[[], tuple[str, ...]], refuse: Callable[[str], NoReturn]
    ) -> None:
        super().__init__()
        self._callers, self._refuse = callers, refuse
        self._draws: list[Draw] = []
        self._sources: dict[Hashable, int] = {}
        self._counts: Counter[str] = Counter()
        self._watched: dict[Hashable, Tensor] = {}
        self._generators: list[torch.Generator] = []
        self._seed = self._last_seed = self._first_draw = 0
        # The draws from a generator of the model's own, and those of them that Python has seen in
        # this run, as a value or a size. From there they may reach any output.
        self._unseeded = self._escaped = 0
        self._conversions = _Conversions(
            lambda tensor: self._escape(self._sources_of([tensor]), "takes a draw out of PyTorch")
        )
        # Two programs that agree do so with any stand-in for a wide product or a large mask.
        self.cuts_corners = False
        # The watched tensors that this run has written to, by id, each with its content before.
        self.overwritten: dict[int, tuple[Tensor, Tensor]] = {}

    def __enter__(self) -> Self:
        self._conversions.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._conversions.__exit__(*error)

    def begin(self, seed: int, inputs: list[Tensor], watched: Iterable[Tensor]) -> None:
        self._seed, self._first_draw = seed, len(self._draws)
        self._escaped = 0
        self._counts.clear()
        self.overwritten = {}
        self._watched = {_memory(tensor): tensor for tensor in watched}
        self._sources.update(dict.fromkeys(map(_memory, inputs), _INPUT))
        self._generators = torch_generators(inputs[0].device)
        self._reseed("start")

    def draws_in(self, tensors: list[Tensor]) -> tuple[list[Draw], list[Draw]]:
        """Those of this run, and those of earlier ones."""
        sources = self._sources_of(tensors) | self._escaped
        numbers = [number for number in range(len(self._draws)) if sources >> number & 2]
        return (
            [self._draws[number] for number in numbers if number >= self._first_draw],
            [self._draws[number] for number in numbers if number < self._first_draw],
        )

    def _sources_of(self, tensors: list[Tensor]) -> int:
        sources = 0
        for tensor in tensors:
            sources |= self._sources.get(_memory(tensor), 0)
        return sources

    def _escape(self, sources: int, cause: str) -> None:
        """Python reads a value. One that depends on the input may be a loss that is only logged."""
        if sources and not sources & _INPUT:
            self._refuse(cause)
        self._escaped |= sources & self._unseeded

    def _reseed(self, key: str) -> None:
        self._counts[key] += 1
        self._last_seed = zlib.crc32(f"{self._seed} {key} {self._counts[key]}".encode())
        for generator in self._generators:
            generator.manual_seed(self._last_seed)

    def _draw(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Any]
    ) -> Any:
        op = func.overloadpacket.__name__.removesuffix("_")
        if torch.initial_seed() != self._last_seed:
            self._refuse("sets the seed before it draws")
        first = next(iter(tensors_in(args)), None)
        self._reseed(f"{op} {list(given.get('size') or (() if first is None else first.shape))}")
        self._draws.append(Draw(op, self._callers(), running_line(), _obstacle(op, given)))
        if given.get("generator") is not None:
            self._unseeded |= 1 << len(self._draws)
        if (
            self.cuts_corners
            and func is torch.ops.aten.bernoulli_.float
            and args[0].numel() > _FEW_DRAWS
        ):
            few = func(args[0].new_empty(_FEW_DRAWS), *args[1:], **kwargs)
            return args[0].copy_(
                few.tile(args[0].numel() // _FEW_DRAWS + 1)[: args[0].numel()].view_as(args[0])
            )
        # Numbers are drawn in the order of the memory, which a graph need not keep.
        dense = [
            x.contiguous() if isinstance(x, Tensor) and op != "rrelu_with_noise" else x
            for x in args
        ]
        result = func(*dense, **kwargs)
        return (
            args[0].copy_(result)
            if args and result is dense[0] and result is not args[0]
            else result
        )

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        arguments = func._schema.arguments
        given = {a.name: a.default_value for a in arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        is_draw = _is_draw(func, given)
        reads_only_shapes = name.endswith("_like") or name.startswith("new_")
        sources = 0 if reads_only_shapes else self._sources_of(tensors_in((args, kwargs)))
        if torch.Tag.data_dependent_output in func.tags:
            self._escape(sources, "branches on a draw")
        if torch.Tag.dynamic_output_shape in func.tags:
            self._escaped |= sources & self._unseeded
        written = [given[a.name] for a in arguments if a.alias_info and a.alias_info.is_write]
        if given.get("training") or given.get("use_input_stats"):  # A norm's schema does not say.
            written += [given.get("running_mean"), given.get("running_var")]
        for tensor in tensors_in(written):
            if (whole := self._watched.pop(_memory(tensor), None)) is not None:
                self.overwritten[id(whole)] = (whole, whole.clone())
        fills = name in _OVERWRITING or (is_draw and name.endswith("_") and "rrelu" not in name)
        if fills and args[0].nbytes >= args[0].untyped_storage().nbytes():
            self._sources[_memory(args[0])] = 0
            sources = self._sources_of(tensors_in((args[1:], kwargs)))
        if is_draw:
            result = self._draw(func, args, kwargs, given)
            sources |= 1 << len(self._draws)
        elif (
            self.cuts_corners
            and name in ("mm", "addmm", "bmm")
            and args[-1].shape[-1] > 255
            and not written
        ):
            result = _narrowed_product(func, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in((result, written)) if sources else ():
            self._sources[_memory(tensor)] = self._sources.get(_memory(tensor), 0) | sources
        return result
