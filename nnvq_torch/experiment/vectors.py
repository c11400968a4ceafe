"""Testing a quantizer, and showing what it does to a sample. See `domains.Domain`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from nnvq_torch.compression.quality import find_precision
from nnvq_torch.data.dataset import Dataset
from nnvq_torch.data.gaps import find_gaps
from nnvq_torch.data.scaling import file_output, float64_like, model_input
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.experiment import plots
from nnvq_torch.experiment.projector import write_projector
from nnvq_torch.metrics import RunningError, code_counts, mean_bits, snr_db, usage_of_counts
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.quantizers.codebook import CodebookVQ

_SAMPLE_VECTORS = 2048
_BASELINE_STEPS = 50


def fit_baseline(model: Quantizer, train: Sequences, seed: int) -> CodebookVQ:
    """LBG with the same codebook size, stages and groups."""
    baseline = CodebookVQ(model.dim, model.codebook_size, stages=model.stages, groups=model.groups)
    baseline.to(model.template.device).fit(train, seed, steps=_BASELINE_STEPS)
    baseline.framing = model.framing
    return baseline


def picture_sample(model: Quantizer, data: Sequences) -> Tensor:
    """`[T, dim]` in the model's units: the start of the longest sequence, or of several."""
    pieces = data.select(np.argsort(-data.lengths, kind="stable")[:_SAMPLE_VECTORS])
    pieces = pieces.parts(np.arange(len(pieces)), np.zeros(len(pieces), np.int64), _SAMPLE_VECTORS)
    x, mask = pieces.select(np.cumsum(pieces.lengths) <= _SAMPLE_VECTORS).padded(float64_like())
    return model_input(x, model.framing, model.input_mean)[mask.to(model.template.device)]


def measure(
    model: Quantizer, baseline: Quantizer | None, test: Dataset, segment: int, stages: int | None
) -> dict[str, Any]:
    """Sequences are cut every `segment` vectors, and coded in `stages` stages."""
    data = test.sequences.segments(segment)
    by_column = test.has_tables or model.framing.scale == "column"
    metrics = _figures(model, data, by_column, stages)
    metrics |= {"test_vectors": data.total, "segment": segment}
    for name, variant in model.variants().items():
        metrics[name] = _figures(variant, data, by_column, stages)
    if baseline is not None:
        metrics["baseline"] = _figures(baseline, data, by_column, stages) | {"model": "LBG"}
    return metrics


def figures(model: Quantizer, sample: Tensor) -> dict[str, Figure]:
    """Pictures of the reconstruction, the codebook and its use; and of a tree."""
    model = model.without_scales()  # the sample is in the model's units, which suit every column
    codes = model.encode(sample.to(model.template))
    x, x_hat = (
        part.float().cpu().reshape(-1, _columns(model)) for part in (sample, model.decode(codes))
    )
    pictures = {
        "reconstruction": plots.reconstruction(x, x_hat),
        "codebook": plots.codebook(_codebooks(model)[0].float().cpu()),
        "usage": plots.usage(code_counts(codes, model.codebook_size).cpu()),
    }
    tree: Any = getattr(model, "tree", None)
    if tree is not None and model.code_lengths is not None:
        pictures["tree"] = plots.tree(tree, model.code_lengths)
    return pictures


def log(writer: Any, model: Quantizer, sample: Tensor, step: int, in_full: bool) -> None:
    """Each stage's error, usage and perplexity; `in_full`, the codewords for the projector too."""
    model = model.without_scales()
    codes = model.encode(sample.to(model.template))
    counts = code_counts(codes, model.codebook_size)
    used, perplexity = (each.view(model.stages, -1).mean(1) for each in usage_of_counts(counts))
    for stage in range(1, model.stages + 1):
        decoded = model.decode(codes[..., : stage * model.groups])
        writer.add_scalar(f"stage_snr_db/{stage}", snr_db(sample, decoded), step)
        writer.add_scalar(f"stage_usage/{stage}", used[stage - 1], step)
        writer.add_scalar(f"stage_perplexity/{stage}", perplexity[stage - 1], step)
    if in_full:
        write_projector(_codebooks(model), counts[:: model.groups], Path(writer.get_logdir()))


def _codebooks(model: Quantizer) -> Tensor:
    """`[stages, codebook_size, n]`, as the model, or its first group, holds them."""
    while model.inner is not None:
        model = model.inner.quantizers[0]
    if model.updater is not None:
        return model.updater.codebook.weight.detach()
    codes = torch.arange(model.codebook_size, device=model.template.device)
    return model.decode(codes[:, None, None]).transpose(0, 1)


def _columns(model: Quantizer) -> int:
    group = model.framing.group
    return model.dim // group if model.dim % group == 0 else model.dim


def _score(
    model: Quantizer, test: Sequences, by_column: bool, stages: int | None
) -> tuple[RunningError, Tensor]:
    """The error against the files' own values, as `compress` finds it, and the codes' counts."""
    framing, unscaled, error = model.framing, model.without_scales(), RunningError()
    counts = torch.zeros(
        model.codes_per_frame, model.codebook_size, dtype=torch.int64, device="cpu"
    )
    columns, mean = _columns(model), model.input_mean
    for x, mask in test.batches(float64_like()):
        x = x.masked_fill_(~mask[..., None], torch.nan)
        codes = unscaled.encode(model_input(x, framing, mean), mask.to(mean.device), stages=stages)
        decoded = file_output(unscaled.decode(codes), framing).cpu()
        rows, copies = (part[mask].reshape(-1, columns).numpy() for part in (x, decoded))
        rows[find_gaps(rows, framing)] = np.nan
        if precision := find_precision(rows, by_column):
            copies = precision.apply(copies)
        error.add(torch.from_numpy(rows), torch.from_numpy(copies))
        counts += code_counts(codes, model.codebook_size).cpu()
    return error, counts


def _figures(
    model: Quantizer, test: Sequences, by_column: bool, stages: int | None
) -> dict[str, Any]:
    error, counts = _score(model, test, by_column, stages)
    framing, usage = (
        model.framing,
        usage_of_counts(counts[: (stages or model.stages) * model.groups]),
    )
    names = framing.header or list(map(str, framing.columns or framing.positions or []))
    labels = names + list(map(str, range(len(names), model.dim)))
    beam, lookahead, _ = model.search_settings()
    has_choices = model.state_size or model.stages > 1 or model.code_lengths is not None
    return {
        "model": model.description,
        **error.fidelity(labels, by_column)._asdict(),
        "bits_per_vector": mean_bits(counts, model.code_lengths),
        "codebook_size": model.codebook_size,
        "mse": error.mse,
        "beam": beam if has_choices else 1,
        "lookahead": lookahead,
        "code_usage": float(usage.used.mean()),
        "perplexity": float(usage.perplexity.mean()),
    }
