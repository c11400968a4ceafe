"""How the contents of a file become vectors. Nothing here imports torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from nnvq_torch.errors import InputError, check_choice, check_int, is_list_of

if TYPE_CHECKING:
    from torch import Tensor

MIN_RATE, MAX_RATE = 1000, 768_000
SEPARATORS = (";", "\t", "|", ",", " ")  # the last two may also stand inside a value
# What a command may set for one file: these change how it is read, but not what the model codes.
FILE_OPTIONS = ("columns", "missing", "first_line", "separator", "decimal", "encoding", "array")


@dataclass(frozen=True)
class ReadOptions:
    """The keys of a config's `data` section that say how files are read."""

    group: int = 1  # consecutive rows, samples or frames in one vector
    features: Literal["waveform", "log_mel"] = "waveform"  # what audio becomes
    sample_rate: int | None = None  # audio is resampled to it; None takes the first file's
    bands: int = 40
    columns: list[int | str] | None = None  # to code, by name or position from 0
    header: list[str] | None = None  # the first table's names, so that others can be reordered
    scale: Literal["column", "shared"] | None = None  # None is "column" if there is a table
    missing: list[float] | None = None  # fill values, which are gaps
    array: str | None = None  # in a .npz or .safetensors file
    # The rest are needed only where a text file leaves them open.
    first_line: int | None = None  # of the data, counted from 1
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_int("group", self.group, 1, 1 << 14)
        check_int("bands", self.bands, 1, 512)
        if self.sample_rate is not None:
            check_int("sample_rate", self.sample_rate, MIN_RATE, MAX_RATE)
        if self.first_line is not None:
            check_int("first_line", self.first_line)
        check_choice("features", self.features, ("waveform", "log_mel"))
        check_choice("scale", self.scale, (None, "column", "shared"))
        check_choice("separator", self.separator, (None, *SEPARATORS))
        check_choice("decimal", self.decimal, (None, ".", ","))
        _check_list("columns", self.columns, (int, str), "names or positions")
        _check_list("header", self.header, (str,), "names")
        _check_list("missing", self.missing, (int, float), "numbers")
        if not isinstance(self.array, str | None):
            raise InputError(f"array must be a name, got {self.array!r}")
        if self.encoding is not None:
            check_encoding(self.encoding)


@dataclass(frozen=True)
class Framing(ReadOptions):
    """The options, and what training found. A model keeps both, to read later files alike."""

    positions: list[int] | None = None  # of the coded columns in the first table
    # The model works on (value - offset) / scale. A scale of 0 marks a column that never varied.
    offsets: list[float] | None = None
    scales: list[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_list("positions", self.positions, (int,), "whole numbers")
        for name, values in (("offsets", self.offsets), ("scales", self.scales)):
            _check_list(name, values, (float,), "numbers")
            if not all(map(math.isfinite, values or [])):
                raise InputError(f"{name} must be finite")
        if len(self.offsets or []) != len(self.scales or []):
            raise InputError("offsets and scales must be equally many")

    @classmethod
    def of(cls, options: ReadOptions) -> Self:
        """These options, before any file has been read."""
        return cls(**{field.name: getattr(options, field.name) for field in fields(ReadOptions)})

    def for_file(self, options: Mapping[str, Any]) -> Self:
        """A model's framing, with some of `FILE_OPTIONS` set otherwise."""
        for name in options.keys() - FILE_OPTIONS:
            raise InputError(f"the options for reading are {', '.join(FILE_OPTIONS)}, not {name}")
        forgotten: dict[str, Any] = (
            {"header": None, "positions": None} if "columns" in options else {}
        )
        return replace(self, **forgotten, **options)

    def without_scales(self) -> Self:
        """For vectors that are in the model's units already."""
        return replace(self, offsets=None, scales=None)

    def to_model_units(self, x: "Tensor") -> "Tensor":
        """`[..., dim]` in the files' units, with each column's offset and scale taken out."""
        if self.scales is None:
            return x
        offsets, scales = self._for_vectors(x)
        return (x - offsets) / scales.masked_fill(scales == 0, math.inf)

    def to_file_units(self, z: "Tensor") -> "Tensor":
        """Undo `to_model_units`."""
        if self.scales is None:
            return z
        offsets, scales = self._for_vectors(z)
        return z * scales + offsets

    def _for_vectors(self, x: "Tensor") -> "Tensor":
        """`[2, dim]`: the offsets and the scales, repeated for each row of a vector."""
        return x.new_tensor([self.offsets, self.scales]).repeat(1, self.group)


def check_encoding(name: str) -> None:
    """Refuse a name that is not that of one of Python's text encodings."""
    try:
        "text".encode(name, "surrogateescape")
    except (LookupError, TypeError, ValueError):
        raise InputError(f"encoding must be one such as utf-8 or cp1251, got {name!r}") from None


def _check_list(name: str, value: object, types: tuple[type, ...], described: str) -> None:
    if value is not None and not (value and is_list_of(value, *types)):
        raise InputError(f"{name} must be a list of one or more {described}, got {value!r}")
