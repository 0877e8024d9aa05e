"""Cutting a call into blocks whose rows can be encoded, broadcast and sent within its memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from xpdist._base.arrays import Array, contiguous, namespace
from xpdist._base.spans import length, spans
from xpdist._engines.pairs import NO_FILTER, Corpus, Extent, Filter, Pairs, Shape
from xpdist._engines.reductions.base import Block, Reduction, Whole
from xpdist._inputs.rows import Rows
from xpdist._run.batches import Batches, cut_batches, own_batches, repeated_bytes
from xpdist._run.bound import BoundMeasure
from xpdist._run.filters import coded, filter_bytes
from xpdist._run.labels import Coder
from xpdist._run.segments import Segment
from xpdist._run.selection import EVERY_ROW, Selection
from xpdist._run.staging import Staged, resident_copy


@dataclass(frozen=True)
class Cutter:
    """Cuts the leading axes first, then the queries, and then each segment of the corpus."""

    measures: Sequence[Sequence[BoundMeasure]]
    queries: Sequence[Rows]
    segments: Sequence[Segment]
    lead: Shape
    allow: Filter = NO_FILTER
    coder: Coder | None = None
    selection: Selection = EVERY_ROW

    def fits_one_block(self) -> bool:
        """For a single segment, and no filter."""
        segment = self.segments[0]
        if segment.keep and math.prod(segment.rows.shape[:-2]) not in (1, math.prod(self.lead)):
            return False
        return self._scratch(self.lead, least_batches=1) <= self.measures[0][0].block_bytes

    def _scratch(self, block: Shape, least_batches: int) -> int:
        """The most that any operand takes in a block with these leading axes and all rows.

        Encoding counts only for an operand that has at least `least_batches`.
        """
        bound, most = self.measures[0][0], 0
        corpus = [(segment.rows, segment.keep) for segment in self.segments]
        for rows, kept in [(rows, False) for rows in self.queries] + corpus:
            own, size = rows.shape[:-2], rows.count * rows.width * bound.job.item_bytes
            if math.prod(own) >= least_batches:
                each = bound.row_bytes(rows, kept, gathered=self.selection is not EVERY_ROW)
                most = max(most, own_batches(own, block) * rows.count * each)
            most = max(most, repeated_bytes(own, block, size, bound.block_bytes))
        return most

    def blocks(self, whole: Whole, reduction: Reduction, *, resident: bool) -> Iterator[Staged]:
        """If `resident`, a kept corpus that has to be sent to a device stays there, where it fits."""
        room, orders = self.measures[0][0].block_bytes, self.selection[:2]
        one_by_one = any(order is not None and math.prod(order.shape[:-1]) > 1 for order in orders)

        def scratch(block: Shape) -> int:
            # Cutting the batches does nothing for an operand that has only one, so its rows are cut instead.
            rows, batches = self._scratch(block, least_batches=2), math.prod(block)
            # Batches that each take their rows in their own order cannot share a block.
            results = batches * (room if one_by_one else reduction.batch_bytes(whole))
            return max(rows, results, filter_bytes(self.allow, None, block, room))

        for some in cut_batches(self.lead, scratch, room):
            allow, selection = some.of_filter(self.allow), self.selection.map(partial(some.of, trailing=1))
            asked = _numbers_within(selection.queries, self.queries, [rows.count for rows in self.queries])
            taken = _numbers_within(selection.corpus, [each.rows for each in self.segments], selection.counts)
            # Rows among themselves that are taken in one order are gathered once.
            asked, first = taken if selection.queries is selection.corpus is not None else asked, 0
            for queries, own, bounds in zip(self.queries, asked, self.measures, strict=True):
                kind = queries.binary, queries.sparse
                sources = [
                    _Source(bound, some, segment.rows, numbers, kept, resident)
                    for bound, segment, numbers in zip(bounds, self.segments, taken, strict=True)
                    for kept in [segment.kept(bound, kind) if segment.keep and numbers is None else None]
                ]
                # An empty part is left out, unless the result needs it for its shape.
                if queries.count or (queries is self.queries[0] and not whole.extent.n):
                    asking = [_Source(bound, some, queries, own) for bound in bounds]
                    yield from self._bands(whole, reduction, allow, selection, first, asking, sources)
                first += queries.count

    def _bands(
        self,
        whole: Whole,
        reduction: Reduction,
        allow: Filter,
        selection: Selection,
        first: int,
        asking: Sequence[_Source],
        sources: Sequence[_Source],
    ) -> Iterator[Staged]:
        """The blocks of one part of the queries, which starts at query `first`, within some batches.

        The queries have a source for each of the corpus, as each segment may need them encoded its own way.
        """
        both = list(zip(asking, sources, strict=True))
        both = [each for each in both if each[1].count] or both[:1]
        some, bound = sources[0].some, sources[0].bound
        height = min(self._filter_height(allow, selection, whole), *(own.step for own, _ in both))
        widths = (min(source.step, self._filter_step(allow, height, whole.extent.m)) for _, source in both)
        most = (Extent(length(some.flat), height, width) for width in widths)
        steps = [reduction.steps(whole, each, bound.result_bytes) for each in most]
        for asked in spans(asking[0].count, steps[0].n):
            first_row, queries = 0, shifted(asked, first)
            for (own, source), step in zip(both, steps, strict=True):
                x, rows = None, slice(asked.start * whole.is_upper, source.count)
                if source.copies and (length(asked) < own.count or step.m < source.count):
                    rows = _in_groups(allow, queries, rows, first_row)
                for span in spans(rows.stop, step.m, rows.start):
                    y, corpus = source.part(span)
                    same = own.rows is source.rows and own.numbers is source.numbers
                    same = same and asked == span and not whole.is_upper
                    x = own.part(asked)[0] if x is None and not same else x
                    block = Block(some.flat, queries, shifted(span, first_row))
                    window = coded(selection.window(allow, block.queries, block.rows), self.coder)
                    yield Staged(block, source.bound, Pairs("all", y if same else x, y, window, None, corpus))
                first_row += source.count

    def _filter_height(self, allow: Filter, selection: Selection, whole: Whole) -> int:
        """For how many queries at a time their part of the filter may be copied."""
        each = 0 if allow.candidates is None else 8 * allow.candidates.shape[0] * allow.candidates.shape[2]
        if selection.copies_mask(allow):
            batches, _, width = (1, 1, 1) if allow.mask is None else allow.mask.shape
            each += batches * (width + 2 * whole.extent.m)
        return self.measures[0][0].block_bytes // each if each else whole.extent.n

    def _filter_step(self, allow: Filter, height: int, m: int) -> int:
        """For how many of `m` corpus rows at a time the filter may be coded or sent, with so many queries."""
        bound, row_bytes = self.measures[0][0], 0
        if self.coder and allow.labels:
            row_bytes = 8 * allow.labels[1].shape[0]
        if bound.remote and allow.mask is not None and min(allow.mask.shape[1:]) > 1:
            row_bytes += allow.mask.shape[0] * min(height, allow.mask.shape[1])
        return bound.block_bytes // row_bytes if row_bytes else m


class _Source:
    """Gives the encoded rows of an operand's blocks within some batches."""

    def __init__(
        self,
        bound: BoundMeasure,
        some: Batches,
        rows: Rows,
        numbers: Array,
        kept: Corpus | None = None,
        resident: bool = False,
    ) -> None:
        """If there are `numbers`, those rows are taken in that order."""
        self.bound, self.some, self.rows, self.numbers = bound, some, rows, numbers
        self.count = rows.count if numbers is None else numbers.shape[0]
        self._there = resident_copy(bound.job, kept) if kept and bound.remote and resident else None
        self._kept = self._there or kept
        size = bound.row_bytes(rows, kept is not None, gathered=numbers is not None)
        size *= own_batches(rows.shape[:-2], some.shape)
        self.copies = bool(size) and not self._there
        self.step = bound.block_bytes // size if self.copies else self.count
        """How many rows to take at a time."""

    def part(self, span: slice) -> tuple[Array, Corpus | None]:
        """The rows as engines take them, and what is kept about just those rows."""
        rows, some, kept, is_whole = self.rows, self.some, self._kept, length(span) == self.count
        if kept is None:
            rows = rows.in_batches(some.box)
            if self.numbers is not None:
                rows, is_whole = rows.take(self.numbers[span]), True
            encoded = self.bound.encode(rows if is_whole else rows.window(span))
            return self.bound.batches(encoded, some.shape), None
        own = rows.shape[:-2]
        if is_whole and math.prod(own) == own_batches(own, some.shape) in (1, length(some.flat)):
            return kept.rows, None if self.bound.remote and not self._there else kept
        encoded = kept.rows[:, span, :]
        if own:
            encoded = some.of(namespace(encoded).reshape(encoded, (*own, *encoded.shape[1:])), 2)
        return contiguous(encoded), None


def _numbers_within(order: Array, parts: Sequence[Rows], counts: Sequence[int]) -> list[Array]:
    """For each part, the `counts` rows of it that one batch of a selection takes, numbered within it."""
    if order is None:
        return [None] * len(parts)
    firsts = itertools.accumulate((rows.count for rows in parts), initial=0)
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [order[0, start:stop] - first for (start, stop), first in zip(ends, firsts, strict=False)]


def _in_groups(allow: Filter, queries: slice, rows: slice, first_row: int) -> slice:
    """Those of a segment's `rows` that the groups of some queries span, or else its first row."""
    if allow.groups is None or allow.candidates is not None:
        return rows
    starts, stops = Filter(groups=allow.groups).window(queries, shifted(rows, first_row)).spans()
    start, stop = int(starts[0]), int(stops[-1])
    return slice(start, stop) if start < stop else slice(0, 1)


def shifted(span: slice, first: int) -> slice:
    return slice(first + span.start, first + span.stop)
