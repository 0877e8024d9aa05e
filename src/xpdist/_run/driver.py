"""The driver, which runs a call as one block or as many, and which later calls of the same shapes share."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from xpdist._base.arrays import Array, is_cuda, library, to_numpy
from xpdist._base.cache import CACHE, keep
from xpdist._engines.choice import warn_if_slow
from xpdist._engines.pairs import NO_FILTER, Extent, Filter, Pairs, Shape
from xpdist._engines.portable import PORTABLE
from xpdist._engines.reductions.base import Reduction, Whole
from xpdist._inputs.rows import Rows
from xpdist._measures.base import OwnValues
from xpdist._run.arguments import Metric, leading_shape
from xpdist._run.batches import as_batches
from xpdist._run.blocks import Cutter
from xpdist._run.call import Call, Request, read_call
from xpdist._run.filters import coded, filter_bytes
from xpdist._run.keys import key_of
from xpdist._run.labels import Coder
from xpdist._run.segments import Segment
from xpdist._run.selection import EVERY_ROW, Selection
from xpdist._run.staging import Staged, sent

T = TypeVar("T")


class Operands(NamedTuple):
    """The data of one call. An array or `Bits` stands here unread if its signature is in the driver's key."""

    queries: Any
    """`Rows`, an array or `Bits`; or None for the corpus itself."""
    corpus: Any
    """`Rows`, an array or `Bits`; or an index's list of segments."""
    allow: Filter = NO_FILTER
    """Its arrays have as many leading axes as the call."""
    coder: Coder | None = None
    selection: Selection = EVERY_ROW


class Driver:
    """Compares the rows of `queries` with those of `segments`, each taken as one sequence.

    Only an index has several segments, and only its search among itself has several parts of queries. A
    driver holds no rows. It is cached under `key` if all that it has worked out follows from the key.
    """

    @classmethod
    def start(
        cls, request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any]
    ) -> tuple[Driver, Operands]:
        """The driver and the operands of a public call on `x` and `y`, of which the second may be None."""
        key = key_of(request, x, y, metric, params)
        if (driver := CACHE.get(key)) is None:
            call, rows = read_call(request, key, x, y, metric, params)
            driver = cls(call, rows[:1], [Segment(rows[-1], keep=False)], key)
            x, y = rows[0], None if y is None else rows[1]
        return driver, Operands(None, x) if y is None else Operands(x, y)

    def __init__(
        self, call: Call, queries: Sequence[Rows], segments: Sequence[Segment], key: Hashable = None
    ) -> None:
        self.call, self.kind, first, corpus = call, call.request.kind, queries[0], segments[0].rows
        self.lead, self.extent = self._shape(queries, segments)
        batches, n, m = self.extent
        self.count = batches * (math.comb(n, 2) if self.kind == "triangle" else n * m)
        self.work, memory = self.count * first.width, call.memory_for(queries, segments, self.count)
        self.measures = call.bound_to(queries, segments, idle=not self.work)
        """The measure, bound to each part of the queries and each segment."""
        if memory is not None:
            self.measures = [[bound.limited(memory) for bound in row] for row in self.measures]
        self.bound = bound = self.measures[0][0]
        mirrors = call.request.mirrors and not call.request.search
        self._symmetric = first is corpus and mirrors and bound.job.formula.symmetric
        self._rounds, self._queries_kind = bound.rounds, (first.binary, first.sparse)
        self._in_one_block = len(segments) == 1 and not bound.remote and self._fits(queries, segments)
        is_plain = isinstance(bound.binding.encode, OwnValues) and bound.ready and not bound.strided
        self._as_given = (
            is_plain and bound.engine is not PORTABLE and len(first.shape) == len(corpus.shape) == 2
        )
        """Whether the operands are matrices of floats that a fused engine takes as they are."""
        # Such rows need no pass of their own, and only a GPU's search does arithmetic in their library. CuPy
        # must always be told which device to allocate on.
        on_gpu = is_cuda(call.xp, call.device) and (call.request.search or library(call.xp) == "cupy")
        is_bare = self._as_given and not on_gpu
        self._needs_guard = not is_bare or call.options.progress or self._rounds
        if key is not None and call.is_cached and self.work and memory is None and not call.options.progress:
            keep(key, self)

    def _shape(self, queries: Sequence[Rows], segments: Sequence[Segment]) -> tuple[Shape, Extent]:
        lead = leading_shape([queries[0], segments[0].rows])
        n, m = sum([rows.count for rows in queries]), sum([segment.rows.count for segment in segments])
        return lead, Extent(math.prod(lead), n, m)

    def _fits(self, queries: Sequence[Rows], segments: Sequence[Segment]) -> bool:
        """Whether encoding and broadcasting all of the rows at once stays within the memory for a block."""
        if self.bound.ready and not self.lead:
            return True
        return Cutter(self.measures, queries, segments, self.lead).fits_one_block()

    def selecting(self, m: int) -> Self:
        """The driver for operands with a `Selection` of `m` corpus rows, which blocks have to gather."""
        driver = copy.copy(self)
        driver.extent, driver._in_one_block, driver._needs_guard = self.extent._replace(m=m), False, True
        driver.count, driver.work = (total // self.extent.m * m for total in (self.count, self.work))
        return driver

    def guarded(self, work: Callable[..., T], *arguments: Any) -> T:
        """``work(*arguments)`` under the call's options, with its progress bar if it has one."""
        if not self._needs_guard:
            return work(*arguments)
        call = self.call
        if self.bound.engine is PORTABLE:
            warn_if_slow(self.bound.reason, call.options.engine, self.work)
        if self._rounds and library(call.xp) == "jax":
            from xpdist._base.jax_float64 import in_float64

            work, arguments = in_float64, (partial(work, *arguments),)
        if not call.options.progress:
            return call.guarded(work, *arguments)
        from tqdm.auto import tqdm

        with tqdm(total=self.count, unit=" pairs", unit_scale=True) as bar:
            counting = threading.Lock()

            def advance(pairs: int) -> None:
                with counting:
                    bar.update(min(pairs, self.count - bar.n))

            self.measures = [[bound.reporting(advance) for bound in row] for row in self.measures]
            self.bound = self.measures[0][0]
            result = call.guarded(work, *arguments)
            advance(self.count)
            return result

    def reduce(self, reduction: Reduction, operands: Operands) -> Any:
        """The result, with one axis of batches."""
        if (pairs := self.one_block(reduction, operands)) is not None:
            return self.bound.reduce(pairs, reduction)
        parts = (
            (block, bound.reduce(pairs, reduction.for_block(block)))
            for block, bound, pairs in self.blocks(reduction, operands)
        )
        return reduction.merge(self.whole, parts)

    def one_block(self, reduction: Reduction, operands: Operands) -> Pairs | None:
        """All of the pairs, if they need no cutting."""
        (x, y, allow, coder, _), bound, lead = operands, self.bound, self.lead
        if not self._in_one_block or not reduction.suits_one_block(self._rounds):
            return None
        if allow is not NO_FILTER:
            if filter_bytes(allow, coder, lead, bound.block_bytes) > bound.block_bytes:
                return None
            allow = coded(allow.map(lambda array: as_batches(array, lead, array.ndim - len(lead))), coder)
        corpus = y[0].kept(bound, self._queries_kind) if type(y) is list and y[0].keep else None
        if self._as_given:
            right = corpus.rows if corpus else array_of(y[0].rows if type(y) is list else y)[None]
            left = right if x is None else array_of(x)[None]
        else:
            queries, segments = self.rows(operands)
            right = corpus.rows if corpus else bound.batches(bound.encode(segments[0].rows), lead)
            left = right if x is None else bound.batches(bound.encode(queries[0]), lead)
        return Pairs(self.kind, left, right, allow, None, corpus)

    def blocks(self, reduction: Reduction, operands: Operands) -> Iterator[Staged]:
        """Each block in turn, on the device that computes it."""
        staged = self._cut(reduction, operands)
        return sent(self.bound.job, staged) if self.bound.remote else staged

    def _cut(self, reduction: Reduction, operands: Operands) -> Iterator[Staged]:
        _, _, allow, coder, selection = operands
        cutter = Cutter(self.measures, *self.rows(operands), self.lead, allow, coder, selection)
        return cutter.blocks(self.whole, reduction, resident=self.call.options.device is not None)

    @property
    def whole(self) -> Whole:
        call, job = self.call, (self.bound.scoring or self.bound).job
        if not self.bound.remote:
            return Whole(job, self.kind, self.extent, self._symmetric)
        at_home = replace(job, xp=call.xp, device=call.device)
        return Whole(at_home, self.kind, self.extent, self._symmetric, to_numpy)

    def rows(self, operands: Operands) -> tuple[Sequence[Rows], Sequence[Segment]]:
        """The parts of the queries, and the segments. The values of unread operands are checked here."""
        x, y = operands.queries, operands.corpus
        if type(y) is not list:
            if not isinstance(y, Rows):
                x, y = (None, *self.call.checked([y])) if x is None else self.call.checked([x, y])
            y = [Segment(y, keep=False)]
        if x is None:
            return [segment.rows for segment in y], y
        return [x] if isinstance(x, Rows) else self.call.checked([x], y), y


def array_of(operand: Any) -> Array:
    return operand.storage if isinstance(operand, Rows) else operand
