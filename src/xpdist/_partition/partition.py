"""Cutting a corpus into cells, each of which holds the rows that are nearest to its centre."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np

from xpdist._base.arrays import detached, to_library, to_numpy
from xpdist._base.cache import CACHE, recalled
from xpdist._base.spans import spans
from xpdist._engines.pairs import Cells
from xpdist._engines.reductions.top_k import TopK
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._measures.base import Measure
from xpdist._measures.minkowski import Euclidean
from xpdist._partition import tuning
from xpdist._partition.kmeans import kmeans
from xpdist._partition.sampling import drawn
from xpdist._run.call import Call
from xpdist._run.driver import Driver, Operands
from xpdist._run.keys import family_of, key_of
from xpdist._run.search import search_request
from xpdist._run.segments import Segment, by_segment

# Without weights, these measures have means as their centres. All others have rows of the corpus.
_BY_POSITION = frozenset(
    ("euclidean", "sqeuclidean", "manhattan", "minkowski", "chebyshev", "dot", "tanimoto")
)
_BY_DIRECTION = frozenset(("cosine", "angular"))
_NEAREST = search_request("knn", False)


def cell_count(call: Call, rows: Rows, m: int, queries: float = math.inf) -> int:
    """For a corpus of `m` such rows, and as many `queries` as the partition will ever serve."""
    most = (
        tuning.CELLS_A_ROOT * math.sqrt(m),
        queries / tuning.QUERIES_A_CELL,
        call.max_memory / (2 * tuning.ROWS_A_CENTRE * rows.row_bytes),
    )
    return max(int(min(most)), 1)


class Partition:
    """The centres of the cells, and the cell of each row of the segments that it has been asked about."""

    def __init__(self, centres: Rows) -> None:
        self.centres, self.count = Segment(centres, keep=True), centres.count
        self.known = weakref.WeakKeyDictionary[Segment, Cells]()

    @classmethod
    def trained(
        cls, call: Call, segments: Sequence[Segment], count: int, among: HostArray | None = None
    ) -> tuple[Partition, HostArray]:
        """At most `count` centres, and the share of the rows in each cell.

        If `among` is given, it has the ascending numbers of the rows to learn from.
        """
        m = sum(segment.rows.count for segment in segments) if among is None else len(among)
        sample = drawn(m, tuning.ROWS_A_CENTRE * count)
        parts = taken_from(segments, sample if among is None else among[sample])
        first = max(parts, key=lambda rows: rows.count)
        others = [rows for rows in parts if rows is not first and first.can_join(rows)]
        rows = first.joined(others) if others else first
        count, name = min(count, rows.count), call.measure.info.name
        has_means = name in _BY_POSITION | _BY_DIRECTION and getattr(call.measure, "w", None) is None
        if has_means and isinstance(rows, ArrayRows):
            options = call.inner_options._asdict()
            labels, means, _ = kmeans(
                rows.array, count, rounds=tuning.ROUNDS, cosine=name in _BY_DIRECTION, **options
            )
            centres: Rows = ArrayRows(means, "centres")
        else:
            centres = _taken(rows, np.random.default_rng(0).choice(rows.count, count, replace=False))
            labels = cls(centres).assignments(call, rows)
        # A centre that equals another gets no rows, and would only take up a probe.
        sizes = np.bincount(np.maximum(labels, 0))
        return cls(_taken(centres, sizes.nonzero()[0]).joined()), sizes[sizes > 0] / len(labels)

    def nearest(self, call: Call, rows: Rows, count: int, measure: Measure | None = None) -> list[HostArray]:
        """The distances and numbers of the `count` nearest centres of each row."""
        rows, centres = _without_gradient(rows), self.centres
        key = key_of((call, _NEAREST), rows.source, centres.rows.source, None, {}) if call.is_cached else None
        if measure is not None:
            key, centres = None, Segment(centres.rows, keep=False)
        if (driver := CACHE.get(key)) is None:
            if (own := recalled(family_of(key))) is None:
                sides, measure = [rows, centres.rows], measure or call.measure
                own = Call(_NEAREST, measure, call.inner_options, sides, None, family_of(key))
            driver = Driver(own, [rows], [centres], key)
        found = driver.reduce(TopK(count), Operands(rows, [centres]))
        return [to_numpy(found.distances)[0], to_numpy(found.indices)[0]]

    def assignments(self, call: Call, rows: Rows) -> HostArray:
        """The cell of each row."""
        # By the dot product, the longest centres would take all of the rows.
        measure = Euclidean() if call.measure.info.name == "dot" else None
        assignments = np.empty(rows.count, np.int32)
        for span in spans(rows.count, call.max_memory // 8 // tuning.PROBE_BYTES):
            assignments[span] = self.nearest(call, rows.window(span), 1, measure)[1][:, 0]
        return assignments

    def cells_of(self, call: Call, segment: Segment) -> Cells:
        if (cells := self.known.get(segment)) is None:
            cells = self.known.setdefault(segment, Cells(self.assignments(call, segment.rows), self.count))
        return cells

    def sizes(self, call: Call, segments: Sequence[Segment]) -> HostArray:
        """The share of the rows in each cell."""
        counts = np.sum([np.diff(self.cells_of(call, segment).edges) for segment in segments], axis=0)
        return counts / counts.sum()

    def assignments_at(self, call: Call, segments: Sequence[Segment], numbers: HostArray) -> HostArray:
        """The cells of some rows of a corpus. The other rows are not looked at, unless those are few."""
        distinct, places = np.unique(numbers, return_inverse=True)
        assignments = [np.empty(0, np.int32)]
        for segment, own in by_segment(segments, distinct):
            if not len(own):
                continue
            if segment in self.known or len(own) * segment.rows.row_bytes > call.max_memory // 4:
                assignments.append(self.cells_of(call, segment).assignments[own])
            else:
                assignments.append(self.assignments(call, _taken(segment.rows, own)))
        return np.concatenate(assignments)[places]


def taken_from(segments: Sequence[Segment], numbers: HostArray) -> list[Rows]:
    return [_taken(segment.rows, own) for segment, own in by_segment(segments, numbers) if len(own)]


def _taken(rows: Rows, numbers: HostArray) -> Rows:
    return _without_gradient(rows).take(to_library(numbers, rows.xp, rows.device))


def _without_gradient(rows: Rows) -> Rows:
    return ArrayRows(detached(rows.storage), rows.name) if getattr(rows.storage, "requires_grad", 0) else rows
