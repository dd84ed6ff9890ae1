"""Ordinary code that torch.export can't record, or records wrongly, in forms that it can."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dropcast._errors import model_frames
from dropcast._packed import STAND_INS

Names = dict[str, Any]


def _length(value: Any) -> Any:
    """`len` makes an int of a size, which fixes it."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() > 0 else len(value)


def _is_layerdrop(func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    if func is not torch.rand or args not in (([],), ((),)):
        return False
    frame = next(model_frames(), None)
    return (
        frame is not None
        and frame.f_globals.get("__name__", "").startswith("transformers.")
        and any("layerdrop" in name for name in frame.f_code.co_names)
    )


class Shims(TorchFunctionMode):
    """It notes which files need a name replaced as the model runs, and `applied` replaces them."""

    def __init__(self) -> None:
        super().__init__()
        self.packs = False
        self.skips_dropout = False
        self._files: dict[int, Names] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        replaced: list[tuple[Names, str, Any]] = []
        files = [*self._files.values(), *([vars(nn.utils.rnn)] if self.packs else [])]
        for names in files:
            for name, value in names.items() if self.packs else ():
                replaced += [(names, name, value) for usual in STAND_INS if value is usual]
        without_len = [names for names in self._files.values() if "len" not in names]
        try:
            for names, name, value in replaced:
                names[name] = STAND_INS[value]
            for names in without_len:
                names["len"] = _length
            with self:
                yield
        finally:
            for names, name, value in replaced:
                names[name] = value
            for names in without_len:
                names.pop("len", None)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Names | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__len__", "_pack_padded_sequence", "_pad_packed_sequence"):
            self.packs |= name != "__len__"
            self._files |= {id(frame.f_globals): frame.f_globals for frame in model_frames()}
        elif name == "__get__" and func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        elif _is_layerdrop(func, args):
            return 1.0
        elif "dropout" in name and args and isinstance(args[0], Tensor):
            if self.skips_dropout:
                return args[0]
            # Dropout that is off returns its very input, whose later uses export would misrecord.
            if not name.endswith("_") and not kwargs.get("inplace"):
                args = (args[0].clone(), *args[1:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def shapes_of_counts() -> Iterator[None]:
    """PyTorch does not know the shape of a binomial draw without making it."""
    library = torch.library.Library("aten", "IMPL")
    try:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::binomial", "Meta"):
            library.impl("binomial", lambda count, chance, generator=None: count + chance, "Meta")
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def plain_paths() -> Iterator[None]:
    """The fast path for transformers has no dropout, and a distribution's checks branch on data."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    was_checking = torch.distributions.Distribution._validate_args
    torch.backends.mha.set_fastpath_enabled(False)
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
        torch.distributions.Distribution.set_default_validate_args(was_checking)
