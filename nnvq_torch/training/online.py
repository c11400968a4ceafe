"""How a quantizer adapts to the batches of a host model."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from nnvq_torch._utils.host import CallCount
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.seeding import generator
from nnvq_torch.errors import check_float, check_int
from nnvq_torch.layers.codebook import Codewords
from nnvq_torch.layers.normalizer import Units
from nnvq_torch.metrics import CodeUsage
from nnvq_torch.quantizers.base import Decoded, Quantizer, mean_error
from nnvq_torch.quantizers.inputs import ABSENT

MAX_CODEBOOK_ELEMENTS = 1 << 30
SETTLED_BATCHES = 1000  # after this many, the running statistics move at their slowest
# Work that changes things slowly is shared out over a round of training calls, so each stays lean.
ROUND = 4
PREDICTOR_TURN, _REVIVAL_TURN = 1, 3


class AdaptiveQuantizer(Quantizer):
    """A quantizer on residual codebooks, which also learns from the batches of a host model.

    Set `sync_ranks` to False if, in a distributed job, only some ranks call it in training mode.
    """

    sync_ranks = True
    _linear_in_codewords = True  # as online k-means needs the output to be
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
        self._calls = CallCount()

    @property
    def frozen(self) -> bool:
        if self.codewords.weight.requires_grad:
            return False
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

    def _track(
        self, call: int, x: Tensor, mask: Tensor | None, usable: Tensor, ranks: Ranks
    ) -> None:
        """Move the running statistics toward this batch, if it is `usable`."""
        # In every call: coding even a few batches in units that a jump has left far behind would
        # wreck the codewords, and the moments of the host's optimizer.
        self.units.update(x, mask, usable, tracking_rate(call), ranks)

    def _loss(self, z: Tensor, mask: Tensor | None, codes: Tensor, decoded: Decoded) -> Tensor:
        """The loss that trains this module's own weights."""
        return mean_error(decoded.output, z, mask)

    def _learn(
        self, x: Tensor, mask: Tensor | None, finite: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ranks, call, stages = Ranks.current(self.sync_ranks), None, None
        if finite is not None and not self.frozen:
            call, counted = self._adapt(x, mask, finite, ranks)
        if call is not None and self.stage_dropout:
            stages = draw_stages(self.stages, self.stage_dropout, generator(call))
        z, state = self.units.normalise(x), x.new_zeros((len(x), self.state_size))
        codes, decoded = self._quantize(z, mask, state, self.search_settings(stages=stages))
        if call is not None:
            revive = call % ROUND == _REVIVAL_TURN
            self._tend_codewords(z, counted, codes, decoded, ranks, follow=True, revive=revive)
        return codes, decoded.output.detach(), self._loss(z, mask, codes, decoded)

    @torch.no_grad()
    def _adapt(
        self, x: Tensor, mask: Tensor | None, finite: Tensor, ranks: Ranks
    ) -> tuple[int | None, Tensor]:
        """Update the weights before a training call. Returns its number, and which frames count.

        No frame counts, and so nothing changes, unless some rank has one and all are finite. Only
        the first call waits to learn that; it has no number if the layer could not start.
        """
        usable = finite if mask is None else finite & mask.any()
        if ranks.count > 1:
            tally = torch.stack([usable, ~finite]).long()
            ranks.add_up([tally])
            usable = (tally[0] > 0) & (tally[1] == 0)
        counted = usable if mask is None else mask & usable
        call = self._calls.next(self.batches_seen)
        if call > 0:
            self.codewords.apply_pending(usable)
            self._track(call, x, mask, usable, ranks)
        elif usable:
            self._start_from_batch(x, counted.expand(x.shape[:2]), ranks)
        else:
            self._calls.known = None
            return None, counted
        self.batches_seen.add_(usable)
        return call, counted

    def _start_from_batch(self, x: Tensor, mask: Tensor, ranks: Ranks) -> None:
        frames = mask.new_zeros(ranks.count, dtype=torch.int64)
        frames[ranks.rank] = mask.sum()
        ranks.add_up([frames])
        fullest = int(frames.argmax())
        if ranks.rank == fullest:
            self._initialise(x, mask, generator(0))
        ranks.copy_from(fullest, self.state_dict().values())

    def _mark_settled(self) -> None:
        """After `fit`, a host's batches move the statistics slowly from the start."""
        self.batches_seen.fill_(SETTLED_BATCHES)
        self._calls.known = SETTLED_BATCHES

    @torch.no_grad()
    def _tend_codewords(
        self,
        z: Tensor,
        counted: Tensor,
        codes: Tensor,
        decoded: Decoded,
        ranks: Ranks,
        *,
        follow: bool,
        revive: bool,
    ) -> None:
        """Count the codes of the `counted` frames, and choose the codewords' next moves."""
        codewords, learns = self.codewords, self.codewords.weight.requires_grad
        codes = codes.where(counted[..., None], ABSENT).flatten(0, 1)
        error = (z - decoded.output).flatten(0, 1)
        gain = None if decoded.gain is None else decoded.gain.flatten(0, 1)
        if learns and follow and self._linear_in_codewords:
            codewords.follow(codes, error, gain, ranks)
        else:
            codewords.observe(codes, ranks)
        if learns and revive:
            codewords.revive(codes, error, gain, ranks)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._calls.known = None
        super()._load_from_state_dict(*args)


def tracking_rate(call: int) -> float:
    """How far a running statistic moves toward a batch."""
    return 10 / (min(call, SETTLED_BATCHES) + 19)


def draw_stages(stages: int, dropout: float, source: torch.Generator) -> int:
    """All the stages or, with probability `dropout`, a random smaller number."""
    if stages == 1 or torch.rand((), generator=source, device="cpu") >= dropout:
        return stages
    return int(torch.randint(1, stages, (), generator=source, device="cpu"))
