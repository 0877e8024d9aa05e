"""Making data frames of pandas, Polars and Arrow, through narwhals."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpdist._inputs.columns import Column
from xpdist._inputs.frames import column_as_frame, is_frame
from xpdist._inputs.labels import HostArray

FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")


def frame_library(data: Any) -> str | None:
    """The library in which to give back rows that came as `data`, if that is a data frame."""
    return _home(data) if is_frame(data) else None


def _home(data: Any) -> str | None:
    homes = [kind.__module__.partition(".")[0] for kind in type(data).__mro__]
    return next((home for home in homes if home in FRAME_LIBRARIES), None)


class Style(NamedTuple):
    """What a new frame takes over from the rows that it is about."""

    library: str | None = None
    """None if they were no frame, so that the first library that is installed will do."""
    labels: Any = None
    """A label for each row, which pandas keeps as its index."""
    header: Any = None
    """The names of the columns as pandas holds them, which serves again if they stay the same."""

    @classmethod
    def of(cls, data: Any) -> Style:
        """The style of a frame or of one of its columns."""
        library = _home(data)
        if library != "pandas":
            return cls(library)
        return cls(library, getattr(data, "index", None), data.columns if is_frame(data) else None)

    def imported(self) -> Any:
        if self.library not in (None, *FRAME_LIBRARIES):
            raise ValueError(f"library must be 'pandas', 'polars' or 'pyarrow', not {self.library!r}")
        name = self.library or next(filter(importlib.util.find_spec, FRAME_LIBRARIES), None)
        if name is None:
            raise ModuleNotFoundError("a data frame needs pandas, Polars or PyArrow; install one of them")
        return importlib.import_module(name)

    def frame(self, names: Sequence[Hashable], columns: Sequence[Any] | HostArray) -> Any:
        """A frame of `columns`: each a `Column`, a vector or a narwhals series, or all the rows of a matrix.

        Only pandas takes names that are not text. In the other libraries a NaN becomes null.
        """
        library = self.imported()
        is_pandas = library.__name__ == "pandas"
        keys = list(names if is_pandas else map(str, names))
        if len(set(keys)) < len(keys):
            raise ValueError(
                f"the result would have more than one column named {Counter(keys).most_common(1)[0][0]!r}; "
                "rename the column that clashes"
            )
        if is_pandas:
            return self._in_pandas(library, keys, columns)
        import narwhals.stable.v2 as nw

        series = {str(key): series_of(own, library) for key, own in zip(keys, columns, strict=True)}
        # Given a backend, narwhals would read each series as a list, and so lose its type.
        return nw.from_dict(series, backend=None if series else library).to_native()

    def _in_pandas(self, pandas: Any, names: list[Hashable], columns: Sequence[Any] | HostArray) -> Any:
        """narwhals has no way to set an index, and would copy each column to align it."""
        header = self.header if self.header is not None and self.header.tolist() == names else names
        if isinstance(columns, np.ndarray) or not names:
            return pandas.DataFrame(np.transpose(columns) if names else None, self.labels, header, copy=False)
        arrays = np.ndarray, pandas.Index
        held = (own if isinstance(own, arrays) else series_of(own, pandas).to_native() for own in columns)
        frame = pandas.DataFrame(dict(enumerate(held)))
        frame.columns, frame.index = header, frame.index if self.labels is None else self.labels
        return frame


def own_frame(data: Any) -> Any:
    """`data` as a narwhals frame if it is a frame or a column of one of the libraries, and else None.

    The rows and columns of a pandas frame are labelled by position, as a name may be one such as NaN that
    cannot be looked up.
    """
    import narwhals.stable.v2 as nw

    if (library := _home(data)) is None:
        return None
    frame = data if is_frame(data) else column_as_frame(data)
    if library == "pandas":
        frame = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True)
    elif library == "pyarrow":
        frame = importlib.import_module(library).table(frame)
    return nw.from_native(frame)


def column_values(column: Column, with_gaps: str = "fmM") -> HostArray:
    """A missing value is NaN or NaT in the kinds of dtype `with_gaps`, and otherwise None among objects."""
    pool, codes = column.pool, column.codes
    if column.content == "times of day":
        pool = np.array([each.time() for each in (np.datetime64(0, "us") + pool).astype("M8[us]").tolist()])
    if codes is None or not (codes < 0).any():
        return pool if codes is None else pool[codes]
    pool = pool if pool.dtype.kind in with_gaps else pool.astype(object)
    return np.append(pool, np.array([None], pool.dtype))[codes]


def series_of(values: Any, library: Any, name: Any = "") -> Any:
    """A `Column` or a vector as a narwhals series of the module `library`. A series stays as it is."""
    import narwhals.stable.v2 as nw

    if isinstance(values, nw.Series):
        return values
    if isinstance(values, Column):
        return _of_column(values, library, name)
    values = np.asarray(values)
    series = nw.new_series(name, values.tolist() if values.dtype == object else values, backend=library)
    has_nan = values.dtype.kind == "f" and library.__name__ != "pandas" and np.isnan(values).any()
    return series.fill_nan(None) if has_nan else series


def _of_column(column: Column, library: Any, name: Any) -> Any:
    import narwhals.stable.v2 as nw

    is_pandas = library.__name__ == "pandas"
    values: Any = column_values(column, "fmM" if is_pandas else "mM")
    if values.dtype == object:
        # pandas would make floats of integers that have a gap, and so round the long ones.
        nullable = {"i": "Int64", "u": "UInt64", "b": "boolean"}.get(column.pool.dtype.kind)
        values = library.array(values, nullable) if is_pandas and nullable else values.tolist()
    series = nw.new_series(name, values, backend=library)
    if column.content == "dates with a time zone":
        return series.dt.replace_time_zone("UTC")
    if column.categorical and library.__name__ == "pyarrow":
        return nw.from_native(_dictionary(series.to_native(), column.levels), series_only=True).alias(name)
    if column.levels is not None:
        return series.cast(nw.Enum(column.levels.tolist()))
    return series.cast(nw.Categorical) if column.categorical else series


def _dictionary(values: Any, levels: HostArray | None) -> Any:
    """Arrow's categories, which narwhals makes only of text, and in no order."""
    from pyarrow import DictionaryArray, array, chunked_array, compute

    if levels is None:
        return values.dictionary_encode()
    codes = compute.index_in(values, known := array(levels)).combine_chunks()
    return chunked_array([DictionaryArray.from_arrays(codes, known, ordered=True)])
