"""The two searches and their arguments: what `knn`, `within` and `Index` share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xpdist._base.arrays import ITEM_BYTES, Array, device_of, namespace, to_library
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._base.spans import length
from xpdist._engines.reductions import ranking
from xpdist._engines.reductions.base import bands, stacked
from xpdist._engines.reductions.threshold import Inside, Threshold
from xpdist._engines.reductions.top_k import Nearest, TopK, values_at
from xpdist._inputs.rows import Rows
from xpdist._run.arguments import Metric, leading_shape
from xpdist._run.batches import from_batches
from xpdist._run.call import Advance, Call, Request, start
from xpdist._run.driver import Driver
from xpdist._run.filters import check_filled, read_filter
from xpdist._run.limits import checked_k, read_limits
from xpdist._run.results import Matches, Neighbours
from xpdist._run.segments import Segment

REQUESTS = {
    (name, similarity): Request(name, similarity, search=True, strided=False)
    for name in ("knn", "within")
    for similarity in (False, True)
}


def search_of(
    request: Request,
    queries: Any,
    corpus: Any,
    metric: Metric,
    params: dict[str, Any],
    mask: Any,
    exclude: Any,
) -> Search:
    call, operands = start(request, queries, corpus, metric, params)
    return Search(
        call, None if corpus is None else operands[0], [Segment(operands[-1], keep=False)], mask, exclude
    )


class Search:
    """Queries, or if they are None the corpus itself, against a corpus."""

    def __init__(
        self, call: Call, queries: Rows | None, segments: Sequence[Segment], mask: Any, exclude: Any
    ) -> None:
        asked = [segment.rows for segment in segments] if queries is None else [queries]
        self.call, self._leaves_self_out = call, queries is None
        self.driver = driver = Driver(
            call, "all", asked, segments, leading_shape([asked[0], segments[0].rows])
        )
        if queries is None or mask is not None or exclude is not None:
            shape = (*driver.lead, *driver.extent[1:])
            driver.allow, driver.coder = read_filter(
                call.xp, call.device, shape, mask, exclude, queries is None
            )

    def top_k(self, k: Any, pad: Any) -> tuple[int, TopK]:
        """The checked `k`, and the reduction for as many of those neighbours as the corpus could hold."""
        call, (batches, n, m) = self.call, self.driver.extent
        k = checked_k(k, pad, m, self._leaves_self_out)
        if (size := batches * n * k * (ITEM_BYTES[call.dtype] + 8)) > ALWAYS_FITS:
            result = f"A result of shape {(*self.driver.lead, n, k)}"
            check_fits(call.xp, call.device, size, result, "Lower k, or pass fewer queries.")
        return k, TopK(min(k, m))

    def threshold(self, radius: Any, min_similarity: Any) -> tuple[float | None, Threshold]:
        """The least similarity, if that is what was given, and the reduction that finds a superset."""
        if self.driver.lead:
            raise ValueError(
                f"within() takes rows of shape (n, d), not batches with leading axes {self.driver.lead}; "
                "call it for each batch, or use knn()"
            )
        radius, least = read_limits(self.call.measure, self.call.dtype, radius, min_similarity)
        return least, Threshold(radius)

    def nearest(self, k: Any, pad: Any) -> Neighbours:
        call, driver, (k, reduction) = self.call, self.driver, self.top_k(k, pad)

        def work(advance: Advance) -> tuple[Array, Array]:
            found, bound = driver.reduce(reduction, advance), driver.bounds[0][0]
            if not call.request.similarity or bound.scoring is None or bound.remote:
                return finished(found, k, call.request.similarity)
            engine, job = bound.scoring.engine, bound.scoring.job
            return _padded(*engine.most_similar_first(job, found.distances, found.scores, found.indices), k)

        values, indices = call.run(driver.count, work)
        values, indices = (
            from_batches(call.xp, values, driver.lead),
            from_batches(call.xp, indices, driver.lead),
        )
        if not pad and k and driver.allow.arrays:
            check_filled(call.xp, indices)
        return Neighbours(*self._delivered(values, indices)) if call.delivery else Neighbours(values, indices)

    def candidates(self, k: int) -> Nearest:
        """The lists of at most `k` that this corpus adds to the search of a larger one. See `finished`."""
        driver = self.driver
        return self.call.run(
            driver.count, lambda advance: driver.reduce(TopK(min(k, driver.extent.m)), advance)
        )

    def within(self, radius: Any, min_similarity: Any) -> Matches:
        driver, xp, (least, reduction) = self.driver, self.call.xp, self.threshold(radius, min_similarity)

        def work(advance: Advance) -> Sequence[Array]:
            found: Inside = driver.reduce(reduction, advance)
            if least is None:
                return found.distances if found.scores is None else found.scores, found.indices, found.offsets
            inside = found.scores >= least
            hits = (field[inside] for field in (found.distances, found.scores, found.indices))
            queries = found.queries[inside]
            return *ranking.most_similar_first(xp, *hits, queries), ranking.offsets_of(
                xp, queries, driver.extent.n
            )

        return Matches.among(driver.extent.m, *self._delivered(*self.call.run(driver.count, work)))

    def values_at(self, indices: Array) -> Array:
        """The values of neighbours that were found earlier, with their gradients. Index -1 gives NaN."""
        driver, xp = self.driver, self.call.xp
        flat = xp.reshape(indices, (driver.extent.batches, *indices.shape[-2:]))

        def in_bands() -> Iterator[tuple[tuple[slice, slice], Array]]:
            parts = ((block, rest) for block, *rest in driver.blocks(TopK(flat.shape[-1])))
            for band, same in bands(parts):
                values = xp.full(
                    flat[band].shape, math.nan, dtype=getattr(xp, self.call.dtype), device=flat.device
                )
                for block, (bound, pairs) in same:
                    own, scoring = flat[band] - block.rows.start, bound.scoring or bound
                    own = xp.where((own >= 0) & (own < length(block.rows)), own, -1)
                    if length(block.rows):
                        found = values_at(scoring.compute, scoring.job, pairs, own, padded=True)
                        values = xp.where(own >= 0, found, values)
                yield band, values

        def work(advance: Advance) -> Array:
            driver.bind(advance)
            return xp.reshape(stacked(driver.whole, in_bands()), indices.shape)

        return self.call.run(driver.count, work)

    def _delivered(self, *arrays: Array) -> Sequence[Array]:
        place = self.call.delivery
        return arrays if place is None else [to_library(array, *place) for array in arrays]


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
