"""How a block's layers are stored and put together. docs/format.md gives the layout."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.errors import DamagedError
from nnvq_torch.signal.bands import decode_bands
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.lattices import Lattices
from nnvq_torch.signal.pulses import decode_pulses
from nnvq_torch.signal.rounding import decode_rounded
from nnvq_torch.signal.transforms import Floats

Channels = NDArray[np.bool_]

_LARGEST = 2.0**120  # of an output value, which float32 then holds


class Layers(NamedTuple):
    """A block, but for its patches. The last four are for the channels that are not stepped."""

    is_stepped: Channels
    stepped: Coded | None
    pulses: Coded | None = None
    bands: Coded | None = None
    rest: Coded | None = None  # what those two leave, rounded
    grids: Lattices | None = None  # to which the sum is moved, with a rest

    def payload(self, patches: Ints, values: Floats) -> bytes:
        """With exact `values` for the rising flat places `patches`."""
        fields = FieldWriter().integers(self.is_stepped.astype(np.int64))
        layers = [self.stepped, self.pulses, self.bands, self.rest]
        fields.number(self.pulses is not None).number(self.rest is not None)
        for layer in filter(None, layers):
            fields.extend(layer.fields())
        if self.grids is not None:
            self.grids.write(fields)
        fields.number(len(patches))
        if len(patches):
            is_short = np.array_equal(values.astype("<f4"), values)
            fields.integers(np.diff(patches, prepend=0)).number(is_short)
            fields.content(values.astype("<f4" if is_short else "<f8").tobytes())
        return fields.bits.tobytes()

    def output(self) -> Floats:
        """The `[channels, T]` signal."""
        parts = [layer.output() for layer in (self.pulses, self.bands, self.rest) if layer]
        smooth = sum(parts[1:], parts[0]) if parts else np.zeros(0)
        smooth = smooth if self.grids is None else self.grids.nearest(smooth)
        if self.stepped is None:
            return smooth
        stepped = self.stepped.output()
        x = np.empty((len(self.is_stepped), stepped.shape[1]))
        x[self.is_stepped], x[~self.is_stepped] = stepped, smooth.reshape(-1, x.shape[1])
        return x


def decode_block(content: bytes | memoryview, shape: tuple[int, int], engine: Engine) -> Floats:
    """The `[channels, T]` signal in a payload."""
    fields, (channels, length) = FieldReader(content), shape
    is_stepped = fields.integers("choice of layer", channels, 0, 1).astype(bool)
    stepped, smooth = (int(is_stepped.sum()), length), (int((~is_stepped).sum()), length)
    has_pulses, has_rest = (fields.number("flag", 0, smooth[0] > 0) for _ in range(2))
    x = Layers(
        is_stepped,
        Coded.of(decode_rounded(fields, stepped, True)) if stepped[0] else None,
        Coded.of(decode_pulses(fields, smooth, engine)) if has_pulses else None,
        Coded.of(decode_bands(fields, smooth, engine)) if smooth[0] else None,
        Coded.of(decode_rounded(fields, smooth, False)) if has_rest else None,
        Lattices.read(fields, smooth[0]) if has_rest else None,
    ).output()
    if count := fields.number("number of patches", 0, min(x.size, len(content))):
        places = fields.integers("distance between patches", count, 0, x.size).cumsum()
        size, stored = 4 if fields.number("flag", 0, 1) else 8, fields.content()
        if len(stored) != count * size or places[-1] >= x.size:
            raise DamagedError("its patches do not fit its values")
        x.flat[places] = np.frombuffer(stored, f"<f{size}")
    fields.finish()
    if not -_LARGEST <= x.min() <= x.max() <= _LARGEST:
        raise DamagedError("it holds values that no signal has")
    return x
