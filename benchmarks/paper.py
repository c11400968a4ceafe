"""Tables 1 and 2 and Fig. 4 of Ma, Nishi and Wei, rerun beside the published figures."""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from benchmarks.common import best_seconds, print_table, run_jobs
from nnvq_torch import NNVQ, CodebookVQ, PredictiveNNVQ, Quantizer, gauss_markov, snr_db
from nnvq_torch.data.gauss_markov import block_bound_db, shannon_lower_bound_db

SEEDS = range(5)
BITS = (1, 2, 3, 4)
STEPS = 1500
NNVQ_TEMPERATURE, LBG_TEMPERATURE = 0.3, 1.0
STREAM = 2000  # vectors in each test stream

PAPER_TABLE_1 = {
    "LBG": (3.18, 5.92, 8.18, 9.00),
    "FNNVQ": (3.16, 5.81, 8.10, 8.87),
    "RNNVQ": (3.18, 5.91, 8.17, 9.00),
    "SA LBG": (3.62, 6.76, 8.97, 10.05),
    "SA FNNVQ": (3.93, 6.93, 9.07, 10.16),
    "SA RNNVQ": (4.64, 7.66, 9.99, 11.26),
}
PAPER_TABLE_2 = {  # test SNR, in the order of `table_2_jobs`
    1: (8.40, 8.53, 9.06, 9.21),
    2: (10.17, 10.54, 11.40, 11.64),
    4: (10.17, 10.52, 11.40, 11.65),
    6: (10.28, 10.63, 11.41, 11.77),
    8: (10.16, 10.55, 11.36, 11.65),
}


class Job(NamedTuple):
    kind: str  # LBG, FNNVQ, RNNVQ or predictive
    bits: int
    annealed: bool = True
    hidden: int | None = None
    learn_codebook: bool = True
    dim: int = 4
    seed: int = 0


def fit(job: Job) -> Quantizer:
    train, size = gauss_markov(400_000, job.dim, seed=2 * job.seed), 2**job.bits
    if job.kind == "LBG":
        model: Quantizer = CodebookVQ(job.dim, size)
        return model.fit(train, job.seed, steps=50, temperature=job.annealed * LBG_TEMPERATURE)
    if job.kind == "predictive":
        model = PredictiveNNVQ(job.dim, size, hidden=32, beam=16)
        return model.fit(train, job.seed, steps=STEPS, augment=0, window=32, batch_size=32)
    shape = {"hidden": job.hidden, "recurrent": job.kind == "RNNVQ"}
    model = NNVQ(job.dim, size, learn_codebook=job.learn_codebook, **shape)
    temperature = job.annealed * NNVQ_TEMPERATURE
    return model.fit(train, job.seed, steps=STEPS, window=16, augment=0, temperature=temperature)


def fresh_data(job: Job, vectors: int = 400_000) -> torch.Tensor:
    return gauss_markov(vectors, job.dim, seed=2 * job.seed + 1).view(-1, STREAM, job.dim)


def measure(model: Quantizer, x: torch.Tensor) -> float:
    return snr_db(x, model.decode(model.encode(x)))


def run(job: Job) -> float:
    return measure(fit(job), fresh_data(job))


def table_1_job(column: str, bits: int, seed: int) -> Job:
    annealed, kind = column.startswith("SA"), column.split()[-1]
    if kind == "default":
        return Job("RNNVQ", bits, annealed, seed=seed)
    return Job(kind, bits, annealed, hidden=2, learn_codebook=False, seed=seed)


def table_2_jobs(hidden: int) -> list[Job]:
    return [
        Job(kind, 4, hidden=hidden, learn_codebook=learn)
        for kind in ("FNNVQ", "RNNVQ")
        for learn in (False, True)
    ]


def figure_4_jobs(kind: str) -> list[Job]:
    return [Job(kind, dim, dim=dim) for dim in range(1, 9)]


def report_table_1(snr: dict[Job, float]) -> None:
    def seeds(column: str, bits: int) -> list[float]:
        return [snr[table_1_job(column, bits, seed)] for seed in SEEDS]

    def gain(column: str, bits: int) -> str:
        gains = list(map(float.__sub__, seeds(f"SA {column}", bits), seeds(column, bits)))
        return f"{statistics.mean(gains):+.3f} ± {statistics.stdev(gains):.3f}"

    rows = [
        [bits]
        + [
            f"{statistics.mean(seeds(c, bits)):.2f} ({p[bits - 1]:.2f})"
            for c, p in PAPER_TABLE_1.items()
        ]
        + [statistics.mean(seeds("default", bits))]
        for bits in BITS
    ]
    print_table("Table 1: ours (the paper's)", ["bits", *PAPER_TABLE_1, "default `NNVQ`"], rows)
    columns = ["LBG", "FNNVQ", "RNNVQ", "default"]
    rows = [[bits, *(gain(column, bits) for column in columns)] for bits in BITS]
    print_table("Gain from annealing: mean ± deviation over seeds", ["bits", *columns], rows)


def report_table_2(snr: dict[Job, float]) -> None:
    header = ["hidden", "FNN, fixed", "FNN, trained", "RNN, fixed", "RNN, trained"]
    rows = [
        [hidden]
        + [f"{snr[job]:.2f} ({p:.2f})" for job, p in zip(table_2_jobs(hidden), paper, strict=True)]
        for hidden, paper in PAPER_TABLE_2.items()
    ]
    print_table("Table 2: ours (the paper's)", header, rows)


def report_figure_4(snr: dict[Job, float], path: Path) -> None:
    dims = range(1, 9)
    curves = {
        "LBG": [snr[job] for job in figure_4_jobs("LBG")],
        "NNVQ": [snr[job] for job in figure_4_jobs("RNNVQ")],
        "PredictiveNNVQ, beam 16": [snr[job] for job in figure_4_jobs("predictive")],
        "eq. 12": [block_bound_db(0.9, 1, dim) for dim in dims],
        "eq. 11": [shannon_lower_bound_db(0.9, 1) for _ in dims],
    }
    print_table("Fig. 4", ["dim", *map(str, dims)], [[name, *c] for name, c in curves.items()])
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axis = figure.subplots()
    for name, curve in curves.items():
        axis.plot(dims, curve, "--" if name.startswith("eq") else "o-", label=name)
    axis.set(xlabel="dimension", ylabel="test SNR, dB", ylim=(8, 13.5))
    axis.set_title("Gauss-Markov source, a = 0.9, 1 bit a sample")
    axis.legend()
    figure.savefig(path, dpi=100)


def costs(dim: int) -> list[list[Any]]:
    """The paper's claim that the networks store less and encode faster than LBG."""
    job = Job("RNNVQ", dim, hidden=dim, dim=dim)
    nnvq, lbg, x = fit(job), fit(job._replace(kind="LBG")), fresh_data(job)
    assert isinstance(nnvq, NNVQ)
    words = 2**dim * dim
    encoder, decoder = (
        sum(weight.numel() for weight in net.parameters()) for net in (nnvq.encoder, nnvq.decoder)
    )
    ways = [
        ("LBG", lbg, words),
        ("NNVQ, search", nnvq, f"{decoder} + {words}"),
        ("NNVQ, encoder network", nnvq, f"{encoder + decoder} + {words}"),
    ]
    rows = []
    for name, model, stored in ways:
        nnvq.use_encoder = name.endswith("network")
        seconds = best_seconds(lambda model=model: model.encode(x))
        nanoseconds = f"{1e9 * seconds / x[..., 0].numel():.0f}"
        rows.append([f"{dim}, {2**dim}", name, stored, nanoseconds, measure(model, x)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    columns = [*PAPER_TABLE_1, "default", "SA default"]
    jobs = [job for kind in ("predictive", "RNNVQ", "LBG") for job in figure_4_jobs(kind)]
    jobs += [table_1_job(c, bits, seed) for c in columns for bits in BITS for seed in SEEDS]
    jobs += [job for hidden in PAPER_TABLE_2 for job in table_2_jobs(hidden)]
    jobs = list(dict.fromkeys(jobs))
    snr = dict(zip(jobs, run_jobs(run, jobs, options.workers), strict=True))
    report_table_1(snr)
    report_table_2(snr)
    report_figure_4(snr, options.out / "paper-figure-4.png")
    header = ["dim, codewords", "model", "numbers stored", "ns a vector", "SNR dB"]
    rows = [row for rows in run_jobs(costs, [4, 8], workers=1) for row in rows]
    print_table("Storage and encoding time, on one core", header, rows)


if __name__ == "__main__":
    main()
