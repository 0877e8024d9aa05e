"""The engine for sparse rows, whose work grows with the stored values and not with the features.

A total over a pair is split into what each row would give against an empty one, and a correction for
each feature that both have (`expansion`). An inverted index of some corpus rows finds those features
(`panels`). Where the parts cancel, the pair is redone over the union of its features (`pairs`).
"""

from functools import partial

from xpdist._engines.choice import Choice, choose
from xpdist._engines.job import Job
from xpdist._engines.sparse.engine import SparseEngine
from xpdist._engines.sparse.panels import portable_tile


def choose_sparse(job: Job, wanted: str, pairs: int) -> Choice:
    """Tiles are compiled wherever dense rows would be."""
    dense, reason = choose(job, wanted, None, pairs)
    if (machine := getattr(dense, "machine", None)) is None:
        return Choice(SparseEngine(dense.name, portable_tile), reason)
    from xpdist._engines.sparse.kernel import compiled_tile

    engine = SparseEngine(dense.name, partial(compiled_tile, machine))
    return Choice(engine, "the rows are sparse, and are compared through an inverted index")
