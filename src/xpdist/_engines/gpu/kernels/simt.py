"""The direct fold: any totals, one feature at a time, over panels that hold a tile's rows side by side.

Every thread holds all the rows of a tile and a few of its columns. A matrix has the queries down the rows.
A search has them across the columns, so that each thread finds its queries' best values by itself.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import count_bits
from xpdist._engines.gpu.kernels.epilogues import (
    FLAG_GROUP,
    MANY_DOUBTS,
    allowed_in_tile,
    is_below,
    note_doubts,
    store_tile,
)
from xpdist._engines.gpu.kernels.keys import key_type, no_pair, to_key, to_value
from xpdist._engines.gpu.kernels.loads import peek_run, stats_of


@triton.jit
def _planes(panel, feature, COUNT: tl.constexpr, SIZE: tl.constexpr, DOWN: tl.constexpr):
    """The planes of one feature, for the rows of a tile or else for its columns."""
    lane = tl.arange(0, SIZE)[:, None] if DOWN else tl.arange(0, SIZE)[None, :]
    planes = (lane,)
    for position in tl.static_range(COUNT):
        start = panel + (feature * COUNT + position) * SIZE
        plane = peek_run(start, lane, 4) if DOWN else tl.load(start + lane)
        planes = planes + (plane,) if position else (plane,)
    return planes


@triton.jit
def _steps(totals, a, b, first, parameters, TILE: tl.constexpr, SHAPE: tl.constexpr, COUNT: tl.constexpr):
    a += tl.cast(first, tl.int64) * (SHAPE.queries * TILE.a_planes)
    b += tl.cast(first, tl.int64) * (SHAPE.others * TILE.b_planes)
    for step in tl.static_range(COUNT):
        a_planes = _planes(a, step, TILE.a_planes, SHAPE.queries, not SHAPE.search)
        b_planes = _planes(b, step, TILE.b_planes, SHAPE.others, SHAPE.search)
        totals = TILE.step(totals, a_planes, b_planes, first + step, parameters)
    return totals


@triton.jit
def _zeros(TILE: tl.constexpr, SHAPE: tl.constexpr):
    return (
        TILE.start(SHAPE.others, SHAPE.queries) if SHAPE.search else TILE.start(SHAPE.queries, SHAPE.others)
    )


@triton.jit
def _fold_features(a, b, start, stop, parameters, TILE: tl.constexpr, SHAPE: tl.constexpr):
    """The totals from `start` to `stop`, whose distance is a multiple of `SHAPE.unroll`."""
    totals = _zeros(TILE, SHAPE)
    for first in range(start, stop, SHAPE.unroll):
        totals = _steps(totals, a, b, first, parameters, TILE, SHAPE, SHAPE.unroll)
    return totals


@triton.jit
def _totals(x, y, batch, query, other, d, block, parameters, TILE: tl.constexpr, SHAPE: tl.constexpr):
    """The totals of a tile. If `block` is not None, they are summed that many features at a time."""
    a = x.data + (batch * x.batch_stride + query) // SHAPE.queries * d * (SHAPE.queries * TILE.a_planes)
    b = y.data + (batch * y.batch_stride + other) // SHAPE.others * d * (SHAPE.others * TILE.b_planes)
    whole = d - SHAPE.tail
    if SHAPE.short:
        totals = _zeros(TILE, SHAPE)
    elif block is None:
        totals = _fold_features(a, b, 0, whole, parameters, TILE, SHAPE)
    else:
        totals = _zeros(TILE, SHAPE)
        for start in range(0, whole, block):
            stop = tl.minimum(start + block, whole)
            totals = TILE.merge(totals, _fold_features(a, b, start, stop, parameters, TILE, SHAPE))
    return _steps(totals, a, b, whole, parameters, TILE, SHAPE, SHAPE.tail)


@triton.jit
def _tile_at(number, x, y, queries, others):
    """The batch and the first rows of each side. Consecutive tiles share those of y, through the cache."""
    down, across = tl.cdiv(x.size, queries), tl.cdiv(y.size, others)
    batch, query, other = number // down // across, number % down, number // down % across
    return batch.to(tl.int64), query.to(tl.int64) * queries, other.to(tl.int64) * others


@triton.jit
def _matrix_tile(
    x, y, target, doubts, batch, top, left, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    down, across = tl.arange(0, SHAPE.queries)[:, None], tl.arange(0, SHAPE.others)[None, :]
    totals = _totals(x, y, batch, top, left, d, block, parameters, TILE, SHAPE)
    a, b = stats_of(x, batch, top, down, TILE.a_stats, 4), stats_of(y, batch, left, across, TILE.b_stats, 4)
    value = TILE.result(totals, a, b, 0, parameters)
    if doubts is not None:
        note_doubts(doubts, TILE.doubt(totals, a, b, 0, parameters), x, batch, top + down, left)
    store_tile(target, value, x, y, batch, top, left, CONDENSED, ALIGNED)


@triton.jit
def simt_matrix(
    x, y, target, doubts, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    batch, top, left = _tile_at(tl.program_id(0), x, y, SHAPE.queries, SHAPE.others)
    if UPPER:
        if is_below(target, top, left + SHAPE.others - 1):
            return
    _matrix_tile(
        x, y, target, doubts, batch, top, left, d, block, parameters, TILE, SHAPE, CONDENSED, ALIGNED
    )


@triton.jit
def recompute_tiles(
    x, y, target, doubts, tiles, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Replaces the tiles, one group wide, in which an estimate left too many pairs to repair one by one."""
    if tl.load(doubts.summary + 1) == 0:
        return
    for number in range(tl.program_id(0), tiles, tl.num_programs(0)):
        batch, top, left = _tile_at(tl.cast(number, tl.int32), x, y, SHAPE.queries, FLAG_GROUP)
        i = top + tl.arange(0, SHAPE.queries)[:, None]
        noted = i < x.size
        if UPPER:
            noted = noted & ~is_below(target, i, left + FLAG_GROUP - 1)
        word = left // 32 + tl.arange(0, FLAG_GROUP // 32)[None, :]
        counts = tl.sum(
            count_bits(tl.load(doubts.bits + (batch * x.size + i) * doubts.words + word, noted, 0)), 1
        )
        # One warp repairs a row's pairs in turn, so a single crowded row also counts as too many.
        if (tl.sum(counts) >= MANY_DOUBTS * SHAPE.queries) | (tl.max(counts) >= MANY_DOUBTS * 6):
            _matrix_tile(
                x, y, target, doubts, batch, top, left, d, block, parameters, TILE, SHAPE, CONDENSED, ALIGNED
            )


@triton.jit
def _least_in_rows(tile, ROWS: tl.constexpr):
    """The least of each `ROWS` rows. It passes over NaN, unless there is nothing else."""
    if tile.shape[0] == ROWS:
        tile = tl.min(tile, 0)[None, :]
    elif ROWS > 1:
        tile = tl.min(tl.reshape(tile, (tile.shape[0] // ROWS, ROWS, tile.shape[1])), 1)
    return tile


@triton.jit
def _best_keys(value, allowed, ROWS: tl.constexpr):
    if allowed is None:
        key = to_key(_least_in_rows(value, ROWS))
    else:
        key = _least_in_rows(tl.where(allowed, to_key(value), no_pair(value.dtype)), ROWS)
    return key


@triton.jit
def simt_keys(
    x, y, keys, allow, stretch, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, GROUP: tl.constexpr, BY_ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    """The best key of each group in `stretch` corpus rows, or that of minus infinity if a pair is in doubt.

    If the value rises with the total alone, a group's best is found `BY_ACCUMULATOR` and finished once.
    """
    ROWS: tl.constexpr = min(GROUP, SHAPE.others)
    NONE: tl.constexpr = no_pair(TILE.dtype)
    batch, query, first = _tile_at(tl.program_id(0), x, y, SHAPE.queries, stretch)
    down, across = tl.arange(0, SHAPE.others)[:, None], tl.arange(0, SHAPE.queries)[None, :]
    a, groups = stats_of(x, batch, query, across, TILE.a_stats, 1), tl.cdiv(y.size, GROUP)
    hazard = TILE.a_hazard(a, 0, parameters)
    for start in range(0, tl.minimum(y.size - first, stretch).to(tl.int32), max(GROUP, SHAPE.others)):
        best = tl.full((SHAPE.others // ROWS, SHAPE.queries), NONE, key_type(TILE.dtype))
        for offset in range(0, GROUP, SHAPE.others):
            other = first + start + offset
            totals = _totals(x, y, batch, query, other, d, block, parameters, TILE, SHAPE)
            b = stats_of(y, batch, other, down, TILE.b_stats, 4)
            value = totals[0] if BY_ACCUMULATOR else TILE.result(totals, a, b, 0, parameters)
            allowed = (
                None
                if allow.active is None
                else allowed_in_tile(allow, x, y, batch, query + across, other, down)
            )
            key = _best_keys(value, allowed, ROWS)
            if TILE.has_doubt:
                if (hazard | TILE.b_hazard(b, 0, parameters)) != 0:
                    doubt = TILE.doubt(totals, a, b, 0, parameters)
                    key = _best_keys(tl.where(doubt, float("-inf"), value), allowed, ROWS)
            best = tl.minimum(best, key)
        if BY_ACCUMULATOR:
            total = to_value(best)
            finished = to_key(TILE.result((total,), a, a, 0, parameters))
            best = tl.where((best == NONE) | (total == float("-inf")), best, finished)
        group, i = (first + start) // GROUP + tl.arange(0, best.shape[0])[:, None], query + across
        tl.store(keys + (batch * x.size + i) * groups + group, best, (i < x.size) & (group < groups))
