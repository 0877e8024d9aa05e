"""Reducing each query's scores in a scan. Every sum has one owner and a fixed order, so results repeat.

Results go to the fields of a `Partial`, which also tell what to compute. They have the shape (queries of
all batches, columns, parts). With `LEAST`, the peak is the least score.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels import scan
from xpdist._engines.gpu.kernels.common import exp, program, running_max
from xpdist._engines.gpu.kernels.keys import scatter
from xpdist._engines.gpu.kernels.loads import ldg

PEAK_LAG = tl.constexpr(4.0)
"""A peak moves only for a score that passes it by this much. The sums then shrink by more than the rounding
of their rescaling adds up, even if the scores rise all the way."""


@triton.jit
def _shift(peak):
    return tl.where(tl.abs(peak) < float("inf"), peak, 0)


@triton.jit
def _added(total, lost, term):
    """Adds as Kahan did, by carrying what each addition `lost` into the next."""
    term += lost
    result = total + term
    return result, tl.where(tl.abs(result) < float("inf"), term - (result - total), 0)


@triton.jit
def _place_of(row, order, low, high):
    """Finds the first place from `low` to `high` that holds `row` or a later one. Those rows ascend."""
    low, high = low + tl.zeros_like(row), high + tl.zeros_like(row)
    while tl.max(high - low) > 0:
        middle, searching = low + (high - low >> 1), low < high
        earlier = tl.load(order + middle, searching, 0) < row
        low, high = tl.where(searching & earlier, middle + 1, low), tl.where(earlier, high, middle)
    return low


@triton.jit
def _within_label(start, stop, spans, terms, label):
    """Cuts the spans down to the places of one label's rows."""
    low, high = tl.load(terms.edges + label).to(start.dtype), tl.load(terms.edges + label + 1).to(start.dtype)
    if terms.order is not None and spans.starts is not None:
        start, stop = _place_of(start, terms.order, low, high), _place_of(stop, terms.order, low, high)
    return tl.maximum(start, low), tl.minimum(stop, high)


@triton.jit
def aggregate_scores(
    x, y, allow, spans, parts, stored, terms, out, copies, d, chunk, params,
    SCAN: tl.constexpr, SHAPE: tl.constexpr, SCORE: tl.constexpr, COLUMNS: tl.constexpr, LEAST: tl.constexpr,
):  # fmt: skip
    """Reduces one part of some queries' spans. It computes their values, unless those are `stored`.

    The part has `copies` programs: one for each label, or for every `COLUMNS` columns of the vectors.
    """
    batch, top, i, part = scan.own_queries(x, parts, SHAPE)
    batch, copy = batch // copies, batch % copies
    start, stop = scan.span_of(spans, y, i)
    if terms.edges is not None:
        start, stop = _within_label(start, stop, spans, terms, copy)
    start, stop = scan.part_of(start, stop, part, parts, SHAPE, 1)
    query, column = batch * x.size + i, copy * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    sums, weights = tl.zeros((COLUMNS, SHAPE.spread), SCORE.dtype), tl.zeros(i.shape, SCORE.dtype)
    lost_sums, lost_weights, peak = sums, weights, weights - float("inf")
    first = scan.next_tile(start, stop, 0, y, 1)
    while first < y.size:
        j = scan.tile_rows(y, terms.order, first, SHAPE)
        if stored is None:
            value = scan.tile_values(
                x, y, spans, terms.order, batch, top, first, d, chunk, params, SCAN, SHAPE
            )
        else:
            value = tl.load(stored + query * y.size + j)
        score = SCORE.kernel(value, terms.scalars)
        allowed = scan.counted(allow, batch, i, j, first, start, stop)
        if terms.bias is not None:
            score += ldg(terms.bias + batch * terms.bias_batch_stride + j)
        if out.peaks is None:
            term = tl.where(allowed, score, 0)
            weight = allowed.to(SCORE.dtype)
        elif out.weights is None:
            peak = running_max(peak.T, (score * -1 if LEAST else score).T, allowed.T).T
        else:
            score = tl.where(allowed, score, float("-inf"))
            highest = tl.max(score, 0)[None, :]
            moves = highest > peak + PEAK_LAG
            scale = tl.where(moves, exp(peak - _shift(highest)), 1)
            peak, weights, lost_weights = (
                tl.where(moves, highest, peak),
                weights * scale,
                lost_weights * scale,
            )
            sums, lost_sums = sums * scale, lost_sums * scale
            term = exp(score - _shift(peak))
            weight = term
        if out.weights is not None:
            weights, lost_weights = _added(weights, lost_weights, tl.sum(weight, 0)[None, :])
        if terms.vectors is not None:
            row = terms.vectors + (batch * terms.vector_batch_stride + j) * terms.columns
            vectors = ldg(row[:, :, None] + tl.minimum(column, terms.columns - 1)[None, :, :])
            products = tl.where(allowed[:, None, :], term[:, None, :] * vectors, 0)
            sums, lost_sums = _added(sums, lost_sums, tl.sum(products, 0))
        elif out.sums is not None:
            sums, lost_sums = _added(sums, lost_sums, tl.sum(term, 0)[None, :])
        first = scan.next_tile(start, stop, first + SHAPE.held, y, 1)
    own = scan.is_own(x, top, SHAPE)
    at = (query * terms.columns + column) * parts + part
    if out.sums is not None:
        scatter(out.sums, at, sums, own & (column < terms.columns))
    if terms.vectors is not None:
        at, own = query * parts + part, own & (copy + tl.zeros_like(i) == 0)
    if out.weights is not None:
        scatter(out.weights, at, weights, own)
    if out.peaks is not None:
        scatter(out.peaks, at, peak * -1 if LEAST else peak, own)


@triton.jit
def join_parts(
    found, out, count, shared, parts, LEAST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Joins the parts of `count` results, of which every `shared` have one weight and peak."""
    item, part = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, is_first = (item < count) & (part < parts), (item < count) & (item % shared == 0)
    at, scale = item // shared * parts + part, 1
    if out.peaks is not None:
        peaks = tl.load(found.peaks + at, inside, float("-inf"))
        lowest = tl.full((ROWS, 1), float("-inf"), peaks.dtype)
        peak = running_max(lowest, peaks * -1 if LEAST else peaks, inside)
        tl.store(out.peaks + item // shared, peak * -1 if LEAST else peak, is_first)
        scale = exp(peaks - _shift(peak))
    if out.weights is not None:
        weights = tl.load(found.weights + at, inside, 0) * scale
        tl.store(out.weights + item // shared, tl.sum(weights, 1)[:, None], is_first)
    if out.sums is not None:
        sums = tl.load(found.sums + item * parts + part, inside, 0) * scale
        tl.store(out.sums + item, tl.sum(sums, 1)[:, None], item < count)
