"""The options of `dropcast run`, as keywords."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
Scaling = str | tuple[float | Sequence[float], float | Sequence[float]]
Rates = str | Sequence[str] | Mapping[str, float]
Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """`dropcast run --help` describes each. One that is None is left out."""

    samples: int
    task: Literal[
        "raw", "classification", "regression", "segmentation", "qa", "tagging", "likelihood"
    ]
    labels: Any
    seed: int
    output: int | str | Sequence[int | str]
    # Results
    out: PathLike | None
    overwrite: bool
    resume: bool
    rows: Any
    keep: Names
    save_samples: bool
    checkpoint_every: float
    title: str
    quiet: bool
    config: PathLike
    # Task and metrics
    output_kind: Literal[
        "auto",
        "logits",
        "probabilities",
        "log-probabilities",
        "mean-variance",
        "mean-log-variance",
        "mean-std",
    ]
    multi_label: bool
    ignore_index: int
    top_k: int
    target_scale: Scaling
    noise_precision: float | Literal["fit"]
    coverage: float
    calibration_input: Any
    calibration_labels: Any
    ood_input: Any
    class_names: PathLike | Iterable[object]
    padding: str
    questions: PathLike
    # Texts
    tokenizer: Any
    targets: Any
    texts: PathLike
    text_column: str
    pair_column: str | Literal[False]
    max_length: int
    truncate: bool
    # Choosing rows to label
    most_uncertain: int
    rank_by: str
    joint_draws: int
    target_input: Any
    # Reading and augmentation
    input_scale: float
    header: Literal["auto", "yes", "no"]
    decimal: Literal["auto", "point", "comma"]
    id_column: str
    resize: int | str | Sequence[int]
    crop: int | str | Sequence[int]
    interpolation: Literal["bilinear", "bicubic"]
    orientation: str
    spacing: float | str | Sequence[float]
    clip: str | Sequence[float]
    augment: Names
    normalize: Scaling
    save_augmented: bool
    # Volumes and large images
    cases: bool
    window: int | str | Sequence[int]
    overlap: float
    blend: Literal["gaussian", "constant"]
    # Dropout
    keep_eval: Sequence[str]
    no_dropout: bool
    attention_dropout: float
    sites: Names
    skip_sites: Names
    last_site: bool
    rate: float | Rates
    add_dropout: Rates
    same_masks: bool
    # Devices, ranks and speed
    device: Literal["auto", "cpu", "cuda"]
    devices: str | Sequence[int]
    threads: int
    sampler: Literal["independent", "stratified"]
    tolerance: float
    block_size: int
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"]
    split: Literal["auto", "samples", "rows"]
    transport: Literal["auto", "nccl", "mpi"]
    batch_size: int
    workers: int
    timeout: float
    no_rewrites: bool
    no_audit: bool


def shows_options(function: Function) -> Function:
    """Lets `help` and a notebook list the keywords that `**options` stands for."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in Options.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
    return function


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() - Options.__annotations__.keys():
        close = difflib.get_close_matches(name, Options.__annotations__, 1)
        raise TypeError(f"dropcast has no option {name}" + "".join(f". Is it {x}?" for x in close))
    return {name: value for name, value in options.items() if value is not None}


def _plain(value: Any) -> Any:
    """An array, a tensor or a column, as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _commas(value: Any) -> str:
    value = _plain(value)
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)


def flags_for(name: str, value: Any) -> list[str]:
    """For an option that takes no data."""
    value, flag = _plain(value), "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag] if value else []
    if name == "class_names" and not isinstance(value, str | os.PathLike):
        # As a word of its own, a name may be empty.
        return [
            word
            for item in value
            for word in ([f"--class-name={item}"] if item != "" else ["--class-name", ""])
        ]
    if name in ("out", "config", "class_names", "questions"):
        value = os.path.abspath(value)
    elif name in ("devices", "resize", "crop", "spacing", "clip", "window"):
        value = _commas(value)
    elif name in ("normalize", "target_scale") and not isinstance(value, str):
        value = ":".join(map(_commas, value))
    elif isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list | tuple | set) else [value]
    return [f"{flag}={item}" for item in items]
