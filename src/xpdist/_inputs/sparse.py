"""SciPy's sparse matrices as rows. Nothing here is as large as the number of features."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from xpdist._arrays import Array, Precision
from xpdist._inputs.packing import BitOrder
from xpdist._inputs.rows import ArrayRows, Rows


def csr(*arguments: Any, **keywords: Any) -> Any:
    return sys.modules["scipy.sparse"].csr_array(*arguments, **keywords)


@dataclass(frozen=True)
class SparseView:
    """Encoded sparse rows, which are read only when an engine asks for some.

    The calls slice and reshape it as they would an array of one batch.
    """

    matrix: Any
    dtype: Precision | None
    """Values are rounded to this. Without it, they are read as 1 where they are not zero."""
    span: range
    kept: Array | None = None
    """For each feature, whether it is read at all."""
    ndim: int = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, len(self.span), self.matrix.shape[1])[-self.ndim :]

    def reshape(self, shape: tuple[int, ...], **_: Any) -> Self:
        return replace(self, ndim=len(shape))

    def __getitem__(self, key: tuple[Any, ...]) -> Self:
        """Takes ``[None, ...]``, ``[0, ...]`` and ``[:, rows, :]``."""
        if key[1] is Ellipsis:
            return replace(self, ndim=3 if key[0] is None else 2)
        return replace(self, span=self.span[key[1]])

    def keeping(self, features: Array) -> Self:
        return replace(self, kept=features)

    def ends(self) -> Array:
        """How many values are stored before each row and after the last, counted from any origin."""
        return self.matrix.indptr[self.span.start : self.span.start + len(self.span) + 1]

    def read(self, rows: slice | Array) -> Any:
        """Some rows as a new float64 CSR array, with each row's features in order, once, and not zero."""
        if isinstance(rows, slice):
            ends = self.ends()[rows.start : rows.stop + 1]
            stored = (array[ends[0] : ends[-1]].copy() for array in (self.matrix.data, self.matrix.indices))
            part = csr((*stored, ends - ends[0]), shape=(len(ends) - 1, self.shape[-1]))
        else:
            part = self.matrix[rows + self.span.start]
        part.sum_duplicates()
        values = part.data != 0 if self.dtype is None else part.data.astype(self.dtype, copy=False)
        if self.kept is not None:
            values = np.where(self.kept[part.indices], values, 0)
        part.data = values.astype(np.float64, copy=False)
        if not values.all():
            part.eliminate_zeros()
        return part


class SparseRows(Rows):
    xp, device, sparse = np, "cpu", True

    def __init__(self, matrix: Any, name: str) -> None:
        if matrix.ndim > 2:
            raise ValueError(f"{name} has shape {matrix.shape}, but sparse rows have no leading axes")
        self.name, self.shape = name, tuple(map(int, matrix.shape))
        # An object of our own shares the arrays, but none of the flags that SciPy remembers about them.
        table = (matrix if matrix.ndim == 2 else matrix.reshape((1, -1))).tocsr()
        self.storage = csr((table.data, table.indices, table.indptr), shape=table.shape)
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
