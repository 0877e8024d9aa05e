"""Measures that only ask whether values are equal."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, ClassVar

import numpy as np

from xpdist._base.arrays import Array, Namespace, Precision, contiguous, to_library
from xpdist._inputs.columns import Column, comparable
from xpdist._inputs.joining import always_fits, converted, is_numeric
from xpdist._inputs.labels import NO_CODE, Vocabulary, as_floats
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import as_table, side_by_side
from xpdist._inputs.windows import windows
from xpdist._ir.formula import Formula, Function
from xpdist._measures.arithmetic import ratio, summed
from xpdist._measures.base import Binding, Setting, on_numbers
from xpdist._measures.binary import counts, on_sets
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


def _exactly(rows: Rows, dtype: Precision) -> Array:
    """The numbers in `dtype`, with NaN for any that it cannot hold."""
    if always_fits(rows, dtype):
        return rows.numbers(dtype)
    values, exact = converted(rows.storage, getattr(rows.xp, dtype))
    return contiguous(rows.xp.where(exact, values, math.nan))


def _label_binding(formula: Formula, setting: Setting) -> Binding:
    """Encodes rows as floats that equal the corpus's exactly where the original values do."""
    xp, device, dtype, corpus = setting.xp, setting.device, setting.dtype, setting.operands[-1]
    # Numbers are their own codes if those of the corpus fit the dtype.
    are_own_codes = is_numeric(corpus) and (
        always_fits(corpus, dtype)
        or not any(xp.any(xp.isnan(_exactly(w, dtype)) & (w.storage == w.storage)) for w in windows(corpus))
    )

    @cache
    def corpus_labels() -> list[tuple[Column, Vocabulary]]:
        return [(column, Vocabulary(column.distinct())) for column in as_table(corpus).columns()]

    def coded(column: Column, known: Column, vocabulary: Vocabulary, owner: str) -> Array:
        if column.content == "nested values":
            raise TypeError(f"column {column.name!r} of {owner} holds lists or records, not labels; drop it")
        if not (column.is_blank() or known.is_blank() or comparable(column.content, known.content)):
            raise TypeError(
                f"column {column.name!r} holds {column.content} in {owner} but {known.content} in "
                f"{corpus.name}, so none would be equal; convert one of them"
            )
        codes = vocabulary.codes(column.pool)
        if are_own_codes:
            return column.per_row(np.append(vocabulary.labels.astype(np.float64), math.nan)[codes])
        return column.per_row(np.where(codes == NO_CODE, math.nan, as_floats(np, codes, len(vocabulary))))

    def encode(rows: Rows) -> Array:
        if are_own_codes and is_numeric(rows):
            return _exactly(rows, dtype)
        table = as_table(rows)
        each = zip(table.columns(), corpus_labels(), strict=True)
        columns = [coded(column, *known, rows.name) for column, known in each]
        return to_library(side_by_side(columns, table.count, dtype).reshape(rows.shape), xp, device)

    return Binding(formula, encode, lambda rows: are_own_codes and rows.is_numbers(dtype))


class Nominal(Weighted):
    """Values are compared as they were given, whatever the dtype of the result. NaN equals nothing."""

    share: ClassVar[bool]

    def check(self, rows: Rows) -> None:
        """Values of any type can be compared."""

    def bind(self, setting: Setting) -> Binding:
        binary, weights = all(rows.binary for rows in setting.operands), self.weights(setting)
        definition = _mismatches(binary, self.share, setting.similarity)
        if binary:
            return on_sets(setting, Formula(definition, monotone=True), weights)
        formula = Formula(definition, weights | {"width": float(setting.width)})
        # An index binds with none of its queries, which may later be labels of any kind.
        fitting = (is_numeric(rows) and always_fits(rows, setting.dtype) for rows in setting.operands)
        if all(rows.count for rows in setting.operands) and all(fitting):
            return on_numbers(formula, setting)
        return _label_binding(formula, setting)


@register(
    "hamming", "matching", formula="Σ w [x ≠ y] / Σ w", range=(0, 1), true_metric=True, has_similarity=True
)
class Hamming(Nominal):
    """Its similarity is the simple matching coefficient."""

    share = scale_free = True


@register("hamming_count", formula="Σ w [x ≠ y]", true_metric=True)
class HammingCount(Nominal):
    share = False
