"""The pairwise kernels, which compute exact values from the caller's rows, a few pairs to a program."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple, own_items
from xpdist._engines.gpu.kernels.keys import filled_length, is_allowed, sentinel, to_key


@triton.jit
def row_pointers(rows, batch, row, d, VECTOR: tl.constexpr):
    return rows.data + (tl.cast(batch, tl.int64) * rows.batch_stride + row) * multiple(d, VECTOR)


@triton.jit
def exact(x, y, batch, i, j, d, params, PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr):
    """Computes the values of the pairs of rows `i` and `j`, which both have the shape (pairs, 1)."""
    a, b = row_pointers(x, batch, i, d, VECTOR), row_pointers(y, batch, j, d, VECTOR)
    return PAIR.evaluate(a, b, multiple(d, VECTOR), params, WIDTH)


@triton.jit
def listed_pairs(
    x, y, left, right, out, count, d, params,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Computes the pairs of the rows in `left` and `right`. Without those, row i is paired with row i."""
    pair = own_items(count, ROWS)
    i = tl.minimum(pair, count - 1)
    j = i
    if left is not None:
        j, i = tl.load(right + i), tl.load(left + i)
    tl.store(out + pair, exact(x, y, 0, i, j, d, params, PAIR, VECTOR, WIDTH), pair < count)


@triton.jit
def _pair_at(pair, x, y):
    """Finds a pair's batch and rows. The shorter operand varies fastest, so the longer is read once."""
    shorter, longer = tl.minimum(x.size, y.size), tl.maximum(x.size, y.size)
    fast, rest = pair % shorter, pair // shorter
    slow = rest % longer
    return rest // longer, tl.where(x.size <= y.size, fast, slow), tl.where(x.size <= y.size, slow, fast)


@triton.jit
def matrix_offset(out, batch, i, j, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr):
    """Finds the offset of a block's pair in the matrix, whose rows start at multiples of `ALIGNED`."""
    batch, i = tl.cast(batch, tl.int64), i.to(tl.int64) + out.first_row
    if CONDENSED:
        start = batch * out.batch_stride + i * (2 * out.width.to(tl.int64) - i - 3) // 2 - 1
    else:
        start = batch * multiple(out.batch_stride, ALIGNED) + i * multiple(out.width, ALIGNED)
    return start + multiple(out.first_column, ALIGNED) + j


@triton.jit
def pairwise_matrix(
    x, y, out, first, count, d, params, PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, SYMMETRIC: tl.constexpr, CONDENSED: tl.constexpr,
):  # fmt: skip
    """Computes the pairs from `first` up to `count` of a matrix that is too small or thin for tiles."""
    pair = first + own_items(count, ROWS)
    batch, i, j = _pair_at(tl.minimum(pair, count - 1), x, y)
    wanted, pointers = pair < count, out.data + matrix_offset(out, batch, i, j, CONDENSED, 1)
    if CONDENSED:
        wanted = wanted & (i < j)
    if SYMMETRIC:
        i, j = tl.minimum(i, j), tl.maximum(i, j)
    tl.store(pointers, exact(x, y, batch, i, j, d, params, PAIR, VECTOR, WIDTH), wanted)


@triton.jit
def pairwise_keys(
    x, y, keys, allow, count, d, params,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Computes the exact key of every pair."""
    pair = own_items(count, ROWS)
    batch, i, j = _pair_at(tl.minimum(pair, count - 1), x, y)
    key = to_key(exact(x, y, batch, i, j, d, params, PAIR, VECTOR, WIDTH))
    if allow.active is not None:
        key = tl.where(is_allowed(allow, batch, i, 0, j), key, sentinel(key.dtype))
    tl.store(keys + (batch * x.size + i) * y.size + j, key, pair < count)


@triton.jit
def rescore(
    x, y, owners, groups, used, keys, indices, allow, count, per_query, shift, d, params,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Computes the exact key and the index of each row of the candidate `groups` of ``2 ** shift`` rows.

    `owners` holds each group's query, counted over all batches. Without it, a query has `per_query` groups.
    """
    count = filled_length(count, used)
    for block in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        pair = tl.cast(block, count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
        clamped = tl.minimum(pair, count - 1)
        entry = clamped >> shift
        query = entry // per_query if owners is None else tl.load(owners + entry).to(count.dtype)
        batch, i = query // x.size, query % x.size
        index = (tl.load(groups + entry) << shift) + (clamped - (entry << shift))
        allowed, j = index < y.size, tl.minimum(index, y.size - 1)
        if allow.active is not None:
            allowed = allowed & is_allowed(allow, batch, i, 0, j)
        key = to_key(exact(x, y, batch, i, j, d, params, PAIR, VECTOR, WIDTH))
        tl.store(keys + pair, tl.where(allowed, key, sentinel(key.dtype)), pair < count)
        if indices is not None:
            tl.store(indices + pair, index, pair < count)
