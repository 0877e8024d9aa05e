"""Tracing the `kernel` of `reduce`, an elementwise function of a pair's value."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    Precision,
    is_array,
    is_transformed,
    library,
    to_library,
    to_numpy,
)
from xpdist._base.recomputing import as_it_is_now
from xpdist._engines.reductions.aggregate import kernel_scalar
from xpdist._ir.nodes import Node, node, substitute
from xpdist._ir.tiled_vjp import VALUE
from xpdist._ir.tracing import AmbiguousError, TraceError, Tracer, as_real
from xpdist._measures.capture import numbers_in, traced
from xpdist._measures.custom import check_function

Function = Callable[[Namespace, Array], Array]


class Kernel(NamedTuple):
    """Either a graph with the values of its scalars, or a function that runs only on arrays."""

    graph: Node = VALUE
    scalars: tuple[Array | float, ...] = ()
    """The value of each `kernel_scalar`: arrays with one entry, and then numbers."""
    untraced: Function | None = None
    reason: str = ""
    """Why it cannot be traced."""


def _captured(place: int) -> Node:
    # This is no scalar yet, as the tracer takes a scalar exponent for a sign that the base is not negative.
    return node("accumulator", label=("captured", place))


def read_kernel(function: Any, xp: Namespace, device: Device, dtype: Precision) -> Kernel:
    """It is traced anew for each call, so it may use numbers and arrays that change in between."""
    if function is None:
        return Kernel()
    arrays: list[Array] = []

    def capture(array: Array) -> Node:
        place = next((place for place, seen in enumerate(arrays) if seen is array), len(arrays))
        arrays[place:] = arrays[place:] or [array]
        return _captured(place)

    def graph_of(tracer: Tracer) -> Node:
        return as_real(function(tracer, tracer.symbol(VALUE)))

    try:
        graph, reason = traced(graph_of, Tracer(dtype), capture), ""
    except AmbiguousError:
        raise
    except Exception as error:
        # Whatever fails on symbols may work on arrays. If it does not, the user sees that error.
        check_function("kernel", function, "xp", "d")
        graph, reason = None, f"tracing it raised {type(error).__name__}: {error}"
        reason = str(error) if isinstance(error, TraceError) else reason
    for array in arrays:
        if math.prod(array.shape) != 1:
            raise ValueError(
                f"kernel must be elementwise, but it uses an array of shape {tuple(array.shape)}; it may use "
                "numbers and arrays with one entry, and a term for each row of y goes in bias="
            )
    if graph is None:
        _require_elementwise(function, xp, device, dtype)
        return Kernel(untraced=as_it_is_now(function), reason=reason)
    graph, numbers = _with_scalars(graph, len(arrays))
    return Kernel(graph, (*arrays, *numbers))


@lru_cache(maxsize=256)
def _with_scalars(graph: Node, captured: int) -> tuple[Node, list[float]]:
    """The graph in which captured arrays and numbers are scalars, and the values of those numbers."""
    numbers = numbers_in(graph)
    leaves = [*map(_captured, range(captured)), *numbers]
    scalars = {leaf: kernel_scalar(place) for place, leaf in enumerate(leaves)}
    return substitute(graph, scalars), [number.label for number in numbers]


def _require_elementwise(function: Function, xp: Namespace, device: Device, dtype: Precision) -> None:
    """Raises if the score of a pair depends on the other pairs that the function is given with it."""
    sample = (np.random.default_rng(0).random((2, 2, 3)) * [[1], [9]]).astype(dtype)

    def scores(values: Array) -> Array:
        found = function(xp, to_library(values.copy(), xp, device))
        if not is_array(found):
            raise TypeError(f"kernel must return an array, not {type(found).__name__}")
        # If JAX is tracing an array that the function uses, only the shape can be checked.
        return np.zeros(found.shape) if is_transformed(found) else to_numpy(found).astype(dtype)

    # Under jax.jit, even the operations on a sample would only be recorded.
    at_once = sys.modules["jax"].ensure_compile_time_eval if library(xp) == "jax" else contextlib.nullcontext
    try:
        with at_once(), np.errstate(all="ignore"):
            together, alone = scores(sample), [scores(each) for each in sample.reshape(-1, 1, 1, 1)]
    except Exception as error:
        error.add_note("kernel cannot be traced, and this came of trying it on a small array of distances")
        raise
    fits = together.shape == sample.shape and all(each.shape == (1, 1, 1) for each in alone)
    if not fits or not np.allclose(together.ravel(), np.ravel(alone), 1e-3, 0, equal_nan=True):
        raise ValueError(
            "kernel must be elementwise, but this one treats a pair differently when it sees many pairs at "
            "once; compute anything like a mean or a median of the distances before the call"
        )
