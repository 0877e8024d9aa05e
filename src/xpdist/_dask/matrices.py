"""Lazy matrices: a task for each pair of chunks."""

from __future__ import annotations

import itertools
from typing import Any

from xpdist._base.arrays import Array, contiguous
from xpdist._base.options import Options
from xpdist._dask.lazy_call import LazyCall
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric
from xpdist._run.call import Request
from xpdist._run.matrix import matrix


def lazy_matrix(
    request: Request, first: Any, second: Any, metric: Metric, params: dict[str, Any], out: Array
) -> Any:
    if out is not None:
        raise TypeError("out= cannot take a lazy result; write it with dask.array.store(result, out)")
    lazy = LazyCall(request, first, second, metric, params)
    x, y, token = lazy.x, lazy.y, lazy.token()
    name, measure = (
        f"xpdist-{request.name}-{token}",
        lazy.measure(token, {"x": x} if x is y else {"x": x, "y": y}),
    )
    for i, j in itertools.product(range(len(x.counts)), range(len(y.counts))):
        if x is y and lazy.symmetric and i > j:
            # This halves the work, and makes the result exactly symmetric.
            lazy.add((name, i, j), _mirrored, (name, j, i))
        else:
            lazy.add(
                (name, i, j), _tile, *lazy.operands(i, j), measure, request=request, options=lazy.options
            )
    return lazy.collect(name, (x.counts, y.counts), lazy.options.dtype)


def _tile(x: Any, y: Any, measure: Measure, *, request: Request, options: Options) -> Array:
    return matrix(request, x, y, measure, options._asdict())


def _mirrored(tile: Array) -> Array:
    return contiguous(tile.T)
