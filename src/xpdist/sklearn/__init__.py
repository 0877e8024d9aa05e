"""Exact neighbour search and clustering as scikit-learn estimators, in place of scikit-learn's own."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        "xpdist.sklearn needs scikit-learn 1.6 or later: pip install 'xpdist[sklearn]'", name="sklearn"
    ) from error

from xpdist.sklearn._density import DBSCAN, HDBSCAN
from xpdist.sklearn._kmedoids import KMedoids
from xpdist.sklearn._neighbors import KNeighborsTransformer, NearestNeighbors, RadiusNeighborsTransformer

__all__ = [
    "DBSCAN",
    "HDBSCAN",
    "KMedoids",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsTransformer",
]
