"""What a compressed file says about its content. docs/format.md gives the layout."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Self

from nnvq_torch.entropy.bits import Cursor, number_bytes
from nnvq_torch.errors import DamagedError

FINGERPRINT_BYTES = 8
MAX_VALUES = 1 << 44  # in a file
MAX_BLOCK_VALUES = 1 << 26
MAX_COLUMNS = 1 << 16
MAX_RANK = 8
MIN_RATE, MAX_RATE = 1000, 768_000
_SNR_OFFSET = 20_001  # in hundredths of a dB; 0 is "not measured"


class Kind(IntEnum):
    """What was compressed, which says what `Header.shape` means."""

    ARRAY = 0  # [T] or [..., T, columns]
    TABLE = 1  # [T, columns]
    AUDIO = 2  # [T, channels]; each channel is a sequence
    FEATURES = 3  # [T, bands], made from audio that they cannot give back


class Tile(NamedTuple):
    """The part of the content in one block."""

    sequences: int
    first_row: int
    rows: int


@dataclass(frozen=True)
class Header:
    """`shape` is that of the output. The model coded `[sequences, rows, len(coded_columns)]`."""

    kind: Kind
    shape: tuple[int, ...]
    value_bytes: int = 4  # of an array's floats or of audio samples
    rate: int = 0  # of audio
    coded_rate: int = 0
    names: list[str] | None = None  # of all columns
    order: list[int] | None = None  # the coded columns, unless they are all, in their own order
    fingerprint: bytes = bytes(FINGERPRINT_BYTES)
    block_sequences: int = 1
    block_rows: int = 1
    overlap: int = 0  # rows that a block shares with the next
    snr_db: float | None = None

    @property
    def length(self) -> int:
        """The rows or samples of each sequence, as they come back."""
        return self.shape[max(0, len(self.shape) - 2)]

    @property
    def width(self) -> int:
        """The columns or channels that come back."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def sequences(self) -> int:
        """How many sequences the model coded."""
        return self.width if self.kind == Kind.AUDIO else math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        """The length of each, as the model saw it."""
        if self.kind == Kind.AUDIO:
            return -(-self.length * self.coded_rate // self.rate)
        return self.length

    @property
    def coded_columns(self) -> list[int]:
        """The columns that the model coded, in its order."""
        return [0] if self.kind == Kind.AUDIO else self.order or list(range(self.width))

    @property
    def kept_columns(self) -> list[int]:
        """The columns that are stored as text, without loss."""
        return sorted(set(range(self.width)) - set(self.order)) if self.order else []

    @property
    def block_count(self) -> int:
        """How many tiles there are."""
        return len(range(0, self.sequences, self.block_sequences)) * len(self._first_rows)

    def tiles(self) -> Iterator[Tile]:
        """What each block holds, in order."""
        for first in range(0, self.sequences if self.rows else 0, self.block_sequences):
            sequences = min(self.block_sequences, self.sequences - first)
            for row in self._first_rows:
                yield Tile(sequences, row, min(self.block_rows + self.overlap, self.rows - row))

    @property
    def _first_rows(self) -> range:
        return range(0, self.rows and max(1, self.rows - self.overlap), self.block_rows)

    def to_bytes(self) -> bytes:
        """The stored form."""
        snr = 0 if self.snr_db is None else round(100 * self.snr_db) + _SNR_OFFSET
        numbers = [self.kind, self.value_bytes, snr, self.block_sequences, self.block_rows]
        numbers += [self.overlap, len(self.shape), *self.shape]
        numbers += [self.rate, self.coded_rate] if self.kind == Kind.AUDIO else []
        columns = [self.names, self.order]
        text = json.dumps(columns, separators=(",", ":")).encode() if any(columns) else b""
        return self.fingerprint + number_bytes(*numbers) + text

    @classmethod
    def parse(cls, content: bytes) -> Self:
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
            fields["names"], fields["order"] = _parse_columns(bytes(cursor.take(len(cursor))))
        header = cls(kind, shape, **fields)
        header._check()
        return header

    def _check(self) -> None:
        if math.prod(max(1, size) for size in self.shape) > MAX_VALUES:
            raise DamagedError(f"its shape {self.shape} is past the limit of {MAX_VALUES} values")
        if not 1 <= self.width <= MAX_COLUMNS:
            raise DamagedError(f"it must have 1 to {MAX_COLUMNS} columns, but has {self.width}")
        audio = self.kind == Kind.AUDIO
        values = self.block_sequences * self.block_rows * (1 if audio else self.width)
        if values > MAX_BLOCK_VALUES:
            raise DamagedError(f"its blocks are past the limit of {MAX_BLOCK_VALUES} values")
        order = self.order or []
        whole_rows = self.block_sequences == 1 or self.block_rows >= self.rows
        if not (
            (self.block_sequences == self.width and not order if audio else whole_rows)
            and self.value_bytes in ((2, 3, 4) if audio else (4, 8))
            and len(self.names or range(self.width)) == self.width
            and len(set(order) & set(range(self.width))) == len(order)
        ):
            raise DamagedError("the fields of its header contradict each other")


def _parse_columns(text: bytes) -> tuple[list[str] | None, list[int] | None]:
    try:
        names, order = json.loads(text)
        if is_list_of(names or [], str) and is_list_of(order or [], int):
            return names or None, order or None
    except (ValueError, TypeError, RecursionError):
        pass
    raise DamagedError("its column names cannot be read")


def is_list_of(value: Any, kind: type) -> bool:
    """Whether parsed JSON is a list whose items all have this type."""
    return type(value) is list and all(type(item) is kind for item in value)
