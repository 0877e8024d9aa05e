"""k-means for users: Lloyd's rounds from a greedy k-means++ start, on rows of any kind."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options, whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.rows import ArrayRows
from xpdist._partition.kmeans import lloyd, rows_at
from xpdist._run.arguments import Metric
from xpdist.cluster._centres import read_count, read_seed, seeds
from xpdist.cluster._space import Space


@picklable("cluster.Means")
class Means(NamedTuple):
    """The result of `kmeans`."""

    labels: Array
    """The nearest centroid of each row."""
    centroids: Array
    """A dense array ``(k, d)``. For cosine, its rows have length 1."""
    loss: float
    """The sum of the squared Euclidean distances, or of the cosine distances, to the rows' centroids."""


@untraced
@hosted()
def kmeans(
    x: Any, k: int, metric: Metric = "euclidean", *, seed: int = 0, rounds: int = 300, **params: Any
) -> Means:
    """`k` clusters around their means, by Lloyd's algorithm.

    Parameters
    ----------
    k
        At most the number of distinct rows.
    metric, **params
        ``"euclidean"`` or ``"cosine"``, with any weights `w`. For other measures, use `kmedoids`.
    seed
        Decides the start, which is greedy k-means++.
    rounds
        The most times that the centroids move. They stop sooner once the loss no longer falls.

    Examples
    --------
    >>> xd.cluster.kmeans([[0], [2], [10], [12]], 2, seed=1)
    Means(labels=array([0, 0, 1, 1]), centroids=array([[ 1.], [11.]]), loss=4.0)
    """
    rng, rounds = read_seed(seed), whole_number("rounds", rounds, 0, "a whole number")
    space = Space.read(x, metric or "euclidean", params)
    if (name := space.measure.info.name) not in ("euclidean", "sqeuclidean", "cosine"):
        raise ValueError(
            f"kmeans() takes metric='euclidean' or 'cosine', whose clusters have means, not {name!r}; "
            "xd.cluster.kmedoids takes any measure"
        )
    picks = seeds(space, read_count(k, space), rng, 2 if name == "euclidean" else 1)
    if (rows := space.rows).sparse or isinstance(rows, ArrayRows):
        array = rows.storage
    else:
        array = (
            rows.present()
            if rows.binary
            else rows.numbers(current_options(space.options).dtype or rows.precision)
        )
    start = np.asarray(array[picks].toarray()) if rows.sparse else rows_at(array, picks)
    options = space.options | {"progress": False, "w": getattr(space.measure, "w", None)}
    with space.progress(None, "rounds") as bar:
        found = lloyd(array, start, rounds=rounds, cosine=name == "cosine", on_round=bar.update, **options)
    return Means(space.placed(found.labels), found.centroids, found.loss)
