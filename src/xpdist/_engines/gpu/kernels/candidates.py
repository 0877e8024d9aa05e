"""Listing the candidates of a search: the corpus rows that the keys of its first pass cannot rule out.

A key is either the best value of a group of rows, or two bounds from `store_two_bounds`. In the first case
`GROUP` is None and a candidate is a whole group. In the second, `GROUP` is the size of a group and a
candidate is a row. The candidates go to `entries`, and the query of each goes to `owners`. `scale` is the
global scale of the prefilter's operands, if any. `DESCENDING` means that greater bounds are better.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import filled_length, radius_of, scatter, sentinel, to_key, to_value


@triton.jit
def _last_bound(value, scale, group, params, SURROGATE: tl.constexpr, DESCENDING: tl.constexpr):
    """Finds the greatest bound that the prefilter can give to a pair that is at least as good as `value`."""
    if scale is None:
        limit = SURROGATE.bound(value, params).to(tl.float32)
    else:
        # Going up to the next float allows for what a subnormal value lost to rounding.
        length = (to_value(to_key(tl.abs(value)) + 1) * tl.load(scale)).to(tl.float32)
        limit = length * length * (1 + 1e-6)
    # Going one float32 further allows for the rounding of a float64 limit.
    if DESCENDING:
        key = tl.where(limit > 0, ~(limit.to(tl.int32, bitcast=True) - 1), sentinel(tl.int32))
    else:
        key = tl.where(limit > 0, limit.to(tl.int32, bitcast=True), 0) + 1
    key = tl.where((limit == limit) & (value == value), key | (group - 1), sentinel(tl.int32))
    return tl.minimum(key, sentinel(tl.int32) - 1)


@triton.jit
def _threshold(
    best, query, k, radius, scale, params,
    SURROGATE: tl.constexpr, DESCENDING: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Finds the greatest key that a query must accept, from the `radius` or from its k `best` keys so far."""
    if best is None:
        value = radius_of(radius, query, SURROGATE.dtype)
    else:
        worst = tl.load(best + query * k)
        for start in range(0, k, BLOCK):
            at = tl.minimum(start + tl.arange(0, BLOCK)[None, :], k - 1)
            worst = tl.maximum(worst, tl.max(tl.load(best + query * k + at), 1)[:, None])
        value = to_value(worst)
    return to_key(value) if GROUP is None else _last_bound(value, scale, GROUP, params, SURROGATE, DESCENDING)


@triton.jit
def _test_keys(keys, at, stop, threshold, GROUP: tl.constexpr):
    """Returns how many candidates each group has, and its best one. If both bounds pass, all its rows do."""
    key = tl.load(keys + at, at < stop, sentinel(keys.dtype.element_ty))
    if GROUP is None:
        sizes, entry = (key <= threshold).to(tl.int32), at
    else:
        second, first = key.to(tl.int32), (key >> 32).to(tl.int32)
        sizes = tl.where(first <= threshold, tl.where(second <= threshold, GROUP, 1), 0)
        entry = at.to(tl.int64) * GROUP + (first & (GROUP - 1))
    return sizes, entry


@triton.jit
def _put(owners, entries, offsets, query, entry, wanted):
    scatter(entries, offsets, entry, wanted)
    scatter(owners, offsets, query, wanted)


@triton.jit
def _write_candidates(owners, entries, start, query, first_group, sizes, entry, GROUP: tl.constexpr):
    """Writes what `_test_keys` found, from `start` on: single candidates at once, whole groups in turn."""
    BLOCK: tl.constexpr = sizes.shape[1]
    lane, offsets = tl.arange(0, BLOCK)[None, :], tl.cumsum(sizes, 1) - sizes
    _put(owners, entries, start + offsets, query, entry, sizes == 1)
    if GROUP is not None:
        member, whole = tl.arange(0, GROUP)[None, :], tl.min(tl.where(sizes > 1, lane, BLOCK), 1)[:, None]
        while tl.min(whole) < BLOCK:
            at = start + tl.sum(tl.where(lane == whole, offsets, 0), 1)[:, None] + member
            row = (first_group + whole).to(tl.int64) * GROUP + member
            _put(owners, entries, at, query, row, whole < BLOCK)
            whole = tl.min(tl.where((sizes > 1) & (lane > whole), lane, BLOCK), 1)[:, None]


@triton.jit
def _queries(tile, count, ROWS: tl.constexpr):
    """Returns the queries of a tile, padded with the last query, and a mask of those that are not padding."""
    query = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(query, count - 1), query < count


@triton.jit
def find_thresholds(
    best, thresholds, count, k, radius, scale, params, SURROGATE: tl.constexpr,
    DESCENDING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    query, _ = _queries(program(), count, ROWS)
    threshold = _threshold(best, query, k, radius, scale, params, SURROGATE, DESCENDING, GROUP, BLOCK)
    tl.store(thresholds + query, threshold)


@triton.jit
def count_candidates(
    keys, thresholds, counts, count, groups, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Counts the candidates in each block of each query's keys."""
    blocks = tl.cdiv(groups, BLOCK)
    query, _ = _queries(program() // blocks, count, ROWS)
    block = program() % blocks
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    sizes, _ = _test_keys(keys + query * groups, at, groups, tl.load(thresholds + query), GROUP)
    tl.store(counts + query * blocks + block, tl.sum(sizes, 1)[:, None])


@triton.jit
def list_candidates(
    keys, thresholds, counts, offsets, owners, entries, count, groups,
    GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes the counted candidates in order, for the queries to which `offsets` give room."""
    blocks, lane = tl.cdiv(groups, BLOCK), tl.arange(0, BLOCK)[None, :]
    query, own = _queries(program() // blocks, count, ROWS)
    block, start = program() % blocks, tl.load(offsets + query)
    wanted = own & (tl.load(offsets + query + 1) > start) & (tl.load(counts + query * blocks + block) > 0)
    if tl.max(wanted.to(tl.int32)) == 0:
        return
    for first in range(0, block.to(tl.int32), BLOCK):
        start += tl.sum(tl.load(counts + query * blocks + first + lane, first + lane < block, 0), 1)[:, None]
    keys += query * groups
    sizes, entry = _test_keys(keys, block * BLOCK + lane, groups, tl.load(thresholds + query), GROUP)
    _write_candidates(owners, entries, start, query, block * BLOCK, tl.where(wanted, sizes, 0), entry, GROUP)


@triton.jit
def append_candidates(
    keys, best, used, starts, stops, owners, entries, count, groups, k, radius, most, capacity, scale,
    params, SURROGATE: tl.constexpr, DESCENDING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Does the work of the three kernels above without the host, by an atomic append to one buffer.

    `used` ends above `capacity` if the buffer overflows, or if one query has over `most` candidates. Where a
    list lies depends on timing, but its contents do not. Lists are padded to k with a row beyond the corpus.
    """
    query, own = _queries(program(), count, ROWS)
    lane, keys = tl.arange(0, BLOCK)[None, :], keys + query * groups
    threshold = _threshold(best, query, k, radius, scale, params, SURROGATE, DESCENDING, GROUP, BLOCK)
    found = tl.zeros((ROWS, 1), tl.int64)
    for first in range(0, groups, BLOCK):
        found += tl.sum(_test_keys(keys, first + lane, groups, threshold, GROUP)[0], 1)[:, None]
    length = tl.where(own, tl.where(found > most, capacity + 1, tl.maximum(found, k)), 0)
    before = tl.atomic_add(used, tl.sum(length), sem="relaxed")
    if before + tl.sum(length) > capacity:
        return
    stop = before + (length if ROWS == 1 else tl.cumsum(tl.ravel(length))[:, None])
    start = stop - length
    tl.store(starts + query, start, own)
    tl.store(stops + query, stop, own)
    for first in range(0, groups, BLOCK):
        sizes, entry = _test_keys(keys, first + lane, groups, threshold, GROUP)
        sizes = tl.where(own, sizes, 0)
        _write_candidates(owners, entries, start, query, first, sizes, entry, GROUP)
        start += tl.sum(sizes, 1)[:, None]
    if best is not None:
        for first in range(0, tl.max(stop - start).to(tl.int32), BLOCK):
            at = start + first + lane
            _put(owners, entries, at, query, groups.to(tl.int64) * GROUP, at < stop)


@triton.jit
def count_hits(keys, owners, used, offsets, capacity, last_key, radii, BLOCK: tl.constexpr):
    """Counts each query's rescored keys up to `last_key` or its own of `radii`, in ``offsets[query + 1]``."""
    total = filled_length(capacity, used)
    for block in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, total.dtype) * BLOCK + tl.arange(0, BLOCK)
        last = last_key if radii is None else to_key(tl.load(radii + tl.load(owners + at, at < total, 0)))
        is_hit = (at < total) & (tl.load(keys + at, at < total, 0) <= last)
        tl.atomic_add(offsets + 1 + tl.load(owners + at, is_hit, 0), 1, is_hit, sem="relaxed")


@triton.jit
def prefix_sum(offsets, used, count, BLOCK: tl.constexpr):
    """Turns `count` numbers into their running sum, in one program, and stores the total in ``used[1]``."""
    total = tl.zeros((), tl.int64)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sizes = tl.load(offsets + at, at < count, 0)
        tl.store(offsets + at, total + tl.cumsum(sizes), at < count)
        total += tl.sum(sizes)
    tl.store(used + 1, total)
