"""Runs a model with every random draw replaced by its mean, and notes who draws."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The position and the keyword of the rate, for the calls that have one.
_RATES = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (5, "dropout")),
}
_UNIFORM = {"rand", "rand_like", "uniform"}
_NORMAL = {"randn", "randn_like"}
_ARITHMETIC = {"mul", "div", "truediv", "to", "float", "type", "type_as"}


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "").split(".")[0].strip("_")
    return {"radd": "add", "iadd": "add", "rmul": "mul", "imul": "mul"}.get(name, name)


class MeanDraws(TorchFunctionMode):
    """Dropout keeps everything, a mask becomes its rate of keeping, and noise becomes its mean."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]] = ()) -> None:
        super().__init__()
        # For each module, what its own code draws, and which submodules that it calls draw.
        self.own: dict[str, list[tuple[str, float]]] = defaultdict(list)
        self.called: dict[str, set[str]] = defaultdict(set)
        self._modules = list(modules)
        self._running = [""]
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._uniform: dict[int, Tensor] = {}
        self._flags: dict[int, tuple[Tensor, float]] = {}

    def __enter__(self) -> "MeanDraws":
        for name, module in self._modules:
            self._watch(name, module)
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for hook in self._hooks:
            hook.remove()

    def _watch(self, name: str, module: nn.Module) -> None:
        def leave(*_: object) -> None:
            self._running.pop()

        self._hooks.append(module.register_forward_pre_hook(lambda *_: self._running.append(name)))
        self._hooks.append(module.register_forward_hook(leave))

    def _note(self, name: str, rate: float) -> None:
        self.own[self._running[-1]].append((name, rate))
        for caller, callee in zip(self._running, self._running[1:], strict=False):
            self.called[caller].add(callee)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = _name_of(func), dict(kwargs or {})
        if "dropout" in name or name in _RATES:
            return self._without_dropout(name, func, list(args), kwargs)
        if name in _ARITHMETIC:
            args = tuple(self._as_mean(argument) for argument in args)
        if name == "floor" and id(args[0]) in self._uniform:
            return args[0].sub_(0.5)
        chance = kwargs.get("p", args[-1] if args else None)
        if name == "bernoulli":
            chance = (
                0.5
                if len(args) == 1 and "bernoulli_" in func.__name__ and "p" not in kwargs
                else chance
            )
            chance = chance.clone() if isinstance(chance, Tensor) else torch.tensor(chance)
        return self._follow(name, args, func(*args, **kwargs), chance)

    def _without_dropout(
        self, name: str, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        position, keyword = _RATES.get(name, (1, "p"))
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and isinstance(args[4], bool):
            position += 1  # A packed sequence has its batch sizes before the rest.
        if position < len(args):
            rate, args[position] = args[position], 0.0
        else:
            rate, kwargs[keyword] = kwargs.get(keyword, 0.0), 0.0
        # Export keeps the rate of every other call, in eval mode too.
        is_lost = name == "multi_head_attention_forward" and not kwargs.get("training", True)
        if rate > 0 and not is_lost:
            self._note(name, rate)
        return func(*args, **kwargs)

    def _as_mean(self, value: Any) -> Any:
        if id(value) not in self._flags:
            return value
        return torch.full(value.shape, self._flags[id(value)][1], device=value.device)

    def _follow(self, name: str, args: tuple[Any, ...], result: Any, last: Any) -> Any:
        if name in _UNIFORM and result.dim() == 0:
            return result.fill_(1)  # LayerDrop skips whole layers, which is no dropout.
        if name in _UNIFORM | _NORMAL | {"bernoulli", "normal"}:
            self._note(name, 0)
        if name == "bernoulli":
            return result.copy_(last)
        if name == "normal":
            mean = next((x for x in args[result is args[0] :]), 0.0)
            return result.copy_(torch.as_tensor(mean))
        if name in _NORMAL:
            return result.zero_()
        if name in _UNIFORM:
            low, high = (*args[1:3], *(0.0, 1.0)[len(args) - 1 :]) if name == "uniform" else (0, 1)
            self._uniform[id(result)] = result.fill_((low + high) / 2)
        elif args and id(args[0]) in self._uniform and isinstance(last, float):
            if name == "add":
                self._uniform[id(result)] = result
            elif name in ("lt", "le", "gt", "ge"):
                self._flags[id(result)] = (result, last if name[0] == "l" else 1 - last)
        return result
