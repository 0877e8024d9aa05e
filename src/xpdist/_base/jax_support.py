"""What calls need of JAX itself. Nothing here is called unless the user has imported it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np


@cache
def _top_trace_finder() -> Callable[[Any], Any]:
    # It has moved between releases.
    modules = map(importlib.import_module, ("jax.extend.core", "jax.core"))
    return next(module.find_top_trace for module in modules if hasattr(module, "find_top_trace"))


def is_tracing() -> bool:
    """Whether `jit`, `grad`, `vmap` or another transform is running."""
    return type(_top_trace_finder()(())).__name__ != "EvalTrace"


def has_x64() -> bool:
    return bool(sys.modules["jax"].config.jax_enable_x64)


def with_x64() -> AbstractContextManager[Any]:
    """A block in which JAX has 64-bit types, and so narrows none of the indices and sums that need them."""
    jax = sys.modules["jax"]
    # Before release 0.8, JAX cannot compile a function that has them only in part. It warns as it narrows.
    return jax.enable_x64(True) if hasattr(jax, "enable_x64") else nullcontext()


def unknown_value_errors() -> tuple[type[Exception], ...]:
    """What JAX raises when Python asks for the value of an array that is being traced."""
    errors = sys.modules["jax"].errors
    return (
        errors.ConcretizationTypeError,
        errors.NonConcreteBooleanIndexError,
        errors.TracerArrayConversionError,
        errors.TracerIntegerConversionError,
    )


def checked_later(check: Callable[[Any], None], summary: Any, *results: Any) -> list[Any]:
    """`results`, which JAX computes only once `check` has seen the values of the small array `summary`."""
    jax = sys.modules["jax"]

    def passes(values: Any) -> Any:
        check(np.asarray(values))
        return np.ones(values.shape, bool)

    # A callback whose result is not used would be dropped.
    passed = jax.pure_callback(
        passes, jax.ShapeDtypeStruct(summary.shape, bool), summary, vmap_method="expand_dims"
    )
    return [jax.numpy.where(passed, result, 0) for result in results]
