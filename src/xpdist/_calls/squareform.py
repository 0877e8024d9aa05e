"""Converting between condensed and square distance matrices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from xpdist._arrays import (
    ITEM_BYTES,
    Array,
    contiguous,
    device_of,
    dtype_name,
    from_host,
    is_cheap_to_read,
    is_symbolic,
    is_writable,
    namespace,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._calls.symbolic import as_operator
from xpdist._engines.choice import host_machine
from xpdist._inputs.plain import plain_array
from xpdist._inputs.reading import refuse_lazy
from xpdist._options import current_options, usable_cores

if TYPE_CHECKING:
    from xpdist._engines.cpu.jit.machine import Machine

# Fewer entries than this are not worth loading the compiler for.
LEAST_COMPILED = 2**12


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
    refuse_lazy(d, "d")
    d = plain_array(d, "d")
    xp, shape = namespace(d), tuple(d.shape)
    if to not in (None, "square", "condensed"):
        raise ValueError(f"to must be 'square' or 'condensed', not {to!r}")
    if not is_writable(xp):
        return to_library(squareform(to_numpy(d), to=to), xp, device_of(d))
    if d.ndim > 0 and (to == "square" or (to is None and d.ndim == 1)):
        return _to_square(d)
    if d.ndim < 2 or shape[-1] != shape[-2]:
        raise ValueError(
            f"d must be a condensed vector or a square matrix, not of shape {shape}; "
            "for a batch of condensed vectors pass to='square'"
        )
    return _to_condensed(d)


def _machine_for(d: Array) -> Machine | None:
    worth_it = math.prod(d.shape) >= LEAST_COMPILED and dtype_name(d.dtype) in ITEM_BYTES
    return host_machine(d, current_options().engine) if worth_it else None


def _threads() -> int:
    return current_options().threads or usable_cores()


def _upper(like: Array, lead: tuple[int, ...], n: int) -> Array:
    xp = namespace(like)
    places = xp.arange(n, dtype=xp.int32, device=device_of(like))
    return xp.broadcast_to(places[:, None] < places, (*lead, n, n))


def _to_square(d: Array) -> Array:
    xp, lead, count = namespace(d), tuple(d.shape[:-1]), d.shape[-1]
    n = (1 + math.isqrt(1 + 8 * count)) // 2
    if n * (n - 1) // 2 != count:
        raise ValueError(
            f"d has {count} entries, but a condensed matrix has n * (n - 1) / 2, "
            f"such as {n * (n - 1) // 2} or {n * (n + 1) // 2}"
        )
    if (machine := _machine_for(d)) is not None:
        from xpdist._engines.cpu.copying import squared

        return from_host(squared(machine, contiguous(to_numpy(d)), n, _threads()), xp)
    if tracks_gradient(d):
        rows, columns = xp.triu_indices(n, n, 1, device=d.device)
        square = d.new_zeros((*lead, n * n)).index_copy(-1, rows * n + columns, d).unflatten(-1, (n, n))
        return square + square.mT
    upper, square = _upper(d, lead, n), xp.zeros((*lead, n, n), dtype=d.dtype, device=device_of(d))
    square[upper] = xp.reshape(d, (-1,))
    return xp.where(upper, square, square.mT)


def _to_condensed(d: Array) -> Array:
    xp, lead, n = namespace(d), tuple(d.shape[:-2]), d.shape[-1]
    if (machine := _machine_for(d)) is not None:
        from xpdist._engines.cpu.copying import condensed_if_symmetric

        if (condensed := condensed_if_symmetric(machine, contiguous(to_numpy(d)), _threads())) is not None:
            return from_host(condensed, xp)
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
    return xp.reshape(d[_upper(d, lead, n)], (*lead, n * (n - 1) // 2))
