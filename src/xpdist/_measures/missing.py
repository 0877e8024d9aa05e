"""The Euclidean distance between rows with missing values."""

from __future__ import annotations

import math
from typing import Any

from xpdist._base.arrays import Array, Namespace
from xpdist._ir.formula import Formula
from xpdist._measures.arithmetic import summed
from xpdist._measures.base import Binding, Measure, Setting, on_numbers
from xpdist._measures.minkowski import minkowski_formula
from xpdist._measures.registry import register

_EUCLIDEAN: Any = minkowski_formula(2)


def _known_differences(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    """The differences, with 0 where a value is missing, and how many are known."""
    known = (a == a) & (b == b)
    return xp.where(known, a - b, 0.0), summed(xp, xp.astype(known, a.dtype))


def _scaled_up(xp: Namespace, distance: Array, known: Array, width: Any) -> Array:
    scaled = distance * xp.sqrt(width / xp.clip(known, 1.0, None))
    return xp.where((known == 0) & (width > 0), math.nan, scaled)


def _definition(xp: Namespace, a: Array, b: Array, width: Any) -> Array:
    diffs, known = _known_differences(xp, a, b)
    return _scaled_up(xp, _EUCLIDEAN.definition(xp, diffs, 0.0), known, width)


def _fast_path(xp: Namespace, a: Array, b: Array, width: Any) -> tuple[Array, Array]:
    diffs, known = _known_differences(xp, a, b)
    distance, recompute = _EUCLIDEAN.fast_path(xp, diffs, 0.0)
    return _scaled_up(xp, distance, known, width), recompute


@register("nan_euclidean", formula="√(d / present · Σ (x - y)²) over the features present in both")
class NanEuclidean(Measure):
    """NaN marks a missing value. Rows with no feature in common give NaN."""

    def bind(self, setting: Setting) -> Binding:
        formula = Formula(_definition, {"width": float(setting.width)}, _fast_path, _EUCLIDEAN.overflow_guard)
        return on_numbers(formula, setting)
