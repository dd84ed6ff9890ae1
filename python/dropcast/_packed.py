"""Packed sequences as padded rows with their lengths, which a graph can hold."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Far enough for a gate's sigmoid to be exactly 0 or 1, in half precision too.
_SHUT = 1e4


@dataclass
class Padded:
    rows: Tensor  # [batch, time, ...]
    lengths: Tensor

    def is_padding(self) -> Tensor:
        """With an axis of size 1 for each of a step's."""
        flags = torch.arange(self.rows.shape[1], device=self.rows.device) >= self.lengths[:, None]
        return flags.view(*flags.shape, *[1] * (self.rows.dim() - 2))


def pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> Padded:
    rows = input if batch_first else input.transpose(0, 1)
    return Padded(rows, torch.as_tensor(lengths).to(rows.device, torch.long))


def unpack(
    sequence: Padded,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    rows = sequence.rows.masked_fill(sequence.is_padding(), padding_value)
    if total_length is not None:
        extra = (0, 0) * (rows.dim() - 2) + (0, total_length - rows.shape[1])
        rows = F.pad(rows, extra, value=padding_value)
    return rows if batch_first else rows.transpose(0, 1), sequence.lengths


STAND_INS = {nn.utils.rnn.pack_padded_sequence: pack, nn.utils.rnn.pad_packed_sequence: unpack}


def teach(model: nn.Module) -> None:
    """Lets the model's recurrent layers take what `pack` gives."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["forward"] = functools.partial(_forward, module, module.forward)


def _at(rows: Tensor, places: Tensor) -> Tensor:
    return rows.gather(1, places.unsqueeze(2).expand(-1, -1, rows.shape[2]))


def _run_forwards(rnn: nn.RNNBase, suffix: str, given: Padded, state: list[Tensor]) -> list[Tensor]:
    """One layer and direction: its outputs, then its state after each row's last step."""
    names = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if rnn.bias else [])]
    weights = [getattr(rnn, name + suffix) for name in names + ["weight_hr"] * (rnn.proj_size > 0)]
    rows = given.rows.masked_fill(given.is_padding(), 0)
    if rnn.mode == "LSTM":
        # One more feature shuts the input gate and opens the forget gate: padding keeps the cell.
        gates = weights[0].new_tensor([-_SHUT, _SHUT, 0, 0]).repeat_interleave(rnn.hidden_size)
        weights[0] = torch.cat([weights[0], gates[:, None]], 1)
        rows = torch.cat([rows, given.is_padding().to(rows.dtype)], 2)
    start = state if rnn.mode == "LSTM" else state[0]
    outputs, _, *cell = getattr(torch, rnn.mode.lower())(
        rows, start, weights, rnn.bias, 1, 0.0, False, False, True
    )
    return [outputs, _at(outputs, given.lengths[:, None] - 1).transpose(0, 1), *cell]


def _forward(rnn: nn.RNNBase, usual: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, Padded):
        return usual(input, hx)
    rows, lengths = input.rows, input.lengths
    n_ways = 2 if rnn.bidirectional else 1
    if hx is None:
        widths = [rnn.proj_size or rnn.hidden_size] + [rnn.hidden_size] * (rnn.mode == "LSTM")
        hx = [rows.new_zeros(rnn.num_layers * n_ways, rows.shape[0], width) for width in widths]
    backwards = (lengths[:, None] - 1 - torch.arange(rows.shape[1], device=rows.device)).clamp_min(
        0
    )
    states: list[list[Tensor]] = []
    for layer in range(rnn.num_layers):
        if layer > 0:
            rows = F.dropout(rows, rnn.dropout, rnn.training)
        parts = []
        for way in range(n_ways):
            start = [part[len(states), None] for part in ([hx] if isinstance(hx, Tensor) else hx)]
            given = Padded(_at(rows, backwards) if way else rows, lengths)
            outputs, *state = _run_forwards(rnn, f"_l{layer}{'_reverse' * way}", given, start)
            parts.append(_at(outputs, backwards) if way else outputs)
            states.append(state)
        rows = torch.cat(parts, 2)
    last = tuple(torch.cat(part) for part in zip(*states, strict=True))
    return Padded(rows, lengths), last if rnn.mode == "LSTM" else last[0]
