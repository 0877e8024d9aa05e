"""Selecting and sorting keys. Both keep equal keys in the order in which they came."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import no_pair, to_value


@triton.jit
def _read(keys, start, stop, BLOCK: tl.constexpr, PAIRED: tl.constexpr):
    """A block of keys, or of the first of each two. Beyond `stop` there is no pair."""
    at = start + tl.arange(0, BLOCK)
    if PAIRED:
        key = tl.load(
            keys.to(tl.pointer_type(tl.int32)) + 2 * at.to(tl.int64) + 1, at < stop, no_pair(tl.int32)
        )
    else:
        key = tl.load(keys + at, at < stop, no_pair(keys.dtype.element_ty))
    return key


@triton.jit
def select(
    keys, labels, best_keys, best_labels, count, chunks, k, group,
    BLOCK: tl.constexpr, LONG: tl.constexpr, PAIRED: tl.constexpr,
):  # fmt: skip
    """The k least keys of each chunk of each query's `count`, with their labels or else their places.

    For `PAIRED` keys the label is the row that `keep_two` found. A chunk that is not `LONG` is one block.
    """
    query, chunk = program() // chunks, program() % chunks
    first = chunk * count // chunks
    length = ((chunk + 1) * count // chunks - first).to(tl.int32)
    keys += query * count + first
    head = _read(keys, 0, length, BLOCK, PAIRED)
    # Bisection finds the k-th key, or sooner a bound that exactly k keys are within.
    low, high = tl.min(head), tl.max(head)
    if LONG:
        for start in range(BLOCK, length, BLOCK):
            key = _read(keys, start, length, BLOCK, PAIRED)
            low, high = tl.minimum(low, tl.min(key)), tl.maximum(high, tl.max(key))
    below = tl.zeros_like(length)
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        under = (head <= middle).to(tl.int32)
        if LONG:
            for start in range(BLOCK, length, BLOCK):
                under += (_read(keys, start, length, BLOCK, PAIRED) <= middle).to(tl.int32)
        found = tl.sum(under)
        low = tl.where(found < k, middle + 1, tl.where(found == k, middle, low))
        high = tl.where(found < k, high, middle)
        below = tl.where(found < k, found, below)
    less, tied = tl.zeros_like(length), tl.zeros_like(length)
    for start in range(0, length if LONG else 1, BLOCK):
        key = _read(keys, start, length, BLOCK, PAIRED) if LONG else head
        at = start + tl.arange(0, BLOCK)
        is_less, is_tied = key < high, (key == high) & (at < length)
        # One scan counts both kinds, in the two halves of an integer.
        marks = is_less.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        earlier = tl.cumsum(marks) - marks
        ties = tied + (earlier >> 16)
        taken = is_less | (is_tied & (ties < k - below))
        place = program() * k + (less + (earlier & 0xFFFF) + tl.minimum(ties, k - below))
        if labels is not None:
            label = tl.load(labels + query * count + first + at, taken)
        elif PAIRED:
            label = (first + at) * group + (key & (group - 1))
        else:
            label = first + at
        tl.store(best_keys + place, key, taken)
        tl.store(best_labels + place, label, taken)
        if LONG:
            both = tl.sum(marks)
            less, tied = less + (both & 0xFFFF), tied + (both >> 16)


@triton.jit
def merge_runs(
    keys, indices, owners, offsets, out, out_indices, total, each, run, ways, probes, k,
    BLOCK: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """Merges each `ways` sorted runs of a query's keys. Every key finds its place by searching the runs.

    Keys belong to the queries in `owners`, which start at `offsets`, or else each query has `each`.
    The `LAST` pass writes values in place of keys, and unless `k` is None only the first k of each query.
    """
    here = program() * BLOCK + tl.arange(0, BLOCK)
    inside = here < total
    if owners is None:
        query = here // each
        start, length = query * each, tl.where(inside, each, 0)
    else:
        query = tl.load(owners + here, inside, 0)
        start = tl.load(offsets + query)
        length = tl.where(inside, tl.load(offsets + query + 1) - start, 0).to(tl.int32)
    key, at = tl.load(keys + here, inside, 0), (here - start).to(tl.int32)
    first = at // run // ways * ways * run
    place, own = first, keys + start
    for way in range(ways):
        begin = first + tl.minimum(way * run, length - first)
        low, high = begin, begin + tl.minimum(run, length - begin)
        for _ in range(probes):
            middle, searching = low + (high - low >> 1), low < high
            other = tl.load(own + middle, searching & inside, 0)
            before = (other < key) | ((other == key) & (middle < at))
            low = tl.where(searching & before, middle + 1, low)
            high = tl.where(searching & ~before, middle, high)
        place += low - begin
    index = tl.load(indices + here, inside)
    if k is not None:
        start, inside = query * k, inside & (place < k)
    if LAST:
        index, key = tl.where(key == no_pair(key.dtype), -1, index), to_value(key)
    tl.store(out + start + place, key, inside)
    tl.store(out_indices + start + place, index, inside)
