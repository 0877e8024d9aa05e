"""Pieces of formulas, and a check of values, that several measures share."""

from __future__ import annotations

import numpy as np

from xpdist._base.arrays import Array, Namespace, is_cheap_to_read, to_numpy
from xpdist._base.sparse_view import SparseView
from xpdist._ir.tracing import frozen


def summed(xp: Namespace, terms: Array, w: Array | None = None) -> Array:
    return xp.sum(terms if w is None else w * terms, axis=-1, keepdims=True)


def largest(xp: Namespace, terms: Array) -> Array:
    return xp.max(terms, axis=-1, keepdims=True)


def inner(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    # Weighting one factor first keeps a large weight from meeting a product that has underflowed.
    return summed(xp, (a if w is None else w * a) * b)


def squared_distance(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    diff = a - b
    return inner(xp, diff, diff, w)


def ratio(xp: Namespace, numerator: Array, denominator: Array, otherwise: Array | float) -> Array:
    """One division, or `otherwise` where the denominator is 0. The derivative stays finite there."""
    zero = denominator == 0
    return xp.where(zero, otherwise, numerator / xp.where(zero, 1.0, denominator))


def angle_of(xp: Namespace, squared_chord: Array, most: float) -> Array:
    """The angle between two unit vectors. The arcsine is too steep near 4, and so it stops at `most`."""
    return 2 * xp.asin(xp.sqrt(xp.clip(squared_chord, None, most)) * 0.5)


def max_abs(xp: Namespace, a: Array, w: Array | None = None) -> Array:
    """The largest magnitude that the row brings to a weighted sum of squares."""
    return frozen(largest(xp, xp.abs(a) if w is None else xp.abs(a) * xp.sqrt(w)))


def safe_scale(xp: Namespace, magnitude: Array) -> Array:
    """A power of two that brings `magnitude` to where squares can be summed. Scaling by it is exact."""
    edge, step = (2.0**40, 2.0**88) if xp.finfo(magnitude.dtype).bits == 32 else (2.0**300, 2.0**700)
    one = xp.ones_like(magnitude)
    return xp.where(magnitude > edge, one / step, xp.where(magnitude < 1 / edge, one * step, one))


def value_below(values: Array, least: float) -> float | None:
    """The lowest of `values`, if that is below `least` and needs no wait for a GPU. NaN is passed over."""
    if isinstance(values, SparseView):
        # Entries that are repeated or left out may make up for a low one, which is slow to find out.
        suspect = bool((values.matrix.data < least).any())
        return value_below(values.read(slice(0, len(values.span))).data, least) if suspect else None
    if not is_cheap_to_read(values):
        return None
    lowest = float(np.fmin.reduce(to_numpy(values), axis=None, initial=np.inf))
    return lowest if lowest < least else None
