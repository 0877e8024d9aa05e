"""A calibration that is made ahead of time, on sample queries, for callers who bring few at a time."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._engines.reductions.store import STORE
from xpdist._inputs.labels import HostArray
from xpdist._partition import tuning
from xpdist._partition.batch import Batch, Hits
from xpdist._partition.calibration import Evidence
from xpdist._partition.partition import Partition, cell_count
from xpdist._partition.probes import Probing
from xpdist._run.call import Request
from xpdist._run.paired import PairedDriver
from xpdist._run.segments import Segment

# A neighbour is taken for the query's own row within this share of the widest gap in its list. To mistake
# another row for it only makes the calibration a little more cautious.
OWN_ROW_GAP = 1 / 16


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
        self._cutoffs: dict[tuple[int, float], float | None] = {}

    @classmethod
    def of(cls, batch: Batch, k: int, partition: Partition | None, live: HostArray) -> Survey:
        """The `batch` has the sample, and asks for one more than `k`. Centres are learnt from `live` rows."""
        if partition is None:
            count = cell_count(batch.call, batch.segments[0].rows, len(live))
            partition = Partition.trained(batch.call, batch.segments, count, live)[0]
        pilot = batch.drawn(min(batch.n // 16 + 1, tuning.PILOT[0]), seed=1)
        probing = Probing.fitted(batch, partition, partition.sizes(batch.call, batch.segments), pilot)
        sample = np.setdiff1d(np.arange(batch.n), pilot) if batch.n > 1 else pilot
        truth = _without_own_rows(batch, sample)
        evidence = Evidence(truth.counts, probing.needs(batch, sample, truth))
        return cls(probing, evidence, k, truth.rows, batch.segments)

    def cutoff(self, k: int, recall: float) -> float | None:
        if (key := (k, recall)) not in self._cutoffs:
            self._cutoffs[key] = self.evidence.nearest(k).proven_cutoff(recall) if k <= self.k else None
        return self._cutoffs[key]


def _without_own_rows(batch: Batch, sample: HostArray) -> Hits:
    """The true neighbours of some queries, less each one's copy in the corpus, if it has one.

    A sample that is drawn from the corpus finds those for free, as later queries will not. A copy may have
    been rounded or scaled, and under the dot product its distance is not 0. So it is known by a distance
    that is far closer to the query's distance from itself than the rest of the list comes.
    """
    truth, call, rows = batch.truth(sample), batch.call, batch.parts[0].source
    request, options = Request("paired", "listed"), call.inner_options._asdict()
    driver, operands = PairedDriver.start(request, rows, rows, call.measure, options)
    from_itself, owners = to_numpy(driver.guarded(driver.reduce, STORE, operands))[sample], truth.owners
    with np.errstate(invalid="ignore"):
        gaps = np.abs(truth.distances - from_itself[owners])
    order, ends = np.lexsort((gaps, owners)), truth.counts.cumsum()[truth.counts > 0]
    closest, farthest = order[ends - truth.counts[truth.counts > 0]], order[ends - 1]
    kept = np.ones(len(gaps), bool)
    kept[closest[gaps[closest] <= OWN_ROW_GAP * gaps[farthest]]] = False
    return Hits(np.bincount(owners[kept], minlength=len(sample)), truth.rows[kept], truth.distances[kept])
