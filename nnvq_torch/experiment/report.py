"""A model's test figures beside the baseline's, as a dictionary and as a table."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.compression.quality import find_precision
from nnvq_torch.data import gauss_markov
from nnvq_torch.data.dataset import Dataset
from nnvq_torch.data.gaps import find_gaps
from nnvq_torch.data.scaling import file_output, float64_like, model_input
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.experiment.config import GaussMarkov
from nnvq_torch.experiment.speech import measure_speech, speech_sample, speech_table
from nnvq_torch.metrics import Fidelity, RunningError, code_counts, decibels, usage_of_counts
from nnvq_torch.model_file import Saved
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.quantizers.codebook import CodebookVQ
from nnvq_torch.quantizers.nnvq import NNVQ
from nnvq_torch.quantizers.tree import TreeVQ
from nnvq_torch.speech.base import SpeechModel

_SAMPLE_VECTORS = 2048
_BASELINE_STEPS = 50
_BOUNDS = {
    "block_db": "best block quantizer at high rate (eq. 12)",
    "shannon_lower_db": "Shannon lower bound (eq. 11)",
    "rate_distortion_db": "rate-distortion function",
}


def fit_baseline(model: Saved, train: Sequences, seed: int) -> CodebookVQ | None:
    """LBG with the same codebook size and stages as `model`, if that is a quantizer.

    `train` is in the model's units.
    """
    if isinstance(model, SpeechModel):
        return None
    baseline = CodebookVQ(model.dim, model.codebook_size, stages=model.stages)
    baseline.to(model.like.device).fit(train, seed, steps=_BASELINE_STEPS)
    baseline.framing = model.framing
    return baseline


def picture_sample(data: Sequences, model: Saved) -> Tensor:
    """`[T, dim]` in the model's units: the start of the longest sequence, or of several."""
    if isinstance(model, SpeechModel):
        return speech_sample(data)
    pieces = data.select(np.argsort(-data.lengths, kind="stable")[:_SAMPLE_VECTORS])
    pieces = pieces.parts(np.arange(len(pieces)), np.zeros(len(pieces), np.int64), _SAMPLE_VECTORS)
    x, mask = pieces.select(np.cumsum(pieces.lengths) <= _SAMPLE_VECTORS).padded(float64_like())
    return model_input(x, model.framing, model.like)[mask.to(model.like.device)]


def measure(
    model: Saved,
    baseline: Quantizer | None,
    data: Dataset,
    segment: int,
    source: GaussMarkov | None = None,
) -> dict[str, Any]:
    """The contents of `metrics.json`. Sequences are cut every `segment` vectors."""
    if isinstance(model, SpeechModel):
        return _with_conversion(measure_speech(model, data.sequences), model, data)
    test = data.sequences.segments(segment)
    by_column = data.has_tables or model.framing.scale == "column"
    metrics = _figures(model, test, by_column) | {"test_vectors": test.total, "segment": segment}
    if isinstance(model, NNVQ):
        other = copy.deepcopy(model)
        other.use_encoder = not model.use_encoder
        metrics["encoder" if other.use_encoder else "search"] = _figures(other, test, by_column)
    if baseline is not None:
        metrics["baseline"] = _figures(baseline, test, by_column) | {"model": "LBG"}
    if source is not None:
        rate = metrics["bits_per_vector"] / model.dim
        metrics["bounds"] = {
            "block_db": gauss_markov.block_bound_db(source.a, rate, model.dim),
            "shannon_lower_db": gauss_markov.shannon_lower_bound_db(source.a, rate),
            "rate_distortion_db": gauss_markov.rate_distortion_db(source.a, rate),
        }
    return _with_conversion(metrics, model, data)


def _with_conversion(metrics: dict[str, Any], model: Saved, data: Dataset) -> dict[str, Any]:
    """Count as error what was lost in mixing and resampling, before the model saw the audio."""
    lost = data.conversion_noise(model.framing.sample_rate or 0)
    for row in _rows(metrics) if lost else []:
        row["coded_snr_db"] = row["snr_db"]
        noise = lost + max(0, 1 - lost) * 10 ** (-row["snr_db"] / 10)
        row["snr_db"] = decibels(1, noise)
        if "worst_column_snr_db" in row:
            row["worst_column_snr_db"] = row["snr_db"]
    return metrics


def _rows(metrics: dict[str, Any]) -> list[dict[str, Any]]:
    return [metrics, *(metrics[key] for key in ("encoder", "search", "baseline") if key in metrics)]


def as_table(metrics: dict[str, Any]) -> str:
    """`measure`'s result for a terminal."""
    if "test_seconds" in metrics:
        return _aligned(speech_table(metrics), f"{metrics['test_seconds']:.0f} s of test speech")
    rows = [["", "bits/vector", "SNR dB", "beam", "look-ahead", "codes used", "perplexity"]]
    for row in _rows(metrics):
        cells = "{model}|{bits_per_vector:.4g}|{snr_db:.2f}|{beam}|{lookahead}|"
        rows.append((cells + "{code_usage:.0%}|{perplexity:.1f}").format(**row).split("|"))
    for key, value in metrics.get("bounds", {}).items():
        rows.append([_BOUNDS[key], rows[1][1], f"{value:.2f}", "", "", "", ""])
    fidelity = Fidelity(*(metrics[name] for name in Fidelity._fields))
    tested = "{test_vectors:,} test vectors, in streams of at most {segment:,}".format(**metrics)
    return _aligned(rows, f"{fidelity}\n{tested}")


def _aligned(rows: list[list[str]], footer: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, footer])


def _score(model: Quantizer, test: Sequences, by_column: bool) -> tuple[RunningError, Tensor]:
    """The error against the files' own values, as `compress` finds it, and the codes' counts."""
    framing, unscaled, error = model.framing, model.without_scales(), RunningError()
    counts = torch.zeros(model.stages, model.codebook_size, dtype=torch.int64, device="cpu")
    columns = model.dim // framing.group if model.dim % framing.group == 0 else model.dim
    for x, mask in test.batches(float64_like()):
        x = x.masked_fill_(~mask[..., None], torch.nan)
        codes = unscaled.encode(model_input(x, framing, model.like), mask.to(model.like.device))
        decoded = file_output(unscaled.decode(codes), framing).cpu()
        rows, copies = (part[mask].reshape(-1, columns).numpy() for part in (x, decoded))
        rows[find_gaps(rows, framing)] = np.nan
        if precision := find_precision(rows, by_column):
            copies = precision.apply(copies)
        error.add(torch.from_numpy(rows), torch.from_numpy(copies))
        counts += code_counts(codes, model.codebook_size).cpu()
    return error, counts


def _figures(model: Quantizer, test: Sequences, by_column: bool) -> dict[str, Any]:
    error, counts = _score(model, test, by_column)
    framing, usage = model.framing, usage_of_counts(counts)
    names = framing.header or list(map(str, framing.columns or framing.positions or []))
    labels = names + list(map(str, range(len(names), model.dim)))
    beam, lookahead, _ = model.search_settings()
    by_encoder = isinstance(model, NNVQ) and model.use_encoder
    return {
        "model": type(model).__name__ + (", encoder network" if by_encoder else ""),
        **error.fidelity(labels, by_column)._asdict(),
        "bits_per_vector": model.mean_bits(counts),
        "codebook_size": model.codebook_size,
        "mse": error.mse,
        "beam": beam if model.state_size or model.stages > 1 or isinstance(model, TreeVQ) else 1,
        "lookahead": lookahead,
        "code_usage": float(usage.used.mean()),
        "perplexity": float(usage.perplexity.mean()),
    }
