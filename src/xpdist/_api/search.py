"""Searching a corpus once."""

from __future__ import annotations

import sys
from typing import Any

from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import is_symbolic
from xpdist._base.handles import findable
from xpdist._base.hosting import hosted
from xpdist._inputs.reading import is_lazy
from xpdist._run.arguments import Metric
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.limits import asks_similarity, checked_recall
from xpdist._run.long_table import RowLabels
from xpdist._run.results import Matches, Neighbours
from xpdist._run.search import Search, knn_request, search_request


@findable
@hosted("queries", "corpus")
def knn(
    queries: Any,
    corpus: Any = None,
    *,
    k: int,
    metric: Metric = None,
    similarity: bool = False,
    farthest: bool = False,
    radius: Any = None,
    min_similarity: Any = None,
    mask: Any = None,
    exclude: Any = None,
    groups: Any = None,
    candidates: Any = None,
    pad: bool = False,
    recall: float | None = None,
    **params: Any,
) -> Neighbours:
    """The exact `k` nearest rows of `corpus` to each query, by value and then by lower index. NaN ranks last.

    Parameters
    ----------
    queries, corpus
        Rows ``(..., n, d)`` and ``(..., m, d)``. With no corpus, the queries are searched among
        themselves, and each is left out of its own list.
    k
        How many to return for each query.
    metric, **params
        As in `cdist`. A measure that learns from data learns from the corpus alone.
    similarity
        Return similarities, highest first. The default metric is then cosine.
    farthest
        Return the `k` farthest rows, farthest first.
    radius, min_similarity
        Return at most `k` rows within this bound, as in `within`, and fill with index -1 and NaN.
    mask
        Booleans that broadcast to ``(..., n, m)``, true where a row may be returned.
    exclude
        ``(query_labels, corpus_labels)``. Pairs with equal labels are left out. Rows that are searched
        among themselves may have one list or array of labels.
    groups
        Labels as for `exclude`, but only pairs with equal labels count. Time follows the groups' sizes.
    candidates
        Integers ``(..., n, c)``: the only rows to compare each query with. -1 is none.
    pad
        Where fewer than `k` rows are eligible, fill with index -1 and NaN and do not raise.
    recall
        Lets the search skip rows, as long as it finds this share of the true neighbours on average. That is
        checked on a sample of the queries, and the result's ``.recall`` is what was measured.

    Examples
    --------
    >>> xd.knn([[0]], [[5], [1], [-2]], k=2)
    Neighbours(values=array([[1., 2.]]), indices=array([[1, 2]]))
    """
    if is_symbolic(queries):
        given = {"k": k, "similarity": similarity, "farthest": farthest, "pad": pad, "metric": metric}
        given |= {"radius": radius, "min_similarity": min_similarity}
        given |= {"mask": mask, "exclude": exclude, "groups": groups, "candidates": candidates}
        return as_operator("knn", queries=queries, corpus=corpus, **given, **params)
    request = knn_request(similarity, farthest, radius, min_similarity)
    filters, recall = (
        Filters(mask, exclude, groups, candidates),
        1 if recall is None else checked_recall(recall),
    )
    if "dask.array" in sys.modules and (is_lazy(queries) or is_lazy(corpus)):
        from xpdist._dask.search import LazySearch

        return LazySearch(request, queries, corpus, metric, params, filters).nearest(
            k, pad, radius, min_similarity
        )
    search = search_for(recall, *Driver.start(request, queries, corpus, metric, params), filters)
    found = search.nearest(k, pad, radius, min_similarity)
    # Only calls on arrays are cached, and their rows have no labels.
    return found if search.call.is_cached else found._about(RowLabels.of(queries, corpus))


@findable
@hosted("queries", "corpus")
def within(
    queries: Any,
    corpus: Any = None,
    *,
    radius: Any = None,
    min_similarity: Any = None,
    metric: Metric = None,
    mask: Any = None,
    exclude: Any = None,
    groups: Any = None,
    candidates: Any = None,
    recall: float | None = None,
    **params: Any,
) -> Matches:
    """All rows of `corpus` within `radius` of each query, or with at least `min_similarity`, best first.

    Give exactly one of the two bounds, as a number or as one for each query. It is inclusive, and is judged
    on the values returned, in their dtype. The other arguments are as in `knn`, but rows have no leading
    axes: `groups` keeps batches apart.

    Examples
    --------
    >>> xd.within([[0], [9]], [[5], [1], [-2]], radius=2)
    Matches(values=array([1., 2.]), indices=array([1, 2]), offsets=array([0, 2, 2]))
    """
    if is_symbolic(queries):
        given = {"radius": radius, "min_similarity": min_similarity, "metric": metric}
        given |= {"mask": mask, "exclude": exclude, "groups": groups, "candidates": candidates}
        return as_operator("within", queries=queries, corpus=corpus, **given, **params)
    request = search_request("within", asks_similarity(radius, min_similarity))
    filters, recall = (
        Filters(mask, exclude, groups, candidates),
        1 if recall is None else checked_recall(recall),
    )
    if "dask.array" in sys.modules and (is_lazy(queries) or is_lazy(corpus)):
        from xpdist._dask.search import LazySearch

        return LazySearch(request, queries, corpus, metric, params, filters).within(radius, min_similarity)
    search = search_for(recall, *Driver.start(request, queries, corpus, metric, params), filters)
    found = search.within(radius, min_similarity)
    return found if search.call.is_cached else found._about(RowLabels.of(queries, corpus))


def search_for(recall: float, driver: Driver, operands: Operands, filters: Filters, *survey: Any) -> Search:
    if recall == 1:
        return Search(driver, operands, filters)
    # Exact searches need none of these modules, so they are not imported with the package.
    from xpdist._partition.search import RecallSearch

    return RecallSearch(driver, operands, filters, recall, *survey)
