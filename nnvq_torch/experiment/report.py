"""A model's test figures beside the baseline's, as a dictionary and as a table."""

from typing import Any

from nnvq_torch.data import gauss_markov
from nnvq_torch.data.dataset import Dataset
from nnvq_torch.experiment.config import GaussMarkov
from nnvq_torch.experiment.domains import domain_of
from nnvq_torch.metrics import Fidelity, decibels
from nnvq_torch.model_file import Model

_COLUMNS = {  # the heading and format of each figure, for those that a model has
    "bits_per_vector": ("bits/vector", ".4g"),
    "kbit_per_second": ("kbit/s", ".2f"),
    "snr_db": ("SNR dB", ".2f"),
    "segmental_snr_db": ("segmental", ".2f"),
    "spectral_distortion_db": ("spectral distortion", ".2f"),
    "beam": ("beam", ""),
    "lookahead": ("look-ahead", ""),
    "code_usage": ("codes used", ".0%"),
    "perplexity": ("perplexity", ".1f"),
}
_BOUNDS = {
    "block_db": "best block quantizer at high rate (eq. 12)",
    "shannon_lower_db": "Shannon lower bound (eq. 11)",
    "rate_distortion_db": "rate-distortion function",
}


def measure(
    model: Model,
    baseline: Model | None,
    data: Dataset,
    segment: int,
    source: GaussMarkov | None = None,
    stages: int | None = None,
) -> dict[str, Any]:
    """The contents of `metrics.json`. Sequences are cut every `segment` vectors."""
    metrics = domain_of(model).measure(model, baseline, data, segment, stages)
    if source is not None:
        rate = metrics["bits_per_vector"] / model.dim
        metrics["bounds"] = {
            "block_db": gauss_markov.block_bound_db(source.a, rate, model.dim),
            "shannon_lower_db": gauss_markov.shannon_lower_bound_db(source.a, rate),
            "rate_distortion_db": gauss_markov.rate_distortion_db(source.a, rate),
        }
    return _with_conversion(metrics, model, data)


def _with_conversion(metrics: dict[str, Any], model: Model, data: Dataset) -> dict[str, Any]:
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
    """The model's figures, and those of each model beside it."""
    others = [value for value in metrics.values() if isinstance(value, dict) and "model" in value]
    return [metrics, *others]


def as_table(metrics: dict[str, Any]) -> str:
    """`measure`'s result for a terminal."""
    rows = _rows(metrics)
    for key, value in metrics.get("bounds", {}).items():
        rate = metrics["bits_per_vector"]
        rows.append({"model": _BOUNDS[key], "bits_per_vector": rate, "snr_db": value})
    if "test_seconds" in metrics:
        return f"{_aligned(rows)}\n{metrics['test_seconds']:.0f} s of test speech"
    fidelity = Fidelity(*(metrics[name] for name in Fidelity._fields))
    tested = "{test_vectors:,} test vectors, in streams of at most {segment:,}".format(**metrics)
    return f"{_aligned(rows)}\n{fidelity}\n{tested}"


def as_comparison(results: dict[str, dict[str, Any]]) -> str:
    """Several results of `measure` in one table, each under the name of its run."""
    return _aligned(
        [
            row | {"model": f"{name}: {row['model']}"}
            for name, metrics in results.items()
            for row in _rows(metrics)
        ]
    )


def _aligned(rows: list[dict[str, Any]]) -> str:
    columns = {key: style for key, style in _COLUMNS.items() if any(key in row for row in rows)}
    cells = [["", *(heading for heading, _ in columns.values())]]
    for row in rows:
        figures = (
            format(row[key], form) if key in row else "" for key, (_, form) in columns.items()
        )
        cells.append([row["model"], *figures])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in cells
    )
