"""What the commands share that make a job of a Hugging Face model."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dropcast._export import write_model


def load(name: str, kind: str, purpose: str) -> tuple[Any, Any]:
    """The model, as Transformers' `AutoModelFor<kind>`, and its tokenizer."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        name, output_loading_info=True, dtype="auto"
    )
    if untrained := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} is not trained for {purpose}: its checkpoint lacks "
            f"{', '.join(untrained[:4])}, so the results would be random"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if not tokenizer.is_fast:
        raise ValueError(f"{name} has no fast tokenizer, which the offsets come from")
    return model, tokenizer


def longest_input(model: Any, unless_known: int) -> int:
    for name, module in model.named_modules():
        # RoBERTa and its kin number their positions from after the padding's.
        if name.endswith("position_embeddings") and isinstance(module, torch.nn.Embedding):
            first = 0 if module.padding_idx is None else module.padding_idx + 1
            return module.num_embeddings - first
    return int(
        getattr(getattr(model, "config", None), "max_position_embeddings", None) or unless_known
    )


def check_free(out: Path, overwrite: bool) -> None:
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise ValueError(f"{out} already exists. Give --overwrite, or another --out")


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Gives a folder whose files then move to `out`, job.ini last."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as draft:
        yield Path(draft)
        (out / "job.ini").unlink(missing_ok=True)
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "job.ini"):
            path.replace(out / path.name)


def write_job(
    folder: Path, model: Any, example: Any, inputs: Mapping[str, Any], lines: Sequence[str]
) -> None:
    """The model, its inputs, and a job.ini with those further lines."""
    _, draws = write_model(model, example, folder / "model.pt2", dynamic_axes=[1])
    for name, rows in inputs.items():
        np.save(folder / f"{name}.npy", rows)
    lines = [*lines, "model = model.pt2", *(f"input = {name}={name}.npy" for name in inputs)]
    if not draws:
        lines += ["# This model has no dropout.", "no-dropout = true"]
    (folder / "job.ini").write_text("\n".join(lines) + "\n", "utf-8")


def parser_for(module: str, description: str | None, formats: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m dropcast.{module}", description=description)
    parser.add_argument("--model", required=True, help="a name on the Hub, or a folder")
    parser.add_argument("--data", required=True, type=Path, help=formats)
    parser.add_argument("--out", required=True, type=Path, help="the folder for the job")
    parser.add_argument("--overwrite", action="store_true", help="replace a job in that folder")
    return parser


def run_command(prepare: Callable[..., int], parsed: argparse.Namespace, rows: str) -> int:
    """`prepare` counts the job's `rows`."""
    options = vars(parsed)
    try:
        n_rows = prepare(options.pop("model"), **options)
    except (ImportError, OSError, ValueError) as error:
        print(f"dropcast: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    config = os.path.join(options["out"], "job.ini")
    print(f"dropcast: {n_rows} {rows}. Give dropcast run --config {config}", file=sys.stderr)
    return 0
