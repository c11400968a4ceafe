"""The example autoencoder on log-mel speech, with our layer and with `ResidualVQ`."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import datasets, peers
from benchmarks.common import print_table, run_jobs
from examples.autoencoder import LATENT_DIM, Autoencoder, test, train
from nnvq_torch import CodebookVQ, PredictiveNNVQ, code_usage

Job = tuple[str, int, dict[str, Any]]

JOBS: list[Job] = [
    ("PredictiveNNVQ", 2, {}),
    ("PredictiveNNVQ", 2, {"beam": 4}),
    ("CodebookVQ", 3, {}),
    ("ResidualVQ", 3, {}),
    ("ResidualVQ", 3, {"commitment_weight": 0.1, "rotation_trick": False}),
    ("ResidualVQ", 3, {"commitment_weight": 0.02}),
    ("ResidualVQ", 3, {"commitment_weight": 0.005}),
    ("ResidualVQ", 2, {"commitment_weight": 0.02}),
]


def build(name: str, stages: int, options: dict[str, Any]) -> torch.nn.Module:
    if name == "ResidualVQ":
        return peers.residual_vq(LATENT_DIM, stages, **options)
    cls = PredictiveNNVQ if name == "PredictiveNNVQ" else CodebookVQ
    return cls(LATENT_DIM, 256, stages=stages, **options)


def normalized_speech(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    frames, test_frames = (torch.cat(datasets.load(folder, "speech", s)) for s in ("train", "test"))
    mean, std = frames.mean(0), frames.std()
    return (frames - mean) / std, (test_frames - mean) / std


def run(folder: Path, steps: int, job: Job) -> list[Any]:
    frames, test_frames = normalized_speech(folder)
    torch.manual_seed(0)
    model = Autoencoder(frames.shape[1], build(*job))
    ticks = [time.perf_counter() for _ in train(model, frames, steps)]
    step_seconds = statistics.median(after - before for before, after in itertools.pairwise(ticks))
    snr, codes = test(model, test_frames)
    name, stages, options = job
    label = ", ".join([name, *(f"{key}={value}" for key, value in options.items())])
    used = f"{code_usage(codes, 256).used.min():.0%}"
    return [label, 8 * stages, snr, used, f"{1e3 * step_seconds:.0f}"]


def long_run(folder: Path, steps: int) -> Iterator[list[Any]]:
    """At a constant learning rate: the latents must level off, and the error must not rise."""
    frames, test_frames = normalized_speech(folder)
    torch.manual_seed(0)
    model = Autoencoder(frames.shape[1], build(*JOBS[0]))
    for step, _ in enumerate(train(model, frames, steps, constant_rate=1e-3), 1):
        if step % (steps // 5) == 0:
            size = float(model.quantizer.units.spread)
            yield [f"{step:,}", size, test(model.eval(), test_frames)[0]]
            model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--long", action="store_true", help="20,000 steps at a constant rate")
    options = parser.parse_args()
    if options.long:
        header = ["step", "latents' standard deviation", "test SNR dB"]
        print_table("PredictiveNNVQ at 16 bits", header, long_run(options.data, 20_000))
        return
    rows = run_jobs(functools.partial(run, options.data, options.steps), JOBS, options.workers)
    header = ["layer", "bits a latent", "test SNR dB", "codes used, worst stage", "ms a step"]
    print_table(f"{options.steps} steps, on one core", header, rows)


if __name__ == "__main__":
    main()
