"""k-selection: keeping the k least keys of each list, in their original order."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import scatter, sentinel

BINS = tl.constexpr(64)


@triton.jit
def _load_keys(keys, at, stop, TWO_BOUNDS: tl.constexpr):
    """Loads keys, or the better bound of each. Beyond `stop` it returns the sentinel."""
    if TWO_BOUNDS:
        key = (tl.load(keys + at, at < stop, sentinel(tl.int64)) >> 32).to(tl.int32)
    else:
        key = tl.load(keys + at, at < stop, sentinel(keys.dtype.element_ty))
    return key


@triton.jit
def _bisect(key, inside, k, SMALL_K: tl.constexpr):
    """Finds each row's k-th key and how many keys are less, or sooner a threshold that exactly k pass.

    For a `SMALL_K`, stepping from one key to the next takes fewer rounds than halving the range.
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
def _radix_select(keys, length, k, BLOCK: tl.constexpr, TWO_BOUNDS: tl.constexpr):
    """Does the work of `_bisect` for one long list, with a histogram to read it as few times as possible."""
    lane = tl.arange(0, BLOCK)
    low = tl.min(_load_keys(keys, lane, length, TWO_BOUNDS))
    high, below = low, tl.zeros_like(length)
    for start in range(0, length, BLOCK):
        key = _load_keys(keys, start + lane, length, TWO_BOUNDS)
        low = tl.minimum(low, tl.min(key))
        high = tl.maximum(high, tl.max(tl.where(start + lane < length, key, low)))
    UNSIGNED: tl.constexpr = tl.uint64 if low.dtype == tl.int64 else tl.uint32
    while low < high:
        origin = low.to(UNSIGNED, bitcast=True)
        span, shift = high.to(UNSIGNED, bitcast=True) - origin, tl.zeros_like(origin)
        # The last bin takes the keys outside the range.
        while span >> shift >= BINS - 1:
            shift += 1
        counts = tl.zeros((BINS,), tl.int32)
        for start in range(0, length, BLOCK):
            offset = _load_keys(keys, start + lane, length, TWO_BOUNDS).to(UNSIGNED, bitcast=True) - origin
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
    keys, labels, best_keys, best_labels, lists, count, chunks, k, group, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, LONG: tl.constexpr, SMALL_K: tl.constexpr, TWO_BOUNDS: tl.constexpr,
):  # fmt: skip
    """Keeps the k least keys of each list of `count` keys, or of each of its `chunks`, with their labels.

    The default label is a key's position, or with `TWO_BOUNDS` the best row of its group. A program takes one
    chunk, which fits in one `BLOCK` unless it is `LONG`. Without chunks it takes `ROWS` lists of one block.
    """
    lane, top = tl.arange(0, BLOCK)[None, :], program() * ROWS
    if chunks is None:
        row = tl.minimum(tl.arange(0, ROWS)[:, None], tl.minimum(lists - top, ROWS).to(tl.int32) - 1)
        query, first, length = top, 0, count
    else:
        row, query, chunk = 0, top // chunks, top % chunks
        first = chunk * count // chunks
        length = ((chunk + 1) * count // chunks - first).to(tl.int32)
    keys = keys + (query * count + first) + row * length
    if LONG:
        threshold, below = _radix_select(keys, length, k, BLOCK, TWO_BOUNDS)
    else:
        only_block = _load_keys(keys, lane, length, TWO_BOUNDS)
        threshold, below = _bisect(only_block, lane < length, k, SMALL_K)
    less, tied = tl.zeros_like(length), tl.zeros_like(length)
    for start in range(0, length if LONG else 1, BLOCK):
        at = start + lane
        key = _load_keys(keys, at, length, TWO_BOUNDS) if LONG else only_block
        is_less, is_tied = key < threshold, (key == threshold) & (at < length)
        # One prefix sum counts both the lesser and the tied keys, in the two halves of an integer.
        marks = is_less.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        earlier = tl.cumsum(marks, 1) - marks
        ties = tied + (earlier >> 16)
        taken = is_less | (is_tied & (ties < k - below))
        offset = row * k + (less + (earlier & 0xFFFF) + tl.minimum(ties, k - below))
        if labels is not None:
            label = tl.load(labels + (query * count + first) + row * length + at, taken)
        elif TWO_BOUNDS:
            label = (first + at.to(tl.int64)) * group + (key & (group - 1))
        else:
            label = first + at
        scatter(best_keys + top * k, offset, key, taken)
        scatter(best_labels + top * k, offset, label, taken)
        if LONG:
            both = tl.sum(marks)
            less, tied = less + (both & 0xFFFF), tied + (both >> 16)
