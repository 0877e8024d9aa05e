"""The engine for sparse rows, whose work grows with the stored values and not with the features.

A total over a pair is split into what each row would give against an empty one, and a correction for
each feature that both have (`expansion`). An inverted index of some corpus rows finds those features
(`panels`, `compiled`). Where the parts cancel, as they do if all rows share a large feature, the pair is
redone with exact sums. What is still in doubt is computed over the union of its features (`pairs`).
"""

from functools import partial

from xpdist._engines.base import Engine
from xpdist._engines.sparse.engine import SparseEngine
from xpdist._engines.sparse.panels import PortableSparse


def beside(dense: Engine) -> Engine:
    """The engine whose tiles are compiled if those of `dense` are."""
    if (machine := getattr(dense, "machine", None)) is None:
        return SparseEngine(dense.name, PortableSparse)
    from xpdist._engines.sparse.compiled import CompiledSparse

    return SparseEngine(dense.name, partial(CompiledSparse, machine))
