"""Selecting the least keys of each list. They stay in the order in which they came."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import no_pair, scatter

BINS = tl.constexpr(64)


@triton.constexpr_function
def _unsigned(dtype):
    return tl.uint64 if dtype.primitive_bitwidth == 64 else tl.uint32


@triton.jit
def _read(keys, at, stop, TWO_BOUNDS: tl.constexpr):
    """Keys, or the first of each two. Beyond `stop` there is no pair."""
    if TWO_BOUNDS:
        key = (tl.load(keys + at, at < stop, no_pair(tl.int64)) >> 32).to(tl.int32)
    else:
        key = tl.load(keys + at, at < stop, no_pair(keys.dtype.element_ty))
    return key


@triton.jit
def _cut_of_block(key, inside, k, SMALL_K: tl.constexpr):
    """For each row its k-th key and how many are less, or sooner a bound that exactly k keys are within.

    For `SMALL_K`, stepping from one key to the next gets there sooner than bisection.
    """
    low = tl.min(key, 1)[:, None]
    high = tl.max(tl.where(inside, key, low), 1)[:, None]
    below = tl.zeros(low.shape, tl.int32)
    while tl.max((low < high).to(tl.int32)) > 0:
        middle = low if SMALL_K else (low >> 1) + (high >> 1) + (low & high & 1)
        found = tl.sum((key <= middle).to(tl.int32), 1)[:, None]
        beyond = tl.min(tl.where(key > middle, key, high), 1)[:, None] if SMALL_K else middle + 1
        low = tl.where(found < k, beyond, tl.where(found == k, middle, low))
        high = tl.where(found < k, high, middle)
        below = tl.where(found < k, found, below)
    return high, below


@triton.jit
def _cut_of_blocks(keys, length, k, BLOCK: tl.constexpr, TWO_BOUNDS: tl.constexpr):
    """The same for one long list. Reading it is the cost, so each pass cuts the range into many `BINS`."""
    lane = tl.arange(0, BLOCK)
    low = tl.min(_read(keys, lane, length, TWO_BOUNDS))
    high, below = low, tl.zeros_like(length)
    for start in range(0, length, BLOCK):
        key = _read(keys, start + lane, length, TWO_BOUNDS)
        low = tl.minimum(low, tl.min(key))
        high = tl.maximum(high, tl.max(tl.where(start + lane < length, key, low)))
    UNSIGNED: tl.constexpr = _unsigned(low.dtype)
    while low < high:
        origin = low.to(UNSIGNED, bitcast=True)
        span, shift = high.to(UNSIGNED, bitcast=True) - origin, tl.zeros_like(origin)
        # The last bin takes the keys outside the range.
        while span >> shift >= BINS - 1:
            shift += 1
        counts = tl.zeros((BINS,), tl.int32)
        for start in range(0, length, BLOCK):
            offset = _read(keys, start + lane, length, TWO_BOUNDS).to(UNSIGNED, bitcast=True) - origin
            counts += tl.histogram(tl.where(offset <= span, offset >> shift, BINS - 1).to(tl.int32), BINS)
        ends = below + tl.cumsum(counts)
        skipped = tl.sum((ends < k).to(tl.int32)).to(UNSIGNED) << shift
        below += tl.sum(tl.where(ends < k, counts, 0))
        last = skipped + tl.minimum((tl.full((), 1, UNSIGNED) << shift) - 1, span - skipped)
        high = (origin + last).to(low.dtype, bitcast=True)
        is_exact = tl.max((ends == k).to(tl.int32)) > 0
        low = tl.where(is_exact, high, (origin + skipped).to(low.dtype, bitcast=True))
    return high, below


@triton.jit
def select(
    keys, labels, best_keys, best_labels, lists, count, chunks, k, group,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LONG: tl.constexpr, SMALL_K: tl.constexpr,
    TWO_BOUNDS: tl.constexpr,
):  # fmt: skip
    """The k least keys of each list of `count`, or of each of its `chunks`, with their labels or places.

    For `TWO_BOUNDS` keys the label is the best row of the group. A program takes one chunk, which
    unless it is `LONG` is one block, or with no chunks `ROWS` lists of one block.
    """
    lane, top = tl.arange(0, BLOCK)[None, :], program() * ROWS
    if chunks is None:
        line = tl.minimum(tl.arange(0, ROWS)[:, None], tl.minimum(lists - top, ROWS).to(tl.int32) - 1)
        query, first, length = top, 0, count
    else:
        line, query, chunk = 0, top // chunks, top % chunks
        first = chunk * count // chunks
        length = ((chunk + 1) * count // chunks - first).to(tl.int32)
    keys = keys + (query * count + first) + line * length
    if LONG:
        cut, below = _cut_of_blocks(keys, length, k, BLOCK, TWO_BOUNDS)
    else:
        head = _read(keys, lane, length, TWO_BOUNDS)
        cut, below = _cut_of_block(head, lane < length, k, SMALL_K)
    less, tied = tl.zeros_like(length), tl.zeros_like(length)
    for start in range(0, length if LONG else 1, BLOCK):
        at = start + lane
        key = _read(keys, at, length, TWO_BOUNDS) if LONG else head
        is_less, is_tied = key < cut, (key == cut) & (at < length)
        # One scan counts both kinds, in the two halves of an integer.
        marks = is_less.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        earlier = tl.cumsum(marks, 1) - marks
        ties = tied + (earlier >> 16)
        taken = is_less | (is_tied & (ties < k - below))
        place = line * k + (less + (earlier & 0xFFFF) + tl.minimum(ties, k - below))
        if labels is not None:
            label = tl.load(labels + (query * count + first) + line * length + at, taken)
        elif TWO_BOUNDS:
            label = (first + at.to(tl.int64)) * group + (key & (group - 1))
        else:
            label = first + at
        scatter(best_keys + top * k, place, key, taken)
        scatter(best_labels + top * k, place, label, taken)
        if LONG:
            both = tl.sum(marks)
            less, tied = less + (both & 0xFFFF), tied + (both >> 16)
