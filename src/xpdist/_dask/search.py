"""Lazy search: each chunk of queries against each chunk of the corpus, and then a tree of merges."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, namespace
from xpdist._base.options import Options, flag
from xpdist._dask.problem import Key, Problem, chunked
from xpdist._engines.legacy import merge_nearest, shifted
from xpdist._inputs.reading import read
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric
from xpdist._run.blocks import finished
from xpdist._run.filters import check_filled, check_mask, label_pair
from xpdist._run.limits import checked_k
from xpdist._run.results import Neighbours
from xpdist._run.searching import Search
from xpdist._run.segments import Segment

# How many lists one task merges.
FAN_IN = 8

Lists = tuple[Array, ...]


def lazy_knn(
    queries: Any,
    corpus: Any,
    k: int,
    metric: Metric,
    similarity: bool,
    mask: Any,
    exclude: Any,
    pad: bool,
    params: dict[str, Any],
) -> Neighbours:
    problem = Problem(
        "knn", ("queries", "corpus"), queries, corpus, metric, params, flag("similarity", similarity)
    )
    x, y = problem.x, problem.y
    k = checked_k(k, pad, sum(y.counts), x is y)
    filters = _filters(mask, exclude, x.counts, y.counts)
    token = problem.token(k, pad, filters)
    measure, name = problem.measure(token, {"corpus": y}), f"xpdist-knn-{token}"
    request = {"k": k, "similarity": similarity}
    for i, first_query in enumerate(_starts(x.counts)):
        lists = [
            problem.add(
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
                options=problem.options,
                **request,
            )
            for j, first_index in enumerate(_starts(y.counts))
        ]
        while len(lists) > FAN_IN:
            lists = [
                problem.add(
                    (f"xpdist-merge-{token}", i, len(lists), at), _merged, lists[at : at + FAN_IN], k=k
                )
                for at in range(0, len(lists), FAN_IN)
            ]
        problem.add((name, i, 0), _result, lists, pad=pad, first_query=first_query, **request)
    both = problem.collect(
        name, (x.counts, (k,)), problem.options.dtype, *(a for a in filters if a is not None)
    )
    return Neighbours(
        *(
            both.map_blocks(operator.itemgetter(field), meta=problem.meta(dtype))
            for field, dtype in enumerate((problem.options.dtype, np.int64))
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
    similarity: bool,
) -> Lists:
    rows, segment = (
        None if queries is None else read(queries, "queries"),
        Segment(read(corpus, "corpus"), keep=False),
    )
    for side in filter(None, (rows, segment.rows)):
        measure.check(side)
    search = Search(measure, options, rows, [segment], mask, None if labels[0] is None else labels)
    distances, indices, *scores = (field[0] for field in search.candidates(k, similarity))
    return distances, shifted(namespace(indices), indices, first_index), *scores


def _merged(lists: list[Lists], *, k: int) -> Lists:
    return merge_nearest(namespace(lists[0][0]), k, *lists)


def _result(lists: list[Lists], *, k: int, similarity: bool, pad: bool, first_query: int) -> Lists:
    xp = namespace(lists[0][0])
    values, indices = finished(xp, _merged(lists, k=k), k, similarity)
    if k and not pad:
        check_filled(xp, indices, first_query)
    return values, indices
