"""Reading lists and columns without losing what a plain array would: names and integers' digits."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from xpdist._base.arrays import is_array
from xpdist._inputs.bits import Bits
from xpdist._inputs.columns import Column, column_of
from xpdist._inputs.labels import is_missing, label_array, may_be_rounded
from xpdist._inputs.plain import is_series, stacked
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import Table, as_table


class NamedVector(ArrayRows):
    """A pandas Series that is indexed by names, as a row of a frame is."""

    names: tuple[str, ...]

    def as_row(self) -> Table:
        places = {name: place for place, name in enumerate(self.names)}

        def cell(name: Any) -> Column:
            return column_of(name, self.array[places[name] : places[name] + 1])

        return Table(self.name, 1, self.names, cell)


class StackedRows(ArrayRows):
    """Rows that came as a list of tensors, or of another library's arrays."""


def read_values(data: Any, name: str) -> Rows:
    if (joined := stacked(data, name)) is not None:
        return StackedRows(joined, name)
    try:
        array = label_array(data)
    except ValueError as error:
        raise ValueError(f"{name} must be a list of rows that all have the same length: {error}") from None
    if _is_named(data):
        vector = NamedVector(array, name)
        vector.names = tuple(data.index)
        return vector
    if isinstance(data, list | tuple) and array.ndim == 2 and may_be_rounded(array):
        exact = np.asarray(data, dtype=object)
        if ((exact != array) & (array == array)).any():
            return as_table(ArrayRows(exact, name))
    return ArrayRows(array, name)


def gathered(data: Any) -> Any:
    """RDKit's fingerprints as `Bits`, and Series with the same names as a frame. Other data is unchanged."""
    if not isinstance(data, list | tuple) or not data:
        return Bits.from_rdkit(data)[0] if _is_fingerprint(data) else data
    if _is_fingerprint(data[0]):
        return Bits.from_rdkit(data)
    if _is_named(data[0]) and all(map(is_series, data)):
        names = data[0].index
        if all(row.index.equals(names) or (_is_named(row) and set(row.index) == set(names)) for row in data):
            return sys.modules["pandas"].DataFrame(list(data))
    return data


def vector_cells(rows: Rows) -> list[Any] | None:
    """The cells of a column that holds a vector in each, such as an embedding. None for any other rows."""
    if len(rows.shape) != 1 or not isinstance(rows, ArrayRows) or rows.dtype != "object_":
        return None
    cells = rows.array.tolist()
    others = [place for place, cell in enumerate(cells) if not _is_vector(cell)]
    if len(others) == len(cells) or not all(is_missing(cells[place]) for place in others):
        return None
    if others:
        raise ValueError(
            f"{rows.name} is a column of vectors, but its cell at position {others[0]} is missing; "
            "drop or fill the missing cells"
        )
    return cells


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return True
    return cell.ndim > 0 if is_array(cell) else is_series(cell) or _is_fingerprint(cell)


def _is_fingerprint(value: Any) -> bool:
    rdkit = sys.modules.get("rdkit.DataStructs")
    return rdkit is not None and isinstance(value, rdkit.ExplicitBitVect)


def _is_named(value: Any) -> bool:
    return is_series(value) and value.index.inferred_type == "string" and value.index.is_unique
