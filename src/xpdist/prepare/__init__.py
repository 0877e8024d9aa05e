"""Transforms that make rows fit to be compared.

Each returns the transformed rows, in the input's library and on its device; a frame gives NumPy. Each
transform also has a ``fit``, with the same arguments, which returns what it learnt as a function of rows:

>>> scale = xd.prepare.minmax.fit([[0], [10]])
>>> scale([[5], [20]])
array([[0.5],
       [2. ]])
"""

from xpdist.prepare._baskets import itemsets, term_counts
from xpdist.prepare._binning import binarize, discretize
from xpdist.prepare._labels import one_hot
from xpdist.prepare._pca import pca
from xpdist.prepare._ranks import rank_scale
from xpdist.prepare._sampling import sample
from xpdist.prepare._scaling import minmax, zscore

__all__ = [
    "binarize",
    "discretize",
    "itemsets",
    "minmax",
    "one_hot",
    "pca",
    "rank_scale",
    "sample",
    "term_counts",
    "zscore",
]
