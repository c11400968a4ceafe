"""A set of vector sequences of any lengths, read a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.errors import InputError

Ints = NDArray[np.int64]

MAX_MAGNITUDE = 1e30  # leaves room in float32 for differences and sums
_DESIGN_VECTORS, _DESIGN_ELEMENTS = 1 << 18, 1 << 28
_BLOCK_ELEMENTS = 1 << 22


class Rows(Protocol):
    """`[count, dim]` numbers that an integer array can index: in memory, on disk or on a GPU."""

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True)
class Sequences:
    """Sequence i is `lengths[i]` rows of `sources[source[i]]`, from row `starts[i]`."""

    dim: int
    sources: Sequence[Rows]
    source: Ints
    starts: Ints
    lengths: Ints

    @staticmethod
    def of(data: Any, dim: int, *, ordered: bool = True) -> "Sequences":
        """Check and wrap a tensor or array `[..., T, dim]`, or a list of them.

        One tensor on a GPU stays there and, unless its order matters, becomes one sequence.
        """
        if _is_sound_on_gpu(data, dim):
            frames = data.shape[-2] if ordered else data.numel() // dim
            data = Sequences.from_arrays([data.detach().reshape(-1, frames, dim)], dim)
        elif not isinstance(data, Sequences):
            items = data if isinstance(data, list | tuple) else [data]
            data = Sequences.from_arrays([_as_array(item, dim) for item in items], dim)
        if data.dim != dim:
            raise InputError(f"the data must have dim {dim}, got {data.dim}")
        if data.total == 0:
            raise InputError("the data holds no vectors")
        return data

    @staticmethod
    def from_arrays(arrays: Sequence[Any], dim: int) -> "Sequences":
        """Wrap checked `[rows, T, dim]` arrays. Those in memory are joined, for speed."""
        shapes = np.array([array.shape[:2] for array in arrays], np.int64).reshape(-1, 2)
        lengths = np.repeat(shapes[:, 1], shapes[:, 0])
        starts = np.cumsum(lengths) - lengths
        source = np.repeat(np.arange(len(arrays)), shapes[:, 0])
        if len(arrays) > 1 and all(type(array) is np.ndarray for array in arrays):
            sources: list[Rows] = [
                _Flattened(np.concatenate([array.reshape(1, -1, dim) for array in arrays], 1))
            ]
            source = np.zeros_like(source)
        else:
            sources = [a.flatten(0, 1) if isinstance(a, Tensor) else _Flattened(a) for a in arrays]
            sizes = shapes.prod(1)
            starts -= (np.cumsum(sizes) - sizes)[source]
        return Sequences(dim, sources, source, starts, lengths).select(lengths > 0)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.lengths)

    @cached_property
    def total(self) -> int:
        """The number of vectors."""
        return int(self.lengths.sum())

    def select(self, which: Any) -> "Sequences":
        """The sequences that `which` indexes; no data is copied."""
        return replace(
            self, source=self.source[which], starts=self.starts[which], lengths=self.lengths[which]
        )

    def mapped(self, dim: int, change: Callable[[Tensor], Tensor]) -> "Sequences":
        """With each vector changed to one of `dim`. Files are still read a batch at a time."""
        sources = [
            change(rows) if isinstance(rows, Tensor) else _Mapped(rows, change)
            for rows in self.sources
        ]
        return replace(self, dim=dim, sources=sources)

    def parts(self, which: Ints, offsets: Ints, lengths: Ints | int) -> "Sequences":
        """Up to `lengths` vectors from `offsets` into the sequences `which`."""
        whole = self.select(which)
        lengths = np.minimum(lengths, whole.lengths - offsets)
        return replace(whole, starts=whole.starts + offsets, lengths=lengths)

    def segments(self, length: int) -> "Sequences":
        """Every sequence, cut into pieces of at most `length` vectors."""
        counts = ceil_div(self.lengths, length)
        which = np.repeat(np.arange(len(self)), counts)
        piece = np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
        return self.parts(which, piece * length, length)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The sequence and offset of vectors that are numbered through the whole set."""
        which = np.searchsorted(self._ends, positions, side="right")
        return which, positions - self._ends[which] + self.lengths[which]

    def subset(self, vectors: int, length: int, rng: np.random.Generator) -> "Sequences":
        """About `vectors` vectors at most, as random pieces of at most `length`."""
        if self.total <= vectors:
            return self.segments(length)
        if self.total <= 16 * vectors:
            pieces = self.segments(length)
            pieces = pieces.select(rng.permutation(len(pieces)))
        else:  # a table of every piece could outgrow memory
            which, offsets = self.locate(rng.choice(self.total, vectors, replace=False))
            pieces = self.parts(which, offsets // length * length, length)
        return pieces.select(np.cumsum(pieces.lengths) - pieces.lengths < vectors)

    def split(self, share: float, rng: np.random.Generator) -> tuple["Sequences", "Sequences"]:
        """`(rest, held out)`: whole sequences where there are enough, else the end of each."""
        order = rng.permutation(len(self))
        wanted = share * self.total
        count = int(np.searchsorted(np.cumsum(self.lengths[order]), wanted)) + 1
        if 3 <= count < len(self) and self.lengths[order[:count]].sum() <= 1.5 * wanted:
            return self.select(np.sort(order[count:])), self.select(np.sort(order[:count]))
        held = (self.lengths * share).astype(np.int64)
        tails = self.parts(np.arange(len(self)), self.lengths - held, held)
        return replace(self, lengths=self.lengths - held), tails.select(held > 0)

    def padded(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """All sequences as `[count, T, dim]` in the dtype and device of `like`, and a mask."""
        steps = np.arange(self.lengths.max(initial=0))
        mask = steps < self.lengths[:, None]
        rows = self.starts[:, None] + np.minimum(steps, self.lengths[:, None] - 1)
        values = self._read(slice(None), rows, like)
        present = torch.from_numpy(mask).to(like.device)
        return values if mask.all() else values.masked_fill_(~present[..., None], 0), present

    def tensors(self) -> list[Tensor]:
        """A copy of each sequence, as float32 `[T_i, dim]`."""
        return [
            self.select([index]).padded(torch.empty(0, device="cpu"))[0][0]
            for index in range(len(self))
        ]

    def batches(self, like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """`padded` batches of bounded size, longest first so that little is padding."""
        order = np.argsort(-self.lengths, kind="stable")
        while len(order):
            longest = int(self.lengths[order[0]])
            batch = order[: max(1, _BLOCK_ELEMENTS // (longest * self.dim))]
            order = order[len(batch) :]
            yield self.select(batch).padded(like)

    def vectors(self, like: Tensor) -> Tensor:
        """A copy of every vector, as `[total, dim]` in no set order."""
        vectors, filled = like.new_empty((self.total, self.dim)), 0
        for x, mask in self.batches(like):
            present = x[mask]
            vectors[filled : filled + len(present)] = present
            filled += len(present)
        return vectors

    def sample(self, count: int, rng: np.random.Generator, like: Tensor) -> Tensor:
        """At most `count` of the vectors, `[N, dim]`, in random order."""
        if len(self) == 1 and isinstance(rows := self.sources[0], Tensor):
            shuffler = seeded_generator(int(rng.integers(1 << 62)), device=rows.device)
            order = torch.randperm(self.total, generator=shuffler, device=rows.device)
            return rows[int(self.starts[0]) :][order[:count]].to(like)
        which, offsets = self.locate(rng.choice(self.total, min(count, self.total), replace=False))
        return self._read(which, self.starts[which] + offsets, like)

    def _read(self, which: Any, rows: Ints, like: Tensor) -> Tensor:
        """The vectors at `rows`, whose first axis follows the sequences `which`."""
        dtype = "f8" if like.dtype == torch.float64 else "f4"
        if isinstance(only := self.sources[0], Tensor):
            return only[torch.from_numpy(rows).to(only.device)].to(like)
        if len(self.sources) == 1:
            return torch.from_numpy(np.asarray(only[rows], dtype)).to(like)
        values, sources = np.empty((*rows.shape, self.dim), dtype), self.source[which]
        for source in np.unique(sources):
            values[sources == source] = self.sources[source][rows[sources == source]]
        return torch.from_numpy(values).to(like)

    def design_vectors(self, codewords: int | None, seed: int, like: Tensor) -> Tensor:
        """`vectors`, or a sample of them that is ample to place `codewords` codewords."""
        limit = self.total if codewords is None else design_size(codewords, self.dim)
        piece = 1 if self.total > limit else 1 << 12
        return self.subset(limit, piece, np.random.default_rng(seed)).vectors(like)


@dataclass(frozen=True)
class _Flattened:
    """`[rows, T, dim]` indexed as `[rows * T, dim]`; reshaping could copy a mapped file."""

    array: Any

    def __getitem__(self, index: Ints) -> NDArray[Any]:
        if isinstance(self.array, np.ndarray) and self.array.flags.c_contiguous:
            return self.array.reshape(-1, self.array.shape[2]).take(index, 0)
        return self.array[np.divmod(index, self.array.shape[1])]


@dataclass(frozen=True)
class _Mapped:
    rows: Rows
    change: Callable[[Tensor], Tensor]

    def __getitem__(self, index: Ints) -> NDArray[Any]:
        # In float64, which holds any file's values, in the machine's own byte order.
        return self.change(torch.from_numpy(np.array(self.rows[index], "f8"))).cpu().numpy()


def design_size(codewords: int, dim: int) -> int:
    """How many vectors are ample to place this many codewords."""
    return min(max(_DESIGN_VECTORS, 256 * codewords), _DESIGN_ELEMENTS // dim)


def check_real(array: NDArray[Any], name: str) -> None:
    """Refuse an array of anything but real numbers."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, got dtype {array.dtype}")


def check_values(array: NDArray[Any], name: str, first: int = 0) -> None:
    """Refuse anything but finite real numbers, naming a bad one. Rows count from `first`."""
    check_real(array, name)
    if array.dtype.kind != "f" or array.size == 0:
        return
    if array.ndim > 2 and len(array) == 1:
        array = array[0]
    limit = min(MAX_MAGNITUDE, float(np.finfo(array.dtype).max))
    step = max(1, _BLOCK_ELEMENTS * len(array) // array.size)
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if not -limit <= block.min() <= block.max() <= limit:
            index = np.argwhere(~(np.abs(block) <= limit))[0]
            value = block[tuple(index)]
            index[0] += first + start
            raise InputError(
                f"{name} holds {'NaN' if np.isnan(value) else value} at index {index.tolist()}; "
                f"values must be finite and within ±{MAX_MAGNITUDE:g}"
            )


def to_array(item: Any) -> NDArray[Any]:
    """A tensor on any device, an array or nested lists, as an array."""
    if isinstance(item, Tensor):
        item = item.detach().cpu()
        item = item.float() if item.dtype == torch.bfloat16 else item  # NumPy has no bfloat16
    return np.asanyarray(item)


def as_columns(data: Any) -> Any:
    """Data for `Sequences.of`, in which each `[samples]` has become `[samples, 1]`."""
    if isinstance(data, Sequences):
        return data
    arrays = map(to_array, data if isinstance(data, list | tuple) else [data])
    return [array[:, None] if array.ndim == 1 else array for array in arrays]


def _is_sound_on_gpu(data: Any, dim: int) -> bool:
    """Anything else goes the way of arrays, whose checks name what is wrong."""
    if not (isinstance(data, Tensor) and data.is_cuda and data.is_floating_point()):
        return False
    if data.ndim < 2 or data.shape[-1] != dim or data.numel() == 0:
        return False
    return float(torch.linalg.vector_norm(data.detach(), torch.inf)) <= MAX_MAGNITUDE


def _as_array(item: Any, dim: int) -> NDArray[Any]:
    array = to_array(item)
    if array.ndim < 2 or array.shape[-1] != dim:
        raise InputError(f"data must be [..., T, {dim}], got shape {array.shape}")
    check_values(array, "the data")
    return array.reshape(int(np.prod(array.shape[:-2])), *array.shape[-2:])
