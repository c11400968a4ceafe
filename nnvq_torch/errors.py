"""The error for input that the caller can correct, and the checks that raise it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real


class InputError(ValueError):
    """A bad argument, config or file. The message is one line that names the cause.

    The commands print it and exit with status 2.

    Example:
        >>> from nnvq_torch import gauss_markov
        >>> try:
        ...     gauss_markov(0)
        ... except InputError as error:
        ...     print(error)
        vectors must be a whole number of at least 1, got 0
    """


class DamagedError(InputError):
    """Stored bytes that cannot be what was written."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Make the messages of errors in the block name `subject`, such as a file."""
    try:
        yield
    except DamagedError as error:
        raise InputError(f"{subject} is damaged: {error}") from None
    except InputError as error:
        if str(error).startswith(str(subject)):
            raise
        raise InputError(f"{subject}: {error}") from None


def check_int(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` if it is a whole number from `low` to `high`."""
    if type(value) is int and low <= value <= high:  # the usual case; the general test is slow
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number {_span(low, high)}, got {value!r}")
    return int(value)


def check_float(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`."""
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a finite number {_span(low, high)}, got {value!r}")
    return float(value)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Refuse a `value` that is none of `choices`."""
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise InputError(f"{name} must be one of {listed}, got {value!r}")


def is_list_of(value: object, *types: type) -> bool:
    """Whether `value` is a list or tuple whose items all have one of these types."""
    return isinstance(value, list | tuple) and all(
        isinstance(item, types) and not isinstance(item, bool) for item in value
    )


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
