"""`fit` beside faiss and scikit-learn."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sklearn.cluster import KMeans
from torch import Tensor

from benchmarks.common import best_seconds, extra_megabytes, milliseconds, print_table
from benchmarks.datasets import mel_frames
from nnvq_torch import CodebookVQ, GeneticTreeVQ, nearest, snr_db

_FITS = (
    (6, 50, 1000),
    (24, 200, 15_000),
    (24, 200, 150_000),
    (72, 500, 100_000),
    (6, 2000, 100_000),
)
_SLOW = 4.0  # seconds


def timed(work: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """The result and the best time; slow work runs only once."""
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    return result, seconds if seconds > _SLOW else min(seconds, best_seconds(work, repeats))


def fit_row(folder: Path, dim: int, size: int, count: int) -> list[object]:
    import faiss

    train, test = (mel_frames(folder, split, dim) for split in ("train", "test"))
    train = train[torch.randperm(len(train), generator=torch.manual_seed(0))[:count]]

    def faiss_codebook() -> Any:
        kmeans = faiss.Kmeans(dim, size, min_points_per_centroid=1)
        kmeans.train(train.numpy())
        return kmeans.centroids

    def ours() -> Tensor:
        return CodebookVQ(dim, size).fit(train).codebooks[0]

    def tree() -> Tensor:
        return GeneticTreeVQ(dim, max_leaves=size).fit(train).tree.codebook

    def sklearn() -> Any:
        return KMeans(size, random_state=0).fit(train.numpy()).cluster_centers_

    cells, times = [], []
    for design, repeats in ((ours, 3), (faiss_codebook, 3), (sklearn, 1), (tree, 1)):
        codebook, seconds = timed(design, repeats)
        words = torch.as_tensor(codebook)
        cells.append(f"{snr_db(test, words[nearest(test, words)]):.3f}, {milliseconds(seconds)}")
        times.append(seconds)
    ratio = f"{min(times[1:3]) / times[0]:.1f}x"
    return [dim, size, f"{count:,}", *cells, ratio, extra_megabytes(ours)]


def report(folder: Path) -> None:
    header = [
        "dim",
        "codewords",
        "vectors",
        "`CodebookVQ`",
        "faiss",
        "scikit-learn",
        "`GeneticTreeVQ`",
    ]
    rows = (fit_row(folder, *case) for case in _FITS)
    print_table("fit: test SNR in dB, and ms", [*header, "as fast as the faster peer", "MB"], rows)
