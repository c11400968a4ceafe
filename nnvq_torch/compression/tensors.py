"""`compress` and `decompress`, for one sequence in memory."""

import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.compression.coders.choice import Model, check_model
from nnvq_torch.compression.container import ContainerReader
from nnvq_torch.compression.decoding import Content
from nnvq_torch.compression.encoding import write_compressed
from nnvq_torch.compression.sources import array_source
from nnvq_torch.data.sequences import to_array
from nnvq_torch.errors import InputError, about
from nnvq_torch.quantizers.base import Quantizer


def compress(model: Model, x: Any, *, beam: int | None = None) -> bytes:
    """One sequence, `[T, dim]`, in the compressed file format; for a `SpeechCodec`, `[samples]`.

    `beam` is that of the model's `encode`.
    """
    array = to_array(x)
    if isinstance(check_model(model), Quantizer) and array.shape[1:] != (model.dim,):
        raise InputError(f"x must be [T, {model.dim}], got shape {array.shape}")
    target = io.BytesIO()
    write_compressed(model, array_source(lambda: array, "x", None), io.BytesIO(), target, beam)
    return target.getvalue()


def decompress(
    model: Model | None, data: bytes, *, start: int = 0, stop: int | None = None
) -> Tensor:
    """What `compress` or `nnvq compress` was given, in its shape, on the model's device.

    With `start` and `stop`, only those rows or samples are decoded. `model` may be None if it is
    one of the speech models in the package.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"data must be bytes, got {type(data).__name__}")
    with about("the compressed data"):
        content = Content(model, ContainerReader(io.BytesIO(data)), start, stop)
        parts = [rows.numbers(content.header) for rows in content.rows()]
    joined = parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.float32)])
    return torch.from_numpy(joined).reshape(content.shape).to(content.model.like.device)
