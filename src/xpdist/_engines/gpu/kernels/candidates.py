"""Finding the corpus rows that a screen's keys cannot rule out. Queries run down the rows of each tile."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program, real
from xpdist._engines.gpu.kernels.keys import no_pair, places_filled, scatter, to_key, to_value


@triton.jit
def _worst_of(winners, query, k, BLOCK: tl.constexpr):
    worst = tl.load(winners + query * k)
    for start in range(0, k, BLOCK):
        at = tl.minimum(start + tl.arange(0, BLOCK)[None, :], k - 1)
        worst = tl.maximum(worst, tl.max(tl.load(winners + query * k + at), 1)[:, None])
    return to_value(worst)


@triton.jit
def _last_bound(value, zoom, group, parameters, SURROGATE: tl.constexpr, DESCENDING: tl.constexpr):
    """The last key from `store_two_bounds` that a pair with that value, or a better, can have."""
    # One step beyond the nearest float32 allows for rounding a limit that is float64.
    if zoom is None:
        limit = SURROGATE.reach(value, parameters).to(tl.float32)
    else:
        # The least number above 0 is more than a subnormal value can have lost to rounding.
        length = (to_value(to_key(tl.abs(value)) + 1) * tl.load(zoom)).to(tl.float32)
        limit = length * length * (1 + 1e-6)
    if DESCENDING:
        key = tl.where(limit > 0, ~(limit.to(tl.int32, bitcast=True) - 1), no_pair(tl.int32))
    else:
        key = tl.where(limit > 0, limit.to(tl.int32, bitcast=True), 0) + 1
    key = tl.where((limit == limit) & (value == value), key | (group - 1), no_pair(tl.int32))
    return tl.minimum(key, no_pair(tl.int32) - 1)


@triton.jit
def _limit(
    winners, query, k, radius, zoom, parameters,
    SURROGATE: tl.constexpr, DESCENDING: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The last key that a query must look at to find all within `radius`, or as good as its `winners`.

    Here and below, `GROUP` is None unless the keys are bounds.
    """
    if winners is None:
        value = tl.broadcast_to(real(radius, SURROGATE.dtype), query.shape)
    else:
        value = _worst_of(winners, query, k, BLOCK)
    return (
        to_key(value) if GROUP is None else _last_bound(value, zoom, GROUP, parameters, SURROGATE, DESCENDING)
    )


@triton.jit
def _sizes(keys, at, stop, limit, GROUP: tl.constexpr):
    """How many entries each group gives, and the first. It is the group itself, unless keys are bounds."""
    key = tl.load(keys + at, at < stop, no_pair(keys.dtype.element_ty))
    if GROUP is None:
        sizes, entry = (key <= limit).to(tl.int32), at
    else:
        second, first = key.to(tl.int32), (key >> 32).to(tl.int32)
        sizes = tl.where(first <= limit, tl.where(second <= limit, GROUP, 1), 0)
        entry = at.to(tl.int64) * GROUP + (first & (GROUP - 1))
    return sizes, entry


@triton.jit
def _first_in_row(marked, lane):
    return tl.min(tl.where(marked, lane, lane.shape[1]), 1)[:, None]


@triton.jit
def _put(owners, entries, place, query, entry, wanted):
    scatter(entries, place, entry, wanted)
    scatter(owners, place, query, wanted)


@triton.jit
def _list_block(owners, entries, start, query, first_group, sizes, entry, GROUP: tl.constexpr):
    """Lists what `_sizes` gave, from `start` on."""
    lane, places = tl.arange(0, sizes.shape[1])[None, :], tl.cumsum(sizes, 1) - sizes
    _put(owners, entries, start + places, query, entry, sizes == 1)
    if GROUP is not None:
        member, crowded = tl.arange(0, GROUP)[None, :], _first_in_row(sizes > 1, lane)
        while tl.min(crowded) < sizes.shape[1]:
            place = start + tl.sum(tl.where(lane == crowded, places, 0), 1)[:, None] + member
            row = (first_group + crowded).to(tl.int64) * GROUP + member
            _put(owners, entries, place, query, row, crowded < sizes.shape[1])
            crowded = _first_in_row((sizes > 1) & (lane > crowded), lane)


@triton.jit
def _queries(tile, count, ROWS: tl.constexpr):
    """Those of a tile, with the last in place of any beyond it, and which are its own."""
    query = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(query, count - 1), query < count


@triton.jit
def find_thresholds(
    winners, limits, count, k, radius, zoom, parameters,
    SURROGATE: tl.constexpr, DESCENDING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    query, _ = _queries(program(), count, ROWS)
    limit = _limit(winners, query, k, radius, zoom, parameters, SURROGATE, DESCENDING, GROUP, BLOCK)
    tl.store(limits + query, limit)


@triton.jit
def count_candidates(
    keys, limits, counts, count, groups, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """The entries of each block of each query's keys."""
    blocks = tl.cdiv(groups, BLOCK)
    query, _ = _queries(program() // blocks, count, ROWS)
    block = program() % blocks
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    sizes, _ = _sizes(keys + query * groups, at, groups, tl.load(limits + query), GROUP)
    tl.store(counts + query * blocks + block, tl.sum(sizes, 1)[:, None])


@triton.jit
def list_candidates(
    keys, limits, counts, offsets, owners, entries, count, groups,
    GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The entries that `count_candidates` counted, in order, for the queries to which `offsets` give room."""
    blocks, lane = tl.cdiv(groups, BLOCK), tl.arange(0, BLOCK)[None, :]
    query, own = _queries(program() // blocks, count, ROWS)
    block, start = program() % blocks, tl.load(offsets + query)
    wanted = own & (tl.load(offsets + query + 1) > start) & (tl.load(counts + query * blocks + block) > 0)
    if tl.max(wanted.to(tl.int32)) == 0:
        return
    for first in range(0, block.to(tl.int32), BLOCK):
        start += tl.sum(tl.load(counts + query * blocks + first + lane, first + lane < block, 0), 1)[:, None]
    sizes, entry = _sizes(keys + query * groups, block * BLOCK + lane, groups, tl.load(limits + query), GROUP)
    _list_block(owners, entries, start, query, block * BLOCK, tl.where(wanted, sizes, 0), entry, GROUP)


@triton.jit
def append_candidates(
    keys, winners, used, starts, stops, owners, entries, count, groups, k, radius, most, room, zoom,
    parameters, SURROGATE: tl.constexpr, DESCENDING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """All three steps without the host: each query claims its places by adding to `used`.

    That ends beyond `room` if they do not fit, or if one query has over `most`. Where a list lies depends on
    timing, but what it holds does not. Lists are filled up to k with a row that does not exist.
    """
    query, own = _queries(program(), count, ROWS)
    lane, keys = tl.arange(0, BLOCK)[None, :], keys + query * groups
    limit = _limit(winners, query, k, radius, zoom, parameters, SURROGATE, DESCENDING, GROUP, BLOCK)
    found = tl.zeros((ROWS, 1), tl.int64)
    for first in range(0, groups, BLOCK):
        found += tl.sum(_sizes(keys, first + lane, groups, limit, GROUP)[0], 1)[:, None]
    length = tl.where(own, tl.where(found > most, room + 1, tl.maximum(found, k)), 0)
    claimed = tl.atomic_add(used, tl.sum(length), sem="relaxed")
    if claimed + tl.sum(length) > room:
        return
    stop = claimed + (length if ROWS == 1 else tl.cumsum(tl.ravel(length))[:, None])
    start = stop - length
    tl.store(starts + query, start, own)
    tl.store(stops + query, stop, own)
    for first in range(0, groups, BLOCK):
        sizes, entry = _sizes(keys, first + lane, groups, limit, GROUP)
        sizes = tl.where(own, sizes, 0)
        _list_block(owners, entries, start, query, first, sizes, entry, GROUP)
        start += tl.sum(sizes, 1)[:, None]
    if winners is not None:
        for first in range(0, tl.max(stop - start).to(tl.int32), BLOCK):
            place = start + first + lane
            _put(owners, entries, place, query, groups.to(tl.int64) * GROUP, place < stop)


@triton.jit
def count_hits(keys, owners, used, offsets, room, last_key, BLOCK: tl.constexpr):
    """Adds to the offset after each query's how many of its claimed keys are up to `last_key`."""
    total = places_filled(room, used)
    for block in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, total.dtype) * BLOCK + tl.arange(0, BLOCK)
        is_hit = (at < total) & (tl.load(keys + at, at < total, 0) <= last_key)
        tl.atomic_add(offsets + 1 + tl.load(owners + at, is_hit, 0), 1, is_hit, sem="relaxed")


@triton.jit
def prefix_sum(offsets, used, count, BLOCK: tl.constexpr):
    """One program turns `count` numbers into their running sum, and puts the total after `used`."""
    total = tl.zeros((), tl.int64)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sizes = tl.load(offsets + at, at < count, 0)
        tl.store(offsets + at, total + tl.cumsum(sizes), at < count)
        total += tl.sum(sizes)
    tl.store(used + 1, total)
