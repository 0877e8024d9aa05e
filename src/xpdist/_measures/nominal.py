"""Measures that only ask whether values are equal."""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

from xpdist._base.arrays import Array, Namespace
from xpdist._inputs.rows import Rows
from xpdist._ir.formula import Formula, Function
from xpdist._measures.arithmetic import ratio, summed
from xpdist._measures.base import Binding, Setting, on_numbers
from xpdist._measures.binary import counts, on_sets
from xpdist._measures.equality import EqualityCoder, stands_for_itself
from xpdist._measures.registry import register
from xpdist._measures.weights import Weighted


@cache
def _mismatches(binary: bool, share: bool, similarity: bool) -> Function:
    def definition(xp: Namespace, a: Array, b: Array, width: Any, w: Array | None = None) -> Array:
        if binary and w is None:
            count = counts(xp, a, b, width, None)
            unlike = count.only_x + count.only_y
        else:
            unlike = summed(xp, xp.astype(a != b, a.dtype), w)
        if not share:
            return unlike
        # Weights do not add up exactly, so rows that differ everywhere are told by what they share.
        alike = width - unlike if w is None else summed(xp, xp.astype(a == b, a.dtype), w)
        whole = width if w is None else alike + unlike
        return ratio(xp, alike, whole, 1.0) if similarity else ratio(xp, unlike, whole, 0.0)

    return definition


class Nominal(Weighted):
    """Values are compared as they were given, whatever the dtype of the result. NaN equals nothing."""

    share: ClassVar[bool]

    def check(self, rows: Rows) -> None:
        """Values of any type can be compared."""

    def bind(self, setting: Setting) -> Binding:
        binary, weights = all(rows.binary for rows in setting.operands), self.weights(setting)
        definition = _mismatches(binary, self.share, setting.similarity)
        if binary:
            return on_sets(setting, definition, weights, {}, monotone=True)
        formula = Formula(definition, weights | {"width": float(setting.width)})
        # An index binds with none of its queries, which may later be labels of any kind.
        if all(rows.count and stands_for_itself(rows, setting.dtype) for rows in setting.operands):
            return on_numbers(formula, setting)
        coder = EqualityCoder(setting)
        return Binding(formula, coder.encode, coder.is_ready)


@register(
    "hamming", "matching", formula="Σ w [x ≠ y] / Σ w", range=(0, 1), true_metric=True, has_similarity=True
)
class Hamming(Nominal):
    """Its similarity is the simple matching coefficient."""

    share = scale_free = True


@register("hamming_count", formula="Σ w [x ≠ y]", true_metric=True)
class HammingCount(Nominal):
    share = False
