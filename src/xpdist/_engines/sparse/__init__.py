"""The engine for sparse rows, whose work grows with the stored values and not with the features.

Each sum over a pair is split into what each row would give against an empty row, and a correction for each
feature that both rows store (expansion.py). An inverted index of a panel of corpus rows finds those features
(producer.py). Pairs whose parts cancel are recomputed with more care (listed.py).
"""

from functools import cache

from xpdist._engines.base import Engine


class SparseEngine(Engine):
    """Rows are `SparseView`s, and a job's graph is for float64."""

    package, reducers = __package__, ("store", "top_k", "threshold")
    probing = "top_k", "threshold"

    def __init__(self, dense: Engine) -> None:
        """It compiles kernels if the engine that was chosen for dense rows does, and otherwise uses NumPy."""
        self.name, self.machine = dense.name, getattr(dense, "machine", None)


beside = cache(SparseEngine)
