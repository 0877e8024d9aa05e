"""Cutting a call into blocks whose rows can be encoded, broadcast and sent within its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xpdist._base.arrays import Array, contiguous, namespace
from xpdist._base.spans import length, spans
from xpdist._engines.pairs import NO_FILTER, Corpus, Extent, Filter, Pairs, Shape
from xpdist._engines.reductions.base import Block, Reduction, Whole
from xpdist._inputs.rows import Rows
from xpdist._run.batches import Batches, cut_batches, own_batches, repeated_bytes
from xpdist._run.bound import BoundMeasure
from xpdist._run.filters import Coder, coded, filter_bytes
from xpdist._run.segments import Segment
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
                most = max(most, own_batches(own, block) * rows.count * bound.row_bytes(rows, kept))
            most = max(most, repeated_bytes(own, block, size, bound.block_bytes))
        return most

    def blocks(self, whole: Whole, reduction: Reduction, *, resident: bool) -> Iterator[Staged]:
        """If `resident`, a kept corpus that has to be sent to a device stays there, where it fits."""
        room = self.measures[0][0].block_bytes

        def scratch(block: Shape) -> int:
            # Cutting the batches does nothing for an operand that has only one, so its rows are cut instead.
            rows, results = (
                self._scratch(block, least_batches=2),
                math.prod(block) * reduction.batch_bytes(whole),
            )
            return max(rows, results, filter_bytes(self.allow, None, block, room))

        for some in cut_batches(self.lead, scratch, room):
            allow, first = some.of_filter(self.allow), 0
            for queries, bounds in zip(self.queries, self.measures, strict=True):
                kind = queries.binary, queries.sparse
                sources = [
                    _Source(
                        bound,
                        some,
                        segment.rows,
                        segment.kept(bound, kind) if segment.keep else None,
                        resident,
                    )
                    for bound, segment in zip(bounds, self.segments, strict=True)
                ]
                # An empty part is left out, unless the result needs it for its shape.
                if queries.count or (queries is self.queries[0] and not whole.extent.n):
                    yield from self._bands(whole, reduction, allow, queries, first, sources)
                first += queries.count

    def _bands(
        self,
        whole: Whole,
        reduction: Reduction,
        allow: Filter,
        queries: Rows,
        first: int,
        sources: Sequence[_Source],
    ) -> Iterator[Staged]:
        """The blocks of one part of the queries, which starts at query `first`, within some batches."""
        sources = [source for source in sources if source.rows.count] or sources[:1]
        asking = [_Source(source.bound, source.some, queries, None) for source in sources]
        some, height = sources[0].some, min(source.step for source in asking)
        widths = (min(source.step, self._filter_step(allow, height, whole.extent.m)) for source in sources)
        room = sources[0].bound.result_bytes
        steps = [reduction.steps(whole, Extent(length(some.flat), height, width), room) for width in widths]
        for asked in spans(queries.count, steps[0].n):
            first_row = 0
            for source, own, step in zip(sources, asking, steps, strict=True):
                x = None
                for span in spans(source.rows.count, step.m, asked.start * whole.is_upper):
                    y, corpus = source.part(span)
                    same = queries is source.rows and asked == span and not whole.is_upper
                    x = own.part(asked)[0] if x is None and not same else x
                    block = Block(some.flat, shifted(asked, first), shifted(span, first_row))
                    window = coded(allow.window(block.queries, block.rows), self.coder)
                    yield Staged(block, source.bound, Pairs("all", y if same else x, y, window, None, corpus))
                first_row += source.rows.count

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
        self, bound: BoundMeasure, some: Batches, rows: Rows, kept: Corpus | None, resident: bool = False
    ) -> None:
        self.bound, self.some, self.rows = bound, some, rows
        self._there = resident_copy(bound.job, kept) if kept and bound.remote and resident else None
        self._kept = self._there or kept
        size = own_batches(rows.shape[:-2], some.shape) * bound.row_bytes(rows, kept is not None)
        self.step = bound.block_bytes // size if size and not self._there else rows.count
        """How many rows to take at a time."""

    def part(self, span: slice) -> tuple[Array, Corpus | None]:
        """The rows as engines take them, and what is kept about just those rows."""
        rows, some, kept, is_whole = self.rows, self.some, self._kept, length(span) == self.rows.count
        if kept is None:
            rows = rows.in_batches(some.box)
            encoded = self.bound.encode(rows if is_whole else rows.window(span))
            return self.bound.batches(encoded, some.shape), None
        own = rows.shape[:-2]
        if is_whole and math.prod(own) == own_batches(own, some.shape) in (1, length(some.flat)):
            return kept.rows, None if self.bound.remote and not self._there else kept
        encoded = kept.rows[:, span, :]
        if own:
            encoded = some.of(namespace(encoded).reshape(encoded, (*own, *encoded.shape[1:])), 2)
        return contiguous(encoded), None


def shifted(span: slice, first: int) -> slice:
    return slice(first + span.start, first + span.stop)
