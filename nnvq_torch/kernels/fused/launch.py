"""Compile options for the fused kernels, and how they share out rows among threads."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
threaded_kernel = numba.njit(cache=True, nogil=True, parallel=True)
inlined = numba.njit(inline="always", error_model="numpy")

_MIN_THREADED_WORK = 1 << 19  # multiply-adds; below this, waking threads costs more than it saves
_pool = threading.Lock()  # Numba's fallback thread pool aborts if two threads enter it


def launch(
    serial: Callable[..., None], threaded: Callable[..., None], rows: int, work: int, *args: Any
) -> None:
    """Call `serial(0, rows, *args)`, or `threaded(threads, rows, *args)` if `work` is large.

    The thread count is torch's, so forked DataLoader workers, which have one, stay off the pool.
    """
    allowed = torch.get_num_threads()
    threads = min(allowed, rows, numba.config.NUMBA_NUM_THREADS)
    if threads < 2 or work < _MIN_THREADED_WORK:
        serial(0, rows, *args)
        return
    with _pool:
        numba.set_num_threads(threads)
        threaded(threads, rows, *args)
        # Starting Numba's OpenMP pool resets the thread count that torch shares with it.
        if torch.get_num_threads() != allowed:
            torch.set_num_threads(allowed)
