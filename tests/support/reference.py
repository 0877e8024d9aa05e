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


def on_cells(formula):
    """A distance from the weight of the features in both rows, only x, only y, and neither."""

    def distance(x, y, w=1.0, **params):
        x, y = x != 0, y != 0
        return formula(*(np.sum(w * cell, axis=-1) for cell in (x & y, x & ~y, ~x & y, ~x & ~y)), **params)

    return distance


def binary(formula, *variants):
    return Reference(on_cells(formula), sparse_counts, (*PLAIN_AND_WEIGHTED, *variants), unit_scale)


def mismatches(a, b, w=1.0):
    return np.sum(w * (a != b), axis=-1)


def correlation(a, b, w=1.0):
    w = w * np.ones(a.shape[-1])

    def centred(rows):
        rows, counted = rows.astype(np.longdouble), rows[..., w > 0]
        constant = counted.max(-1, initial=-np.inf) <= counted.min(-1, initial=np.inf)
        return (rows - divide(np.sum(w * rows, -1), w.sum(), 0)[..., None]) * ~constant[..., None]

    return cosine(centred(a), centred(b), w)


def spearman(a, b):
    def ranks(rows):
        own, others = rows[..., :, None], rows[..., None, :]
        return np.where(np.isnan(rows), np.nan, (others < own).sum(-1) + ((others == own).sum(-1) + 1) / 2)

    return correlation(ranks(a), ranks(b))


def angular(a, b, w=1.0):
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    u, v = (rows / np.sqrt(dot(rows, rows, w))[..., None] for rows in (a, b))
    angle = 2 * np.arctan2(np.sqrt(dot(u - v, u - v, w)), np.sqrt(dot(u + v, u + v, w)))
    return np.where(dot(a, a, w) * dot(b, b, w) == 0, 0.5, angle / np.pi).astype(float)


def hellinger(a, b):
    u, v = (np.sqrt(rows / rows.sum(-1, keepdims=True, dtype=np.longdouble)) for rows in (a, b))
    return np.where(a.any(-1) | b.any(-1), np.sqrt(dot(u - v, u - v) / 2), 0).astype(float)


def some_precisions(width):
    """A well-conditioned inverse covariance matrix with no zero in it."""
    places = np.arange(width)
    return 0.5 ** np.abs(places[:, None] - places) * np.outer(1 + places % 3, 1 + places % 3)


def jensenshannon(a, b):
    p, q = (rows.astype(np.longdouble) / rows.astype(np.longdouble).sum(-1, keepdims=True) for rows in (a, b))
    entropies = (np.where(r == 0, 0, r * np.log(2 * r / (p + q))).sum(-1) for r in (p, q))
    return np.sqrt(np.maximum(sum(entropies), 0) / 2).astype(float)


def nan_euclidean(a, b):
    known = ~np.isnan(a) & ~np.isnan(b)
    return np.sqrt(np.sum(np.where(known, a - b, 0) ** 2, -1) * a.shape[-1] / known.sum(-1))


def haversine(a, b):
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    rings, turn = np.cos(a[..., 0]) * np.cos(b[..., 0]), (a[..., 1] - b[..., 1]) / 2
    near = np.sin((a[..., 0] - b[..., 0]) / 2) ** 2 + rings * np.sin(turn) ** 2
    far = np.sin((a[..., 0] + b[..., 0]) / 2) ** 2 + rings * np.cos(turn) ** 2
    return (2 * np.arctan2(np.sqrt(near), np.sqrt(far))).astype(float)


def amounts(rng, shape):
    """Values that are not negative, with zeros everywhere but in the first feature."""
    return rng.exponential(size=shape) * ((rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 0))


def with_gaps(rng, shape):
    """NaN here and there, except in the first feature."""
    return np.where((rng.random(shape) < 0.8) | (np.arange(shape[-1]) == 0), rng.normal(size=shape), np.nan)


def places(rng, shape):
    return rng.uniform(-1, 1, size=shape) * [np.pi / 2, np.pi]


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
    "dice": binary(lambda a, b, c, d: divide(b + c, 2 * a + b + c, 1)),
    "tversky": binary(
        lambda a, b, c, d, alpha=1, beta=1: 1 - divide(a, a + alpha * b + beta * c, 0),
        {"alpha": 0.75, "beta": 0.25},
    ),
    "rogerstanimoto": binary(lambda a, b, c, d: divide(2 * (b + c), a + d + 2 * (b + c), 0)),
    "russellrao": binary(lambda a, b, c, d: divide(b + c + d, a + b + c + d, 0)),
    "sokalsneath": binary(lambda a, b, c, d: divide(2 * (b + c), a + 2 * (b + c), 0)),
    "yule": binary(lambda a, b, c, d: divide(2 * b * c, a * d + b * c, 0)),
    "hamming": Reference(
        lambda a, b, w=1.0: divide(mismatches(a, b, w), np.sum(w * np.ones(a.shape[-1])), 0),
        sparse_counts,
        PLAIN_AND_WEIGHTED,
        unit_scale,
    ),
    "hamming_count": Reference(mismatches, sparse_counts, PLAIN_AND_WEIGHTED),
    "correlation": Reference(correlation, variants=PLAIN_AND_WEIGHTED, scale=unit_scale),
    "spearman": Reference(spearman, scale=unit_scale),
    "angular": Reference(angular, variants=PLAIN_AND_WEIGHTED, scale=unit_scale),
    "hellinger": Reference(hellinger, amounts, scale=unit_scale),
    "seuclidean": Reference(
        lambda a, b, V: minkowski(a, b, 2, 1 / V), variants=({"V": lambda width: 0.5 + some_weights(width)},)
    ),
    "mahalanobis": Reference(
        lambda a, b, VI: np.sqrt(dot((a - b) @ VI, a - b)), variants=({"VI": some_precisions},)
    ),
    "canberra": Reference(
        lambda a, b, w=1.0: np.sum(w * divide(np.abs(a - b), np.abs(a) + np.abs(b), 0), axis=-1),
        variants=PLAIN_AND_WEIGHTED,
    ),
    "braycurtis": Reference(
        lambda a, b, **w: divide(minkowski(a, b, 1, **w), minkowski(a, -b, 1, **w), 0),
        amounts,
        PLAIN_AND_WEIGHTED,
        unit_scale,
    ),
    "ruzicka": Reference(
        lambda a, b, **w: 1 - divide(dot(np.minimum(a, b), 1, **w), dot(np.maximum(a, b), 1, **w), 0),
        amounts,
        PLAIN_AND_WEIGHTED,
        unit_scale,
    ),
    "jensenshannon": Reference(jensenshannon, amounts, scale=unit_scale),
    "nan_euclidean": Reference(nan_euclidean, with_gaps),
    "haversine": Reference(haversine, places, scale=unit_scale, width=2),
}
