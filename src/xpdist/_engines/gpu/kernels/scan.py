"""Scanning the caller's rows: a program takes a few queries through the corpus rows that they may meet.

A tile has `SHAPE.held` corpus rows down and `SHAPE.spread` queries across, and is reduced at once, so no
value is stored. Each query has a span of rows, which several programs may share as consecutive `parts`.
Where `order` is given, spans and tiles count places in that list of rows. Where the spans name their
`queries`, tiles and the size of x count spans.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.keys import is_allowed
from xpdist._engines.gpu.kernels.loads import ldg
from xpdist._engines.gpu.kernels.pairwise import exact
from xpdist._engines.gpu.kernels.unpacked import unpacked_tile


@triton.jit
def own_queries(x, parts, SHAPE: tl.constexpr):
    """Returns this program's batch, first query, queries and part. The last query pads the last tile."""
    # Consecutive programs share their corpus rows through the cache.
    bands, number = tl.cdiv(x.size, SHAPE.spread), tl.program_id(0)
    top = (number % bands).to(tl.int64) * SHAPE.spread
    i = tl.minimum(top + tl.arange(0, SHAPE.spread)[None, :], x.size - 1)
    return (number // bands // parts).to(tl.int64), top, i, number // bands % parts


@triton.jit
def is_own(x, top, SHAPE: tl.constexpr):
    """Tells the queries of a tile from its padding."""
    return top + tl.arange(0, SHAPE.spread)[None, :] < x.size


@triton.jit
def query_of(spans, i):
    return i if spans.queries is None else ldg(spans.queries + i)


@triton.jit
def span_of(spans, y, i):
    """Returns where the rows of each query's group start and stop. Without groups, that is all rows."""
    start = tl.zeros(i.shape, y.size.dtype)
    stop = start + y.size
    if spans.starts is not None:
        start, stop = ldg(spans.starts + i).to(start.dtype), ldg(spans.stops + i).to(start.dtype)
    return start, stop


@triton.jit
def part_of(start, stop, part, parts, SHAPE: tl.constexpr, ALIGNED: tl.constexpr):
    """Cuts spans into `parts` at multiples of `ALIGNED`, and returns where one of those starts and stops."""
    first = start // ALIGNED * ALIGNED
    size = tl.cdiv(tl.cdiv(tl.maximum(stop - first, 0), parts), SHAPE.held) * SHAPE.held
    return tl.maximum(first + part * size, start), tl.minimum(first + (part + 1) * size, stop)


@triton.jit
def next_tile(start, stop, done, y, ALIGNED: tl.constexpr):
    """Finds the first row from `done` on that some query needs, or else the number of rows."""
    start = tl.maximum(start, done)
    return tl.min(tl.where(start < stop, start // ALIGNED * ALIGNED, y.size))


@triton.jit
def tile_rows(y, order, first, SHAPE: tl.constexpr):
    """Numbers the corpus rows of a tile. The last row pads the last tile."""
    j = tl.minimum(first + tl.arange(0, SHAPE.held)[:, None], y.size - 1)
    return j if order is None else ldg(order + j)


@triton.jit
def counted(allow, batch, i, j, first, start, stop):
    """Tells which pairs of a tile lie in their query's span and pass the filter."""
    at = first + tl.arange(0, j.shape[0])[:, None]
    allowed = (start <= at) & (at < stop)
    if allow.active is not None:
        allowed = allowed & is_allowed(allow, batch, i, 0, j)
    return allowed


@triton.jit
def tile_values(
    x, y, spans, order, batch, top, first, d, chunk, params, SCAN: tl.constexpr, SHAPE: tl.constexpr
):
    """Computes a tile as the unpacked kernel does, or as the pairwise one does if `SHAPE` has a width."""
    if SHAPE.width is None:
        row = first.to(tl.int64)
        value = unpacked_tile(y, x, order, spans.queries, batch, row, top, d, chunk, params, SCAN, SHAPE)
    else:
        pair = tl.arange(0, SHAPE.held * SHAPE.spread)[:, None]
        i = tl.minimum(top + pair % SHAPE.spread, x.size - 1)
        j = tl.minimum(first + pair // SHAPE.spread, y.size - 1)
        if spans.queries is not None:
            i = tl.load(spans.queries + i)
        if order is not None:
            j = tl.load(order + j)
        value = exact(x, y, batch, i, j, d, params, SCAN, SHAPE.vector, SHAPE.width)
        value = tl.reshape(value, (SHAPE.held, SHAPE.spread))
    return value
