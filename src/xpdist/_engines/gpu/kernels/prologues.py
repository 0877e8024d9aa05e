"""Turning rows into the operands of the tile kernels."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import largest_so_far, multiple, places, program
from xpdist._engines.gpu.kernels.keys import key_type, real_type
from xpdist._engines.gpu.kernels.pairwise import row_pointers

HEADER_SCALARS = tl.constexpr(3)
"""An operand for tensor cores starts with each row's scale, its size, and its margin of doubt."""
SAMPLE = tl.constexpr(32)
# Between these, squares and their sums neither overflow nor lose bits in float32.
SMALLEST, LARGEST = tl.constexpr(2.0**-50), tl.constexpr(2.0**50)


@triton.jit
def _padded_rows(rows, place, padded, d, VECTOR: tl.constexpr):
    return row_pointers(rows, place // padded, tl.minimum(place % padded, rows.size - 1), d, VECTOR)


@triton.jit
def make_panels(
    rows, panels, stats, signs, total, padded, tile, d, parameters,
    PROLOGUE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Planes as (tiles, features, planes, rows of a tile). With `signs`, only if a tile is very doubtful."""
    if signs is not None:
        if tl.load(signs + 1) == 0:
            return
    place = tl.minimum(places(total, ROWS), total - 1)
    a = _padded_rows(rows, place, padded, d, VECTOR)
    d = multiple(d, VECTOR)
    folds = PROLOGUE.folds(a, d, parameters, WIDTH)
    PROLOGUE.store_stats(stats + place, total.to(tl.int64), folds, parameters)
    out = panels + (place // tile * tile).to(tl.int64) * d * PROLOGUE.plane_count + place % tile
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        planes = PROLOGUE.planes(a, at, at < d, folds, parameters)
        for position in tl.static_range(PROLOGUE.plane_count):
            tl.store(
                out + (at.to(tl.int64) * PROLOGUE.plane_count + position) * tile, planes[position], at < d
            )


@triton.jit
def _ranks(values):
    """The place of each value of a sample (rows, columns) within its column."""
    own, other, sample = values[:, None, :], values[None, :, :], tl.arange(0, SAMPLE)
    earlier = sample[None, :, None] < sample[:, None, None]
    return tl.sum(((other < own) | ((other == own) & earlier)).to(tl.int32), 1)


@triton.jit
def _zoom(a, d, folds, parameters, PROLOGUE: tl.constexpr, WIDTH: tl.constexpr):
    """The power of two that brings the median of the sample's largest magnitudes to about 1."""
    peak = tl.zeros((SAMPLE, 1), PROLOGUE.dtype)
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        peak = largest_so_far(peak, tl.abs(PROLOGUE.planes(a, at, at < d, folds, parameters)[0]), at < d)
    peak = tl.where(peak < float("inf"), peak, 0)
    median = tl.sum(tl.where(_ranks(peak) == SAMPLE // 2, peak, 0))
    SHIFT: tl.constexpr = 52 if PROLOGUE.dtype == tl.float64 else 23
    BIAS: tl.constexpr = 1023 if PROLOGUE.dtype == tl.float64 else 127
    exponent = tl.where(median > 0, median.to(key_type(PROLOGUE.dtype), bitcast=True) >> SHIFT, BIAS)
    return (2 * BIAS - tl.minimum(tl.maximum(exponent, 1), 2 * BIAS - 1) << SHIFT).to(
        PROLOGUE.dtype, bitcast=True
    )


@triton.jit
def find_centre(
    rows,
    centre,
    zoom,
    parts,
    d,
    parameters,
    PROLOGUE: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """For each feature, the mean of the middle half of a sample of rows, which no few rows can move far."""
    batch, sample = program() // parts, tl.arange(0, SAMPLE)
    a = row_pointers(rows, batch, sample[:, None].to(tl.int64) * rows.size // SAMPLE, d, 1)
    folds = PROLOGUE.folds(a, d, parameters, WIDTH)
    if zoom is not None:
        if program() == 0:
            factor = _zoom(a, d, folds, parameters, PROLOGUE, WIDTH)
            tl.store(zoom, factor)
            # Exact division is a call, and any call in a kernel makes its tensor-core products wait in turn.
            tl.store(zoom + 1, 1 / factor.to(tl.float64))
    for start in range(tl.program_id(0) % parts * FEATURES, d, parts * FEATURES):
        at = start + tl.arange(0, FEATURES)[None, :]
        values = PROLOGUE.planes(a, at, at < d, folds, parameters)[0]
        values = tl.where(tl.abs(values) < float("inf"), values, 0)
        rank = _ranks(values)
        middle = (rank >= SAMPLE // 4) & (rank < 3 * SAMPLE // 4)
        mean = tl.sum(tl.where(middle, values * (2 / SAMPLE), 0), 0)
        tl.store(centre + batch * d + at, mean[None, :], at < d)


@triton.jit
def _placed(a, at, d, folds, centre, zoom, weights, parameters, PROLOGUE: tl.constexpr):
    """Some features of the plane, as they are and as they are to be multiplied."""
    plane = tl.where(at < d, PROLOGUE.planes(a, at, at < d, folds, parameters)[0], 0)
    middle = 0 if centre is None else tl.load(centre + at, at < d, 0)
    if zoom is not None:
        plane, middle = plane * tl.load(zoom), middle * tl.load(zoom)
    moved = plane - middle
    if weights is not None:
        root = tl.sqrt(tl.load(weights + at, at < d, 0).to(tl.float64)).to(plane.dtype)
        plane, moved = plane * root, moved * root
    return plane, moved


@triton.jit
def make_float_operand(
    rows, halves, stats, centre, centre_stride, zoom, weights, total, padded, d, depth, additions,
    parameters, PROLOGUE: tl.constexpr, ERROR_BOUND: tl.constexpr, SPLIT: tl.constexpr,
    VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Rows centred, scaled by a power of two and narrowed, followed if `SPLIT` by what that rounds off.

    `ERROR_BOUND` is one of `bounds`, and gives a row's size and margin from its norm.
    """
    place = tl.minimum(places(total, ROWS), total - 1)
    a = _padded_rows(rows, place, padded, d, VECTOR)
    d, depth, stride = multiple(d, VECTOR), multiple(depth, 16), total.to(tl.int64)
    folds = PROLOGUE.folds(a, d, parameters, WIDTH)
    PROLOGUE.store_stats(stats + HEADER_SCALARS * stride + place, stride, folds, parameters)
    if centre is not None:
        centre = centre + (place // padded).to(tl.int64) * multiple(centre_stride, VECTOR)
    peak = tl.zeros((ROWS, 1), PROLOGUE.dtype)
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        peak = largest_so_far(
            peak, tl.abs(_placed(a, at, d, folds, centre, zoom, weights, parameters, PROLOGUE)[1]), at < d
        )
    REAL: tl.constexpr = real_type(halves.dtype.element_ty)
    tame = peak < LARGEST
    # The peak is brought to between 2**13 and 2**14, by arithmetic on its exponent.
    exponent = (
        tl.where(tame & (peak > SMALLEST), peak, SMALLEST).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    )
    factor = ((267 - exponent) << 23).to(tl.float32, bitcast=True)
    scale = ((exponent - 13) << 23).to(tl.float32, bitcast=True)
    squares, plain_squares = tl.zeros((ROWS, 1), tl.float64), tl.zeros((ROWS, 1), tl.float64)
    out = halves + place.to(tl.int64) * (depth * (2 if SPLIT else 1))
    for start in range(0, depth, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        plane, moved = _placed(a, at, d, folds, centre, zoom, weights, parameters, PROLOGUE)
        scaled = tl.where(tame, moved * factor, 0).to(REAL)
        high = scaled.to(halves.dtype.element_ty)
        tl.store(out + at, high, at < depth)
        if SPLIT:
            tl.store(out + depth + at, (scaled - high.to(tl.float32)).to(tl.float16), at < depth)
            # A float32 sum of the squares could err by as much as the product does.
            scaled = scaled.to(tl.float64)
        squares += tl.sum(scaled * scaled, 1)[:, None].to(tl.float64)
        if SPLIT or tl.float64 == REAL or not PROLOGUE.plain:
            plain_squares += tl.sum(plane * plane, 1)[:, None].to(tl.float64)
    squares = squares.to(REAL) * scale * scale
    size, margin = ERROR_BOUND(squares, plain_squares.to(REAL), peak, additions)
    tl.store(stats + place, scale)
    tl.store(stats + stride + place, size)
    tl.store(stats + 2 * stride + place, margin)


@triton.jit
def make_int8_operand(
    rows, octets, stats, total, padded, d, depth, parameters,
    PROLOGUE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Packed rows with a byte for each bit, `depth` to a row."""
    place = tl.minimum(places(total, ROWS), total - 1)
    a = _padded_rows(rows, place, padded, d, VECTOR)
    d, depth, stride = multiple(d, VECTOR), multiple(depth // 4, 16), total.to(tl.int64)
    PROLOGUE.store_stats(
        stats + HEADER_SCALARS * stride + place, stride, PROLOGUE.folds(a, d, parameters, WIDTH), parameters
    )
    NIBBLES: tl.constexpr = a.dtype.element_ty.primitive_bitwidth // 4
    out = octets.to(tl.pointer_type(tl.int32)) + place.to(tl.int64) * depth
    for start in range(0, depth, WIDTH * NIBBLES):
        at = start + tl.arange(0, WIDTH * NIBBLES)[None, :]
        nibble = tl.load(a + at // NIBBLES, at // NIBBLES < d, 0).to(tl.int32) >> (at % NIBBLES * 4) & 15
        # The product has a copy of the nibble every seven bits, which puts one of its bits in each byte.
        tl.store(out + at, nibble * 0x204081 & 0x1010101, at < depth)
