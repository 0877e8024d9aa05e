"""Encoding rows on the host by their columns: data frames, and arrays of text or objects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._inputs.columns import NUMBERS, Column
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, as_floats
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table, side_by_side
from xpdist._measures.gower.formula import Rescaling, log_ratio
from xpdist._measures.gower.schema import Schema


class TableEncoder:
    """Gives the columns that count as floats. A label that is not `known` becomes infinity."""

    def __init__(
        self, schema: Schema, scaling: Rescaling, known: Sequence[Vocabulary | None], dtype: Precision
    ) -> None:
        self.schema, self.moves, self.known, self.dtype = schema, scaling.moves, known, dtype
        self._names = tuple(attribute.name for attribute in schema.attributes)
        self._sources: WeakKeyDictionary[Table, tuple[list[HostArray], HostArray]] = WeakKeyDictionary()

    def __call__(self, rows: Rows) -> HostArray:
        # Wider tables have shorter blocks, so work on each column of each block would grow quadratically.
        is_short = 0 < rows.count < rows.width
        if is_short and isinstance(rows, Table) and (encoded := self._all_columns(rows)) is not None:
            return encoded
        columns = [self._column(*each, rows.name) for each in enumerate(self.schema.columns(rows))]
        flat = side_by_side(columns, int(np.prod(rows.shape[:-1])), self.dtype)
        return flat.reshape(*rows.shape[:-1], len(columns))

    def _column(self, place: int, column: Column, owner: str) -> HostArray:
        attribute, (origin, unit) = self.schema.counted[place], self.moves.get(place, (0, 1))
        if (column := attribute.checked(column, owner)).is_blank():
            return np.full(len(column), np.nan)
        if (known := self.known[place]) is not None:
            codes = known.codes(column.pool)
            return column.per_row(np.where(codes == NO_CODE, np.inf, as_floats(np, codes, len(known))))
        if attribute.levels is not None:
            return column.per_row(attribute.ranks(column, owner).astype(np.float64))
        if attribute.kind == "log" and not attribute.by_label:
            return log_ratio(np, column.floats(), np.float64(origin))
        return column.floats(origin) if unit == 1 else column.floats(origin) * unit

    def _all_columns(self, rows: Table) -> HostArray | None:
        """Encodes most columns together. None if the rows need the arithmetic or errors of `_column`."""
        if rows.is_plain and rows.names == self._names:
            values = self.schema.constants.columns(rows.floats(), self.schema.places)
            raw = np.ones(values.shape[1], dtype=bool)
        elif (found := self._sources_of(rows)) is not None:
            sources, raw = found
            values = np.array([source[rows.span] for source in sources], np.float64).T
        else:
            return None
        keys, codes, is_labelled, is_special = self._lookup
        result, labelled = values.astype(self.dtype, order="C"), np.flatnonzero(is_labelled & raw)
        sought = labelled + 1j * values[:, labelled]
        places = np.searchsorted(keys, sought) % len(keys)
        unknown = np.where(np.isnan(sought), np.nan, np.inf)
        result[:, labelled] = np.where(keys[places] == sought, codes[places], unknown)
        if (abs(values[:, raw]) >= 2**53).any() or np.isinf(result[:, self.schema.ranked]).any():
            return None
        for place in np.flatnonzero(is_special & raw).tolist():
            result[:, place] = self._column(place, rows.column(self.schema.counted[place].name), rows.name)
        return result

    def _sources_of(self, window: Table) -> tuple[list[HostArray], HostArray] | None:
        """The whole table's columns as arrays, and which are raw. Those held as copies anyway are encoded."""
        if (table := window.whole) is None or not table.names == window.names == self._names:
            return None
        # The last block may be short in any table. If the first is, all are.
        if window.span.start == 0 and table not in self._sources:
            columns = self.schema.columns(table)
            raw = np.array([c.codes is None and np.can_cast(c.pool.dtype, np.float64) for c in columns])
            sources = [
                column.pool if raw[place] else self._column(place, column, table.name).astype(self.dtype)
                for place, column in enumerate(columns)
            ]
            self._sources[table] = sources, raw
        return self._sources.get(table)

    @cached_property
    def _lookup(self) -> tuple[HostArray, HostArray, HostArray, HostArray]:
        """All labels and levels, their codes, and which columns have any or need `_column`.

        Each key is ``column + 1j * label``, as NumPy sorts complex numbers by their real parts first.
        """
        keys, codes = [np.array([-1j - 1])], [np.array([np.inf])]
        is_labelled, is_special = np.zeros((2, len(self.known)), dtype=bool)
        for place, (attribute, known) in enumerate(zip(self.schema.counted, self.known, strict=True)):
            labels = attribute.levels if known is None else known
            is_plain = attribute.content in NUMBERS and attribute.kind != "log" and place not in self.moves
            if not is_plain or (labels is not None and not np.can_cast(labels.labels.dtype, np.float64)):
                is_special[place] = True
            elif labels is not None:
                is_labelled[place] = True
                keys.append(place + 1j * labels.labels.astype(np.float64))
                codes.append(as_floats(np, np.arange(len(labels)), len(labels)))
        order = np.argsort(joined := np.concatenate(keys))
        return joined[order], np.concatenate(codes)[order], is_labelled, is_special
