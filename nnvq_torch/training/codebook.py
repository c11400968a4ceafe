"""`fit` for residual codebooks with no decoder: LBG, one stage after another."""

import numpy as np
import torch
from torch import Tensor

from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.residual import Design, Residuals
from nnvq_torch.data.sequences import Sequences, design_size
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.cells import sum_codewords
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.metrics import decibels, usage_of_counts
from nnvq_torch.search.stages import search_stages
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.settings import FitSettings

_ANNEALED_STEPS, _WARM_STEPS = 50, 8
_WARM_INERTIA = 16  # in vectors: a trained codeword must not leap after the few that new data has
_QUICK_VECTORS, _QUICK_MIN_SIZE = 768, 100  # for each codeword, where no steps are asked for
_MEASURED_VECTORS, _MEASURED_A_CODEWORD = 2048, 32  # for the normalizer, and the record of use


def fit_codebook(
    normalizer: Normalizer,
    codebook: ResidualCodebook,
    beam: int,
    data: Sequences,
    settings: FitSettings,
    context: FitContext,
) -> None:
    """Fit both parts to a sample of the data. A snapshot follows each stage."""
    stages, size, dim = codebook.weight.shape
    temperature = settings.temperature or 0.0
    design = Design(
        size, beam, settings.steps or (_ANNEALED_STEPS if temperature else 1), temperature
    )
    count = design_size(size, dim)
    if design.steps == 1:
        count = min(count, _QUICK_VECTORS * max(size, _QUICK_MIN_SIZE))
    vectors = data.sample(count, np.random.default_rng(context.seed), normalizer.mean)
    normalizer.fit(vectors[:_MEASURED_VECTORS])
    vectors = normalizer.normalize(vectors)
    latest: dict[str, float] = {}

    def watch(cells: Cells, temperature: float) -> None:
        latest.update(_metrics(cells), temperature=temperature)
        context.report(latest)

    start, stage_steps = context.step, design.steps_in_all + 1
    context.expect(stages * stage_steps)
    snapshot = context.resume()
    done = codebook.weight[:0] if snapshot is None else snapshot.tensors["codebooks"].to(vectors)
    residuals = Residuals(vectors)
    for stage in range(len(done), stages):
        generator = seeded_generator(context.seed, stage)
        done = design.add_stage(residuals, done, generator, watch if context.callbacks else None)
        codebook.weight[: stage + 1] = done
        last_step = start + (stage + 1) * stage_steps  # however early the stage converged
        context.save({"codebooks": done}, last_step)
        context.report(latest, last_step)
    _install(codebook, done, vectors, beam)


def refit_codebook(
    normalizer: Normalizer,
    codebook: ResidualCodebook,
    beam: int,
    data: Sequences,
    settings: FitSettings,
    context: FitContext,
) -> None:
    """Lloyd steps on all the stages together, from the present codewords, which keep their rows."""
    if settings.temperature:
        raise InputError("a warm start of CodebookVQ takes steps, but not temperature")
    (stages, size, dim), steps = codebook.weight.shape, settings.steps or _WARM_STEPS
    rng = np.random.default_rng(context.seed)
    vectors = normalizer.normalize(data.sample(design_size(size, dim), rng, normalizer.mean))
    start = context.step
    context.expect(steps)
    snapshot = context.resume()
    words = (
        codebook.weight.clone() if snapshot is None else snapshot.tensors["codebooks"].to(vectors)
    )
    for _ in range(context.step - start, steps):
        codes = search_stages(vectors, words, beam)[:, 0]
        error = vectors - sum_codewords(words, codes)
        for stage in range(stages):  # in turn, so that no error is removed twice
            cells = Cells.of(error, torch.zeros_like(words[stage]), codes[:, stage].contiguous())
            moves = cells.offset_sums / (cells.counts[:, None] + _WARM_INERTIA)
            words[stage] += moves
            error -= moves[cells.labels]
        context.save({"codebooks": words}, context.step + 1)
        context.report(_metrics(cells))
    _install(codebook, words, vectors, beam)


def _install(codebook: ResidualCodebook, words: Tensor, vectors: Tensor, beam: int) -> None:
    measured = vectors[: max(_MEASURED_VECTORS, _MEASURED_A_CODEWORD * words.shape[1])]
    codebook.start_from(words, search_stages(measured, words, beam)[:, 0])
    codebook.idle.zero_()  # so small a sample does not show that a codeword is dead


def _metrics(cells: Cells) -> dict[str, float]:
    used, perplexity = usage_of_counts(cells.counts[None])
    return {
        "loss": cells.distortion,
        "train_snr_db": decibels(1, cells.distortion),
        "code_usage": float(used),
        "perplexity": float(perplexity),
    }
