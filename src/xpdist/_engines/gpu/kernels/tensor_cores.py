"""The tensor-core kernels, for measures that accumulate an inner product or a squared Euclidean distance.

They estimate from float16 or float64 operands, and count the shared bits of int8 operands exactly.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels import epilogues
from xpdist._engines.gpu.kernels.common import multiple
from xpdist._engines.gpu.kernels.loads import load_scalars
from xpdist._engines.gpu.kernels.prologues import HEADER_SCALARS


@triton.jit
def _tile_at(x, y, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr):
    """Finds this program's tile. `BAND` tiles of x meet each tile of y in turn, while it is in the cache."""
    down, across = tl.cdiv(x.size, ROWS), tl.cdiv(y.size, COLUMNS)
    batch, number = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, within = number // (BAND * across) * BAND, number % (BAND * across)
    height = tl.minimum(down - first, BAND)
    top, left = first + within % height, within // height
    return batch.to(tl.int64), top.to(tl.int64) * ROWS, left.to(tl.int64) * COLUMNS


@triton.jit
def _load(rows, batch, first, step, length, ROWS: tl.constexpr, SHAPE: tl.constexpr):
    """Loads the features of one `step` for `ROWS` rows, each of which has `length` elements."""
    first = batch * rows.batch_stride + first
    if SHAPE.tma:
        tile = rows.data.load([first.to(tl.int32), step * SHAPE.depth])
    else:
        starts = rows.data + (first + tl.arange(0, ROWS)[:, None]) * multiple(length, SHAPE.depth)
        tile = tl.load(starts + (step * SHAPE.depth + tl.arange(0, SHAPE.depth)[None, :]))
    return tile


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
    """Multiplies rows that are split into a high and a low float16 part, as in 3xTF32.

    High by low and low by high go before high by high, so that they are added while truncation costs little.
    """
    total, turns = tl.zeros((SHAPE.rows, SHAPE.columns), tl.float32), 3 * steps
    # If the loop could be skipped, the total would be written between products, and each would have to wait.
    tl.assume(turns > 0)
    for turn in range(turns):
        second, third = (turn >= steps) & (turn < 2 * steps), turn >= 2 * steps
        step = turn - tl.where(second, steps, tl.where(third, 2 * steps, 0))
        a_step, length = step + tl.where(second, steps, 0), 2 * steps * SHAPE.depth
        a = _load(x, batch, top, a_step, length, SHAPE.rows, SHAPE)
        b = _load(y, batch, left, step + tl.where(second | third, 0, steps), length, SHAPE.columns, SHAPE)
        total = tl.dot(a, b.T, total)
    return total


@triton.jit
def _interleaved_products(x, y, batch, top, left, steps, SHAPE: tl.constexpr):
    """Multiplies split rows with all three products in each step, which takes a third fewer loads."""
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
def _scalars(x, y, batch, top, left, TILE: tl.constexpr, SHAPE: tl.constexpr):
    down, across = tl.arange(0, SHAPE.rows)[:, None], tl.arange(0, SHAPE.columns)[None, :]
    a = load_scalars(x, batch, top, down, HEADER_SCALARS + TILE.a_scalars, 1)
    return a, load_scalars(y, batch, left, across, HEADER_SCALARS + TILE.b_scalars, 2)


@triton.jit
def _accumulator(product, a, b, DIFFERENCE: tl.constexpr, BOUND: tl.constexpr):
    """Unscales a product, and for a `DIFFERENCE` forms |u|² + |v|² - 2 u·v. See `error_bounds` for `norm`."""
    a_scale, a_norm = a[0].to(product.dtype) * (-2 if DIFFERENCE else 1), a[1].to(product.dtype)
    b_scale, b_norm = b[0].to(product.dtype), b[1].to(product.dtype)
    norms = a_norm * b_norm if BOUND and not DIFFERENCE else a_norm + b_norm
    return tl.fma(product * b_scale, tl.broadcast_to(a_scale, product.shape), norms)


@triton.jit
def tensor_core_matrix(
    x, y, out, tma_out, flags, global_scale, steps, params, TILE: tl.constexpr, SHAPE: tl.constexpr,
    UPPER: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Computes a tile of a matrix, and flags the pairs whose estimates may be too inaccurate."""
    batch, top, left = _tile_at(x, y, SHAPE.rows, SHAPE.columns, SHAPE.band)
    if UPPER and epilogues.is_below_diagonal(out, top, left + SHAPE.columns - 1):
        return
    if TILE.packed or TILE.dtype == tl.float64:
        product = _products(x, y, batch, top, left, steps, SHAPE, tl.int32 if TILE.packed else tl.float64)
    elif SHAPE.interleaved:
        product = _interleaved_products(x, y, batch, top, left, steps, SHAPE)
    else:
        product = _split_products(x, y, batch, top, left, steps, SHAPE)
    i = top + tl.arange(0, SHAPE.rows)[:, None]
    a, b = _scalars(x, y, batch, top, left, TILE, SHAPE)
    total = product.to(TILE.dtype) if TILE.packed else _accumulator(product, a, b, TILE.is_difference, False)
    if TILE.has_flags and global_scale is None:
        if (TILE.a_guard(a, HEADER_SCALARS, params) | TILE.b_guard(b, HEADER_SCALARS, params)) != 0:
            total = tl.where(TILE.recompute((total,), a, b, HEADER_SCALARS, params), float("nan"), total)
    if not TILE.packed:
        flagged = ~(total > a[2] + b[2]) if TILE.is_difference else total != total
        epilogues.store_flags(flags, flagged, x, batch, i, left)
    value = TILE.epilogue((total,), a, b, HEADER_SCALARS, params)
    if global_scale is not None:
        value *= tl.load(global_scale + 1)
    if tma_out is None:
        epilogues.store_tile(out, value, x, y, batch, top, left, CONDENSED, ALIGNED)
    else:
        tma_out.store([top.to(tl.int32), left.to(tl.int32)], value)


@triton.jit
def _bounds(product, a, b, params, TILE: tl.constexpr, BOUND_VALUE: tl.constexpr):
    """Bounds each pair's accumulator, or with `BOUND_VALUE` its value, by an int32 that sorts best first.

    The bits of negative floats sort in reverse among themselves, so `find_thresholds` treats them all as 0.
    """
    bound = _accumulator(product, a, b, TILE.is_difference, True)
    if BOUND_VALUE:
        acc = ((tl.maximum(bound, 0.0) if TILE.is_difference else bound).to(TILE.dtype),)
        value = TILE.epilogue(acc, a, b, HEADER_SCALARS, params).to(tl.float32)
        known = (value == value) & (tl.abs(bound) < float("inf"))
        if TILE.has_flags:
            known = known & ~TILE.recompute(acc, a, b, HEADER_SCALARS, params)
        bound = tl.where(known, value, -1.0)
    bits = bound.to(tl.int32, bitcast=True)
    return bits if TILE.is_difference or BOUND_VALUE else ~bits


@triton.jit
def tensor_core_keys(
    x, y, keys, allow, steps, params,
    TILE: tl.constexpr, SHAPE: tl.constexpr, GROUP: tl.constexpr, BOUND_VALUE: tl.constexpr,
):  # fmt: skip
    """Stores each group's best key for packed bits. For floats it is the prefilter, and stores two bounds."""
    batch, top, first = _tile_at(x, y, SHAPE.rows, SHAPE.columns * SHAPE.span, SHAPE.band)
    i = top + tl.arange(0, SHAPE.rows)[:, None]
    DTYPE: tl.constexpr = tl.int32 if TILE.packed else tl.float32
    if SHAPE.short:
        queries = _load(x, batch, top, 0, SHAPE.depth, SHAPE.rows, SHAPE)
    count = 1
    if SHAPE.span > 1:
        count = tl.minimum(tl.cdiv(y.size - first, SHAPE.columns), SHAPE.span).to(tl.int32)
    for tile in tl.range(0, count, flatten=SHAPE.span > 1 and not SHAPE.short):
        left = first + tile * SHAPE.columns
        if SHAPE.short:
            others = _load(y, batch, left, 0, SHAPE.depth, SHAPE.columns, SHAPE)
            product = tl.dot(queries, others.T, out_dtype=DTYPE)
        else:
            product = _products(x, y, batch, top, left, steps, SHAPE, DTYPE)
        a, b = _scalars(x, y, batch, top, left, TILE, SHAPE)
        if TILE.packed:
            value = TILE.epilogue((product.to(TILE.dtype),), a, b, HEADER_SCALARS, params)
            epilogues.store_best_keys(keys, value, allow, x, y, batch, i, left, GROUP)
        else:
            bounds = _bounds(product, a, b, params, TILE, BOUND_VALUE)
            epilogues.store_two_bounds(keys, bounds, allow, x, y, batch, i, left, GROUP)
