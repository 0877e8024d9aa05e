"""k-medoids by eager swaps, as in FasterPAM (Schubert and Rousseeuw, 2021), with samples for many rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.matrices import cdist
from xpdist._api.search import knn
from xpdist._base.arrays import Array, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options
from xpdist._base.pickling import picklable
from xpdist._base.spans import spans, stable_order
from xpdist._inputs.labels import HostArray
from xpdist._run.arguments import Metric
from xpdist.cluster._centres import addable, read_count, read_seed, seeds, weighted_sample
from xpdist.cluster._space import Space

# Each size is a number of rows, and that many more for each cluster. Larger ones lower the loss a little, in
# proportionally more time: compare both with FasterPAM's in the benchmark "centres/kmedoids".
_EXACT = 4000, 50  # Up to this size, every row is tried as a medoid and judged on all rows.
_SCREENED = 30_000, 100  # Beyond that size, each round draws this many candidates.
_RANKING_SAMPLE = 400, 20  # Candidates are ranked by the effect of their swaps on a sample of this size.
_SHORTLIST = 200, 10  # This many of the best candidates are then tried.
_SWAP_SAMPLE = 30_000, 100  # Their swaps are judged on a sample of this size.
_LEAST_GAIN = 5e-4  # Rounds end with one that lowers the loss by less than this share.
_BLOCK, _STRIP, _KEPT = 2**17, 2**22, 2**25  # Distances that are judged at once, computed at once, and kept.


@picklable("cluster.Medoids")
class Medoids(NamedTuple):
    """The result of `kmedoids`."""

    labels: Array
    """The nearest medoid of each row, as a place in `medoids`. Ties go to the first."""
    medoids: Array
    """Row numbers, in ascending order."""
    loss: float
    """The sum of the distances from the rows to their medoids."""


@untraced
@hosted()
def kmedoids(x: Any, k: int, metric: Metric = None, *, seed: int = 0, **params: Any) -> Medoids:
    """`k` clusters around rows of `x`, chosen so that the sum of the distances to them is low.

    With up to ``4000 + 50 * k`` rows, no swap of one medoid for another row lowers the loss. With more,
    swaps are chosen on samples, and time is linear in the rows.

    Parameters
    ----------
    k
        At most the number of distinct rows.
    metric, **params
        As in `cdist`. Distances must be finite and not negative.
    seed
        Decides the start and the samples.

    Examples
    --------
    >>> xd.cluster.kmedoids([[0], [1], [3], [10], [11], [15]], 2)
    Medoids(labels=array([0, 0, 0, 1, 1, 1]), medoids=array([1, 4]), loss=8.0)
    """
    rng, space = read_seed(seed), Space.read(x, metric, params)
    n, k = len(space), read_count(k, space)
    best = _Assignment(space, seeds(space, k, rng, 1), space, np.ones(n))
    with space.progress(None, "candidates") as bar:
        if n <= _size(_EXACT, k):
            best.improve(rng.permutation(n), bar)
        else:
            best = _by_samples(best, rng, bar)
    medoids = np.sort(best.medoids)
    distances, labels = space.run(knn, space.take(medoids), k=1)
    loss = float(addable(distances, space).sum(dtype=np.float64))
    return Medoids(space.placed(labels[:, 0]), space.placed(medoids), loss)


def _size(rule: tuple[int, int], k: int) -> int:
    return rule[0] + rule[1] * k


def _by_samples(best: _Assignment, rng: np.random.Generator, bar: Any) -> _Assignment:
    space, k, shortlist = best.space, len(best.medoids), best.medoids
    while best.loss > 0:
        # Far rows and those of small clusters are drawn more often, so that neither is overlooked.
        labels = best.labels[:, 0]
        mass = np.maximum(best.distances[:, 0], 0) / best.loss + 1 / (k * np.bincount(labels)[labels])
        candidates = weighted_sample(rng, mass, _size(_SCREENED, k))[0]
        jury = best.sampled(rng, mass, _size(_RANKING_SAMPLE, k))
        changes = np.concatenate(
            [jury.changes(block).min(axis=1) for _, block in jury.blocks(candidates, bar)]
        )
        # Each cluster's best come first, or the whole shortlist could be from one neglected region.
        order = np.lexsort((changes, labels[candidates]))
        ranks = np.arange(len(order)) - np.searchsorted(labels[candidates[order]], labels[candidates[order]])
        shortlist = candidates[order[np.argsort(ranks, kind="stable")[: _size(_SHORTLIST, k)]]]
        judges = best.sampled(rng, mass, _size(_SWAP_SAMPLE, k))
        judges.improve(shortlist, bar)
        found = _Assignment(space, judges.medoids, space, best.weights)
        if found.loss > best.loss * (1 - _LEAST_GAIN):
            return min(best, found, key=lambda each: each.loss)
        best = found
    return best


class _Assignment:
    """The two nearest medoids of some weighted `rows`. Medoids and candidates are numbers in `space`."""

    def __init__(self, space: Space, medoids: HostArray, rows: Space, weights: HostArray) -> None:
        self.space, self.rows, self.weights = space, rows, weights
        self._adopt(medoids, *self._two_nearest(rows, medoids))

    def _two_nearest(self, rows: Space, medoids: HostArray) -> tuple[HostArray, HostArray]:
        distances, labels = rows.run(knn, self.space.take(medoids), k=2, pad=True)
        addable(distances[:, : len(medoids)], rows)
        return np.where(labels < 0, np.inf, distances), labels

    def _adopt(self, medoids: HostArray, distances: HostArray, labels: HostArray) -> None:
        self.medoids, self.distances, self.labels = medoids, distances, labels
        self.loss = float((distances[:, 0] * self.weights).sum())
        self._order = stable_order(labels[:, 0])
        self._offsets = np.append(0, np.bincount(labels[:, 0], minlength=len(medoids)).cumsum())
        self._second = distances[:, 1].copy()
        # These three are in the order of the labels.
        self._first = distances[:, 0][self._order]
        self._weights = self.weights[self._order].astype(distances.dtype)
        self._slack = (self._second[self._order] - self._first) * self._weights

    def sampled(self, rng: np.random.Generator, mass: HostArray, count: int) -> _Assignment:
        numbers, weights = weighted_sample(rng, mass, count)
        return _Assignment(self.space, self.medoids, self.space.take(numbers), weights)

    def blocks(self, candidates: HostArray, bar: Any) -> Iterator[tuple[HostArray, HostArray]]:
        """A few candidates at a time, with their distances to the rows."""
        step = max(_BLOCK // len(self.rows), 16)
        for span in spans(len(candidates), step * max(self._room(_STRIP) // (step * len(self.rows)), 1)):
            strip = addable(self.space.take(candidates[span]).run(cdist, self.rows), self.space)
            bar.update(len(strip))
            yield from ((candidates[span][part], strip[part]) for part in spans(len(strip), step))

    def _room(self, values: int) -> int:
        return min(values, (current_options(self.space.options).max_memory or 32 * values) // 32)

    def changes(self, block: HostArray) -> HostArray:
        """How the loss would change if each candidate of a block took the place of each medoid."""
        # A row with no candidate nearer than its second medoid can only go there. With many medoids, most do.
        is_reached = (block.min(axis=0) < self._second)[self._order]
        reached = np.flatnonzero(is_reached)
        farther = np.take(block, self._order[reached], axis=1, mode="wrap")
        farther -= self._first[reached]
        farther *= self._weights[reached]
        # Rows that are nearer to the candidate move to it, whichever medoid leaves.
        gains = np.minimum(farther, 0).sum(axis=1)[:, None]
        # The other rows of the medoid that leaves go to the candidate, or to their second medoid.
        np.minimum(np.maximum(farther, 0, out=farther), self._slack[reached], out=farther)
        rest = _sums(np.where(is_reached, 0, self._slack)[None], self._offsets)
        return gains + rest + _sums(farther, np.searchsorted(reached, self._offsets))

    def improve(self, candidates: HostArray, bar: Any) -> None:
        """Swaps until none of the candidates lowers the loss."""
        pairs, unchanged = len(candidates) * len(self.rows), 0
        afresh = (block for _ in cycle([0]) for block in self.blocks(candidates, bar))
        for numbers, block in cycle(self.blocks(candidates, bar)) if pairs <= self._room(_KEPT) else afresh:
            unchanged = 0 if self._swap_among(numbers, block) else unchanged + len(numbers)
            if unchanged >= len(candidates):
                return

    def _swap_among(self, numbers: HostArray, block: HostArray) -> bool:
        """Makes the best swap of a block for as long as one helps, and says whether any did."""
        before = self.loss
        while len(numbers):
            changes = self.changes(block)
            best, leaving = np.unravel_index(changes.argmin(), changes.shape)
            helps = changes.min(axis=1) < -np.finfo(block.dtype).eps * abs(self.loss)
            if helps[best]:
                self._try_swap(numbers[best], block[best], int(leaving))
                helps[best] = False
            numbers, block = numbers[helps], block[helps]
        return self.loss < before

    def _try_swap(self, number: int, to_rows: HostArray, leaving: int) -> None:
        medoids, distances, labels = self.medoids.copy(), self.distances.copy(), self.labels.copy()
        medoids[leaving] = number
        moved = np.flatnonzero(
            (labels[:, 0] == leaving) | (labels[:, 1] == leaving) | (to_rows < distances[:, 1])
        )
        distances[moved], labels[moved] = self._two_nearest(self.rows.take(moved), medoids)
        # The loss itself decides, so that rounding in the predicted change cannot lead round in a circle.
        if (distances[:, 0] * self.weights).sum() < self.loss:
            self._adopt(medoids, distances, labels)


def _sums(values: HostArray, offsets: HostArray) -> HostArray:
    """Each row's sums from one offset to the next. `reduceat` alone would not give 0 for an empty run."""
    sums, held = np.zeros((len(values), len(offsets) - 1), values.dtype), np.flatnonzero(np.diff(offsets))
    sums[:, held] = np.add.reduceat(values, offsets[held], axis=1)
    return sums
