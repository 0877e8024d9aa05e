"""A search to a stated recall: it takes a calibration that exists, or makes its own, or is exact."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, in_transform, is_transformed
from xpdist._base.cache import remembered
from xpdist._engines.reductions.threshold import Inside, Threshold
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._partition import tuning
from xpdist._partition.batch import Batch, Found
from xpdist._partition.calibration import Evidence, falls_short, found_counts, measured_recall, sample_size
from xpdist._partition.cost import Budget, Costs
from xpdist._partition.partition import Partition, cell_count
from xpdist._partition.probes import Probing
from xpdist._partition.survey import Survey
from xpdist._run.choosing import filtered
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.results import Matches, Neighbours
from xpdist._run.search import Search


def is_forced(driver: Driver) -> bool:
    return ("partition", True) in driver.call.options.plan


def can_partition(driver: Driver) -> bool:
    """Only the CPU's engine is known to gain from skipping rows, so any other has to be forced to."""
    formula, call = driver.bound.job.formula, driver.call
    if not driver.work or driver.lead or formula.packed or formula.sparse or call.request.farthest:
        return False
    return (driver.bound.engine.name == "cpu" or is_forced(driver)) and not in_transform()


class _Outcome(NamedTuple):
    found: Found
    recall: float


class RecallSearch(Search):
    """`survey` gives an index's stored calibration.

    That holds only if the search `is_unfiltered` and has queries of its own. Any other search uses the same
    cells, but calibrates on its own batch.
    """

    def __init__(
        self,
        driver: Driver,
        operands: Operands,
        filters: Filters,
        recall: float,
        survey: Callable[[], Survey | None] = lambda: None,
        is_unfiltered: bool = False,
    ) -> None:
        super().__init__(driver, operands, filters)
        self._given, self._recall, self._survey = (driver, operands), recall, survey
        self._is_unfiltered = is_unfiltered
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
        n = driver.extent.n
        is_large = is_forced(driver) or (
            driver.work >= tuning.LEAST_WORK and n > sample_size(self._recall, n)
        )
        is_covered = self._is_unfiltered and isinstance(reduction, TopK) and self._radius is None
        # An index may have to calibrate again first, which only a search that can gain from it waits for.
        survey = self._survey() if is_large or is_covered else None
        if not (survey or is_large):
            return None
        operands = self.operands if self.driver is driver else filtered(driver, operands, filters)
        batch = Batch(driver, operands, reduction, self._radius)
        if is_transformed(*(rows.storage for rows in (*batch.parts, batch.segments[0].rows))):
            return None
        outcome = self.call.guarded(self._as_surveyed, batch, survey) if survey and is_covered else None
        if outcome is None and is_large:
            outcome = self.call.guarded(self._calibrated, batch, survey and survey.probing.partition)
        if outcome is None:
            return None
        self._measured = outcome.recall
        return outcome.found

    def _exact_seconds(self, costs: Costs) -> float:
        if self.operands.queries is None and self.driver is self._given[0]:
            return costs.exact(costs.n, same=True)
        return costs.exact(costs.n, self.driver.extent.m)

    def _as_surveyed(self, batch: Batch, survey: Survey) -> _Outcome | None:
        assert isinstance(batch.reduction, TopK)
        probing, k = survey.probing, batch.reduction.k
        if (cutoff := survey.cutoff(k, self._recall)) is None:
            return None
        unprobed = sum([each.rows.count for each in batch.segments if each not in survey.probed])
        sizes = probing.partition.count, probing.width(cutoff), probing.share(cutoff), unprobed

        def pays() -> bool:
            return (costs := Costs(batch)).probing(*sizes) < self._exact_seconds(costs)

        key = self.call, batch.n, batch.m, self.driver.extent.m, k, sizes
        if not (is_forced(self.driver) or (remembered(key, pays) if self.call.is_cached else pays())):
            return None
        found = batch.amended(probing.search(batch, cutoff, survey.probed), math.inf)
        if (count := batch.n // tuning.CHECKED) < tuning.FEWEST_CHECKED:
            return _Outcome(found, math.nan)
        checked = batch.drawn(count, seed=0)
        truth = batch.truth(checked)
        counts = found_counts(truth, batch.hits(found, checked, checked)), truth.counts
        is_short = falls_short(*counts, self._recall)
        return None if is_short else _Outcome(found, measured_recall(*counts, over_pairs=False))

    def _calibrated(self, batch: Batch, partition: Partition | None) -> _Outcome | None:
        """A small pilot shows whether skipping pays, and then a fresh sample sets the cutoff."""
        n, recall, budget = batch.n, self._recall, None
        pilot = batch.drawn(min(max(n // 100, tuning.PILOT[0]), tuning.PILOT[1]), seed=1)
        if not is_forced(self.driver):
            budget = Budget(batch, costs := Costs(batch), self._exact_seconds(costs), partition)
            has_room = partition or tuning.ROW_BYTES * batch.m <= batch.call.max_memory // 2
            if not (has_room and budget.affords(len(pilot)) and budget.pays(sample_size(recall, n))):
                return None

        if partition is None:
            count = budget.cells if budget else cell_count(batch.call, batch.segments[0].rows, batch.m)
            partition, sizes = Partition.trained(batch.call, batch.segments, count)
        else:
            sizes = partition.sizes(batch.call, batch.segments)
        probing, truth = Probing.fitted(batch, partition, sizes, pilot), batch.truth(pilot)
        if isinstance(batch.reduction, TopK):
            most_hits, redone = math.inf, (truth.counts < batch.reduction.k) & (self._radius is None)
        else:
            most_hits = max(float(np.quantile(truth.counts, tuning.ORDINARY, method="higher")), 1)
            redone = truth.counts > most_hits
        evidence = Evidence(truth.counts, probing.needs(batch, pilot, truth), most_hits)

        def pays(sample: int, cutoff: float) -> bool:
            return budget is None or budget.pays(sample, cutoff, probing, redone.mean())

        if not truth.counts.any():
            return None
        if not pays(count := evidence.sample_size(recall, n), evidence.likely_cutoff(recall)):
            return None

        sample = batch.drawn(count, seed=2)
        truth = batch.truth(sample)
        cutoff = Evidence(truth.counts, probing.needs(batch, sample, truth), most_hits).proven_cutoff(recall)
        if cutoff is None or not pays(0, cutoff):
            return None
        found = batch.amended(probing.search(batch, cutoff, batch.segments), most_hits)
        counts = found_counts(truth, batch.hits(found, sample, sample)), truth.counts
        return _Outcome(found, measured_recall(*counts, over_pairs=most_hits < math.inf))
