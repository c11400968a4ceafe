"""How the contents of a file become vectors."""

from dataclasses import dataclass
from typing import Literal

from nnvq_torch.errors import InputError, check_int


@dataclass(frozen=True)
class Framing:
    """Part of a config's `data` section. A model keeps it, to read later files the same way."""

    group: int = 1  # consecutive rows, samples or frames in one vector
    features: Literal["waveform", "log_mel"] = "waveform"  # what audio becomes
    sample_rate: int | None = None  # audio is resampled to it; None takes the first file's
    bands: int = 40
    columns: list[int | str] | None = None  # of a table, by name or position from 0; None is all
    decimal: Literal[".", ","] | None = None  # needed only where a table leaves it open
    header: list[str] | None = None  # the first table's names, so that others can be reordered

    def __post_init__(self) -> None:
        check_int("group", self.group, 1, 1 << 14)
        check_int("bands", self.bands, 1, 512)
        if self.sample_rate is not None:
            check_int("sample_rate", self.sample_rate, 1000, 768_000)
        if self.features not in ("waveform", "log_mel"):
            raise InputError(f"features must be waveform or log_mel, got {self.features!r}")
        if self.columns == []:
            raise InputError("columns must name at least one column, got none")
