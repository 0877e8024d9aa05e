"""Search on a cluster: each chunk of queries against each chunk of the corpus, and then a tree of merges."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.base import compute
from dask.delayed import Delayed

from xpdist._base.arrays import Array, device_of, namespace
from xpdist._base.options import Options, flag
from xpdist._dask.filters import LazyFilters, chunk_filters, chunk_spans
from xpdist._dask.lazy_call import LazyCall
from xpdist._engines.reductions.threshold import Inside, interleaved, one_after_another
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric
from xpdist._run.call import Request
from xpdist._run.driver import Driver
from xpdist._run.filters import Filters, check_filled
from xpdist._run.limits import Bound, checked_k, read_bound
from xpdist._run.results import Matches, Neighbours
from xpdist._run.search import Search, bounded, finished, matched_by


class LazySearch:
    """As `Search`, where an operand is a Dask array."""

    def __init__(
        self, request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any], filters: Filters
    ) -> None:
        self._request, self._lazy = request, LazyCall(request, x, y, metric, params)
        self._filters = LazyFilters.of(self._lazy, filters)
        self._n, self._m = sum(self._lazy.x.counts), sum(self._lazy.y.counts)

    def nearest(self, k: Any, pad: Any, radius: Any, min_similarity: Any) -> Neighbours:
        lazy, bound = (
            self._lazy,
            None if radius is min_similarity is None else self._bound(radius, min_similarity),
        )
        pad = flag("pad", pad) or bound is not None
        k = checked_k(k, pad, self._m, lazy.x is lazy.y)
        token = lazy.token(k, pad, bound, self._request, self._filters)
        name = f"xpdist-knn-{token}"
        for i, (queries, lists) in enumerate(
            self._searched(token, lambda _: partial(_lists, k), TopK(k).best_of)
        ):
            asked = {"k": k, "request": self._request, "pad": pad, "first_query": queries.start}
            lazy.add((name, i, 0), _neighbours, lists, bound=bound and _of_queries(bound, queries), **asked)
        both = lazy.collect(name, (lazy.x.counts, (k,)), lazy.options.dtype, *self._filters.arrays)
        fields = enumerate((lazy.options.dtype, np.int64))
        arrays = (
            both.map_blocks(operator.itemgetter(field), meta=lazy.meta(dtype)) for field, dtype in fields
        )
        return Neighbours.among(self._m, *arrays)

    def within(self, radius: Any, min_similarity: Any) -> Matches:
        """The size of the result depends on the values, so it is computed at once."""
        lazy, bound = self._lazy, self._bound(radius, min_similarity)
        token = lazy.token(bound, self._filters)
        name = f"xpdist-within-{token}"
        found = self._searched(
            token, lambda queries: partial(_hits, _of_queries(bound, queries)), interleaved
        )
        keys = [
            lazy.add((name, i), _matches, hits, bound=_of_queries(bound, queries))
            for i, (queries, hits) in enumerate(found)
        ]
        graph = lazy.layered(name, *self._filters.arrays)
        parts = compute(*(Delayed(key, graph, layer=name) for key in keys))  # type: ignore[no-untyped-call]
        return Matches.among(self._m, *one_after_another(parts)[:3])

    def _bound(self, radius: Any, min_similarity: Any) -> Bound:
        dtype = self._lazy.options.dtype
        assert dtype is not None
        return read_bound(self._lazy.unfitted, dtype, (self._n,), radius, min_similarity)

    def _searched(
        self, token: str, search_of: Callable[[slice], Callable[[Search], Any]], merge: Callable[[Any], Any]
    ) -> list[tuple[slice, Any]]:
        """Each chunk of queries, with the key of its result over the whole corpus."""
        lazy, x, y, found = self._lazy, self._lazy.x, self._lazy.y, []
        measure = lazy.measure(token, {"corpus": y})
        for i, queries in enumerate(chunk_spans(x.counts)):
            asked = {"search": search_of(queries), "request": self._request, "options": lazy.options}
            parts = [
                lazy.add(
                    (f"xpdist-search-{token}", i, j),
                    _search_chunk,
                    *lazy.operands(i, j),
                    measure,
                    self._filters.chunks(i, j),
                    rows=rows,
                    m=self._m,
                    **asked,
                )
                for j, rows in enumerate(chunk_spans(y.counts))
            ]
            found.append((queries, lazy.merged((f"xpdist-merge-{token}", i), merge, parts)))
        return found


def _of_queries(bound: Bound, queries: slice) -> Bound:
    return Bound(*(each[queries] if isinstance(each, np.ndarray) else each for each in bound))


def _beside(bound: Bound, array: Array) -> Bound:
    return bound.placed(namespace(array), device_of(array))


def _search_chunk(
    x: Any,
    y: Any,
    measure: Measure,
    filters: Sequence[Array],
    *,
    rows: slice,
    m: int,
    search: Callable[[Search], Nearest | Inside],
    request: Request,
    options: Options,
) -> Nearest | Inside:
    driver, operands = Driver.start(request, x, y, measure, options._asdict())
    return search(Search(driver, operands, chunk_filters(filters, rows, m))).shifted(rows.start)


def _lists(k: int, search: Search) -> Nearest:
    return Nearest(*(field[0] for field in search.lists(k).arrays()))


def _hits(bound: Bound, search: Search) -> Inside:
    return search.hits(bound.radius, None)


def _neighbours(
    found: Nearest, *, k: int, request: Request, pad: bool, first_query: int, bound: Bound | None
) -> tuple[Array, Array]:
    values, indices = finished(found, k, request)
    if k and not pad:
        check_filled(namespace(indices), indices, first_query)
    return (values, indices) if bound is None else bounded(values, indices, _beside(bound, values))


def _matches(found: Inside, *, bound: Bound) -> Inside:
    return Inside(*matched_by(found, _beside(bound, found.indices).least))
