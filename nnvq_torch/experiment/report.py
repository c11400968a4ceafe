"""A model's test figures beside the baseline's, as a dictionary and as a table."""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from nnvq_torch.data import gauss_markov
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.experiment.config import GaussMarkov
from nnvq_torch.experiment.speech import measure_speech, speech_sample, speech_table
from nnvq_torch.model_file import Saved
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.quantizers.codebook import CodebookVQ
from nnvq_torch.quantizers.nnvq import NNVQ
from nnvq_torch.quantizers.scoring import score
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
    """LBG with the same codebook size and stages as `model`, if that is a quantizer."""
    if isinstance(model, SpeechModel):
        return None
    baseline = CodebookVQ(model.dim, model.codebook_size, stages=model.stages)
    baseline.framing = model.framing
    return baseline.to(model.like.device).fit(train, seed, steps=_BASELINE_STEPS)


def picture_sample(data: Sequences, model: Saved) -> Tensor:
    """`[T, dim]` for the plots: the start of the longest sequence, or of several short ones."""
    if isinstance(model, SpeechModel):
        return speech_sample(data)
    pieces = data.select(np.argsort(-data.lengths, kind="stable")[:_SAMPLE_VECTORS])
    pieces = pieces.parts(np.arange(len(pieces)), np.zeros(len(pieces), np.int64), _SAMPLE_VECTORS)
    x, mask = pieces.select(np.cumsum(pieces.lengths) <= _SAMPLE_VECTORS).padded(model.like)
    return x[mask]


def measure(
    model: Saved,
    baseline: Quantizer | None,
    test: Sequences,
    segment: int,
    source: GaussMarkov | None = None,
) -> dict[str, Any]:
    """The contents of `metrics.json`. Sequences are cut every `segment` vectors."""
    if isinstance(model, SpeechModel):
        return measure_speech(model, test)
    test = test.segments(segment)
    metrics = _figures(model, test) | {"test_vectors": test.total, "segment": segment}
    if isinstance(model, NNVQ):
        other = copy.deepcopy(model)
        other.use_encoder = not model.use_encoder
        metrics["encoder" if other.use_encoder else "search"] = _figures(other, test)
    if baseline is not None:
        metrics["baseline"] = _figures(baseline, test) | {"model": "LBG"}
    if source is not None:
        rate = metrics["bits_per_vector"] / model.dim
        metrics["bounds"] = {
            "block_db": gauss_markov.block_bound_db(source.a, rate, model.dim),
            "shannon_lower_db": gauss_markov.shannon_lower_bound_db(source.a, rate),
            "rate_distortion_db": gauss_markov.rate_distortion_db(source.a, rate),
        }
    return metrics


def as_table(metrics: dict[str, Any]) -> str:
    """`measure`'s result for a terminal."""
    if "test_seconds" in metrics:
        return _aligned(speech_table(metrics), f"{metrics['test_seconds']:.0f} s of test speech")
    rows = [["", "bits/vector", "SNR dB", "beam", "look-ahead", "codes used", "perplexity"]]
    for row in [metrics, *(metrics.get(name) for name in ("encoder", "search", "baseline"))]:
        if row:
            cells = "{model}|{bits_per_vector:.4g}|{snr_db:.2f}|{beam}|{lookahead}|"
            rows.append((cells + "{code_usage:.0%}|{perplexity:.1f}").format(**row).split("|"))
    for key, value in metrics.get("bounds", {}).items():
        rows.append([_BOUNDS[key], rows[1][1], f"{value:.2f}", "", "", "", ""])
    return _aligned(
        rows, "{test_vectors:,} test vectors, in streams of at most {segment:,}".format(**metrics)
    )


def _aligned(rows: list[list[str]], footer: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, footer])


def _figures(model: Quantizer, test: Sequences) -> dict[str, Any]:
    snr_db, mse, bits, usage = score(model, test)
    beam, lookahead, _ = model.search_settings()
    by_encoder = isinstance(model, NNVQ) and model.use_encoder
    return {
        "model": type(model).__name__ + (", encoder network" if by_encoder else ""),
        "snr_db": snr_db,
        "bits_per_vector": bits,
        "codebook_size": model.codebook_size,
        "mse": mse,
        "beam": beam if model.state_size or model.stages > 1 or isinstance(model, TreeVQ) else 1,
        "lookahead": lookahead,
        "code_usage": float(usage.used.mean()),
        "perplexity": float(usage.perplexity.mean()),
    }
