"""What all the estimators share: the measure's parameters, and the validation of rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

import xpdist as xd
from xpdist._base.arrays import is_array, to_numpy
from xpdist._inputs.frames import column_as_frame, is_frame
from xpdist._inputs.labels import may_be_rounded
from xpdist._inputs.reading import read
from xpdist._inputs.tables import Table
from xpdist._inputs.unfolded import is_sparse_fingerprint
from xpdist._measures.base import MeasureInfo, real_parameter
from xpdist._run.arguments import Metric

# scikit-learn's own validation would turn these measures' labels into numbers, and refuse NaN.
_READ_LABELS = frozenset(("gower", "hamming", "hamming_count"))
_READ_NAN = _READ_LABELS | {"nan_euclidean"}


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator):  # type: ignore[misc]
    """Parameters are fields, as scikit-learn reads them from the signature of each `__init__`."""

    metric: Metric = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    device: str | None = None

    def _fit_arguments(self, X: Any) -> tuple[Any, dict[str, Any]]:
        """The validated rows, and the keywords that give a call the measure and the device."""
        (metric, params), rows = self._metric_and_params(), self._validated(X, reset=True)
        if metric is None and "p" not in params and not isinstance(rows, xd.Bits):
            metric = "euclidean"
        return rows, {"metric": metric, **params, "device": self.device}

    def _metric_and_params(self) -> tuple[Metric, dict[str, Any]]:
        name = self.metric.lower() if isinstance(self.metric, str) else None
        params = dict(self.metric_params or {})
        if name == "precomputed":
            raise ValueError(
                "metric='precomputed' leaves nothing to compute; use sklearn.neighbors or sklearn.cluster"
            )
        return self.metric, {"p": self.p} | params if name == "minkowski" else params

    @property
    def _info(self) -> MeasureInfo:
        """The facts about the measure. Those of "euclidean" stand in until `fit` refuses a bad name."""
        (metric, params), known = self._metric_and_params(), xd.measures()
        if isinstance(metric, xd.Measure):
            return metric.info
        if "p" in params:
            return xd.measure("minkowski", p=params["p"]).info
        named = (info for info in known.values() if str(metric).lower() in (info.name, *info.aliases))
        return next(named, known["euclidean"])

    def _radius(self, given: Any, name: str = "radius") -> float:
        if not ((radius := real_parameter(name, given)) >= 0 or self._info.name == "dot"):
            raise ValueError(f"{name} must be at least 0, not {radius}")
        return radius

    def _validated(self, X: Any, reset: bool) -> Any:
        name, rows = self._info.name, None
        is_listed = isinstance(X, list | tuple) and X and is_sparse_fingerprint(X[0])
        if is_listed or is_frame(X) or column_as_frame(X) is not None:
            # A single column of vectors is read as an array, and other columns as a table.
            if not isinstance(rows := read(X, "X"), Table):
                X = rows.source
            elif name not in _READ_LABELS:
                # This refusal says which column is at fault, and which measure could read it.
                rows.require_numbers()
        # Results are NumPy and SciPy's, whichever library the rows are in.
        X = to_numpy(X) if is_array(X) and not (isinstance(X, np.ndarray) or issparse(X)) else X
        if isinstance(X, xd.Bits) or name in _READ_LABELS:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        finite = "allow-nan" if name in _READ_NAN else True
        array = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=finite)
        # The array has lost the names that weights may go by, and may have rounded long integers.
        return X if isinstance(rows, Table) and (self._reads_names or may_be_rounded(array)) else array

    @property
    def _reads_names(self) -> bool:
        metric, params = self._metric_and_params()
        if params.keys() - {"p"} and not isinstance(metric, xd.Measure):
            metric = xd.measure(metric or "minkowski", **params)
        return getattr(metric, "feature_names", None) is not None

    @property
    def _threads(self) -> int | None:
        return None if self.n_jobs is None else effective_n_jobs(self.n_jobs)

    def __sklearn_tags__(self) -> Any:
        tags, info = super().__sklearn_tags__(), self._info
        tags.input_tags.sparse = info.sparse
        tags.input_tags.allow_nan, tags.input_tags.string = info.name in _READ_NAN, info.name in _READ_LABELS
        return tags
