"""The commands of the manual run as they are written, and what it names exists."""

import json
import os
import re
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import dropcast
from harness import PROGRAM, ROOT, SHARES_GPU, call, mlp
from manual import PAGES, steps_of
from test_cases import network
from test_qa import make_records, save_model
from test_text import make_model, make_tokenizer

# These install, build or need a cluster. The values say what runs them.
ELSEWHERE = {
    r"launch/demo\.sh|tests/run\.sh": ".ci/run",
    r"pip install|cmake ": "tests/test_install.py",
    r"rattler-build|conda create": "tests/packages.sh",
    r"sbatch|.* --hosts ": "tests/test_slurm.py",
    r"tests/(bundle|gpu)\.sh": "a host with a GPU",
}
RUNNABLE = {
    page.name: steps
    for page in PAGES
    if (steps := [step for step in steps_of(page) if not re.match("|".join(ELSEWHERE), step[1])])
}


def make_files(model, x):
    """What the pages take the reader to have."""
    for name in ("launch", "slurm"):
        os.symlink(ROOT / name, name)
    dropcast.export(model, x, "model.pt2")
    np.save("x.npy", x)
    dropcast.export(mlp(2, 1), x[:, :2], "prices.pt2")
    with open("table.csv", "w") as table:
        table.write("address,rooms,age,price\nElm Street 1,3,20,1.5\nOak Road 2,4,7,2.25\n")
    convnet = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), mlp(4 * 28 * 28, 2))
    dropcast.export(convnet, torch.ones(2, 3, 224, 224), "images.pt2")
    for name in ("cat", "dog"):
        os.makedirs(f"val/{name}")
        Image.new("RGB", (300, 260), (len(name), ord(name[0]), 9)).save(f"val/{name}/1.jpg")
    dropcast.export(network(), torch.ones(2, 1, 16, 16, 16), "unet.pt2")
    for folder in ("imagesTs", "labelsTs"):
        os.mkdir(folder)
        values = np.random.default_rng(0).integers(3, size=(30, 28, 20), dtype="int16")
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"{folder}/liver_1.nii.gz")
    for part in (make_model("classifier"), make_tokenizer()):
        part.save_pretrained("my-classifier")
    with open("reviews.csv", "w") as reviews:
        reviews.write("text,label\na fine film,yes\na dull one,no\n")
    save_model("my-model", n_positions=384)
    with open("questions.jsonl", "w") as questions:
        questions.writelines(json.dumps(record) + "\n" for record in make_records()[:4])


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_commands_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}:{os.path.dirname(sys.executable)}", prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"), prepend=":")
    if SHARES_GPU:  # The pages have more ranks than this host has GPUs.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    x = torch.randn(20, 12)
    names = {"model": mlp(), "x": x, "y": torch.randint(5, (20,)), "example_inputs": x}
    make_files(names["model"], x)
    for language, text in RUNNABLE[page]:
        if language == "python":
            exec(text, names)
            continue
        process = subprocess.run(["bash", "-c", text], capture_output=True, text=True, check=False)
        assert process.returncode == 0, text + process.stderr
        if out := re.search(r" run .*--out (\S+)", text):
            results = dropcast.Results(out[1])
            assert all(np.isfinite(x.mean).all() for x in results.cases.values() or [results])


def test_every_option_and_link_exists():
    helps = [call(name, "--help").stdout for name in ("run", "inspect", "scaling", "compare")]
    helps += [
        (ROOT / name).read_text()
        for name in (
            "launch/setup.sh",
            "launch/dropcast-mpirun.in",
            "python/dropcast/qa.py",
            "python/dropcast/text.py",
        )
    ]
    others = r"--(mpi|gpus-per-\w+|bind-to|variant|no-deps|every|version|text-column)"
    known = set(re.findall(r"--[a-z][a-z-]+", "".join(helps)))
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        assert {
            o for o in re.findall(r"--[a-z][a-z-]+", prose) if not re.fullmatch(others, o)
        } <= known
        assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#]+)", prose))


def test_a_folder_includes_only_those_above_it():
    order = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert sorted(order) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    for source in (ROOT / "src").glob("*/*"):
        included = set(re.findall(r'^#include "(\w+)/', source.read_text(), re.M))
        assert included <= {"dropcast", *order[: order.index(source.parent.name) + 1]}, source
