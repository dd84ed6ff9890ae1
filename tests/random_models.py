"""Random but ordinary models, with rows whose first few say little about the rest.

A model is written as source text, so that it can be scripted too. Its steps keep a width of D.
"""

import copy
import importlib.util
import random
import re
import sys

import torch
from torch import nn

import dropcast

N_ROWS = 12

# In a step, `<expression>` is a new submodule, and P a rate.
DROPS = [
    "h = <nn.Dropout(P)>(h)",
    "h = <nn.Dropout(P)>(h)",
    "h = <nn.Dropout(P, inplace=True)>(h * 1.5)",
    "h = <nn.AlphaDropout(P)>(h)",
    "h = F.dropout(h, P, self.training)",
    "h = F.dropout(h, P if self.training else 0.0)",
    "h = h + <nn.Dropout(P)>(h).tanh()",
    "g = <nn.Dropout(P)>(h); h = g * g.sigmoid() + h",
    "h = <nn.Dropout(P)>(h) - <nn.Dropout(P)>(h).abs()",
    "h = h + <Depth(P)>(h.sin())",
    "h = <ByHand(P)>(h)",
    "h = <WhileTraining(P)>(h)",
    "h = h + 0.3 * torch.randn_like(h)",
]
ANY = [
    *(f"h = <nn.{name}()>(h)" for name in ("ReLU", "GELU", "SiLU", "ELU", "LeakyReLU", "Tanh")),
    *(f"h = <nn.{name}()>(h)" for name in ("Softplus", "Hardswish", "Mish", "SELU", "PReLU")),
    "h = <nn.ReLU(inplace=True)>(h + 0.1)",
    "h = h.clone(); g = h.view(h.shape); h += 0.5; h.mul_(0.8); h = h + g",
    "h = h.clone(); h[:, :2] *= 2.0; h[:, 1] = h[:, 0].cos()",
    "h = (h.abs() + 0.1).pow_(0.5)",
    "h = torch.where(h > 0, h, h * 0.2)",
    "h = h.clamp(-2.0, 2.0) * h.sigmoid()",
    "h = h / (1.0 + h.flatten(1).abs().mean(1)).view([-1] + [1] * (h.dim() - 1))",
    "a, b = h.chunk(2, 1); h = torch.cat([b, a.tanh()], 1)",
    "h = torch.stack([h, h.flip(1)], 1).mean(1)",
    "a, b = torch.cat([h, h.sin()]).chunk(2); h = a * b",
    "h = h.roll(1, -1) * 0.5 + h",
]
LAST_AXIS = [
    "h = <nn.Linear(D, D)>(h)",
    "h = h + <nn.Linear(2 * D, D)>(<nn.Linear(D, 2 * D)>(h).relu())",
    "h = F.glu(<nn.Linear(D, 2 * D, bias=False)>(h))",
    "h = <nn.LayerNorm(D)>(h)",
    "h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-2)",
    "h = <DropConnect(D, P)>(h)",
    "h = h * h.softmax(-1) * D",
    "h = h.cumsum(-1) / 2",
    "h = h + h.sort(-1)[0]",
    "h = <nn.Linear(2 * D, D)>(torch.cat([h, <nn.Dropout(P)>(h)], -1))",
]
VECTOR = [
    *LAST_AXIS,
    "h = <nn.BatchNorm1d(D)>(<nn.Linear(D, D)>(h))",
    "h = <nn.GroupNorm(2, D)>(h + torch.arange(D))",
    "h = <nn.Bilinear(D, D, D)>(h, h.tanh())",
    "h = <nn.GRUCell(D, D)>(h)",
    "h = torch.einsum('bi,bj->bij', h, h.tanh()).mean(2) + h",
    "h = <nn.Dropout1d(P)>(h.reshape(h.size(0), 2, -1)).flatten(1)",
    "h = h + h.topk(2, 1)[0].sum(1, keepdim=True) / 4",
]
SEQUENCE = [
    *LAST_AXIS,
    "h = <nn.TransformerEncoderLayer(D, H, D, P, batch_first=True)>(h, src_key_padding_mask=pad)",
    "h = <nn.TransformerEncoderLayer(D, H, D, P, 'gelu', norm_first=True)>"
    "(h.transpose(0, 1), src_key_padding_mask=pad).transpose(0, 1)",
    "h = h + <nn.MultiheadAttention(D, H, P, batch_first=True)>(h, h, h, key_padding_mask=pad)[0]",
    "h = <Fused(D, H, P, False)>(h, pad)",
    "h = <Fused(D, H, P, True)>(h, pad)",
    "h = <WrittenOut(D, H, P, -1e9)>(h, pad)",
    "h = <WrittenOut(D, H, P, -1e4)>(h, pad)",
    "h = <HeadsFirst(D, H, P)>(h, pad)",
    "h = <nn.LSTM(D, D, 2, dropout=P, batch_first=True)>(h)[0] * 3",
    "h = <nn.GRU(D, D // 2, 2, dropout=P, bidirectional=True)>"
    "(h.transpose(0, 1))[0].transpose(0, 1)",
    "h = <nn.RNN(D, D, batch_first=True)>(h)[0]",
    "h = <nn.Conv1d(D, D, 3, padding=1)>(h.mT).mT",
    "h = <nn.Dropout1d(P)>(<nn.BatchNorm1d(D)>(h.transpose(1, 2))).transpose(1, 2)",
    "h = h + <nn.Embedding(L + 1, D)>(torch.arange(h.size(1)))",
    "h = h + <nn.Embedding(L + 1, D)>((~pad).long().cumsum(1))",
    "h = h.masked_fill(pad.unsqueeze(2), 0.0)",
    "h = h.clone(); h[pad] = 0.5",
    "h = <nn.Dropout(P)>(<nn.Linear(D, D)>(h.reshape(-1, D))).view(h.shape)",
    "h = <Token(D, P)>(h)",
]
IMAGE = [
    "h = <nn.Conv2d(D, D, 3, padding=1)>(h)",
    "h = <nn.BatchNorm2d(D)>(<nn.Conv2d(D, D, 3, padding='same', bias=False)>(h)).relu()",
    "h = h + <nn.Conv2d(D, D, 5, padding=2, groups=D)>(h)",
    "h = <nn.Conv2d(D, D, 3, padding=2, dilation=2, padding_mode='reflect')>(h)",
    "h = <nn.Conv2d(D, D, 3, padding=1)>(<nn.Dropout2d(P)>(h))",
    "h = <nn.ConvTranspose2d(D, D, 2, 2)>(<nn.Dropout2d(P)>(F.max_pool2d(h, 2)).relu())",
    "h = <nn.Conv2d(2 * D, D, 3, padding=1)>(torch.cat([<nn.Dropout(P)>(h), h], 1))",
    "h = F.interpolate(F.avg_pool2d(h, 2), scale_factor=2.0, mode='bilinear') + h",
    "h = F.pixel_shuffle(<nn.Conv2d(D, 4 * D, 2, 2)>(h), 2)",
    "h = h * <nn.Conv2d(D, D, 1)>(h.mean([2, 3], keepdim=True)).sigmoid()",
    "h = <nn.GroupNorm(2, D)>(h)",
    "h = <nn.InstanceNorm2d(D, 1e-2, affine=True)>(h)",
    "h = <nn.FeatureAlphaDropout(P)>(h)",
    "h = <nn.Linear(D, D)>(h.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
    "h = <nn.Conv3d(1, 1, 3, padding=1)>(<nn.Dropout3d(P)>(h.unsqueeze(1))).squeeze(1) + h",
    "h = F.fold(F.unfold(h, 2, stride=2).tanh(), [8, 8], 2, stride=2)",
    "h = h.view(-1, D, 2, 4, 8).transpose(1, 2).reshape(-1, D, 4, 8); h = <nn.Dropout(P)>(h);"
    "h = h.view(-1, 2, D, 4, 8).transpose(1, 2).reshape(-1, D, 8, 8)",
]
SEQUENCE_ENDS = [
    "h = h[:, 0]",
    "h = h[:, -1]",
    "h = h.mean(1)",
    "h = h.amax(1)",
    "keep = (~pad).unsqueeze(2).float(); h = (h * keep).sum(1) / keep.sum(1)",
    "h = h.masked_fill(pad.unsqueeze(2), -1e9).max(1)[0]",
    "h = h[torch.arange(h.size(0)), (~pad).sum(1) - 1]",
    "h = (<nn.Linear(D, 1)>(h).masked_fill(pad.unsqueeze(2), -1e9).softmax(1) * h).sum(1)",
]
IMAGE_ENDS = [
    "h = F.adaptive_avg_pool2d(h, 1).flatten(1)",
    "h = <nn.Linear(16 * D, D)>(<nn.Dropout(P)>(F.max_pool2d(h, 2)).flatten(1))",
    "h = h.amax([2, 3])",
]
# The arguments, the first step, the steps to choose from, and those that make a vector.
KINDS = {
    "vector": ("x", "h = <nn.Linear(5, D)>(x)", VECTOR, ["pass"]),
    "vector and class": (
        "x, kind",
        "h = <nn.Linear(5, D)>(x) + <nn.Embedding(4, D)>(kind).view(x.size(0), -1)",
        VECTOR,
        ["pass"],
    ),
    "ids": ("x", "pad = x == 0; h = <nn.Embedding(20, D, 0)>(x)", SEQUENCE, SEQUENCE_ENDS),
    "ids and mask": (
        "x, mask",
        "pad = mask == 0; h = <nn.Embedding(20, D)>(x)",
        SEQUENCE,
        SEQUENCE_ENDS,
    ),
    "image": ("x", "h = <nn.Conv2d(2, D, 3, padding=1)>(x)", IMAGE, IMAGE_ENDS),
}

LAYERS = """
import torch
from torch import nn
from torch.nn import functional as F

class Depth(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.keep = 1 - p
    def forward(self, h):
        if self.training:
            shape = [h.shape[0]] + [1] * (h.dim() - 1)
            h = h * h.new_empty(shape).bernoulli_(self.keep).div_(self.keep)
        return h

class ByHand(Depth):
    def forward(self, h):
        if self.training:
            h = h * (torch.rand_like(h) < self.keep).float() / self.keep
        return h

class WhileTraining(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.drop = nn.Dropout(p)
    def forward(self, h):
        return self.drop(h) if self.training else h

class DropConnect(nn.Module):
    def __init__(self, d, p):
        super().__init__()
        self.weight, self.drop = nn.Parameter(torch.randn(d, d) / d**0.5), nn.Dropout(p)
    def forward(self, h):
        return h @ self.drop(self.weight)

class Token(nn.Module):
    def __init__(self, d, p):
        super().__init__()
        self.token, self.drop = nn.Parameter(torch.randn(1, 1, d)), nn.Dropout(p)
    def forward(self, h):
        return torch.cat([self.drop(self.token.expand(h.size(0), -1, -1)), h[:, 1:]], 1) + h

class Fused(nn.Module):
    def __init__(self, d, heads, p, is_causal):
        super().__init__()
        self.project, self.heads, self.p, self.is_causal = nn.Linear(d, 3 * d), heads, p, is_causal
    def forward(self, h, pad):
        parts = self.project(h).view(h.size(0), h.size(1), 3, self.heads, -1)
        q, k, v = parts.permute(2, 0, 3, 1, 4).unbind(0)
        p = self.p if self.training else 0.0
        if self.is_causal:
            y = F.scaled_dot_product_attention(q, k, v, None, p, True)
        else:
            y = F.scaled_dot_product_attention(q, k, v, ~pad[:, None, None], p)
        return h + y.transpose(1, 2).flatten(2)

class WrittenOut(nn.Module):
    def __init__(self, d, heads, p, hidden=-1e9):
        super().__init__()
        self.project, self.drop = nn.Linear(d, 3 * d), nn.Dropout(p)
        self.heads, self.hidden = heads, hidden
    def forward(self, h, pad):
        parts = self.project(h).view(h.size(0), h.size(1), self.heads, -1)
        q, k, v = parts.transpose(1, 2).chunk(3, -1)
        scores = q @ k.transpose(2, 3) / 2 + pad[:, None, None].float() * self.hidden
        return h + (self.drop(scores.softmax(-1)) @ v).transpose(1, 2).reshape(h.shape)

class HeadsFirst(WrittenOut):
    def forward(self, h, pad):
        q, k, v = [torch.cat(t.chunk(self.heads, 2)) for t in self.project(h).chunk(3, 2)]
        scores = torch.bmm(q, k.mT).masked_fill(pad.repeat(self.heads, 1).unsqueeze(1), self.hidden)
        return h + torch.cat(torch.bmm(self.drop(scores.softmax(2)), v).chunk(self.heads), 2)
"""


def write_source(chance, kind, length):
    arguments, first, pool, ends = KINDS[kind]
    steps = [
        chance.choice(chance.choice([pool, pool, pool, ANY, DROPS]))
        for _ in range(chance.randint(2, 6))
    ]
    steps.insert(chance.randint(0, len(steps)), chance.choice(DROPS[:4]))
    if chance.random() < 0.8:
        steps += [chance.choice(ends), *chance.choices(VECTOR + DROPS, k=chance.randint(0, 2))]
        steps.append(f"h = <nn.Linear(D, {chance.randint(1, 3)})>(h)")
    sizes = {"D": chance.choice([4, 8, 8, 12]), "H": chance.choice([1, 2, 2, 4]), "L": length}
    parts = []

    def name_part(match):
        parts.append(f"self.part{len(parts)} = {match[1]}")
        return f"self.part{len(parts) - 1}"

    body = "; ".join([first, *steps, "return h"])
    body = re.sub(
        r"\b[DHLP]\b", lambda m: str(sizes.get(m[0]) or chance.choice([0.1, 0.25, 0.5])), body
    )
    lines = re.split("; ?", re.sub(r"<([\w.]+\([^<>]*\))>", name_part, body))
    inside = "\n        ".join
    return (
        f"{LAYERS}\nclass Model(nn.Module):\n"
        f"    def __init__(self):\n        {inside(['super().__init__()', *parts])}\n"
        f"    def forward(self, {arguments}):\n        {inside(lines)}\n"
    )


def make_rows(chance, kind, length):
    """The first rows are alike, blank or free of padding, and rare ones come late."""
    if kind.startswith("ids"):
        lengths = torch.randint(1, length + 1, (N_ROWS, 1))
        lengths[:4], lengths[-1] = chance.choice([length, length // 2]), 1
        mask = torch.arange(length) < lengths
        if chance.random() < 0.2:
            mask[-2] = torch.arange(length) >= length // 2
        ids = torch.randint(1, 20, (N_ROWS, length))
        rows = {"x": ids * mask} if kind == "ids" else {"x": ids, "mask": mask.long()}
    else:
        rows = {"x": torch.randn(N_ROWS, *((2, 8, 8) if kind == "image" else (5,)))}
        rows["x"][:4] *= chance.choice([0, 1, 1])
        rows["x"][-1] *= 8
        if kind == "vector and class":
            rows["kind"] = torch.arange(N_ROWS)[:, None] // 4
    if chance.random() < 0.5:
        for tensor in rows.values():
            tensor[1:4] = tensor[0]
    return rows


def make_model(seed, folder):
    """The model in training mode with its norms frozen, and rows for it by name."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    kind, length = chance.choice(list(KINDS)), chance.choice([4, 12, 16])
    path = folder / f"model_{seed}.py"
    path.write_text(write_source(chance, kind, length))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    model = module.Model()
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.eval().running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.5, 2)
    return model, make_rows(chance, kind, length)


def save_export(model, example, path, *, dynamic):
    shapes = [{0: torch.export.Dim.AUTO}] * len(example) if dynamic else None
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), path)


def save_trace(model, example, path):
    torch.jit.trace(model, example, check_trace=False).save(path)


def save_in_eval_mode(model, example, path, seed):
    if seed % 2:
        return save_trace(model.eval(), example, path)
    return save_export(model.eval(), example, path, dynamic=len(example[0]) > 1)


WAYS = {
    "ours": lambda model, example, path, seed: dropcast.export(
        model,
        example,
        path,
        dynamic_axes=[1] if seed % 2 and example[0].dtype == torch.long else [],
    ),
    "dynamic": lambda model, example, path, _: save_export(
        model, tuple(torch.cat([x, x]) for x in example), path, dynamic=True
    ),
    "fixed": lambda model, example, path, _: save_export(model, example, path, dynamic=False),
    "trace": lambda model, example, path, _: save_trace(model, example, path),
    "script": lambda model, _, path, seed: torch.jit.script(model.train(seed % 2 == 0)).save(path),
    "eval": save_in_eval_mode,
}


def save(way, model, rows, path, seed):
    example = tuple(x[: 1 + seed // 2 % 4].clone() for x in rows.values())
    WAYS[way](copy.deepcopy(model), example, path, seed)
    return path


@torch.no_grad()
def sample_in_pytorch(model, rows, n_samples):
    """[samples, rows, ...]. A weight gets one mask in a call, so then each sample is a call."""
    draws_weights = any(type(part).__name__ == "DropConnect" for part in model.modules())
    n_at_once = 1 if draws_weights else n_samples
    copies = {name: torch.cat([x] * n_at_once) for name, x in rows.items()}
    samples = torch.cat([model(**copies) for _ in range(n_samples // n_at_once)])
    return samples.unflatten(0, (n_samples, -1))
