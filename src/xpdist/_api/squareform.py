"""Converting between condensed and square distance matrices."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from xpdist import _llvm
from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import (
    ITEM_BYTES,
    Array,
    contiguous,
    device_of,
    dtype_name,
    in_transform,
    is_cheap_to_read,
    is_contiguous,
    is_host,
    is_symbolic,
    is_transformed,
    is_writable,
    namespace,
    plain_arithmetic,
    signature,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._base.cache import CACHE, keep
from xpdist._base.handles import findable
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options
from xpdist._engines import choice
from xpdist._engines.base import Squareform
from xpdist._inputs.plain import plain_array
from xpdist._inputs.reading import refuse_lazy

# Fewer entries than this are not worth loading the CPU's compiler for, if no other call has.
LEAST_COMPILED = 2**12


@findable
@hosted()
def squareform(d: Any, *, to: Literal["square", "condensed"] | None = None) -> Array:
    """A condensed vector as a square matrix with a zero diagonal, or a symmetric matrix condensed.

    Parameters
    ----------
    d
        A vector as from `pdist`, or a square matrix, whose diagonal is dropped.
    to
        The form wanted. It is needed only if `d` has leading axes, as the batched results of `pdist` do.

    Examples
    --------
    >>> xd.squareform([1.0, 3.0, 2.0])
    array([[0., 1., 3.],
           [1., 0., 2.],
           [3., 2., 0.]])
    """
    if is_symbolic(d):
        return as_operator("squareform", d=d, to=to)
    kind = signature(d)
    if kind is not None and (to is None or type(to) is str):
        key = "squareform", kind, to, current_options()
        if (copy := CACHE.get(key)) is not None and (result := copy(d)) is not None:
            return result
    else:
        key = None
    refuse_lazy(d, "d")
    d = plain_array(d, "d")
    xp = namespace(d)
    if to not in (None, "square", "condensed"):
        raise ValueError(f"to must be 'square' or 'condensed', not {to!r}")
    if not is_writable(xp) and not is_transformed(d):
        return to_library(squareform(to_numpy(d), to=to), xp, device_of(d))
    to_square = d.ndim > 0 and (to == "square" or (to is None and d.ndim == 1))
    n = _side_for(d.shape[-1]) if to_square else _side_of(tuple(d.shape))
    with plain_arithmetic(xp, device_of(d)):
        if (copy := _kernel_for(d, n, to_square)) is not None:
            if key is not None and is_contiguous(d):
                keep(key, copy)
            if (result := copy(contiguous(d))) is not None:
                return result
        return _to_square(d, n) if to_square else _to_condensed(d, n)


def _side_for(count: int) -> int:
    n = (1 + math.isqrt(1 + 8 * count)) // 2
    if n * (n - 1) // 2 != count:
        raise ValueError(
            f"d has {count} entries, but a condensed matrix has n * (n - 1) / 2, "
            f"such as {n * (n - 1) // 2} or {n * (n + 1) // 2}"
        )
    return n


def _side_of(shape: tuple[int, ...]) -> int:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(
            f"d must be a condensed vector or a square matrix, not of shape {shape}; "
            "for a batch of condensed vectors pass to='square'"
        )
    return shape[-1]


def _kernel_for(d: Array, n: int, to_square: bool) -> Squareform | None:
    xp, device, options = namespace(d), device_of(d), current_options()
    least = LEAST_COMPILED if is_host(xp, device) and not _llvm.load.cache_info().currsize else 1
    if n < 2 or math.prod(d.shape) < least:
        return None
    if options.engine == "portable" or dtype_name(d.dtype) not in ITEM_BYTES:
        return None
    if xp is not np and (tracks_gradient(d) or in_transform()):
        return None
    if isinstance(engine := choice.fused_engine(xp, device), str):
        return None
    lead, threads = tuple(d.shape[: -1 if to_square else -2]), options.for_library(xp).cores
    return engine.squareform(xp, lead, n, dtype_name(d.dtype), threads, square=to_square)


def _upper(like: Array, lead: tuple[int, ...], n: int) -> Array:
    xp = namespace(like)
    places = xp.arange(n, dtype=xp.int32, device=device_of(like))
    return xp.broadcast_to(places[:, None] < places, (*lead, n, n))


def _to_square(d: Array, n: int) -> Array:
    xp, lead = namespace(d), tuple(d.shape[:-1])
    if tracks_gradient(d):
        rows, columns = xp.triu_indices(n, n, 1, device=d.device)
        square = d.new_zeros((*lead, n * n)).index_copy(-1, rows * n + columns, d).unflatten(-1, (n, n))
        return square + square.mT
    if is_transformed(d):
        square = xp.zeros((*lead, n, n), dtype=d.dtype).at[(..., *xp.triu_indices(n, 1))].set(d)
        return square + square.mT
    upper, square = _upper(d, lead, n), xp.zeros((*lead, n, n), dtype=d.dtype, device=device_of(d))
    square[upper] = xp.reshape(d, (-1,))
    return xp.where(upper, square, square.mT)


def _to_condensed(d: Array, n: int) -> Array:
    xp, lead = namespace(d), tuple(d.shape[:-2])
    if is_cheap_to_read(d) and xp.any(unequal := d != d.mT):
        places = np.argwhere(to_numpy(unequal & ((d == d) | (d.mT == d.mT))))
        if places.size:
            *_, i, j = places[0]
            raise ValueError(
                f"d is not symmetric: entries [{i}, {j}] and [{j}, {i}] differ, and one would be lost. "
                "Average it with its transpose first."
            )
    if tracks_gradient(d):
        # A mask would make the shape depend on values, which vmap cannot follow.
        return d[(..., *xp.triu_indices(n, n, 1, device=d.device))]
    if is_transformed(d):
        return d[(..., *xp.triu_indices(n, 1))]
    return xp.reshape(d[_upper(d, lead, n)], (*lead, n * (n - 1) // 2))
