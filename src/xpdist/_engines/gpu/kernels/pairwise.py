"""Exact values, a few pairs to a program, straight from the rows. They need no scratch."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple, places
from xpdist._engines.gpu.kernels.keys import is_allowed, no_pair, places_filled, to_key


@triton.jit
def row_pointers(rows, batch, row, d, VECTOR: tl.constexpr):
    """Where each `row` starts. Its length `d` is a multiple of `VECTOR`."""
    return rows.data + (tl.cast(batch, tl.int64) * rows.batch_stride + row) * multiple(d, VECTOR)


@triton.jit
def exact(x, y, batch, i, j, d, parameters, PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr):
    """The values of rows `i` and `j`, which are columns of equal length."""
    a, b = row_pointers(x, batch, i, d, VECTOR), row_pointers(y, batch, j, d, VECTOR)
    return PAIR.result(a, b, multiple(d, VECTOR), parameters, WIDTH)


@triton.jit
def listed_pairs(
    x, y, left, right, out, count, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    place = places(count, ROWS)
    i = tl.minimum(place, count - 1)
    j = i
    if left is not None:
        j = tl.load(right + i)
        i = tl.load(left + i)
    tl.store(out + place, exact(x, y, 0, i, j, d, parameters, PAIR, VECTOR, WIDTH), place < count)


@triton.jit
def _pair_at(place, x, y):
    """The batch and rows of a pair. The shorter side runs fastest, so that the longer is read once."""
    shorter = tl.minimum(x.size, y.size)
    longer = tl.maximum(x.size, y.size)
    fast, rest = place % shorter, place // shorter
    slow = rest % longer
    return rest // longer, tl.where(x.size <= y.size, fast, slow), tl.where(x.size <= y.size, slow, fast)


@triton.jit
def matrix_offset(target, batch, i, j, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr):
    """The place of a pair of the block, whose rows start at multiples of `ALIGNED` places."""
    batch, i = tl.cast(batch, tl.int64), i.to(tl.int64) + target.first_row
    if CONDENSED:
        start = batch * target.batch_stride + i * (2 * target.width.to(tl.int64) - i - 3) // 2 - 1
    else:
        start = batch * multiple(target.batch_stride, ALIGNED) + i * multiple(target.width, ALIGNED)
    return start + multiple(target.first_column, ALIGNED) + j


@triton.jit
def pairwise_matrix(
    x, y, target, first, count, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    SYMMETRIC: tl.constexpr, CONDENSED: tl.constexpr,
):  # fmt: skip
    """A whole matrix, for inputs that are too small or too thin to repay preparing them."""
    place = first + places(count, ROWS)
    batch, i, j = _pair_at(tl.minimum(place, count - 1), x, y)
    wanted = place < count
    out = target.data + matrix_offset(target, batch, i, j, CONDENSED, 1)
    if CONDENSED:
        wanted = wanted & (i < j)
    if SYMMETRIC:
        i, j = tl.minimum(i, j), tl.maximum(i, j)
    tl.store(out, exact(x, y, batch, i, j, d, parameters, PAIR, VECTOR, WIDTH), wanted)


@triton.jit
def pairwise_keys(
    x, y, keys, allow, count, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The exact key of every pair."""
    place = places(count, ROWS)
    batch, i, j = _pair_at(tl.minimum(place, count - 1), x, y)
    key = to_key(exact(x, y, batch, i, j, d, parameters, PAIR, VECTOR, WIDTH))
    if allow.active is not None:
        key = tl.where(is_allowed(allow, batch, i, 0, j), key, no_pair(key.dtype))
    tl.store(keys + (batch * x.size + i) * y.size + j, key, place < count)


@triton.jit
def rescore(
    x, y, owners, groups, used, keys, indices, allow, count, each, shift, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The exact key and the index of each row in `groups` of ``2 ** shift`` rows.

    A group belongs to the query in `owners`, counted over all batches. Without that, each has `each`.
    """
    count = places_filled(count, used)
    for block in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        place = tl.cast(block, count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = tl.minimum(place, count - 1)
        entry = inside >> shift
        query = entry // each if owners is None else tl.load(owners + entry).to(count.dtype)
        batch, i = query // x.size, query % x.size
        index = (tl.load(groups + entry) << shift) + (inside - (entry << shift))
        allowed, j = index < y.size, tl.minimum(index, y.size - 1)
        if allow.active is not None:
            allowed = allowed & is_allowed(allow, batch, i, 0, j)
        key = to_key(exact(x, y, batch, i, j, d, parameters, PAIR, VECTOR, WIDTH))
        tl.store(keys + place, tl.where(allowed, key, no_pair(key.dtype)), place < count)
        if indices is not None:
            tl.store(indices + place, index, place < count)
