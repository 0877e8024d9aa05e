"""Encoding rows column by column on the host: data frames, and arrays of text or objects."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._inputs.columns import Column
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, as_floats
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import side_by_side
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.layout import Scale, log_ratio
from xpdist._measures.gower.schema import Schema


def encode_table(
    schema: Schema, scales: Sequence[Scale], known: Sequence[Vocabulary | None], rows: Rows, dtype: Precision
) -> HostArray:
    """The columns of `rows` that count, as floats. A label that is not `known` becomes infinity."""
    each = zip(schema.counted, schema.checked(rows), scales, known, strict=True)
    columns = [_encoded(*facts, rows.name) for facts in each]
    flat = side_by_side(columns, int(np.prod(rows.shape[:-1])), dtype)
    return flat.reshape(*rows.shape[:-1], len(columns))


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
