"""The general tree of Tseng and Yang."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from nnvq_torch._utils.arguments import constructor_arguments
from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.genetic import Evolution, PaperFitness, distortion_fitness
from nnvq_torch.clustering.trees.growth import Growth
from nnvq_torch.clustering.trees.index import tree_over
from nnvq_torch.clustering.trees.refinement import refine, trade_for_bits
from nnvq_torch.clustering.trees.shapes import grow_general
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.layers.frames import Decoded
from nnvq_torch.layers.tree import TreeBuffers, TreeStore, store_tree
from nnvq_torch.metrics import CodeUsage
from nnvq_torch.quantizers import index
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Quantizer
from nnvq_torch.quantizers.inputs import as_codebooks
from nnvq_torch.search.settings import Search
from nnvq_torch.search.tree import Tree
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.settings import FitSettings
from nnvq_torch.training.tree import TreeDesign, check_limits

_WORK_BUDGET = 10**9  # distance terms that the genetic search may spend on one level
_LLOYD_STEPS = 3  # that turn a string's seeds into clusters
_BIT_ALLOWANCE = 0.025  # extra distortion spent on a shorter Huffman code
_BEAM, _WIDE_BEAM, _WIDE_DIM = 2, 5, 128  # in many dimensions, a near leaf hides under a far node
_INDEX_BEAM = 7  # finds the nearest of 4,096 log-mel codewords for 19 vectors in 20


class GeneticTreeVQ(Quantizer):
    """Codes each vector alone, as a leaf of a tree whose nodes have up to 32 children.

    `fit` finds each node's children by genetic clustering, until it reaches either limit; with
    neither, it stops at 256 leaves. `codebook_size` is the number of leaves. Only `fit` changes the
    tree, so it stays fixed inside a host.

    Args:
        dim: The length of a vector.
        max_distortion: The mean squared error that each leaf may have on the training data.
        max_leaves: The most leaves.
        beam: The paths that the search keeps at each level. None is 2, or 5 from 128 dimensions.
        fitness: "distortion" weighs the gain in dB against bits and search cost. "paper" is
            SCORE1 + SCORE2, and leaves the tree unrefined. "none" makes plain k-means splits.
        weight: Of the paper's fitness; a larger one favours fewer children.
        charge_for_bits: Whether the search also charges each leaf for the bits of its code. That
            gives a shorter Huffman code for up to 2.5% more error, but not the nearest leaf.
        commitment: See `Quantizer`.
        rate_penalty: See `Quantizer`.

    Example:
        >>> x = torch.randn(2000, 1, 8)
        >>> tree = GeneticTreeVQ(8, max_leaves=100).fit(x)
        >>> tree.codebook_size, tree.encode(x).shape
        (100, torch.Size([2000, 1, 1]))
    """

    decoding_arguments = ()
    fit_options = ("steps",)

    def __init__(
        self,
        dim: int,
        *,
        max_distortion: float | None = None,
        max_leaves: int | None = None,
        beam: int | None = None,
        fitness: Literal["distortion", "paper", "none"] = "distortion",
        weight: float = 1.0,
        charge_for_bits: bool = False,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        if beam is None:
            beam = _WIDE_BEAM if check_int("dim", dim) >= _WIDE_DIM else _BEAM
        super().__init__(dim, 1, beam=beam, commitment=commitment, rate_penalty=rate_penalty)
        self.max_distortion, self.max_leaves = check_limits(max_distortion, max_leaves)
        if fitness not in ("distortion", "paper", "none"):
            raise InputError(f"fitness must be distortion, paper or none, got {fitness!r}")
        if charge_for_bits and (max_distortion is not None or fitness == "paper"):
            raise InputError("charge_for_bits goes with neither max_distortion nor fitness=paper")
        self.fitness, self.charge_for_bits = fitness, bool(charge_for_bits)
        # Not `weight`: hosts take an attribute of that name for a tensor to initialize.
        self.fitness_weight = check_float("weight", weight)
        self._store = TreeStore(self)

    @classmethod
    def from_codebook(cls, codebook: Any, *, beam: int = _INDEX_BEAM, seed: int = 0) -> Self:
        """A search tree over given codewords, which stay as they are. Codes are their row numbers.

        Args:
            codebook: `[size, dim]`, as a tensor or an array.
            beam: The paths that the search keeps; more find the nearest codeword more often.
            seed: Decides how the codewords are clustered.

        Returns:
            The tree, on the codebook's device and in eval mode.

        Example:
            >>> codebook = torch.randn(500, 4)
            >>> GeneticTreeVQ.from_codebook(codebook).encode(codebook[[7, 42]]).flatten()
            tensor([ 7, 42])
        """
        words = as_codebooks("codebook", codebook, staged=False)[0]
        model = cls(words.shape[1], max_leaves=len(words), beam=beam).to(words)
        with full_precision(words.device):
            tree = tree_over(words, seeded_generator(check_int("seed", seed, 0)))
        store_tree(model, TreeBuffers.of(tree, torch.ones_like(tree.leaves)))
        return model.eval()

    def paths(self, codes: Tensor) -> Tensor:
        """The way from the root to each code's leaf. Codes that share a node are alike.

        Args:
            codes: `[..., T, 1]`.

        Returns:
            `[..., T, 1 + depth]`: node numbers from the root, 0, on, and -1 after the leaf. Row n
            of `tree.centres` is node n's centre.
        """
        return index.paths(self, self.tree, codes)

    def nearest_leaves(self, x: Tensor, k: int, beam: int | None = None) -> tuple[Tensor, Tensor]:
        """Search for several leaves, with no charge for bits.

        Args:
            x: `[..., T, dim]`.
            k: How many.
            beam: The paths to keep; by default twice `k`, and at least 8. At `codebook_size` the
                search is exact.

        Returns:
            Their squared distances and their codes, each `[..., T, k]`, nearest first.
        """
        return index.nearest_leaves(self, self.tree, x, k, beam)

    def arguments(self) -> dict[str, Any]:
        return constructor_arguments(self, weight=self.fitness_weight)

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
        limits = self.max_distortion, self.max_leaves
        design = TreeDesign(self._evolution, grow_general, self._refine, *limits)
        design.fit(self, data, self.tree if context.warm_start else None, settings, context)

    def _evolution(self, work: int) -> Evolution:
        """The search for a level's children, where one Lloyd step of one string costs `work`."""
        if self.fitness == "none":
            return Evolution(distortion_fitness, 1, generations=0, lloyd_steps=_LLOYD_STEPS)
        strings = _WORK_BUDGET // (_LLOYD_STEPS * work)  # the top levels are cheap, and matter most
        population = min(max(round(strings**0.5), 4), 24)
        generations = min(max(strings // population - 1, 1), 12)
        if self.fitness == "paper":  # SCORE2 counts only once the clusters have settled
            return Evolution(PaperFitness(self.fitness_weight), max(population, 12), generations, 8)
        return Evolution(distortion_fitness, population, generations, _LLOYD_STEPS)

    def _refine(self, growth: Growth, beam: int, steps: int) -> None:
        if self.fitness == "paper":
            return
        refine(growth, beam, steps)
        if self.charge_for_bits:
            allowance = _BIT_ALLOWANCE * min(1, len(growth.tree.leaves) / 256) ** 0.35
            trade_for_bits(growth, beam, steps, allowance)

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        return self.tree.encode(z, search.beam), state

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        return Decoded(self.tree.decode(codes), state)
