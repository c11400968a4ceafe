"""Numbers as people and programs write them."""

import contextlib
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nnvq_torch.errors import InputError

_PLAIN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_IS_PLAIN = re.compile(_PLAIN).fullmatch
_IS_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}([,'\u2019\xa0\u202f])\d{3}(\1\d{3})*(\.\d*)?"
).fullmatch
_MAY_BE_NUMBER = re.compile(r"[-+(\s\N{MINUS SIGN}]*[\d.,][^:]*").fullmatch
_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-|\N{MINUS SIGN}(.*)")
_FORTRAN_EXPONENT = re.compile(r"(?<=\d)[dD](?=[-+]\d+$)")
_FROM_FULL_WIDTH = {ord(mark) + 0xFEE0: mark for mark in "+,-."}  # `float` takes such digits itself
_AMPLE_EVIDENCE = 100  # cells with a point or a comma
_SWAP_MARKS = str.maketrans(",.", ".,")
_SWAP_MARK_BYTES = bytes.maketrans(b",.", b".,")
_TAIL = re.compile(r"[^.,]*(?:[.,](\d*))?(?:([eE])[-+]?\d+)?")
# What programs write where they have no value.
NO_VALUE = (
    r"(?i)\s*([-+]?(nan|inf|infinity)|n/?a|n\.a\.|nat|null|none|nil|missing|invalid|err(or)?|ovf"
    r"|overflow|#(div/0!|n/a|name\?|null!|num!|ref!|value!|nv|wert!|##+)|[-?*.]*)\s*"
)
_IS_NO_VALUE = re.compile(NO_VALUE).fullmatch


class Marks(NamedTuple):
    """A file's decimal mark, and whether the other one may stand between thousands."""

    decimal: str = "."
    grouped: bool = True

    def number(self, cell: str) -> float:
        """The cell's value, or NaN if it is not a number."""
        text = cell.strip() if cell.isascii() else cell.strip().translate(_FROM_FULL_WIDTH)
        text = text.translate(_SWAP_MARKS) if self.decimal == "," else text
        if _IS_PLAIN(text):
            return float(text)
        if negative := _NEGATIVE.fullmatch(text):
            text = "-" + "".join(negative.groups(""))
        if self.grouped and (groups := _IS_GROUPED(text)):
            text = text.replace(groups[1], "")
        text = _FORTRAN_EXPONENT.sub("e", text)
        return float(text) if _IS_PLAIN(text) else math.nan

    def numbers(self, cells: pa.Array) -> NDArray[np.float64]:
        """`number` of each cell, but at pyarrow's speed for all that are plain."""
        text = swap_marks(cells) if self.decimal == "," else cells
        # A cast is slow to fail, so it is tried only where no character is out of place.
        strays = bytes(text.buffers()[2] or b"").translate(None, b"0123456789.-+eE")
        text = pc.ascii_trim_whitespace(text) if strays else text
        if not strays.strip(b" "):
            with contextlib.suppress(pa.ArrowInvalid):
                return _to_floats(text, pc.greater(pc.binary_length(text), 0))
        is_plain = pc.fill_null(pc.match_substring_regex(text, f"^{_PLAIN}$"), False)
        values, others = _to_floats(text, is_plain), pc.invert(is_plain)
        distinct = pc.dictionary_encode(pc.fill_null(cells.filter(others), ""))
        found = np.array([self.number(cell) for cell in distinct.dictionary.to_pylist()])
        values[others.to_numpy(zero_copy_only=False)] = found[distinct.indices.to_numpy()]
        return values


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark."""
    if _IS_PLAIN(cell):
        return True
    if not _MAY_BE_NUMBER(cell) or cell.endswith(","):  # a separator, not a mark
        return False
    return not (math.isnan(Marks(".").number(cell)) and math.isnan(Marks(",").number(cell)))


def is_word(cell: str) -> bool:
    """Whether the cell is neither a number nor a way to say that there is none."""
    return not is_number(cell) and not _IS_NO_VALUE(cell)


def find_marks(cells: Iterable[str], decimal: str | None) -> Marks:
    """The marks of a file with these cells. `decimal` is the user's choice, if any."""
    only = {".": 0, ",": 0}  # how many cells can be read with just that decimal mark
    doubtful = None
    for count, cell in enumerate(cell for cell in cells if "," in cell or "." in cell):
        if count >= _AMPLE_EVIDENCE and (any(only.values()) or not doubtful):
            break
        fits = [mark for mark in only if not math.isnan(Marks(mark).number(cell))]
        if len(fits) == 1:
            only[fits[0]] += 1
        elif fits and "," in cell:
            doubtful = cell
    if decimal is None and doubtful and not any(only.values()):
        raise InputError(
            f"the comma in {doubtful!r} may mark decimals or thousands: "
            "set data.decimal=, for decimals, or data.decimal=. for thousands"
        )
    is_known = decimal is not None or any(only.values())
    decimal = decimal or max(only, key=only.__getitem__)
    return Marks(decimal, grouped=is_known and not only[decimal.translate(_SWAP_MARKS)])


def find_format(cells: list[str]) -> str:
    """The `TextStyle` format of a column with these numbers."""
    tails = {
        (len(tail[1] or ""), tail[2] or "f") for cell in cells if (tail := _TAIL.fullmatch(cell))
    }
    if len(tails) == 1 and min(tails)[0] < 100:
        return ".{}{}".format(*min(tails))
    return "" if any(cell.lstrip("-").isdigit() for cell in cells) else ".0"


def format_numbers(values: NDArray[np.float64], form: str) -> list[str]:
    """The values as text in a `TextStyle` format, with decimal points."""
    if form not in ("", ".0"):
        return list(map(f"%{form}".__mod__, values.tolist()))
    texts = list(map(repr, values.tolist()))
    return texts if form else [text.removesuffix(".0") for text in texts]


def swap_marks(cells: pa.Array) -> pa.Array:
    """Each comma as a point, and each point as a comma."""
    validity, offsets, content = cells.buffers()
    swapped = pa.py_buffer(bytes(content or b"").translate(_SWAP_MARK_BYTES))
    buffers = [validity, offsets, swapped]
    return pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)


def _to_floats(text: pa.Array, wanted: pa.Array) -> NDArray[np.float64]:
    if wanted.false_count:
        text = pc.if_else(wanted, text, pa.scalar(None, text.type))
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False, writable=True)
