"""Similarity and distance measures and exact neighbour search for NumPy, PyTorch and CuPy."""

from xpdist._calls.contingency import Contingency, contingency
from xpdist._calls.explain import Explanation, explain
from xpdist._calls.index import Index
from xpdist._calls.matrices import cdist, paired, pdist, similarity
from xpdist._calls.results import Matches, Neighbours
from xpdist._calls.search import knn, within
from xpdist._calls.squareform import squareform
from xpdist._inputs.bits import Bits, pack_bits
from xpdist._inputs.fps import read_fps
from xpdist._measures.base import Measure
from xpdist._measures.custom import custom
from xpdist._measures.gower import Gower
from xpdist._measures.registry import measure, measures
from xpdist._options import config

__version__ = "0.1.0"

__all__ = [
    "Bits",
    "Contingency",
    "Explanation",
    "Gower",
    "Index",
    "Matches",
    "Measure",
    "Neighbours",
    "cdist",
    "config",
    "contingency",
    "custom",
    "explain",
    "knn",
    "measure",
    "measures",
    "pack_bits",
    "paired",
    "pdist",
    "read_fps",
    "similarity",
    "squareform",
    "within",
]
