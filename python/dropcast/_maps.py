"""The maps of each case of a finished run."""

import gzip
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

_NIFTI_TYPES = {2: np.uint8, 8: np.int32, 16: np.float32}


def _read_own_nifti(path: Path) -> npt.NDArray[Any]:
    """Only for what dropcast writes: little-endian, unscaled, and without extensions."""
    content = gzip.decompress(path.read_bytes())
    (n_header_bytes,) = struct.unpack_from("<i", content)
    if n_header_bytes == 348:
        n_axes, *sizes, code = struct.unpack_from("<8h14xh", content, 40)
    else:
        code, n_axes, *sizes = struct.unpack_from("<h2x8q", content, 12)
    values = np.frombuffer(content, _NIFTI_TYPES[code], offset=n_header_bytes + 4)
    return values.reshape(sizes[:n_axes], order="F")


class CaseMaps(Mapping[str, npt.NDArray[Any]]):
    """As items or attributes. Each is read when it is asked for."""

    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}
        self._owner: object = None  # Of files that go with it.

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        path = self.paths[name]
        return np.load(path, mmap_mode="r") if path.suffix == ".npy" else _read_own_nifti(path)

    def __getattr__(self, name: str) -> npt.NDArray[Any]:
        if name not in vars(self).get("paths", ()):
            raise AttributeError(f"this case has no {name}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"CaseMaps({', '.join(self)})"


def find_cases(folder: Path, files: list[str], owner: object = None) -> dict[str, CaseMaps]:
    cases: dict[str, CaseMaps] = {}
    for path in map(Path, files):
        if path.parts[0] == "cases" and path.suffix != ".png":
            case = cases.setdefault("/".join(path.parts[1:-1]), CaseMaps())
            case.paths[path.name.partition(".")[0]] = folder / path
            case._owner = owner
    # The cases of an array are named by their rows.
    return dict(
        sorted(cases.items(), key=lambda item: item[0].zfill(10) if item[0].isdigit() else item[0])
    )
