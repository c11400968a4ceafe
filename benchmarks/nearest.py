"""`nearest` beside faiss and vector-quantize-pytorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from vector_quantize_pytorch import VectorQuantize

from benchmarks.common import best_seconds, print_table
from nnvq_torch import nearest

_SHAPES = ((3, 5000), (24, 300), (72, 5000), (200, 20), (256, 1024), (768, 300), (768, 5000))
_USUAL_WORK = 1 << 29  # multiply-adds in a call of the usual size


def flat_search(x: Tensor, codebook: Tensor) -> Callable[[], object]:
    """faiss's `IndexFlatL2`."""
    import faiss

    index, array = faiss.IndexFlatL2(x.shape[1]), x.numpy()
    index.add(codebook.numpy())
    return lambda: index.search(array, 1)


def layer_seconds(x: Tensor, codebook: Tensor) -> float:
    """`VectorQuantize` in eval mode, fed in the blocks that suit it."""
    layer = VectorQuantize(codebook.shape[1], len(codebook)).eval()
    layer.codebook = codebook
    if (layer(x[None, :2000])[1][0] != nearest(x[:2000], codebook)).sum() > 2:
        raise RuntimeError("the peer is not doing the same work")
    blocks = x[None].split(max(256, (1 << 20) // max(codebook.shape)), 1)
    return best_seconds(lambda: [layer(block) for block in blocks], 2)


@torch.no_grad()
def compare(dim: int, size: int) -> list[object]:
    usual = min(max(_USUAL_WORK // (dim * size), 1000), 5_000_000 // dim, 100_000)
    data, codebook = (
        torch.randn(10 * usual, dim),
        torch.randn(size, dim),
    )
    ratios = []
    for x in (data[:1], data[:50], data[:usual], data):
        ours = best_seconds(lambda x=x: nearest(x, codebook))
        ratios.append(f"{best_seconds(flat_search(x, codebook)) / ours:.1f}x")
    x = data[:usual]
    ours = best_seconds(lambda: nearest(x, codebook))
    return [dim, size, f"{usual:,}", *ratios, f"{layer_seconds(x, codebook) / ours:.0f}x"]


def report() -> None:
    header = ["dim", "codewords", "N", "1 vector", "50 vectors", "N vectors", "10 N vectors"]
    rows = (compare(*size) for size in _SHAPES)
    title = "nearest: times as fast as faiss"
    print_table(title, [*header, "N, beside `VectorQuantize`"], rows)
