"""How strongly the columns of a table go together."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from xpdist._base.arrays import detached, to_numpy
from xpdist._base.hosting import hosted
from xpdist._inputs.columns import NUMBERS, TEMPORAL, Column
from xpdist._inputs.kinds import dated, kind_of
from xpdist._inputs.labels import HostArray
from xpdist._inputs.tables import Table
from xpdist._measures.gower.declarations import places_of
from xpdist._statistics.correlations import pearson, spearman
from xpdist._statistics.cross_tables import CrossTable, Labels
from xpdist._statistics.data import EXACT_INTEGERS, Data, coded, holds_long_integers, label_counts, one_of
from xpdist._statistics.naming import Chosen, Columns

Method: TypeAlias = Literal["pearson", "spearman", "cramer", "mutual_information"]

MOST_LABELS = 20
"""A column of numbers or times that has more distinct values than this holds amounts, and not labels."""
_MOST_BINS = 10


@hosted()
def associations(
    data: Any,
    method: Method = "pearson",
    *,
    nominal: Columns = (),
    columns: Columns = None,
    as_frame: bool = False,
) -> Any:
    """A square matrix of the association of each pair of columns, over the rows that have both values.

    Parameters
    ----------
    method
        ``"pearson"`` and ``"spearman"`` correlate numbers, times and ordered categories. ``"cramer"`` (V) and
        ``"mutual_information"`` (in bits) compare labels. For those, numbers and times with more than 20
        distinct values are first cut into equally full bins: the cube root of their count, and at most 10.
    nominal
        Columns that hold labels, however many distinct numbers they have.
    columns, as_frame
        The columns to compare, and whether the result is a data frame with their names.

    Examples
    --------
    >>> xd.associations([[1, 1], [2, 4], [3, None], [4, 99]], "spearman")
    array([[1., 1.],
           [1., 1.]])
    """
    one_of("method", method, get_args(Method))
    whole = (chosen := Chosen(data, columns, as_frame, "data")).whole
    declared = {whole.layout.names[place] for place in places_of("nominal", nominal, *whole.layout)}
    variables = Variables(chosen.data, [place for place, name in enumerate(chosen.names) if name in declared])
    with np.errstate(all="ignore"):
        found = chosen.data.here(variables.associations(method))
    if chosen.style is None:
        return whole.xp.astype(found, whole.dtype, copy=False)
    header = chosen.style.header
    return chosen.result(found, header if header is not None and columns is None else list(chosen.names))


class Variables:
    """Columns on the host, both as amounts and as labels. `nominal` has the positions of declared labels."""

    def __init__(self, data: Data, nominal: Collection[int] = ()) -> None:
        self.data, self._nominal, self._labels = data, set(nominal), dict[int, Labels]()
        self._is_plain = data.is_numeric_array or (isinstance(data.rows, Table) and data.rows.is_plain)

    @cached_property
    def columns(self) -> list[Column]:
        each = enumerate(self.data.columns)
        return [column if place in self._nominal else dated(column) for place, column in each]

    @cached_property
    def _values(self) -> HostArray:
        """Of shape (columns, rows), if all are plain numbers."""
        return to_numpy(detached(self.data.numbers)).T

    def _has_order(self, place: int) -> bool:
        return place not in self._nominal and (self._is_plain or _has_order(self.columns[place]))

    @cached_property
    def ordered(self) -> list[int]:
        """The positions of the columns whose values have an order."""
        return list(filter(self._has_order, range(self.data.width)))

    @cached_property
    def unordered(self) -> list[int]:
        return list(itertools.filterfalse(self._has_order, range(self.data.width)))

    @cached_property
    def known(self) -> HostArray:
        """Booleans of shape (columns, rows), false where a value is missing."""
        if self._is_plain:
            return self._values == self._values
        found = [column.per_row(np.zeros(len(column.pool))) == 0 for column in self.columns]
        return np.array(found, bool).reshape(self.data.width, self.data.count)

    def amounts(self, places: Sequence[int], for_ranks: bool = False) -> HostArray:
        """Some `ordered` columns as floats of shape (columns, rows), each less some offset."""
        data = self.data
        if self._is_plain:
            values = self._values if len(places) == data.width else self._values[list(places)]
            floats = np.asarray(values, np.float64)
            # Ranks feel any rounding of long integers, and a correlation only that of most of them.
            if not (abs(floats) >= EXACT_INTEGERS).any() if for_ranks else data.origin is None:
                return floats
        found = [_amounts(self.columns[place], for_ranks) for place in places]
        return np.array(found, np.float64).reshape(len(places), data.count)

    def labels(self, place: int) -> Labels:
        if place not in self._labels:
            column = self.columns[place]
            codes, labels = coded(column)
            codes, size = codes + 1, len(labels) + 1
            if len(labels) > MOST_LABELS and kind_of(column) == "numeric" and place not in self._nominal:
                # Each value goes to the bin in which the middle of its rows falls.
                counts = label_counts(codes - 1, labels)
                bins = min(round(counts.sum() ** (1 / 3)), _MOST_BINS)
                bin_of = (2 * np.cumsum(counts) - counts) * bins // (2 * counts.sum())
                codes, size = np.append(0, bin_of + 1)[codes], bins + 1
            self._labels[place] = Labels(codes, size)
        return self._labels[place]

    def associations(self, method: str, other: Variables | None = None) -> HostArray:
        """Of each column with each of `other`, or of these."""
        if method in ("pearson", "spearman"):
            sides = [own._all_amounts(method) for own in (self, other) if own is not None]
            return (pearson if method == "pearson" else spearman)(*sides)
        second, found = other or self, np.empty((self.data.width, (other or self).data.width))
        for i, j in itertools.product(*map(range, found.shape)):
            if other is None and j < i:
                found[i, j] = found[j, i]
            else:
                found[i, j] = getattr(CrossTable(self.labels(i), second.labels(j)), method)()
        return found

    def _all_amounts(self, method: str) -> HostArray:
        if self.unordered:
            name = self.data.layout.names[self.unordered[0]]
            raise TypeError(
                f"{self.data.title(name)} holds labels that have no order, which {method!r} cannot "
                "correlate; use 'cramer' or 'mutual_information', or leave it out with columns=[...]"
            )
        return self.amounts(self.ordered, for_ranks=method == "spearman")


def _has_order(column: Column) -> bool:
    if column.categorical:
        return column.levels is not None
    return column.content in (*NUMBERS, *TEMPORAL, "nothing")


def _amounts(column: Column, for_ranks: bool) -> HostArray:
    if column.is_blank():
        return np.full(len(column), np.nan)
    rounds = column.content in TEMPORAL or holds_long_integers(column)
    if column.levels is not None or (rounds and for_ranks):
        codes = coded(column)[0]
        return np.where(codes < 0, np.nan, codes)
    return column.floats(column.bounds()[0] if rounds else 0)
