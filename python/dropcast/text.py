"""Prepares a Hugging Face model and a file of texts as a job for dropcast."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dropcast import _pretrained
from dropcast._corpus import read_corpus
from dropcast._text_files import FORMATS
from dropcast._tokens import TASKS, Encoder, short_example, task_of

_ROLES = {
    "text": "the texts, or their words",
    "pair": "the second of each pair",
    "target": "the outputs to score",
    "label": "the classes, tags or quality scores",
    "id": "the rows' names",
}


def prepare(
    model_name: str,
    data: Path,
    out: Path,
    *,
    task: str | None = None,
    data_format: str | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    class_name: Sequence[str] | None = None,
    overwrite: bool = False,
    **columns: str | None,
) -> int:
    """Writes a folder that needs neither Python nor a network, and counts its texts.

    `columns` are `text_column`, `pair_column`, `target_column`, `label_column` and `id_column`.
    """
    import transformers

    _pretrained.check_free(out, overwrite)
    config = transformers.AutoConfig.from_pretrained(model_name)
    task = task_of(task, "".join(config.architectures or ()), config, model_name)
    kinds = {
        "tagging": "TokenClassification",
        "likelihood": "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM",
    }
    model, tokenizer = _pretrained.load(model_name, kinds.get(task, "SequenceClassification"), task)
    encoder = Encoder(model, tokenizer, task, max_length, truncate, list(class_name or ()))
    asked = {role: columns.get(f"{role}_column") for role in _ROLES}
    tokens = encoder.encode(read_corpus(data, task, asked, encoder.class_names, data_format))
    (padded,) = encoder.pad([tokens])
    lines = [f"task = {task}", "output = logits", "texts = texts.jsonl"]
    lines += ["multi-label = true"] * encoder.is_multi_label
    with _pretrained.drafting(out) as draft:
        (draft / "texts.jsonl").write_bytes(tokens.lines())
        for name, values in (("labels", padded.labels), ("targets", padded.targets)):
            if values is not None:
                np.save(draft / f"{name}.npy", values)
                lines.append(f"{name} = {name}.npy")
        if encoder.class_names:
            names = (
                " ".join(name.split()) or str(number)
                for number, name in enumerate(encoder.class_names)
            )
            (draft / "classes.txt").write_text("\n".join(names) + "\n", "utf-8")
            lines.append("class-names = classes.txt")
        lines.append(
            f'title = "{" ".join(Path(model_name).name.replace("#", " ").split()) or task}"'
        )
        _pretrained.write_job(
            draft, model, short_example(padded.inputs | encoder.constants), padded.inputs, lines
        )
    return len(tokens.records)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _pretrained.parser_for(
        "text", __doc__, "CSV, JSON Lines, Parquet, plain text or CoNLL"
    )
    parser.add_argument("--task", choices=TASKS, help="(the model's)")
    parser.add_argument(
        "--format",
        dest="data_format",
        choices=sorted({*FORMATS.values()}),
        help="(by the file's name)",
    )
    for role, what in _ROLES.items():
        parser.add_argument(f"--{role}-column", metavar="NAME", help=f"with {what}; '' for none")
    parser.add_argument("--class-name", action="append", help="in place of the model's. Repeats")
    parser.add_argument("--max-length", type=int, help="tokens in a text (as the model takes)")
    parser.add_argument("--truncate", action="store_true", help="cut longer texts, and say which")
    return _pretrained.run_command(prepare, parser.parse_args(arguments), "texts")


if __name__ == "__main__":
    sys.exit(main())
