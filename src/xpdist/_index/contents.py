"""Giving the rows of an index back in the form in which they came."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from xpdist._index.changes import taken
from xpdist._index.store import Store
from xpdist._inputs.columns import Column
from xpdist._inputs.joining import joined_exactly
from xpdist._inputs.labels import HostArray
from xpdist._inputs.new_frames import Style, column_values
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.base import Measure
from xpdist._measures.gower.measure import Gower
from xpdist._run.segments import by_segment


def rows_at(store: Store, slots: HostArray, measure: Measure) -> Any:
    """A copy of the rows at `slots`. A table becomes a data frame, or a structured array."""
    distinct, order = np.unique(slots, return_inverse=True)
    parts = [taken(segment.rows, own) for segment, own in by_segment(store.segments, distinct) if len(own)]
    parts = parts or [taken(store.segments[0].rows, distinct)]
    if isinstance(measure, Gower):
        parts = [measure.without_ignored(rows) for rows in parts]
    # Later segments are shorter, so joining those first copies the fewest rows.
    rows = reduce(lambda later, earlier: _joined(earlier, later), reversed(parts))
    if not np.array_equal(distinct, slots):
        rows = taken(rows, order)
    if not isinstance(rows, Table):
        return rows.source
    columns = [rows.column(name) for name in rows.names]
    if isinstance(measure, Gower):
        columns = [columns[place] for place in measure.schema.places]
    if store.frames is None:
        return _records(columns)
    return Style(store.frames).frame([column.name for column in columns], columns)


def _joined(first: Rows, second: Rows) -> Rows:
    rows = first.joined([second]) if first.can_join(second) else joined_exactly(first, second)
    if rows is None:
        raise TypeError(
            "these rows were added in types that no single type holds exactly; ask for fewer at a time, "
            "with rows(ids)"
        )
    return rows


def _records(columns: Sequence[Column]) -> HostArray:
    fields = {str(column.name): column_values(column) for column in columns}
    records = np.empty(len(columns[0]), [(name, values.dtype) for name, values in fields.items()])
    for name, values in fields.items():
        records[name] = values
    return records
