"""Reducing over pairs without holding their matrix."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from xpdist._base.arrays import Array, is_symbolic
from xpdist._base.handles import findable
from xpdist._base.hosting import hosted
from xpdist._base.options import flag
from xpdist._engines.reductions.partial import Op
from xpdist._inputs.reading import is_lazy
from xpdist._run.aggregation import Aggregation, reduce_request
from xpdist._run.arguments import Metric
from xpdist._run.driver import Driver
from xpdist._run.filters import Filters
from xpdist._run.terms import read_terms


@findable
@hosted("x", "y")
def reduce(
    x: Any,
    y: Any = None,
    metric: Metric = None,
    *,
    op: Op = "sum",
    kernel: Callable[[Any, Any], Any] | None = None,
    bias: Any = None,
    values: Any = None,
    by: Any = None,
    similarity: bool = False,
    mask: Any = None,
    exclude: Any = None,
    groups: Any = None,
    **params: Any,
) -> Array:
    """For each row of `x`, a reduction of the scores ``kernel(xp, d) + bias`` of its pairs with `y`.

    No matrix is held, forward or backward. Over no pairs, a sum is 0, a mean or softmax is NaN, ``"min"`` is
    inf, and ``"max"`` and ``"logsumexp"`` are -inf.

    Parameters
    ----------
    x, y
        Rows ``(..., n, d)`` and ``(..., m, d)``. With no `y`, each row is left out of its own result; pass
        `x` twice to include it.
    metric, **params
        As in `cdist`.
    op
        ``"sum"``, ``"mean"``, ``"min"``, ``"max"`` or ``"logsumexp"``, which give ``(..., n)``; or
        ``"softmax"``, which averages `values` with the softmax of the scores as weights.
    kernel
        ``kernel(xp, d)``: elementwise in the distances or similarities `d`, where `xp` is an Array API
        namespace. It is read anew at each call, and may use numbers and arrays with one entry.
    bias
        ``(..., m)``: a number for each row of `y`, which is added to its scores.
    values
        ``(..., m, c)``, for ``"sum"`` and ``"softmax"``: a vector for each row of `y`, which its scores
        weight. The result is ``(..., n, c)``.
    by
        Integers ``(m,)`` from 0 to L - 1. Each label's rows are reduced apart, which gives ``(..., n, L)``.
    similarity
        Score similarities. The default metric is then cosine.
    mask, exclude, groups
        Which pairs count, as in `knn`.

    Examples
    --------
    >>> xd.reduce([[0], [4]], [[1], [2]])
    array([3., 5.])
    >>> xd.reduce([[0], [4]], [[1], [2], [9]], op="max", kernel=lambda xp, d: d**2, by=[0, 0, 1])
    array([[ 4., 81.],
           [ 9., 25.]])
    """
    if is_symbolic(x):
        from xpdist._torch.aggregate import traced_reduce

        given = {"x": x, "y": y, "metric": metric, "op": op, "bias": bias, "values": values, "by": by}
        chosen = {"similarity": similarity, "mask": mask, "exclude": exclude, "groups": groups}
        return traced_reduce(kernel, {**given, **chosen, **params})
    request = reduce_request(flag("similarity", similarity))
    terms = read_terms(op, kernel, bias, values, by, request.similarity)
    filters = Filters(mask, exclude, groups)
    if "dask.array" in sys.modules and (is_lazy(x) or is_lazy(y)):
        from xpdist._dask.aggregate import lazy_reduce

        return lazy_reduce(request, x, y, metric, terms, filters, params)
    return Aggregation(*Driver.start(request, x, y, metric, params), terms, filters).result()
