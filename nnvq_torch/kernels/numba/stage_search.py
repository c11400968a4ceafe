"""The stage search, for a group of rows at a time so that they share each pass over a codebook.

A score is cost + |t|² + g² · c² - 2 g t · c, for target t, gain g and codeword c: two products.
With no gain, t is the input less earlier codewords, so t · c comes from one product a row and a
table of the products between codewords.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.kernels.numba.compiling import (
    Floats,
    Ints,
    allocating_kernel,
    array,
    inlined,
    inner_kernel,
    kernel,
)
from nnvq_torch.kernels.numba.lanes import LANES, load, multiply_add, splat, store, total
from nnvq_torch.kernels.numba.panels import (
    PANEL,
    add_product,
    buffer,
    fill_panels,
    fill_rows,
    round_up,
)
from nnvq_torch.kernels.numba.selection import Shortlist, new_shortlist, select
from nnvq_torch.kernels.numba.threads import share_rows
from nnvq_torch.kernels.numba.tiles import aligned
from nnvq_torch.kernels.stage_search import path_counts

_GROUP_PATHS, _GROUP_ROWS = 32, 8  # more would push the scores out of the cache
_MAX_TABLE = 1 << 23  # products between codewords
_ALL_STAGES, _NONE = np.empty(0, np.int64), np.empty((0, 0, 0), np.float32)


def extend_paths(
    target: Tensor,
    scale: Tensor | None,
    cost: Tensor,
    codebooks: Tensor,
    width: int,
    kept: int,
    depth: Tensor | None,
) -> tuple[Tensor, ...]:
    """The Numba form of the primitive."""
    (rows, paths), (stages, size, dim) = cost.shape, codebooks.shape
    width, kept = path_counts(paths, codebooks, width, kept, depth is not None)
    parent, codes = np.empty((rows, kept), np.int64), np.empty((rows, kept, stages), np.int64)
    found = np.empty((rows, kept), np.float32), parent, codes
    depths = _ALL_STAGES if depth is None else array(depth)
    words = array(codebooks)[: stages if depth is None else depths.max(initial=1)]
    gain = _NONE if scale is None else array(scale)
    panels, table = lay_out_codebooks(words), _NONE
    entries = stages * (stages - 1) // 2 * size * size
    if scale is None and 2 * stages < dim and 0 < entries <= min(_MAX_TABLE, rows * width * size):
        table = np.zeros((entries // size**2, size, panels.shape[2] * PANEL), np.float32)
        share_rows(_fill_table, size, entries * dim, words, panels, table)
    given = array(target), gain, array(cost), depths, words, panels, table
    work = 2 * rows * (paths + width * (stages - 1)) * size * dim
    share_rows(_extend_rows, rows, work, *given, width, *found)
    return tuple(map(torch.from_numpy, found))


class Paths(NamedTuple):
    """Room for `extend`. Path p of the group's row r is at `r * paths + p`."""

    target: Floats  # these three are its input
    gain: Floats
    cost: Floats
    new_cost: Floats  # these three are its result
    parent: Ints
    codes: Ints
    residuals: Floats  # [2, paths, dim]: stages write to the two halves in turn
    origins: Ints  # [2, paths]: the input path that each one comes from
    links: Ints  # [stages, paths, 2]: each one's path before the stage, and its code
    weights: Floats
    norms: Floats
    scores: Floats
    padding: Floats  # [1, padded size]: infinite past the last codeword
    shortlist: Shortlist
    table: Floats  # [pairs of stages, size, padded size] of 2 c · c', if there is no gain
    lengths: Floats  # [stages, padded size] of |c|², with that table


@inlined
def group_rows(paths: int) -> int:
    """How many rows of this many paths to search together."""
    return max(1, min(_GROUP_ROWS, _GROUP_PATHS // paths))


@kernel
def lay_out_codebooks(codebooks: Floats) -> Floats:
    """Panels, `[2, stages, ...]`, of the codewords and of their squares."""
    stages, size, dim = codebooks.shape
    count = round_up(size, PANEL) // PANEL
    flat = aligned(2 * stages * count * dim).reshape(2, -1)
    panels = flat.reshape(2, stages, count, dim, PANEL)
    for stage in range(stages):
        fill_panels(codebooks[stage], panels[0, stage])
    for at in range(0, flat.shape[1], LANES):
        store(flat, flat.shape[1] + at, load(flat, at) * load(flat, at))
    return panels


@kernel
def _fill_table(start: int, stop: int, codebooks: Floats, panels: Floats, table: Floats) -> None:
    pair = 0
    for stage in range(len(codebooks)):
        for earlier in range(stage):
            rows = table[pair, start:stop]
            add_product(rows, codebooks[earlier, start:stop], panels[0, stage], stop - start)
            for at in range(0, rows.size, LANES):
                store(rows, at, splat(2) * load(rows, at))
            pair += 1


@allocating_kernel
def new_paths(rows: int, paths: int, width: int, codebooks: Floats, table: Floats) -> Paths:
    """Room to extend `paths` paths in each of `rows` rows, by `width` at a time."""
    stages, size, dim = codebooks.shape
    most, padding = rows * max(paths, width), buffer(np.int64(1), size)
    padding[0, size:] = np.inf
    lengths = buffer(stages, size)
    for stage in range(stages if len(table) else 0):
        for word in range(lengths.shape[1]):
            lengths[stage, word] = padding[0, word]
            for d in range(dim if word < size else 0):
                lengths[stage, word] += codebooks[stage, word, d] * codebooks[stage, word, d]
    return Paths(
        buffer(rows * paths, dim),
        buffer(rows * paths, dim),
        np.zeros(rows * paths, np.float32),
        np.empty(most, np.float32),
        np.empty(most, np.int64),
        np.empty((most, stages), np.int64),
        buffer(2 * most, dim).reshape(2, most, round_up(dim, PANEL)),
        np.empty((2, most), np.int64),
        np.empty((stages, most, 2), np.int64),
        buffer(most, dim),
        buffer(rows * paths, size),
        buffer(most if stages > 1 else rows * paths, size),
        padding,
        new_shortlist(width),
        table,
        lengths,
    )


@inlined
def _squared_length(values: Floats, row: int, dim: int) -> np.float32:
    sums = splat(0)
    for at in range(row * values.shape[1], row * values.shape[1] + dim, LANES):
        sums = multiply_add(load(values, at), load(values, at), sums)
    return total(sums)


@inner_kernel
def _score(room: Paths, half: int, count: int, inputs: int, words: Floats, squares: Floats) -> None:
    """Fill `room.scores` for the `count` paths in `half`, which come from `inputs` input paths."""
    residuals, origins, weights = room.residuals[half], room.origins[half], room.weights
    pitch, size, dim = weights.shape[1], room.scores.shape[1], words.shape[1]
    shared = count > inputs  # then paths of one origin share their first product
    for path in range(min(count, inputs)):
        origin = path if shared else origins[path]
        for d in range(0, dim, LANES):
            gain = load(room.gain, origin * pitch + d)
            store(weights, path * pitch + d, gain * gain)
    fill_rows(room.norms, room.padding, min(count, inputs))
    add_product(room.norms, weights, squares, min(count, inputs))
    for path in range(count):
        origin = origins[path]
        for d in range(0, dim, LANES):
            cross = load(room.gain, origin * pitch + d) * load(residuals, path * pitch + d)
            store(weights, path * pitch + d, splat(-2) * cross)
        base, norms = splat(room.new_cost[path]), (origin if shared else path) * size
        for word in range(0, size, LANES):
            store(room.scores, path * size + word, base + load(room.norms, norms + word))
    add_product(room.scores, weights, words, count)


@inner_kernel
def _score_by_table(room: Paths, stage: int, count: int, inputs: int, words: Floats) -> None:
    """`_score` with no gain."""
    weights, scores, size = room.weights, room.scores, room.scores.shape[1]
    for at in range(0, inputs * weights.shape[1], LANES):
        store(weights, at, splat(-2) * load(room.target, at))
    fill_rows(room.norms, room.lengths[stage : stage + 1], inputs)
    add_product(room.norms, weights, words, inputs)
    for path in range(count):
        base, norms = splat(room.new_cost[path]), room.origins[stage % 2, path] * size
        for word in range(0, size, LANES):
            store(scores, path * size + word, base + load(room.norms, norms + word))
        source = path
        for earlier in range(stage - 1, -1, -1):
            source, code = room.links[earlier, source, 0], room.links[earlier, source, 1]
            products = room.table[stage * (stage - 1) // 2 + earlier, code]
            for word in range(0, size, LANES):
                at = path * size + word
                store(scores, at, load(scores, at) + load(products, word))


@inner_kernel
def extend(
    room: Paths, rows: int, paths: int, width: int, kept: int, codebooks: Floats, panels: Floats
) -> int:
    """Extend the input of `room` through every stage. Returns how many paths each row has left."""
    stages, size, dim = codebooks.shape
    residuals, origins, links, shortlist = room.residuals, room.origins, room.links, room.shortlist
    padded, pitch, live = room.scores.shape[1], room.target.shape[1], paths
    for path in range(rows * paths):
        for at in range(path * pitch, path * pitch + dim, LANES):
            store(residuals, at, load(room.target, at))
        origins[0, path] = path
        room.new_cost[path] = room.cost[path] + _squared_length(room.target, path, dim)
    for stage in range(stages):
        half, before, after = stage % 2, residuals[stage % 2], residuals[1 - stage % 2]
        if len(room.table):
            _score_by_table(room, stage, rows * live, rows * paths, panels[0, stage])
        else:
            _score(room, half, rows * live, rows * paths, panels[0, stage], panels[1, stage])
        wanted = min(kept if stage + 1 == stages else width, live * size)
        for row in range(rows):
            select(room.scores, row * live * padded, live * padded, wanted, shortlist)
            for rank in range(wanted):
                parent, code = divmod(np.uint32(shortlist.best_places[rank]), np.uint32(padded))
                slot, source = np.uint64(row * wanted + rank), np.uint64(row * live + parent)
                origin = np.uint64(origins[half, source])
                links[stage, slot, 0], links[stage, slot, 1] = source, code
                origins[1 - half, slot] = origin
                for d in range(dim):
                    after[slot, d] = (
                        before[source, d] - room.gain[origin, d] * codebooks[stage, code, d]
                    )
                # Measured afresh, since the two products cancel where the error is small.
                cost = room.cost[origin] + _squared_length(after, np.int64(slot), dim)
                room.new_cost[slot] = cost if shortlist.best[rank] < np.inf else np.inf
        live = wanted
    for row in range(rows):
        for path in range(row * live, (row + 1) * live):
            step = path
            for stage in range(stages - 1, -1, -1):
                step, room.codes[path, stage] = links[stage, step, 0], links[stage, step, 1]
            room.parent[path] = step - row * paths
    return live


@kernel
def _extend_rows(
    start: int,
    stop: int,
    target: Floats,
    scale: Floats,
    cost: Floats,
    depth: Ints,
    codebooks: Floats,
    panels: Floats,
    table: Floats,
    width: int,
    out_cost: Floats,
    out_parent: Ints,
    out_codes: Ints,
) -> None:
    (_, paths, dim), kept = target.shape, out_cost.shape[1]
    group = 1 if len(depth) else min(group_rows(width), max(1, stop - start))
    room = new_paths(group, paths, width, codebooks, table)
    for first in range(start, stop, group):
        rows = min(group, stop - first)
        for row in range(rows):
            for path in range(paths):
                at = np.uint64(row * paths + path)
                room.cost[at] = cost[first + row, path]
                for d in range(dim):
                    room.target[at, d] = target[first + row, path, d]
                    room.gain[at, d] = scale[first + row, path, d] if len(scale) else 1
        stages = max(0, min(depth[first], len(codebooks))) if len(depth) else len(codebooks)
        extend(room, rows, paths, width, kept, codebooks[:stages], panels)
        for row in range(rows):
            for rank in range(kept):
                slot = row * kept + rank if stages else 0
                out_cost[first + row, rank] = room.new_cost[slot]
                out_parent[first + row, rank] = room.parent[slot]
                for stage in range(out_codes.shape[2]):
                    out_codes[first + row, rank, stage] = (
                        room.codes[slot, stage] if stage < stages else -1
                    )
