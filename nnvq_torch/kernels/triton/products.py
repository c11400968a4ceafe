"""Products of a few rows in memory with a matrix, one tile of the result at a time.

A few rows are multiplied element by element, and many on the tensor cores. There, three TF32
products of each number's high and low parts give float32's precision.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nnvq_torch.kernels.triton.launch import power_of_two

_MANY_ROWS = 16
_LOAD = 4  # floats in a thread's widest load
_UNROLLED = 16


@dataclass(frozen=True)
class Tile:
    """The rows and columns of the result that are held at once, and the depth of each step."""

    rows: int
    columns: int
    depth: int
    unrolled: int  # steps whose loads are in flight together
    on_tensor_cores: bool

    @staticmethod
    def of(rows: int, depth: int, columns: int, warps: int) -> "Tile":
        """For `[rows, depth] @ [depth, columns]`, where `rows` is a power of two."""
        if rows >= _MANY_ROWS:
            columns, depth = power_of_two(columns, 16, 128), power_of_two(depth, 16, 32)
            return Tile(min(rows, 32), columns, depth, unrolled=1, on_tensor_cores=True)
        one_load_each = _LOAD * 32 * warps
        columns = power_of_two(columns, most=one_load_each)
        depth = power_of_two(depth, most=one_load_each // columns)
        return Tile(rows, columns, depth, _UNROLLED, on_tensor_cores=False)


@triton.jit
def product(
    rows, matrix, first, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The tile from column `first`, of the inputs that `rows` points at.

    `DOWN` and `ACROSS` are the strides of the matrix, `[DEPTH, COLUMNS]`.
    """
    column = first + tl.arange(0, TILE.columns)
    if TILE.on_tensor_cores:
        sums = tl.full([TILE.rows, TILE.columns], 0, tl.float32)
        for start in range(0, DEPTH, TILE.depth):
            d = start + tl.arange(0, TILE.depth)
            inputs = tl.load(rows[:, None] + d[None, :], (d < DEPTH)[None, :], 0.0)
            inside = (d < DEPTH)[:, None] & (column < COLUMNS)[None, :]
            weights = tl.load(matrix + d[:, None] * DOWN + column[None, :] * ACROSS, inside, 0.0)
            sums = tl.dot(inputs, weights, sums, input_precision="tf32x3")
    else:
        terms = tl.full([TILE.rows, TILE.depth, TILE.columns], 0, tl.float32)
        for start in tl.range(0, DEPTH, TILE.depth, loop_unroll_factor=TILE.unrolled):
            d = start + tl.arange(0, TILE.depth)[None, :, None]
            inside = (d < DEPTH) & (column[None, None, :] < COLUMNS)
            weights = tl.load(matrix + d * DOWN + column[None, None, :] * ACROSS, inside, 0.0)
            terms += tl.load(rows[:, None, None] + d, d < DEPTH, 0.0) * weights
        sums = tl.sum(terms, 1)
    return sums


@triton.jit
def distances(
    targets, gains, words, first, DIM: tl.constexpr, SIZE: tl.constexpr,
    SCALED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """|target - gain * word|² for a tile of `words`, `[DIM, SIZE]`. Gains are 1 unless `SCALED`."""
    code = first + tl.arange(0, TILE.columns)
    if TILE.on_tensor_cores:
        sums = tl.full([TILE.rows, TILE.columns], 0, tl.float32)
        lengths = tl.full([TILE.rows, TILE.depth], 0, tl.float32)
        squares = tl.full([TILE.depth, TILE.columns], 0, tl.float32)
        for start in range(0, DIM, TILE.depth):
            d = start + tl.arange(0, TILE.depth)
            target = tl.load(targets[:, None] + d[None, :], (d < DIM)[None, :], 0.0)
            inside = (d < DIM)[:, None] & (code < SIZE)[None, :]
            word = tl.load(words + d[:, None] * SIZE + code[None, :], inside, 0.0)
            lengths += target * target
            if SCALED:
                gain = tl.load(gains[:, None] + d[None, :], (d < DIM)[None, :], 0.0)
                sums = tl.dot(gain * gain, word * word, sums, input_precision="tf32x3")
                target *= gain
            else:
                squares += word * word
            sums = tl.dot(-2 * target, word, sums, input_precision="tf32x3")
        sums += tl.sum(lengths, 1)[:, None]
        if not SCALED:
            sums += tl.sum(squares, 0)[None, :]
    else:
        terms = tl.full([TILE.rows, TILE.depth, TILE.columns], 0, tl.float32)
        for start in tl.range(0, DIM, TILE.depth, loop_unroll_factor=TILE.unrolled):
            d = start + tl.arange(0, TILE.depth)[None, :, None]
            inside = (d < DIM) & (code[None, None, :] < SIZE)
            word = tl.load(words + d * SIZE + code[None, None, :], inside, 0.0)
            if SCALED:
                word = tl.load(gains[:, None, None] + d, d < DIM, 0.0) * word
            error = tl.load(targets[:, None, None] + d, d < DIM, 0.0) - word
            terms += error * error
        sums = tl.sum(terms, 1)
    return sums
