"""Testing a speech model, and showing what it does to a recording. See `domains.Domain`."""

import math
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from nnvq_torch.compression.tensors import compress, decompress
from nnvq_torch.data.dataset import Dataset
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError
from nnvq_torch.speech import spectra
from nnvq_torch.speech.base import SpeechModel
from nnvq_torch.speech.envelope import FRAME, SUBFRAME
from nnvq_torch.speech.quality import quality
from nnvq_torch.speech.spectra import RATE

_SAMPLE = 4 * RATE
_LONGEST = 300 * RATE  # recordings are tested in pieces of this many samples
_SHOWN_DB = 70


def fit_baseline(model: SpeechModel, train: Sequences, seed: int) -> None:
    """A speech model's baseline, if it has one, needs no training: see its `variants`."""


def picture_sample(model: SpeechModel, data: Sequences) -> Tensor:
    """A few seconds from the start of the longest recording."""
    return _recordings(data.select([data.lengths.argmax()]).segments(_SAMPLE).select([0]))[0]


def measure(
    model: SpeechModel, baseline: None, test: Dataset, segment: int, stages: int | None
) -> dict[str, Any]:
    """Whole recordings are tested, from real files if the model writes any."""
    if stages is not None:
        raise InputError("--stages does not apply to a speech model")
    recordings = _recordings(test.sequences.segments(_LONGEST))
    metrics = _figures(model, recordings) | {"test_seconds": test.sequences.total / RATE}
    return metrics | {name: _figures(other, recordings) for name, other in model.variants().items()}


def figures(model: SpeechModel, sample: Tensor) -> dict[str, Figure]:
    """The spectrograms of the sample and of its copy."""
    return {"spectrograms": _spectrograms(sample, _decoded(model, [sample])[0][0])}


def log(writer: Any, model: SpeechModel, sample: Tensor, step: int, in_full: bool) -> None:
    """`in_full`, the sample and its copy, to listen to."""
    if in_full:
        versions = {"input": sample, "decoded": _decoded(model, [sample])[0][0]}
        peak = max(float(x.abs().max()) for x in versions.values()) or 1
        for name, x in versions.items():
            writer.add_audio(f"speech/{name}", x / peak, step, RATE)


def _decoded(model: Any, recordings: list[Tensor]) -> tuple[list[Tensor], int]:
    """The recordings as they come back, and the size of their files if the model writes any."""
    if not model.writes_files:
        return model(recordings), 0
    files = [compress(model, x) for x in recordings]
    return [decompress(model, file) for file in files], sum(map(len, files))


def _spectrograms(x: Tensor, x_hat: Tensor) -> Figure:
    """The input above its decoded copy."""
    both = torch.nn.functional.pad(torch.stack([x.cpu(), x_hat.cpu()]), (0, SUBFRAME))
    levels = (
        10 * (spectra.power(spectra.stft(both, spectra.FFT_SIZE, SUBFRAME // 2)) + 1e-20).log10()
    )
    figure, top = Figure(figsize=(11, 6), layout="constrained"), float(levels[0].max())
    for axis, level, title in zip(
        figure.subplots(2, sharex=True), levels, ("input", "decoded"), strict=True
    ):
        extent = 0, len(x) / RATE, 0, RATE / 2
        axis.imshow(
            level.T.numpy(),
            "magma",
            aspect="auto",
            origin="lower",
            extent=extent,
            vmin=top - _SHOWN_DB,
            vmax=top,
        )
        axis.set(title=title, ylabel="Hz")
    axis.set_xlabel("seconds")
    return figure


def _figures(model: SpeechModel, recordings: list[Tensor]) -> dict[str, Any]:
    outputs, size = _decoded(model, recordings)
    bits = 8 * size / sum(map(len, recordings))
    rates = {"bits_per_vector": bits * FRAME, "kbit_per_second": bits * RATE / 1000}
    if not model.writes_files:  # only its excitation is quantized
        rates = {"bits_per_vector": math.log2(model.arguments()["codebook_size"])}
    found = quality(zip(recordings, outputs, strict=True))
    return {"model": model.description, **rates, **found._asdict()}


def _recordings(data: Sequences) -> list[Tensor]:
    return [x[:, 0] for x in data.tensors()]
