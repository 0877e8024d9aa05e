"""Filling missing values from the nearest rows that have them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.search import knn
from xpdist._base.arrays import detached, to_numpy
from xpdist._base.options import split_options, whole_number
from xpdist._inputs.columns import Column
from xpdist._inputs.frames import is_frame
from xpdist._inputs.kinds import kind_of
from xpdist._inputs.labels import HostArray
from xpdist._inputs.reading import read
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._measures.base import Measure
from xpdist._measures.gower import Gower
from xpdist._measures.gower.attributes import Attribute
from xpdist._run.arguments import Metric, read_metric
from xpdist._statistics.data import Data, coded, holds_long_integers, read_data, taken


class _Filling(NamedTuple):
    """For the `rows` that lack a value: the `means` to put there, or else the rows to copy one from."""

    rows: HostArray
    means: HostArray | None = None
    donors: HostArray | None = None


def impute(data: Any, k: int = 5, metric: Metric = None, **params: Any) -> Any:
    """A copy of an array or a frame, with each missing value filled from the `k` nearest rows that have it.

    Numbers take the mean of those rows, and labels their most frequent value, with a tie going to the
    nearest row. Numbers that are all 0 or 1 are labels, unless they are declared numeric. Ordinal columns,
    times and integers too long for a float take the lower median. A row that can be compared with no other is
    filled from the whole column. A column that has no values, or that `Gower` ignores, stays as it is.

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
    elif given is not None and all(_suits_floats(column) for column in table.columns):
        given = table.floats
        table = Data(ArrayRows(given, "data"))
    options, params = split_options(params)
    if metric is None and "p" not in params:
        metric = "nan_euclidean" if table.is_numeric_array else "gower"
    measure = read_metric(metric, params, [table.rows], similarity=False)
    measure = measure if measure.fitted else measure.learn([table.rows])
    fillings = {}
    for attribute, column in _attributes(table, measure):
        keys, averaged = _keys(attribute, column)
        needy, donors = np.flatnonzero(np.isnan(keys)), np.flatnonzero(~np.isnan(keys))
        if len(needy) and len(donors):
            near = _neighbours(table.rows, needy, donors, k, measure, options)
            fillings[column.name] = _filling(keys, needy, donors, near, attribute, averaged)
    if is_frame(data):
        return _filled_frame(data, table, fillings)
    return _filled_array(
        np.asarray(data, getattr(data, "dtype", object)) if given is None else given, table, fillings
    )


def _suits_floats(column: Column) -> bool:
    return column.content in ("numbers", "nothing") and not holds_long_integers(column)


def _attributes(table: Data, measure: Measure) -> list[tuple[Attribute, Column]]:
    declared: list[Hashable] = []
    if isinstance(measure, Gower):
        schema = measure.schema
        found = list(zip(schema.counted, schema.checked(table.rows), strict=True))
        declared = list(measure.declared.kinds)
    elif measure.info.name in ("nan_euclidean", "custom"):
        found = [(Attribute(column.name, kind_of(column)), column) for column in table.columns]
    else:
        raise ValueError(
            f"metric {measure.info.name!r} cannot compare rows with missing values; "
            "use 'nan_euclidean', 'gower', or an xd.custom measure that skips NaN"
        )
    return [
        (
            own._replace(kind="nominal")
            if own.measured and own.name not in declared and _is_binary(column)
            else own,
            column,
        )
        for own, column in found
    ]


def _is_binary(column: Column) -> bool:
    return column.content == "numbers" and bool(((values := column.present()) == values.astype(bool)).all())


def _keys(attribute: Attribute, column: Column) -> tuple[HostArray, bool]:
    """Floats that order or identify the column's values, and whether their mean would be a value."""
    if attribute.levels is not None:
        return column.per_row(attribute.ranks(column, "data").astype(np.float64)), False
    # Whole numbers that floats would round must keep their type, which a mean would not.
    if attribute.measured and not holds_long_integers(column):
        return column.floats(), column.content == "numbers"
    codes = coded(column)[0]
    return np.where(codes < 0, np.nan, codes), False


def _neighbours(
    rows: Rows, needy: HostArray, donors: HostArray, k: int, measure: Measure, options: dict[str, Any]
) -> HostArray:
    """The nearest donors of each needy row, and -1 in place of those that it cannot be compared with."""
    found = knn(taken(rows, needy), taken(rows, donors), k=min(k, len(donors)), metric=measure, **options)
    return np.where(np.isnan(to_numpy(found.values)), -1, donors[to_numpy(found.indices)])


def _filling(
    keys: HostArray, needy: HostArray, donors: HostArray, near: HostArray, kind: Attribute, averaged: bool
) -> _Filling:
    choose = _means if averaged else _medians if kind.measured or kind.kind == "ordinal" else _commonest
    with np.errstate(all="ignore"):
        chosen = choose(np.where(near < 0, np.nan, keys[near]), near)
        if (alone := near[:, 0] < 0).any():
            chosen[alone] = choose(keys[donors][None], donors[None])
    return _Filling(needy, means=chosen) if averaged else _Filling(needy, donors=chosen)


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


def _filled_array(given: Any, table: Data, fillings: dict[Hashable, _Filling]) -> Any:
    filled: Any = np.array(to_numpy(given))
    for name, (rows, means, donors) in fillings.items():
        place = name if filled.dtype.names else table.layout.names.index(name)
        column = filled[place] if filled.dtype.names else filled[:, place]
        column[rows] = column[donors] if means is None else means
    if table.xp is np or not table.xp.isdtype(given.dtype, "real floating"):
        return table.here(filled)
    return table.xp.where(table.xp.isnan(given), table.here(filled), given)


def _filled_frame(data: Any, table: Data, fillings: dict[Hashable, _Filling]) -> Any:
    import narwhals as nw

    if hasattr(type(data), "to_struct_array") and not hasattr(type(data), "to_batches"):
        raise TypeError("data is an Arrow record batch; pass pyarrow.Table.from_batches([data])")
    frame = nw.from_native(data, eager_only=True).clone()
    for name, (rows, means, donors) in fillings.items():
        series = frame.get_column(name)  # type: ignore[arg-type]
        if donors is not None:
            sources = np.arange(table.count)
            sources[rows] = donors
            series = series[sources]
        else:
            values = np.array(_numbers(table, name))
            values[rows] = means
            dtype = series.dtype if series.dtype.is_float() else nw.Float64()
            series = nw.new_series(series.name, values, backend=frame.implementation).cast(dtype)
        frame = frame.with_columns(series)
    return frame.to_native()


def _numbers(table: Data, name: Hashable) -> HostArray:
    column = table.columns[table.layout.names.index(name)]
    return Attribute(name, "numeric").checked(column, "data").floats()
