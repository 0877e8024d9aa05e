"""Reading any argument as a dense array whose operators mean what they usually do."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, is_array


def is_sparse(data: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and scipy.issparse(data)


def plain_array(value: Any, name: str) -> Array:
    """An array stays in its library. Lists, Series and frames become NumPy arrays, of numbers if they can."""
    if isinstance(value, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked is not None and masked.is_masked(value):
            raise TypeError(
                f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(value), where "
                "np.nan is a missing number"
            )
        return np.asarray(value)
    if is_sparse(value):
        raise TypeError(f"{name} must be dense, not a sparse matrix; pass {name}.toarray()")
    if is_array(value):
        _check_layout(value, name)
        return value
    try:
        array = np.asarray(value)
        # Nullable columns arrive as objects, even if no value is missing.
        return np.asarray(array.tolist()) if array.dtype == object and array.size else array
    except ValueError as error:
        raise ValueError(f"{name} must be a list of entries that all have the same shape: {error}") from None


def _check_layout(array: Array, name: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return
    if array.is_nested:
        raise TypeError(f"{name} is a nested tensor; pass one of its parts at a time")
    if array.layout is not torch.strided:
        raise TypeError(
            f"{name} is a {array.layout} tensor; pass {name}.to_dense(), or sparse rows as a SciPy matrix"
        )
