"""HDBSCAN: our spanning tree, from which scikit-learn chooses the clusters."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._run.arguments import Metric
from xpdist.cluster._space import Space
from xpdist.cluster._spanning_tree import tree_of

# SciPy takes a weight of 0 for no edge, and sums of the weights' reciprocals have to stay finite.
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-200, 1e200
# A custom measure such as 1 - x·y may fall this far below 0 by rounding alone.
_ROUNDING = 1e-5


@picklable("cluster.StableClusters")
class StableClusters(NamedTuple):
    """The result of `hdbscan`."""

    labels: Array
    """Each row's cluster, or -1."""
    probabilities: Array
    """How firmly each row belongs to its cluster, from 0 for noise to 1."""


@untraced
@hosted()
def hdbscan(
    x: Any, *, min_cluster_size: int = 5, min_samples: int | None = None, metric: Metric = None, **params: Any
) -> StableClusters:
    """The clusters of DBSCAN that last longest as its radius shrinks. It needs scikit-learn.

    `min_samples` is as in `spanning_tree`, and by default `min_cluster_size`. `xpdist.sklearn.HDBSCAN` has
    further ways to choose the clusters.

    Examples
    --------
    >>> xd.cluster.hdbscan([[0], [1], [2], [10], [11], [12], [40]], min_cluster_size=3).labels
    array([ 0,  0,  0,  1,  1,  1, -1])
    """
    return stable_clusters(Space.read(x, metric, params), min_cluster_size, min_samples)


def stable_clusters(
    space: Space, min_cluster_size: Any, min_samples: Any, **selection: Any
) -> StableClusters:
    """`selection` holds further parameters of scikit-learn's estimator."""
    try:
        from scipy.sparse import csr_array
        from sklearn.cluster import HDBSCAN
    except ImportError as error:
        raise ImportError(
            "hdbscan needs scikit-learn: pip install 'xpdist[sklearn]'", name="sklearn"
        ) from error

    size = whole_number("min_cluster_size", min_cluster_size, 2, "a whole number of rows")
    if len(space) < (least := 2 if min_samples is not None else size):
        raise ValueError(f"x must have at least {least} rows to cluster, not n_samples={len(space)}")
    # On a tree's own weights, a core distance with min_samples=1 changes none of them.
    chooser = HDBSCAN(size, min_samples=1, metric="precomputed", copy=False, **selection)
    # A trial on two rows refuses bad parameters before the long search.
    chooser.fit(1 - np.eye(2))
    edges, weights = tree_of(space, size if min_samples is None else min_samples)
    if weights[0] < -_ROUNDING:
        raise ValueError(
            f"hdbscan needs distances of at least 0, but {space.measure.info.name!r} gives {weights[0]:g}; "
            "use a measure such as 'cosine'"
        )
    heights = np.clip(weights.astype(float), _LEAST_WEIGHT, _MOST_WEIGHT)
    # A single cluster consists of the rows that tie for its least height, so there the ties must stay.
    heights = heights if chooser.allow_single_cluster else _untied(heights)
    graph = csr_array((heights, edges.T.astype(np.int32)), shape=(len(space), len(space)))
    chooser.fit(graph + graph.T)
    # Rounding takes away what `_untied` added, so that a probability of 1 is exactly that.
    probabilities = chooser.probabilities_.round(10).astype(weights.dtype)
    return StableClusters(space.placed(chooser.labels_.astype(np.int64)), space.placed(probabilities))


def _untied(heights: HostArray) -> HostArray:
    """Ascending positive floats with ties raised to the next floats, so that no sort can reorder them."""
    steps = np.arange(len(heights))
    return (np.maximum.accumulate(heights.view(np.int64) - steps) + steps).view(float)
