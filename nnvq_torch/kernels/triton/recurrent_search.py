"""The recurrent search as one launch: a program takes a group of rows through all their frames.

`P` and `N` hold the sizes of the stage search and of the network. A lane is one path of one row.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels import decoder
from nnvq_torch.kernels.triton.decoder import memory_gates, soft_limit
from nnvq_torch.kernels.triton.launch import launch, power_of_two, processors
from nnvq_torch.kernels.triton.products import Tile, product
from nnvq_torch.kernels.triton.stage_search import Stages, extend, own_scratch

_MEMORY_RANGE = tl.constexpr(decoder.MEMORY_RANGE)
_OUTPUT_RANGE = tl.constexpr(decoder.OUTPUT_RANGE)
_WARPS = 8
_GROUP_ROWS, _GROUP_PATHS = 4, 8  # the most in a program whose rows share the weights' loads


@dataclass(frozen=True)
class _Network:
    """The decoder's sizes, as constants of the kernel, and where a path's floats lie."""

    units: int  # of the memory
    inner: int  # of the head's hidden layer
    loops: int  # outputs that are carried from frame to frame
    state_size: int
    inner_tile: Tile
    output_tile: Tile
    lanes: int  # paths whose state is updated at once,
    span: int  # and how many units of each
    # A path holds the head's inputs and hidden layer, its scale, a centre for each loop, and two
    # states that the frames write to in turn.
    scale_at: int
    states_at: int
    pitch: int

    @staticmethod
    @functools.cache
    def of(units: int, inner: int, dim: int, state_size: int, lanes: int, warps: int) -> "_Network":
        tiles = Tile.of(lanes, units, inner, warps), Tile.of(lanes, units + inner, dim, warps)
        span, scale_at = power_of_two(max(units, dim), most=512), ceil_div(units + inner, 4) * 4
        states_at = scale_at + 3 * dim
        return _Network(
            units,
            inner,
            (state_size - units) // dim,
            state_size,
            *tiles,
            lanes=min(lanes, max(1, 8 * 32 * warps // span)),
            span=span,
            scale_at=scale_at,
            states_at=states_at,
            pitch=ceil_div(states_at + 2 * state_size, 4) * 4,
        )


def recurrent_search(
    z: Tensor,
    mask: Tensor | None,
    state: Tensor,
    codebooks: Tensor,
    head: list[Tensor],
    cell: list[Tensor],
    matrices: Tensor,
    innovation: Tensor,
    emphasis: Tensor,
    paths: int,
    width: int,
    lookahead: int,
) -> Any:
    """The Triton form of the primitive."""
    (rows, frames, dim), (direct, direct_bias, hidden, hidden_bias, output) = z.shape, head
    most = max(1, min(_GROUP_ROWS, _GROUP_PATHS // power_of_two(width))) if paths == 1 else 1
    group = power_of_two(ceil_div(rows, processors(z.device)), most=most)
    plan = Stages.of(tuple(codebooks.shape), True, group, paths, width, _WARPS)
    if not plan.fits:
        return NotImplemented
    lanes, programs = group * plan.paths, plan.programs(rows, z.device)
    network = _Network.of(hidden.shape[1], len(hidden), dim, state.shape[1], lanes, _WARPS)
    with torch.no_grad():
        gates = memory_gates(codebooks[0], cell)
        layers = hidden.T.contiguous(), hidden_bias, torch.cat([direct.T, output.T]), direct_bias
        parts = z, state, codebooks, codebooks.mT, gates, *layers, matrices, innovation, emphasis
        given = tuple(part.contiguous() for part in parts)
    shape, lengths = (rows, frames, len(codebooks)), None if mask is None else mask.sum(1)
    codes = (z.new_empty if mask is None else z.new_zeros)(shape, dtype=torch.int64)
    last_state, lookahead = state.new_empty(state.shape), min(lookahead, frames) * (paths > 1)
    history = z.new_empty((programs, lookahead + 1, plan.half, plan.record), dtype=torch.int32)
    scratch = z.new_empty((programs, lanes, network.pitch)), history, *plan.scratch(programs, z)
    arguments = *given, lengths, codes, last_state, *scratch, rows, frames, paths, width, lookahead
    launch(_search, (programs,), *arguments, plan, network, num_warps=_WARPS, num_stages=2)
    return codes, last_state


@triton.jit
def _start(own, state, last_state, first_row, rows, P: tl.constexpr, N: tl.constexpr):
    """Give each path its row's state, which is also the last one of a row with no frames."""
    for first_lane in range(0, P.group * P.paths, N.lanes):
        lane = first_lane + tl.arange(0, N.lanes)[:, None]
        row, path = tl.minimum(first_row + lane // P.paths, rows - 1), own + lane * N.pitch
        for first in range(0, N.state_size, N.span):
            unit = first + tl.arange(0, N.span)[None, :]
            values = tl.load(state + row * N.state_size + unit, unit < N.state_size)
            tl.store(path + N.states_at + unit, values, unit < N.state_size)
            tl.store(path + unit, soft_limit(values, _MEMORY_RANGE), unit < N.units)
            tl.store(last_state + row * N.state_size + unit, values, unit < N.state_size)
    tl.debug_barrier()


@triton.jit
def _hidden_layer(own, weights, bias, P: tl.constexpr, N: tl.constexpr):
    TILE: tl.constexpr = N.inner_tile
    for first_lane in range(0, P.group * P.paths, TILE.rows):
        paths = own + (first_lane + tl.arange(0, TILE.rows)) * N.pitch
        for first in range(0, N.inner, TILE.columns):
            unit = first + tl.arange(0, TILE.columns)[None, :]
            inner = tl.load(bias + unit, unit < N.inner)
            inner += product(paths, weights, first, N.units, N.inner, N.inner, 1, TILE)
            tl.store(paths[:, None] + N.units + unit, tl.maximum(inner, 0), unit < N.inner)
    tl.debug_barrier()


@triton.jit
def _aim(
    own, targets, frame, last_row, frames, state_at, weights, bias, matrices, innovation, emphasis,
    P: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Set each path's scale and centres, and the target and gain that they leave for the stages."""
    TILE: tl.constexpr = N.output_tile
    DEPTH: tl.constexpr = N.units + N.inner
    for first_lane in range(0, P.group * P.paths, TILE.rows):
        lane = first_lane + tl.arange(0, TILE.rows)
        paths = own + lane * N.pitch
        size = tl.where(tl.load(paths + state_at) > 0, innovation, 1.0)[:, None]
        row = tl.minimum(lane // P.paths, last_row).to(tl.int64)[:, None]
        for first in range(0, P.dim, TILE.columns):
            d = first + tl.arange(0, TILE.columns)[None, :]
            inside = d < P.dim
            error = tl.load(frame + row * frames * P.dim + d, inside)
            weight = tl.load(emphasis + d, inside)
            shift, log_scale = tl.load(bias + d, inside), tl.load(bias + P.dim + d, inside)
            shift += product(paths, weights, first, DEPTH, P.dim, 2 * P.dim, 1, TILE)
            log_scale += product(paths, weights + P.dim, first, DEPTH, P.dim, 2 * P.dim, 1, TILE)
            scale = size * tl.exp(soft_limit(log_scale, _OUTPUT_RANGE))
            for loop in tl.static_range(tl.constexpr(N.loops)):
                outputs = paths + state_at + N.units + loop * P.dim
                centre = product(
                    outputs, matrices + loop * P.dim * P.dim, first, P.dim, P.dim, P.dim, 1, TILE
                )
                if loop == 0:
                    centre += size * soft_limit(shift, _OUTPUT_RANGE)
                tl.store(paths[:, None] + N.scale_at + (1 + loop) * P.dim + d, centre, inside)
                error -= centre
            tl.store(paths[:, None] + N.scale_at + d, scale, inside)
            tl.store(targets + lane[:, None] * P.pitch + d, error * weight, inside)
            tl.store(targets + lane[:, None] * P.pitch + P.dim + d, scale * weight, inside)


@triton.jit
def _advance(
    own, records, old_at, new_at, words, gates, last_state, lengths, frames, time, first_row, rows,
    P: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Write the state that each chosen path leads to, and keep the best's if its row ends here."""
    for first_lane in range(0, P.group * P.paths, N.lanes):
        lane = first_lane + tl.arange(0, N.lanes)[:, None]
        row, rank = lane // P.paths, lane % P.paths
        record = records + (row * P.width + rank) * P.record
        path, parent = own + lane * N.pitch, own + (row * P.paths + tl.load(record)) * N.pitch
        row = first_row + row
        code, last = tl.load(record + 1), last_state + row * N.state_size
        length = tl.where(row < rows, frames, 0)
        if lengths is not None:
            length = tl.load(lengths + row, row < rows, 0)
        ends = (rank == 0) & (length == time + 1)
        for first in range(0, max(N.units, P.dim), N.span):
            at = first + tl.arange(0, N.span)[None, :]
            is_unit = at < N.units
            is_dim = at < P.dim
            gate = gates + code.to(tl.int64) * 2 * N.units + at
            decay, drive = tl.load(gate, is_unit), tl.load(gate + N.units, is_unit)
            memory = decay * tl.load(parent + old_at + at, is_unit) + drive
            scale = tl.load(parent + N.scale_at + at, is_dim)
            output = tl.load(parent + N.scale_at + P.dim + at, is_dim)
            output += scale * tl.load(words + code * P.dim + at, is_dim)
            if N.loops > 1:
                later = tl.load(parent + N.scale_at + 2 * P.dim + at, is_dim)
                for stage in tl.range(1, P.stages, loop_unroll_factor=4):
                    word = words + (stage * P.size + tl.load(record + 1 + stage)) * P.dim
                    later += scale * tl.load(word + at, is_dim)
                tl.store(path + new_at + N.units + P.dim + at, later, is_dim)
                tl.store(last + N.units + P.dim + at, later, is_dim & ends)
            tl.store(path + at, soft_limit(memory, _MEMORY_RANGE), is_unit)
            tl.store(path + new_at + at, memory, is_unit)
            tl.store(path + new_at + N.units + at, output, is_dim)
            tl.store(last + at, memory, is_unit & ends)
            tl.store(last + N.units + at, output, is_dim & ends)


@triton.jit
def _decide(history, span, first, stop, time, codes, P: tl.constexpr):
    """Write the best path's codes from `first` to `stop`. Returns which paths share them."""
    slot, field = tl.arange(0, P.paths), tl.arange(0, P.record)
    ancestors, frame = slot, time
    while frame >= stop:
        ancestors = tl.load(history + (frame % span * P.half + ancestors) * P.record)
        frame -= 1
    best = tl.sum(tl.where(slot == 0, ancestors, 0))
    agrees = ancestors == best
    while frame >= first:
        record = history + (frame % span * P.half + best) * P.record
        found = tl.load(record + 1 + field, field < P.stages)
        tl.store(codes + frame.to(tl.int64) * P.stages + field, found, field < P.stages)
        best = tl.load(record)
        frame -= 1
    return agrees


@triton.jit(do_not_specialize=["rows", "frames", "paths", "width", "lookahead"])
def _search(
    z, state, words, columns, gates, hidden, hidden_bias, head, head_bias, matrices, innovation,
    emphasis, lengths, codes, last_state, states, history, floats, records, keys,
    rows, frames, paths, width, lookahead, P: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    program, scratch = tl.program_id(0).to(tl.int64), own_scratch(floats, records, keys, P)
    own = states + program * (P.group * P.paths * N.pitch)
    history += program * (lookahead + 1) * (P.half * P.record)
    innovation, first_row = tl.load(innovation), program * P.group
    lane, member = tl.arange(0, P.group * P.paths), tl.arange(0, P.group)
    while first_row < rows:
        _start(own, state, last_state, first_row, rows, P, N)
        last_row, longest = rows - 1 - first_row, frames
        if lengths is not None:
            own_lengths = tl.load(lengths + first_row + member, member <= last_row, 0)
            longest = tl.max(own_lengths).to(tl.int32)
        cost = tl.where(lane % P.paths == 0, 0.0, float("inf"))
        time = 0
        decided = 0
        while time < longest:
            old_at = N.states_at + time % 2 * N.state_size
            new_at = N.states_at + (1 - time % 2) * N.state_size
            frame = z + (first_row * frames + time) * P.dim
            _hidden_layer(own, hidden, hidden_bias, P, N)
            _aim(
                own, scratch[0], frame, last_row, frames, old_at,
                head, head_bias, matrices, innovation, emphasis, P, N,
            )  # fmt: skip
            tl.store(scratch[0] + lane * P.pitch + 2 * P.dim, cost)
            tl.debug_barrier()
            chosen = history + time % (lookahead + 1) * (P.half * P.record)
            costs = extend(scratch, chosen, words, columns, P.stages, width, paths, P)
            _advance(
                own, chosen, old_at, new_at, words, gates,
                last_state, lengths, frames, time, first_row, rows, P, N,
            )  # fmt: skip
            if P.paths == 1:
                row, stage = member[:, None], tl.arange(0, P.record)[None, :]
                inside = (row <= last_row) & (stage < P.stages)
                found = tl.load(chosen + row * P.width * P.record + 1 + stage, inside)
                tl.store(
                    codes + ((first_row + row) * frames + time) * P.stages + stage, found, inside
                )
            else:
                # Costs are kept relative to the best, or a long sum would swamp each frame's error.
                cost = tl.load(costs + lane * P.pitch) - tl.load(costs)
                if (time + 1 == longest) | (time - decided == lookahead):
                    stop = tl.where(time + 1 == longest, longest, decided + lookahead // 2 + 1)
                    row_codes = codes + first_row * frames * P.stages
                    agrees = _decide(history, lookahead + 1, decided, stop, time, row_codes, P)
                    cost, decided = tl.where(agrees, cost, float("inf")), stop
            tl.debug_barrier()
            time += 1
        first_row += tl.num_programs(0) * P.group
