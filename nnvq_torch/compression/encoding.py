"""From a source's blocks to a compressed file."""

import json
import zlib
from dataclasses import replace
from typing import IO

import numpy as np
import torch

from nnvq_torch.compression.coders.base import Coder, Progress
from nnvq_torch.compression.coders.choice import Model, check_columns, coder_for
from nnvq_torch.compression.container import ContainerWriter
from nnvq_torch.compression.header import MAX_COLUMNS, MAX_RANK, Header, Kind
from nnvq_torch.compression.sources import Source
from nnvq_torch.entropy.bits import number_bytes
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.metrics import RunningError
from nnvq_torch.model_file import fingerprint

MAX_KEPT_BYTES = 1 << 28  # of the text beside one block
_CELL_COST = 16  # a cell of text takes the memory of this many values


def write_compressed(
    model: Model,
    source: Source,
    spool: IO[bytes],
    target: IO[bytes],
    beam: int | None,
    progress: Progress | None = None,
) -> Header:
    """Compress `source`. With `progress`, each block is also decoded, to record the SNR."""
    check_columns(model, source.header)
    coder, writer, error = coder_for(model, beam), ContainerWriter(spool), RunningError()
    tiling, done = _tiled(source.header, coder), 0.0
    for values, kept, share_done in source.blocks(tiling):

        def report(share: float, before: float = done, after: float = share_done) -> None:
            if progress:
                progress(before + share * (after - before))

        dtype = np.float64 if model.like.dtype == torch.float64 else np.float32
        x = torch.from_numpy(np.require(values, dtype, ["C", "W", "E"]))
        payload, done = coder.encode(x, report), share_done
        if progress:
            error.add(*coder.compared(x, payload))
        writer.add(_kept_bytes(kept) + payload if kept else payload)
        report(1)
    header = replace(tiling, shape=source.header.shape, fingerprint=fingerprint(model))
    header = replace(header, snr_db=error.snr_db if error.count else None)
    writer.finish(header, target)
    return header


def _tiled(header: Header, coder: Coder) -> Header:
    """Audio's channels go side by side; an array's short sequences do too."""
    check_int("the number of columns", header.width, 1, MAX_COLUMNS)
    check_int("the number of axes", len(header.shape), 1, MAX_RANK)
    columns = len(header.coded_columns)
    sequences = header.width if header.kind == Kind.AUDIO else 1
    rows = coder.block_rows(sequences, columns, columns + _CELL_COST * len(header.kept_columns))
    if header.kind == Kind.ARRAY and header.sequences > 1 and 0 < header.length <= rows:
        least = coder.block_rows(rows, columns, columns)  # a short sequence still fills a vector
        sequences, rows = rows // (-(-header.length // least) * least), header.length
    return replace(header, block_sequences=sequences, block_rows=rows, overlap=coder.overlap)


def _kept_bytes(cells: list[str]) -> bytes:
    text = json.dumps(cells, separators=(",", ":")).encode()
    if len(text) > MAX_KEPT_BYTES:
        raise InputError(f"the columns that are not coded hold over {MAX_KEPT_BYTES} bytes a block")
    packed = zlib.compress(text)
    return number_bytes(len(packed)) + packed
