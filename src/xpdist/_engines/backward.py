"""Gradients by an engine's backward kernels, a block at a time. Only torch has use for them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window, length, spans
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Pairs
from xpdist._engines.reductions.ranking import offsets_of
from xpdist._engines.reductions.store import STORE
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, Node
from xpdist._ir.tiled_vjp import VALUE
from xpdist._ir.vjp import VJP, Derivative

if TYPE_CHECKING:
    from xpdist._engines.base import Engine


class Listing(NamedTuple):
    """The pairs of row r are ``order[starts[r]:starts[r + 1]]``. Pair p has the other row ``partners[p]``."""

    starts: Array
    order: Array
    partners: Array


class Backward(ABC):
    """An engine's backward kernels. Rows are contiguous, and no axis has length 0."""

    most_pairs: int
    """In a block for which matrices have to be made."""
    longest_side = 2**13
    """Of a block. Setting each block's sums aside keeps their rounding small."""
    records = 1
    """How many partial sums a row of such a block may have."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def reads(self, seed: Array) -> bool:
        """Whether `block` can read an array with these strides."""
        return True

    @abstractmethod
    def block(
        self, job: Job, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array]
    ) -> list[Array]:
        """For each pull, an array (targets * batches, rows, features), from inputs (batches, n, m)."""

    @abstractmethod
    def listed(
        self, job: Job, pull: VJP, own: Array, other: Array, seed: Array, listing: Listing | None
    ) -> Array:
        """An array (targets, rows, features). Without a `listing`, row i goes with row i."""

    def matrix(
        self, job: Job, derivative: Derivative, x: Array, y: Array, seed: Array, values: Array | None
    ) -> dict[Node, Array]:
        """Each target's gradient, unless that is 0, from the gradient `seed` by a matrix of `values`.

        Values that are needed and not given are computed again.
        """
        given, graphs = [seed], derivative.accumulators
        if values is not None:
            given.append(values)
        elif VALUE in derivative.inputs:
            graphs = (derivative.graph, *graphs)
        steps = self.steps(job, derivative, seed.shape, x.shape[2], len(graphs) + (not self.reads(seed)))
        if steps == seed.shape:
            return self._whole(job, derivative, x, y, given, graphs)
        found: dict[Node, Array] = {}
        for some in spans(seed.shape[0], steps[0]):
            for rows in spans(seed.shape[1], steps[1]):
                for columns in spans(seed.shape[2], steps[2]):
                    places = {ROW_A: (x, (some, rows)), ROW_B: (y, (some, columns))}
                    left, right = (
                        broadcast_window(array, *cuts).contiguous() for array, cuts in places.values()
                    )
                    windows = [each[some, rows, columns] for each in given]
                    _add(found, self._whole(job, derivative, left, right, windows, graphs), places)
        return found

    def steps(
        self, job: Job, derivative: Derivative, shape: tuple[int, int, int], d: int, matrices: int
    ) -> tuple[int, int, int]:
        """The batches, rows and columns of a block for which so many `matrices` have to be made."""
        return _steps(type(self), derivative, shape, d, job.max_memory // 2 // job.item_bytes, matrices)

    def _whole(
        self,
        job: Job,
        derivative: Derivative,
        x: Array,
        y: Array,
        given: Sequence[Array],
        graphs: Sequence[Graph],
    ) -> dict[Node, Array]:
        inputs = [each if self.reads(each) else each.contiguous() for each in given]
        for graph in graphs:
            part = replace(job, graph=graph, max_memory=job.max_memory // 2 + 1, advance=ignore_progress)
            inputs.append(self.engine.run(part, Pairs("all", x, y[...]), STORE))
        found: dict[Node, Array] = {}
        for pull, result in zip(derivative.vjps, self.block(job, derivative, x, y, inputs), strict=True):
            parts = result.chunk(len(pull.targets)) if len(pull.targets) > 1 else (result,)
            for target, part in zip(pull.targets, parts, strict=True):
                if target.op == "feature_param":
                    found[target] = found.get(target, 0) + part.sum((0, 1))
                else:
                    shared = (x if target is ROW_A else y).shape[0] < part.shape[0]
                    found[target] = part.sum(0, keepdim=True) if shared else part
        return found

    def condensed(
        self, job: Job, derivative: Derivative, x: Array, seed: Array, values: Array | None
    ) -> dict[Node, Array]:
        """The same for a condensed matrix, which is unfolded in bands of rows."""
        (batches, n, _), half = x.shape, job.halved()
        # Several bands skip most of the lower triangle.
        height = min(half.max_memory // (batches * n * 32), max(n // 4, math.isqrt(self.most_pairs) // 4))
        found: dict[Node, Array] = {}
        for rows in spans(n - 1, height):
            upper = job.xp.ones((length(rows), n - rows.start), dtype=job.xp.bool, device=job.device).triu_(1)
            first, last = (row * (2 * n - row - 1) // 2 for row in (rows.start, rows.stop))
            bands = [
                None
                if a is None
                else a.new_zeros((batches, *upper.shape)).masked_scatter_(upper, a[:, first:last])
                for a in (seed, values)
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
        chosen: tuple[Array, Array] | None,
        seed: Array,
    ) -> dict[Node, Array]:
        """The same for listed pairs. Sorting them by row fixes the order in which they are added."""
        found: dict[Node, Array] = {}
        for pull in derivative.vjps:
            place = pull.side == "b"
            own, other = (y, x) if place else (x, y)
            count, listing = own.shape[0], None
            if chosen is not None:
                ordered, order = chosen[place].sort(stable=True)
                listing = Listing(offsets_of(job.xp, ordered, count), order, chosen[not place])
            if pull.targets in ((ROW_A,), (ROW_B,)):
                found[pull.targets[0]] = self.listed(job, pull, own, other, seed, listing)[0]
                continue
            for rows in spans(count, job.max_memory // (len(pull.targets) * own.shape[1] * job.item_bytes)):
                if listing is None:
                    result = self.listed(job, pull, own[rows], other[rows], seed[rows], None)
                else:
                    some = listing._replace(starts=listing.starts[rows.start :])
                    result = self.listed(job, pull, own[rows], other, seed, some)
                parts = {
                    t: part if t.op == "row" else part.sum(0)
                    for t, part in zip(pull.targets, result, strict=True)
                }
                _add(found, parts, dict.fromkeys((ROW_A, ROW_B), (own, (rows,))))
        return found


@lru_cache(maxsize=1024)
def _steps(
    kind: type[Backward],
    derivative: Derivative,
    shape: tuple[int, int, int],
    d: int,
    room: int,
    matrices: int,
) -> tuple[int, int, int]:
    """For a block whose scratch is at most `room` values."""
    row = derivative.width(kind.records) * (d + 16)
    n, m = (min(size, kind.longest_side) for size in shape[1:])
    while True:
        together = room // ((n + m) * row + n * m * matrices)
        if matrices:
            together = min(together, kind.most_pairs // (n * m))
        if together or n == m == 1:
            return min(max(together, 1), shape[0]), n, m
        n, m = ((n + 1) // 2, m) if n > m else (n, (m + 1) // 2)


def _add(
    found: dict[Node, Array], parts: dict[Node, Array], places: Mapping[Node, tuple[Array, Sequence[slice]]]
) -> None:
    """Adds one block's `parts` to the gradients. `places` holds each operand, and where the block is."""
    for target, part in parts.items():
        whole, cuts = places.get(target, (part, ()))
        if target not in found:
            found[target] = whole.new_zeros(whole.shape)
        broadcast_window(found[target], *cuts).add_(part)
