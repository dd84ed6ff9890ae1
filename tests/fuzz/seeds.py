"""Writes one small file of each format into corpus/, and the archive for fuzzed graphs."""

import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from PIL import Image

import dropcast

corpus = Path("corpus")
corpus.mkdir(exist_ok=True)
x = np.arange(24, dtype="float32").reshape(4, 3, 2)
np.save(corpus / "c.npy", x)
np.save(corpus / "f.npy", np.asfortranarray(x.astype(">i2")))
np.savez(corpus / "stored.npz", x=x)
np.savez_compressed(corpus / "deflated.npz", x=x, y=x)
safetensors.numpy.save_file({"x": x}, corpus / "a.safetensors")
Image.fromarray(x[..., 0].astype("uint8")).save(corpus / "a.png")
(corpus / "a.csv").write_text('Title\n,a,"b ""c"""\r\n0,1.5,2\n\n1,-3e2,True\n')
(corpus / "b.csv").write_text("\ufeff# a;b\n1,5;2\n3;4,25\n;\n", "utf-8")
(corpus / "rows.txt").write_text("row\n3\n1 \n")
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.Flatten())
with zipfile.ZipFile(dropcast.export(model, torch.tensor(x), "model.pt2")) as archive:
    (corpus / "graph.json").write_bytes(archive.read("model/models/model.json"))
