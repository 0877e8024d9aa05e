"""Clusters and diverse picks with any measure, in memory that is linear in the rows.

Each call takes rows of shape (n, d) of any kind, with `metric`, its parameters and the options as in `cdist`.
A measure that learns from data is fitted once, on all rows. Results are in the library and on the device of
the rows, and carry no gradients. Labels are int64, with -1 for noise.
"""

from xpdist.cluster._dbscan import DensityClusters, dbscan
from xpdist.cluster._farthest import Picks, farthest_points
from xpdist.cluster._hdbscan import StableClusters, hdbscan
from xpdist.cluster._kmeans import Means, kmeans
from xpdist.cluster._kmedoids import Medoids, kmedoids
from xpdist.cluster._leaders import ButinaClusters, Leaders, butina, leaders
from xpdist.cluster._silhouette import silhouette
from xpdist.cluster._spanning_tree import SpanningTree, spanning_tree

__all__ = [
    "ButinaClusters",
    "DensityClusters",
    "Leaders",
    "Means",
    "Medoids",
    "Picks",
    "SpanningTree",
    "StableClusters",
    "butina",
    "dbscan",
    "farthest_points",
    "hdbscan",
    "kmeans",
    "kmedoids",
    "leaders",
    "silhouette",
    "spanning_tree",
]
