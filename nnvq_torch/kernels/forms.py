"""The choice between a primitive's torch form and its Numba or Triton form."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from nnvq_torch._utils.threads import sleeping_threads
from nnvq_torch._utils.tracing import compiling, exporting

Function = TypeVar("Function", bound=Callable[..., Any])

_OLDEST_GPU = (8, 0)  # Ampere, the oldest that Triton supports
_SMALL_STEP = 1 << 28  # multiply-adds
_library = torch.library.Library("nnvq", "DEF")
_torch_only = os.environ.get("NNVQ_KERNELS", "").lower() == "torch"
_broken: set[str] = set()


class KernelWarning(RuntimeWarning):
    """Numba or Triton is installed but failed, so the slower torch forms run instead."""


@contextmanager
def torch_kernels() -> Iterator[None]:
    """Within this block, use plain torch in place of the Numba and Triton kernels.

    The environment variable `NNVQ_KERNELS=torch` does the same for a whole process.

    Returns:
        A context manager.

    Example:
        >>> from nnvq_torch import nearest
        >>> with torch_kernels():
        ...     nearest(torch.tensor([[0.9]]), torch.tensor([[0.0], [1.0]]))
        tensor([1])
    """
    global _torch_only
    before, _torch_only = _torch_only, True
    try:
        yield
    finally:
        _torch_only = before


def choose_form(x: Tensor) -> str:
    """The form for input like `x`: "numba", "triton" or "torch"."""
    # Subclasses, such as the fake tensors of a tracer, may hold no memory for a kernel to read.
    if x.dtype is not torch.float32 or type(x) not in (Tensor, nn.Parameter) or exporting():
        return "torch"
    form = _form_of_device(x.device)
    return form if _is_usable(form) else "torch"


def _is_usable(form: str) -> bool:
    """Whether the kernels of `form` are wanted, installed, and not known to fail."""
    return not _torch_only and form not in _broken and _is_installed(form)


def try_form(form: str, module: str, name: str, *args: Any) -> Any:
    """Call a function of `kernels.<form>.<module>`; NotImplemented if it declines or fails."""
    if not _is_usable(form):
        return NotImplemented
    try:
        return getattr(_kernels(form, module), name)(*args)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # importing, compiling and caching can each fail in many ways
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"{form} failed, so torch runs instead ({cause})", KernelWarning, 2)
        _broken.add(form)
        return NotImplemented


def run_on_arrays(definition: Callable[..., None], *args: Any) -> None:
    """Call the Numba form of a function that fills NumPy arrays; failing that, the function."""
    module = definition.__module__.rpartition(".")[2]
    if try_form("numba", module, definition.__name__, *args) is NotImplemented:
        with torch.device("cpu"):
            definition(*args)


def primitive(empty_result: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function in plain torch the definition of a primitive, which has no gradient.

    Its first argument decides the form. In a compiled graph it is the operator `nnvq::<name>`,
    for which `empty_result` gives the shapes. The definition stays at hand as `__wrapped__`.
    """

    def register(definition: Function) -> Function:
        module, name = definition.__module__.rpartition(".")[2], definition.__name__

        def run(*args: Any) -> Any:
            form = choose_form(args[0])
            result = NotImplemented if form == "torch" else try_form(form, module, name, *args)
            if result is not NotImplemented:
                return result
            with torch.no_grad():
                return definition(*args)

        _library.define(name + torch.library.infer_schema(definition, mutates_args=()))
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, empty_result, "Meta")
        operator = getattr(torch.ops.nnvq, name).default

        @functools.wraps(definition)
        def call(*args: Any) -> Any:
            # An eager call goes round the dispatcher, which would cost more than a small search.
            return operator(*args) if compiling() else run(*args)

        return cast(Function, call)

    return register


def small_steps(x: Tensor, multiply_adds: int = 0) -> AbstractContextManager[None]:
    """`sleeping_threads`, for a loop on tensors like `x` whose heavy work is in the kernels.

    Nothing changes if a step leaves torch so many `multiply_adds` that it gains from threads.
    """
    is_small = choose_form(x) != "torch" and multiply_adds <= _SMALL_STEP
    return sleeping_threads() if is_small else nullcontext()


def block_elements(device: torch.device) -> int:
    """How many numbers to work on at once: a CPU wants them in cache, a GPU wants few launches."""
    return 1 << 19 if device.type == "cpu" else 1 << 24


@functools.cache
def _form_of_device(device: torch.device) -> str:
    if device.type == "cuda" and torch.version.hip is None:
        return "triton" if torch.cuda.get_device_capability(device) >= _OLDEST_GPU else "torch"
    return "numba" if device.type == "cpu" else "torch"


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def _kernels(form: str, module: str) -> Any:
    """Importing a module of kernels, and Numba or Triton with it, waits for its first use."""
    return importlib.import_module(f"{__package__}.{form}.{module}")
