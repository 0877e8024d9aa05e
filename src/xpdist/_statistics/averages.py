"""Means and deviations of columns, skipping NaN, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xpdist._base.arrays import Array, anywhere, detached, dtype_name, namespace, tracks_gradient
from xpdist._inputs.rows import ArrayRows
from xpdist._inputs.windows import window_spans
from xpdist._statistics.compiled import by_kernel
from xpdist._statistics.shortcuts import extremes, sums

CACHED_BYTES = 2**21
_SAMPLE = 61


def _is_narrow(x: Array) -> bool:
    return dtype_name(x.dtype) == "float32"


def blocks(x: Array, at_least: int = 1) -> list[slice]:
    return window_spans(ArrayRows(x, "x"), CACHED_BYTES, at_least)


def _averages(
    x: Array, origins: Sequence[Array], summed: Callable[[Array], Sequence[Array]]
) -> tuple[list[Array], Array | int]:
    """What `summed` gives for `x` less each of the `origins` in turn, over the number of values, and that."""
    xp = namespace(x)

    def gaps(block: Array) -> Array:
        found = xp.astype(block, origins[0].dtype, copy=False) - origins[0]
        for origin in origins[1:]:
            found -= origin
        return found

    totals: list[Array] = []
    count, incomplete = 0, False
    for rows in blocks(x):
        block = x[rows, :]
        if not incomplete:
            found, present = summed(gaps(block)), block.shape[0]
            # A NaN shows in the sums, so complete data never pays for a mask.
            incomplete = anywhere(xp.isnan(found[0]))
        if incomplete:
            kept = block == block
            found, present = summed(xp.where(kept, gaps(block), 0.0)), sums(kept)
        totals = [total + part for total, part in zip(totals, found, strict=True)] if totals else list(found)
        count = count + present
    return [total / count for total in totals], count


def means(x: Array, weights: Array | None = None) -> Array:
    """`weights` are floats, finite and not negative."""
    if (compiled := by_kernel("mean", x, weights)) is not None:
        return compiled[0][0]
    xp = namespace(x)
    quick = sums(x) / x.shape[0] if weights is None else _weighted_sums(x, weights) / sums(weights[:, None])
    if not anywhere(~xp.isfinite(quick)):
        return quick
    # With this factor, a power of two, no sum of finite values overflows.
    unit, total, count = 2.0**-64 if xp.any(xp.isinf(quick)) else 1.0, 0.0, 0.0
    for rows in blocks(x):
        block = xp.astype(x[rows, :], xp.float64, copy=False)
        kept = block == block
        if weights is None:
            block, present = xp.where(kept, block, 0.0), kept
        else:
            present = xp.where(kept, xp.astype(weights[rows, None], xp.float64), 0.0)
            block = xp.where(present > 0, block, 0.0) * present
        total, count = total + sums(block if unit == 1 else block * unit), count + sums(present)
    return total / count / unit


def _weighted_sums(x: Array, weights: Array) -> Array:
    xp = namespace(x)
    sides = ((weights[rows], x[rows, :]) for rows in blocks(x))
    return sum(xp.matmul(*(xp.astype(side, xp.float64, copy=False) for side in pair)) for pair in sides)


class Spread(NamedTuple):
    """The mean is ``centre + drift``, which together have more digits than a float."""

    centre: Array
    drift: Array
    average: Array
    """Of the absolute or squared differences from the mean, taken in the `unit`."""
    size: Array | int
    """The number of values."""
    absolute: bool
    unit: Array | None = None
    """Where some column needs one to keep its squares in range."""

    def variance(self, ddof: int = 0) -> Array:
        average = self._corrected(ddof)
        return average if self.unit is None else average * self.unit * self.unit

    def deviation(self, ddof: int = 0) -> Array:
        xp, found = namespace(self.average), self._corrected(ddof)
        if not self.absolute and tracks_gradient(found):
            # The root of 0 has no gradient.
            found = xp.where(found == 0, 0.0, xp.sqrt(xp.where(found == 0, 1.0, found)))
        elif not self.absolute:
            found = xp.sqrt(found)
        return found if self.unit is None else found * self.unit

    def _corrected(self, ddof: int) -> Array:
        if not ddof:
            return self.average
        if isinstance(self.size, int):
            return self.average * (self.size / (self.size - ddof) if self.size > ddof else math.nan)
        xp, enough = namespace(self.average), self.size > ddof
        return xp.where(enough, self.average * self.size / xp.where(enough, self.size - ddof, 1.0), xp.nan)


def spreads(x: Array, absolute: bool = False) -> Spread:
    """With the mean squared deviation, or else the mean absolute one."""
    if (compiled := by_kernel("absolute" if absolute else "squared", x)) is not None:
        rows, complete = compiled
        return Spread(rows[0], rows[1], rows[2], x.shape[0] if complete else rows[3], absolute)
    xp, least = namespace(x), 1e-15 if _is_narrow(x) else 1e-140
    found = _absolute(x) if absolute else _squared(x, max(x.shape[0] // _SAMPLE, 1) | 1)
    # A column is done again, in a unit of its own, if its centre was far off or its squares out of range.
    bound = xp.abs(found.drift) + least if absolute else found.drift * found.drift + least**2
    doubtful = ~((found.average > bound) & (found.average < xp.inf))
    if not anywhere(doubtful):
        return found
    part = xp.take(x, xp.nonzero(doubtful)[0], axis=1)
    low, high = (xp.astype(end, xp.float64) for end in extremes(detached(part)))
    if xp.all((low == high) | xp.isnan(low)):
        centre, drift, average, unit = low, xp.zeros_like(low), low - high, xp.ones_like(low)
    else:
        unit = 2.0 ** xp.floor(xp.log2(xp.clip(xp.maximum(xp.abs(low), xp.abs(high)), 1e-300, 1e300)))
        part = xp.astype(part, xp.float64, copy=False) / unit
        again = _absolute(part) if absolute else _squared(part, 1)
        centre, drift = again.centre * unit, again.drift * unit
        average = xp.where(again.average < 0, 0.0, again.average)
    places = xp.clip(xp.cumulative_sum(xp.astype(doubtful, xp.int64)) - 1, 0, None)

    def merged(new: Array, old: Array | float) -> Array:
        return xp.where(doubtful, xp.take(new, places), old)

    return found._replace(
        centre=merged(centre, found.centre),
        drift=merged(drift, found.drift),
        average=merged(average, found.average),
        unit=merged(unit, 1.0),
    )


def _rounded(centre: Array, x: Array) -> Array:
    xp = namespace(x)
    return xp.astype(centre, xp.float32, copy=False) if _is_narrow(x) else centre


def _squared(x: Array, step: int) -> Spread:
    """Any centre near the mean will do, so that of every `step`-th row saves a pass over all of them."""
    xp, centre = namespace(x), means(detached(x)[::step, :])
    centre = _rounded(centre if step == 1 or xp.all(xp.isfinite(centre)) else means(detached(x)), x)
    (drift, squares), size = _averages(x, [centre], lambda gaps: [sums(gaps), sums(gaps * gaps)])
    return Spread(centre, drift, squares - drift * drift, size, absolute=False)


def _absolute(x: Array) -> Spread:
    xp, centre = namespace(x), _rounded(means(x), x)
    if not _is_narrow(x):
        # Near 0, a float64 mean has no drift that would be worth adding up.
        (average,), size = _averages(x, [centre], lambda gaps: [sums(xp.abs(gaps))])
        if not anywhere(xp.abs(centre) > 64 * average):
            return Spread(centre, xp.zeros_like(centre), average, size, absolute=True)
    (drift, average), size = _averages(x, [centre], lambda gaps: [sums(gaps), sums(xp.abs(gaps))])
    # The deviation is off by at most the drift, which matters only far from 0.
    if anywhere(xp.abs(drift) > (1e-6 if _is_narrow(x) else 1e-13) * average):
        (average,), _ = _averages(x, [centre, _rounded(drift, x)], lambda gaps: [sums(xp.abs(gaps))])
    return Spread(centre, drift, average, size, absolute=True)
