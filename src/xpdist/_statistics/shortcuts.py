"""Work down the columns, in any array library."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from xpdist._base.arrays import Array, device_of, is_host, namespace, to_library, to_numpy, tracks_gradient
from xpdist._statistics.compiled import by_kernel

_LONG_ROW = 1024
_IN_PLACE: dict[str, Callable[..., Array]] = {"subtract": operator.isub, "divide": operator.itruediv}


def combined(
    x: Array, operation: Literal["subtract", "divide"], values: Array, *, overwrite: bool = False
) -> Array:
    """Each row of `x` with `values`. NumPy is slow on short rows, so it gets several side by side."""
    xp, (count, width) = namespace(x), x.shape
    if xp is not np:
        return _IN_PLACE[operation](x, values) if overwrite else getattr(xp, operation)(x, values)
    apply, fold = getattr(np, operation), _LONG_ROW // max(width, 1)
    if not (count > 4 * fold > 16 and x.flags.c_contiguous and width > 1):
        return apply(x, values, out=x if overwrite else None)
    out, whole = x if overwrite else np.empty(x.shape, np.result_type(x, values)), count - count % fold
    apply(
        x[:whole].reshape(-1, fold * width), np.tile(values, fold), out=out[:whole].reshape(-1, fold * width)
    )
    apply(x[whole:], values, out=out[whole:])
    return out


def sums(x: Array) -> Array:
    """Of each column, in float64."""
    xp = namespace(x)
    return xp.sum(xp.astype(x, xp.float64, copy=False), axis=0)


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each column as floats, or NaN if it has none."""
    if (compiled := by_kernel("extremes", x)) is not None:
        return compiled[0][0], compiled[0][1]
    xp, (count, width) = namespace(x), x.shape
    x = x if xp.isdtype(x.dtype, "real floating") else xp.astype(x, xp.float64)
    if not count or not width:
        nothing = xp.zeros((width,), dtype=x.dtype, device=device_of(x)) * xp.nan
        return nothing, nothing
    missing = xp.isnan(x)
    low = xp.min(xp.where(missing, xp.inf, x), axis=0)
    high = xp.max(xp.where(missing, -xp.inf, x), axis=0)
    return xp.where(low > high, xp.nan, low), xp.where(low > high, xp.nan, high)


def sorted_columns(x: Array) -> Array:
    """Shape (columns, rows), each ascending, with NaN last."""
    xp, device = namespace(x), device_of(x)
    if not is_host(xp, device) or tracks_gradient(x):
        if xp.isdtype(x.dtype, "real floating"):
            # On CUDA, torch sorts by bit pattern, which puts first the NaN with a sign that 0 / 0 gives.
            x = xp.where(xp.isnan(x), xp.nan, x)
        return xp.sort(x.mT, axis=1, stable=False)
    rows = to_numpy(x)
    columns = np.empty(rows.shape[::-1], dtype=rows.dtype)
    # Transposing a piece at a time keeps what is read in the cache.
    runs_down = rows.shape[1] == 1 or abs(rows.strides[0]) < abs(rows.strides[1])
    step = max(len(rows) if runs_down else 2**15 // max(len(columns), 1), 256)
    for start in range(0, len(rows), step):
        columns[:, start : start + step] = rows[start : start + step].T
    # Bytes have no vectorised sort, but their stable one is a quick radix sort.
    columns.sort(axis=1, kind="stable" if columns.itemsize == 1 else None)
    return to_library(columns, xp, device)
