"""The first passes of a search in which each query has its own spans of corpus rows. Both are scans."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels import scan
from xpdist._engines.gpu.kernels.keys import radius_of, scatter, sentinel, to_key
from xpdist._engines.gpu.kernels.simt import best_keys


@triton.jit
def _column_min(tile):
    """One column gives a scalar, which has no layout. Else each thread would get a copy of the whole list."""
    return tl.min(tile) if tile.shape[1] == 1 else tl.min(tile, 0)[None, :]


@triton.jit
def _column_cumsum(tile):
    """Triton 3.6 cannot compile the scan of a single column that has the layout of a pairwise kernel."""
    return tl.cumsum(tl.ravel(tile))[:, None] if tile.shape[1] == 1 else tl.cumsum(tile, 0)


@triton.jit
def _keep_least(kept, labels, key, first_label):
    """Lets the new keys of each column displace greater `kept` ones. Among equals, lower labels stay."""
    down = tl.arange(0, key.shape[0])[:, None]
    worst, best = tl.max(kept, 0)[None, :], _column_min(key)
    while tl.max((best < worst).to(tl.int32)) > 0:
        place = _column_min(tl.where(key == best, down, key.shape[0]))
        last = tl.max(tl.where(kept == worst, labels, -1), 0)[None, :]
        displaced = (labels == last) & (best < worst)
        kept, labels = tl.where(displaced, best, kept), tl.where(displaced, first_label + place, labels)
        key = tl.where(down == place, sentinel(key.dtype), key)
        worst, best = tl.max(kept, 0)[None, :], _column_min(key)
    return kept, labels


@triton.jit
def best_in_spans(
    x, y, allow, spans, parts, keys, groups, keep, d, chunk, params,
    SCAN: tl.constexpr, SHAPE: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Lists the `keep` best groups of `GROUP` rows in each part of a span, in their order, with their keys.

    The list stays in `SLOTS` registers. If a part has too few groups, groups beyond the corpus fill it up.
    """
    KEY: tl.constexpr = keys.dtype.element_ty
    batch, top, i, part = scan.own_queries(x, parts, SHAPE)
    query = scan.query_of(spans, i)
    start, stop = scan.span_of(spans, y, i)
    start, stop = scan.part_of(start, stop, part, parts, SHAPE, GROUP)
    slot = tl.broadcast_to(tl.arange(0, SLOTS)[:, None], (SLOTS, SHAPE.spread))
    # The slots that are not wanted hold a key that none can displace, and keep the greatest labels.
    empty = tl.full((SLOTS, SHAPE.spread), sentinel(KEY), KEY)
    kept, labels = tl.where(slot < keep, empty, -empty), tl.cdiv(y.size, GROUP) + slot
    first = scan.next_tile(start, stop, 0, y, GROUP)
    while first < y.size:
        value = scan.tile_values(x, y, spans, spans.order, batch, top, first, d, chunk, params, SCAN, SHAPE)
        j = scan.tile_rows(y, spans.order, first, SHAPE)
        allowed = scan.counted(allow, batch, query, j, first, start, stop)
        kept, labels = _keep_least(kept, labels, best_keys(value, allowed, GROUP), first // GROUP)
        first = scan.next_tile(start, stop, first + SHAPE.held, y, GROUP)
    at, own = ((batch * x.size + i) * parts + part) * keep, scan.is_own(x, top, SHAPE)
    label = tl.full((1, SHAPE.spread), -1, labels.dtype)
    for place in range(keep):
        label = tl.min(tl.where(labels > label, labels, sentinel(labels.dtype)), 0)[None, :]
        scatter(keys + place, at, tl.min(tl.where(labels == label, kept, empty), 0)[None, :], own)
        scatter(groups + place, at, label.to(tl.int64), own)


@triton.jit
def within_spans(
    x, y, allow, spans, parts, radius, counts, offsets, owners, entries, listing, d, chunk, params,
    SCAN: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """Counts the rows within the radius in each part of a span, or if it is `listing`, writes them in order.

    One compiled kernel does both, so that the rows fill exactly the room that `offsets` leave for them.
    """
    batch, top, i, part = scan.own_queries(x, parts, SHAPE)
    query = scan.query_of(spans, i)
    start, stop = scan.span_of(spans, y, i)
    start, stop = scan.part_of(start, stop, part, parts, SHAPE, 1)
    own, threshold = scan.is_own(x, top, SHAPE), to_key(radius_of(radius, query, SCAN.dtype))
    at = tl.zeros(i.shape, tl.int64)
    if listing != 0:
        at = tl.load(offsets + i * parts + part)
        own = own & (tl.load(offsets + i * parts + part + 1) > at)
    stop = tl.where(own, stop, 0)
    first = scan.next_tile(start, stop, 0, y, 1)
    while first < y.size:
        value = scan.tile_values(x, y, spans, spans.order, batch, top, first, d, chunk, params, SCAN, SHAPE)
        j = scan.tile_rows(y, spans.order, first, SHAPE)
        allowed = scan.counted(allow, batch, query, j, first, start, stop)
        hit = (allowed & (to_key(value) <= threshold)).to(tl.int32)
        if (listing != 0) & (tl.max(hit) > 0):
            places = at + _column_cumsum(hit) - 1
            scatter(entries, places, j.to(tl.int64), hit != 0)
            scatter(owners, places, query, hit != 0)
        at += tl.sum(hit, 0)[None, :]
        first = scan.next_tile(start, stop, first + SHAPE.held, y, 1)
    if listing == 0:
        scatter(counts, i * parts + part, at, own)
