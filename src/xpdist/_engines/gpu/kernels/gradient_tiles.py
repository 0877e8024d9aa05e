"""Adding up what all pairs of a matrix give to the gradient of each row. No two programs share a sum.

A program has some rows of one operand, some features, and a stretch of the other operand. What it finds
goes to the rows' records, which `gradients.finish_gradients` adds up.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple
from xpdist._engines.gpu.kernels.gradient_prologues import as_half, centre_of, load_half, split, top_bits
from xpdist._engines.gpu.kernels.loads import peek

# A product rounds as the rows do, not as their gaps. A push below this share of that size is redone.
CANCELLED = tl.constexpr(1 / 8)


@triton.jit
def _read(pointer, mask, OTHERWISE: tl.constexpr = 1):
    return peek(pointer) if mask is None else tl.load(pointer, mask, OTHERWISE)


@triton.jit
def _apart(first, stride, mask, COUNT: tl.constexpr):
    """`COUNT` values that are `stride` apart, as a tuple that is never empty."""
    values = (first,)
    for position in tl.static_range(COUNT):
        value = _read(first + position * stride.to(tl.int64), mask)
        values = values + (value,) if position else (value,)
    return values


@triton.jit
def pair_pointers(source, batch, own, other, IS_A: tl.constexpr, ALIGNED: tl.constexpr):
    i, j = own if IS_A else other, other if IS_A else own
    start = source.data + batch * multiple(source.batch_stride, ALIGNED)
    across = j if source.column_stride is None else j * source.column_stride
    return start + i * multiple(source.row_stride, ALIGNED) + across


@triton.jit
def _inputs(inputs, batch, i, j, mask, PUSH: tl.constexpr, ALIGNED: tl.constexpr):
    values = (i,)
    for position in tl.static_range(PUSH.inputs):
        # Beyond the matrix the seed, which comes first, is 0. The rest may be divided by.
        value = _read(
            pair_pointers(inputs[position], batch, i, j, PUSH.is_a, ALIGNED), mask, min(position, 1)
        )
        values = values + (value,) if position else (value,)
    return values


@triton.jit
def padded(count):
    """The room for a part of a record, which is aligned so that a thread can hold a run of features."""
    return multiple(count + 3, 4)


@triton.jit
def record_length(d, PUSH: tl.constexpr):
    return padded(d) * PUSH.pushes + (PUSH.sums + 3) // 4 * 4


@triton.jit
def _store(records, pushes, sums, i, size, at, d, PUSH: tl.constexpr):
    record = records + i * record_length(d, PUSH)
    for position in tl.static_range(PUSH.pushes):
        tl.store(record + padded(d) * position + at, pushes[position], (i < size) & (at < padded(d)))
    for position in tl.static_range(PUSH.sums):
        first = (i < size) & (tl.min(at, 1)[:, None] == 0)
        tl.store(record + padded(d) * PUSH.pushes + position, tl.sum(sums[position], 1)[:, None], first)


@triton.jit
def _by_fold(
    own, other, inputs, records, batch, top, left, start, stop, d, parameters,
    PUSH: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    rows, features = top + tl.arange(0, SHAPE.band)[:, None], left + tl.arange(0, SHAPE.features)[None, :]
    i, at = tl.minimum(rows, own.size - 1), tl.minimum(features, d - 1)
    place = batch * own.batch_stride + i
    planes = _apart(own.vectors + place * d * PUSH.own_planes + at, d, None, PUSH.own_planes)
    stats = _apart(own.scalars + place, own.total, None, PUSH.own_stats)
    columns = (at,)
    for position in tl.static_range(PUSH.columns):
        value = peek(parameters[position] + at)
        columns = columns + (value,) if position else (value,)
    zeros = tl.zeros((SHAPE.band, SHAPE.features), PUSH.dtype)
    if SHAPE.runs:
        # This load reads nothing, but the tile takes its layout: a run of features to each thread.
        zeros = tl.load(records + rows * record_length(d, PUSH) + features, start < 0, 0)
    pushes, sums = PUSH.no_pushes(zeros), PUSH.no_sums(tl.zeros((SHAPE.band, 1), PUSH.dtype))
    for turn in tl.range(start, stop, loop_unroll_factor=SHAPE.unroll):
        j = tl.full((1, 1), turn, tl.int64)
        theirs = batch * other.batch_stride + j
        other_stats = _apart(other.scalars + theirs, other.total, None, PUSH.other_stats)
        given = _inputs(inputs, batch, i, j, None, PUSH, 1)
        coefficients, sums = PUSH.weigh(sums, given, stats, other_stats, parameters)
        other_planes = _apart(other.vectors + theirs * d * PUSH.other_planes + at, d, None, PUSH.other_planes)
        pushes = PUSH.step(pushes, coefficients, planes, other_planes, columns, parameters)
    _store(records, pushes, sums, rows, own.size, features, d, PUSH)


@triton.jit
def _by_products(
    own, other, inputs, records, batch, top, left, start, stop, d, parameters,
    PUSH: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """The same on tensor cores. It tells whether too much cancelled for the result to stand."""
    i, at = top + tl.arange(0, SHAPE.rows)[:, None], left + tl.arange(0, SHAPE.features)[None, :]
    stop, room = multiple(stop, SHAPE.aligned), multiple(d + 7, 8)
    wanted, place = i < multiple(own.size, SHAPE.aligned), batch * own.batch_stride + i
    stats = _apart(own.scalars + place, own.total, wanted, PUSH.own_stats)
    product = tl.zeros((SHAPE.rows, SHAPE.features), tl.float32)
    sums = PUSH.no_sums(tl.zeros((SHAPE.rows, SHAPE.depth), tl.float32))
    total, squares = tl.zeros((SHAPE.rows, 16), tl.float32), tl.zeros((SHAPE.rows, 16), tl.float32)
    ones = as_half(top_bits(tl.full((SHAPE.depth, 16), 1, tl.float32)))
    for first in range(multiple(start, SHAPE.depth), stop, SHAPE.depth):
        j = first + tl.arange(0, SHAPE.depth).to(tl.int64)
        theirs, inside = batch * other.batch_stride + j, j < stop
        other_stats = _apart(other.scalars + theirs[None, :], other.total, inside[None, :], PUSH.other_stats)
        given = _inputs(inputs, batch, i, j[None, :], wanted & inside[None, :], PUSH, SHAPE.aligned)
        coefficients, sums = PUSH.weigh(sums, given, stats, other_stats, parameters)
        high_bits, low_bits = split(coefficients[0])
        high, low = as_half(high_bits), as_half(low_bits)
        halves, there = other.split + theirs[:, None] * 2 * room + at, inside[:, None] & (at < room)
        other_high, other_low = load_half(halves, there), load_half(halves + room, there)
        # Tensor cores truncate as they add, so each step starts afresh, with its small terms first.
        product += tl.dot(high, other_high, tl.dot(low, other_high, tl.dot(high, other_low)))
        if PUSH.is_gap:
            # Summing in any other way makes Triton compute the coefficients twice, in two layouts.
            total += tl.dot(high, ones, tl.dot(low, ones))
            squares = tl.dot(as_half(top_bits(coefficients[0] * coefficients[0])), ones, squares)
    cancelled = tl.zeros((), tl.int32)
    if PUSH.is_gap:
        moved, weight = tl.load(own.vectors + place * d + at, wanted & (at < d), 0), tl.max(total, 1)
        moved -= centre_of(other, batch * other.batch_stride, at, d)
        product = moved * weight[:, None] - product
        # Rounding errors add up as squares do, unless those have underflowed. Truncation just adds up.
        size, variance = tl.sum(tl.abs(product), 1), tl.max(squares, 1)
        spread = tl.sqrt(variance) + tl.abs(weight)
        sound = (size >= spread * tl.sum(tl.abs(moved), 1) * CANCELLED) & ((variance > 1e-34) | (size == 0))
        cancelled = tl.max((~sound).to(tl.int32))
    _store(records, (product,), sums, i, own.size, at, d, PUSH)
    return cancelled > 0


@triton.jit
def _push(own, other, inputs, number, batches, d, parameters, PUSH: tl.constexpr, SHAPE: tl.constexpr):
    # Programs that differ only in their features run together, and share the inputs through the cache.
    strips, bands = tl.cdiv(d, SHAPE.features), tl.cdiv(own.size, SHAPE.rows)
    left, top = number % strips * SHAPE.features, (number // strips % bands).to(tl.int64) * SHAPE.rows
    stretch, batch = number // strips // bands // batches, (number // strips // bands % batches).to(tl.int64)
    start = stretch * own.chunk
    stop = tl.minimum(start + own.chunk, other.size)
    records = own.partials + (stretch * batches + batch) * own.size * record_length(d, PUSH)
    if SHAPE.depth is None:
        _by_fold(own, other, inputs, records, batch, top, left, start, stop, d, parameters, PUSH, SHAPE)
    elif _by_products(own, other, inputs, records, batch, top, left, start, stop, d, parameters, PUSH, SHAPE):
        tl.debug_barrier()
        for band in range(top, tl.minimum(top + SHAPE.rows, own.size), SHAPE.band):
            first = multiple(band, SHAPE.band)
            _by_fold(own, other, inputs, records, batch, first, left, start, stop, d, parameters, PUSH, SHAPE)


@triton.jit
def accumulate_gradients(
    a, b, a_programs, inputs, batches, d, parameters, A: tl.constexpr, B: tl.constexpr, SHAPE: tl.constexpr
):
    """Both sides in one launch. The slots of a side that needs no gradient are None."""
    number = tl.program_id(0)
    if number < a_programs:
        if A is not None:
            _push(a, b, inputs, number, batches, d, parameters, A, SHAPE)
    elif B is not None:
        _push(b, a, inputs, number - a_programs, batches, d, parameters, B, SHAPE)
