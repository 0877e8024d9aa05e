"""The driver, which runs a call as one block or as many, and which later calls of the same shapes share."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from xpdist._base.arrays import to_numpy
from xpdist._base.cache import CACHE, keep
from xpdist._base.spans import length
from xpdist._engines.choice import warn_if_slow
from xpdist._engines.pairs import NO_FILTER, Extent, Filter, Pairs
from xpdist._engines.portable import PORTABLE
from xpdist._engines.reductions.base import Reduction, Whole
from xpdist._inputs.reading import paired_shape
from xpdist._inputs.rows import Rows
from xpdist._measures.base import OwnValues
from xpdist._run.arguments import Metric, leading_shape
from xpdist._run.batches import as_batches
from xpdist._run.blocks import Cutter, filter_bytes, listed_pairs, paired_blocks, paired_in_one_block
from xpdist._run.call import Call, Request, read_call
from xpdist._run.filters import Coder, coded
from xpdist._run.keys import key_of
from xpdist._run.segments import Segment
from xpdist._run.staging import Staged, sent

T = TypeVar("T")
Operand: TypeAlias = Any
"""`Rows`; an array or `Bits` whose signature is in a cached driver's key; or an index's list of segments."""


def start(
    request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any]
) -> tuple[Driver, Operand, Operand]:
    """The driver of a call, with its queries and its corpus. Queries of None stand for the corpus itself."""
    key = key_of(request, x, y, metric, params)
    if (driver := CACHE.get(key)) is None:
        call, operands = read_call(request, key, x, y, metric, params)
        driver = Driver(call, operands[:1], [Segment(operands[-1], keep=False)], key)
        x, y = operands[0], None if y is None else operands[1]
    return (driver, None, x) if y is None else (driver, x, y)


class Driver:
    """Compares the rows of `queries` with those of `segments`, each taken as one sequence.

    Only an index has several segments, and only its search among itself has several parts of queries. A
    driver holds no rows. It is cached under `key` if all that it has worked out follows from the key.
    """

    def __init__(
        self, call: Call, queries: Sequence[Rows], segments: Sequence[Segment], key: Hashable = None
    ) -> None:
        self.call, self.kind, first, corpus = call, call.request.kind, queries[0], segments[0].rows
        if self.kind == "listed":
            self.lead = paired_shape(first, corpus)
            self.extent = Extent(1, math.prod(self.lead), 1)
        else:
            self.lead = leading_shape([first, corpus])
            n, m = sum([rows.count for rows in queries]), sum([segment.rows.count for segment in segments])
            self.extent = Extent(math.prod(self.lead), n, m)
        batches, n, m = self.extent
        self.count = batches * (math.comb(n, 2) if self.kind == "triangle" else n * m)
        self._work, memory = self.count * first.width, call.memory_for(queries, segments, self.count)
        self.bounds = call.bound_to(queries, segments, idle=not self._work)
        """The measure, bound to each part of the queries and each segment."""
        if memory is not None:
            self.bounds = [[bound.limited(memory) for bound in row] for row in self.bounds]
        self.bound = bound = self.bounds[0][0]
        self._symmetric = first is corpus and not call.request.search and bound.job.formula.symmetric
        self._rounds, self._queries_kind = bound.rounds, (first.binary, first.sparse)
        self._in_one_block = len(segments) == 1 and not bound.remote
        if self._in_one_block and self.kind == "listed":
            self._in_one_block = paired_in_one_block(bound, first, corpus, self.lead)
        elif self._in_one_block and (len(self.lead) > 1 or not bound.ready or segments[0].keep):
            self._in_one_block = Cutter(self.bounds, queries, segments, self.lead).fits_one_block()
        self._as_given = (
            isinstance(bound.binding.encode, OwnValues)
            and bound.ready
            and not (bound.strided or bound.engine is PORTABLE or first.sparse or corpus.sparse)
            and (
                first.shape == corpus.shape and len(first.shape) == 2
                if self.kind == "listed"
                else not self.lead
            )
        )
        """Whether the operands are arrays of floats that a fused engine takes as they are."""
        # A matrix of such rows involves no arithmetic of their library, and no pass over them.
        self._needs_no_guard = self._as_given and not (
            call.request.search or call.options.progress or self._rounds
        )
        if key is not None and call.is_cached and self._work and memory is None and not call.options.progress:
            keep(key, self)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """``work(*arguments)`` under the call's options, with its progress bar if it has one."""
        if self._needs_no_guard:
            return work(*arguments)
        call = self.call
        if self.bound.engine is PORTABLE:
            warn_if_slow(self.bound.reason, call.options.engine, self._work)
        if not call.options.progress:
            return call.guarded(work, *arguments)
        from tqdm.auto import tqdm

        with tqdm(total=self.count, unit=" pairs", unit_scale=True) as bar:
            counting = threading.Lock()

            def advance(pairs: int) -> None:
                with counting:
                    bar.update(min(pairs, self.count - bar.n))

            self.bounds = [[bound.reporting(advance) for bound in row] for row in self.bounds]
            self.bound = self.bounds[0][0]
            result = call.guarded(work, *arguments)
            advance(self.count)
            return result

    def reduce(
        self,
        reduction: Reduction,
        x: Operand,
        y: Operand,
        allow: Filter = NO_FILTER,
        coder: Coder | None = None,
    ) -> Any:
        """The result, with one axis of batches. The arrays of `allow` have as many leading axes as `lead`."""
        if (pairs := self.one_block(reduction, x, y, allow, coder)) is not None:
            return self.bound.reduce(pairs, reduction)
        parts = (
            (block, bound.reduce(pairs, reduction.for_block(length(block.rows))))
            for block, bound, pairs in self.blocks(reduction, x, y, allow, coder)
        )
        return reduction.merge(self.whole, parts)

    def one_block(
        self, reduction: Reduction, x: Operand, y: Operand, allow: Filter, coder: Coder | None
    ) -> Pairs | None:
        """All of the pairs, if they need no cutting."""
        if not self._in_one_block or not reduction.suits_one_block(self._rounds):
            return None
        bound, lead, corpus = self.bound, self.lead, None
        if allow is not NO_FILTER:
            if filter_bytes(allow, coder, lead, bound.block_bytes) > bound.block_bytes:
                return None
            allow = coded(allow.map(lambda array: as_batches(array, lead, array.ndim - len(lead))), coder)
        if type(y) is list:
            corpus, y = (
                y[0].kept(bound, self._queries_kind) if y[0].keep else None,
                y if y[0].keep else y[0].rows,
            )
        if self._as_given:
            x = x.storage if isinstance(x, Rows) else x
            y = y if corpus else y.storage if isinstance(y, Rows) else y
            if self.kind == "listed":
                return Pairs("listed", x, y)
            y = corpus.rows if corpus else y[None]
            return Pairs(self.kind, y if x is None else x[None], y, allow, None, corpus)
        queries, segments = self.operands(x, y)
        if self.kind == "listed":
            return listed_pairs(bound, queries[0], segments[0].rows, lead)
        y = corpus.rows if corpus else bound.batches(bound.encode(segments[0].rows), lead)
        return Pairs(
            self.kind,
            y if x is None else bound.batches(bound.encode(queries[0]), lead),
            y,
            allow,
            None,
            corpus,
        )

    def blocks(
        self,
        reduction: Reduction,
        x: Operand,
        y: Operand,
        allow: Filter = NO_FILTER,
        coder: Coder | None = None,
    ) -> Iterator[Staged]:
        """Each block in turn, on the device that computes it."""
        queries, segments = self.operands(x, y)
        if self.kind == "listed":
            staged = paired_blocks(self.bound, queries[0], segments[0].rows, self.lead)
        else:
            cutter = Cutter(self.bounds, queries, segments, self.lead, allow, coder)
            staged = cutter.blocks(self.whole, reduction, resident=self.call.options.device is not None)
        return sent(self.bound.job, staged) if self.bound.remote else staged

    @property
    def whole(self) -> Whole:
        call, job = self.call, (self.bound.scoring or self.bound).job
        whole = Whole(job, self.kind, self.extent, self._symmetric and self.kind != "listed")
        if not self.bound.remote:
            return whole
        return whole._replace(job=replace(job, xp=call.xp, device=call.device), deliver=to_numpy)

    def operands(self, x: Operand, y: Operand) -> tuple[Sequence[Rows], Sequence[Segment]]:
        """The parts of the queries and the segments. Rows that have not been read are checked here."""
        if type(y) is not list:
            if not isinstance(y, Rows):
                x, y = (None, *self.call.checked([y])) if x is None else self.call.checked([x, y])
            y = [Segment(y, keep=False)]
        if x is None:
            return [segment.rows for segment in y], y
        return [x] if isinstance(x, Rows) else self.call.checked([x], y), y
