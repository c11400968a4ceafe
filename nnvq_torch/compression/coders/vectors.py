"""Blocks coded by a vector quantizer."""

import numpy as np
import torch
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.compression.coders.base import Progress, wrong_width
from nnvq_torch.compression.coders.segments import Segments, padded, plan_segments
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.scaling import file_output, model_input
from nnvq_torch.data.source import Description
from nnvq_torch.entropy.bits import Cursor, number_bytes
from nnvq_torch.entropy.codes import read_column, write_column
from nnvq_torch.errors import DamagedError, InputError
from nnvq_torch.model_file import fingerprint
from nnvq_torch.quantizers.base import Quantizer

_BLOCK_VALUES, _BLOCK_VECTORS = 1 << 23, 1 << 20
_PATHS_AT_ONCE = 1 << 20  # frames times beam, between reports of progress
_MIN_SEGMENTS_AT_ONCE = 256


class VectorCoder:
    """Consecutive rows make up one vector; the last row is repeated to fill the last vector."""

    overlap = 0
    is_perceptual = False
    target = None

    def __init__(self, model: Quantizer, beam: int | None) -> None:
        self._model, self._beam = model.without_scales(), model.search_settings(beam).beam
        self.framing, self.device = model.framing, model.template.device
        self.fingerprint = fingerprint(model)
        self.columns: int | None = model.dim // model.framing.group
        self._code = model.huffman_code()

    def check(self, description: Description) -> None:
        columns, framing = len(description.coded_columns), self.framing
        # Rows may be whole vectors already, and a bare signal is cut into vectors.
        is_bare = columns == 1 and framing.header is None and framing.features == "waveform"
        is_bare &= framing.group == 1 and framing.scales is None
        if columns not in (self.columns, self._model.dim) and not is_bare:
            raise InputError(wrong_width(description, columns, self.columns))

    def block_rows(self, sequences: int, columns: int, width: int) -> int:
        group = self._model.dim // columns
        vectors = min(
            _BLOCK_VECTORS, _BLOCK_VALUES // max(group * width, 2 * self._model.codes_per_frame)
        )
        return group * max(1, vectors // sequences)

    def encode(self, x: Tensor, progress: Progress, precision: Precision | None) -> bytes:
        model = self._model
        frames = ceil_div(x.shape[1:].numel(), model.dim)
        x = padded(x, frames * model.dim // x.shape[2]).reshape(-1, frames, model.dim)
        x = model_input(x, self.framing, model.input_mean)
        segments = plan_segments(model, x)
        at_once = max(_MIN_SEGMENTS_AT_ONCE, _PATHS_AT_ONCE // (segments.length * self._beam))
        rows = segments.cut(x).flatten(0, 1)
        batches, found = rows.tensor_split(max(1, len(rows) // at_once)), []
        for batch in batches:
            found.append(model.encode(batch, beam=self._beam))
            progress(len(found) / len(batches))
        codes = torch.cat(found) if len(found) > 1 else found[0]
        codes = codes.reshape(len(x), -1, model.codes_per_frame)[:, : segments.coded].flatten(0, 1)
        columns = codes.T.contiguous().cpu().numpy()
        parts = [write_column(column, model.codebook_size, self._code) for column in columns]
        return b"".join([number_bytes(segments.step, segments.warm_up), *parts])

    def decode(self, cursor: Cursor, shape: tuple[int, ...], rows: slice) -> Tensor:
        model, (sequences, length, columns) = self._model, shape
        if model.dim % columns:
            raise DamagedError(f"its {columns} columns do not make vectors of {model.dim}")
        group = model.dim // columns
        frames = ceil_div(length, group)
        step = cursor.number("segment length", 1, frames)
        segments = Segments(frames, step, cursor.number("warm-up", 0, min(step, frames - step)))
        count = sequences * segments.coded
        found = [
            read_column(cursor, count, model.codebook_size, self._code)
            for _ in range(model.codes_per_frame)
        ]
        cursor.finish()
        codes = torch.from_numpy(np.stack(found, -1)).reshape(sequences, -1, model.codes_per_frame)
        codes = padded(codes, segments.count * segments.length).unflatten(1, (segments.count, -1))
        wanted = segments.covering(rows.start // group, ceil_div(rows.stop, group))
        output = segments.join(model.decode(codes[:, wanted].to(model.template.device)))
        output = file_output(output, self.framing)
        skipped = wanted.start * step * group
        return output.reshape(sequences, -1, columns)[:, rows.start - skipped : rows.stop - skipped]
