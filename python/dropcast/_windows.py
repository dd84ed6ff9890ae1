"""Cuts each question's context into overlapping windows of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from dropcast._squad import Question

_OUTSIDE = -1  # The offset of a token that is not in the context.
_NO_ANSWER = -2  # That of the token which stands for "no answer".


@dataclass
class Windows:
    inputs: dict[str, npt.NDArray[np.int32]]
    offsets: npt.NDArray[np.int32]  # [windows, tokens, 2], in characters of the context.
    counts: list[int]  # Of each question's windows.


def cut_windows(tokenizer: Any, questions: Sequence[Question], length: int, stride: int) -> Windows:
    """Padding goes on the right whatever the tokenizer prefers, so that it can be trimmed."""
    pairs = [question.text.lstrip() for question in questions], [q.context for q in questions]
    whole = tokenizer(
        *pairs, return_offsets_mapping=True, return_attention_mask=True, verbose=False
    )
    picks = [
        list(_pick_tokens(whole.sequence_ids(i), length, stride)) for i in range(len(questions))
    ]
    n_windows = sum(map(len, picks))
    inputs = {
        name: np.zeros((n_windows, length), np.int32) for name in whole if name != "offset_mapping"
    }
    inputs["input_ids"][:] = tokenizer.pad_token_id or 0
    offsets = np.full((n_windows, length, 2), _OUTSIDE, np.int32)
    row = 0
    for i, question in enumerate(questions):
        spans = _context_spans(question.context, whole["offset_mapping"][i], whole.sequence_ids(i))
        ids = whole["input_ids"][i]
        null = ids.index(tokenizer.cls_token_id) if tokenizer.cls_token_id in ids else 0
        if len(ids) and spans[null, 0] == _OUTSIDE:
            spans[null] = _NO_ANSWER
        for pick in picks[i]:
            for name, rows in inputs.items():
                rows[row, : len(pick)] = np.take(whole[name][i], pick)
            offsets[row, : len(pick)] = spans[pick]
            row += 1
    return Windows(inputs, offsets, list(map(len, picks)))


def _context_spans(
    context: str, offsets: list[tuple[int, int]], parts: list[int | None]
) -> npt.NDArray[np.int32]:
    spans = np.full((len(parts), 2), _OUTSIDE, np.int32)
    for token, (begin, end) in enumerate(offsets):
        # Some tokenizers count the space before a word as part of it.
        if parts[token] == 1:
            spans[token] = end - len(context[begin:end].lstrip()), end
    return spans


def _pick_tokens(parts: list[int | None], length: int, stride: int) -> Iterator[list[int]]:
    """Each window's tokens, given which text each token is of: 0, 1, or None for a special one."""
    context = [token for token, part in enumerate(parts) if part == 1]
    # A question that leaves the context no room to advance loses its end.
    spare = length - parts.count(None) - min(len(context), stride + 1)
    is_cramped = parts.count(0) > spare
    asked = [token for token, part in enumerate(parts) if part == 0]
    asked = asked[: max(spare // 2, 0)] if is_cramped else asked
    frame = asked + [token for token, part in enumerate(parts) if part is None]
    room = length - len(frame)
    for first in range(0, max(len(context) - stride, 1), max(room - stride, 1)):
        yield sorted(frame + context[first : first + room])
        if first + room >= len(context):
            return
