"""Random samples that are the same in every run, so that a search to a stated recall repeats."""

from __future__ import annotations

import numpy as np

from xpdist._inputs.labels import HostArray


def drawn(total: int, count: int, seed: int = 0) -> HostArray:
    """Up to `count` distinct numbers below `total`, in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(total, min(count, total), replace=False))
