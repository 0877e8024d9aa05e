"""Storing a finished tile: as part of a matrix, or as one key for each group of consecutive corpus rows.

A tile's first row is `top`, its first column is `left`, and its rows are `i`, all counted within the block.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple, popcount
from xpdist._engines.gpu.kernels.keys import is_allowed, sentinel, to_key
from xpdist._engines.gpu.kernels.pairwise import matrix_offset

FLAG_GROUP = tl.constexpr(128)
"""The recompute flags of this many columns of a row are written together, or are all left unwritten."""
MANY_FLAGS = tl.constexpr(8)
"""With this many flags a row in a group, recomputing the tile is cheaper than recomputing the pairs."""


@triton.jit
def is_below_diagonal(out, row, last_column):
    return last_column + out.first_column < row + out.first_row


@triton.jit
def _grouped(tile, GROUP: tl.constexpr):
    """Reshapes a tile so that its last axis runs over the columns of one group."""
    if tile.shape[1] != GROUP:
        tile = tl.reshape(tile, (tile.shape[0], tile.shape[1] // GROUP, GROUP))
    return tile


@triton.jit
def store_flags(flags, flagged, x, batch, i, left):
    bit = 1 << (tl.arange(0, flagged.shape[1])[None, :] & 31)
    words = tl.sum(_grouped(tl.where(flagged, bit, 0), 32), 2)
    word = left // 32 + tl.arange(0, words.shape[1])[None, :]
    inside = (i < x.size) & (word < multiple(flags.words, 4))
    tl.store(flags.bits + (batch * x.size + i) * multiple(flags.words, 4) + word, words, inside)
    tl.store(flags.summary + (popcount(words) >= MANY_FLAGS).to(tl.int32), 1, inside & (words != 0))


@triton.jit
def _narrowed(offset):
    """Narrows an offset to int32, clamping it where no lane of any tile could tell the difference."""
    return tl.minimum(tl.maximum(offset, -1024), 1024).to(tl.int32)


@triton.jit
def store_tile(out, value, x, y, batch, top, left, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr):
    # Only the corner uses `matrix_offset`, which for every row would cost more than computing the values.
    down, across = tl.arange(0, value.shape[0])[:, None], tl.arange(0, value.shape[1])[None, :]
    height, width = x.size - top.to(x.size.dtype), y.size - left.to(y.size.dtype)
    inside = (down < height) & (across < multiple(width, ALIGNED))
    corner = out.data + matrix_offset(out, batch, top, multiple(left, ALIGNED), CONDENSED, ALIGNED)
    if CONDENSED:
        first_row = top + out.first_row
        inside = inside & (down - across < _narrowed(left + out.first_column - first_row))
        stride = (out.width - 2 - first_row).to(out.width.dtype)
        rows = down.to(tl.int64) * stride - down * (down - 1) // 2
    else:
        rows = down.to(tl.int64) * multiple(out.width, ALIGNED)
    tl.store(corner + across + rows, value, inside)


@triton.jit
def allowed_in_tile(allow, x, y, batch, i, first, lane):
    """Tests the filter on queries `i` and rows ``first + lane``. Padding counts as the row it repeats."""
    last = tl.minimum(first, y.size - 1)
    lane = tl.minimum(lane, _narrowed(y.size - 1 - last))
    return is_allowed(allow, batch, tl.minimum(i, x.size - 1), last, lane)


@triton.jit
def _store_keys(keys, key, x, y, batch, i, left, GROUP: tl.constexpr):
    if len(key.shape) == 1:
        key = key[:, None]
    groups, group = tl.cdiv(y.size, GROUP), left // GROUP + tl.arange(0, key.shape[1])[None, :]
    tl.store(keys + (batch * x.size + i) * groups + group, key, (i < x.size) & (group < groups))


@triton.jit
def store_best_keys(keys, value, allow, x, y, batch, i, left, GROUP: tl.constexpr):
    """Stores the key of the least allowed value in each group."""
    if allow.active is not None:
        allowed = allowed_in_tile(allow, x, y, batch, i, left, tl.arange(0, value.shape[1])[None, :])
        key = tl.min(_grouped(tl.where(allowed, to_key(value), sentinel(value.dtype)), GROUP), -1)
    else:
        # The minimum ignores NaN, unless all values are NaN.
        key = to_key(tl.min(_grouped(value, GROUP), -1))
    _store_keys(keys, key, x, y, batch, i, left, GROUP)


@triton.jit
def store_two_bounds(keys, bounds, allow, x, y, batch, i, left, GROUP: tl.constexpr):
    """Stores the two least int32 `bounds` of each group, as the high and the low half of one int64.

    The low bits of a bound are replaced by its position in the group, so a minimum finds both bound and row.
    """
    lane = tl.arange(0, bounds.shape[1])[None, :]
    key = bounds & -GROUP | lane & (GROUP - 1)
    if allow.active is not None:
        key = tl.where(allowed_in_tile(allow, x, y, batch, i, left, lane), key, sentinel(tl.int32))
    key = _grouped(key, GROUP)
    first = tl.min(key, -1)
    # Subtracting one more than the least key wraps that key round to the top, and keeps the others in order.
    shifted = key.to(tl.uint32, bitcast=True) + tl.expand_dims((~first).to(tl.uint32, bitcast=True), -1)
    second = tl.min(shifted, -1) - (~first).to(tl.uint32, bitcast=True)
    _store_keys(keys, first.to(tl.int64) << 32 | second.to(tl.int64), x, y, batch, i, left, GROUP)
