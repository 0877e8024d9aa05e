"""Reading lists and Series without losing what a plain array would: names, and the digits of integers."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from xpdist._inputs.columns import Column, column_of
from xpdist._inputs.labels import label_array, may_be_rounded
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


def read_values(data: Any, name: str) -> Rows:
    array, pandas = label_array(data), sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.Series):
        if data.index.inferred_type == "string" and data.index.is_unique:
            vector = NamedVector(array, name)
            vector.names = tuple(data.index)
            return vector
    elif isinstance(data, list | tuple) and array.ndim == 2 and may_be_rounded(array):
        exact = np.asarray(data, dtype=object)
        if ((exact != array) & (array == array)).any():
            return as_table(ArrayRows(exact, name))
    return ArrayRows(array, name)
