"""Question answering, on a tiny model and text that the tests make."""

import csv
import difflib
import json
import random
import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

import zoo
from dropcast import Results, qa
from harness import assert_close, call

WORDS = [
    "the",
    "a",
    "An",
    "river",
    "Straße",
    "ΟΔΟΣ",
    "İz",
    "서울",
    "東京",
    "😀",
    "x-ray",
    "rock",
    ",",
    "(blue)",
    "seven",
    "hill",
]


def make_tokenizer(is_decoder):
    specials = ["[UNK]", "[CLS]", "[SEP]", "[PAD]"]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(specials + WORDS)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pair = "[CLS] $A [SEP] $B:1" + ("" if is_decoder else " [SEP]:1")
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", pair, [("[CLS]", 1), ("[SEP]", 2)]
    )
    options = (
        {"padding_side": "left"} if is_decoder else {"pad_token": "[PAD]", "cls_token": "[CLS]"}
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def save_model(folder, kind="bert", n_positions=40):
    sizes = {**zoo.LAYERS, "vocab_size": 20, "max_position_embeddings": n_positions}
    model = {
        "bert": lambda: hf.BertForQuestionAnswering(hf.BertConfig(**sizes)),
        "no head": lambda: hf.BertModel(hf.BertConfig(**sizes)),
        "llama": lambda: hf.LlamaForQuestionAnswering(hf.LlamaConfig(**sizes)).bfloat16(),
    }[kind]().eval()
    model.save_pretrained(folder)
    make_tokenizer(kind == "llama").save_pretrained(folder)
    return model


def make_records(with_impossible=False):
    chance, records = random.Random(0), []
    for number in range(40):
        words = chance.choices(WORDS, k=chance.choice([1, 4, 9, 30, 70]))
        answers = [" ".join(words[(at := chance.randrange(len(words))) : at + n]) for n in (2, 9)]
        answers = [] if with_impossible and number % 3 == 0 else answers
        question = " ".join(chance.choices(WORDS, k=chance.randint(1, 5)))
        records.append(
            {
                "id": f"={number}",
                "question": question,
                "context": "  ".join(words),
                "answers": {"text": answers},
            }
        )
    return [
        *records,
        {"id": "void", "question": "hill", "context": "", "answers": {"text": ["hill"]}},
    ]


def prepare(lab, text, kind="bert"):
    model, job = save_model(lab.folder / "model", kind), lab.path()
    options = [
        "--model",
        lab.folder / "model",
        "--data",
        lab.text(text),
        "--out",
        job,
        "--max-length",
        32,
        "--stride",
        8,
    ]
    return model, job, qa.main(list(map(str, options)))


def as_lines(records):
    return "\n".join(map(json.dumps, records)) + "\n\n"


def run(lab, job, *options, ranks=1):
    out = lab.path()
    process = call("run", "--config", job / "job.ini", "--out", out, *options, ranks=ranks)
    assert process.returncode == 0, process.stderr
    results = Results(out)
    results.folder = out
    return json.loads((out / "predictions.json").read_text("utf-8")), results


@torch.no_grad()
def usual_answer(model, record, allows_none):
    """The best sum of logits over windows of 32 tokens that share 8. Each word is one token.

    The tokenizer's own `return_overflowing_tokens` stops at two windows in some versions.
    """
    tokenizer, words = make_tokenizer(False), record["context"].split()
    n_before = len(record["question"].split()) + 2
    room = 32 - n_before - 1
    spans, nulls = [(-np.inf, "")], []
    for first in range(0, max(len(words) - 8, 1), room - 8):
        window = words[first : first + room]
        output = model(torch.tensor([tokenizer(record["question"], " ".join(window)).input_ids]))
        start, end = output.start_logits[0].numpy(), output.end_logits[0].numpy()
        spans += [
            (start[n_before + a] + end[n_before + b], "  ".join(window[a : b + 1]))
            for a in range(len(window))
            for b in range(a, min(a + 30, len(window)))
        ]
        nulls.append(start[0] + end[0])
    return "" if allows_none and min(nulls) > max(spans)[0] else max(spans)[1]


def rouge_w(answer, truth):
    answer, truth = (
        " ".join(text.lower().translate(dict.fromkeys(map(ord, string.punctuation))).split())
        for text in (answer, truth)
    )
    run_length = difflib.SequenceMatcher(None, answer, truth, False).find_longest_match().size
    return 2 * run_length / len(answer + truth) if answer + truth else 1


@pytest.mark.parametrize("with_impossible", [False, True])
def test_the_plain_pass_gives_the_usual_answers_and_the_official_scores(lab, with_impossible):
    records = make_records(with_impossible)
    model, job, _ = prepare(lab, as_lines(records))
    answers, results = run(lab, job, "--no-dropout", ranks=2)
    assert answers == {
        record["id"]: usual_answer(model, record, with_impossible) for record in records
    }
    assert results.summary["work"]["padding_trimmed"]
    assert results.summary["rows"] > 1.5 * len(records)
    # Transformers has SQuAD's script in the version that the environments pin, but not in all.
    squad_metrics = pytest.importorskip("transformers.data.metrics.squad_metrics")
    for name, score in {
        "exact_match": squad_metrics.compute_exact,
        "f1": squad_metrics.compute_f1,
        "rouge_w": rouge_w,
    }.items():
        counts = (lambda text: True) if name == "rouge_w" else squad_metrics.normalize_answer
        best = [
            max(
                score(answers[r["id"]], truth)
                for truth in list(filter(counts, r["answers"]["text"])) or [""]
            )
            for r in records
        ]
        assert results.summary["metrics"][name] == pytest.approx(100 * np.mean(best))


def test_sampled_answers_are_the_same_on_any_ranks(lab):
    _, job, _ = prepare(lab, as_lines(make_records()))
    answers, results = run(lab, job, "--samples", 8, "--save-samples")
    for ranks, batch in ((2, 1), (3, 7)):
        others, divided = run(lab, job, "--samples", 8, "--batch-size", batch, ranks=ranks)
        assert others == answers
        assert_close(divided.mean, results.samples.mean(0))
    # The first question has one window: its agreement is the share of samples with its best span.
    inside = results.labels[0, :, 0] >= 0
    starts, ends = results.samples[:, 0][..., inside].transpose(1, 0, 2)
    spans = np.triu(starts[:, :, None] * ends[:, None]).reshape(8, -1)
    averaged = np.triu(np.outer(*results.mean[0][:, inside]))
    with open(results.folder / "predictions.csv", encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert first["id"] == "'=0"
    assert float(first["confidence"]) == pytest.approx(averaged.max(), rel=1e-4)
    assert float(first["agreement"]) == np.mean(spans.argmax(1) == averaged.argmax())
    assert "Setting uncertain questions aside" in (results.folder / "report.html").read_text(
        "utf-8"
    )


def test_a_decoder_without_dropout_or_a_pad_token_on_a_klue_file(lab):
    paragraphs = [
        {
            "context": r["context"],
            "qas": [
                {
                    "guid": r["id"],
                    "question": r["question"],
                    "is_impossible": not r["answers"]["text"],
                    "answers": [{"text": text} for text in r["answers"]["text"]],
                }
            ],
        }
        for r in make_records(True)
    ]
    model, job, _ = prepare(lab, json.dumps({"data": [{"paragraphs": paragraphs}]}), "llama")
    answers, results = run(lab, job, "--samples", 8)
    assert (len(answers), results.summary["settings"]["samples"]) == (41, 1)
    ids = torch.tensor(
        np.load(job / "input_ids.npy")[:1, : np.load(job / "attention_mask.npy")[0].sum()]
    )
    valid = results.labels[0, :, 0] != -1
    assert_close(
        results.mean[0, 0, valid],
        model(ids.long()).start_logits[0, valid[: ids.shape[1]]].float().softmax(0),
        0.1,
    )


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        (as_lines(make_records()), "no head", "not trained for question answering"),
        (as_lines(make_records()[:1] * 2), "bert", "2 questions with the id"),
        ('{"question": "a"}\n{', "bert", "line 2"),
    ],
    ids=["untrained", "repeated id", "cut"],
)
def test_refusals(lab, capsys, text, kind, cause):
    _, job, code = prepare(lab, text, kind)
    assert code == 2
    assert cause in capsys.readouterr().err
    assert not job.exists()


def test_any_model_is_trimmed_if_padding_changes_nothing(lab):
    model, inputs = zoo.bert()
    trimmed = lab.run(
        lab.export(model, inputs, dynamic_axes=[1]), inputs, "--save-samples", "--batch-size", 1
    )
    assert trimmed.summary["work"]["padding_trimmed"]
    assert_close(trimmed.samples, lab.samples(lab.export(model, inputs), inputs, 30))
    averaging = torch.nn.Sequential(
        torch.nn.Embedding(50, 4), torch.nn.Dropout(), torch.nn.AdaptiveAvgPool2d((1, 4))
    )
    ids = inputs["input_ids"]
    assert not lab.run(lab.export(averaging, ids, dynamic_axes=[1]), ids).summary["work"][
        "padding_trimmed"
    ]
