"""The prologue kernels, which turn the caller's rows into the operands of the tile kernels.

They compute what a measure needs once a row: its per-row vectors, such as the normalised row, and its per-row
scalars, such as a norm. The operand has `padded` rows in each batch, and `total` rows in all.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple, own_items, program, running_max
from xpdist._engines.gpu.kernels.pairwise import row_pointers

HEADER_SCALARS = tl.constexpr(3)
"""In an operand for tensor cores, a row's scale, norm and margin come before the measure's own scalars."""
SAMPLE = tl.constexpr(32)
# Between these magnitudes, squares and their sums neither overflow nor lose bits in float32.
SMALLEST, LARGEST = tl.constexpr(2.0**-50), tl.constexpr(2.0**50)


@triton.jit
def _own_rows(rows, total, padded, d, VECTOR: tl.constexpr, ROWS: tl.constexpr):
    """Returns the numbers of this program's rows of the operand, and pointers to their sources."""
    row = tl.minimum(own_items(total, ROWS), total - 1)
    return row, row_pointers(rows, row // padded, tl.minimum(row % padded, rows.size - 1), d, VECTOR)


@triton.jit
def make_panels(
    rows, panels, scalars, summary, total, padded, tile, d, params,
    PROLOGUE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Packs per-row vectors for the SIMT kernels, in the shape (tiles, features, vectors, rows of a tile)."""
    # `recompute_tiles` needs panels only if the summary of the flags shows that some word has many.
    if summary is not None and tl.load(summary + 1) == 0:
        return
    row, a = _own_rows(rows, total, padded, d, VECTOR, ROWS)
    d = multiple(d, VECTOR)
    reduced = PROLOGUE.reduce(a, d, params, WIDTH)
    PROLOGUE.store_scalars(scalars + row, total.to(tl.int64), reduced, params)
    out = panels + (row // tile * tile).to(tl.int64) * d * PROLOGUE.n_vectors + row % tile
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        vectors = PROLOGUE.vectors(a, at, at < d, reduced, params)
        for i in tl.static_range(PROLOGUE.n_vectors):
            tl.store(out + (at.to(tl.int64) * PROLOGUE.n_vectors + i) * tile, vectors[i], at < d)


@triton.jit
def _ranks(values):
    """Ranks the values of each column of a sample of rows, breaking ties by row."""
    own, other, sample = values[:, None, :], values[None, :, :], tl.arange(0, SAMPLE)
    earlier = sample[None, :, None] < sample[:, None, None]
    return tl.sum(((other < own) | ((other == own) & earlier)).to(tl.int32), 1)


@triton.jit
def _global_scale(a, d, reduced, params, PROLOGUE: tl.constexpr, WIDTH: tl.constexpr):
    """Finds the power of two that brings the median of the sampled rows' largest magnitudes to about 1."""
    peak = tl.zeros((SAMPLE, 1), PROLOGUE.dtype)
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        peak = running_max(peak, tl.abs(PROLOGUE.vectors(a, at, at < d, reduced, params)[0]), at < d)
    peak = tl.where(peak < float("inf"), peak, 0)
    median = tl.sum(tl.where(_ranks(peak) == SAMPLE // 2, peak, 0))
    SHIFT: tl.constexpr = PROLOGUE.dtype.fp_mantissa_width
    BIAS: tl.constexpr = PROLOGUE.dtype.exponent_bias
    bits = median.to(tl.int64 if PROLOGUE.dtype == tl.float64 else tl.int32, bitcast=True)
    exponent = tl.minimum(tl.maximum(tl.where(median > 0, bits >> SHIFT, BIAS), 1), 2 * BIAS - 1)
    return (2 * BIAS - exponent << SHIFT).to(PROLOGUE.dtype, bitcast=True)


@triton.jit
def find_centre(
    rows, centre, global_scale, parts, d, params,
    PROLOGUE: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """Finds each feature's interquartile mean over a sample of rows, which outliers cannot move far."""
    batch, sample = program() // parts, tl.arange(0, SAMPLE)
    a = row_pointers(rows, batch, sample[:, None].to(tl.int64) * rows.size // SAMPLE, d, 1)
    reduced = PROLOGUE.reduce(a, d, params, WIDTH)
    if global_scale is not None and program() == 0:
        factor = _global_scale(a, d, reduced, params, PROLOGUE, WIDTH)
        tl.store(global_scale, factor)
        # The inverse is found here, as exact division is a call, which would serialise tensor-core products.
        tl.store(global_scale + 1, 1 / factor.to(tl.float64))
    for start in range(tl.program_id(0) % parts * FEATURES, d, parts * FEATURES):
        at = start + tl.arange(0, FEATURES)[None, :]
        values = PROLOGUE.vectors(a, at, at < d, reduced, params)[0]
        values = tl.where(tl.abs(values) < float("inf"), values, 0)
        rank = _ranks(values)
        middle = (rank >= SAMPLE // 4) & (rank < 3 * SAMPLE // 4)
        mean = tl.sum(tl.where(middle, values * (2 / SAMPLE), 0), 0)
        tl.store(centre + batch * d + at, mean[None, :], at < d)


@triton.jit
def _centred(a, at, d, reduced, centre, global_scale, weights, params, PROLOGUE: tl.constexpr):
    """Scales and weights the features `at` of the per-row vector, and returns them uncentred and centred."""
    vector = tl.where(at < d, PROLOGUE.vectors(a, at, at < d, reduced, params)[0], 0)
    offset = 0 if centre is None else tl.load(centre + at, at < d, 0)
    if global_scale is not None:
        vector, offset = vector * tl.load(global_scale), offset * tl.load(global_scale)
    centred = vector - offset
    if weights is not None:
        root = tl.sqrt(tl.load(weights + at, at < d, 0).to(tl.float64)).to(vector.dtype)
        vector, centred = vector * root, centred * root
    return vector, centred


@triton.jit
def make_float_operand(
    rows, operand, scalars, centre, centre_stride, global_scale, weights, total, padded, d, depth, additions,
    params, PROLOGUE: tl.constexpr, ERROR_BOUND: tl.constexpr, SPLIT: tl.constexpr,
    VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Centres each row, scales it by its own power of two, and rounds it to the dtype of the `operand`.

    Rows are padded to `depth` features. With `SPLIT`, each is followed by what the rounding removed.
    """
    row, a = _own_rows(rows, total, padded, d, VECTOR, ROWS)
    d, depth, stride = multiple(d, VECTOR), multiple(depth, 16), total.to(tl.int64)
    reduced = PROLOGUE.reduce(a, d, params, WIDTH)
    PROLOGUE.store_scalars(scalars + HEADER_SCALARS * stride + row, stride, reduced, params)
    if centre is not None:
        centre = centre + (row // padded).to(tl.int64) * multiple(centre_stride, VECTOR)
    peak = tl.zeros((ROWS, 1), PROLOGUE.dtype)
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        _, centred = _centred(a, at, d, reduced, centre, global_scale, weights, params, PROLOGUE)
        peak = running_max(peak, tl.abs(centred), at < d)
    REAL: tl.constexpr = tl.float64 if operand.dtype.element_ty == tl.float64 else tl.float32
    in_range = peak < LARGEST
    # Arithmetic on the exponent brings the largest magnitude to between 2**13 and 2**14.
    clamped = tl.where(in_range & (peak > SMALLEST), peak, SMALLEST).to(tl.float32)
    exponent = clamped.to(tl.int32, bitcast=True) >> 23
    factor = ((267 - exponent) << 23).to(tl.float32, bitcast=True)
    scale = ((exponent - 13) << 23).to(tl.float32, bitcast=True)
    squares, uncentred = tl.zeros((ROWS, 1), tl.float64), tl.zeros((ROWS, 1), tl.float64)
    out = operand + row.to(tl.int64) * (depth * (2 if SPLIT else 1))
    for start in range(0, depth, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        vector, centred = _centred(a, at, d, reduced, centre, global_scale, weights, params, PROLOGUE)
        scaled = tl.where(in_range, centred * factor, 0).to(REAL)
        high = scaled.to(operand.dtype.element_ty)
        tl.store(out + at, high, at < depth)
        if SPLIT:
            tl.store(out + depth + at, (scaled - high.to(tl.float32)).to(tl.float16), at < depth)
            # A float32 sum of the squares could err by as much as the product does.
            scaled = scaled.to(tl.float64)
        squares += tl.sum(scaled * scaled, 1)[:, None].to(tl.float64)
        if SPLIT or tl.float64 == REAL or not PROLOGUE.is_identity:
            uncentred += tl.sum(vector * vector, 1)[:, None].to(tl.float64)
    norm, margin = ERROR_BOUND(squares.to(REAL) * scale * scale, uncentred.to(REAL), peak, additions)
    tl.store(scalars + row, scale)
    tl.store(scalars + stride + row, norm)
    tl.store(scalars + 2 * stride + row, margin)


@triton.jit
def make_int8_operand(
    rows, operand, scalars, total, padded, d, depth, params,
    PROLOGUE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Unpacks rows of bits to one byte for each bit, and pads them to `depth` bytes."""
    row, a = _own_rows(rows, total, padded, d, VECTOR, ROWS)
    d, depth, stride = multiple(d, VECTOR), multiple(depth // 4, 16), total.to(tl.int64)
    scalars = scalars + HEADER_SCALARS * stride + row
    PROLOGUE.store_scalars(scalars, stride, PROLOGUE.reduce(a, d, params, WIDTH), params)
    NIBBLES: tl.constexpr = a.dtype.element_ty.primitive_bitwidth // 4
    out = operand.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * depth
    for start in range(0, depth, WIDTH * NIBBLES):
        at = start + tl.arange(0, WIDTH * NIBBLES)[None, :]
        nibble = tl.load(a + at // NIBBLES, at // NIBBLES < d, 0).to(tl.int32) >> (at % NIBBLES * 4) & 15
        # The product has a copy of the nibble every seven bits, which puts one of its bits in each byte.
        tl.store(out + at, nibble * 0x204081 & 0x1010101, at < depth)
