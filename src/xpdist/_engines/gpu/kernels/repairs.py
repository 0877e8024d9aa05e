"""What follows a tile kernel: recomputing its doubtful pairs, and mirroring a triangle."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import program
from xpdist._engines.gpu.kernels.keys import is_allowed, no_pair, to_key, to_value
from xpdist._engines.gpu.kernels.pairs import exact, matrix_offset
from xpdist._engines.gpu.kernels.sinks import DOUBT_GROUP, is_below

STRETCH = tl.constexpr(32)
"""How many groups of one row a program repairs at a time."""


@triton.jit
def first_of(marked, lane):
    """The first marked lane, or the number of lanes if there is none."""
    return tl.min(tl.where(marked, lane, lane.shape[0]))


@triton.jit
def repair_matrix(
    x, y, target, doubts, stretches, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    UPPER: tl.constexpr, CONDENSED: tl.constexpr,
):  # fmt: skip
    """Gives each NaN in a group with doubts its exact value."""
    if tl.load(doubts.signs) + tl.load(doubts.signs + 1) == 0:
        return
    groups, near, lane = tl.cdiv(y.size, DOUBT_GROUP), tl.arange(0, STRETCH), tl.arange(0, DOUBT_GROUP)
    across = tl.cdiv(groups, STRETCH)
    for number in range(tl.program_id(0), stretches, tl.num_programs(0)):
        place = tl.cast(number, tl.int64)
        batch, i, first = place // x.size // across, place % x.size, place // x.size % across * STRETCH
        counted = first + near < groups
        if UPPER:
            counted = counted & ~is_below(target, i, (first + near + 1) * DOUBT_GROUP - 1)
        flagged = tl.load(doubts.counts + (batch * groups + first + near) * x.size + i, counted, 0) != 0
        out = target.data + matrix_offset(target, batch, i, 0, CONDENSED, 1)
        group = first_of(flagged, near)
        while group < STRETCH:
            left = (first + group) * DOUBT_GROUP
            stored = left + lane < y.size
            if UPPER:
                stored = stored & ~is_below(target, i + CONDENSED, left + lane)
            seen = tl.load(out + left + lane, stored, 0)
            marked = (seen != seen).to(tl.int32)
            rank, count = tl.cumsum(marked) * marked, tl.sum(marked)
            for done in range(0, count, ROWS):
                turn = done + 1 + tl.arange(0, ROWS)[:, None]
                j = left + tl.sum(tl.where(rank[None, :] == turn, lane[None, :], 0), 1)[:, None]
                value = exact(x, y, batch, i + tl.zeros_like(j), j, d, parameters, PAIR, VECTOR, WIDTH)
                tl.store(out + j, value, turn <= count)
            group = first_of(flagged & (near > group), near)


@triton.jit
def settle_keys(
    x, y, keys, allow, group, d, parameters,
    PAIR: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Replaces each key that `fold_keys` left in doubt by the exact best of its group."""
    groups, lane = tl.cdiv(y.size, group), tl.arange(0, BLOCK)
    query, first = program() // tl.cdiv(groups, BLOCK), program() % tl.cdiv(groups, BLOCK) * BLOCK
    batch, i = query // x.size, query % x.size
    keys = keys + query * groups + first
    NONE: tl.constexpr = no_pair(PAIR.dtype)
    key = tl.load(keys + lane, first + lane < groups, NONE)
    marked = to_value(key) == float("-inf")
    doubtful = first_of(marked, lane)
    while doubtful < BLOCK:
        left = (first + doubtful) * group
        last = tl.minimum(left + group, y.size) - 1
        best = tl.full((ROWS, 1), NONE, key.dtype)
        for done in range(0, group, ROWS):
            j = tl.minimum(left + done + tl.arange(0, ROWS)[:, None], last)
            found = to_key(exact(x, y, batch, i + tl.zeros_like(j), j, d, parameters, PAIR, VECTOR, WIDTH))
            if allow.active is not None:
                found = tl.where(is_allowed(allow, batch, i + tl.zeros_like(j), j), found, NONE)
            best = tl.minimum(best, found)
        tl.store(keys + doubtful, tl.min(best))
        doubtful = first_of(marked & (lane > doubtful), lane)


@triton.jit
def mirror(out, n, SIDE: tl.constexpr):
    """Copies the upper triangle of each matrix over the lower."""
    tiles = tl.cdiv(n, SIDE)
    batch, top, left = (
        program() // tiles // tiles,
        program() // tiles % tiles * SIDE,
        program() % tiles * SIDE,
    )
    if top <= left:
        out += batch * n * n
        down, across = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
        upper = tl.load(
            out + (top + down) * n + left + across, (top + down < left + across) & (left + across < n)
        )
        tl.store(
            out + (left + down) * n + top + across, upper.T, (top + across < left + down) & (left + down < n)
        )
