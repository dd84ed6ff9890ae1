"""Puts a model in training mode with its norms frozen, as far as that reaches eval()'s outputs."""

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dropcast import _packed
from dropcast._errors import ExportError, explained
from dropcast._flow import Draw
from dropcast._outputs import agree, match, tensors_in
from dropcast._runner import OWN_CODE, Call, Run, Runner

_CHECK_THE_EXAMPLE = "Check that model(example_inputs) runs"


def put_in_training_mode(model: nn.Module) -> None:
    """All but PyTorch's own norms."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.training = False


@dataclass
class Pass:
    """A run that has the outputs of eval()."""

    run: Run
    places: list[int]  # Of those, among the run's tensors.
    outputs: list[Tensor]
    draws: list[Draw]  # Those that reach them.


class Modes:
    """Construction leaves the twin's flags as they are to be exported, or refuses the model."""

    def __init__(
        self, runner: Runner, call: Call, keep_eval: Sequence[str], is_quick: bool
    ) -> None:
        """If `is_quick`, only the check of the file shows whether the flags are right."""
        self._is_quick = is_quick
        self._runner, self._modules, self._call = runner, runner.modules, call
        # The modules that stay in eval mode though they may draw while training, each with why.
        self.kept: dict[str, str] = {}
        self.evaluation = self._evaluate()
        self._train(keep_eval)
        self.sampling = self._choose()
        self._check_state()
        self._check_outputs()
        for draw in self.sampling.draws:
            if draw.obstacle:
                runner.refuse_draw(draw, draw.obstacle)

    def outputs_for(self, call: Call, seed: int) -> list[Tensor]:
        with explained("the model fails on other rows", "Take sizes from the input's shape"):
            run = self._runner.run(call, seed)
        outputs = [tensors_in(run.output)[place].clone() for place in self.sampling.places]
        run.undo()
        return outputs

    def check_other_batch(self, call: Call) -> None:
        """For a graph with its batch size built in. `call` has the first rows, and one more."""
        with explained(
            "the model's eval() fails on other rows", "Take sizes from the input's shape"
        ):
            self._runner.twin.eval()
            run = self._runner.run(call)
        for output, expected in zip(
            tensors_in(run.output), tensors_in(self.evaluation.output), strict=True
        ):
            if any(self._runner.flow.draws_in([output])) or output.shape[1:] != expected.shape[1:]:
                continue
            if output.dim() > 0 and not agree([output[: len(expected)]], [expected]):
                raise ExportError(
                    "the model's result for a row depends on its batch.\n"
                    "Compute each row on its own"
                )

    def _is_layer(self, name: str) -> bool:
        module = self._modules[name]
        return bool(name and module._parameters) and all(
            isinstance(child, nn.Linear | nn.Dropout) for child in module.children()
        )

    def _evaluate(self) -> Run:
        with explained("the model fails in eval mode", _CHECK_THE_EXAMPLE):
            self._runner.twin.eval()
            run = self._runner.run(self._call, noted=self._is_layer)
        if not tensors_in(run.output):
            raise ExportError(
                "the model returns no tensor. Return tensors, or tuples or dicts of them"
            )
        draws, _ = self._runner.flow.draws_in(tensors_in(run.output))
        always = self._modules if run.uses_foreign_generators else (d.callers[-1] for d in draws)
        self._runner.always_drawing = set(always)
        if not self._runner.shims.packs:
            return run
        _packed.teach(self._runner.twin)
        remedy = "Pass a packed sequence only to LSTM, GRU, RNN and pad_packed_sequence"
        with explained("the model's packed sequences can't run as padded rows", remedy):
            padded = self._runner.run(self._call, noted=self._is_layer)
        if not agree(tensors_in(padded.output), tensors_in(run.output)):
            raise ExportError(
                "the model's output depends on the longest sequence in its batch.\n"
                "Give pad_packed_sequence the input's length as total_length"
            )
        return padded

    def _train(self, keep_eval: Sequence[str]) -> None:
        flow, twin = self._runner.flow, self._runner.twin
        flow.begin(0, tensors_in(self._call), ())
        with explained("the model's train() fails", "Check that model.train() runs"), flow:
            put_in_training_mode(twin)
        for name, module in self._modules.items():
            if str(type(module).forward.__module__).startswith("transformers."):
                self._leave_out_tricks(name, module)
        for pattern in [keep_eval] if isinstance(keep_eval, str) else keep_eval:
            self._keep(pattern)

    def _leave_out_tricks(self, name: str, module: Any) -> None:
        """The shims turn LayerDrop off where it draws with PyTorch."""
        config = getattr(module, "config", None)
        names = module.forward.__code__.co_names if hasattr(module.forward, "__code__") else ()
        if "layerdrop" in vars(module) or (
            config is not None and any("layerdrop" in n for n in names)
        ):
            if "random" in names:
                module.training = False
                self._runner.excused.add(name)
            if getattr(module, "layerdrop", getattr(config, "layerdrop", 0)) > 0:
                self.kept[name] = "LayerDrop"
        if hasattr(module, "_mask_hidden_states") or hasattr(module, "_mask_input_features"):
            rates = (getattr(config, f"mask_{axis}_prob", 0) for axis in ("time", "feature"))
            if getattr(config, "apply_spec_augment", False) and any(rates):
                module.config.apply_spec_augment = False
                self.kept[name] = "SpecAugment"

    def _keep(self, pattern: str) -> None:
        names = [
            name
            for name in self._modules
            if fnmatch.fnmatchcase(name, pattern.removesuffix(OWN_CODE))
        ]
        if not names:
            some = ", ".join(list(self._modules)[1:13])
            raise ExportError(f"keep_eval={pattern!r} matches no module. The model has: {some}")
        for name in names:
            module = self._modules[name]
            if pattern.endswith(OWN_CODE):
                module.training = False
            else:
                module.eval()
            self._runner.excused |= (
                {name}
                if pattern.endswith(OWN_CODE)
                else dict(module.named_modules(prefix=name)).keys()
            )
            self.kept[name] = "keep_eval" + OWN_CODE * pattern.endswith(OWN_CODE)

    def _attempt(self, **options: Any) -> Pass | None:
        """Gives nothing if the run lacks an output of eval(). The twin stays as it was."""
        run = self._runner.run(self._call, **options)
        places = match(run.output, self.evaluation.output)
        outputs = [tensors_in(run.output)[place].clone() for place in places or ()]
        draws, older = self._runner.flow.draws_in(
            [tensors_in(run.output)[place] for place in places or ()]
        )
        run.undo()
        for draw in older:
            self._runner.refuse_draw(
                draw, "keeps a draw between calls", "Draw it anew in each forward(), with no cache"
            )
        if run.uses_foreign_generators and not options.get("blames"):
            self._attempt(blames=True)
        return None if places is None else Pass(run, places, outputs, draws)

    def _must(self, **options: Any) -> Pass:
        with explained("the model fails in training mode", _CHECK_THE_EXAMPLE + " after train()"):
            result = self._attempt(**options)
        if result is None:
            self._runner.refuse(
                "",
                "returns none of eval()'s outputs while training",
                remedy="Return them in both modes",
            )
        return result

    def _first_training_pass(self) -> Pass:
        """Some models want targets while training, or return only a loss."""
        twin = self._runner.twin
        names = getattr(getattr(twin.forward, "__code__", None), "co_names", ())
        may_draw = any(
            word in name.lower()
            for name in names
            for word in ("drop", "rand", "bernoulli", "normal", "sample")
        )
        try:
            return self._must()
        except ExportError as error:
            is_ours = error.__context__ is None and "none of eval()" not in str(error)
            if is_ours or not twin.training:
                raise
            if may_draw:
                raise ExportError(
                    f"{error}. Or leave its own code in eval mode with keep_eval=[{OWN_CODE!r}]"
                ) from None
        self._runner.last.undo()
        twin.training = False
        self.kept[""] = "needs more than its inputs while training"
        return self._must()

    def _needed(self, training: Pass) -> set[str]:
        """The modules that draw, or that call one which does more often than in eval mode."""
        needed = {draw.callers[-1] for draw in training.draws}
        for draw in training.draws:
            for call in zip(draw.callers, draw.callers[1:], strict=False):
                if training.run.calls[call] > self.evaluation.calls[call]:
                    needed.add(call[0])
        return needed

    def _set_flags(self, names: set[str]) -> None:
        for name, module in self._modules.items():
            module.training = name in names

    def _choose(self) -> Pass:
        """Fewer modules in training mode are easier to export, and serve if they give the same."""
        training = self._first_training_pass()
        needed, n_draws = self._needed(training), len(training.draws)
        flags = {name for name, module in self._modules.items() if module.training}
        # What changes its state while training and draws nothing is a norm of some kind.
        if learning := {name for name, _ in training.run.changes} & flags - needed:
            flags -= learning
            self._set_flags(flags)
            training = self._must()
            if len(training.draws) < n_draws:
                self._runner.refuse(
                    min(learning),
                    "both draws and changes its state while training",
                    remedy="Split it in two modules",
                )
        self._set_flags(flags & needed)
        is_plain = pytree.tree_structure(training.run.output) == pytree.tree_structure(
            self.evaluation.output
        )
        if self._is_quick and is_plain and not training.run.changes:
            return training
        fewer = self._attempt()
        if fewer is not None and len(fewer.draws) == n_draws:
            if agree(fewer.outputs, training.outputs):
                return fewer
            # If all layers give the same, the rest only converts the outputs, as eval() is to.
            mine = self.check_repeats()
            self._set_flags(flags)
            theirs = self.check_repeats()
            if all(
                agree(tensors_in(results), tensors_in(theirs[name]))
                for name, results in mine.items()
                if self._is_layer(name) and name in theirs
            ):
                self._set_flags(flags & needed)
                return fewer
        self._set_flags(flags)
        return training

    @staticmethod
    def _results_by_layer(run: Run) -> dict[str, list[Any]]:
        results = defaultdict(list)
        for name, result in run.results:
            results[name].append(result)
        return results

    def check_repeats(self) -> dict[str, list[Any]]:
        """With the draws held, whatever still varies comes from somewhere else."""
        first, second = (self._must(noted=lambda _: True).run for _ in range(2))
        for (name, a), (_, b) in zip(first.results, second.results, strict=False):
            if not agree(tensors_in(a), tensors_in(b)):
                self._runner.refuse(
                    name, "is random in a way that PyTorch's generator does not decide"
                )
        return self._results_by_layer(first)

    def _check_state(self) -> None:
        """What a call stores is harmless if the next one, on the same draws, does just the same."""
        if not self.sampling.run.changes:
            return
        with explained("the model fails when it is called again", _CHECK_THE_EXAMPLE + " twice"):
            first = self._runner.run(self._call)
            second = self._must()
        first.undo()
        is_changed = not agree(second.outputs, self.sampling.outputs)
        drawing = {name for draw in self.sampling.draws for name in draw.callers}
        for (name, key), value in second.run.changes.items():
            is_same = (name, key) in first.changes and agree([value], [first.changes[name, key]])
            if not is_same and (
                is_changed or name in drawing or (name, key) in second.run.overwritten
            ):
                self._runner.refuse(
                    name,
                    f"changes its {key} on every call, which is state kept between calls",
                    remedy="Change it outside forward()",
                )
        if is_changed:
            self.check_repeats()
            name, key = next(iter(first.changes))
            self._runner.refuse(
                name, f"keeps its {key} between calls", remedy="Reset it in forward()"
            )

    def _check_outputs(self) -> None:
        """With each layer giving what it gave in eval mode, and no dropout, so must the model."""
        recorded = self._results_by_layer(self.evaluation)
        forwards = {name: vars(self._modules[name]).get("forward") for name in recorded}

        def pin(module: nn.Module, results: list[Any]) -> None:
            usual, remaining = module.forward, results[::-1]
            vars(module)["forward"] = lambda *args, **kwargs: (
                pytree.tree_map_only(Tensor, Tensor.clone, remaining.pop())
                if remaining
                else usual(*args, **kwargs)
            )

        for name, results in recorded.items():
            pin(self._modules[name], results)
        self._runner.shims.skips_dropout = True
        try:
            run = self._runner.run(self._call)
        except Exception:
            return  # Training mode calls the layers otherwise, so nothing can be said.
        finally:
            self._runner.shims.skips_dropout = False
            self._runner.last.undo()
            for name, forward in forwards.items():
                del self._modules[name].forward
                if forward is not None:
                    self._modules[name].forward = forward
        for place, expected in zip(
            self.sampling.places, tensors_in(self.evaluation.output), strict=True
        ):
            output = tensors_in(run.output)[place]
            if not any(self._runner.flow.draws_in([output, expected])) and not agree(
                [output], [expected]
            ):
                raise ExportError(
                    "with its dropout off, the model's output in training mode differs from "
                    "eval()'s, as when only one of them ends in a softmax.\nReturn the same in "
                    "both modes. A softmax can be left out: --task classification applies it"
                )
