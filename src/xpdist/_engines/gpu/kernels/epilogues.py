"""What becomes of a tile of values: a part of a matrix, or the best keys of each group of corpus rows.

Tiles have their rows `i` as a column and their columns `j` as a row, both counted within the block.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import count_bits, multiple
from xpdist._engines.gpu.kernels.keys import is_allowed, no_pair, to_key
from xpdist._engines.gpu.kernels.pairwise import matrix_offset

FLAG_GROUP = tl.constexpr(128)
"""The columns of a row whose doubts are written, or left unwritten, together."""
MANY_DOUBTS = tl.constexpr(8)
"""From this many doubtful pairs in each row of a group, folding the whole tile costs less than repairs."""


@triton.jit
def is_below(target, row, last_column):
    """Whether the pairs from `row` down and up to `last_column` all lie below the diagonal."""
    return last_column + target.first_column < row + target.first_row


@triton.jit
def _grouped(tile, GROUP: tl.constexpr):
    """The tile with its columns in groups, along the last axis. One group needs no further axis."""
    if tile.shape[1] != GROUP:
        tile = tl.reshape(tile, (tile.shape[0], tile.shape[1] // GROUP, GROUP))
    return tile


@triton.jit
def _by_group(reduced):
    """What remains of `_grouped` without its last axis, as (rows, groups)."""
    if len(reduced.shape) == 1:
        reduced = reduced[:, None]
    return reduced


@triton.jit
def note_doubts(doubts, doubt, x, batch, i, left):
    """Stores a bit for each doubtful pair of a tile whose first column is `left`."""
    bit = 1 << (tl.arange(0, doubt.shape[1])[None, :] & 31)
    words = tl.sum(_grouped(tl.where(doubt, bit, 0), 32), 2)
    word = left // 32 + tl.arange(0, words.shape[1])[None, :]
    inside = (i < x.size) & (word < multiple(doubts.words, 4))
    tl.store(doubts.bits + (batch * x.size + i) * multiple(doubts.words, 4) + word, words, inside)
    tl.store(doubts.summary + (count_bits(words) >= MANY_DOUBTS).to(tl.int32), 1, inside & (words != 0))


@triton.jit
def _at_most(count, MOST: tl.constexpr):
    """A count as int32, cut off where a tile's own lanes could not tell the difference."""
    return tl.minimum(tl.maximum(count, -MOST), MOST).to(tl.int32)


@triton.jit
def store_tile(target, value, x, y, batch, top, left, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr):
    """Only the corner's place takes 64-bit arithmetic, which for every row would cost more than the fold."""
    down, across = tl.arange(0, value.shape[0])[:, None], tl.arange(0, value.shape[1])[None, :]
    height, width = x.size - top.to(x.size.dtype), y.size - left.to(y.size.dtype)
    inside = (down < height) & (across < multiple(width, ALIGNED))
    corner = target.data + matrix_offset(target, batch, top, multiple(left, ALIGNED), CONDENSED, ALIGNED)
    if CONDENSED:
        first_row = top + target.first_row
        inside = inside & (down - across < _at_most(left + target.first_column - first_row, 1024))
        stride = (target.width - 2 - first_row).to(target.width.dtype)
        rows = down.to(tl.int64) * stride - down * (down - 1) // 2
    else:
        rows = down.to(tl.int64) * multiple(target.width, ALIGNED)
    tl.store(corner + across + rows, value, inside)


@triton.jit
def allowed_in_tile(allow, x, y, batch, i, first, lane):
    """For queries `i` and corpus rows ``first + lane``. Padding is treated as the rows that it repeats."""
    last = tl.minimum(first, y.size - 1)
    lane = tl.minimum(lane, _at_most(y.size - 1 - last, 1024))
    return is_allowed(allow, batch, tl.minimum(i, x.size - 1), last, lane)


@triton.jit
def _store_keys(keys, key, x, y, batch, i, left, GROUP: tl.constexpr):
    key, groups = _by_group(key), tl.cdiv(y.size, GROUP)
    group = left // GROUP + tl.arange(0, key.shape[1])[None, :]
    tl.store(keys + (batch * x.size + i) * groups + group, key, (i < x.size) & (group < groups))


@triton.jit
def keep_best(keys, value, allow, x, y, batch, i, left, GROUP: tl.constexpr):
    """Stores the key of the least allowed value in each group."""
    if allow.active is not None:
        allowed = allowed_in_tile(allow, x, y, batch, i, left, tl.arange(0, value.shape[1])[None, :])
        key = tl.min(_grouped(tl.where(allowed, to_key(value), no_pair(value.dtype)), GROUP), -1)
    else:
        # The minimum passes over NaN, unless there is nothing else.
        key = to_key(tl.min(_grouped(value, GROUP), -1))
    _store_keys(keys, key, x, y, batch, i, left, GROUP)


@triton.jit
def store_two_bounds(keys, bits, allow, x, y, batch, i, left, GROUP: tl.constexpr):
    """Stores the two least of `bits` in each group, as the high and low halves of one integer.

    The low bits of each are replaced by its place in the group, so one minimum finds both value and row.
    """
    lane = tl.arange(0, bits.shape[1])[None, :]
    key = bits & -GROUP | lane & (GROUP - 1)
    if allow.active is not None:
        key = tl.where(allowed_in_tile(allow, x, y, batch, i, left, lane), key, no_pair(tl.int32))
    key = _grouped(key, GROUP)
    first = tl.min(key, -1)
    # Subtracting one more than the least wraps that one round to the top, and keeps the others in order.
    beyond = key.to(tl.uint32, bitcast=True) + tl.expand_dims((~first).to(tl.uint32, bitcast=True), -1)
    second = tl.min(beyond, -1) - (~first).to(tl.uint32, bitcast=True)
    _store_keys(keys, first.to(tl.int64) << 32 | second.to(tl.int64), x, y, batch, i, left, GROUP)
