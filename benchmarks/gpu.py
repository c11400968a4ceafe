"""Time the searches, `fit` and a training step on a CUDA GPU, beside its best peers and its CPU.

The data is synthetic, so this needs no files.
"""

import argparse
import copy
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import steps
from benchmarks.common import best_seconds, milliseconds, print_table
from nnvq_torch import (
    NNVQ,
    CodebookVQ,
    GeneticTreeVQ,
    PredictiveNNVQ,
    compress,
    decompress,
    gauss_markov,
    load,
    nearest,
    snr_db,
)

DEVICE = "cuda"
_SEARCHES = (
    (6400, 64, 1024),
    (1_000_000, 8, 1024),
    (300_000, 48, 1500),
    (200_000, 128, 4096),
    (65_536, 256, 8192),
    (100_000, 768, 2000),
)
_FITS = ((200_000, 40, 4096), (500_000, 256, 1024), (1_000_000, 96, 2000))
_TEST_VECTORS = 100_000


def ratio(peer: float, ours: float) -> str:
    return f"{peer / ours:.1f}x"


def correlated(count: int, dim: int) -> Tensor:
    """Vectors whose neighbouring dimensions are alike, as those of spectra are."""
    return gauss_markov(count, dim).to(DEVICE)


def search_row(count: int, dim: int, size: int) -> list[object]:
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    x, codebook = torch.randn(count, dim, device=DEVICE), torch.randn(size, dim, device=DEVICE)
    norms = x.square().sum(1)[None]  # not timed: k-means works them out once
    works = (
        lambda: nearest(x, codebook),
        lambda: euclid_assign_triton(x[None], codebook[None], norms)[0],
    )
    exact = torch.cat(
        [torch.cdist(rows.double(), codebook.double()).argmin(1) for rows in x.split(1 << 15)]
    )
    ours, theirs = map(best_seconds, works)
    wrong = [int((work() != exact).sum()) for work in works]
    return [
        f"{count:,} x {dim}",
        size,
        *map(milliseconds, (ours, theirs)),
        ratio(theirs, ours),
        *wrong,
    ]


def fit_row(count: int, dim: int, size: int) -> list[object]:
    """The peer takes the fewest steps that come within 0.005 dB, or else 100."""
    from flash_kmeans import batch_kmeans_Euclid

    train, test = correlated(count + _TEST_VECTORS, dim).split([count, _TEST_VECTORS])
    model = CodebookVQ(dim, size).to(DEVICE)

    def quality(codebook: Tensor) -> float:
        return snr_db(test, codebook[nearest(test, codebook)])

    def peer() -> Tensor:
        torch.manual_seed(0)
        return batch_kmeans_Euclid(train[None], size, max_iters=iterations)[1][0]

    ours, snr = best_seconds(lambda: model.fit(train)), quality(model.codebooks[0])
    for iterations in (5, 10, 15, 20, 30, 50, 100):  # noqa: B007 - `peer` reads it
        if (their_snr := quality(peer())) >= snr - 0.005:
            break
    theirs = best_seconds(peer)
    figures = [f"{snr:.3f}", f"{their_snr:.3f}", iterations, *map(milliseconds, (ours, theirs))]
    return [f"{count:,} x {dim}", size, *figures, ratio(theirs, ours)]


def tree_row(dim: int) -> list[object]:
    train, x = correlated(700_000, dim).split([200_000, 500_000])
    tree = GeneticTreeVQ(dim, max_leaves=4096).to(DEVICE).fit(train)
    leaves = tree.tree.codebook
    ours, full = best_seconds(lambda: tree.encode(x)), best_seconds(lambda: nearest(x, leaves))
    return [f"{len(x):,} x {dim}", *map(milliseconds, (ours, full)), ratio(full, ours)]


def against_the_cpu() -> Iterator[list[object]]:
    x = steps.latents(256, 256, 40, "cpu").flatten(0, 1)
    stream, speech = x[:20].flatten(0, 1)[:5000], 0.02 * gauss_markov(60 * 8000, 1)[:, 0]
    predictive, nnvq, codec = PredictiveNNVQ(40, 256), NNVQ(40, 256), load("speech-default")
    predictive(x[:32]), nnvq(x[:32, :32])
    packed = compress(codec, speech)
    works = {
        "`PredictiveNNVQ.encode`, 1 x 5,000 x 40": (
            predictive,
            lambda m, on: m.encode(stream.to(on)),
        ),
        "`PredictiveNNVQ.encode`, 2,048 x 256 x 40": (predictive, lambda m, on: m.encode(x.to(on))),
        "the same at beam 32, 256 rows": (
            predictive,
            lambda m, on: m.encode(x[:256].to(on), beam=32),
        ),
        "`NNVQ.encode`, 1 x 5,000 x 40": (nnvq, lambda m, on: m.encode(stream.to(on))),
        "`compress`, a minute at 8 kHz": (codec, lambda m, _: compress(m, speech)),
        "`decompress` of that": (codec, lambda m, _: decompress(m, packed)),
    }
    for name, (model, work) in works.items():
        copies = [(copy.deepcopy(model).eval().to(device), device) for device in (DEVICE, "cpu")]
        gpu, cpu = (best_seconds(lambda w=work, on=on: w(*on), 2, 1) for on in copies)
        yield [name, milliseconds(gpu), milliseconds(cpu), ratio(cpu, gpu)]
    train, seconds = gauss_markov(2_000_000), []
    for device in (DEVICE, "cpu"):
        model = PredictiveNNVQ(4, 16, hidden=32, beam=32).to(device)
        options = {"batch_size": 32, "window": 48, "temperature": 0.02, "augment": 0}
        model.fit(train, steps=10, **options)
        started = time.perf_counter()
        model.fit(train, steps=1000, **options)
        seconds.append(time.perf_counter() - started)
    yield [
        "`fit`, 1,000 steps of `gauss_markov`",
        *map(milliseconds, seconds),
        ratio(*seconds[::-1]),
    ]


def main() -> None:
    times = ["ms", "peer's ms", "times as fast"]
    parts = {
        "nearest": lambda: print_table(
            "nearest, beside flash-kmeans in float32",
            ["vectors x dim", "codewords", *times, "wrong", "peer's wrong"],
            (search_row(*case) for case in _SEARCHES),
        ),
        "fit": lambda: print_table(
            "CodebookVQ.fit, beside flash-kmeans in float32",
            ["vectors x dim", "codewords", "SNR dB", "peer's SNR dB", "peer's steps", *times],
            (fit_row(*case) for case in _FITS),
        ),
        "tree": lambda: print_table(
            "A tree of 4,096 leaves, beside nearest",
            ["vectors x dim", "`encode` ms", "`nearest` ms", "times as fast"],
            map(tree_row, (40, 256)),
        ),
        "steps": lambda: steps.report(DEVICE),
        "cpu": lambda: print_table(
            f"Beside the CPU, with {torch.get_num_threads()} threads",
            ["work", "GPU ms", "CPU ms", "times as fast"],
            against_the_cpu(),
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    chosen = parser.parse_args().only
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
