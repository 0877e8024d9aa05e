"""DBSCAN, from a short list of neighbours for each row in place of all the pairs within the radius."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._run.arguments import Metric
from xpdist.cluster._searches import (
    Bound,
    distinct,
    linked,
    list_edges,
    nearest_lists,
    nearest_outside,
    read_bounded,
)
from xpdist.cluster._space import Space

# Lists have at least this many neighbours. Shorter ones leave more rows to be searched again.
_LISTED = 12


@picklable("cluster.DensityClusters")
class DensityClusters(NamedTuple):
    """The result of `dbscan`."""

    labels: Array
    """Each row's cluster, or -1. Clusters are numbered in the order of their first core rows."""
    core: Array
    """Whether each row is a core row."""


@untraced
@hosted()
def dbscan(
    x: Any,
    *,
    radius: float | None = None,
    min_similarity: float | None = None,
    min_samples: int = 5,
    metric: Metric = None,
    **params: Any,
) -> DensityClusters:
    """Clusters of rows that are linked through dense regions.

    A *core* row has at least `min_samples` rows within the bound, itself included, and core rows within the
    bound of each other share a cluster. Any other row joins its nearest core row within the bound, or is
    noise. The bound is `radius` or `min_similarity`, as in `within`.

    Examples
    --------
    >>> xd.cluster.dbscan([[0], [1], [2], [9]], radius=1, min_samples=3)
    DensityClusters(labels=array([ 0,  0,  0, -1]), core=array([False,  True, False, False]))
    """
    min_samples = whole_number("min_samples", min_samples, 1, "a whole number of rows")
    space, bound = read_bounded(x, radius, min_similarity, metric, params)
    rows, copies = distinct(space, bound.holds_for_copies(space))
    roots, core = density_components(rows, bound, copies.counts, min_samples)
    numbers = np.cumsum(core & (roots == np.arange(len(rows)))) - 1
    labels = np.where(core[roots], numbers[roots], -1)
    return DensityClusters(space.placed(labels[copies.inverse]), space.placed(core[copies.inverse]))


def density_components(
    space: Space, bound: Bound, weights: HostArray, min_samples: int, groups: HostArray | None = None
) -> tuple[HostArray, HostArray]:
    """The first core row of each row's cluster, or the row itself if it is noise; and which rows are core.

    A row counts as `weights` rows. With `groups`, it is near only to rows that have the same label.
    """
    each, limit = np.arange(len(space)), bound._asdict()
    lists = nearest_lists(space, max(min_samples - 1, _LISTED), groups=groups, **limit).indices
    left, right = list_edges(lists)
    core = weights + np.bincount(left, weights[right], len(space)) >= min_samples
    left, right = left[core[right]], right[core[right]]
    roots = linked(each, left[core[left]], right[core[left]])

    # Only a row whose list is full can have further neighbours, and it is then a core row.
    crowded = np.flatnonzero(lists[:, -1] >= 0)
    with space.progress(None, "searches") as bar:
        while len(crowded):
            # Both ends of a missing link are crowded, unless the measure is asymmetric.
            corpus, touching = crowded if space.measure.info.symmetric else each[core], [each[:0]]
            others = [each[:0]]
            for queries, found in nearest_outside(space, crowded, corpus, roots, groups, k=1, **limit):
                places, neighbours = list_edges(found.indices)
                touching.append(queries[places])
                others.append(neighbours)
                bar.update()
            roots = linked(roots, np.concatenate(touching), np.concatenate(others))
            crowded = np.unique(np.concatenate(touching))

    # A border row's list is complete, and starts with the nearest.
    nearest = ~core[left] & (np.diff(left, prepend=-1) != 0)
    roots[left[nearest]] = roots[right[nearest]]
    return roots, core
