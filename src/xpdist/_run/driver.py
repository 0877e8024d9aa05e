"""The driver. It cuts a call into blocks that fit in memory, has each reduced, and merges their results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from xpdist._base.arrays import Array, contiguous, namespace, to_numpy
from xpdist._base.spans import length, spans
from xpdist._engines.choice import warn_if_slow
from xpdist._engines.job import ignore_progress
from xpdist._engines.pairs import NO_FILTER, Corpus, Extent, Filter, PairKind, Pairs, Shape
from xpdist._engines.reductions.base import Block, Reduction, Whole
from xpdist._inputs.rows import Rows
from xpdist._run.batches import Batches, as_batches, cut_batches, own_batches, repeated_bytes
from xpdist._run.bound import BoundMeasure
from xpdist._run.call import Advance, Call
from xpdist._run.filters import Coder
from xpdist._run.segments import Segment
from xpdist._run.staging import Staged, resident, sent


class Driver:
    """The pairs of one call: the rows of `queries` against those of `segments`, each taken as one sequence.

    Only an index has several segments, and only its search among itself has several parts of queries.
    """

    def __init__(
        self,
        call: Call,
        kind: PairKind,
        queries: Sequence[Rows],
        segments: Sequence[Segment],
        lead: Shape,
    ) -> None:
        n, m = queries[0].shape[-2], segments[0].rows.shape[-2]
        if len(segments) > 1:
            queries = [rows for rows in queries if rows.count] or queries[:1]
            segments = [segment for segment in segments if segment.rows.count] or segments[:1]
            n, m = sum(rows.count for rows in queries), sum(segment.rows.count for segment in segments)
        self.call, self.kind, self.lead = call, kind, lead
        self.queries, self.segments, self.extent = queries, segments, Extent(math.prod(lead), n, m)
        self.count = self.extent.batches * (n * (n - 1) // 2 if kind == "triangle" else n * m)
        self.allow = NO_FILTER
        """Its arrays have as many leading axes as `lead`."""
        self.coder: Coder | None = None
        self.bounds: list[list[BoundMeasure]] = []
        """The measure, bound to each part of the queries and each segment."""

    def reduce(self, reduction: Reduction, advance: Advance) -> Any:
        """The result, with one axis of batches. It must be called within `Call.run`."""
        bound = self.bind(advance, idle=reduction.is_empty)
        if (pairs := self.in_one_block(bound, reduction)) is not None:
            return bound.reduce(pairs, reduction)
        parts = (
            (block, bound.reduce(pairs, reduction.for_block(length(block.rows))))
            for block, bound, pairs in self.blocks(reduction)
        )
        return reduction.merge(self.whole, parts)

    def bind(self, advance: Advance, *, idle: bool = False, quiet: bool = False) -> BoundMeasure:
        """Sets `bounds`, and returns the first. Unless `quiet`, it warns if that would be slow."""
        call, queries, segments = self.call, self.queries, self.segments
        work = 0 if idle else self.count * queries[0].shape[-1]
        bounds = [[call.bound(rows, segment, idle=not work) for segment in segments] for rows in queries]
        memory = call.memory_for(queries, segments, self.count)
        if memory != call.max_memory or advance is not ignore_progress:
            bounds = [[bound.limited(memory, advance) for bound in row] for row in bounds]
        # Results are merged field by field, so if the values of one segment are scored, those of all must be.
        if len(segments) > 1 and any(bound.scoring for row in bounds for bound in row):
            bounds = [[replace(bound, scoring=bound.scoring or bound) for bound in row] for row in bounds]
        self.bounds, first = bounds, bounds[0][0]
        warn_if_slow(first.engine, first.reason, call.options.engine, 0 if quiet else work)
        return first

    @property
    def whole(self) -> Whole:
        call, bound = self.call, self.bounds[0][0]
        job, same = (bound.scoring or bound).job, self.queries[0] is self.segments[0].rows
        whole = Whole(job, self.kind, self.extent, same and job.formula.symmetric and not call.request.search)
        return (
            whole._replace(job=replace(job, xp=call.xp, device=call.device), deliver=to_numpy)
            if bound.remote
            else whole
        )

    def in_one_block(self, bound: BoundMeasure, reduction: Reduction) -> Pairs | None:
        """All of the pairs, if they need no cutting."""
        queries, segment, lead = self.queries[0], self.segments[0], self.lead
        if len(self.segments) > 1 or bound.remote or not reduction.suits_one_block(bound.rounds):
            return None
        if (len(lead) > 1 or not bound.ready) and self._scratch(lead, least_batches=1) > bound.block_bytes:
            return None
        if self.coder and 8 * self.extent.batches * self.extent.m > bound.block_bytes:
            return None
        corpus = segment.kept(bound, queries) if segment.keep else None
        if corpus is not None and corpus.rows.shape[0] not in (1, self.extent.batches):
            return None
        y = bound.batches(bound.encode(segment.rows), lead) if corpus is None else corpus.rows
        x = y if queries is segment.rows else bound.batches(bound.encode(queries), lead)
        allow = self.allow
        if allow is not NO_FILTER:
            allow = self._coded(allow.map(lambda array: as_batches(array, lead, array.ndim - len(lead))))
        return Pairs(self.kind, x, y, allow, None, corpus)

    def _coded(self, allow: Filter) -> Filter:
        if self.coder is None or allow.labels is None:
            return allow
        return allow._replace(labels=(allow.labels[0], self.coder(allow.labels[1])))

    def _scratch(self, block: Shape, least_batches: int) -> int:
        """The most that any operand takes in a block with these leading axes and all rows.

        Encoding counts only for an operand with at least `least_batches`.
        """
        bound, most = self.bounds[0][0], 0
        operands = [(rows, False) for rows in self.queries] + [
            (each.rows, each.keep) for each in self.segments
        ]
        for rows, kept in operands:
            own, size = rows.shape[:-2], rows.count * rows.width * bound.job.item_bytes
            if math.prod(own) >= least_batches:
                most = max(most, own_batches(own, block) * rows.count * bound.row_bytes(rows, kept))
            most = max(most, repeated_bytes(own, block, size, bound.block_bytes))
        for array in self.allow.arrays:
            own, size = array.shape[: len(block)], 8 * math.prod(array.shape[len(block) :])
            most = max(most, repeated_bytes(own, block, size, bound.block_bytes))
        return most

    def blocks(self, reduction: Reduction) -> Iterator[Staged]:
        """Each block in turn, on the device that computes it."""
        bound, whole = self.bounds[0][0], self.whole

        def scratch(block: Shape) -> int:
            # Cutting the batches does nothing for an operand that has only one, so its rows are cut instead.
            return max(self._scratch(block, least_batches=2), math.prod(block) * reduction.batch_bytes(whole))

        cuts = cut_batches(self.lead, scratch, bound.block_bytes)
        staged = itertools.chain.from_iterable(self._in_batches(some, whole, reduction) for some in cuts)
        return sent(bound.job, staged) if bound.remote else staged

    def _in_batches(self, some: Batches, whole: Whole, reduction: Reduction) -> Iterator[Staged]:
        lead, first_query = some.shape, 0
        allow = self.allow.map(lambda array: some.of(array, array.ndim - len(lead)))
        for queries, bounds in zip(self.queries, self.bounds, strict=True):
            height = min(_step(bound, queries, lead) for bound in bounds)
            sources = [
                _Source(
                    self.call,
                    bound,
                    some,
                    segment.rows,
                    segment.kept(bound, queries) if segment.keep else None,
                )
                for bound, segment in zip(bounds, self.segments, strict=True)
            ]
            widths = (min(source.step, self._filter_step(allow, height)) for source in sources)
            most = (Extent(length(some.flat), height, width) for width in widths)
            steps = [reduction.steps(whole, each, bounds[0].result_bytes) for each in most]
            for asked in spans(queries.count, steps[0].n):
                place, first_row = slice(first_query + asked.start, first_query + asked.stop), 0
                for source, step in zip(sources, steps, strict=True):
                    x = None
                    for span in spans(source.rows.count, step.m, asked.start * whole.is_upper):
                        y, corpus = source.part(span)
                        same = queries is source.rows and asked == span and not whole.is_upper
                        if x is None and not same:
                            x = _Source(self.call, source.bound, some, queries, None).part(asked)[0]
                        block = Block(some.flat, place, slice(first_row + span.start, first_row + span.stop))
                        window = self._coded(allow.window(block.queries, block.rows))
                        yield Staged(
                            block, source.bound, Pairs("all", y if same else x, y, window, None, corpus)
                        )
                    first_row += source.rows.count
            first_query += queries.count

    def _filter_step(self, allow: Filter, height: int) -> int:
        """For how many corpus rows at a time the filter may be coded or sent, with so many queries."""
        bound, row_bytes = self.bounds[0][0], 0
        if self.coder and allow.labels:
            row_bytes = 8 * allow.labels[1].shape[0]
        if bound.remote and allow.mask is not None and min(allow.mask.shape[1:]) > 1:
            row_bytes += allow.mask.shape[0] * min(height, allow.mask.shape[1])
        return bound.block_bytes // row_bytes if row_bytes else self.extent.m


def _step(bound: BoundMeasure, rows: Rows, lead: Shape, encoded: bool = False) -> int:
    size = own_batches(rows.shape[:-2], lead) * bound.row_bytes(rows, encoded)
    return bound.block_bytes // size if size else rows.count


class _Source:
    """Gives the encoded rows of an operand's blocks within some batches."""

    def __init__(
        self, call: Call, bound: BoundMeasure, some: Batches, rows: Rows, kept: Corpus | None
    ) -> None:
        self.bound, self.rows, self._some = bound, rows, some
        # An index that was given a device keeps its corpus there, if that fits.
        self._there = resident(bound.job, kept) if kept and bound.remote and call.options.device else None
        self._kept = self._there or kept
        self.step = rows.count if self._there else _step(bound, rows, some.shape, kept is not None)
        """How many rows to take at a time."""

    def part(self, span: slice) -> tuple[Array, Corpus | None]:
        """The rows as engines take them, and what is kept about just those rows."""
        rows, some, kept, is_whole = self.rows, self._some, self._kept, length(span) == self.rows.count
        if kept is None:
            rows = rows.in_batches(some.index)
            encoded = self.bound.encode(rows if is_whole else rows.window(span))
            return self.bound.batches(encoded, some.shape), None
        own = rows.shape[:-2]
        if is_whole and math.prod(own) == own_batches(own, some.shape) in (1, length(some.flat)):
            return kept.rows, None if self.bound.remote and not self._there else kept
        encoded = kept.rows[:, span, :]
        if own:
            encoded = some.of(namespace(encoded).reshape(encoded, (*own, *encoded.shape[1:])), 2)
        return contiguous(encoded), None
