"""The recurrent search, each thread taking its rows through all of their frames."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.kernels.numba.compiling import (
    Floats,
    Ints,
    array,
    inner_kernel,
    kernel,
)
from nnvq_torch.kernels.numba.decoder import Perceptron, memory_gates, new_perceptron, predict
from nnvq_torch.kernels.numba.lanes import LANES, load, multiply_add, splat, store
from nnvq_torch.kernels.numba.panels import add_product, buffer, padded_row, round_up
from nnvq_torch.kernels.numba.scan import lay_out_matrix
from nnvq_torch.kernels.numba.stage_search import (
    Paths,
    extend,
    group_rows,
    lay_out_codebooks,
    new_paths,
)
from nnvq_torch.kernels.numba.threads import share_rows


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
) -> tuple[Tensor, Tensor]:
    """The Numba form of the primitive."""
    (rows, frames, dim), (stages, size, _) = z.shape, codebooks.shape
    lengths = np.full(rows, frames) if mask is None else array(mask).sum(1)
    codes, states = np.zeros((rows, frames, stages), np.int64), array(state).copy()
    words = array(codebooks)
    weights = [array(weight) for weight in (*head, *cell)]
    model = words, lay_out_codebooks(words), array(matrices), array(innovation)[()], array(emphasis)
    arguments = array(z), lengths, states, codes, *model, paths, width, min(lookahead, frames)
    work = rows * frames * (width * stages * size * dim + paths * weights[4].size)
    share_rows(_search, rows, work, *arguments, *weights)
    return torch.from_numpy(codes), torch.from_numpy(states)


class _Decoder(NamedTuple):
    """The weights, and the state of every path. Frames use the two halves of a state in turn."""

    head: Perceptron
    cell: Perceptron
    matrices: tuple[Floats, Floats]
    gates: Floats  # [codebook_size, 2, padded memory]
    has_gates: np.ndarray  # they are worked out on first use, so that a short chunk pays for few
    memory: Floats  # [2, paths, 1 + hidden]
    outputs: Floats  # [2, loops, paths, dim]
    centres: Floats  # [loops, paths, dim]: the outputs before the codewords are added


@inner_kernel
def _aim(
    decoder: _Decoder, half: int, z: Floats, time: int, paths: int, emphasis: Floats, room: Paths
) -> None:
    """Set each path's centres, and the target and gain that they leave for the codewords."""
    (rows, _, dim), centres, predicted = z.shape, decoder.centres, decoder.head.out
    pitch, scale_at = room.target.shape[1], predicted.shape[1] // 2
    for path in range(rows * paths):
        for d in range(0, dim, LANES):
            store(centres[0], path * pitch + d, load(predicted, 2 * path * scale_at + d))
            if len(centres) > 1:
                store(centres[1], path * pitch + d, splat(0))
    for loop in range(len(centres)):
        add_product(
            centres[loop], decoder.outputs[half, loop], decoder.matrices[loop], rows * paths
        )
    for row in range(rows):
        for d in range(dim):
            room.weights[0, d] = z[row, time, d]
        for path in range(row * paths, (row + 1) * paths):
            for d in range(0, dim, LANES):
                error = load(room.weights, d)
                for loop in range(len(centres)):
                    error = error - load(centres[loop], path * pitch + d)
                scale = load(predicted, (2 * path + 1) * scale_at + d)
                store(room.target, path * pitch + d, error * load(emphasis, d))
                store(room.gain, path * pitch + d, scale * load(emphasis, d))


@inner_kernel
def _advance(
    decoder: _Decoder, half: int, rows: int, before: int, after: int, codebooks: Floats, room: Paths
) -> None:
    """Write the states of the `after` paths that each row's `before` paths have led to."""
    (stages, _, dim), centres, gates = codebooks.shape, decoder.centres, decoder.gates
    old, new, outputs = decoder.memory[half], decoder.memory[1 - half], decoder.outputs[1 - half]
    pitch, gate_size, units = old.shape[1], gates.shape[2], decoder.head.direct.shape[1]
    for row in range(rows):
        for path in range(row * after, (row + 1) * after):
            parent, code = row * before + room.parent[path], room.codes[path, 0]
            if not decoder.has_gates[code]:
                memory_gates(decoder.cell, codebooks[0, code], gates[code])
                decoder.has_gates[code] = True
            for unit in range(0, units, LANES):
                at = 2 * code * gate_size + unit
                memory = load(old, parent * pitch + unit)
                memory = multiply_add(load(gates, at), memory, load(gates, at + gate_size))
                store(new, path * pitch + unit, memory)
            scale = decoder.head.out[parent, decoder.head.out.shape[1] // 2 :]
            for loop in range(len(centres)):
                output = outputs[loop, path]
                for at in range(0, dim, LANES):
                    store(output, at, load(centres[loop, parent], at))
                for stage in range(loop, stages if loop else 1):
                    word = codebooks[stage, room.codes[path, stage]]
                    for d in range(dim):
                        output[d] += scale[d] * word[d]


@inner_kernel
def _exchange(decoder: _Decoder, half: int, path: int, state: Floats, dim: int, out: bool) -> None:
    """Copy a stream's state to a path or, with `out`, from it."""
    units = len(state) - len(decoder.centres) * dim
    for part in range(1 + len(decoder.centres)):
        own = decoder.outputs[half, part - 1, path] if part else decoder.memory[half, path]
        theirs = state[units + (part - 1) * dim : units + part * dim] if part else state[:units]
        source, target = (own, theirs) if out else (theirs, own)
        for at in range(len(theirs)):
            target[at] = source[at]


@inner_kernel
def _decide(history: Ints, first: int, stop: int, time: int, codes: Ints, cost: Floats) -> None:
    """Write the best path's codes from `first` to `stop`, and drop the paths that differ there.

    `history` is a ring of frames, each `[paths, 1 + stages]`: a path's parent, then its codes.
    """
    ancestors = history[-1, :, 0]  # the last frame is no part of the ring
    span = len(history) - 1
    for path in range(len(cost)):
        ancestors[path] = path
    for frame in range(time, stop - 1, -1):
        parents = history[frame % span]
        for path in range(len(cost)):
            ancestors[path] = parents[ancestors[path], 0]
    best = ancestors[0]
    for path in range(len(cost)):
        cost[path] = cost[path] if ancestors[path] == best else np.inf
    for frame in range(stop - 1, first - 1, -1):
        entry = history[frame % span, best]
        for stage in range(codes.shape[1]):
            codes[frame, stage] = entry[1 + stage]
        best = entry[0]


@inner_kernel
def _search_group(
    z: Floats,
    lengths: Ints,
    states: Floats,
    codes: Ints,
    model: tuple[Any, ...],
    decoder: _Decoder,
    room: Paths,
    history: Ints,
    width: int,
) -> None:
    codebooks, panels, innovation, emphasis = model
    (rows, _, dim), stages = z.shape, len(codebooks)
    lookahead, paths = len(history) - 2, history.shape[1]
    live, decided, longest = int(np.int64(1)), int(np.int64(0)), 0
    for row in range(rows):
        _exchange(decoder, np.int64(0), row, states[row], dim, np.bool_(False))
        room.cost[row], longest = 0, max(longest, lengths[row])
    for time in range(longest):
        half = time % 2
        predict(decoder.head, decoder.memory[half], rows * live, innovation)
        _aim(decoder, half, z, time, live, emphasis, room)
        before, live = live, extend(room, rows, live, width, paths, codebooks, panels)
        _advance(decoder, half, rows, before, live, codebooks, room)
        for row in range(rows):
            if time + 1 == lengths[row]:
                _exchange(decoder, 1 - half, row * live, states[row], dim, np.bool_(True))
            for stage in range(stages if paths == 1 else 0):
                codes[row, time, stage] = room.codes[row, stage]
        if paths == 1:
            continue
        frame = history[time % (lookahead + 1)]
        for path in range(live):
            # Costs are kept relative to the best, or a long sum would swamp each frame's error.
            room.cost[path] = room.new_cost[path] - room.new_cost[0]
            frame[path, 0] = room.parent[path]
            for stage in range(stages):
                frame[path, 1 + stage] = room.codes[path, stage]
        if time + 1 == longest or time - decided == lookahead:
            stop = longest if time + 1 == longest else decided + lookahead // 2 + 1
            _decide(history, decided, stop, time, codes[0], room.cost[:live])
            decided = stop


@kernel
def _search(
    start: int,
    stop: int,
    z: Floats,
    lengths: Ints,
    states: Floats,
    codes: Ints,
    codebooks: Floats,
    panels: Floats,
    matrices: Floats,
    innovation: float,
    emphasis: Floats,
    paths: int,
    width: int,
    lookahead: int,
    *weights: Floats,
) -> None:
    (stages, size, dim), units = codebooks.shape, weights[0].shape[1]
    group = 1 if paths > 1 else min(group_rows(width), max(1, stop - start))
    loops, count = (states.shape[1] - units) // dim, group * paths
    first_matrix = lay_out_matrix(matrices[0])
    decoder = _Decoder(
        new_perceptron(weights[:5], count),
        new_perceptron(weights[5:], np.int64(1)),
        (first_matrix, lay_out_matrix(matrices[1]) if loops > 1 else first_matrix),
        np.empty((size, 2, round_up(units - 1, LANES) + LANES), np.float32),
        np.zeros(size, np.bool_),
        buffer(2 * count, units).reshape(2, count, -1),
        buffer(2 * loops * count, dim).reshape(2, loops, count, -1),
        buffer(loops * count, dim).reshape(loops, count, -1),
    )
    room = new_paths(group, paths, width, codebooks, codebooks[:0])
    model = codebooks, panels, innovation, padded_row(emphasis)
    history = np.empty((lookahead + 2, paths, 1 + stages), np.int64)
    for first in range(start, stop, group):
        rows = slice(first, min(first + group, stop))
        _search_group(
            z[rows], lengths[rows], states[rows], codes[rows], model, decoder, room, history, width
        )
