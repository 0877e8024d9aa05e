"""The gradient of a row, one row to a program: from what tiles have added up, or else pair by pair."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.gradient_tiles import padded, pair_pointers, record_length


@triton.jit
def _by_pairs(
    row, others, order, partners, first, last, seeds, seed_stride, out, out_stride, d, parameters,
    VJP: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """From the pairs ``order[first:last]``, whose other rows are `partners`. None is each number itself."""
    own = row + tl.zeros((PAIRS, 1), tl.int64)
    for start in range(0, d, WIDTH):
        sums = VJP.start(WIDTH)
        for turn in range(first, last, PAIRS):
            place = turn + tl.arange(0, PAIRS)[:, None].to(tl.int64)
            number = tl.minimum(place, last - 1)
            if order is not None:
                number = tl.load(order + number)
            seed = tl.load(seeds + number * seed_stride, place < last, 0)
            if tl.max((seed != 0).to(tl.int32)) > 0:
                other = others + (number if partners is None else tl.load(partners + number)) * d
                a, b = own if VJP.is_a else other, other if VJP.is_a else own
                sums = VJP.add_pairs(sums, a, b, seed, start, d, parameters, WIDTH)
        at = start + tl.arange(0, WIDTH)[None, :]
        for position in tl.static_range(VJP.targets):
            tl.store(out + position * out_stride + at, sums[position].to(VJP.dtype), at < d)


@triton.jit
def listed_gradients(
    rows, others, starts, order, partners, seeds, seed_stride, out, d, parameters,
    VJP: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """By a `Listing`. Without one, row i goes with row i."""
    first, last = program(), program() + 1
    if starts is not None:
        first, last = tl.load(starts + first), tl.load(starts + last)
    _by_pairs(
        rows + program() * d, others, order, partners, first, last, seeds, seed_stride,
        out + program() * d, tl.num_programs(0).to(tl.int64) * d, d, parameters, VJP, PAIRS, WIDTH,
    )  # fmt: skip


@triton.jit
def _add_records(record, length, stride, count, PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    """Leaves the sum of `count` records, which are `stride` apart, in the first."""
    for start in range(0, length, WIDTH):
        at, total = start + tl.arange(0, WIDTH)[None, :], tl.zeros((PAIRS, WIDTH), record.dtype.element_ty)
        for turn in range(0, count, PAIRS):
            number = turn + tl.arange(0, PAIRS)[:, None]
            total += tl.load(record + number * stride + at, (number < count) & (at < length), 0)
        tl.debug_barrier()
        tl.store(record + at, tl.sum(total, 0)[None, :], at < length)
    tl.debug_barrier()


@triton.jit
def _finish(
    own, other, seeds, number, batches, d, parameters,
    VJP: tl.constexpr, PUSH: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    batch, i, count = number // own.size, number % own.size, batches.to(tl.int64) * own.size
    row, out = own.rows + (batch * own.batch_stride + i) * d, own.out + number * d
    spoiled = number >= 0
    if PUSH is not None:
        length, block = record_length(d, PUSH), tl.zeros((1, 1), tl.int64)
        record = own.partials + number * length
        if own.chunk < other.size:
            _add_records(record, length, count * length, tl.cdiv(other.size, own.chunk), PAIRS, WIDTH)
        spoiled = PUSH.finish(row + block, record + block, padded(d), out, count * d, d, parameters, WIDTH)
        tl.debug_barrier()
    if spoiled:
        line = pair_pointers(seeds, batch, i, 0, VJP.is_a, 1)
        across = 1 if seeds.column_stride is None else seeds.column_stride
        _by_pairs(
            row, other.rows + batch * other.batch_stride * d, None, None, 0, other.size, line,
            across if VJP.is_a else seeds.row_stride, out, count * d, d, parameters, VJP, PAIRS, WIDTH,
        )  # fmt: skip


@triton.jit
def finish_gradients(
    a, b, a_programs, seeds, batches, d, parameters,
    A: tl.constexpr, A_TILED: tl.constexpr, B: tl.constexpr, B_TILED: tl.constexpr,
    PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Both sides of a matrix in one launch. Without slots for pushes, every row is done pair by pair."""
    if program() < a_programs:
        if A is not None:
            _finish(a, b, seeds, program(), batches, d, parameters, A, A_TILED, PAIRS, WIDTH)
    elif B is not None:
        _finish(b, a, seeds, program() - a_programs, batches, d, parameters, B, B_TILED, PAIRS, WIDTH)
