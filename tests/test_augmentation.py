"""Random transforms, against PIL and their definitions, at the parameters that were drawn."""

import colorsys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from harness import Lab, assert_close
from reference_masks import uniforms

X = torch.rand(2, 3, 12, 16, generator=torch.Generator().manual_seed(0))
FIRST_TRANSFORM = 2**30
EVERY = [
    f"--augment={spec}"
    for spec in (
        "hflip",
        "rotate:20",
        "crop:2",
        "color-jitter:0.1,0.3,0.3,0.05",
        "cutout:1,6",
        "noise:0.05",
    )
]


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    """A model without dropout whose output is its input."""
    return Lab(tmp_path_factory.mktemp("same")).export(nn.Identity(), X)


def rotated(image, u):
    return np.stack([Image.fromarray(channel).rotate(40 * (2 * u[0] - 1)) for channel in image])


def cropped(image, u):
    top, left = (u * 7).astype(int)
    return np.pad(image, ((0, 0), (3, 3), (3, 3)))[:, top : top + 12, left : left + 16]


def cut_out(image, u):
    image = image.copy()
    for y, x in (u.reshape(2, 2) * [12, 16]).astype(int):
        image[:, max(y - 2, 0) : y + 2, max(x - 2, 0) : x + 2] = 0
    return image


def jittered(image, u):
    def turn(pixel):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + 0.2 * (2 * u[3] - 1)) % 1, saturation, value)

    for kind in np.argsort(u[4:]):
        grey, factor = np.tensordot([0.2989, 0.587, 0.114], image, 1), 0.5 + u[kind]
        blend = factor * image + (1 - factor) * [0, grey.mean(), grey, 0][kind]
        image = np.apply_along_axis(turn, 0, image) if kind == 3 else blend.clip(0, 1)
    return image


@pytest.mark.parametrize(
    ("spec", "n_draws", "reference"),
    [
        ("hflip", 1, lambda image, u: image[:, :, ::-1] if u[0] < 0.5 else image),
        ("vflip:0.8", 1, lambda image, u: image[:, ::-1] if u[0] < 0.8 else image),
        ("rotate:40", 1, rotated),
        ("crop:3", 2, cropped),
        ("cutout:2,4", 4, cut_out),
        ("color-jitter:0.5,0.5,0.5,0.2", 8, jittered),
    ],
)
def test_each_transform(lab, same, spec, n_draws, reference):
    draws = uniforms(0, FIRST_TRANSFORM, 6, range(2), (n_draws,))
    expected = [
        [reference(image, u) for image, u in zip(X.numpy(), rows, strict=True)] for rows in draws
    ]
    is_apart = np.abs(lab.samples(same, X, 6, "--augment", spec) - expected) > 1e-5
    # A pixel whose source lies on an edge between two may come from either.
    assert is_apart.mean() <= (0.002 if reference is rotated else 0)


def test_noise_is_normal_and_clamps_only_what_is_in_range(lab, same):
    noise = lab.samples(same, X + 5, 50, "--augment", "noise:0.2,0") - (X + 5).numpy()
    assert (noise.mean(), noise.std(), np.mean(np.abs(noise) > 0.4)) == pytest.approx(
        (0, 0.2, 0.0455), abs=0.004
    )
    assert lab.samples(same, X, 5, "--augment", "noise:0.2").max() == 1
    assert "--normalize" in lab.refusal(same, X + 5, "--augment", "noise:0.2")
    assert "rotate:DEGREES" in lab.refusal(same, X, "--augment", "rotate")


def test_workers_and_ranks_change_nothing_and_a_seed_does(lab):
    x = torch.rand(30, 3, 12, 16)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(560, 3))
    path, options = (
        lab.export(model, x),
        [*EVERY, "--batch-size", 2, "--samples", 5, "--save-samples", "--save-augmented"],
    )
    first, *others = (lab.run(path, x, *options, "--workers", n) for n in (0, 1, 24))
    assert all(other[name].tobytes() == first[name].tobytes() for other in others for name in first)
    assert_close(lab.run(path, x, *options, ranks=3).samples, first.samples)
    assert not np.allclose(lab.run(path, x, *options, "--seed", 1).augmented, first.augmented)
    alone = lab.run(path, x, *options, "--no-dropout", "--normalize", "0.5:2")
    assert np.array_equal(alone.augmented, first.augmented)
    assert_close(alone.samples[3], model.eval()((torch.tensor(first.augmented[3]) - 0.5) / 2))


def test_segmentation_undoes_the_geometry_and_counts_what_was_seen(lab, same):
    options = ["--task", "segmentation", "--augment=hflip", "--augment=crop:3", "--augment=vflip"]
    results = lab.run(same, X, *options, "--labels", X.argmax(1), "--samples", 40, ranks=2)
    assert_close(results.mean, X.softmax(1))
    assert np.abs(results.variance).max() < 1e-9
    assert (results.n_seen[:, 3:-3, 3:-3] == 40).all()
    assert results.n_seen[:, 0, 0].max() < 30
    assert results.summary["metrics"]["miou"] == results.summary["plain_metrics"]["miou"] == 1
    single = lab.run(same, X, *options, "--samples", 1)
    assert (single.mean.transpose(0, 2, 3, 1)[single.n_seen == 0] == np.float32(1 / 3)).all()
    # Turning to the nearest pixel and back may land on a neighbour.
    smooth = torch.linspace(0, 1, 16).expand(2, 3, 12, 16) * torch.tensor([1, -1, 0]).view(3, 1, 1)
    turned = lab.run(same, smooth, "--task", "segmentation", "--augment=rotate:60")
    one_pixel = smooth.softmax(1).diff().abs().max().item()
    np.testing.assert_allclose(turned.mean, smooth.softmax(1), atol=2 * one_pixel)
    assert np.abs(turned.mean - smooth.softmax(1).numpy()).mean() < one_pixel / 10
