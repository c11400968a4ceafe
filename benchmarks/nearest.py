"""`nearest` beside vector-quantize-pytorch and faiss, and its peak memory."""

import argparse
import itertools
from typing import Any

import torch
from vector_quantize_pytorch import VectorQuantize

from benchmarks.common import best_seconds, peak_megabytes, print_table, run_jobs, with_numba
from benchmarks.peers import choose_faiss_blas
from nnvq_torch import nearest

_DISTANCES = 1 << 26  # in one call; vector-quantize-pytorch holds several copies of them


@torch.no_grad()
def compare(dim: int, size: int, device: str) -> list[Any]:
    import faiss

    x = torch.randn(min(1_000_000, _DISTANCES // size, _DISTANCES // dim), dim, device=device)
    codebook = torch.randn(size, dim, device=device)
    layer = VectorQuantize(dim, size).to(device).eval()
    layer.codebook = codebook
    if (layer(x[None, :2000])[1][0] != nearest(x[:2000], codebook)).sum() > 2:
        raise RuntimeError("the peer is not doing the same work")
    index, on_cpu = faiss.IndexFlatL2(dim), x.cpu().numpy()
    index.add(codebook.cpu().numpy())
    ours = best_seconds(lambda: nearest(x, codebook))
    with with_numba(False):
        in_torch = best_seconds(lambda: nearest(x, codebook), 2)
    whole = best_seconds(lambda: layer(x[None]), 2)
    blocks = x[None].split(max(256, (1 << 20) // max(size, dim)), 1)
    blocked = best_seconds(lambda: [layer(block) for block in blocks], 2)
    flat = best_seconds(lambda: index.search(on_cpu, 1))
    ratios = [f"{seconds / ours:.1f}x" for seconds in (whole, blocked, flat)]
    return [dim, size, f"{len(x):,}", f"{1e3 * ours:.1f}", f"{1e3 * in_torch:.0f}", *ratios]


def extra_megabytes(fused: bool) -> float:
    """Growth of the peak resident size beyond the input and output, loading Numba included."""
    x, codebook = torch.randn(1_000_000, 16), torch.randn(16_384, 16)
    before = peak_megabytes()
    with with_numba(fused):
        output = nearest(x, codebook)
    return peak_megabytes() - before - output.nbytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    memory = [run_jobs(extra_megabytes, [fused], 1)[0] for fused in (True, False)]
    print_table("Extra MB for 1M vectors and 16k codewords", ["fused", "torch form"], [memory])
    print(f"\n{torch.get_num_threads()} threads; faiss on OpenBLAS kernels: {choose_faiss_blas()}")
    header = ["dim", "codewords", "vectors", "ms", "ms, torch form"]
    header += ["`VectorQuantize`", "the same, fed in blocks", "faiss"]
    sizes = itertools.product((4, 32, 128), (16, 1024, 16_384))
    print_table("Times as fast as each peer", header, (compare(*size, device) for size in sizes))


if __name__ == "__main__":
    main()
