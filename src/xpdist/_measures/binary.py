"""Measures on sets, where any value other than zero means present."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

from xpdist._arrays import Array, Namespace
from xpdist._formula import Formula, Function
from xpdist._inputs.rows import Rows
from xpdist._measures.arithmetic import ratio, summed
from xpdist._measures.base import Binding, Setting
from xpdist._measures.registry import register
from xpdist._measures.weights import WithEmptyRows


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


class Binary(WithEmptyRows):
    """A coefficient whose similarity is alike / (alike + unlike), and whose distance is the rest."""

    empty_by_default: ClassVar[float] = 1.0
    """The similarity where that is 0 / 0."""

    @staticmethod
    def parts(count: Counts, **coefficients: Any) -> tuple[Array, Array]:
        """What counts as alike, and what as unlike."""
        raise NotImplementedError

    def coefficients(self) -> dict[str, float]:
        """The further arguments of `parts`."""
        return {}

    def bind(self, setting: Setting) -> Binding:
        weights = self.weights(setting)
        scalars = {"empty": self.empty_similarity(self.empty_by_default), "width": float(setting.width)}
        formula = Formula(
            _coefficient(self.parts, setting.similarity),
            weights | scalars | self.coefficients(),
            monotone=not weights,
            symmetric=self.info.symmetric,
            packed=not weights,
        )
        if weights:
            return Binding(formula, lambda rows: rows.presence(setting.dtype))
        # The corpus comes last and is usually the larger operand, so it keeps its bit order.
        bitorder = setting.operands[-1].bitorder

        def encode(rows: Rows) -> Array:
            return rows.packed(bitorder)

        return Binding(formula, encode, lambda rows: rows.is_packed(bitorder))


@register("jaccard", formula="(b + c) / (a + b + c)", range=(0, 1), true_metric=True, has_similarity=True)
class Jaccard(Binary):
    @staticmethod
    def parts(count: Counts, **coefficients: Any) -> tuple[Array, Array]:
        return count.both, count.only_x + count.only_y
