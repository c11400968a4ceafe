"""Read a file, or a folder of files, as sequences of vectors."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.data import audio
from nnvq_torch.data.arrays import MappedVectors, map_npy
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.listing import list_files, skipped_note
from nnvq_torch.data.mel import log_mel
from nnvq_torch.data.sequences import Sequences, check_values
from nnvq_torch.data.text import reader as table
from nnvq_torch.errors import InputError, about

_MAX_LOADED_BYTES = 1 << 28  # .npy files beyond this, in all, stay on disk
_TABLE_ROWS = 1 << 20  # parsed at once


def read_sequences(path: str | PathLike[str], **framing: Any) -> list[Tensor]:
    """A file or folder as float32 `[T_i, dim]` tensors, read as the commands read it.

    `framing` takes the keys of a config's `data` section, such as `group=4`.
    """
    return Reader(Framing(**framing)).read(Path(path)).tensors()


class Reader:
    """Reads files in one way. The first ones settle what `framing` leaves open."""

    def __init__(self, framing: Framing) -> None:
        self.framing = framing
        self._changes: Counter[str] = Counter()

    def read(self, path: Path, dim: int | None = None, skip: Path | None = None) -> Sequences:
        """One sequence for each file, or for each row of a 3-D `.npy` file, with vectors of `dim`.

        If `skip` lies inside the folder `path`, it is left out: test data often sits there.
        """
        files = self._list(path)
        if skip is not None and path.resolve() in skip.resolve().parents:
            files = [file for file in files if not file.resolve().is_relative_to(skip.resolve())]
            if not files:
                raise InputError(f"{path} holds no data outside {skip}")
        mapped = sum(file.stat().st_size for file in files) > _MAX_LOADED_BYTES
        arrays = []
        for file in files:
            arrays.append(self._read_file(file, mapped))
            found = arrays[-1].shape[2]
            dim = dim or found
            if found != dim:
                raise InputError(f"{file} gives vectors of dimension {found}, but {dim} is needed")
        data = Sequences.from_arrays(arrays, arrays[0].shape[2])
        if data.total == 0:
            raise InputError(f"{path} is too short to give one vector")
        return data

    def notes(self) -> list[str]:
        """What was changed or left out in the files read so far."""
        return [f"{count} file(s) {change}" for change, count in self._changes.items()]

    def _list(self, path: Path) -> list[Path]:
        # Tables and arrays beside recordings describe them.
        kinds: list[Collection[str]] = [audio.SUFFIXES, {".npy"} | table.SUFFIXES]
        files, skipped = list_files(path, kinds, ".npy, .csv, .tsv or audio files")
        self._changes.update(map(skipped_note, skipped))
        return files

    def _read_file(self, path: Path, mapped: bool) -> Any:
        """`[sequences, T, dim]`, as an array or left on disk."""
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty")
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return self._read_npy(path, mapped)
        is_table = suffix in table.NAMED_SUFFIXES
        if not is_table and suffix not in audio.SUFFIXES:
            raise InputError(f"{path} is not a .npy, .csv, .tsv or audio file")
        rows = self._read_table(path) if is_table else self._read_audio(path)
        return self._group(rows[None])

    def _read_npy(self, path: Path, mapped: bool) -> Any:
        array, columns = map_npy(path), None
        if self.framing.columns is not None:
            with about(path):
                columns = table.column_positions(self.framing.columns, None, array.shape[2])
        check_values(array, str(path), columns)
        if not mapped:
            return self._group(array if columns is None else array[..., columns])
        group = self.framing.group
        dim = group * (len(columns) if columns else array.shape[2])
        shape = len(array), self._whole_vectors(array.shape[1]), dim
        return MappedVectors(path, path.stat().st_mtime_ns, shape, group, columns)

    def _read_table(self, path: Path) -> NDArray[Any]:
        with table.open_table(path, self.framing) as rows:
            values = np.concatenate([values for values, _ in rows.blocks(_TABLE_ROWS)])
        check_values(values, str(path))
        self._changes.update(rows.changes())
        if self.framing.columns is None and len(rows.positions) < rows.width:
            self._changes["read without the columns that the first table lacks"] += 1
        if self.framing.header is None and rows.names:
            self.framing = replace(self.framing, header=[rows.names[i] for i in rows.positions])
        return values

    def _read_audio(self, path: Path) -> NDArray[Any]:
        samples, rate, changes = audio.read_audio(path, self.framing.sample_rate)
        self.framing = replace(self.framing, sample_rate=rate)
        self._changes.update(changes)
        if self.framing.features == "waveform":
            return samples[:, None]
        return log_mel(torch.from_numpy(samples), rate, self.framing.bands).numpy()

    def _group(self, rows: NDArray[Any]) -> NDArray[Any]:
        group, vectors = self.framing.group, self._whole_vectors(rows.shape[1])
        grouped = np.array(rows[:, : vectors * group], np.float32, order="C")
        return grouped.reshape(len(rows), vectors, group * rows.shape[2])

    def _whole_vectors(self, rows: int) -> int:
        vectors, left_over = divmod(rows, self.framing.group)
        if vectors == 0:
            self._changes["too short for one vector skipped"] += 1
        elif left_over:
            self._changes["cut to a whole number of vectors"] += 1
        return vectors
