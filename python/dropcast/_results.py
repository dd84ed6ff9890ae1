"""The files of a finished run, mapped into memory."""

import csv
import io
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from dropcast._maps import find_cases

Array = npt.NDArray[Any]
_TEXT_COLUMNS = (
    "name",
    "prediction_name",
    "label_name",
    "id",
    "answer",
    "word",
    "text",
    "text_pair",
    "target",
)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class Results(Mapping[str, Array]):
    """The arrays of a finished run, memory-mapped, as items or attributes, and its `summary`.

    A segmentation of cases has each one's maps in `cases`, by its name.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.summary: dict[str, Any] = json.loads(Path(folder, "summary.json").read_text("utf-8"))
        self.cases = find_cases(Path(folder).absolute(), self.summary["files"])
        paths = [Path(folder, name) for name in self.summary["files"] if "/" not in name]
        self._arrays: dict[str, Array] = {
            path.stem: np.load(path, mmap_mode="r") for path in paths if path.suffix == ".npy"
        }
        self._texts = {
            path.name: _mapped(path) for path in paths if path.suffix != ".npy" and path.exists()
        }

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "most_uncertain":
            raise AttributeError("these results list no rows. Run with most_uncertain=K")
        if name not in self._arrays:
            raise AttributeError(f"these results have no {name}. They have: {', '.join(self)}")
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self)]

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_texts": {name: text[:] for name, text in self._texts.items()}}

    def __repr__(self) -> str:
        settings = self.summary["settings"]
        members = f"{len(self.summary['members'])} members x " if "members" in self.summary else ""
        lines = [
            f"Results: {settings['task']}, {self.summary['rows']} rows x "
            f"{members}{settings['samples']} samples"
        ]
        width = max(map(len, [*self, *self.metrics]), default=0)
        lines += [
            f"  {name:{width}}  {value:.4g}"
            for name, value in self.metrics.items()
            if isinstance(value, float)
        ]
        lines += [
            f"  {name:{width}}  {array.dtype} {list(array.shape)}" for name, array in self.items()
        ]
        return "\n".join(lines)

    @property
    def metrics(self) -> dict[str, Any]:
        """Empty for a run without labels."""
        return dict(self.summary["metrics"])

    @property
    def most_uncertain(self) -> npt.NDArray[np.int64]:
        """The indices of the rows that `most_uncertain=K` has chosen, the first choice first."""
        if "most_uncertain.csv" not in self._texts:
            raise AttributeError  # Python then asks `__getattr__`, which says why.
        text = self._texts["most_uncertain.csv"][:].decode(errors="replace")
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        return np.array([line["row"] for line in csv.DictReader(io.StringIO(text, ""))], np.int64)

    @property
    def report(self) -> str:
        """The report's HTML."""
        return self._texts["report.html"][:].decode(errors="replace")

    def to_pandas(self, name: str = "predictions") -> Any:
        """predictions.csv as a DataFrame, indexed by the row; or words.csv or tokens.csv."""
        import pandas

        if f"{name}.csv" not in self._texts:
            remedy = '. Add "predictions" to keep' * (name == "predictions")
            raise ValueError(f"these results have no table of {name}{remedy}")
        table = pandas.read_csv(
            io.BytesIO(self._texts[f"{name}.csv"][:]),
            converters=dict.fromkeys(_TEXT_COLUMNS, str),
            encoding_errors="replace",
        )
        for column in table.columns.intersection(_TEXT_COLUMNS):
            # The file has a quote before text that a spreadsheet would run.
            table[column] = table[column].str.replace(r"^'([-=+@\t\r])", r"\1", regex=True)
        return table.set_index(table.columns[0])
