import os

import pytest
import torch

from harness import Lab, mlp

os.environ.setdefault("HF_HUB_OFFLINE", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The file of a classifier from 12 numbers to 5 classes, with two sites."""
    torch.manual_seed(1)
    model = mlp()
    model[-1].weight.data *= 6
    return Lab(tmp_path_factory.mktemp("small")).export(model, torch.randn(2, 12))
