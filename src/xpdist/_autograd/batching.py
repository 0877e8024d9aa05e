"""The rules for torch.vmap, whose axis becomes more batches, or more listed pairs, of one operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from xpdist._autograd.operations import Operation
from xpdist._base.arrays import Array
from xpdist._ir.expressions import side_of

Axes = Sequence[int | None]
Apply = Callable[..., Sequence[Array]]


def in_front(array: Array, axis: int | None, size: int) -> Array:
    return array.expand(size, *array.shape) if axis is None else array.movedim(axis, 0)


def merged(array: Array, axis: int | None, size: int, batches: int) -> Array:
    """Flattens the mapped axis into the array's own first axis, which is broadcast to `batches`."""
    array = in_front(array, axis, size)
    return array.expand(size, batches, *array.shape[2:]).flatten(0, 1)


def first_length(array: Array, axis: int | None) -> int:
    """The length of the first axis that is not mapped."""
    return int(array.shape[axis == 0])


def one_by_one(apply: Apply, arrays: Sequence[Array], axes: Axes, size: int) -> tuple[Array, ...]:
    """Loops over the mapped axis. Kernels take only one value of some inputs, such as weights."""
    inputs = list(zip(arrays, axes, strict=True))
    each = ([a if at is None else a.select(at, i).contiguous() for a, at in inputs] for i in range(size))
    return tuple(map(torch.stack, zip(*(apply(*given) for given in each), strict=True)))


def mapped(
    apply: Apply, operation: Operation, arrays: Sequence[Array], axes: Axes, size: int
) -> tuple[Array, ...]:
    """The outputs of ``apply(*arrays)`` for each place along `axes`, stacked."""
    expression, listed = operation.expression, operation.kind == "listed"
    inputs = list(zip(arrays[2:], axes[2:], map(side_of, expression.leaves), strict=True))
    if expression.has_output_on("") or any(axis is not None and not side for _, axis, side in inputs):
        return one_by_one(apply, arrays, axes, size)
    lengths = [first_length(array, axis) for array, axis, _ in inputs[:2]]
    batches = lengths[lengths[0] == 1]

    def can_share(side: str, length: int) -> bool:
        if operation.same or expression.has_output_on(side) or (arrays[0] is None if listed else length != 1):
            return False
        return all(axis is None for _, axis, its in inputs if its == side)

    # An operand that is the same throughout, such as a large corpus, is not copied.
    shared = "b" if can_share("b", lengths[1]) else "a" if can_share("a", lengths[0]) else ""
    flat = [
        array
        if array is None or side in ("", shared)
        else merged(array, axis, size, first_length(array, axis) if listed else batches).contiguous()
        for array, axis, side in inputs
    ]
    numbers: list[Array] = [None, None]
    if arrays[0] is not None:
        for place, side in enumerate("ab"):
            firsts = torch.arange(size, device=arrays[0].device) * (lengths[place] * (side != shared))
            numbers[place] = (in_front(arrays[place], axes[place], size) + firsts[:, None]).flatten()
    found = []
    for value, like in zip(apply(*numbers, *flat), expression.shaped_as, strict=True):
        value = value.unflatten(0, (size, value.shape[0] // size))
        broadcast = not listed and like is not None and first_length(*inputs[like][:2]) != batches
        found.append(value.sum(1, keepdim=True) if broadcast else value)
    return tuple(found)
