"""Keeping a long run of small operations fast on a machine that is busy with other work.

OpenMP's threads spin as they wait for each other. When one has lost its core to another process,
every small parallel operation then costs a whole time slice.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Threads(threading.local):
    sleeping = 0  # how many the kernels have in place of torch's, within `sleeping_threads`


_threads = _Threads()


def sleeping_threads() -> AbstractContextManager[None]:
    """A block in which torch has one thread, and the Numba kernels have ones that sleep when idle.

    Unlike `torch.set_num_threads`, this sets only the counts that belong to the calling thread.
    """
    return nullcontext() if _waiting_was_chosen() else one_thread()


def _waiting_was_chosen() -> bool:
    """Whether the process was started with a choice of how OpenMP's threads wait."""
    return "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ


def hosts_threads() -> AbstractContextManager[None]:
    """A block that undoes `sleeping_threads`, for the host's own code."""
    return _using(_threads.sleeping, 0) if _threads.sleeping else nullcontext()


def sleeping_count() -> int:
    """How many sleeping threads the kernels may use; 0 if they are to share torch's."""
    return _threads.sleeping


def on_all_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, on as many sleeping threads as torch has. It should free the GIL.

    Torch keeps to one thread within each call.
    """
    threads = min(len(items), _threads.sleeping or torch.get_num_threads())

    def run(part: int) -> list[Result]:
        with one_thread():
            return [function(item) for item in items[part::threads]]

    parts = on_sleeping_threads(run, threads)
    return [parts[index % threads][index // threads] for index in range(len(items))]


def on_sleeping_threads(run: Callable[[int], Result], threads: int) -> list[Result]:
    """`run` of each number below `threads`. This thread takes the first."""
    others = {part: _executor(os.getpid()).submit(run, part) for part in range(1, threads)}
    # A job that can still be cancelled found no free core to start on.
    return [run(0), *(run(part) if job.cancel() else job.result() for part, job in others.items())]


def one_thread() -> AbstractContextManager[None]:
    """`sleeping_threads`, however the process was started."""
    if not hasattr(_runtime(), "omp_set_num_threads"):
        return nullcontext()
    return _using(1, _threads.sleeping or torch.get_num_threads())


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, as a fork inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), "nnvq")


@contextmanager
def keeping_openmp_count() -> Iterator[None]:
    """A block after which this thread's OpenMP count is as it was."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            getattr(_runtime(), "omp_set_num_threads", torch.set_num_threads)(before)


@contextmanager
def _using(torch_threads: int, sleeping: int) -> Iterator[None]:
    set_mkl_count = getattr(_runtime(), "MKL_Set_Num_Threads_Local", int)  # it returns the last one
    with keeping_openmp_count():
        _runtime().omp_set_num_threads(torch_threads)
        before, _threads.sleeping = (set_mkl_count(torch_threads), _threads.sleeping), sleeping
        try:
            yield
        finally:
            set_mkl_count(before[0])
            _threads.sleeping = before[1]


@functools.cache
def _runtime() -> ctypes.CDLL:
    """Torch's own library, through which the OpenMP and MKL that it links can be reached."""
    return ctypes.CDLL(torch._C.__file__)
