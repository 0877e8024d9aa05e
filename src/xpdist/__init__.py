"""Distances, neighbour search and clustering for NumPy, PyTorch, CuPy and JAX."""

import importlib
from typing import TYPE_CHECKING

from xpdist._api.contingency import contingency
from xpdist._api.explain import Explanation, explain
from xpdist._api.matrices import cdist, paired, pdist, similarity
from xpdist._api.reduce import reduce
from xpdist._api.search import knn, within
from xpdist._api.squareform import squareform
from xpdist._base.options import config
from xpdist._base.pickling import unpickle
from xpdist._index.index import Index
from xpdist._inputs.bits import Bits, pack_bits
from xpdist._inputs.fps import read_fps, write_fps
from xpdist._measures.base import Measure
from xpdist._measures.custom import custom
from xpdist._measures.gower import Gower
from xpdist._measures.registry import measure, measures
from xpdist._run.results import Contingency, Matches, Neighbours

__version__ = "0.2.0"

__all__ = [
    "Bits",
    "Contingency",
    "Explanation",
    "Gower",
    "Index",
    "Matches",
    "Measure",
    "Neighbours",
    "associations",
    "cdist",
    "check_metric",
    "cluster",
    "config",
    "contingency",
    "custom",
    "describe",
    "duplicates",
    "explain",
    "impute",
    "knn",
    "load",
    "measure",
    "measures",
    "pack_bits",
    "paired",
    "pdist",
    "plot",
    "prepare",
    "read_fps",
    "reduce",
    "save",
    "similarity",
    "squareform",
    "stats",
    "to_distance",
    "to_similarity",
    "unpickle",
    "within",
    "write_fps",
]

# These load when they are first used, which keeps the import quick.
if TYPE_CHECKING:
    from xpdist import cluster, plot, prepare, stats
    from xpdist._analysis.associations import associations
    from xpdist._analysis.axioms import check_metric
    from xpdist._analysis.conversions import to_distance, to_similarity
    from xpdist._analysis.describe import describe
    from xpdist._analysis.duplicates import duplicates
    from xpdist._analysis.impute import impute
    from xpdist._index.files import load, save
else:
    _HOMES = {"check_metric": "axioms", "to_distance": "conversions", "to_similarity": "conversions"}

    def __getattr__(name):
        if name in ("cluster", "plot", "prepare", "stats"):
            return importlib.import_module(f"xpdist.{name}")
        if name in ("load", "save"):
            return getattr(importlib.import_module("xpdist._index.files"), name)
        if name in __all__:
            return getattr(importlib.import_module(f"xpdist._analysis.{_HOMES.get(name, name)}"), name)
        raise AttributeError(f"module 'xpdist' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
