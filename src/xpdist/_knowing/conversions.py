"""Turning distances into similarities, and back."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from xpdist._arrays import (
    Array,
    detached,
    device_of,
    is_cheap_to_read,
    is_symbolic,
    namespace,
    plain_arithmetic,
)
from xpdist._calls.symbolic import as_operator
from xpdist._knowing.data import one_of, read_floats
from xpdist._knowing.shortcuts import extremes

Method: TypeAlias = Literal["complement", "reciprocal", "exponential", "minmax"]

_METHODS = ("complement", "reciprocal", "exponential", "minmax")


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
    one_of("method", method, _METHODS)
    d = read_floats(d, "d")
    xp = namespace(d)
    with plain_arithmetic(xp, device_of(d)):
        if method == "complement":
            return 1 - d
        if method == "minmax":
            return 1 - _stretched(d)
        d = _not_negative(d, "d", method)
        return 1 / (1 + d) if method == "reciprocal" else xp.exp(-d)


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
    one_of("method", method, _METHODS)
    s = read_floats(s, "s")
    xp = namespace(s)
    with plain_arithmetic(xp, device_of(s)):
        if method == "complement":
            return 1 - s
        if method == "minmax":
            return _stretched(-s)
        s = xp.abs(_not_negative(s, "s", method))
        return (1 - s) / s if method == "reciprocal" else 0 - xp.log(s)


def _not_negative(values: Array, name: str, method: str) -> Array:
    xp, negative = namespace(values), values < 0
    if not is_cheap_to_read(values):
        return xp.where(negative, xp.nan, values)
    if xp.any(negative):
        raise ValueError(
            f"{name} holds {float(xp.min(detached(values)[negative])):g}, but method {method!r} needs values "
            "of at least 0; use 'minmax' or 'complement'"
        )
    return values


def _stretched(values: Array) -> Array:
    """With the finite values from 0 to 1. If those are all equal, they are 0."""
    xp = namespace(values)
    low, high = (end[0] for end in extremes(xp.reshape(xp.where(xp.isinf(values), xp.nan, values), (-1, 1))))
    return (values - xp.where(low == low, low, 0.0)) / xp.where(high > low, high - low, 1.0)
