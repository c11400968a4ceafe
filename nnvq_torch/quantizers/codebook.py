"""The memoryless quantizer: a full search of residual codebooks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnvq_torch._utils.devices import cpu_seconds
from nnvq_torch._utils.seeding import generator
from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.lloyd import SETTLING_PASSES
from nnvq_torch.clustering.residual import Design, search_stages
from nnvq_torch.data.sequences import Sequences, design_size
from nnvq_torch.metrics import decibels, usage_of_counts
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Decoded, Search
from nnvq_torch.training.context import Fitting, Snapshot
from nnvq_torch.training.online import AdaptiveQuantizer
from nnvq_torch.training.settings import FitSettings

_ANNEALED_STEPS = 50
_QUICK_VECTORS = 768  # for each codeword, where no steps are asked for
_MEASURED_VECTORS = 2048


class CodebookVQ(AdaptiveQuantizer):
    """Codes each vector alone, as the sum of one codeword from each of `stages` codebooks.

    `beam` is how many partial sums the search keeps between stages; nothing looks ahead.
    `stage_dropout` is how often a training `forward` uses only some of the stages. See
    `Quantizer` for `commitment` and `rate_penalty`.

    `fit` is LBG. Each stage ends with one Lloyd step on a sample, or with up to `steps` on a larger
    one. `temperature=1` anneals.
    """

    fit_options = ("steps", "temperature")
    _fits_in_order = False

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        stages: int = 1,
        beam: int = 8,
        stage_dropout: float = 0.0,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        super().__init__(
            dim,
            codebook_size,
            stages=stages,
            beam=beam,
            stage_dropout=stage_dropout,
            commitment=commitment,
            rate_penalty=rate_penalty,
        )
        self._draw_first_weights()

    def arguments(self) -> dict[str, Any]:
        names = "dim codebook_size stages beam stage_dropout"
        return self._attributes(names)

    @property
    def codebooks(self) -> Tensor:
        """A copy of the codewords, `[stages, codebook_size, dim]`, in the units of the input."""
        words = self.codewords.weight.detach() * self.units.spread
        words[0] += self.units.mean
        return words

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        vectors = min(data.total, design_size(self.codebook_size, self.dim))
        passes = SETTLING_PASSES + (settings.steps or 1)
        return cpu_seconds(passes * vectors * self.stages * self.codebook_size * self.dim)

    def _fit(self, data: Sequences, settings: FitSettings, fitting: Fitting) -> None:
        temperature = settings.temperature or 0.0
        steps = settings.steps or (_ANNEALED_STEPS if temperature else 1)
        count = design_size(self.codebook_size, self.dim)
        if steps == 1:
            count = min(count, _QUICK_VECTORS * max(self.codebook_size, 100))
        vectors = data.sample(count, np.random.default_rng(fitting.seed), self.like)
        self.units.reset(vectors[:_MEASURED_VECTORS])
        vectors = self.units.normalise(vectors)
        design = Design(self.codebook_size, self.beam, steps, temperature)
        snapshot = fitting.snapshot()
        done = snapshot.tensors["codebooks"].to(vectors) if snapshot else self.codewords.weight[:0]
        for stage in range(len(done), self.stages):
            watch = _Reporter(fitting, stage, self.stages, design.steps_in_all)
            done = design.add_stage(
                vectors, done, generator(fitting.seed, stage), watch if fitting.callback else None
            )
            self.codewords.weight[: stage + 1] = done
            if fitting.checkpoints:
                step = (stage + 1) * design.steps_in_all
                fitting.checkpoints.write(Snapshot({"codebooks": done}, {"step": step}))
            watch.finish()
        self.codewords.reset(
            done,
            search_stages(
                vectors[: max(_MEASURED_VECTORS, 32 * self.codebook_size)], done, self.beam
            )[:, 0],
        )
        self.codewords.idle.zero_()
        self._mark_settled()
        fitting.ranks.copy_from(0, self.state_dict().values())

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        codebooks = self.codewords.weight.detach()[: search.stages]
        codes = search_stages(z.flatten(0, 1), codebooks, search.beam)[:, 0]
        return codes.unflatten(0, z.shape[:2]), state

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        return Decoded(self.codewords.total(codes), state, None)

    def _initialise(self, x: Tensor, mask: Tensor, source: torch.Generator) -> None:
        self.units.reset(x[mask])
        self.codewords.design(self.units.normalise(x[mask]), source)


class _Reporter:
    """Turns one stage's Lloyd steps into calls of the callback."""

    def __init__(self, fitting: Fitting, stage: int, stages: int, steps: int) -> None:
        self._fitting, self._step, self._last = fitting, stage * steps, (stage + 1) * steps
        self._metrics = {"total_steps": float(stages * steps)}

    def __call__(self, cells: Cells, temperature: float) -> None:
        used, perplexity = usage_of_counts(cells.counts[None])
        self._metrics = self._metrics | {
            "loss": cells.distortion,
            "train_snr_db": decibels(1, cells.distortion),
            "code_usage": float(used),
            "perplexity": float(perplexity),
            "temperature": temperature,
        }
        self._step += 1
        if self._step < self._last:
            self._fitting.report(self._step, self._metrics)

    def finish(self) -> None:
        """Report the stage's last step, however early it converged."""
        self._fitting.report(self._last, self._metrics)
