"""Reading the data frames of pandas, Polars and Arrow, through narwhals."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from xpdist._base.arrays import is_instance
from xpdist._inputs.columns import Column, blank_column, column_of, listed
from xpdist._inputs.labels import NO_CODE, HostArray, column_name
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import ReadBlock, Table


def is_frame(data: object) -> bool:
    """Whether `data` looks like a data frame. Asking its type imports nothing and starts no lazy query."""
    return hasattr(type(data), "columns")


def column_as_frame(data: Any) -> Any:
    """A column of a frame library as a frame, which keeps its type and its gaps. Anything else gives None."""
    if isinstance(data, np.ndarray) or is_frame(data):
        return None
    if is_instance(data, "pyarrow", "Array") or is_instance(data, "pyarrow", "ChunkedArray"):
        return sys.modules["pyarrow"].table([data], names=[""])
    if is_instance(data, "pandas.api.extensions", "ExtensionArray"):
        data = sys.modules["pandas"].Series(data)
    return data.to_frame() if hasattr(type(data), "to_frame") else None


def read_frame(data: Any, name: str) -> Rows:
    """A table or, if its only column holds vectors such as embeddings, an array of those."""
    import narwhals.stable.v2 as nw

    if is_instance(data, "pandas", "DataFrame"):
        return _read_pandas(data, name)
    if hasattr(type(data), "compute"):
        raise TypeError(f"{name} is a lazy frame; compute it first, as with {name}.compute()")
    if is_instance(data, "pyarrow", "RecordBatch"):
        data = sys.modules["pyarrow"].Table.from_batches([data])
    try:
        frame = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise _repeated(
            data.column_names if hasattr(type(data), "column_names") else data.columns, name
        ) from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; compute it first, as with {name}.collect()")
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"{name} is a {type(data).__name__}; pass a pandas, Polars or Arrow table, or an array"
        )
    native, held = frame.to_native(), frame.columns
    if len(held) == 1 and (vectors := _vectors(frame.get_column(held[0]))) is not None:
        return ArrayRows(vectors, name)
    blocks = _polars_blocks(native) if frame.implementation.is_polars() else _arrow_blocks(native)
    return Table(name, len(frame), held, lambda key: _from_series(key, frame.get_column(key)), blocks)


def _read_pandas(frame: Any, name: str) -> Rows:
    """Wrapping a pandas frame would take longer than a statistic of a small one."""
    import narwhals.stable.v2 as nw

    held = frame.columns.tolist()
    if len(keys := dict(zip(map(column_name, held), held, strict=True))) < len(held):
        raise _repeated(map(column_name, held), name)
    if (
        len(held) == 1
        and (vectors := _vectors(nw.from_native(frame.iloc[:, 0], series_only=True))) is not None
    ):
        return ArrayRows(vectors, name)
    blocks = _pandas_blocks(frame)
    return Table(name, len(frame), list(keys), lambda key: _from_pandas(key, frame[keys[key]]), blocks)


def _repeated(columns: Iterable[Hashable], name: str) -> ValueError:
    column = Counter(columns).most_common(1)[0][0]
    return ValueError(f"{name} has more than one column named {column!r}; rename or drop the others")


def _vectors(series: Any) -> HostArray | None:
    """The cells of a narwhals series as a matrix, if each holds the same count of two or more numbers."""
    import narwhals.stable.v2 as nw

    if series.dtype not in (nw.List, nw.Array, nw.Object):
        return None
    cells = series.to_numpy()
    if cells.dtype == object and len(cells) and isinstance(cells[0], list | np.ndarray):
        try:
            cells = np.array(cells.tolist())
        except ValueError:
            return None
    return cells if cells.ndim == 2 and cells.shape[1] > 1 and cells.dtype.kind in "biuf" else None


def _pandas_blocks(frame: Any) -> ReadBlock | None:
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes.tolist())):
        return None
    count = len(frame)
    return lambda rows: (frame if len(rows) == count else frame.iloc[rows.start : rows.stop]).to_numpy(float)


def _polars_blocks(frame: Any) -> ReadBlock | None:
    """Only Polars' floats are sure to convert without rounding, with NaN for a null."""
    if not frame.width or not all(dtype.is_float() for dtype in set(frame.dtypes)):
        return None
    return lambda rows: frame.slice(rows.start, len(rows)).to_numpy().astype(np.float64, copy=False)


def _arrow_blocks(table: Any) -> ReadBlock | None:
    arrow = sys.modules.get("pyarrow")
    if arrow is None or not isinstance(table, arrow.Table) or not table.num_columns:
        return None
    if not set(table.schema.types) <= {arrow.float32(), arrow.float64()}:
        return None
    columns = cache(lambda: [column.to_numpy() for column in table.columns])
    return lambda rows: np.array([column[rows.start : rows.stop] for column in columns()], np.float64).T


def read_records(records: HostArray, name: str) -> Table:
    """A structured array, whose fields are its columns."""

    def field(key: Any) -> Column:
        values = records[key]
        return column_of(key, values) if values.ndim == 1 else blank_column(key, len(values), "nested values")

    return Table(name, len(records), records.dtype.names or (), field)


def _from_series(name: Hashable, series: Any) -> Column:
    """The column of a narwhals series."""
    import narwhals.stable.v2 as nw

    dtype = series.dtype
    if dtype.is_nested():
        return blank_column(name, len(series), "nested values")
    if series.implementation.is_pyarrow() and dtype == nw.Categorical:
        # narwhals shows neither the codes nor the order of Arrow's categories.
        coded = _combined(series.to_native())
        return _of_categories(_from_arrow(name, coded.dictionary), _indices(coded), coded.type.ordered)
    if dtype == nw.String:
        return _from_text(name, series)
    if dtype in (nw.Enum, nw.Categorical):
        levels = listed(name, dtype.categories).pool if dtype == nw.Enum else None
        return replace(_from_text(name, series.cast(nw.String)), categorical=True, levels=levels)
    if dtype == nw.Time and series.implementation.is_polars():
        since_midnight = _from_series(name, series.cast(nw.Int64).cast(nw.Duration("ns")))
        return replace(since_midnight, content="times of day")
    if dtype == nw.Time and series.implementation.is_pyarrow():
        ticks = series.to_native().cast("time64[ns]").cast("int64")
        return replace(_from_arrow(name, ticks.cast("duration[ns]")), content="times of day")
    plain = dtype.is_float() or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128))
    if not plain and dtype not in (nw.Boolean, nw.Date, nw.Datetime, nw.Duration):
        return listed(name, series.to_list())
    # NumPy has a type for these, but none that also holds a null.
    missing = series.is_null().to_numpy() if series.null_count() else None
    column = column_of(name, (series if missing is None else series.drop_nulls()).to_numpy(), missing)
    return replace(column, content="dates with a time zone") if getattr(dtype, "time_zone", None) else column


def _from_text(name: Hashable, series: Any) -> Column:
    """Text is coded by its own library where possible, so that only distinct labels become Python strings."""
    native = series.to_native()
    if series.implementation.is_polars():
        labels = native.drop_nulls().unique(maintain_order=True)
        codes = native.replace_strict(labels, np.arange(len(labels)), default=NO_CODE).to_numpy()
    elif series.implementation.is_pyarrow():
        coded = _combined(native.cast("large_string").dictionary_encode())
        labels, codes = coded.dictionary, _indices(coded)
    else:
        return column_of(name, series.to_numpy())
    return Column(name, "text" if len(labels) else "nothing", np.asarray(labels, dtype=object), codes)


def _combined(coded: Any) -> Any:
    """Arrow's chunks of codes as one array. PyArrow 18 fails on no chunks if the labels are large strings."""
    return coded.combine_chunks() if coded.num_chunks else sys.modules["pyarrow"].nulls(0, coded.type)


def _indices(coded: Any) -> HostArray:
    return coded.indices.cast("int64").fill_null(NO_CODE).to_numpy()


def _from_arrow(name: Hashable, array: Any) -> Column:
    import narwhals.stable.v2 as nw

    return _from_series(name, nw.from_native(sys.modules["pyarrow"].table([array], names=["only"]))["only"])


def _from_pandas(name: Hashable, series: Any) -> Column:
    """What narwhals does not show of pandas: categories that are not text, objects, and sparse columns."""
    import narwhals.stable.v2 as nw

    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, np.dtype):
        return column_of(name, series.to_numpy())
    if isinstance(dtype, pandas.CategoricalDtype):
        known = _from_pandas(name, pandas.Series(dtype.categories))
        return _of_categories(known, series.cat.codes.to_numpy(np.int64), dtype.ordered)
    if isinstance(dtype, pandas.SparseDtype):
        return _from_pandas(name, series.sparse.to_dense())
    if isinstance(dtype, pandas.PeriodDtype):
        return _from_pandas(name, series.dt.to_timestamp())
    if isinstance(series.array, pandas.arrays.ArrowExtensionArray):
        return _from_arrow(name, series.array.__arrow_array__())
    return _from_series(name, nw.from_native(series, series_only=True))


def _of_categories(known: Column, codes: HostArray, ordered: bool) -> Column:
    own = codes if known.codes is None else np.append(known.codes, NO_CODE)[codes]
    return replace(known.recoded(own), categorical=True, levels=known.pool if ordered else None)
