"""Where each column's values lie on the line of floats, and the formula's parameters that go with that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Namespace, Precision
from xpdist._inputs.labels import HostArray
from xpdist._inputs.offsets import Exact, fraction
from xpdist._measures.gower.attributes import Attribute


class Scale(NamedTuple):
    """A value v lies at (v - origin) * unit or, in a log column, at log(v / origin).

    The unit is a power of two, and the origin is used only where it is near, so that neither rounds.
    """

    origin: Exact = 0
    unit: float = 1.0
    low: float = 0.0
    high: float = 1.0
    span: float = 1.0
    """Where the ends of the range lie, and the distance between them before they were rounded."""


_AS_IT_IS = Scale()


def scale_of(attribute: Attribute, dtype: Precision, narrowing: bool) -> Scale:
    if attribute.levels is not None:
        last = float(max(len(attribute.levels) - 1, 1))
        return Scale(high=last, span=last)
    if attribute.by_label or attribute.bounds is None:
        return _AS_IT_IS
    low, high = attribute.bounds
    if attribute.kind == "log":
        top = float(log_ratio(np, np.float64(high), np.float64(low))) or 1.0
        return Scale(float(low), high=top, span=top)
    floats = _is_float(low) and _is_float(high)
    moderate = 2.0**40 if dtype == "float32" else 2.0**400
    if floats and not narrowing and 1 / moderate < high - low < moderate:
        return Scale(0, 1.0, float(low), float(high), float(high - low))
    low, high = fraction(low), fraction(high)
    span, unit = high - low, fraction(1)
    origin = low if (narrowing or not floats) and abs(low) > 4 * span else 0
    if not 1 / moderate < span < moderate:
        exponent = span.numerator.bit_length() - span.denominator.bit_length()
        unit = fraction(2) ** -min(max(exponent, -1000), 1000)
    return Scale(origin, float(unit), *(float(size * unit) for size in (low - origin, high - origin, span)))


def _is_float(end: Exact) -> bool:
    return isinstance(end, float) or (isinstance(end, int) and abs(end) < 2**52)


def log_ratio(xp: Namespace, values: Array, origin: Array) -> Array:
    """log(values / origin), to full precision near the origin as well. The values must be positive."""
    near = (values >= origin / 2) & (values / 2 <= origin)
    return xp.where(
        near, xp.log1p((xp.where(near, values, origin) - origin) / origin), xp.log(values) - xp.log(origin)
    )


def parameters(
    attributes: Sequence[Attribute], scales: Sequence[Scale], dtype: Precision, floor: bool
) -> dict[str, HostArray]:
    """The arguments of the formula. A `floor` is needed if both rows may hold labels that match nothing."""
    info = np.finfo(dtype)
    eps = float(info.eps)
    by_label = np.array([attribute.by_label for attribute in attributes], dtype=bool)
    weights = np.array([attribute.weight for attribute in attributes])
    # Only their ratios matter. Below eps, the steepest slope takes even the least gap to its cap.
    weights = np.ldexp(weights, -math.frexp(weights.max(initial=0))[1])
    weights = np.maximum(weights, float(info.smallest_normal) ** 0.45) * eps
    low, high, span = np.array([end for scale in scales for end in scale[2:]]).reshape(-1, 3).T
    with np.errstate(all="ignore"):
        reached = high.astype(dtype) - low.astype(dtype)
    span = np.where(abs(reached - span) <= 16 * eps * span, reached, span).astype(dtype)
    slope = (weights / span).astype(dtype)
    # The weight is rounded as the term of the whole range is, so that this is exactly 1 and never more.
    w = slope * span
    found = {
        "w": w,
        "slope": np.where(by_label, info.max, slope),
        "cap": np.where(by_label, w, np.inf),
    }
    asymmetric = [attribute.kind == "asymmetric" for attribute in attributes]
    if floor or any(asymmetric):
        found["floor"] = np.where(asymmetric, 1, -np.inf).astype(dtype)
    return found
