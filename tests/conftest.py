import contextlib
import functools
import os

import pytest
import torch

import dropcast
from harness import MOCK_PROGRAM, PROGRAM, SHARES_GPU, Lab, mlp

os.environ.setdefault("HF_HUB_OFFLINE", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _float32_from_python(monkeypatch):
    if SHARES_GPU:
        monkeypatch.setattr(dropcast, "run", functools.partial(dropcast.run, precision="fp32"))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def mock(tmp_path_factory):
    """Runs on the mock GPU of tests/mock_gpu, which only the CPU build has."""
    if not MOCK_PROGRAM.exists():
        pytest.skip("this build has no mock GPU")
    return Lab(tmp_path_factory.mktemp("mock"), MOCK_PROGRAM)


@pytest.fixture
def gpu(request, tmp_path_factory):
    """Runs on the real GPU if there is one, and else on the mock."""
    if SHARES_GPU:
        return Lab(tmp_path_factory.mktemp("gpu"), PROGRAM)
    return request.getfixturevalue("mock")


@pytest.fixture(scope="session")
def clusters():
    """By their number of ranks. They stay up, since a launch takes longer than a small job."""

    @functools.cache
    def cluster(ranks):
        on_gpu = {"devices": [0] * ranks, "precision": "fp32"} if SHARES_GPU else {}
        return stack.enter_context(dropcast.Cluster(ranks, quiet=True, **on_gpu))

    with contextlib.ExitStack() as stack:
        yield cluster


@pytest.fixture
def run(clusters):
    return lambda *arguments, ranks=1, **options: clusters(ranks).run(*arguments, **options)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The file of a classifier from 12 numbers to 5 classes, with two sites."""
    torch.manual_seed(1)
    model = mlp()
    model[-1].weight.data *= 6
    return Lab(tmp_path_factory.mktemp("small")).export(model, torch.randn(2, 12))
