"""The estimators that cluster by density."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin

import xpdist as xd
from xpdist._base.arrays import to_numpy
from xpdist._base.pickling import picklable
from xpdist.cluster._hdbscan import stable_clusters
from xpdist.cluster._space import Space
from xpdist.sklearn._estimator import Estimator


@picklable("sklearn.DBSCAN")
@dataclass(eq=False, repr=False)
class DBSCAN(ClusterMixin, Estimator):  # type: ignore[misc]
    """`xd.cluster.dbscan` with `eps` as its radius. The other parameters are those of `NearestNeighbors`.

    Attributes
    ----------
    labels_
        Each row's cluster, or -1.
    core_sample_indices_
        The core rows.

    Examples
    --------
    >>> from xpdist.sklearn import DBSCAN
    >>> DBSCAN(1.5, min_samples=2).fit_predict([[0], [1], [10], [11], [50]])
    array([ 0,  0,  1,  1, -1])
    """

    eps: float = 0.5
    min_samples: int = 5

    def fit(self, X: Any, y: Any = None) -> Self:
        """Clusters the rows `X`. `y` is ignored."""
        radius, (rows, arguments) = self._radius(self.eps, "eps"), self._fit_arguments(X)
        labels, core = xd.cluster.dbscan(
            rows, radius=radius, min_samples=self.min_samples, threads=self._threads, **arguments
        )
        self.labels_, self.core_sample_indices_ = to_numpy(labels), np.flatnonzero(to_numpy(core))
        return self


@picklable("sklearn.HDBSCAN")
@dataclass(eq=False, repr=False)
class HDBSCAN(ClusterMixin, Estimator):  # type: ignore[misc]
    """`xd.cluster.hdbscan`, with the parameters by which scikit-learn's `HDBSCAN` chooses clusters.

    The other parameters are those of `NearestNeighbors`.

    Attributes
    ----------
    labels_
        Each row's cluster, or -1.
    probabilities_
        How firmly each row belongs to its cluster, from 0 to 1.
    """

    min_cluster_size: int = 5
    min_samples: int | None = None
    max_cluster_size: int | None = None
    cluster_selection_method: str = "eom"
    allow_single_cluster: bool = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Clusters the rows `X`. `y` is ignored."""
        rows, arguments = self._fit_arguments(X)
        found = stable_clusters(
            Space.read(rows, arguments.pop("metric"), arguments | {"threads": self._threads}),
            self.min_cluster_size,
            self.min_samples,
            max_cluster_size=self.max_cluster_size,
            cluster_selection_method=self.cluster_selection_method,
            allow_single_cluster=self.allow_single_cluster,
        )
        self.labels_, self.probabilities_ = map(to_numpy, found)
        return self
