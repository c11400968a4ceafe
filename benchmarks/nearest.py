"""`nearest` beside faiss and vector-quantize-pytorch; on a GPU, beside flash-kmeans too."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from vector_quantize_pytorch import VectorQuantize

from benchmarks.common import best_seconds, extra_megabytes, milliseconds, print_table
from nnvq_torch import nearest, torch_kernels

_DIMS, _SIZES = (3, 24, 72, 200, 768), (20, 300, 5000)
_USUAL_WORK = 1 << 29  # multiply-adds in a call of the usual size


def flat_search(x: Tensor, codebook: Tensor) -> Callable[[], object]:
    """faiss's `IndexFlatL2` on a CPU, and flash-kmeans's assignment on a GPU."""
    if x.is_cuda:
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        return lambda: euclid_assign_triton(x[None], codebook[None], x.square().sum(1)[None])
    import faiss

    index, array = faiss.IndexFlatL2(x.shape[1]), x.numpy()
    index.add(codebook.numpy())
    return lambda: index.search(array, 1)


def layer_seconds(x: Tensor, codebook: Tensor) -> float:
    """`VectorQuantize` in eval mode, fed in the blocks that suit it."""
    layer = VectorQuantize(codebook.shape[1], len(codebook)).to(x.device).eval()
    layer.codebook = codebook
    if (layer(x[None, :2000])[1][0] != nearest(x[:2000], codebook)).sum() > 2:
        raise RuntimeError("the peer is not doing the same work")
    blocks = x[None].split(max(256, (1 << (28 if x.is_cuda else 20)) // max(codebook.shape)), 1)
    return best_seconds(lambda: [layer(block) for block in blocks], 2)


@torch.no_grad()
def compare(dim: int, size: int, device: str) -> list[object]:
    usual = min(max(_USUAL_WORK // (dim * size), 1000), 5_000_000 // dim, 100_000)
    data, codebook = (
        torch.randn(10 * usual, dim, device=device),
        torch.randn(size, dim, device=device),
    )
    ratios = []
    for x in (data[:1], data[:50], data[:usual], data):
        ours = best_seconds(lambda x=x: nearest(x, codebook))
        ratios.append(f"{best_seconds(flat_search(x, codebook)) / ours:.1f}x")
    x = data[:usual]
    ours = best_seconds(lambda: nearest(x, codebook))
    with torch_kernels():
        in_torch = best_seconds(lambda: nearest(x, codebook), 2)
    layer, memory = layer_seconds(x, codebook), extra_megabytes(lambda: nearest(data, codebook))
    times = milliseconds(ours), milliseconds(in_torch)
    return [dim, size, f"{usual:,}", *times, *ratios, f"{layer / ours:.0f}x", memory]


def report(device: str) -> None:
    header = ["dim", "codewords", "N", "ms", "torch form", "1 vector", "50", "N", "10 N"]
    rows = (compare(*size, device) for size in itertools.product(_DIMS, _SIZES))
    title = "nearest: times as fast as " + ("faiss" if device == "cpu" else "flash-kmeans")
    print_table(title, [*header, "`VectorQuantize`, N", "MB at 10 N"], rows)
