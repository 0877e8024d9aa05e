"""Transforms that make rows fit to be compared.

Each returns the transformed rows, in the input's library and on its device; a frame gives NumPy. Each
transform also has a ``fit``, with the same arguments, which returns what it learnt as a function of rows:

>>> scale = xd.prepare.minmax.fit([[0], [10]])
>>> scale([[5], [20]])
array([[0.5],
       [2. ]])

With ``columns=[...]`` only those are transformed, and the others pass through unchanged. With
``as_frame=True`` the result is a data frame of the input's library, with its names and any pandas index.
"""

from xpdist.prepare._baskets import itemsets, term_counts
from xpdist.prepare._binning import binarize, discretize
from xpdist.prepare._labels import one_hot
from xpdist.prepare._pca import pca
from xpdist.prepare._ranks import rank_scale
from xpdist.prepare._sampling import sample
from xpdist.prepare._scaling import minmax, zscore
from xpdist.prepare._selection import select

__all__ = [
    "binarize",
    "discretize",
    "itemsets",
    "minmax",
    "one_hot",
    "pca",
    "rank_scale",
    "sample",
    "select",
    "term_counts",
    "zscore",
]
