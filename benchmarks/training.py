"""`fit` beside faiss and scikit-learn."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sklearn.cluster import KMeans
from torch import Tensor

from benchmarks.common import best_seconds, milliseconds, print_table
from benchmarks.datasets import mel_frames
from nnvq_torch import CodebookVQ, nearest, snr_db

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

    def sklearn() -> Any:
        return KMeans(size, random_state=0).fit(train.numpy()).cluster_centers_

    snrs, times = [], []
    for design, repeats in ((ours, 3), (faiss_codebook, 3), (sklearn, 1)):
        codebook, seconds = timed(design, repeats)
        words = torch.as_tensor(codebook)
        snrs.append(snr_db(test, words[nearest(test, words)]))
        times.append(seconds)
    figures = [milliseconds(times[0]), f"{min(times[1:]) / times[0]:.1f}x"]
    return [dim, size, f"{count:,}", snrs[0], max(snrs[1:]), *figures]


def report(folder: Path) -> None:
    header = ["dim", "codewords", "vectors", "SNR dB", "better peer's SNR dB", "ms"]
    rows = (fit_row(folder, *case) for case in _FITS)
    print_table("CodebookVQ.fit", [*header, "times as fast as the faster peer"], rows)
