"""How hard to look for codes."""

from typing import NamedTuple

MAX_BEAM = 1 << 12


class Search(NamedTuple):
    """The settings of one search.

    Args:
        beam: How many paths are kept.
        lookahead: How many later frames a code may depend on.
        stages: How many stages are used.
    """

    beam: int
    lookahead: int
    stages: int
