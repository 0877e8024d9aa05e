"""The commonest step of a training loop: a matrix of two sets of rows, and then its first gradients.

Small ones are bound by Python's time, so all that their shapes decide is decided once. Views that added and
removed a batch axis around the general function would also be three more steps of the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from xpdist._autograd.functions import as_output, record, unchanged, watched
from xpdist._autograd.operations import KNOWN_VALUES, Operation, derivative_by, is_legacy_batched
from xpdist._base.arrays import Array, in_transform
from xpdist._engines.backward import with_batch_axis

_WANTED = {(False, False): (), (True, False): (0,), (False, True): (1,), (True, True): (0, 1)}


def is_plain_autograd() -> bool:
    return not in_transform() and forward_ad._current_level < 0 and KNOWN_VALUES.get() is None


class Unbatched:
    """A matrix operation with backward kernels and no column parameters, for rows of fixed shapes."""

    def __init__(self, operation: Operation) -> None:
        self.operation, self.matrix = (
            operation,
            operation.engine.repeated_matrix(operation.job, operation.same),
        )
        self._kernels: dict[tuple[int, ...], Callable[..., list[Array]] | None] = {}

    def __call__(self, x: Array, y: Array | None) -> Array:
        return _Matrix.apply(self, x, x if y is None else y)

    def gradients(
        self, wanted: tuple[int, ...], x: Array, y: Array, seed: Array, values: Array
    ) -> list[Array]:
        if wanted not in self._kernels:
            job, backward = self.operation.job, self.operation.engine.backward
            assert backward is not None
            derivative = derivative_by(job.graph, wanted)
            complete = len(derivative.pulls) == len(wanted)
            self._kernels[wanted] = backward.unbatched(job, derivative) if complete else None
        kernels = self._kernels[wanted]
        unusual = is_legacy_batched(seed) or seed.is_neg() or seed._is_zerotensor()
        if kernels is None or unusual or torch.is_grad_enabled() or not is_plain_autograd():
            arrays = with_batch_axis(x, y, seed, values)
            return [each.squeeze(0) for each in record(self.operation.reverse(wanted), None, None, *arrays)]
        # Hooks on saved tensors may hand them back in another layout.
        left = x.contiguous()
        return kernels(left, left if self.operation.same else y.contiguous(), seed, values)


class _Matrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Unbatched, x: Array, y: Array) -> Array:
        values = as_output(step.matrix(x, y))
        ctx.step = step
        ctx.wanted = wanted = _WANTED[ctx.needs_input_grad[1:]]
        ctx.save_for_backward(x, y, watched(ctx, values) if step.operation.needs_values(wanted) else None)
        return values

    @staticmethod
    def backward(ctx: Any, seed: Array) -> tuple[Array, ...]:
        (x, y, values), wanted = ctx.saved_tensors, ctx.wanted
        found = ctx.step.gradients(wanted, x, y, seed, unchanged(ctx, values))
        return None, found[0] if 0 in wanted else None, found[-1] if 1 in wanted else None
