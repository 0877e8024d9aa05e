"""Reducing the scores of each query's pairs to a sum, a mean, an extreme, a log-sum-exp or a softmax."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    contiguous,
    detached,
    is_cheap_to_read,
    is_cuda,
    is_transformed,
    is_writable,
    namespace,
    to_library,
    tracks_gradient,
)
from xpdist._base.recomputing import recomputed
from xpdist._base.spans import broadcast_window
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Filter, Pairs
from xpdist._engines.reductions.base import Block, Compute, Parts, Reduction, Whole, assembled, bands, needed
from xpdist._engines.reductions.partial import (
    Labelled,
    Labels,
    Op,
    Partial,
    all_joined,
    by_label,
    columns_at,
    extreme,
    finished,
    no_peak,
    shift_of,
)
from xpdist._engines.reductions.store import STORE
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.nodes import Node, node
from xpdist._ir.tiled_vjp import VALUE

# How many arrays of a tile's size are held while its scores are computed and reduced.
LIVE_TILES = 8
# Pairs in a tile: on a CPU about what the cache holds, on a GPU or under JAX enough to hide each launch.
CPU_TILE, GPU_TILE = 2**19, 2**24
# How many arrays of the size of a band's result may be held while its blocks are joined.
LIVE_RESULTS = 32

Gather = Callable[[slice, slice], Iterable[Array | None]]
"""The bias and the values of some batches and corpus rows."""


def kernel_scalar(place: int) -> Node:
    """The leaf of a kernel that stands for ``Aggregate.scalars[place]``. No formula has its name."""
    return node("scalar", label=f"kernel{place}")


class AggregateForm(NamedTuple):
    """All of an `Aggregate` but the values in its arrays. It is `Problem.setting`."""

    op: Op
    kernel: Node
    scalars: int
    """How many there are."""
    bias: tuple[int, int] | None
    """Its shape, as for `values`."""
    values: tuple[int, int, int] | None
    labels: int | None
    """How many labels `by` has."""
    ascending: bool
    """Whether `by` never falls, so that each label's rows are one run."""


@dataclass(eq=False)
class Aggregate(Reduction):
    """The score of query i with corpus row j is ``kernel(value) + bias[j]``. An engine returns a `Partial`.

    The pairs are of the kind "all", and a value may be rounded as that of a matrix may. A pair that the
    filter bars adds nothing, even if its score or its row of `values` is NaN. An engine's sums are within
    1e-5 (in float64, 1e-12) of the sum of the terms' sizes however many there are, and their order does not
    depend on the threads. Arrays are contiguous and of the job's library, device and dtype, except for `by`.
    An engine is given no axis of length 0.
    """

    name = "aggregate"

    op: Op
    kernel: Node = VALUE
    """An elementwise graph, whose leaves are `VALUE` for the pair's value, constants, and `kernel_scalar`s.
    It is real, but need not use `VALUE`. Kernels that differ only in their scalars are the same node."""
    scalars: Array | None = None
    """(count,): the numbers and 0-d arrays that the kernel uses. None if it has none."""
    bias: Array | None = None
    """(batches or 1, m)."""
    values: Array | None = None
    """(batches or 1, m, c). "softmax" has them, "sum" may, and neither has `by` with them."""
    by: Labels | None = None
    """NumPy's int64 (m,), in any order, from 0 to below `count`. A label may have no rows. They are on the
    host even for a GPU, as they had to be read to count them. If each batch takes its rows in an order of
    its own, they are (batches, m) until `for_block` has cut out one batch."""
    count: int = 1
    untraced: Callable[[Namespace, Array], Array] | None = None
    """A kernel that runs only on arrays, in place of `kernel`. No engine's reducer is given one."""
    gather: Gather | None = None
    """If given, it makes each block's `bias` and `values`, which here are raw. No engine meets one."""
    finishes: bool = False
    """Whether `merge` finishes each band, and gives that as `sums`. A large result is then held only once."""

    def __post_init__(self) -> None:
        self.needs_tiles = self.untraced is not None or not self.columns
        self.tracked = tracks_gradient(*self.arrays)

    @cached_property
    def setting(self) -> AggregateForm:  # type: ignore[override]
        bias, values = (a if a is None else tuple(a.shape) for a in (self.bias, self.values))
        scalars, by = 0 if self.scalars is None else self.scalars.shape[0], self.by
        labels = (None, False) if by is None else (self.count, bool((by[1:] >= by[:-1]).all()))
        return AggregateForm(self.op, self.kernel, scalars, bias, values, *labels)

    @property
    def columns(self) -> int:
        """The length of the finished result's last axis."""
        return self.count if self.values is None else int(self.values.shape[2])

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return self.scalars, self.bias, self.values

    def with_arrays(self, scalars: Array | None, bias: Array | None, values: Array | None) -> Aggregate:
        return replace(self, scalars=scalars, bias=bias, values=values)

    def converted(self, convert: Callable[[Array], Array]) -> Aggregate:
        return self.with_arrays(*(array if array is None else convert(array) for array in self.arrays))

    def widened(self) -> Aggregate:
        return self.converted(lambda array: namespace(array).astype(array, namespace(array).float64))

    def rounded(self, xp: Namespace, result: Partial) -> Partial:
        """Rounding a peak would change what its weights mean, so only the finished result is rounded."""
        return result

    def for_block(self, block: Block) -> Aggregate:
        """Its labels are those that the block has, numbered from 0."""
        windows = (
            a if a is None else contiguous(broadcast_window(a, block.batches)[:, block.rows, ...])
            for a in (self.bias, self.values)
        )
        bias, values = self.gather(block.batches, block.rows) if self.gather else windows
        own = replace(self, bias=bias, values=values, gather=None, finishes=False)
        if self.by is None:
            return own
        present, by = np.unique(self._labels(block), return_inverse=True)
        return replace(own, by=by.astype(np.int64), count=len(present))

    def _labels(self, block: Block) -> Labels:
        assert self.by is not None
        return (self.by if self.by.ndim == 1 else self.by[block.batches.start])[block.rows]

    def suits_one_block(self, rounded: bool) -> bool:
        return not (self.finishes or self.gather)

    def batch_bytes(self, whole: Whole) -> int:
        return whole.extent.n * self._query_bytes(whole) + whole.extent.m * self.row_bytes * bool(self.gather)

    @property
    def row_bytes(self) -> int:
        """The scratch for gathering one row's bias and values: for their number, and for two copies."""
        return 16 * (2 + (0 if self.values is None else self.columns))

    def _query_bytes(self, whole: Whole) -> int:
        return LIVE_RESULTS * max(self.columns, 1) * whole.job.item_bytes

    def steps(self, whole: Whole, most: Extent, room: int) -> Extent:
        room //= max(most.batches, 1)
        m = min(most.m, room // self.row_bytes) if self.gather else most.m
        return Extent(most.batches, min(most.n, room // self._query_bytes(whole)), m)

    def merge(self, whole: Whole, parts: Parts) -> Partial:
        done = ((band, self._band(whole, same)) for band, same in bands(parts))
        return Partial(*assembled(whole, done, tracked=self.tracked))

    def _band(self, whole: Whole, parts: Parts) -> Partial:
        labelled = (
            Labelled(None if self.by is None else np.unique(self._labels(block)), result)
            for block, result in parts
        )
        result = all_joined(self.op, labelled).spread(self.op, np.arange(self.count))
        return Partial(finished(self.op, result, whole.job.dtype)) if self.finishes else result

    def from_tiles(self, compute: Compute, job: Job, pairs: Pairs) -> Partial:
        whole, half = Whole(job, "all", pairs.extent), job.halved()
        multiplies = self.values is not None and _may_multiply(self.values, pairs.allow.is_active)
        depth = 1 if self.values is None or multiplies else max(self.columns, 1)

        def reduced(block: Block, x: Array, y: Array, *arrays: Array | None) -> Partial:
            tile = block.of(pairs._replace(x=x, y=y))
            own = self.with_arrays(*arrays).for_block(block)
            values = compute(half, Pairs("all", tile.x, tile.y), STORE)
            allowed = tile_allowed(job, tile.allow, *tile.extent[1:])
            return own.reduced(job, own.scores(job, values, allowed), allowed, multiplies)

        blocks = self.tiles(whole, pairs.allow, depth)
        inputs = pairs.x, pairs.y, *self.arrays
        run = _recomputed_by_jax if is_transformed(*inputs, *job.formula.parameters.values()) else recomputed
        return self.merge(whole, ((block, run(partial(reduced, block), *inputs)) for block in blocks))

    def tiles(self, whole: Whole, allow: Filter, depth: int = 1, cpu: int = CPU_TILE) -> Iterator[Block]:
        """Tiles with `depth` values for each pair that fit in half of the job's memory."""
        return needed(allow, whole.blocks(self.tile_steps(whole, allow, depth, cpu)))

    def tile_steps(self, whole: Whole, allow: Filter, depth: int = 1, cpu: int = CPU_TILE) -> Extent:
        job, (_, n, m), room = whole.job, whole.extent, whole.job.max_memory // 4
        preferred = GPU_TILE if is_cuda(job.xp, job.device) or not is_writable(job.xp) else cpu
        pairs = max(min(room // (LIVE_TILES * job.item_bytes), preferred) // depth, 1)
        queries = max(room // self._query_bytes(whole), 1)
        height = max(min(n, queries, max(math.isqrt(pairs), pairs // max(m, 1))), 1)
        # A band meets the groups of all of its queries, so a low band computes fewer pairs in vain.
        height = height if allow.groups is None else min(height, math.isqrt(preferred) // 4)
        return Extent(min(pairs // max(n * m, 1), queries // max(n, 1)), height, pairs // height)

    def leaves(self, values: Array) -> dict[Node, Array]:
        """What each leaf of the kernel stands for, given some pairs' `values`."""
        if (scalars := self.scalars) is None:
            return {VALUE: values}
        return {VALUE: values} | {kernel_scalar(place): scalars[place] for place in range(scalars.shape[0])}

    def scores(self, job: Job, values: Array, allowed: Array | None = None) -> Array:
        """Those of a tile of `values`. A pair that is not `allowed` may have any score."""
        xp, leaves = job.xp, self.leaves(values)
        if allowed is not None and (job.tracked or self.tracked or self.untraced or not is_writable(xp)):
            # The library would multiply a barred pair's cotangent of 0 by a slope that may be NaN.
            leaves = {leaf: xp.where(allowed, array, 1.0) for leaf, array in leaves.items()}
        if self.untraced is not None:
            scores = to_library(self.untraced(xp, leaves[VALUE]), xp, job.device, values.dtype)
        else:
            scores = Evaluator(xp, values.dtype, job.device, {})([self.kernel], leaves)[0]
        return xp.broadcast_to(scores if self.bias is None else scores + self.bias[:, None, :], values.shape)

    def for_pairs(self, result: Array) -> Array:
        """For each pair of a tile, its entry of the tile's `result`."""
        return result if self.by is None else columns_at(result, self.by, 0.0)

    def reduced(self, job: Job, scores: Array, allowed: Array | None, multiplies: bool = False) -> Partial:
        """The result of one tile. If it `multiplies`, the sums over `values` are a product of matrices."""
        xp, op, by = job.xp, self.op, self.by

        def folded(terms: Array, fold: str, empty: float) -> Array:
            if not terms.shape[2]:
                # The sum of no terms keeps the result in torch's graph.
                nothing = xp.sum(terms, axis=-1, keepdims=True)
                return nothing + xp.full((self.count,), empty, dtype=terms.dtype, device=job.device)
            if by is not None:
                return by_label(terms, by, xp.add if fold == "sum" else extreme(xp, fold), empty)
            if fold == op != "sum" and (tracks_gradient(terms) or is_transformed(terms)):
                # The first of equal extremes gets all of the gradient, which `min` and `max` would share out.
                ties = terms == getattr(xp, fold)(detached(terms), axis=-1, keepdims=True)
                so_far = xp.cumulative_sum(xp.astype(ties, terms.dtype), axis=-1)
                terms = xp.where(so_far > 1, empty, terms)
            return getattr(xp, fold)(terms, axis=-1, keepdims=True)

        empty = 0.0 if op in ("sum", "mean") else no_peak(op)
        terms = scores if allowed is None else xp.where(allowed, scores, empty)
        if op in ("min", "max"):
            return Partial(peaks=folded(terms, op, empty))
        weights = peaks = None
        if op == "mean":
            ones = xp.ones((1, 1, terms.shape[2]), dtype=terms.dtype, device=job.device)
            counts = folded(ones if allowed is None else xp.where(allowed, ones, 0.0), "sum", 0.0)
            weights = xp.broadcast_to(counts, (*terms.shape[:2], self.count))
        elif op != "sum":
            peaks = folded(detached(terms), "max", empty)
            terms = xp.exp(terms - self.for_pairs(shift_of(peaks)))
            weights = folded(terms, "sum", 0.0)
        if self.values is None:
            return Partial(None if op == "logsumexp" else folded(terms, "sum", 0.0), weights, peaks)
        if multiplies:
            sums = xp.astype(terms, xp.float64, copy=False) @ xp.astype(self.values, xp.float64, copy=False)
            return Partial(xp.astype(sums, terms.dtype, copy=False), weights, peaks)
        vectors = self.values.mT[:, None, :, :]
        if allowed is not None:
            vectors = xp.where(allowed[:, :, None, :], vectors, 0.0)
        return Partial(xp.sum(terms[:, :, None, :] * vectors, axis=-1), weights, peaks)


def tile_allowed(job: Job, allow: Filter, n: int, m: int) -> Array | None:
    """As `Filter.allowed`, or None if the filter bars no pair of the tile."""
    if allow.diagonal is not None and not -n < allow.diagonal < m:
        allow = allow._replace(diagonal=None)
    return allow.allowed(job, n, m) if allow.is_active else None


def _recomputed_by_jax(function: Callable[..., Partial], *arrays: Array) -> Partial:
    return sys.modules["jax"].checkpoint(function)(*arrays)


def _may_multiply(values: Array, is_filtered: bool) -> bool:
    """Whether a product of matrices in float64 is quick, and would take no NaN from a barred pair."""
    xp = namespace(values)
    return is_cheap_to_read(values) and not (is_filtered and not xp.all(xp.isfinite(values)))
