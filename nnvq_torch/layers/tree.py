"""How a tree quantizer stores its tree: as buffers of its own, whose sizes `fit` decides."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.meta import SizedByLoader, if_meta
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.nearest import search_dtype
from nnvq_torch.metrics import CodeUsage, usage_of_counts
from nnvq_torch.search.tree import Tree

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_WHOLE = ("parents", "leaf_counts", "code_lengths")


class TreeBuffers(NamedTuple):
    """The buffers, under their stored names. The first three are a `Tree`."""

    centres: Tensor  # [nodes, dim]
    parents: Tensor  # [nodes]
    penalties: Tensor  # [nodes]
    leaf_counts: Tensor  # [leaves], of the training vectors
    code_lengths: Tensor  # [leaves], in bits

    @staticmethod
    def of(tree: Tree, leaf_counts: Tensor) -> "TreeBuffers":
        """A tree, with the Huffman code for these counts."""
        from nnvq_torch.entropy.huffman import code_lengths

        lengths = leaf_counts.new_tensor(code_lengths(leaf_counts.tolist()))
        return TreeBuffers(tree.centres, tree.parents, tree.penalties, leaf_counts, lengths)


class TreeStore:
    """Gives a model its `TreeBuffers`, and keeps what the search derives from them.

    The model holds the whole numbers as floats, and its state dict has them as integers. Averaging
    a model's buffers, as `AveragedModel` can, would otherwise cut some of them down by one.
    """

    _cached: tuple[object, Tree] | None = None

    def __init__(self, model: "Quantizer") -> None:
        self.reset(model, torch.zeros(model.dim, dtype=search_dtype(torch.get_default_dtype())))
        model.register_state_dict_post_hook(_store_integers)
        model.register_load_state_dict_pre_hook(_resize_for_loading)

    def __getstate__(self) -> None:
        """A copy of the model has other buffers, so it starts with nothing cached."""

    def reset(self, model: "Quantizer", like: Tensor) -> None:
        """Store a root alone, with no codes: a tree that has not been fitted."""
        root = Tree.root(like.new_zeros(model.dim))
        buffers = TreeBuffers(root.centres, root.parents, root.penalties, *like.new_zeros(2, 0))
        store_tree(model, buffers)
        for name in TreeBuffers._fields:
            model.register_buffer(name, if_meta(SizedByLoader, getattr(model, name)))

    def usage(self, model: "Quantizer") -> CodeUsage:
        """Of the leaves, on the training data."""
        return usage_of_counts(model.get_buffer("leaf_counts")[None].round().float())

    def tree(self, model: "Quantizer") -> Tree:
        """The model's tree, checked and laid out again only if its buffers have changed."""
        model.check_trained()
        if exporting() and self._cached is not None:
            return self._cached[1]
        buffers = {name: model._buffers[name] for name in TreeBuffers._fields}
        versions = [(id(buffer), _version(buffer)) for buffer in buffers.values()]
        if self._cached is None or self._cached[0] != versions:
            _store_integers(model, buffers, "")
            self._cached = versions, _checked_tree(buffers, model.dim)
        return self._cached[1]


def store_tree(model: "Quantizer", buffers: TreeBuffers) -> None:
    """Replace the model's tree."""
    for name, buffer in buffers._asdict().items():
        model.register_buffer(name, buffer.double() if name in _WHOLE else buffer)


def _version(buffer: Any) -> int:
    return 0 if buffer.is_inference() else buffer._version


def _store_integers(model: "Quantizer", state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _WHOLE:
        state[prefix + name] = state[prefix + name].round().long()


def _resize_for_loading(model: "Quantizer", state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Check a stored tree, and make room for it. This also runs inside a host."""
    names = TreeBuffers._fields
    stored = {name: state[prefix + name] for name in names if prefix + name in state}
    if not stored:
        return
    if len(stored) < len(names):
        raise InputError(f"a stored tree must have all of {', '.join(names)}")
    _checked_tree(stored, model.dim)
    resized = (getattr(model, name).new_empty(stored[name].shape) for name in names)
    store_tree(model, TreeBuffers(*resized))
    state.update({prefix + name: stored[name].double() for name in _WHOLE})


def _checked_tree(stored: dict[str, Any], dim: int) -> Tree:
    """The kernels trust a tree, so every one that they get passes through here."""
    buffers = TreeBuffers(**stored)
    tree = Tree(buffers.centres, buffers.parents, buffers.penalties)
    try:
        _check(buffers, tree, dim)
    except InputError as error:
        raise InputError(f"the stored tree is damaged: {error}") from None
    return tree


def _check(stored: TreeBuffers, tree: Tree, dim: int) -> None:
    from nnvq_torch.entropy.huffman import check_lengths

    nodes, leaves = stored.parents.numel(), stored.code_lengths.numel()
    shapes = (nodes, dim), (nodes,), (nodes,), (leaves,), (leaves,)
    for (name, tensor), shape in zip(stored._asdict().items(), shapes, strict=True):
        has_type = tensor.dtype == torch.int64 if name in _WHOLE else tensor.is_floating_point()
        if tensor.shape != shape or not has_type:
            raise InputError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, for shape {shape}")
    if leaves or nodes > 1:  # otherwise it has not been fitted
        tree.check()
        if leaves != len(tree.leaves) or stored.leaf_counts.min() < 0:
            raise InputError(f"it has {len(tree.leaves)} leaves, but {leaves} codes or a bad count")
        check_lengths(stored.code_lengths.tolist())
