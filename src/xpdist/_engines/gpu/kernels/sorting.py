"""A stable multiway merge sort of per_query query's keys, and the final ordering of similarities."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import filled_length, sentinel, to_key, to_value


@triton.jit
def _rank_in_keys(keys, key, at, first, count):
    """Counts how many of `count` unsorted keys, from `first` on, sort before the `key` at position `at`."""
    rank, keys, at = tl.zeros_like(at), keys + first, at - first
    for position in tl.range(0, tl.max(count), loop_unroll_factor=8):
        other = tl.load(keys + position, position < count, sentinel(key.dtype))
        rank += tl.where(position < at, other <= key, other < key).to(tl.int32)
    return rank


@triton.jit
def _rank_in_runs(keys, key, at, first, length, run, ways, probes):
    """Counts the same for `ways` sorted runs, by a binary search of `probes` steps in all but its own."""
    rank, own_way = (at - first) % run, (at - first) // run
    for turn in range(ways - 1):
        way = turn + (turn >= own_way).to(tl.int32)
        begin = first + tl.minimum(way * run, length - first)
        low, high = begin, begin + tl.minimum(run, length - begin)
        for _ in range(probes):
            middle, searching = low + (high - low >> 1), low < high
            other = tl.load(keys + middle, searching, 0)
            earlier = tl.where(way < own_way, other <= key, other < key)
            low = tl.where(searching & earlier, middle + 1, low)
            high = tl.where(searching & ~earlier, middle, high)
        rank += low - begin
    return rank


@triton.jit
def merge_runs(
    keys, indices, owners, starts, stops, used, out, out_indices, offsets, total, per_query, run, ways,
    probes, k, BLOCK: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """Merges every `ways` sorted runs of a query's keys, by moving each key to its rank among them.

    `owners`, `starts` and `stops` describe ragged lists. Without them, a query has `per_query` keys. The
    `LAST` pass writes values instead of keys, and keeps `k` of them a query, or as many as `offsets` allow.
    """
    total = filled_length(total, used)
    for block in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        here = tl.minimum(tl.cast(block, total.dtype) * BLOCK + tl.arange(0, BLOCK), total - 1)
        if owners is None:
            query = here // per_query
            start, length = query * per_query, per_query
        else:
            query = tl.load(owners + here)
            start = tl.load(starts + query)
            length = (tl.load(stops + query) - start).to(tl.int32)
        key, at = tl.load(keys + here), (here - start).to(tl.int32)
        first = at // run // ways * ways * run
        if probes is None:
            rank = first + _rank_in_keys(keys + start, key, at, first, tl.minimum(length - first, ways))
        else:
            rank = first + _rank_in_runs(keys + start, key, at, first, length, run, ways, probes)
        if offsets is not None:
            target = tl.load(offsets + query) + rank
            wanted = target < tl.load(offsets + query + 1)
        elif k is not None:
            target, wanted = query.to(tl.int64) * k + rank, rank < k
        else:
            target, wanted = start + rank, None
        index = tl.load(indices + here)
        if LAST:
            tl.store(out + target, to_value(key), wanted)
            tl.store(out_indices + target, tl.where(key == sentinel(key.dtype), -1, index), wanted)
        else:
            tl.store(out + target, key, wanted)
            tl.store(out_indices + target, index, wanted)


@triton.jit
def _neighbour(distances, values, indices, at, inside, TOLD_APART: tl.constexpr):
    """Loads a neighbour's distance, similarity and index, and makes the two keys that it is sorted by."""
    distance, value = tl.load(distances + at, inside, 0), tl.load(values + at, inside, 0)
    index = tl.load(indices + at, inside, 0)
    key = tl.where(index < 0, sentinel(value.dtype), to_key(-value))
    return distance, value, index, key, to_key(tl.where(distance > TOLD_APART, TOLD_APART, distance))


@triton.jit
def order_similarities(
    distances, values, indices, total, k, span, TOLD_APART: tl.constexpr, BLOCK: tl.constexpr
):
    """Sorts lists of k neighbours in place, as `ranking.most_similar_first` does, `span` to a program.

    The lists are nearly sorted already, so an odd-even transposition sort ends after a few passes.
    """
    first = program() * span
    count = tl.minimum(total - first, span).to(tl.int32)
    distances, values, indices = distances + first, values + first, indices + first
    idle_passes, parity = tl.zeros_like(count), tl.zeros_like(count)
    while idle_passes < 2:
        swaps = tl.zeros((BLOCK,), tl.int32)
        for start in range(parity, count - 1, 2 * BLOCK):
            at = start + 2 * tl.arange(0, BLOCK)
            inside = (at + 1 < count) & ((at + 1) % k != 0)
            a = _neighbour(distances, values, indices, at, inside, TOLD_APART)
            b = _neighbour(distances, values, indices, at + 1, inside, TOLD_APART)
            swap = tl.where(b[3] != a[3], b[3] < a[3], tl.where(b[4] != a[4], b[4] < a[4], b[2] < a[2]))
            tl.debug_barrier()
            for field in tl.static_range(3):
                target = (distances, values, indices)[field] + at
                tl.store(target, b[field], swap)
                tl.store(target + 1, a[field], swap)
            swaps |= swap.to(tl.int32)
        tl.debug_barrier()
        idle_passes, parity = tl.where(tl.max(swaps) > 0, 0, idle_passes + 1), 1 - parity
