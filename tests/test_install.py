"""An installation works outside the checkout, and another CMake project can use it."""

import re
import subprocess

import pytest
import torch

import dropcast
from harness import PROGRAM, ROOT, assert_close

BUILD = PROGRAM.parents[1]


def output_of(*command):
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd="/", check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_installed_program_and_library(lab, small):
    prefix, x, out = lab.folder / "a prefix", torch.ones(4, 12), lab.path()
    expected = lab.run(small, x).mean
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    output_of(
        prefix / "share/dropcast/launch/mpirun.sh", "-n", 1, *lab.arguments(small, x, out=out)
    )
    assert_close(dropcast.Results(out).mean, expected)

    cache = dict(
        re.findall(r"^(\w+):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    )
    if cache["DROPCAST_CUDA"] == "ON":
        return
    options = [
        f"-D{name}={cache[name]}"
        for name in ("CMAKE_C_COMPILER", "CMAKE_CXX_COMPILER", "MPI_C_COMPILER")
    ]
    options.append(f"-DCMAKE_PREFIX_PATH={prefix};{cache.get('CMAKE_PREFIX_PATH', '')}")
    output_of(
        "cmake", "-S", ROOT / "tests/consumer", "-B", lab.folder / "build", "-G", "Ninja", *options
    )
    output_of("cmake", "--build", lab.folder / "build")
    assert float(output_of(lab.folder / "build/consumer", small, lab.path())) == pytest.approx(
        expected.sum(), rel=1e-4
    )
