"""The direct fold: any totals, one feature at a time, over panels that hold a tile's rows side by side."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.sinks import (
    DOUBT_GROUP,
    MANY_DOUBTS,
    is_below,
    keep_best,
    note_doubts,
    store_tile,
)


@triton.jit
def _fold_features(a, b, start, stop, parameters, TILE: tl.constexpr, SHAPE: tl.constexpr):
    """The totals from `start` to `stop`, whose distance is a multiple of `SHAPE.unroll`."""
    totals = TILE.start(SHAPE.rows, SHAPE.columns)
    for first in range(start, stop, SHAPE.unroll):
        totals = _steps(totals, a, b, first, parameters, TILE, SHAPE, SHAPE.unroll)
    return totals


@triton.jit
def _steps(totals, a, b, first, parameters, TILE: tl.constexpr, SHAPE: tl.constexpr, COUNT: tl.constexpr):
    A_STRIDE: tl.constexpr = SHAPE.rows * TILE.a_planes
    B_STRIDE: tl.constexpr = SHAPE.columns * TILE.b_planes
    a = a + tl.cast(first, tl.int64) * A_STRIDE + tl.arange(0, SHAPE.rows)[:, None]
    b = b + tl.cast(first, tl.int64) * B_STRIDE + tl.arange(0, SHAPE.columns)[None, :]
    for step in tl.static_range(COUNT):
        totals = TILE.step(totals, a + step * A_STRIDE, b + step * B_STRIDE, first + step, parameters)
    return totals


@triton.jit
def _totals(x, y, batch, top, left, d, block, parameters, TILE: tl.constexpr, SHAPE: tl.constexpr):
    """The totals of a tile. If `block` is not None, they are summed that many features at a time."""
    a = x.data + tl.multiple_of((batch * x.batch_stride + top) * d * TILE.a_planes, SHAPE.rows)
    b = y.data + tl.multiple_of((batch * y.batch_stride + left) * d * TILE.b_planes, SHAPE.columns)
    whole = d - SHAPE.tail
    if SHAPE.short:
        totals = TILE.start(SHAPE.rows, SHAPE.columns)
    elif block is None:
        totals = _fold_features(a, b, 0, whole, parameters, TILE, SHAPE)
    else:
        totals = TILE.start(SHAPE.rows, SHAPE.columns)
        for start in range(0, whole, block):
            stop = tl.minimum(start + block, whole)
            totals = TILE.merge(totals, _fold_features(a, b, start, stop, parameters, TILE, SHAPE))
    return _steps(totals, a, b, whole, parameters, TILE, SHAPE, SHAPE.tail)


@triton.jit
def finish(FUNCTION: tl.constexpr, totals, x, y, batch, i, j, parameters, SKIP: tl.constexpr):
    """A tile's value or doubt, from stats that follow `SKIP` others."""
    a_stride, b_stride = x.stat_stride.to(tl.int64), y.stat_stride.to(tl.int64)
    a = x.stats + SKIP * a_stride + batch * x.batch_stride + i
    b = y.stats + SKIP * b_stride + batch * y.batch_stride + j
    return FUNCTION(totals, a, a_stride, b, b_stride, parameters)


@triton.jit
def _tile_at(number, x, y, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The batch, first row and first column. Consecutive tiles share their columns, through the cache."""
    down, across = tl.cdiv(x.size, ROWS), tl.cdiv(y.size, COLUMNS)
    batch, top, left = number // down // across, number % down, number // down % across
    return batch.to(tl.int64), top.to(tl.int64) * ROWS, left.to(tl.int64) * COLUMNS


@triton.jit
def _matrix_tile(
    x, y, target, doubts, batch, top, left, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    i, j = top + tl.arange(0, SHAPE.rows)[:, None], left + tl.arange(0, SHAPE.columns)[None, :]
    totals = _totals(x, y, batch, top, left, d, block, parameters, TILE, SHAPE)
    value = finish(TILE.result, totals, x, y, batch, i, j, parameters, 0)
    if doubts is not None:
        doubt = finish(TILE.doubt, totals, x, y, batch, i, j, parameters, 0)
        value = note_doubts(doubts, doubt, value, x, y, batch, i, left)
    store_tile(target, value, x, y, batch, i, j, CONDENSED, ALIGNED)


@triton.jit
def fold_matrix(
    x, y, target, doubts, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    batch, top, left = _tile_at(tl.program_id(0), x, y, SHAPE.rows, SHAPE.columns)
    if UPPER:
        if is_below(target, top, left + SHAPE.columns - 1):
            return
    _matrix_tile(
        x, y, target, doubts, batch, top, left, d, block, parameters, TILE, SHAPE, CONDENSED, ALIGNED
    )


@triton.jit
def refold_matrix(
    x, y, target, doubts, tiles, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Replaces the tiles, one group wide, in which an estimate left too many pairs to repair one by one."""
    if tl.load(doubts.signs + 1) == 0:
        return
    for number in range(tl.program_id(0), tiles, tl.num_programs(0)):
        batch, top, left = _tile_at(tl.cast(number, tl.int32), x, y, SHAPE.rows, DOUBT_GROUP)
        i = top + tl.arange(0, SHAPE.rows)
        counted = i < x.size
        if UPPER:
            counted = counted & ~is_below(target, i, left + DOUBT_GROUP - 1)
        place = (batch * tl.cdiv(y.size, DOUBT_GROUP) + left // DOUBT_GROUP) * x.size + i
        counts = tl.load(doubts.counts + place, counted, 0).to(tl.int32)
        # One warp repairs a row's pairs in turn, so a single crowded row also counts as too many.
        if (tl.sum(counts) >= MANY_DOUBTS * SHAPE.rows) | (tl.max(counts) >= MANY_DOUBTS * 6):
            _matrix_tile(
                x, y, target, doubts, batch, top, left, d, block, parameters, TILE, SHAPE, CONDENSED, ALIGNED
            )


@triton.jit
def fold_keys(
    x, y, keys, allow, d, block, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, GROUP: tl.constexpr, UNFINISHED: tl.constexpr,
):  # fmt: skip
    """The best key of each group, or that of minus infinity if a pair is in doubt.

    If `UNFINISHED`, the key is that of the total, which `settle_keys` finishes once for the whole group.
    """
    batch, top, first = _tile_at(tl.program_id(0), x, y, SHAPE.rows, SHAPE.columns * SHAPE.span)
    i = top + tl.arange(0, SHAPE.rows)[:, None]
    for tile in range(0, tl.minimum(tl.cdiv(y.size - first, SHAPE.columns), SHAPE.span).to(tl.int32)):
        left = first + tile * SHAPE.columns
        j = left + tl.arange(0, SHAPE.columns)[None, :]
        totals = _totals(x, y, batch, top, left, d, block, parameters, TILE, SHAPE)
        value = totals[0] if UNFINISHED else finish(TILE.result, totals, x, y, batch, i, j, parameters, 0)
        if TILE.has_doubt:
            value = tl.where(
                finish(TILE.doubt, totals, x, y, batch, i, j, parameters, 0), float("-inf"), value
            )
        keep_best(keys, value, allow, x, y, batch, i, left, GROUP)
