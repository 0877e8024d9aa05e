"""Neighbour graphs of many point clouds at once."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.works import Nearest


@dataclass(kw_only=True)
class Clouds(Nearest):
    groups: np.ndarray

    def ours(self, bench):
        return self.searching(bench, "knn", k=self.k, groups=self.groups)

    def demand(self, result):
        return None

    @functools.cached_property
    def eligible(self):
        allowed = self.groups[self.sample, None] == self.groups
        allowed[np.arange(len(self.sample)), self.sample] = False
        return np.where(allowed, self.truth, np.nan)

    def one_by_one(self, search):
        """`search` gives the values and indices of one cloud's graph."""
        edges = [0, *(np.flatnonzero(np.diff(self.groups)) + 1).tolist(), len(self.x)]

        def loop():
            found = [(start, *search(self.x[start:stop])) for start, stop in itertools.pairwise(edges)]
            values, indices = zip(
                *((values, indices + start) for start, values, indices in found), strict=True
            )
            return np.concatenate(values), np.concatenate(indices)

        return Contender(loop)


def clouds(bench, count, size, width, k):
    """Their sizes vary by a fifth either way."""
    x = data.gaussian(bench, count * size, 1, width)[0]
    sizes = np.random.default_rng(0).integers(size * 4 // 5, size * 6 // 5 + 1, 2 * count)
    edges = np.cumsum(sizes)
    groups = np.searchsorted(edges[edges <= len(x) - size // 2], np.arange(len(x)), "right")
    return Clouds(x, None, k=k, groups=groups)


@peer("xpdist, group by group")
def group_by_group(work, bench):
    return work.one_by_one(functools.partial(xd.knn, k=work.k))


@peer("SciPy cKDTree, group by group")
def tree_by_tree(work, bench):
    from scipy.spatial import cKDTree

    return work.one_by_one(lambda rows: cKDTree(rows).query(rows, range(2, work.k + 2)))


def graph(name, count, size, width, k, target):
    return Case(
        f"groups/{name}",
        f"A {k}-NN graph of {count * size:,} × {width} in {count:,} groups",
        lambda bench: clouds(bench, count, size, width, k),
        [group_by_group, tree_by_tree] if width <= 3 else [group_by_group],
        target,
    )


CASES = [
    graph("clouds", 32, 875, 3, 16, 1.5),
    graph("small", 5000, 20, 3, 8, 10),
    graph("wide", 100, 300, 128, 10, 1),
]
