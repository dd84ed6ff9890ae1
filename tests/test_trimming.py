"""Padding is trimmed where the graph shows that it changes nothing, and only there."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import zoo
from harness import Function, assert_close

LENGTH = 24


def ragged_ids(padding=0):
    """Long rows first. Among the others are a hole, padding on the left, and a row of nothing."""
    lengths = torch.tensor([24, 24, 24, 1, 3, 9, 9, 14, 5, 0])[:, None]
    ids = torch.where(torch.arange(LENGTH) < lengths, torch.randint(4, 50, (10, LENGTH)), padding)
    ids[5, 4] = ids[6, :5] = padding
    return ids


def attend(h, bias):
    return (h @ h.mT + bias).softmax(2) @ h


CAUSAL = torch.ones(LENGTH, LENGTH).triu(1)
# Each takes the embedded tokens and the flags of the padding.
IGNORING = {
    "a sum under the mask": lambda m, h, pad: (h * ~pad[..., None]).sum(1),
    "a maximum under the mask": lambda m, h, pad: h.masked_fill(pad[..., None], -1e9).amax(1),
    "a product with the mask": lambda m, h, pad: torch.einsum("bl,bld->bd", (~pad).float(), h),
    "attention with a mask added": lambda m, h, pad: attend(h, pad[:, None] * -1e9)[:, 0],
    "fused attention": lambda m, h, pad: F.scaled_dot_product_attention(
        h, h, h, ~pad[:, None], 0.2
    )[:, 1],
    "causal attention": lambda m, h, pad: (attend(h, CAUSAL * -1e9) * ~pad[..., None]).sum(1),
    "a recurrent layer": lambda m, h, pad: (m.forwards(h)[0] * ~pad[..., None]).sum(1),
    "positions from the full length": lambda m, h, pad: (
        (h + torch.arange(h.size(1)).flip(0)[:, None]) * ~pad[..., None]
    ).sum(1)
    / h.size(1),
}
COUNTING = {
    "a maximum": lambda m, h, pad: h.amax(1),
    "a mean": lambda m, h, pad: h.mean(1),
    "a convolution": lambda m, h, pad: (m.convolve(h.mT) * ~pad[:, None]).sum(2),
    "a mask that is too weak": lambda m, h, pad: attend(h, pad[:, None] * -10.0)[:, 0],
    "a query that sees nothing": lambda m, h, pad: attend(
        h, (pad[:, None] + CAUSAL).clamp_max(1) * -1e9
    )[:, 0],
    "attention that sees one place ahead": lambda m, h, pad: (
        attend(h, CAUSAL.triu(2) * -1e9) * ~pad[..., None]
    ).sum(1),
    "attention that looks only ahead": lambda m, h, pad: (
        attend(h, CAUSAL.T * -1e9) * ~pad[..., None]
    ).sum(1),
    "a layer that reads backwards": lambda m, h, pad: (m.both_ways(h)[0] * ~pad[..., None]).sum(1),
    "the last state": lambda m, h, pad: m.forwards(h)[1][0] + (h * ~pad[..., None]).sum(1),
    "the last place": lambda m, h, pad: attend(h, pad[:, None] * -1e9)[:, -1],
    "a shift": lambda m, h, pad: (h.roll(1, 1) * ~pad[..., None]).sum(1),
    "an output for each place": lambda m, h, pad: attend(h, pad[:, None] * -1e9),
}


def check(lab, path, data, is_trimmed):
    options = ("--samples", 3, "--save-samples", "--batch-size", 1, "--output", 0)
    results = lab.run(path, data, *options, "--no-audit")
    assert results.summary["work"]["padding_trimmed"] == is_trimmed
    assert_close(results.samples, lab.run(path, data, *options, "--no-rewrites").samples)


@pytest.mark.parametrize("name", [*IGNORING, *COUNTING])
def test_each_op_along_the_length_must_ignore_the_padding(lab, name):
    pool = (IGNORING | COUNTING)[name]
    model = Function(
        lambda m, x: pool(m, m.drop(m.table(x)), x == 1),
        table=nn.Embedding(50, 4),
        drop=nn.Dropout(0.2),
        convolve=nn.Conv1d(4, 4, 3, padding=1),
        forwards=nn.GRU(4, 4, batch_first=True),
        both_ways=nn.GRU(4, 2, batch_first=True, bidirectional=True),
    )
    ids = ragged_ids(padding=1)
    check(lab, lab.torch_export(model, ids), ids, name in IGNORING)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(50, 4, padding_idx=0), nn.Dropout(0.2)

    def forward(self, a, b):
        return self.drop(self.table(a).sum(1) + self.table(b).sum(1))


def test_one_inputs_padding_says_nothing_of_anothers(lab):
    data = {"a": ragged_ids(), "b": ragged_ids().flip(0)}
    check(lab, lab.export(Pair(), data, dynamic_axes=[1]), data, False)


def test_a_mask_of_weights_is_not_taken_for_ones(lab):
    class Weighted(Pair):
        def forward(self, a, b):
            return attend(self.drop(self.table(a)), (1 - b[:, None]) * -1e9)[:, 0]

    data = {"a": ragged_ids(), "b": (ragged_ids() != 0).float()}
    data["b"][4] *= 1e-9
    check(lab, lab.export(Weighted(), data), data, True)


TEXT_MODELS = {
    "bert": lambda attention: zoo.bert(attention=attention)[0],
    "roberta": lambda attention: hf.RobertaForSequenceClassification(
        hf.RobertaConfig(attn_implementation=attention, **zoo.TEXT, **zoo.LAYERS)
    ),
    "distilbert": lambda attention: hf.DistilBertForSequenceClassification(
        hf.DistilBertConfig(
            dim=16, n_layers=2, n_heads=2, hidden_dim=24, attn_implementation=attention, **zoo.TEXT
        )
    ),
}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_transformers_are_trimmed(lab, name, attention):
    ids = ragged_ids()
    data = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    check(lab, lab.export(TEXT_MODELS[name](attention), data, dynamic_axes=[1]), data, True)


@pytest.mark.parametrize("way", ["trace", "script", "fixed"])
def test_any_kind_of_file_is_trimmed(lab, way):
    class Encoder(Pair):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.1, batch_first=True)

        def forward(self, x):
            return self.layer(self.table(x), src_key_padding_mask=x == 0)[:, 0]

    model, ids = Encoder(), ragged_ids()[:-1]
    if way == "fixed":
        path = lab.torch_export(model, ids[:1], dynamic=False)
    else:
        path = lab.save(
            torch.jit.script(model)
            if way == "script"
            else torch.jit.trace(model, ids, check_trace=False)
        )
    check(lab, path, ids, True)
