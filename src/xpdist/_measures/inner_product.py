"""Measures of the angle and overlap between real rows: cosine, Tanimoto and the dot product."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from xpdist._base.arrays import Array, Namespace, dtype_name
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._ir.formula import Formula, Function
from xpdist._ir.tracing import frozen
from xpdist._measures.arithmetic import inner, peak, ratio, squared_gap, taming_factor
from xpdist._measures.base import Binding, Setting
from xpdist._measures.binary import Jaccard
from xpdist._measures.registry import register
from xpdist._measures.weights import Weighted, WithEmptyRows


def unit_row(xp: Namespace, a: Array, w: Array | None = None) -> tuple[Array, Array]:
    """The row at length 1, and whether it is empty."""
    top = peak(xp, a, w)
    tamed, empty = a * taming_factor(xp, top), top == 0
    inverse_length = 1 / xp.sqrt(xp.where(empty, 1.0, inner(xp, tamed, tamed, w)))
    # An empty row is put far from the sphere, where search will not take it for a candidate.
    return tamed * inverse_length + xp.astype(empty, a.dtype) * 3, empty


def angular_formula(direction: Function, similarity: bool, parameters: dict[str, Any]) -> Formula:
    """One minus the cosine between rows, which `direction` makes into unit rows as `unit_row` does."""
    # Another similarity of empty rows might not come back from its distance exactly.
    from_distance = _complement if similarity and parameters["empty"] in (-1, 0, 1) else None
    definition = _angular(direction, similarity)
    return Formula(
        definition, parameters, monotone=True, surrogate_bound=_angular_reach, from_distance=from_distance
    )


def _complement(distances: Array) -> Array:
    return 1 - distances


@cache
def _angular(direction: Function, similarity: bool) -> Function:
    def definition(
        xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None, **rest: Any
    ) -> Array:
        (u, a_empty), (v, b_empty) = direction(xp, a, w, **rest), direction(xp, b, w, **rest)
        # Unlike 1 - u.v, half the squared gap keeps its relative accuracy for near-parallel rows.
        half = squared_gap(xp, u, v, w) * 0.5
        # Corrections are frozen, so the gradient does not depend on the gap and need not compute it again.
        clipped = frozen(xp.clip(half, None, 2.0))
        # Its rounding would leave rows with no feature in common just off a right angle.
        square = xp.abs(1 - clipped) < _right_angle_rounding(xp, a)
        distance = half + frozen(xp.where(square, 1.0, clipped) - half)
        return xp.where(
            a_empty | b_empty,
            # NaN stays NaN, even beside an empty row.
            (empty if similarity else 1 - empty) + 0 * clipped,
            1 - distance if similarity else distance,
        )

    return definition


def _right_angle_rounding(xp: Namespace, like: Array) -> float:
    return 12 * float(xp.finfo(like.dtype).eps)


def _angular_reach(xp: Namespace, limit: Array, empty: Any, **_: Any) -> Array:
    room = 1 + 2 * _right_angle_rounding(xp, limit)
    everything = (limit >= 1 - empty) | (limit >= 2)
    return xp.where(everything, math.inf, 2 * room * limit + float(xp.finfo(limit.dtype).smallest_normal))


@register("cosine", formula="1 - x·y / (|x| |y|)", range=(0, 2), has_similarity=True, sparse=True)
class Cosine(WithEmptyRows):
    def bind(self, setting: Setting) -> Binding:
        empty = {"empty": self.empty_similarity(0.0)}
        return self.weighted(setting, lambda w: angular_formula(unit_row, setting.similarity, w | empty))


@cache
def _tanimoto(similarity: bool) -> dict[str, Any]:
    def shortcut(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Any:
        # With the squared gap in place of x.y, near-duplicates keep their relative accuracy.
        gap, squares = squared_gap(xp, a, b, w), inner(xp, a, a, w) + inner(xp, b, b, w)
        if similarity:
            value = xp.clip(ratio(xp, squares - gap, squares + gap, empty), -1 / 3, None)
        else:
            value = xp.clip(ratio(xp, 2 * gap, squares + gap, 1 - empty), None, 4 / 3)
        info = xp.finfo(a.dtype)
        underflowed = squares < float(info.smallest_normal) / float(info.eps) ** 3
        return value, underflowed | (squares > float(info.max) / 8)

    def definition(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Array:
        factor = taming_factor(xp, xp.maximum(peak(xp, a, w), peak(xp, b, w)))
        return shortcut(xp, a * factor, b * factor, empty, w)[0]

    def hazard(xp: Namespace, a: Array, empty: Any, w: Array | None = None) -> Array:
        return peak(xp, a, w) > 0

    return {"definition": definition, "fast_path": shortcut, "overflow_guard": hazard}


@register(
    "tanimoto", formula="1 - x·y / (x·x + y·y - x·y)", range=(0, 4 / 3), has_similarity=True, sparse=True
)
class Tanimoto(WithEmptyRows):
    """Jaccard's measure extended to real rows."""

    def check(self, rows: Rows) -> None:
        super().check(rows)
        if not isinstance(rows, ArrayRows) or dtype_name(rows.array.dtype) != "uint8":
            return
        # Even on a GPU this is worth a wait: packed bits read as counts give plausible, wrong answers.
        if math.prod(rows.shape) and (top := int(rows.xp.max(rows.array))) > 1:
            raise ValueError(
                f"{rows.name} is uint8 with values up to {top}, which is ambiguous for tanimoto. For packed "
                "fingerprints pass xd.Bits(packed, n_bits, bitorder=...), for counts use metric='ruzicka', "
                "and for the dot-product form cast it to float32."
            )

    def bind(self, setting: Setting) -> Binding:
        empty = self.empty_similarity(0.0)
        if all(rows.binary for rows in setting.operands):
            return Jaccard(w=self.w, empty=empty).bind(setting)
        functions = _tanimoto(setting.similarity)
        return self.weighted(
            setting, lambda w: Formula(parameters=w | {"empty": empty}, monotone=True, **functions)
        )


@cache
def _dot(similarity: bool) -> dict[str, Any]:
    def shortcut(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Any:
        product = inner(xp, a, b, w)
        return product if similarity else 0 - product, ~xp.isfinite(product)

    def definition(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
        # Products that overflow may still cancel to a sum that does not.
        tops = peak(xp, a, w), peak(xp, b, w)
        extreme = tops[0] * tops[1] > float(xp.finfo(a.dtype).max) * float(xp.finfo(a.dtype).eps)
        a_factor, b_factor = (xp.where(extreme & xp.isfinite(t), taming_factor(xp, t), 1.0) for t in tops)
        return shortcut(xp, a * a_factor, b * b_factor, w)[0] / a_factor / b_factor

    def hazard(xp: Namespace, a: Array, w: Array | None = None) -> Array:
        top = peak(xp, a, w)
        return (taming_factor(xp, top) < 1) & xp.isfinite(top)

    def reach(xp: Namespace, limit: Array, w: Array | None = None) -> Array:
        return -limit

    functions = {
        "definition": definition,
        "fast_path": shortcut,
        "overflow_guard": hazard,
        "surrogate_bound": reach,
    }
    return functions | {"from_distance": (lambda distances: 0 - distances) if similarity else None}


@register(
    "dot", "inner_product", formula="-x·y", range=(-math.inf, math.inf), has_similarity=True, sparse=True
)
class Dot(Weighted):
    def distance_at(self, similarity: float) -> float:
        return -similarity

    def bind(self, setting: Setting) -> Binding:
        functions = _dot(setting.similarity)
        return self.weighted(setting, lambda w: Formula(parameters=w, monotone=True, **functions))
