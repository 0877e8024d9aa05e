"""Operations as autograd functions. The derivative of each is another, so all orders and modes follow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from xpdist._autograd.batching import mapped
from xpdist._autograd.operations import Operation
from xpdist._base.arrays import Array, in_transform

# The operation and its two lists of row numbers come before the inputs.
FIRST_INPUT = 3


def eagerly(apply: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile may leave a transform to run eagerly, and would start tracing again inside `apply`."""
    return torch.compiler.disable(apply) if "torch._dynamo" in sys.modules else apply


def record(operation: Operation, *arrays: Array) -> Sequence[Array]:
    """``operation.run(*arrays)``, known to autograd and to torch.func."""
    if in_transform():
        return eagerly(_Transformed.apply)(operation, *arrays)
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return _Recorded.apply(operation, *arrays)
    return operation.run(*arrays)


def as_output(result: Array) -> Array:
    """Autograd restricts what may be done to an output that is a view, even of nothing but scratch."""
    return result.detach() if result._is_view() else result


def _outputs(operation: Operation, arrays: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(map(as_output, operation.run(*arrays)))


def _wanted(ctx: Any) -> tuple[int, ...]:
    return tuple([place for place, needed in enumerate(ctx.needs_input_grad[FIRST_INPUT:]) if needed])


def _save(ctx: Any, operation: Operation, arrays: Sequence[Array], result: Callable[[], Array]) -> None:
    ctx.operation, ctx.witness = operation, None
    ctx.save_for_forward(*arrays)
    if operation.order == "values":
        arrays = (*arrays, result() if operation.needs_values(_wanted(ctx)) else None)
    ctx.save_for_backward(*arrays)


def watched(ctx: Any, result: Array) -> Array:
    """`result` as it may be saved without forbidding changes in place, which `unchanged` then notices."""
    if result.is_inference():
        return None
    # The witness shares the result's count of changes, but must not keep its memory.
    ctx.witness = witness = result.detach()
    witness.data = result.new_empty(0)
    ctx.version = result._version
    return result.data


def unchanged(ctx: Any, values: Array) -> Array:
    """The saved `values`, or None if they have to be computed again."""
    if values is None or (ctx.witness is not None and ctx.witness._version != ctx.version):
        return None
    return values.detach() if values.requires_grad else values


def _backward(ctx: Any, *seeds: Array) -> tuple[Array, ...]:
    operation, arrays, wanted = ctx.operation, ctx.saved_tensors, _wanted(ctx)
    if operation.order == "values":
        *arrays, values = arrays
        seeds = (*seeds, unchanged(ctx, values))
    found = dict(zip(wanted, record(operation.reverse(wanted), *arrays, *seeds), strict=True))
    return tuple(map(found.get, range(-FIRST_INPUT, len(ctx.needs_input_grad) - FIRST_INPUT)))


def _jvp(ctx: Any, *changes: Array) -> tuple[Array, ...]:
    given = changes[FIRST_INPUT:]
    moving = tuple(
        place for place, change in enumerate(given) if change is not None and change.is_floating_point()
    )
    arrays = ctx.saved_tensors[: len(changes) - 1]
    return tuple(record(ctx.operation.forward(moving), *arrays, *(given[place] for place in moving)))


class _Recorded(torch.autograd.Function):
    """Without `setup_context`, whose use takes as long as a small call does."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *arrays: Array) -> tuple[Array, ...]:
        outputs = _outputs(operation, arrays)
        _save(ctx, operation, arrays, lambda: watched(ctx, outputs[0]))
        return outputs

    backward, jvp = staticmethod(_backward), staticmethod(_jvp)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *arrays: Array) -> tuple[Array, ...]:
        return _outputs(operation, arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Array]) -> None:
        _save(ctx, inputs[0], inputs[1:], lambda: output[0])

    @staticmethod
    def vmap(info: Any, axes: Any, operation: Operation, *arrays: Array) -> tuple[Any, Any]:
        size = info.batch_size
        if not size:
            # Kernels take no empty axis, so one place of zeros stands in.
            pairs = zip(arrays, axes[1:], strict=True)
            arrays = tuple(
                a if axis is None else a.sum(axis, keepdim=True, dtype=a.dtype) for a, axis in pairs
            )
        found = mapped(partial(record, operation), operation, arrays, axes[1:], size or 1)
        return found if size else tuple(each[:0] for each in found), (0,) * len(found)

    backward, jvp = staticmethod(_backward), staticmethod(_jvp)
