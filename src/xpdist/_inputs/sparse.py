"""SciPy's sparse matrices as rows. Nothing here is as large as the number of features."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from xpdist._base.arrays import Array, Precision, anywhere
from xpdist._base.packing import BitOrder
from xpdist._base.sparse_view import SparseView, csr
from xpdist._inputs.rows import ArrayRows, Rows

MOST_STORED = 2**31 - 1


class SparseRows(Rows):
    xp, device, sparse = np, "cpu", True

    def __init__(self, matrix: Any, name: str) -> None:
        if matrix.ndim > 2:
            raise ValueError(f"{name} has shape {matrix.shape}, but sparse rows have no leading axes")
        self.name, self.shape = name, tuple(map(int, matrix.shape))
        # An object of our own shares the arrays, but none of the flags that SciPy remembers about them.
        table = (matrix if matrix.ndim == 2 else matrix.reshape((1, -1))).tocsr()
        self.storage = csr((table.data, table.indices, table.indptr), shape=table.shape)
        lengths = table.indptr[1:] - table.indptr[:-1]
        if anywhere(odd := (lengths < 0) | (lengths > MOST_STORED)):
            raise ValueError(
                f"{name}.indptr gives row {odd.argmax()} {lengths[odd.argmax()]} values, but a row can store "
                f"from 0 to {MOST_STORED}; rebuild the matrix"
            )
        self._values = ArrayRows(self.storage.data[:0], name)
        self.precision, self.binary = self._values.precision, self._values.binary

    @classmethod
    def of(cls, rows: Rows) -> SparseRows:
        """Any NumPy rows without leading axes."""
        if isinstance(rows, SparseRows):
            return rows
        return cls(csr(rows.present() if rows.binary else rows.numbers(rows.precision)), rows.name)

    @property
    def row_bytes(self) -> int:
        return 16 * (self.storage.nnz // max(self.storage.shape[0], 1) + 1)

    def window(self, rows: slice) -> Self:
        return type(self)(self.storage[rows], self.name)

    def take(self, numbers: Array) -> Self:
        return type(self)(self.storage[numbers], self.name)

    def joined(self, later: Sequence[Self] = ()) -> Self:
        parts = [rows.storage for rows in (self, *later)]
        whole = sys.modules["scipy.sparse"].vstack(parts, format="csr") if later else self.storage.copy()
        whole.sum_duplicates()
        return type(self)(whole, self.name)

    def require_numbers(self) -> None:
        self._values.require_numbers()

    def numbers(self, dtype: Precision) -> SparseView:
        return SparseView(self.storage, dtype, range(self.count))

    def present(self) -> SparseView:
        return SparseView(self.storage, None, range(self.count))

    def presence(self, dtype: Precision) -> SparseView:
        return self.present()

    def packed(self, bitorder: BitOrder) -> SparseView:
        return self.present()
