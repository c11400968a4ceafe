"""Sharing out a kernel's rows among threads.

Numba's pool is OpenMP's where it can be, and so is the very pool that torch uses. A second pool
would compete with its threads as they spin. One small parallel loop serves every kernel, by calling
back into Python, because a parallel loop around each would take longer to compile than the kernel.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

from nnvq_torch.kernels.numba.compiling import kernel

WORK_A_THREAD = 1 << 21  # multiply-adds; for less, waking a thread costs more than it saves
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_pool = threading.Lock()  # Numba's fallback thread pool aborts if two threads enter it


def share_rows(function: Callable[..., None], rows: int, work: int, *args: Any) -> None:
    """Call `function(start, stop, *args)` on runs of rows that cover them all.

    The thread count is torch's, so forked DataLoader workers, which have one, stay off the pool.
    """
    allowed = torch.get_num_threads() if work >= 2 * WORK_A_THREAD else 1
    threads = min(allowed, rows, work // WORK_A_THREAD, numba.config.NUMBA_NUM_THREADS)
    if threads < 2:
        function(0, rows, *args)
        return
    # Python cannot raise through a callback, and an interrupt may even keep one from starting.
    errors: dict[int, BaseException] = dict.fromkeys(range(threads), KeyboardInterrupt())

    def run(part: int) -> None:
        try:
            function(rows * part // threads, rows * (part + 1) // threads, *args)
            del errors[part]
        except BaseException as error:
            errors[part] = error

    callback = _Callback(run)
    with _pool:
        hosts_threads = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            _in_parallel(ctypes.cast(callback, ctypes.c_void_p).value, threads)
        finally:
            numba.set_num_threads(hosts_threads)
            # Starting Numba's OpenMP pool resets the thread count that torch shares with it.
            if torch.get_num_threads() != allowed:
                torch.set_num_threads(allowed)
    for error in errors.values():
        raise error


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
