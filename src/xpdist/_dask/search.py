"""Lazy search: each chunk of queries against each chunk of the corpus, and then a tree of merges."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, namespace
from xpdist._base.options import Options
from xpdist._dask.lazy_call import Key, LazyCall, chunked
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric
from xpdist._run.call import Request
from xpdist._run.driver import Driver
from xpdist._run.filters import check_filled, check_mask, label_pair
from xpdist._run.limits import checked_k
from xpdist._run.results import Neighbours
from xpdist._run.search import Search, finished

# How many lists one task merges.
FAN_IN = 8


def lazy_knn(
    request: Request,
    queries: Any,
    corpus: Any,
    k: int,
    metric: Metric,
    mask: Any,
    exclude: Any,
    pad: bool,
    params: dict[str, Any],
) -> Neighbours:
    lazy = LazyCall(request, queries, corpus, metric, params)
    x, y = lazy.x, lazy.y
    k = checked_k(k, pad, sum(y.counts), x is y)
    filters = _filters(mask, exclude, x.counts, y.counts)
    token = lazy.token(k, pad, filters)
    measure, name = lazy.measure(token, {"corpus": y}), f"xpdist-knn-{token}"
    asked = {"k": k, "request": request}
    for i, first_query in enumerate(_starts(x.counts)):
        lists = [
            lazy.add(
                (f"xpdist-search-{token}", i, j),
                _candidates,
                None if x is y and i == j else x.chunk(i),
                y.chunk(j),
                measure,
                *(
                    _chunk_of(array, places)
                    for array, places in zip(filters, ((i, j), (i,), (j,)), strict=True)
                ),
                first_index=first_index,
                options=lazy.options,
                **asked,
            )
            for j, first_index in enumerate(_starts(y.counts))
        ]
        while len(lists) > FAN_IN:
            lists = [
                lazy.add((f"xpdist-merge-{token}", i, len(lists), at), _merged, lists[at : at + FAN_IN], k=k)
                for at in range(0, len(lists), FAN_IN)
            ]
        lazy.add((name, i, 0), _result, lists, pad=pad, first_query=first_query, **asked)
    both = lazy.collect(name, (x.counts, (k,)), lazy.options.dtype, *(a for a in filters if a is not None))
    return Neighbours(
        *(
            both.map_blocks(operator.itemgetter(field), meta=lazy.meta(dtype))
            for field, dtype in enumerate((lazy.options.dtype, np.int64))
        )
    )


def _starts(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]


def _filters(mask: Any, exclude: Any, *counts: tuple[int, ...]) -> list[Any]:
    """The mask and the two sides' labels, each None or a Dask array in the chunks of the rows."""
    filters: list[Any] = [None] * 3
    if mask is not None:
        mask = check_mask(mask, tuple(map(sum, counts)))
        own = [side if size == sum(side) else (1,) for size, side in zip(mask.shape, counts, strict=True)]
        filters[0] = chunked(mask, tuple(own))
    for position, labels in enumerate(() if exclude is None else label_pair(exclude)):
        side = counts[position]
        if labels.shape != (sum(side),):
            raise ValueError(
                f"exclude[{position}] must hold one label for each of {sum(side)} rows, "
                f"not shape {tuple(labels.shape)}"
            )
        filters[1 + position] = chunked(labels, (side,))
    return filters


def _chunk_of(array: Any, places: tuple[int, ...]) -> Key | None:
    """An axis of one chunk broadcasts."""
    return None if array is None else (array.name, *map(operator.mod, places, array.numblocks))


def _candidates(
    queries: Any,
    corpus: Any,
    measure: Measure,
    mask: Array,
    *labels: Array,
    first_index: int,
    options: Options,
    k: int,
    request: Request,
) -> Nearest:
    x, y = (corpus, None) if queries is None else (queries, corpus)
    driver, operands = Driver.start(request, x, y, measure, options._asdict())
    found = Search(driver, operands, mask, None if labels[0] is None else labels).candidates(k)
    return Nearest(*(field[0] for field in found.arrays())).shifted(first_index)


def _merged(lists: list[Nearest], *, k: int) -> Nearest:
    return TopK(k).best_of(lists)


def _result(
    lists: list[Nearest], *, k: int, request: Request, pad: bool, first_query: int
) -> tuple[Array, Array]:
    values, indices = finished(_merged(lists, k=k), k, request.similarity)
    if k and not pad:
        check_filled(namespace(indices), indices, first_query)
    return values, indices
