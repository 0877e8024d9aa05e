"""The estimators that stand in for those of `sklearn.neighbors`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import xpdist as xd
from xpdist._base.arrays import Array
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._run.limits import checked_recall
from xpdist._statistics.quantiles import split
from xpdist.sklearn._estimator import Estimator


@dataclass(kw_only=True, eq=False, repr=False)
class _Searcher(Estimator):
    recall: float | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keeps a copy of the rows `X`, on which the measure is also fitted. `y` is ignored."""
        own = self.get_params(deep=False)
        if own.get("n_neighbors") is not None:
            _count(own["n_neighbors"])
        if own.get("radius") is not None:
            self._radius(own["radius"])
        if self.recall is not None:
            checked_recall(self.recall)
        _check_mode(own.get("mode", "distance"))
        rows, arguments = self._fit_arguments(X)
        self.index_ = xd.Index(rows, **arguments)
        self.n_samples_fit_ = self._n_features_out = len(self.index_)
        return self

    def _queries(self, X: Any) -> Any:
        check_is_fitted(self)
        return None if X is None else self._validated(X, reset=False)

    def _graph(self, values: Array, indices: Array, offsets: Array, mode: str) -> Any:
        kind = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        # Many estimators accept only 32-bit indices.
        whole = np.int32 if max(indices.size, self.n_samples_fit_) < 2**31 else np.int64
        weights = values if mode == "distance" else np.ones_like(values)
        fields = weights.ravel(), indices.ravel().astype(whole), offsets.astype(whole)
        return kind(fields, shape=(len(offsets) - 1, self.n_samples_fit_))


def _check_mode(mode: str) -> None:
    if mode not in ("distance", "connectivity"):
        raise ValueError(f"mode must be 'distance' or 'connectivity', not {mode!r}")


def _count(n_neighbors: Any) -> int:
    return whole_number("n_neighbors", n_neighbors, 1, "a whole number")


@dataclass(kw_only=True, eq=False, repr=False)
class _NearestSearcher(_Searcher):
    n_neighbors: int | None = 5

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and indices of the nearest fitted rows to each row of `X`, nearest first.

        With no `X`, those of each fitted row, which is not its own neighbour.
        """
        queries, k = self._queries(X), _count(self.n_neighbors if n_neighbors is None else n_neighbors)
        if k > self.n_samples_fit_ - (X is None):
            raise ValueError(
                f"{k} neighbours are needed, but n_samples = {self.n_samples_fit_} rows were fitted"
                f"{' and none is its own neighbour' if X is None else ''}; lower n_neighbors"
            )
        values, indices = self.index_.knn(queries, k=k, recall=self.recall, threads=self._threads)
        return (values, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """The result of `kneighbors` as a CSR matrix of ones, or with ``mode="distance"`` of distances."""
        _check_mode(mode)
        values, indices = self.kneighbors(X, n_neighbors)
        return self._graph(values, indices, np.arange(0, indices.size + 1, indices.shape[1]), mode)


@dataclass(kw_only=True, eq=False, repr=False)
class _RadiusSearcher(_Searcher):
    radius: float | None = 1.0

    def _within(self, X: Any, radius: float | None) -> xd.Matches:
        queries, radius = self._queries(X), self._radius(self.radius if radius is None else radius)
        return self.index_.within(queries, radius=radius, recall=self.recall, threads=self._threads)

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """The distances and indices of the fitted rows within `radius` of each row of `X`.

        Both are arrays of arrays, nearest first whatever `sort_results` is. With no `X`, the fitted rows are
        searched, and none is its own neighbour.
        """
        values, indices, offsets = self._within(X, radius)
        wanted = (values, indices) if return_distance else (indices,)
        found = tuple(np.fromiter(split(flat, offsets), object, len(offsets) - 1) for flat in wanted)
        return found if return_distance else found[0]

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """The result of `radius_neighbors` as a CSR matrix. `mode` is as in `kneighbors_graph`."""
        _check_mode(mode)
        return self._graph(*self._within(X, radius), mode)


@dataclass(kw_only=True, eq=False, repr=False)
class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Searcher):  # type: ignore[misc]
    mode: str = "distance"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@picklable("sklearn.NearestNeighbors")
@dataclass(kw_only=True, eq=False, repr=False)
class NearestNeighbors(_NearestSearcher, _RadiusSearcher):
    """Finds the nearest rows, or those within a radius.

    Parameters
    ----------
    n_neighbors, radius
        The defaults of `kneighbors` and `radius_neighbors`.
    metric
        A name from `xd.measures`, or a measure such as ``xd.Gower(...)``.
    p
        The order of ``"minkowski"``. Other measures ignore it.
    metric_params
        Other parameters of a measure that is given by name.
    n_jobs
        CPU threads. By default, as many as the limits of the process allow, as for `threads` in `xd.config`.
    device
        ``"cuda"``, or ``"auto"`` for a GPU if there is one.
    recall
        As in `xd.knn`: the share of the true neighbours that a search must find. By default it is exact.

    Examples
    --------
    >>> from xpdist.sklearn import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[5], [1], [-2]]).kneighbors([[0]])
    (array([[1., 2.]]), array([[1, 2]]))
    """


@picklable("sklearn.KNeighborsTransformer")
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsTransformer(_Transformer, _NearestSearcher):
    """Turns rows into a sparse graph of their nearest fitted rows.

    It goes ahead of an estimator that takes such a graph as ``metric="precomputed"``, such as `TSNE`.

    With ``mode="distance"`` a row gets ``n_neighbors + 1`` entries, as a fitted row is its own neighbour.
    With ``"connectivity"`` it gets `n_neighbors` ones. The other parameters are those of `NearestNeighbors`.
    """

    def transform(self, X: Any) -> Any:
        """A CSR matrix of the rows of `X` by the fitted rows."""
        return self.kneighbors_graph(X, _count(self.n_neighbors) + (self.mode == "distance"), self.mode)


@picklable("sklearn.RadiusNeighborsTransformer")
@dataclass(kw_only=True, eq=False, repr=False)
class RadiusNeighborsTransformer(_Transformer, _RadiusSearcher):
    """Turns rows into a sparse graph of the fitted rows within `radius`.

    It goes ahead of an estimator that takes such a graph as ``metric="precomputed"``, such as `DBSCAN`.

    Its entries are distances, or ones with ``mode="connectivity"``. The other parameters are those of
    `NearestNeighbors`.
    """

    def transform(self, X: Any) -> Any:
        """A CSR matrix of the rows of `X` by the fitted rows."""
        return self.radius_neighbors_graph(X, mode=self.mode)
