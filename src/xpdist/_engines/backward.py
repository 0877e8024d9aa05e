"""Gradients by an engine's backward kernels, a block at a time. Only torch uses them."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.cache import remembered
from xpdist._base.spans import broadcast_window, length, spans
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Pairs, Shape
from xpdist._engines.reductions.ranking import offsets_of
from xpdist._engines.reductions.store import STORE
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.nodes import ROW_A, ROW_B, Node
from xpdist._ir.tiled_vjp import VALUE
from xpdist._ir.vjp import VJP, Derivative

Gradients = dict[Node, Array]
RowNumbers = tuple[Array, Array]


class Listing(NamedTuple):
    """The pairs of row r are ``order[starts[r]:starts[r + 1]]``. Pair p has the other row ``partners[p]``."""

    starts: Array
    order: Array
    partners: Array


class Elementwise(NamedTuple):
    """Graphs with a value for each pair of a tile."""

    stored: tuple[Node, ...]
    summed: tuple[Node, ...] = ()
    """Only the sum of each row of these is wanted."""

    def evaluated(self, job: Job, inputs: Mapping[Node, Array]) -> list[Array]:
        """By array operations. Inputs have up to three axes, and broadcast to the shape of `VALUE`'s."""
        xp, shape, count = job.xp, inputs[VALUE].shape, len(self.stored)
        found = Evaluator(xp, job.real, job.device, {})((*self.stored, *self.summed), inputs)
        found = [xp.broadcast_to(each, shape) for each in found]
        return found[:count] + [xp.sum(each, axis=-1) for each in found[count:]]


class Backward(ABC):
    """An engine's backward kernels. Rows are contiguous, and no axis has length 0."""

    most_pairs: int
    """The most pairs in a block whose values or accumulators have to be computed and stored."""
    longest_side = 2**13
    """The most rows on a side of a block. Adding up each block on its own keeps rounding errors small."""
    records = 1
    """How many partial sums a row of such a block may have."""
    takes_views = False
    """Whether `elementwise` takes NumPy's views of tensors, with a job for those."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def reads(self, cotangent: Array) -> bool:
        """Whether `block` can read an array with these strides."""
        return True

    def elementwise(self, job: Job, roots: Elementwise, inputs: Mapping[Node, Array]) -> list[Array]:
        """As `Elementwise.evaluated`."""
        return roots.evaluated(job, inputs)

    @abstractmethod
    def block(
        self, job: Job, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array]
    ) -> list[Array]:
        """For each VJP, an array (targets * batches, rows, features), from inputs (batches, n, m)."""

    @abstractmethod
    def listed(
        self, job: Job, vjp: VJP, own: Array, other: Array, cotangent: Array, listing: Listing | None, /
    ) -> Array:
        """An array (targets, rows, features). Without a `listing`, row i goes with row i."""

    def matrix(
        self, job: Job, derivative: Derivative, x: Array, y: Array, cotangent: Array, values: Array | None
    ) -> Gradients:
        """Each target's gradient, unless that is 0. The `values` are computed if needed and not given."""
        given, graphs = [cotangent] if values is None else [cotangent, values], derivative.accumulators
        if values is None and VALUE in derivative.inputs:
            graphs = (derivative.graph, *graphs)

        def in_block(x: Array, y: Array, given: list[Array]) -> Gradients:
            inputs = [each if self.reads(each) else each.contiguous() for each in given]
            for graph in graphs:
                half = replace(job, graph=graph, max_memory=job.max_memory // 2 + 1, advance=ignore_progress)
                inputs.append(self.engine.run(half, Pairs("all", x, y[...]), STORE))
            found: Gradients = {}
            for vjp, result in zip(derivative.vjps, self.block(job, derivative, x, y, inputs), strict=True):
                parts = result.chunk(len(vjp.targets)) if len(vjp.targets) > 1 else (result,)
                for target, part in zip(vjp.targets, parts, strict=True):
                    if target.op == "feature_param":
                        found[target] = found.get(target, 0) + part.sum((0, 1))
                    else:
                        shared = (x if target is ROW_A else y).shape[0] < part.shape[0]
                        found[target] = part.sum(0, keepdim=True) if shared else part
            return found

        shape, room = cotangent.shape, job.max_memory // 2 // job.item_bytes
        sizes = derivative, shape, x.shape[2], room, len(graphs) + (not self.reads(cotangent))
        steps = remembered((self, *sizes), lambda: self._steps(*sizes))
        if steps == shape:
            return in_block(x, y, given)
        found: Gradients = {}
        for some, rows, columns in itertools.product(*map(spans, shape, steps)):
            places = {ROW_A: (x, (some, rows)), ROW_B: (y, (some, columns))}
            left, right = (broadcast_window(array, *cuts).contiguous() for array, cuts in places.values())
            _add(found, in_block(left, right, [each[some, rows, columns] for each in given]), places)
        return found

    def _steps(self, derivative: Derivative, shape: Shape, d: int, room: int, matrices: int) -> Shape:
        """The shape of a block whose scratch, with so many stored `matrices`, is at most `room` values."""
        row = derivative.width(self.records) * (d + 16)
        n, m = (min(size, self.longest_side) for size in shape[1:])
        while True:
            together = room // ((n + m) * row + n * m * matrices)
            if matrices:
                together = min(together, self.most_pairs // (n * m))
            if together or n == m == 1:
                return min(max(together, 1), shape[0]), n, m
            n, m = ((n + 1) // 2, m) if n > m else (n, (m + 1) // 2)

    def condensed(
        self, job: Job, derivative: Derivative, x: Array, cotangent: Array, values: Array | None
    ) -> Gradients:
        """The gradients of a condensed matrix, which is unfolded in bands of rows."""
        (batches, n, _), half = x.shape, job.halved()
        # Several bands skip most of the lower triangle.
        height = min(half.max_memory // (batches * n * 32), max(n // 4, math.isqrt(self.most_pairs) // 4))
        found: Gradients = {}
        for rows in spans(n - 1, height):
            upper = job.xp.ones((length(rows), n - rows.start), dtype=job.xp.bool, device=job.device).triu_(1)
            own = slice(*(row * (2 * n - row - 1) // 2 for row in (rows.start, rows.stop)))
            bands = [
                a if a is None else a.new_zeros((batches, *upper.shape)).masked_scatter_(upper, a[:, own])
                for a in (cotangent, values)
            ]
            places = {ROW_A: (x, (slice(None), rows)), ROW_B: (x, (slice(None), slice(rows.start, n)))}
            left, right = (x[cuts].contiguous() for _, cuts in places.values())
            _add(found, self.matrix(half, derivative, left, right, *bands), places)
        return found

    def pairs(
        self,
        job: Job,
        derivative: Derivative,
        x: Array,
        y: Array,
        chosen: RowNumbers | None,
        cotangent: Array,
    ) -> Gradients:
        """The gradients of listed pairs. Sorting them by row fixes the order in which they are added."""
        found: Gradients = {}
        for vjp in derivative.vjps:
            place = vjp.side == "b"
            own, other = (y, x) if place else (x, y)
            count, listing = own.shape[0], None
            if chosen is not None:
                ordered, order = chosen[place].sort(stable=True)
                listing = Listing(offsets_of(job.xp, ordered, count), order, chosen[not place])
            if vjp.targets in ((ROW_A,), (ROW_B,)):
                found[vjp.targets[0]] = self.listed(job, vjp, own, other, cotangent, listing)[0]
                continue
            for rows in spans(count, job.max_memory // (len(vjp.targets) * own.shape[1] * job.item_bytes)):
                if listing is None:
                    result = self.listed(job, vjp, own[rows], other[rows], cotangent[rows], None)
                else:
                    some = listing._replace(starts=listing.starts[rows.start :])
                    result = self.listed(job, vjp, own[rows], other, cotangent, some)
                parts = {
                    t: part if t.op == "row" else part.sum(0)
                    for t, part in zip(vjp.targets, result, strict=True)
                }
                _add(found, parts, dict.fromkeys((ROW_A, ROW_B), (own, (rows,))))
        return found


def _add(found: Gradients, parts: Gradients, places: Mapping[Node, tuple[Array, Sequence[slice]]]) -> None:
    """Adds one block's `parts` to the gradients. `places` holds each operand, and where the block is."""
    for target, part in parts.items():
        whole, cuts = places.get(target, (part, ()))
        if target not in found:
            found[target] = whole.new_zeros(whole.shape)
        broadcast_window(found[target], *cuts).add_(part)
