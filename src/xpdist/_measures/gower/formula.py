"""The one formula for all kinds of column, and the scaling of values and the parameters that go with it.

Each column has a weight `w`, and its weighted term is `slope` times the absolute difference, up to `cap`.
A numeric column has no cap, and a nominal one reaches its cap of `w` at any difference. NaN is a missing
value. Infinity is a label that matches nothing or, where there is no cap, a value that has no distance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Namespace, Precision
from xpdist._inputs.labels import HostArray
from xpdist._inputs.offsets import Exact, fraction
from xpdist._measures.arithmetic import summed
from xpdist._measures.gower.attributes import Attribute


def parts(
    xp: Namespace, a: Array, b: Array, w: Array, slope: Array, cap: Array, floor: Array | None = None
) -> tuple[Array, Array]:
    """Each column's weighted term and its weight, which are both 0 where it does not count.

    With a `floor`, a column counts only where its two values add up to that, which two absences do not.
    """
    rise = xp.abs(a - b) * slope
    counted = rise <= math.inf if floor is None else a + b >= floor
    return xp.where(counted, xp.where(rise < cap, rise, cap), 0.0), xp.where(counted, w, 0.0)


def shares_enough(xp: Namespace, a: Array, b: Array, w: Array, most_missing: Any) -> Array:
    """Whether the columns that either row lacks weigh no more than `most_missing`."""
    return summed(xp, xp.where((a == a) & (b == b), 0.0, w)) <= most_missing


def distance(xp: Namespace, a: Array, b: Array, most_missing: Any = None, **columns: Array) -> Array:
    mean = _mean(xp, *parts(xp, a, b, **columns))
    if most_missing is None:
        return mean
    return xp.where(shares_enough(xp, a, b, columns["w"], most_missing), mean, math.nan)


def distance_with_gaps(
    xp: Namespace, a: Array, b: Array, most_missing: Any = None, **columns: Array
) -> Array:
    """As `distance`, except that a missing value equals another, and differs fully from any value.

    Every column is then compared, so `most_missing` bars no pair.
    """
    terms, weights = parts(xp, a, b, **columns)
    known_a, known_b, w = a == a, b == b, columns["w"]
    both, either = known_a & known_b, known_a | known_b
    return _mean(xp, xp.where(both, terms, xp.where(either, w, 0.0)), xp.where(both, weights, w))


def shares(xp: Namespace, a: Array, b: Array, most_missing: Any = None, **columns: Array) -> Array:
    """Each column's part in the `distance`, or NaN where it has none."""
    terms, weights = parts(xp, a, b, **columns)
    counted = weights > 0
    if most_missing is not None:
        counted = counted & shares_enough(xp, a, b, columns["w"], most_missing)
    return xp.where(counted, terms / xp.sum(weights, axis=-1, keepdims=True), math.nan)


def _mean(xp: Namespace, terms: Array, weights: Array) -> Array:
    mean = summed(xp, terms) / summed(xp, weights)
    return xp.where(mean < math.inf, mean, math.nan)


def similarity(xp: Namespace, a: Array, b: Array, **columns: Array) -> Array:
    return 1 - distance(xp, a, b, **columns)


class Rescaling(NamedTuple):
    """A value v is encoded as (v - origin) * unit or, in a log column, as log(v / origin).

    The unit is a power of two, and an origin is used only if it is near the values, so that neither rounds.
    """

    moves: dict[int, tuple[Exact, float]]
    """The origin and the unit, by the position of each column for which they are not 0 and 1."""
    ranges: HostArray
    """For each column, the encoded ends of its range, and their difference before they were rounded."""


def scaling_of(attributes: Sequence[Attribute], dtype: Precision, narrowing: bool) -> Rescaling:
    """`narrowing` says whether the values may have more digits than `dtype` holds."""
    moves, ranges = {}, np.empty((len(attributes), 3))
    for place, attribute in enumerate(attributes):
        move, ranges[place] = _scaled(attribute, dtype, narrowing)
        if move != (0, 1):
            moves[place] = move
    return Rescaling(moves, ranges)


def _scaled(attribute: Attribute, dtype: Precision, narrowing: bool) -> tuple[tuple[Exact, float], Any]:
    if attribute.by_label or attribute.bounds is None:
        last = 1 if attribute.levels is None else max(len(attribute.levels) - 1, 1)
        return (0, 1), (0, last, last)
    low, high = attribute.bounds
    if attribute.kind == "log":
        top = float(log_ratio(np, np.float64(high), np.float64(low))) or 1.0
        return (float(low), 1), (0, top, top)
    floats = all(isinstance(end, float) or (isinstance(end, int) and abs(end) < 2**52) for end in (low, high))
    moderate = 2.0**40 if dtype == "float32" else 2.0**400
    if floats and not narrowing and 1 / moderate < high - low < moderate:
        return (0, 1), (low, high, high - low)
    low, high = fraction(low), fraction(high)
    span, unit = high - low, fraction(1)
    origin = low if (narrowing or not floats) and abs(low) > 4 * span else 0
    if not 1 / moderate < span < moderate:
        exponent = span.numerator.bit_length() - span.denominator.bit_length()
        unit = fraction(2) ** -min(max(exponent, -1000), 1000)
    return (origin, float(unit)), [float(size * unit) for size in (low - origin, high - origin, span)]


def log_ratio(xp: Namespace, values: Array, origin: Array) -> Array:
    """log(values / origin), to full precision near the origin as well. The values must be positive."""
    near = (values >= origin / 2) & (values / 2 <= origin)
    excess = (xp.where(near, values, origin) - origin) / origin
    return xp.where(near, xp.log1p(excess), xp.log(values) - xp.log(origin))


def parameters(attributes: Sequence[Attribute], scaling: Rescaling, dtype: Precision, floor: bool) -> Any:
    """The formula's arrays by name. A `floor` is needed if both rows may hold labels that match nothing."""
    info = np.finfo(dtype)
    eps = float(info.eps)
    by_label = np.array([attribute.by_label for attribute in attributes], dtype=bool)
    weights = np.array([attribute.weight for attribute in attributes])
    # Only their ratios matter. Below eps, the steepest slope takes even the least difference to its cap.
    weights = np.ldexp(weights, -math.frexp(weights.max(initial=0))[1])
    weights = np.maximum(weights, float(info.smallest_normal) ** 0.45) * eps
    low, high, span = scaling.ranges.T
    with np.errstate(all="ignore"):
        reached = high.astype(dtype) - low.astype(dtype)
    span = np.where(abs(reached - span) <= 16 * eps * span, reached, span).astype(dtype)
    slope = (weights / span).astype(dtype)
    # The weight is rounded as the term of the whole range is, so that this is exactly 1 and never more.
    w = slope * span
    found = {"w": w, "slope": np.where(by_label, info.max, slope), "cap": np.where(by_label, w, np.inf)}
    asymmetric = [attribute.kind == "asymmetric" for attribute in attributes]
    if floor or any(asymmetric):
        found["floor"] = np.where(asymmetric, 1, -np.inf).astype(dtype)
    return found


def missing_allowed(w: HostArray, min_shared: float, dtype: Precision) -> float:
    """The formula's `most_missing`, widened by the rounding of sums so that exactly `min_shared` passes."""
    slack = (min(len(w), 256) + 8) * float(np.finfo(dtype).eps)
    return float(w.sum(dtype=np.float64)) * (1 - min_shared + 2.0**-52) * (1 + slack)
