"""The example autoencoder on log-mel speech, with our layer and with `ResidualVQ`."""

import argparse
import functools
import itertools
import statistics
import time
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


def run(folder: Path, steps: int, job: Job) -> list[Any]:
    frames, test_frames = (torch.cat(datasets.load(folder, "speech", s)) for s in ("train", "test"))
    mean, spread = frames.mean(0), frames.std()
    torch.manual_seed(0)
    model = Autoencoder(frames.shape[1], build(*job))
    ticks = [time.perf_counter() for _ in train(model, (frames - mean) / spread, steps)]
    step_seconds = statistics.median(after - before for before, after in itertools.pairwise(ticks))
    snr, codes = test(model, (test_frames - mean) / spread)
    name, stages, options = job
    label = ", ".join([name, *(f"{key}={value}" for key, value in options.items())])
    used = f"{code_usage(codes, 256).used.min():.0%}"
    return [label, 8 * stages, snr, used, f"{1e3 * step_seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    rows = run_jobs(functools.partial(run, options.data, options.steps), JOBS, options.workers)
    header = ["layer", "bits a latent", "test SNR dB", "codes used, worst stage", "ms a step"]
    print_table(f"{options.steps} steps, on one core", header, rows)


if __name__ == "__main__":
    main()
