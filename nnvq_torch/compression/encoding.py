"""From a source's blocks to those of a compressed file."""

from dataclasses import fields, replace

import numpy as np
import torch

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.compression.coders.base import Coder, Progress
from nnvq_torch.compression.container import ContainerWriter
from nnvq_torch.compression.extras import write_extras
from nnvq_torch.compression.header import MAX_BLOCK_VALUES, MAX_RANK, Header
from nnvq_torch.compression.quality import Quality, counts_by_column, find_precision
from nnvq_torch.data.sequences import check_values
from nnvq_torch.data.source import MAX_COLUMNS, Block, Description, Kind, Source, Tiling
from nnvq_torch.entropy.bits import Cursor
from nnvq_torch.errors import check_int


def has_extras(coder: Coder, description: Description) -> bool:
    """Whether each block starts with what `write_extras` wrote."""
    return not coder.is_perceptual and description.kind in (Kind.ARRAY, Kind.TABLE)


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
    description, extras = source.description, b""
    values = np.require(block.values, requirements=["C", "W"])
    if has_extras(coder, description):
        is_whole = description.output_dtype.kind != "f"
        by_column = is_whole or counts_by_column(description.kind, coder.framing)
        block = replace(block, precision=find_precision(values, by_column))
        extras = write_extras(block, description)
    elif block.gaps is not None:
        check_values(values[0], "the sound")
    if not values.size:  # a table's block may hold only text
        return extras
    codes = coder.encode(torch.from_numpy(values), progress)
    if quality is not None:
        decoded = coder.decode(Cursor(codes), values.shape, slice(0, values.shape[1]))
        quality.add(values, decoded.cpu().numpy(), block.precision)
    return extras + codes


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
