"""Reading the arguments of `reduce` that say what is added up."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, get_args

import numpy as np

from xpdist._base.arrays import Array, dtype_name, to_numpy
from xpdist._engines.pairs import Shape
from xpdist._engines.reductions.partial import Labels, Op
from xpdist._inputs.plain import is_real, plain_array
from xpdist._inputs.reading import is_lazy

OPS = get_args(Op)


class Terms(NamedTuple):
    """The arrays are still in the user's library and dtype, with their own leading axes."""

    op: Op
    kernel: Any
    """The user's function or None, or a `Kernel` that has been read already."""
    bias: Array | None
    values: Array | None
    by: Labels | None
    labels: int
    """How many `by` has, or 1."""

    def check(self, lead: Shape, m: int) -> None:
        """Raises unless the arrays suit `m` rows of y with those leading axes."""
        for name, array, tail in (("bias", self.bias, "m"), ("values", self.values, "m, c")):
            if array is None:
                continue
            shape, place = tuple(array.shape), array.ndim - len(tail.split())
            sizes = zip(shape[:place][::-1], lead[::-1], strict=False)
            if not (0 <= place <= len(lead) and shape[place] == m and all(a in (1, b) for a, b in sizes)):
                axes = f"leading axes that broadcast to {lead}" if lead else "no leading axes, like the rows"
                hint = "; for one number a row, pass values[..., None]" if shape[-1:] == (m,) else ""
                raise ValueError(
                    f"{name} must have shape (..., {tail}) with m = {m} and {axes}, not {shape}"
                    + hint * (name == "values")
                )
        if self.by is not None and self.by.shape != (m,):
            raise ValueError(f"by must hold one label for each of {m} rows, not shape {self.by.shape}")

    def tail(self) -> Shape:
        """The axes of the result after that of the queries."""
        if self.values is not None:
            return (self.values.shape[-1],)
        return () if self.by is None else (self.labels,)


def check_op(op: Any, kernel: Any, values: Any, by: Any, similarity: bool) -> None:
    """Raises unless `op` goes with those of the arguments that are not None."""
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    if op == "softmax" and values is None:
        raise ValueError("op='softmax' needs values= to average; for its normaliser, use op='logsumexp'")
    if values is not None and op not in ("sum", "softmax"):
        raise ValueError(f"values goes with op='sum' or op='softmax', not op={op!r}")
    if values is not None and by is not None:
        raise ValueError("values and by cannot be combined; make one call for each label, with mask=")
    if op in ("logsumexp", "softmax") and kernel is None and not similarity:
        raise ValueError(
            f"op={op!r} on distances would favour the farthest rows; pass a kernel such as "
            "kernel=lambda xp, d: -d, or similarity=True"
        )


def read_terms(op: Any, kernel: Any, bias: Any, values: Any, by: Any, similarity: bool) -> Terms:
    check_op(op, kernel, values, by, similarity)
    by = None if by is None else _labels(by)
    count = 1 if by is None else int(by.max(initial=-1)) + 1
    return Terms(op, kernel, _numbers("bias", bias), _numbers("values", values), by, count)


def _numbers(name: str, given: Any) -> Array | None:
    if given is None:
        return None
    array = plain_array(given, name)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, not {dtype_name(array.dtype)}")
    return array


def _labels(given: Any) -> Labels:
    if is_lazy(given):
        raise TypeError("by sets the shape of the result, so it cannot be lazy; pass by.compute()")
    array = plain_array(given, "by")
    if not dtype_name(array.dtype).startswith(("int", "uint", "long", "ulong")) and math.prod(array.shape):
        raise TypeError(
            f"by must be integers from 0 up, not {dtype_name(array.dtype)}; "
            "np.unique(labels, return_inverse=True) numbers other labels"
        )
    try:
        labels = to_numpy(array).astype(np.int64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "by sets the shape of the result, so it cannot be mapped by vmap or traced by jit; "
            "make it a constant of the function, such as a NumPy array"
        ) from error
    if labels.min(initial=0) < 0:
        raise ValueError(f"by must be labels from 0 up, not {labels.min()}; to leave rows out, use mask=")
    return labels
