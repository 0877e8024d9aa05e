"""Reductions down the columns, with the forms that NumPy needs to be quick and accurate.

NumPy reduces C-ordered rows one row at a time: slowly if they are short, and with an error that grows with
their number. So runs of rows are first laid side by side as longer ones.
"""

from __future__ import annotations

import numpy as np

from xpdist._arrays import Array, device_of, is_host, namespace, to_library, to_numpy, tracks_gradient

_LONG_ROW = 1024
_RUN = 64
"""How many rows are added up in their own dtype, before float64 takes over."""
_FEW = 2048
"""Up to this many values, arranging them takes longer than adding them up."""
_DOT_RUN = 4096
"""The same along a column, which BLAS spreads over many partial sums."""


def anywhere(flags: Array) -> bool:
    """`any`, which NumPy's own function takes several times as long to start."""
    return bool(np.count_nonzero(flags) if isinstance(flags, np.ndarray) else namespace(flags).any(flags))


def magnitudes(scratch: Array) -> Array:
    """The absolute values, which may overwrite `scratch`."""
    return (
        np.abs(scratch, out=scratch) if isinstance(scratch, np.ndarray) else namespace(scratch).abs(scratch)
    )


def _side_by_side(x: Array) -> int:
    """How many rows of NumPy's `x` to treat as one."""
    count, width = x.shape
    return max(min(_LONG_ROW // width, count // _RUN), 1) if width and x.flags.c_contiguous else 1


def _runs_down(x: Array) -> bool:
    return x.shape[1] == 1 or abs(x.strides[0]) < abs(x.strides[1])


def sums(x: Array, times: Array | None = None) -> Array:
    """Of each column, or of its products with that of `times`, which is laid out alike.

    They are float64, except that NumPy's for a single run of float32 rows stay float32.
    """
    xp = namespace(x)
    if xp is not np:
        return xp.sum(xp.astype(x if times is None else x * times, xp.float64, copy=False), axis=0)
    if not x.size:
        return np.zeros(x.shape[1])
    if len(x) <= _RUN and x.dtype in (np.float32, np.float64):
        return np.add.reduce(x) if times is None else np.einsum("ij,ij->j", x, times)
    if x.size <= _FEW:
        return np.add.reduce(x if times is None else x * times, dtype=np.float64)
    return _sums_down(x, times) if _runs_down(x) else _sums_across(x, times)


def _is_wide_float(x: Array) -> bool:
    return x.dtype.kind == "f" and x.itemsize >= 4


def _sums_down(x: Array, times: Array | None) -> Array:
    if times is None and not (_is_wide_float(x) and x.strides[0] == x.itemsize):
        return np.add.reduce(x.T, axis=1, dtype=np.float64)
    whole, ones = len(x) - len(x) % _DOT_RUN, np.ones(min(len(x), _DOT_RUN), dtype=x.dtype)
    total = np.vecdot(x[whole:].T, ones[: len(x) - whole] if times is None else times[whole:].T).astype(
        np.float64
    )
    if whole:
        shape = x.shape[1], -1, _DOT_RUN
        runs = x[:whole].T.reshape(shape), ones if times is None else times[:whole].T.reshape(shape)
        total += np.add.reduce(np.vecdot(*runs), axis=1, dtype=np.float64)
    return total


def _sums_across(x: Array, times: Array | None) -> Array:
    (count, width), fold = x.shape, _side_by_side(x)
    run = min(count, _RUN)
    whole = count - count % (fold * run)
    runs = x[:whole].reshape(-1, run, fold * width)
    if times is not None:
        parts = np.einsum("ijk,ijk->ik", runs, times[:whole].reshape(runs.shape))
    elif _is_wide_float(x):
        parts = np.ones(run, dtype=x.dtype) @ runs
    else:
        parts = np.add.reduce(runs, axis=(0, 1), dtype=np.float64)[None]
    total = np.add.reduce(parts, dtype=np.float64) if len(parts) > 1 else parts[0].astype(np.float64)
    total = np.add.reduce(total.reshape(fold, width)) if fold > 1 else total
    return (
        total if whole == count else total + _sums_across(x[whole:], None if times is None else times[whole:])
    )


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each column, or NaN if it has none."""
    xp, (count, width) = namespace(x), x.shape
    if xp is not np or not count:
        x = x if xp.isdtype(x.dtype, "real floating") else xp.astype(x, xp.float64)
    if not count or not width:
        nothing = xp.zeros((width,), dtype=x.dtype, device=device_of(x)) * xp.nan
        return nothing, nothing
    if xp is not np:
        missing = xp.isnan(x)
        low = xp.min(xp.where(missing, xp.inf, x), axis=0)
        high = xp.max(xp.where(missing, -xp.inf, x), axis=0)
        return xp.where(low > high, xp.nan, low), xp.where(low > high, xp.nan, high)
    if _runs_down(x) or (fold := _side_by_side(x)) == 1:
        return np.fmin.reduce(x), np.fmax.reduce(x)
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
        if xp.isdtype(x.dtype, "real floating"):
            # On CUDA, torch sorts by bit pattern, which puts first the NaN with a sign that 0 / 0 gives.
            x = xp.where(xp.isnan(x), xp.nan, x)
        return xp.sort(x.mT, axis=1, stable=False)
    rows = to_numpy(x)
    columns = np.empty(rows.shape[::-1], dtype=rows.dtype)
    # Transposing a piece at a time keeps what is read in the cache.
    step = max(len(rows) if _runs_down(rows) else 2**15 // max(len(columns), 1), 256)
    for start in range(0, len(rows), step):
        columns[:, start : start + step] = rows[start : start + step].T
    # Bytes have no vectorised sort, but their stable one is a quick radix sort.
    columns.sort(axis=1, kind="stable" if columns.itemsize == 1 else None)
    return to_library(columns, xp, device)
