"""Writing the values that `impute` has chosen into a copy of an array or a frame."""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._inputs.columns import TEMPORAL, Column, column_of
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary
from xpdist._inputs.new_frames import Style, column_values, own_frame, series_of
from xpdist._measures.gower.attributes import Attribute
from xpdist._statistics.data import Data


class Filling(NamedTuple):
    """What to put in the `rows` that lack a value: means if it is `averaged`, or else rows to copy from."""

    rows: HostArray
    chosen: HostArray
    averaged: bool
    donors: Column | None
    """The column to copy from, or None if that is the one being filled."""

    def values(self, own: HostArray) -> HostArray:
        if self.averaged:
            return self.chosen
        return own[self.chosen] if self.donors is None else column_values(self.donors.window(self.chosen))


def filled_array(given: Any, table: Data, fillings: dict[int, Filling]) -> Any:
    filled: Any = np.array(to_numpy(given))
    for place, filling in fillings.items():
        column = filled[filled.dtype.names[place]] if filled.dtype.names else filled[:, place]
        values = filling.values(column)
        if column.dtype.kind == "f" and _overflows(values, column.dtype):
            raise ValueError(
                f"column {place} of data is {column.dtype}, which cannot hold the values to fill it with; "
                "convert it to float64"
            )
        # Among objects, NumPy would turn nanoseconds into integers.
        column[filling.rows] = list(values) if values.dtype.kind in "mM" else values
    if table.xp is np or not table.xp.isdtype(given.dtype, "real floating"):
        return table.here(filled)
    return table.xp.where(table.xp.isnan(given), table.here(filled), given)


def _overflows(values: HostArray, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        return bool((np.isinf(values.astype(dtype)) & np.isfinite(values.astype(float))).any())


def filled_frame(data: Any, table: Data, fillings: dict[int, Filling]) -> Any:
    import narwhals.stable.v2 as nw

    if hasattr(type(data), "to_struct_array") and not hasattr(type(data), "to_batches"):
        raise TypeError("data is an Arrow record batch; pass pyarrow.Table.from_batches([data])")
    frame = own_frame(data) if Style.of(data).library else nw.from_native(data)
    frame, library = frame.clone(), frame.implementation.to_native_namespace()
    for place, filling in fillings.items():
        series, column = frame[:, place], table.columns[place]
        if filling.averaged:
            values = np.array(Attribute(column.name, "numeric").checked(column, "data").floats())
            values[filling.rows] = filling.chosen
            fits = series.dtype.is_float() and not _overflows(filling.chosen, column.pool.dtype)
            filled = series_of(values, library, series.name).cast(series.dtype if fits else nw.Float64())
        elif filling.donors is None:
            sources = np.arange(table.count)
            sources[filling.rows] = filling.chosen
            filled = series[sources]
        else:
            filled = _in_type_of(series, column, _merged(column, filling, filling.donors), library)
        frame = frame.with_columns(filled)
    native = frame.to_native()
    if frame.implementation.is_pandas():
        native.index, native.columns = data.index, data.columns
    elif frame.implementation.is_pyarrow() and (saved := native.schema.pandas_metadata):
        # pandas would cast a column of means back to the integers that this says it held.
        changed = {own.name for own in native.schema if own.type != data.schema.field(own.name).type}
        saved["columns"] = [own for own in saved["columns"] if own["field_name"] not in changed]
        return native.replace_schema_metadata(native.schema.metadata | {b"pandas": json.dumps(saved)})
    return native


def _merged(column: Column, filling: Filling, donors: Column) -> Column:
    """`column` with the values of other rows in its gaps, and their levels if its own lack any of those."""
    added = donors.window(filling.chosen)
    if column.is_blank():
        merged = added
    else:
        pools = [
            own.pool
            if own.pool.dtype.kind == column.pool.dtype.kind == added.pool.dtype.kind
            else own.pool.astype(object)
            for own in (column, added)
        ]
        common = np.result_type(*pools)
        if common.kind in "mM" and any((own.astype(common).astype(own.dtype) != own).any() for own in pools):
            raise ValueError(
                f"column {column.name!r} has nanoseconds, and so cannot hold the times to fill it with; "
                "round it to microseconds"
            )
        sources = np.array(column.per_row_codes(np.arange(len(column.pool))))
        sources[filling.rows] = len(column.pool) + added.per_row_codes(np.arange(len(added.pool)))
        known = sources != NO_CODE
        merged = column_of(column.name, np.concatenate(pools)[sources[known]], ~known)
        merged = replace(merged, content=column.content) if column.content == added.content else merged
    levels = next((own.levels for own in (column, donors) if _are_levels_of(own.levels, merged)), None)
    if column.categorical or not column.is_blank():
        return replace(
            merged, categorical=column.categorical, levels=None if column.levels is None else levels
        )
    return merged


def _are_levels_of(levels: HostArray | None, column: Column) -> bool:
    return levels is not None and NO_CODE not in Vocabulary(levels).codes(column.present())


def _in_type_of(series: Any, column: Column, merged: Column, library: Any) -> Any:
    """`merged` as a series, in the type of the one that held `column` if that type holds its values."""
    import narwhals.stable.v2 as nw

    filled, is_pandas = series_of(merged, library, series.name), library.__name__ == "pandas"
    if column.categorical:
        if not is_pandas or column.levels is not None:
            return filled
        native = filled.to_native()
        categories = series.to_native().cat.categories.union(native.cat.categories, sort=False)
        return nw.from_native(native.cat.set_categories(categories), series_only=True)
    if column.is_blank() or column.content != merged.content:
        return filled
    if column.pool.dtype != object and (merged.pool.astype(column.pool.dtype) != merged.pool).any():
        return filled

    def like(own: Any, other: Any) -> Any:
        if is_pandas:
            return nw.from_native(own.to_native().astype(other.to_native().dtype), series_only=True)
        return own.cast(other.dtype)

    if column.content not in TEMPORAL:
        return like(filled, series)
    # The series may have a coarser or a finer unit than its pool. Each library has its own error for that.
    with contextlib.suppress(Exception):
        narrow = like(filled, series)
        if (like(narrow, filled).drop_nulls() == filled.drop_nulls()).all():
            return narrow
    return filled
