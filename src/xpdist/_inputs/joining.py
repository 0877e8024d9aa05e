"""Converting and joining rows of different types without changing any of their values."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, Precision, dtype_name, is_wide_integer, is_within, namespace
from xpdist._inputs.columns import TEMPORAL, Column, listed
from xpdist._inputs.labels import NO_CODE
from xpdist._inputs.offsets import LONG_INTEGERS
from xpdist._inputs.plain import is_real
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.sparse import SparseRows
from xpdist._inputs.tables import Table, as_table, stored_values


def is_numeric(rows: Rows) -> bool:
    """Whether `rows` are an array of numbers or booleans, in any form."""
    return not isinstance(rows, Table) and is_real(rows.storage.dtype)


def always_fits(rows: Rows, dtype: Precision) -> bool:
    """Whether `dtype` holds every value that the type of these numeric `rows` allows."""
    if "float32" in (dtype, rows.precision):
        return rows.precision == "float32"
    return dtype_name(rows.storage.dtype) not in (*LONG_INTEGERS, "longdouble")


def converted(values: Array, dtype: Any) -> tuple[Array, Array]:
    """`values` in `dtype`, and where that left them as they were. NaN does not count as such."""
    xp = namespace(values)
    result = xp.astype(values, dtype)
    exact = xp.astype(result, values.dtype) == values
    for whole, other in (values, result), (result, values):
        # Integers wrap around, and a float beyond the greatest integer may be converted to that integer.
        if is_wide_integer(whole.dtype) and is_wide_integer(other.dtype):
            exact = exact & ((whole < 0) == (other < 0))
        elif is_wide_integer(whole.dtype):
            exact = exact & (other < float(xp.iinfo(whole.dtype).max + 1))
    return result, exact


def joined_exactly(first: Rows, second: Rows) -> Rows | None:
    """The rows of both, whose features are in the same order. None if no type holds all of their values."""
    parts, xp = (first, second), first.xp
    if first.sparse or second.sparse:
        return SparseRows.of(first).joined([SparseRows.of(second)])
    if tables := [rows for rows in parts if isinstance(rows, Table)]:
        each = zip(tables[0].names, as_table(first).columns(), as_table(second).columns(), strict=True)
        columns = [_joined_columns(*named) for named in each]
        if any(column is None for column in columns):
            return None
        return Table.of(first.name, first.count + second.count, [c for c in columns if c is not None])
    arrays = [stored_values(rows) for rows in parts]
    if all(is_numeric(rows) and _fits_float64(rows) for rows in parts):
        dtype = xp.bool if first.binary and second.binary else getattr(xp, max(r.precision for r in parts))
        return ArrayRows(xp.concat([xp.astype(array, dtype) for array in arrays], axis=-2), first.name)
    if xp is np and all(array.dtype.kind in "biufOUST" for array in arrays):
        return ArrayRows(np.concatenate([array.astype(object) for array in arrays], axis=-2), first.name)
    return None


def _fits_float64(rows: Rows) -> bool:
    is_integer = is_wide_integer(rows.storage.dtype)
    return always_fits(rows, "float64") or (is_integer and is_within(rows.storage, 2**53))


def _joined_columns(name: Hashable, first: Column, second: Column) -> Column | None:
    # A blank column takes the type of the other.
    if first.is_blank():
        first = replace(second, pool=second.pool[:0], codes=np.full(len(first), NO_CODE))
    elif second.is_blank():
        second = replace(first, pool=first.pool[:0], codes=np.full(len(second), NO_CODE))
    is_one_type = first.pool.dtype == second.pool.dtype or first.content in TEMPORAL
    if first.content == second.content and is_one_type:
        return replace(first.joined([second]), name=name)
    if first.pool.dtype.kind in "mM" or second.pool.dtype.kind in "mM":
        return None
    values = []
    for column in first, second:
        pool = np.append(column.pool.astype(object), np.array([None]))
        values += pool[slice(-1) if column.codes is None else column.codes].tolist()
    joined = listed(name, values)
    is_mixed = "mixed values" in (first.content, second.content)
    return replace(joined, content="mixed values") if is_mixed else joined
