"""Residual codebooks that follow their input while a host model trains."""

import torch
from torch import Tensor, nn

from nnvq_torch._utils.host import may_hold
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.sharding import Shardable, assign
from nnvq_torch.clustering.residual import Design, Residuals
from nnvq_torch.errors import check_int
from nnvq_torch.kernels.cells import cell_sums, look_up
from nnvq_torch.layers.frames import ABSENT, Decoded
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.metrics import CodeUsage, code_counts, usage_of_counts
from nnvq_torch.search.stages import search_stages

_MAX_ELEMENTS = 1 << 30
# Both count vectors for each codeword, so that neither depends on the batch size.
_MEMORY = 100  # how far back a codeword's running mean reaches
_PATIENCE = 32  # how long a codeword may go unused
_GOLDEN = (5**0.5 - 1) / 2


class ResidualCodebook(Shardable):
    """`weight`, `[stages, size, dim]`, with the record of use that revives dead codewords.

    A move is first stored and made at the start of the next training call, so the codes that a
    call returns still decode to its output.
    """

    weight: Tensor
    counts: Tensor
    idle: Tensor
    pending: Tensor

    def __init__(self, stages: int, size: int, dim: int, *, learnable: bool = True) -> None:
        super().__init__()
        check_int("stages * codebook_size * dim", stages * size * dim, 1, _MAX_ELEMENTS)
        weight = torch.empty(stages, size, dim)
        if learnable:
            self.weight = nn.Parameter(weight)
        else:
            self.register_buffer("weight", weight)
        self.register_buffer("counts", torch.zeros(stages, size))
        self.register_buffer("idle", torch.zeros(stages, size, dtype=torch.int64))
        self.register_buffer("pending", torch.zeros(stages, size, dim))

    def forward(self, codes: Tensor) -> Tensor:
        """`[..., n]` codes of the first n stages to `[..., n, dim]`; absent codes give zeros."""
        first = torch.arange(codes.shape[-1], device=codes.device) * self.weight.shape[1]
        words = nn.functional.embedding(codes.clamp(min=0) + first, self.weight.flatten(0, 1))
        return words * (codes >= 0)[..., None]

    def total(self, codes: Tensor) -> Tensor:
        """`forward`, added up over the stages."""
        return look_up(self.weight, codes)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start from Gaussian codewords, each stage half the size of the one before."""
        sizes = 0.5 ** torch.arange(len(self.counts), device="cpu")[:, None, None]
        self.start_from(sizes * torch.randn(self.weight.shape, generator=generator, device="cpu"))

    @torch.no_grad()
    def design(self, vectors: Tensor, generator: torch.Generator) -> None:
        """Start from a quick LBG design on `[N, dim]` vectors."""
        effort = Design(self.weight.shape[1], beam=8, steps=4)
        order = torch.randperm(len(vectors), generator=generator, device="cpu")
        vectors = vectors[order.to(vectors.device)]
        codebooks, residuals = self.weight[:0], Residuals(vectors)
        for _ in self.weight:
            codebooks = effort.add_stage(residuals, codebooks, generator)
        self.start_from(codebooks, search_stages(vectors, codebooks, effort.beam)[:, 0])

    @torch.no_grad()
    def start_from(self, weight: Tensor, codes: Tensor | None = None) -> None:
        """Start from `weight`. Codewords missing from `codes`, if given, count as dead."""
        assign(self.weight, weight)
        for record in (self.counts, self.idle, self.pending):
            record.zero_()
        if codes is not None:
            size = self.weight.shape[1]
            counts = code_counts(codes, size)
            self.counts.copy_(counts * min(1, _MEMORY * size / max(1, len(codes))))
            self.idle.masked_fill_(counts == 0, _PATIENCE * size)

    def settle(self) -> None:
        """Count every codeword as resting on a full memory of vectors, so that none leaps."""
        self.counts.clamp_(min=_MEMORY)

    def in_input_units(self, normalizer: Normalizer) -> Tensor:
        """A copy of the codewords, whose sums need no `denormalize`."""
        words = self.weight.detach() * normalizer.spread
        words[0] += normalizer.mean
        return words

    def usage(self) -> CodeUsage:
        """Use of each stage's codewords over the recent training batches."""
        return usage_of_counts(self.counts * (self.idle < _PATIENCE * self.weight.shape[1]))

    @torch.no_grad()
    def apply_pending(self, wanted: Tensor | None = None) -> None:
        """Make the moves that the last call chose, unless the flag `wanted` is false."""
        if self.is_sharded:
            self.add_to_shard("weight", self.pending if wanted is None else self.pending * wanted)
        if wanted is None:
            self.weight.add_(self.pending)
            self.pending.zero_()
        else:
            self.weight.addcmul_(self.pending, wanted)
            self.pending.masked_fill_(wanted, 0)

    @torch.no_grad()
    def update(
        self,
        z: Tensor,
        counted: Tensor,
        codes: Tensor,
        decoded: Decoded,
        ranks: Ranks,
        *,
        k_means: bool,
        revive: bool,
        patience: int = 1,
    ) -> None:
        """Record the codes of the `counted` frames of `z`, and choose the codewords' next moves.

        With `revive`, those that have been unused for `patience` times the usual span are replaced.
        """
        codes = codes.where(counted[..., None], ABSENT).flatten(0, 1)
        error = (z - decoded.output).flatten(0, 1)
        gain = None if decoded.gain is None else decoded.gain.flatten(0, 1)
        if k_means and self.weight.requires_grad:
            self._k_means_step(codes, error, gain, ranks)
        else:
            self.observe(codes, ranks)
        if revive and self.weight.requires_grad:
            self._revive(codes, error, gain, patience, ranks)

    @torch.no_grad()
    def observe(self, codes: Tensor, ranks: Ranks) -> None:
        """Record `[N, stages]` codes, over all ranks."""
        counts = code_counts(codes, self.weight.shape[1])
        ranks.add_up([counts])
        self._record(counts)

    def _k_means_step(
        self, codes: Tensor, error: Tensor, gain: Tensor | None, ranks: Ranks
    ) -> None:
        """`observe`, and choose an online k-means move that shrinks `error`, `[N, dim]`.

        A codeword counts `gain`, `[N, dim]`, times in the output; None is once. Gradients alone
        move a large codebook too slowly to keep up with a host's latents.
        """
        stages, size, _ = self.weight.shape
        terms = error if gain is None else torch.cat([error * gain, gain * gain], 1)
        sums, counts = cell_sums(terms, codes, size)
        ranks.add_up([sums, counts])
        self._record(counts)
        # A codeword moves by its share of the recent vectors. But every stage sees the same error,
        # so together they must not remove it more than once.
        memory = self.counts.maximum(counts * stages).clamp_(min=1)[..., None]
        if gain is not None:
            weighted_errors, weights = sums.chunk(2, -1)  # the least-squares move is their ratio
            sums = weighted_errors / weights.clamp(min=1e-12) * counts[..., None]
        self.pending.addcdiv_(sums, memory)

    def _revive(
        self, codes: Tensor, error: Tensor, gain: Tensor | None, patience: int, ranks: Ranks
    ) -> None:
        """Choose to move dead codewords beside those of badly coded vectors."""
        stages, size, dim = self.weight.shape
        dead = self.idle >= patience * _PATIENCE * size
        if not may_hold(dead):
            return
        error = error if gain is None else error / gain
        odds = error.square().sum(1).where(codes.T >= 0, 0)
        donors = _draw_in_proportion(odds, min(size, len(codes)))
        order = dead.cumsum(1) - 1  # the n-th dead codeword of a stage gets the n-th donor
        revived = dead & (2 * order < (odds > 0).sum(1, keepdim=True))
        donors = donors.gather(1, order.clamp_(0, donors.shape[1] - 1))
        # In many dimensions a codeword placed on a vector would win that vector and no other.
        # The cap keeps one outlier from planting a codeword far outside the data.
        reach = min(1, 1.5 / dim**0.5)
        moves = (reach * error[donors.flatten()]).renorm(2, 0, dim**0.5).view(stages, size, dim)
        homes = codes.T.gather(1, donors).clamp_(min=0)[..., None].expand_as(moves)
        moves += self.weight.gather(1, homes) - self.weight
        self.pending.copy_(moves.where(revived[..., None], self.pending))
        self.idle.masked_fill_(revived, 0)
        self.counts.masked_fill_(revived, 0)
        ranks.copy_from(0, [self.pending, self.idle, self.counts])

    def _record(self, counts: Tensor) -> None:
        seen = counts.sum(1, keepdim=True)
        decay = (seen / -(_MEMORY * counts.shape[1])).exp_()
        torch.addcmul(counts, self.counts, decay, out=self.counts)
        self.idle.add_(seen).masked_fill_(counts > 0, 0)


def _draw_in_proportion(odds: Tensor, count: int) -> Tensor:
    """`count` different places in each row of `odds`: the largest of log(uniform) / odds.

    Steps of the golden ratio stand in for the uniform draws. That is as good for a shuffled batch,
    and needs no generator on the device.
    """
    last = odds.numel() * _GOLDEN
    steps = torch.linspace(_GOLDEN, last, odds.numel(), dtype=torch.float64, device=odds.device)
    return steps.frac_().log_().view_as(odds).div_(odds).topk(count, 1).indices
