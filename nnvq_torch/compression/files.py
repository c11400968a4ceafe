"""`compress_file` and `decompress_file`, for files and folders of any size."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

import torch

from nnvq_torch.compression import sinks
from nnvq_torch.compression.coders.base import Progress
from nnvq_torch.compression.coders.choice import Model, check_model, matching_model
from nnvq_torch.compression.container import ContainerReader
from nnvq_torch.compression.decoding import Content
from nnvq_torch.compression.encoding import write_compressed
from nnvq_torch.compression.header import Header, Kind
from nnvq_torch.compression.report import FileReport, Report
from nnvq_torch.compression.sources import open_source
from nnvq_torch.data import audio
from nnvq_torch.data.listing import list_files, skipped_note
from nnvq_torch.data.text import reader as table
from nnvq_torch.errors import InputError, about
from nnvq_torch.files import whole_file, whole_folder
from nnvq_torch.speech.codec import SpeechCodec

SUFFIX = ".nnvq"

Location = str | PathLike[str]
_Convert = Callable[[Path, Path, str, Progress], tuple[Header, list[str]]]


def compress_file(
    model: Model,
    source: Location,
    target: Location,
    *,
    beam: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Compress a `.npy`, CSV or audio file, or each such file in a folder, as `nnvq compress` does.

    An existing output needs `force`. `progress` is called with the share of the work that is done.
    """
    source, target = Path(source), Path(target)
    framing, speech = check_model(model).framing, isinstance(model, SpeechCodec)
    kinds: list[Collection[str]] = [audio.SUFFIXES, {".npy"} | table.SUFFIXES]
    kinds = kinds[:1] if speech else kinds if framing.sample_rate else kinds[::-1]
    wanted = "audio (other data needs --model)" if speech else ".npy, .csv, .tsv or audio files"
    files, skipped = list_files(source, kinds, wanted)

    def convert(file: Path, output: Path, _: str, report: Progress) -> tuple[Header, list[str]]:
        with (
            open_source(file, framing, mono=speech) as opened,
            tempfile.TemporaryFile(dir=output.parent) as spool,
            output.open("wb") as written,
        ):
            header = write_compressed(model, opened, spool, written, beam, report)
        if kept := len(header.kept_columns):
            opened.notes.append(f"with {kept} other column(s) stored as they are")
        return header, opened.notes

    outputs = [_inside(source, file, target, file.name + SUFFIX) or target for file in files]
    return _run(convert, source, target, files, outputs, skipped, force, progress)


def decompress_file(
    model: Model | None,
    source: Location,
    target: Location,
    *,
    start: int = 0,
    stop: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
    device: torch.device | str = "cpu",
) -> Report:
    """Undo `compress_file`. The suffix of `target` chooses the type of file.

    `model`, `start` and `stop` are as in `decompress`; a shipped model is put on `device`.
    """
    source, target = Path(source), Path(target)
    files, skipped = list_files(source, [{SUFFIX}], f"{SUFFIX} files")
    models: dict[bytes, Model] = {}
    outputs = []
    for file in files:
        with about(file), file.open("rb") as opened:
            header = ContainerReader(opened).header
            if header.fingerprint not in models:
                found = matching_model(model, header.fingerprint)
                models[header.fingerprint] = found.to(device) if model is None else found
            outputs.append(_output_name(header, source, file, target))

    def convert(
        file: Path, output: Path, suffix: str, report: Progress
    ) -> tuple[Header, list[str]]:
        with file.open("rb") as opened:
            reader = ContainerReader(opened)
            content = Content(models[reader.header.fingerprint], reader, start, stop)
            sinks.write_rows(output, suffix, reader.header, content.shape, content.rows(report))
        note = "written as log-mel features, which cannot be turned back into audio"
        return reader.header, [note] * (reader.header.kind == Kind.FEATURES)

    report = _run(convert, source, target, files, outputs, skipped, force, progress)
    return report._replace(compressed=False)


def _inside(source: Path, file: Path, target: Path, name: str) -> Path | None:
    """Where a file called `name` goes, if `target` is a folder."""
    if source.is_dir():
        return target / file.relative_to(source).with_name(name)
    return target / name if target.is_dir() else None


def _output_name(header: Header, source: Path, file: Path, target: Path) -> Path:
    own = Path(file.stem)
    name = own.name + ("" if sinks.suits(header, own.suffix) else sinks.usual_suffix(header))
    output = _inside(source, file, target, name) or target
    if header.kind == Kind.FEATURES and output.suffix.lower() in audio.SUFFIXES:
        return output.with_suffix(".npy")
    sinks.check_suffix(header, output.suffix)
    return output


def _run(
    convert: _Convert,
    source: Path,
    target: Path,
    files: list[Path],
    outputs: list[Path],
    skipped: list[Path],
    force: bool,
    progress: Progress | None,
) -> Report:
    """Convert every file, or leave nothing."""
    _check_outputs(source, target, files, outputs, force)
    notes = Counter(map(skipped_note, skipped))
    total, done, reports = sum(file.stat().st_size for file in files), 0, []
    with whole_folder(target) if source.is_dir() else nullcontext() as staging:
        for file, output in zip(files, outputs, strict=True):
            size = file.stat().st_size

            def report(share: float, done: int = done, size: int = size) -> None:
                if progress:
                    progress((done + share * size) / total)

            place = staging / output.relative_to(target) if staging else output
            with about(file), whole_file(place) as temporary:
                header, changes = convert(file, temporary, output.suffix, report)
            notes.update(changes)
            reports.append(FileReport(file, output, size, place.stat().st_size, header))
            done += size
    return Report(reports, [f"{count} file(s) {note}" for note, count in notes.items()])


def _check_outputs(
    source: Path, target: Path, files: list[Path], outputs: list[Path], force: bool
) -> None:
    if source.is_dir() and target.exists() and not target.is_dir():
        raise InputError(f"{source} is a folder, so the output must be one, but {target} is a file")
    for output, count in Counter(outputs).most_common(1):
        if count > 1:
            raise InputError(f"{count} files would be written as {output}: rename one")
    for file, output in zip(files, outputs, strict=True):
        if not output.exists():
            continue
        if not output.is_file() or output.samefile(file):
            cause = "is the input itself" if output.is_file() else "is not a regular file"
            raise InputError(f"the output {output} {cause}")
        if not force:
            raise InputError(f"{output} already exists: add --force to replace it")
