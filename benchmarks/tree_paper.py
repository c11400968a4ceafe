"""The experiment of Tseng and Yang, on spoken digits: the genetic tree beside binary trees."""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.cluster import BisectingKMeans
from torch import Tensor

from benchmarks import datasets
from benchmarks.common import print_table
from nnvq_torch import BinaryTreeVQ, GeneticTreeVQ, snr_db
from nnvq_torch.entropy.huffman import code_lengths
from nnvq_torch.kernels.descent import unit

TreeVQ = GeneticTreeVQ | BinaryTreeVQ

LEAVES = (22, 85, 124, 157, 257)
CURVE = (12, 16, 22, 32, 48, 64, 85, 124, 157, 200, 257, 350)  # leaves of the binary trees
SEEDS = range(3)
BEAMS = (1, 2, 3, 4, 8)
DESIGNS: dict[str, Callable[..., TreeVQ]] = {
    "GeneticTreeVQ": GeneticTreeVQ,
    "charged for bits": functools.partial(GeneticTreeVQ, charge_for_bits=True),
    "k-means splits": functools.partial(GeneticTreeVQ, fitness="none"),
    "one path": functools.partial(GeneticTreeVQ, beam=1),
    "the paper's fitness": functools.partial(GeneticTreeVQ, fitness="paper", beam=1),
    "binary, greedy": BinaryTreeVQ,
    "binary, pruned": functools.partial(BinaryTreeVQ, prune=True),
}


class Result(NamedTuple):
    snr: float
    bits: float
    leaves: float


def measure(model: TreeVQ, test: Tensor, beam: int | None = None) -> Result:
    codes = model.encode(test, beam=beam)
    return Result(
        snr_db(test, model.decode(codes)), model.bits_per_vector(codes), model.codebook_size
    )


def mean_result(name: str, train: Tensor, test: Tensor, **limit: float) -> Result:
    runs = [measure(DESIGNS[name](train.shape[1], **limit).fit(train, s), test) for s in SEEDS]
    return Result(*map(statistics.mean, zip(*runs, strict=True)))


def bisecting(train: Tensor, test: Tensor, leaves: int) -> Result:
    """scikit-learn's binary tree, with a Huffman code from its training counts."""
    runs = []
    for seed in SEEDS:
        peer = BisectingKMeans(leaves, n_init=3, random_state=seed).fit(train.numpy())
        codes = peer.predict(test.numpy())
        lengths = np.array(code_lengths(np.bincount(peer.labels_, minlength=leaves).tolist()))
        runs.append((snr_db(test, peer.cluster_centers_[codes]), lengths[codes].mean(), leaves))
    return Result(*np.mean(runs, 0).tolist())


def best_binary_snr(train: Tensor, test: Tensor) -> Callable[[float], float]:
    """The SNR of the best of the three binary trees at any rate, each interpolated over `CURVE`."""
    curves = [[bisecting(train, test, leaves) for leaves in CURVE]]
    for name in ("binary, greedy", "binary, pruned"):
        curves.append([mean_result(name, train, test, max_leaves=leaves) for leaves in CURVE])
    points = [np.array(curve).T for curve in curves]
    return lambda bits: max(float(np.interp(bits, rates, snrs)) for snrs, rates, _ in points)


def distances_computed(model: TreeVQ, x: Tensor, beam: int) -> float:
    """The mean number of nodes that the search compares a vector with."""
    tree, total = model.tree, 0
    distances = torch.cdist(x, tree.centres).square() + tree.penalties * unit(tree.centres) ** 2
    current = (tree.parents < 0).expand_as(distances)
    while (children := current[:, tree.parents] & (tree.parents >= 0)).any():
        total += int(children.sum())
        nearest = distances.masked_fill(~children, torch.inf).topk(beam, largest=False).indices
        current = torch.zeros_like(children).scatter_(1, nearest, True) & children
    return total / len(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    # Every third frame: about 5,000 training vectors, as in the paper.
    train, test = (
        torch.cat(datasets.load(options.data, "digits", s))[::3] for s in ("train", "test")
    )
    figure = Figure(figsize=(12, 4), layout="constrained")
    by_leaves, by_threshold, by_cost = figure.subplots(1, 3)
    thresholds = [share * float(train.var(0).mean()) for share in (0.25, 0.2, 0.16, 0.13, 0.1)]
    binary_snr, gains, bounded = best_binary_snr(train, test), [], []
    for name, design in DESIGNS.items():
        results = [mean_result(name, train, test, max_leaves=n) for n in LEAVES]
        gains.append([name, *(result.snr - binary_snr(result.bits) for result in results)])
        rates, snrs = [r.bits for r in results], [r.snr for r in results]
        colour = by_leaves.plot(rates, snrs, "o-", label=name)[0].get_color()
        if name != "charged for bits":  # which cannot keep a bound on distortion
            results = [mean_result(name, train, test, max_distortion=limit) for limit in thresholds]
            bounded.append([name, *(f"{result.leaves:.0f}" for result in results)])
            by_threshold.plot([r.bits for r in results], [r.snr for r in results], "o-", c=colour)
        model = design(train.shape[1], max_leaves=LEAVES[-1]).fit(train)
        costs = [distances_computed(model, test, beam) for beam in BEAMS]
        by_cost.plot(costs, [measure(model, test, beam).snr for beam in BEAMS], "o-", c=colour)
    print(f"{len(train)} training and {len(test)} test vectors")
    print_table("dB over the best binary tree at equal bits", ["leaves", *map(str, LEAVES)], gains)
    print_table("Leaves", ["max_distortion", *(f"{t:.2f}" for t in thresholds)], bounded)
    by_leaves.set(title="by max_leaves (the paper's Fig. 3)", xlabel="bits", ylabel="test SNR, dB")
    by_threshold.set(title="by max_distortion", xlabel="bits")
    by_cost.set(title=f"{LEAVES[-1]} leaves, beams {BEAMS}", xlabel="distances a vector")
    by_leaves.legend()
    figure.savefig(options.out / "tree-paper.png", dpi=100)


if __name__ == "__main__":
    main()
