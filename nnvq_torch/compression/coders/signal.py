"""Blocks coded by the signal codec."""

import copy
import functools
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nnvq_torch import shipped
from nnvq_torch.compression.coders.base import Progress, wrong_width
from nnvq_torch.compression.finish import Finish, to_samples
from nnvq_torch.compression.quality import counts_by_column
from nnvq_torch.compression.target import DEFAULT_SNR, Budget, Survey, Target
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.source import Description, Kind, Source
from nnvq_torch.entropy.bits import Cursor, number_bytes
from nnvq_torch.errors import InputError
from nnvq_torch.model_file import fingerprint, load
from nnvq_torch.signal.block import decode_block
from nnvq_torch.signal.codec import SignalCodec
from nnvq_torch.signal.engine import Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal
from nnvq_torch.signal.search import NO_BIAS, encode_block

_BLOCK_VALUES, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 1 << 21, 256, 1 << 18
# A payload's first byte: 0, or for audio its place here, which gives the bits of integer samples.
_SAMPLE_BITS = (0, 0, 16, 24)
_FORMS = {4: 1, 2: 2, 3: 3}  # by the bytes of a sample
PREFIX_BYTES = 1


class SignalCoder:
    """An array's sequences are coded end to end, and audio's channels as columns.

    It encodes only once it has been `aimed` at a file.
    """

    overlap = 0
    is_perceptual = False
    _source: Source
    _budget: Budget | None
    _bias = NO_BIAS

    def __init__(self, model: SignalCodec | None, target: Target | None) -> None:
        is_fitted, model = model is not None and model.is_fitted, model or _shipped_model()
        self._engine, self.fingerprint = _prepared(model) if is_fitted else _shipped()
        self.target = target or Target(DEFAULT_SNR, is_default=True)
        self.device = model.template.device
        self.columns = model.channels if model.channels > 1 else None
        self.framing = model.framing
        if self.framing.features == "waveform":  # audio keeps its own rate
            self.framing = replace(self.framing, sample_rate=None)

    def aimed(self, source: Source, survey: Survey | None) -> Self:
        """A coder for this source's blocks, in their order. A largest error needs no survey."""
        coder, kind = copy.copy(self), source.description.kind
        coder._source = source
        coder._budget = survey and Budget(self.target, survey, counts_by_column(kind, self.framing))
        return coder

    def check(self, description: Description) -> None:
        is_audio = description.kind == Kind.AUDIO
        columns = description.width if is_audio else len(description.coded_columns)
        if self.columns not in (None, columns):
            raise InputError(wrong_width(description, columns, self.columns))

    def block_rows(self, sequences: int, columns: int, width: int) -> int:
        rows = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // width) // sequences
        return max(1, min(rows, _MAX_BLOCK_ROWS))

    def encode(self, x: Tensor, progress: Progress, precision: Precision | None) -> bytes:
        description = self._source.description
        form = _FORMS[description.value_bytes] if description.kind == Kind.AUDIO else 0
        rows = x[..., 0] if form else x.flatten(0, 1).T
        original = np.ascontiguousarray(rows.numpy(), np.float64)
        narrow = self._source.narrow_columns()
        finish = Finish(original, precision, _SAMPLE_BITS[form], description.output_dtype, narrow)
        # The precision restores the constants.
        is_constant = False if precision is None else (precision.low == precision.high)[:, None]
        signal = np.where(is_constant, 0, original)
        goal: Goal
        if self._budget:
            goal = self._budget.goal(original)
        else:
            goal = ErrorGoal(largest := self.target.max_error or 0, finish.tolerances(largest))
        payload, used, self._bias = encode_block(
            signal, goal, finish.errors, self._engine, self._bias
        )
        if self._budget:
            self._budget.spend(used)
        return number_bytes(form) + payload

    def decode(self, cursor: Cursor, shape: tuple[int, ...], rows: slice) -> Tensor:
        sequences, length, columns = shape
        form = cursor.number("form of samples", 0, len(_FORMS) if columns == 1 else 0)
        size = (sequences, length) if form else (columns, sequences * length)
        x = decode_block(cursor.take(len(cursor)), size, self._engine)
        x = to_samples(x, _SAMPLE_BITS[form])
        return torch.from_numpy(x if form else x.T).reshape(shape)[:, rows]


def _prepared(model: SignalCodec) -> tuple[Engine, bytes]:
    return model.engine(), fingerprint(model)


@functools.cache
def _shipped_model() -> SignalCodec:
    return load(shipped.SIGNAL, SignalCodec)


@functools.cache
def _shipped() -> tuple[Engine, bytes]:
    return _prepared(_shipped_model())
