"""The fallback kernels, which run after a tile kernel and give each pair that it flagged its exact value."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import popcount, program
from xpdist._engines.gpu.kernels.epilogues import FLAG_GROUP, is_below_diagonal
from xpdist._engines.gpu.kernels.keys import is_allowed, sentinel, to_key, to_value
from xpdist._engines.gpu.kernels.pairwise import exact, matrix_offset

WORDS_PER_STEP = tl.constexpr(32)
"""A program takes this many words of each row's flags at a time."""


@triton.jit
def _first_bit(words, lane):
    """Finds the first set bit in each row of words. If there is none, it returns the number of bits."""
    positions = tl.where(words != 0, lane * 32 + popcount(~words & (words - 1)), 32 * WORDS_PER_STEP)
    return tl.min(positions, 1)[:, None]


@triton.jit
def recompute_pairs(
    x, y, out, flags, steps, d, params, PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
):  # fmt: skip
    """Recomputes the flagged pairs of a matrix. `ROWS` rows work through their own flags in lockstep."""
    if tl.load(flags.summary) + tl.load(flags.summary + 1) == 0:
        return
    down, across = tl.cdiv(x.size, ROWS), tl.cdiv(flags.words, WORDS_PER_STEP)
    lane = tl.arange(0, WORDS_PER_STEP)[None, :]
    for step in range(tl.program_id(0), steps, tl.num_programs(0)):
        number = tl.cast(step, steps.dtype)
        batch = (number // down // across).to(tl.int64)
        first = (number // down % across).to(tl.int64) * WORDS_PER_STEP
        i = number % down * ROWS + tl.arange(0, ROWS)[:, None]
        written = (i < x.size) & (first + lane < flags.words)
        if UPPER:
            written = written & ~is_below_diagonal(out, i, (first + lane) * 32 | (FLAG_GROUP - 1))
        words = tl.load(flags.bits + (batch * x.size + i) * flags.words + first + lane, written, 0)
        i, column = tl.minimum(i, x.size - 1), _first_bit(words, lane)
        while tl.min(column) < 32 * WORDS_PER_STEP:
            j = first * 32 + column
            wanted = (column < 32 * WORDS_PER_STEP) & (j < y.size)
            if UPPER:
                wanted = wanted & ~is_below_diagonal(out, i + CONDENSED, j)
            value = exact(x, y, batch, i, tl.minimum(j, y.size - 1), d, params, PAIR, VECTOR, WIDTH)
            tl.store(out.data + matrix_offset(out, batch, i, j, CONDENSED, 1), value, wanted)
            words = tl.where(lane == column >> 5, words & (words - 1), words)
            column = _first_bit(words, lane)


@triton.jit
def recompute_keys(
    x, y, keys, allow, count, group, d, params,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Replaces each key that `simt_keys` flagged as minus infinity by the best exact key of its group."""
    groups, first, lane = tl.cdiv(y.size, group), program() * BLOCK, tl.arange(0, BLOCK)
    keys += first
    NONE: tl.constexpr = sentinel(PAIR.dtype)
    key = tl.load(keys + lane, lane < tl.minimum(count - first, BLOCK).to(tl.int32), NONE)
    flagged = to_value(key) == float("-inf")
    current = tl.min(tl.where(flagged, lane, BLOCK))
    while current < BLOCK:
        query, left = (first + current) // groups, (first + current) % groups * group
        batch, i = query // x.size, query % x.size
        last, best = tl.minimum(left + group, y.size) - 1, tl.full((ROWS, 1), NONE, key.dtype)
        for done in range(0, group, ROWS):
            j = tl.minimum(left + done + tl.arange(0, ROWS)[:, None], last)
            found = to_key(exact(x, y, batch, i + tl.zeros_like(j), j, d, params, PAIR, VECTOR, WIDTH))
            if allow.active is not None:
                found = tl.where(is_allowed(allow, batch, i + tl.zeros_like(j), 0, j), found, NONE)
            best = tl.minimum(best, found)
        tl.store(keys + current, tl.min(best))
        current = tl.min(tl.where(flagged & (lane > current), lane, BLOCK))
