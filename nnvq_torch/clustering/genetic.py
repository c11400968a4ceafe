"""The genetic clustering of Tseng and Yang, on many sets of vectors at once.

A string has one bit for each of a pool of candidate vectors, and its set bits seed the clusters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.lloyd import lloyd
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_float, check_int
from nnvq_torch.kernels.nearest import nearest, search_dtype

_CROSSOVER, _MUTATION = 0.8, 0.05
_DB_PER_BIT, _DB_PER_CHILD = 0.1, 0.002  # what `distortion_fitness` charges
_TIE_BREAK = 1e-5  # lets one of two equal seeds take the vectors


class Sets(NamedTuple):
    """Sets of vectors to cluster, each with mean zero and a mean squared norm of one."""

    vectors: Tensor  # [sets, size, dim]
    present: Tensor  # [sets, size]
    limits: Tensor  # [sets], the most clusters allowed
    goals: Tensor  # [sets], a distortion below which there is nothing to gain


class Clusterings(NamedTuple):
    """What each string makes of its set."""

    centres: Tensor  # [sets, strings, clusters, dim]
    members: Tensor  # [sets, strings, clusters, size], 1 where a vector is in a cluster
    counts: Tensor  # [sets, strings, clusters]


Fitness = Callable[[Sets, Clusterings], Tensor]  # gives [sets, strings]


def distortion_fitness(sets: Sets, found: Clusterings) -> Tensor:
    """The gain in dB, less a price for each bit and for each distance to compute."""
    shares = found.counts / sets.present.sum(1)[:, None, None]
    distortion = 1 - (shares * found.centres.square().sum(-1)).sum(-1)
    gain = -10 * distortion.clamp(min=1e-6).maximum(sets.goals[:, None]).log10()
    bits = -(shares * shares.clamp(min=1e-12).log2()).sum(-1)
    children = (shares > 0).sum(-1)
    return torch.where(children > 1, gain - _DB_PER_BIT * bits - _DB_PER_CHILD * children, -1)


@dataclass(frozen=True)
class PaperFitness:
    """SCORE1 + SCORE2. A larger `weight` favours fewer, looser clusters."""

    weight: float

    def __call__(self, sets: Sets, found: Clusterings) -> Tensor:
        squares = _scores(sets, found.centres, found.counts > 0)
        distances = (squares + sets.vectors.square().sum(-1)[:, None, None]).clamp_(min=0).sqrt_()
        own = found.members > 0
        intra = torch.where(own, distances, 0).amax(2)
        inter = distances.masked_fill_(own, torch.inf).amin(2)
        present, size = sets.present[:, None], sets.present.sum(1, keepdim=True)
        score1 = ((intra <= inter) & present).sum(-1)
        score2 = torch.where(present, self.weight * inter - intra, 0).sum(-1)
        # In these units the intra distances add up to `size` at most. Adding that keeps a settled
        # clustering above every unsettled one. One cluster has no inter distance, and scores zero.
        fitness = score1 + torch.where(score1 == size, score2 + size, 0)
        return torch.where((found.counts > 0).sum(-1) > 1, fitness, 0) / size


class Evolution(NamedTuple):
    """A genetic search. With one string and no generations, it is k-means++."""

    fitness: Fitness
    population: int
    generations: int
    lloyd_steps: int

    def run(
        self, sets: Sets, generator: torch.Generator, watch: Callable[[float], None] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The fittest centres, `[sets, clusters, dim]`, and which of them are in use.

        `watch` gets each generation's best fitness, averaged over the sets.
        """
        dice = _Dice(generator, sets.vectors.device)
        pool = _candidates(sets, 2 * int(sets.limits.max()) + 4, dice)
        strings = _first_strings(sets.limits, self.population, pool.shape[1], dice)
        each = torch.arange(len(pool), device=pool.device)
        for generation in range(self.generations + 1):
            strings, seeds, used = _seeds(strings, sets.limits, dice)
            found = _cluster(sets, pool[each[:, None, None], seeds], used, self.lloyd_steps)
            fitness = self.fitness(sets, found)
            best, winner = fitness.max(1)
            if watch:
                watch(float(best.mean()))
            if generation < self.generations:
                elite = strings[each, winner]
                strings = _vary(strings[each[:, None], _roulette(fitness, dice)], dice)
                strings[:, 0] = elite
        return found.centres[each, winner], found.counts[each, winner] > 0


def to_sets(
    vectors: Tensor, present: Tensor, limits: Tensor, goal: float = 0.0
) -> tuple[Sets, Callable[[Tensor], Tensor]]:
    """Normalise `[sets, size, dim]` vectors. Also returns the function that maps centres back.

    `goal` is a mean squared norm of the error.
    """
    weights = (present.to(vectors.dtype) / present.sum(1, keepdim=True))[..., None]
    mean = vectors[:, :1] + ((vectors - vectors[:, :1]) * weights).sum(1, keepdim=True)
    offsets = (vectors - mean) * present[..., None]
    peak = offsets.abs().amax((1, 2), keepdim=True).clamp(min=1e-36)  # squares could overflow
    offsets /= peak
    std = (offsets.square() * weights).sum((1, 2), keepdim=True).sqrt().clamp(min=1e-6)
    size = peak * std
    sets = Sets(
        offsets / std, present, limits, (goal**0.5 / size.flatten()).square().clamp(max=0.9)
    )
    return sets, lambda centres: mean + size * centres


@torch.no_grad()
def genetic_clusters(
    x: Any, *, max_clusters: int = 16, seed: int = 0, weight: float = 0.2, generations: int = 30
) -> tuple[Tensor, Tensor]:
    """Cluster `[N, dim]` vectors by the paper's fitness, which chooses how many clusters there are.

    There are at least two, unless the vectors are all the same or `max_clusters` is 1.

    Args:
        x: A tensor or array, `[N, dim]`.
        max_clusters: At most 256.
        seed: Decides every random choice.
        weight: A larger one favours fewer clusters.
        generations: Of the genetic search.

    Returns:
        The centroids, `[clusters, dim]`, and each vector's cluster, `[N]`.

    Example:
        >>> blobs = torch.eye(3).repeat(50, 1) + 0.02 * torch.randn(150, 3)
        >>> centroids, labels = genetic_clusters(blobs)
        >>> len(centroids)
        3
    """
    x = torch.as_tensor(x)
    check_int("the number of dimensions of x", x.ndim, 2, 2)
    Sequences.of(x, check_int("dim", x.shape[1]))
    limit = check_int("max_clusters", max_clusters, 1, 256)
    fitness = PaperFitness(check_float("weight", weight))
    evolution = Evolution(fitness, 32, check_int("generations", generations, 0), lloyd_steps=8)
    generator, x = seeded_generator(check_int("seed", seed, 0)), x.to(search_dtype(x.dtype))
    order = torch.randperm(len(x), generator=generator, device="cpu")
    sample = x[order[: max(512, 16 * limit)].to(x.device)][None]
    present = sample.new_ones(sample.shape[:2], dtype=torch.bool)
    sets, denormalize = to_sets(sample, present, present.new_full((1,), limit, dtype=torch.int64))
    with torch.autocast(x.device.type, enabled=False):
        centres, used = evolution.run(sets, generator)
        centroids = lloyd(x, denormalize(centres)[used], 50)
    found, labels = nearest(x, centroids).unique(return_inverse=True)
    return centroids[found], labels


class _Dice(NamedTuple):
    """Draws on the CPU, so that a seed means the same on every device."""

    generator: torch.Generator
    device: torch.device

    def __call__(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device="cpu").to(self.device)


def _draw(odds: Tensor, chances: Tensor) -> Tensor:
    """Indices into each row of `odds`, in proportion to them, from uniform `chances`."""
    ends = odds.cumsum(1)
    places = torch.searchsorted(ends, chances.to(ends.dtype) * ends[:, -1:], right=True)
    return places % odds.shape[1]


def _candidates(sets: Sets, count: int, dice: _Dice) -> Tensor:
    """`[sets, count, dim]` vectors, each likely to be far from those before it."""
    vectors, each = sets.vectors, torch.arange(len(sets.vectors), device=sets.vectors.device)
    norms, pool = vectors.square().sum(-1), []
    odds = sets.present.to(vectors.dtype)
    for index in range(count):
        chosen = _draw(odds, dice(len(vectors), 1))[:, 0]
        pool.append(vectors[each, chosen])
        products = (pool[-1][:, None] @ vectors.mT)[:, 0]
        distances = (norms + norms[each, chosen, None] - 2 * products).clamp_(min=0) * sets.present
        odds = torch.minimum(odds, distances) if index else distances
    return torch.stack(pool, 1)


def _first_strings(limits: Tensor, population: int, length: int, dice: _Dice) -> Tensor:
    """Half are the pool's first candidates, from all that are allowed down; half are at random."""
    half = (population + 1) // 2
    shares = 1 - torch.arange(half, device=limits.device) / half
    leading = torch.arange(length, device=limits.device) < (limits[:, None] * shares)[..., None]
    scattered = dice(len(limits), population - half, length) < limits[:, None, None] / length
    return torch.cat([leading, scattered], 1)


def _seeds(strings: Tensor, limits: Tensor, dice: _Dice) -> tuple[Tensor, Tensor, Tensor]:
    """The strings brought to between two bits and the limit, their seeds, and which are set."""
    counts = strings.sum(-1, keepdim=True).clamp(min=2).minimum(limits[:, None, None])
    seeds = (strings + dice(*strings.shape) / 2).topk(int(limits.max())).indices
    used = torch.arange(seeds.shape[-1], device=seeds.device) < counts
    return torch.zeros_like(strings).scatter_(-1, seeds, used), seeds, used


def _scores(sets: Sets, centres: Tensor, used: Tensor) -> Tensor:
    """Squared distances less each vector's squared norm, `[sets, strings, clusters, size]`."""
    order = _TIE_BREAK * torch.arange(used.shape[-1], device=used.device)
    norms = (centres.square().sum(-1) + order).masked_fill_(~used, torch.inf)
    scores = torch.baddbmm(
        norms.flatten(1)[..., None], centres.flatten(1, 2), sets.vectors.mT, alpha=-2
    )
    return scores.unflatten(1, used.shape[1:])


def _cluster(sets: Sets, centres: Tensor, used: Tensor, steps: int) -> Clusterings:
    for _ in range(steps):
        scores = _scores(sets, centres, used)
        least = scores.amin(2, keepdim=True).masked_fill_(~sets.present[:, None, None], -torch.inf)
        members = scores.eq_(least)
        counts = members.sum(-1)
        sums = (members.flatten(1, 2) @ sets.vectors).unflatten(1, used.shape[1:])
        centres, used = sums / counts.clamp(min=1)[..., None], counts > 0
    return Clusterings(centres, members, counts)


def _roulette(fitness: Tensor, dice: _Dice) -> Tensor:
    """Parents for the next generation. Slots are sized by the lead over the worst string."""
    return _draw(fitness - fitness.amin(1, keepdim=True) + 1e-6, dice(*fitness.shape))


def _vary(strings: Tensor, dice: _Dice) -> Tensor:
    """Two-point crossover within pairs of strings, then mutation."""
    sets, population, length = strings.shape
    pairs = population // 2
    points = dice(sets, pairs, 2) * length
    places = torch.arange(length, device=strings.device)
    swapped = (places >= points[..., :1]) != (places >= points[..., 1:])
    swapped &= dice(sets, pairs, 1) < _CROSSOVER
    first, second, odd_one = strings.split([pairs, pairs, population % 2], 1)
    children = [second.where(swapped, first), first.where(swapped, second), odd_one]
    return torch.cat(children, 1) ^ (dice(*strings.shape) < _MUTATION)
