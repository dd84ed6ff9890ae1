"""Padding counts in no score, table or metric of arrays that users have tokenised."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from harness import assert_close

LENGTHS = torch.tensor([3, 12, 7, 1, 9])


class Tagger(nn.Module):
    def __init__(self, n_outputs=4, padding_idx=None):
        super().__init__()
        self.embedding = nn.Embedding(20, 16, padding_idx)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.2, batch_first=True)
        self.last = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, n_outputs))

    def tag(self, ids, is_padding):
        return self.last(self.layer(self.embedding(ids), src_key_padding_mask=is_padding))


class ByIds(Tagger):
    def forward(self, ids):
        return self.tag(ids, ids == 0)


class ByFlags(Tagger):
    def forward(self, ids, keep):
        return self.tag(ids, ~keep)


class ByName(Tagger):
    """Its graph shows nothing of the mask's meaning."""

    def forward(self, ids, attention_mask):
        return self.last(self.embedding(ids) + attention_mask[..., None].cumsum(1).sin())


class ByIndex(Tagger):
    def __init__(self, n_outputs=4):
        super().__init__(n_outputs, 0)

    def forward(self, ids):
        return self.last(self.embedding(ids).cumsum(1))


class Unclear(ByName):
    def forward(self, ids, pad_mask):
        return super().forward(ids, 1 - pad_mask)


def inputs_for(model, width):
    keep = torch.arange(width) < LENGTHS[:, None]
    ids = (torch.arange(width) * 7 + torch.arange(5)[:, None]) % 19 + 1
    all_inputs = {
        "ids": ids * keep,
        "keep": keep,
        "attention_mask": keep.long(),
        "pad_mask": (~keep).long(),
    }
    names = model.forward.__code__.co_varnames[1 : model.forward.__code__.co_argcount]
    return {name: all_inputs[name] for name in names}, keep.numpy()


def run_padded(lab, model, width, *options, labels=None, ranks=1):
    inputs, _ = inputs_for(model, width)
    if labels is not None:
        options = *options, "--labels", labels[:, :width]
    return lab.run(lab.export(model, inputs), inputs, "--samples", 6, *options, ranks=ranks)


@pytest.mark.parametrize("kind", [ByIds, ByFlags, ByName, ByIndex])
@pytest.mark.parametrize("task", ["classification", "regression", "raw"])
def test_more_padding_changes_nothing(lab, kind, task):
    model = kind(1 if task == "regression" else 4)
    labels = {"classification": torch.randint(4, (5, 48)), "regression": torch.randn(5, 48)}.get(
        task
    )
    options = [
        "--task",
        task,
        "--most-uncertain",
        5,
        *["--noise-precision", 2] * (task == "regression"),
    ]
    short = run_padded(lab, model, 12, *options, labels=labels)
    long = run_padded(lab, model, 48, *options, labels=labels, ranks=2)
    columns = long.to_pandas().columns
    assert_close(long.to_pandas().to_numpy(), short.to_pandas()[columns].to_numpy())
    assert long.most_uncertain.tolist() == short.most_uncertain.tolist()
    for key in ("metrics", "plain_metrics", "convergence"):
        assert long.summary.get(key) == pytest.approx(short.summary.get(key), rel=1e-3)
    keep = inputs_for(model, 48)[1]
    assert np.array_equal(long.padding, ~keep)
    if task == "classification":
        assert_close(long.to_pandas().entropy, long.entropy.sum(1) / LENGTHS.numpy())
        assert long.metrics["nll"] == pytest.approx(
            sk.log_loss(labels[keep], long.mean[keep]), rel=1e-4
        )
        assert long.summary["work"]["padding_trimmed"] == (kind in (ByIds, ByFlags))
    if task == "regression":
        assert long.metrics["mae"] == pytest.approx(
            sk.mean_absolute_error(labels[keep], long.mean[keep])
        )


def test_rows_stop_as_without_their_padding(lab):
    options = "--task", "classification", "--tolerance", 0.03, "--block-size", 8
    model = ByName()
    counts = []
    for width in (12, 48):
        inputs, _ = inputs_for(model, width)
        counts.append(
            lab.run(
                lab.export(model, inputs), inputs, *options, "--samples", 400
            ).n_samples.tolist()
        )
    assert counts[0] == counts[1]


def test_a_row_in_parts(lab):
    model, options = ByName(50_000), ("--task", "classification")
    whole = run_padded(lab, model, 12, *options)
    parts = run_padded(lab, model, 48, *options, "--keep", "predictions")
    assert "part_tokens" in parts.summary["work"]
    assert_close(parts.to_pandas().to_numpy(), whole.to_pandas().to_numpy())


def test_padding_that_the_graph_does_not_show_must_be_said(lab):
    model = Unclear()
    inputs, keep = inputs_for(model, 12)
    path, options = lab.export(model, inputs), ("--task", "classification", "--padding")
    assert "--padding pad_mask=" in lab.refusal(path, inputs, *options[:2])
    assert "ids, pad_mask" in lab.refusal(path, inputs, *options, "mask=1")
    assert np.array_equal(lab.run(path, inputs, *options, "pad_mask=1").padding, ~keep)
    assert lab.run(path, inputs, *options, "none").entropy.min() > 0


@pytest.mark.parametrize("task", [["regression"], ["classification", "--multi-label"]])
def test_a_number_for_each_token_beside_an_attention_mask_asks_too(lab, task):
    class Scores(ByName):
        def forward(self, ids, attention_mask):
            return super().forward(ids, attention_mask)[..., 0]

    inputs, keep = inputs_for(model := Scores(), 12)
    path, options = lab.export(model, inputs), ("--task", *task)
    assert "--padding attention_mask=0" in lab.refusal(path, inputs, *options)
    results = lab.run(path, inputs, *options, "--padding", "attention_mask=0")
    assert np.array_equal(results.padding, ~keep)


def test_a_vector_as_long_as_the_tokens_has_no_padding(lab):
    class Pooled(ByName):
        def forward(self, ids, attention_mask):
            return super().forward(ids, attention_mask).mean(1)

    assert "padding" not in run_padded(lab, Pooled(12), 12)
