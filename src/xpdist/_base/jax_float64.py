"""Work in float64 inside a JAX program that has 64-bit types switched off.

Switching them on while the work is traced is not enough. JAX differentiates, transposes and batches the
traced steps later, when they are off again, and then narrows those steps to float32. So the work becomes one
primitive, whose every rule switches them on. Importing this module imports JAX.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from xpdist._base.arrays import Array
from xpdist._base.jax_support import unknown_value_errors, with_x64

T = TypeVar("T")
Run = Callable[..., Sequence[Array]]

_FLOAT64 = Primitive("xpdist_float64")
_FLOAT64.multiple_results = True


def in_float64(work: Callable[[], T]) -> T:
    """The arrays that `work` gives. It takes its inputs from around it."""
    try:
        return _as_primitive(work)
    except unknown_value_errors():
        # Under `grad` alone, the work may read values. It is then differentiated as it runs.
        return work()


def _as_primitive(work: Callable[[], T]) -> T:
    with with_x64():
        traced, shapes = jax.make_jaxpr(work, return_shape=True)()
        places = [place for place, each in enumerate(traced.consts) if isinstance(each, jax.Array)]
        constants = _with(traced.consts, places, [None] * len(places))
        steps = traced.jaxpr

        def run(*inputs: Array) -> Sequence[Array]:
            with with_x64():
                return jaxpr_as_fun(ClosedJaxpr(steps, _with(constants, places, inputs)))()

        results = _FLOAT64.bind(*(traced.consts[at] for at in places), run=run, types=tuple(traced.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """`values` with `others` at these `places`."""
    replaced = dict(zip(places, others, strict=True))
    return [replaced.get(place, value) for place, value in enumerate(values)]


def _between(run: Run, inputs: Sequence[Array], varied: Sequence[int], kept: Sequence[int]) -> Run:
    """`run` as a function from its `varied` inputs to its `kept` results."""

    def part(*own: Array) -> list[Array]:
        results = run(*_with(inputs, varied, own))
        return [results[place] for place in kept]

    return part


def _jvp(inputs: Sequence[Array], changes: Sequence[Array], *, run: Run, types: Sequence[Any]) -> Any:
    varied = [place for place, change in enumerate(changes) if type(change) is not ad.Zero]
    reals = [place for place, kind in enumerate(types) if kind.dtype.kind == "f"]
    at, along = ([each[place] for place in varied] for each in (inputs, changes))
    moved = _as_primitive(lambda: jax.jvp(_between(run, inputs, varied, reals), at, along)[1])
    zeros = [ad.Zero(kind.to_tangent_aval()) for kind in types]
    return _as_primitive(partial(run, *inputs)), _with(zeros, reals, moved)


def _transpose(cotangents: Sequence[Array], *inputs: Array, run: Run, types: Sequence[Any]) -> Any:
    linear = [place for place, each in enumerate(inputs) if ad.is_undefined_primal(each)]
    given = [place for place, each in enumerate(cotangents) if type(each) is not ad.Zero]

    def pulled_back() -> Sequence[Array]:
        zeros = [jax.numpy.zeros(inputs[place].aval.shape, inputs[place].aval.dtype) for place in linear]
        return jax.vjp(_between(run, inputs, linear, given), *zeros)[1]([cotangents[at] for at in given])

    return _with([None] * len(inputs), linear, _as_primitive(pulled_back))


def _batch(inputs: Sequence[Array], axes: Sequence[int | None], *, run: Run, types: Sequence[Any]) -> Any:
    return _as_primitive(partial(jax.vmap(run, tuple(axes)), *inputs)), [0] * len(types)


def _lower(*arguments: Any, run: Run, types: Sequence[Any]) -> Any:
    with with_x64():
        return mlir.lower_fun(run, multiple_results=True)(*arguments)


_FLOAT64.def_impl(lambda *inputs, run, types: run(*inputs))
_FLOAT64.def_abstract_eval(lambda *inputs, run, types: types)
ad.primitive_jvps[_FLOAT64] = _jvp
ad.primitive_transposes[_FLOAT64] = _transpose
batching.primitive_batchers[_FLOAT64] = _batch
mlir.register_lowering(_FLOAT64, _lower)
