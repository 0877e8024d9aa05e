"""Measures for counts and proportions: Canberra, Bray-Curtis, Ruzicka, Jensen-Shannon and Hellinger."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from xpdist._base.arrays import Array, Namespace
from xpdist._inputs.rows import Rows
from xpdist._ir.formula import Formula
from xpdist._ir.tracing import frozen
from xpdist._measures.arithmetic import largest, max_abs, ratio, safe_scale, summed, value_below
from xpdist._measures.base import Binding, Measure, Setting, on_numbers, real_parameter
from xpdist._measures.binary import Jaccard
from xpdist._measures.inner_product import cosine_distance, cosine_room, unit_row
from xpdist._measures.minkowski import manhattan
from xpdist._measures.registry import register
from xpdist._measures.weights import Weighted, WithEmptyRows

_DISTRIBUTIONS = "each row must be counts or probabilities"


def _half_of_largest(xp: Namespace, like: Array) -> float:
    return float(xp.finfo(like.dtype).max) / 2


def _least_precise(xp: Namespace, like: Array) -> float:
    return float(xp.finfo(like.dtype).smallest_normal) / float(xp.finfo(like.dtype).eps)


def _canberra_fast_path(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> tuple[Array, Array]:
    size = xp.abs(a) + xp.abs(b)
    value = summed(xp, xp.abs(a - b) / xp.where(size == 0, 1.0, size), w)
    return value, xp.maximum(max_abs(xp, a), max_abs(xp, b)) > _half_of_largest(xp, a)


def _canberra(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    factor = xp.where(xp.abs(a) + xp.abs(b) > _half_of_largest(xp, a), 0.25, xp.ones_like(a))
    return _canberra_fast_path(xp, a * factor, b * factor, w)[0]


@register("canberra", formula="Σ w |x - y| / (|x| + |y|)", true_metric=True)
class Canberra(Weighted):
    def bind(self, setting: Setting) -> Binding:
        return self.weighted(setting, Formula(_canberra, fast_path=_canberra_fast_path))


@cache
def _scale_free(quotient: Callable[..., tuple[Array, Array]], similarity: bool) -> Formula:
    """The formula of the distance part / whole, where `quotient` gives those two sums."""

    def fast_path(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Any:
        part, whole = quotient(xp, a, b, w)
        if similarity:
            value = ratio(xp, whole - part, whole, xp.where(part == 0, empty, -math.inf))
        else:
            value = ratio(xp, part, whole, xp.where(part == 0, 1 - empty, math.inf))
        # Sums of the least numbers are exact, but their products with weights are not.
        overflowed = ~(part + whole < math.inf)
        return value, overflowed if w is None else overflowed | (part + whole < _least_precise(xp, a))

    def definition(xp: Namespace, a: Array, b: Array, empty: Any, w: Array | None = None) -> Array:
        factor = safe_scale(xp, xp.maximum(max_abs(xp, a), max_abs(xp, b)))
        return fast_path(xp, a * factor, b * factor, empty, w)[0]

    def overflow_guard(xp: Namespace, a: Array, empty: Any, w: Array | None = None) -> Array:
        size = summed(xp, xp.abs(a), w)
        huge = size > _half_of_largest(xp, a) / 8
        return huge if w is None else huge | ((size < _least_precise(xp, a)) & (max_abs(xp, a) > 0))

    return Formula(definition, {}, fast_path, overflow_guard)


def _bray_curtis(xp: Namespace, a: Array, b: Array, w: Array | None) -> tuple[Array, Array]:
    return manhattan(xp, a, b, w), summed(xp, xp.abs(a + b), w)


@register("braycurtis", formula="Σ w |x - y| / Σ w |x + y|", has_similarity=True, sparse=True)
class BrayCurtis(WithEmptyRows):
    """It is at most 1 on rows with no negative values."""

    def bind(self, setting: Setting) -> Binding:
        formula = _scale_free(_bray_curtis, setting.similarity)
        return self.weighted(setting, formula, empty=self.empty_similarity(1.0))


def _without_negatives(binding: Binding, metric: str, way_out: str) -> Binding:
    def encode(rows: Rows) -> Array:
        values = binding.encode(rows)
        if (lowest := value_below(values, 0)) is not None:
            raise ValueError(
                f"{rows.name} holds {lowest:g}, but {metric} takes no negative values; {way_out}"
            )
        return values

    return replace(binding, encode=encode)


def _has_negative(xp: Namespace, a: Array) -> Array:
    """Rows on a GPU are not checked, so a formula must give NaN for those with a negative value."""
    return largest(xp, -a) > 0


def _ruzicka(xp: Namespace, a: Array, b: Array, w: Array | None) -> tuple[Array, Array]:
    # Twice the sum of the maxima is the rows' own sums plus their L1 distance, so one accumulator is enough.
    l1, sums = manhattan(xp, a, b, w), summed(xp, a, w) + summed(xp, b, w)
    # Those round differently, which would leave rows with no feature in common just off distance 1.
    shared = frozen(sums - l1)
    l1 = l1 + xp.where(shared < 12 * float(xp.finfo(a.dtype).eps) * sums, shared, 0.0)
    outside = _has_negative(xp, a) | _has_negative(xp, b)
    return 2 * l1, xp.where(outside, math.nan, sums + l1)


@register(
    "ruzicka",
    formula="1 - Σ w min(x, y) / Σ w max(x, y)",
    range=(0, 1),
    true_metric=True,
    has_similarity=True,
    sparse=True,
)
class Ruzicka(WithEmptyRows):
    """Jaccard's measure extended to counts, which RDKit calls Tanimoto."""

    def bind(self, setting: Setting) -> Binding:
        empty = self.empty_similarity(0.0)
        if all(rows.binary for rows in setting.operands):
            return Jaccard(w=self.w, empty=empty).bind(setting)
        binding = self.weighted(setting, _scale_free(_ruzicka, setting.similarity), empty=empty)
        return _without_negatives(binding, "ruzicka", "'tanimoto' and 'braycurtis' do")


def _proportions(xp: Namespace, a: Array) -> tuple[Array, Array]:
    top = max_abs(xp, a)
    scaled = a * safe_scale(xp, top)
    return scaled / xp.where(top == 0, 1.0, summed(xp, scaled)), top == 0


def _jensen_shannon(xp: Namespace, a: Array, b: Array, log_base: Any) -> Array:
    (p, a_empty), (q, b_empty) = _proportions(xp, a), _proportions(xp, b)
    # p / m is 1 + tilt, and q / m is 1 - tilt. Written so, the error shrinks with the distance.
    tilt = (p - q) / xp.where(p + q == 0, 1.0, p + q)
    terms = p * xp.log1p(xp.where(tilt > -1, tilt, 0.0)) + q * xp.log1p(xp.where(tilt < 1, -tilt, 0.0))
    distance = xp.sqrt(xp.clip(summed(xp, terms) * 0.5, 0.0, math.log(2)) / log_base)
    return xp.where((a_empty ^ b_empty) | _has_negative(xp, a) | _has_negative(xp, b), math.nan, distance)


@register(
    "jensenshannon",
    formula="√(KL(p, m) / 2 + KL(q, m) / 2) for p = x / Σx, q = y / Σy, m = (p + q) / 2",
    range=(0, math.sqrt(math.log(2))),
    true_metric=True,
)
@dataclass(frozen=True, eq=False, kw_only=True)
class JensenShannon(Measure):
    """`base` is that of the logarithm. An all-zero row is no distribution: NaN, except from another."""

    base: float | None = None

    def __post_init__(self) -> None:
        if self.base is not None and not 1 < real_parameter("base", self.base) < math.inf:
            raise ValueError(f"base must be finite and above 1, not {self.base!r}; base=2 gives 0 to 1")

    def bind(self, setting: Setting) -> Binding:
        formula = Formula(_jensen_shannon, {"log_base": 1.0 if self.base is None else math.log(self.base)})
        return _without_negatives(on_numbers(formula, setting), "jensenshannon", _DISTRIBUTIONS)


def _hellinger(xp: Namespace, a: Array, b: Array) -> Array:
    # The roots of a row's proportions are the unit row of its own roots.
    (u, a_empty), (v, b_empty) = unit_row(xp, xp.sqrt(a)), unit_row(xp, xp.sqrt(b))
    return xp.where(a_empty ^ b_empty, math.nan, xp.sqrt(cosine_distance(xp, u, v, None, 1.0)[0]))


def _hellinger_bound(xp: Namespace, limit: Array) -> Array:
    return xp.where(limit >= 1, math.inf, cosine_room(xp, limit * limit))


@register(
    "hellinger",
    formula="√(Σ (√p - √q)² / 2) for p = x / Σx, q = y / Σy",
    range=(0, 1),
    true_metric=True,
    sparse=True,
)
class Hellinger(Measure):
    """An all-zero row is no distribution: NaN, except from another."""

    def bind(self, setting: Setting) -> Binding:
        formula = Formula(_hellinger, monotone=True, surrogate_bound=_hellinger_bound)
        return _without_negatives(on_numbers(formula, setting), "hellinger", _DISTRIBUTIONS)
