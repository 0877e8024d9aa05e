"""k-medoids as a scikit-learn estimator."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted, check_random_state

import xpdist as xd
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist.cluster._space import Space
from xpdist.sklearn._estimator import Estimator


@picklable("sklearn.KMedoids")
@dataclass(kw_only=True, eq=False, repr=False)
class KMedoids(ClusterMixin, Estimator):  # type: ignore[misc]
    """Clusters around rows of the data, with any measure: `xd.cluster.kmedoids` as an estimator.

    Parameters
    ----------
    n_clusters
        At most the number of distinct rows.
    random_state
        The `seed`, or a ``RandomState`` or None to draw one from.
    metric, p, metric_params, n_jobs, device
        As in `NearestNeighbors`.

    Attributes
    ----------
    labels_, medoid_indices_, inertia_
        The `labels`, `medoids` and `loss`.
    cluster_centers_
        The medoids' rows.

    Examples
    --------
    >>> from xpdist.sklearn import KMedoids
    >>> KMedoids(2).fit([[0], [1], [3], [10], [11], [15]]).predict([[2], [20]])
    array([0, 1])
    """

    n_clusters: int = field(default=8, kw_only=False)
    random_state: Any = 0

    def fit(self, X: Any, y: Any = None) -> Self:
        """Chooses the medoids among the rows `X`, on which the measure is also fitted. `y` is ignored."""
        k, seed = whole_number("n_clusters", self.n_clusters, 1, "a whole number"), self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        rows, arguments = self._fit_arguments(X)
        space = Space.read(rows, arguments.pop("metric"), arguments | {"threads": self._threads})
        if k > len(space):
            raise ValueError(f"n_clusters={k} is more than n_samples={len(space)}; lower n_clusters")
        found = xd.cluster.kmedoids(space.rows.source, k, space.measure, seed=seed, **space.options)
        self.labels_, self.medoid_indices_, self.inertia_ = found
        self.index_ = xd.Index(space.take(found.medoids).rows.source, space.measure, device=self.device)
        self.cluster_centers_ = self.index_.rows()
        return self

    def predict(self, X: Any) -> Any:
        """The nearest medoid of each row, or -1 if all are at a distance of NaN."""
        check_is_fitted(self)
        rows = self._validated(X, reset=False)
        return self.index_.knn(rows, k=1, radius=float("inf"), threads=self._threads).indices[:, 0]
