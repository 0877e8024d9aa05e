"""Measures on sets, where any value other than zero means present."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Namespace
from xpdist._ir.formula import Formula, Function
from xpdist._measures.arithmetic import ratio, summed
from xpdist._measures.base import Binding, Measure, MeasureInfo, Setting, real_parameter
from xpdist._measures.registry import register
from xpdist._measures.weights import WithEmptyRows, is_extreme


class Counts(NamedTuple):
    """The weight of the features that two rows have and lack."""

    both: Array
    only_x: Array
    only_y: Array
    neither: Array


def counts(xp: Namespace, a: Array, b: Array, width: Any, w: Array | None) -> Counts:
    if w is not None:
        # Weights do not add up exactly, so differences of sums would leave equal rows slightly apart.
        cells = a * b, a * (1 - b), (1 - a) * b, (1 - a) * (1 - b)
        return Counts(*(summed(xp, cell, w) for cell in cells))
    both, in_a, in_b = summed(xp, a * b), summed(xp, a), summed(xp, b)
    return Counts(both, in_a - both, in_b - both, width - in_a - in_b + both)


@cache
def _coefficient(parts: Callable[..., tuple[Array, Array]], similarity: bool) -> Function:
    def definition(
        xp: Namespace, a: Array, b: Array, empty: Any, width: Any, w: Array | None = None, **rest: Any
    ) -> Array:
        alike, unlike = parts(counts(xp, a, b, width, w), **rest)
        if similarity:
            return ratio(xp, alike, alike + unlike, empty)
        return ratio(xp, unlike, alike + unlike, 1 - empty)

    return definition


def on_sets(setting: Setting, formula: Formula, weights: dict[str, Array]) -> Binding:
    """Binds a formula of `counts`, which takes the parameter `width`. Only unweighted rows can be packed."""
    parameters, dtype = {**weights, **formula.parameters, "width": float(setting.width)}, setting.dtype
    if weights:
        formula = replace(formula, parameters=parameters, monotone=False)
        return Binding(formula, lambda rows: rows.presence(dtype), general=True)
    formula = replace(formula, parameters=parameters, packed=True)
    # The corpus comes last and is usually the larger operand, so it keeps its bit order.
    bitorder = setting.operands[-1].bitorder
    return Binding(
        formula, lambda rows: rows.packed(bitorder), lambda rows: rows.is_packed(bitorder), general=True
    )


def _shared(xp: Namespace, a: Array, b: Array, width: Any) -> Array:
    return summed(xp, a * b)


class SharedCount(Measure):
    """How many features two rows both have. It is no distance, and has no name."""

    info = MeasureInfo("contingency", "a", sparse=True)

    def bind(self, setting: Setting) -> Binding:
        return on_sets(setting, Formula(_shared), {})


class Binary(WithEmptyRows):
    """A coefficient whose similarity is alike / (alike + unlike), and whose distance is the rest."""

    empty_by_default: ClassVar[float] = 1.0
    """The similarity where that is 0 / 0."""
    parts: ClassVar[Callable[..., tuple[Array, Array]]]
    """From the `Counts` and any `coefficients`: what counts as alike, and what as unlike."""

    def coefficients(self) -> dict[str, float]:
        """The further arguments of `parts`. The measure is symmetric unless they differ."""
        return {}

    def largest_part(self, width: int) -> float:
        """A bound on the parts. Where the dtype is too coarse for it, rounding may upset their order."""
        return 2 * width

    def bind(self, setting: Setting) -> Binding:
        coefficients, definition = self.coefficients(), _coefficient(self.parts, setting.similarity)
        scalars = {"empty": self.empty_similarity(self.empty_by_default)} | coefficients
        monotone = self.largest_part(setting.width) <= 2 ** (24 if setting.dtype == "float32" else 53)
        formula = Formula(definition, scalars, monotone=monotone, symmetric=len({*coefficients.values()}) < 2)
        return on_sets(setting, formula, self.weights(setting))


# In the formulas, a features are in both rows, b only in x, c only in y, and d in neither.
_SHARE: dict[str, Any] = {"range": (0, 1), "has_similarity": True, "sparse": True}


@register("jaccard", formula="(b + c) / (a + b + c)", true_metric=True, **_SHARE)
class Jaccard(Binary):
    parts = staticmethod(lambda count: (count.both, count.only_x + count.only_y))


@register("dice", formula="(b + c) / (2a + b + c)", **_SHARE)
class Dice(Binary):
    empty_by_default = 0.0
    parts = staticmethod(lambda count: (2 * count.both, count.only_x + count.only_y))


@register("tversky", formula="1 - a / (a + alpha b + beta c)", symmetric=False, **_SHARE)
@dataclass(frozen=True, eq=False, kw_only=True)
class Tversky(Binary):
    """`alpha` weights what only x has, and `beta` what only y has. It is symmetric if they are equal."""

    empty_by_default = 0.0

    alpha: float = 1.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.coefficients().items():
            if not 0 <= value < math.inf:
                raise ValueError(
                    f"{name} must be finite and not negative, not {value!r}; alpha=1, beta=1 is Tanimoto"
                )

    parts = staticmethod(lambda count, alpha, beta: (count.both, alpha * count.only_x + beta * count.only_y))

    def coefficients(self) -> dict[str, float]:
        return {"alpha": real_parameter("alpha", self.alpha), "beta": real_parameter("beta", self.beta)}

    @property
    def outgrows_float32(self) -> bool:
        return super().outgrows_float32 or is_extreme(np.array([*self.coefficients().values()]))

    def largest_part(self, width: int) -> float:
        # These parts are not whole numbers, so one more shared feature must outweigh a few roundings.
        return 8 * max(1, *self.coefficients().values()) * width


@register("rogerstanimoto", formula="2(b + c) / (a + d + 2(b + c))", true_metric=True, **_SHARE)
class RogersTanimoto(Binary):
    parts = staticmethod(lambda count: (count.both + count.neither, 2 * (count.only_x + count.only_y)))


@register("russellrao", formula="(b + c + d) / (a + b + c + d)", **_SHARE)
class RussellRao(Binary):
    parts = staticmethod(lambda count: (count.both, count.only_x + count.only_y + count.neither))


@register("sokalsneath", formula="2(b + c) / (a + 2(b + c))", true_metric=True, **_SHARE)
class SokalSneath(Binary):
    parts = staticmethod(lambda count: (count.both, 2 * (count.only_x + count.only_y)))


@register("yule", formula="2bc / (ad + bc)", range=(0, 2), has_similarity=True, sparse=True)
class Yule(Binary):
    """Its similarity is Yule's Q."""

    @staticmethod
    def parts(count: Counts) -> tuple[Array, Array]:
        # A search may try a shared count too low to be possible, which makes `neither` negative.
        agreeing, crossed = count.both * count.neither * (count.neither > 0), count.only_x * count.only_y
        return agreeing - crossed, 2 * crossed

    def largest_part(self, width: int) -> float:
        return width**2 / 4
