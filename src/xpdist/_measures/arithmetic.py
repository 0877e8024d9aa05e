"""Pieces of formulas that several measures share."""

from __future__ import annotations

from xpdist._base.arrays import Array, Namespace
from xpdist._ir.tracing import frozen


def summed(xp: Namespace, terms: Array, w: Array | None = None) -> Array:
    return xp.sum(terms if w is None else w * terms, axis=-1, keepdims=True)


def largest(xp: Namespace, terms: Array) -> Array:
    return xp.max(terms, axis=-1, keepdims=True)


def inner(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    # Weighting one factor first keeps a large weight from meeting a product that has underflowed.
    return summed(xp, (a if w is None else w * a) * b)


def squared_gap(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    gap = a - b
    return inner(xp, gap, gap, w)


def ratio(xp: Namespace, numerator: Array, denominator: Array, otherwise: Array | float) -> Array:
    """One division, or `otherwise` where the denominator is 0. The derivative stays finite there."""
    zero = denominator == 0
    return xp.where(zero, otherwise, numerator / xp.where(zero, 1.0, denominator))


def peak(xp: Namespace, a: Array, w: Array | None = None) -> Array:
    """The largest magnitude that the row brings to a weighted sum of squares."""
    return frozen(largest(xp, xp.abs(a) if w is None else xp.abs(a) * xp.sqrt(w)))


def taming_factor(xp: Namespace, magnitude: Array) -> Array:
    """A power of two that brings `magnitude` to where squares can be summed. Scaling by it is exact."""
    edge, step = (2.0**40, 2.0**88) if xp.finfo(magnitude.dtype).bits == 32 else (2.0**300, 2.0**700)
    one = xp.ones_like(magnitude)
    return xp.where(magnitude > edge, one / step, xp.where(magnitude < 1 / edge, one * step, one))
