"""The one formula for all kinds of column.

Each column has a weight `w`, and its weighted term rises with the gap at `slope` until it reaches `cap`.
A numeric column has no cap, and a nominal one reaches its cap of `w` at the least gap. NaN is a missing
value. Infinity is a label that matches nothing or, where there is no cap, a value that has no distance.
"""

from __future__ import annotations

import math

from xpdist._base.arrays import Array, Namespace
from xpdist._measures.arithmetic import summed


def parts(
    xp: Namespace, a: Array, b: Array, w: Array, slope: Array, cap: Array, floor: Array | None = None
) -> tuple[Array, Array]:
    """Each column's weighted term and its weight, which are both 0 where it does not count.

    With a `floor`, a column counts only where its two values add up to that, which two absences do not.
    """
    rise = xp.abs(a - b) * slope
    counted = rise <= math.inf if floor is None else a + b >= floor
    return xp.where(counted, xp.where(rise < cap, rise, cap), 0.0), xp.where(counted, w, 0.0)


def distance(xp: Namespace, a: Array, b: Array, **columns: Array) -> Array:
    return _mean(xp, *parts(xp, a, b, **columns))


def distance_with_gaps(xp: Namespace, a: Array, b: Array, **columns: Array) -> Array:
    """As `distance`, except that a missing value equals another, and differs fully from any value."""
    terms, weights = parts(xp, a, b, **columns)
    known_a, known_b, w = a == a, b == b, columns["w"]
    both, either = known_a & known_b, known_a | known_b
    return _mean(xp, xp.where(both, terms, xp.where(either, w, 0.0)), xp.where(both, weights, w))


def _mean(xp: Namespace, terms: Array, weights: Array) -> Array:
    mean = summed(xp, terms) / summed(xp, weights)
    return xp.where(mean < math.inf, mean, math.nan)


def similarity(xp: Namespace, a: Array, b: Array, **columns: Array) -> Array:
    return 1 - distance(xp, a, b, **columns)
