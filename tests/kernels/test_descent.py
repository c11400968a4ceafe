import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.kernels.descent import unit
from nnvq_torch.trees.tree import Tree


def plain_descent(tree, x, beam):
    scores = (x - tree.centres).double().div(unit(tree.centres)).square().sum(1) + tree.penalties
    paths, leaves = [0], [] if tree.child_counts[0] else [0]
    while paths:
        children = [node for node, parent in enumerate(tree.parents.tolist()) if parent in paths]
        kept = sorted(children, key=lambda node: scores[node])[:beam]
        paths = [node for node in kept if tree.child_counts[node]]
        leaves += [node for node in kept if not tree.child_counts[node]]
    return min(leaves, key=lambda node: scores[node])


@given(
    families=st.lists(st.integers(1, 32), max_size=8),
    dim=st.integers(2, 11),
    beam=st.integers(1, 5),
    place=st.sampled_from([(0, 1), (1000, 1), (0, 1e-25), (0, 1e25)]),
    seed=st.integers(0, 1000),
)
def test_both_forms_equal_a_plain_search(families, dim, beam, place, seed):
    torch.manual_seed(seed)

    def points(count):
        return (torch.randn(count, dim) + place[0]) * place[1]

    tree = Tree.root(points(1)[0])
    for size in families:
        parent = tree.leaves[torch.randint(len(tree.leaves), ())]
        tree = tree.with_children(parent.repeat(size), points(size))
    tree = Tree(tree.centres, tree.parents, 0.01 * torch.randn(len(tree)))
    x, start = points(12), torch.zeros(12, dtype=torch.int64)
    expected = [plain_descent(tree, vector, beam) for vector in x]
    assert tree.descend(x, beam).tolist() == expected
    assert tree.search.in_torch(x, beam, len(tree.levels), start).tolist() == expected
