"""Distances and similarities of all pairs, and of paired rows."""

from __future__ import annotations

import sys
from typing import Any

from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import Array, is_symbolic
from xpdist._base.handles import findable
from xpdist._base.hosting import hosted
from xpdist._base.options import flag
from xpdist._engines.reductions.store import STORE
from xpdist._inputs.reading import is_lazy, paired_shape, read, with_row_axis
from xpdist._run.arguments import Metric
from xpdist._run.call import Request
from xpdist._run.listed import listed
from xpdist._run.matrix import matrix
from xpdist._run.paired import PairedDriver

_CDIST, _PDIST = Request("cdist", strided=True), Request("pdist", "triangle", strided=True)
_SIMILARITY = Request("similarity", similarity=True, strided=True)


@findable
@hosted("x", "y", "out")
def cdist(x: Any, y: Any = None, metric: Metric = None, *, out: Array | None = None, **params: Any) -> Array:
    """The distance from each row of `x` to each row of `y`.

    Parameters
    ----------
    x, y
        Rows ``(..., n, d)`` and ``(..., m, d)``, whose leading axes broadcast. ``y=None`` means `x`.
    metric
        A name from `measures`, or a `Measure`. By default Minkowski if ``p`` is given, Tanimoto for
        `Bits`, and otherwise Euclidean.
    out
        An array of the result's shape and dtype to write into.
    **params
        The measure's parameters, such as ``p`` and ``w``, and the options of `config`.

    Returns
    -------
    array
        ``(..., n, m)``, in the library and on the device of the rows.

    Examples
    --------
    >>> xd.cdist([[0, 0]], [[3, 4], [6, 8]])
    array([[ 5., 10.]])
    """
    return _matrix(_CDIST, x, y, metric, params, out)


@findable
@hosted("x", "y", "out")
def similarity(
    x: Any, y: Any = None, metric: Metric = None, *, out: Array | None = None, **params: Any
) -> Array:
    """The similarity of each row of `x` to each row of `y`: cosine by default, or Tanimoto for `Bits`.

    The arguments and the result are as in `cdist`.

    Examples
    --------
    >>> xd.similarity([[1, 0]], [[2, 0], [0, 3]])
    array([[1., 0.]])
    """
    return _matrix(_SIMILARITY, x, y, metric, params, out)


@findable
@hosted("x", "out")
def pdist(x: Any, metric: Metric = None, *, out: Array | None = None, **params: Any) -> Array:
    """The distances between the rows of `x`, each pair once, in SciPy's condensed order.

    The arguments are as in `cdist`. The result has shape ``(..., n * (n - 1) // 2)``.

    Examples
    --------
    >>> xd.pdist([[0], [1], [3]])
    array([1., 3., 2.])
    """
    if is_symbolic(x):
        return as_operator("pdist", x=x, metric=metric, out=out, **params)
    return matrix(_PDIST, x, None, metric, params, out)


@findable
@hosted("x", "y")
def paired(
    x: Any, y: Any, metric: Metric = None, *, similarity: bool = False, pairs: Any = None, **params: Any
) -> Array:
    """The distance, or the `similarity`, of row i of `x` to row i of `y`.

    All axes but the last broadcast, and two vectors give a 0-d array. A measure that learns from data
    must be fitted first. The other arguments are as in `cdist`.

    With ``pairs=(i, j)``, it gives row ``x[i]`` with row ``y[j]``, in the shape that the two arrays of row
    numbers broadcast to, and copies no rows. Row number -1 gives NaN and no gradient.

    Examples
    --------
    >>> xd.paired([[0, 0], [1, 1]], [[3, 4], [1, 1]])
    array([5., 0.])
    >>> xd.paired([[0, 0], [1, 1]], [[3, 4], [1, 1]], pairs=([0, 1, 0], [0, 1, -1]))
    array([ 5.,  0., nan])
    """
    if is_symbolic(x):
        return as_operator("paired", x=x, y=y, metric=metric, similarity=similarity, pairs=pairs, **params)
    if pairs is not None:
        return listed(x, y, pairs, metric, flag("similarity", similarity), params)
    shapes, shape = (getattr(x, "shape", ()), getattr(y, "shape", ())), None
    if len(shapes[0]) < 2 or len(shapes[1]) < 2:
        given = read(x, "x", allow_vector=True), read(y, "y", allow_vector=True)
        shape, (x, y) = paired_shape(*given), (with_row_axis(rows).source for rows in given)
    # An engine can convert rows as it reads them only if it takes them in order.
    in_order = len(shapes[0]) == 2 and shapes[0] == shapes[1]
    request = Request("paired", "listed", flag("similarity", similarity), strided=in_order)
    driver, operands = PairedDriver.start(request, x, y, metric, params)
    values, shape = driver.guarded(driver.reduce, STORE, operands), driver.lead if shape is None else shape
    return values if len(shape) == 1 else driver.call.xp.reshape(values, shape)


def _matrix(request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any], out: Array) -> Array:
    if is_symbolic(x):
        return as_operator(request.name, x=x, y=y, metric=metric, out=out, **params)
    if "dask.array" in sys.modules and (is_lazy(x) or is_lazy(y)):
        from xpdist._dask.matrices import lazy_matrix

        return lazy_matrix(request, x, y, metric, params, out)
    return matrix(request, x, y, metric, params, out)
