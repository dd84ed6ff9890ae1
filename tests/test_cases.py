"""Volumes and large images in sliding windows, against MONAI."""

import json
import os
import signal
import subprocess
import time

import monai
import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from PIL import Image
from scipy import stats
from sklearn import metrics as sk
from torch import nn

import dropcast
from harness import Lab, assert_close, command
from test_memory import peak_kb
from test_nifti import affine_of, save

WINDOW = (8, 12, 8)
SEGMENT = ("--task", "segmentation", "--window", "8,12,8")
SIZES = {"liver_1": (19, 14, 11), "liver_10": (5, 27, 8), "liver_2": (8, 12, 8)}
MAPS = ("prediction", "mean", "entropy", "mutual_information")


def network(n_axes=3, n_inputs=1, n_outputs=3):
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[n_axes - 1]
    model = nn.Sequential(
        *(conv(n_inputs, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU(), nn.Dropout(0.3)),
        conv(6, n_outputs, 3, padding=1),
    )
    model[-1].weight.data *= 5
    return model.eval()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A model and its file, and folders of images and labels."""
    torch.manual_seed(0)
    lab = Lab(tmp_path_factory.mktemp("study"))
    lab.model = network()
    lab.file = lab.export(lab.model, torch.randn(2, 1, *WINDOW))
    lab.images, lab.labels, lab.affine = (
        lab.path(),
        lab.path(),
        affine_of((2, -1, 1.5), (1, 2, 0), 0.1),
    )
    lab.affine = lab.affine.astype("f4").astype(float)  # As a file holds it.
    lab.x, lab.y = {}, {}
    for name, size in SIZES.items():
        x = lab.x[name] = torch.randn(1, 1, *size)
        y = lab.y[name] = (blended(lab.model, x) + torch.randn(3, *size)).argmax(0).numpy()
        y[y == (2 if name == "liver_2" else 3)] = 0
        save(lab.images / f"{name}.nii.gz", x[0, 0], lab.affine)
        save(lab.labels / f"{name}.nii.gz", y.astype("f4"), lab.affine)
    return lab


@torch.no_grad()
def blended(model, x, window=WINDOW, overlap=0.25, mode="gaussian"):
    return sliding_window_inference(x, window, 4, model, overlap, mode)[0]


def probabilities(logits):
    return logits.softmax(0).movedim(0, -1).numpy()


def assert_same_cases(results, expected):
    assert list(results.cases) == list(expected.cases)
    for name, maps in expected.cases.items():
        for kind in MAPS:
            np.testing.assert_allclose(results.cases[name][kind], maps[kind], atol=3e-6)
    for name in expected:
        if name != "most_uncertain_pictures":
            np.testing.assert_allclose(results[name], expected[name], 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("overlap", "mode", "ranks"),
    [(0.25, "gaussian", 1), (0.7, "gaussian", 3), (0, "constant", 2), (0.5, "constant", 1)],
)
def test_the_plain_pass_is_monais(lab, study, overlap, mode, ranks):
    options = "--no-dropout", "--overlap", overlap, "--blend", mode
    results = lab.run(study.file, study.images, *SEGMENT, *options, ranks=ranks)
    for name, x in study.x.items():
        expected = probabilities(blended(study.model, x, WINDOW, overlap, mode))
        files = {kind: nib.load(results.folder / f"cases/{name}/{kind}.nii.gz") for kind in MAPS}
        np.testing.assert_allclose(files["mean"].get_fdata(), expected, atol=1e-5)
        assert_close(files["entropy"].get_fdata(), stats.entropy(expected, axis=-1))
        assert (files["prediction"].get_fdata() == expected.argmax(-1)).all()
        assert not files["mutual_information"].get_fdata().any()
        for kind, file in files.items():
            np.testing.assert_allclose(file.affine, study.affine, atol=1e-6)
            assert np.array_equal(results.cases[name][kind], file.get_fdata())


def test_the_sampled_maps_are_monais_within_error(lab, study):
    n, name = 400, "liver_1"
    results = lab.run(study.file, study.images / f"{name}.nii.gz", *SEGMENT, "--samples", n)
    study.model.train()
    theirs = np.stack([probabilities(blended(study.model, study.x[name])) for _ in range(n)])
    study.model.eval()
    maps, entropies = results.cases[name], stats.entropy(theirs, axis=-1)
    for ours, samples in ((maps.mean, theirs), (maps.entropy - maps.mutual_information, entropies)):
        z = (ours - samples.mean(0)) / (samples.std(0) * np.sqrt(2 / n) + 1e-4)
        assert 0.7 < np.mean(z**2) < 1.2
    volumes = np.stack([(theirs.argmax(-1) == k).sum((1, 2, 3)) * 3e-3 for k in (1, 2)], 1)
    assert_close(results.volume_lower[0], np.quantile(volumes, 0.05, 0), 0.005)
    assert_close(results.volume_upper[0], np.quantile(volumes, 0.95, 0), 0.005)
    assert_close(results.volume_variation[0], volumes.std(0) / volumes.mean(0), 0.1)


@pytest.mark.parametrize("n_outputs", [1, 4])
@pytest.mark.parametrize(
    "options", [[], ["--multi-label"], ["--augment", "hflip", "--augment", "dflip"]]
)
def test_a_window_that_is_the_row_gives_the_rows_results(lab, n_outputs, options):
    x = torch.randn(3, 2, *WINDOW)
    path = lab.export(network(3, 2, n_outputs), x)
    is_multi = "--multi-label" in options
    y = torch.randint(2 if is_multi else max(2, n_outputs), (3, *[n_outputs] * is_multi, *WINDOW))
    options = [*options, "--labels", y, "--samples", 5]
    rows = lab.run(path, x, "--task", "segmentation", "--save-samples", *options)
    cases = lab.run(path, x, *SEGMENT, *options, ranks=2)
    for kind in MAPS:
        expected = np.moveaxis(rows[kind], 1, -1) if is_multi or kind == "mean" else rows[kind]
        np.testing.assert_allclose(
            [case[kind] for case in cases.cases.values()], expected, atol=3e-6
        )
    for key in ("metrics", "plain_metrics"):
        for name in ("foreground_dice", "dice_retention_area", "nll", "ece", "accuracy"):
            assert cases.summary[key][name] == pytest.approx(rows.summary[key][name], abs=1e-5)
    votes = (
        rows.samples.argmax(2, keepdims=True)
        == np.arange(1, max(2, n_outputs))[:, None, None, None]
    )
    votes = (rows.samples > 0.5 if is_multi else votes).reshape(5, 3, -1, np.prod(WINDOW))
    assert_close(cases.sample_overlap, votes.all(0).sum(-1) / votes.any(0).sum(-1))
    assert_close(cases.volume_variation, votes.sum(-1).std(0, ddof=1) / votes.sum(-1).mean(0))
    assert_close(cases.volume_lower, np.quantile(votes.sum(-1), 0.05, 0))


@pytest.mark.parametrize(
    "options", [["--samples", 20], ["--samples", 2], ["--samples", 9, "--split", "rows"]]
)
def test_any_ranks_give_the_same_with_flips_and_an_ensemble(lab, study, options):
    other = lab.export(second := network(), torch.randn(2, 1, *WINDOW))
    options = [*SEGMENT, *options, "--labels", study.labels, "--model", other, "--augment", "vflip"]
    one, three = (lab.run(study.file, study.images, *options, ranks=n) for n in (1, 3))
    assert_same_cases(three, one)
    assert all(rank["seconds"]["compute"] > 0 for rank in three.summary["ranks"])
    plain = lab.run(
        study.file,
        study.images,
        *SEGMENT,
        "--labels",
        study.labels,
        "--model",
        other,
        "--no-dropout",
    )
    assert three.summary["plain_metrics"]["nll"] == pytest.approx(plain.metrics["nll"])
    members = [probabilities(blended(model, study.x["liver_1"])) for model in (study.model, second)]
    between = stats.entropy(np.mean(members, 0), axis=-1) - stats.entropy(members, axis=-1).mean(0)
    assert_close(plain.cases["liver_1"].mutual_information, between)


def test_a_case_is_the_same_without_the_others(lab, study):
    among = lab.run(study.file, study.images, *SEGMENT, "--samples", 4).cases["liver_10"]
    alone = lab.run(study.file, study.images / "liver_10.nii.gz", *SEGMENT, "--samples", 4)
    np.testing.assert_allclose(alone.cases["liver_10"].mean, among.mean, atol=1e-6)


def test_on_a_gpu(lab, gpu, study):
    options = *SEGMENT, "--samples", 3, "--labels", study.labels
    expected = lab.run(study.file, study.images, *options, "--device", "cpu")
    for precision, tolerance in (("fp32", 1e-4), ("auto", 2e-2)):
        results = gpu.run(study.file, study.images, *options, "--precision", precision, ranks=2)
        assert results.summary["ranks"][0]["device"] != "cpu"
        for name, maps in expected.cases.items():
            np.testing.assert_allclose(results.cases[name].mean, maps.mean, atol=tolerance)


def test_scores(lab, study):
    results = lab.run(study.file, study.images, *SEGMENT, "--labels", study.labels, "--samples", 6)
    table, dice, areas = results.to_pandas().set_index("name"), monai.metrics.DiceMetric(False), []
    for name, truth in study.y.items():
        maps = results.cases[name]
        dice(
            *(
                nn.functional.one_hot(torch.tensor(z[None]).long(), 3).movedim(-1, 1)
                for z in (maps.prediction, truth)
            )
        )
        for k in (1, 2):
            expected = sk.f1_score(truth.ravel() == k, maps.prediction.ravel() == k)
            assert table[f"dice_{k}"][name] == pytest.approx(expected)
            assert table[f"volume_ml_{k}"][name] == pytest.approx(
                (maps.prediction == k).sum() * 3e-3
            )
        order = maps.entropy.ravel().argsort()
        y, guess = truth.ravel()[order], maps.prediction.ravel()[order]
        curves = []
        for k in np.unique(y[y > 0]):
            missed, added = np.cumsum((y == k) & (guess != k)), np.cumsum((y != k) & (guess == k))
            curves.append(2 * ((y == k).sum() - missed) / (2 * (y == k).sum() - missed + added))
        areas.append(np.mean(curves))
    assert results.metrics["foreground_dice"] == pytest.approx(dice.aggregate().item())
    assert results.metrics["dice_retention_area"] == pytest.approx(np.mean(areas), abs=2e-3)
    truth = np.concatenate([y.ravel() for y in study.y.values()])
    mean = np.concatenate([results.cases[name].mean.reshape(-1, 3) for name in study.y])
    assert results.metrics["nll"] == pytest.approx(sk.log_loss(truth, mean), rel=1e-4)
    assert results.report.count("<img") == 3


@pytest.mark.parametrize("codes", ["RAS", "SLP"])
def test_results_go_back_onto_the_cases_own_grid(lab, study, codes):
    t = monai.transforms
    options = (
        "--orientation",
        codes,
        "--spacing",
        "1.2,0.8,2.1",
        "--normalize",
        "0.5:2",
        "--no-dropout",
    )
    results = lab.run(study.file, study.images, *SEGMENT, *options, "--labels", study.labels)
    prepare = t.Compose([t.Orientation(codes, labels=None), t.Spacing((1.2, 0.8, 2.1))])
    for name, x in study.x.items():
        prepared = prepare(MetaTensor(x[0], affine=torch.tensor(study.affine)))
        mean = blended(study.model, (prepared.as_tensor()[None] - 0.5) / 2).softmax(0)
        expected = prepare.inverse(MetaTensor(mean).copy_meta_from(prepared))
        np.testing.assert_allclose(
            results.cases[name].mean, expected.numpy().transpose(1, 2, 3, 0), atol=1e-4
        )
        assert not results.cases[name].mutual_information.any()


def test_images_of_several_sizes(lab):
    model, images, masks = network(2, 3), lab.path(), lab.path()
    pixels = {
        "a": np.random.randint(256, size=(41, 30, 3)),
        "b": np.random.randint(256, size=(9, 50, 3)),
    }
    for folder, suffix in ((images, ""), (masks, "_mask")):
        folder.mkdir()
        for name, x in pixels.items():
            Image.fromarray((x[..., 0] % 3 if suffix else x).astype("u1")).save(
                folder / f"{name}{suffix}.png"
            )
    options = "--task", "segmentation", "--no-dropout", "--labels", masks, "--normalize", "0.5:0.25"
    path = lab.export(model, torch.randn(2, 3, 16, 16), dynamic_axes=[2, 3])
    assert "--window or --cases" in lab.refusal(path, images, *options)
    windowed, whole = (
        lab.run(path, images, *options, *how) for how in (["--window", 16], ["--cases"])
    )
    for name, x in pixels.items():
        x = (torch.tensor(x).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25
        assert_close(windowed.cases[name].mean, probabilities(blended(model, x, (16, 16))))
        assert_close(whole.cases[name].mean, probabilities(model(x)[0].detach()))
        png = Image.open(windowed.folder / f"cases/{name}/prediction.png")
        assert np.array_equal(png, windowed.cases[name].mean.argmax(-1))


def test_a_flat_model_takes_a_volume_slice_by_slice(lab, study):
    model = network(2)
    path = lab.export(model, torch.randn(2, 1, 8, 12))
    results = lab.run(
        path, study.images, "--task", "segmentation", "--window", "8,12", "--no-dropout"
    )
    slices = [probabilities(blended(model, x, (8, 12))) for x in study.x["liver_1"].unbind(-1)]
    assert_close(results.cases["liver_1"].mean, np.stack(slices, 2))


class Volumes(torch.utils.data.Dataset):
    def __init__(self, study):
        self.items = [
            {
                "image": MetaTensor(x[0], affine=torch.tensor(study.affine)),
                "label": study.y[name][None],
            }
            for name, x in study.x.items()
        ]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


def test_from_python(lab, study, run):
    options = {"task": "segmentation", "no_dropout": True, "window": WINDOW, "spacing": 1.3}
    expected = run(study.model, study.images, labels=study.labels, **options)
    loader = torch.utils.data.DataLoader(Volumes(study), 2, shuffle=True, num_workers=1)
    for data, out in ((Volumes(study), lab.path()), (loader, None)):
        results = run(study.model, data, ranks=2, out=out, **options)
        assert results.metrics["foreground_dice"] == pytest.approx(
            expected.metrics["foreground_dice"]
        )
        for row, name in enumerate(SIZES):
            np.testing.assert_allclose(
                results.cases[str(row)].mean, expected.cases[name].mean, atol=1e-4
            )
    assert_close(results.volume_ml, expected.volume_ml)

    pairs = [(x[0], study.y[name]) for name, x in study.x.items()]
    whole = run(study.model, pairs, task="segmentation", no_dropout=True, cases=True)
    unasked = run(study.model, Volumes(study), task="segmentation", no_dropout=True)
    for results in (whole, unasked):
        assert_close(
            results.cases["0"].mean, probabilities(study.model(study.x["liver_1"])[0].detach())
        )


def test_keep_and_overwrite(lab, study):
    out = lab.path()
    lab.run(study.file, study.images, *SEGMENT, "--samples", 2, out=out)
    (notes := out / "cases/liver_1/notes.txt").write_text("mine")
    options = *SEGMENT, "--samples", 2, "--keep", "entropy", "--overwrite"
    results = lab.run(study.file, study.images / "liver_2.nii.gz", *options, out=out)
    left = {path for path in (out / "cases").rglob("*") if path.is_file()}
    assert left == {notes, out / "cases/liver_2/entropy.nii.gz"}
    assert sorted(os.listdir(out)) == sorted(
        {name.split("/")[0] for name in results.summary["files"]} | {"summary.json"}
    )
    (out / "cases/liver_1/entropy.nii.gz").write_text("mine")
    assert "would replace" in lab.refusal(study.file, study.images, *options, out=out)


def test_what_is_refused(lab, study):
    def refusal(*options):
        return lab.refusal(study.file, study.images, "--task", "segmentation", *options, ranks=2)

    assert "liver_1: it has the shape [1, 19, 14, 11]" in refusal()
    assert "Give --window 8,12,8" in refusal("--window", 8)
    assert "--save-samples" in refusal("--save-samples")
    assert "only flips" in refusal("--augment", "noise:0.1")
    labels, y = lab.path(), study.y["liver_2"].astype("u1")
    for name in ("liver_1", "liver_10"):
        save(labels / f"{name}.nii", study.y[name].astype("u1"), study.affine)
    options = *SEGMENT[2:], "--labels", labels
    assert "no labels for the case liver_2" in refusal(*options)
    for values, affine in ((y[1:], study.affine), (y, affine_of((2, 1, 1.5), (1, 2, 0), 0.1))):
        save(labels / "liver_2.nii", values, affine)
        assert "liver_2 is on another grid" in refusal(*options)

    out = lab.path()
    save(labels / "liver_2.nii", y + 7, study.affine)
    message = lab.refusal(study.file, study.images, *SEGMENT, "--labels", labels, out=out)
    assert "the case liver_2" in message
    assert "give --resume" in message
    save(labels / "liver_2.nii", y, study.affine)
    mended = lab.run(study.file, study.images, *SEGMENT, "--labels", labels, "--resume", out=out)
    assert mended.summary["resumed_from_row"] == 2
    assert_same_cases(mended, lab.run(study.file, study.images, *SEGMENT, "--labels", labels))


@pytest.mark.parametrize("sent", [signal.SIGUSR1, signal.SIGKILL])
def test_a_single_case_resumes_on_other_ranks(lab, study, sent):
    path, out = save(lab.path(".nii"), torch.randn(24, 24, 24)), lab.path()
    options = *SEGMENT, "--samples", 4000
    arguments = lab.arguments(study.file, path, *options, "--checkpoint-every", 0, out=out)
    with subprocess.Popen(command(*arguments), stderr=subprocess.DEVNULL) as process:
        while not (out / ".partial/checkpoint.json").exists() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(sent)
    assert (
        0
        < len(json.loads((out / ".partial/checkpoint.json").read_text())["case"]["samples"])
        < 4000
    )
    resumed = lab.run(study.file, path, *options, "--resume", out=out, ranks=2)
    assert "resuming the case" in resumed.log
    assert_same_cases(resumed, lab.run(study.file, path, *options))
    assert not (out / ".partial").exists()


def test_memory_is_flat_in_the_samples_and_small_beside_the_maps(lab):
    model = nn.Sequential(nn.Dropout(), nn.Conv3d(1, 30, 1))
    path = lab.export(model, torch.randn(2, 1, 16, 16, 16))
    options = "--task", "segmentation", "--window", 16, "--keep", "prediction", "--device", "cpu"
    short, long = (save(lab.path(".nii"), torch.randn(n, 48, 48)) for n in (48, 600))
    few, many = (peak_kb(lab, path, short, *options, "--samples", n) for n in (8, 32))
    assert many < 1.15 * few
    mean_kb = 600 * 48 * 48 * 30 * 4 / 1024
    assert peak_kb(lab, path, long, *options, "--samples", 8) - few < mean_kb / 2


def test_results_outlast_the_ranks(study):
    results = dropcast.run(study.file, study.images, task="segmentation", window=WINDOW, samples=2)
    assert results.cases["liver_10"].entropy.shape == SIZES["liver_10"]
