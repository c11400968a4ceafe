"""The parts of `kernels/decoder.py` that the search needs beside its products."""

import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels import decoder
from nnvq_torch.kernels.triton.launch import launch
from nnvq_torch.kernels.triton.products import Tile, product

_MAX_DECAY = tl.constexpr(decoder.MAX_DECAY)
_WORDS, _WARPS = 16, 4  # of a program


def memory_gates(words: Tensor, cell: list[Tensor]) -> Tensor:
    """The gates of every codeword, in one launch."""
    (size, dim), (outputs, inner) = words.shape, cell[4].shape
    programs, hidden = ceil_div(size, _WORDS), outputs // 2
    gates = words.new_empty((size, 2, 1 + hidden))
    scratch = words.new_empty((programs * _WORDS, inner))
    given = (part.contiguous() for part in (words, *cell))
    sizes = size, dim, inner, hidden, Tile.of(_WORDS, inner, hidden, _WARPS)
    launch(
        _memory_gates, (programs,), *given, gates, scratch, *sizes, num_warps=_WARPS, num_stages=2
    )
    return gates


@triton.jit
def soft_limit(values, LIMIT: tl.constexpr):
    """`LIMIT * tanh(values / LIMIT)`."""
    return tl.sigmoid(values * (2 / LIMIT)) * (2 * LIMIT) - LIMIT


@triton.jit
def _linear(rows, weight, first, DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, TILE: tl.constexpr):
    """`product`, with a matrix as `nn.Linear` holds it."""
    return product(rows, weight, first, DEPTH, OUTPUTS, 1, DEPTH, TILE)


@triton.jit
def _memory_gates(
    words, direct, direct_bias, hidden, hidden_bias, output, gates, scratch, SIZE: tl.constexpr,
    DIM: tl.constexpr, INNER: tl.constexpr, HIDDEN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    code = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    word, inner = words + tl.minimum(code, SIZE - 1) * DIM, scratch + code * INNER
    for first in range(0, INNER, TILE.columns):
        unit = first + tl.arange(0, TILE.columns)[None, :]
        total = _linear(word, hidden, first, DIM, INNER, TILE)
        total += tl.load(hidden_bias + unit, unit < INNER)
        tl.store(inner[:, None] + unit, tl.maximum(total, 0), unit < INNER)
    tl.debug_barrier()
    decays, exists = gates + code[:, None] * (2 + 2 * HIDDEN), (code < SIZE)[:, None]
    drives = decays + (1 + HIDDEN)
    tl.store(decays, 0.0, exists)
    tl.store(drives, 1.0, exists)
    for first in range(0, HIDDEN, TILE.columns):
        unit = first + tl.arange(0, TILE.columns)[None, :]
        decay = _linear(word, direct, first, DIM, HIDDEN, TILE)
        decay += _linear(inner, output, first, INNER, HIDDEN, TILE)
        decay = soft_limit(decay + tl.load(direct_bias + unit, unit < HIDDEN), 1.0) * _MAX_DECAY
        value = _linear(word, direct + HIDDEN * DIM, first, DIM, HIDDEN, TILE)
        value += _linear(inner, output + HIDDEN * INNER, first, INNER, HIDDEN, TILE)
        value += tl.load(direct_bias + HIDDEN + unit, unit < HIDDEN)
        tl.store(decays + 1 + unit, decay, exists & (unit < HIDDEN))
        tl.store(drives + 1 + unit, tl.sqrt_rn(1 - decay * decay) * value, exists & (unit < HIDDEN))
