"""Reads SQuAD 1.1 and 2.0, KLUE-MRC, and the JSON Lines that `datasets` writes."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Question:
    id: str
    text: str
    context: str
    answers: list[str] | None  # Empty if it has no answer, and None if the file does not say.


def read_questions(path: Path) -> list[Question]:
    text = path.read_text("utf-8-sig")
    try:
        documents = [json.loads(text)]
    except json.JSONDecodeError as error:
        lines = enumerate(text.split("\n"), 1)
        if error.msg != "Extra data":
            raise ValueError(f"{path} is not JSON: {error}") from None
        documents = [_parse_line(path, number, line) for number, line in lines if line.strip()]
    records = [record for document in documents for record in _records(document, None)]
    questions = [_question(path, number, record) for number, record in enumerate(records)]
    if not questions:
        raise ValueError(f"{path} holds no questions")
    repeated, count = Counter(question.id for question in questions).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{path} has {count} questions with the id {repeated}")
    # A test set has empty answers throughout, which does not make its questions unanswerable.
    is_labelled = any(question.answers for question in questions)
    for question, record in zip(questions, records, strict=True):
        if not is_labelled and not record.get("is_impossible"):
            question.answers = None
    return questions


def _parse_line(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} of {path} is not JSON: {error.msg}") from None


def _records(node: Any, context: Any) -> Iterator[dict[str, Any]]:
    """The questions at any depth of data, paragraphs and qas, each with its context."""
    if isinstance(node, list):
        for item in node:
            yield from _records(item, context)
    elif isinstance(node, dict):
        context = node.get("context", context)
        inner = [node[key] for key in ("data", "paragraphs", "qas") if key in node]
        yield from _records(inner, context) if inner else [{**node, "context": context}]


def _question(path: Path, number: int, record: dict[str, Any]) -> Question:
    identity = str(record.get("id", record.get("guid", number)))
    for key in ("question", "context"):
        if not isinstance(record.get(key), str):
            raise ValueError(f"question {identity} of {path} has no {key}")
    answers = [] if record.get("is_impossible") else record.get("answers")
    try:
        if answers:
            answers = answers["text"] if isinstance(answers, dict) else [a["text"] for a in answers]
        if isinstance(answers, str):
            answers = [answers]
        texts = None if answers is None else [str(answer) for answer in answers]
    except (KeyError, TypeError):
        raise ValueError(f"the answers of question {identity} of {path} have no text") from None
    return Question(identity, record["question"], record["context"], texts)
