"""Testing a speech model, and showing what it does to a recording."""

import math
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from nnvq_torch.compression.tensors import compress, decompress
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.speech import spectra
from nnvq_torch.speech.base import SpeechModel
from nnvq_torch.speech.codec import SpeechCodec
from nnvq_torch.speech.envelope import FRAME, SUBFRAME
from nnvq_torch.speech.paper import PaperCelp
from nnvq_torch.speech.quality import quality
from nnvq_torch.speech.spectra import RATE

_SAMPLE = 4 * RATE
_LONGEST = 300 * RATE  # recordings are tested in pieces of this many samples
_SHOWN_DB = 70


def speech_sample(data: Sequences) -> Tensor:
    """A few seconds from the start of the longest recording."""
    return _recordings(data.select([data.lengths.argmax()]).segments(_SAMPLE).select([0]))[0]


def decoded(model: SpeechModel, recordings: list[Tensor]) -> tuple[list[Tensor], int]:
    """The recordings as they come back, and the size of their files if the model writes any."""
    if not isinstance(model, SpeechCodec):
        return model(recordings), 0
    files = [compress(model, x) for x in recordings]
    return [decompress(model, file) for file in files], sum(map(len, files))


def measure_speech(model: SpeechModel, test: Sequences) -> dict[str, Any]:
    """The contents of `metrics.json`. A CELP model's baseline is the Gaussian codebook."""
    recordings = _recordings(test.segments(_LONGEST))
    metrics = _figures(model, recordings) | {"test_seconds": test.total / RATE}
    if isinstance(model, PaperCelp):
        gaussian = PaperCelp(model.codebook_size, excitation="gaussian", weighting=model.weighting)
        gaussian.celp.reset_parameters(torch.Generator().manual_seed(0))
        metrics["baseline"] = _figures(gaussian.to(model.template), recordings)
    return metrics


def speech_table(metrics: dict[str, Any]) -> list[list[str]]:
    """The cells of `measure_speech`'s result, under their names."""
    names = {"bits/vector": "bits_per_vector", "kbit/s": "kbit_per_second", "SNR dB": "snr_db"}
    names |= {"segmental": "segmental_snr_db", "spectral distortion": "spectral_distortion_db"}
    names = {label: key for label, key in names.items() if key in metrics}
    rows = filter(None, [metrics, metrics.get("baseline")])
    return [
        ["", *names],
        *([row["model"], *(f"{row[key]:.2f}" for key in names.values())] for row in rows),
    ]


def spectrograms(x: Tensor, x_hat: Tensor) -> Figure:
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
    outputs, size = decoded(model, recordings)
    figures = quality(zip(recordings, outputs, strict=True))._asdict()
    if isinstance(model, PaperCelp):
        name, bits = f"CELP, {model.excitation} excitation", math.log2(model.codebook_size)
        return {"model": name, "bits_per_vector": bits, **figures}
    bits = 8 * size / sum(map(len, recordings))
    rates = {"bits_per_vector": bits * FRAME, "kbit_per_second": bits * RATE / 1000}
    return {"model": type(model).__name__, **rates, **figures}


def _recordings(data: Sequences) -> list[Tensor]:
    return [x[:, 0] for x in data.tensors()]
