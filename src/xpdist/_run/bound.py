"""A measure that is bound to some kinds of rows: how they are encoded, and the engine that compares them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xpdist._base.arrays import Array, contiguous, detached, is_cuda, to_library
from xpdist._base.spans import ceil_div
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs, Shape, is_compact, widened
from xpdist._engines.reductions.base import Reduction
from xpdist._engines.reductions.store import Store
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._measures.base import Binding, OwnValues
from xpdist._run.batches import as_batches

# The rows of one block, and its result, may each take this share of a call's memory.
BLOCK_SHARE = 8
# A streamed block is large enough to amortise a search's launches, and small enough to arrive soon.
STREAMED_BLOCK_BYTES = 2**28
# Values that are computed in float64 are rounded in tiles of these sizes, which a CPU has in its cache.
CPU_ROUNDED_TILE, GPU_ROUNDED_TILE = 2**20, 2**26
# A compact corpus that is searched only once is converted if its copy is so small as to stay in the cache.
MOST_WIDENED_BYTES = 2**20


@dataclass(frozen=True)
class BoundMeasure:
    binding: Binding
    job: Job
    """It is for the device on which the work is done, which need not be where the rows are."""
    engine: Engine
    reason: str
    """Why that engine was chosen."""
    max_memory: int
    """For the whole call. The job has what the blocks of rows leave."""
    remote: bool = False
    """Whether the rows are on the host and have to be sent to the job's device."""
    ready: bool = False
    """Whether encoding the rows copies nothing."""
    strided: bool = False
    """Whether the engine converts the rows as it reads them, so that they need not even be contiguous."""
    scoring: BoundMeasure | None = None
    """For a search, which ranks by distance: what gives its values as similarities or with gradients."""

    @property
    def rounds(self) -> bool:
        """Whether the work is in float64 and the result in float32."""
        return self.job.formula.double and self.job.dtype == "float32"

    @property
    def block_bytes(self) -> int:
        return self.max_memory // BLOCK_SHARE

    @property
    def result_bytes(self) -> int:
        """The most that the result of one block may take before it is merged."""
        if not self.rounds:
            return self.block_bytes * (2 if self.remote else 1)
        tile = GPU_ROUNDED_TILE if is_cuda(self.job.xp, self.job.device) else CPU_ROUNDED_TILE
        return min(self.block_bytes // 2, tile * self.job.item_bytes)

    def limited(self, max_memory: int) -> BoundMeasure:
        """The same for a call that may take less memory than usual."""
        job = replace(self.job, max_memory=ceil_div(self.job.max_memory * max_memory, self.max_memory))
        return replace(
            self, job=job, max_memory=max_memory, scoring=self.scoring and self.scoring.limited(max_memory)
        )

    def reporting(self, advance: Callable[[int], object]) -> BoundMeasure:
        return replace(self, job=replace(self.job, advance=advance))

    def row_bytes(self, rows: Rows, encoded: bool = False, *, gathered: bool = False) -> int:
        """The scratch for encoding and sending one row of one batch, if it is not `encoded` already."""
        packing = 8 if self.job.formula.packed else 1
        if gathered or not (encoded or self.ready or self.binding.is_ready(rows)):
            return max(rows.row_bytes // max(math.prod(rows.shape[:-2]), 1) // packing, 1)
        if not self.remote:
            return 0
        size = (
            ceil_div(rows.width, 8)
            if packing > 1
            else rows.width * (8 if self.rounds else self.job.item_bytes)
        )
        return max(size, size * self.block_bytes // STREAMED_BLOCK_BYTES)

    def encode(self, rows: Rows) -> Array:
        """An array (..., rows, features), in the library of the rows."""
        encode = self.binding.encode
        if not isinstance(encode, OwnValues) or not isinstance(rows, ArrayRows):
            return encode(rows)
        if self.ready or self.binding.is_ready(rows):
            return rows.array
        converted = None if self.remote else self.engine.converted(self.job, rows.array, encode.dtype)
        return encode(rows) if converted is None else converted

    def batches(self, encoded: Array, lead: Shape) -> Array:
        """Encoded rows as engines take them."""
        batches = as_batches(encoded, lead) if lead else encoded[None, ...]
        return batches if self.strided or not lead else contiguous(batches)

    def compute(self, job: Job, pairs: Pairs, reduction: Reduction) -> Any:
        """The engine's result for `job`, which is this one's or a part of it, with any gradients."""
        if job.formula.double and job.dtype == "float32":
            return reduction.rounded(
                job.xp, self.compute(replace(job, dtype="float64"), pairs, reduction.widened())
            )
        if reduction.is_empty or reduction.needs_tiles:
            return reduction.from_tiles(self.compute, job, pairs)
        if pairs.allow.candidates is not None:
            return reduction.from_candidates(self.compute, job, pairs)
        if (job.tracked or reduction.tracked) and job.graph is not None:
            # This imports torch, which only a tracked job is sure to have.
            from xpdist._autograd.recording import recorded

            return recorded(self.engine, job, _differentiable(job, pairs, reduction), reduction)
        return self.engine.run(job, pairs, reduction)

    def _with_few_rows_widened(self, pairs: Pairs) -> Pairs:
        """Kernels are compiled for each compact dtype, which does not pay for rows that are few."""
        x, y, job = pairs.x, pairs.y, self.job
        x_bytes, y_bytes = (math.prod(rows.shape) * job.item_bytes for rows in (x, y))
        if pairs.corpus is None and y_bytes <= min(self.block_bytes, MOST_WIDENED_BYTES):
            y = widened(job, y)
        if x is pairs.y:
            return pairs._replace(x=y, y=y)
        return pairs._replace(x=widened(job, x) if x_bytes <= self.block_bytes else x, y=y)

    def reduce(self, pairs: Pairs, reduction: Any) -> Any:
        """The result of one block."""
        scoring = self.scoring
        if is_compact(self.job, pairs.x) or is_compact(self.job, pairs.y):
            pairs = self._with_few_rows_widened(pairs)
        if self.remote:
            reduction = reduction.converted(lambda array: to_library(array, self.job.xp, self.job.device))
        if scoring is None:
            return self.compute(self.job, pairs, reduction)
        plain, job = pairs, scoring.job
        if job.tracked:
            x = detached(pairs.x)
            y = x if pairs.y is pairs.x else pairs.y if pairs.corpus else detached(pairs.y)
            plain = pairs._replace(x=x, y=y)
        found = self.compute(self.job, plain, reduction)
        from_distance = job.formula.from_distance
        if from_distance is None or job.tracked or job.formula.double or job.formula.sparse:
            return found._replace(scores=reduction.scored(scoring.compute, job, pairs, found))
        return found._replace(scores=from_distance(found.distances))


def _differentiable(job: Job, pairs: Pairs, reduction: Reduction) -> Pairs:
    """The kernels for gradients read no compact rows, so the rows that stored values need are converted."""
    x, y, numbers = pairs.x, pairs.y, pairs.numbers
    if not isinstance(reduction, Store) or not (is_compact(job, x) or is_compact(job, y)):
        return pairs
    if numbers is not None and is_compact(job, y) and (count := numbers[1].shape[0]) < y.shape[0]:
        y = job.xp.take(y, numbers[1], axis=0)
        numbers = numbers[0], job.xp.arange(count, device=job.device)
    return pairs._replace(x=widened(job, x), y=widened(job, y), numbers=numbers, corpus=None)
