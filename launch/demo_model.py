"""Trains a small dropout classifier on scikit-learn's handwritten digits, and exports it.

The digits are the UCI set of E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import dropcast

N_TRAINING_ROWS = 1000
N_CALIBRATION_ROWS = 200


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(64, 10),
    )
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(25):
        for rows in torch.randperm(len(images)).split(50):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
    return model


def main(folder: Path) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    model = train(images[:N_TRAINING_ROWS], labels[:N_TRAINING_ROWS])
    folder.mkdir(exist_ok=True)
    dropcast.export(model, images, folder / "model.pt2")
    # Conformal sets need calibration rows that are drawn like the others.
    rest = N_TRAINING_ROWS + torch.randperm(len(images) - N_TRAINING_ROWS)
    for prefix, rows in (
        ("calibration_", rest[:N_CALIBRATION_ROWS]),
        ("", rest[N_CALIBRATION_ROWS:]),
    ):
        np.save(folder / f"{prefix}x.npy", images[rows].numpy())
        np.save(folder / f"{prefix}y.npy", labels[rows].numpy())
    # Digits on their side are out of distribution.
    np.save(folder / "ood_x.npy", images[rest[:300]].transpose(2, 3).numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
