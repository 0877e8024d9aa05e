"""The values of chosen pairs of sparse rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.sparse_view import SparseView, csr
from xpdist._engines.sparse.rows import Sparse, runs
from xpdist._ir.nodes import ROW_A, ROW_B, Node
from xpdist._ir.tiling import accumulator, row_scalar, row_vector

# Pairs are worked on in pieces that stay in the cache.
MOST_BYTES = 2**23


def values_of(sparse: Sparse, x: SparseView, y: SparseView, chosen: tuple[Array, Array], room: int) -> Array:
    """The same arithmetic in the same order as in a tile, so that the two agree in every bit."""
    values = _in_pieces(sparse, _expanded, x, y, chosen, room)
    doubtful = np.flatnonzero(np.isnan(values))
    values[doubtful] = redone(sparse, x, y, (chosen[0][doubtful], chosen[1][doubtful]), room)
    return values


def redone(sparse: Sparse, x: SparseView, y: SparseView, chosen: tuple[Array, Array], room: int) -> Array:
    """Pairs in doubt: by the compensated expansion, or else by the definition on the rows' union."""
    if not len(chosen[0]) or sparse.compensated is None:
        return _in_pieces(sparse, _on_union, x, y, chosen, room)
    values = _in_pieces(sparse, _if_equal, x, y, chosen, room)
    rest = np.flatnonzero(np.isnan(values))
    values[rest] = values_of(sparse.compensated, x, y, (chosen[0][rest], chosen[1][rest]), room)
    return values


def _in_pieces(
    sparse: Sparse,
    compute: Callable[[Sparse, Any, Any], Array],
    x: SparseView,
    y: SparseView,
    chosen: tuple[Array, Array],
    room: int,
) -> Array:
    left, right = chosen
    values = np.empty(len(left), sparse.job.dtype)
    ends = np.zeros(len(left) + 1, np.int64)
    np.cumsum(x.ends()[left + 1] - x.ends()[left] + y.ends()[right + 1] - y.ends()[right], out=ends[1:])
    for piece in runs(ends, 2**14, min(room, MOST_BYTES)):
        values[piece] = compute(sparse, x.picked(left[piece]), y.picked(right[piece]))
    return values


def _union(a: Any, b: Any) -> tuple[Any, Array, Array]:
    """The features of each pair, and each one's place among the values of `a` and of `b`, or -1."""
    first, second = (
        csr(
            (np.arange(1, side.nnz + 1, dtype=np.int64) << shift, side.indices, side.indptr), shape=side.shape
        )
        for side, shift in ((a, 32), (b, 0))
    )
    union = first + second
    return union, (union.data >> 32) - 1, (union.data & 0xFFFFFFFF) - 1


def _on_union(sparse: Sparse, a: Any, b: Any) -> Array:
    union, in_a, in_b = _union(a, b)
    rows = {ROW_A: np.append(a.data, 0.0)[in_a], ROW_B: np.append(b.data, 0.0)[in_b]}
    return sparse.on_stored([sparse.expansion.definition], union, rows)[0]


def _if_equal(sparse: Sparse, a: Any, b: Any) -> Array:
    """The values of equal rows, which are most of the pairs in doubt, and NaN for the others.

    The definition is quicker than compensating, and where it gives them 0 or 1, the two agree in every bit.
    """
    equal = np.diff((a != b).indptr) == 0
    values = _on_union(sparse, a, b) if equal.any() else np.nan
    return np.where(equal & ((values == 0) | (values == 1)), values, np.nan)


def _expanded(sparse: Sparse, a: Any, b: Any) -> Array:
    union, in_a, in_b = _union(a, b)
    shared = np.flatnonzero((in_a >= 0) & (in_b >= 0))
    owners = np.searchsorted(union.indptr, shared, side="right") - 1
    left, right = sparse.prepared(sparse.expansion.a, a), sparse.prepared(sparse.expansion.b, b)
    totals = summed(sparse, left.planes[:, in_a[shared]], right.planes[:, in_b[shared]], owners, left.count)
    return finished(sparse, totals, left.stats, right.stats)


def summed(sparse: Sparse, a_planes: Array, b_planes: Array, owners: Array, count: int) -> list[Array]:
    """The totals of `count` pairs, from the planes at their shared features."""
    planes = _leaves(row_vector, "a", a_planes) | _leaves(row_vector, "b", b_planes)
    crosses = sparse.evaluate(sparse.expansion.crosses, planes)
    return [np.bincount(owners, cross, count).astype(np.float64, copy=False) for cross in crosses]


def finished(sparse: Sparse, totals: list[Array], a_stats: Array, b_stats: Array) -> Array:
    known = {accumulator(place): value for place, value in enumerate(totals)}
    known |= _leaves(row_scalar, "a", a_stats) | _leaves(row_scalar, "b", b_stats)
    return sparse.evaluate([sparse.expansion.value], known)[0]


def _leaves(leaf: Callable[[str, int], Node], side: str, values: Array) -> dict[Node, Array]:
    return {leaf(side, place): value for place, value in enumerate(values)}
