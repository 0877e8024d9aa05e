"""Finding the corpus rows that a screen's keys cannot rule out."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program, real
from xpdist._engines.gpu.kernels.keys import no_pair, to_key, to_value
from xpdist._engines.gpu.kernels.repairs import first_of


@triton.jit
def find_limits(
    winners, limits, count, k, radius, zoom, group, parameters,
    REACH: tl.constexpr, PAIRED: tl.constexpr, DESCENDING: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The last key that a query must look at to find all within `radius`, or as good as its `winners`."""
    query = program() * ROWS + tl.arange(0, ROWS)[:, None]
    if winners is None:
        value = tl.broadcast_to(real(radius, REACH.dtype), query.shape)
    else:
        worst = tl.load(winners + query * k, query < count, 0)
        for start in range(0, k, BLOCK):
            at = tl.minimum(start + tl.arange(0, BLOCK)[None, :], k - 1)
            worst = tl.maximum(worst, tl.max(tl.load(winners + query * k + at, query < count, 0), 1)[:, None])
        value = to_value(worst)
    if PAIRED:
        # One step beyond the nearest float32 allows for rounding a limit that is float64.
        if zoom is None:
            limit = REACH.reach(value, parameters).to(tl.float32)
        else:
            # The least number above 0 is more than a subnormal value can have lost to rounding.
            length = (to_value(to_key(tl.abs(value)) + 1) * tl.load(zoom)).to(tl.float32)
            limit = length * length * (1 + 1e-6)
        if DESCENDING:
            key = tl.where(limit > 0, ~(limit.to(tl.int32, bitcast=True) - 1), no_pair(tl.int32))
        else:
            key = tl.where(limit > 0, limit.to(tl.int32, bitcast=True), 0) + 1
        key = tl.where((limit == limit) & (value == value), key | (group - 1), no_pair(tl.int32))
        key = tl.minimum(key, no_pair(tl.int32) - 1)
    else:
        key = to_key(value)
    tl.store(limits + query, key, query < count)


@triton.jit
def _sizes(keys, at, stop, limit, group, PAIRED: tl.constexpr):
    """How many entries each group gives, and its best key. Unless keys are `PAIRED`, an entry is a group."""
    key = tl.load(keys + at, at < stop, no_pair(keys.dtype.element_ty))
    if PAIRED:
        second, key = key.to(tl.int32), (key >> 32).to(tl.int32)
        sizes = tl.where(key <= limit, tl.where(second <= limit, group, 1), 0)
    else:
        sizes = (key <= limit).to(tl.int32)
    return sizes, key


@triton.jit
def count_entries(keys, limits, counts, groups, group, BLOCK: tl.constexpr, PAIRED: tl.constexpr):
    """The entries of each block of each query's keys."""
    query, block = program() // tl.cdiv(groups, BLOCK), program() % tl.cdiv(groups, BLOCK)
    at = block * BLOCK + tl.arange(0, BLOCK)
    sizes, _ = _sizes(keys + query * groups, at, groups, tl.load(limits + query), group, PAIRED)
    tl.store(counts + program(), tl.sum(sizes))


@triton.jit
def list_entries(
    keys, limits, counts, offsets, owners, entries, room, groups, group,
    BLOCK: tl.constexpr, PAIRED: tl.constexpr, LARGEST_GROUP: tl.constexpr,
):  # fmt: skip
    """The entries that `count_entries` counted, in order, for the queries to which `offsets` give room.

    Without offsets and owners, each query has `room` places, and a block that would not fit is left out.
    """
    blocks = tl.cdiv(groups, BLOCK)
    query, block, lane = program() // blocks, program() % blocks, tl.arange(0, BLOCK)
    start = query * room if offsets is None else tl.load(offsets + query)
    stop = start + room if offsets is None else tl.load(offsets + query + 1)
    own = tl.load(counts + program())
    if (own == 0) | (stop == start):
        return
    for first in range(0, block.to(tl.int32), BLOCK):
        start += tl.sum(tl.load(counts + query * blocks + first + lane, first + lane < block, 0))
    if start + own > stop:
        return
    at = block * BLOCK + lane
    sizes, key = _sizes(keys + query * groups, at, groups, tl.load(limits + query), group, PAIRED)
    places = tl.cumsum(sizes) - sizes
    tl.store(entries + start + places, at * group + (key & (group - 1)) if PAIRED else at, sizes == 1)
    if owners is not None:
        tl.store(owners + start + places, query, sizes == 1)
    if PAIRED:
        member, crowded = tl.arange(0, LARGEST_GROUP), first_of(sizes > 1, lane)
        while crowded < BLOCK:
            place = start + tl.sum(tl.where(lane == crowded, places, 0)) + member
            tl.store(entries + place, (block * BLOCK + crowded) * group + member, member < group)
            if owners is not None:
                tl.store(owners + place, query, member < group)
            crowded = first_of((sizes > 1) & (lane > crowded), lane)
