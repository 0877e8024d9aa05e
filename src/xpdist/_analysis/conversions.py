"""Turning distances into similarities, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import Array, device_of, is_cheap_to_read, is_symbolic, namespace, plain_arithmetic
from xpdist._base.handles import findable
from xpdist._base.hosting import hosted
from xpdist._measures.arithmetic import value_below
from xpdist._statistics.data import one_of, read_floats
from xpdist._statistics.moments import extremes

Method: TypeAlias = Literal["complement", "reciprocal", "exponential", "minmax"]
_Formulas: TypeAlias = dict[str, Callable[..., Array]]

_TO_SIMILARITY: _Formulas = {
    "complement": lambda xp, d: 1 - d,
    "reciprocal": lambda xp, d: 1 / (1 + d),
    "exponential": lambda xp, d: xp.exp(-d),
    "minmax": lambda xp, d: 1 - _min_max_scaled(d),
}
# These are written so that -0.0 gives no -inf, and 1 no -0.0.
_TO_DISTANCE: _Formulas = {
    "complement": lambda xp, s: 1 - s,
    "reciprocal": lambda xp, s: (1 - s) / xp.abs(s),
    "exponential": lambda xp, s: 0 - xp.log(s),
    "minmax": lambda xp, s: _min_max_scaled(-s),
}


@findable
@hosted()
def to_similarity(d: Any, method: Method = "reciprocal") -> Array:
    """Distances of any shape as similarities, in the reverse order.

    Parameters
    ----------
    method
        ``"reciprocal"`` is 1 / (1 + d) and ``"exponential"`` is exp(-d), both for d ≥ 0. ``"complement"`` is
        1 - d, for bounded distances. ``"minmax"`` is 1 - (d - min) / (max - min), over all finite entries.

    Examples
    --------
    >>> xd.to_similarity([0, 1, 3], "reciprocal")
    array([1.  , 0.5 , 0.25])
    """
    if is_symbolic(d):
        return as_operator("to_similarity", d=d, method=method)
    return _converted(d, "d", method, _TO_SIMILARITY)


@findable
@hosted()
def to_distance(s: Any, method: Method = "complement") -> Array:
    """Similarities of any shape as distances. Each method but the last undoes that of `to_similarity`.

    Parameters
    ----------
    method
        ``"complement"`` is 1 - s. ``"reciprocal"`` is 1 / s - 1 and ``"exponential"`` is -log(s), both for
        s ≥ 0. ``"minmax"`` is (max - s) / (max - min), over all finite entries.
    """
    if is_symbolic(s):
        return as_operator("to_distance", s=s, method=method)
    return _converted(s, "s", method, _TO_DISTANCE)


def _converted(given: Any, name: str, method: str, formulas: _Formulas) -> Array:
    formula = formulas[one_of("method", method, formulas)]
    values = read_floats(given, name, shift=method == "minmax")
    xp = namespace(values)
    with plain_arithmetic(xp, device_of(values)):
        if method in ("reciprocal", "exponential"):
            if not is_cheap_to_read(values):
                values = xp.where(values < 0, xp.nan, values)
            elif (lowest := value_below(values, 0)) is not None:
                raise ValueError(
                    f"{name} holds {lowest:g}, but method {method!r} "
                    "needs values of at least 0; use 'minmax' or 'complement'"
                )
        return formula(xp, values)


def _min_max_scaled(values: Array) -> Array:
    """Maps the finite values onto the range from 0 to 1, or to 0 if they are all equal."""
    xp = namespace(values)
    column = xp.reshape(values, (-1, 1))
    if not is_cheap_to_read(values) or xp.any(xp.isinf(column)):
        column = xp.where(xp.isinf(column), xp.nan, column)
    low, high = (xp.astype(end, values.dtype)[0] for end in extremes(column))
    return (values - xp.where(low == low, low, 0.0)) / xp.where(high > low, high - low, 1.0)
