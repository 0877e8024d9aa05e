"""The three reductions down the columns, with the forms that NumPy needs to be quick and accurate.

NumPy reduces C-ordered rows one row at a time: slowly if they are short, and with an error that grows with
their number. So runs of rows are first laid side by side as longer ones.
"""

from __future__ import annotations

import numpy as np

from xpdist._arrays import Array, device_of, is_host, namespace, to_library, to_numpy, tracks_gradient

_LONG_ROW = 1024
_RUN = 32
"""How many floats are added up in their own dtype, before float64 takes over."""


def _side_by_side(x: Array) -> int:
    """How many rows of NumPy's `x` to treat as one."""
    count, width = x.shape
    return max(min(_LONG_ROW // width, count // _RUN), 1) if width and x.flags.c_contiguous else 1


def _runs_down(x: Array) -> bool:
    return x.shape[1] == 1 or abs(x.strides[0]) < abs(x.strides[1])


def sums(x: Array) -> Array:
    """Of each column, in float64."""
    xp = namespace(x)
    if xp is not np:
        return xp.sum(xp.astype(x, xp.float64, copy=False), axis=0)
    (count, width), exact = x.shape, x.dtype.kind == "f" and x.itemsize >= 4
    if _runs_down(x):
        return np.add.reduce(x, axis=0, dtype=None if exact else np.float64).astype(np.float64)
    fold = _side_by_side(x)
    runs = count // (fold * _RUN)
    if not runs or not width:
        return np.add.reduce(x, axis=0, dtype=np.float64)
    whole = runs * fold * _RUN
    parts = x[:whole].reshape(runs, _RUN, fold * width)
    if x.dtype == np.float32:
        long = np.add.reduce(np.add.reduce(parts, axis=1), axis=0, dtype=np.float64)
    else:
        long = np.add.reduce(parts, axis=(0, 1), dtype=np.float64)
    return np.add.reduce(long.reshape(fold, width)) + np.add.reduce(x[whole:], axis=0, dtype=np.float64)


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest float of each column, or NaN if it has none."""
    xp, (count, width) = namespace(x), x.shape
    if not count or not width:
        nothing = xp.full((width,), xp.nan, dtype=x.dtype, device=device_of(x))
        return nothing, nothing
    if xp is not np:
        missing = xp.isnan(x)
        low = xp.min(xp.where(missing, xp.inf, x), axis=0)
        high = xp.max(xp.where(missing, -xp.inf, x), axis=0)
        return xp.where(low > high, xp.nan, low), xp.where(low > high, xp.nan, high)
    fold = 1 if _runs_down(x) else _side_by_side(x)
    whole = count - count % fold
    long = x[:whole].reshape(-1, fold * width)
    low, high = (
        pick.reduce(np.concatenate([pick.reduce(long).reshape(fold, width), x[whole:]]))
        for pick in (np.fmin, np.fmax)
    )
    return low, high


def sorted_columns(x: Array) -> Array:
    """Shape (columns, rows), each ascending, with NaN last."""
    xp, device = namespace(x), device_of(x)
    if not is_host(xp, device) or tracks_gradient(x):
        return xp.sort(x.mT, axis=1, stable=False)
    rows = to_numpy(x)
    columns = np.empty(rows.shape[::-1], dtype=rows.dtype)
    # Transposing a piece at a time keeps what is read in the cache.
    step = max(len(rows) if _runs_down(rows) else 2**15 // max(len(columns), 1), 256)
    for start in range(0, len(rows), step):
        columns[:, start : start + step] = rows[start : start + step].T
    columns.sort(axis=1)
    return to_library(columns, xp, device)
