"""What the tree quantizers share: their storage, their search and the course of `fit`."""

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from nnvq_torch._utils.seeding import generator
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.clustering.genetic import Evolution
from nnvq_torch.clustering.trees.growth import Growth
from nnvq_torch.clustering.trees.refinement import enforce_goal, refine
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.kernels.descent import unit
from nnvq_torch.kernels.nearest import MAX_CODEBOOK_SIZE
from nnvq_torch.metrics import CodeUsage, decibels, usage_of_counts
from nnvq_torch.quantizers.base import Decoded, Quantizer, Search
from nnvq_torch.search.tree import Tree
from nnvq_torch.training.context import Fitting, Snapshot
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.entropy.huffman import HuffmanCode

_DEFAULT_LEAVES = 256
_REFINE_STEPS = 12
_MARGIN = 1 - 1e-4  # keeps rounding in the sums from hiding a leaf that is too coarse
_BUFFERS = ("centres", "parents", "penalties", "leaf_counts", "code_lengths")


class TreeVQ(Quantizer):
    """Codes each vector alone, as a leaf of a tree. `codebook_size` is the number of leaves.

    `fit` grows the tree until each leaf's mean squared error on the training data is at most
    `max_distortion`, or until there are `max_leaves` leaves; 256 if neither is given. Only `fit`
    changes the tree, and `steps` is its number of refining steps.
    """

    fit_options = ("steps",)
    centres: Tensor
    parents: Tensor
    penalties: Tensor
    leaf_counts: Tensor
    code_lengths: Tensor

    def __init__(
        self, dim: int, max_distortion: float | None, max_leaves: int | None, **contract: Any
    ) -> None:
        super().__init__(dim, 1, stages=1, **contract)
        if max_distortion is not None:
            max_distortion = check_float("max_distortion", max_distortion)
        if max_leaves is not None:
            max_leaves = check_int("max_leaves", max_leaves, 1, MAX_CODEBOOK_SIZE)
        elif max_distortion is None:
            max_leaves = _DEFAULT_LEAVES
        self.max_distortion, self.max_leaves, self.codebook_size = max_distortion, max_leaves, 0
        self._frozen = False
        self._cache: tuple[Any, Tree] | None = None
        # The root alone, with no codes, stands for a tree that has not been fitted.
        self.register_buffer("centres", torch.zeros(1, self.dim))
        self.register_buffer("parents", torch.full((1,), -1))
        self.register_buffer("penalties", torch.zeros(1))
        self.register_buffer("leaf_counts", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("code_lengths", torch.zeros(0, dtype=torch.int64))

    @property
    def tree(self) -> Tree:
        """The nodes, with what the search derives from them."""
        self._check_fitted()
        if exporting() and self._cache is not None:
            return self._cache[1]
        tensors = self.centres, self.parents, self.penalties
        key = [(id(t), 0 if t.is_inference() else t._version) for t in tensors]
        if self._cache is None or self._cache[0] != key:
            self._cache = key, Tree(*tensors)
        return self._cache[1]

    @property
    def frozen(self) -> bool:
        return self._frozen

    @property
    def like(self) -> Tensor:
        return self.centres[0]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """A tree has no parameters; freezing it only makes `fit` refuse."""
        self._frozen = not requires_grad
        return self

    def first_codebook(self) -> Tensor:
        return self.centres[self.tree.leaves]

    def usage(self) -> CodeUsage:
        """Share of leaves in use, and perplexity, each `[1]`, on the training data."""
        return usage_of_counts(self.leaf_counts[None])

    def huffman_code(self) -> "HuffmanCode":
        """The code that turns this tree's codes into bits, `code_lengths` of them each."""
        from nnvq_torch.entropy.huffman import HuffmanCode

        self._check_fitted()
        return HuffmanCode(self.code_lengths.cpu().numpy())

    def prepare_export(self) -> None:
        _ = self.tree.search, self.tree.levels, self.tree.codes, self.tree.leaves

    def mean_bits(self, counts: Tensor) -> float:
        bits = (counts[0] * self.code_lengths.to(counts.device)).sum()
        return int(bits) / max(1, int(counts.sum()))

    @abstractmethod
    def _split_rule(self, work: int) -> Evolution:
        """See `SplitRule`."""

    @abstractmethod
    def _grow(self, growth: Growth) -> Tree:
        """The tree before it is refined."""

    def _search_work(self, beam: int) -> int:
        return 0  # reading the vectors takes longer than their descent

    def _refine(self, growth: Growth, steps: int) -> None:
        refine(growth, self.beam, steps, generalise=self.max_distortion is None)

    def _fit(self, data: Sequences, settings: FitSettings, fitting: Fitting) -> None:
        from nnvq_torch.entropy.huffman import code_lengths

        # The bound on distortion is a promise about every training vector.
        leaves = self.max_leaves if self.max_distortion is None else None
        x = data.design_vectors(leaves, fitting.seed, self.like)
        size = unit(x)
        goal = (self.max_distortion or 0) * self.dim * _MARGIN / size**2
        steps, snapshot = settings.steps or _REFINE_STEPS, fitting.snapshot()
        watch = _Reporter(fitting, size**2, steps, snapshot.notes["step"] if snapshot else 0)
        growth = Growth(x.div_(size), self._split_rule, goal, generator(fitting.seed), watch)
        if snapshot:
            tree = Tree(**{name: value.to(x.device) for name, value in snapshot.tensors.items()})
        else:
            tree = self._grow(growth)
            if fitting.checkpoints:
                tensors = {name: getattr(tree, name) for name in _BUFFERS[:3]}
                fitting.checkpoints.write(Snapshot(tensors, {"step": watch.step}))
        growth.source = generator(fitting.seed, 1)
        watch.expect(2 * steps + 2)
        growth.adopt(tree, tree.descend(x, self.beam))
        self._refine(growth, steps)
        if self.max_distortion is not None:
            enforce_goal(growth, self.beam, self.max_leaves)
        tree = replace(growth.tree, centres=growth.tree.centres * size)
        counts = growth.cells.counts[tree.leaves]
        lengths = counts.new_tensor(code_lengths(counts.tolist()))
        self._install(tree.centres, tree.parents, tree.penalties, counts, lengths)
        watch.finish(self.usage())

    def _check_fitted(self) -> None:
        if not self.codebook_size:
            raise InputError(f"this {type(self).__name__} has no tree yet: call fit first")

    def _install(self, *tensors: Tensor) -> None:
        for name, tensor in zip(_BUFFERS, tensors, strict=True):
            setattr(self, name, tensor)
        self.codebook_size, self._cache = len(self.code_lengths), None

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        tree = self.tree
        nodes = tree.descend(z.flatten(0, 1), search.beam)
        return tree.codes.index_select(0, nodes).reshape(*z.shape[:2], 1), state

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        nodes = self.tree.leaves[codes[..., 0].clamp(min=0)]
        return Decoded(torch.nn.functional.embedding(nodes, self.centres), state, None)

    def _learn(
        self, x: Tensor, mask: Tensor | None, finite: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes, decoded = self._quantize(x, mask, x.new_zeros((len(x), 0)), self.search_settings())
        return codes, decoded.output, x.new_zeros(())

    def decode_chunk(self, codes: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self._check_fitted()  # before `fit`, say that rather than that the codes are out of range
        return super().decode_chunk(codes, state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Check the stored tree and resize the buffers for it. This also runs when nested."""
        if all(prefix + name in state_dict for name in _BUFFERS):
            stored = [state_dict[prefix + name] for name in _BUFFERS]
            try:
                _check_stored(self.dim, *stored)
            except InputError as error:
                raise InputError(f"the stored tree is damaged: {error}") from None
            own = (getattr(self, name) for name in _BUFFERS)
            self._install(*(old.new_empty(new.shape) for old, new in zip(own, stored, strict=True)))
        elif any(prefix + name in state_dict for name in _BUFFERS):
            raise InputError(f"a stored tree must have all of {', '.join(_BUFFERS)}")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}


def _check_stored(dim: int, *tensors: Tensor) -> None:
    from nnvq_torch.entropy.huffman import check_lengths

    centres, parents, penalties, counts, lengths = tensors
    nodes, leaves = parents.numel(), lengths.numel()
    shapes = (nodes, dim), (nodes,), (nodes,), (leaves,), (leaves,)
    for name, tensor, shape in zip(_BUFFERS, tensors, shapes, strict=True):
        whole = name not in ("centres", "penalties")
        if tensor.shape != shape or not (
            tensor.dtype == torch.int64 if whole else tensor.is_floating_point()
        ):
            raise InputError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, for shape {shape}")
    tree = Tree(centres, parents, penalties)
    tree.check()
    if leaves or nodes > 1:
        if leaves != len(tree.leaves) or counts.min() < 0:
            raise InputError(f"it has {len(tree.leaves)} leaves, but {leaves} codes or a bad count")
        check_lengths(lengths.tolist())


class _Reporter:
    """Numbers the events of a design as steps. The total is a guess until the end."""

    def __init__(self, fitting: Fitting, power: float, refining: int, step: int) -> None:
        self._fitting, self._power, self.step = fitting, power, step
        self._total, self._refining = step, refining
        self._variance: float | None = None
        self._latest: dict[str, float] = {}

    def expect(self, steps: int) -> None:
        """Say how many steps are left."""
        self._total, self._refining = self.step + steps, 0

    def __call__(self, metrics: dict[str, float]) -> None:
        self.step += 1
        if "loss" in metrics:
            self._variance = metrics["loss"] if self._variance is None else self._variance
            snr = decibels(self._variance, metrics["loss"])
            metrics = metrics | {"loss": metrics["loss"] * self._power, "train_snr_db": snr}
            self._latest = metrics
        self._total = max(self._total, self.step + self._refining + 1)
        self._fitting.report(self.step, metrics | {"total_steps": self._total})

    def finish(self, usage: CodeUsage) -> None:
        """Report the last step, once the tree is in place."""
        last = {"code_usage": float(usage.used), "perplexity": float(usage.perplexity)}
        self._fitting.report(self.step + 1, self._latest | last | {"total_steps": self.step + 1})
