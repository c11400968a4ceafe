"""`fit` beside faiss and scikit-learn, and a training step beside vector-quantize-pytorch."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sklearn.cluster import KMeans
from torch import Tensor
from vector_quantize_pytorch import VectorQuantize

from benchmarks import peers
from benchmarks.common import best_seconds, extra_megabytes, milliseconds, print_table
from benchmarks.datasets import mel_frames
from nnvq_torch import NNVQ, CodebookVQ, GeneticTreeVQ, PredictiveNNVQ, nearest, snr_db

_FITS = (
    (6, 50, 1000),
    (24, 200, 15_000),
    (24, 200, 150_000),
    (72, 500, 100_000),
    (6, 2000, 100_000),
)
_SETTLING_STEPS = 100
_SLOW = 4.0  # seconds


def timed(work: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """The result and the best time; slow work runs only once."""
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    return result, seconds if seconds > _SLOW else min(seconds, best_seconds(work, repeats))


def fit_row(folder: Path, dim: int, size: int, count: int, device: str) -> list[object]:
    import faiss

    train, test = (mel_frames(folder, split, dim) for split in ("train", "test"))
    train = train[torch.randperm(len(train), generator=torch.manual_seed(0))[:count]]

    def faiss_codebook() -> Any:
        kmeans = faiss.Kmeans(dim, size, min_points_per_centroid=1)
        kmeans.train(train.numpy())
        return kmeans.centroids

    def ours() -> Tensor:
        return CodebookVQ(dim, size).to(device).fit(train).codebooks[0].cpu()

    def tree() -> Tensor:
        return GeneticTreeVQ(dim, max_leaves=size).to(device).fit(train).first_codebook().cpu()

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


def trained_step(layer: Any, batches: Tensor) -> tuple[Callable[[], object], float]:
    """A layer's forward, backward and optimizer step once it has settled, and its SNR."""
    layer.to(batches.device).train()
    parameters = list(layer.parameters())
    optimizer = torch.optim.Adam(parameters, 3e-3, fused=True) if parameters else None

    def step(batch: Tensor = batches[0]) -> None:
        quantized, _, loss = layer(batch.clone().requires_grad_())
        (quantized.square().mean() + loss.sum()).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    for index in range(_SETTLING_STEPS):
        step(batches[index % (len(batches) - 1)])
    with torch.no_grad():
        snr = snr_db(batches[-1], layer.eval()(batches[-1])[0])
    layer.train()
    return step, snr


def step_row(
    folder: Path, kind: Any, dim: int, shape: tuple[int, int], device: str
) -> list[object]:
    """The peer has 256 codewords a stage, and the fewest stages that come within 0.2 dB."""
    frames = mel_frames(folder, "train", dim)
    frames = (frames - frames.mean(0)) / frames.std()
    pieces = frames[: len(frames) // shape[1] * shape[1]].view(-1, shape[1], dim)
    torch.manual_seed(0)
    batches = pieces[torch.randint(len(pieces), (20, shape[0]))].to(device)
    ours, snr = trained_step(kind(dim, 256), batches)
    options = {"rotation_trick": False, "decay": 0.9}
    for stages in range(1, 5):
        layer = VectorQuantize(dim, 256, kmeans_init=True, **options)
        theirs, their_snr = trained_step(
            peers.residual_vq(dim, stages, **options) if stages > 1 else layer, batches
        )
        if kind is CodebookVQ or their_snr >= snr - 0.2:
            break
    mine, other = (
        best_seconds(lambda step=step: [step() for _ in range(10)]) / 10 for step in (ours, theirs)
    )
    name, size = f"`{kind.__name__}`", "{} x {}".format(*shape)
    figures = [snr, milliseconds(mine), stages, their_snr, milliseconds(other)]
    return [name, dim, size, *figures, f"{other / mine:.1f}x", extra_megabytes(ours)]


def report(folder: Path, device: str) -> None:
    header = [
        "dim",
        "codewords",
        "vectors",
        "`CodebookVQ`",
        "faiss",
        "scikit-learn",
        "`GeneticTreeVQ`",
    ]
    rows = (fit_row(folder, *case, device) for case in _FITS)
    print_table("fit: test SNR in dB, and ms", [*header, "as fast as the faster peer", "MB"], rows)
    steps = [(CodebookVQ, 24, (4, 50)), (CodebookVQ, 72, (32, 200)), (CodebookVQ, 24, (200, 200))]
    steps += [
        (PredictiveNNVQ, dim, shape)
        for dim, shape in ((24, (32, 200)), (72, (32, 200)), (24, (256, 25)))
    ]
    steps += [(NNVQ, 24, (8, 50))]
    header = [
        "layer",
        "dim",
        "batch",
        "SNR",
        "ms",
        "peer's stages",
        "its SNR",
        "its ms",
        "ratio",
        "MB",
    ]
    row = functools.partial(step_row, folder, device=device)
    print_table("A training step", header, (row(*case) for case in steps))
