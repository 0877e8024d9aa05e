"""Each kind of rows as arrays in a file. Whatever a kernel will trust is checked as it is read."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, anywhere, dtype_name, namespace, to_numpy
from xpdist._base.devices import find_device
from xpdist._file.archive import Plain, Reader, Writer, damaged, too_new
from xpdist._file.values import described, restored
from xpdist._inputs.bits import Bits
from xpdist._inputs.columns import Column
from xpdist._inputs.labels import NO_CODE, HostArray
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.sparse import SparseRows
from xpdist._inputs.tables import Table

NAME = "corpus"


def described_rows(empty: Rows, count: int, parts: Iterable[Rows], name: str, writer: Writer) -> Plain:
    """Writes `count` rows, which come in `parts` that could all be joined to `empty`."""
    if isinstance(empty, Table):
        table = empty.joined(list(parts))  # type: ignore[arg-type]
        columns = described(list(map(table.column, table.held)), f"{name}/columns", writer)
        names = described(list(table.names), name, writer)
        return {"type": "table", "count": count, "columns": columns, "names": names}
    if empty.sparse:
        matrix = empty.joined(list(parts)).storage
        arrays = {key: writer.array(f"{name}/{key}", getattr(matrix, key)) for key in _CSR}
        return {"type": "sparse", "width": empty.width, **arrays}
    if isinstance(empty, BitRows):
        blocks = (to_numpy(rows.packed(empty.bitorder)) for rows in parts)
        packed = _joined(to_numpy(empty.storage), count, blocks, name, writer)
        return {"type": "bits", "width": empty.width, "bitorder": empty.bitorder, "values": packed}
    values = _joined(_on_host(empty.storage), count, (_on_host(rows.storage) for rows in parts), name, writer)
    return {"type": "bfloat16" if _is_bfloat16(empty.storage) else "dense", "values": values}


def _joined(empty: HostArray, count: int, blocks: Iterable[HostArray], name: str, writer: Writer) -> Plain:
    if empty.ndim > 2 or empty.dtype.kind in "OT":
        return described(np.concatenate([empty, *blocks], axis=-2), name, writer)
    return writer.joined(name, empty.dtype, (count, empty.shape[-1]), blocks)


def _is_bfloat16(array: Array) -> bool:
    return dtype_name(array.dtype) == "bfloat16"


def _on_host(array: Array) -> HostArray:
    """NumPy has no bfloat16, so such values are given as their bits: the upper half of a float32's."""
    if not _is_bfloat16(array):
        return to_numpy(array)
    return (to_numpy(array).astype(np.float32, copy=False).view(np.uint32) >> 16).astype(np.uint16)


def restored_rows(plain: Plain, reader: Reader) -> Rows:
    """With the reader's `mmap`, the values of all kinds but tables and arrays of objects stay in the file."""
    if (kind := plain["type"]) == "table":
        return _table(plain, reader)
    if kind == "sparse":
        return _sparse(plain, reader)
    if kind not in ("dense", "bits", "bfloat16"):
        raise too_new(f"it holds rows of type {kind!r:.80}")
    values = plain["values"]
    values = reader.array(values, "bulk") if values["type"] == "array" else restored(values, reader)
    return array_rows(plain, values)


def array_rows(plain: Plain, values: HostArray) -> Rows:
    """The rows of a kind that is one array, which is `values`."""
    if values.ndim < 2 or (plain["type"] == "bfloat16" and values.dtype != np.uint16):
        raise damaged(f"its rows have shape {values.shape} and dtype {values.dtype}")
    if plain["type"] == "bits":
        return BitRows(Bits(values, plain["width"], bitorder=plain["bitorder"]), NAME)
    return ArrayRows(_bfloat16(values) if plain["type"] == "bfloat16" else values, NAME)


def _bfloat16(bits: HostArray) -> Array:
    """A tensor on the same memory or, where there is no torch, the same values in float32."""
    try:
        import torch
    except ImportError:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return _tensor(bits.view(np.int16)).view(torch.bfloat16)


def _tensor(array: HostArray) -> Array:
    torch = sys.modules["torch"]
    # torch warns that it cannot protect read-only memory, but an index never writes to a mapped segment.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        return torch.from_numpy(array)


def in_one_library(parts: list[Rows], device: Any) -> list[Rows]:
    """They all become tensors on `device` if that is a `torch.device`, or if some are tensors already."""
    is_wanted = isinstance(device, getattr(sys.modules.get("torch"), "device", ()))
    if all(rows.xp is np for rows in parts) and not (is_wanted and all(map(_fits_a_tensor, parts))):
        return parts
    tensors = [_tensor(rows.storage) if rows.xp is np else rows.storage for rows in parts]
    place = find_device(str(device or "cpu"), namespace(tensors[0]))[1]
    return [
        BitRows(rows.bits.like(own.to(place)), NAME)
        if isinstance(rows, BitRows)
        else ArrayRows(own.to(place), NAME)
        for rows, own in zip(parts, tensors, strict=True)
    ]


def _fits_a_tensor(rows: Rows) -> bool:
    return isinstance(rows.storage, np.ndarray) and rows.storage.dtype.kind in "biuf"


def _table(plain: Plain, reader: Reader) -> Table:
    count, columns = plain["count"], restored(plain["columns"], reader)
    for column in columns:
        if not isinstance(column, Column) or (len(column), column.pool.ndim) != (count, 1):
            raise damaged("a column does not have a value for each row")
        if column.codes is not None:
            check_integers(column.codes, count, NO_CODE, len(column.pool) - 1, "the codes of a column")
    return Table.of(NAME, count, columns).expecting(restored(plain["names"], reader), NAME)


_CSR = ("data", "indices", "indptr")


def _sparse(plain: Plain, reader: Reader) -> SparseRows:
    try:
        from scipy.sparse import csr_array
    except ModuleNotFoundError as error:
        error.add_note("Sparse matrices need SciPy: pip install 'xpdist[sparse]'")
        raise
    data, indices, indptr = (reader.array(plain[key], "bulk" if key == "data" else "view") for key in _CSR)
    check_integers(indices, len(data), 0, plain["width"] - 1, "the features of its sparse rows")
    check_offsets(indptr, len(data), "its sparse rows")
    return SparseRows(csr_array((data, indices, indptr), shape=(len(indptr) - 1, plain["width"])), NAME)


def check_integers(array: HostArray, count: int, least: int, most: int, meaning: str) -> None:
    if array.dtype.kind != "i" or array.shape != (count,):
        raise damaged(f"{meaning} are {array.dtype} of shape {array.shape}, not {count} integers")
    if count and not least <= int(array.min()) <= int(array.max()) <= most:
        raise damaged(f"{meaning} are not all from {least} to {most}")


def check_offsets(offsets: HostArray, total: int, meaning: str) -> None:
    is_listed = offsets.dtype.kind == "i" and offsets.ndim == 1 and len(offsets) > 0
    if not is_listed or (offsets[0], offsets[-1]) != (0, total) or anywhere(offsets[1:] < offsets[:-1]):
        raise damaged(f"the offsets of {meaning} do not ascend from 0 to {total}")
