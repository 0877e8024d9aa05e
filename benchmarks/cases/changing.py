"""An Index that changes: rows are replaced under their ids, and tenants search their own rows."""

import functools
import time
from dataclasses import dataclass

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.cases.chosen import Among, gathered
from benchmarks.works import Nearest


@dataclass(kw_only=True)
class Replaced(Nearest):
    """A search after half of the rows have been replaced by themselves, in a random order."""

    def ours(self, bench):
        index, count = xd.Index(self.y), len(self.y)
        for ids in np.array_split(np.random.default_rng(0).permutation(count)[: count // 2], 500):
            index.add(self.y[ids], ids=ids, replace=True)
        return warm(self, index)

    def demand(self, result):
        return None


@dataclass(kw_only=True)
class OneAtATime(Nearest):
    """Rows are removed and put back one by one, enough for the removed ones to be dropped.

    The time is the mean of a call, and a search of the outcome is judged.
    """

    def ours(self, bench):
        index, count = xd.Index(self.y), len(self.y)
        ids = np.random.default_rng(0).permutation(count)[: count // 15 + 1].tolist()

        def change():
            start = time.perf_counter()
            for id in ids:
                index.remove(id)
                index.add(self.y[id : id + 1], ids=id)
            return (time.perf_counter() - start) / (2 * len(ids)), index.knn(self.x, k=self.k)

        return Contender(change, times_itself=True)

    def demand(self, result):
        return None


@dataclass(kw_only=True)
class Tenant(Among):
    """The rows that the mask keeps are those of one stored group."""

    def ours(self, bench):
        return warm(self, xd.Index(self.y, groups=self.choice["mask"].astype(int)), groups=1)


def warm(work, index, **filters):
    index.warm_up(work.x, k=work.k)
    return Contender(functools.partial(index.knn, work.x, k=work.k, **filters))


def rows(bench):
    return data.gaussian(bench, 1, 1_000_000, 384)


def tenant(bench):
    x, y = rows(bench)
    kept = np.random.default_rng(0).choice(len(y), max(len(y) // 1000, 10), replace=False)
    return Tenant(x, y, choice={"mask": np.isin(np.arange(len(y)), kept)})


@peer("xpdist, a new Index")
def unchanged(work, bench):
    return warm(work, xd.Index(work.y))


CASES = [
    Case(
        "changing/replaced",
        "One query on an Index of 1,000,000 × 384, after half of the rows are replaced",
        lambda bench: Replaced(*rows(bench)),
        [unchanged],
        1 / 1.2,
    ),
    Case(
        "changing/one-row",
        "Removing or adding one row by its id, in an Index of 1,000,000 × 384",
        lambda bench: OneAtATime(*rows(bench)),
        limit=50e-6,
    ),
    Case("changing/tenant", "One query of a tenant with 0.1% of 1,000,000 × 384", tenant, [gathered], 0.5),
]
