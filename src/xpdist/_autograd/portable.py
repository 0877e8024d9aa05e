"""Evaluating an expression with torch's own operations, on tiles small enough to stay in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from xpdist._base.arrays import Array
from xpdist._base.spans import concatenated, length, spans
from xpdist._engines.job import Job
from xpdist._engines.portable.store import LIVE_ARRAYS, tile_room
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.expressions import Expression, side_of
from xpdist._ir.nodes import walk

Chosen = Callable[[slice], tuple[Array, Array]]
"""The row numbers of some consecutive pairs."""


def _pairs_at_a_time(job: Job, expression: Expression, d: int) -> int:
    # Reverse mode holds on to about half of what it computes.
    live = max(sum(each.wide for each in walk(expression.printable)) // 2, LIVE_ARRAYS)
    return max(tile_room(job, live) // max(d, 1), 1)


def _evaluate(
    job: Job, expression: Expression, inputs: Sequence[Array], shape: tuple[int, ...]
) -> list[Array]:
    """Each root for all pairs and features of a tile of that `shape`, or for the pairs alone."""
    evaluate = Evaluator(job.xp, job.real, job.device, job.formula.parameters)
    found = evaluate(expression.printable, dict(zip(expression.leaves, inputs, strict=True)))
    return [
        value.expand(*shape[:-1], 1).squeeze(-1) if place is None else value.expand(shape)
        for value, place in zip(found, expression.shaped_as, strict=True)
    ]


def _sides(expression: Expression) -> list[str]:
    return ["ab" if place is None else side_of(expression.leaves[place]) for place in expression.shaped_as]


def _joined(job: Job, so_far: list[list[Array]], parts: Sequence[Array], kept: Sequence[bool]) -> None:
    """Appends the parts that are `kept` apart, and adds up the others.

    Nothing is written in place, which the vmap behind ``is_grads_batched=True`` would refuse.
    """
    for earlier, part, apart in zip(so_far, parts, kept, strict=True):
        earlier.append(part if apart or not earlier else earlier.pop() + part)


def on_matrix(job: Job, expression: Expression, inputs: Sequence[Array]) -> list[Array]:
    (x, y), sides = inputs[:2], _sides(expression)
    extent, d = ((y if x.shape[0] == 1 else x).shape[0], x.shape[1], y.shape[1]), x.shape[2]
    pairs = _pairs_at_a_time(job, expression, d)
    height = max(min(extent[1], max(math.isqrt(pairs), pairs // max(extent[2], 1))), 1)
    steps = pairs // max(extent[1] * extent[2], 1), height, pairs // height
    batched = [
        place is None or (side != "" and inputs[place].shape[0] == extent[0])
        for side, place in zip(sides, expression.shaped_as, strict=True)
    ]

    def window(array: Array, side: str, some: slice, rows: slice, columns: slice) -> Array:
        if array is None or not side:
            return array
        if side == "ab":
            return _narrowed(_narrowed(_narrowed(array, 0, some), 1, rows), 2, columns).unsqueeze(3)
        part = array if array.shape[0] == 1 else _narrowed(array, 0, some)
        return (
            _narrowed(part, 1, rows).unsqueeze(2) if side == "a" else _narrowed(part, 1, columns).unsqueeze(1)
        )

    def over(cuts: tuple[slice, ...]) -> list[Array]:
        axis = len(cuts)
        if axis == 3:
            tile = [
                window(a, side_of(leaf), *cuts) for a, leaf in zip(inputs, expression.leaves, strict=True)
            ]
            found = _evaluate(job, expression, tile, (*map(length, cuts), d))
            return list(map(_reduced, found, sides, batched))
        kept = batched if axis == 0 else ["ab"[axis - 1] in side for side in sides]
        so_far: list[list[Array]] = [[] for _ in sides]
        for cut in spans(extent[axis], steps[axis]):
            _joined(job, so_far, over((*cuts, cut)), kept)
        along = (axis if side == "ab" else min(axis, 1) for side in sides)
        return [concatenated(job.xp, parts, at) for parts, at in zip(so_far, along, strict=True)]

    return over(())


def _narrowed(array: Array, axis: int, cut: slice) -> Array:
    return array.narrow(axis, cut.start, length(cut))


def _reduced(value: Array, side: str, batched: bool) -> Array:
    if side == "ab":
        return value.contiguous()
    if not side:
        return value.sum((0, 1, 2))
    value = value.sum(2 if side == "a" else 1)
    return value if batched else value.sum(0, keepdim=True)


def on_pairs(
    job: Job, expression: Expression, inputs: Sequence[Array], count: int, chosen: Chosen | None
) -> list[Array]:
    sides, d = _sides(expression), inputs[0].shape[1]
    # A row may be in very many pairs, which are added one after another. Apple's GPUs have no float64.
    adding = torch.float32 if job.device.type == "mps" else torch.float64
    scattered = [chosen is not None and side in ("a", "b") for side in sides]
    so_far: list[list[Array]] = [[] for _ in sides]
    for some in spans(count, _pairs_at_a_time(job, expression, d)):
        numbers = {} if chosen is None else dict(zip("ab", chosen(some), strict=True))
        tile = []
        for array, side in zip(inputs, map(side_of, expression.leaves), strict=True):
            if array is not None and side:
                array = array.index_select(0, numbers[side]) if side in numbers else _narrowed(array, 0, some)
            tile.append(array.unsqueeze(1) if array is not None and side == "ab" else array)
        found = _evaluate(job, expression, tile, (length(some), d))
        for place, (value, side, parts) in enumerate(zip(found, sides, so_far, strict=True)):
            if scattered[place]:
                shape = inputs[expression.shaped_as[place] or 0].shape
                total = parts.pop() if parts else value.new_zeros(shape, dtype=adding)
                parts.append(_added_at(total, numbers[side], value))
            else:
                _joined(job, [parts], [value.contiguous() if side else value.sum(0)], [bool(side)])
    return [concatenated(job.xp, parts).to(job.real) for parts in so_far]


def _added_at(total: Array, numbers: Array, rows: Array) -> Array:
    """Of torch's two ways to add rows, each device has one that always does so in the same order."""
    if total.is_cpu:
        return total.index_add_(0, numbers, rows.to(total.dtype))
    return total.index_put_((numbers,), rows.to(total.dtype), accumulate=True)


def on_condensed(job: Job, expression: Expression, inputs: Sequence[Array]) -> list[Array]:
    batches, n, d = inputs[0].shape
    size, row = n * (n - 1) // 2, torch.arange(n, device=job.device)
    starts = row * (2 * n - row - 1) // 2

    def chosen(some: slice) -> tuple[Array, Array]:
        place = torch.arange(some.start, some.stop, device=job.device)
        first, place = place // max(size, 1) * n, place % max(size, 1)
        left = torch.searchsorted(starts, place, right=True) - 1
        return first + left, first + left + 1 + place - starts[left]

    flat = [
        a if a is None or not side else a.reshape((batches * size,) if side == "ab" else (batches * n, d))
        for a, side in zip(inputs, map(side_of, expression.leaves), strict=True)
    ]
    found = on_pairs(job, expression, flat, batches * size, chosen)
    shapes = ((batches, size) if place is None else inputs[place].shape for place in expression.shaped_as)
    return [value.reshape(shape) for value, shape in zip(found, shapes, strict=True)]
