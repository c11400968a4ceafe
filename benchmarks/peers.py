"""faiss and vector-quantize-pytorch, set up to do their best."""

import os
import subprocess
import sys
from typing import Any

import torch
from torch import Tensor

_BLAS_PROBE = """
import time, faiss, numpy as np
x, words = (np.random.default_rng(n).standard_normal((n, 128), 'f4') for n in (20000, 1024))
index = faiss.IndexFlatL2(128); index.add(words); index.search(x, 1)
started = time.perf_counter(); found = index.search(x, 1)[1][:50, 0]
seconds = time.perf_counter() - started
assert (found == ((x[:50, None] - words) ** 2).sum(2).argmin(1)).all()
print(seconds)
"""


def choose_faiss_blas() -> str:
    """Give faiss's OpenBLAS its fastest correct kernels. Call this before importing faiss."""
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    timings = {}
    for core in ("", "Haswell", "SkylakeX"):
        environment = os.environ | {"OPENBLAS_CORETYPE": core}
        probe = subprocess.run(
            [sys.executable, "-c", _BLAS_PROBE], env=environment, capture_output=True, check=False
        )
        if probe.returncode == 0:
            timings[core] = float(probe.stdout)
    os.environ["OPENBLAS_CORETYPE"] = min(timings, key=timings.__getitem__)
    return os.environ["OPENBLAS_CORETYPE"] or "its own choice"


def faiss_residual(train: Tensor, test: Tensor, stage_counts: list[int]) -> list[Tensor]:
    """`test` as decoded by `ResidualQuantizer`: trained at beam 5, searched at beam 32."""
    import faiss

    dim = train.shape[1]
    longest = faiss.ResidualQuantizer(dim, max(stage_counts), 8)
    longest.cp.min_points_per_centroid = 1
    longest.train(train.numpy())
    decoded = []
    for stages in stage_counts:  # training is stage by stage, so a prefix is the shorter model
        quantizer = faiss.ResidualQuantizer(dim, stages, 8)
        quantizer.initialize_from(longest)
        quantizer.max_beam_size = 32
        decoded.append(torch.from_numpy(quantizer.decode(quantizer.compute_codes(test.numpy()))))
    return decoded


def residual_vq(dim: int, stages: int, **options: Any) -> Any:
    """`ResidualVQ` with 256 codewords a stage, a k-means start and revival of dead codes."""
    from vector_quantize_pytorch import ResidualVQ

    options = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1, **options}
    return ResidualVQ(dim=dim, num_quantizers=stages, codebook_size=256, **options)


def trained_residual_vqs(train: Tensor, stage_counts: list[int]) -> list[Any]:
    """A `ResidualVQ` in eval mode for each stage count, for `[N, dim]` vectors near zero."""
    torch.manual_seed(0)
    longest = residual_vq(train.shape[1], max(stage_counts), decay=0.9)
    for _ in range(250):
        longest(train[torch.randint(len(train), (1, 8192))])
    models = [residual_vq(train.shape[1], stages).eval() for stages in stage_counts]
    for model in models:
        model.layers.load_state_dict(longest.layers[: len(model.layers)].state_dict())
    return models


@torch.no_grad()
def residual_vq_output(model: Any, x: Tensor, beam: int | None = None) -> Tensor:
    """`[N, dim]` as quantized by a `ResidualVQ`."""
    return torch.cat([model(block[None], beam_size=beam)[0][0] for block in x.split(2048)])
