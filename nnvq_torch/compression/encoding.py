"""From a source's blocks to those of a compressed file."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace

import numpy as np
import torch

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.threads import one_thread
from nnvq_torch.compression.coders.base import Coder, Progress
from nnvq_torch.compression.coders.signal import PREFIX_BYTES, SignalCoder
from nnvq_torch.compression.container import ContainerWriter, container_bytes
from nnvq_torch.compression.extras import write_extras
from nnvq_torch.compression.header import MAX_BLOCK_VALUES, MAX_RANK, Header
from nnvq_torch.compression.quality import Quality, counts_by_column, find_precision
from nnvq_torch.compression.target import Survey
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.sequences import check_values
from nnvq_torch.data.source import MAX_COLUMNS, Block, Description, Kind, Source, Tiling
from nnvq_torch.entropy.bits import Cursor
from nnvq_torch.errors import check_int
from nnvq_torch.metrics import MAX_SNR_DB, RunningError


def has_extras(coder: Coder, description: Description) -> bool:
    """Whether each block starts with what `write_extras` wrote."""
    return not coder.is_perceptual and description.kind in (Kind.ARRAY, Kind.TABLE)


def threads_for(coder: Coder) -> AbstractContextManager[None]:
    """The signal codec has threads of its own, beside which torch's would only spin."""
    return one_thread() if isinstance(coder, SignalCoder) else nullcontext()


def encode_source(
    coder: Coder,
    source: Source,
    writer: ContainerWriter,
    quality: Quality | None,
    progress: Progress | None = None,
) -> Header:
    """Add each block to `writer` and, decoded again, to `quality`. Returns the file's header."""
    coder.check(source.description)
    tiling, done, lengths = _tiling(source.description, coder), 0.0, []
    for block in source.blocks(tiling):

        def report(share: float, before: float = done, after: float = block.share_done) -> None:
            if progress:
                progress(before + share * (after - before))

        writer.add(_payload(coder, source, block, quality, report))
        report(1)
        done = block.share_done
        lengths.append(block.values.shape[1])
    return _header(coder, source, tiling, lengths)


def prepared(
    coder: Coder, source: Source, reopen: Callable[[], AbstractContextManager[Source]]
) -> Coder:
    """The coder, ready for the source's blocks. For that it may read the content through once."""
    if not isinstance(coder, SignalCoder):
        return coder
    if coder.target.max_error:
        return coder.aimed(source, None)
    with reopen() as again:
        return coder.aimed(source, _survey(coder, again))


def _survey(coder: SignalCoder, source: Source) -> Survey:
    coder.check(source.description)
    tiling, moments = _tiling(source.description, coder), RunningError()
    lengths, other_bytes = [], 0
    for block in source.blocks(tiling):
        values = torch.from_numpy(np.require(block.values, requirements="W"))
        values = values[..., 0].T if source.description.kind == Kind.AUDIO else values
        moments.add(values, values)
        lengths.append(block.values.shape[1])
        if coder.target.bits:
            other_bytes += len(_extras(coder, source.description, block)[0]) + PREFIX_BYTES
    if coder.target.bits:
        header = _header(coder, source, tiling, lengths)
        other_bytes += container_bytes(replace(header, snr_db=MAX_SNR_DB))
    return Survey(moments, other_bytes)


def _header(coder: Coder, source: Source, tiling: Tiling, lengths: list[int]) -> Header:
    """For a source that has ended, whose blocks had these lengths."""
    described = {
        field.name: getattr(source.description, field.name) for field in fields(Description)
    }
    header = Header(
        **described,
        fingerprint=coder.fingerprint,
        block_sequences=tiling.sequences,
        block_rows=tiling.rows,
        overlap=tiling.overlap,
        has_attachment=bool(source.description.attachment),
    )
    if header.kind != Kind.TABLE:
        return header
    check_int("the cells in a block", max(lengths) * header.width, 0, MAX_BLOCK_VALUES)
    own_lengths = lengths if len(lengths) > 1 else None
    return replace(header, block_rows=max(1, *lengths), block_lengths=own_lengths)


def _payload(
    coder: Coder, source: Source, block: Block, quality: Quality | None, progress: Progress
) -> bytes:
    values = np.require(block.values, requirements=["C", "W"])
    extras, precision = _extras(coder, source.description, block)
    if not values.size:  # a table's block may hold only text
        return extras
    codes = coder.encode(torch.from_numpy(values), progress, precision)
    if quality is not None:
        decoded = coder.decode(Cursor(codes), values.shape, slice(0, values.shape[1]))
        quality.add(values, decoded.cpu().numpy(), precision)
    return extras + codes


def _extras(coder: Coder, description: Description, block: Block) -> tuple[bytes, Precision | None]:
    """What the block stores beside its codes, and the precision that is part of that."""
    if not has_extras(coder, description):
        if block.gaps is not None:
            check_values(block.values[0], "the sound")
        return b"", None
    is_whole = description.output_dtype.kind != "f"
    by_column = is_whole or counts_by_column(description.kind, coder.framing)
    precision = find_precision(block.values, by_column)
    return write_extras(replace(block, precision=precision), description), precision


def _tiling(description: Description, coder: Coder) -> Tiling:
    """Audio's channels go side by side; an array's short sequences do too."""
    width = check_int("the number of columns", description.width, 1, MAX_COLUMNS)
    check_int("the number of axes", len(description.shape), 1, MAX_RANK)
    columns, length = len(description.coded_columns), description.length
    if description.kind == Kind.AUDIO:
        return Tiling(width, coder.block_rows(width, columns, columns), coder.overlap)
    rows = coder.block_rows(1, columns, width)
    if description.sequences > 1 and 0 < length <= rows:
        least = coder.block_rows(rows, columns, columns)  # a short sequence still fills a vector
        return Tiling(rows // (ceil_div(length, least) * least), length, coder.overlap)
    return Tiling(1, rows, coder.overlap)
