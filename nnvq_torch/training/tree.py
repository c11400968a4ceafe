"""`fit` for a tree quantizer: grow the tree, refine it, and give its leaves a Huffman code."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.trees.growth import Growth, SplitRule
from nnvq_torch.clustering.trees.refinement import enforce_goal
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_float, check_int
from nnvq_torch.kernels.descent import unit
from nnvq_torch.kernels.forms import small_steps
from nnvq_torch.kernels.nearest import MAX_CODEBOOK_SIZE
from nnvq_torch.layers.tree import TreeBuffers, store_tree
from nnvq_torch.metrics import CodeUsage, decibels
from nnvq_torch.search.tree import Tree
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_DEFAULT_LEAVES = 256
_REFINE_STEPS = 12
_MARGIN = 1 - 1e-4  # keeps rounding in the sums from hiding a leaf that is too coarse


def check_limits(
    max_distortion: float | None, max_leaves: int | None
) -> tuple[float | None, int | None]:
    """A tree's two limits, checked. With neither, it gets the default number of leaves."""
    if max_distortion is not None:
        max_distortion = check_float("max_distortion", max_distortion)
    elif max_leaves is None:
        max_leaves = _DEFAULT_LEAVES
    if max_leaves is not None:
        max_leaves = check_int("max_leaves", max_leaves, 1, MAX_CODEBOOK_SIZE)
    return max_distortion, max_leaves


@dataclass(frozen=True)
class TreeDesign:
    """What sets one kind of tree apart, and where its growth stops."""

    split_rule: SplitRule
    grow: Callable[[Growth, int | None], Tree]  # to at most so many leaves
    refine: Callable[[Growth, int, int], None]  # for a beam, in so many steps
    max_distortion: float | None
    max_leaves: int | None

    def fit(
        self,
        model: "Quantizer",
        data: Sequences,
        present: Tree | None,
        settings: FitSettings,
        context: FitContext,
    ) -> None:
        """Design a tree, or refine the `present` one, and store it in `model`."""
        steps = settings.steps or _REFINE_STEPS
        # A bound on distortion is a promise about every training vector, so it allows no sample.
        leaves = self.max_leaves if self.max_distortion is None else None
        x = data.design_vectors(leaves, context.seed, model.template)
        scale = unit(x)
        goal = None
        if self.max_distortion is not None:
            goal = self.max_distortion * data.dim * _MARGIN / scale**2
        progress = _Progress(context, scale)
        snapshot = context.resume()
        context.expect(2 * steps)
        with small_steps(x):
            generator = seeded_generator(context.seed)
            growth = Growth(x.div_(scale), self.split_rule, goal, generator, progress.report)
            if present is not None:
                tree = replace(present, centres=present.centres / scale)
            elif snapshot is None:
                tree = self.grow(growth, self.max_leaves)
                nodes = {name: getattr(tree, name) for name in TreeBuffers._fields[:3]}
                context.save(nodes, context.step)
            else:
                tree = Tree(
                    **{name: value.to(x.device) for name, value in snapshot.tensors.items()}
                )
            context.expect(2 * steps)
            self._finish(growth, tree, model.beam, steps, context.seed)
        tree = replace(growth.tree, centres=growth.tree.centres * scale)
        store_tree(model, TreeBuffers.of(tree, growth.cells.counts[tree.leaves]))
        progress.finish(model.usage())

    def _finish(self, growth: Growth, tree: Tree, beam: int, steps: int, seed: int) -> None:
        """Refine `tree` for its own search. This draws the same numbers in a resumed run."""
        growth.generator = seeded_generator(seed, 1)
        growth.adopt(tree, tree.descend(growth.x, beam))
        self.refine(growth, beam, steps)
        if self.max_distortion is not None:
            enforce_goal(growth, beam, self.max_leaves)


@dataclass
class _Progress:
    """Turns the events of a growth, whose vectors are divided by `scale`, into `fit`'s metrics."""

    context: FitContext
    scale: float
    variance: float | None = None
    latest: dict[str, float] = field(default_factory=dict)

    def report(self, metrics: dict[str, float]) -> None:
        if "loss" in metrics:
            if self.variance is None:
                self.variance = metrics["loss"]  # the first tree is the root alone
            snr = decibels(self.variance, metrics["loss"])
            metrics = metrics | {"loss": metrics["loss"] * self.scale**2, "train_snr_db": snr}
            self.latest = metrics
        self.context.expect(2)  # this step and the last; how many others follow is not yet known
        self.context.report(metrics)

    def finish(self, usage: CodeUsage) -> None:
        last = {"code_usage": float(usage.used), "perplexity": float(usage.perplexity)}
        self.context.report(self.latest | last, self.context.total_steps)
