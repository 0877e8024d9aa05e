"""Sorting lists of keys. Equal keys stay in the order in which they came."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import no_pair, places_filled, to_key, to_value


@triton.jit
def _before_in_keys(own, key, at, first, count):
    """How many of `count` keys from `first`, in any order, come before each key."""
    before, own, at = tl.zeros_like(at), own + first, at - first
    for place in tl.range(0, tl.max(count), loop_unroll_factor=8):
        other = tl.load(own + place, place < count, no_pair(key.dtype))
        before += tl.where(place < at, other <= key, other < key).to(tl.int32)
    return before


@triton.jit
def _before_in_runs(own, key, at, first, length, run, ways, probes):
    """The same for `ways` sorted runs. Its own needs no search."""
    before, own_way = (at - first) % run, (at - first) // run
    for turn in range(ways - 1):
        way = turn + (turn >= own_way).to(tl.int32)
        begin = first + tl.minimum(way * run, length - first)
        low, high = begin, begin + tl.minimum(run, length - begin)
        for _ in range(probes):
            middle, searching = low + (high - low >> 1), low < high
            other = tl.load(own + middle, searching, 0)
            earlier = tl.where(way < own_way, other <= key, other < key)
            low = tl.where(searching & earlier, middle + 1, low)
            high = tl.where(searching & ~earlier, middle, high)
        before += low - begin
    return before


@triton.jit
def merge_runs(
    keys, indices, owners, starts, stops, used, out, out_indices, offsets, total, each, run, ways, probes, k,
    BLOCK: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """Merges each `ways` sorted runs of a query's keys. Every key counts those that go before it.

    Keys belong to the queries in `owners`, from their `starts` to their `stops`, or else each query has
    `each`. Runs of one key take no `probes`. The `LAST` pass writes values in place of keys, and may write
    just the first of each query: `k`, or as many as `offsets` give it.
    """
    total = places_filled(total, used)
    for block in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        here = tl.minimum(tl.cast(block, total.dtype) * BLOCK + tl.arange(0, BLOCK), total - 1)
        if owners is None:
            query = here // each
            start, length = query * each, each
        else:
            query = tl.load(owners + here)
            start = tl.load(starts + query)
            length = (tl.load(stops + query) - start).to(tl.int32)
        key, at = tl.load(keys + here), (here - start).to(tl.int32)
        first = at // run // ways * ways * run
        if probes is None:
            place = first + _before_in_keys(keys + start, key, at, first, tl.minimum(length - first, ways))
        else:
            place = first + _before_in_runs(keys + start, key, at, first, length, run, ways, probes)
        if offsets is not None:
            target = tl.load(offsets + query) + place
            wanted = target < tl.load(offsets + query + 1)
        elif k is not None:
            target, wanted = query.to(tl.int64) * k + place, place < k
        else:
            target, wanted = start + place, None
        index = tl.load(indices + here)
        if LAST:
            tl.store(out + target, to_value(key), wanted)
            tl.store(out_indices + target, tl.where(key == no_pair(key.dtype), -1, index), wanted)
        else:
            tl.store(out + target, key, wanted)
            tl.store(out_indices + target, index, wanted)


@triton.jit
def _neighbour(distances, values, indices, at, inside, TOLD_APART: tl.constexpr):
    """Its distance, similarity and index, and the two keys that go before the index."""
    distance, value = tl.load(distances + at, inside, 0), tl.load(values + at, inside, 0)
    index = tl.load(indices + at, inside, 0)
    key = tl.where(index < 0, no_pair(value.dtype), to_key(-value))
    return distance, value, index, key, to_key(tl.where(distance > TOLD_APART, TOLD_APART, distance))


@triton.jit
def order_similarities(
    distances, values, indices, total, k, span, TOLD_APART: tl.constexpr, BLOCK: tl.constexpr
):
    """Lists of k as `ranking.most_similar_first` has them, in place. A program takes `span` places.

    They are all but in order, so swapping neighbours until none is left to swap takes few passes.
    """
    first = program() * span
    count = tl.minimum(total - first, span).to(tl.int32)
    distances, values, indices = distances + first, values + first, indices + first
    calm_passes, parity = tl.zeros_like(count), tl.zeros_like(count)
    while calm_passes < 2:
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
        calm_passes, parity = tl.where(tl.max(swaps) > 0, 0, calm_passes + 1), 1 - parity
