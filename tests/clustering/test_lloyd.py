import pytest
import torch

from nnvq_torch import CodebookVQ, snr_db
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.annealing import anneal
from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.lloyd import lbg, lloyd


def test_lbg_reaches_the_lloyd_max_quantizer():
    codebook = lbg(torch.randn(100_000, 1), 4, seeded_generator(0), steps=50)
    expected = torch.tensor([-1.510, -0.453, 0.453, 1.510])
    torch.testing.assert_close(codebook.flatten().sort().values, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("size", [3, 5, 11])
def test_lbg_finds_planted_clusters(size, device):
    centres = 50 * torch.randn(size, 6, device=device)
    x = centres.repeat(100, 1) + torch.randn(100 * size, 6, device=device)
    assert Cells.of(x, lbg(x, size, seeded_generator(0), steps=20)).distortion < 1.05


def test_empty_cells_are_refilled():
    x = torch.randn(500, 2)
    codebook = torch.cat([torch.zeros(1, 2), torch.full((7, 2), 100.0)])
    assert Cells.of(x, lloyd(x, codebook, 10)).counts.all()


def test_annealing_leaves_a_local_minimum():
    x = torch.cartesian_prod(torch.tensor([-1.2, 1.2]), torch.tensor([-1.0, 1.0])).repeat(50, 1)
    stuck = torch.tensor([[0.0, -1.0], [0.0, 1.0]])
    assert Cells.of(x, lloyd(x, stuck, 50)).distortion == pytest.approx(0.72)
    results = [
        anneal(x, stuck, seeded_generator(seed), steps=60, temperature=1) for seed in range(8)
    ]
    distortions = [Cells.of(x, codebook).distortion for codebook in results]
    assert min(distortions) == pytest.approx(0.5) and max(distortions) < 0.7201


def test_scarce_data_does_not_fit_its_noise(monkeypatch):
    spread = torch.tensor([4.0] * 3 + [1.0] * 61)
    train, test = torch.randn(400, 64) * spread, torch.randn(4000, 64) * spread

    def test_snr():
        return snr_db(test, CodebookVQ(64, 32).fit(train)(test).quantized)

    shrunk = test_snr()
    monkeypatch.setattr("nnvq_torch.clustering.residual._SHRINK_STEPS", 0)
    assert shrunk > test_snr() + 0.1


def test_settling_does_not_scatter_the_rare_cells_of_heavy_tails():
    x = torch.randn(60_000, 8) * (0.7 * torch.randn(60_000, 1)).exp()
    quick = lbg(x, 128, seeded_generator(0), steps=1)
    converged = lloyd(x, x[:128].clone(), 40)
    assert Cells.of(x, quick).distortion < 1.03 * Cells.of(x, converged).distortion
