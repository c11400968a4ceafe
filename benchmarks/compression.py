"""Compressed files: their rate, the cost of segments, speed beside a peer, and peak memory."""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks import datasets
from benchmarks.common import best_seconds, milliseconds, print_table, run_command
from nnvq_torch import (
    NNVQ,
    CodebookVQ,
    GeneticTreeVQ,
    PredictiveNNVQ,
    Quantizer,
    compress,
    decompress,
    gauss_markov,
    save,
    snr_db,
)


def container_share(model: Quantizer, x: Tensor) -> float:
    """The share of `compress` that is spent outside the model's `encode` and `decode`."""
    seconds = []

    def timed(function: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **options)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    shares = []
    with (
        mock.patch.object(model, "encode", timed(model.encode)),
        mock.patch.object(model, "decode", timed(model.decode)),
    ):
        for _ in range(5):
            seconds.clear()
            timed(compress)(model, x)
            shares.append(1 - sum(seconds[:-1]) / seconds[-1])
    return float(np.median(shares))


def file_row(name: str, model: Quantizer, x: Tensor) -> list[object]:
    data, codes = compress(model, x), model.encode(x)
    cost = snr_db(x, model.decode(codes)) - snr_db(x, decompress(model, data))
    times = best_seconds(lambda: compress(model, x)), best_seconds(lambda: decompress(model, data))
    rates = f"{model.bits_per_vector(codes):.3f}", f"{8 * len(data) / len(x):.3f}"
    share = f"{container_share(model, x):.0%}"
    return [name, *rates, f"{cost:.3f}", *(milliseconds(t) for t in times), share]


def file_rows(folder: Path, source: PredictiveNNVQ) -> list[list[object]]:
    train, test = gauss_markov(200_000, 4, seed=0), gauss_markov(100_000, 4, seed=1)
    rows = [
        file_row("Gauss-Markov, `PredictiveNNVQ`", source, test),
        file_row("Gauss-Markov, `NNVQ`", NNVQ(4, 10).fit(train, steps=500), test),
        file_row("Gauss-Markov, `CodebookVQ`", CodebookVQ(4, 16).fit(train), test),
    ]
    for name in ("speech", "ecg"):
        train = datasets.load(folder, name, "train")
        test, dim = torch.cat(datasets.load(folder, name, "test"))[:100_000], train[0].shape[1]
        models = [PredictiveNNVQ(dim, 256).fit(train, steps=1500)]
        if name == "speech":
            memoryless = CodebookVQ(dim, 256), CodebookVQ(dim, 256, stages=4)
            models += [m.fit(train) for m in (*memoryless, GeneticTreeVQ(dim, max_leaves=4096))]
        for model in models:
            label = f"{name}, `{type(model).__name__}`" + f", {model.stages} stages" * (
                model.stages > 1
            )
            rows.append(file_row(label, model, test))
    return rows


@torch.no_grad()
def peer_rows(model: PredictiveNNVQ) -> list[list[object]]:
    from vector_quantize_pytorch import VectorQuantize

    train, x = gauss_markov(200_000, 4, seed=0), gauss_markov(1_000_000, 4, seed=1)
    data = compress(model, x)
    ours = snr_db(x, decompress(model, data))
    times = best_seconds(lambda: compress(model, x)), best_seconds(lambda: decompress(model, data))
    rows: list[list[object]] = [["`compress`", 8 * len(data) / len(x), ours, 1000 * times[0]]]
    unchecked = best_seconds(lambda: compress(model, x, allow_poor=True))
    rows.append(["`compress`, with `allow_poor=True`", "", "", 1000 * unchecked])
    rows.append(["`decompress`", "", "", 1000 * times[1]])
    for size in range(16, 64):  # the smallest LBG codebook that is as good
        codebook = CodebookVQ(4, size).fit(train, steps=50)
        if (theirs := snr_db(x, codebook.decode(codebook.encode(x)))) >= ours:
            break
    peer = VectorQuantize(4, size).eval()
    peer.codebook = codebook.codebooks[0]
    for label, block in (("in one call", len(x)), ("in its best blocks", None)):
        seconds = min(
            best_seconds(lambda rows=rows: [peer(part[None])[1] for part in x.split(rows)], 3)
            for rows in ([block] if block else [1 << 12, 1 << 14, 1 << 16])
        )
        rows.append(
            [f"`VectorQuantize`, {size} codes, {label}", math.log2(size), theirs, 1000 * seconds]
        )
    return rows


def memory_rows(model: Quantizer) -> list[list[object]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder, "model.safetensors"))
        for count in (1_000_000, 10_000_000):
            np.save(Path(folder, "x.npy"), gauss_markov(count, 4, seed=2).numpy())
            commands = "compress x.npy x.nnvq", "decompress x.nnvq y.npy"
            options = " --model model.safetensors --force"
            rows.append(
                [f"{count:,}", *(f"{run_command(c + options, folder)[1]:.0f}" for c in commands)]
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    folder = parser.parse_args().data
    model = PredictiveNNVQ(4, 16, hidden=32)  # that of the gauss_markov_causal config
    model.fit(gauss_markov(1_000_000, 4, seed=0), steps=1500, augment=0)
    header = ["", "nominal bits", "file bits", "segments cost, dB", "compress ms", "decompress ms"]
    print_table("Files of up to 100,000 vectors", [*header, "container"], file_rows(folder, model))
    print_table("A million vectors", ["", "bits", "SNR dB", "ms"], peer_rows(model))
    print_table(
        "Peak MB of the commands", ["vectors", "compress", "decompress"], memory_rows(model)
    )


if __name__ == "__main__":
    main()
