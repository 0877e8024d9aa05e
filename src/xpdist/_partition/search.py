"""A search to a stated recall: it takes a calibration that exists, or makes its own, or is exact."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, in_transform, is_transformed
from xpdist._base.cache import remembered
from xpdist._engines.reductions.threshold import Inside, Threshold
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._inputs.labels import HostArray
from xpdist._partition import tuning
from xpdist._partition.batch import Batch, Found, Hits
from xpdist._partition.calibration import Evidence, falls_short, found_counts, measured_recall, sample_size
from xpdist._partition.cost import Costs
from xpdist._partition.partition import Partition, cell_count
from xpdist._partition.probes import Probing
from xpdist._run.choosing import filtered
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.results import Matches, Neighbours
from xpdist._run.search import Search
from xpdist._run.segments import Segment


class Survey:
    """A calibration that is made ahead of time, for lists of up to `k` neighbours at any recall."""

    def __init__(self, probing: Probing, evidence: Evidence, k: int, segments: list[Segment]) -> None:
        self.probing, self.evidence, self.k = probing, evidence, k
        self.probed = weakref.WeakSet(segments)
        """Rows that come later are in other segments. Those are searched whole, which can lose nothing."""
        self._reaches: dict[tuple[int, float], float | None] = {}

    def reach(self, k: int, recall: float) -> float | None:
        if (key := (k, recall)) not in self._reaches:
            self._reaches[key] = self.evidence.nearest(k).proven_reach(recall) if k <= self.k else None
        return self._reaches[key]


def is_forced(driver: Driver) -> bool:
    return ("partition", True) in driver.call.options.plan


def can_partition(driver: Driver) -> bool:
    """Only the CPU's engine is known to gain from skipping rows, so any other has to be forced to."""
    formula, call = driver.bound.job.formula, driver.call
    if not driver.work or driver.lead or formula.packed or formula.sparse or call.request.farthest:
        return False
    return (driver.bound.engine.name == "cpu" or is_forced(driver)) and not in_transform()


def sizes_of(batch: Batch, partition: Partition) -> HostArray:
    """The share of the rows in each cell."""
    return sum(np.diff(partition.cells_of(batch.call, each).edges) for each in batch.segments) / batch.m


class _Outcome(NamedTuple):
    found: Found
    recall: float


class RecallSearch(Search):
    """`survey` gives an index's calibration. Unless such a search was `surveyed`, only its cells serve."""

    def __init__(
        self,
        driver: Driver,
        operands: Operands,
        filters: Filters,
        recall: float,
        survey: Callable[[], Survey | None] = lambda: None,
        surveyed: bool = False,
    ) -> None:
        super().__init__(driver, operands, filters)
        self._given, self._recall, self._survey, self._surveyed = (driver, operands), recall, survey, surveyed
        self._radius: Array = None
        self._measured = 1.0

    def nearest(self, k: Any, pad: Any, radius: Any = None, min_similarity: Any = None) -> Neighbours:
        self._radius = (
            None if radius is min_similarity is None else self._bound(radius, min_similarity).radius
        )
        found = super().nearest(k, pad, radius, min_similarity)
        found.recall = self._measured
        return found

    def within(self, radius: Any, min_similarity: Any) -> Matches:
        found = super().within(radius, min_similarity)
        found.recall = self._measured
        return found

    def _lists(self, reduction: TopK) -> Nearest:
        return self._skipping(reduction) or super()._lists(reduction)

    def _hits(self, reduction: Threshold) -> Inside:
        return self._skipping(reduction) or super()._hits(reduction)

    def _skipping(self, reduction: TopK | Threshold) -> Any:
        """The result, or None if the search is to be exact."""
        (driver, operands), filters = self._given, self._filters
        # The time of a search in groups or among candidates already follows the pairs that those leave.
        if (
            reduction.is_empty
            or not filters.groups is filters.candidates is None
            or not can_partition(driver)
        ):
            return None
        operands = self.operands if self.driver is driver else filtered(driver, operands, filters)
        batch = Batch(driver, operands, reduction, self._radius)
        if is_transformed(*(rows.storage for rows in (*batch.parts, batch.segments[0].rows))):
            return None
        survey = self._survey()
        outcome = survey and self.call.guarded(self._as_surveyed, batch, survey)
        outcome = outcome or self.call.guarded(self._calibrated, batch, survey and survey.probing.partition)
        if outcome is None:
            return None
        self._measured = outcome.recall
        return outcome.found

    def _exact_seconds(self, costs: Costs) -> float:
        if self.operands.queries is None and self.driver is self._given[0]:
            return costs.exact(costs.n, same=True)
        return costs.exact(costs.n, self.driver.extent.m)

    def _as_surveyed(self, batch: Batch, survey: Survey) -> _Outcome | None:
        if not (self._surveyed and isinstance(batch.reduction, TopK) and self._radius is None):
            return None
        probing, k = survey.probing, batch.reduction.k
        if (reach := survey.reach(k, self._recall)) is None:
            return None
        unprobed = sum([each.rows.count for each in batch.segments if each not in survey.probed])
        sizes = probing.partition.count, probing.width(reach), probing.share(reach), unprobed

        def pays() -> bool:
            return (costs := Costs(batch)).probing(*sizes) < self._exact_seconds(costs)

        key = self.call, batch.n, batch.m, self.driver.extent.m, k, sizes
        if not (is_forced(self.driver) or (remembered(key, pays) if self.call.is_cached else pays())):
            return None
        found = batch.amended(probing.search(batch, reach, survey.probed), math.inf)
        if (count := batch.n // tuning.CHECKED) < tuning.FEWEST_CHECKED:
            return _Outcome(found, math.nan)
        checked = batch.drawn(count, seed=0)
        truth = _truth(batch, checked)
        counts = found_counts(truth, batch.hits(found, checked, checked)), truth.counts
        is_short = falls_short(*counts, self._recall)
        return None if is_short else _Outcome(found, measured_recall(*counts, over_pairs=False))

    def _calibrated(self, batch: Batch, partition: Partition | None) -> _Outcome | None:
        """A small pilot shows whether skipping pays, and then a fresh sample sets the reach."""
        n, recall, is_free = batch.n, self._recall, is_forced(self.driver)
        cells = partition.count if partition else cell_count(batch.call, batch.segments[0].rows, batch.m, n)
        is_too_small = cells < tuning.FEWEST_CELLS or 32 * batch.m > batch.call.max_memory
        if not is_free and (is_too_small or sample_size(recall, n) > n):
            return None
        pilot = batch.drawn(min(max(n // 100, tuning.PILOT[0]), tuning.PILOT[1]), seed=1)
        budget = None if is_free else _Budget(batch, cells, partition, self._exact_seconds)
        if budget and not (budget.may_try(len(pilot)) and budget.pays(sample_size(recall, n))):
            return None

        if partition is None:
            count = cell_count(batch.call, batch.segments[0].rows, batch.m) if is_free else cells
            partition, sizes = Partition.trained(batch.call, batch.segments, count)
        else:
            sizes = sizes_of(batch, partition)
        probing, truth = Probing.fitted(batch, partition, sizes, pilot), _truth(batch, pilot)
        if isinstance(batch.reduction, TopK):
            most_hits, redone = math.inf, (truth.counts < batch.reduction.k) & (self._radius is None)
        else:
            most_hits = max(float(np.quantile(truth.counts, tuning.ORDINARY, method="higher")), 1)
            redone = truth.counts > most_hits
        evidence = Evidence(truth.counts, probing.needs(batch, pilot, truth), most_hits)
        pays = partial(budget.pays, probing=probing, redone=redone.mean()) if budget else lambda *_: True
        if not truth.counts.any() or not pays(
            count := evidence.sample_size(recall, n), evidence.likely_reach(recall)
        ):
            return None

        sample = batch.drawn(count, seed=2)
        truth = _truth(batch, sample)
        reach = Evidence(truth.counts, probing.needs(batch, sample, truth), most_hits).proven_reach(recall)
        if reach is None or not pays(0, reach):
            return None
        found = batch.amended(probing.search(batch, reach, batch.segments), most_hits)
        counts = found_counts(truth, batch.hits(found, sample, sample)), truth.counts
        return _Outcome(found, measured_recall(*counts, over_pairs=most_hits < math.inf))


def _truth(batch: Batch, numbers: HostArray) -> Hits:
    return batch.hits(batch.search(numbers), numbers)


class _Budget:
    """Compares what is left to do with an exact search."""

    def __init__(
        self, batch: Batch, cells: int, partition: Partition | None, exact: Callable[[Costs], float]
    ) -> None:
        self._costs = costs = Costs(batch)
        self._cells, self._exact = cells, exact(costs)
        self._training = 0 if partition else costs.training(cells)
        unknown = sum(
            each.rows.count for each in batch.segments if not partition or each not in partition.known
        )
        self._assigning = unknown and costs.assigning(unknown, cells)

    def may_try(self, pilot: int) -> bool:
        return self._training + self._costs.sampling(pilot, self._cells) <= tuning.MOST_AT_STAKE * self._exact

    def pays(self, sample: int, reach: float = 0, probing: Probing | None = None, redone: float = 0) -> bool:
        """With a `sample` still to be searched, it has to pay by a margin, as that may yet prove nothing."""
        if reach == math.inf:
            return False
        width, share = (probing.width(reach), probing.share(reach)) if probing else (1, tuning.LEAST_SCANNED)
        rest = self._assigning + self._costs.probing(self._cells, width, share) + redone * self._exact
        if not sample:
            return rest < self._exact
        return rest + self._costs.sampling(sample, self._cells) < tuning.WORTH_TRYING * self._exact
