"""The pulse layer: events that repeat, such as heartbeats, as gains on a codebook of shapes.

The shapes are the events' principal components, so the file holds its own codebook. The second is
usually the first's slope, which makes up for events that start between two samples.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.errors import DamagedError
from nnvq_torch.signal.bands import Bands, Spectrum, decode_bands
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.transforms import Floats, product

_MAX_CHANNELS, _MAX_SHAPES = 64, 10
_MOST_SHAPES, _MOST_OVERLAP = 32, 4  # that a file may have; the second is of all windows together
_LEAST_DISTANCE = 8  # between events, in the mean
_MIN_EVENTS, _MIN_PERIOD, _MAX_PERIOD = 8, 24, 4096
_SCALES = (1, 2, 4, 8, 16)  # over which a slope is measured, in samples
_GLANCE = 1 << 13  # samples that decide whether to look further
_MIN_PEAKINESS = 3  # the slopes' mean square over its median
_NEGLIGIBLE = 0.1  # a squared slope, in squared steps
_MIN_HEIGHT = 0.1  # of an event's squared slope, as a share of the tallest ones'
_BEFORE = 0.35  # a window is a period long, and starts this share of it before its event
_EMPHASIS = 0.93  # shapes are fitted to differences, since drift is cheap to code anyway
_SPARE_COMPONENTS, _POWER_STEPS = 4, 2
_MIN_GAIN, _MIN_PROMINENCE = 1.5, 1.5  # of a shape: in steps, and over the components of noise
_COARSER = 1.5  # the pulses' steps, as the signal's own will grow once they are gone


def encode_pulses(x: Floats, steps: Floats, engine: Engine) -> Coded | None:
    """None if no events were found. Whether they pay is for the caller to judge."""
    if len(x) > _MAX_CHANNELS or x.shape[1] < _MIN_EVENTS * _MIN_PERIOD:
        return None
    z = ((x - x[:, :1]) / steps[:, None]).astype(np.float32)
    found = _find_events(z)
    if found is None:
        return None
    starts, length = found
    windows = _windows(z, starts, length)
    emphasized = _emphasized(windows)
    axes = _principal_axes(emphasized)
    if not len(axes):
        return None
    # The axes are of unit length, so a step on a shape adds as much noise as one on the signal.
    shapes = product(axes, windows.reshape(len(starts), -1)).reshape(-1, *windows.shape[1:])
    shapes = (shapes * steps[:, None]).reshape(-1, length)
    coded_shapes = _encode(shapes, _COARSER * np.tile(steps, len(axes)), engine, len(x) > 2)
    shapes = coded_shapes.output().reshape(len(axes), len(x), length)
    # The gains are fitted to the shapes that the decoder will have.
    in_steps = shapes / steps[:, None]
    basis = _emphasized(in_steps)
    inverse = np.linalg.pinv(product(basis, basis.T), rcond=1e-8)
    gains = product(inverse, product(basis, emphasized.T))
    sizes = np.sqrt(np.square(in_steps).sum((1, 2))).clip(1)
    coded_gains = _encode(gains, _COARSER / sizes, engine, False)
    fields = FieldWriter().number(len(starts)).number(len(axes)).number(length)
    fields.integers(np.diff(starts, prepend=0))
    fields.extend(coded_shapes.fields()).extend(coded_gains.fields())
    train = _rendered(starts, shapes, coded_gains.output(), x.shape[1])
    return Coded(lambda: fields, lambda: train)


def decode_pulses(fields: FieldReader, shape: tuple[int, int], engine: Engine) -> Floats:
    """Undo `encode_pulses`, for a signal of this shape."""
    channels, rows = shape
    events = fields.number("number of events", 1, rows // _LEAST_DISTANCE)
    count = fields.number("number of shapes", 1, min(events, _MOST_SHAPES))
    length = fields.number("length of a shape", 1, _MOST_OVERLAP * rows // events)
    starts = fields.integers("distance between events", events, 0, rows).cumsum()
    if starts[-1] + length > rows:
        raise DamagedError("an event lies past its end")
    shapes = decode_bands(fields, (count * channels, length), engine).reshape(count, channels, -1)
    return _rendered(starts, shapes, decode_bands(fields, (count, events), engine), rows)


def _encode(x: Floats, steps: Floats, engine: Engine, rotates: bool) -> Coded:
    bands = Bands(Spectrum(x), steps, engine, rotates)
    return bands.encode(bands.scales)


def _rendered(starts: Ints, shapes: Floats, gains: Floats, rows: int) -> Floats:
    """Each pulse is cut off where the next starts."""
    x = np.zeros((shapes.shape[1], rows))
    pulses = product(gains.T, shapes.reshape(len(shapes), -1)).reshape(-1, *shapes.shape[1:])
    for start, pulse in zip(starts.tolist(), pulses, strict=True):
        x[:, start : start + pulse.shape[1]] = pulse
    return x


def _find_events(z: Floats) -> tuple[Ints, int] | None:
    """Where each event's window starts, and how long they are."""
    middle = max(0, (z.shape[1] - _GLANCE) // 2)
    powers = [np.square(_slopes(z[:, middle : middle + _GLANCE], s)).sum(0) for s in _SCALES]
    peakiness = [power.mean() / (np.median(power) + _NEGLIGIBLE) for power in powers]
    if max(peakiness) < _MIN_PEAKINESS:
        return None
    scale = _SCALES[int(np.argmax(peakiness))]
    slopes = _slopes(z, scale)
    power = _moving_mean(np.square(slopes).sum(0), 4 * scale)
    height = _MIN_HEIGHT * np.quantile(power[::scale], 0.99)
    period = _period(_peaks(power, 10 * scale, height))
    if not period:
        return None
    events = _peaks(power, int(_BEFORE * period), height)
    events = events[(events >= period) & (events < len(power) - period)]
    if len(events) < _MIN_EVENTS:
        return None
    for _ in range(2):
        events = _aligned(slopes, events, period // 8, min(period // 8, 4 * scale))
    return np.unique(events) - int(_BEFORE * period), period


def _moving_mean(x: Floats, width: int) -> Floats:
    from scipy.ndimage import uniform_filter1d  # slow to import, and often not needed

    return uniform_filter1d(x, width)


def _slopes(z: Floats, scale: int) -> Floats:
    """How far the mean of `scale` values is from that of as many before them."""
    means = _moving_mean(z, scale) if scale > 1 else z
    slopes = np.zeros_like(means)
    slopes[:, scale:] = means[:, scale:] - means[:, :-scale]
    return slopes


def _peaks(power: Floats, reach: int, height: float) -> Ints:
    """The places that are above `height`, and the highest within `reach`."""
    from scipy.ndimage import maximum_filter1d

    peaks = np.flatnonzero((power == maximum_filter1d(power, 2 * reach + 1)) & (power > height))
    return peaks[np.diff(peaks, prepend=-reach) >= reach]


def _period(events: Ints) -> int:
    """The usual distance between events; 0 if they are too few, too close or too far apart."""
    period = int(np.median(np.diff(events))) if len(events) >= _MIN_EVENTS else 0
    return period if _MIN_PERIOD <= period <= _MAX_PERIOD else 0


def _aligned(slopes: Floats, events: Ints, reach: int, most: int) -> Ints:
    """Each event, moved by up to `most` to where it is most like their mean."""
    windows = slopes[:, events[:, None] + np.arange(-reach - most, reach + most)]
    moved = sliding_window_view(windows, 2 * reach, 2)  # [channels, events, moves, 2 reach]
    likeness = np.einsum("cemt,ct->em", moved, moved[:, :, most].mean(1))
    return events + likeness.argmax(1) - most


def _windows(z: Floats, starts: Ints, length: int) -> Floats:
    """`[events, channels, length]`, each faded to zero at its start and where the next starts.

    A line through those two places is taken out first.
    """
    windows = sliding_window_view(z, length, 1)[:, starts].swapaxes(0, 1)
    ends = np.minimum(np.diff(starts, append=z.shape[1]), length)[:, None, None]
    edge, time = np.arange(max(2, length // 16)), np.arange(length, dtype=np.float32)
    first = windows[..., edge].mean(2, keepdims=True)
    last = np.take_along_axis(windows, (ends - 1 - edge).clip(0), 2).mean(2, keepdims=True)
    ramp = time / (ends - 1).clip(1).astype(np.float32)
    fade = (20 * np.minimum(ramp, 1 - ramp)).clip(0, 1)
    return ((windows - first - (last - first) * ramp) * fade).astype(np.float64)


def _emphasized(windows: Floats) -> Floats:
    """`[count, channels, length]` to `[count, values]`, with little of their slow parts."""
    return (windows[..., 1:] - _EMPHASIS * windows[..., :-1]).reshape(len(windows), -1)


def _principal_axes(events: Floats) -> Floats:
    """`[shapes, events]`: the first left singular vectors, if they stand out of the noise."""
    count = min(_MAX_SHAPES + _SPARE_COMPONENTS, len(events) // 2, events.shape[1])
    basis = np.random.default_rng(0).standard_normal((len(events), count))
    for _ in range(_POWER_STEPS):
        spread = product(events, product(events.T, basis))
        basis = torch.linalg.qr(torch.from_numpy(spread)).Q.numpy()
    projected = product(basis.T, events)
    powers, axes = np.linalg.eigh(product(projected, projected.T))  # the least first
    stands_out = powers > max(_MIN_GAIN**2 * len(events), _MIN_PROMINENCE**2 * powers[0])
    return product(basis, axes).T[stands_out][::-1][:_MAX_SHAPES].copy()
