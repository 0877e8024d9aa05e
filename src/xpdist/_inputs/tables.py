"""Rows that are held as named columns, each of its own type."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache
from typing import Any, Self

import numpy as np

from xpdist._base.arrays import Array, Precision, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import Column, column_of
from xpdist._inputs.kinds import counts_rows, is_index_name
from xpdist._inputs.rows import ArrayRows, Rows

# Columns are turned into rows in pieces of about this many values, which stay in the cache.
_PIECE = 2**16

ReadBlock = Callable[[range], Array]
"""Gives some rows of all columns as one float64 array, which may be the frame's own memory."""


@picklable("Index.table")
class Table(Rows):
    """A data frame. Each column is converted when it is first needed, and only once."""

    xp, device, precision, storage = np, "cpu", "float64", None
    whole: Table | None = None
    """If this table is a window, the table whose rows `span` it holds."""
    span: slice

    def __init__(
        self,
        name: str,
        count: int,
        held: Sequence[Hashable],
        fetch: Callable[[Any], Column],
        read_block: ReadBlock | None = None,
    ) -> None:
        self.name, self.shape, self.column = name, (count, len(held)), cache(fetch)
        self.held = self.names = tuple(held)
        """The columns that it has, and those that it must have to match the rows it is compared with."""
        self._compared_with, self._read_block = name, read_block

    @classmethod
    def of(cls, name: str, count: int, columns: Sequence[Column]) -> Self:
        by_name = {column.name: column for column in columns}
        return cls(name, count, list(by_name), by_name.__getitem__)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.name, self.count, list(map(self.column, self.held)), self.names, self._compared_with

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(vars(_restored(*state)))

    def _with(self, **changes: Any) -> Self:
        """A copy that shares the converted columns."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    @property
    def source(self) -> Self:
        return self

    def called(self, name: str) -> Self:
        return self._with(name=name)

    def expecting(self, names: Sequence[Hashable], owner: str) -> Self:
        """These rows with the columns of `owner`, in its order. `columns` raises if they differ."""
        return self._with(names=tuple(names), shape=(self.count, len(names)), _compared_with=owner)

    def aligned_with(self, reference: Rows) -> Self:
        if isinstance(reference, Table):
            return self.expecting(reference.names, reference.name)
        return super().aligned_with(reference)

    def columns(self, ignore: Collection[Hashable] = ()) -> list[Column]:
        """The columns in order. Those to `ignore` are left out, and need not be on both sides."""
        if self.held != self.names:
            for owner, names, lacking, others in (
                (self._compared_with, self.names, self.name, set(self.held)),
                (self.name, self.held, self._compared_with, set(self.names)),
            ):
                if odd := [name for name in names if name not in others and name not in ignore]:
                    raise ValueError(
                        f"column {odd[0]!r} is in {owner} but not in {lacking}; columns are matched by "
                        "name, so add it, drop it, or leave it out with xd.Gower(ignore=[...])"
                    )
        return [self.column(name) for name in self.names if name not in ignore]

    @property
    def is_plain(self) -> bool:
        """Whether its columns are numbers that `floats` can read all at once."""
        return self._read_block is not None and self.held == self.names

    def floats(self) -> Array:
        """The values of a table that `is_plain`, in any memory order."""
        assert self._read_block is not None
        return self._read_block(range(self.count))

    def window(self, rows: slice) -> Self:
        span, fetch, read = range(self.count)[rows], self.column, self._read_block
        read_part = None if read is None else lambda some: read(span[some.start : some.stop])
        part = type(self)(self.name, len(span), self.held, lambda name: fetch(name).window(rows), read_part)
        part.whole, part.span = self, slice(span.start, span.stop)
        return part.expecting(self.names, self._compared_with)

    def take(self, numbers: Array) -> Self:
        part = type(self)(self.name, len(numbers), self.held, lambda name: self.column(name).window(numbers))
        return part.expecting(self.names, self._compared_with)

    def joined(self, later: Sequence[Self] = ()) -> Self:
        columns = [self.column(name).joined([rows.column(name) for rows in later]) for name in self.held]
        whole = self.of(self.name, self.count + sum(rows.count for rows in later), columns)
        return whole.expecting(self.names, self._compared_with)

    def can_join(self, later: Rows) -> bool:
        return isinstance(later, Table) and self._types() == later._types()

    def _types(self) -> dict[Hashable, Any]:
        return {column.name: (column.content, column.pool.dtype) for column in map(self.column, self.held)}

    def require_numbers(self) -> None:
        for name in filter(is_index_name, self.held if self.width > 1 else ()):
            if counts_rows(self.column(name)):
                raise ValueError(
                    f"column {name!r} of {self.name} only numbers the rows, as a saved index does; drop it, "
                    "or rename it if it is a feature. xd.Gower takes ignore=[...] or numeric=[...] for it."
                )
        for column in () if self.is_plain else self.columns():
            if column.content == "nested values":
                raise TypeError(
                    f"column {column.name!r} of {self.name} holds lists or records. If they are vectors of "
                    f"one length, with none missing, pass {self.name}[{column.name!r}] alone; else drop it."
                )
            if column.categorical or column.content not in ("numbers", "booleans", "nothing"):
                raise TypeError(
                    f"column {column.name!r} of {self.name} holds "
                    f"{'categories' if column.categorical else column.content}, but this measure needs "
                    "numbers. Use metric='gower' for mixed columns, or drop or convert the column."
                )

    def numbers(self, dtype: Precision) -> Array:
        if self.is_plain:
            return np.array(self.floats(), dtype, order="C")
        return side_by_side([column.floats() for column in self.columns()], self.count, dtype)

    def present(self) -> Array:
        return self.numbers("float64") != 0


def _restored(name: str, count: int, columns: list[Column], names: Sequence[Hashable], owner: str) -> Table:
    """The pickles of release 0.1.0 call this by its name."""
    return Table.of(name, count, columns).expecting(names, owner)


def side_by_side(columns: Sequence[Array], count: int, dtype: Precision) -> Array:
    """1-D arrays as the columns of a contiguous one."""
    result, step = np.empty((count, len(columns)), dtype=dtype), max(_PIECE // max(len(columns), 1), 2048)
    for start in range(0, count if columns else 0, step):
        result[start : start + step] = np.array([column[start : start + step] for column in columns]).T
    return result


def stored_values(rows: Rows) -> Array:
    """The array of rows that are neither a table nor sparse, with any bits unpacked."""
    return rows.storage if isinstance(rows, ArrayRows) else rows.present()


def as_table(rows: Rows) -> Table:
    """Any rows as a table on the host. An array's columns are named by position, and its batches joined."""
    if isinstance(rows, Table):
        return rows
    array = to_numpy(stored_values(rows))
    array = array.reshape(int(np.prod(array.shape[:-1])), rows.width)
    return Table(rows.name, len(array), range(rows.width), lambda place: column_of(place, array[:, place]))
