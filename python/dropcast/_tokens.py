"""A corpus as a model's inputs, its labels and targets, and a record of each row for the tables."""

import bisect
import inspect
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dropcast._corpus import IGNORED, Corpus, class_number, score_of
from dropcast._pretrained import longest_input
from dropcast._results import Array
from dropcast._twin import unwrap

TASKS = ("classification", "regression", "tagging", "likelihood")
_MOST_TOKENS = 8192
# Shorter rows are not trimmed, and export takes a size of 1 to be fixed.
_LEAST_TOKENS = 8
Rows = list[list[int]]


@dataclass
class Tokens:
    """Each row at its own length."""

    inputs: dict[str, Rows]
    records: list[dict[str, Any]]
    targets: Rows | None = None
    tags: Rows | None = None
    labels: Array | None = None  # One for each row.

    def lines(self) -> bytes:
        return "".join(json.dumps(record) + "\n" for record in self.records).encode()


@dataclass
class Padded:
    inputs: dict[str, Array]
    targets: Array | None
    labels: Array | None


def task_of(asked: str | None, architecture: str, config: Any, model_name: str) -> str:
    task = asked or _task_shown_by(architecture, config)
    if task == "likelihood" and "MaskedLM" in architecture:
        raise ValueError(
            f"{model_name} sees the tokens that it is to predict. "
            "Give a causal or an encoder-decoder model"
        )
    return task


def _task_shown_by(name: str, config: Any) -> str:
    if "ForSequenceClassification" in name:
        return (
            "regression"
            if getattr(config, "problem_type", None) == "regression" or config.num_labels == 1
            else "classification"
        )
    if "ForTokenClassification" in name:
        return "tagging"
    if any(kind in name for kind in ("CausalLM", "LMHead", "ConditionalGeneration", "MTModel")):
        return "likelihood"
    raise ValueError(f"the model does not show its task. Give one of {', '.join(TASKS)}")


def short_example(arguments: dict[str, Any]) -> dict[str, Any]:
    """For an export that takes any length. The target's differs, so that the two are not tied."""
    return {
        name: torch.as_tensor(x[:2, : 7 if name.startswith("decoder") else 16]).long()
        if hasattr(x, "shape")
        else x
        for name, x in arguments.items()
    }


@dataclass
class Encoder:
    model: Any
    tokenizer: Any
    task: str
    max_length: int | None = None
    truncate: bool = False
    class_names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise ValueError(f"texts take one of the tasks {', '.join(TASKS)}, not {self.task}")
        self.model = unwrap(self.model)
        self._config = getattr(self.model, "config", None)
        self._parameters = inspect.signature(self.model.forward).parameters
        # A model with relative positions takes more than it was trained on.
        most = longest_input(self.model, _MOST_TOKENS)
        if self.max_length is None:
            self.max_length = min(most, self.tokenizer.model_max_length)
        if not _LEAST_TOKENS <= self.max_length <= most:
            raise ValueError(
                f"the longest text may have from {_LEAST_TOKENS} to {most} tokens for this model"
            )
        if (
            self.task in ("classification", "tagging")
            and not self.class_names
            and self._config is not None
        ):
            self.class_names = [
                str(self._config.id2label[number]) for number in range(self._config.num_labels)
            ]
        self.is_multi_label = (
            self.task == "classification"
            and getattr(self._config, "problem_type", None) == "multi_label_classification"
        )
        self.constants = {"use_cache": False} if "use_cache" in self._parameters else {}

    def encode(self, corpus: Corpus) -> Tokens:
        encode = {"tagging": self._encode_words, "likelihood": self._encode_targets}
        tokens = encode.get(self.task, self._encode_texts)(corpus)
        for key, values in (
            ("id", corpus.ids),
            ("text_pair", corpus.pairs),
            ("target", corpus.targets),
        ):
            for record, value in zip(tokens.records, values or (), strict=False):
                record[key] = str(value)
        if corpus.labels is not None and self.task != "tagging":
            tokens.labels = np.array(
                [self._label(label, row) for row, label in enumerate(corpus.labels)]
            )
            n_ignored = (tokens.labels == IGNORED).sum() if self.task == "classification" else 0
            # A test set has no labels, or -1 for each. Among others, -1 may be meant as a class.
            if n_ignored == tokens.labels.size:
                tokens.labels = None
            elif n_ignored:
                print(
                    f"dropcast: {n_ignored} texts have no label or the label -1, "
                    "and count in no metric",
                    file=sys.stderr,
                )
        if n_cut := sum(record.get("tokens_cut", 0) > 0 for record in tokens.records):
            print(
                f"dropcast: {n_cut} texts are cut to {self.max_length} tokens, "
                "as predictions.csv shows",
                file=sys.stderr,
            )
        tokens.inputs = {
            name: rows for name, rows in tokens.inputs.items() if name in self._parameters
        }
        if "input_ids" not in tokens.inputs or "attention_mask" not in tokens.inputs:
            raise ValueError("with a tokenizer, forward must take input_ids and attention_mask")
        return tokens

    def pad(self, sets: Sequence[Tokens]) -> list[Padded]:
        """To one length, always on the right, so that the padding can be trimmed."""
        lengths = {
            name: [len(row) for tokens in sets for row in tokens.inputs[name]]
            for name in sets[0].inputs
        }
        widths = {name: max(*own, _LEAST_TOKENS) for name, own in lengths.items()}
        if "decoder_input_ids" in widths:
            sources, targets = (
                np.array(lengths["input_ids"]),
                np.array(lengths["decoder_input_ids"]),
            )
            # At one width, both run at the longer of the two. Else only the source is trimmed.
            if 2 * np.maximum(sources, targets).mean() < sources.mean() + targets.max():
                widths = dict.fromkeys(widths, max(widths.values()))
        known = (getattr(self._config, "pad_token_id", None), self.tokenizer.pad_token_id, 0)
        pad_id = next(number for number in known if number is not None)

        def padded(rows: Rows, width: int, fill: int) -> Array:
            array = np.full((len(rows), width), fill, np.int32)
            for line, row in zip(array, rows, strict=True):
                line[: len(row)] = row
            return array

        width = widths.get("decoder_input_ids", widths["input_ids"])
        return [
            Padded(
                {
                    name: padded(rows, widths[name], pad_id * name.endswith("input_ids"))
                    for name, rows in tokens.inputs.items()
                },
                None if tokens.targets is None else padded(tokens.targets, width, IGNORED),
                tokens.labels if tokens.tags is None else padded(tokens.tags, width, IGNORED),
            )
            for tokens in sets
        ]

    def _label(self, label: Any, row: int) -> Any:
        if self.task != "classification":
            return (
                [score_of(x, row) for x in label]
                if isinstance(label, list)
                else score_of(label, row)
            )
        if not self.class_names:
            return label
        if not self.is_multi_label:
            return class_number(label, self.class_names, row)
        given = (
            label if isinstance(label, list) else [x for x in str(label).split(",") if x.strip()]
        )
        if len(given) == len(self.class_names) and all(
            str(x).strip() in ("0", "1", "0.0", "1.0") for x in given
        ):
            return [int(float(x)) for x in given]
        present = {class_number(x, self.class_names, row) for x in given}
        return [int(number in present) for number in range(len(self.class_names))]

    def _refuse_long(self, lengths: Sequence[int], what: str, remedy: str) -> None:
        if long := [row for row, length in enumerate(lengths) if length > (self.max_length or 0)]:
            raise ValueError(
                f"{what} {long[0]} has {lengths[long[0]]} tokens, "
                f"and the limit is {self.max_length}. "
                f"Rows that are too long: {len(long)}. {remedy}"
            )

    def _encode_texts(self, corpus: Corpus) -> Tokens:
        options = {"return_attention_mask": True, "verbose": False}
        whole = self.tokenizer(corpus.texts, corpus.pairs, truncation=False, **options)
        tokens = Tokens(dict(whole), [{"text": text} for text in corpus.texts])
        lengths = list(map(len, whole["input_ids"]))
        if 0 in lengths:
            raise ValueError(f"the text of row {lengths.index(0)} has no tokens")
        if not self.truncate:
            self._refuse_long(
                lengths, "the text of row", "Shorten them, or give --truncate (truncate=True)"
            )
            return tokens
        tokens.inputs = dict(
            self.tokenizer(
                corpus.texts, corpus.pairs, truncation=True, max_length=self.max_length, **options
            )
        )
        for record, length, kept in zip(
            tokens.records, lengths, tokens.inputs["input_ids"], strict=True
        ):
            record["tokens_cut"] = length - len(kept)
        return tokens

    def _encode_words(self, corpus: Corpus) -> Tokens:
        """A word's tag is that of its first token."""
        tokens = Tokens({}, [], tags=None if corpus.labels is None else [])
        for row, text in enumerate(corpus.texts):
            tags = None if corpus.labels is None else corpus.labels[row]
            is_split = isinstance(text, list) or tags is not None
            words = (
                (text if isinstance(text, list) else text.split())
                if is_split
                else self._words_in(text)
            )
            encoding, places = self._place_words(words, None if is_split else text)
            for name in encoding.keys() - {"offset_mapping"}:
                tokens.inputs.setdefault(name, []).append(encoding[name])
            tokens.records.append(
                {"text": " ".join(words) if is_split else text, "words": words, "places": places}
            )
            if tokens.tags is None or tags is None:
                continue
            tags = tags.split() if isinstance(tags, str) else tags
            if len(tags) != len(words):
                raise ValueError(f"row {row} has {len(words)} words and {len(tags)} tags")
            tokens.tags.append([IGNORED] * len(encoding["input_ids"]))
            for place, tag in zip(places, tags, strict=True):
                tokens.tags[-1][place] = class_number(tag, self.class_names, row)
        if tokens.tags is not None and len(tokens.tags) < len(tokens.records):
            raise ValueError("some rows have tags, and some have none")
        tokens.inputs = dict(sorted(tokens.inputs.items()))
        self._refuse_long(
            list(map(len, tokens.inputs["input_ids"])),
            "the sentence of row",
            "Split them, since each word needs its tag",
        )
        return tokens

    def _words_in(self, text: str) -> list[str]:
        encoding = self.tokenizer(text, verbose=False)
        numbers = dict.fromkeys(number for number in encoding.word_ids() if number is not None)
        return [
            word
            for number in numbers
            if (word := text[slice(*encoding.word_to_chars(number))].strip())
        ]

    def _place_words(self, words: list[str], text: str | None) -> tuple[Any, list[int]]:
        """`text` has the words in order. Without it, blanks are between them."""
        whole = " ".join(words) if text is None else text
        encoding = self.tokenizer(
            whole, return_offsets_mapping=True, return_attention_mask=True, verbose=False
        )
        spans = [
            (end, begin, place)
            for place, (begin, end) in enumerate(encoding["offset_mapping"])
            if end > begin
        ]
        places: list[Any] = []
        start = 0
        for number, word in enumerate(words):
            start = whole.index(word, start) if text is not None else start + (number > 0)
            first = bisect.bisect_right(spans, start, key=lambda span: span[0])
            start += len(word)
            if (
                first < len(spans)
                and spans[first][1] < start
                and spans[first][2] not in places[-1:]
            ):
                places.append(spans[first][2])
            elif word != (unknown := self.tokenizer.unk_token or "?"):
                # The tokenizer drops it, as it does a zero-width space.
                return self._place_words([*words[:number], unknown, *words[number + 1 :]], None)
            else:
                raise ValueError(f"the tokenizer gives no token for a word of {whole!r:.80}")
        return encoding, places

    def _encode_targets(self, corpus: Corpus) -> Tokens:
        if getattr(self._config, "is_encoder_decoder", False):
            if corpus.targets is None:
                raise ValueError("an encoder-decoder model needs targets")
            tokens = self._encode_texts(corpus)
            targets = self.tokenizer(text_target=corpus.targets, verbose=False)["input_ids"]
            self._refuse_long(list(map(len, targets)), "the target of row", "Shorten them")
            shift = self.model.prepare_decoder_input_ids_from_labels
            tokens.inputs["decoder_input_ids"] = [
                shift(labels=torch.tensor([row]))[0].tolist() if row else [] for row in targets
            ]
            tokens.targets = targets
        else:
            targets = self.tokenizer(
                corpus.targets or corpus.texts, add_special_tokens=False, verbose=False
            )["input_ids"]
            tokens = self._after_prompts(corpus, targets)
        for row, (record, target) in enumerate(zip(tokens.records, targets, strict=True)):
            if not target:
                raise ValueError(f"row {row} has no token to score")
            record |= {
                "words": self.tokenizer.convert_ids_to_tokens(target),
                "places": list(range(len(target))),
            }
        return tokens

    def _after_prompts(self, corpus: Corpus, targets: Rows) -> Tokens:
        """Without targets, each text is its own, after the token that begins a text."""
        begin = (
            self.tokenizer.bos_token_id
            if self.tokenizer.bos_token_id is not None
            else self.tokenizer.eos_token_id
        )
        prompts = (
            self.tokenizer(corpus.texts, verbose=False)["input_ids"]
            if corpus.targets
            else [[]] * len(targets)
        )
        scored: Rows = []
        tokens = Tokens({"input_ids": []}, [{"text": text} for text in corpus.texts], scored)
        for given, target, record in zip(prompts, targets, tokens.records, strict=True):
            prompt = given or [begin]
            if prompt == [None]:
                raise ValueError(
                    "the tokenizer has no token that begins a text, so each target needs a prompt"
                )
            if self.truncate:
                # A prompt loses its start, but for the token that marks it.
                n_kept = int(prompt[0] == begin)
                record["tokens_cut"] = n_cut = min(
                    max(len(prompt) + len(target) - 1 - (self.max_length or 0), 0), len(prompt) - 1
                )
                prompt = prompt[:n_kept] + prompt[n_kept + n_cut :]
            tokens.inputs["input_ids"].append(prompt + target[:-1])
            scored.append([IGNORED] * (len(prompt) - 1) + target)
        lengths = list(map(len, tokens.inputs["input_ids"]))
        self._refuse_long(
            lengths,
            "with its prompt, the target of row",
            "Shorten them, or give --truncate (truncate=True), which cuts only prompts",
        )
        tokens.inputs["attention_mask"] = [[1] * length for length in lengths]
        return tokens
