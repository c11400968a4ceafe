"""Writing decompressed rows as `.npy`, CSV or audio."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from nnvq_torch.compression.decoding import Rows
from nnvq_torch.compression.header import Header, Kind
from nnvq_torch.data.text import reader as table
from nnvq_torch.errors import DamagedError, InputError

_LOSSLESS_AUDIO = {
    ".wav": "WAV",
    ".wave": "WAV",
    ".flac": "FLAC",
    ".aif": "AIFF",
    ".aiff": "AIFF",
    ".au": "AU",
    ".caf": "CAF",
    ".w64": "W64",
    ".rf64": "RF64",
}
_AUDIO = _LOSSLESS_AUDIO | {".ogg": "OGG", ".mp3": "MP3"}
_SUBTYPES = ("FLOAT", "PCM_24", "PCM_16")
_MAX_WAV_BYTES = (1 << 32) - (1 << 12)
_AUDIO_AT_ONCE = 1 << 15  # libsndfile's Vorbis encoder puts a whole write on the stack
_CELLS_AT_ONCE = 1 << 16


def suits(header: Header, suffix: str) -> bool:
    """Whether files with this suffix are the content's own kind, and add no loss."""
    own = {Kind.AUDIO: _LOSSLESS_AUDIO.keys(), Kind.TABLE: table.NAMED_SUFFIXES}
    return suffix.lower() in own.get(header.kind, {".npy"})


def usual_suffix(header: Header) -> str:
    """The suffix for the content where the user names none."""
    return {Kind.AUDIO: ".wav", Kind.TABLE: ".csv"}.get(header.kind, ".npy")


def check_suffix(header: Header, suffix: str) -> None:
    """Refuse a type of file that cannot hold the content."""
    allowed = [".npy"] + [".csv", ".tsv", ".txt", ".dat"] * (len(header.shape) <= 2)
    allowed += list(_AUDIO) if header.kind == Kind.AUDIO else []
    if suffix.lower() not in [*allowed, ""]:
        raise InputError(f"it can be written as {', '.join(allowed)}, but not as {suffix}")


def write_rows(
    path: Path, suffix: str, header: Header, shape: tuple[int, ...], rows: Iterator[Rows]
) -> None:
    """Write to `path` the type of file that `suffix` names."""
    suffix = suffix.lower() or usual_suffix(header)
    if suffix == ".npy":
        _write_npy(path, header, shape, rows)
    elif suffix in _AUDIO:
        _write_audio(path, _AUDIO[suffix], header, shape, rows)
    else:
        try:
            _write_table(path, "\t" if suffix == ".tsv" else ",", header, rows)
        except UnicodeEncodeError:
            raise DamagedError("it holds text that no file can have held") from None


def _write_npy(path: Path, header: Header, shape: tuple[int, ...], rows: Iterator[Rows]) -> None:
    dtype = "<f8" if header.value_bytes == 8 or header.kept_columns else "<f4"
    shape = shape[:1] if header.kind == Kind.AUDIO and header.width == 1 else shape
    with path.open("wb") as file:
        description = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, description)
        for part in rows:
            file.write(np.ascontiguousarray(part.numbers(header), dtype).data)


def _write_audio(
    path: Path, form: str, header: Header, shape: tuple[int, ...], rows: Iterator[Rows]
) -> None:
    if form in ("WAV", "AIFF") and shape[0] * shape[1] * header.value_bytes > _MAX_WAV_BYTES:
        if form == "AIFF":
            raise InputError("it is too long for AIFF, so write it as .wav or .flac")
        form = "RF64"
    subtypes = _SUBTYPES[4 - header.value_bytes :]
    subtype = next((name for name in subtypes if soundfile.check_format(form, name)), None)
    try:
        with soundfile.SoundFile(
            path, "w", header.rate, header.width, subtype, format=form
        ) as file:
            for values, _ in rows:
                for first in range(0, len(values), _AUDIO_AT_ONCE):
                    file.write(values[first : first + _AUDIO_AT_ONCE])
    except soundfile.LibsndfileError as error:
        raise InputError(f"it cannot be written as {form}: {error.error_string}") from None


def _write_table(path: Path, delimiter: str, header: Header, rows: Iterator[Rows]) -> None:
    step = max(1, _CELLS_AT_ONCE // header.width)
    places = np.argsort(header.order + header.kept_columns if header.order else range(header.width))
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        if header.names:
            writer.writerow(map(_as_text, header.names))
        for values, kept in rows:
            for first in range(0, len(values), step):
                span = slice(first, first + step)
                columns = values[span].T.astype(str).tolist()  # the shortest text that is exact
                columns += [list(map(_as_text, column)) for column in kept[span].T.tolist()]
                writer.writerows(zip(*(columns[place] for place in places), strict=True))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = len(cell) > 1 and cell[0] in "=+-@\t\r" and not table.is_number(cell)
    return f"'{cell}" if formula else cell
