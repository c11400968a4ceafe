"""Sharing out a kernel's rows among threads.

Numba's pool is OpenMP's where it can be, and so is the very pool that torch uses. Any other would
compete with its threads as they spin, so ours is only for when torch has been kept off them.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

from nnvq_torch._utils.threads import keeping_openmp_count, on_sleeping_threads, sleeping_count
from nnvq_torch.kernels.numba.compiling import kernel

WORK_A_THREAD = 1 << 21  # multiply-adds; for less, waking a thread costs more than it saves
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_pool = threading.Lock()  # Numba's fallback thread pool aborts if two threads enter it


def share_rows(function: Callable[..., None], rows: int, work: int, *args: Any) -> None:
    """Call `function(start, stop, *args)` on runs of rows that cover them all.

    The thread count is torch's, so forked DataLoader workers, which have one, stay off the pool.
    """
    threads = min(rows, work // WORK_A_THREAD, numba.config.NUMBA_NUM_THREADS)
    threads = min(threads, sleeping_count() or torch.get_num_threads()) if threads > 1 else 1
    if threads == 1:
        function(0, rows, *args)
        return

    def run(part: int) -> None:
        function(rows * part // threads, rows * (part + 1) // threads, *args)

    (on_sleeping_threads if sleeping_count() else _on_torchs_threads)(run, threads)


def _on_torchs_threads(run: Callable[[int], None], threads: int) -> None:
    """One loop serves every kernel by calling back: a loop around each would be slow to compile."""
    # Python cannot raise through a callback, and an interrupt may even keep one from starting.
    errors: dict[int, BaseException] = dict.fromkeys(range(threads), KeyboardInterrupt())

    @_Callback
    def callback(part: int) -> None:
        try:
            run(part)
            del errors[part]
        except BaseException as error:
            errors[part] = error

    with _pool:
        _start_numbas_pool()
        hosts_count = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            _in_parallel(ctypes.cast(callback, ctypes.c_void_p).value, threads)
        finally:
            numba.set_num_threads(hosts_count)
    for error in errors.values():
        raise error


@functools.cache
def _start_numbas_pool() -> None:
    with keeping_openmp_count():  # starting it resets the count that torch shares with it
        numba.get_num_threads()


@intrinsic
def _call(_: Any, address: Any, part: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return numba.void(numba.intp, numba.int64), emit


def _call_each(address: int, threads: int) -> None:
    for part in numba.prange(threads):
        _call(address, numba.int64(part))


_in_parallel = kernel(_call_each, parallel=True)
