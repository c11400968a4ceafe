"""Sums by code. One program adds up one cell in a fixed order, so that every run agrees."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels.triton.launch import by_rows, launch, power_of_two

_TILE = 4096  # values held at once
# Up to both of these, one launch that reads all the codes for each cell replaces a sort.
_FEW_ROWS, _FEW_VALUES = 1 << 14, 1 << 30


def sum_codewords(codebooks: Tensor, codes: Tensor) -> Tensor:
    """The Triton form of the primitive."""
    count, (stages, size, dim) = len(codes), codebooks.shape
    sums, span = codebooks.new_empty((count, dim)), power_of_two(dim, most=128)
    grid = ceil_div(count * span, _TILE), ceil_div(dim, span)
    arguments = codebooks.contiguous(), *by_rows(codes), sums, count, size, stages
    launch(_sum_codewords, grid, *arguments, dim, _TILE // span, span)
    return sums


def cell_sums(values: Tensor, codes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The Triton form of the primitive."""
    stages, dim = codes.shape[1], values.shape[1]
    sums, counts = values.new_empty((stages, size, dim)), codes.new_empty((stages, size))
    _add_up(values, codes, sums, counts, power_of_two(dim, 16, 64), (None, None, None))
    return sums, counts


def add_up_cells(x: Tensor, labels: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    """The Triton form of the primitive."""
    (size, dim), span = centres.shape, power_of_two(x.shape[1], 16, 256)
    offset_sums, counts, spans = (
        x.new_empty((size, dim)),
        labels.new_empty(size),
        ceil_div(dim, span),
    )
    errors = x.new_empty((spans, len(x)))
    distortions = x.new_empty((spans, size), dtype=torch.float64)
    _add_up(
        x, labels[:, None], offset_sums, counts, span, (centres.contiguous(), errors, distortions)
    )
    return (
        counts,
        offset_sums,
        *(parts[0] if spans == 1 else parts.sum(0) for parts in (errors, distortions)),
    )


def _add_up(
    values: Tensor,
    codes: Tensor,
    sums: Tensor,
    counts: Tensor,
    span: int,
    about_centres: tuple[Tensor | None, ...],
) -> None:
    (count, stages), (size, dim), order = codes.shape, sums.shape[-2:], None
    if count > _FEW_ROWS or count * sums.numel() > _FEW_VALUES:
        narrow = (
            torch.int16 if size < 1 << 15 else torch.int32
        )  # a radix sort's work is in the bits
        codes, order = codes.T.to(narrow, memory_format=torch.contiguous_format).sort(stable=True)
    grid = size, stages, ceil_div(dim, span)
    rows = _TILE * (1 if order is not None else 2) // span
    arguments = values.contiguous(), *by_rows(codes), order, sums, counts, *about_centres
    launch(_cell_sums, grid, *arguments, count, dim, rows, span)


@triton.jit(do_not_specialize=["stride", "count", "size"])
def _sum_codewords(
    codebooks, codes, stride, sums, count, size,
    STAGES: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    total = tl.zeros([ROWS, SPAN], tl.float32)
    for stage in range(STAGES):
        code = tl.load(codes + row * stride + stage, row < count, -1)
        exists = (code >= 0) & (code < size) & (d < DIM)
        total += tl.load(codebooks + (stage * size + code) * DIM + d, exists, 0.0)
    tl.store(sums + row * DIM + d, total, (row < count) & (d < DIM))


@triton.jit
def _first_from(codes, count, code):
    """Where the sorted `codes` first reach `code`."""
    low, high = count * 0, count
    while low < high:
        middle = low + (high - low) // 2
        before = tl.load(codes + middle) < code
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low


@triton.jit(do_not_specialize=["stride", "count"])
def _cell_sums(
    values, codes, stride, order, sums, counts, centres, errors, distortions, count,
    DIM: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """`codes` is `[count, stages]` or, with the `order` that sorts it, `[stages, count]`."""
    cell = tl.program_id(0)
    stage = tl.program_id(1).to(tl.int64)
    part = tl.program_id(2).to(tl.int64)
    own, d = stage * tl.num_programs(0) + cell, part * SPAN + tl.arange(0, SPAN)
    first, stop = count * 0, count
    if order is not None:
        first = _first_from(codes + stage * count, count, cell)
        stop = _first_from(codes + stage * count, count, cell + 1)
    total, members = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS], tl.int32)
    distortion = tl.zeros([ROWS], tl.float64)
    while first < stop:
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        inside = row < stop
        if order is None:
            inside = tl.load(codes + row * stride + stage, inside, -1) == cell
        else:
            row = tl.load(order + stage * count + row, inside, 0)
        wanted = inside[:, None] & (d < DIM)[None, :]
        terms = tl.load(values + row[:, None] * DIM + d[None, :], wanted, 0.0)
        if centres is not None:
            terms = tl.where(
                wanted, terms - tl.load(centres + own * DIM + d, d < DIM)[None, :], 0.0
            )
            error = tl.sum(terms * terms, 1)
            tl.store(errors + part * count + row, error, inside)
            distortion += error.to(tl.float64)
        total += terms
        members += inside.to(tl.int32)
        first += ROWS
    tl.store(sums + own * DIM + d, tl.sum(total, 0), d < DIM)
    tl.store(counts + own, tl.sum(members))
    if centres is not None:
        tl.store(distortions + part * tl.num_programs(0) + cell, tl.sum(distortion))
