"""What a compressed file says about its content. docs/format.md gives the layout."""

import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.data.framing import MAX_RATE, MIN_RATE
from nnvq_torch.data.source import MAX_COLUMNS, Description, Kind, Tile, Tiling
from nnvq_torch.data.text.style import TextStyle
from nnvq_torch.entropy.bits import Cursor, number_bytes
from nnvq_torch.errors import DamagedError, InputError, is_list_of
from nnvq_torch.shipped import FINGERPRINT_BYTES

FORMAT_VERSION = 2
MAX_VALUES = 1 << 44  # in a file
MAX_BLOCK_VALUES = 1 << 26
MAX_RANK = 8
MAX_DETAIL_BYTES = 1 << 26
_SNR_OFFSET = 20_001  # in hundredths of a dB; 0 is "not measured"
_DTYPES = "bool float16 float32 float64".split()
_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_SUFFIXES = ".csv .tsv .tab .txt .dat .parquet .npz .safetensors".split()
# The fields that are stored as JSON, each with a test of what may stand there.
_DETAILS = {
    "names": lambda value: is_list_of(value, str),
    "order": lambda value: is_list_of(value, int),
    "block_lengths": lambda value: is_list_of(value, int) and min(value) >= 0,
    "dtype": lambda value: value in _DTYPES,
    "suffix": lambda value: value in _SUFFIXES,
    "array_name": lambda value: isinstance(value, str),
    "has_attachment": lambda value: value is True,
    "style": lambda value: isinstance(value, dict),
}


@dataclass(frozen=True)
class Header(Description):
    """`shape` is that of the output. The model coded `[sequences, rows, len(coded_columns)]`."""

    fingerprint: bytes = bytes(FINGERPRINT_BYTES)
    block_sequences: int = 1
    block_rows: int = 1
    overlap: int = 0  # rows that a block shares with the next
    block_lengths: list[int] | None = None  # the rows of each block, if they are a table's own
    has_attachment: bool = False  # which then comes before the blocks
    snr_db: float | None = None
    version: int = FORMAT_VERSION

    @property
    def rows(self) -> int:
        """The length of each sequence, as the model saw it."""
        if self.kind == Kind.AUDIO:
            return ceil_div(self.length * self.coded_rate, self.rate)
        return self.length

    @property
    def tiling(self) -> Tiling:
        """The size of a full block."""
        return Tiling(self.block_sequences, self.block_rows, self.overlap)

    @property
    def block_count(self) -> int:
        """How many tiles there are."""
        if self.block_lengths:
            return len(self.block_lengths)
        groups = range(0, self.sequences, self.block_sequences)
        return len(groups) * len(self.tiling.first_rows(self.rows))

    def tiles(self) -> Iterator[Tile]:
        """What each block holds, in order."""
        if not self.block_lengths:
            yield from self.tiling.tiles(self.sequences, self.rows)
        first = 0
        for rows in self.block_lengths or []:
            yield Tile(1, first, rows)
            first += rows

    def to_bytes(self) -> bytes:
        """The stored form."""
        snr = 0 if self.snr_db is None else round(100 * self.snr_db) + _SNR_OFFSET
        numbers = [self.kind, self.value_bytes, snr, self.block_sequences, self.block_rows]
        numbers += [self.overlap, len(self.shape), *self.shape]
        numbers += [self.rate, self.coded_rate] if self.kind == Kind.AUDIO else []
        details = {name: value for name in _DETAILS if (value := getattr(self, name))}
        if self.style:
            usual = asdict(TextStyle())
            details["style"] = {k: v for k, v in asdict(self.style).items() if v != usual[k]}
        text = json.dumps(details, separators=(",", ":")).encode()
        if len(text) > MAX_DETAIL_BYTES:
            raise InputError(
                f"its names and preamble are past the limit of {MAX_DETAIL_BYTES} bytes"
            )
        return self.fingerprint + number_bytes(*numbers) + (zlib.compress(text) if details else b"")

    @classmethod
    def parse(cls, content: bytes, version: int) -> Self:
        """Undo `to_bytes`, refusing sizes past the limits and fields that contradict each other."""
        cursor = Cursor(content)
        fields: dict[str, Any] = {"fingerprint": bytes(cursor.take(FINGERPRINT_BYTES))}
        kind = Kind(cursor.number("kind", 0, max(Kind)))
        fields["value_bytes"] = cursor.number("value size", 2, 8)
        snr = cursor.number("SNR", 0, 2 * _SNR_OFFSET)
        fields["snr_db"] = (snr - _SNR_OFFSET) / 100 if snr else None
        for name in ("block_sequences", "block_rows"):
            fields[name] = cursor.number(name.replace("_", " "), 1, MAX_BLOCK_VALUES)
        fields["overlap"] = cursor.number("overlap", 0, fields["block_rows"])
        rank = cursor.number("rank", *((1, MAX_RANK) if kind == Kind.ARRAY else (2, 2)))
        shape = tuple(cursor.number("length", 0, MAX_VALUES) for _ in range(rank))
        for name in ("rate", "coded_rate") if kind == Kind.AUDIO else ():
            fields[name] = cursor.number("sample rate", MIN_RATE, MAX_RATE)
        if len(cursor):
            fields |= _parse_details(bytes(cursor.take(len(cursor))), version)
        header = cls(kind, shape, version=version, **fields)
        header._check_sizes()
        if not header._is_consistent():
            raise DamagedError("the fields of its header contradict each other")
        return header

    def _check_sizes(self) -> None:
        if math.prod(max(1, size) for size in self.shape) > MAX_VALUES:
            raise DamagedError(f"its shape {self.shape} is past the limit of {MAX_VALUES} values")
        if not 1 <= self.width <= MAX_COLUMNS:
            raise DamagedError(f"it must have 1 to {MAX_COLUMNS} columns, but has {self.width}")
        row_values = 1 if self.kind == Kind.AUDIO else self.width
        if self.block_sequences * self.block_rows * row_values > MAX_BLOCK_VALUES:
            raise DamagedError(f"its blocks are past the limit of {MAX_BLOCK_VALUES} values")

    def _is_consistent(self) -> bool:
        order, lengths, style = self.order or [], self.block_lengths, self.style
        if self.kind == Kind.AUDIO:
            fits = self.block_sequences == self.width and not order and self.value_bytes <= 4
        else:
            fits = self.block_sequences == 1 or self.block_rows >= self.rows
            fits &= self.value_bytes in (4, 8)
        is_table = self.kind == Kind.TABLE
        if lengths:
            fits &= is_table and sum(lengths) == self.length and max(lengths) <= self.block_rows
        if style:
            fits &= is_table and len(style.formats) == self.width
        return (
            fits
            and (self.dtype is None or self.kind == Kind.ARRAY)
            and len(self.names or range(self.width)) == self.width
            and len(set(order) & set(range(self.width))) == len(order)
        )


def inflate(packed: bytes | memoryview, limit: int) -> bytes:
    """Undo `zlib.compress`, of at most `limit` bytes."""
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(packed, limit)
    except zlib.error as error:
        raise DamagedError(f"a deflated part cannot be read: {error}") from None
    if not stream.eof:
        raise DamagedError(f"a deflated part is cut short, or past the limit of {limit} bytes")
    return content


def _parse_details(content: bytes, version: int) -> dict[str, Any]:
    try:
        if version == 1:
            names, order = json.loads(content)
            details = {k: v for k, v in {"names": names, "order": order}.items() if v}
        else:
            details = json.loads(inflate(content, MAX_DETAIL_BYTES + 1))
        if all(_DETAILS[name](value) for name, value in details.items()):
            return details | (
                {"style": TextStyle(**details["style"])} if "style" in details else {}
            )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise DamagedError("its column names and other details cannot be read")
