"""A calibration that is made ahead of time, on sample queries, for callers who bring few at a time."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import numpy as np

from xpdist._inputs.labels import HostArray
from xpdist._partition import tuning
from xpdist._partition.batch import Batch, Hits
from xpdist._partition.calibration import Evidence
from xpdist._partition.partition import Partition, cell_count
from xpdist._partition.probes import Probing
from xpdist._run.segments import Segment


class Survey:
    """It serves lists of up to `k` neighbours, at any recall that its evidence proves."""

    def __init__(
        self, probing: Probing, evidence: Evidence, k: int, neighbours: HostArray, segments: Iterable[Segment]
    ) -> None:
        self.probing, self.evidence, self.k = probing, evidence, k
        self.neighbours = neighbours
        """The rows on which the evidence rests."""
        self.probed = weakref.WeakSet(segments)
        """Rows that come later are in other segments. Those are searched whole, which can lose nothing."""
        self._reaches: dict[tuple[int, float], float | None] = {}

    @classmethod
    def of(cls, batch: Batch, k: int, partition: Partition | None, live: HostArray) -> Survey:
        """The `batch` has the sample, and asks for one more than `k`. Centres are learnt from `live` rows."""
        if partition is None:
            count = cell_count(batch.call, batch.segments[0].rows, len(live))
            partition = Partition.trained(batch.call, batch.segments, count, live)[0]
        pilot = batch.drawn(min(batch.n // 16 + 1, tuning.PILOT[0]), seed=1)
        probing = Probing.fitted(batch, partition, partition.sizes(batch.call, batch.segments), pilot)
        sample = np.setdiff1d(np.arange(batch.n), pilot) if batch.n > 1 else pilot
        truth = batch.truth(sample)
        # A sample that is drawn from the corpus would find its own rows for free, as later queries will not.
        is_own = (np.diff(truth.owners, prepend=-1) > 0) & (truth.distances == 0)
        counts = np.bincount(truth.owners[~is_own], minlength=len(sample))
        truth = Hits(counts, truth.rows[~is_own], truth.distances[~is_own])
        return cls(
            probing, Evidence(counts, probing.needs(batch, sample, truth)), k, truth.rows, batch.segments
        )

    def reach(self, k: int, recall: float) -> float | None:
        if (key := (k, recall)) not in self._reaches:
            self._reaches[key] = self.evidence.nearest(k).proven_reach(recall) if k <= self.k else None
        return self._reaches[key]
