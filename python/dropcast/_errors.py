"""Errors of a few lines, which point at the user's code."""

import contextlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

_OURS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
_STANDARD, _INSTALLED = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")


class ExportError(ValueError):
    """The model can't be saved in a way that is known to be right."""


class RunError(RuntimeError):
    """dropcast ended with an error, or was stopped. `exit_code` is the program's."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def is_users(filename: str) -> bool:
    """Whether the code is the model's, and not PyTorch's, Python's or ours."""
    is_standard = filename.startswith(_STANDARD) and not filename.startswith(_INSTALLED)
    return not (is_standard or filename.startswith((*_OURS, "<eval_with_key>", "<frozen")))


def model_frames() -> Iterator[FrameType]:
    """The frames of the model's own code that is running, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "call_model" and not is_users(frame.f_code.co_filename):
            return
        if is_users(frame.f_code.co_filename):
            yield frame


def _line_text(frames: Iterable[tuple[FrameType, int]]) -> str:
    lines = traceback.StackSummary.extract(iter(frames), limit=1)
    return "".join(f"\n  {line.filename}:{line.lineno}: {line.line}" for line in lines)


def running_line() -> str:
    """The model's line that is running, with a line break before it, or nothing."""
    return _line_text((frame, frame.f_lineno) for frame in model_frames())


def module_text(name: str, module: object) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"


@contextlib.contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turns any other error into an ExportError."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        line = _line_text(entry for entry in frames if is_users(entry[0].f_code.co_filename))
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        if "data-dependent" in str(error) or "DataDependent" in type(error).__name__:
            cause = "it branches on a tensor's content, or takes a size from it"
            remedy = "Compute both branches, and choose with torch.where"
        raise ExportError(f"{what}: {cause}{line}\n{remedy}") from None
