"""Prepares a Hugging Face question-answering model and a data set as a job for dropcast."""

import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dropcast import _pretrained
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
    _pretrained.check_free(out, overwrite)
    questions = read_questions(data)
    model, tokenizer = _pretrained.load(model_name, "QuestionAnswering", "question answering")
    limit = min(_MOST_TOKENS, _pretrained.longest_input(model, _MOST_TOKENS))
    if not 16 <= max_length <= limit:
        raise ValueError(f"--max-length must be from 16 to {limit} for this model")
    if not 0 <= stride <= max_length - 8:
        raise ValueError("--stride, by which windows overlap, must be from 0 to --max-length - 8")
    windows = cut_windows(tokenizer, questions, max_length, stride)
    accepted = inspect.signature(model.forward).parameters
    windows.inputs = {name: rows for name, rows in windows.inputs.items() if name in accepted}
    with _pretrained.drafting(out) as draft:
        _write_job(draft, model, questions, windows)
    return len(windows.offsets)


def _write_job(folder: Path, model: Any, questions: list[Question], windows: Windows) -> None:
    example = {name: torch.tensor(rows[:2]).long() for name, rows in windows.inputs.items()}
    lines = ["task = qa", "questions = questions.json", "labels = offsets.npy"]
    _pretrained.write_job(folder, model, example, windows.inputs, lines)
    np.save(folder / "offsets.npy", windows.offsets)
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


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _pretrained.parser_for("qa", __doc__, "SQuAD, KLUE-MRC or JSON Lines")
    parser.add_argument("--max-length", type=int, default=384, help="tokens in a window (384)")
    parser.add_argument("--stride", type=int, default=128, help="tokens that windows share (128)")
    return _pretrained.run_command(prepare, parser.parse_args(arguments), "windows")


if __name__ == "__main__":
    sys.exit(main())
