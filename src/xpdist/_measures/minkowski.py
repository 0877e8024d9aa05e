"""The weighted Minkowski family."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from xpdist._base.arrays import Array, Namespace
from xpdist._ir.algebra import LARGEST_EXPANDED_POWER
from xpdist._ir.formula import Formula
from xpdist._ir.tracing import frozen
from xpdist._measures.arithmetic import inner, largest, squared_distance, summed
from xpdist._measures.base import Binding, Setting, real_parameter
from xpdist._measures.registry import register
from xpdist._measures.weights import Weighted


def _same(xp: Namespace, limit: Array, **_: Array) -> Array:
    return limit


def manhattan(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    return summed(xp, xp.abs(a - b), w)


def chebyshev(xp: Namespace, a: Array, b: Array, w: Array | None = None) -> Array:
    diff = xp.abs(a - b)
    return largest(xp, diff if w is None else xp.where(w > 0, diff, 0.0))


def _safe_totals(xp: Namespace, like: Array) -> tuple[float, float]:
    """Within these bounds a sum has lost nothing to underflow, and has room to grow."""
    info = xp.finfo(like.dtype)
    return float(info.smallest_normal) / float(info.eps) ** 1.5, float(info.max) * float(info.eps) ** 1.5


@cache
def _power_sum(fixed: float | None) -> Formula:
    """The formula for the exponent `fixed`, or if that is None for a parameter `p`."""

    def total_of(xp: Namespace, diff: Array, w: Array | None, p: Any) -> Array:
        return inner(xp, diff, diff, w) if fixed == 2 else summed(xp, xp.abs(diff) ** p, w)

    def definition(xp: Namespace, a: Array, b: Array, w: Array | None = None, p: Any = fixed) -> Array:
        diff = a - b
        top = frozen(largest(xp, xp.abs(diff) if w is None else xp.abs(diff) * w ** (1 / p)))
        low, high = _safe_totals(xp, a)
        # Scaling only where it is needed keeps exact results exact, such as sqrt(13) from [2, 3].
        extreme = ((top**p < low) & (top > 0)) | ((top**p > high) & (top < math.inf))
        scale = xp.where(extreme, top, 1.0)
        if fixed == 2 or w is None:
            return scale * total_of(xp, diff / scale, w, p) ** (1 / p)
        # A small weight could not bring back a power that had overflowed, so it is applied first.
        return scale * total_of(xp, diff * w ** (1 / p) / scale, None, p) ** (1 / p)

    def fast_path(xp: Namespace, a: Array, b: Array, w: Array | None = None, p: Any = fixed) -> Any:
        total = total_of(xp, a - b, w, p)
        low, _ = _safe_totals(xp, a)
        if w is None:
            return total ** (1 / p), (total < low) | (total == math.inf)
        # A large weight magnifies what underflowed, and a zero weight makes NaN of an overflow.
        return total ** (1 / p), (total < low * (1 + largest(xp, w))) | ~(total < math.inf)

    def overflow_guard(xp: Namespace, a: Array, p: Any = fixed, **_: Any) -> Array:
        # Two different numbers differ by at least eps / 2 of the smaller one.
        low, high = _safe_totals(xp, a)
        size, eps = xp.abs(a), float(xp.finfo(a.dtype).eps)
        tiny = (size > 0) & (size < low ** (1 / p) * 2 / eps)
        huge = (size > high ** (1 / p) / 2) & (size < math.inf)
        return summed(xp, xp.astype(tiny | huge, a.dtype)) > 0

    def surrogate_bound(xp: Namespace, limit: Array, w: Array | None = None, p: Any = fixed) -> Array:
        # A general root is a logarithm and an exponential, which is less exact than a square root.
        rounding = float(xp.finfo(limit.dtype).eps) * (4 if fixed == 2 else 4096)
        total = (xp.abs(limit) * (1 + rounding)) ** p + _safe_totals(xp, limit)[0]
        return xp.where(total > _safe_totals(xp, limit)[1], math.inf, total)

    return Formula(definition, {}, fast_path, overflow_guard, monotone=True, surrogate_bound=surrogate_bound)


def _weighted_small_power(xp: Namespace, a: Array, b: Array, w: Array, p: Any) -> Array:
    # For p < 1 the sum lies nearer to 1 than its root does, so it needs no scaling.
    return summed(xp, xp.abs(a - b) ** p, w) ** (1 / p)


def minkowski_formula(p: float, weighted: bool = False) -> Formula:
    """The formula for the exponent `p`. If it is `weighted`, the caller adds the parameter "w"."""
    if p in (1, math.inf):
        return Formula(manhattan if p == 1 else chebyshev, monotone=True, surrogate_bound=_same)
    if weighted and p < 1:
        return Formula(_weighted_small_power, {"p": p}, monotone=True)
    # Each of the few cheap exponents gets its own kernel. All others share one.
    is_cheap = p % 0.5 == 0 and p <= LARGEST_EXPANDED_POWER
    formula = _power_sum(p) if is_cheap else replace(_power_sum(None), parameters={"p": p})
    if weighted or not is_cheap or p < 1:
        formula = replace(formula, overflow_guard=None)
    # A weighted sum can overflow although the distance is small.
    return replace(formula, surrogate_bound=None) if weighted and p != 2 else formula


class _Norm(Weighted):
    p: float

    def bind(self, setting: Setting) -> Binding:
        return self.weighted(setting, minkowski_formula(float(self.p), self.w is not None))


@register("minkowski", formula="(Σ w |x - y|^p)^(1/p)")
@dataclass(frozen=True, eq=False, kw_only=True)
class Minkowski(_Norm):
    """The p-norm of the difference, for any p > 0 or inf. It is a true metric for p >= 1."""

    p: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not real_parameter("p", self.p) > 0:
            raise ValueError(f"p must be positive or inf, not {self.p!r}; p=2 is the Euclidean distance")
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "info"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The `info` of the class declares only what holds for every p.
        p = float(state.get("p", self.p))
        vars(self).update(state, info=replace(Minkowski.info, true_metric=p >= 1, sparse=p in (1, 2)))


@register("manhattan", "cityblock", "l1", formula="Σ w |x - y|", true_metric=True, sparse=True)
class Manhattan(_Norm):
    p = 1


@register("euclidean", "l2", formula="√(Σ w (x - y)²)", true_metric=True, sparse=True)
class Euclidean(_Norm):
    p = 2


@register("sqeuclidean", formula="Σ w (x - y)²", sparse=True)
class SquaredEuclidean(Weighted):
    def bind(self, setting: Setting) -> Binding:
        return self.weighted(setting, Formula(squared_distance, monotone=True, surrogate_bound=_same))


@register("chebyshev", "supremum", "linf", formula="max |x - y| where w > 0", true_metric=True)
class Chebyshev(_Norm):
    p = math.inf
