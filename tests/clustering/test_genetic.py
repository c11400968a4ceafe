import pytest
import torch

from nnvq_torch import genetic_clusters
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.genetic import (
    Clusterings,
    Evolution,
    PaperFitness,
    distortion_fitness,
    to_sets,
)


def one_set(x, limit):
    return to_sets(x[None], torch.ones(1, len(x), dtype=torch.bool), torch.tensor([limit]))[0]


@pytest.mark.parametrize(("clusters", "dim"), [(2, 2), (5, 2), (7, 30), (12, 8)])
def test_it_finds_planted_clusters_and_their_number(clusters, dim, device):
    centres = 10 * torch.randn(clusters, dim)
    if dim == 2:
        centres = torch.tensor([[0.0, 0], [9, 0], [0, 14], [20, 20], [-12, 5]])[:clusters]
    truth = torch.arange(clusters).repeat_interleave(40 + 10 * torch.arange(clusters))
    x = (1000 + centres[truth] + torch.randn(len(truth), dim)).to(device)
    centroids, labels = genetic_clusters(x)
    assert len(centroids) == clusters == len(set(zip(truth.tolist(), labels.tolist(), strict=True)))
    torch.testing.assert_close(centroids[0], x[labels == 0].mean(0))


def test_the_paper_fitness_by_hand():
    x = torch.tensor([[-7.0], [-1], [1], [7]])  # its spread is 5

    def fitness(*clusters):
        members = torch.tensor(clusters, dtype=torch.float32)
        centres = members @ x / 5 / members.sum(1, keepdim=True)
        found = Clusterings(*(part[None, None] for part in (centres, members, members.sum(1))))
        return 4 * float(PaperFitness(2)(one_set(x, 2), found))

    score2 = (2 * (11 + 5 + 5 + 11) - 4 * 3) / 5
    assert fitness([1, 1, 0, 0], [0, 0, 1, 1]) == pytest.approx(4 + score2 + 4, 1e-4)
    assert fitness([1, 0, 1, 0], [0, 1, 0, 1]) == 2
    assert fitness([1, 1, 1, 1]) == 0


def test_the_best_fitness_rises_and_never_falls():
    best = []
    evolution = Evolution(distortion_fitness, population=15, generations=25, lloyd_steps=1)
    evolution.run(one_set(torch.randn(300, 3), 12), seeded_generator(0), best.append)
    assert torch.tensor(best).diff().min() > -1e-4 and best[-1] > best[0] + 0.1


def test_degenerate_and_bad_input():
    assert genetic_clusters(torch.ones(9, 2))[0].tolist() == [[1, 1]]
    assert genetic_clusters(torch.ones(1, 2))[1].tolist() == [0]
    assert len(genetic_clusters(torch.randn(30, 2), max_clusters=1)[0]) == 1
    with pytest.raises(ValueError, match="NaN"):
        genetic_clusters(torch.full((9, 2), torch.nan))
