"""Choosing the cells that each query probes: those whose score is at most one number, the *cutoff*.

It does the job of `nprobe` in FAISS, but lets the number of probes differ from query to query.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import length
from xpdist._engines.pairs import Cells
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import Rows
from xpdist._partition import tuning
from xpdist._partition.batch import Batch, Found, Hits
from xpdist._partition.partition import Partition
from xpdist._run.segments import Segment


def scores_of(distances: HostArray) -> HostArray:
    """For each query's distances to its nearest centres, scores that rise from 0.

    A query that is far nearer to one centre than to the others needs few probes, and one between many needs
    more. Gaps are relative to the second distance, as the first is 0 where a query is itself a centre.
    """
    distances = distances.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = (distances - distances[:, :1]) / np.maximum(np.abs(distances[:, :2][:, -1:]), 1e-300)
        scores = np.fmin(gaps * np.sqrt(np.arange(1, distances.shape[1] + 1)), np.inf)
    scores[:, 0] = 0
    return scores


class Probing(NamedTuple):
    """A rule for choosing probes, under which a greater cutoff only ever adds some."""

    partition: Partition
    floors: HostArray
    """The least score of a query's first cell, of its second, and so on. It has no further ones."""
    shares: HostArray
    """The share of the rows that a query scans at the cutoff of each floor, and at last at any cutoff."""

    @classmethod
    def fitted(cls, batch: Batch, partition: Partition, sizes: HostArray, pilot: HostArray) -> Probing:
        """To the `pilot` queries, and cells that hold those shares of the rows."""
        count = min(max(int(tuning.MOST_PROBED * partition.count), 2), partition.count)
        found = [partition.nearest(batch.call, rows, count) for rows, _ in batch.bands(pilot, count)]
        distances, cells = map(np.concatenate, zip(*found, strict=True))
        scores = scores_of(distances)
        floors = np.sort(scores, axis=0)[len(scores) // 2, np.arange(count) // tuning.OVER_THE_MEDIAN]
        levels = floors.searchsorted(np.maximum(scores, floors).ravel())
        return cls(
            partition, floors, np.bincount(levels, sizes[cells.ravel()], count + 1).cumsum() / len(pilot)
        )

    def width(self, cutoff: float) -> int:
        """The most cells that a query probes."""
        return int(self.floors.searchsorted(cutoff, "right"))

    def share(self, cutoff: float) -> float:
        """About the share of the rows that a query scans."""
        return float(np.interp(cutoff, self.floors, self.shares[:-1], right=self.shares[-1]))

    def needs(self, batch: Batch, numbers: HostArray, hits: Hits) -> HostArray:
        """The least cutoff at which these queries would find each of their true neighbours."""
        assignments, owners = (
            self.partition.assignments_at(batch.call, batch.segments, hits.rows),
            hits.owners,
        )
        needs, first = np.empty(len(assignments)), 0
        for rows, own in batch.bands(numbers, self.partition.count):
            distances, cells = self.partition.nearest(batch.call, rows, len(self.floors))
            by_cell = np.full((len(own), self.partition.count), np.inf)
            np.put_along_axis(by_cell, cells, np.maximum(scores_of(distances), self.floors), axis=1)
            span = slice(*owners.searchsorted([first, first + len(own)]))
            needs[span], first = by_cell[owners[span] - first, assignments[span]], first + len(own)
        return needs

    def search(self, batch: Batch, cutoff: float, probed: Container[Segment]) -> Found:
        """The result for all queries. Of any segment that is not to be `probed`, they meet every row."""
        call, width = batch.call, self.width(cutoff)
        parts = [self.partition.cells_of(call, each) if each in probed else None for each in batch.segments]
        cells = parts[0] if len(parts) == 1 else _InSegments(batch.segments, parts)

        def choose(rows: Rows) -> tuple[Array, Any]:
            distances, nearest = self.partition.nearest(call, rows, width)
            return batch.placed(np.where(scores_of(distances) <= cutoff, nearest, -1)), cells

        return batch.search(None, width, choose if cells else None, _keeping(batch))


def _keeping(batch: Batch) -> list[Segment] | None:
    """A corpus that is searched only once still keeps its codes from band to band, if those fit."""
    rows = batch.segments[0].rows
    size = rows.count * (rows.width + 32 + batch.driver.bound.row_bytes(rows))
    is_due = len(batch.segments) == 1 and not batch.segments[0].keep and batch.n >= tuning.PILOT[1]
    return [Segment(rows, keep=True)] if is_due and size <= batch.call.max_memory // 4 else None


class _InSegments:
    """Stands in a filter for the `Cells` of several segments, until it is cut down to a block of one."""

    def __init__(self, segments: Sequence[Segment], parts: Sequence[Cells | None]) -> None:
        self._stops, self._parts = list(itertools.accumulate(each.rows.count for each in segments)), parts

    def window(self, rows: slice) -> Cells | None:
        stop, cells = next(
            each for each in zip(self._stops, self._parts, strict=True) if rows.start < each[0]
        )
        start = cells and rows.start - stop + len(cells.assignments)
        return cells and cells.window(slice(start, (start or 0) + length(rows)))
