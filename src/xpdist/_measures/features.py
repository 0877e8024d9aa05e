"""Measures with a parameter that has an entry for each feature, and may know those features by name."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from xpdist._base.arrays import Array, dtype_name
from xpdist._inputs.labels import column_name
from xpdist._inputs.plain import plain_array
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.base import Measure, Setting

Names = tuple[Hashable, ...]


class PerFeature(Measure):
    """A frozen dataclass, whose field `parameter` holds None or an array with features along each axis."""

    parameter: ClassVar[str]
    feature_names: Names | None = None
    """The columns that its entries belong to, if it was given with names or learned from a frame."""

    def read_parameter(self, ndim: int, meaning: str) -> Array:
        """The parameter as an array. Any names that it came with are kept."""
        name, given = self.parameter, getattr(self, self.parameter)
        if isinstance(given, Mapping) and all(isinstance(key, numbers.Integral) for key in given):
            # Such keys are also positions in an array.
            given = dict(sorted(given.items()))
        object.__setattr__(self, "feature_names", _names_of(given))
        array = plain_array(list(given.values()) if isinstance(given, Mapping) else given, name)
        real = dtype_name(array.dtype).startswith(("bool", "int", "uint", "long", "ulong", "float", "bfloat"))
        if not real or array.ndim != ndim or len(set(array.shape)) > 1:
            raise ValueError(
                f"{name} must be {meaning}, not {dtype_name(array.dtype)} of shape {tuple(array.shape)}"
            )
        return array

    def having(self, value: Array, names: Names | None) -> Self:
        """A copy with another value of the parameter."""
        twin = replace(self, **{self.parameter: value})  # type: ignore[type-var]
        object.__setattr__(twin, "feature_names", names)
        return twin

    def check_width(self, setting: Setting) -> None:
        if (count := getattr(self, self.parameter).shape[0]) != setting.width:
            raise ValueError(
                f"{self.parameter} has {count} entries but the rows have {setting.width} features; "
                "give one for each"
            )

    def arranged(self, operands: Sequence[Rows]) -> Self:
        name, value = self.parameter, getattr(self, self.parameter)
        if value is None or not (tables := [rows for rows in operands if isinstance(rows, Table)]):
            return self
        first, last = tables[0], tables[-1]
        if self.feature_names is None:
            if first.held != last.held and set(first.held) == set(last.held):
                raise ValueError(
                    f"{first.name} and {last.name} have their columns in different orders, so it is unclear "
                    f"which one {name} follows; put them in one order, or give {name} with column names"
                )
            return self
        if self.feature_names == last.names:
            return self
        places = {column: place for place, column in enumerate(self.feature_names)}
        if len(self.feature_names) != last.width or set(places) != set(last.names):
            raise ValueError(
                f"{name} is for the columns {list(self.feature_names)}, but {last.name} has "
                f"{list(last.names)}; they are matched by name, so rename them, or give a plain array"
            )
        order = [places[column] for column in last.names]
        return self.having(value[order] if value.ndim == 1 else value[order][:, order], last.names)


def column_names(operands: Sequence[Rows]) -> Names | None:
    """The names of the features, if any of these matched `operands` is a frame."""
    return next((rows.names for rows in reversed(operands) if isinstance(rows, Table)), None)


def _names_of(given: Any) -> Names | None:
    if isinstance(given, Mapping):
        return tuple(map(column_name, given))
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(given, pandas.Series | pandas.DataFrame):
        return None
    return None if isinstance(given.axes[-1], pandas.RangeIndex) else tuple(map(column_name, given.axes[-1]))
