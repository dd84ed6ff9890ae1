"""Texts with their pairs, targets, labels and ids, from a file, a table or a list."""

import dataclasses
import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dropcast._text_files import NamedClass, Table, as_columns, read_table, with_class_names

IGNORED = -100
# What each column is usually called, in lower case.
_NAMES = {
    "text": (
        "text",
        "sentence",
        "sentence1",
        "premise",
        "question1",
        "text_a",
        "review",
        "tweet",
        "source",
        "src",
        "prompt",
        "document",
        "article",
    ),
    "words": ("tokens", "words"),
    "pair": ("text_pair", "sentence2", "hypothesis", "question2", "text_b"),
    "target": (
        "target",
        "targets",
        "translation",
        "mt",
        "hypothesis",
        "summary",
        "output",
        "completion",
    ),
    "label": ("label", "labels", "class", "sentiment"),
    "tags": ("tags", "ner_tags", "labels", "label"),
    "score": ("label", "labels", "score", "quality", "z_mean"),
    "id": ("id", "idx"),
}


@dataclass
class Corpus:
    texts: list[Any]  # For tagging, each may be a list of words.
    pairs: list[str] | None = None
    targets: list[str] | None = None
    labels: list[Any] | None = None
    ids: list[Any] | None = None

    def checked(self, task: str) -> "Corpus":
        if not self.texts:
            raise ValueError("there are no texts")
        for field in dataclasses.fields(self):
            values = getattr(self, field.name)
            if values is not None and len(values) != len(self.texts):
                raise ValueError(
                    f"there are {len(self.texts)} texts and {len(values)} {field.name}"
                )
            if field.name not in ("texts", "pairs", "targets"):
                continue
            for row, value in enumerate(values or ()):
                parts = value if task == "tagging" and isinstance(value, list) else [value]
                if not all(isinstance(part, str) for part in parts):
                    raise ValueError(f"row {row} of the {field.name} is {value!r:.80}, and no text")
        if self.pairs is not None and task in ("tagging", "likelihood"):
            raise ValueError(f"the task {task} takes no pairs of texts")
        if self.targets is not None and task != "likelihood":
            raise ValueError("targets are for the task likelihood")
        return self


def as_list(values: Any) -> list[Any]:
    """With plain lists and numbers in it."""
    plain = values.tolist() if hasattr(values, "tolist") else values
    return [
        as_list(x) if isinstance(x, tuple | list) or getattr(x, "ndim", False) else x for x in plain
    ]


def _column(
    table: Table, role: str, usual: Sequence[str], asked: Mapping[str, Any]
) -> list[Any] | None:
    """One that is given as False is not looked for."""
    if (given := asked.get(role)) is not None and not isinstance(given, str):
        return None if given is False else as_list(given)
    taken = {name for name in asked.values() if isinstance(name, str)}
    wanted = [given.lower()] if given else usual
    found = [name for name in table if str(name).lower() in wanted and (given or name not in taken)]
    found = [given] if given in found else found
    if len(found) > 1 or (not found and (given or role == "text")):
        raise ValueError(
            f"the {role} column must be one of {', '.join(map(str, found or table))}. Name it with "
            f"--{role}-column, or in Python with {_KEYWORDS[role]}"
        )
    return as_list(table[found[0]]) if found else None


_KEYWORDS = {
    "text": "text_column",
    "pair": "pair_column",
    "target": "targets",
    "label": "labels",
    "id": "id_column",
}


def _from_table(table: Table, task: str, asked: Mapping[str, Any]) -> Corpus:
    lower = {str(name).lower() for name in table}
    usual = {
        "text": _NAMES["words" if task == "tagging" and lower & {*_NAMES["words"]} else "text"],
        "pair": _NAMES["pair"] if task in ("classification", "regression") else (),
        "target": _NAMES["target"] if task == "likelihood" else (),
        "label": _NAMES[{"classification": "label", "tagging": "tags"}.get(task, "score")],
        "id": _NAMES["id"],
    }
    if len(table) == 1:
        usual["text"], usual["target"] = tuple(lower), ()
    texts, *others = (_column(table, role, names, asked) for role, names in usual.items())
    corpus = Corpus(texts or [], *others)
    # A column of text that is left out could be the missing half of each row.
    if (task == "likelihood" and corpus.targets is None and "target" not in asked) or (
        usual["pair"] and corpus.pairs is None and not asked.keys() & {"text", "pair"}
    ):
        used = [corpus.texts, corpus.labels, corpus.ids]
        for name, values in table.items():
            is_prose = all(isinstance(x, str) for x in values) and 2 * sum(
                x.count(" ") > 1 for x in values
            ) > len(values)
            if is_prose and as_list(values) not in used:
                role = "target" if task == "likelihood" else "pair"
                remedy = f"--{role}-column ({_KEYWORDS[role]} in Python)"
                raise ValueError(
                    f"the column {name} holds text too. Name it with {remedy}, "
                    f"or say that there is none with --{role}-column '' (False)"
                )
    return corpus


def read_corpus(
    data: Any, task: str, asked: Mapping[str, Any], tags: Collection[str], kind: str | None = None
) -> Corpus:
    """`asked` has a column's name, or the values, for text, pair, target, label and id."""
    asked = {
        role: False if isinstance(x, str) and not x else x
        for role, x in asked.items()
        if x is not None
    }
    if isinstance(data, str | os.PathLike):
        heads = (
            [asked["text"].lower()] if asked.get("text") else [*_NAMES["text"], *_NAMES["words"]]
        )
        table = read_table(Path(data), kind, heads, tags if task == "tagging" else ())
    elif hasattr(data, "features") and hasattr(data, "to_dict"):
        table = with_class_names(data.to_dict(), data.features.to_dict())
    elif isinstance(data, Mapping) or hasattr(data, "columns"):
        table = {name: as_list(data[name]) for name in getattr(data, "columns", data)}
    elif (
        isinstance(data, tuple)
        and len(data) == 2
        and task != "tagging"
        and not isinstance(data[0], str)
    ):
        table = {
            "text": as_list(data[0]),
            "target" if task == "likelihood" else "text_pair": as_list(data[1]),
        }
    elif (rows := as_list(data)) and isinstance(rows[0], Mapping):
        table = as_columns(rows)
    elif (
        rows and task != "tagging" and all(isinstance(row, list) and len(row) == 2 for row in rows)
    ):
        return read_corpus(tuple(map(list, zip(*rows, strict=True))), task, asked, tags)
    else:
        table = {"text": rows}
    return _from_table(table or {"text": []}, task, asked).checked(task)


def _is_missing(label: Any) -> bool:
    return (
        label is None or (isinstance(label, float) and math.isnan(label)) or not str(label).strip()
    )


def class_number(label: Any, names: Sequence[str], row: int) -> int:
    """A name wins over a number, and letter case only counts where it must."""
    if _is_missing(label):
        return IGNORED
    text = str(label.name if isinstance(label, NamedClass) else label).strip()
    if isinstance(label, str | NamedClass):
        for known, wanted in (
            (list(names), text),
            ([name.lower() for name in names], text.lower()),
        ):
            if wanted in known:
                return known.index(wanted)
    try:
        number = float(label)
    except (TypeError, ValueError):
        number = math.nan
    # A data set's own numbers count only for a model whose classes have no names.
    is_foreign = isinstance(label, NamedClass) and not names[0].startswith("LABEL_")
    if number in (-1, IGNORED) or (
        number.is_integer() and 0 <= number < len(names) and not is_foreign
    ):
        return IGNORED if number < 0 else int(number)
    raise ValueError(
        f"row {row} has the label {text!r}, and the classes are {', '.join(names[:30])}. "
        "Rename it, or give the classes' names"
    )


def score_of(label: Any, row: int) -> float:
    try:
        return float(label if isinstance(label, numbers.Number) else label.replace(",", "."))  # type: ignore[arg-type]
    except (AttributeError, ValueError):
        raise ValueError(f"row {row} has the label {label!r}, which is no number") from None
