"""Filling missing values from the nearest rows that have them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from xpdist._analysis.filling import Filling, filled_array, filled_frame
from xpdist._api.search import knn
from xpdist._base.arrays import detached, to_numpy
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options, split_options, whole_number
from xpdist._base.pickling import picklable
from xpdist._file.values import on_host
from xpdist._inputs.columns import Column
from xpdist._inputs.frames import is_frame
from xpdist._inputs.kinds import kind_of
from xpdist._inputs.labels import HostArray
from xpdist._inputs.reading import read
from xpdist._inputs.rows import ArrayRows, BitRows
from xpdist._inputs.tables import Table, as_table
from xpdist._measures.base import Measure
from xpdist._measures.gower import Gower
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.declarations import places_of
from xpdist._run.arguments import Metric, learnt, read_metric
from xpdist._statistics.data import Data, coded, holds_long_integers, read_data, taken
from xpdist._statistics.naming import Columns


@picklable("impute")
@dataclass(frozen=True, eq=False)
class Imputer:
    """Fills the gaps of any rows from those that it was fitted on, which it holds on the host."""

    donors: HostArray | list[Column] = field(repr=False)
    measure: Measure = field(repr=False)
    k: int
    places: list[int] | None = field(repr=False)
    """The positions of the columns to fill, or None for all."""
    dtype: str | None = field(default=None, repr=False)
    options: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """The other options of its searches, which suit one machine and so are in no file."""

    @hosted("data")
    def __call__(self, data: Any) -> Any:
        (table, given), held = _read(data), self.donors
        if isinstance(self.measure, Gower) and self.measure.schema.is_encoded(table.rows):
            # These are raw rows that look like encoded ones, as they lack all of their text.
            table = Data(ArrayRows(given := to_numpy(given).astype(object), "data"))
        if isinstance(held, list):
            donors = Data(Table.of("the fitted data", len(held[0]) if held else 0, held))
        else:
            donors = Data(ArrayRows(table.here(held) if table.is_numeric_array else held, "the fitted data"))
        if not isinstance(self.measure, Gower):
            table.arranged_as(donors.layout)
        self.measure.check(table.rows)
        return self._filled(data, table, given, donors)

    def _filled(self, data: Any, table: Data, given: Any, donors: Data) -> Any:
        names, fitted_names, fillings = table.layout.names, donors.layout.names, {}
        by_name = table.layout.named and donors.layout.named
        places = {name: place for place, name in enumerate(names if by_name else fitted_names)}
        wanted = set(fitted_names if self.places is None else [fitted_names[place] for place in self.places])
        for attribute, column in _attributes(donors, self.measure):
            if column.name not in wanted:
                continue
            if (place := places.get(column.name)) is None:
                raise ValueError(f"column {column.name!r} is in the fitted data but not in data; add it")
            own = column if table is donors else attribute.checked(table.columns[place], "data")
            needy = np.flatnonzero(np.isnan(own.per_row(np.zeros(len(own.pool)))))
            if len(needy) and not column.is_blank():
                chosen, averaged = self._chosen(taken(table.rows, needy), donors, attribute, column)
                source = None if table is donors else as_table(donors.rows).column(column.name)
                fillings[place] = Filling(needy, chosen, averaged, source)
        if is_frame(data) and not table.is_numeric_array:
            return filled_frame(data, table, fillings)
        given = np.asarray(data, getattr(data, "dtype", object)) if given is None else given
        return filled_array(given, table, fillings)

    def _chosen(
        self, queries: Any, data: Data, attribute: Attribute, column: Column
    ) -> tuple[HostArray, bool]:
        """For each query a mean, or else the row of `data` to copy from, and whether they are means."""
        keys, averaged = _keys(attribute, column)
        donors = np.flatnonzero(~np.isnan(keys))
        corpus, k = taken(data.rows, donors), min(self.k, len(donors))
        dtype: dict[str, Any] = {} if self.dtype is None else {"dtype": self.dtype}
        found = knn(queries, corpus, k=k, metric=self.measure, **self.options | dtype)
        # A donor that a row cannot be compared with is marked as -1.
        near = np.where(np.isnan(to_numpy(found.values)), -1, donors[to_numpy(found.indices)])
        ordered = attribute.measured or attribute.kind == "ordinal"
        choose = _means if averaged else _medians if ordered else _commonest
        with np.errstate(all="ignore"):
            chosen = choose(np.where(near < 0, np.nan, keys[near]), near)
            if (alone := near[:, 0] < 0).any():
                chosen[alone] = choose(keys[donors][None], donors[None])
        return chosen, averaged


class _Impute(Protocol):
    def __call__(
        self, data: Any, k: int = 5, metric: Metric = None, *, columns: Columns = None, **params: Any
    ) -> Any: ...

    def fit(
        self, data: Any, k: int = 5, metric: Metric = None, *, columns: Columns = None, **params: Any
    ) -> Imputer: ...


@hosted()
def _fit(data: Any, k: int = 5, metric: Metric = None, *, columns: Columns = None, **params: Any) -> Imputer:
    """A function that fills the gaps of any rows as `impute` does, but from a copy of the rows of `data`."""
    table = _read(data)[0]
    imputer = _learnt(table, k, metric, columns, params)
    rows = imputer.measure.without_ignored(table.rows) if isinstance(imputer.measure, Gower) else table.rows
    donors = rows.joined().columns() if isinstance(rows, Table) else np.array(to_numpy(rows.storage))
    fitted = replace(imputer, donors=donors, measure=on_host(imputer.measure))
    fitted.options.update(imputer.options)
    return fitted


def _with_fit(function: Any) -> _Impute:
    function.fit = _fit
    return function


@_with_fit
@hosted()
def impute(data: Any, k: int = 5, metric: Metric = None, *, columns: Columns = None, **params: Any) -> Any:
    """A copy of an array or a frame, with each missing value filled from the `k` nearest rows that have it.

    Numbers take the mean of those rows, and labels their most frequent value, with a tie going to the
    nearest row. Numbers that are all 0 or 1 are labels, unless they are declared numeric. Ordinal columns,
    times and integers too long for a float take the lower median. A row that can be compared with no other is
    filled from the whole column. A column that has no values, or that `Gower` ignores, stays as it is.
    A single column of vectors gives an array of them.

    ``impute.fit`` takes the same arguments, and returns a function that fills any rows from those of `data`.

    Parameters
    ----------
    columns
        The columns to fill, by default all. The others still count towards which rows are near.
    metric, **params
        A measure that skips missing values, as in `knn`. By default ``"nan_euclidean"`` for an array of
        numbers, and ``"gower"`` for a frame. A `Gower` also says of what kind each column is.

    Examples
    --------
    >>> xd.impute([[0, 10], [1, 20], [2, np.nan], [9, 90]], k=2)[2]
    array([ 2., 15.])
    """
    table, given = _read(data)
    return _learnt(table, k, metric, columns, params)._filled(data, table, given, table)


def _read(data: Any) -> tuple[Data, Any]:
    """The rows to search, and the array to fill if they are one."""
    table = read_data(read(data, "data").source, "data")
    if isinstance(table.rows, BitRows):
        raise TypeError("data is Bits, which have no missing values to fill")
    given = table.rows.storage
    if table.is_numeric_array:
        return Data(ArrayRows(detached(given), "data")), given
    if given is not None and all(
        own.content in ("numbers", "nothing") and not holds_long_integers(own) for own in table.columns
    ):
        return Data(ArrayRows(table.floats, "data")), table.floats
    return table, given


def _learnt(table: Data, k: Any, metric: Metric, columns: Columns, params: dict[str, Any]) -> Imputer:
    """An imputer that has no donors yet."""
    k = whole_number("k", k, 1, "a whole number of neighbours")
    places = None if columns is None else places_of("columns", columns, *table.layout)
    options, params = split_options(params)
    if metric is None and "p" not in params:
        metric = "nan_euclidean" if table.is_numeric_array else "gower"
    measure = read_metric(metric, params, [table.rows], similarity=False)
    measure = learnt(measure, [table.rows], current_options(options))
    if isinstance(measure, Gower):
        names = table.layout.names
        counted = {column.name for column in measure.schema.columns(table.rows)} if places else set()
        if ignored := [names[place] for place in places or () if names[place] not in counted]:
            raise ValueError(
                f"columns names {ignored[0]!r}, which the measure leaves out; take it out of ignore=, or "
                "give it a weight, as a row that lacks it is not compared by it anyway"
            )
    elif measure.info.name not in ("nan_euclidean", "custom"):
        raise ValueError(
            f"metric {measure.info.name!r} cannot compare rows with missing values; "
            "use 'nan_euclidean', 'gower', or an xd.custom measure that skips NaN"
        )
    imputer = Imputer([], measure, k, places, options.pop("dtype", None))
    imputer.options.update(options)
    return imputer


def _attributes(table: Data, measure: Measure) -> Iterator[tuple[Attribute, Column]]:
    """Each column that is to be filled, with the kind of attribute that it is."""
    if isinstance(measure, Gower):
        found = list(zip(measure.schema.counted, measure.schema.checked(table.rows), strict=True))
    else:
        found = [(Attribute(column.name, kind_of(column)), column) for column in table.columns]
    declared = measure.declared.kinds if isinstance(measure, Gower) else {}
    for own, column in found:
        may_be_binary = own.measured and own.name not in declared and column.content == "numbers"
        binary = may_be_binary and ((values := column.present()) == values.astype(bool)).all()
        yield own._replace(kind="nominal") if binary else own, column


def _keys(attribute: Attribute, column: Column) -> tuple[HostArray, bool]:
    """Floats that order or identify the column's values, and whether their mean would be a value."""
    if attribute.levels is not None:
        return column.per_row(attribute.ranks(column, "data").astype(np.float64)), False
    # Whole numbers that floats would round must keep their type, which a mean would not.
    if attribute.measured and not holds_long_integers(column):
        return column.floats(), column.content == "numbers"
    codes = coded(column)[0]
    return np.where(codes < 0, np.nan, codes), False


def _means(keys: HostArray, near: HostArray) -> HostArray:
    return np.nansum(keys, axis=1) / np.count_nonzero(near >= 0, axis=1)


def _medians(keys: HostArray, near: HostArray) -> HostArray:
    each, middle = np.arange(len(near)), (np.count_nonzero(near >= 0, axis=1) - 1) // 2
    return near[each, np.argsort(keys, axis=1, kind="stable")[each, middle]]


def _commonest(keys: HostArray, near: HostArray) -> HostArray:
    each, codes = np.arange(len(near)), np.nan_to_num(keys, nan=-1).astype(np.int64) + 1
    ballots = each[:, None] * (codes.max() + 1) + codes
    _, inverse, counts = np.unique(ballots.ravel(), return_inverse=True, return_counts=True)
    return near[each, np.argmax(np.where(near < 0, 0, counts[inverse].reshape(near.shape)), axis=1)]
