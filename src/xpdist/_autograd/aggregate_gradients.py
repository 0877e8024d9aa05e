"""The gradients of an aggregate, from tiles of its values that are computed again and then let go.

Between the CPU engine's kernels, this works on NumPy views. After any operation of torch's own, its OpenMP
threads would spin for milliseconds on the cores that the kernels need, and double the time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from xpdist._autograd.operations import Operation
from xpdist._autograd.stacks import Stack, stacks
from xpdist._base.arrays import Array, Precision, to_library, to_numpy
from xpdist._base.spans import broadcast_window
from xpdist._engines.backward import Elementwise
from xpdist._engines.base import Engine
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import PairKind, Pairs
from xpdist._engines.reductions.aggregate import Aggregate, kernel_scalar, tile_allowed
from xpdist._engines.reductions.base import Block, Whole
from xpdist._engines.reductions.partial import Partial, by_label, columns_at, no_peak, shift_of
from xpdist._engines.reductions.store import STORE
from xpdist._ir.derivatives import ZERO, add, gradients, lowered, mul, sub, where
from xpdist._ir.expressions import values_of
from xpdist._ir.nodes import Node, constant, node
from xpdist._ir.tiled_vjp import COTANGENT, VALUE

Gradients = dict[int, Array]
"""By the place of the input."""

# The places of the inputs. The formula's columns come after these.
X, Y, SCALARS, BIAS, VALUES, FIRST_COLUMN = range(6)
# Pairs on a CPU. A smaller tile leaves the backward kernels too little work for each row that they prepare.
CPU_TILE = 2**20
# The fused kernels and the tiles round a score differently. Up to this relative error in its exponential,
# the weights that the kernels found will do for the tiles.
TRUSTED_ERROR = 2e-5
# A pair whose score is this far below its peak gets no gradient. Its weight could lead to subnormal numbers,
# with which a processor works several times more slowly.
LEAST_EXPONENT = {"float32": -64.0, "float64": -640.0}


# What a graph may read for each pair, beside its value.
_BIAS, _SHIFT, _ALLOWED = (node("accumulator", label=name) for name in ("bias", "shift", "allowed"))


def _score(kernel: Node, leaves: Container[Node], barred: float | None = None) -> Node:
    """If there is a filter, a pair that it bars scores `barred`."""
    score = add(kernel, _BIAS) if _BIAS in leaves else kernel
    return score if barred is None else _if_allowed(score, leaves, barred)


def _exponential(score: Node, dtype: Precision) -> Node:
    shifted = sub(score, _SHIFT)
    is_negligible = node("lt", shifted, constant(LEAST_EXPONENT[dtype]))
    return where(is_negligible, ZERO, node("exp", where(is_negligible, ZERO, shifted)))


def _if_allowed(value: Node, leaves: Container[Node], otherwise: float = 0.0) -> Node:
    return where(node("ne", _ALLOWED, ZERO), value, constant(otherwise)) if _ALLOWED in leaves else value


@lru_cache(maxsize=256)
def _roots(
    kernel: Node, scalars: int, leaves: tuple[Node, ...], wanted: tuple[int, ...], dtype: Precision
) -> tuple[Elementwise, tuple[int, ...]]:
    """What the `wanted` gradients need of each pair, and the input that each stored root is for.

    `COTANGENT` is that of a pair's term, which is its score or, with a shift, its exponential. The roots are
    the cotangent of its value for `X`, that of its score for `BIAS`, its term for `VALUES`, and the scalars'.
    """
    term, seed = _score(kernel, leaves), COTANGENT
    if _SHIFT in leaves:
        term = _exponential(term, dtype)
        seed = mul(seed, term)
    seed = _if_allowed(seed, leaves)
    # Lowering keeps a pair that is barred, or has no weight, from meeting a slope that is not finite.
    by_value, *by_scalars = lowered(gradients([(kernel, seed)], [VALUE, *map(kernel_scalar, range(scalars))]))
    stored = {X: by_value, BIAS: seed, VALUES: _if_allowed(term, leaves)}
    places = tuple(place for place in stored if place in wanted)
    summed = tuple(by_scalars) if SCALARS in wanted else ()
    return Elementwise(tuple([stored[place] for place in places]), summed), places


class Tile(NamedTuple):
    block: Block
    pairs: Pairs
    values: Array
    reduction: Aggregate
    """The block's own."""
    leaves: dict[Node, Array]
    """The views that its scores are made from."""


class Backpropagation:
    """The gradients by the `wanted` inputs, each of which is a sum over tiles in a fixed order."""

    def __init__(
        self, engine: Engine, job: Job, pairs: Pairs, reduction: Aggregate, wanted: tuple[int, ...]
    ) -> None:
        assert job.graph is not None
        self.engine, self.pairs = engine, pairs
        on_host = engine.backward is not None and engine.backward.takes_views
        self.view: Callable[[Array], Array] = to_numpy if on_host else lambda array: array
        self.whole = Whole(replace(job, xp=np, device="cpu") if on_host else job, "all", pairs.extent)
        """Its job is for the views, as are `reduction`, `allow` and the gradients that are `found`."""
        self.job, self.xp = replace(job.halved(), advance=ignore_progress), self.whole.job.xp
        self.reduction, self.allow = reduction.converted(self.view), pairs.allow.map(self.view)
        self.columns = [job.formula.parameters[name] for name in job.graph.feature_params]
        inputs = pairs.x, pairs.y, *reduction.arrays, *self.columns
        self.found = {place: self.xp.zeros_like(self.view(inputs[place])) for place in wanted}
        self._of_formula = [place for place in wanted if place not in (SCALARS, BIAS, VALUES)]

    def gradients(self, result: Partial, seeds: Partial) -> list[Array]:
        """`result` has the weights and peaks of a log-sum-exp or softmax, and `seeds` the cotangents."""
        result, seeds = result.map(self.view), seeds.map(self.view)
        if math.prod(self.pairs.extent):
            with np.errstate(all="ignore"):
                self._through_pairs(result, seeds)
        return list(map(self._tensor, self.found.values()))

    def _through_pairs(self, result: Partial, seeds: Partial) -> None:
        if (small := self._stacks()) is not None:
            for stack in small:
                self._through_stack(stack, result, seeds)
        elif self.reduction.op in ("min", "max"):
            self._through_extremes(seeds.peaks)
        else:
            shifts, seeds = self._agreeing(result, seeds)
            for block in self._blocks():
                self._through_sums(shifts, seeds, self._tile(block))

    def _stacks(self) -> Iterator[Stack] | None:
        """The groups as batches, if those have fewer pairs than bands of queries that span many groups."""
        (batches, _, m), own = self.pairs.extent, self.reduction
        if self.allow.groups is None or batches > 1 or own.by is not None:
            return None
        # A row is held with its gradient, its bias and values or its part of the result, and its number.
        row_bytes = (2 * (self.pairs.x.shape[2] + own.columns) + 8) * self.job.item_bytes
        height = own.tile_steps(self.whole, self.allow, cpu=CPU_TILE).n
        return stacks(self.whole.job, self.allow, height * m, row_bytes)

    def _through_stack(self, stack: Stack, result: Partial, seeds: Partial) -> None:
        sides = {X: stack.queries} | dict.fromkeys((Y, BIAS, VALUES), stack.rows)
        inputs = self.view(self.pairs.x), self.view(self.pairs.y), *self.reduction.arrays
        x, y, *own = (
            None
            if array is None
            else self._tensor(array[0][sides[place].numbers] if place in sides else array)
            for place, array in enumerate(inputs)
        )
        pairs = Pairs("all", x, y, stack.filter(self.allow).map(self._tensor))
        part = Backpropagation(self.engine, self.job, pairs, self.reduction.with_arrays(*own), (*self.found,))
        part._through_pairs(*(each.map(lambda a: a[0][stack.queries.numbers]) for each in (result, seeds)))
        for place, found in part.found.items():
            if place in sides:
                numbers, is_own = sides[place]
                self.found[place][0][numbers[is_own]] = found[is_own]
            else:
                self.found[place] += found

    def _tensor(self, view: Array) -> Array:
        return to_library(view, self.job.xp, self.job.device)

    def _blocks(self) -> Iterator[Block]:
        return self.reduction.tiles(self.whole, self.allow, cpu=CPU_TILE)

    def _tile(self, block: Block) -> Tile:
        pairs, own = block.of(Pairs("all", self.pairs.x, self.pairs.y)), self.reduction.for_block(block)
        leaves = own.leaves(self.view(values := self.engine.run(self.job, pairs, STORE)))
        if own.bias is not None:
            leaves[_BIAS] = own.bias[:, None, :]
        job, allow = self.whole.job, self.allow.window(block.queries, block.rows, block.batches)
        if (allowed := tile_allowed(job, allow, *values.shape[1:])) is not None:
            leaves[_ALLOWED] = self.xp.astype(allowed, job.real)
        return Tile(block, pairs, values, own, leaves)

    def _evaluated(self, roots: Elementwise, leaves: dict[Node, Array]) -> list[Array]:
        backward, job = self.engine.backward, self.whole.job
        return roots.evaluated(job, leaves) if backward is None else backward.elementwise(job, roots, leaves)

    def _scores(self, tile: Tile) -> Array:
        """A pair that is barred has the score that changes no peak."""
        score = _score(self.reduction.kernel, tile.leaves, no_peak(self.reduction.op))
        return self._evaluated(Elementwise((score,)), tile.leaves)[0]

    def _agreeing(self, result: Partial, seeds: Partial) -> tuple[Array | None, Partial]:
        """The shifts that suit the scores of the tiles, and the cotangents that go with those."""
        if result.peaks is None:
            return None, seeds
        xp, shifts = self.xp, shift_of(result.peaks)
        if xp is np:
            size = sum(abs(shift_of(a)).max() for a in (shifts, self.reduction.bias) if a is not None)
            if size * np.finfo(shifts.dtype).eps < TRUSTED_ERROR:
                return shifts, seeds

        def normaliser(tile: Tile) -> tuple[Block, Partial]:
            job, scores, plain = self.whole.job, self._scores(tile), replace(tile.reduction, values=None)
            peaks = replace(plain, op="max").reduced(job, scores, None).peaks
            leaves = {VALUE: scores, _SHIFT: plain.for_pairs(shift_of(peaks))}
            (terms,) = self._evaluated(Elementwise((_exponential(VALUE, job.dtype),)), leaves)
            return tile.block, Partial(None, replace(plain, op="sum").reduced(job, terms, None).sums, peaks)

        own = self.reduction.merge(self.whole, map(normaliser, map(self._tile, self._blocks())))
        ratios = xp.where(own.weights == 0, 0.0, result.weights / own.weights)
        return shift_of(own.peaks), seeds.map(ratios.__mul__)

    def _through_sums(self, shifts: Array | None, seeds: Partial, tile: Tile) -> None:
        ((batches, queries, rows), pairs, values, own, leaves), by = tile, self.reduction.by

        def spread(array: Array) -> Array:
            """For each pair, its entry of an array that has the shape of the result."""
            band = array[batches, queries, :]
            return band if by is None else columns_at(band, by[rows], 0.0)

        if own.values is None:
            seed = spread(seeds.sums if shifts is None else seeds.weights)
        else:
            seed = _product(spread(seeds.sums), own.values.mT)
            seed += 0 if shifts is None else spread(seeds.weights)
        leaves = leaves if shifts is None else leaves | {_SHIFT: spread(shifts)}
        parts = self._through_scores(leaves | {COTANGENT: seed})
        if BIAS in parts:
            parts[BIAS] = self.xp.sum(parts[BIAS], axis=1)
        if VALUES in parts:
            parts[VALUES] = _product(parts[VALUES].mT, spread(seeds.sums))
        if X in parts:
            parts |= self._through_formula("all", (None, None), pairs.x, pairs.y, parts.pop(X), values)
        for place, part in parts.items():
            cuts = (batches, queries) if place == X else (batches, rows) if place in (Y, BIAS, VALUES) else ()
            target = broadcast_window(self.found[place], *cuts)
            target += part if part.shape == target.shape else self.xp.sum(part, axis=0, keepdims=True)

    def _through_scores(self, leaves: dict[Node, Array]) -> Gradients:
        """The arrays of `_roots`, and what the pairs add to the gradient of the scalars."""
        wanted, form = (*self.found, X) if self._of_formula else tuple(self.found), self.reduction.setting
        roots, places = _roots(form.kernel, form.scalars, tuple(leaves), wanted, self.job.dtype)
        found = self._evaluated(roots, leaves)
        sums = [self.xp.sum(each) for each in found[len(places) :]]
        return dict(zip(places, found, strict=False)) | ({SCALARS: self.xp.stack(sums)} if sums else {})

    def _through_extremes(self, seeds: Array) -> None:
        """Only the pair with the extreme score has a gradient, so those pairs are listed."""
        xp, places, (_, x, y, *_) = self.xp, self._extreme_rows(seeds), self.pairs
        (batch, query, _), row, seed = xp.nonzero(places >= 0), places[places >= 0], seeds[places >= 0]
        if not len(row):
            return

        def flat(array: Array, numbers: Array) -> Array:
            return self._tensor(numbers + batch * (array.shape[1] * (array.shape[0] > 1)))

        if BIAS in self.found:
            # Sorting fixes the order in which the terms of a row are added.
            bias = self.found[BIAS]
            rows, order = flat(bias, row).sort(stable=True)
            counts = rows.bincount(minlength=math.prod(bias.shape))
            sums = torch.segment_reduce(self._tensor(seed)[order].double(), "sum", lengths=counts)
            bias += self.view(sums.view(bias.shape))
        numbers, x, y = (flat(x, query), flat(y, row)), x.flatten(0, 1), y.flatten(0, 1)
        values = self.engine.run(self.job, Pairs("listed", x, y, numbers=numbers), STORE)
        leaves = self.reduction.leaves(self.view(values)[None, None, :]) | {COTANGENT: seed[None, None, :]}
        parts = self._through_scores(leaves)
        parts.pop(BIAS, None)
        if X in parts:
            parts |= self._through_formula("listed", numbers, x, y, parts.pop(X)[0, 0, :], None)
        self.found |= {place: xp.reshape(part, self.found[place].shape) for place, part in parts.items()}

    def _extreme_rows(self, like: Array) -> Array:
        """For each entry of the result, the first row with its score, or -1 if it has no pairs."""
        xp, job, op, by = self.xp, self.whole.job, self.reduction.op, self.reduction.by
        best, places = xp.full_like(like, no_peak(op)), xp.full_like(like, -1, dtype=xp.int64)
        for tile in map(self._tile, self._blocks()):
            block, own, scores = tile.block, tile.reduction, self._scores(tile)
            if own.by is None:
                rows = getattr(xp, f"arg{op}")(scores, axis=2, keepdims=True)
                peaks = xp.take_along_axis(scores, rows, axis=2)
            else:
                peaks = own.reduced(job, scores, None).peaks
                found = (scores == own.for_pairs(peaks)) | xp.isnan(scores)
                rows = xp.where(found, xp.arange(len(own.by), dtype=job.real, device=job.device), math.inf)
                rows = xp.astype(by_label(rows, own.by, xp.minimum, math.inf), xp.int64)
            at = block.batches, block.queries, slice(None) if by is None else np.unique(by[block.rows])
            # A score of NaN is the result, whatever comes before or after it.
            better = (peaks < best[at] if op == "min" else peaks > best[at]) | xp.isnan(peaks)
            best[at] = xp.where(better, peaks, best[at])
            places[at] = xp.where(better, rows + block.rows.start, places[at])
        return places

    def _through_formula(
        self, kind: PairKind, numbers: tuple[Array, Array], x: Array, y: Array, seed: Array, values: Array
    ) -> Gradients:
        """What some pairs add to the gradients of the rows and the columns."""
        wanted = tuple(place if place <= Y else place - FIRST_COLUMN + 2 for place in self._of_formula)
        operation = Operation(self.engine, self.job, kind, False, values_of(self.job.graph))
        values = values if operation.needs_values(wanted) else None
        parts = operation.reverse(wanted).run(*numbers, x, y, *self.columns, self._tensor(seed), values)
        return dict(zip(self._of_formula, map(self.view, parts), strict=True))


def _product(left: Array, right: Array) -> Array:
    """Tensors are multiplied in float64, as torch may be set to keep only ten bits of a float32."""
    return left @ right if isinstance(left, np.ndarray) else (left.double() @ right.double()).to(left.dtype)
