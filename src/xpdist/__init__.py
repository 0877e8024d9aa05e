"""Similarity and distance measures and exact neighbour search for NumPy, PyTorch and CuPy."""

from xpdist._calls.explain import Explanation, explain
from xpdist._calls.index import Index
from xpdist._calls.matrices import cdist, paired, pdist, similarity
from xpdist._calls.results import Matches, Neighbours
from xpdist._calls.search import knn, within
from xpdist._calls.squareform import squareform
from xpdist._inputs.bits import Bits, pack_bits
from xpdist._measures.base import Measure
from xpdist._measures.gower import Gower
from xpdist._measures.registry import measure, measures
from xpdist._options import config

__version__ = "0.1.0"

__all__ = [
    "Bits",
    "Explanation",
    "Gower",
    "Index",
    "Matches",
    "Measure",
    "Neighbours",
    "cdist",
    "config",
    "explain",
    "knn",
    "measure",
    "measures",
    "pack_bits",
    "paired",
    "pdist",
    "similarity",
    "squareform",
    "within",
]
