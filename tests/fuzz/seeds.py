"""Writes small files of each format into corpus/READER, and the archives for graphs and pickles."""

import collections
import zipfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import safetensors.numpy
import torch
from PIL import Image

import dropcast


def seed(reader, name):
    Path("corpus", reader).mkdir(parents=True, exist_ok=True)
    return Path("corpus", reader, name)


def record_of(path, name):
    with zipfile.ZipFile(path) as archive:
        return archive.read(f"{Path(path).stem}/{name}")


x = np.arange(24, dtype="float32").reshape(4, 3, 2)
np.save(seed("npy", "c.npy"), x)
np.save(seed("npy", "f.npy"), np.asfortranarray(x.astype(">i2")))
np.savez(seed("npz", "stored.npz"), x=x)
np.savez_compressed(seed("npz", "deflated.npz"), x=x, y=x)
safetensors.numpy.save_file({"x": x}, seed("safetensors", "a.safetensors"))

tensor = torch.tensor(x)
saved = collections.OrderedDict(x=tensor.mT, more=[tensor.shape, 2**31, {3: (tensor[1:],)}])
for protocol in (2, 4):
    torch.save(saved, "tensors.pt", pickle_protocol=protocol)
    seed("torch", f"{protocol}.pkl").write_bytes(record_of("tensors.pt", "data.pkl"))
torch.save(torch.nn.Parameter(tensor), seed("torch", "whole.pt"))

with h5py.File(seed("hdf5", "a.h5"), "w", libver="earliest") as file:
    file["set/packed"] = x.astype("int16")
    file["set/packed"].attrs.update(scale_factor=0.5, _FillValue=np.int16(-1))
    file["x"] = h5py.SoftLink("/set/packed")

for kind, name in [(nibabel.Nifti1Image, "1.nii"), (nibabel.Nifti2Image, "2.nii")]:
    volume = kind(x.reshape(2, 3, 2, 2), np.diag([-1, 2, 3, 1]), dtype="int16")
    volume.set_qform(volume.affine[[1, 0, 2, 3]], 1)
    nibabel.save(volume, seed("nifti", name))
nibabel.save(volume, seed("nifti", "3.nii.gz"))

picture = Image.fromarray(np.resize(x, (9, 10, 3)).astype("uint8") * 9)
for mode, name in [("RGB", "a.jpg"), ("CMYK", "b.jpg"), ("L", "a.png"), ("P", "b.png")]:
    picture.convert(mode).save(seed("image", name), progressive=mode == "CMYK")

TABLES = [
    'Title\n,a,"b ""c"""\r\n,cm,kg\r\n0,1.5,2\n\n1,-3e2,True\n',
    "\ufeff# a;b\n1,5;2\n3;4,25\n;\n# end\n",
    '"a" "id"\n"\u00e9" 1 "two\nlines"\n"2" 3 "5\n',
    "row\n3\n1 \n",
]
for number, text in enumerate(TABLES):
    seed("table", f"{number}.csv").write_text(text, "utf-8")

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.Flatten())
dropcast.export(model, tensor, "model.pt2")
seed("model", "graph.json").write_bytes(record_of("model.pt2", "models/model.json"))
