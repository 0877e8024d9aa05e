"""The SIMT tile kernels, which run any tiled measure on the ordinary CUDA cores, one feature at a time.

They read the panels of `make_panels`. Every thread holds all rows of a tile and a few of its columns. In a
matrix the queries are the rows. In a search they are the columns, so that each thread finds the best values
of its own queries without talking to other threads. `query` and `other` are a tile's first rows in x and y.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels import epilogues
from xpdist._engines.gpu.kernels.common import popcount
from xpdist._engines.gpu.kernels.epilogues import FLAG_GROUP, MANY_FLAGS, is_below_diagonal
from xpdist._engines.gpu.kernels.keys import sentinel, to_key, to_value
from xpdist._engines.gpu.kernels.loads import ldg_lanes, load_scalars


@triton.jit
def _load_feature(panel, feature, COUNT: tl.constexpr, SIZE: tl.constexpr, DOWN: tl.constexpr):
    """Loads one feature of `COUNT` per-row vectors, for the tile's rows if `DOWN` and else its columns."""
    lane = tl.arange(0, SIZE)[:, None] if DOWN else tl.arange(0, SIZE)[None, :]
    values = (lane,)
    for position in tl.static_range(COUNT):
        start = panel + (feature * COUNT + position) * SIZE
        value = ldg_lanes(start, lane, 4) if DOWN else tl.load(start + lane)
        values = values + (value,) if position else (value,)
    return values


@triton.jit
def _unrolled_steps(acc, a, b, first, params, TILE: tl.constexpr, SHAPE: tl.constexpr, COUNT: tl.constexpr):
    a += tl.cast(first, tl.int64) * (SHAPE.queries * TILE.a_vectors)
    b += tl.cast(first, tl.int64) * (SHAPE.others * TILE.b_vectors)
    for step in tl.static_range(COUNT):
        a_values = _load_feature(a, step, TILE.a_vectors, SHAPE.queries, not SHAPE.search)
        b_values = _load_feature(b, step, TILE.b_vectors, SHAPE.others, SHAPE.search)
        acc = TILE.step(acc, a_values, b_values, first + step, params)
    return acc


@triton.jit
def _main_loop(acc, a, b, start, stop, params, TILE: tl.constexpr, SHAPE: tl.constexpr):
    for first in range(start, stop, SHAPE.unroll):
        acc = _unrolled_steps(acc, a, b, first, params, TILE, SHAPE, SHAPE.unroll)
    return acc


@triton.jit
def _accumulate(x, y, batch, query, other, d, chunk, params, TILE: tl.constexpr, SHAPE: tl.constexpr):
    """Reduces a tile over all features. To limit rounding errors, each `chunk` of them is summed apart."""
    a = x.data + (batch * x.batch_stride + query) // SHAPE.queries * d * (SHAPE.queries * TILE.a_vectors)
    b = y.data + (batch * y.batch_stride + other) // SHAPE.others * d * (SHAPE.others * TILE.b_vectors)
    unrolled = d - SHAPE.tail
    empty = TILE.start((SHAPE.others, SHAPE.queries) if SHAPE.search else (SHAPE.queries, SHAPE.others))
    acc = empty
    if not SHAPE.short and chunk is None:
        acc = _main_loop(empty, a, b, 0, unrolled, params, TILE, SHAPE)
    elif not SHAPE.short:
        for start in range(0, unrolled, chunk):
            stop = tl.minimum(start + chunk, unrolled)
            acc = TILE.merge(acc, _main_loop(empty, a, b, start, stop, params, TILE, SHAPE))
    return _unrolled_steps(acc, a, b, unrolled, params, TILE, SHAPE, SHAPE.tail)


@triton.jit
def _tile_at(number, x, y, height, width):
    """Finds a tile's batch and first rows. Consecutive tiles share their rows of y through the cache."""
    down, across = tl.cdiv(x.size, height), tl.cdiv(y.size, width)
    batch, query, other = number // down // across, number % down, number // down % across
    return batch.to(tl.int64), query.to(tl.int64) * height, other.to(tl.int64) * width


@triton.jit
def _matrix_tile(
    x, y, out, flags, batch, top, left, d, chunk, params,
    TILE: tl.constexpr, SHAPE: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    down, across = tl.arange(0, SHAPE.queries)[:, None], tl.arange(0, SHAPE.others)[None, :]
    acc = _accumulate(x, y, batch, top, left, d, chunk, params, TILE, SHAPE)
    a = load_scalars(x, batch, top, down, TILE.a_scalars, 4)
    b = load_scalars(y, batch, left, across, TILE.b_scalars, 4)
    value = TILE.epilogue(acc, a, b, 0, params)
    if flags is not None:
        epilogues.store_flags(flags, TILE.recompute(acc, a, b, 0, params), x, batch, top + down, left)
    epilogues.store_tile(out, value, x, y, batch, top, left, CONDENSED, ALIGNED)


@triton.jit
def simt_matrix(
    x, y, out, flags, d, chunk, params, TILE: tl.constexpr, SHAPE: tl.constexpr,
    UPPER: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Computes a tile of a matrix and its recompute flags. `UPPER` skips the tiles below the diagonal."""
    batch, top, left = _tile_at(tl.program_id(0), x, y, SHAPE.queries, SHAPE.others)
    if UPPER and is_below_diagonal(out, top, left + SHAPE.others - 1):
        return
    _matrix_tile(x, y, out, flags, batch, top, left, d, chunk, params, TILE, SHAPE, CONDENSED, ALIGNED)


@triton.jit
def recompute_tiles(
    x, y, out, flags, tiles, d, chunk, params, TILE: tl.constexpr, SHAPE: tl.constexpr,
    UPPER: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Recomputes the tiles in which the tensor-core kernel flagged too many pairs to redo one by one."""
    if tl.load(flags.summary + 1) == 0:
        return
    for number in range(tl.program_id(0), tiles, tl.num_programs(0)):
        batch, top, left = _tile_at(tl.cast(number, tl.int32), x, y, SHAPE.queries, FLAG_GROUP)
        i = top + tl.arange(0, SHAPE.queries)[:, None]
        written = i < x.size
        if UPPER:
            written = written & ~is_below_diagonal(out, i, left + FLAG_GROUP - 1)
        word = left // 32 + tl.arange(0, FLAG_GROUP // 32)[None, :]
        n = tl.sum(popcount(tl.load(flags.bits + (batch * x.size + i) * flags.words + word, written, 0)), 1)
        # One warp recomputes a row's pairs in turn, so a single row with many flags also counts as too many.
        if (tl.sum(n) >= MANY_FLAGS * SHAPE.queries) | (tl.max(n) >= MANY_FLAGS * 6):
            _matrix_tile(
                x, y, out, flags, batch, top, left, d, chunk, params, TILE, SHAPE, CONDENSED, ALIGNED
            )


@triton.jit
def best_keys(value, allowed, ROWS: tl.constexpr):
    """Finds the least allowed key of each `ROWS` rows. The minimum ignores NaN, unless all values are NaN."""
    tile = value if allowed is None else tl.where(allowed, to_key(value), sentinel(value.dtype))
    if tile.shape[0] == ROWS:
        tile = tl.min(tile, 0)[None, :]
    elif ROWS > 1:
        tile = tl.min(tl.reshape(tile, (tile.shape[0] // ROWS, ROWS, tile.shape[1])), 1)
    return to_key(tile) if allowed is None else tile


@triton.jit
def simt_keys(
    x, y, keys, allow, span, d, chunk, params,
    TILE: tl.constexpr, SHAPE: tl.constexpr, GROUP: tl.constexpr, BY_ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    """Stores the best key of each group in `span` corpus rows. A flagged pair counts as minus infinity.

    With `BY_ACCUMULATOR` the value rises with the accumulator alone, so the epilogue runs once a group.
    """
    ROWS: tl.constexpr = min(GROUP, SHAPE.others)
    NONE: tl.constexpr = sentinel(TILE.dtype)
    KEY: tl.constexpr = tl.int64 if TILE.dtype == tl.float64 else tl.int32
    batch, query, first = _tile_at(tl.program_id(0), x, y, SHAPE.queries, span)
    down, across = tl.arange(0, SHAPE.others)[:, None], tl.arange(0, SHAPE.queries)[None, :]
    a, groups = load_scalars(x, batch, query, across, TILE.a_scalars, 1), tl.cdiv(y.size, GROUP)
    guard = TILE.a_guard(a, 0, params)
    for start in range(0, tl.minimum(y.size - first, span).to(tl.int32), max(GROUP, SHAPE.others)):
        best = tl.full((SHAPE.others // ROWS, SHAPE.queries), NONE, KEY)
        for offset in range(0, GROUP, SHAPE.others):
            other = first + start + offset
            acc = _accumulate(x, y, batch, query, other, d, chunk, params, TILE, SHAPE)
            b = load_scalars(y, batch, other, down, TILE.b_scalars, 4)
            value, allowed = acc[0] if BY_ACCUMULATOR else TILE.epilogue(acc, a, b, 0, params), None
            if allow.active is not None:
                allowed = epilogues.allowed_in_tile(allow, x, y, batch, query + across, other, down)
            key = best_keys(value, allowed, ROWS)
            if TILE.has_flags and (guard | TILE.b_guard(b, 0, params)) != 0:
                flagged = TILE.recompute(acc, a, b, 0, params)
                key = best_keys(tl.where(flagged, float("-inf"), value), allowed, ROWS)
            best = tl.minimum(best, key)
        if BY_ACCUMULATOR:
            least = to_value(best)
            finished = to_key(TILE.epilogue((least,), a, a, 0, params))
            best = tl.where((best == NONE) | (least == float("-inf")), best, finished)
        group, i = (first + start) // GROUP + tl.arange(0, best.shape[0])[:, None], query + across
        tl.store(keys + (batch * x.size + i) * groups + group, best, (i < x.size) & (group < groups))
