"""Products of rows on tensor cores: estimates from float16, and exact counts from int8."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple
from xpdist._engines.gpu.kernels.epilogues import (
    is_below,
    keep_best,
    note_doubts,
    store_tile,
    store_two_bounds,
)
from xpdist._engines.gpu.kernels.loads import stats_of
from xpdist._engines.gpu.kernels.prologues import HEADER_SCALARS


@triton.jit
def _tile_at(x, y, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr):
    """`BAND` tiles of rows meet each tile of columns in turn, while it is still in the cache."""
    down, across = tl.cdiv(x.size, ROWS), tl.cdiv(y.size, COLUMNS)
    batch, number = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, within = number // (BAND * across) * BAND, number % (BAND * across)
    height = tl.minimum(down - first, BAND)
    top, left = first + within % height, within // height
    return batch.to(tl.int64), top.to(tl.int64) * ROWS, left.to(tl.int64) * COLUMNS


@triton.jit
def _load(side, batch, first, step, length, ROWS: tl.constexpr, SHAPE: tl.constexpr):
    """Block `step` of the features of some rows, which have `length` in all."""
    first = batch * side.batch_stride + first
    if SHAPE.tma:
        block = side.data.load([first.to(tl.int32), step * SHAPE.depth])
    else:
        rows = side.data + (first + tl.arange(0, ROWS)[:, None]) * multiple(length, SHAPE.depth)
        block = tl.load(rows + (step * SHAPE.depth + tl.arange(0, SHAPE.depth)[None, :]))
    return block


@triton.jit
def _products(x, y, batch, top, left, steps, SHAPE: tl.constexpr, DTYPE: tl.constexpr):
    total = tl.zeros((SHAPE.rows, SHAPE.columns), DTYPE)
    for step in range(steps):
        a = _load(x, batch, top, step, steps * SHAPE.depth, SHAPE.rows, SHAPE)
        b = _load(y, batch, left, step, steps * SHAPE.depth, SHAPE.columns, SHAPE)
        total = tl.dot(a, b.T, total, input_precision="ieee", out_dtype=DTYPE)
    return total


@triton.jit
def _split_products(x, y, batch, top, left, steps, SHAPE: tl.constexpr):
    """High by low, low by high, then high by high. Small terms go first, as each addition truncates."""
    total = tl.zeros((SHAPE.rows, SHAPE.columns), tl.float32)
    # A path round the loop would set the total between products, which makes each wait for the last.
    turns = 3 * steps
    tl.assume(turns > 0)
    for turn in range(turns):
        second, third = (turn >= steps) & (turn < 2 * steps), turn >= 2 * steps
        step = turn - tl.where(second, steps, tl.where(third, 2 * steps, 0))
        a = _load(
            x, batch, top, step + tl.where(second, steps, 0), 2 * steps * SHAPE.depth, SHAPE.rows, SHAPE
        )
        low = tl.where(second | third, 0, steps)
        b = _load(y, batch, left, step + low, 2 * steps * SHAPE.depth, SHAPE.columns, SHAPE)
        total = tl.dot(a, b.T, total)
    return total


@triton.jit
def _interleaved_products(x, y, batch, top, left, steps, SHAPE: tl.constexpr):
    """The same with all three products in each step, which takes a third fewer loads."""
    total, length = tl.zeros((SHAPE.rows, SHAPE.columns), tl.float32), 2 * steps * SHAPE.depth
    remainder = tl.zeros_like(total)
    for step in range(steps):
        a = _load(x, batch, top, step, length, SHAPE.rows, SHAPE)
        b = _load(y, batch, left, step, length, SHAPE.columns, SHAPE)
        a_low = _load(x, batch, top, steps + step, length, SHAPE.rows, SHAPE)
        b_low = _load(y, batch, left, steps + step, length, SHAPE.columns, SHAPE)
        start = remainder if SHAPE.promoted else total
        part = tl.dot(a, b.T, tl.dot(a_low, b.T, tl.dot(a, b_low.T, start)))
        if SHAPE.compensated:
            remainder = part - ((total + part) - total)
        total = total + part if SHAPE.promoted else part
    return total


@triton.jit
def _stats(x, y, batch, top, left, TILE: tl.constexpr, SHAPE: tl.constexpr):
    down, across = tl.arange(0, SHAPE.rows)[:, None], tl.arange(0, SHAPE.columns)[None, :]
    a = stats_of(x, batch, top, down, HEADER_SCALARS + TILE.a_stats, 1)
    return a, stats_of(y, batch, left, across, HEADER_SCALARS + TILE.b_stats, 2)


@triton.jit
def _expanded(product, a, b, GAP: tl.constexpr, BOUND: tl.constexpr):
    """The total from a product of scaled rows, whose stats start with their scale and size."""
    a_scale, a_size = a[0].to(product.dtype) * (-2 if GAP else 1), a[1].to(product.dtype)
    b_scale, b_size = b[0].to(product.dtype), b[1].to(product.dtype)
    sizes = a_size * b_size if BOUND and not GAP else a_size + b_size
    return tl.fma(product * b_scale, tl.broadcast_to(a_scale, product.shape), sizes)


@triton.jit
def tensor_core_matrix(
    x, y, target, tiles, doubts, zoom, steps, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """A tile of a matrix. `tiles` may describe the target to the copy engine."""
    batch, top, left = _tile_at(x, y, SHAPE.rows, SHAPE.columns, SHAPE.band)
    if UPPER:
        if is_below(target, top, left + SHAPE.columns - 1):
            return
    if TILE.packed:
        product = _products(x, y, batch, top, left, steps, SHAPE, tl.int32)
    elif TILE.dtype == tl.float64:
        product = _products(x, y, batch, top, left, steps, SHAPE, tl.float64)
    elif SHAPE.interleaved:
        product = _interleaved_products(x, y, batch, top, left, steps, SHAPE)
    else:
        product = _split_products(x, y, batch, top, left, steps, SHAPE)
    i = top + tl.arange(0, SHAPE.rows)[:, None]
    a, b = _stats(x, y, batch, top, left, TILE, SHAPE)
    total = product.to(TILE.dtype) if TILE.packed else _expanded(product, a, b, TILE.is_gap, False)
    if TILE.has_doubt and zoom is None:
        if (TILE.a_hazard(a, HEADER_SCALARS, parameters) | TILE.b_hazard(b, HEADER_SCALARS, parameters)) != 0:
            total = tl.where(TILE.doubt((total,), a, b, HEADER_SCALARS, parameters), float("nan"), total)
    if not TILE.packed:
        note_doubts(doubts, ~(total > a[2] + b[2]) if TILE.is_gap else total != total, x, batch, i, left)
    value = TILE.result((total,), a, b, HEADER_SCALARS, parameters)
    if zoom is not None:
        value *= tl.load(zoom + 1)
    if tiles is None:
        store_tile(target, value, x, y, batch, top, left, CONDENSED, ALIGNED)
    else:
        tiles.store([top.to(tl.int32), left.to(tl.int32)], value)


@triton.jit
def _bound_bits(product, a, b, parameters, TILE: tl.constexpr, BOUND_VALUE: tl.constexpr):
    """Bits that, as signed integers, are in the order of a bound on each pair.

    Negative floats are in reverse order among themselves, so a negative bound counts as 0.
    """
    bound = _expanded(product, a, b, TILE.is_gap, True)
    if BOUND_VALUE:
        totals = ((tl.maximum(bound, 0.0) if TILE.is_gap else bound).to(TILE.dtype),)
        value = TILE.result(totals, a, b, HEADER_SCALARS, parameters).to(tl.float32)
        known = (value == value) & (tl.abs(bound) < float("inf"))
        if TILE.has_doubt:
            known = known & ~TILE.doubt(totals, a, b, HEADER_SCALARS, parameters)
        bound = tl.where(known, value, -1.0)
    bits = bound.to(tl.int32, bitcast=True)
    return bits if TILE.is_gap or BOUND_VALUE else ~bits


@triton.jit
def tensor_core_keys(
    x, y, keys, allow, steps, parameters,
    TILE: tl.constexpr, SHAPE: tl.constexpr, GROUP: tl.constexpr, BOUND_VALUE: tl.constexpr,
):  # fmt: skip
    """For packed rows the best key of each group. For others its two best bounds."""
    batch, top, first = _tile_at(x, y, SHAPE.rows, SHAPE.columns * SHAPE.span, SHAPE.band)
    i = top + tl.arange(0, SHAPE.rows)[:, None]
    DTYPE: tl.constexpr = tl.int32 if TILE.packed else tl.float32
    if SHAPE.short:
        queries = _load(x, batch, top, 0, SHAPE.depth, SHAPE.rows, SHAPE)
    count = (
        1 if SHAPE.span == 1 else tl.minimum(tl.cdiv(y.size - first, SHAPE.columns), SHAPE.span).to(tl.int32)
    )
    for tile in tl.range(0, count, flatten=SHAPE.span > 1 and not SHAPE.short):
        left = first + tile * SHAPE.columns
        if SHAPE.short:
            product = tl.dot(
                queries, _load(y, batch, left, 0, SHAPE.depth, SHAPE.columns, SHAPE).T, out_dtype=DTYPE
            )
        else:
            product = _products(x, y, batch, top, left, steps, SHAPE, DTYPE)
        a, b = _stats(x, y, batch, top, left, TILE, SHAPE)
        if TILE.packed:
            value = TILE.result((product.to(TILE.dtype),), a, b, HEADER_SCALARS, parameters)
            keep_best(keys, value, allow, x, y, batch, i, left, GROUP)
        else:
            store_two_bounds(
                keys,
                _bound_bits(product, a, b, parameters, TILE, BOUND_VALUE),
                allow,
                x,
                y,
                batch,
                i,
                left,
                GROUP,
            )
