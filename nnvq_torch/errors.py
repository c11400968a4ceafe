"""The error for input that the caller can correct, and the checks that raise it."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """A bad argument, config or file. The message is one line that names the cause."""


def check_int(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number {_span(low, high)}, got {value!r}")
    return int(value)


def check_float(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`."""
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a finite number {_span(low, high)}, got {value!r}")
    return float(value)


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
