"""Measures of the angle and overlap between real rows: cosine, angular, correlations, Tanimoto and dot."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    Precision,
    contiguous,
    detached,
    dtype_name,
    is_cheap_to_read,
    to_numpy,
)
from xpdist._base.spans import concatenated
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.windows import windows
from xpdist._ir.formula import Formula, Function
from xpdist._ir.tracing import frozen
from xpdist._measures.arithmetic import (
    angle_of,
    inner,
    largest,
    max_abs,
    ratio,
    safe_scale,
    squared_distance,
    summed,
)
from xpdist._measures.base import Binding, Setting
from xpdist._measures.binary import Jaccard, on_sets
from xpdist._measures.moments import CACHED_BYTES
from xpdist._measures.registry import register
from xpdist._measures.weights import Weighted, WithEmptyRows

# Beyond this squared distance of unit rows, their angle is taken from the antipode.
_NEARLY_OPPOSITE = 3.9


def unit_row(xp: Namespace, a: Array, w: Array | None = None) -> tuple[Array, Array]:
    """The row at length 1, and whether it is empty."""
    top = max_abs(xp, a, w)
    scaled, empty = a * safe_scale(xp, top), top == 0
    inverse_length = 1 / xp.sqrt(xp.where(empty, 1.0, inner(xp, scaled, scaled, w)))
    # An empty row is put far from the sphere, where search will not take it for a candidate.
    return scaled * inverse_length + xp.astype(empty, a.dtype) * 3, empty


def _centred_unit_row(xp: Namespace, a: Array, w: Array | None, width: Any) -> tuple[Array, Array]:
    """The row less its mean, at length 1, and whether it is constant."""
    top, depth = (frozen(largest(xp, v if w is None else xp.where(w > 0, v, -math.inf))) for v in (a, -a))
    weight = width if w is None else summed(xp, w)
    scaled = a * safe_scale(xp, xp.maximum(top, depth))
    # The first mean is rounded at the size of the row's offset. The second removes what that leaves.
    shifted = scaled - frozen(ratio(xp, summed(xp, scaled, w), weight, 0.0))
    centred = shifted - ratio(xp, summed(xp, shifted, w), weight, 0.0)
    return unit_row(xp, xp.where(top + depth <= 0, 0.0, centred), w)


def cosine_distance(xp: Namespace, u: Array, v: Array, w: Array | None, most: float) -> tuple[Array, Array]:
    """One minus the cosine of unit rows, up to `most`, and about the same with no derivative."""
    # Unlike 1 - u.v, half the squared distance keeps its relative accuracy for near-parallel rows.
    half = squared_distance(xp, u, v, w) * 0.5
    # Corrections are held constant, so that the gradient need not compute the distance again.
    clipped = frozen(xp.clip(half, None, most))
    # Rounding would leave rows with no feature in common just off a right angle.
    square = xp.abs(1 - clipped) < _right_angle_rounding(xp, u)
    return half + frozen(xp.where(square, 1.0, clipped) - half), clipped


def cosine_room(xp: Namespace, limit: Array) -> Array:
    """The greatest squared distance of unit rows whose `cosine_distance` may be within `limit`."""
    room = 1 + 2 * _right_angle_rounding(xp, limit)
    return 2 * room * limit + float(xp.finfo(limit.dtype).smallest_normal)


@cache
def _cosine(direction: Function, similarity: bool, invertible: bool) -> Formula:
    """One minus the cosine between rows, which `direction` makes into unit rows as `unit_row` does."""

    def definition(
        xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None, **rest: Any
    ) -> Array:
        (u, a_empty), (v, b_empty) = direction(xp, a, w, **rest), direction(xp, b, w, **rest)
        distance, clipped = cosine_distance(xp, u, v, w, 2.0)
        # NaN stays NaN, even beside an empty row.
        if_empty = (empty if similarity else 1 - empty) + 0 * clipped
        return xp.where(a_empty | b_empty, if_empty, 1 - distance if similarity else distance)

    invert = (lambda distances: 1 - distances) if similarity and invertible else None
    return Formula(definition, monotone=True, surrogate_bound=_cosine_bound, from_distance=invert)


def _right_angle_rounding(xp: Namespace, like: Array) -> float:
    return 12 * float(xp.finfo(like.dtype).eps)


def _cosine_bound(xp: Namespace, limit: Array, empty: Any, **_: Any) -> Array:
    return xp.where((limit >= 1 - empty) | (limit >= 2), math.inf, cosine_room(xp, limit))


def _bind_cosine(measure: WithEmptyRows, setting: Setting, direction: Function, **scalars: float) -> Binding:
    empty = measure.empty_similarity(0.0)
    # Another similarity of empty rows might not come back from its distance exactly.
    formula = _cosine(direction, setting.similarity, invertible=empty in (-1, 0, 1))
    return measure.weighted(setting, formula, empty=empty, **scalars)


@cache
def _ochiai(similarity: bool) -> Function:
    """The cosine of rows of bits, from their counts. Equal cosines get equal values."""

    def definition(xp: Namespace, a: Array, b: Array, empty: Any, width: Any) -> Array:
        both, sizes = summed(xp, a * b), summed(xp, a) * summed(xp, b)
        product = xp.where(sizes == 0, 1.0, sizes)
        # A rational cosine takes one division, so that it meets a bound such as 0.4.
        root = xp.floor(xp.sqrt(product) + 0.5)
        cosine = xp.where(root * root == product, both / root, xp.sqrt(both * both / product))
        if similarity:
            return xp.where(sizes == 0, empty, cosine)
        return xp.where(sizes == 0, 1 - empty, (product - both * both) / product / (1 + cosine))

    return definition


@register("cosine", formula="1 - x·y / (|x| |y|)", range=(0, 2), has_similarity=True, sparse=True)
class Cosine(WithEmptyRows):
    def bind(self, setting: Setting) -> Binding:
        if self.w is None and all(rows.binary and not rows.sparse for rows in setting.operands):
            scalars = {"empty": self.empty_similarity(0.0)}
            return on_sets(setting, Formula(_ochiai(setting.similarity), scalars, monotone=True), {})
        return _bind_cosine(self, setting, unit_row)


@cache
def _angular(similarity: bool) -> Formula:
    def fast_path(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Any:
        (u, a_empty), (v, b_empty) = unit_row(xp, a, w), unit_row(xp, b, w)
        half, clipped = cosine_distance(xp, u, v, w, 2.0)
        turn = angle_of(xp, 2 * half, _NEARLY_OPPOSITE) / math.pi
        turn = turn + xp.where(half == 1, frozen(0.5 - turn), 0.0)
        if_empty = (empty if similarity else 1 - empty) + 0 * clipped
        value = xp.where(a_empty | b_empty, if_empty, 1 - turn if similarity else turn)
        return value, (2 * half >= _NEARLY_OPPOSITE) & ~(a_empty | b_empty)

    def definition(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Array:
        value, opposite = fast_path(xp, a, b, empty, w)
        from_antipode = squared_distance(xp, unit_row(xp, a, w)[0], -unit_row(xp, b, w)[0], w)
        rest = angle_of(xp, from_antipode, _NEARLY_OPPOSITE) / math.pi
        return xp.where(opposite, rest if similarity else 1 - rest, value)

    return Formula(definition, fast_path=fast_path, monotone=True, surrogate_bound=_angular_bound)


def _angular_bound(xp: Namespace, limit: Array, empty: Any, **_: Any) -> Array:
    half_chord = xp.sin(limit * (math.pi / 2 * (1 + _right_angle_rounding(xp, limit))))
    bound = cosine_room(xp, 2 * half_chord * half_chord)
    return xp.where((limit >= 1 - empty) | (limit >= 1) | (bound >= _NEARLY_OPPOSITE), math.inf, bound)


@register(
    "angular", formula="arccos(x·y / (|x| |y|)) / π", range=(0, 1), true_metric=True, has_similarity=True
)
class Angular(WithEmptyRows):
    """An empty row is at a right angle to every row, as for cosine."""

    def bind(self, setting: Setting) -> Binding:
        return self.weighted(setting, _angular(setting.similarity), empty=self.empty_similarity(0.5))


@cache
def _tanimoto(similarity: bool) -> Formula:
    def fast_path(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Any:
        # With the squared distance in place of x.y, near-duplicates keep their relative accuracy.
        apart, squares = squared_distance(xp, a, b, w), inner(xp, a, a, w) + inner(xp, b, b, w)
        if similarity:
            value = xp.clip(ratio(xp, squares - apart, squares + apart, empty), -1 / 3, None)
        else:
            value = xp.clip(ratio(xp, 2 * apart, squares + apart, 1 - empty), None, 4 / 3)
        info = xp.finfo(a.dtype)
        underflowed = squares < float(info.smallest_normal) / float(info.eps) ** 3
        return value, underflowed | (squares > float(info.max) / 8)

    def definition(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Array:
        factor = safe_scale(xp, xp.maximum(max_abs(xp, a, w), max_abs(xp, b, w)))
        return fast_path(xp, a * factor, b * factor, empty, w)[0]

    def overflow_guard(xp: Namespace, a: Array, empty: Any, w: Array | None = None) -> Array:
        return max_abs(xp, a, w) > 0

    return Formula(definition, {}, fast_path, overflow_guard, monotone=True)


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
        return self.weighted(setting, _tanimoto(setting.similarity), empty=empty)


def _has_wide_range(xp: Namespace, w: Array) -> Array:
    """Whether the weights differ by more than a GPU's split of float32 into two float16 can hold."""
    return largest(xp, w) > 2.0**30 * xp.min(xp.where(w > 0, w, math.inf), axis=-1, keepdims=True)


@cache
def _dot(similarity: bool, unread_weights: bool) -> Formula:
    """If the weights could not be read, the kernel checks their range, and may recompute every pair."""

    def or_wide_range(xp: Namespace, flag: Array, w: Array) -> Array:
        return flag | _has_wide_range(xp, w) if unread_weights else flag

    def fast_path(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Any:
        product = inner(xp, a, b, w)
        return product if similarity else 0 - product, or_wide_range(xp, ~xp.isfinite(product), w)

    def definition(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
        # Products that overflow may still cancel to a sum that does not.
        tops = max_abs(xp, a, w), max_abs(xp, b, w)
        extreme = tops[0] * tops[1] > float(xp.finfo(a.dtype).max) * float(xp.finfo(a.dtype).eps)
        a_factor, b_factor = (xp.where(extreme & xp.isfinite(t), safe_scale(xp, t), 1.0) for t in tops)
        return fast_path(xp, a * a_factor, b * b_factor, w)[0] / a_factor / b_factor

    def overflow_guard(xp: Namespace, a: Array, w: Array | None = None) -> Array:
        top = max_abs(xp, a, w)
        return or_wide_range(xp, (safe_scale(xp, top) < 1) & xp.isfinite(top), w)

    formula = Formula(definition, {}, fast_path, overflow_guard, surrogate_bound=lambda xp, top, **_: -top)
    return replace(formula, monotone=True, from_distance=(lambda values: 0 - values) if similarity else None)


@register(
    "dot", "inner_product", formula="-x·y", range=(-math.inf, math.inf), has_similarity=True, sparse=True
)
class Dot(Weighted):
    def distance_at(self, similarity: float) -> float:
        return -similarity

    @property
    def outgrows_float32(self) -> bool:
        w = to_numpy(self.w).astype(float) if self.w is not None and is_cheap_to_read(self.w) else np.empty(0)
        return super().outgrows_float32 or bool(w.size and _has_wide_range(np, w))

    def bind(self, setting: Setting) -> Binding:
        unread = self.w is not None and setting.dtype == "float32" and not is_cheap_to_read(self.w)
        return self.weighted(setting, _dot(setting.similarity, unread))


@register(
    "correlation", formula="cosine distance of x - mean(x) and y - mean(y)", range=(0, 2), has_similarity=True
)
class Correlation(WithEmptyRows):
    """One minus Pearson's r. A constant row counts as empty."""

    def bind(self, setting: Setting) -> Binding:
        return _bind_cosine(self, setting, _centred_unit_row, width=float(setting.width))


def _centred_ranks(rows: Rows, dtype: Precision) -> Array:
    """How many features of its row are below each one, less how many are above: twice its centred rank."""
    xp, values = rows.xp, rows.numbers(rows.precision)
    # Both sorts leave ties in the order of the features, so a feature's place among them cancels.
    orders = (xp.argsort(keys, axis=-1, stable=True) for keys in (detached(values), -detached(values)))
    rising, falling = (xp.argsort(order, axis=-1, stable=False) for order in orders)
    # This keeps NaN, and gives the rows a gradient of 0.
    ranks = xp.where(xp.isnan(values), values, xp.astype(rising - falling, values.dtype))
    return xp.astype(ranks, getattr(xp, dtype), copy=False)


@register(
    "spearman", formula="correlation distance of the ranks within x and y", range=(0, 2), has_similarity=True
)
@dataclass(frozen=True, eq=False, kw_only=True)
class Spearman(WithEmptyRows):
    """One minus Spearman's rho. A constant row counts as empty. It takes no weights."""

    w: ClassVar[None] = None  # type: ignore[misc]

    def bind(self, setting: Setting) -> Binding:
        xp, dtype = setting.xp, setting.dtype

        def ranked(rows: Rows) -> Array:
            parts = [_centred_ranks(part, dtype) for part in windows(rows, CACHED_BYTES)]
            return contiguous(concatenated(xp, parts, axis=-2))

        return Binding(_bind_cosine(self, setting, unit_row).formula, ranked, general=True)
