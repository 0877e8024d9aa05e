"""A product that is 0 wherever either factor is, even if the other is NaN. Importing this module imports JAX.

A pair that is filtered out has a cotangent of 0, and may have a slope of NaN. JAX can transpose only what it
knows to be linear, which `where` on the cotangent is not, so the product has to be a primitive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xpdist._base.arrays import Array

_PRODUCT = Primitive("xpdist_product")


def product(first: Array, second: Array) -> Array:
    # Besides broadcasting, this gives both factors the axes along which either varies under `shard_map`.
    return _PRODUCT.bind(first * jnp.ones_like(second), second * jnp.ones_like(first))


def _computed(first: Array, second: Array) -> Array:
    return jnp.where((first == 0) | (second == 0), 0, first * second)


def _jvp(factors: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
    terms = zip(factors, reversed(changes), strict=True)
    first, *others = (product(factor, change) for factor, change in terms if type(change) is not ad.Zero)
    return product(*factors), sum(others, first)


def _transpose(cotangent: Array, known: Array, linear: Array) -> Any:
    if ad.is_undefined_primal(known):
        return _transpose(cotangent, linear, known)[::-1]
    return None, None if type(cotangent) is ad.Zero else product(known, cotangent)


def _batch(factors: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    moved = (a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(factors, axes, strict=True))
    return product(*moved), 0


_PRODUCT.def_impl(_computed)
_PRODUCT.def_abstract_eval(lambda first, second: second if first.weak_type else first)
ad.primitive_jvps[_PRODUCT] = _jvp
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _batch
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_computed, multiple_results=False))
