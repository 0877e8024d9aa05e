"""A lazy `reduce`: each chunk of x against each chunk of y, and then a tree of merges."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from xpdist._base.arrays import Array, Precision, copied, device_of, is_array, namespace
from xpdist._base.options import Options
from xpdist._dask.filters import LazyFilters, chunk_filters, chunk_spans
from xpdist._dask.lazy_call import LazyCall, chunked
from xpdist._engines.reductions.partial import Labelled, Op, all_joined, finished
from xpdist._measures.base import Measure
from xpdist._measures.kernel import Kernel, read_kernel
from xpdist._run.aggregation import Aggregation
from xpdist._run.arguments import Metric
from xpdist._run.call import Request
from xpdist._run.driver import Driver
from xpdist._run.filters import Filters
from xpdist._run.terms import Terms


def lazy_reduce(
    request: Request, x: Any, y: Any, metric: Metric, terms: Terms, given: Filters, params: dict[str, Any]
) -> Any:
    lazy = LazyCall(request, x, y, metric, params)
    x, y, dtype, m = lazy.x, lazy.y, lazy.options.dtype, sum(lazy.y.counts)
    assert dtype is not None
    terms.check((), m)
    filters, tail = LazyFilters.of(lazy, given), terms.tail()
    arrays = [a if a is None else chunked(a, (y.counts, -1)[: a.ndim]) for a in (terms.bias, terms.values)]
    kernel = _as_it_is_now(terms.kernel, lazy.meta(dtype), dtype)
    terms = terms._replace(kernel=kernel, bias=None, values=None)
    token = lazy.token(terms, arrays, filters)
    name, measure = f"xpdist-reduce-{token}", lazy.measure(token, {"x": x} if x is y else {"x": x, "y": y})
    for i, n in enumerate(x.counts):
        parts = [
            lazy.add(
                (f"xpdist-partial-{token}", i, j),
                _reduce_chunk,
                *lazy.operands(i, j),
                measure,
                filters.chunks(i, j),
                *(a if a is None else (a.name, j, 0)[: 1 + a.ndim] for a in arrays),
                terms=terms if terms.by is None else terms._replace(by=terms.by[rows]),
                request=request,
                options=lazy.options,
            )
            for j, rows in enumerate(chunk_spans(y.counts))
        ]
        whole = lazy.merged((f"xpdist-merge-{token}", i), partial(_merged, terms.op), parts)
        key = (name, i, 0)[: 2 + len(tail)]
        lazy.add(key, _result, whole, op=terms.op, count=terms.labels, dtype=dtype, shape=(n, *tail))
    others = [array for array in (*arrays, *filters) if array is not None]
    return lazy.collect(name, (x.counts, *((size,) for size in tail)), dtype, *others)


def _as_it_is_now(function: Any, like: Array, dtype: Precision) -> Kernel:
    """The variables that a kernel uses may change before the result is computed, as in a loop over widths."""
    kernel = read_kernel(function, namespace(like), device_of(like), dtype)
    scalars = tuple(copied(each) if is_array(each) else each for each in kernel.scalars)
    return kernel._replace(scalars=scalars, untraced=cloudpickle.loads(cloudpickle.dumps(kernel.untraced)))


def _reduce_chunk(
    x: Any,
    y: Any,
    measure: Measure,
    filters: Sequence[Array],
    bias: Array,
    values: Array,
    *,
    terms: Terms,
    request: Request,
    options: Options,
) -> Labelled:
    terms, labels = terms._replace(bias=bias, values=values), None
    if terms.by is not None:
        labels, by = np.unique(terms.by, return_inverse=True)
        terms = terms._replace(by=by.astype(np.int64), labels=len(labels))
    driver, operands = Driver.start(request, x, y, measure, options._asdict())
    chosen = chunk_filters(filters, slice(0, driver.extent.m), driver.extent.m)
    return Labelled(labels, Aggregation(driver, operands, terms, chosen).unfinished())


def _merged(op: Op, parts: list[Labelled]) -> Labelled:
    with np.errstate(all="ignore"):
        return all_joined(op, parts)


def _result(whole: Labelled, *, op: Op, count: int, dtype: Precision, shape: tuple[int, ...]) -> Array:
    with np.errstate(all="ignore"):
        return finished(op, whole.spread(op, np.arange(count)), dtype).reshape(shape)
