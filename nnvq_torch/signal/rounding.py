"""The rounding layer: each value goes to its nearest point of a lattice, which is coded exactly.

It bounds the error of what the transform layer leaves. By its changes it also codes a *stepped*
channel, which no transform suits: a flag, a set point, or a sensor that reads in coarse steps.
"""

from functools import cache

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.threads import on_all_cores
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.kernels.adaptive import decode_adaptive, encode_adaptive
from nnvq_torch.signal import transforms
from nnvq_torch.signal.engine import Coded
from nnvq_torch.signal.lattices import Lattices
from nnvq_torch.signal.transforms import Floats

_VALUES_TO_SPLIT, _ROWS_TO_SPLIT = 1 << 17, 1 << 11  # each segment must learn from the start


def encode_rounded(x: Floats, lattices: Lattices, by_changes: bool) -> Coded:
    """Each value comes back within half its channel's spacing."""
    points = lattices.points(x).astype(np.int64)
    splits = x.size >= _VALUES_TO_SPLIT and x.shape[1] >= _ROWS_TO_SPLIT
    count = max(transforms.least_segments(x.shape[1]), 1 + splits)

    def write() -> FieldWriter:
        parts = transforms.to_segments(np.diff(points, prepend=0) if by_changes else points, count)
        fields = lattices.write(FieldWriter()).number(count)
        for content in on_all_cores(lambda part: encode_adaptive(part, by_changes), parts):
            fields.content(content)
        return fields

    return Coded(cache(write), lambda: lattices.values(points))


def decode_rounded(fields: FieldReader, shape: tuple[int, int], by_changes: bool) -> Floats:
    """Undo `encode_rounded`, for a signal of this shape."""
    channels, length = shape
    lattices = Lattices.read(fields, channels)
    count = transforms.read_segment_count(fields, length)
    contents, size = [fields.content() for _ in range(count)], (channels, ceil_div(length, count))
    parts = on_all_cores(lambda content: decode_adaptive(content, size, by_changes), contents)
    points = np.hstack(parts)[:, :length]
    return lattices.values(points.cumsum(1) if by_changes else points)
