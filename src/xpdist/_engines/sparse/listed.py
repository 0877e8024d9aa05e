"""Computing listed pairs of sparse rows one by one, which is also the fallback for the pairs of a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, anywhere
from xpdist._base.sparse_view import SparseView, csr
from xpdist._engines.sparse import tuning
from xpdist._engines.sparse.producer import SparseProducer
from xpdist._ir.nodes import ROW_A, ROW_B


class ListedPairs(NamedTuple):
    """The rows `left` of `x` with the rows `right` of `y`, to be computed in `room` bytes of scratch."""

    x: SparseView
    y: SparseView
    left: Array
    right: Array
    room: int

    def values(self, producer: SparseProducer) -> Array:
        """Uses the arithmetic of a tile in the same order, so that the two agree in every bit."""
        values = np.full(len(self.left), np.nan, producer.job.dtype)
        self._fill(values, _by_expansion, producer)
        return self.recompute(values, producer)

    def recompute(self, values: Array, producer: SparseProducer) -> Array:
        """Replaces each NaN in `values` by the compensated expansion, or if that fails by the definition."""
        if anywhere(np.isnan(values)):
            if producer.compensated is not None:
                self._fill(values, _if_equal, producer)
                self._fill(values, _by_expansion, producer.compensated)
            self._fill(values, _by_definition, producer)
        return values

    def _fill(self, values: Array, compute: Callable[..., Array], producer: SparseProducer) -> None:
        missing = np.flatnonzero(np.isnan(values))
        x, y, left, right = self.x, self.y, self.left[missing], self.right[missing]
        sizes = x.ends()[left + 1] - x.ends()[left].astype(np.int64) + y.ends()[right + 1] - y.ends()[right]
        ends = np.cumulative_sum(sizes, include_initial=True)
        for piece in row_spans(ends, 2**14, min(self.room, tuning.LISTED_PIECE_BYTES)):
            values[missing[piece]] = compute(producer, x.picked(left[piece]), y.picked(right[piece]))


def row_spans(ends: Array, most_rows: int, most_bytes: int) -> Iterator[slice]:
    """Cuts CSR rows into spans whose stored values can be worked on in `most_bytes`, or else single rows."""
    start, room, count = 0, most_bytes // tuning.BYTES_A_VALUE, len(ends) - 1
    while start < count:
        window = ends[start : start + max(most_rows, 1) + 1]
        fitting = len(window) - 1
        if int(window[-1] - window[0]) + tuning.VALUES_A_ROW * fitting > room:
            sizes = window - window[0] + tuning.VALUES_A_ROW * np.arange(len(window))
            fitting = max(int(np.searchsorted(sizes, room, side="right")) - 1, 1)
        yield slice(start, start := start + fitting)


def _union(a: Any, b: Any) -> tuple[Any, Array, Array]:
    """The features of each pair, and the place of each among the values of `a` and of `b`, or else -1."""

    def numbered(rows: Any, shift: int) -> Any:
        places = np.arange(1, rows.nnz + 1, dtype=np.int64)
        return csr((places << shift, rows.indices, rows.indptr), shape=rows.shape)

    union = numbered(a, 32) + numbered(b, 0)
    return union, (union.data >> 32) - 1, (union.data & 0xFFFFFFFF) - 1


def _by_definition(producer: SparseProducer, a: Any, b: Any) -> Array:
    union, in_a, in_b = _union(a, b)
    rows = {ROW_A: np.append(a.data, 0.0)[in_a], ROW_B: np.append(b.data, 0.0)[in_b]}
    return producer.on_stored([producer.expansion.definition], union, rows)[0]


def _if_equal(producer: SparseProducer, a: Any, b: Any) -> Array:
    """The values of equal rows, which are most of the pairs to be recomputed, and NaN for the others.

    The definition is quicker than compensating, and where it gives them 0 or 1, the two agree in every bit.
    """
    equal = np.diff((a != b).indptr) == 0
    values = _by_definition(producer, a, b) if equal.any() else np.nan
    return np.where(equal & ((values == 0) | (values == 1)), values, np.nan)


def _by_expansion(producer: SparseProducer, a: Any, b: Any) -> Array:
    union, in_a, in_b = _union(a, b)
    shared = np.flatnonzero((in_a >= 0) & (in_b >= 0))
    owners = np.searchsorted(union.indptr, shared, side="right") - 1
    left, right = producer.prepared(producer.expansion.a, a), producer.prepared(producer.expansion.b, b)
    vectors = left.vectors[:, in_a[shared]], right.vectors[:, in_b[shared]]
    return producer.values(vectors, owners, (left.scalars, right.scalars))
