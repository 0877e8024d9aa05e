"""Kernels that compute one row's gradient in each program, from the tiles' partial sums or pair by pair."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.gradient_tiles import padded, pair_pointers, partial_length


@triton.jit
def _pairwise(
    row, others, order, partners, first, last, cotangents, stride, out, out_stride, d, params,
    VJP: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Sums the pairs ``order[first:last]``, whose other rows are in `partners`. None means the identity."""
    own = row + tl.zeros((PAIRS, 1), tl.int64)
    for start in range(0, d, WIDTH):
        sums = VJP.start(WIDTH)
        for turn in range(first, last, PAIRS):
            position = turn + tl.arange(0, PAIRS)[:, None].to(tl.int64)
            pair = tl.minimum(position, last - 1)
            if order is not None:
                pair = tl.load(order + pair)
            cotangent = tl.load(cotangents + pair * stride, position < last, 0)
            if tl.max((cotangent != 0).to(tl.int32)) > 0:
                other = others + (pair if partners is None else tl.load(partners + pair)) * d
                a, b = own if VJP.is_a else other, other if VJP.is_a else own
                sums = VJP.add_pairs(sums, a, b, cotangent, start, d, params, WIDTH)
        at = start + tl.arange(0, WIDTH)[None, :]
        for target in tl.static_range(VJP.n_targets):
            tl.store(out + target * out_stride + at, sums[target].to(VJP.dtype), at < d)


@triton.jit
def listed_gradients(
    rows, others, starts, order, partners, cotangents, stride, out, d, params,
    VJP: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Sums each row's listed pairs, which begin at its `starts`. Without those, row i pairs with row i."""
    first, last = program(), program() + 1
    if starts is not None:
        first, last = tl.load(starts + first), tl.load(starts + last)
    _pairwise(
        rows + program() * d, others, order, partners, first, last, cotangents, stride,
        out + program() * d, tl.num_programs(0).to(tl.int64) * d, d, params, VJP, PAIRS, WIDTH,
    )  # fmt: skip


@triton.jit
def _add_partials(partial, length, stride, count, PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    """Adds up the partial sums of `count` chunks, which are `stride` apart, and overwrites the first."""
    for start in range(0, length, WIDTH):
        at, total = start + tl.arange(0, WIDTH)[None, :], tl.zeros((PAIRS, WIDTH), partial.dtype.element_ty)
        for turn in range(0, count, PAIRS):
            chunk = turn + tl.arange(0, PAIRS)[:, None]
            total += tl.load(partial + chunk * stride + at, (chunk < count) & (at < length), 0)
        tl.debug_barrier()
        tl.store(partial + at, tl.sum(total, 0)[None, :], at < length)
    tl.debug_barrier()


@triton.jit
def _finish(
    own, other, cotangents, number, batches, d, params,
    VJP: tl.constexpr, TILED: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    batch, i, count = number // own.size, number % own.size, batches.to(tl.int64) * own.size
    row, out = own.rows + (batch * own.batch_stride + i) * d, own.out + number * d
    recompute = number >= 0
    if TILED is not None:
        length, tile = partial_length(d, TILED), tl.zeros((1, 1), tl.int64)
        partial = own.partials + number * length
        if own.chunk < other.size:
            _add_partials(partial, length, count * length, tl.cdiv(other.size, own.chunk), PAIRS, WIDTH)
        recompute = TILED.epilogue(row + tile, partial + tile, padded(d), out, count * d, d, params, WIDTH)
        tl.debug_barrier()
    if recompute:
        first = pair_pointers(cotangents, batch, i, 0, VJP.is_a, 1)
        across = 1 if cotangents.column_stride is None else cotangents.column_stride
        _pairwise(
            row, other.rows + batch * other.batch_stride * d, None, None, 0, other.size, first,
            across if VJP.is_a else cotangents.row_stride, out, count * d, d, params, VJP, PAIRS, WIDTH,
        )  # fmt: skip


@triton.jit
def finish_gradients(
    a, b, a_programs, cotangents, batches, d, params, A: tl.constexpr, A_TILED: tl.constexpr,
    B: tl.constexpr, B_TILED: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Turns partial sums into gradients. A row with no sums, or no finite result, goes pair by pair."""
    if program() < a_programs:
        if A is not None:
            _finish(a, b, cotangents, program(), batches, d, params, A, A_TILED, PAIRS, WIDTH)
    elif B is not None:
        _finish(b, a, cotangents, program() - a_programs, batches, d, params, B, B_TILED, PAIRS, WIDTH)
