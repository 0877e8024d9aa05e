"""The variances and covariances of features, gathered in float64 from a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, anywhere, detached, dtype_name, is_cheap_to_read, to_numpy
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._inputs.windows import window_rows, windows

CACHED_BYTES, LEAST_ROWS = 2**19, 64

# The relative error of a stored value. In the dtypes that arithmetic is done in, it allows for a few steps.
_ROUNDING = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def flat_table(rows: Rows) -> Array:
    """The rows of every batch as one float64 table, with no gradient."""
    values = detached(rows.numbers("float64"))
    return values if values.ndim == 2 else rows.xp.reshape(values, (math.prod(rows.shape[:-1]), rows.width))


class _Block(NamedTuple):
    values: Array
    kept: Array | None
    """Which values count, unless all do: the finite ones, or those of wholly finite rows."""


def _blocks(operands: Sequence[Rows], whole_rows: bool) -> Callable[[], Iterator[_Block]]:
    """What starts a pass over the rows. If they are few, they are read only once."""
    xp = operands[0].xp

    def block(values: Array) -> _Block:
        finite = xp.isfinite(values)
        if is_cheap_to_read(values) and not anywhere(~finite):
            return _Block(values, None)
        return _Block(
            values,
            xp.broadcast_to(xp.all(finite, axis=1, keepdims=True), finite.shape) if whole_rows else finite,
        )

    if all(rows.count <= window_rows(rows, CACHED_BYTES) for rows in operands):
        return [block(xp.concat([flat_table(rows) for rows in operands]))].__iter__
    return lambda: (
        block(flat_table(part)) for rows in operands for part in windows(rows, CACHED_BYTES, LEAST_ROWS)
    )


class Moments(NamedTuple):
    """Of each feature, in NumPy. The mean is ``mean + correction``, and `squares` are summed about it."""

    count: Array
    mean: Array
    correction: Array
    squares: Array
    rounding: Array
    """The relative error of the values as they were given, which is 0 for integers."""


def _rounding(rows: Rows) -> Array:
    if isinstance(rows, Table):
        return np.array([_ROUNDING.get(column.pool.dtype.name, 0.0) for column in rows.columns()])
    return np.full(rows.width, _ROUNDING.get(dtype_name(rows.storage.dtype), 0.0))


def moments(operands: Sequence[Rows], *, covariance: bool) -> Moments:
    xp, device, blocks = operands[0].xp, operands[0].device, _blocks(operands, covariance)
    count = total = drift = squares = xp.zeros((operands[0].width,), dtype=xp.float64, device=device)

    def counted(values: Array, kept: Array | None) -> Array:
        return values if kept is None else xp.where(kept, values, 0.0)

    def sums(values: Array) -> Array:
        # NumPy's own sum takes short rows one at a time.
        return xp.ones((values.shape[0],), dtype=xp.float64, device=device) @ values

    with np.errstate(all="ignore"):
        for values, kept in blocks():
            count = count + (values.shape[0] if kept is None else sums(xp.astype(kept, xp.float64)))
            total = total + sums(counted(values, kept))
        # A second pass corrects the mean, after which a constant feature has no variance at all.
        mean = total / count
        for values, kept in blocks():
            drift = drift + sums(counted(values - mean, kept))
        correction = drift / count
        for values, kept in blocks():
            gaps = counted((values - mean) - correction, kept)
            squares = squares + (gaps.mT @ gaps if covariance else sums(gaps * gaps))
    rounding = np.max([_rounding(rows) for rows in operands], axis=0) if covariance else 0.0
    return Moments(to_numpy(count), to_numpy(mean), to_numpy(correction), to_numpy(squares), rounding)


def spread(parts: Sequence[Moments]) -> tuple[Array, Array]:
    """The sample variances or covariance matrix of all `parts`, and how many values each feature has."""
    if len(parts) == 1:
        # Fewer than two values have no variance, which callers refuse.
        return parts[0].squares / np.maximum(parts[0].count - 1, 1), parts[0].count
    counts, means, corrections = (
        np.stack(field) for field in zip(*(part[:3] for part in parts), strict=True)
    )
    count, largest = counts.sum(axis=0), np.argmax(counts, axis=0, keepdims=True)
    with np.errstate(all="ignore"):
        # Measured from the mean of one part, the means keep their digits, and equal ones give exactly 0.
        gaps = sum(terms - np.take_along_axis(terms, largest, axis=0) for terms in (means, corrections))
        gaps = np.where(counts > 0, gaps, 0.0)
        gaps -= (counts * gaps).sum(axis=0) / count
        inside = sum(part.squares for part in parts)
        between = (counts * gaps).T @ gaps if np.ndim(inside) == 2 else (counts * gaps * gaps).sum(axis=0)
        return (inside + between) / (count - 1), count


def rounding_errors(parts: Sequence[Moments], deviations: Array) -> Array:
    """How far the rounding of the input may have moved a typical value of each feature."""
    errors = [part.rounding * np.hypot(part.mean, deviations) for part in parts]
    # A part with no rows has a mean of NaN, which fmax skips.
    return np.fmax.reduce(errors)
