"""Recognising what was passed as rows, and keeping the names and digits that a plain array would lose."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from xpdist._base.arrays import is_array, is_instance, is_symbolic, library
from xpdist._inputs.bits import Bits
from xpdist._inputs.columns import column_of
from xpdist._inputs.frames import is_frame, read_frame, read_records
from xpdist._inputs.labels import is_missing, label_array, may_be_rounded
from xpdist._inputs.plain import is_series, is_sparse, plain_array, stacked
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.sparse import SparseRows
from xpdist._inputs.tables import Table, as_table
from xpdist._inputs.unfolded import SparseFingerprints, is_sparse_fingerprint, read_sparse_fingerprints


class NamedVector(ArrayRows):
    """A pandas Series that is indexed by names, as a row of a frame is."""

    names: tuple[str, ...]


class StackedRows(ArrayRows):
    """Rows that came as a list of tensors, or of another library's arrays."""


def read(data: Any, name: str, *, allow_vector: bool = False) -> Rows:
    """`data` as rows. With `allow_vector`, a single row of shape (features,) is accepted as it is."""
    rows = _read_gathered(data, name)
    if (cells := _vector_cells(rows)) is not None:
        rows = _read_gathered(cells, name)
    if len(rows.shape) < (1 if allow_vector else 2):
        if hasattr(type(data), "to_frame"):
            raise ValueError(
                f"{name} is a Series, which could be a row or a column; pass a data frame, such as "
                f"{name}.to_frame() for one column, or frame[i : i + 1] for one row"
            )
        if _is_fingerprint(data) or is_sparse_fingerprint(data):
            raise ValueError(f"{name} is one fingerprint, but rows are needed; pass [{name}]")
        raise ValueError(
            f"{name} must have shape (rows, features), not {rows.shape}. "
            f"Use {name}[None] for one row, or {name}[:, None] for one feature."
        )
    return rows


def with_row_axis(rows: Rows) -> Rows:
    """A single vector as one row. Other rows stay as they are."""
    if len(rows.shape) > 1:
        return rows
    if isinstance(rows, NamedVector):
        cells = [column_of(name, rows.array[place : place + 1]) for place, name in enumerate(rows.names)]
        return Table.of(rows.name, 1, cells)
    return read(rows.storage if rows.sparse else rows.source[None, ...], rows.name)


def paired_shape(first: Rows, second: Rows) -> tuple[int, ...]:
    """The shape of a result with one value for row i of both."""
    try:
        return np.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    except ValueError:
        raise ValueError(
            f"{first.name} (shape {first.shape}) and {second.name} (shape {second.shape}) must have the same "
            "number of rows, or one; cdist() compares every row with every other"
        ) from None


def is_lazy(data: Any) -> bool:
    """Whether `data` is a Dask array, or `Bits` held in one."""
    kind = getattr(sys.modules.get("dask.array"), "Array", None)
    return kind is not None and isinstance(data.packed if isinstance(data, Bits) else data, kind)


def refuse_lazy(data: Any, name: str) -> None:
    if is_lazy(data):
        raise TypeError(
            f"{name} is a Dask array, which only cdist(), similarity(), knn(), within() and reduce() accept; "
            "use one of those, or call .compute() on it first"
        )


def recognise(data: Any, name: str) -> Rows:
    if type(data) is np.ndarray and data.dtype.names is None:
        return ArrayRows(data, name)
    refuse_lazy(data, name)
    if isinstance(data, Bits):
        return BitRows(data.like(plain_array(data.packed, name)), name)
    if isinstance(data, np.ndarray):
        plain = plain_array(data, name)
        return read_records(plain, name) if plain.dtype.names and plain.ndim == 1 else ArrayRows(plain, name)
    if is_sparse(data):
        return (SparseFingerprints if hasattr(data, "from_rdkit") else SparseRows)(data, name)
    if isinstance(data, Table):
        return data.called(name)
    if is_frame(data):
        return read_frame(data, name)
    if is_array(data):
        return ArrayRows(plain_array(data, name), name)
    if isinstance(data, str | bytes | Mapping | Set | Iterator) or data is None:
        raise TypeError(
            f"{name} must be an array, a frame, Bits or a list of rows, not {type(data).__name__}"
        )
    if isinstance(data, list | tuple) and data and (way_out := _way_to_join(data[0])):
        raise TypeError(f"{name} is a list of {type(data[0]).__name__}; {way_out}")
    return _read_values(data, name)


def _way_to_join(row: Any) -> str | None:
    """How to make one operand of such rows, if NumPy cannot."""
    if is_sparse(row):
        return "join them with scipy.sparse.vstack"
    if isinstance(row, Mapping):
        return "make a data frame of them"
    if isinstance(row, Bits):
        return "join them with xd.Bits.concatenate, or select the rows at once, as in bits[[0, 1]]"
    return None


def check_together(first: Rows, second: Rows) -> None:
    """Raises unless both are in one library and on one device."""
    # An array that JAX is tracing has no device yet.
    elsewhere = first.device is not None and second.device is not None and first.device != second.device
    if first.xp is not second.xp or elsewhere:
        raise TypeError(
            f"{first.name} is in {library(first.xp)} on {first.device} but {second.name} is in "
            f"{library(second.xp)} on {second.device}; convert one so that both are in the same place"
        )
    if is_symbolic(second.storage) and not is_symbolic(first.storage):
        raise TypeError(
            f"{second.name} is a fake tensor but {first.name} is real; make both fake, or neither"
        )


def _read_values(data: Any, name: str) -> Rows:
    if (joined := stacked(data, name)) is not None:
        return StackedRows(joined, name)
    try:
        array = label_array(data)
    except ValueError as error:
        raise ValueError(f"{name} must be a list of rows that all have the same length: {error}") from None
    if _is_named(data):
        vector = NamedVector(array, name)
        vector.names = tuple(data.index)
        return vector
    if isinstance(data, list | tuple) and array.ndim == 2 and may_be_rounded(array):
        exact = np.asarray(data, dtype=object)
        if ((exact != array) & (array == array)).any():
            return as_table(ArrayRows(exact, name))
    return ArrayRows(array, name)


def _read_gathered(data: Any, name: str) -> Rows:
    if is_sparse_fingerprint(data[0] if isinstance(data, list | tuple) and data else data):
        return read_sparse_fingerprints(data, name)
    return recognise(_gathered(data), name)


def _gathered(data: Any) -> Any:
    """RDKit's fingerprints as `Bits`, and Series with the same names as a frame. Other data is unchanged."""
    if not isinstance(data, list | tuple) or not data:
        return Bits.from_rdkit(data)[0] if _is_fingerprint(data) else data
    if _is_fingerprint(data[0]):
        return Bits.from_rdkit(data)
    if _is_named(data[0]) and all(map(is_series, data)):
        names = data[0].index
        if all(row.index.equals(names) or (_is_named(row) and set(row.index) == set(names)) for row in data):
            return sys.modules["pandas"].DataFrame(list(data))
    return data


def _vector_cells(rows: Rows) -> list[Any] | None:
    """The cells of a column that holds a vector in each, such as an embedding. None for any other rows."""
    if len(rows.shape) != 1 or not isinstance(rows, ArrayRows) or rows.dtype != "object_":
        return None
    cells = rows.array.tolist()
    others = [place for place, cell in enumerate(cells) if not _is_vector(cell)]
    if len(others) == len(cells) or not all(is_missing(cells[place]) for place in others):
        return None
    if others:
        raise ValueError(
            f"{rows.name} is a column of vectors, but its cell at position {others[0]} is missing; "
            "drop or fill the missing cells"
        )
    return cells


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return True
    return (
        cell.ndim > 0
        if is_array(cell)
        else is_series(cell) or _is_fingerprint(cell) or is_sparse_fingerprint(cell)
    )


def _is_fingerprint(value: Any) -> bool:
    return is_instance(value, "rdkit.DataStructs", "ExplicitBitVect")


def _is_named(value: Any) -> bool:
    return is_series(value) and value.index.inferred_type == "string" and value.index.is_unique
