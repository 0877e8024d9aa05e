"""Reading what limits a search: `k`, or a bound on the values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._base.options import flag, whole_number
from xpdist._measures.base import Measure, real_parameter


def asks_similarity(radius: Any, min_similarity: Any) -> bool:
    if (radius is None) == (min_similarity is None):
        raise TypeError(
            f"within() takes exactly one of radius and min_similarity, not radius={radius!r} and "
            f"min_similarity={min_similarity!r}"
        )
    return min_similarity is not None


def read_limits(
    measure: Measure, dtype: Precision, radius: Any, min_similarity: Any
) -> tuple[float, float | None]:
    """The distance to search within, and the least similarity if that is what was given."""
    least = None if min_similarity is None else _in_dtype("min_similarity", min_similarity, dtype)
    if least is not None:
        # The search is by distance, widened by the rounding between the two. Similarities then decide.
        radius = measure.distance_at(least)
        if math.isfinite(radius):
            radius += 16 * float(np.finfo(dtype).eps) * (1 + abs(radius))
    return _in_dtype("radius", radius, dtype), least


def _in_dtype(name: str, bound: Any, dtype: Precision) -> float:
    """The bound as the values' dtype holds it. A finite one stays finite."""
    value, most = real_parameter(name, bound), float(np.finfo(dtype).max)
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN, which no value is within")
    return value if math.isinf(value) else float(np.dtype(dtype).type(min(max(value, -most), most)))


def checked_k(k: Any, pad: Any, m: int, leave_self_out: bool) -> int:
    k, eligible = whole_number("k", k, 0, "a whole number of neighbours"), max(m - leave_self_out, 0)
    if not flag("pad", pad) and k > eligible:
        others = " other than the query itself" if leave_self_out else ""
        raise ValueError(
            f"k={k} is more than the {eligible} rows of the corpus{others}; "
            "lower k, or pass pad=True to fill with index -1 and NaN"
        )
    return k
