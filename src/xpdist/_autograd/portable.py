"""Evaluating an expression with torch's own operations, on tiles small enough to stay in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from xpdist._base.arrays import Array
from xpdist._base.spans import concatenated, length, spans
from xpdist._engines.job import Job
from xpdist._engines.pairs import Shape
from xpdist._engines.portable.store import LIVE_ARRAYS, tile_room
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.expressions import Expression, side_of
from xpdist._ir.nodes import walk

Chosen = Callable[[slice], tuple[Array, Array]]
"""Gives the row numbers of some consecutive pairs."""


def _pairs_at_a_time(job: Job, expression: Expression, d: int) -> int:
    # Reverse mode holds on to about half of what it computes.
    live = max(sum(each.wide for each in walk(expression.printable)) // 2, LIVE_ARRAYS)
    return max(tile_room(job, live) // max(d, 1), 1)


def _evaluate(job: Job, expression: Expression, inputs: Sequence[Array], shape: Shape) -> list[Array]:
    """Each root for all pairs and features of a tile of that `shape`. Outputs for pairs have one feature."""
    evaluate = Evaluator(job.xp, job.real, job.device, job.formula.parameters)
    found = evaluate(expression.printable, dict(zip(expression.leaves, inputs, strict=True)))
    widths = (1 if place is None else shape[-1] for place in expression.shaped_as)
    return [value.expand(*shape[:-1], width) for value, width in zip(found, widths, strict=True)]


def on_matrix(job: Job, expression: Expression, inputs: Sequence[Array]) -> list[Array]:
    """Every array is viewed with the axes (batch, row of x, row of y, feature), some of them of length 1."""
    new_axes = ({"a": [2], "b": [1], "ab": [3], "": [0, 0, 0]}[side_of(leaf)] for leaf in expression.leaves)
    given = zip(inputs, new_axes, strict=True)
    views: list[Array] = [a if a is None else reduce(torch.unsqueeze, axes, a) for a, axes in given]
    *extent, d = np.broadcast_shapes(views[0].shape, views[1].shape)
    pairs = _pairs_at_a_time(job, expression, d)
    height = max(min(extent[1], max(math.isqrt(pairs), pairs // max(extent[2], 1))), 1)
    steps = pairs // max(extent[1] * extent[2], 1), height, pairs // height
    shapes = [(*extent, 1) if place is None else views[place].shape for place in expression.shaped_as]
    summed = [[axis for axis in range(3) if shape[axis] != extent[axis]] for shape in shapes]

    def over(arrays: list[Array], sizes: Shape) -> list[Array]:
        if (axis := len(sizes)) == 3:
            found = zip(_evaluate(job, expression, arrays, (*sizes, d)), summed, strict=True)
            return [value.sum(axes, keepdim=True) if axes else value.contiguous() for value, axes in found]
        # Nothing is written in place, which the vmap behind ``is_grads_batched=True`` would refuse.
        outputs: list[list[Array]] = [[] for _ in shapes]
        for cut in spans(extent[axis], steps[axis]):
            window = axis, cut.start, length(cut)
            some = [a if a is None or a.shape[axis] == 1 else a.narrow(*window) for a in arrays]
            for parts, part, axes in zip(outputs, over(some, (*sizes, length(cut))), summed, strict=True):
                parts.append(parts.pop() + part if parts and axis in axes else part)
        return [concatenated(job.xp, parts, axis) for parts in outputs]

    return _shaped(expression, inputs, over(views, ()), extent)


def _shaped(expression: Expression, inputs: Sequence[Array], found: list[Array], pairs: Any) -> list[Array]:
    """Gives each output the shape of its input, or else the shape of the `pairs`."""
    shapes = (pairs if place is None else inputs[place].shape for place in expression.shaped_as)
    return [value.reshape(shape) for value, shape in zip(found, shapes, strict=True)]


def on_pairs(
    job: Job, expression: Expression, inputs: Sequence[Array], count: int, chosen: Chosen | None
) -> list[Array]:
    sides, d = [side_of(leaf) for leaf in expression.leaves], inputs[0].shape[1]
    # A row may be in very many pairs, which are added one after another. Apple's GPUs have no float64.
    adding = torch.float32 if job.device.type == "mps" else torch.float64
    outputs: list[list[Array]] = [[] for _ in expression.roots]
    for some in spans(count, _pairs_at_a_time(job, expression, d)):
        numbers, tile = {} if chosen is None else dict(zip("ab", chosen(some), strict=True)), []
        for array, side in zip(inputs, sides, strict=True):
            if array is not None and side in numbers:
                array = array.index_select(0, numbers[side])
            elif array is not None and side:
                array = array.narrow(0, some.start, length(some))
            tile.append(array.unsqueeze(1) if array is not None and side == "ab" else array)
        found = _evaluate(job, expression, tile, (length(some), d))
        for value, place, parts in zip(found, expression.shaped_as, outputs, strict=True):
            if place is not None and sides[place] in numbers:
                total = parts.pop() if parts else value.new_zeros(inputs[place].shape, dtype=adding)
                parts.append(_added_at(total, numbers[sides[place]], value))
            elif place is not None and not sides[place]:
                parts.append(parts.pop() + value.sum(0) if parts else value.sum(0))
            else:
                parts.append(value.contiguous())
    return _shaped(expression, inputs, [concatenated(job.xp, parts).to(job.real) for parts in outputs], count)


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
    return _shaped(expression, inputs, found, (batches, size))
