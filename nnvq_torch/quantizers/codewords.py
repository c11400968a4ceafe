"""Residual codebooks that follow their input while a host model trains."""

import torch
from torch import Tensor, nn

from nnvq_torch.clustering.residual import Design, search_stages
from nnvq_torch.kernels.cells import cell_sums
from nnvq_torch.kernels.tracing import exporting
from nnvq_torch.metrics import CodeUsage, code_counts, usage_of_counts
from nnvq_torch.ranks import Ranks

# Both count vectors for each codeword, so that neither depends on the batch size.
_MEMORY = 100  # how far back a codeword's running mean reaches
_PATIENCE = 32  # how long a codeword may go unused


class Codewords(nn.Module):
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
        if exporting():
            return self(codes).sum(-2)
        flat = codes.reshape(-1, codes.shape[-1])
        first = torch.arange(codes.shape[-1], device=codes.device) * self.weight.shape[1]
        present = (flat >= 0).to(self.weight.dtype)
        sums = nn.functional.embedding_bag(
            flat.clamp(min=0) + first,
            self.weight.flatten(0, 1),
            mode="sum",
            per_sample_weights=present,
        )
        return sums.unflatten(0, codes.shape[:-1])

    def draw(self, source: torch.Generator | None) -> None:
        """Start from Gaussian codewords, each stage half the size of the one before."""
        sizes = 0.5 ** torch.arange(len(self.weight))[:, None, None]
        self.reset(sizes * torch.randn(self.weight.shape, generator=source))

    @torch.no_grad()
    def design(self, vectors: Tensor, source: torch.Generator) -> None:
        """Start from a quick LBG design on `[N, dim]` vectors."""
        effort = Design(self.weight.shape[1], beam=8, steps=4)
        vectors = vectors[torch.randperm(len(vectors), generator=source).to(vectors.device)]
        codebooks = self.weight[:0]
        for _ in self.weight:
            codebooks = effort.add_stage(vectors, codebooks, source)
        self.reset(codebooks, search_stages(vectors, codebooks, effort.beam)[:, 0])

    @torch.no_grad()
    def reset(self, weight: Tensor, codes: Tensor | None = None) -> None:
        """Start from `weight`. Codewords missing from `codes`, if given, count as dead."""
        self.weight.copy_(weight)
        for record in (self.counts, self.idle, self.pending):
            record.zero_()
        if codes is not None:
            size = self.weight.shape[1]
            counts = code_counts(codes, size)
            self.counts.copy_(counts * min(1, _MEMORY * size / max(1, len(codes))))
            self.idle.masked_fill_(counts == 0, _PATIENCE * size)

    def usage(self) -> CodeUsage:
        """Use of each stage's codewords over the recent training batches."""
        return usage_of_counts(self.counts * (self.idle < _PATIENCE * self.weight.shape[1]))

    @torch.no_grad()
    def apply_pending(self) -> None:
        """Make the moves that the last `observe` chose."""
        self.weight.add_(self.pending)
        self.pending.zero_()

    @torch.no_grad()
    def observe(self, codes: Tensor, ranks: Ranks) -> Tensor:
        """Record `[N, stages]` codes. Returns how often each occurs, over all ranks."""
        size = self.weight.shape[1]
        counts = code_counts(codes, size)
        ranks.add_up([counts])
        seen = counts.sum(1, keepdim=True)
        self.counts.mul_(torch.exp(-seen / (_MEMORY * size))).add_(counts)
        self.idle.add_(seen).masked_fill_(counts > 0, 0)
        return counts

    @torch.no_grad()
    def follow(
        self, codes: Tensor, counts: Tensor, error: Tensor, gain: Tensor, ranks: Ranks
    ) -> None:
        """Choose an online k-means move that shrinks `error`, `[N, dim]`.

        A codeword counts `gain` times in the output. Gradients alone move a large codebook too
        slowly to keep up with a host's latents.
        """
        stages, size, _ = self.weight.shape
        weights = gain.square().expand(len(error), -1 if gain.ndim else 1)
        terms = torch.cat([error * gain, weights], 1)
        sums = torch.stack([cell_sums(terms, column + 1, size + 1)[1:] for column in codes.T])
        ranks.add_up([sums])
        pull, weight = sums.tensor_split([error.shape[1]], -1)
        # Every stage sees the same error, so together they must not remove it more than once.
        rate = (counts / self.counts.clamp(min=1)).clamp(max=1 / stages)
        self.pending.copy_(rate[..., None] * pull / weight.clamp(min=1e-12))

    @torch.no_grad()
    def revive(
        self,
        codes: Tensor,
        error: Tensor,
        gain: Tensor | float,
        generator: torch.Generator,
        ranks: Ranks,
    ) -> None:
        """Choose to move dead codewords beside those of badly coded vectors.

        `error`, `[N, dim]`, is what the output misses, and a codeword counts `gain` times in it.
        """
        _, size, dim = self.weight.shape
        dead = self.idle >= _PATIENCE * size
        if not dead.any():
            return
        error = error / gain
        # In many dimensions a codeword placed on a vector would win that vector and no other.
        reach = min(1, 1.5 / dim**0.5)
        for stage, column in enumerate(codes.T):
            odds = (error.square().sum(1) * (column >= 0)).cpu()
            words = dead[stage].nonzero()[: (int((odds > 0).sum()) + 1) // 2, 0]
            race = odds / torch.empty_like(odds).exponential_(generator=generator)
            donors = race.topk(len(words)).indices.to(codes.device)
            # The cap keeps one outlier from planting a codeword far outside the data.
            steps = (reach * error[donors]).renorm(2, 0, dim**0.5)
            places = self.weight[stage, column[donors]] + steps
            self.pending[stage, words] = places - self.weight[stage, words]
            self.idle[stage, words] = 0
            self.counts[stage, words] = 0
        ranks.copy_from(0, [self.pending, self.idle, self.counts])
