"""Evaluating graphs on the stored values of sparse rows."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.job import Job
from xpdist._engines.sparse.expansion import expand
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, Node
from xpdist._ir.tiling import Side

# The most that working on one stored value holds at once, and what each row adds, in values.
BYTES_A_VALUE, VALUES_A_ROW = 128, 2


@dataclass(frozen=True)
class Prepared:
    """Some rows with the planes and stats of one side."""

    ends: Array
    features: Array
    planes: Array
    """(planes, stored values)"""
    stats: Array
    """(stats, rows)"""

    @property
    def count(self) -> int:
        return len(self.ends) - 1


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
            folded = np.zeros(len(self._lengths))
            fold = np.add if current.op == "sum" else np.maximum
            folded[self._filled] = fold.reduceat(args[0], self._starts)
            return folded
        if current.wide:
            args = tuple(
                value if argument.wide or not value.ndim else np.repeat(value, self._lengths)
                for argument, value in zip(current.args, args, strict=True)
            )
        return super()._apply(current, *args)


class Sparse(ABC):
    """A job's expansion, with the values of its parameters."""

    is_compensated = False

    def __init__(self, job: Job) -> None:
        assert job.graph is not None
        self.job, self.expansion = job, expand(job.graph, job.dtype)
        self.parameters = {name: np.asarray(v, np.float64) for name, v in job.formula.parameters.items()}
        self.evaluate = Evaluator(np, np.float64, "cpu", self.parameters)
        self._known = self._folded_weights()

    def _folded_weights(self) -> dict[Node, Array]:
        folds = self.expansion.of_weights
        return {f: v[0] for f, v in zip(folds, self.evaluate(folds, {}), strict=True)} if folds else {}

    @cached_property
    def compensated(self) -> Self | None:
        """The same job by the compensated expansion, if that differs from this one."""
        other = copy.copy(self)
        other.expansion = expand(self.expansion.graph, self.job.dtype, compensated=True)
        other.is_compensated, other._known = True, other._folded_weights()
        return None if other.expansion.crosses == self.expansion.crosses else other

    def only_for(self, features: Array) -> None:  # noqa: B027
        """Lets panels leave out all other features."""

    @abstractmethod
    def inverted(self, rows: Prepared, kept: bool) -> Any:
        """The panel of these rows, which an index may hold on to if it is `kept`."""

    @abstractmethod
    def tile(self, queries: Prepared, panel: Any) -> Array:
        """The values (queries, panel rows) in the job's dtype, with NaN for the pairs that must be redone."""

    def on_stored(self, roots: Sequence[Node], matrix: Any, rows: Mapping[Node, Array]) -> list[Array]:
        """`rows` hold a value for each place that `matrix` stores."""
        return _StoredEvaluator(self.parameters, matrix)(roots, {**self._known, **rows})

    def prepared(self, side: Side, matrix: Any) -> Prepared:
        values = self.on_stored([*side.vectors, *side.scalars], matrix, {ROW_A: matrix.data})
        planes, stats = values[: len(side.vectors)], np.empty((len(side.scalars), len(matrix.indptr) - 1))
        for row, value in zip(stats, values[len(planes) :], strict=True):
            row[:] = value
        stacked = planes[0][None] if len(planes) == 1 else np.stack(planes)
        return Prepared(matrix.indptr.astype(np.int64), matrix.indices, stacked, stats)


def runs(ends: Array, most_rows: int, most_bytes: int) -> Iterator[slice]:
    """Consecutive rows, at least one at a time, whose stored values can be worked on in `most_bytes`."""
    start, room, count = 0, most_bytes // BYTES_A_VALUE, len(ends) - 1
    if 0 < count <= most_rows and int(ends[-1] - ends[0]) + VALUES_A_ROW * count <= room:
        yield slice(0, count)
        return
    while start < count:
        window = ends[start : start + max(most_rows, 1) + 1]
        sizes = window - window[0] + VALUES_A_ROW * np.arange(len(window))
        stop = start + max(int(np.searchsorted(sizes, room, side="right")) - 1, 1)
        yield slice(start, stop)
        start = stop
