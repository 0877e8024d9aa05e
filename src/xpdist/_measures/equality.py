"""Encoding rows as floats that are equal to the corpus's exactly where the original values are."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from xpdist._base.arrays import Array, Precision, contiguous, detached, dtype_name, to_library
from xpdist._inputs.columns import Column
from xpdist._inputs.labels import NO_CODE, Vocabulary, as_floats
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import as_table, side_by_side
from xpdist._inputs.windows import windows
from xpdist._measures.base import Setting

_NUMBERS = ("int", "uint", "float", "bfloat", "long", "ulong")


def _is_numeric(rows: Rows) -> bool:
    return rows.binary or (isinstance(rows, ArrayRows) and rows.dtype.startswith(_NUMBERS))


def _always_fits(rows: Rows, dtype: Precision) -> bool:
    if rows.precision == "float32":
        return True
    return dtype == "float64" and dtype_name(rows.storage.dtype) in ("int32", "uint32", "float64")


def stands_for_itself(rows: Rows, dtype: Precision) -> bool:
    """Whether `dtype` keeps apart any values that such rows could hold."""
    return _is_numeric(rows) and _always_fits(rows, dtype)


def _exactly(rows: Rows, dtype: Precision) -> Array:
    """The numbers in `dtype`, with NaN for any that it cannot hold."""
    values = rows.numbers(dtype)
    if _always_fits(rows, dtype):
        return values
    xp, original = rows.xp, detached(rows.storage)
    same = xp.astype(detached(values), original.dtype) == original
    if "int" in dtype_name(original.dtype):
        # The largest integer rounds up, and on some processors comes back as itself.
        same = same & (values < float(xp.iinfo(original.dtype).max))
    return contiguous(xp.where(same, values, math.nan))


class EqualityCoder:
    """Numbers stand for themselves if the corpus's fit the dtype. Otherwise each label gets a code."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._corpus = setting, setting.operands[-1]
        self._as_they_are = _is_numeric(self._corpus) and self._corpus_fits()

    def _corpus_fits(self) -> bool:
        corpus, xp, dtype = self._corpus, self._setting.xp, self._setting.dtype
        if _always_fits(corpus, dtype):
            return True
        blocks = windows(corpus)
        return not any(
            xp.any(xp.isnan(_exactly(block, dtype)) & (block.storage == block.storage)) for block in blocks
        )

    def is_ready(self, rows: Rows) -> bool:
        return self._as_they_are and rows.is_numbers(self._setting.dtype)

    def encode(self, rows: Rows) -> Array:
        setting = self._setting
        if self._as_they_are and _is_numeric(rows):
            return _exactly(rows, setting.dtype)
        table = as_table(rows)
        coded = [self._coded(column, place, rows.name) for place, column in enumerate(table.columns())]
        values = side_by_side(coded, table.count, setting.dtype).reshape(rows.shape)
        return to_library(values, setting.xp, setting.device)

    @cached_property
    def _labels(self) -> list[tuple[Column, Vocabulary]]:
        return [(column, Vocabulary(column.distinct())) for column in as_table(self._corpus).columns()]

    def _coded(self, column: Column, place: int, owner: str) -> Array:
        known, vocabulary = self._labels[place]
        _check_comparable(column, known, owner, self._corpus.name)
        codes = vocabulary.codes(column.pool)
        if self._as_they_are:
            return column.per_row(np.append(vocabulary.labels.astype(np.float64), math.nan)[codes])
        return column.per_row(np.where(codes == NO_CODE, math.nan, as_floats(np, codes, len(vocabulary))))


def _check_comparable(column: Column, known: Column, owner: str, corpus: str) -> None:
    if column.content == "nested values":
        raise TypeError(f"column {column.name!r} of {owner} holds lists or records, not labels; drop it")
    if not column.can_match(known):
        raise TypeError(
            f"column {column.name!r} holds {column.content} in {owner} but {known.content} in {corpus}, "
            "so none would be equal; convert one of them"
        )
