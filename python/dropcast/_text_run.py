"""A call of `run` on texts, as one on arrays of tokens."""

from typing import Any

import numpy as np
from torch import nn

from dropcast._corpus import read_corpus
from dropcast._sets import class_names_in
from dropcast._tokens import Encoder, task_of
from dropcast._twin import unwrap

TEXT_OPTIONS = ("max_length", "truncate", "text_column", "pair_column")


def tokenise(
    model: Any, data: Any, sets: dict[str, str], options: dict[str, Any]
) -> dict[str, Any]:
    """Gives the main set's arguments, and puts the rest in `options`. `sets` name their labels."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            "with a tokenizer, give the model as a module. "
            "python -m dropcast.text makes a job of files"
        )
    config, kind = getattr(unwrap(model), "config", None), type(unwrap(model)).__name__
    task = options["task"] = task_of(options.get("task"), kind, config, f"a {kind}")
    encoder = Encoder(
        model,
        options.pop("tokenizer"),
        task,
        options.pop("max_length", None),
        options.pop("truncate", False),
        class_names_in(options),
    )
    columns = {role: options.pop(f"{role}_column", None) for role in ("text", "pair", "id")}
    columns["target"] = options.pop("targets", None)
    options["input"], encoded = data, {}
    for name in (name for name in sets if name in options):
        labels = options.pop(sets[name], None) if sets[name] else False
        asked = columns | {"label": labels} | ({} if name == "input" else {"id": False})
        encoded[name] = encoder.encode(read_corpus(options[name], task, asked, encoder.class_names))
    for name, padded in zip(encoded, encoder.pad(list(encoded.values())), strict=True):
        options[name] = padded.inputs | encoder.constants
        given = {sets[name]: padded.labels, "targets": padded.targets if name == "input" else None}
        options |= {key: values for key, values in given.items() if values is not None}
    options["texts"] = np.frombuffer(encoded["input"].lines(), np.uint8)[None]
    if encoder.class_names:
        options["class_names"] = encoder.class_names
    if config is not None:
        options.setdefault("output", "logits")
        options.setdefault("multi_label", encoder.is_multi_label)
    arguments: dict[str, Any] = options.pop("input")
    return arguments
