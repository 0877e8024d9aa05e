"""The seconds that exact and probed searches should take, by the engine's cost model."""

from __future__ import annotations

import math
from dataclasses import replace

from xpdist._base.options import granted_cores
from xpdist._engines.cpu.tuning import MOST_REUSE
from xpdist._engines.pairs import Pairs
from xpdist._engines.reductions.top_k import TopK
from xpdist._partition import tuning
from xpdist._partition.batch import Batch
from xpdist._partition.partition import Partition, cell_count
from xpdist._partition.probes import Probing


class Costs:
    """For a batch on the CPU's engine. A radius search is priced as a search for one neighbour."""

    def __init__(self, batch: Batch) -> None:
        self.n, self.m, self.k = batch.n, batch.m, getattr(batch.reduction, "k", 1)
        bound, corpus = batch.driver.bound, batch.segments[0]
        job = replace(bound.job, dtype="float64") if bound.rounds else bound.job
        # Which rows are skipped follows from these prices, and must not depend on the call's threads.
        job = replace(job, threads=granted_cores())
        x, y = (
            bound.batches(bound.encode(rows.window(slice(0, 1))), ())
            for rows in (batch.parts[0], corpus.rows)
        )
        self._problem = bound.engine.describe(job, bound.engine.viewed(job, Pairs("all", x, y)), TopK(1))
        self._is_kept = corpus.keep

    def _seconds(
        self, n: int, m: int, k: int, *, kept: bool, same: bool = False, scans: bool = False
    ) -> float:
        problem, m = self._problem, max(m, 1)
        problem = problem._replace(x_shape=(1, max(n, 1), problem.d), y_shape=(1, m, problem.d))
        problem = problem._replace(setting=min(k, m), same=same, reuse=MOST_REUSE * kept, forced=())
        estimates = problem.engine.plan(problem)[1].items()
        return min(time for plan, time in estimates if not (scans and plan.prefilter == "k-d tree"))

    def exact(self, n: int, m: int | None = None, *, same: bool = False) -> float:
        """For n queries, against all rows or so many."""
        return self._seconds(n, m or self.m, self.k, kept=self._is_kept, same=same)

    def assigning(self, rows: int, cells: int, nearest: int = 1) -> float:
        return tuning.STEP_SECONDS + self._seconds(rows, cells, nearest, kept=True)

    def training(self, cells: int) -> float:
        # Taking the means costs about as much as comparing each row with a hundred more centres.
        return (tuning.ROUNDS + 2) * self.assigning(min(tuning.ROWS_A_CENTRE * cells, self.m), cells + 100)

    def sampling(self, n: int, cells: int) -> float:
        """The exact search of n queries, and finding the cutoff that each of their neighbours needs."""
        assignments = self.assigning(min(n * self.k, self.m), cells)
        return (
            self.exact(n) + assignments + 2 * self.assigning(n, cells, math.ceil(cells * tuning.MOST_PROBED))
        )

    def probing(self, cells: int, width: int, share: float, unprobed: int = 0) -> float:
        """For all queries, each of which scans that share of the rows, and all of the `unprobed` ones."""
        rows = math.ceil(share * (self.m - unprobed))
        scanning = tuning.PROBING_FACTOR * self._seconds(self.n, rows, self.k, kept=True, scans=True)
        reading = self._seconds(1, min(self.n * rows, self.m), 1, kept=self._is_kept, scans=True)
        rest = unprobed and tuning.PROBING_SECONDS + self.exact(self.n, unprobed)
        return (
            tuning.PROBING_SECONDS
            + self._seconds(self.n, cells, width, kept=True)
            + scanning
            + reading
            + rest
        )


class Budget:
    """Compares what is left to do with an `exact` search. A `partition` may exist already."""

    def __init__(self, batch: Batch, costs: Costs, exact: float, partition: Partition | None) -> None:
        self._segments, self._costs, self._exact, self._partition = batch.segments, costs, exact, partition
        self.cells = (
            partition.count if partition else cell_count(batch.call, batch.segments[0].rows, batch.m, batch.n)
        )

    def affords(self, pilot: int) -> bool:
        """Whether little is lost if the pilot fails. It lowers the number of `cells` until that is so."""
        room = tuning.MOST_AT_STAKE * self._exact
        while self.cells >= tuning.FEWEST_CELLS and room > (tuning.ROUNDS + 5) * tuning.STEP_SECONDS:
            training = 0 if self._partition else self._costs.training(self.cells)
            if training + self._costs.sampling(pilot, self.cells) <= room:
                return True
            self.cells = 0 if self._partition else self.cells * 2 // 3
        return False

    def pays(self, sample: int, cutoff: float = 0, probing: Probing | None = None, redone: float = 0) -> bool:
        """With a `sample` still to be searched, it has to pay by a margin, as that may yet prove nothing."""
        if cutoff == math.inf:
            return False
        costs, known = self._costs, self._partition.known if self._partition else ()
        unknown = sum(each.rows.count for each in self._segments if each not in known)
        width, share = (
            (probing.width(cutoff), probing.share(cutoff)) if probing else (1, tuning.LEAST_SCANNED)
        )
        rest = (
            costs.assigning(unknown, self.cells)
            + costs.probing(self.cells, width, share)
            + redone * self._exact
        )
        if not sample:
            return rest < self._exact
        return rest + costs.sampling(sample, self.cells) < tuning.WORTH_TRYING * self._exact
