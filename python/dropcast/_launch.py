"""Where the program is, and how to start it from wherever this process runs."""

import importlib.metadata
import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import torch

_TASK_NUMBERS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
# What would make a new mpirun take itself for a part of the launch that started this process.
_INHERITED = re.compile(
    r"SLURM|PMI|PRTE_(?!MCA_)|OMPI_(?!MCA_|ALLOW_)|(OMPI|PRTE)_MCA_(ess|orte|prte|pmix|plm|ras|schizo|initial_wdir|num_procs)"
)
# Slurm numbers its own steps, such as salloc's shell, from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def find_launcher() -> Path:
    """Beside $DROPCAST_BIN or the dropcast on PATH, or in the checkout that this came from."""
    program = os.environ.get("DROPCAST_BIN") or shutil.which("dropcast")
    if program:
        return Path(program).resolve().with_name("dropcast-mpirun")
    sources = [Path(__file__).resolve().parents[1]]
    for package in importlib.metadata.distributions(name="dropcast"):
        url = json.loads(package.read_text("direct_url.json") or "{}").get("url", "")
        sources.append(Path(url2pathname(urlparse(url).path)))
    for source in sources:
        if (launcher := source.parent / "launch/mpirun.sh").is_file() and source.is_absolute():
            return launcher
    raise FileNotFoundError("the dropcast program is not on PATH, and DROPCAST_BIN is not set")


def task_number() -> int | None:
    """This process's number on its node, if srun, torchrun or mpirun has started it as a task."""
    for name in _TASK_NUMBERS:
        if name in os.environ:
            return int(os.environ[name])
    step = int(os.environ.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP))
    if 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ:
        return int(os.environ.get("SLURM_LOCALID", 0))
    return None


def has_allocation() -> bool:
    """Whether this process has a Slurm job's nodes to itself."""
    return "SLURM_JOB_ID" in os.environ and task_number() is None


def default_ranks() -> int:
    if not has_allocation():
        return 1
    return int(os.environ.get("SLURM_NTASKS") or os.environ.get("SLURM_JOB_NUM_NODES", "1"))


def default_devices(n_ranks: int) -> list[int] | None:
    """The tasks of a node take its GPUs in turn."""
    number = task_number()
    if number is None or not (n_gpus := torch.cuda.device_count()) or n_ranks > n_gpus:
        return None
    return [(number * n_ranks + rank) % n_gpus for rank in range(n_ranks)]


def environment() -> dict[str, str]:
    # OpenMP's idle threads would spin for 0.2 s, on cores that load rows or train the model.
    variables = {"KMP_BLOCKTIME": "1", **os.environ}
    if task_number() is not None:
        return {name: value for name, value in variables.items() if not _INHERITED.match(name)}
    # An interactive shell's step holds the CPUs on which mpirun is to start its helpers.
    return {**variables, "SLURM_OVERLAP": "1"} if has_allocation() else variables
