"""The mean, the spread and the extremes of each column, skipping NaN.

Compiled kernels reduce arrays on the host. Array code reduces all others, and carries gradients.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, detached, from_host, is_symbolic, namespace, to_numpy, tracks_gradient
from xpdist._base.options import current_options
from xpdist._inputs.rows import ArrayRows
from xpdist._inputs.windows import window_spans
from xpdist._llvm import machine_for

CACHED_BYTES = 2**21
_SAMPLED_ROWS = 61
_KERNEL_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))


def _compiled(statistic: str, x: Array, weights: Array | None = None) -> Array | None:
    """The rows of results of a kernel, or None if the work is left to the array's library."""
    options, xp = current_options(), namespace(x)
    if 0 in x.shape or is_symbolic(x) or (machine := machine_for(x, options.engine)) is None:
        return None
    if (values := to_numpy(x)).dtype not in _KERNEL_DTYPES or tracks_gradient(weights):
        return None
    from xpdist._statistics.kernels import reduce_columns

    found = reduce_columns(machine, statistic, values, weights, options.for_library(xp))
    return None if found is None else from_host(found, xp)


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each column as floats, or NaN if it has none."""
    if (found := _compiled("extremes", x)) is not None:
        return found[0], found[1]
    rows, xp = ArrayRows(x, "x"), namespace(x)
    dtype = x.dtype if xp.isdtype(x.dtype, "real floating") else xp.float64
    low = xp.full((rows.width,), xp.inf, dtype=dtype, device=rows.device)
    high = -low
    for span in window_spans(rows, CACHED_BYTES) if rows.count else ():
        missing = xp.isnan(block := xp.astype(x[span, :], dtype, copy=False))
        low = xp.minimum(low, xp.min(xp.where(missing, xp.inf, block), axis=0))
        high = xp.maximum(high, xp.max(xp.where(missing, -xp.inf, block), axis=0))
    return xp.where(low > high, xp.nan, low), xp.where(low > high, xp.nan, high)


def _averages(
    x: Array, unit: Array | None, *origins: Array, magnitude: Any = None, weights: Array | None = None
) -> tuple[Array, Array, Array]:
    """The float64 mean of ``x / unit`` less all `origins`, the mean of its `magnitude`, and the count."""
    rows, xp = ArrayRows(x, "x"), namespace(x)
    total = magnitudes = count = xp.zeros((rows.width,), dtype=xp.float64, device=rows.device)

    def summed(terms: Array) -> Array:
        return xp.sum(terms, axis=0) if own is None else own @ terms

    for span in window_spans(rows, CACHED_BYTES):
        block = xp.astype(x[span, :], xp.float64, copy=False)
        own = None if weights is None else xp.astype(weights[span], xp.float64)
        differences = functools.reduce(operator.sub, origins, block if unit is None else block / unit)
        part, present = summed(differences), block.shape[0] if own is None else xp.sum(own)
        # A NaN shows in the sums, so complete data never pays for a mask.
        if xp.any(xp.isnan(part)):
            kept = block == block if own is None else (block == block) & (own[:, None] > 0)
            differences = xp.where(kept, differences, 0.0)
            part, present = summed(differences), summed(xp.astype(kept, xp.float64))
        total, count = total + part, count + present
        if magnitude is not None:
            magnitudes = magnitudes + summed(magnitude(differences))
    return total / count, magnitudes / count, count


def means(x: Array, weights: Array | None = None) -> Array:
    """The float64 mean of each column. The `weights` of the rows are floats, finite and not negative."""
    if (found := _compiled("mean", x, weights)) is not None:
        return found[0]
    xp, (mean, _, count) = namespace(x), _averages(x, None, weights=weights)
    if xp.any(overflowed := ~xp.isfinite(mean) & (count > 0)):
        # In units of 2**64, no sum of finite values overflows.
        return xp.where(overflowed, _averages(x, 2.0**64, weights=weights)[0] * 2.0**64, mean)
    return mean


class Spread(NamedTuple):
    """The mean of each column as ``centre + correction``, which keeps more digits, and its spread."""

    centre: Array
    correction: Array
    average: Array
    """The mean of the absolute or squared differences from the mean, measured in the `unit`."""
    size: Array
    """The number of values that are not missing."""
    absolute: bool
    unit: Array | None = None
    """A power of two for each column, if some column needs one to keep its squares in range."""

    def mean(self) -> Array:
        xp = namespace(self.centre)
        return xp.where(xp.isfinite(self.centre), self.centre + self.correction, self.centre)

    def variance(self, ddof: int = 0) -> Array:
        average = self._with_ddof(ddof)
        return average if self.unit is None else average * self.unit * self.unit

    def deviation(self, ddof: int = 0) -> Array:
        xp, found = namespace(self.average), self._with_ddof(ddof)
        if not self.absolute and tracks_gradient(found):
            # The square root has no gradient at 0.
            found = xp.where(found == 0, 0.0, xp.sqrt(xp.where(found == 0, 1.0, found)))
        elif not self.absolute:
            found = xp.sqrt(found)
        return found if self.unit is None else found * self.unit

    def _with_ddof(self, ddof: int) -> Array:
        if not ddof:
            return self.average
        xp, enough = namespace(self.average), self.size > ddof
        return xp.where(enough, self.average * self.size / xp.where(enough, self.size - ddof, 1.0), xp.nan)


def spreads(x: Array, absolute: bool = False) -> Spread:
    """The mean squared or else `absolute` deviation of each column, by the corrected two-pass algorithm."""
    if (rows := _compiled("absolute" if absolute else "squared", x)) is not None:
        return Spread(rows[0], rows[1], rows[2], rows[3], absolute)
    xp, values = namespace(x), detached(x)
    # Any centre near the mean will do, so the mean of a sample saves a pass over all the rows.
    found = _spread_about(x, means(values[:: x.shape[0] // _SAMPLED_ROWS | 1, :]), absolute)
    # Only the squares of float64 values can underflow.
    least = (xp.abs if absolute else xp.square)(found.correction) + 1e-280 * (x.dtype == xp.float64)
    if xp.all((found.average >= least) & (found.average < xp.inf)):
        return found
    # Some centre was far off, or some square out of range. Clipping makes a constant column's centre exact.
    low, high = (xp.astype(end, xp.float64) for end in extremes(values))
    largest = xp.maximum(-low, high)
    unit = 2.0 ** xp.floor(xp.log2(xp.clip(xp.where(largest > 0, largest, 1.0), 1e-300, 1e300)))
    return _spread_about(x, xp.minimum(xp.maximum(means(values), low), high), absolute, unit)


def skews(x: Array) -> tuple[Array, Array]:
    """The mean cubed deviation of each column over the cube of its standard deviation, and its count."""
    if (rows := _compiled("skew", x)) is not None:
        return rows[1] / rows[0] ** 1.5, rows[2]
    xp, found = namespace(x), spreads(x)
    deviation = found.deviation()
    # A power of two near the deviation keeps the cubes in range, and rounds nothing.
    unit = 2.0 ** xp.floor(xp.log2(detached(xp.where(deviation > 0, deviation, 1.0))))
    cubes = _averages(x, unit, found.centre / unit, found.correction / unit, magnitude=lambda d: d * d * d)[1]
    return xp.where(deviation > 0, cubes / (deviation / unit) ** 3, xp.nan), found.size


def _spread_about(x: Array, centre: Array, absolute: bool, unit: Array | None = None) -> Spread:
    xp, scale = namespace(x), 1.0 if unit is None else unit
    origin, magnitude = centre / scale, None if absolute else xp.square
    correction, squares, size = _averages(x, unit, origin, magnitude=magnitude)
    if absolute:
        average = _averages(x, unit, origin, correction, magnitude=xp.abs)[1]
    else:
        average = xp.clip(squares - correction * correction, 0.0, None)
    return Spread(centre, correction * scale, average, size, absolute, unit)
