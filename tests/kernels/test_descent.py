import torch
from hypothesis import strategies as st

from nnvq_torch.kernels.descent import descend, unit
from nnvq_torch.search.tree import Tree
from tests.kernels.forms import for_each_form, in_form, in_torch


def plain_descent(tree, x, beam):
    scores = (x - tree.centres).double().div(unit(tree.centres)).square().sum(1) + tree.penalties
    paths, leaves = [0], [] if tree.child_counts[0] else [0]
    while paths:
        children = [node for node, parent in enumerate(tree.parents.tolist()) if parent in paths]
        kept = sorted(children, key=lambda node: scores[node])[:beam]
        paths = [node for node in kept if tree.child_counts[node]]
        leaves += [node for node in kept if not tree.child_counts[node]]
    return min(leaves, key=lambda node: scores[node])


@for_each_form(
    st.lists(st.integers(1, 32), max_size=8),
    st.integers(2, 11),
    st.integers(1, 5),
    st.sampled_from([(0, 1), (1000, 1), (0, 1e-25), (0, 1e25)]),
)
def test_every_form_equals_a_plain_search(form, families, dim, beam, place):
    def points(count):
        return (torch.randn(count, dim) + place[0]) * place[1]

    tree = Tree.root(points(1)[0])
    for size in families:
        parent = tree.leaves[torch.randint(len(tree.leaves), ())]
        tree = tree.with_children(parent.repeat(size), points(size))
    tree = Tree(tree.centres, tree.parents, 0.01 * torch.randn(len(tree)))
    x, levels = points(12), len(tree.levels)
    expected = [plain_descent(tree, vector, beam) for vector in x]
    assert in_torch(tree.descend, x, beam).tolist() == expected
    assert in_form(form, descend, x, None, *tree.search.layout, beam, levels).tolist() == expected
    start = torch.randint(len(tree), (12,))
    arguments = x, start, *tree.search.layout, beam, levels
    assert torch.equal(in_form(form, descend, *arguments), in_torch(descend, *arguments))
