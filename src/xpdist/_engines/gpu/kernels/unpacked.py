"""The unpacked kernel, which computes a matrix from the caller's rows when packing panels would not pay.

Every thread holds all of a tile's rows of the shorter operand, and a few rows of the longer one.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.epilogues import is_below_diagonal, store_tile
from xpdist._engines.gpu.kernels.loads import ldg
from xpdist._engines.gpu.kernels.pairwise import row_pointers


@triton.jit
def _clamped_rows(rows, order, batch, first, lane, d, VECTOR: tl.constexpr):
    """Points at the rows ``first + lane``, or at those in these places of `order`."""
    last = rows.size - 1 - first.to(rows.size.dtype)
    if order is None:
        pointers = row_pointers(rows, batch, first, d, VECTOR) + tl.minimum(lane, last).to(tl.int64) * d
    else:
        pointers = row_pointers(rows, batch, ldg(order + first + tl.minimum(lane, last)), d, VECTOR)
    return pointers


@triton.jit
def unpacked_tile(
    short, long, order, long_order, batch, first, start, d, chunk, params,
    UNPACKED: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """Computes the held rows from `first` on against the spread rows from `start` on, flagged pairs too."""
    down, across = tl.arange(0, SHAPE.held)[:, None], tl.arange(0, SHAPE.spread)[None, :]
    held = _clamped_rows(short, order, batch, first, down, d, UNPACKED.vector)
    spread = _clamped_rows(long, long_order, batch, start, across, d, UNPACKED.vector)
    a, b = spread if SHAPE.tall else held, held if SHAPE.tall else spread
    value, flagged = UNPACKED.fast_path(a, b, d, chunk, params)
    if UNPACKED.has_flags and tl.max(flagged.to(tl.int32)) != 0:
        flagged &= UNPACKED.overflow_guard(a, b, d, chunk, params)
        bits = tl.sum(tl.where(flagged, 1 << down, 0), 0)[None, :]
        for row in range(SHAPE.held):
            if tl.max(bits >> row & 1) != 0:
                one = _clamped_rows(
                    short, order, batch, first, tl.full((1, 1), row, tl.int32), d, UNPACKED.vector
                )
                u, v = spread if SHAPE.tall else one, one if SHAPE.tall else spread
                exact = UNPACKED.definition(u, v, d, chunk, params)
                value = tl.where((down == row) & (bits >> row & 1 != 0), exact, value)
    return value


@triton.jit
def unpacked_matrix(
    x, y, out, d, chunk, params, UNPACKED: tl.constexpr, SHAPE: tl.constexpr,
    UPPER: tl.constexpr, CONDENSED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Computes a tile of a matrix."""
    short, long = y if SHAPE.tall else x, x if SHAPE.tall else y
    # Consecutive tiles share their rows of the longer operand through the cache.
    number, bands, spans = tl.program_id(0), tl.cdiv(short.size, SHAPE.held), tl.cdiv(long.size, SHAPE.spread)
    batch, first = (number // bands // spans).to(tl.int64), (number % bands).to(tl.int64) * SHAPE.held
    start = (number // bands % spans).to(tl.int64) * SHAPE.spread
    top, left = start if SHAPE.tall else first, first if SHAPE.tall else start
    if UPPER and is_below_diagonal(out, top, left + (SHAPE.held if SHAPE.tall else SHAPE.spread) - 1):
        return
    value = unpacked_tile(short, long, None, None, batch, first, start, d, chunk, params, UNPACKED, SHAPE)
    store_tile(out, value.T if SHAPE.tall else value, x, y, batch, top, left, CONDENSED, ALIGNED)
