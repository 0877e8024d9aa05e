"""Pictures of data and of distances, drawn with Matplotlib from any array library or frame.

Each draws on the `ax` or `figure` that it is given, or else on a new one, and returns it. Missing and
infinite values are left out. Where there are too many rows to draw one by one, their density is shown.
"""

from xpdist.plot._columns import box, histogram, qq, quantile
from xpdist.plot._distances import heatmap, projection
from xpdist.plot._tables import parallel_coordinates, pixels, scatter, scatter_matrix

__all__ = [
    "box",
    "heatmap",
    "histogram",
    "parallel_coordinates",
    "pixels",
    "projection",
    "qq",
    "quantile",
    "scatter",
    "scatter_matrix",
]
