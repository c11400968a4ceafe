"""Blocks coded by the speech codec."""

import numpy as np
import torch
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.compression.coders.base import Progress, cross_fade
from nnvq_torch.compression.coders.segments import Segments
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.source import Description, Kind
from nnvq_torch.entropy.bits import Cursor, Ints, pack
from nnvq_torch.errors import DamagedError, InputError, check_int
from nnvq_torch.model_file import fingerprint
from nnvq_torch.search.settings import MAX_BEAM
from nnvq_torch.speech.base import SEGMENT_FRAMES, SEGMENTS_AT_ONCE
from nnvq_torch.speech.codec import CODE_BITS, SpeechCodec, SpeechCodes
from nnvq_torch.speech.envelope import FRAME
from nnvq_torch.speech.level import LEVEL_BITS
from nnvq_torch.speech.pitch import LAG_BITS, MIN_LAG, NEAR_BITS, first_near
from nnvq_torch.speech.spectra import RATE

_OVERLAP_FRAMES = 2
_SHORTEST_BUDGET = 10 * FRAME  # the container is most of a shorter file anyway
# The container's own bytes come out of the rate, unless they would starve a very short clip.
_CONTAINER_BITS, _MAX_CONTAINER_SHARE = 8 * 56, 0.15


class SpeechCoder:
    """Segments of about five seconds share a block's bits, and are cross-faded."""

    overlap = _OVERLAP_FRAMES * FRAME
    is_perceptual = True
    target = None
    columns: int | None = 1

    def __init__(self, model: SpeechCodec, beam: int | None) -> None:
        self._model, self.framing, self.device = model, model.framing, model.template.device
        self.fingerprint = fingerprint(model)
        self._beam = model.beam if beam is None else check_int("beam", beam, 1, MAX_BEAM)

    def check(self, description: Description) -> None:
        if description.kind == Kind.TABLE or description.width != 1 or description.sequences != 1:
            raise InputError("it is not audio, so leave out the speech model")

    def block_rows(self, sequences: int, columns: int, width: int) -> int:
        return SEGMENTS_AT_ONCE * SEGMENT_FRAMES * FRAME

    def encode(self, x: Tensor, progress: Progress, precision: Precision | None) -> bytes:
        model, segments = self._model, _segments(x.shape[1])
        bits = max(x.shape[1], _SHORTEST_BUDGET) * model.bit_rate // RATE
        bits -= min(_CONTAINER_BITS, int(_MAX_CONTAINER_SHARE * bits))
        x = x[0, :, 0].to(model.template)
        size = (segments.count * segments.step + segments.warm_up) * FRAME
        padding = x[-FRAME:].mean().expand(size - len(x))  # an offset must not become a step
        x = torch.cat([x, padding])
        codes = model.encode(
            x.unfold(0, segments.length * FRAME, segments.step * FRAME), bits, self._beam
        )
        level, envelope, mode, lag, taps, gain, excitation = (part.cpu() for part in codes)
        lag[:, 1::2] -= first_near(lag[:, ::2])
        lag[:, ::2] -= MIN_LAG
        fields = torch.cat([torch.stack([lag, taps, gain], -1), excitation], -1).numpy()
        widths = self._widths(mode.numpy())
        parts = [(level, LEVEL_BITS), (envelope, CODE_BITS), (mode, model.mode_bits)]
        always = b"".join(pack(values.numpy(), width) for values, width in parts)
        return always + pack(fields[widths > 0], widths[widths > 0])

    def decode(self, cursor: Cursor, shape: tuple[int, ...], rows: slice) -> Tensor:
        if shape[0] != 1 or shape[2] != 1:
            raise DamagedError("speech must have one channel")
        segments = _segments(shape[1])
        step, overlap = segments.step * FRAME, segments.warm_up * FRAME
        first = segments.covering(rows.start // FRAME, ceil_div(rows.stop, FRAME)).start
        wanted = slice(first, (rows.stop - 1) // step + 1)  # with the one that fades in at the end
        parts = (
            part[wanted].to(self._model.template.device) for part in self._read(cursor, segments)
        )
        output = self._model.decode(SpeechCodes(*parts))
        if overlap:
            output[1:, :overlap] = cross_fade(output[:-1, step:], output[1:, :overlap], 0, overlap)
        joined = torch.cat([output[:, :step].flatten(), output[-1, step:]])
        return joined[None, rows.start - first * step : rows.stop - first * step, None]

    def _read(self, cursor: Cursor, segments: Segments) -> SpeechCodes:
        model, shape = self._model, (segments.count, segments.length)
        frames = segments.count * segments.length
        level = cursor.fixed(2 * segments.count, LEVEL_BITS).reshape(-1, 2)
        envelope = cursor.fixed(frames * model.envelope_stages, CODE_BITS).reshape(*shape, -1)
        mode = cursor.fixed(frames, model.mode_bits).reshape(shape)
        if mode.max() >= len(model.stage_choices):
            raise DamagedError(f"it holds mode {mode.max()}, which the model does not have")
        widths = self._widths(mode)
        fields = np.zeros_like(widths)
        fields[..., 3:] = -1
        fields[widths > 0] = cursor.fields(widths[widths > 0])
        cursor.finish()
        lag, taps, gain = torch.from_numpy(fields[..., :3]).unbind(-1)
        lag[:, ::2] += MIN_LAG
        lag[:, 1::2] += first_near(lag[:, ::2])
        first = map(torch.from_numpy, (level, envelope, mode))
        return SpeechCodes(*first, lag, taps, gain, torch.from_numpy(fields[..., 3:]))  # type: ignore[call-arg]

    def _widths(self, mode: Ints) -> Ints:
        """`[segments, subframes, fields]`: the bits of the lag, taps, gain and each stage."""
        model = self._model
        table = np.zeros((len(model.stage_choices), 2, 3 + model.stage_choices[-1]), np.int64)
        table[1:, :, :3] = [
            [bits, model.tap_bits, model.gain_bits] for bits in (LAG_BITS, NEAR_BITS)
        ]
        for widths, stages in zip(table, model.stage_choices, strict=True):
            widths[:, 3 : 3 + stages] = CODE_BITS
        return table[mode].reshape(len(mode), -1, table.shape[-1])


def _segments(samples: int) -> Segments:
    """Equal segments, in frames."""
    frames = ceil_div(samples, FRAME)
    if frames <= SEGMENT_FRAMES + _OVERLAP_FRAMES:
        return Segments(frames, frames, 0)
    return Segments.equal(frames, SEGMENT_FRAMES, _OVERLAP_FRAMES)
