"""How a text file writes its table, so that it can be written in the same way again."""

import re
from dataclasses import dataclass, field

from nnvq_torch.data.framing import SEPARATORS, check_encoding
from nnvq_torch.errors import InputError, check_choice, is_list_of

# Bytes that are not text in a file's encoding travel as these private characters, since pyarrow
# takes only valid Unicode, and Python's own stand-ins are not.
_ESCAPED, _PRIVATE = re.compile("[\udc80-\udcff]"), re.compile("[\U0010fe80-\U0010feff]")
_SHIFT = 0x10FE80 - 0xDC80
NUMBER_FORMAT = re.compile(r"(\.\d{1,2}[feE]|\.0|)")


@dataclass(frozen=True)
class TextStyle:
    """The defaults are those of a table that never was text."""

    encoding: str = "utf-8"
    separator: str = ","  # a space stands for any run of spaces and tabs
    decimal: str = "."
    newline: str = "\n"
    above: str = ""  # all that comes before the first row, with any byte order mark
    padded: bool = False  # a space follows each separator
    quoted: list[int] = field(default_factory=list)  # the columns that are always in quotes
    # Each column's: as for `format`, or else the shortest, which is ".0" if 5 is written 5.0.
    formats: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        check_choice("separator", self.separator, SEPARATORS)
        check_choice("decimal", self.decimal, (".", ","))
        check_choice("newline", self.newline, ("\n", "\r\n", "\r"))
        is_sound = isinstance(self.above, str) and is_list_of(self.quoted, int)
        if not is_sound or not all(map(NUMBER_FORMAT.fullmatch, self.formats)):
            raise InputError("the style of a table is not valid")


def to_unicode(text: str) -> str:
    """Text that was decoded with "surrogateescape", as valid Unicode."""
    return text if text.isascii() else _ESCAPED.sub(lambda m: chr(ord(m[0]) + _SHIFT), text)


def from_unicode(text: str) -> str:
    """Undo `to_unicode`."""
    return text if text.isascii() else _PRIVATE.sub(lambda m: chr(ord(m[0]) - _SHIFT), text)
