"""Giving the rows of an index back in the form in which they came."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from xpdist._index.changes import by_segment, taken
from xpdist._index.store import Store
from xpdist._inputs.columns import Column
from xpdist._inputs.frames import is_frame
from xpdist._inputs.joining import joined_exactly
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.base import Measure
from xpdist._measures.gower.measure import Gower

FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")


def frame_library(data: Any) -> str | None:
    """The library in which to give back rows that came as `data`, if that is a data frame."""
    if not is_frame(data):
        return None
    homes = [kind.__module__.partition(".")[0] for kind in type(data).__mro__]
    return next((home for home in homes if home in FRAME_LIBRARIES), None)


def rows_at(store: Store, slots: HostArray, measure: Measure) -> Any:
    """A copy of the rows at `slots`. A table becomes a data frame, or a structured array."""
    distinct, order = np.unique(slots, return_inverse=True)
    parts = [taken(segment.rows, own) for segment, own in by_segment(store, distinct) if len(own)]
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
    return _records(columns) if store.frames is None else _frame(columns, store.frames)


def _joined(first: Rows, second: Rows) -> Rows:
    rows = first.joined([second]) if first.can_join(second) else joined_exactly(first, second)
    if rows is None:
        raise TypeError(
            "these rows were added in types that no single type holds exactly; ask for fewer at a time, "
            "with rows(ids)"
        )
    return rows


def _values(column: Column, with_gaps: str = "fmM") -> HostArray:
    """A missing value is NaN or NaT in the kinds of dtype `with_gaps`, and otherwise None among objects."""
    pool, codes = column.pool, column.codes
    if column.content == "times of day":
        pool = np.array([each.time() for each in (np.datetime64(0, "us") + pool).astype("M8[us]").tolist()])
    if codes is None or not (codes < 0).any():
        return pool if codes is None else pool[codes]
    pool = pool if pool.dtype.kind in with_gaps else pool.astype(object)
    return np.append(pool, np.array([None], pool.dtype))[codes]


def _records(columns: Sequence[Column]) -> HostArray:
    fields = {str(column.name): _values(column) for column in columns}
    records = np.empty(len(columns[0]), [(name, values.dtype) for name, values in fields.items()])
    for name, values in fields.items():
        records[name] = values
    return records


def _frame(columns: Sequence[Column], library: str) -> Any:
    import narwhals as nw

    __import__(library)
    named: dict[Any, Any] = {column.name: _series(column, library) for column in columns}
    return nw.from_dict(named).to_native()


def _series(column: Column, library: Any) -> Any:
    import narwhals as nw

    values: Any = _values(column, "fmM" if library == "pandas" else "mM")
    if values.dtype == object:
        # pandas would make floats of integers that have a gap, and so round the long ones.
        nullable = {"i": "Int64", "u": "UInt64", "b": "boolean"}.get(column.pool.dtype.kind)
        values = (
            __import__(library).array(values, nullable)
            if library == "pandas" and nullable
            else values.tolist()
        )
    series = nw.new_series("", values, backend=library)
    if column.content == "dates with a time zone":
        return series.dt.replace_time_zone("UTC")
    if column.categorical and library == "pyarrow":
        return nw.from_native(_dictionary(series.to_native(), column.levels), series_only=True)
    if column.levels is not None:
        return series.cast(nw.Enum(column.levels.tolist()))
    return series.cast(nw.Categorical) if column.categorical else series


def _dictionary(values: Any, levels: HostArray | None) -> Any:
    """Arrow's categories, which narwhals makes only of text, and in no order."""
    from pyarrow import DictionaryArray, array, chunked_array, compute

    if levels is None:
        return values.dictionary_encode()
    codes = compute.index_in(values, known := array(levels)).combine_chunks()
    return chunked_array([DictionaryArray.from_arrays(codes, known, ordered=True)])
