"""`compress_file` and `decompress_file`, for files and folders of any size."""

import functools
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nnvq_torch import shipped
from nnvq_torch.compression.coders.base import Coder, Progress
from nnvq_torch.compression.coders.choice import Model, coder_for, matching_coder
from nnvq_torch.compression.container import ContainerReader, ContainerWriter
from nnvq_torch.compression.decoding import Content
from nnvq_torch.compression.encoding import encode_source, prepared, threads_for
from nnvq_torch.compression.header import Header
from nnvq_torch.compression.outputs import SUFFIX, check_outputs, compressed_name, restored_name
from nnvq_torch.compression.quality import Quality
from nnvq_torch.compression.report import FileReport, Report
from nnvq_torch.compression.target import Target
from nnvq_torch.data import audio, formats
from nnvq_torch.data.dataset import transposing_hint
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.listing import list_files
from nnvq_torch.data.source import Kind
from nnvq_torch.errors import about
from nnvq_torch.files import unchanged, whole_file, whole_folder
from nnvq_torch.metrics import Fidelity, RunningError
from nnvq_torch.model_file import load

Location = str | PathLike[str]
_FEATURES_NOTE = "as log-mel features, which cannot be turned back into audio"


class _Converted(NamedTuple):
    header: Header
    notes: list[str]
    fidelity: Fidelity | None = None


def compress_file(
    model: Model | None,
    source: Location,
    target: Location,
    *,
    snr: float | None = None,
    max_error: float | None = None,
    bits: float | None = None,
    beam: int | None = None,
    force: bool = False,
    allow_poor: bool = False,
    progress: Progress | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Report:
    """Compress an array, table or audio file, or each one in a folder, as `nnvq compress` does.

    Args:
        model: A fitted quantizer, a `SpeechCodec` or a `SignalCodec`. None is the package's signal
            codec; but for audio without a target, its speech codec.
        source: A file or a folder.
        target: The file or folder to write. It appears only when all of it has been written.
        snr: The least SNR in dB: of each column of a table, and of anything else as a whole. The
            signal codec guarantees one of these three targets, and by default 40 dB.
        max_error: The largest error of any value.
        bits: The most bits for each row or audio frame, with all of the file counted in.
        beam: That of the model's `encode`.
        force: Replace an existing output, unless it is a model or holds data.
        allow_poor: Write even an array, or a column, that comes back no better than its mean.
        progress: Is called with the share of the work that is done.
        device: Where a speech model from the package runs.
        **options: How to read this input, where that differs from the model's training data:
            `columns`, `missing`, `first_line`, `separator`, `decimal`, `encoding` or `array`.

    Returns:
        A report with `files` and `notes`. As a string, it is what the command prints.

    Example:
        >>> from nnvq_torch import CodebookVQ, gauss_markov
        >>> import numpy as np
        >>> model = CodebookVQ(4, 16).fit(gauss_markov(2000))
        >>> np.save("x.npy", gauss_markov(1000, seed=1))
        >>> compress_file(model, "x.npy", "x.nnvq").files[0].fidelity.snr_db > 8
        True
        >>> decompress_file(model, "x.nnvq", "copy.npy").files[0].header.shape
        (1000, 4)
    """
    source, target, wanted = Path(source), Path(target), Target.of(snr, max_error, bits)
    coder = None if model is None else coder_for(model, beam, wanted)
    files, notes = list_files(source, *_kinds_of_file(coder, wanted))
    if coder is None:
        is_speech = wanted is None and formats.is_audio(files[0])
        coder = coder_for(load(shipped.SPEECH).to(device) if is_speech else None, beam, wanted)
    framing = coder.framing.for_file(options)
    jobs = {file: compressed_name(source, file, target) for file in files}
    check_outputs(source, target, jobs, force, compresses=True)

    def convert(file: Path, output: Path, report: Progress) -> _Converted:
        return _compress_one(coder, framing, file, output, allow_poor, report)

    return _convert_all(convert, source, target, jobs, notes, progress)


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
    """Undo `compress_file`, as `nnvq decompress` does.

    Args:
        model: The model that compressed it; None for one that is in the package.
        source: A compressed file, or a folder of them.
        target: The file or folder to write. A file's suffix chooses its type.
        start: The first row or sample to decode.
        stop: The one to end before; None is the end.
        force: Replace an existing output, unless it is a model or a compressed file.
        progress: Is called with the share of the work that is done.
        device: Where a speech model from the package runs.

    Returns:
        A report with `files` and `notes`. As a string, it is what the command prints.
    """
    source, target, jobs = Path(source), Path(target), {}
    files, notes = list_files(source, [{SUFFIX}], f"{SUFFIX} files")
    find_coder = functools.cache(lambda fingerprint: matching_coder(model, fingerprint, device))
    for file in files:
        with about(file), file.open("rb") as opened:
            header = ContainerReader(opened).header
            find_coder(header.fingerprint)
            jobs[file] = restored_name(header, source, file, target)
    check_outputs(source, target, jobs, force, compresses=False)

    def convert(file: Path, output: Path, report: Progress) -> _Converted:
        with unchanged(file), file.open("rb") as opened:
            reader = ContainerReader(opened)
            coder = find_coder(reader.header.fingerprint)
            content = Content(coder, reader.header, reader.blocks, start, stop)
            header, blocks = content.header, content.blocks(report)
            with threads_for(coder):
                formats.write_file(output, jobs[file].suffix, header, content.shape, blocks)
        is_features = header.kind == Kind.FEATURES
        return _Converted(header, [f"written {_FEATURES_NOTE}"] if is_features else [])

    return _convert_all(convert, source, target, jobs, notes, progress)._replace(compressed=False)


def _kinds_of_file(coder: Coder | None, target: Target | None) -> tuple[list[frozenset[str]], str]:
    """The suffixes to look for in a folder, the likeliest first, and what to call them."""
    kinds = [audio.SUFFIXES, formats.NUMERIC_SUFFIXES]
    if coder is None:  # tables beside speech describe it, so only a target takes both
        return ([kinds[0] | kinds[1]] if target else kinds), formats.DESCRIBED
    if coder.is_perceptual:
        return kinds[:1], "audio (for other data, leave out the speech model)"
    return kinds if coder.framing.sample_rate else kinds[::-1], formats.DESCRIBED


def _compress_one(
    coder: Coder, framing: Framing, file: Path, output: Path, allow_poor: bool, progress: Progress
) -> _Converted:
    purpose = formats.Purpose(
        coder.columns,
        coder.is_perceptual,
        finds_outliers=not coder.is_perceptual,
        restores=True,
        is_guaranteed=coder.target is not None,
    )
    open_source = functools.partial(formats.open_source, file, framing, purpose)
    with (
        threads_for(coder),
        open_source() as source,
        tempfile.TemporaryFile(dir=output.parent) as spool,
        output.open("wb") as written,
    ):
        writer, kind = ContainerWriter(spool), source.description.kind
        coder = prepared(coder, source, open_source)
        if kind == Kind.AUDIO:
            header = encode_source(coder, source, writer, None, lambda done: progress(0.7 * done))
            content = Content(coder, header, functools.partial(writer.blocks, header))
            fidelity = _audio_fidelity(file, content, lambda done: progress(0.7 + 0.3 * done))
            if coder.target:
                coder.target.check(fidelity, by_column=False)
        else:
            quality = Quality(source.description, framing)
            header = encode_source(coder, source, writer, quality, progress)
            fidelity = quality.fidelity
            if coder.target or not (allow_poor or coder.is_perceptual):
                quality.judge(coder.target)
        header = replace(header, snr_db=fidelity.snr_db if fidelity else None)
        writer.finish(header, written)
    notes = [*source.notes, f"stored {_FEATURES_NOTE}"] if kind == Kind.FEATURES else source.notes
    if coder.target and kind == Kind.ARRAY and transposing_hint(header.shape):
        notes = [*notes, "with far more columns than rows: if time is the last axis, transpose it"]
    return _Converted(header, notes, fidelity)


def _audio_fidelity(file: Path, content: Content, progress: Progress) -> Fidelity | None:
    """Against the file's own channels and rate, so that mixing and resampling count as error."""
    error = RunningError()
    channels = audio.compare_audio(file, (b.values[0] for b in content.blocks(progress)), error)
    return error.fidelity(list(map(str, range(channels))), False) if error.count else None


def _convert_all(
    convert: Callable[[Path, Path, Progress], _Converted],
    source: Path,
    target: Path,
    jobs: dict[Path, Path],
    skipped: list[str],
    progress: Progress | None,
) -> Report:
    """Convert every file, or leave nothing."""
    notes = Counter(skipped)
    total, done, reports = sum(file.stat().st_size for file in jobs), 0, []
    with whole_folder(target) if source.is_dir() else nullcontext() as staging:
        for file, output in jobs.items():
            size = file.stat().st_size

            def report(share: float, done: int = done, size: int = size) -> None:
                if progress:
                    progress((done + share * size) / total)

            place = staging / output.relative_to(target) if staging else output
            with about(file), whole_file(place) as temporary:
                header, changes, fidelity = convert(file, temporary, report)
            notes.update(changes)
            header = replace(header, attachment=b"")  # a folder's worth could outgrow memory
            reports.append(FileReport(file, output, size, place.stat().st_size, header, fidelity))
            done += size
    return Report(reports, [f"{count} file(s) {note}" for note, count in notes.items()])
