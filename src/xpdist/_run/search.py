"""The two searches and their arguments: what `knn`, `within` and `Index` share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from xpdist._base.arrays import ITEM_BYTES, Array, device_of, namespace, to_library
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._base.spans import length
from xpdist._engines.reductions import ranking
from xpdist._engines.reductions.base import bands, stacked
from xpdist._engines.reductions.threshold import Inside, Threshold
from xpdist._engines.reductions.top_k import Nearest, TopK, values_at
from xpdist._run.batches import from_batches
from xpdist._run.call import Request
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import check_filled, read_filter
from xpdist._run.limits import checked_k, read_limits
from xpdist._run.results import Matches, Neighbours


@cache
def search_request(name: str, similarity: bool) -> Request:
    return Request(name, similarity=similarity, search=True)


class Search:
    """Queries, or if they are None the corpus itself, against a corpus."""

    def __init__(self, driver: Driver, operands: Operands, mask: Any = None, exclude: Any = None) -> None:
        self.driver, self.call, self.operands = driver, driver.call, operands
        self._leaves_self_out, self._is_filtered = (
            operands.queries is None,
            mask is not None or exclude is not None,
        )
        if self._leaves_self_out or self._is_filtered:
            call, shape = driver.call, (*driver.lead, *driver.extent[1:])
            allow, coder = read_filter(call.xp, call.device, shape, mask, exclude, self._leaves_self_out)
            self.operands = Operands(operands.queries, operands.corpus, allow, coder)

    def top_k(self, k: Any, pad: Any) -> tuple[int, TopK]:
        """The checked `k`, and the reduction for as many of those neighbours as the corpus could hold."""
        call, (batches, n, m) = self.call, self.driver.extent
        k = checked_k(k, pad, m, self._leaves_self_out)
        if (size := batches * n * k * (ITEM_BYTES[call.dtype] + 8)) > ALWAYS_FITS:
            result = f"A result of shape {(*self.driver.lead, n, k)}"
            check_fits(call.xp, call.device, size, result, "Lower k, or pass fewer queries.")
        return k, TopK(min(k, m))

    def threshold(self, radius: Any, min_similarity: Any) -> tuple[float | None, Threshold]:
        """The least similarity, if that is what was given, and a reduction that finds all those pairs."""
        if self.driver.lead:
            raise ValueError(
                f"within() takes rows of shape (n, d), not batches with leading axes {self.driver.lead}; "
                "call it for each batch, or use knn()"
            )
        radius, least = read_limits(self.call.measure, self.call.dtype, radius, min_similarity)
        return least, Threshold(radius)

    def nearest(self, k: Any, pad: Any) -> Neighbours:
        xp, lead, place = self.call.xp, self.driver.lead, self.call.delivery
        values, indices = self.driver.guarded(self._nearest, *self.top_k(k, pad))
        values, indices = from_batches(xp, values, lead), from_batches(xp, indices, lead)
        if self._is_filtered and not pad and indices.shape[-1]:
            check_filled(xp, indices)
        if place is not None:
            values, indices = to_library(values, *place), to_library(indices, *place)
        return Neighbours(values, indices)

    def _nearest(self, k: int, reduction: TopK) -> tuple[Array, Array]:
        found, similarity = self.driver.reduce(reduction, self.operands), self.call.request.similarity
        scoring = self.driver.bound.scoring
        if not similarity or scoring is None or scoring.remote:
            return finished(found, k, similarity)
        values, indices = scoring.engine.most_similar_first(
            scoring.job, found.distances, found.scores, found.indices
        )
        return _padded(values, indices, k)

    def candidates(self, k: int) -> Nearest:
        """The lists of at most `k` that this corpus adds to the search of a larger one. See `finished`."""
        return self.driver.guarded(self.driver.reduce, TopK(min(k, self.driver.extent.m)), self.operands)

    def within(self, radius: Any, min_similarity: Any) -> Matches:
        found, place = (
            self.driver.guarded(self._within, *self.threshold(radius, min_similarity)),
            self.call.delivery,
        )
        if place is not None:
            found = [to_library(array, *place) for array in found]
        return Matches.among(self.driver.extent.m, *found)

    def _within(self, least: float | None, reduction: Threshold) -> Sequence[Array]:
        found: Inside = self.driver.reduce(reduction, self.operands)
        values = found.distances if found.scores is None else found.scores
        if least is None:
            return values, found.indices, found.offsets
        xp, inside = self.call.xp, values >= least
        distances, values, indices, queries = (
            a[inside] for a in (found.distances, values, found.indices, found.queries)
        )
        offsets = ranking.offsets_of(xp, queries, self.driver.extent.n)
        return *ranking.most_similar_first(xp, distances, values, indices, queries), offsets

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


def finished(found: Nearest, k: int, similarity: bool) -> tuple[Array, Array]:
    """The `k` values and indices to return for each query."""
    values, indices = found.distances if found.scores is None else found.scores, found.indices
    if similarity:
        values, indices = ranking.most_similar_first(namespace(indices), found.distances, values, indices)
    return _padded(values, indices, k)


def _padded(values: Array, indices: Array, k: int) -> tuple[Array, Array]:
    if values.shape[-1] == k:
        return values, indices
    xp, device, shape = namespace(values), device_of(values), (*values.shape[:-1], k - values.shape[-1])
    values = xp.concat([values, xp.full(shape, math.nan, dtype=values.dtype, device=device)], axis=-1)
    return values, xp.concat([indices, xp.full(shape, -1, dtype=xp.int64, device=device)], axis=-1)
