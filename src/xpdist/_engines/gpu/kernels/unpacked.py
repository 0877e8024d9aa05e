"""A matrix straight from the rows, for those that would not repay being prepared.

Every thread holds all of a tile's rows of one side, and a few of the other side, which is the longer.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.epilogues import is_below, store_tile
from xpdist._engines.gpu.kernels.pairwise import row_pointers


@triton.jit
def _rows(side, batch, first, lane, d, VECTOR: tl.constexpr):
    """Beyond the last row, that one is repeated."""
    last = side.size - 1 - first.to(side.size.dtype)
    return row_pointers(side, batch, first, d, VECTOR) + tl.minimum(lane, last).to(tl.int64) * d


@triton.jit
def unpacked_matrix(
    x, y, target, d, block, parameters,
    UNPACKED: tl.constexpr, SHAPE: tl.constexpr, UPPER: tl.constexpr, CONDENSED: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    short, long = y if SHAPE.tall else x, x if SHAPE.tall else y
    # Consecutive tiles share the rows of the longer side, through the cache.
    number, down, across = tl.program_id(0), tl.cdiv(short.size, SHAPE.held), tl.cdiv(long.size, SHAPE.spread)
    batch = (number // down // across).to(tl.int64)
    first, start = (
        (number % down).to(tl.int64) * SHAPE.held,
        (number // down % across).to(tl.int64) * SHAPE.spread,
    )
    top, left = start if SHAPE.tall else first, first if SHAPE.tall else start
    if UPPER:
        if is_below(target, top, left + (SHAPE.held if SHAPE.tall else SHAPE.spread) - 1):
            return
    line = tl.arange(0, SHAPE.held)[:, None]
    held = _rows(short, batch, first, line, d, UNPACKED.vector)
    spread = _rows(long, batch, start, tl.arange(0, SHAPE.spread)[None, :], d, UNPACKED.vector)
    a, b = spread if SHAPE.tall else held, held if SHAPE.tall else spread
    value, doubt = UNPACKED.quick(a, b, d, block, parameters)
    if UNPACKED.has_doubt:
        if tl.max(doubt.to(tl.int32)) != 0:
            doubt &= UNPACKED.hazard(a, b, d, block, parameters)
            marks = tl.sum(tl.where(doubt, 1 << line, 0), 0)[None, :]
            for row in range(SHAPE.held):
                if tl.max(marks >> row & 1) != 0:
                    one = _rows(short, batch, first, tl.full((1, 1), row, tl.int32), d, UNPACKED.vector)
                    exact = UNPACKED.exact(
                        spread if SHAPE.tall else one, one if SHAPE.tall else spread, d, block, parameters
                    )
                    value = tl.where((line == row) & (marks >> row & 1 != 0), exact, value)
    store_tile(target, value.T if SHAPE.tall else value, x, y, batch, top, left, CONDENSED, ALIGNED)
