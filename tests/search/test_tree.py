import torch

from nnvq_torch import BinaryTreeVQ, GeneticTreeVQ
from tests.support import signal


def test_a_wide_beam_is_a_full_search():
    model, x = BinaryTreeVQ(4, max_leaves=50).fit(signal(1, 900)), signal(1, 200, seed=1)[0]
    full = torch.cdist(x, model.tree.codebook).argmin(1)
    assert torch.equal(model.encode(x, beam=50)[:, 0], full)
    assert not torch.equal(model.encode(x)[:, 0], full)


def test_a_path_leads_from_the_root_to_the_leaf():
    model = GeneticTreeVQ(4, max_leaves=300).fit(signal(1, 3000))
    codes = torch.arange(-1, 300)[:, None]
    absent, *paths = model.paths(codes).tolist()
    assert set(absent) == {-1}
    for codeword, path in zip(model.codebooks[0], paths, strict=True):
        nodes = [node for node in path if node >= 0]
        assert model.tree.parents[nodes].tolist() == [-1, *nodes[:-1]]
        assert torch.equal(model.tree.centres[nodes[-1]], codeword)
