"""Runs clang-tidy on all C++ in a few large units, since parsing LibTorch is what takes time."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ("consumer", "fuzz", "many_jobs")


def flags_of(build: str) -> list[str]:
    """The definitions and the include paths with which the build compiles the library."""
    entries = json.loads((ROOT / build / "compile_commands.json").read_text())
    command = next(entry["command"] for entry in entries if "drop_vector" in entry["file"])
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-D", "-I"))]
    flags += [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]
    environment = Path(words[0]).parents[1]
    return [
        *flags,
        "-std=c++20",
        "-fopenmp",
        f"--gcc-toolchain={environment}",
        f"-isystem{environment}/include",
        "--target=x86_64-conda-linux-gnu",
        f"--sysroot={environment}/x86_64-conda-linux-gnu/sysroot",
    ]


def tidy(name: str, sources: list[Path]) -> int:
    build = "build-cuda" if name == "cuda" else "build"
    unit = ROOT / build / f"tidy_{name}.cpp"
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = [*flags_of(build), "-DHWY_COMPILE_ONLY_STATIC"]
    status = subprocess.run(
        ["clang-tidy", "--quiet", str(unit), "--", *flags], check=False
    ).returncode
    print(
        f"clang-tidy {name}: {len(sources)} files, {'failed' if status else 'passed'}", flush=True
    )
    return status


def main() -> int:
    sources = sorted([*ROOT.glob("src/*/*.cpp"), *ROOT.glob("tests/*/*.cpp")])
    units: dict[str, list[Path]] = {}
    for source in sources:
        name = "library" if source.parents[1].name == "src" else "tests"
        if source.stem.endswith("_cuda"):
            name = "cuda"
        elif source.stem.endswith("_vector") or source.parent.name in PROGRAMS:
            name = f"{source.parent.name}_{source.stem}"
        elif source.parent.name in (
            "model",
            "sites",
            "canonical",
            "axes",
            "plan",
            "audit",
            "random",
            "kernels",
            "sampler",
            "data",
        ):
            name = "engine"
        units.setdefault(name, []).append(source)
    jobs = sorted(units.items(), key=lambda unit: -len(unit[1]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return max(pool.map(lambda job: tidy(*job), jobs))


if __name__ == "__main__":
    sys.exit(main())
