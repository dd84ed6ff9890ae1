"""Classifying, tagging and scoring texts, against Transformers, seqeval and SciPy."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import seqeval.metrics
import tokenizers
import torch
import transformers as hf
from scipy import special, stats

import zoo
from dropcast import Results, text
from dropcast._corpus import read_corpus
from harness import Function, assert_close, call
from test_memory import peak_kb

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefg,=<>", *(f"##{x}" for x in "abcdefg")]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "E-LOC", "S-LOC"]


def make_tokenizer(is_causal=False):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({piece: i for i, piece in enumerate(PIECES)})
    )
    core.normalizer = tokenizers.normalizers.BertNormalizer()
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if is_causal:
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="[CLS]", padding_side="left"
        )
    specials = [("[CLS]", 2), ("[SEP]", 3)]
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", specials
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    )


def make_model(kind):
    sizes = {
        **zoo.LAYERS,
        "vocab_size": len(PIECES),
        "max_position_embeddings": 64,
        "initializer_range": 0.3,
    }
    small = {
        "vocab_size": len(PIECES),
        "bos_token_id": 2,
        "eos_token_id": 3,
        "decoder_start_token_id": 0,
    }
    return {
        "classifier": lambda: hf.BertForSequenceClassification(
            hf.BertConfig(**sizes, id2label={0: "NO", 1: "YES"})
        ),
        "tagger": lambda: hf.BertForTokenClassification(
            hf.BertConfig(**sizes, id2label=dict(enumerate(TAGS)))
        ),
        "gpt2": lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(
                n_embd=16, n_layer=2, n_head=2, n_positions=64, initializer_range=0.3, **small
            )
        ),
        "t5": lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, **small)
        ),
    }[kind]().eval()


def make_words(seed, n_rows=9):
    chance = random.Random(seed)
    return [
        [
            "".join(chance.choices("abcdefg", k=chance.randint(1, 3)))
            for _ in range(chance.randint(1, 8))
        ]
        for _ in range(n_rows)
    ]


TEXTS, OTHERS = ([" ".join(words) for words in make_words(seed)] for seed in (0, 1))


def run_job(lab, kind, data, *options, ranks=1):
    """Through both commands, without dropout."""
    model, job, out = make_model(kind), lab.path(), lab.path()
    model.save_pretrained(lab.folder / "model")
    make_tokenizer(kind == "gpt2").save_pretrained(lab.folder / "model")
    assert (
        text.main(
            ["--model", str(lab.folder / "model"), "--data", str(data), "--out", str(job), *options]
        )
        == 0
    )
    process = call("run", "--config", job / "job.ini", "--out", out, "--no-dropout", ranks=ranks)
    assert process.returncode == 0, process.stderr
    return model, Results(out)


@torch.no_grad()
def test_classification_of_pairs_from_a_file(lab):
    first = ["=a, <b>", *TEXTS[1:]]
    table = pd.DataFrame(
        {
            "ID": list("rstuvwxyz"),
            "Premise": first,
            "Hypothesis": OTHERS,
            "Label": ["yes", "No", ""] * 3,
        }
    )
    model, results = run_job(
        lab, "classifier", lab.text(table.to_csv(sep=";", index=False), ".csv"), ranks=2
    )
    expected = model(
        **make_tokenizer()(first, OTHERS, padding=True, return_tensors="pt")
    ).logits.softmax(1)
    assert_close(results.mean, expected)
    assert results.labels.tolist() == [1, 0, -1] * 3
    rows = results.to_pandas()
    assert (rows.text.tolist(), rows.text_pair.tolist(), rows.name.tolist()) == (
        first,
        OTHERS,
        list("rstuvwxyz"),
    )
    assert rows.prediction_name.tolist() == [["NO", "YES"][i] for i in expected.argmax(1)]
    assert "=a, &lt;b&gt;" in results.report
    assert results.summary["work"]["padding_trimmed"]


@torch.no_grad()
def test_tagging_from_a_conll_file(lab):
    sentences, chance = [*make_words(2, 40), ["a", "\u200b", "b,c"]], random.Random(0)
    tags = [chance.choices(TAGS, k=len(words)) for words in sentences]
    lines = [
        "\n".join(f"{w} NN {t}" for w, t in zip(*pair, strict=True))
        for pair in zip(sentences, tags, strict=True)
    ]
    model, results = run_job(lab, "tagger", lab.text("-DOCSTART- -X- O\n\n" + "\n\n".join(lines)))
    words, predicted = results.to_pandas("words"), []
    for row, sentence in enumerate(sentences):
        encoding = make_tokenizer()(
            [word.replace("\u200b", "[UNK]") for word in sentence],
            is_split_into_words=True,
            return_tensors="pt",
        )
        firsts = [encoding.word_ids().index(i) for i in range(len(sentence))]
        p = model(**encoding).logits[0, firsts].softmax(1)
        predicted.append([TAGS[i] for i in p.argmax(1)])
        own = words.loc[[row]]
        assert (own.word.tolist(), own.prediction_name.tolist(), own.label_name.tolist()) == (
            sentence,
            predicted[-1],
            tags[row],
        )
        assert_close(own.entropy, stats.entropy(p, axis=1))
    for name in ("f1", "precision", "recall"):
        score = getattr(seqeval.metrics, f"{name}_score")(tags, predicted)
        assert results.metrics[f"entity_{name}"] == pytest.approx(score)
        assert score > 0
    assert results.report.count("<span class=word") > 24


def log_probabilities(model, source, target, n=1):
    """[n, tokens, vocabulary], and the tokens."""
    tokenizer = make_tokenizer(not model.config.is_encoder_decoder)
    source, target = (torch.tensor([tokenizer(x).input_ids] * n) for x in (source, target))
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            return model(source, labels=target).logits.log_softmax(2), target
        return model(torch.cat([source, target], 1)).logits[
            :, source.shape[1] - 1 : -1
        ].log_softmax(2), target


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_likelihoods_from_a_file(lab, kind):
    quality = [1, 2, 2, 5, 3, 9, 0, 2, 7]
    lines = [
        json.dumps({"source": s, "translation": t, "score": q})
        for s, t, q in zip(TEXTS, OTHERS, quality, strict=True)
    ]
    model, results = run_job(lab, kind, lab.text("\n\n".join(lines), ".jsonl"), ranks=2)
    for row in range(len(TEXTS)):
        logs, target = log_probabilities(model, TEXTS[row], OTHERS[row])
        chosen = logs.gather(2, target[..., None]).flatten()
        assert results.mean[row] == pytest.approx(chosen.mean().item(), rel=1e-4)
        tokens = results.to_pandas("tokens").loc[[row]]
        assert tokens.word.tolist() == [PIECES[i] for i in target[0]]
        assert_close(tokens.log_probability, chosen)
        assert_close(
            results.token_entropy[row][~results.padding[row]], stats.entropy(logs[0].exp(), axis=1)
        )
    assert results.metrics["pearson"] == pytest.approx(
        stats.pearsonr(results.mean, quality)[0], abs=1e-5
    )
    assert results.metrics["spearman"] == pytest.approx(stats.spearmanr(results.mean, quality)[0])
    assert results.summary["work"]["padding_trimmed"]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_sampled_likelihoods_are_transformers_within_error(run, kind):
    model, n = make_model(kind), 1000
    results = run(
        model, TEXTS[:3], targets=OTHERS[:3], tokenizer=make_tokenizer(kind == "gpt2"), samples=n
    )
    for row in range(3):
        logs, target = log_probabilities(model.train(), TEXTS[row], OTHERS[row], n)
        scores = logs.gather(2, target[..., None]).mean((1, 2))
        assert abs(results.mean[row] - scores.mean()) < 5 * scores.std() * (2 / n) ** 0.5
        assert results.variance[row] == pytest.approx(scores.var().item(), rel=0.3)
        information = stats.entropy(logs.exp().mean(0), axis=1) - stats.entropy(
            logs.exp(), axis=2
        ).mean(0)
        assert results.token_mutual_information[row].sum() == pytest.approx(
            information.sum(), rel=0.1
        )


@pytest.mark.parametrize("kind", ["classifier", "tagger", "gpt2", "t5"])
def test_no_row_depends_on_the_others_or_on_the_ranks(run, kind):
    model, options = make_model(kind), {"tokenizer": make_tokenizer(kind == "gpt2"), "samples": 5}
    tables = []
    for n_rows, last, ranks in ((9, ["a b " * 14], 3), (2, [], 1)):
        targets = {"targets": OTHERS[:n_rows] + last} if kind in ("gpt2", "t5") else {}
        results = run(model, TEXTS[:n_rows] + last, ranks=ranks, **options, **targets)
        tables.append(results.to_pandas().select_dtypes("number")[:2].to_numpy())
    np.testing.assert_allclose(*tables, 1e-3, 1e-6)


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_likelihoods_are_those_of_the_samples_of_an_ensemble(lab, request, is_on_gpu):
    def member(function):
        parts = {
            "embedding": torch.nn.Embedding(30, 8),
            "last": torch.nn.Linear(8, 30),
            "drop": torch.nn.Dropout(0.3),
        }
        return lab.export(
            Function(lambda m, x: function(m.last(m.drop(m.embedding(x)))), **parts), ids
        )

    ids, targets = torch.randint(30, (5, 9)), torch.randint(-20, 30, (5, 9))
    targets[:, 4] = 1
    # The graph shows the first one's head, and not the second's.
    first, second = member(lambda x: (x / 3).tanh() * 5), member(lambda x: x.flip(2))
    logs = special.log_softmax(lab.samples(first, ids, 6, "--model", second).astype(float), 3)
    options = (
        "--model",
        second,
        "--task",
        "likelihood",
        "--targets",
        targets,
        "--samples",
        6,
        "--save-samples",
    )
    runner = request.getfixturevalue("gpu") if is_on_gpu else lab
    results = runner.run(first, ids, *options, "--labels", torch.randn(5), ranks=2)
    is_scored = (targets >= 0).numpy()
    chosen = np.take_along_axis(logs, targets.clamp(0).numpy()[None, ..., None], 3)[..., 0]
    scores = (chosen * is_scored).sum(2) / is_scored.sum(1)
    assert_close(results.samples, scores)
    assert_close(results.variance, scores.var(0, ddof=1))
    entropy = stats.entropy(np.exp(logs).mean(0), axis=2)
    information = entropy - stats.entropy(np.exp(logs), axis=3).mean(0)
    assert_close(results.token_entropy[~results.padding], entropy[is_scored])
    assert_close(results.token_mutual_information[~results.padding], information[is_scored])
    assert list(results.summary["plain_metrics"]) == ["pearson", "spearman"]
    assert "vocabulary has 30" in lab.refusal(
        first, ids, "--task", "likelihood", "--targets", targets + 30
    )


def test_nothing_as_large_as_a_row_over_the_vocabulary_is_held(lab):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 50_000))
    path = lab.export(model, torch.randn(2, 4, 8), dynamic_axes=[1])
    options = "--task", "likelihood", "--samples", 2, "--device", "cpu", "--targets"
    few, many = (
        peak_kb(lab, path, torch.randn(1, n, 8), *options, np.ones((1, n), int))
        for n in (200, 2000)
    )
    assert many - few < 2000 * 50_000 * 4 / 1024 / 4


def test_a_long_text_is_never_cut_silently(run, capsys):
    model, options = make_model("classifier"), {"tokenizer": make_tokenizer(), "no_dropout": True}
    texts = ["a b", "a b " * 40]
    with pytest.raises(ValueError, match=r"row 1 has 82 tokens, and the limit is 64.*truncate"):
        run(model, texts, **options)
    results = run(model, texts, truncate=True, labels=["yes", "no"], ood_input=OTHERS, **options)
    assert results.to_pandas().tokens_cut.tolist() == [0, 18]
    assert "1 texts are cut" in capsys.readouterr().err
    assert len(results.ood_mean) == len(OTHERS)
    with pytest.raises(ValueError, match="Split them"):
        run(make_model("tagger"), texts, truncate=True, **options)


CLEAN = (['a, "b"', "c; d"], ["1", "0"])


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ('text,label\n"a, ""b""",1\nc; d,0\n', ".csv"),
        ('\ufeffReviews of May\r\n\r\nLabel;TEXT\r\n1;"a, ""b"""\r\n;\r\n0;"c; d"', ".CSV"),
        ('sentence\tlabel\na, "b"\t1\n\nc; d\t0\n', ".tsv"),
        (',text,label\n0,"a, ""b""",1\n1,c; d,0\n', ".csv"),
        ('[{"text": "a, \\"b\\"", "label": "1"},\n{"label": "0", "text": "c; d"}]', ".json"),
    ],
)
def test_files_as_users_save_them(lab, content, suffix):
    corpus = read_corpus(lab.text(content, suffix), "classification", {}, ())
    assert (corpus.texts, corpus.labels) == CLEAN


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        ("body,stars\na,1\n", ".csv", "--text-column"),
        ("text,sentence\na,b\n", ".csv", "must be one of text, sentence"),
        ("question,sentence\nwhat is it,it is so\n", ".csv", "question holds text too"),
        ("text,label\na, b,1\n", ".csv", "line 2 has 3 cells"),
        ('{"text": "a"}\n{"text": }', ".jsonl", "line 2"),
        ('{"text": "a"}\n{"label": 1}', ".jsonl", "row 1 of the texts is None"),
        ("\n\n", ".txt", "no texts"),
    ],
)
def test_files_that_are_unclear(lab, content, suffix, message):
    with pytest.raises(ValueError, match=message):
        read_corpus(lab.text(content, suffix), "classification", {}, ())


def test_parquet_gives_its_own_names_for_the_classes(lab):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    notes = {"info": {"features": {"label": {"names": ["yes", "no"]}}}}
    table = arrow.table({"text": ["a", "b"], "label": [0, 1]}).replace_schema_metadata(
        {"huggingface": json.dumps(notes)}
    )
    parquet.write_table(table, path := lab.path(".parquet"))
    assert run_job(lab, "classifier", path)[1].labels.tolist() == [1, 0]


def test_a_model_that_sees_its_targets_is_refused(lab, run):
    model = hf.BertForMaskedLM(hf.BertConfig(**zoo.LAYERS, vocab_size=len(PIECES)))
    model.save_pretrained(folder := lab.folder / "masked")
    with pytest.raises(ValueError, match="a BertForMaskedLM sees the tokens"):
        run(model, TEXTS, tokenizer=make_tokenizer(), task="likelihood")
    with pytest.raises(ValueError, match="masked sees the tokens"):
        text.prepare(str(folder), lab.text("a b"), lab.path(), task="likelihood")
