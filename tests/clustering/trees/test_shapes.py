import torch

from nnvq_torch.clustering.trees.shapes import _bfos, _greedy
from nnvq_torch.search.tree import Tree


def test_pruning_sees_the_good_split_behind_a_poor_one():
    parents = torch.tensor([-1, 0, 0, 1, 1, 2, 2, 3, 3, 5, 5])
    tree = Tree(torch.zeros(11, 1), parents, torch.zeros(11))
    gains = torch.full((11,), -torch.inf).double()
    gains[[0, 1, 2, 3, 5]] = torch.tensor([20, 1, 3, 9, 2.0]).double()
    assert _greedy(tree, gains, 3).nonzero().flatten().tolist() == [0, 1, 2, 5, 6, 9, 10]
    assert _bfos(tree, gains, 3).nonzero().flatten().tolist() == [0, 1, 3]
