"""Exports a model, launches the dropcast program on it, and maps the results."""

import importlib.metadata
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import numpy.typing as npt
import torch

from dropcast._export import export

Array = npt.NDArray[Any]
_DATA_OPTIONS = ("input", "labels", "rows", "calibration_input", "calibration_labels", "ood_input")


class RunError(RuntimeError):
    """dropcast ended with an error, or was stopped. `exit_code` is the program's."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Results(Mapping[str, Array]):
    """The arrays of a finished run, memory-mapped, as items or attributes, and its `summary`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.summary: dict[str, Any] = json.loads(Path(folder, "summary.json").read_text("utf-8"))
        self._arrays: dict[str, Array] = {
            name.removesuffix(".npy"): np.load(Path(folder, name), mmap_mode="r")
            for name in self.summary["files"]
            if name.endswith(".npy")
        }

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name not in self._arrays:
            raise AttributeError(name)
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def run(
    model: torch.nn.Module | str | os.PathLike[str],
    data: Any,
    *,
    ranks: int = 1,
    out: str | os.PathLike[str] | None = None,
    keep_eval: Sequence[str] = (),
    **options: Any,
) -> Results:
    """Runs `dropcast run` on `ranks` ranks, with `options` as its options: `samples=100`.

    `model` is a module or a saved file. `data` is an array, a tensor or a path, or a dict or tuple
    of them for a model with several inputs; so are `labels` and the other options that take data.
    `keep_eval` is as for `export`.
    Without `out`, the files last only as long as the returned arrays.
    """
    launcher = _find_launcher()
    if keep_eval and (
        isinstance(model, torch.jit.ScriptModule) or not isinstance(model, torch.nn.Module)
    ):
        raise ValueError("keep_eval is for a module that is to be exported, not for a saved model")
    with tempfile.TemporaryDirectory(prefix="dropcast-") as scratch:
        if isinstance(model, torch.nn.Module):
            data = _by_name(model, data)
            model = _save_model(model, data, Path(scratch, "model.pt2"), keep_eval)
        keeps_files, out = out is not None, out or Path(scratch, "results")
        command = [str(launcher), "-n", str(ranks), "run", f"--model={model}", f"--out={out}"]
        for name, value in {"input": data, **options}.items():
            values = _save_data(value, Path(scratch, name)) if name in _DATA_OPTIONS else value
            command += _flags(name, values)
        _launch(command, keeps_files)
        return Results(out)


def _find_launcher() -> Path:
    """Beside $DROPCAST_BIN or the dropcast on PATH, or in the checkout that this came from."""
    program = os.environ.get("DROPCAST_BIN") or shutil.which("dropcast")
    if program:
        return Path(program).resolve().with_name("dropcast-mpirun")
    sources = [Path(__file__).resolve().parents[1]]
    for package in importlib.metadata.distributions(name="dropcast"):
        url = json.loads(package.read_text("direct_url.json") or "{}").get("url", "")
        sources.append(Path(url2pathname(urlparse(url).path)))
    for source in sources:
        if (launcher := source.parent / "launch/mpirun.sh").is_file() and source.is_absolute():
            return launcher
    raise FileNotFoundError("the dropcast program is not on PATH, and DROPCAST_BIN is not set")


def _by_name(model: torch.nn.Module, data: Any) -> Any:
    if not isinstance(data, tuple):
        return data
    if isinstance(model, torch.jit.ScriptModule):
        names = [argument.name for argument in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    else:
        names = list(inspect.signature(model.forward).parameters)
    return dict(zip(names, data, strict=False))


def _save_model(model: torch.nn.Module, data: Any, path: Path, keep_eval: Sequence[str]) -> Path:
    if isinstance(model, torch.jit.ScriptModule):
        model.save(str(path))
        return path
    floats = (weight for weight in model.parameters() if weight.is_floating_point())
    like = next(floats, torch.empty(0))

    def first_rows(rows: Any) -> torch.Tensor:
        if isinstance(rows, str | os.PathLike):
            rows = np.load(rows, mmap_mode="r")
        tensor = torch.as_tensor(rows[:2] if isinstance(rows, torch.Tensor) else np.array(rows[:2]))
        return tensor.to(like if tensor.is_floating_point() else like.device)

    if isinstance(data, Mapping):
        example = {name: first_rows(rows) for name, rows in data.items()}
        return export(model, example, path, keep_eval=keep_eval)
    return export(model, first_rows(data), path, keep_eval=keep_eval)


def _save_data(data: Any, stem: Path) -> list[str]:
    if data is None:
        return []
    if isinstance(data, Mapping):
        return [
            f"{name}={_save_data(rows, stem.with_name(f'{stem.name}-{number}'))[0]}"
            for number, (name, rows) in enumerate(data.items())
        ]
    if isinstance(data, str | os.PathLike):
        return [os.path.abspath(data)]
    if isinstance(data, torch.Tensor):
        data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    np.save(stem, data, allow_pickle=False)
    return [f"{stem}.npy"]


def _flags(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    elif name == "devices" and not isinstance(value, str):
        value = ",".join(map(str, value))
    return [f"{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]


def _launch(command: list[str], keeps_files: bool) -> None:
    message = "dropcast did not finish"
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        for line in process.stderr or ():
            if keeps_files or not line.startswith("dropcast: the results are in "):
                sys.stderr.write(line)
            if line.startswith("dropcast: error: "):
                message = line.removeprefix("dropcast: error: ").strip()
    if process.returncode != 0:
        raise RunError(message, process.returncode)
