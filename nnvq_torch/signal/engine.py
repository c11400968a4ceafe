"""A model in the form that codes with it, and what each layer of a block returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldWriter
from nnvq_torch.kernels.subbands import Layout, Network, Record, decode_bands, encode_bands
from nnvq_torch.kernels.trellis import Tables
from nnvq_torch.signal.transforms import Floats


class Coded(NamedTuple):
    """Ways to a layer's fields and to what they decode to. A try often needs only one of them."""

    fields: Callable[[], FieldWriter]
    output: Callable[[], Floats]

    @classmethod
    def of(cls, output: Floats) -> Self:
        """A layer that has been read."""
        return cls(FieldWriter, lambda: output)


@dataclass(frozen=True)
class Engine:
    """Codes a segment's bands. If there is a list of `records`, each call adds one to it."""

    network: Network
    tables: Tables
    rotation: Floats  # the model's own, `[channels, channels]`
    records: list[Record] | None = None

    def encode(self, targets: Floats, layout: Layout) -> tuple[bytes, Ints]:
        """See `encode_bands`."""
        wanted = self.records is not None
        content, values, record = encode_bands(targets, layout, self.network, self.tables, wanted)
        if self.records is not None:
            self.records.append(record)
        return content, values

    def decode(self, content: bytes, layout: Layout) -> Ints:
        """See `decode_bands`."""
        return decode_bands(content, layout, self.network, self.tables)
