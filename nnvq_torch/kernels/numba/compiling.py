"""How the Numba kernels are compiled and cached, and the arrays that they take."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # they are slow to compile
inlined = numba.njit(forceinline=True, error_model="numpy", _nrt=False, **_NO_WRAPPERS)


_register = functools.cache(register_jitable(forceinline=True, error_model="numpy", _nrt=False))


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
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    # Numba names its cache files after this, and by itself watches only the function's own file.
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # a read-only system has nowhere to keep it
        return numba.njit(function, **options)


def inner_kernel(function: Callable[..., Any]) -> Any:
    """`kernel` for other kernels to call. It allocates nothing, so it counts no references."""
    return kernel(function, _nrt=False, **_NO_WRAPPERS)


def allocating_kernel(function: Callable[..., Any]) -> Any:
    """`kernel` for other kernels to call, which may allocate."""
    return kernel(function, **_NO_WRAPPERS)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """`kernel`, free to reorder sums so that they use whole registers."""
    return kernel(function, fastmath={"reassoc", "contract"})


def allow_calls(*functions: Callable[..., Any]) -> None:
    """Let kernels call these plain Python functions, which allocate nothing."""
    for function in functions:
        _register(function)


def array(tensor: Tensor) -> Any:
    """The tensor's values, C-contiguous; a view of them if they already are."""
    return tensor.contiguous().numpy(force=True)
