"""Compile options for the Numba kernels, and how they share out rows among threads."""

import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

inlined = numba.njit(inline="always", error_model="numpy")

MIN_THREADED_WORK = 1 << 21  # multiply-adds; below this, waking threads costs more than it saves
_pool = threading.Lock()  # Numba's fallback thread pool aborts if two threads enter it


def _sources_digest() -> str:
    """A hash of every file that a kernel may take code or constants from."""
    digest = hashlib.sha256()
    folder = Path(__file__).parent
    for path in sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_SOURCES = _sources_digest()


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk."""
    options |= {"nogil": True, "error_model": "numpy"}
    # Numba names its cache files after this, and by itself watches only the function's own file.
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # a read-only system has nowhere to keep it
        return numba.njit(function, **options)


def inner_kernel(function: Callable[..., Any]) -> Any:
    """`kernel` for other kernels to call. It allocates nothing, so it counts no references."""
    return kernel(function, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """`kernel`, free to reorder sums so that they use whole registers."""
    return kernel(function, fastmath={"reassoc", "contract"})


def threaded_kernel(function: Callable[..., Any]) -> Any:
    """`kernel`, with `prange` loops shared among threads."""
    return kernel(function, parallel=True)


def array(tensor: Tensor) -> Any:
    """The tensor's values, C-contiguous; a view of them if they already are."""
    return tensor.contiguous().numpy(force=True)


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
        hosts_threads = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            threaded(threads, rows, *args)
        finally:
            numba.set_num_threads(hosts_threads)
            # Starting Numba's OpenMP pool resets the thread count that torch shares with it.
            if torch.get_num_threads() != allowed:
                torch.set_num_threads(allowed)
