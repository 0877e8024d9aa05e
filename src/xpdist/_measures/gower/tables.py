"""Encoding rows column by column on the host: data frames, and arrays of text or objects."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._inputs.columns import NUMBERS, Column
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, as_floats
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table, side_by_side
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.layout import Scale, log_ratio
from xpdist._measures.gower.schema import Schema


class TableEncoder:
    """Gives the columns that count as floats. A label that is not `known` becomes infinity."""

    def __init__(
        self, schema: Schema, scales: Sequence[Scale], known: Sequence[Vocabulary | None], dtype: Precision
    ) -> None:
        self.schema, self.scales, self.known, self.dtype = schema, scales, known, dtype

    def __call__(self, rows: Rows) -> HostArray:
        # Calls for each column of each block would grow with the square of the width, as blocks shorten.
        if isinstance(rows, Table) and (encoded := self._together(rows)) is not None:
            return encoded
        each = zip(self.schema.counted, self.schema.checked(rows), self.scales, self.known, strict=True)
        columns = [_encoded(*facts, rows.name) for facts in each]
        flat = side_by_side(columns, int(np.prod(rows.shape[:-1])), self.dtype)
        return flat.reshape(*rows.shape[:-1], len(columns))

    def _together(self, rows: Table) -> HostArray | None:
        """As `__call__`, where a table of numbers needs only a few operations for most of its columns."""
        if rows.count >= rows.width or not rows.is_plain or rows.names != self._names:
            return None
        values = self.schema.constants.columns(rows.floats(), self.schema.places)
        if (abs(values) >= 2**53).any():
            return None
        first, last, others = self._labels
        codes = np.where(values == first, 0.0, np.where(values == last, 1.0, np.inf))
        result = np.where(np.isnan(first) | np.isnan(values), values, codes).astype(self.dtype, order="C")
        for place in others:
            attribute = self.schema.counted[place]
            column = attribute.checked(rows.column(attribute.name), rows.name)
            result[:, place] = _encoded(attribute, column, self.scales[place], self.known[place], rows.name)
        return result

    @cached_property
    def _names(self) -> tuple[Hashable, ...]:
        return tuple(attribute.name for attribute in self.schema.attributes)

    @cached_property
    def _labels(self) -> tuple[HostArray, HostArray, list[int]]:
        """The labels of each column with one or two, else NaN, and the columns that need more than that."""
        (first, last), others = np.full((2, len(self.scales)), np.nan), []
        for place, (attribute, scale) in enumerate(zip(self.schema.counted, self.scales, strict=True)):
            known = self.known[place]
            if attribute.content not in NUMBERS or attribute.kind not in ("numeric", "nominal"):
                others.append(place)
            elif known is not None and len(known) in (1, 2) and known.labels.dtype.kind in "biuf":
                first[place], last[place] = known.labels[[0, -1]]
            elif known is not None or scale.origin or scale.unit != 1:
                others.append(place)
        return first, last, others


def _encoded(
    attribute: Attribute, column: Column, scale: Scale, known: Vocabulary | None, owner: str
) -> HostArray:
    if column.is_blank():
        return np.full(len(column), np.nan)
    if known is not None:
        codes = known.codes(column.pool)
        return column.per_row(np.where(codes == NO_CODE, np.inf, as_floats(np, codes, len(known))))
    if attribute.levels is not None:
        return column.per_row(attribute.ranks(column, owner).astype(np.float64))
    if attribute.kind == "log" and not attribute.by_label:
        return log_ratio(np, column.floats(), np.float64(scale.origin))
    values = column.floats(scale.origin)
    return values if scale.unit == 1 else values * scale.unit
