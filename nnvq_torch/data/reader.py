"""Read a file, or a folder of files, as sequences of vectors."""

from collections import Counter
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.data import audio, table
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.mel import log_mel
from nnvq_torch.data.npy import MappedVectors, map_npy
from nnvq_torch.data.sequences import Sequences, check_values
from nnvq_torch.errors import InputError

_MAX_LOADED_BYTES = 1 << 28  # .npy files beyond this, in all, stay on disk


def read_sequences(path: str | PathLike[str], **framing: Any) -> list[Tensor]:
    """A file or folder as float32 `[T_i, dim]` tensors, read as the commands read it.

    `framing` takes the keys of a config's `data` section, such as `group=4`.
    """
    data = Reader(Framing(**framing)).read(Path(path))
    return [data.select([index]).padded(torch.empty(0))[0][0] for index in range(len(data))]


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
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not path.is_dir():
            return [path]
        visible = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(p[0] in ".~" for p in file.relative_to(path).parts)
        ]
        # Tables and arrays beside recordings describe them.
        kinds = [
            [file for file in visible if file.suffix.lower() in suffixes]
            for suffixes in (audio.SUFFIXES, {".npy"} | table.SUFFIXES)
        ]
        files = kinds[0] or kinds[1]
        if not files:
            raise InputError(f"{path} holds no .npy, .csv, .tsv or audio files")
        for file in set(visible) - set(files):
            self._changes[f"of type {file.suffix.lower() or 'unknown'} skipped"] += 1
        return files

    def _read_file(self, path: Path, mapped: bool) -> Any:
        """`[sequences, T, dim]`, as an array or left on disk."""
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty")
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return self._read_npy(path, mapped)
        is_table = suffix in table.SUFFIXES | {".txt", ".dat"}
        if not is_table and suffix not in audio.SUFFIXES:
            raise InputError(f"{path} is not a .npy, .csv, .tsv or audio file")
        rows = self._read_table(path) if is_table else self._read_audio(path)
        return self._group(rows[None])

    def _read_npy(self, path: Path, mapped: bool) -> Any:
        array, columns = map_npy(path), None
        if array.size == 0:
            raise InputError(f"{path} is empty: its shape is {array.shape}")
        if self.framing.columns is not None:
            try:
                columns = table.column_positions(self.framing.columns, None, array.shape[2])
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        check_values(array, str(path), columns)
        if not mapped:
            return self._group(array if columns is None else array[..., columns])
        group = self.framing.group
        dim = group * (len(columns) if columns else array.shape[2])
        shape = len(array), self._whole_vectors(array.shape[1]), dim
        return MappedVectors(path, path.stat().st_mtime_ns, shape, group, columns)

    def _read_table(self, path: Path) -> NDArray[Any]:
        values, header = table.read_table(path, self.framing)
        check_values(values, str(path))
        first = self.framing.header
        if first is None:
            self.framing = replace(self.framing, header=header)
        elif header is not None:
            wanted, found = ([name.casefold() for name in names] for names in (first, header))
            if sorted(wanted) == sorted(set(found)):
                return values[:, [found.index(name) for name in wanted]]
            if wanted != found:
                self._changes["with other column names read by position"] += 1
        return values

    def _read_audio(self, path: Path) -> NDArray[Any]:
        samples, rate, changes = audio.read_audio(path, self.framing.sample_rate)
        check_values(samples, str(path))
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
