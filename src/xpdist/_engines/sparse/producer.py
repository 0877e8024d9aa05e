"""The tile producer in NumPy: it prepares sparse rows, inverts a panel of them, and computes a tile."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.job import Job
from xpdist._engines.sparse.expansion import expand
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, Node
from xpdist._ir.tiling import Side, accumulator, row_scalar, row_vector


class PreparedCsr(NamedTuple):
    """CSR rows with their row vectors (vectors, stored values) and row scalars (scalars, rows)."""

    ends: Array
    features: Array
    vectors: Array
    scalars: Array


class _StoredEvaluator(Evaluator):
    """A node that varies along the features has an entry for each stored value, any other for each row."""

    def __init__(self, parameters: Mapping[str, Any], matrix: Any) -> None:
        super().__init__(np, np.float64, "cpu", parameters)
        self._features, self._lengths = matrix.indices, np.diff(matrix.indptr)
        self._filled = np.flatnonzero(self._lengths)
        self._starts = matrix.indptr[self._filled]

    def _apply(self, current: Node, *args: Array) -> Array:
        if current.op == "feature_param":
            return super()._apply(current)[self._features]
        if current.op in FEATURE_REDUCTIONS:
            reduced, combine = np.zeros(len(self._lengths)), np.add if current.op == "sum" else np.maximum
            reduced[self._filled] = combine.reduceat(args[0], self._starts)
            return reduced
        if current.wide:
            args = tuple(
                value if argument.wide or not value.ndim else np.repeat(value, self._lengths)
                for argument, value in zip(current.args, args, strict=True)
            )
        return super()._apply(current, *args)


class SparseProducer:
    """The expansion of one call's graph, with the values of its parameters."""

    def __init__(self, job: Job) -> None:
        assert job.graph is not None
        self.job, self.expansion = job, expand(job.graph, job.dtype, False)
        self.parameters = {name: np.asarray(v, np.float64) for name, v in job.formula.parameters.items()}
        self._evaluate = Evaluator(np, np.float64, "cpu", self.parameters)
        self._weight_sums: dict[Node, Array] = {}

    @cached_property
    def compensated(self) -> Self | None:
        """The producer of the same job by the compensated expansion, if that differs from this one."""
        other = copy.copy(self)
        other.expansion = expand(self.expansion.graph, self.job.dtype, True)
        return None if other.expansion.cross_terms == self.expansion.cross_terms else other

    def only_for(self, features: Array) -> None:
        """Allows panels to leave out all other features, as no query has them."""

    def on_stored(self, roots: Sequence[Node], matrix: Any, rows: Mapping[Node, Array]) -> list[Array]:
        """Evaluates the roots, given `rows` that hold a value for each place that `matrix` stores."""
        for reduction in self.expansion.weight_reductions:
            if reduction not in self._weight_sums:
                self._weight_sums[reduction] = self._evaluate([reduction], {})[0][0]
        return _StoredEvaluator(self.parameters, matrix)(roots, {**self._weight_sums, **rows})

    def prepared(self, side: Side, matrix: Any) -> PreparedCsr:
        values = self.on_stored([*side.vectors, *side.scalars], matrix, {ROW_A: matrix.data})
        vectors, scalars = values[: len(side.vectors)], np.empty((len(side.scalars), len(matrix.indptr) - 1))
        for row, value in zip(scalars, values[len(vectors) :], strict=True):
            row[:] = value
        stacked = vectors[0][None] if len(vectors) == 1 else np.stack(vectors)
        return PreparedCsr(matrix.indptr.astype(np.int64), matrix.indices, stacked, scalars)

    def inverted(self, rows: PreparedCsr, kept: bool) -> Any:
        """The panel of these rows, which is their stored values by feature. An index holds a `kept` one."""
        order = np.argsort(rows.features, kind="stable")
        owners = np.repeat(np.arange(len(rows.ends) - 1, dtype=np.int32), np.diff(rows.ends))
        return rows.features[order], owners[order], rows.vectors.take(order, axis=1), rows.scalars

    def tile(self, queries: PreparedCsr, panel: Any) -> Array:
        """The values (queries, panel rows) in the job's dtype, with NaN for those that must be recomputed."""
        features, owners, vectors, scalars = panel
        starts, stops = (features.searchsorted(queries.features, side) for side in ("left", "right"))
        tile = np.empty((len(queries.ends) - 1, scalars.shape[1]), self.job.dtype)
        for query, values in enumerate(tile):
            own = slice(*queries.ends[query : query + 2])
            lengths = stops[own] - starts[own]
            places = np.arange(lengths.sum()) + np.repeat(stops[own] - np.cumsum(lengths), lengths)
            shared = np.repeat(queries.vectors[:, own], lengths, axis=1), vectors.take(places, axis=1)
            values[:] = self.values(shared, owners[places], (queries.scalars[:, query], scalars))
        return tile

    def values(self, vectors: Sequence[Array], owners: Array, scalars: Sequence[Array]) -> Array:
        """The values of pairs, from each side's vectors at the shared features, whose pairs are `owners`."""
        known, count = _leaves(row_scalar, scalars), scalars[1].shape[1]
        terms = self._evaluate(self.expansion.cross_terms, _leaves(row_vector, vectors))
        for place, term in enumerate(terms):
            known[accumulator(place)] = np.bincount(owners, term, count).astype(np.float64, copy=False)
        return self._evaluate([self.expansion.value], known)[0]


def _leaves(leaf: Callable[[str, int], Node], sides: Sequence[Array]) -> dict[Node, Array]:
    return {leaf(side, i): v for side, own in zip("ab", sides, strict=True) for i, v in enumerate(own)}
