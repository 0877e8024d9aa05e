"""What an index keeps of `calibrate`: the sample, and a survey that is made again once the rows change."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xpdist._engines.reductions.top_k import TopK
from xpdist._index.changes import taken
from xpdist._index.store import Removed, Store
from xpdist._inputs.rows import Rows
from xpdist._partition import tuning
from xpdist._partition.batch import Batch
from xpdist._partition.calibration import sample_size
from xpdist._partition.partition import cell_count
from xpdist._partition.sampling import drawn
from xpdist._partition.search import can_partition
from xpdist._partition.survey import Survey
from xpdist._run.choosing import filtered
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.segments import Segment

# A survey is made again once this share of the rows lies in segments that it does not probe,
MOST_UNPROBED = 1 / 32
# or once removed rows are this part of the share of the sample's neighbours that a search may miss.
MOST_LOST = 1 / 8


def kept_sample(rows: Rows, recall: float) -> Rows:
    """A copy of as many of the sample queries as are of use."""
    count = max(tuning.MOST_SAMPLED, 2 * sample_size(recall, 0) if recall < 1 else 0)
    return taken(rows, drawn(rows.count, count))


class Calibration:
    """With no `survey`, it makes one when it is first needed."""

    def __init__(self, sample: Rows, k: int, survey: Survey | None = None) -> None:
        self.sample, self.k, self.survey = sample, k, survey
        self._lost: tuple[Removed | None, float] = None, 0

    def expired(self) -> Calibration:
        return Calibration(self.sample, self.k)

    def probes(self, segment: Segment) -> bool:
        return self.survey is not None and segment in self.survey.probed

    def is_due(self, store: Store, recall: float) -> bool:
        """Whether the store has changed so much that searches would be slow, or fall short of `recall`."""
        if (survey := self.survey) is None:
            return True
        removed, lost = self._lost
        if removed is not store.removed:
            lost = np.count_nonzero(store.removed.has(survey.neighbours)) / max(len(survey.neighbours), 1)
            self._lost = store.removed, lost
        later = [each.rows.count for each in store.segments if each not in survey.probed]
        return lost > MOST_LOST * (1 - recall) or sum(later) > MOST_UNPROBED * store.size

    def renewed(self, store: Store, start: Callable[[Rows], tuple[Driver, Operands]]) -> Calibration:
        """With a survey of the store, if its rows can be partitioned. `start` begins a search of it."""
        driver, operands = start(self.sample)
        if not (store.live_count and can_partition(driver)):
            return self.expired()
        if partition := self.survey and self.survey.probing.partition:
            unknown = sum(each.rows.count for each in store.segments if each not in partition.known)
            wanted = cell_count(driver.call, store.segments[0].rows, store.live_count)
            is_outgrown = 2 * unknown > store.size or wanted > math.sqrt(2) * partition.count
            partition = None if is_outgrown else partition
        live = Filters(store.live() if store.removed.count else None)
        batch = Batch(driver, filtered(driver, operands, live), TopK(min(self.k + 1, store.size)))
        survey = driver.call.guarded(Survey.of, batch, self.k, partition, store.live_slots())
        return Calibration(self.sample, self.k, survey)

    def for_saving(self, store: Store, start: Callable[[Rows], tuple[Driver, Operands]]) -> Calibration:
        """With a survey that probes all rows, and whose centres bear no trace of a removed one."""
        if self.survey is None or store.removed.count:
            return self.expired().renewed(store, start)
        return (
            self if all(each in self.survey.probed for each in store.segments) else self.renewed(store, start)
        )
