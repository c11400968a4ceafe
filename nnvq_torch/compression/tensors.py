"""`compress` and `decompress`, for one sequence in memory."""

import io
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.compression.coders.choice import Model, coder_for, matching_coder
from nnvq_torch.compression.container import ContainerReader, ContainerWriter
from nnvq_torch.compression.decoding import Content
from nnvq_torch.compression.encoding import encode_source, prepared, threads_for
from nnvq_torch.compression.quality import Quality
from nnvq_torch.compression.target import Target
from nnvq_torch.data.arrays import ArraySource, to_rows
from nnvq_torch.data.sequences import to_array
from nnvq_torch.errors import InputError, about
from nnvq_torch.quantizers.base import Quantizer


def compress(
    model: Model | None,
    x: Any,
    *,
    snr: float | None = None,
    max_error: float | None = None,
    bits: float | None = None,
    beam: int | None = None,
    allow_poor: bool = False,
) -> bytes:
    """An array in the compressed file format.

    The signal codec takes one of three targets, and guarantees it. Without one, it gives 40 dB.

    Args:
        model: None for the package's signal codec; a `SignalCodec`, a fitted quantizer, or a
            `SpeechCodec`.
        x: A tensor or an array, `[T, dim]`, in which NaN is a gap and comes back as one. The signal
            codec also takes `[T]` and `[..., T, dim]`. A `SpeechCodec` takes `[samples]` at 8 kHz.
        snr: The least SNR, in dB, as `snr_db` measures it.
        max_error: The largest error of any value.
        bits: The most bits for each row, with the header counted in.
        beam: That of the model's `encode`. A wider one lowers the error at the same size.
        allow_poor: Do not decode the result to check it, which also saves that time.

    Returns:
        The bytes that `decompress` and `nnvq decompress` read.

    Raises:
        InputError: If a quantizer would give `x` back no better than its mean, or `bits` are too
            few for the header.

    Example:
        >>> from nnvq_torch import CodebookVQ, gauss_markov
        >>> x = gauss_markov(1000, seed=1)
        >>> copy = decompress(None, compress(None, x, max_error=0.1))
        >>> bool((copy - x).abs().max() <= 0.1)
        True
        >>> model = CodebookVQ(4, 16).fit(gauss_markov(2000))
        >>> data = compress(model, x)
        >>> len(data) < 600  # 4 bits a vector
        True
        >>> decompress(model, data, start=100, stop=300).shape
        torch.Size([200, 4])
    """
    array, coder = to_array(x), coder_for(model, beam, Target.of(snr, max_error, bits))
    if isinstance(model, Quantizer) and array.shape[1:] != (model.dim,):
        raise InputError(f"x must be [T, {model.dim}], got shape {array.shape}")
    if array.ndim == 0:
        raise InputError("x must have an axis of time, but is a single number")
    framing = replace(coder.framing, columns=None)
    source = ArraySource(lambda: array, "x", framing, finds_outliers=False)
    if coder.target:
        source.widen()
    is_checked = not allow_poor and not coder.is_perceptual
    quality = Quality(source.description, framing) if is_checked else None
    writer, target = ContainerWriter(io.BytesIO()), io.BytesIO()
    with about("x"), threads_for(coder):
        coder = prepared(coder, source, lambda: nullcontext(source))
        header = encode_source(coder, source, writer, quality)
        if quality is not None:
            quality.judge(coder.target)
    writer.finish(header, target)
    return target.getvalue()


def decompress(
    model: Model | None, data: bytes, *, start: int = 0, stop: int | None = None
) -> Tensor:
    """Undo `compress`, or `nnvq compress`.

    Args:
        model: The model that compressed it; None for one that is in the package.
        data: The compressed bytes.
        start: The first row or sample to decode.
        stop: The one to end before; None is the end.

    Returns:
        The content in its own shape, on the model's device. It is float64 for a table, for
        float64 input, and for long integers from the signal codec; otherwise float32.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"data must be bytes, got {type(data).__name__}")
    with about("the compressed data"):
        reader = ContainerReader(io.BytesIO(data))
        coder = matching_coder(model, reader.header.fingerprint)
        content = Content(coder, reader.header, reader.blocks, start, stop)
        with threads_for(coder):
            parts = [to_rows(block, content.header) for block in content.blocks()]
    if len(parts) != 1:
        parts = [np.concatenate(parts or [np.empty(0, content.header.output_dtype)])]
    return torch.from_numpy(parts[0]).reshape(content.shape).to(coder.device)
