"""The reader and the writer for each type of file. Training and compression both start here."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnvq_torch.data import archives, audio, parquet
from nnvq_torch.data.arrays import NpySource, write_npy
from nnvq_torch.data.audio_writer import FORMATS, LOSSLESS_FORMATS, write_audio
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.source import Block, Description, Kind, Source
from nnvq_torch.data.text.reader import TextTable
from nnvq_torch.data.text.writer import write_text
from nnvq_torch.errors import InputError, about
from nnvq_torch.files import unchanged

ARRAY_SUFFIXES = frozenset({".npy"}) | archives.SUFFIXES
TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".txt", ".dat"})
# In a folder, the other text files are usually notes.
NUMERIC_SUFFIXES = ARRAY_SUFFIXES | {".csv", ".tsv", parquet.SUFFIX}
INPUT_SUFFIXES = NUMERIC_SUFFIXES | TEXT_SUFFIXES | audio.SUFFIXES
DESCRIBED = ".npy, .npz, .safetensors, .csv, .tsv, .parquet or audio files"
_SPREADSHEETS = (".xlsx", ".xls", ".ods")


class Purpose(NamedTuple):
    """What the reader of a file wants from it."""

    columns: int | None = None  # how many a model takes, which settles doubtful ones
    mono: bool = False
    finds_outliers: bool = True
    restores: bool = False  # whether the file is to be written again
    is_guaranteed: bool = False  # and then within a stated error


@contextmanager
def open_source(path: Path, framing: Framing, purpose: Purpose) -> Iterator[Source]:
    """The file as a model with this framing reads it. Errors in the block name the file."""
    suffix = path.suffix.lower()
    with about(path), unchanged(path), ExitStack() as stack:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file")
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty")
        source: Source
        if suffix == ".npy":
            source = NpySource(path, framing, purpose.finds_outliers)
        elif suffix in archives.SUFFIXES:
            source = archives.ArchiveSource(path, framing, purpose.finds_outliers, purpose.restores)
        elif suffix in TEXT_SUFFIXES or suffix == parquet.SUFFIX:
            table = TextTable if suffix in TEXT_SUFFIXES else parquet.ParquetTable
            file = stack.enter_context(path.open("rb"))
            source = table(file, framing, purpose.columns, purpose.finds_outliers)
        elif suffix in _SPREADSHEETS:
            raise InputError(f"{path} is not a .npy, .csv or audio file: save the sheet as CSV")
        else:
            recording = stack.enter_context(audio.open_audio(path))
            if framing.features == "log_mel":
                source = audio.FeatureSource(recording, framing)
            else:
                source = audio.AudioSource(recording, framing, purpose.mono)
        if source.description.kind == Kind.TABLE or suffix in archives.SUFFIXES:
            source.description = replace(source.description, suffix=suffix)
        if purpose.is_guaranteed:
            source.widen()
        yield source


def is_audio(path: Path) -> bool:
    """Whether `open_source` takes the file for a recording."""
    return path.suffix.lower() not in {*NUMERIC_SUFFIXES, *TEXT_SUFFIXES, *_SPREADSHEETS}


def own_suffixes(description: Description) -> Collection[str]:
    """Of the files that hold the content in full."""
    if description.kind == Kind.AUDIO:
        return LOSSLESS_FORMATS.keys()
    if description.attachment:
        return {usual_suffix(description)}
    return TEXT_SUFFIXES if description.kind == Kind.TABLE else ARRAY_SUFFIXES


def usual_suffix(description: Description) -> str:
    """The suffix for the content where the user names none."""
    usual = {Kind.AUDIO: ".wav", Kind.TABLE: ".csv"}.get(description.kind, ".npy")
    return description.suffix or usual


def check_suffix(description: Description, suffix: str) -> None:
    """Refuse a type of file that cannot hold the content."""
    allowed = ARRAY_SUFFIXES | set(own_suffixes(description))
    allowed |= TEXT_SUFFIXES if len(description.shape) <= 2 else set()
    allowed |= FORMATS.keys() if description.kind == Kind.AUDIO else set()
    if suffix and suffix.lower() not in allowed:
        raise InputError(f"it can be written as {', '.join(sorted(allowed))}, but not as {suffix}")


def write_file(
    path: Path,
    suffix: str,
    description: Description,
    shape: tuple[int, ...],
    blocks: Iterator[Block],
) -> None:
    """Write to `path` the type of file that `suffix` names. `shape` is that of all the blocks."""
    suffix = suffix.lower() or usual_suffix(description)
    if suffix == ".npy":
        with path.open("wb") as file:
            write_npy(file, description, shape, blocks)
    elif suffix in archives.SUFFIXES:
        archives.write_archive(path, suffix, description, shape, blocks)
    elif suffix == parquet.SUFFIX:
        parquet.write_parquet(path, description, blocks)
    elif suffix in FORMATS:
        write_audio(path, suffix, description, shape[0], blocks)
    else:
        if description.kind == Kind.AUDIO:  # its channels are columns
            description = replace(description, kind=Kind.ARRAY)
        write_text(path, suffix, description, blocks)
