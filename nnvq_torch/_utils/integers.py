"""Whole-number arithmetic."""

from typing import Any, TypeVar

Count = TypeVar("Count", bound=Any)


def ceil_div(count: Count, step: Any) -> Count:
    """How many steps cover `count`, which may also be an array."""
    return (count + step - 1) // step
