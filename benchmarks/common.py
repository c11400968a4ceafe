"""Timing, parallel jobs and tables."""

import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

_LEAST_SECONDS = 0.25
_RSS_MEGABYTES = (1 if sys.platform == "darwin" else 1024) / 1e6
# A small process in between, since a child's peak memory starts from its parent's.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def best_seconds(work: Callable[[], object], repeats: int = 5, budget: float = 3.0) -> float:
    """The fastest of `repeats` calls after a warm-up; fewer if they outlast `budget` seconds.

    A quick call is repeated for longer, which also lets the last library's threads go to sleep.
    """
    times: list[float] = []
    total = 0.0
    while len(times) < 2 or total < _LEAST_SECONDS or (len(times) <= repeats and total < budget):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        total += times[-1]
    return min(times[1:])


def milliseconds(seconds: float) -> str:
    """Two or three figures."""
    return f"{1000 * seconds:.2g}" if seconds < 0.01 else f"{1000 * seconds:.0f}"


def peak_megabytes() -> float:
    """The most memory that this process has held. A child starts from its parent's figure."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_MEGABYTES


def run_command(arguments: str, folder: str, status: int = 0) -> tuple[float, float]:
    """The seconds and peak megabytes of `nnvq arguments`, from a cold start in `folder`."""
    command = [
        sys.executable,
        "-c",
        _MEASURE,
        sys.executable,
        "-m",
        "nnvq_torch",
        *arguments.split(),
    ]
    done = subprocess.run(command, cwd=folder, check=False, capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(done.stderr)
    seconds, peak = map(float, done.stdout.split()[-2:])
    return seconds, peak * _RSS_MEGABYTES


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
