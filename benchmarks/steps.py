"""A layer's training step in a host, beside vector-quantize-pytorch's `ResidualVQ`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from vector_quantize_pytorch import ResidualVQ

from benchmarks.common import best_seconds, milliseconds, print_table
from nnvq_torch import CodebookVQ, PredictiveNNVQ, gauss_markov, snr_db

# batch, frames, dim, codewords, stages
_PREDICTIVE = (
    (32, 200, 64, 256, 2),
    (64, 75, 128, 1024, 4),
    (16, 300, 64, 1024, 1),
    (256, 64, 256, 512, 2),
    (24, 150, 48, 500, 2),
)
_CODEBOOK = (
    (4, 50, 24, 256, 1),
    (4, 50, 64, 256, 2),
    (32, 200, 64, 256, 1),
    (32, 200, 64, 256, 2),
    (64, 75, 128, 1024, 4),
    (256, 64, 256, 512, 2),
)
_SETTLING_STEPS, _BATCHES = 32, 8
_TIMED_STEPS = {"cpu": 4, "cuda": 64}  # whole rounds, so that the work done now and then counts


def latents(batch: int, frames: int, dim: int, device: str) -> Tensor:
    """`[_BATCHES, batch, frames, dim]`, each dimension a Gauss-Markov process of unit variance."""
    series = gauss_markov(_BATCHES * batch * dim, frames).view(_BATCHES, batch, dim, frames)
    return (series / series.std()).mT.contiguous().to(device)


def settled_step(layer: Any, batches: Tensor) -> tuple[Callable[[], object], float]:
    """A layer's forward, backward and optimizer step once it has settled, and its test SNR."""
    parameters = list(layer.to(batches.device).train().parameters())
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


def launches(step: Callable[[], object]) -> int:
    """The most kernels, copies and fills that the GPU gets in any of four steps."""
    counts = []
    for _ in range(4):
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            step()
            torch.cuda.synchronize()
        counts.append(sum(event.device_type.name == "CUDA" for event in recorded.events()))
    return max(counts)


def compare(kind: Any, shape: tuple[int, ...], more_stages: float, device: str) -> list[object]:
    batch, frames, dim, size, stages = shape
    batches, count = latents(batch, frames, dim, device), _TIMED_STEPS[device]
    torch.manual_seed(0)
    # Its quickest settings: no rotation trick, and no revival of dead codes.
    options = {"kmeans_init": True, "decay": 0.9, "rotation_trick": False}
    peer = ResidualVQ(
        dim=dim, num_quantizers=math.ceil(more_stages * stages), codebook_size=size, **options
    )
    ours, snr = settled_step(kind(dim, size, stages=stages), batches)
    theirs, their_snr = settled_step(peer, batches)
    mine, other = (
        best_seconds(lambda step=step: [step() for _ in range(count)], 3) / count
        for step in (ours, theirs)
    )
    row = [f"{batch} x {frames} x {dim}", f"{size} x {stages}", snr, their_snr]
    row += [milliseconds(mine), milliseconds(other), f"{other / mine:.1f}x"]
    return row if device == "cpu" else [*row, launches(ours)]


def report(device: str) -> None:
    header = ["batch x frames x dim", "codewords x stages", "SNR dB", "peer's SNR dB", "ms"]
    header += ["peer's ms", "times as fast", *["launches"] * (device != "cpu")]
    for kind, shapes, more in ((PredictiveNNVQ, _PREDICTIVE, 1.5), (CodebookVQ, _CODEBOOK, 1)):
        title = f"A {kind.__name__} step, beside ResidualVQ with {more} times the stages"
        print_table(title, header, (compare(kind, shape, more, device) for shape in shapes))
