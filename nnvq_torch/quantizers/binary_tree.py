"""The binary trees that Tseng and Yang compare theirs with."""

import functools

import torch
from torch import Tensor

from nnvq_torch.clustering.genetic import Evolution, distortion_fitness
from nnvq_torch.clustering.trees.refinement import refine
from nnvq_torch.clustering.trees.shapes import grow_binary
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.layers.frames import Decoded
from nnvq_torch.layers.tree import TreeStore
from nnvq_torch.metrics import CodeUsage
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Quantizer
from nnvq_torch.search.settings import Search
from nnvq_torch.search.tree import Tree
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.settings import FitSettings
from nnvq_torch.training.tree import TreeDesign, check_limits

_BEST_OF_EIGHT = Evolution(distortion_fitness, population=8, generations=0, lloyd_steps=4)


class BinaryTreeVQ(Quantizer):
    """A binary tree, grown by always taking the split that removes the most distortion.

    Args:
        dim: The length of a vector.
        max_distortion: See `GeneticTreeVQ`.
        max_leaves: See `GeneticTreeVQ`.
        prune: Whether to grow three times `max_leaves`, and prune back by the BFOS algorithm.
        beam: The paths that the search keeps at each level.
        commitment: See `Quantizer`.
        rate_penalty: See `Quantizer`.

    Example:
        >>> BinaryTreeVQ(8, max_leaves=20, prune=True).fit(torch.randn(500, 8)).codebook_size
        20
    """

    decoding_arguments = ()
    fit_options = ("steps",)

    def __init__(
        self,
        dim: int,
        *,
        max_distortion: float | None = None,
        max_leaves: int | None = None,
        prune: bool = False,
        beam: int = 1,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        super().__init__(dim, 1, beam=beam, commitment=commitment, rate_penalty=rate_penalty)
        self.max_distortion, self.max_leaves = check_limits(max_distortion, max_leaves)
        self.prune = bool(prune)
        self._store = TreeStore(self)

    @property
    def tree(self) -> Tree:
        """The nodes and their search."""
        return self._store.tree(self)

    @property
    def codebooks(self) -> Tensor:
        """A copy of the leaves, `[1, codebook_size, dim]`, in the order of their codes."""
        return self.framing.to_file_units(self.tree.codebook)[None]

    @property
    def input_mean(self) -> Tensor:
        return self.get_buffer("centres")[0]

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self._store.reset(self, self.template)

    def usage(self) -> CodeUsage:
        return self._store.usage(self)

    def _fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        grow = functools.partial(grow_binary, prune=self.prune)
        limits = self.max_distortion, self.max_leaves
        design = TreeDesign(lambda _: _BEST_OF_EIGHT, grow, refine, *limits)
        design.fit(self, data, self.tree if context.warm_start else None, settings, context)

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        return self.tree.encode(z, search.beam), state

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        return Decoded(self.tree.decode(codes), state)
