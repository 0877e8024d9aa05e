"""What follows a tile kernel: recomputing its doubtful pairs."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import count_bits, program
from xpdist._engines.gpu.kernels.epilogues import FLAG_GROUP, is_below
from xpdist._engines.gpu.kernels.keys import is_allowed, no_pair, to_key, to_value
from xpdist._engines.gpu.kernels.pairwise import exact, matrix_offset

WORDS_PER_STEP = tl.constexpr(32)
"""How many words of one row's doubts a program repairs at a time."""


@triton.jit
def first_of(marked, lane):
    """The first marked lane, or the number of lanes if there is none."""
    return tl.min(tl.where(marked, lane, lane.shape[0]))


@triton.jit
def _first_bit(words, lane):
    """The place of each row's first set bit, or the number of bits if there is none."""
    return tl.min(tl.where(words != 0, lane * 32 + count_bits(~words & (words - 1)), 32 * WORDS_PER_STEP), 1)[
        :, None
    ]


@triton.jit
def recompute_pairs(
    x, y, target, doubts, stretches, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    UPPER: tl.constexpr, CONDENSED: tl.constexpr,
):  # fmt: skip
    """Gives each doubtful pair its exact value. Each of `ROWS` rows works through its own, in step."""
    if tl.load(doubts.summary) + tl.load(doubts.summary + 1) == 0:
        return
    down, across, lane = (
        tl.cdiv(x.size, ROWS),
        tl.cdiv(doubts.words, WORDS_PER_STEP),
        tl.arange(0, WORDS_PER_STEP)[None, :],
    )
    for each in range(tl.program_id(0), stretches, tl.num_programs(0)):
        number = tl.cast(each, stretches.dtype)
        batch, first = (
            (number // down // across).to(tl.int64),
            (number // down % across).to(tl.int64) * WORDS_PER_STEP,
        )
        i = number % down * ROWS + tl.arange(0, ROWS)[:, None]
        noted = (i < x.size) & (first + lane < doubts.words)
        if UPPER:
            noted = noted & ~is_below(target, i, (first + lane) * 32 | (FLAG_GROUP - 1))
        words = tl.load(doubts.bits + (batch * x.size + i) * doubts.words + first + lane, noted, 0)
        i, column = tl.minimum(i, x.size - 1), _first_bit(words, lane)
        while tl.min(column) < 32 * WORDS_PER_STEP:
            j = first * 32 + column
            wanted = (column < 32 * WORDS_PER_STEP) & (j < y.size)
            if UPPER:
                wanted = wanted & ~is_below(target, i + CONDENSED, j)
            value = exact(x, y, batch, i, tl.minimum(j, y.size - 1), d, parameters, PAIR, VECTOR, WIDTH)
            tl.store(target.data + matrix_offset(target, batch, i, j, CONDENSED, 1), value, wanted)
            words = tl.where(lane == column >> 5, words & (words - 1), words)
            column = _first_bit(words, lane)


@triton.jit
def recompute_keys(
    x, y, keys, allow, count, group, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Replaces each key that `simt_keys` left in doubt by the exact best of its group."""
    groups, first, lane = tl.cdiv(y.size, group), program() * BLOCK, tl.arange(0, BLOCK)
    keys += first
    NONE: tl.constexpr = no_pair(PAIR.dtype)
    key = tl.load(keys + lane, lane < tl.minimum(count - first, BLOCK).to(tl.int32), NONE)
    marked = to_value(key) == float("-inf")
    doubtful = first_of(marked, lane)
    while doubtful < BLOCK:
        query, left = (first + doubtful) // groups, (first + doubtful) % groups * group
        batch, i = query // x.size, query % x.size
        last = tl.minimum(left + group, y.size) - 1
        best = tl.full((ROWS, 1), NONE, key.dtype)
        for done in range(0, group, ROWS):
            j = tl.minimum(left + done + tl.arange(0, ROWS)[:, None], last)
            found = to_key(exact(x, y, batch, i + tl.zeros_like(j), j, d, parameters, PAIR, VECTOR, WIDTH))
            if allow.active is not None:
                found = tl.where(is_allowed(allow, batch, i + tl.zeros_like(j), 0, j), found, NONE)
            best = tl.minimum(best, found)
        tl.store(keys + doubtful, tl.min(best))
        doubtful = first_of(marked & (lane > doubtful), lane)
