"""Deciding whether kernels can reduce some columns, and loading them when they first can."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from xpdist._base.arrays import (
    Array,
    contiguous,
    from_host,
    is_symbolic,
    namespace,
    to_numpy,
    tracks_gradient,
)
from xpdist._base.options import current_options
from xpdist._llvm import machine_for

Statistic: TypeAlias = Literal["mean", "extremes", "squared", "absolute"]
"""The last two give the rows centre, drift, average and size of a `Spread`."""

# What a kernel may say of its columns.
OUT_OF_RANGE, INCOMPLETE = 1, 2

_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))


@cache
def _reducer() -> Callable[..., tuple[Any, int]]:
    from xpdist._statistics.kernels import reduced

    return reduced


def by_kernel(statistic: Statistic, x: Array, weights: Array | None = None) -> tuple[Array, bool] | None:
    """Its float64 rows, and whether no value is missing. None leaves the work to the array's library."""
    if 0 in x.shape or is_symbolic(x) or (machine := machine_for(x, current_options().engine)) is None:
        return None
    values = to_numpy(x)
    if values.dtype not in _DTYPES or (weights is not None and tracks_gradient(weights)):
        return None
    found, flags = _reducer()(
        machine, statistic, values, None if weights is None else contiguous(to_numpy(weights))
    )
    return None if flags & OUT_OF_RANGE else (from_host(found, namespace(x)), not flags & INCOMPLETE)
