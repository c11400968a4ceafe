"""The general tree of Tseng and Yang, and the binary trees that they compare it with."""

from typing import Any, Literal

from nnvq_torch.clustering.genetic import Evolution, PaperFitness, distortion_fitness
from nnvq_torch.clustering.trees.growth import Growth
from nnvq_torch.clustering.trees.refinement import trade_for_bits
from nnvq_torch.clustering.trees.shapes import grow_binary, grow_general
from nnvq_torch.errors import InputError, check_float
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY
from nnvq_torch.search.tree import Tree
from nnvq_torch.training.tree import TreeVQ

_WORK_BUDGET = 10**9  # distance terms that the genetic search may spend on one level
_BIT_ALLOWANCE = 0.025  # extra distortion spent on a shorter Huffman code
_LARGE_TREE = 1024


class GeneticTreeVQ(TreeVQ):
    """A tree whose nodes have up to 32 children, found by genetic clustering. See `TreeVQ`.

    `fitness` is "distortion", which weighs the gain in dB against bits and search cost; "paper",
    which is SCORE1 + SCORE2 with `weight` and leaves the tree unrefined; or "none", for plain
    k-means splits. `beam` is how many paths the search keeps.
    """

    def __init__(
        self,
        dim: int,
        *,
        max_distortion: float | None = None,
        max_leaves: int | None = None,
        beam: int = 2,
        fitness: Literal["distortion", "paper", "none"] = "distortion",
        weight: float = 1.0,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        pulls = {"commitment": commitment, "rate_penalty": rate_penalty}
        super().__init__(dim, max_distortion, max_leaves, beam=beam, **pulls)
        if fitness not in ("distortion", "paper", "none"):
            raise InputError(f"fitness must be distortion, paper or none, got {fitness!r}")
        self.fitness, self.weight = fitness, check_float("weight", weight)

    def arguments(self) -> dict[str, Any]:
        return self._attributes("dim max_distortion max_leaves beam fitness weight")

    def _split_rule(self, work: int) -> Evolution:
        if self.fitness == "none":
            return Evolution(distortion_fitness, population=1, generations=0, lloyd_steps=3)
        strings = _WORK_BUDGET // (3 * work)  # the top levels are cheap, and matter most
        population = min(max(round(strings**0.5), 4), 24)
        generations = min(max(strings // population - 1, 1), 12)
        if self.fitness == "paper":  # SCORE2 counts only once the clusters have settled
            return Evolution(PaperFitness(self.weight), max(population, 12), generations, 8)
        return Evolution(distortion_fitness, population, generations, lloyd_steps=3)

    def _grow(self, growth: Growth) -> Tree:
        grow_general(growth, self.max_leaves)
        return growth.tree

    def _refine(self, growth: Growth, steps: int) -> None:
        if self.fitness == "paper":
            return
        super()._refine(growth, steps)
        leaves = len(growth.tree.leaves)
        # A large tree is there to stand in for a full search, so it gives up nothing for bits.
        if self.max_distortion is None and leaves <= _LARGE_TREE:
            allowance = _BIT_ALLOWANCE * min(1, leaves / 256) ** 0.35
            trade_for_bits(growth, self.beam, steps, allowance)


class BinaryTreeVQ(TreeVQ):
    """A binary tree, grown by always taking the split that removes the most distortion.

    With `prune=True` it is grown to three times `max_leaves`, and pruned back by the BFOS
    algorithm. See `TreeVQ`.
    """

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
        pulls = {"commitment": commitment, "rate_penalty": rate_penalty}
        super().__init__(dim, max_distortion, max_leaves, beam=beam, **pulls)
        self.prune = bool(prune)

    def arguments(self) -> dict[str, Any]:
        return self._attributes("dim max_distortion max_leaves prune beam")

    def _split_rule(self, work: int) -> Evolution:
        return Evolution(distortion_fitness, population=8, generations=0, lloyd_steps=4)

    def _grow(self, growth: Growth) -> Tree:
        return grow_binary(growth, self.max_leaves, self.prune)
