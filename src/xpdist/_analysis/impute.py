"""Filling missing values from the nearest rows that have them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.search import knn
from xpdist._base.arrays import detached, to_numpy
from xpdist._base.options import current_options, split_options, whole_number
from xpdist._inputs.columns import Column
from xpdist._inputs.frames import is_frame
from xpdist._inputs.kinds import kind_of
from xpdist._inputs.labels import HostArray
from xpdist._inputs.reading import read
from xpdist._inputs.rows import ArrayRows, BitRows
from xpdist._measures.base import Measure
from xpdist._measures.gower import Gower
from xpdist._measures.gower.attributes import Attribute
from xpdist._run.arguments import Metric, learnt, read_metric
from xpdist._statistics.data import Data, coded, holds_long_integers, read_data, taken


class _Filling(NamedTuple):
    """What to put in the `rows` that lack a value: means if it is `averaged`, or else rows to copy from."""

    rows: HostArray
    chosen: HostArray
    averaged: bool


def impute(data: Any, k: int = 5, metric: Metric = None, **params: Any) -> Any:
    """A copy of an array or a frame, with each missing value filled from the `k` nearest rows that have it.

    Numbers take the mean of those rows, and labels their most frequent value, with a tie going to the
    nearest row. Numbers that are all 0 or 1 are labels, unless they are declared numeric. Ordinal columns,
    times and integers too long for a float take the lower median. A row that can be compared with no other is
    filled from the whole column. A column that has no values, or that `Gower` ignores, stays as it is.
    A single column of vectors gives an array of them.

    Parameters
    ----------
    metric, **params
        A measure that skips missing values, as in `knn`. By default ``"nan_euclidean"`` for an array of
        numbers, and ``"gower"`` for a frame. A `Gower` also says of what kind each column is.

    Examples
    --------
    >>> xd.impute([[0, 10], [1, 20], [2, np.nan], [9, 90]], k=2)[2]
    array([ 2., 15.])
    """
    k = whole_number("k", k, 1, "a whole number of neighbours")
    table = read_data(read(data, "data").source, "data")
    if isinstance(table.rows, BitRows):
        raise TypeError("data is Bits, which have no missing values to fill")
    given = table.rows.storage
    if table.is_numeric_array:
        table = Data(ArrayRows(detached(given), "data"))
    elif given is not None and all(
        own.content in ("numbers", "nothing") and not holds_long_integers(own) for own in table.columns
    ):
        given = table.floats
        table = Data(ArrayRows(given, "data"))
    options, params = split_options(params)
    if metric is None and "p" not in params:
        metric = "nan_euclidean" if table.is_numeric_array else "gower"
    measure = read_metric(metric, params, [table.rows], similarity=False)
    measure = learnt(measure, [table.rows], current_options(options))
    fillings, places = {}, {name: place for place, name in enumerate(table.layout.names)}
    for attribute, column in _attributes(table, measure):
        keys, averaged = _keys(attribute, column)
        needy, donors = np.flatnonzero(np.isnan(keys)), np.flatnonzero(~np.isnan(keys))
        if not len(needy) or not len(donors):
            continue
        queries, corpus = taken(table.rows, needy), taken(table.rows, donors)
        found = knn(queries, corpus, k=min(k, len(donors)), metric=measure, **options)
        # A donor that a row cannot be compared with is marked as -1.
        near = np.where(np.isnan(to_numpy(found.values)), -1, donors[to_numpy(found.indices)])
        ordered = attribute.measured or attribute.kind == "ordinal"
        choose = _means if averaged else _medians if ordered else _commonest
        with np.errstate(all="ignore"):
            chosen = choose(np.where(near < 0, np.nan, keys[near]), near)
            if (alone := near[:, 0] < 0).any():
                chosen[alone] = choose(keys[donors][None], donors[None])
        fillings[places[column.name]] = _Filling(needy, chosen, averaged)
    if is_frame(data) and not table.is_numeric_array:
        return _filled_frame(data, table, fillings)
    given = np.asarray(data, getattr(data, "dtype", object)) if given is None else given
    return _filled_array(given, table, fillings)


def _attributes(table: Data, measure: Measure) -> Iterator[tuple[Attribute, Column]]:
    """Each column that is to be filled, with the kind of attribute that it is."""
    if isinstance(measure, Gower):
        found = list(zip(measure.schema.counted, measure.schema.checked(table.rows), strict=True))
    elif measure.info.name in ("nan_euclidean", "custom"):
        found = [(Attribute(column.name, kind_of(column)), column) for column in table.columns]
    else:
        raise ValueError(
            f"metric {measure.info.name!r} cannot compare rows with missing values; "
            "use 'nan_euclidean', 'gower', or an xd.custom measure that skips NaN"
        )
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


def _filled_array(given: Any, table: Data, fillings: dict[int, _Filling]) -> Any:
    filled: Any = np.array(to_numpy(given))
    for place, (rows, chosen, averaged) in fillings.items():
        column = filled[filled.dtype.names[place]] if filled.dtype.names else filled[:, place]
        column[rows] = chosen if averaged else column[chosen]
    if table.xp is np or not table.xp.isdtype(given.dtype, "real floating"):
        return table.here(filled)
    return table.xp.where(table.xp.isnan(given), table.here(filled), given)


def _filled_frame(data: Any, table: Data, fillings: dict[int, _Filling]) -> Any:
    import narwhals as nw

    if hasattr(type(data), "to_struct_array") and not hasattr(type(data), "to_batches"):
        raise TypeError("data is an Arrow record batch; pass pyarrow.Table.from_batches([data])")
    # A pandas column may have a name that cannot be looked up, such as NaN, so positions stand in for names.
    is_pandas = hasattr(type(data), "set_axis")
    frame = nw.from_native(data.set_axis(range(table.width), axis=1) if is_pandas else data).clone()
    for place, (rows, chosen, averaged) in fillings.items():
        series, column = frame[:, place], table.columns[place]
        if averaged:
            values = np.array(Attribute(column.name, "numeric").checked(column, "data").floats())
            values[rows] = chosen
            dtype = series.dtype if series.dtype.is_float() else nw.Float64()
            series = nw.new_series(series.name, values, backend=frame.implementation).cast(dtype)
        else:
            sources = np.arange(table.count)
            sources[rows] = chosen
            series = series[sources]
        frame = frame.with_columns(series)
    return frame.to_native().set_axis(data.columns, axis=1) if is_pandas else frame.to_native()
