"""Sparse rows as measures encode them and the sparse engine reads them."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from xpdist._arrays import Array, Precision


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
