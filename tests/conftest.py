import functools
import os

import pytest
import torch

import dropcast
import harness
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


@pytest.fixture(autouse=True, scope="session")
def _usual_variables():
    # Importing these sets variables, which would look like a test's own.
    import sklearn  # noqa: F401
    import torch._dynamo  # noqa: F401

    harness.USUAL_VARIABLES.update(harness.variables())


@pytest.fixture
def run():
    return lambda *arguments, ranks=1, **options: harness.cluster_of(ranks).run(
        *arguments, **options
    )


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The file of a classifier from 12 numbers to 5 classes, with two sites."""
    torch.manual_seed(1)
    model = mlp()
    model[-1].weight.data *= 6
    return Lab(tmp_path_factory.mktemp("small")).export(model, torch.randn(2, 12))
