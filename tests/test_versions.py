"""A file from either end of the supported PyTorch versions opens in this build."""

import os
import subprocess

import numpy as np
import pytest

from harness import ROOT, assert_close

WRITE = """
import sys, numpy, torch, dropcast, zoo
model, inputs = zoo.MODELS["encoder"]()
dropcast.export(model, inputs, sys.argv[1] + "/export.pt2")
torch.jit.script(model).save(sys.argv[1] + "/script.pt")
numpy.save(sys.argv[1] + "/x", inputs["x"])
numpy.save(sys.argv[1] + "/y", model.eval()(**inputs).detach())
"""


@pytest.mark.parametrize("environment", ["cpu", "cuda"])
def test_files_of_that_environments_pytorch_open(lab, environment):
    python = ROOT / ".env" / environment / "bin/python"
    if not python.exists():
        pytest.skip(f"the {environment} environment is not installed")
    variables = {**os.environ, "PYTHONPATH": f"{ROOT}/python:{ROOT}/tests"}
    subprocess.run([python, "-c", WRITE, lab.folder], env=variables, check=True)
    for name in ("export.pt2", "script.pt"):
        results = lab.run(lab.folder / name, lab.folder / "x.npy", "--no-dropout")
        assert_close(results.mean, np.load(lab.folder / "y.npy"))
