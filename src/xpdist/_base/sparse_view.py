"""Sparse rows as measures encode them and the sparse engine reads them."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from xpdist._base.arrays import Array, Precision, anywhere, contiguous


def csr(*arguments: Any, **keywords: Any) -> Any:
    return sys.modules["scipy.sparse"].csr_array(*arguments, **keywords)


class Stored(NamedTuple):
    """The parts of a CSR array, which may be the user's own. Wrapping them in a SciPy array is slow."""

    data: Array
    indices: Array
    indptr: Array


@dataclass(frozen=True)
class SparseView:
    """Encoded sparse rows, read only on demand. The driver slices and reshapes it like an array."""

    matrix: Any
    dtype: Precision | None
    """Values are rounded to this. Without it, they are read as 1 where they are not zero."""
    span: range
    kept: Array | None = None
    """For each feature, whether it is read at all."""
    ndim: int = 2
    device = "cpu"

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, len(self.span), self.matrix.shape[1])[-self.ndim :]

    def reshape(self, shape: tuple[int, ...], **_: Any) -> Self:
        return replace(self, ndim=len(shape))

    def __getitem__(self, key: tuple[Any, ...]) -> Self:
        """Takes ``[None, ...]``, ``[0, ...]``, ``[:, ...]`` and ``[:, rows, :]``."""
        if key[1] is Ellipsis:
            return replace(self, ndim=2 if key[0] == 0 else 3)
        return replace(self, span=self.span[key[1]])

    def ends(self) -> Array:
        """The CSR ``indptr`` of these rows, which need not start at 0."""
        return self.matrix.indptr[self.span.start : self.span.start + len(self.span) + 1]

    @property
    def stored(self) -> int:
        return int((ends := self.ends())[-1] - ends[0])

    def features(self) -> Array:
        """The feature of each stored value."""
        return self.matrix.indices[self.ends()[0] : self.ends()[-1]]

    def read(self, rows: slice) -> Any:
        """Consecutive rows in the form that `picked` gives, without a copy if they are in it already."""
        ends = self.ends()[rows.start : rows.stop + 1]
        data, indices = (array[ends[0] : ends[-1]] for array in (self.matrix.data, self.matrix.indices))
        ends, ascends = ends - ends[0], np.empty(len(data) + 1, bool)
        np.greater(indices[1:], indices[:-1], out=ascends[1:-1])
        ascends[ends] = True
        if not anywhere(~ascends) and not anywhere((values := self._values(data, indices)) == 0):
            return Stored(values, contiguous(indices), ends)
        return self._tidied(csr((data.copy(), indices.copy(), ends), shape=(len(ends) - 1, self.shape[-1])))

    def picked(self, rows: Array) -> Any:
        """Some rows as a new float64 CSR array, with each row's features in order, once, and not zero."""
        return self._tidied(self.matrix[rows + self.span.start])

    def _tidied(self, part: Any) -> Any:
        part.sum_duplicates()
        part.data = self._values(part.data, part.indices)
        if not part.data.all():
            part.eliminate_zeros()
        return part

    def _values(self, data: Array, indices: Array) -> Array:
        values = data != 0 if self.dtype is None else data.astype(self.dtype, copy=False)
        if self.kept is not None:
            values = np.where(self.kept[indices], values, 0)
        return contiguous(values.astype(np.float64, copy=False))
