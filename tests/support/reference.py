"""An independent NumPy float64 reference for every measure, and the accuracy that results must have.

Each entry of `REFERENCES` enrols its measure in the whole suite. Nothing here uses xpdist.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


def gaussian(rng, shape):
    return rng.normal(size=shape)


def sparse_counts(rng, shape):
    return rng.integers(1, 4, size=shape) * (rng.random(shape) < 0.4)


@dataclass(frozen=True)
class Reference:
    distance: Callable
    """(a, b, **params) on float64 rows that broadcast together, reducing the last axis."""
    draw: Callable = gaussian
    """(rng, shape) gives rows in the measure's domain."""
    variants: tuple = ({},)
    """Parameters to test with. A callable value is called with the number of features."""
    scale: Callable | None = None
    """(a, b, **params) gives what errors are measured against. None means the distance itself."""
    similarity: Callable = lambda distance: 1 - distance
    width: int | None = None
    """The number of features, if the measure needs a certain one."""


def unit_scale(a, b, **params):
    return 1.0


def some_weights(width):
    """Unequal weights, of which the second is zero."""
    return (np.arange(width) != 1) * (1 + np.arange(width) % 5) / 4


def divide(numerator, denominator, otherwise):
    with np.errstate(all="ignore"):
        return np.where(denominator == 0, otherwise, numerator / denominator)


def minkowski(a, b, p=2, w=1.0):
    gaps = np.abs(a - b)
    if p == np.inf:
        return np.max(gaps * (np.asarray(w) > 0), axis=-1, initial=0)
    return np.sum(w * gaps**p, axis=-1) ** (1 / p)


def dot(a, b, w=1.0):
    return np.sum(w * a * b, axis=-1)


def cosine(a, b, w=1.0):
    # Extended precision stands in for the digits that 1 - cos loses between near-parallel rows.
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    return (1 - divide(dot(a, b, w), np.sqrt(dot(a, a, w) * dot(b, b, w)), 0)).astype(float)


def tanimoto(a, b, w=1.0):
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    return (1 - divide(dot(a, b, w), dot(a, a, w) + dot(b, b, w) - dot(a, b, w), 0)).astype(float)


def jaccard(a, b, w=1.0):
    return divide(np.sum(w * ((a != 0) ^ (b != 0)), axis=-1), np.sum(w * ((a != 0) | (b != 0)), axis=-1), 0)


PLAIN_AND_WEIGHTED = ({}, {"w": some_weights})

REFERENCES = {
    "minkowski": Reference(
        minkowski, variants=({"p": 3}, {"p": 1.5}, {"p": 1.7}, {"p": 0.5}, {"p": 2.3, "w": some_weights})
    ),
    "manhattan": Reference(lambda a, b, **w: minkowski(a, b, 1, **w), variants=PLAIN_AND_WEIGHTED),
    "euclidean": Reference(minkowski, variants=PLAIN_AND_WEIGHTED),
    "sqeuclidean": Reference(lambda a, b, **w: dot(a - b, a - b, **w), variants=PLAIN_AND_WEIGHTED),
    "chebyshev": Reference(lambda a, b, **w: minkowski(a, b, np.inf, **w), variants=PLAIN_AND_WEIGHTED),
    "cosine": Reference(cosine, variants=PLAIN_AND_WEIGHTED, scale=unit_scale),
    "tanimoto": Reference(tanimoto, variants=PLAIN_AND_WEIGHTED, scale=unit_scale),
    "dot": Reference(
        lambda a, b, **w: -dot(a, b, **w),
        variants=PLAIN_AND_WEIGHTED,
        scale=lambda a, b, **w: np.sqrt(dot(a, a, **w) * dot(b, b, **w)),
        similarity=lambda distance: -distance,
    ),
    "jaccard": Reference(jaccard, sparse_counts, PLAIN_AND_WEIGHTED, unit_scale),
}
