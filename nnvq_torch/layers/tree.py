"""How a tree quantizer stores its tree: as buffers of its own, whose sizes `fit` decides."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.tracing import exporting
from nnvq_torch.errors import InputError
from nnvq_torch.metrics import CodeUsage, usage_of_counts
from nnvq_torch.search.tree import Tree

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer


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
    """Gives a model its `TreeBuffers`, and keeps what the search derives from them."""

    _cached: tuple[object, Tree] | None = None

    def __init__(self, model: "Quantizer") -> None:
        # A root alone, with no codes, is a tree that has not been fitted.
        root = Tree.root(torch.zeros(model.dim))
        counts, lengths = (torch.zeros(0, dtype=torch.int64) for _ in range(2))
        store_tree(model, TreeBuffers(root.centres, root.parents, root.penalties, counts, lengths))
        model.register_load_state_dict_pre_hook(_resize_for_loading)

    def __getstate__(self) -> None:
        """A copy of the model has other buffers, so it starts with nothing cached."""

    def usage(self, model: "Quantizer") -> CodeUsage:
        """Of the leaves, on the training data."""
        return usage_of_counts(model.get_buffer("leaf_counts")[None])

    def tree(self, model: "Quantizer") -> Tree:
        """The model's tree, laid out again only if its buffers have changed."""
        model.check_trained()
        if exporting() and self._cached is not None:
            return self._cached[1]
        nodes = [getattr(model, name) for name in TreeBuffers._fields[:3]]
        versions = [
            (id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in nodes
        ]
        if self._cached is None or self._cached[0] != versions:
            self._cached = versions, Tree(*nodes)
        return self._cached[1]


def store_tree(model: "Quantizer", buffers: TreeBuffers) -> None:
    """Replace the model's tree."""
    for name, buffer in buffers._asdict().items():
        model.register_buffer(name, buffer)
    model.codebook_size = len(buffers.code_lengths)


def _resize_for_loading(model: "Quantizer", state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Check a stored tree, and make room for it. This also runs inside a host."""
    names = TreeBuffers._fields
    stored = {name: state[prefix + name] for name in names if prefix + name in state}
    if not stored:
        return
    if len(stored) < len(names):
        raise InputError(f"a stored tree must have all of {', '.join(names)}")
    try:
        _check_stored(TreeBuffers(**stored), model.dim)
    except InputError as error:
        raise InputError(f"the stored tree is damaged: {error}") from None
    resized = (getattr(model, name).new_empty(stored[name].shape) for name in names)
    store_tree(model, TreeBuffers(*resized))


def _check_stored(stored: TreeBuffers, dim: int) -> None:
    from nnvq_torch.entropy.huffman import check_lengths

    nodes, leaves = stored.parents.numel(), stored.code_lengths.numel()
    shapes = (nodes, dim), (nodes,), (nodes,), (leaves,), (leaves,)
    for (name, tensor), shape in zip(stored._asdict().items(), shapes, strict=True):
        is_real = name in ("centres", "penalties")
        has_type = tensor.is_floating_point() if is_real else tensor.dtype == torch.int64
        if tensor.shape != shape or not has_type:
            raise InputError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, for shape {shape}")
    tree = Tree(stored.centres, stored.parents, stored.penalties)
    tree.check()
    if leaves or nodes > 1:
        if leaves != len(tree.leaves) or stored.leaf_counts.min() < 0:
            raise InputError(f"it has {len(tree.leaves)} leaves, but {leaves} codes or a bad count")
        check_lengths(stored.code_lengths.tolist())
