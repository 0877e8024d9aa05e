"""Means and deviations of columns, in float64, skipping NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xpdist._arrays import Array, detached, dtype_name, namespace
from xpdist._inputs.rows import ArrayRows
from xpdist._knowing.shortcuts import extremes, sums
from xpdist._measures.moments import block_step


def windows(x: Array, at_least: int = 1) -> Iterator[slice]:
    """At least one block of rows, and together all of them."""
    count, step = x.shape[0], max(block_step(ArrayRows(x, "x")), at_least)
    return (slice(start, min(start + step, count)) for start in range(0, max(count, 1), step))


def _totals(
    x: Array, terms: Callable[[Array], Sequence[Array]], centre: Array, weights: Array | None = None
) -> tuple[list[Array], Array]:
    """The sums of the `terms` of ``x - centre``, each 0 at 0, and the number or weight of the values."""
    xp = namespace(x)
    totals: list[Array] = []
    count, incomplete = xp.zeros_like(centre, dtype=xp.float64), False
    for rows in windows(x):
        block = xp.astype(x[rows, :], centre.dtype, copy=False)
        gaps, weight = block - centre, None if weights is None else weights[rows, None]
        if weight is None and not incomplete:
            found = [sums(term) for term in terms(gaps)]
            # A NaN shows in the sums, so complete data never pays for a mask.
            incomplete, present = bool(xp.any(xp.isnan(found[0]))), block.shape[0]
        if weight is not None:
            kept = (block == block) & (weight > 0)
            found = [sums(term * weight) for term in terms(xp.where(kept, gaps, 0.0))]
            present = sums(xp.where(kept, weight, 0.0))
        elif incomplete:
            kept = block == block
            found, present = [sums(term) for term in terms(xp.where(kept, gaps, 0.0))], sums(kept)
        totals = [total + part for total, part in zip(totals, found, strict=True)] if totals else found
        count = count + present
    return totals, count


def means(x: Array, weights: Array | None = None) -> Array:
    """`weights` are float64, finite and not negative."""
    xp = namespace(x)
    if weights is None:
        quick = sums(x) / x.shape[0]
    else:
        quick = sum(weights[rows] @ xp.astype(x[rows, :], xp.float64, copy=False) for rows in windows(x))
        quick = quick / xp.sum(weights)
    if xp.all(xp.isfinite(quick)):
        return quick
    # With this factor, a power of two, no sum of finite values overflows.
    unit = 2.0**-64 if xp.any(xp.isinf(quick)) else 1.0
    zeros = xp.zeros_like(quick)
    (total,), count = _totals(x, lambda values: [values if unit == 1 else values * unit], zeros, weights)
    return xp.where(xp.isfinite(quick), quick, total / count / unit)


class Spread(NamedTuple):
    """The mean is ``centre + drift``, which together have more digits than a float."""

    centre: Array
    drift: Array
    deviation: Array
    count: Array


def spreads(x: Array, absolute: bool = False) -> Spread:
    """With the population's standard deviation, or else the mean absolute deviation."""
    xp = namespace(x)
    narrow = dtype_name(x.dtype) == "float32"
    centre = xp.astype(detached(means(x)), xp.float32 if narrow else xp.float64)
    found = _about(x, centre, absolute)
    # Squares may have overflowed or vanished. Such columns are done again, in a unit of their own.
    least = 1e-15 if narrow else 1e-140
    doubtful = xp.isfinite(centre) & ~((found.deviation > least) & xp.isfinite(found.deviation))
    if not xp.any(doubtful):
        return found
    part = xp.astype(xp.take(x, xp.nonzero(doubtful)[0], axis=1), xp.float64, copy=False)
    low, high = extremes(detached(part))
    size = xp.clip(xp.maximum(xp.abs(low), xp.abs(high)), 1e-300, 1e300)
    unit = 2.0 ** xp.floor(xp.log2(size))
    again = _about(part / unit, xp.astype(centre[doubtful], xp.float64) / unit, absolute)
    places = xp.clip(xp.cumulative_sum(xp.astype(doubtful, xp.int64)) - 1, 0, None)
    return found._replace(
        drift=xp.where(doubtful, xp.take(again.drift * unit, places), found.drift),
        deviation=xp.where(doubtful, xp.take(again.deviation * unit, places), found.deviation),
    )


def _about(x: Array, centre: Array, absolute: bool) -> Spread:
    xp = namespace(x)
    if absolute:
        (total,), count = _totals(x, lambda gaps: [gaps], centre)
        drift = total / count
        shift = xp.astype(drift, centre.dtype)
        # A missing value stands at a gap of 0, where the term must vanish.
        (total,), _ = _totals(x, lambda gaps: [xp.abs(gaps - shift) - xp.abs(shift)], centre)
        deviation = xp.clip(total / count + xp.abs(xp.astype(shift, xp.float64)), 0.0, None)
    else:
        (total, squares), count = _totals(x, lambda gaps: [gaps, gaps * gaps], centre)
        drift = total / count
        variance = squares / count - drift * drift
        # The root of 0 has no gradient.
        flat = variance <= 0
        deviation = xp.where(flat, 0.0, xp.sqrt(xp.where(flat, 1.0, variance)))
    return Spread(xp.astype(centre, xp.float64), drift, deviation, count)
