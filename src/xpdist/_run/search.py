"""The two searches and their arguments: what `knn`, `within` and `Index` share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from xpdist._base.arrays import ITEM_BYTES, Array, namespace, to_library
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._base.options import flag
from xpdist._base.spans import length
from xpdist._engines.reductions import ranking
from xpdist._engines.reductions.base import bands, stacked
from xpdist._engines.reductions.listed import values_at
from xpdist._engines.reductions.threshold import Inside, Threshold
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._run.batches import as_batches, from_batches
from xpdist._run.call import Request
from xpdist._run.choosing import choose_pairs
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import NO_FILTERS, Filters, filled
from xpdist._run.limits import Bound, asks_similarity, checked_k, read_bound
from xpdist._run.results import Matches, Neighbours
from xpdist._run.selection import EVERY_ROW, Selection


@cache
def search_request(name: str, similarity: bool, farthest: bool = False) -> Request:
    return Request(name, similarity=similarity, search=True, farthest=farthest)


def knn_request(similarity: Any, farthest: Any, radius: Any, min_similarity: Any) -> Request:
    similarity, farthest = flag("similarity", similarity), flag("farthest", farthest)
    if radius is None and min_similarity is None:
        return search_request("knn", similarity, farthest)
    if farthest:
        raise ValueError(
            "farthest=True takes no radius or min_similarity, which keep only near rows; drop one"
        )
    if not asks_similarity(radius, min_similarity) and similarity:
        raise ValueError(f"radius={radius!r} bounds distances; with similarity=True, use min_similarity=")
    return search_request("knn", min_similarity is not None, False)


class Search:
    """Queries, or if they are None the corpus itself, against a corpus."""

    def __init__(self, driver: Driver, operands: Operands, filters: Filters = NO_FILTERS) -> None:
        self.driver, self.call, self.operands, self.m = driver, driver.call, operands, driver.extent.m
        self._filters = filters

    def _choose(self, *, may_wait: bool) -> None:
        if self.operands.queries is None or self._filters.is_active:
            self.driver, self.operands = choose_pairs(
                self.driver, self.operands, self._filters, may_wait=may_wait
            )

    def top_k(self, k: Any, pad: Any) -> tuple[int, TopK]:
        """The checked `k`, and the reduction for as many of those neighbours as the corpus could hold."""
        call, (batches, n, m) = self.call, self.driver.extent
        k = checked_k(k, pad, m, self.operands.queries is None)
        if (size := batches * n * k * (ITEM_BYTES[call.dtype] + 8)) > ALWAYS_FITS:
            result = f"A result of shape {(*self.driver.lead, n, k)}"
            check_fits(call.xp, call.device, size, result, "Lower k, or pass fewer queries.")
        # Without padding, a GPU has to be waited for anyway, to see that every list is full.
        self._choose(may_wait=not pad)
        return k, TopK(min(k, self.driver.extent.m))

    def threshold(self, radius: Any, min_similarity: Any) -> tuple[Bound, Threshold]:
        """The bound, and a reduction that finds all of the pairs within it."""
        if self.driver.lead:
            raise ValueError(
                f"within() takes rows of shape (n, d), not batches with leading axes {self.driver.lead}; "
                "put all batches' rows in one array, and pass groups= with the batch of each row"
            )
        bound = self._bound(radius, min_similarity)
        self._choose(may_wait=True)
        order, xp = self.operands.selection.queries, self.call.xp
        reduction = Threshold(bound.radius)
        return bound, reduction if order is None else reduction.converted(lambda radii: xp.take(radii, order))

    def _bound(self, radius: Any, min_similarity: Any) -> Bound:
        call, queries = self.call, (*self.driver.lead, self.driver.extent.n)
        return read_bound(call.measure, call.dtype, queries, radius, min_similarity).placed(
            call.xp, call.device
        )

    def nearest(self, k: Any, pad: Any, radius: Any = None, min_similarity: Any = None) -> Neighbours:
        xp, lead, place = self.call.xp, self.driver.lead, self.call.delivery
        bound = None if radius is min_similarity is None else self._bound(radius, min_similarity)
        pad = flag("pad", pad) or bound is not None
        k, reduction = self.top_k(k, pad)
        if bound is not None and isinstance(bound.radius, float):
            reduction = TopK(reduction.k, bound.radius)
        values, indices = self.driver.guarded(self._nearest, k, reduction)
        values, indices = from_batches(xp, values, lead), from_batches(xp, indices, lead)
        if bound is not None:
            values, indices = bounded(values, indices, bound)
        if not pad and k and self._filters.is_active:
            values, indices = filled(xp, values, indices)
        if place is not None:
            values, indices = to_library(values, *place), to_library(indices, *place)
        return Neighbours.among(self.m, values, indices)

    def _nearest(self, k: int, reduction: TopK) -> tuple[Array, Array]:
        found, request, scoring = self._lists(reduction), self.call.request, self.driver.bound.scoring
        if not request.similarity or request.farthest or scoring is None or scoring.remote:
            return finished(found, k, request)
        ordered = scoring.engine.most_similar_first(scoring.job, found.distances, found.scores, found.indices)
        return Nearest(*ordered).padded(k)[:2]

    def _lists(self, reduction: TopK) -> Nearest:
        found: Nearest = self.driver.reduce(reduction, self.operands)
        return found if self.operands.selection is EVERY_ROW else self._selection.nearest(self.call.xp, found)

    def _hits(self, reduction: Threshold) -> Inside:
        found: Inside = self.driver.reduce(reduction, self.operands)
        return found if self.operands.selection is EVERY_ROW else self._selection.inside(self.call.xp, found)

    @property
    def _selection(self) -> Selection:
        return self.operands.selection.map(partial(as_batches, lead=self.driver.lead, trailing=1))

    def lists(self, k: int) -> Nearest:
        """The lists of at most `k` that this corpus adds to the search of a larger one. See `finished`."""
        reduction = self.top_k(min(k, self.m), True)[1]
        return self.driver.guarded(self._lists, reduction)

    def hits(self, radius: Any, min_similarity: Any) -> Inside:
        """The hits that this corpus adds to the search of a larger one. See `matched_by`."""
        reduction = self.threshold(radius, min_similarity)[1]
        return self.driver.guarded(self._hits, reduction)

    def within(self, radius: Any, min_similarity: Any) -> Matches:
        (bound, reduction), place = self.threshold(radius, min_similarity), self.call.delivery
        found = self.driver.guarded(lambda: matched_by(self._hits(reduction), bound.least))
        if place is not None:
            found = [to_library(array, *place) for array in found]
        return Matches.among(self.m, *found)

    def values_at(self, indices: Array) -> Array:
        """The values of neighbours that were found earlier, with their gradients. Index -1 gives NaN."""
        driver, xp = self.driver, self.call.xp
        flat = xp.reshape(indices, (driver.extent.batches, *indices.shape[-2:]))

        def in_bands() -> Iterator[tuple[tuple[slice, slice], Array]]:
            staged = driver.blocks(TopK(flat.shape[-1]), self.operands)
            for band, same in bands((block, rest) for block, *rest in staged):
                values = xp.full_like(flat[band], math.nan, dtype=driver.bound.job.real)
                for block, (bound, pairs) in same:
                    own, scoring = flat[band] - block.rows.start, bound.scoring or bound
                    own = xp.where((own >= 0) & (own < length(block.rows)), own, -1)
                    if length(block.rows):
                        found = values_at(scoring.compute, scoring.job, pairs, own, padded=True)
                        values = xp.where(own >= 0, found, values)
                yield band, values

        return xp.reshape(driver.guarded(stacked, driver.whole, in_bands()), indices.shape)


def finished(found: Nearest, k: int, request: Request) -> tuple[Array, Array]:
    """The `k` values and indices to return for each query."""
    xp, values, indices = namespace(found.indices), found.scores, found.indices
    if values is None:
        values = -found.distances if request.farthest else found.distances
    if request.similarity and request.farthest:
        # The least similar come first, and equal similarities go by index whatever their distances.
        values, indices = ranking.most_similar_first(xp, xp.ones_like(found.distances), -values, indices)
        values = -values
    elif request.similarity:
        values, indices = ranking.most_similar_first(xp, found.distances, values, indices)
    return Nearest(values, indices).padded(k)[:2]


def bounded(values: Array, indices: Array, bound: Bound) -> tuple[Array, Array]:
    """The lists with padding in place of the neighbours that are beyond the bound."""
    xp, limit = namespace(values), bound.radius if bound.least is None else bound.least
    limit = limit if isinstance(limit, float) else limit[..., None]
    inside = values <= limit if bound.least is None else values >= limit
    return xp.where(inside, values, math.nan), xp.where(inside, indices, -1)


def matched_by(found: Inside, least: Array) -> Sequence[Array]:
    """The fields of `Matches`. If the bound was a `least` similarity, that now decides."""
    values = found.distances if found.scores is None else found.scores
    if least is None:
        return values, found.indices, found.offsets
    xp, queries = namespace(values), found.queries
    inside = values >= (least if isinstance(least, float) else xp.take(least, queries))
    distances, values, indices, queries = (
        a[inside] for a in (found.distances, values, found.indices, queries)
    )
    offsets = ranking.offsets_of(xp, queries, found.offsets.shape[0] - 1)
    return *ranking.most_similar_first(xp, distances, values, indices, queries), offsets
