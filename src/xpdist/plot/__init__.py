"""Pictures of data and of distances, drawn with Matplotlib from any array library or frame.

Each draws on the `ax` or `figure` that it is given, or else on a new one, and returns it. Missing and
infinite values are left out. Where there are too many rows to draw one by one, their density is shown.
"""

from xpdist.plot._columns import box, histogram, qq, quantile
from xpdist.plot._distances import dendrogram, heatmap, heatmap_order, projection, projection_coordinates
from xpdist.plot._faces import faces
from xpdist.plot._tables import parallel_coordinates, pixels, scatter, scatter_matrix
from xpdist.plot._treemap import treemap

__all__ = [
    "box",
    "dendrogram",
    "faces",
    "heatmap",
    "heatmap_order",
    "histogram",
    "parallel_coordinates",
    "pixels",
    "projection",
    "projection_coordinates",
    "qq",
    "quantile",
    "scatter",
    "scatter_matrix",
    "treemap",
]
