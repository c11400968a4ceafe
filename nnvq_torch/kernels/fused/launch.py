"""Compile options for the fused kernels, and how they share out rows among threads."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

inlined = numba.njit(inline="always", error_model="numpy")

MIN_THREADED_WORK = 1 << 21  # multiply-adds; below this, waking threads costs more than it saves
_pool = threading.Lock()  # Numba's fallback thread pool aborts if two threads enter it


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # a read-only system has nowhere to keep it
        return numba.njit(function, **options)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """`kernel`, free to reorder sums so that they use whole registers."""
    return kernel(function, fastmath={"reassoc", "contract"})


def threaded_kernel(function: Callable[..., Any]) -> Any:
    """`kernel`, with `prange` loops shared among threads."""
    return kernel(function, parallel=True)


def launch(
    serial: Callable[..., None], threaded: Callable[..., None], rows: int, work: int, *args: Any
) -> None:
    """Call `serial(0, rows, *args)`, or `threaded(threads, rows, *args)` if `work` is large.

    The thread count is torch's, so forked DataLoader workers, which have one, stay off the pool.
    """
    allowed = torch.get_num_threads() if work >= MIN_THREADED_WORK else 1
    threads = min(allowed, rows, numba.config.NUMBA_NUM_THREADS)
    if threads < 2:
        serial(0, rows, *args)
        return
    with _pool:
        numba.set_num_threads(threads)
        threaded(threads, rows, *args)
        # Starting Numba's OpenMP pool resets the thread count that torch shares with it.
        if torch.get_num_threads() != allowed:
            torch.set_num_threads(allowed)
