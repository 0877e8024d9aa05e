"""The gradients of an aggregate, from tiles of its values that are computed again and then let go."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from xpdist._autograd.operations import Operation
from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window
from xpdist._engines.base import Engine
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Pairs
from xpdist._engines.reductions.aggregate import Aggregate, tile_allowed
from xpdist._engines.reductions.base import Block, Whole
from xpdist._engines.reductions.partial import Partial, no_peak, shift_of
from xpdist._engines.reductions.store import STORE
from xpdist._ir.derivatives import ONE, gradients, is_masked, lowered
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.expressions import values_of
from xpdist._ir.nodes import Node

# The places of the inputs. The formula's columns come after these.
X, Y, SCALARS, BIAS, VALUES, FIRST_COLUMN = range(6)
# Pairs in a tile on a CPU. Fewer leave the backward kernels too little work for each row that they prepare.
CPU_TILE = 2**20
# The fused kernels and the tiles round a score differently. Up to this relative error in its exponential,
# the weights that the kernels found will do for the tiles.
TRUSTED_ERROR = 2e-5


@lru_cache(maxsize=256)
def _slopes(kernel: Node, leaves: tuple[Node, ...]) -> tuple[Node, ...]:
    return lowered(gradients([(kernel, ONE)], leaves), is_masked)


class Tile(NamedTuple):
    block: Block
    pairs: Pairs
    values: Array
    scores: Array
    allowed: Array | None


class Backpropagation:
    """The gradients by the `wanted` inputs, each of which is a sum over tiles in a fixed order."""

    def __init__(
        self, engine: Engine, job: Job, pairs: Pairs, reduction: Aggregate, wanted: tuple[int, ...]
    ) -> None:
        assert job.graph is not None
        self.engine, self.pairs, self.reduction = engine, pairs, reduction
        self.whole = Whole(job, "all", pairs.extent)
        self.job = replace(job.halved(), advance=ignore_progress)
        self.columns = [job.formula.parameters[name] for name in job.graph.feature_params]
        inputs = pairs.x, pairs.y, *reduction.arrays, *self.columns
        self.found = {place: torch.zeros_like(inputs[place]) for place in wanted}
        self.by = None if reduction.by is None else torch.tensor(reduction.by, device=job.device)
        self._of_formula = [place for place in wanted if place not in (SCALARS, BIAS, VALUES)]

    def gradients(self, result: Partial, seeds: Partial) -> list[Array]:
        """`result` has the weights and peaks of a log-sum-exp or softmax, and `seeds` the cotangents."""
        if math.prod(self.pairs.extent) and self.reduction.columns:
            if self.reduction.op in ("min", "max"):
                self._through_extremes(seeds.peaks)
            else:
                self._through_sums(*self._agreeing(result, seeds))
        return list(self.found.values())

    def _tiles(self) -> Iterator[Tile]:
        job, allow = self.job, self.pairs.allow
        for block in self.reduction.tiles(self.whole, allow, cpu=CPU_TILE):
            pairs, own = block.of(self.pairs), self.reduction.for_block(block)
            values = self.engine.run(job, Pairs("all", pairs.x, pairs.y), STORE)
            yield Tile(block, pairs, values, own.scores(job, values), tile_allowed(job, pairs))

    def _spread(self, array: Array, block: Block) -> Array:
        """For each pair of the block, its entry of an array that has the shape of the result."""
        band = array[block.batches, block.queries]
        return band if self.by is None else band.index_select(2, self.by[block.rows])

    def _agreeing(self, result: Partial, seeds: Partial) -> tuple[Array | None, Partial]:
        """The shifts that suit the scores of the tiles, and the cotangents that go with those."""
        if result.peaks is None:
            return None, seeds
        shifts, reduction = shift_of(result.peaks), self.reduction
        if shifts.is_cpu:
            size = sum(shift_of(each).abs().max() for each in (shifts, reduction.bias) if each is not None)
            if size * torch.finfo(shifts.dtype).eps < TRUSTED_ERROR:
                return shifts, seeds
        plain = replace(reduction, op="logsumexp", values=None)
        parts = (
            (block, plain.for_block(block).reduced(self.job, scores, allowed))
            for block, _, _, scores, allowed in self._tiles()
        )
        own = plain.merge(self.whole, parts)
        ratios = torch.where(own.weights == 0, 0, result.weights / own.weights)
        return shift_of(own.peaks), seeds.map(ratios.mul)

    def _through_sums(self, shifts: Array | None, seeds: Partial) -> None:
        vectors = self.reduction.values
        for block, pairs, values, scores, allowed in self._tiles():
            terms = scores if shifts is None else (scores - self._spread(shifts, block)).exp_()
            del scores
            if vectors is None:
                seed = self._spread(seeds.sums if shifts is None else seeds.weights, block)
                seed = seed.expand(values.shape) if shifts is None else terms.mul_(seed)
            else:
                band = seeds.sums[block.batches, block.queries]
                if VALUES in self.found:
                    terms = terms if allowed is None else terms.where(allowed, 0)
                    self._add(VALUES, terms.mT @ band, block.batches, block.rows)
                seed = band @ broadcast_window(vectors, block.batches)[:, block.rows].mT
                if shifts is not None:
                    seed = seed.add_(self._spread(seeds.weights, block)).mul_(terms)
            seed = seed if allowed is None else seed.where(allowed, 0)
            if BIAS in self.found:
                self._add(BIAS, seed.sum(1), block.batches, block.rows)
            del terms
            seed = self._through_kernel(seed, values)
            cuts = {X: (block.batches, block.queries), Y: (block.batches, block.rows)}
            for place, part in self._through_formula("all", pairs.x, pairs.y, (None, None), seed, values):
                self._add(place, part, *cuts.get(place, ()))

    def _through_extremes(self, seeds: Array) -> None:
        """Only the pair with the extreme score has a gradient, so those pairs are listed."""
        places = self._extreme_rows(seeds.shape)
        (batch, query, _), x, y = torch.where(places >= 0), self.pairs.x, self.pairs.y
        row, seed = places[places >= 0], seeds[places >= 0]
        if not len(row):
            return

        def flat(array: Array, numbers: Array) -> Array:
            return numbers + batch * (array.shape[1] * (array.shape[0] > 1))

        if BIAS in self.found:
            bias = self.found[BIAS]
            bias.view(-1).index_put_((flat(bias, row),), seed, accumulate=True)
        numbers, x, y = (flat(x, query), flat(y, row)), x.flatten(0, 1), y.flatten(0, 1)
        values = self.engine.run(self.job, Pairs("listed", x, y, numbers=numbers), STORE)
        for place, part in self._through_formula("listed", x, y, numbers, self._through_kernel(seed, values)):
            self.found[place] = part.reshape(self.found[place].shape)

    def _extreme_rows(self, shape: torch.Size) -> Array:
        """For each entry of the result, the first row with its score, or -1 if it has no pairs."""
        op, m, device = self.reduction.op, self.pairs.extent.m, self.job.device
        best = torch.full(shape, no_peak(op), dtype=self.job.real, device=device)
        places = torch.full(shape, -1, device=device)
        for block, _, _, scores, allowed in self._tiles():
            scores = scores if allowed is None else scores.where(allowed, no_peak(op))
            if self.by is None:
                (peaks, rows), columns = getattr(scores, op)(2, keepdim=True), slice(None)
            else:
                columns, labels = self.by[block.rows].unique(return_inverse=True)
                labels, size = labels.expand(scores.shape), (*scores.shape[:2], len(columns))
                peaks = scores.new_full(size, no_peak(op)).scatter_reduce_(2, labels, scores, f"a{op}")
                rows = torch.arange(scores.shape[2], device=device)
                rows = rows.where((scores == peaks.gather(2, labels)) | scores.isnan(), m)
                rows = rows.new_full(size, m).scatter_reduce_(2, labels, rows, "amin")
            place = block.batches, block.queries, columns
            # A score of NaN is the result, whatever comes before or after it.
            better = (peaks < best[place] if op == "min" else peaks > best[place]) | peaks.isnan()
            best[place] = peaks.where(better, best[place])
            places[place] = (rows + block.rows.start).where(better, places[place])
        return places

    def _through_kernel(self, seed: Array, values: Array) -> Array:
        """The cotangent of the values from that of the scores. It adds to the gradient of the scalars."""
        leaves = self.reduction.leaves(values)
        slopes = _slopes(self.reduction.kernel, tuple(leaves))
        evaluate = Evaluator(self.job.xp, values.dtype, self.job.device, {})

        def times(slope: Node) -> Array:
            if slope is ONE:
                return seed
            # A pair that is barred, or has no weight, may have a slope that is not finite.
            factor = evaluate([slope], leaves)[0]
            is_finite = factor.is_cpu and math.isfinite(factor.sum())
            return seed * (factor if is_finite else factor.where(seed != 0, 0))

        if SCALARS in self.found:
            self.found[SCALARS] += torch.stack([times(slope).sum() for slope in slopes[1:]])
        return times(slopes[0]) if self._of_formula else None

    def _through_formula(
        self, kind: str, x: Array, y: Array, numbers: tuple[Array, Array], seed: Array, values: Array = None
    ) -> Iterator[tuple[int, Array]]:
        """What some pairs add to the gradients of the rows and the columns."""
        if self._of_formula:
            wanted = tuple(place if place <= Y else place - FIRST_COLUMN + 2 for place in self._of_formula)
            operation = Operation(self.engine, self.job, kind, False, values_of(self.job.graph))
            parts = operation.reverse(wanted).run(*numbers, x, y, *self.columns, seed, values)
            yield from zip(self._of_formula, parts, strict=True)

    def _add(self, place: int, part: Array, *cuts: slice) -> None:
        target = broadcast_window(self.found[place], *cuts)
        target += part.sum_to_size(target.shape)
