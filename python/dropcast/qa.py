"""Prepares a Hugging Face question-answering model and a data set as a job for dropcast."""

import argparse
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dropcast._export import write_model
from dropcast._squad import Question, read_questions
from dropcast._windows import Windows, cut_windows

_MOST_TOKENS = 2048


def prepare(
    model_name: str,
    data: Path,
    out: Path,
    *,
    max_length: int = 384,
    stride: int = 128,
    overwrite: bool = False,
) -> int:
    """Writes a folder that needs neither Python nor a network, and counts its windows."""
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise ValueError(f"{out} already exists. Give --overwrite, or another --out")
    questions = read_questions(data)
    model, tokenizer = _load(model_name)
    limit = min(_MOST_TOKENS, _longest_input(model))
    if not 16 <= max_length <= limit:
        raise ValueError(f"--max-length must be from 16 to {limit} for this model")
    if not 0 <= stride <= max_length - 8:
        raise ValueError("--stride, by which windows overlap, must be from 0 to --max-length - 8")
    windows = cut_windows(tokenizer, questions, max_length, stride)
    accepted = inspect.signature(model.forward).parameters
    windows.inputs = {name: rows for name, rows in windows.inputs.items() if name in accepted}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as draft:
        _write_job(Path(draft), model, questions, windows)
        (out / "job.ini").unlink(missing_ok=True)
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "job.ini"):
            path.replace(out / path.name)
    return len(windows.offsets)


def _load(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModelForQuestionAnswering.from_pretrained(
        name, output_loading_info=True, dtype="auto"
    )
    if untrained := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} is not trained for question answering: its checkpoint lacks "
            f"{', '.join(untrained[:4])}, so the answers would be random"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if not tokenizer.is_fast:
        raise ValueError(f"{name} has no fast tokenizer, which the offsets come from")
    return model, tokenizer


def _longest_input(model: Any) -> int:
    for name, module in model.named_modules():
        # RoBERTa and its kin number their positions from after the padding's.
        if name.endswith("position_embeddings") and isinstance(module, torch.nn.Embedding):
            first = 0 if module.padding_idx is None else module.padding_idx + 1
            return module.num_embeddings - first
    return int(getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS)


def _write_job(folder: Path, model: Any, questions: list[Question], windows: Windows) -> None:
    example = {name: torch.tensor(rows[:2]).long() for name, rows in windows.inputs.items()}
    _, draws = write_model(model, example, folder / "model.pt2", dynamic_axes=[1])
    for name, rows in {**windows.inputs, "offsets": windows.offsets}.items():
        np.save(folder / f"{name}.npy", rows)
    contexts = {text: i for i, text in enumerate(dict.fromkeys(q.context for q in questions))}
    entries = [
        {
            "id": q.id,
            "question": q.text,
            "context": contexts[q.context],
            "n_windows": count,
            "answers": q.answers,
        }
        for q, count in zip(questions, windows.counts, strict=True)
    ]
    allows_no_answer = any(question.answers == [] for question in questions)
    content = {
        "allows_no_answer": allows_no_answer,
        "contexts": list(contexts),
        "questions": entries,
    }
    (folder / "questions.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    lines = ["task = qa", "model = model.pt2", "questions = questions.json", "labels = offsets.npy"]
    lines += [f"input = {name}={name}.npy" for name in windows.inputs]
    if not draws:
        lines += ["# This model has no dropout.", "no-dropout = true"]
    (folder / "job.ini").write_text("\n".join(lines) + "\n", "utf-8")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m dropcast.qa", description=__doc__)
    parser.add_argument("--model", required=True, help="a name on the Hub, or a folder")
    parser.add_argument("--data", required=True, type=Path, help="SQuAD, KLUE-MRC or JSON Lines")
    parser.add_argument("--out", required=True, type=Path, help="the folder for the job")
    parser.add_argument("--max-length", type=int, default=384, help="tokens in a window (384)")
    parser.add_argument("--stride", type=int, default=128, help="tokens that windows share (128)")
    parser.add_argument("--overwrite", action="store_true", help="replace a job in that folder")
    options = vars(parser.parse_args(arguments))
    try:
        n_windows = prepare(options.pop("model"), **options)
    except (ImportError, OSError, ValueError) as error:
        print(f"dropcast: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    config = os.path.join(options["out"], "job.ini")
    print(f"dropcast: {n_windows} windows. Give dropcast run --config {config}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
