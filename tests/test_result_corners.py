"""Metrics, tables and readers where labels are missing or the text is unusual."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from dropcast import Results, run
from dropcast._corpus import Corpus, read_corpus
from dropcast._loaders import batches_of
from dropcast._tokens import Encoder
from harness import call, mlp


def tagger():
    return nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.Linear(8, 3))


def test_rows_without_labels_are_not_right(lab, small):
    x = torch.randn(40, 12)
    options = "--task", "classification", "--multi-label", "--labels"
    unlabelled = lab.run(small, x, *options, np.full((40, 5), -100))
    assert unlabelled.metrics == {}
    y = (unlabelled.mean > 0.5).astype(int)
    y[5:20, 0] ^= 1
    y[20:] = -100
    assert lab.run(small, x, *options, y).metrics["subset_accuracy"] == 5 / 20


def test_no_tags_give_no_entity_scores(run):
    ids, tags = torch.randint(9, (4, 6)), torch.full((4, 6), -100)
    results = run(tagger(), ids, labels=tags, task="tagging", class_names=["O", "B-X", "I-X"])
    assert results.metrics == {}


def test_likelihoods_that_kept_few_arrays_are_compared(lab):
    ids = torch.randint(3, (30, 6))
    options = ["--task", "likelihood", "--targets", ids, "--labels", lab.array(torch.randn(30))]
    options += [f"--keep={name}" for name in ("mean", "variance", "labels")]
    model, out = lab.export(tagger(), ids), lab.path()
    runs = [f"{seed}={lab.run(model, ids, *options, '--seed', seed).folder}" for seed in (1, 2)]
    process = call("compare", *runs, "--out", out)
    assert process.returncode == 0, process.stderr
    lower = pd.read_csv(out / "differences.csv", index_col="metric").lower
    assert np.isfinite(lower[["pearson", "variance_pearson"]]).all()


def test_all_predictions_may_flip(run):
    results = run(mlp(12, 50, 0.9), torch.randn(4, 12), task="classification", samples=2)
    assert "could still flip 100% of" in results.report


def test_a_structure_that_is_only_predicted_has_the_dice_0(run):
    labels = torch.ones(2, 8, 8, dtype=torch.long)
    logits = 9.0 * nn.functional.one_hot(labels, 2).movedim(-1, 1)
    labels[1] = 0
    model = nn.Sequential(nn.Dropout(0.01))
    metrics = run(model, logits, labels=labels, task="segmentation").metrics
    assert (metrics["foreground_dice"], metrics["dice_by_structure"]) == (1, [0.5])


def test_a_sampler_does_not_seed_the_gpus():
    loader = DataLoader(TensorDataset(torch.ones(4, 2)), sampler=SubsetRandomSampler([2, 1]))
    with mock.patch("torch.cuda.manual_seed_all") as seed_gpus:
        assert batches_of(loader, 0, 0).order.tolist() == [1, 2]
    seed_gpus.assert_not_called()


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\tlabel\n"a\t1\nb\t0\nc"\t0\n', ['"a', "b", 'c"']),
        ('text\tlabel\n"a\nb"\t1\n"c ""d"""\t0\n', ["a\nb", 'c "d"']),
        ('text\tlabel\n"c ""d"""\t0\n', ['c "d"']),
        ('text\n"a\nb"\nc\n', ["a\nb", "c"]),
    ],
)
def test_quotes_between_tabs(lab, content, texts):
    assert read_corpus(lab.text(content, ".tsv"), "classification", {}, ()).texts == texts


def test_texts_without_a_label_are_counted(capsys):
    def tokenizer(texts, *_, **__):
        return dict.fromkeys(("input_ids", "attention_mask"), [[1]] * len(texts))

    model = nn.Identity()
    model.forward = lambda input_ids, attention_mask: input_ids
    encoder = Encoder(model, tokenizer, "classification", 8, class_names=["bad", "good"])
    assert encoder.encode(Corpus(list("abc"), labels=[-1, 1, -1])).labels[1] == 1
    assert "2 texts have no label or the label -1" in capsys.readouterr().err
    assert encoder.encode(Corpus(list("ab"), labels=[-1, ""])).labels is None
    assert capsys.readouterr().err == ""


def test_the_chosen_rows_beside_a_long_text(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"files": ["most_uncertain.csv"]}))
    (tmp_path / "most_uncertain.csv").write_text(f"row,text\n7,{'a' * 200_000}\n3,b\n")
    assert Results(tmp_path).most_uncertain.tolist() == [7, 3]


def test_a_label_that_names_several_classes_is_refused():
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 3))
    with pytest.raises(ValueError, match="'crane', which names several classes"):
        run(
            model,
            torch.ones(2, 2),
            labels=["owl", "crane"],
            class_names=["crane", "owl", "crane"],
            task="classification",
        )
