"""The tiled gradient kernel, which sums what the pairs of a matrix add to each gradient, without atomics.

A program takes some rows of its `own` operand, some features, and a chunk of the `other` operand's rows. It
stores a row's partial sums as `VJP.n_vectors` vectors and then `VJP.n_sums` scalars, for `finish_gradients`.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import INTERPRETED, multiple
from xpdist._engines.gpu.kernels.gradient_prologues import bfloat16_bits, centre_of, split
from xpdist._engines.gpu.kernels.loads import ldg

CANCELLED = tl.constexpr(1 / 8)
"""A product's error scales with the rows, not their differences. A sum below this share of that is redone."""


@triton.jit
def _as_bfloat16(bits):
    """Triton's interpreter cannot compute with bfloat16, so it gets the same numbers in float32."""
    if INTERPRETED:
        bits = bits.to(tl.int32) << 16
    return bits.to(tl.float32 if INTERPRETED else tl.bfloat16, bitcast=True)


@triton.jit
def _load_bfloat16(pointer, mask):
    bits = tl.load(pointer.to(tl.pointer_type(tl.int16 if INTERPRETED else tl.bfloat16)), mask, 0.0)
    return _as_bfloat16(bits)


@triton.jit
def _load_tuple(first, stride, mask, COUNT: tl.constexpr):
    """Loads a tuple of `COUNT` values that are `stride` apart."""
    values = (first,)
    for position in tl.static_range(COUNT):
        pointer = first + position * stride.to(tl.int64)
        value = ldg(pointer) if mask is None else tl.load(pointer, mask, 1)
        values = values + (value,) if position else (value,)
    return values


@triton.jit
def pair_pointers(matrix, batch, own, other, IS_A: tl.constexpr, ALIGNED: tl.constexpr):
    i, j = own if IS_A else other, other if IS_A else own
    start = matrix.data + batch * multiple(matrix.batch_stride, ALIGNED)
    across = j if matrix.column_stride is None else j * matrix.column_stride
    return start + i * multiple(matrix.row_stride, ALIGNED) + across


@triton.jit
def _load_inputs(inputs, batch, i, j, mask, VJP: tl.constexpr, ALIGNED: tl.constexpr):
    values = (i,)
    for position in tl.static_range(VJP.n_inputs):
        pointer = pair_pointers(inputs[position], batch, i, j, VJP.is_a, ALIGNED)
        # Beyond the matrix the cotangent, which comes first, is 0. The others may be divisors, and are 1.
        value = ldg(pointer) if mask is None else tl.load(pointer, mask, min(position, 1))
        values = values + (value,) if position else (value,)
    return values


@triton.jit
def padded(count):
    """Pads a vector of partial sums, so that a thread can store four features at once."""
    return multiple(count + 3, 4)


@triton.jit
def partial_length(d, VJP: tl.constexpr):
    return padded(d) * VJP.n_vectors + (VJP.n_sums + 3) // 4 * 4


@triton.jit
def _store(partials, acc, sums, i, size, at, d, VJP: tl.constexpr):
    partial = partials + i * partial_length(d, VJP)
    for position in tl.static_range(VJP.n_vectors):
        tl.store(partial + padded(d) * position + at, acc[position], (i < size) & (at < padded(d)))
    for position in tl.static_range(VJP.n_sums):
        first = (i < size) & (tl.min(at, 1)[:, None] == 0)
        tl.store(partial + padded(d) * VJP.n_vectors + position, tl.sum(sums[position], 1)[:, None], first)


@triton.jit
def _simt(
    own, other, inputs, partials, batch, top, left, start, stop, d, params,
    VJP: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """Adds the other operand's rows from `start` to `stop` one at a time, on the ordinary CUDA cores."""
    rows, features = top + tl.arange(0, SHAPE.band)[:, None], left + tl.arange(0, SHAPE.features)[None, :]
    i, at = tl.minimum(rows, own.size - 1), tl.minimum(features, d - 1)
    row = batch * own.batch_stride + i
    vectors = _load_tuple(own.vectors + row * d * VJP.own_vectors + at, d, None, VJP.own_vectors)
    scalars = _load_tuple(own.scalars + row, own.total, None, VJP.own_scalars)
    feature_params = (at,)
    for position in tl.static_range(VJP.n_feature_params):
        value = ldg(params[position] + at)
        feature_params = feature_params + (value,) if position else (value,)
    zeros = tl.zeros((SHAPE.band, SHAPE.features), VJP.dtype)
    if SHAPE.runs:
        # This load reads nothing, but the tile takes its layout, which gives each thread adjacent features.
        zeros = tl.load(partials + rows * partial_length(d, VJP) + features, start < 0, 0)
    acc, sums = VJP.start(zeros, tl.zeros((SHAPE.band, 1), VJP.dtype))
    for turn in tl.range(start, stop, loop_unroll_factor=SHAPE.unroll):
        j = tl.full((1, 1), turn, tl.int64)
        theirs = batch * other.batch_stride + j
        other_scalars = _load_tuple(other.scalars + theirs, other.total, None, VJP.other_scalars)
        given = _load_inputs(inputs, batch, i, j, None, VJP, 1)
        coefficients, sums = VJP.coefficients(sums, given, scalars, other_scalars, params)
        others = _load_tuple(other.vectors + theirs * d * VJP.other_vectors + at, d, None, VJP.other_vectors)
        acc = VJP.step(acc, coefficients, vectors, others, feature_params, params)
    _store(partials, acc, sums, rows, own.size, features, d, VJP)


@triton.jit
def _tensor_cores(
    own, other, inputs, partials, batch, top, left, start, stop, d, params,
    VJP: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """Does the work of `_simt` as a matrix product, and returns whether too much cancelled to trust it."""
    i, at = top + tl.arange(0, SHAPE.rows)[:, None], left + tl.arange(0, SHAPE.features)[None, :]
    stop, length = multiple(stop, SHAPE.aligned), multiple(d + 7, 8)
    wanted, row = i < multiple(own.size, SHAPE.aligned), batch * own.batch_stride + i
    scalars = _load_tuple(own.scalars + row, own.total, wanted, VJP.own_scalars)
    product = tl.zeros((SHAPE.rows, SHAPE.features), tl.float32)
    _, sums = VJP.start(product, tl.zeros((SHAPE.rows, SHAPE.depth), tl.float32))
    total, squares = tl.zeros((SHAPE.rows, 16), tl.float32), tl.zeros((SHAPE.rows, 16), tl.float32)
    ones = _as_bfloat16(bfloat16_bits(tl.full((SHAPE.depth, 16), 1, tl.float32)))
    for first in range(multiple(start, SHAPE.depth), stop, SHAPE.depth):
        j = first + tl.arange(0, SHAPE.depth).to(tl.int64)
        theirs, inside = batch * other.batch_stride + j, j < stop
        others = _load_tuple(other.scalars + theirs[None, :], other.total, inside[None, :], VJP.other_scalars)
        given = _load_inputs(inputs, batch, i, j[None, :], wanted & inside[None, :], VJP, SHAPE.aligned)
        coefficients, sums = VJP.coefficients(sums, given, scalars, others, params)
        high_bits, low_bits = split(coefficients[0])
        high, low = _as_bfloat16(high_bits), _as_bfloat16(low_bits)
        source, mask = other.split + theirs[:, None] * 2 * length + at, inside[:, None] & (at < length)
        other_high, other_low = _load_bfloat16(source, mask), _load_bfloat16(source + length, mask)
        # Tensor cores truncate as they add, so each step starts from zero, with its small terms first.
        product += tl.dot(high, other_high, tl.dot(low, other_high, tl.dot(high, other_low)))
        if VJP.is_difference:
            # Summing in any other way makes Triton compute the coefficients twice, in two layouts.
            total += tl.dot(high, ones, tl.dot(low, ones))
            squares = tl.dot(_as_bfloat16(bfloat16_bits(coefficients[0] * coefficients[0])), ones, squares)
    cancelled = tl.zeros((), tl.int32)
    if VJP.is_difference:
        centred, weight = tl.load(own.vectors + row * d + at, wanted & (at < d), 0), tl.max(total, 1)
        centred -= centre_of(other, batch * other.batch_stride, at, d)
        product = centred * weight[:, None] - product
        # Rounding errors add in quadrature, unless the squares underflowed. Truncation errors add linearly.
        size, variance = tl.sum(tl.abs(product), 1), tl.max(squares, 1)
        least = (tl.sqrt(variance) + tl.abs(weight)) * tl.sum(tl.abs(centred), 1) * CANCELLED
        cancelled = tl.max((~((size >= least) & ((variance > 1e-34) | (size == 0)))).to(tl.int32))
    _store(partials, (product,), sums, i, own.size, at, d, VJP)
    return cancelled > 0


@triton.jit
def _accumulate(own, other, inputs, number, batches, d, params, VJP: tl.constexpr, SHAPE: tl.constexpr):
    # Programs that differ only in their features run together, and share the inputs through the cache.
    across, down = tl.cdiv(d, SHAPE.features), tl.cdiv(own.size, SHAPE.rows)
    left, top = number % across * SHAPE.features, (number // across % down).to(tl.int64) * SHAPE.rows
    chunk, batch = number // across // down // batches, (number // across // down % batches).to(tl.int64)
    start = chunk * own.chunk
    stop = tl.minimum(start + own.chunk, other.size)
    partials = own.partials + (chunk * batches + batch) * own.size * partial_length(d, VJP)
    if SHAPE.depth is None:
        _simt(own, other, inputs, partials, batch, top, left, start, stop, d, params, VJP, SHAPE)
    elif _tensor_cores(own, other, inputs, partials, batch, top, left, start, stop, d, params, VJP, SHAPE):
        tl.debug_barrier()
        for band in range(top, tl.minimum(top + SHAPE.rows, own.size), SHAPE.band):
            first = multiple(band, SHAPE.band)
            _simt(own, other, inputs, partials, batch, first, left, start, stop, d, params, VJP, SHAPE)


@triton.jit
def accumulate_gradients(
    a, b, a_programs, inputs, batches, d, params, A: tl.constexpr, B: tl.constexpr, SHAPE: tl.constexpr
):
    """Computes the partial sums of both operands. `A` or `B` is None if that operand needs no gradient."""
    number = tl.program_id(0)
    if number < a_programs:
        if A is not None:
            _accumulate(a, b, inputs, number, batches, d, params, A, SHAPE)
    elif B is not None:
        _accumulate(b, a, inputs, number - a_programs, batches, d, params, B, SHAPE)
