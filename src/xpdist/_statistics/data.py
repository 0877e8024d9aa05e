"""Reading an array, a frame or a single column as columns."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.squareform import squareform
from xpdist._base.arrays import Array, contiguous, plain_arithmetic, to_library, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import NUMBERS, Column
from xpdist._inputs.frames import column_as_frame
from xpdist._inputs.labels import HostArray, Vocabulary, factorize, may_be_rounded
from xpdist._inputs.offsets import LONG_INTEGERS, offsets
from xpdist._inputs.reading import recognise
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.tables import Table, as_table, stored_values
from xpdist._measures.gower.schema import is_numeric_array
from xpdist._run.results import Matches, Neighbours

EXACT_INTEGERS = 2**53
"""Float64 holds every integer up to this."""


@picklable("prepare.layout")
class Layout(NamedTuple):
    """The columns that a transform was fitted on."""

    names: Sequence[Hashable]
    named: bool


class Data:
    """Rows of shape (n, d). `vector` says that they were given as one column of shape (n,).

    If they are some columns of a wider array, they go by their `places` in that one.
    """

    def __init__(self, rows: Rows, vector: bool = False, places: Sequence[int] | None = None) -> None:
        self.rows, self.vector, self._places = rows, vector, places
        self.name, self.xp, self.device = rows.name, rows.xp, rows.device
        self.count, self.width = rows.count, rows.width
        self.is_numeric_array = is_numeric_array(rows)
        self.precision, self.dtype = rows.precision, getattr(self.xp, rows.precision)

    @property
    def layout(self) -> Layout:
        if isinstance(self.rows, Table):
            return Layout(self.rows.names, not self.vector)
        return Layout(range(self.width) if self._places is None else self._places, False)

    @cached_property
    def columns(self) -> list[Column]:
        """The columns on the host, each with its own type."""
        columns = as_table(self.rows).columns()
        if self._places is None:
            return columns
        return [replace(column, name=place) for column, place in zip(columns, self._places, strict=True)]

    @cached_property
    def numbers(self) -> Array:
        """Real numbers or booleans of any dtype, in any memory order, with NaN where one is missing."""
        if isinstance(self.rows, Table) and self.rows.is_plain:
            return self.rows.floats()
        if not self.is_numeric_array:
            floats = [self.numbers_of(column).floats() for column in self.columns]
            return floats[0][:, None] if self.width == 1 else np.reshape(floats, (self.width, self.count)).T
        if not isinstance(self.rows, ArrayRows):
            return self.rows.present()
        array, real = self.rows.array, ("bool", "integral", "real floating")
        # The first test settles the usual case, and is far quicker.
        if array.dtype != self.dtype and not self.xp.isdtype(array.dtype, real):
            raise TypeError(f"{self.name} must hold real numbers, not {self.rows.dtype}")
        return array

    @cached_property
    def floats(self) -> Array:
        return self.xp.astype(self.numbers, self.dtype, copy=False)

    @cached_property
    def origin(self) -> HostArray | None:
        """A float near the median of each column whose integers are mostly beyond 2**53, and 0 for others.

        It is None if there is no such column. A sample decides, so that ordinary rows pay for no extra pass.
        """
        rows, is_plain = self.rows, isinstance(self.rows, Table) and self.rows.is_plain
        if self.is_numeric_array:
            if not (isinstance(rows, ArrayRows) and rows.dtype in LONG_INTEGERS and self.count):
                return None
            middles = _middle(rows.array)
        elif is_plain and not (abs(_sample(self.numbers)) >= EXACT_INTEGERS).any():
            return None
        else:
            middles = np.array([_middle(own.pool) if holds_long_integers(own) else 0 for own in self.columns])
        is_long = abs(middles) >= EXACT_INTEGERS
        return np.where(is_long, middles, 0.0) if is_long.any() else None

    def less(self, origin: HostArray | None) -> Data:
        """These rows with `origin` subtracted before they are rounded, so that differences stay exact."""
        if origin is None:
            return self
        if self.is_numeric_array:
            with self.arithmetic():
                moved = offsets(self.xp, self.numbers, self.here(origin), 0.0)
            return Data(ArrayRows(moved, self.name), self.vector, self._places)
        columns = [
            Column(own.name, "numbers", self.numbers_of(own).floats(start)) if start else own
            for own, start in zip(self.columns, origin.tolist(), strict=True)
        ]
        return Data(Table.of(self.name, self.count, columns), self.vector)

    @property
    def shifted(self) -> Data:
        """These rows less their `origin`, for work that depends only on differences."""
        return self.less(self.origin)

    def only(self, places: Sequence[int]) -> Data:
        """The columns at `places`, in that order."""
        if list(places) == list(range(self.width)):
            return self
        if isinstance(self.rows, Table):
            names = [self.rows.names[place] for place in places]
            return Data(Table(self.name, self.count, names, self.rows.column))
        in_whole = list(places) if self._places is None else [self._places[place] for place in places]
        return Data(ArrayRows(self.values_of(places), self.name), places=in_whole)

    def values_of(self, places: Sequence[int]) -> Array:
        """A copy of those columns of an array."""
        with self.arithmetic():
            return self.xp.take(stored_values(self.rows), self.here(np.array(places, np.int64)), axis=1)

    def numbers_of(self, column: Column) -> Column:
        if column.categorical or column.content not in (*NUMBERS, "nothing"):
            raise TypeError(
                f"{self.title(column.name)} holds {'categories' if column.categorical else column.content}, "
                "but this needs numbers; convert it, or pass only the numeric columns, as with columns=[...]"
            )
        return column

    def title(self, column: Hashable) -> str:
        return self.name if self.vector else f"column {column!r} of {self.name}"

    def arithmetic(self) -> AbstractContextManager[Any]:
        return plain_arithmetic(self.xp, self.device)

    def here(self, values: Any, dtype: Any = None) -> Array:
        """`values` in the library of these rows, and on their device."""
        return to_library(values, self.xp, self.device, dtype)

    def result(self, values: Array) -> Array:
        """Floats whose last axis is the columns, in the dtype and the shape that a caller gets."""
        return self.shaped(values if values.dtype == self.dtype else self.xp.astype(values, self.dtype))

    def shaped(self, values: Array) -> Array:
        if not self.vector:
            return values
        return values[..., 0][()] if self.xp is np else values[..., 0]

    def arranged_as(self, layout: Layout) -> Data:
        """These rows with the columns of `layout`, by name if both have names, or else by position."""
        own = self.layout
        if layout.named and own.named and isinstance(self.rows, Table) and own != layout:
            unmatched = set(own.names) ^ set(layout.names)
            if odd := [name for name in (*layout.names, *own.names) if name in unmatched]:
                raise ValueError(
                    f"column {odd[0]!r} is in only one of {self.name} and the fitted data; "
                    "columns are matched by name, so pass the same ones"
                )
            return Data(self.rows.expecting(layout.names, "the fitted data"))
        if self.width != len(layout.names):
            one_row = "frame[i : i + 1]" if isinstance(self.rows, Table) else f"{self.name}[None]"
            hint = f"; use {one_row} for one row" if self.vector else "; pass the same columns"
            raise ValueError(
                f"{self.name} has {self.width} column(s), but the fitted data had {len(layout.names)}{hint}"
            )
        return self


def _sample(values: Array) -> HostArray:
    return to_numpy(values[:: values.shape[0] // 64 + 1, ...]).astype(np.float64)


def _middle(values: Array) -> HostArray:
    """The median of a sample of the rows."""
    return np.sort(sample := _sample(values), axis=0)[len(sample) // 2]


def holds_long_integers(column: Column) -> bool:
    """Whether some of its values are integers that float64 might round."""
    if column.content != "numbers" or column.categorical or column.pool.dtype.kind == "f":
        return False
    return not column.is_blank() and any(EXACT_INTEGERS < max(end, -end) < np.inf for end in column.bounds())


def read_data(data: Any, name: str = "x") -> Data:
    if isinstance(data, Data):
        return data
    if (frame := column_as_frame(data)) is not None:
        return Data(table := recognise(frame, name), vector=table.width == 1)
    rows = recognise(data, name)
    if rows.sparse:
        raise TypeError(f"{name} is sparse; pass {name}.toarray() if that fits in memory")
    if len(rows.shape) == 1:
        values = stored_values(rows)
        if isinstance(data, list | tuple) and may_be_rounded(values):
            values = np.asarray(data, dtype=object)
        return Data(ArrayRows(values[:, None], name), vector=True)
    if len(rows.shape) != 2:
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), not {rows.shape}")
    return Data(rows)


def read_floats(values: Any, name: str, *, shift: bool = False) -> Array:
    """Numbers of any shape, in their working dtype. With `shift`, long integers may all lose one offset."""
    if isinstance(values, Neighbours | Matches):
        raise TypeError(f"{name} is the whole result of a search; pass its .values")
    rows = recognise(values, name)
    if isinstance(rows, ArrayRows) and is_numeric_array(rows):
        if rows.dtype == rows.precision and (rows.xp is not np or rows.array.dtype.isnative):
            return rows.array
        flat = Data(ArrayRows(rows.xp.reshape(rows.array, (-1, 1)), name))
        return rows.xp.reshape((flat.shifted if shift else flat).floats, rows.shape)
    data = read_data(values, name)
    return data.shaped((data.shifted if shift and data.width == 1 else data).floats)


def read_square(d: Any) -> Array:
    """A matrix of distances, given as it is or condensed."""
    matrix = read_floats(d, "d")
    if matrix.ndim == 1:
        return squareform(matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"d must be a square or condensed matrix of distances, not of shape {tuple(matrix.shape)}; "
            "xd.pdist(rows) gives one"
        )
    return contiguous(matrix)


def read_labels(labels: Any, name: str, table: Any, count: int) -> Column:
    """One label for each of `count` rows: given as they are, or as the name of a column of `table`."""
    if isinstance(labels, str | int):
        data = read_data(table) if table is not None else None
        if data is None or data.vector or labels not in data.layout.names:
            raise ValueError(f"{name}={labels!r} is no column of the data; name one, or give a value a row")
        return as_table(data.rows).columns(set(data.layout.names) - {labels})[0]
    data = read_data(labels, name)
    if (data.count, data.width) != (count, 1):
        raise ValueError(f"{name} must hold one value for each of {count} rows, not shape {data.rows.shape}")
    return data.columns[0]


def in_order(labels: HostArray) -> HostArray:
    """The positions that sort distinct labels, or leave them as they are if they cannot be compared."""
    try:
        return np.argsort(labels, kind="stable")
    except TypeError:
        return np.arange(len(labels))


def coded(column: Column) -> tuple[HostArray, HostArray]:
    """The position of each row's value, or `NO_CODE`, among the column's levels or else its sorted labels."""
    if column.content == "nested values":
        raise TypeError(f"column {column.name!r} holds lists or records; drop it, or use xd.prepare.itemsets")
    if column.levels is None and column.codes is None:
        return factorize(column.pool)
    labels = column.levels
    if labels is None:
        labels = column.distinct()
        labels = labels[in_order(labels)]
    return column.per_row_codes(Vocabulary(labels).codes(column.pool)), labels


def label_counts(codes: HostArray, labels: HostArray) -> HostArray:
    """How often each label occurs in a result of `coded`."""
    return np.bincount(codes + 1, minlength=len(labels) + 1)[1:]


def frequencies(column: Column) -> tuple[HostArray, HostArray]:
    """The labels of `coded`, and how often each occurs."""
    if column.codes is None:
        return np.unique(column.present(), return_counts=True)
    codes, labels = coded(column)
    return labels, label_counts(codes, labels)


def taken(rows: Rows, positions: HostArray) -> Any:
    """The rows at `positions`, in a form that any call accepts."""
    if isinstance(rows, Table):
        return Table.of(rows.name, len(positions), [column.window(positions) for column in rows.columns()])
    if rows.sparse:
        return rows.storage[positions]
    with plain_arithmetic(rows.xp, rows.device):
        some = rows.xp.take(rows.storage, to_library(positions, rows.xp, rows.device), axis=0)
    return rows.bits.like(some) if isinstance(rows, BitRows) else some


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
