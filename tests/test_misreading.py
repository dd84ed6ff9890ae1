"""Files that could be misread give the right rows, or a message that names the cause."""

import argparse
import collections
import csv
import io

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from harness import Lab, assert_close

X = np.random.default_rng(0).normal(size=(6, 3)).round(2)
WHOLE = np.array([[1200, 3, 250000], [950, 2, 180000], [2400, 4, 420000], [1800, 3, 999]])


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """With --no-dropout, its mean is its input, of any shape."""
    return Lab(tmp_path_factory.mktemp("echo")).save(torch.jit.script(nn.Dropout().eval()))


@pytest.fixture
def read(lab, echo):
    return lambda path, *options: lab.run(echo, path, "--no-dropout", *options).mean


@pytest.fixture
def refusal(lab, echo):
    return lambda path, *options: lab.refusal(echo, path, "--no-dropout", *options)


def table(rows, separator, form):
    return "".join(
        separator.join(cells) + "\n" for cells in ["abc", *(map(form, row) for row in rows)]
    )


def english(value):
    return f'"{value:,}"'


def german(value):
    return f"{value:,}".translate(str.maketrans(".,", ",."))


@pytest.mark.parametrize(
    ("separator", "form", "sign"),
    [("\t", english, "point"), (",", english, "point"), (";", german, "comma")],
)
@pytest.mark.parametrize("rows", [WHOLE, WHOLE * 10.25], ids=["whole", "with decimals"])
def test_thousands_need_the_decimal_sign(lab, read, refusal, separator, form, sign, rows):
    path = lab.text(table(rows, separator, form))
    assert "--decimal" in refusal(path)
    assert np.array_equal(read(path, "--decimal", sign), rows)


@pytest.mark.parametrize("form", [str, german])
def test_a_late_number_shows_the_decimal_sign(lab, read, form):
    rows = np.array([[1.125, 2.375, 250.625]] * 200 + [[0.5, 1, 2]])
    assert np.array_equal(read(lab.text(table(rows, ";", form))), rows)


@pytest.mark.parametrize(
    ("rows", "names"),
    [(X, [400, 410, 420]), (X, [400.5, 410.5, 420.5]), (X[:, :1], [0]), (WHOLE[:, :2], [0, 1])],
)
def test_numbers_that_may_be_a_header(lab, read, refusal, rows, names):
    path = lab.text(pd.DataFrame(rows, columns=names).to_csv(index=False))
    assert "--header" in refusal(path)
    assert_close(read(path, "--header", "yes"), rows)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("1 3 2", [0, 2, 1]), ("1 0 2", [1, 0, 2]), ("1 2 2", None), ("0 1 3", None)],
)
def test_class_names_that_are_numbers(lab, cells, expected):
    model = lab.export(nn.Dropout(), torch.ones(2, 3))
    labels = lab.text("y\n" + cells.replace(" ", "\n"))
    job = model, X[:3], "--task", "classification", "--labels", labels
    job = *job, "--class-names", lab.text("1\n2\n3\n")
    if expected:
        assert list(lab.run(*job).labels) == expected
    else:
        assert "could be the names" in lab.refusal(*job)


FRAME = pd.DataFrame(X, columns=list("abc"))


def saved_by_numpy(**options):
    np.savetxt(text := io.StringIO(), X, footer="end of run 7\n\n1, 2, 3", **options)
    return text.getvalue()


def with_text(texts):
    lines = (f"{a}\t{b}\t{c}\t{text}\n" for (a, b, c), text in zip(X, texts, strict=True))
    return "a\tb\tc\ttext\n" + "".join(lines)


ORDINARY = {
    "semicolons in a cell": FRAME.assign(tags="1;2").to_csv(index=False),
    "tabs in a cell": "Run 7\n" + FRAME.assign(tags="x\t2").to_csv(index=False),
    "R's write.table": FRAME.assign(id="s 1")
    .set_axis(list("123456"))
    .to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "lone quotes": with_text(["p", 'a 5 "disk', '"so', 'a 3" pin', '"yes" and no', '"open']),
    "pipes and a line break": FRAME.assign(t=[*"pqrs", "2\nlines", "t"]).to_csv(
        index=False, sep="|"
    ),
    "units": FRAME.to_csv(index=False).replace("c\n", "c\ncm,,kg\n"),
    "units and an index": FRAME.to_csv(sep=";", decimal=",").replace("c\n", "c\n;[m];[s];%\n"),
    "a title as wide as the header": "Weights, heights, ages\n" + FRAME.to_csv(index=False),
    "a footer": saved_by_numpy(header="a b c"),
    "a footer with commas": saved_by_numpy(header="a,b,c", delimiter=","),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_table(lab, read, name):
    assert_close(read(lab.text(ORDINARY[name]).with_suffix(".txt:a..c")), X)


def test_a_line_that_starts_with_a_hash_may_be_a_row(lab, read, refusal):
    named = FRAME.set_axis([f"# {i}" for i in range(6)]).to_csv(index_label="id")
    assert_close(read(lab.text(named), "--id-column", "id"), X)
    assert '"#N/A", not a number' in refusal(lab.text(FRAME.to_csv(index=False) + "#N/A,1,2\n"))


def test_ids_are_utf_8_and_may_hold_line_breaks(lab, echo, refusal):
    text = FRAME.assign(id=["p", "Zoë", "q\n4", 'r\n"5"', "s", "t"]).to_csv(index=False)
    options = "--id-column", "id", "--most-uncertain", 6
    first = lab.run(echo, lab.text(text), *options)
    listed = first.folder / "most_uncertain.csv"
    assert list(lab.run(echo, X, "--rows", listed).rows) == list(pd.read_csv(listed)["row"])
    (path := lab.path(".csv")).write_bytes(text.encode("latin-1"))
    assert "the id on line 3" in refusal(path, *options)


SAVED = {
    "a large number": lambda x: {"x": x, "seed": 2**31, "larger": -(2**70), "rate": 0.5},
    "OrderedDict": lambda x: collections.OrderedDict(x=x, y=x[:2]),
    "Size": lambda x: {"x": x, "shape": x.shape, "names": {"a", b"b"}},
    "a parameter": lambda x: {"x": nn.Parameter(x), "options": argparse.Namespace(n=np.ones(2))},
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", SAVED)
def test_torch_save(lab, read, name, protocol):
    torch.save(SAVED[name](torch.tensor(X)), path := lab.path(".pt"), pickle_protocol=protocol)
    assert_close(read(path.with_suffix(".pt:x")), X)


def test_a_saved_tensor_of_over_2_to_the_31_elements(lab, read):
    torch.save(torch.tensor(X[0]).expand(2**31 + 5, 3), path := lab.path(".pt"))
    assert_close(read(path, "--rows", lab.text(str(2**31 + 4))), X[:1])


def test_saved_objects_are_refused_and_never_called(lab, refusal):
    class Touch:
        def __reduce__(self):
            return open, (str(lab.folder / "touched"), "w")

    x = torch.tensor(X)
    for value in (Touch(), x.to_sparse(), x * 1j, (x * 1j).conj().imag):
        torch.save({"x": value, "y": x}, path := lab.path(".pt"))
        assert "holds as x an object" in refusal(path.with_suffix(".pt:x"))
    assert not (lab.folder / "touched").exists()


def test_settings_without_a_meaning(lab, refusal):
    assert "--id-column is for a table" in refusal(X, "--id-column", "patient")
    assert "no value for save-samples" in refusal(X, "--config", lab.text("save-samples =\n"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive(lab, refusal, save):
    path = lab.path(".npz")
    save(path, np.random.default_rng(0).random((9000, 3), "float32"))
    content = bytearray(path.read_bytes())
    content[9001] ^= 1
    path.write_bytes(content)
    assert "is damaged" in refusal(path)


def test_a_blemish_in_a_jpeg_hides_no_missing_end(lab, read, refusal):
    pixels = np.random.default_rng(0).integers(256, size=(64, 48, 3), dtype="uint8")
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    content = buffer.getvalue().replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)
    path = lab.path(".jpg")
    path.write_bytes(content)
    assert_close(read(path)[0], np.asarray(Image.open(path)).transpose(2, 0, 1) / 255)
    path.write_bytes(content[: len(content) // 2] + content[-2:])
    assert_close(read(path)[0], np.asarray(Image.open(path)).transpose(2, 0, 1) / 255)
    path.write_bytes(content[: len(content) // 2])
    assert "is corrupt" in refusal(path)


def test_a_png_may_lack_its_end_but_no_pixel(lab, read, refusal):
    pixels = np.random.default_rng(0).integers(256, size=(9, 8, 3), dtype="uint8")
    Image.fromarray(pixels).save(path := lab.path(".png"), dpi=(72, 72))
    content = path.read_bytes()
    path.write_bytes(content[:-14])
    assert_close(read(path)[0], pixels.transpose(2, 0, 1) / 255)
    for damaged in (content[:-30], content.replace(b"pHYs\0", b"pHYs\1")):
        path.write_bytes(damaged)
        with pytest.raises(OSError):
            Image.open(path).load()
        assert "is corrupt" in refusal(path)


@pytest.mark.parametrize(("before", "after"), [((10, 14), (35, 49)), ((128, 64), (48, 24))])
def test_masks_are_resized_as_by_pil(lab, before, after):
    mask = Image.fromarray(np.random.default_rng(0).integers(3, size=before, dtype="uint8"))
    mask.save(path := lab.path(".png"))
    model = lab.export(nn.Dropout(), torch.ones(2, 3, *after))
    options = "--task", "segmentation", "--labels", path, "--resize", "{},{}".format(*after)
    expected = mask.resize(after[::-1], Image.Resampling.NEAREST)
    assert np.array_equal(lab.run(model, path, *options).labels[0], expected)


def store_packed(file):
    file["x"] = ((X - 5) * 100).round().astype("int16")
    file["x"].attrs.update(scale_factor=[0.01], add_offset=5.0, _FillValue=np.int16(-9999))


def store_as_matlab(file):
    file["x"] = X.T
    file["x"].attrs["MATLAB_class"] = np.bytes_("double")


def store_virtual(file):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "d", X.shape)
    file.create_virtual_dataset("x", layout)


STORES = {
    "external link": lambda file: file.update(x=h5py.ExternalLink("part.h5", "/d")),
    "soft link": lambda file: file.update({"raw/d": X, "x": h5py.SoftLink("/raw/d")}),
    "packed": store_packed,
    "MATLAB": store_as_matlab,
    "virtual": store_virtual,
}


def write_hdf5(lab, kind, part=X):
    with h5py.File(lab.folder / "part.h5", "w") as file:
        file["d"] = part
    with h5py.File(lab.folder / "x.h5", "w", userblock_size=2048) as file:
        STORES[kind](file)
    return lab.folder / "x.h5:x"


@pytest.mark.parametrize("kind", STORES)
def test_hdf5_as_its_writers_mean_it(lab, read, kind):
    assert_close(read(write_hdf5(lab, kind), "--batch-size", 4), X)


@pytest.mark.parametrize("kind", ["external link", "virtual"])
def test_a_linked_file_counts_as_input(lab, echo, refusal, kind):
    path = write_hdf5(lab, kind)
    out = lab.run(echo, path, "--no-dropout").folder
    with h5py.File(lab.folder / "part.h5", "r+") as file:
        file["d"][0] = 7
    assert "linked input has changed" in lab.refusal(
        echo, path, "--no-dropout", "--resume", out=out
    )
    (lab.folder / "part.h5").unlink()
    assert "missing" in refusal(path)


def test_a_packed_value_that_is_missing(lab, refusal):
    path = write_hdf5(lab, "packed")
    with h5py.File(lab.folder / "x.h5", "r+") as file:
        file["x"][4, 1] = -9999
    assert "row 4 of" in refusal(path)


def test_labels_are_not_taken_for_the_input(lab, refusal):
    np.savez(path := lab.path(".npz"), labels=X)
    assert "only the array labels" in refusal(path)
