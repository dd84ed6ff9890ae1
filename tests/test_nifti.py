"""NIfTI files are read as nibabel reads them, and prepared as MONAI prepares them."""

import gzip
import struct

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

from harness import Function, assert_close

SHAPE = (7, 6, 5)


def affine_of(spacing=(1, 1, 1), order=(0, 1, 2), turn=0.0):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([turn, turn / 2, 0]).as_matrix()[:, order] * spacing
    affine[:3, 3] = 11, -20, 3.5
    return affine


def save(path, values, affine=None, kind=nib.Nifti1Image):
    path.parent.mkdir(exist_ok=True)
    values = np.asarray(values)
    nib.save(kind(values, affine_of() if affine is None else affine, dtype=values.dtype), path)
    return path


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    path = tmp_path_factory.mktemp("identity") / "identity.pt"
    torch.jit.script(torch.nn.Identity()).save(path)
    return path


def as_read(lab, model, path, *options):
    return lab.run(model, path, "--no-dropout", *options).mean


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
def test_every_type_of_number(lab, identity, kind, order):
    for number, dtype in enumerate(("u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")):
        header = kind.header_class(endianness=order)
        header.set_data_dtype(dtype)
        header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"far in " * 200))
        # Whole numbers get a slope and an intercept.
        values = np.random.default_rng(number).normal(size=(*SHAPE, 2)) * 40
        path = lab.path(".nii" + ".gz" * (number % 2))
        nib.save(kind(values, affine_of(), header), path)
        expected = nib.load(path).get_fdata()
        assert_close(as_read(lab, identity, path)[0], np.moveaxis(expected, 3, 0), 1e-6)


def patched(lab, offset, layout, *values, suffix=".nii"):
    content = bytearray(
        save(lab.path(".nii"), np.arange(210, dtype="f4").reshape(SHAPE)).read_bytes()
    )
    struct.pack_into(layout, content, offset, *values)
    path = lab.path(suffix)
    path.write_bytes(gzip.compress(content) if suffix.endswith(".gz") else content)
    return path


@pytest.mark.parametrize("slope", [0, np.nan, np.inf])
def test_a_slope_that_means_no_scaling(lab, identity, slope):
    values = as_read(lab, identity, patched(lab, 112, "<2f", slope, 9))
    assert values.ravel().tolist() == list(range(210))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ((40, "<h", 9), "9 axes"),
        ((42, "<h", -7), "damaged or empty"),
        ((42, "<3h", 32000, 32000, 32000), "the limit is"),
        ((42, "<3h", 1000, 1000, 1000), "can't hold"),
        ((40, "<6h", 5, 7, 3, 1, 2, 5), "more than three axes"),
        ((70, "<h", 32), "no plain number"),
        ((108, "<f", 1e30), "can't hold"),
        ((108, "<f", np.nan), "can't hold"),
        ((112, "<2f", 2, np.inf), "intercept"),
        ((280, "<4f", 0, 0, 0, 0), "no place or no size"),
        ((344, "<3s", b"ni1"), "header of a pair"),
        ((0, "<i", 7), "is no NIfTI file"),
    ],
)
def test_a_damaged_header(lab, identity, patch, message, suffix):
    path = patched(lab, *patch, suffix=suffix)
    refusal = lab.refusal(identity, path, "--no-dropout")
    assert message in refusal
    assert path.name in refusal


@pytest.mark.parametrize("damage", [lambda x: x[:-60], lambda x: x[:-6] + b"ab" + x[-4:]])
def test_a_damaged_stream(lab, identity, damage):
    path = save(lab.path(".nii.gz"), np.random.default_rng(0).normal(size=(20, 20, 20)))
    path.write_bytes(damage(path.read_bytes()))
    assert "cut short or damaged" in lab.refusal(identity, path, "--no-dropout")


@pytest.mark.parametrize("seed", range(12))
def test_preparation_is_monais(lab, identity, seed):
    random = np.random.default_rng(seed)
    spacing = random.uniform(0.5, 2, 3) * random.choice([-1, 1], 3)
    image = nib.Nifti1Image(random.normal(size=(9, 12, 7, 2)).astype("f4").clip(0), None)
    affine = affine_of(spacing, random.permutation(3), random.uniform(-0.4, 0.4))
    if seed % 3 == 2:
        image.header.set_zooms([*np.abs(spacing), 1])
    else:
        (image.set_sform, image.set_qform)[seed % 3](affine, 1)
    nib.save(image, path := lab.path(".nii.gz"))
    codes = "".join(random.choice(list(pair)) for pair in random.permutation(["LR", "PA", "IS"]))
    wanted = random.uniform(0.6, 1.8, 3)
    kind, how = [
        ("case", {"channel_wise": True}),
        ("case-joint", {}),
        ("case-nonzero", {"channel_wise": True, "nonzero": True}),
    ][seed // 4]
    image = nib.load(path)
    expected = MetaTensor(np.moveaxis(image.get_fdata(), 3, 0), affine=torch.tensor(image.affine))
    expected = transforms.Orientation(codes, labels=None)(expected)
    options = ["--orientation", codes, "--clip", "0,1.5", "--normalize", kind]
    # Rounding decides which interpolated values are 0.
    if kind != "case-nonzero":
        expected = transforms.Spacing(wanted)(expected)
        options += ["--spacing", ",".join(map(str, wanted))]
    expected = transforms.NormalizeIntensity(**how)(expected.clamp(0, 1.5))
    assert_close(as_read(lab, identity, path, *options)[0], expected.numpy())


def test_the_files_of_a_folder(lab):
    values = np.random.default_rng(0).normal(size=(2, 2, *SHAPE)).astype("f4")
    folder = lab.path()
    for case, name in enumerate("ab"):
        for channel in range(2):
            save(folder / f"{name}_000{channel}.nii.gz", values[case, channel])
    (folder / "._a_0000.nii.gz").write_text("what macOS leaves")
    (folder / "dataset.json").write_text("{}")
    (folder / "b_0001.nii.gz").rename(folder / "b_0001.NII.GZ")
    two, one = (lab.export(Function(lambda _, x: x + 0), torch.ones(2, n, *SHAPE)) for n in (2, 1))
    results = lab.run(two, folder, "--no-dropout")
    assert results.to_pandas().name.tolist() == ["a", "b"]
    assert_close(results.mean, values)
    # A model of one channel can only take each file as a case.
    assert_close(as_read(lab, one, folder), values.reshape(4, 1, *SHAPE))
    save(folder / "a_0001.nii.gz", values[0, 1], affine_of((1, 1, 2)))
    assert "a_0001.nii.gz is on another grid" in lab.refusal(two, folder, "--no-dropout")
    save(folder / "a_0001.nii", values[0, 1])
    assert "two files for the case a_0001" in lab.refusal(two, folder, "--no-dropout")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--orientation", "RAL"], "one each of"),
        (["--spacing", "1,2"], "one size, or three"),
        (["--spacing", "1e-4"], "the limit is"),
        (["--clip", "3,1"], "the lowest value and then"),
        (["--normalize", "cases"], "case-nonzero"),
        (["--resize", "4"], "not for NIfTI"),
        (["--window", "4"], "--task segmentation"),
    ],
)
def test_options_that_do_not_fit(lab, identity, options, message):
    path = save(lab.path(".nii"), np.ones(SHAPE, "f4"))
    assert message in lab.refusal(identity, path, "--no-dropout", *options)


def test_spacing_needs_an_affine_without_shear(lab, identity):
    options = "--no-dropout", "--spacing", "2"
    assert "have an affine" in lab.refusal(identity, np.ones((1, 1, *SHAPE), "f4"), *options)
    tilted = affine_of()
    tilted[1, 2] = 0.2
    path = save(lab.path(".nii"), np.ones(SHAPE, "f4"), tilted)
    assert "not at right angles" in lab.refusal(identity, path, *options)


def test_arrays_are_clipped_and_normalised_too(lab, identity):
    x = torch.randn(3, 2, 4, 5)
    expected = torch.nn.functional.instance_norm(x.clamp(-1, 1), eps=0)
    assert_close(as_read(lab, identity, x, "--clip=-1,1", "--normalize", "case"), expected)
