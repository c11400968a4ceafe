"""The stage search. A program takes a group of rows, and keeps its paths in memory of its own.

That memory stays in the cache, and lets each step choose its own tiles. A barrier ends each step.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels.stage_search import path_counts
from nnvq_torch.kernels.triton.launch import launch, power_of_two, processors
from nnvq_torch.kernels.triton.products import Tile, distances
from nnvq_torch.kernels.triton.selection import select

MAX_WIDTH, MAX_SCORES = 1024, 1 << 26  # of one program; past either, the torch form runs
_SCRATCH_FLOATS = 1 << 26  # of all programs
_PROGRAMS_A_PROCESSOR = 8
_WARPS, _GROUP_PATHS = 8, 64  # of a program
_SCORES_A_THREAD = 8  # that are compared at once


@dataclass(frozen=True)
class Stages:
    """The sizes of a search, as constants of a kernel. Slots past a row's paths cost infinity."""

    stages: int
    size: int
    dim: int
    scaled: bool
    group: int  # rows in a program
    paths: int  # slots a row before the first stage
    width: int  # and after any stage
    first_tile: Tile
    later_tile: Tile
    first_chunk: int  # scores of a row that are compared at once
    later_chunk: int
    lanes: int  # paths that are copied at once,
    span: int  # and how many dimensions of each
    record: int  # integers a path: the input path that it comes from, and then its codes
    pitch: int  # floats a path: its target, its gain, and its cost before and after this frame
    half: int  # paths in each of the two halves that the stages write to in turn
    floats: int  # all that a program needs

    @staticmethod
    @functools.cache
    def of(
        shape: tuple[int, ...], scaled: bool, group: int, paths: int, width: int, warps: int
    ) -> "Stages":
        """For codebooks of `shape`."""
        (stages, size, dim), paths, width = shape, power_of_two(paths), power_of_two(width)
        threads, half, pitch = 32 * warps, group * max(paths, width), ceil_div(2 * dim + 2, 4) * 4
        span = power_of_two(dim, most=512)
        chunk = max(_SCORES_A_THREAD * threads // group, 1)
        return Stages(
            stages=stages,
            size=size,
            dim=dim,
            scaled=scaled,
            group=group,
            paths=paths,
            width=width,
            first_tile=Tile.of(group * paths, dim, size, warps),
            later_tile=Tile.of(group * width, dim, size, warps),
            first_chunk=power_of_two(paths * size, most=chunk),
            later_chunk=power_of_two(width * size, most=chunk),
            lanes=min(group * width, max(1, 16 * threads // span)),
            span=span,
            record=power_of_two(1 + stages),
            pitch=pitch,
            half=half,
            floats=2 * half * pitch
            + ceil_div((half if stages > 1 else group * paths) * size, 4) * 4,
        )

    @property
    def fits(self) -> bool:
        """Whether a program can hold this search."""
        return max(self.paths, self.width) <= MAX_WIDTH and self.floats <= MAX_SCORES

    def programs(self, rows: int, device: torch.device) -> int:
        """How many to start; each takes groups of rows until none are left."""
        most = min(_PROGRAMS_A_PROCESSOR * processors(device), _SCRATCH_FLOATS // self.floats)
        return max(1, min(ceil_div(rows, self.group), most))

    def scratch(self, programs: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The memory that `own_scratch` shares out."""
        records = like.new_empty((programs, 2 * self.half * self.record), dtype=torch.int32)
        keys = like.new_empty((programs, self.half), dtype=torch.int64)
        return like.new_empty((programs, self.floats)), records, keys


def extend_paths(
    target: Tensor,
    scale: Tensor | None,
    cost: Tensor,
    codebooks: Tensor,
    width: int,
    kept: int,
    depth: Tensor | None,
) -> Any:
    """The Triton form of the primitive."""
    rows, paths = cost.shape
    width, kept = path_counts(paths, codebooks, width, kept, depth is not None)
    # Rows share each pass over a codebook only if enough programs are left to fill the GPU.
    group = max(1, _GROUP_PATHS // power_of_two(max(paths, width)))
    if depth is not None or rows < group * processors(cost.device):
        group = 1
    plan = Stages.of(tuple(codebooks.shape), scale is not None, group, paths, width, _WARPS)
    if not plan.fits:
        return NotImplemented
    codes = cost.new_empty((rows, kept, len(codebooks)), dtype=torch.int64)
    found = cost.new_empty((rows, kept)), codes.new_empty((rows, kept)), codes
    given = (None if part is None else part.contiguous() for part in (target, scale, cost, depth))
    words = codebooks.contiguous(), codebooks.mT.contiguous()
    programs = plan.programs(rows, cost.device)
    arguments = *given, *words, *found, *plan.scratch(programs, cost), rows, paths, width, kept
    launch(_extend_rows, (programs,), *arguments, plan, num_warps=_WARPS, num_stages=2)
    return found


@triton.jit
def own_scratch(floats, records, keys, P: tl.constexpr):
    """This program's part of `Stages.scratch`."""
    program = tl.program_id(0).to(tl.int64)
    return (
        floats + program * P.floats,
        records + program * (2 * P.half * P.record),
        keys + program * P.half,
    )


@triton.jit
def _choose(
    paths, chosen, before, after, scratch, columns, stage, wanted,
    FIRST: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Try each codeword, a column of `columns`, on `paths`, whose records are `before`.

    The best get their costs in `chosen`, their records in `after`, and their places among the
    scores in the scratch's keys.
    """
    SLOTS: tl.constexpr = P.paths if FIRST else P.width
    TILE: tl.constexpr = P.first_tile if FIRST else P.later_tile
    CHUNK: tl.constexpr = P.first_chunk if FIRST else P.later_chunk
    scores = scratch[0] + 2 * P.half * P.pitch
    for first_lane in range(0, P.group * SLOTS, TILE.rows):
        lane = first_lane + tl.arange(0, TILE.rows)
        targets = paths + lane * P.pitch
        for first in range(0, P.size, TILE.columns):
            code = first + tl.arange(0, TILE.columns)[None, :]
            total = distances(
                targets, targets + P.dim, columns, first, P.dim, P.size, P.scaled, TILE
            )
            total += tl.load(targets + 2 * P.dim)[:, None]
            total = tl.where(total < float("inf"), tl.abs(total), float("inf"))  # NaN must lose
            tl.store(scores + lane[:, None] * P.size + code, total, code < P.size)
    tl.debug_barrier()
    wanted = tl.minimum(wanted, SLOTS * P.size)
    values, places = select(scores, scratch[2], wanted, SLOTS * P.size, P.group, P.width, CHUNK)
    row = tl.arange(0, P.group)[:, None]
    lane, parent = row * P.width + tl.arange(0, P.width)[None, :], places // P.size
    field = tl.arange(0, P.record)[None, None, :]
    if FIRST:
        record = tl.where(field == 0, parent[:, :, None], -1)
    else:
        record = tl.load(before + (row * SLOTS + parent)[:, :, None] * P.record + field)
    record = tl.where(field == 1 + stage, (places % P.size)[:, :, None], record)
    tl.store(after + lane[:, :, None] * P.record + field, record)
    tl.store(chosen + lane * P.pitch + 2 * P.dim + 1, values)
    tl.store(scratch[2] + lane, (row * SLOTS + parent) * P.size + places % P.size)
    tl.debug_barrier()


@triton.jit
def _subtract(before, after, places, words, P: tl.constexpr):
    """Write the targets that the chosen codewords leave, with their gains and earlier costs."""
    for first_lane in range(0, P.group * P.width, P.lanes):
        lane = first_lane + tl.arange(0, P.lanes)[:, None]
        place = tl.load(places + lane).to(tl.int32)
        old, new = before + place // P.size * P.pitch, after + lane * P.pitch
        for first in range(0, P.dim, P.span):
            d = first + tl.arange(0, P.span)[None, :]
            word = tl.load(words + place % P.size * P.dim + d, d < P.dim)
            if P.scaled:
                gain = tl.load(old + P.dim + d, d < P.dim)
                tl.store(new + P.dim + d, gain, d < P.dim)
                word *= gain
            tl.store(new + d, tl.load(old + d, d < P.dim) - word, d < P.dim)
        alive = tl.load(new + 2 * P.dim + 1) < float("inf")
        tl.store(new + 2 * P.dim, tl.where(alive, tl.load(old + 2 * P.dim), float("inf")))
    tl.debug_barrier()


@triton.jit
def extend(scratch, result, words, columns, stages, width, kept, P: tl.constexpr):
    """Extend the paths in the first half of the scratch through `stages` stages, one at least.

    Their records go to `result`. Returns where their costs are, `P.pitch` apart.
    """
    old, new = scratch[0], scratch[0] + P.half * P.pitch
    before, after = scratch[1], scratch[1] + P.half * P.record
    if stages == 1:
        after, width = result, kept
    _choose(old, new, before, after, scratch, columns, 0, width, True, P)
    if P.stages > 1:
        stage = 1
        while stage < stages:
            _subtract(old, new, scratch[2], words + (stage - 1) * P.size * P.dim, P)
            old, new, before, after = new, old, after, before
            if stage + 1 == stages:
                after, width = result, kept
            columns += P.size * P.dim
            _choose(old, new, before, after, scratch, columns, stage, width, False, P)
            stage += 1
    return new + 2 * P.dim + 1


@triton.jit
def _take_in(own_paths, target, scale, cost, first_row, rows, paths, P: tl.constexpr):
    """Copy a group's input to its scratch. The last row stands in for those past the end."""
    for first_lane in range(0, P.group * P.paths, P.first_tile.rows):
        lane = first_lane + tl.arange(0, P.first_tile.rows)[:, None]
        row, path = tl.minimum(first_row + lane // P.paths, rows - 1), lane % P.paths
        given, own = row * paths + tl.minimum(path, paths - 1), own_paths + lane * P.pitch
        for first in range(0, P.dim, 64):
            d = first + tl.arange(0, 64)[None, :]
            tl.store(own + d, tl.load(target + given * P.dim + d, d < P.dim), d < P.dim)
            if P.scaled:
                tl.store(own + P.dim + d, tl.load(scale + given * P.dim + d, d < P.dim), d < P.dim)
        tl.store(own + 2 * P.dim, tl.where(path < paths, tl.load(cost + given), float("inf")))
    tl.debug_barrier()


@triton.jit
def _cost_with_no_stage(path, P: tl.constexpr):
    cost = tl.load(path + 2 * P.dim)
    for first in range(0, P.dim, P.span):
        d = first + tl.arange(0, P.span)
        target = tl.load(path + d, d < P.dim, 0.0)
        cost += tl.sum(target * target)
    return cost


@triton.jit(do_not_specialize=["rows", "paths", "width", "kept"])
def _extend_rows(
    target, scale, cost, depth, words, columns, out_cost, out_parent, out_codes,
    floats, records, keys, rows, paths, width, kept, P: tl.constexpr,
):  # fmt: skip
    scratch = own_scratch(floats, records, keys, P)
    first_row = tl.program_id(0).to(tl.int64) * P.group
    while first_row < rows:
        _take_in(scratch[0], target, scale, cost, first_row, rows, paths, P)
        stages = tl.full([], P.stages, tl.int32)
        if depth is not None:
            stages = tl.minimum(tl.load(depth + first_row).to(tl.int32), P.stages)
        # The last stage writes to the half that it does not read.
        result = scratch[1] + tl.maximum(stages, 1) % 2 * P.half * P.record
        costs = extend(scratch, result, words, columns, tl.maximum(stages, 1), width, kept, P)
        lane, field = tl.arange(0, P.group * P.width)[:, None], tl.arange(0, P.record)[None, :]
        record, total = tl.load(result + lane * P.record + field), tl.load(costs + lane * P.pitch)
        if depth is not None:  # noqa: SIM102 - only the outer test is made when compiling
            if stages <= 0:
                record = tl.broadcast_to(tl.where(field == 0, 0, -1), record.shape)
                total = tl.zeros_like(total) + _cost_with_no_stage(scratch[0], P)
        row, rank = first_row + lane // P.width, lane % P.width
        out, inside = row * kept + rank, (row < rows) & (rank < kept)
        tl.store(out_cost + out, total, inside)
        tl.store(out_parent + out + field, record, inside & (field == 0))
        is_code = (field > 0) & (field <= P.stages)
        tl.store(out_codes + out * P.stages + field - 1, record, inside & is_code)
        tl.debug_barrier()
        first_row += tl.num_programs(0) * P.group
