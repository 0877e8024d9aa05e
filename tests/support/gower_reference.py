"""Gower's distance from its definition, one pair and one column at a time, in exact arithmetic."""

import math
from fractions import Fraction

import numpy as np


def _missing(value):
    return value is None or value != value


def gower(
    x, y, *, fit=None, nominal=(), ordinal=None, asymmetric=(), log=(), ignore=(), weights=None, ranges=None
):
    x, y = np.asarray(x).tolist(), np.asarray(y).tolist()
    fit = x + y if fit is None else np.asarray(fit).tolist()
    ordinal, weights, ranges = ordinal or {}, weights or {}, ranges or {}

    def term_of(column):
        if column in ordinal:
            levels = list(ordinal[column])
            return lambda a, b: abs(levels.index(a) - levels.index(b)) / max(len(levels) - 1, 1)
        if column in asymmetric:
            return lambda a, b: a != b if a or b else None
        seen = ranges.get(column) or [row[column] for row in fit if not _missing(row[column])]
        if column in nominal or len(set(seen)) < 2:
            return lambda a, b: a != b

        def gap(a, b):
            a, b = sorted((Fraction(a), Fraction(b)))
            return math.log1p((b - a) / a) if column in log else b - a

        whole = gap(min(seen), max(seen))
        return lambda a, b: float(gap(a, b) / whole)

    terms = {column: term_of(column) for column in range(len(x[0])) if column not in ignore}

    def distance(a, b):
        found = [
            (weights.get(column, 1), term(a[column], b[column]))
            for column, term in terms.items()
            if not _missing(a[column]) and not _missing(b[column])
        ]
        found = [(weight, term) for weight, term in found if term is not None]
        total = math.fsum(weight for weight, _ in found)
        return math.fsum(weight * term for weight, term in found) / total if total else math.nan

    return np.array([[distance(a, b) for b in y] for a in x])


KINDS = {
    "nominal": [1, 6],
    "ordinal": {2: [30, 10, 20, 5]},
    "asymmetric": [3],
    "log": [4],
    "ignore": [5],
    "weights": {0: 2, 1: 0.5, 3: 3, 7: 0},
}


def mixed_rows(count, seed, missing=0.15):
    """Rows for `KINDS`, whose values float32 holds."""
    rng = np.random.default_rng(seed)
    rows = np.column_stack(
        [
            rng.normal(5, 3, count),
            rng.choice([0.25, 0.5, -7], count),
            rng.choice([30, 10, 20], count),
            rng.integers(0, 2, count),
            rng.lognormal(0, 2, count),
            np.full(count, np.inf),
            rng.integers(0, 4, count),
            rng.normal(size=count),
            np.full(count, 7),
        ]
    )
    return np.where(rng.random(rows.shape) < missing, np.nan, rows).astype("float32").astype("float64")
