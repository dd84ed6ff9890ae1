"""Reads CSV, JSON Lines, Parquet, plain text and CoNLL files, as columns by their names."""

import contextlib
import csv
import io
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

Table = dict[str, list[Any]]
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    ".txt": "text",
}
_MOST_TITLE_LINES = 5


def read_table(
    path: Path, kind: str | None, heads: Collection[str], tags: Collection[str]
) -> Table:
    """A CSV file's header has one of `heads`, in lower case. With `tags`, text may be CoNLL."""
    is_given, kind = kind is not None, kind or FORMATS.get(path.suffix.lower(), "text")
    if kind == "parquet":
        return _read_parquet(path)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {path} is not UTF-8. Save the file so") from None
    if kind == "csv":
        return _read_csv(path, text, heads)
    lines = text.split("\n")
    if kind == "jsonl":
        return as_columns(_read_json(path, text))
    if kind == "conll" or (not is_given and tags and _looks_like_conll(lines, tags)):
        return _read_conll(path, lines)
    return {"text": [line.strip() for line in lines if line.strip()]}


def as_columns(records: list[dict[str, Any]]) -> Table:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _read_json(path: Path, text: str) -> list[dict[str, Any]]:
    is_one_list = text.lstrip().startswith("[")
    records: list[Any] = []
    for number, line in enumerate([text] if is_one_list else text.split("\n")):
        if not line.strip():
            continue
        try:
            records += json.loads(line) if is_one_list else [json.loads(line)]
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number + error.lineno} of {path} is not JSON: {error.msg}"
            ) from None
    return [record if isinstance(record, dict) else {"text": record} for record in records]


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    content = parquet.read_table(path)
    notes = json.loads((content.schema.metadata or {}).get(b"huggingface", "{}"))
    return with_class_names(content.to_pydict(), notes.get("info", {}).get("features", {}))


class NamedClass(int):
    """A data set's number for a class, which need not be the model's."""

    name: str


def with_class_names(table: Table, features: dict[str, Any]) -> Table:
    """`features` are as `datasets` describes its columns."""

    def named(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [named(item, names) for item in value]
        if value is None or value < 0:
            return value
        number = NamedClass(value)
        number.name = names[value]
        return number

    for column, feature in features.items():
        names = feature.get("feature", feature).get("names") if isinstance(feature, dict) else None
        if isinstance(names, list) and column in table:
            table[column] = named(table[column], names)
    return table


def _rows_of(text: str, separator: str, quotes: bool) -> Iterator[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text, ""), delimiter=separator, quoting=quoting, strict=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is damaged: {error}") from None


def _find_header(text: str, heads: Collection[str]) -> tuple[str, int] | None:
    """The separator and the lines before it. The first line to fit wins, with its most columns."""
    for number, line in enumerate(text.lstrip().split("\n", _MOST_TITLE_LINES + 1)[:-1]):
        names = {
            separator: next(csv.reader([line], delimiter=separator), []) for separator in "\t,;|"
        }
        fitting = [
            key
            for key, cells in names.items()
            if {cell.strip().lower() for cell in cells} & {*heads}
        ]
        if fitting:
            return max(fitting, key=lambda key: len(names[key])), number
    return None


def _read_csv(path: Path, text: str, heads: Collection[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if (header := _find_header(text + "\n", heads)) is None:
        first = text.lstrip().partition("\n")[0][:200]
        raise ValueError(
            f"{path} has no header with one of {', '.join(heads)}. Give --text-column. "
            f"It begins: {first}"
        )
    separator, n_titles = header
    n_before = text[: len(text) - len(text.lstrip())].count("\n") + n_titles
    text = "\n" * n_before + text.split("\n", n_before)[-1]
    # Between tabs, as in GLUE's files, a quote is often an ordinary character.
    unquoted: Table = {}
    if separator == "\t":
        with contextlib.suppress(ValueError):
            unquoted = _split_cells(text, separator, quotes=False)
    try:
        table = _split_cells(text, separator, quotes=True)
    except ValueError as error:
        if unquoted:
            return unquoted
        raise ValueError(f"in {path}, {error}") from None
    # Where every line has all of its cells, two quotes that would join lines are no pair.
    joins_rows = len(unquoted) > 1 and _count_rows(unquoted) > _count_rows(table)
    return unquoted if joins_rows else table


def _count_rows(table: Table) -> int:
    return len(next(iter(table.values())))


def _split_cells(text: str, separator: str, quotes: bool) -> Table:
    (_, names), *rows = _rows_of(text, separator, quotes)
    for number, row in rows:
        if len(row) != len(names):
            raise ValueError(f"line {number} has {len(row)} cells, and the header {len(names)}")
    if len(set(named := [name.strip() for name in names if name.strip()])) < len(named):
        raise ValueError("two columns have the same name")
    return {name.strip(): [row[i] for _, row in rows] for i, name in enumerate(names)}


def _looks_like_conll(lines: list[str], tags: Collection[str]) -> bool:
    """Most lines end in a tag, or all are single words and some are blank."""
    fields = [line.split() for line in lines if line.strip()]
    if all(len(line) == 1 for line in fields):
        return "\n\n" in "\n".join(map(str.strip, lines)).strip()
    return 2 * sum(len(line) > 1 and line[-1] in tags for line in fields) > len(fields)


def _read_conll(path: Path, lines: list[str]) -> Table:
    """A word is the first field of a line, after any number, and its tag the last."""
    sentences: list[list[list[str]]] = [[]]
    for line in lines:
        fields = line.rstrip().split("\t") if "\t" in line.strip() else line.split()
        if not fields or fields[0] == "-DOCSTART-":
            sentences.append([])
        elif not (
            line.startswith("# ") and not sentences[-1] and ("=" in line or line.startswith("# id"))
        ):
            sentences[-1].append(fields)
    sentences = [sentence for sentence in sentences if sentence]
    if len(widths := {len(fields) for sentence in sentences for fields in sentence}) > 1:
        odd = next(
            fields
            for sentence in sentences
            for fields in sentence
            if len(fields) != len(sentences[0][0])
        )
        raise ValueError(
            f"the lines of {path} differ in their number of fields, as at: {' '.join(odd)}"
        )
    is_numbered = min(widths, default=0) > 2 and all(
        fields[0] == str(number)
        for sentence in sentences
        for number, fields in enumerate(sentence, 1)
    )
    table: Table = {
        "tokens": [[fields[is_numbered] for fields in sentence] for sentence in sentences]
    }
    if widths != {1}:
        table["tags"] = [[fields[-1] for fields in sentence] for sentence in sentences]
    return table
