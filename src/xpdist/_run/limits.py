"""Reading what limits a search: `k`, or a bound on the values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Device, Namespace, Precision, is_array, to_library, to_numpy
from xpdist._base.options import flag, whole_number
from xpdist._inputs.plain import plain_array
from xpdist._measures.base import Measure, real_parameter


class Bound(NamedTuple):
    """Each is a float that the dtype holds exactly, or a NumPy array in it with a value for each query."""

    radius: Array
    """The distance to search within."""
    least: Array = None
    """The least similarity, if that is what was given."""

    def placed(self, xp: Namespace, device: Device) -> Bound:
        if isinstance(self.radius, float):
            return self
        return Bound(*(to_library(each, xp, device) for each in self if each is not None))


def asks_similarity(radius: Any, min_similarity: Any) -> bool:
    if (radius is None) == (min_similarity is None):
        raise TypeError(
            f"give exactly one of radius and min_similarity as a bound, not radius={radius!r} and "
            f"min_similarity={min_similarity!r}"
        )
    return min_similarity is not None


def read_bound(
    measure: Measure, dtype: Precision, queries: tuple[int, ...], radius: Any, min_similarity: Any
) -> Bound:
    """The bound for queries of that shape, which is without the features."""
    if min_similarity is None:
        return Bound(_in_dtype("radius", radius, dtype, queries))
    least = _in_dtype("min_similarity", min_similarity, dtype, queries)
    # The search is by distance, widened by the rounding between the two. Similarities then decide.
    radius = measure.distance_at(np.float64(least))
    radius = radius + 16 * float(np.finfo(dtype).eps) * (1 + np.where(np.isinf(radius), 0, np.abs(radius)))
    return Bound(_in_dtype("radius", radius, dtype, queries), least)


def _in_dtype(name: str, bound: Any, dtype: Precision, queries: tuple[int, ...]) -> Array:
    """The bound as the values' dtype holds it. A finite one stays finite."""
    is_one = bound.ndim == 0 if is_array(bound) else isinstance(bound, str) or not hasattr(bound, "__len__")
    values = real_parameter(name, bound) if is_one else _each(name, bound, queries)
    if np.isnan(values).any():
        raise ValueError(f"{name} must be a number, not NaN, which no value is within")
    most = float(np.finfo(dtype).max)
    if is_one:
        return values if np.isinf(values) else float(np.dtype(dtype).type(min(max(values, -most), most)))
    return np.where(np.isinf(values), values, np.clip(values, -most, most)).astype(dtype)


def _each(name: str, bound: Any, queries: tuple[int, ...]) -> Array:
    values = to_numpy(plain_array(bound, name))
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, or one for each query, not values of dtype {values.dtype}")
    if values.shape != queries[-values.ndim :]:
        raise ValueError(
            f"{name} must be a number, or have shape {queries} with one for each query, not {values.shape}"
        )
    return values.astype(np.float64)


def checked_recall(recall: Any) -> float:
    if not 0 < (share := real_parameter("recall", recall)) <= 1:
        raise ValueError(
            f"recall must be a share above 0 and at most 1, such as 0.95, not {recall!r}; "
            "leave it out for an exact search"
        )
    return share


def checked_k(k: Any, pad: Any, m: int, leave_self_out: bool) -> int:
    k, eligible = whole_number("k", k, 0, "a whole number of neighbours"), max(m - leave_self_out, 0)
    if not flag("pad", pad) and k > eligible:
        others = " other than the query itself" if leave_self_out else ""
        raise ValueError(
            f"k={k} is more than the {eligible} rows of the corpus{others}; "
            "lower k, or pass pad=True to fill with index -1 and NaN"
        )
    return k
