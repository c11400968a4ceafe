"""How a quantizer adapts to the batches of a host model."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from nnvq_torch.errors import check_float, check_int
from nnvq_torch.kernels.tracing import exporting
from nnvq_torch.metrics import CodeUsage
from nnvq_torch.quantizers.base import Decoded, Quantizer, mean_error, present
from nnvq_torch.quantizers.codewords import Codewords
from nnvq_torch.quantizers.units import Units
from nnvq_torch.ranks import Ranks
from nnvq_torch.seeding import generator

MAX_CODEBOOK_ELEMENTS = 1 << 30
SETTLED_BATCHES = 1000  # after this many, the running statistics move at their slowest


class AdaptiveQuantizer(Quantizer):
    """A quantizer on residual codebooks, which also learns from the batches of a host model.

    Set `sync_ranks` to False if, in a distributed job, only some ranks call it in training mode.
    """

    sync_ranks = True
    batches_seen: Tensor

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        stage_dropout: float = 0.0,
        learn_codebook: bool = True,
        **contract: Any,
    ) -> None:
        super().__init__(dim, codebook_size, **contract)
        self.stage_dropout = check_float("stage_dropout", stage_dropout, 0, 1)
        shape = self.stages, self.codebook_size, self.dim
        check_int("stages * codebook_size * dim", math.prod(shape), 1, MAX_CODEBOOK_ELEMENTS)
        self.units = Units(self.dim)
        self.codewords = Codewords(*shape, learnable=learn_codebook)
        self.register_buffer("batches_seen", torch.zeros((), dtype=torch.int64))

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def usage(self) -> CodeUsage:
        """Share of codewords in use, and perplexity, each `[stages]`, in recent training."""
        return self.codewords.usage()

    def first_codebook(self) -> Tensor:
        return self.codewords.weight[0].detach()

    @property
    def like(self) -> Tensor:
        return self.units.mean

    @abstractmethod
    def _initialise(self, x: Tensor, mask: Tensor, source: torch.Generator) -> None:
        """Set the weights that depend on the data from a first batch, `[rows, T, dim]`."""

    def _draw_weights(self, source: torch.Generator | None) -> None:
        """Draw every weight from `source`, or from the global generator."""
        self.codewords.draw(source)

    def _draw_first_weights(self) -> None:
        """A constructor's last step."""
        if not self.like.is_meta:  # `load` builds there, where arithmetic is slow to import
            self._draw_weights(None)

    def _normalise(self, x: Tensor) -> Tensor:
        return self.units.normalise(x)

    def _restore(self, output: Tensor) -> Tensor:
        return self.units.restore(output)

    def _track(self, x: Tensor, mask: Tensor | None, rate: float, ranks: Ranks) -> None:
        """Move the running statistics a share `rate` toward this batch."""
        self.units.update(present(x, mask), rate, ranks)

    def _loss(self, z: Tensor, mask: Tensor | None, codes: Tensor, decoded: Decoded) -> Tensor:
        """The loss that trains this module's own weights."""
        return mean_error(decoded.output, z, mask)

    def _learn(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        ranks, source, stages = Ranks.current(self.sync_ranks), None, None
        if self.training and not self.frozen and not exporting() and self._adapt(x, mask, ranks):
            source = generator(int(self.batches_seen))
            stages = draw_stages(self.stages, self.stage_dropout, source)
        z, state = self.units.normalise(x), x.new_zeros((len(x), self.state_size))
        codes, decoded = self._quantize(z, mask, state, self.search_settings(stages=stages))
        if source is not None:
            self._tend_codewords(z, mask, codes, decoded, source, ranks, follow=True)
        return codes, decoded.output.detach(), self._loss(z, mask, codes, decoded)

    @torch.no_grad()
    def _adapt(self, x: Tensor, mask: Tensor | None, ranks: Ranks) -> bool:
        """Update the weights before a training call. False if no rank has a frame."""
        frames = x.new_zeros(ranks.count, dtype=torch.int64)
        frames[ranks.rank] = x.shape[:2].numel() if mask is None else mask.sum()
        ranks.add_up([frames])
        if not frames.any():
            return False
        seen = int(self.batches_seen)
        if seen == 0:
            fullest = int(frames.argmax())
            if ranks.rank == fullest:
                every = x.new_ones(x.shape[:2], dtype=torch.bool)
                self._initialise(x, every if mask is None else mask, generator(seen))
            ranks.copy_from(fullest, self.state_dict().values())
        else:
            self.codewords.apply_pending()
            self._track(x, mask, 10 / (min(seen, SETTLED_BATCHES) + 19), ranks)
        self.batches_seen.add_(1)
        return True

    @torch.no_grad()
    def _tend_codewords(
        self,
        z: Tensor,
        mask: Tensor | None,
        codes: Tensor,
        decoded: Decoded,
        source: torch.Generator,
        ranks: Ranks,
        *,
        follow: bool,
    ) -> None:
        """Count the codes, and choose the codewords' next moves."""
        codes, error = present(codes, mask), present(z - decoded.output, mask)
        counts = self.codewords.observe(codes, ranks)
        if not self.codewords.weight.requires_grad:
            return
        gain = (
            decoded.gain
            if decoded.gain is None or not decoded.gain.ndim
            else present(decoded.gain, mask)
        )
        if follow and gain is not None:
            self.codewords.follow(codes, counts, error, gain, ranks)
        self.codewords.revive(codes, error, 1.0 if gain is None else gain, source, ranks)


def draw_stages(stages: int, dropout: float, source: torch.Generator) -> int:
    """All the stages or, with probability `dropout`, a random smaller number."""
    if stages == 1 or torch.rand((), generator=source) >= dropout:
        return stages
    return int(torch.randint(1, stages, (), generator=source))
