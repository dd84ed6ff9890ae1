"""Four pretrained models beside Transformers, on XQuAD: bench/run.sh texts xquad.en.json"""

import argparse
import itertools
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

import dropcast

MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        hf.AutoModelForSequenceClassification
    ),
    "dslim/bert-base-NER": hf.AutoModelForTokenClassification,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
}


def read_sentences(path: Path) -> list[str]:
    paragraphs = (
        p["context"]
        for article in json.loads(path.read_text("utf-8"))["data"]
        for p in article["paragraphs"]
    )
    return [
        sentence for text in paragraphs for sentence in re.split(r"(?<=[.!?]) +(?=[A-Z])", text)
    ]


class Peer:
    """A loop over batches of about one length, with the samples of a row side by side."""

    def __init__(
        self, model: Any, tokenizer: Any, texts: list[str], targets: list[str] | None
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.is_causal = isinstance(model, hf.GPT2LMHeadModel)
        self.rows = tokenizer(
            [tokenizer.bos_token + text for text in texts] if self.is_causal else texts
        ).input_ids
        self.targets = tokenizer(text_target=targets).input_ids if targets else None

    def batch(self, rows: list[int], n_samples: int) -> list[Tensor]:
        """Each row's [samples, ...], of probabilities or of mean log-probabilities."""

        def padded(all_rows: list[list[int]], fill: int) -> Tensor:
            own = [torch.tensor(all_rows[row]) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(own, True, fill).repeat_interleave(n_samples, 0)

        ids, mask = padded(self.rows, 0), padded(self.rows, -1) >= 0
        if self.targets:
            labels = padded(self.targets, -100)
            shifted = self.model.prepare_decoder_input_ids_from_labels(labels)
            logits = self.model(
                ids, attention_mask=mask, decoder_input_ids=shifted, use_cache=False
            ).logits
        elif self.is_causal:
            labels = padded(self.rows, -100)[:, 1:]
            logits = self.model(ids[:, :-1], attention_mask=mask[:, 1:], use_cache=False).logits
        else:
            p = (
                self.model(ids, attention_mask=mask)
                .logits.softmax(-1)
                .unflatten(0, (-1, n_samples))
            )
            return [
                x[:, : len(self.rows[row])] if x.dim() == 3 else x
                for x, row in zip(p, rows, strict=True)
            ]
        logs = logits.log_softmax(2)
        p = logs.exp()
        # Each token's two entropies, as dropcast gives them.
        (
            torch.linalg.vecdot(p, logs),
            torch.special.entr(p.unflatten(0, (-1, n_samples)).mean(1)).sum(2),
        )
        chosen = logs.gather(2, labels.clamp(0)[..., None])[..., 0] * (labels >= 0)
        return list((chosen.sum(1) / (labels >= 0).sum(1)).view(-1, n_samples))

    @torch.inference_mode()
    def run(self, n_samples: int, n_at_once: int) -> list[Tensor]:
        self.model.train(n_samples > 1)
        order = sorted(
            range(len(self.rows)),
            key=lambda row: len(self.rows[row]) + len((self.targets or self.rows)[row]),
        )
        batches = (list(rows) for rows in itertools.batched(order, n_at_once, strict=False))
        results = [x for rows in batches for x in self.batch(rows, n_samples)]
        self.model.eval()
        return [results[place] for place in np.argsort(order)]


def flat(results: Any, name: str) -> Any:
    return (results[name][~results.padding] if results[name].ndim == 3 else results[name]).ravel()


def compare(name: str, texts: list[str], n_samples: int, checks: bool) -> None:
    model, tokenizer = MODELS[name].from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    # XQuAD has no translations of sentences, so the target is the sentence itself.
    targets = texts if model.config.is_encoder_decoder else None
    texts = [f"summarize: {text}" for text in texts] if targets else texts
    began = time.perf_counter()
    sampled = dropcast.run(
        model, texts, tokenizer=tokenizer, targets=targets, samples=n_samples, quiet=True
    )
    ours, peer, seconds = time.perf_counter() - began, Peer(model, tokenizer, texts, targets), []
    line = f"| {name} | {len(texts)} | {ours:.1f} | {sampled.summary['seconds']['steps']:.1f} |"
    if not checks:
        print(
            line,
            sampled.summary["seconds"],
            sampled.summary["work"],
            sampled.summary["ranks"],
            flush=True,
        )
        return
    for n_at_once in (1, 4):
        began = time.perf_counter()
        theirs = torch.cat(
            [x.reshape(n_samples, -1) for x in peer.run(n_samples, n_at_once)], 1
        ).numpy()
        seconds.append(time.perf_counter() - began)
    error = np.sqrt((flat(sampled, "variance") + theirs.var(0, ddof=1)) / n_samples) + 1e-7
    z = np.mean(((flat(sampled, "mean") - theirs.mean(0)) / error) ** 2)
    plain = dropcast.run(
        model, texts, tokenizer=tokenizer, targets=targets, no_dropout=True, quiet=True
    )
    gap = np.abs(
        flat(plain, "mean") - torch.cat([x.flatten() for x in peer.run(1, 8)]).numpy()
    ).max()
    print(
        f"{line} {min(seconds):.1f} | {min(seconds) / ours:.1f} | {gap:.0e} | {z:.2f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take one sentence in so many")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--alone", action="store_true", help="without Transformers")
    options = parser.parse_args()
    hf.logging.disable_progress_bar()
    print(
        "| Model | texts | dropcast, s | its sampling, s | Transformers, s | ratio "
        "| plain difference | mean z² |"
    )
    for name in MODELS:
        if options.only in name:
            compare(
                name,
                read_sentences(options.data)[:: options.every],
                options.samples,
                not options.alone,
            )


if __name__ == "__main__":
    main()
