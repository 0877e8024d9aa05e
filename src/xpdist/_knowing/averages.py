"""Means and deviations of columns, in float64, skipping NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xpdist._arrays import Array, detached, device_of, dtype_name, is_cuda, namespace
from xpdist._knowing.shortcuts import extremes, sums

_CPU_BLOCK, _GPU_BLOCK = 2**21, 2**27
"""In bytes of floats."""
_SAMPLE = 61


def _is_narrow(x: Array) -> bool:
    return dtype_name(x.dtype) == "float32"


def windows(x: Array, at_least: int = 64) -> Iterator[slice]:
    """At least one block of rows, and together all of them."""
    (count, width), room = x.shape, _GPU_BLOCK if is_cuda(namespace(x), device_of(x)) else _CPU_BLOCK
    step = max(room // (max(width, 1) * (4 if _is_narrow(x) else 8)) // 64 * 64, at_least)
    return (slice(start, min(start + step, count)) for start in range(0, max(count, 1), step))


def _averages(
    x: Array, origins: Sequence[Array], summed: Callable[[Array], Sequence[Array]]
) -> tuple[list[Array], Array]:
    """What `summed` gives for `x` less each of the `origins` in turn, over the number of values, and that."""
    xp = namespace(x)
    totals: list[Array] = []
    count, incomplete = 0, False
    for rows in windows(x):
        block = x[rows, :]
        gaps = xp.astype(block, origins[0].dtype, copy=False) - origins[0]
        for origin in origins[1:]:
            gaps -= origin
        if not incomplete:
            found, present = summed(gaps), block.shape[0]
            # A NaN shows in the sums, so complete data never pays for a mask.
            incomplete = bool(xp.any(xp.isnan(found[0])))
        if incomplete:
            kept = block == block
            found, present = summed(xp.where(kept, gaps, 0.0)), sums(kept)
        totals = [total + part for total, part in zip(totals, found, strict=True)] if totals else list(found)
        count = count + present
        # Freed now, its memory serves the next block while it is still in the cache.
        del gaps
    return [total / count for total in totals], count + xp.zeros_like(totals[0])


def means(x: Array, weights: Array | None = None) -> Array:
    """`weights` are floats, finite and not negative."""
    xp = namespace(x)
    quick = sums(x) / x.shape[0] if weights is None else _weighted_sums(x, weights) / sums(weights[:, None])
    if xp.all(xp.isfinite(quick)):
        return quick
    # With this factor, a power of two, no sum of finite values overflows.
    unit, total, count = 2.0**-64 if xp.any(xp.isinf(quick)) else 1.0, 0.0, 0.0
    for rows in windows(x):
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
    if x.shape[1] == 1 and x.dtype == weights.dtype:
        return sums(x, weights[:, None])
    blocks = ((weights[rows], x[rows, :]) for rows in windows(x))
    return sum(xp.matmul(*(xp.astype(side, xp.float64, copy=False) for side in block)) for block in blocks)


class Spread(NamedTuple):
    """The mean is ``centre + drift``, which together have more digits than a float."""

    centre: Array
    drift: Array
    deviation: Array
    size: Array
    """The number of values."""


def spreads(x: Array, absolute: bool = False) -> Spread:
    """With the population's standard deviation, or else the mean absolute deviation."""
    xp, narrow = namespace(x), _is_narrow(x)
    found = _absolute(x) if absolute else _standard(x, max(x.shape[0] // _SAMPLE, 1) | 1)
    # A column is done again, in a unit of its own, if its centre was far off or its squares out of range.
    least = xp.abs(found.drift) + (1e-15 if narrow else 1e-140)
    doubtful = ~((found.deviation > least) & (found.deviation < xp.inf))
    if not xp.any(doubtful):
        return found
    part = xp.take(x, xp.nonzero(doubtful)[0], axis=1)
    low, high = (xp.astype(end, xp.float64) for end in extremes(detached(part)))
    if xp.all((low == high) | xp.isnan(low)):
        again = Spread(low, xp.zeros_like(low), low - high, low)
    else:
        unit = 2.0 ** xp.floor(xp.log2(xp.clip(xp.maximum(xp.abs(low), xp.abs(high)), 1e-300, 1e300)))
        part = xp.astype(part, xp.float64, copy=False) / unit
        again = Spread(*(field * unit for field in (_absolute(part) if absolute else _standard(part, 1))))
    places = xp.clip(xp.cumulative_sum(xp.astype(doubtful, xp.int64)) - 1, 0, None)
    centre, drift, deviation = (
        xp.where(doubtful, xp.take(new, places), old) for new, old in zip(again[:3], found, strict=False)
    )
    return Spread(centre, drift, deviation, found.size)


def _rounded(centre: Array, x: Array) -> Array:
    xp = namespace(x)
    return xp.astype(centre, xp.float32) if _is_narrow(x) else centre


def _standard(x: Array, step: int) -> Spread:
    """Any centre near the mean will do, so that of every `step`-th row saves a pass over all of them."""
    xp, centre = namespace(x), means(detached(x)[::step, :])
    centre = _rounded(centre if step == 1 or xp.all(xp.isfinite(centre)) else means(detached(x)), x)
    (drift, squares), size = _averages(x, [centre], lambda gaps: [sums(gaps), sums(gaps, gaps)])
    variance = squares - drift * drift
    # The root of 0 has no gradient.
    flat = variance <= 0
    deviation = xp.where(flat, 0.0, xp.sqrt(xp.where(flat, 1.0, variance)))
    return Spread(xp.astype(centre, xp.float64, copy=False), drift, deviation, size)


def _absolute(x: Array) -> Spread:
    xp, centre = namespace(x), _rounded(means(x), x)
    (drift, deviation), size = _averages(x, [centre], lambda gaps: [sums(gaps), sums(xp.abs(gaps))])
    # The deviation is off by at most the drift, which matters only far from 0.
    if xp.any(xp.abs(drift) > (1e-6 if _is_narrow(x) else 1e-13) * deviation):
        (deviation,), _ = _averages(x, [centre, _rounded(drift, x)], lambda gaps: [sums(xp.abs(gaps))])
    return Spread(xp.astype(centre, xp.float64, copy=False), drift, deviation, size)
