"""Pearson's correlation between rows."""

from __future__ import annotations

import math
from typing import Any

from xpdist._base.arrays import Array, Namespace
from xpdist._ir.tracing import frozen
from xpdist._measures.arithmetic import largest, ratio, summed, taming_factor
from xpdist._measures.base import Binding, Setting
from xpdist._measures.inner_product import angular_formula, unit_row
from xpdist._measures.registry import register
from xpdist._measures.weights import WithEmptyRows


def centred_unit_row(xp: Namespace, a: Array, w: Array | None, width: Any) -> tuple[Array, Array]:
    """The row less its mean, at length 1, and whether it is constant."""
    top, depth = (frozen(largest(xp, v if w is None else xp.where(w > 0, v, -math.inf))) for v in (a, -a))
    weight = width if w is None else summed(xp, w)
    tamed = a * taming_factor(xp, xp.maximum(top, depth))
    # The first mean is rounded at the size of the row's offset. The second removes what that leaves.
    shifted = tamed - frozen(ratio(xp, summed(xp, tamed, w), weight, 0.0))
    centred = shifted - ratio(xp, summed(xp, shifted, w), weight, 0.0)
    return unit_row(xp, xp.where(top + depth <= 0, 0.0, centred), w)


@register(
    "correlation", formula="cosine distance of x - mean(x) and y - mean(y)", range=(0, 2), has_similarity=True
)
class Correlation(WithEmptyRows):
    """One minus Pearson's r. A constant row counts as empty."""

    def bind(self, setting: Setting) -> Binding:
        scalars = {"empty": self.empty_similarity(0.0), "width": float(setting.width)}
        return self.weighted(
            setting, lambda w: angular_formula(centred_unit_row, setting.similarity, w | scalars)
        )
