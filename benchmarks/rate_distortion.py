"""Test SNR against bits on real data, beside faiss, vector-quantize-pytorch and a linear loop."""

import argparse
import functools
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks import datasets, linear_predictive, peers
from benchmarks.common import print_table, run_jobs
from nnvq_torch import CodebookVQ, PredictiveNNVQ, save, snr_db
from nnvq_torch.data.sequences import Sequences

BEAM = 32
PEER_STAGES = [1, 2, 4, 8]
OUR_STAGES = {"speech": [1, 2, 4], "ecg": [1, 2], "mocap": [1, 2], "sift": [1, 2, 4]}
CURVES = {
    f"PredictiveNNVQ, beam {BEAM}": "C3o-",
    "PredictiveNNVQ": "C3o--",
    f"linear predictive VQ, beam {BEAM}": "C1s-",
    "linear predictive VQ": "C1s--",
    "CodebookVQ": "C2x:",
    "faiss ResidualQuantizer": "C0^-",
    "ResidualVQ": "C9v-",
}
EXTRAS = [
    "training seconds",
    "first n stages, `encode(stages=n)`",
    "first n stages, cut afterwards",
]

Figures = list[tuple[str, int, float]]  # a row's name, a number of stages, a value


class Job(NamedTuple):
    method: str
    data: str
    stages: int = 0


class Test:
    """The test sequences, each one unbroken stream."""

    def __init__(self, sequences: list[Tensor]) -> None:
        self.x, self.mask = Sequences.of(sequences, sequences[0].shape[1]).padded(sequences[0])
        self.vectors = self.x[self.mask]

    def snr(self, decoded: Tensor) -> float:
        return snr_db(self.vectors, decoded if decoded.ndim == 2 else decoded[self.mask])


def ours(job: Job, train: list[Tensor], test: Test, out: Path) -> Figures:
    started = time.perf_counter()
    model = PredictiveNNVQ(test.x.shape[2], 256, stages=job.stages).fit(train)
    figures = [(EXTRAS[0], job.stages, time.perf_counter() - started)]
    save(model, out / f"{job.data}-{8 * job.stages}-bits.safetensors")
    codes, wide = (model.encode(test.x, test.mask, beam) for beam in (1, BEAM))
    figures.append(("PredictiveNNVQ", job.stages, test.snr(model.decode(codes))))
    figures.append((f"PredictiveNNVQ, beam {BEAM}", job.stages, test.snr(model.decode(wide))))
    if job.stages == OUR_STAGES[job.data][-1]:
        for n in OUR_STAGES[job.data][:-1]:
            fewer = model.encode(test.x, test.mask, stages=n)
            figures.append((EXTRAS[1], n, test.snr(model.decode(fewer))))
            figures.append((EXTRAS[2], n, test.snr(model.decode(codes[..., :n]))))
    return figures


def linear(job: Job, train: list[Tensor], test: Test) -> Figures:
    model = linear_predictive.design(train, job.stages)
    names = {1: "linear predictive VQ", BEAM: f"linear predictive VQ, beam {BEAM}"}
    return [
        (name, job.stages, test.snr(model.reconstruct(test.x, test.mask, beam)))
        for beam, name in names.items()
    ]


def memoryless(job: Job, train: Tensor, test: Test) -> Figures:
    if job.method == "faiss ResidualQuantizer":
        snrs = list(map(test.snr, peers.faiss_residual(train, test.vectors, PEER_STAGES)))
    elif job.method == "CodebookVQ":
        model = CodebookVQ(train.shape[1], 256, stages=PEER_STAGES[-1]).fit(train, steps=50)
        codes = [model.encode(test.vectors, beam=32, stages=n) for n in PEER_STAGES]
        snrs = [test.snr(model.decode(some)) for some in codes]
    else:
        mean, spread = train.mean(0), train.std(0).mean()
        x = (test.vectors - mean) / spread
        snrs = [
            max(test.snr(peers.residual_vq_output(model, x, b) * spread + mean) for b in (None, 8))
            for model in peers.trained_residual_vqs((train - mean) / spread, PEER_STAGES)
        ]
    return [(job.method, stages, snr) for stages, snr in zip(PEER_STAGES, snrs, strict=True)]


def run(folder: Path, out: Path, job: Job) -> Figures:
    train = datasets.load(folder, job.data, "train")
    test = Test(datasets.load(folder, job.data, "test"))
    if job.method == "ours":
        return ours(job, train, test, out)
    return (
        linear(job, train, test)
        if job.method == "linear"
        else memoryless(job, torch.cat(train), test)
    )


def draw(results: dict[str, dict[str, dict[int, float]]], path: Path) -> None:
    figure = Figure(figsize=(3 * len(results), 3.9), layout="constrained")
    axes = figure.subplots(1, len(results), squeeze=False)[0]
    for axis, (data, rows) in zip(axes, results.items(), strict=True):
        for name in filter(rows.__contains__, CURVES):
            stages, snrs = zip(*sorted(rows[name].items()), strict=True)
            axis.plot([8 * n for n in stages], snrs, CURVES[name], label=name, markersize=4)
        axis.set(title=data, xlabel="bits a vector", xscale="log")
        axis.set_xticks([8, 16, 32, 64], ["8", "16", "32", "64"])
        axis.minorticks_off()
    axes[0].set_ylabel("test SNR, dB")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--sets", nargs="+", choices=list(OUR_STAGES), default=list(OUR_STAGES))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    peers.choose_faiss_blas()
    jobs = [Job("ours", data, n) for data in options.sets for n in OUR_STAGES[data][::-1]]
    jobs += [Job(name, data) for data in options.sets for name in list(CURVES)[-3:]]
    jobs += [job._replace(method="linear") for job in jobs if job.stages and job.data != "sift"]
    results: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    work = functools.partial(run, options.data, options.out)
    for job, figures in zip(jobs, run_jobs(work, jobs, options.workers), strict=True):
        for name, stages, value in figures:
            results[job.data][name][stages] = value
    for data, rows in results.items():
        names = filter(rows.__contains__, [*CURVES, *EXTRAS])
        table = [[name, *(rows[name].get(n, "") for n in PEER_STAGES)] for name in names]
        print_table(data, ["bits a vector", *(str(8 * n) for n in PEER_STAGES)], table)
    draw(results, options.out / "rate-distortion.png")


if __name__ == "__main__":
    main()
