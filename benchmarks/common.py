"""Timing, parallel jobs and tables."""

import itertools
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch


def best_seconds(work: Callable[[], object], repeats: int = 5, budget: float = 3.0) -> float:
    """The fastest of `repeats` calls after a warm-up; fewer if they outlast `budget` seconds."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= repeats and sum(times) < budget):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def peak_megabytes() -> float:
    """The most memory that this process has held. A child starts from its parent's figure."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def with_numba(fused: bool) -> Any:
    """A context in which the kernels take their fused or their torch form."""
    return mock.patch("nnvq_torch.kernels.fused.installed", return_value=fused)


def run_jobs(function: Callable[..., Any], jobs: Sequence[Any], workers: int | None) -> list[Any]:
    """`function(job)` for each job, on one core each: small models gain little from more."""
    one_core = mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with one_core, ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, jobs))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A Markdown table, with floats to two decimals."""
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
