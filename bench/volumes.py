"""Segments volumes from files to files, beside a loop over MONAI's sliding windows.

bench/run.sh volumes hippocampus FOLDER   trains a U-Net on 16 cases of FOLDER/{images,labels}
bench/run.sh volumes ct                   takes made-up volumes through an untrained network
bench/run.sh volumes large                the memory for 512 x 512 x 600 voxels and 14 classes
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import monai
import nibabel as nib
import numpy as np
import torch
from monai import transforms
from monai.networks import nets
from torch import Tensor, nn

import dropcast


def prepare(path: Path) -> Any:
    image = transforms.LoadImage(ensure_channel_first=True)(path)
    return transforms.NormalizeIntensity(channel_wise=True)(image)


def train(model: nn.Module, cases: list[tuple[Tensor, Tensor]], size: int) -> None:
    crop = transforms.Compose(
        [
            transforms.SpatialPadd(["x", "y"], [size] * 3),
            transforms.RandSpatialCropd(["x", "y"], [size] * 3),
        ]
    )
    loss = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    optimiser, n_steps = torch.optim.Adam(model.parameters()), 400
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=n_steps)
    for _ in range(n_steps):
        batch = [
            crop(dict(zip("xy", cases[i], strict=True))) for i in torch.randint(len(cases), (4,))
        ]
        x, y = (torch.stack([item[key].as_tensor() for item in batch]) for key in "xy")
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def loop(
    model: Callable[[Tensor], Tensor],
    images: Path,
    out: Path,
    size: int,
    n_samples: int,
    batch: int,
) -> None:
    """Each call has `batch` windows, of which as many as can be are copies for the samples."""
    copies = max(n for n in range(1, batch + 1) if n_samples % n == 0)
    for path in sorted(images.iterdir()):
        x = prepare(path)
        sums, entropies = torch.zeros(()), torch.zeros(())
        for _ in range(n_samples // copies):
            stacked = x.as_tensor().expand(copies, -1, -1, -1, -1)
            logits = monai.inferers.sliding_window_inference(
                stacked,
                [size] * 3,
                copies,
                lambda x: model(x.clone(memory_format=torch.contiguous_format)),
                mode="gaussian",
            )
            logs = logits.log_softmax(1)
            p = logs.exp()
            sums, entropies = sums + p.sum(0), entropies - (p * logs).sum((0, 1))
        mean = sums / n_samples
        entropy = torch.special.entr(mean).sum(0)
        maps = {
            "prediction": mean.argmax(0).byte(),
            "mean": mean.movedim(0, -1),
            "entropy": entropy,
            "mutual_information": entropy - entropies / n_samples,
        }
        (folder := out / "cases" / path.name.partition(".")[0]).mkdir(parents=True, exist_ok=True)
        for name, values in maps.items():
            nib.save(nib.Nifti1Image(values.numpy(), x.affine.numpy()), folder / f"{name}.nii.gz")


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(folder: Path, size: int, n_samples: int, *options: str) -> list[str]:
    return [
        *(
            os.environ["DROPCAST_BIN"],
            "run",
            "--task=segmentation",
            "--normalize=case",
            "--overwrite",
            "--quiet",
        ),
        *(f"--model={folder}/model.pt2", f"--input={folder}/images", f"--out={folder}/ours"),
        *(f"--window={size}", f"--samples={n_samples}", *options),
    ]


def compare(name: str, model: nn.Module, folder: Path, size: int, n_samples: int) -> None:
    dropcast.export(model, torch.randn(2, 1, size, size, size), folder / "model.pt2")
    ours = min(
        timed(lambda: subprocess.run(command(folder, size, n_samples), check=True))
        for _ in range(2)
    )
    for module in model.eval().modules():
        module.training = "Dropout" in type(module).__name__
    compiled, seconds = torch.compile(model, dynamic=False), []
    for batch in (1, 4):
        run = partial(loop, compiled, folder / "images", folder / "theirs", size, batch=batch)
        run(batch)
        seconds.append(timed(partial(run, n_samples)))
    print(
        f"| {name} | {n_samples} | {min(seconds):.1f} | {ours:.1f} | {min(seconds) / ours:.1f} |",
        flush=True,
    )


def hippocampus(folder: Path, data: Path) -> None:
    paths, size = sorted((data / "images").iterdir()), 32
    load = transforms.LoadImage(ensure_channel_first=True)
    model = nets.UNet(3, 1, 3, (16, 32, 64), (2, 2), num_res_units=2, dropout=0.1)
    train(model, [(prepare(path), load(data / "labels" / path.name)) for path in paths[:16]], size)
    (folder / "images").mkdir()
    for path in paths[16:]:
        (folder / "images" / path.name).symlink_to(path.resolve())
    compare("hippocampus", model, folder, size, 32)
    subprocess.run(command(folder, size, 32, f"--labels={data}/labels"), check=True)
    dice = monai.metrics.DiceMetric(include_background=False)
    for path in paths[16:]:
        files = (
            folder / "theirs/cases" / path.name.partition(".")[0] / "prediction.nii.gz",
            data / "labels" / path.name,
        )
        dice(*(monai.networks.one_hot(load(file)[None], 3) for file in files))
    ours = json.loads((folder / "ours/summary.json").read_text())["metrics"]["foreground_dice"]
    print(f"Dice: {ours:.4f}, and MONAI's {dice.aggregate().item():.4f}")


def make_volumes(folder: Path, shape: tuple[int, ...], count: int) -> None:
    (folder / "images").mkdir(exist_ok=True)
    for number in range(count):
        coarse = torch.randn(1, 1, *(size // 8 for size in shape))
        values = (nn.functional.interpolate(coarse, shape, mode="trilinear")[0, 0] * 300).short()
        nib.save(nib.Nifti1Image(values.numpy(), np.eye(4)), folder / f"images/ct_{number}.nii.gz")


def ct(folder: Path) -> None:
    make_volumes(folder, (160, 160, 96), 2)
    models = {
        "UNet": nets.UNet(
            3,
            1,
            4,
            (16, 32, 64, 128, 256),
            (2, 2, 2, 2),
            num_res_units=2,
            norm="batch",
            dropout=0.2,
        ),
        "SegResNet": nets.SegResNet(in_channels=1, out_channels=4, dropout_prob=0.2),
    }
    for name, model in models.items():
        compare(name, model, folder, 96, 8)


def large(folder: Path) -> None:
    make_volumes(folder, (512, 512, 600), 1)
    model = nets.UNet(3, 1, 14, (16, 32, 64), (2, 2), dropout=0.2)
    dropcast.export(model, torch.randn(2, 1, 96, 96, 96), folder / "model.pt2")
    began = time.perf_counter()
    process = subprocess.Popen(command(folder, 96, 2))
    peak_kb = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
        peak_kb = int(status.split()[0]) if status else peak_kb
        time.sleep(0.2)
    seconds = time.perf_counter() - began
    print(f"exit code {process.returncode}, {peak_kb / 1e6:.1f} GB, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["hippocampus", "ct", "large"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, help="a folder in which the files stay")
    options = parser.parse_args()
    monai.utils.set_determinism(0)
    print("| Model | M | MONAI, s | dropcast, s | ratio |")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.out or Path(scratch)).mkdir(exist_ok=True)
        if options.part == "hippocampus":
            hippocampus(folder, options.data)
        else:
            {"ct": ct, "large": large}[options.part](folder)


if __name__ == "__main__":
    main()
