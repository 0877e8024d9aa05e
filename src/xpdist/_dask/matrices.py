"""Lazy matrices: a task for each pair of chunks."""

from __future__ import annotations

import itertools
from typing import Any

from xpdist._api.matrices import cdist, similarity
from xpdist._base.arrays import Array, contiguous
from xpdist._base.options import Options
from xpdist._dask.problem import Problem
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric


def lazy_matrix(
    call: str, first: Any, second: Any, metric: Metric, params: dict[str, Any], out: Array
) -> Any:
    if out is not None:
        raise TypeError("out= cannot take a lazy result; write it with dask.array.store(result, out)")
    problem = Problem(call, ("x", "y"), first, second, metric, params, call == "similarity")
    x, y, token = problem.x, problem.y, problem.token()
    name, measure = f"xpdist-{call}-{token}", problem.measure(token, {"x": x} if x is y else {"x": x, "y": y})
    for i, j in itertools.product(range(len(x.counts)), range(len(y.counts))):
        if x is y and problem.symmetric and i > j:
            # This halves the work, and makes the result exactly symmetric.
            problem.add((name, i, j), _mirrored, (name, j, i))
        else:
            chunks = x.chunk(i), None if x is y and i == j else y.chunk(j)
            problem.add((name, i, j), _tile, *chunks, measure, call=call, options=problem.options)
    return problem.collect(name, (x.counts, y.counts), problem.options.dtype)


def _tile(x: Any, y: Any, measure: Measure, *, call: str, options: Options) -> Array:
    compute: Any = similarity if call == "similarity" else cdist
    return compute(x, y, measure, **options._asdict())


def _mirrored(tile: Array) -> Array:
    return contiguous(tile.T)
