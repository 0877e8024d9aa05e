"""Exact neighbour search as scikit-learn estimators, in place of those of `sklearn.neighbors`."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import xpdist as xd
from xpdist._base.arrays import Array, is_array, to_numpy
from xpdist._base.options import usable_cores, whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.reading import read
from xpdist._measures.base import real_parameter
from xpdist._run.arguments import Metric

try:
    from joblib import effective_n_jobs
    from scipy.sparse import csr_array, csr_matrix, issparse
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "xpdist.sklearn needs scikit-learn 1.6 or later: pip install 'xpdist[sklearn]'", name="sklearn"
    ) from error

__all__ = ["KNeighborsTransformer", "NearestNeighbors", "RadiusNeighborsTransformer"]

# scikit-learn's own validation would turn these measures' labels into numbers, and refuse their gaps.
_READ_LABELS = frozenset(("gower", "hamming", "hamming_count"))
_READ_GAPS = _READ_LABELS | {"nan_euclidean"}


@dataclass(kw_only=True, eq=False, repr=False)
class _Searcher(BaseEstimator):  # type: ignore[misc]
    """Parameters are fields, as scikit-learn reads them from the signature of each `__init__`."""

    metric: Metric = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    device: str | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keeps a copy of the rows `X`, on which the measure is also fitted. `y` is ignored."""
        self._check_parameters()
        metric, params = self._metric_and_params()
        self.index_ = xd.Index(self._validated(X, reset=True), metric, **params, device=self.device)
        self.n_samples_fit_ = self._n_features_out = len(self.index_)
        return self

    def _check_parameters(self) -> None:
        """Each mixin adds its own."""

    def _metric_and_params(self) -> tuple[Metric, dict[str, Any]]:
        params = dict(self.metric_params or {})
        if isinstance(self.metric, str) and self.metric == "precomputed":
            raise ValueError(
                "metric='precomputed' leaves no distances to compute; use sklearn.neighbors on such a matrix"
            )
        if not isinstance(self.metric, str) or self.metric.lower() != "minkowski":
            return self.metric, params
        # By their own names, these two take sparse rows too.
        p = params.pop("p", self.p)
        return (
            ("manhattan" if p == 1 else "euclidean", params)
            if p in (1, 2)
            else (self.metric, params | {"p": p})
        )

    @property
    def _metric_name(self) -> str:
        """The measure's own name, whichever alias was given."""
        metric = self._metric_and_params()[0]
        if isinstance(metric, xd.Measure):
            return metric.info.name
        name = str(metric).lower()
        return next((info.name for info in xd.measures().values() if name in info.aliases), name)

    def _validated(self, X: Any, reset: bool) -> Any:
        name = self._metric_name
        # Results are NumPy and SciPy's, whichever library the rows are in.
        X = to_numpy(X) if is_array(X) and not (isinstance(X, np.ndarray) or issparse(X)) else X
        if isinstance(X, xd.Bits) or name in _READ_LABELS:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if hasattr(X, "columns"):
            # Says which column is at fault, and which measure could read it.
            read(X, "X").require_numbers()
        finite = "allow-nan" if name in _READ_GAPS else True
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=finite)

    def _queries(self, X: Any) -> Any:
        check_is_fitted(self)
        return None if X is None else self._validated(X, reset=False)

    @property
    def _threads(self) -> int | None:
        if self.n_jobs is not None:
            return effective_n_jobs(self.n_jobs)
        # This is how joblib tells its worker processes their share of the cores.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return min(int(share), usable_cores()) or None if share.isdecimal() else None

    def _graph(self, values: Array, indices: Array, offsets: Array, mode: str) -> Any:
        kind = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        # Many estimators accept only 32-bit indices.
        whole = np.int32 if max(indices.size, self.n_samples_fit_) < 2**31 else np.int64
        weights = values if mode == "distance" else np.ones_like(values)
        fields = weights.ravel(), indices.ravel().astype(whole), offsets.astype(whole)
        return kind(fields, shape=(len(offsets) - 1, self.n_samples_fit_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = any(
            info.sparse for name, info in xd.measures().items() if name == self._metric_name
        )
        tags.input_tags.allow_nan = self._metric_name in _READ_GAPS
        tags.input_tags.string = self._metric_name in _READ_LABELS
        return tags


def _check_mode(mode: str) -> None:
    if mode not in ("distance", "connectivity"):
        raise ValueError(f"mode must be 'distance' or 'connectivity', not {mode!r}")


def _count(n_neighbors: Any) -> int:
    return whole_number("n_neighbors", n_neighbors, 1, "a whole number")


@dataclass(kw_only=True, eq=False, repr=False)
class _NearestSearcher(_Searcher):
    n_neighbors: int | None = 5

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.n_neighbors is not None:
            _count(self.n_neighbors)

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
        values, indices = self.index_.knn(queries, k=k, threads=self._threads)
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

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.radius is not None:
            self._radius(None)

    def _radius(self, given: float | None) -> float:
        radius = real_parameter("radius", self.radius if given is None else given)
        if not (radius >= 0 or self._metric_name == "dot"):
            raise ValueError(f"radius must be at least 0, not {radius}")
        return radius

    def _within(self, X: Any, radius: float | None) -> xd.Matches:
        queries = self._queries(X)
        return self.index_.within(queries, radius=self._radius(radius), threads=self._threads)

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

        def by_query(flat: Array) -> Array:
            parts = (flat[start:stop] for start, stop in itertools.pairwise(offsets.tolist()))
            return np.fromiter(parts, dtype=object, count=len(offsets) - 1)

        return (by_query(values), by_query(indices)) if return_distance else by_query(indices)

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

    def _check_parameters(self) -> None:
        super()._check_parameters()
        _check_mode(self.mode)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@picklable("sklearn.NearestNeighbors")
@dataclass(kw_only=True, eq=False, repr=False)
class NearestNeighbors(_NearestSearcher, _RadiusSearcher):
    """Finds the nearest rows, or those within a radius, exactly.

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
        CPU threads. By default, all cores.
    device
        ``"cuda"``, or ``"auto"`` for a GPU if there is one.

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
