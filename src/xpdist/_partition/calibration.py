"""What a sample of queries proves about the recall of the rest. docs/recall.md has the argument.

Both tests are bets. Each sampled query multiplies a stake by a factor whose mean is at most 1 if the claim is
false, so by Markov's inequality a false claim multiplies the stake by c in at most one sample of c.
"""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

import numpy as np

from xpdist._inputs.labels import HostArray
from xpdist._partition import tuning
from xpdist._partition.batch import Hits

# The stated recall is missed in at most one call of so many.
ODDS = 100
# A batch that has the stated recall is taken to fall short in at most one check of so many.
SHORTFALL_ODDS = 20
# A query that misses all of its neighbours loses at most this share of the stake.
MOST_STAKED = 0.9


class Evidence(NamedTuple):
    """The true neighbours of a random sample of queries."""

    counts: HostArray
    """How many each query has."""
    needs: HostArray
    """The least cutoff that finds each of them, by query and best first."""
    most_hits: float = math.inf
    """If this is finite, recall is over all pairs, and a query that finds more is searched exactly."""

    def nearest(self, k: int) -> Evidence:
        """That for the first `k` neighbours of each query."""
        ranks = np.arange(len(self.needs)) - (self.counts.cumsum() - self.counts).repeat(self.counts)
        return Evidence(np.minimum(self.counts, k), self.needs[ranks < k])

    @property
    def _scales(self) -> HostArray | float:
        """What counts as a whole list."""
        return np.maximum(self.counts, 1) if self.most_hits == math.inf else self.most_hits

    def _missed(self, cutoff: float) -> HostArray:
        owners = np.arange(len(self.counts)).repeat(self.counts)
        missed = np.bincount(owners[self.needs > cutoff], minlength=len(self.counts))
        return np.where(self.counts - missed > self.most_hits, 0, missed)

    def proves(self, recall: float, cutoff: float) -> bool:
        allowed = 1 - recall
        # This stake is the best for a variance of a third of the allowed loss. Any other would be as safe.
        stake = min(math.sqrt(6 * math.log(ODDS) / (len(self.counts) * allowed)), MOST_STAKED)
        factors = 1 + stake * (allowed * self.counts - self._missed(cutoff)) / self._scales
        return bool(factors.min() > 0 and np.log(factors).sum() >= math.log(ODDS))

    def proven_cutoff(self, recall: float) -> float | None:
        """The least that it `proves` to give the recall. The proof only gains from a greater cutoff."""
        cutoffs = np.unique(self.needs[self.needs < math.inf]).tolist()
        place = bisect.bisect_left(cutoffs, True, key=lambda cutoff: self.proves(recall, cutoff))
        return cutoffs[place] if place < len(cutoffs) else None

    def likely_cutoff(self, recall: float) -> float:
        """A guess at what a larger sample will prove. It is infinite if there are no neighbours."""
        needs = np.sort(self.needs)
        return float(needs[int(len(needs) * (1 - (1 - recall) * 0.8))]) if len(needs) else math.inf

    def sample_size(self, recall: float, n: int) -> int:
        """How many of n queries like these to sample. Those with few neighbours count for less."""
        return math.ceil(sample_size(recall, n) / np.minimum(self.counts / self._scales, 1).mean())


def sample_size(recall: float, n: int) -> int:
    """A larger sample has a narrower margin, which saves most where the queries are many."""
    return math.ceil(tuning.EXPECTED_MISSES / (1 - recall) + n ** (2 / 3) / 4)


def found_counts(truth: Hits, found: Hits) -> HostArray:
    """How many of each query's true neighbours were found. A tie with its last one counts."""
    last = np.append(truth.distances, np.nan)[np.where(truth.counts, truth.counts.cumsum() - 1, -1)]
    owners = found.owners
    return np.minimum(np.bincount(owners[found.distances <= last[owners]], minlength=len(last)), truth.counts)


def measured_recall(found: HostArray, true: HostArray, *, over_pairs: bool) -> float:
    if not true.any():
        return math.nan
    return float(found.sum() / true.sum() if over_pairs else (found[true > 0] / true[true > 0]).mean())


def falls_short(found: HostArray, true: HostArray, recall: float) -> bool:
    """Whether a few queries show clearly that the mean recall is lower. Each stakes a fifth."""
    losses = 1 - found[true > 0] / true[true > 0]
    return bool(np.log1p((losses / (1 - recall) - 1) / 5).sum() >= math.log(SHORTFALL_ODDS))
