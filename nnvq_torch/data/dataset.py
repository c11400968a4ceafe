"""Read a file, or a folder of files, as sequences of vectors."""

from collections import Counter
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.data import audio, formats
from nnvq_torch.data.arrays import ArraySource, MappedVectors
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.listing import list_files
from nnvq_torch.data.scaling import float64_like, has_large_offset
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.data.source import Kind, Source, Tiling
from nnvq_torch.errors import InputError

_MAX_LOADED_BYTES = 1 << 28  # arrays beyond this, in all, stay on disk
_BLOCK_VALUES = 1 << 22
_MAX_COMPARED_RECORDINGS = 64


def read_sequences(path: str | PathLike[str], **options: Any) -> list[Tensor]:
    """Read a file or a folder as the commands do.

    Args:
        path: An array, table or audio file, or a folder of them.
        **options: The keys of a config's `data` section that say how files are read, such as
            `group=4` or `columns=["x", "y"]`.

    Returns:
        One `[T_i, dim]` tensor for each sequence, in the file's units, with NaN in the gaps. They
        are float32, or float64 if an offset is too large for that.

    Example:
        >>> _ = Path("room.csv").write_text("time,temp,rh\\n12:00,20.5,38\\n12:01,,39\\n")
        >>> read_sequences("room.csv")
        [tensor([[20.5000, 38.0000],
                [    nan, 39.0000]])]
    """
    data = Reader(Framing(**options), finds_outliers=False).read(Path(path))
    is_long = data.is_float64 and has_large_offset(data.sequences)
    like = float64_like().to(torch.float64 if is_long else torch.float32)
    return [data.sequences.select([i]).padded(like)[0][0] for i in range(len(data.sequences))]


@dataclass(frozen=True)
class Dataset:
    """Vectors in their files' own units, with NaN in the gaps."""

    sequences: Sequences
    has_gaps: bool = False
    has_tables: bool = False
    is_float64: bool = False
    recordings: tuple[Path, ...] = ()  # the files whose samples these are
    array_shape: tuple[int, ...] | None = None  # of the first file, if it is an array

    def split(self, share: float, rng: np.random.Generator) -> tuple["Dataset", "Dataset"]:
        """`(rest, held out)`, as `Sequences.split` gives them."""
        rest, held = self.sequences.split(share, rng)
        return replace(self, sequences=rest), replace(self, sequences=held)

    def conversion_noise(self, rate: int) -> float:
        """The share of the recordings' power that mixing down and resampling lost."""
        chosen = self.recordings[:: 1 + len(self.recordings) // _MAX_COMPARED_RECORDINGS]
        losses = [audio.conversion_loss(path, rate) for path in chosen]
        shares = [10 ** (-loss.snr_db / 10) if loss.mse else 0 for loss in losses]
        return float(np.mean(shares)) if shares else 0.0


class Reader:
    """Reads files in one way. The first ones settle what `framing` leaves open."""

    def __init__(self, framing: Framing, finds_outliers: bool = True) -> None:
        self.framing, self._finds_outliers = framing, finds_outliers
        self._notes: Counter[str] = Counter()

    def read(self, path: Path, dim: int | None = None, skip: Path | None = None) -> Dataset:
        """One sequence for each file, or for each row of a 3-D array, with vectors of `dim`.

        If `skip` lies inside the folder `path`, it is left out: test data often sits there.
        """
        files = self._list(path, skip)
        is_large = sum(file.stat().st_size for file in files) > _MAX_LOADED_BYTES
        arrays, descriptions, has_gaps = [], [], False
        for file in files:
            columns = dim and dim // self.framing.group
            purpose = formats.Purpose(columns, mono=True, finds_outliers=self._finds_outliers)
            with formats.open_source(file, self.framing, purpose) as source:
                vectors, found_gaps = self._vectors(source, is_large)
            self.framing = replace(source.framing, missing=self.framing.missing)
            self._notes.update(source.notes)
            dim = dim or vectors.shape[2]
            if vectors.shape[2] != dim:
                raise InputError(
                    f"{file} gives vectors of dimension {vectors.shape[2]}, but {dim} is needed"
                    + transposing_hint(source.description.shape)
                )
            arrays.append(vectors)
            descriptions.append(source.description)
            has_gaps |= found_gaps
        sequences = Sequences.from_arrays(arrays, arrays[0].shape[2])
        if sequences.total == 0:
            raise InputError(f"{path} is too short to give one vector")
        kinds = [description.kind for description in descriptions]
        return Dataset(
            sequences,
            has_gaps,
            has_tables=Kind.TABLE in kinds,
            is_float64=any(array.dtype == np.float64 for array in arrays),
            recordings=tuple(files) if Kind.AUDIO in kinds else (),
            array_shape=descriptions[0].shape if kinds[0] == Kind.ARRAY else None,
        )

    def notes(self) -> list[str]:
        """What was changed or left out in the files read so far."""
        return [f"{count} file(s) {note}" for note, count in self._notes.items()]

    def _list(self, path: Path, skip: Path | None) -> list[Path]:
        # Tables and arrays beside recordings describe them.
        kinds = [audio.SUFFIXES, formats.NUMERIC_SUFFIXES]
        files, notes = list_files(path, kinds, formats.DESCRIBED)
        self._notes.update(notes)
        if skip is not None and path.is_dir() and not path.resolve().is_relative_to(skip.resolve()):
            files = [file for file in files if not file.resolve().is_relative_to(skip.resolve())]
            if not files:
                raise InputError(f"{path} holds no data outside {skip}")
        return files

    def _vectors(self, source: Source, is_large: bool) -> tuple[Any, bool]:
        """`[sequences, T, dim]`, as an array or left on disk, and whether it has gaps."""
        description, group = source.description, self.framing.group
        columns = len(description.coded_columns)
        rows = max(1, _BLOCK_VALUES // description.width)
        blocks = source.blocks(Tiling(max(1, rows // max(1, description.length)), rows))
        if is_large and isinstance(source, ArraySource):
            has_gaps = any(block.gaps is not None for block in blocks)
            shape = description.sequences, self._whole_vectors(description.length), group * columns
            return MappedVectors(source, shape, group), has_gaps
        parts: list[NDArray[Any]] = [np.empty((0, columns), np.float32)]
        parts += [block.values.reshape(-1, columns) for block in blocks]
        values = np.concatenate(parts).reshape(description.sequences, -1, columns)
        count = self._whole_vectors(values.shape[1])
        vectors = values[:, : count * group].reshape(len(values), count, group * columns)
        return np.ascontiguousarray(vectors), bool(np.isnan(vectors).any())

    def _whole_vectors(self, rows: int) -> int:
        vectors, left_over = divmod(rows, self.framing.group)
        if vectors == 0:
            self._notes["too short for one vector skipped"] += 1
        elif left_over:
            self._notes["cut to a whole number of vectors"] += 1
        return vectors


def transposing_hint(shape: tuple[int, ...]) -> str:
    """The end of a message about an array, if its axes seem to be the wrong way round."""
    if len(shape) < 2 or shape[-1] <= 4 * shape[-2]:
        return ""
    return (
        f"; its shape {shape} looks like [channels, time], but time comes first: "
        "transpose it, as with np.save(name, x.swapaxes(-1, -2))"
    )
