"""The second yardstick: the fastest pass without any dropout, in ONNX Runtime or PyTorch."""

import contextlib
import functools
import io

import onnxruntime
import torch
from torch import Tensor, nn

from timing import best_seconds


def in_onnx_runtime(model: nn.Module, x: Tensor) -> float:
    torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runtime = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return best_seconds(functools.partial(runtime.run, None, {"x": x.numpy()}), 0.2)


def plain_seconds(model: nn.Module, rows: Tensor, batch_sizes: list[int]) -> float:
    """For one row, at the best of those batch sizes."""
    times = []
    for size in batch_sizes:
        x = rows[torch.arange(size) % len(rows)]
        # ONNX lacks some layers, such as adaptive pooling into uneven parts.
        with contextlib.suppress(torch.onnx.errors.SymbolicValueError):
            times.append(in_onnx_runtime(model, x) / size)
        with torch.no_grad():
            times.append(best_seconds(functools.partial(model, x), 0.2) / size)
    return min(times)
