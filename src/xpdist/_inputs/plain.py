"""Reading any argument as a dense array whose operators mean what they usually do."""

from __future__ import annotations

import sys
from itertools import chain
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    device_of,
    dtype_name,
    is_array,
    is_instance,
    is_symbolic,
    library,
    memory_fault,
    namespace,
)


def is_sparse(data: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and scipy.issparse(data)


def is_series(data: object) -> bool:
    return is_instance(data, "pandas", "Series")


def is_real(dtype: Any) -> bool:
    """Whether `dtype`, of any library, holds real numbers or booleans."""
    return dtype_name(dtype).startswith(("bool", "int", "uint", "long", "ulong", "float", "bfloat"))


def plain_array(value: Any, name: str) -> Array:
    """An array stays in its library. Lists, Series and frames become NumPy arrays, of numbers if they can."""
    if isinstance(value, np.ndarray):
        _refuse_masked(value, name, name)
        return np.asarray(value)
    if is_sparse(value):
        raise TypeError(f"{name} must be dense, not a sparse matrix; pass {name}.toarray()")
    if is_array(value):
        torch = sys.modules.get("torch")
        return _plain_tensor(torch, value, name) if torch and isinstance(value, torch.Tensor) else value
    if (joined := stacked(value, name)) is not None:
        return joined
    try:
        array = np.asarray(value)
        # Nullable columns arrive as objects, even if no value is missing.
        return np.asarray(array.tolist()) if array.dtype == object and array.size else array
    except ValueError as error:
        raise ValueError(f"{name} must be a list of entries that all have the same shape: {error}") from None


def stacked(items: Any, name: str) -> Array | None:
    """A list of tensors, or of another library's arrays, as one. None leaves `items` for NumPy to read.

    Raises if NumPy would drop masks or labels that matter.
    """
    if not isinstance(items, list | tuple) or not items:
        return None
    rows, kinds = items, set(map(type, items))
    while kinds <= {list, tuple} and rows[0] and not np.isscalar(rows[0][0]):
        rows = list(chain.from_iterable(rows))
        kinds = set(map(type, rows))
    if any(hasattr(kind, "filled") for kind in kinds):
        for row in rows:
            _refuse_masked(row, f"a row of {name}", "each row")
    if any(hasattr(kind, "reindex") for kind in kinds):
        _refuse_reordered([row.index for row in rows if is_series(row)], name)
    if not is_array(rows[0]) or (xp := namespace(rows[0])) is np or library(xp) == "dask":
        return None
    if not all(is_array(row) and namespace(row) is xp for row in rows):
        return None
    parts = [plain_array(item, f"{name}[{place}]") for place, item in enumerate(items)]
    for what, found in ("shape", [tuple(p.shape) for p in parts]), ("device", list(map(device_of, parts))):
        known = [each for each in found if each is not None]
        if odd := [each for each in known if each != known[0]]:
            raise ValueError(f"the rows of {name} must all have the same {what}, not {known[0]} and {odd[0]}")
    return xp.stack(parts)


def _refuse_masked(value: Any, subject: str, name: str) -> None:
    if is_instance(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
        raise TypeError(
            f"{subject} is a masked array, whose mask would be ignored; pass {name}.filled(value), where "
            "np.nan is a missing number"
        )


def _refuse_reordered(indexes: list[Any], name: str) -> None:
    """Series with other numbers or dates as labels, such as windows of one time series, go by position."""
    for index in indexes[1:]:
        first = indexes[0]
        named = first.inferred_type == index.inferred_type == "string"
        if not index.equals(first) and (named or set(index) == set(first)):
            raise ValueError(
                f"{name} is a list of Series whose labels differ, or come in different orders; pass "
                f"pd.DataFrame({name}) to match them by label, or each one's .to_numpy() to go by position"
            )


def _plain_tensor(torch: Any, tensor: Array, name: str) -> Array:
    """`tensor`, or an equal one, whose memory kernels can safely read."""
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; pass one of its parts at a time")
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"{name} is a {tensor.layout} tensor; pass {name}.to_dense(), or sparse rows as a SciPy matrix"
        )
    if is_symbolic(tensor):
        return tensor
    fault = memory_fault(tensor)
    if fault == "short":
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but its storage has been freed or shrunk, as happens "
            "to sharded and offloaded parameters; pass it while it holds its values"
        )
    if fault == "absent" or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__} that does not keep its values in memory of its own, as "
            "functional, distributed and masked tensors do not; pass the plain tensor that it stands for"
        )
    if fault == "zeros":
        # Autograd's ZeroTensor has no memory at all, and cloning a view of one crashes torch.
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) + tensor
    return tensor.clone() if fault == "misaligned" else tensor
