"""The two searches and their arguments: what `knn`, `within` and `Index` share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from xpdist._base.arrays import (
    ITEM_BYTES,
    Array,
    to_library,
)
from xpdist._base.capacity import check_fits
from xpdist._base.options import Options
from xpdist._base.spans import concatenated
from xpdist._engines.legacy import old_values_at, stack_matches
from xpdist._inputs.rows import Rows
from xpdist._measures.base import Measure
from xpdist._run.arguments import leading_shape, matched
from xpdist._run.blocks import best_of, finished, within_of
from xpdist._run.call import Call
from xpdist._run.filters import check_filled, read_filter
from xpdist._run.keys import Key
from xpdist._run.limits import checked_k, read_limits
from xpdist._run.placement import on_host, streaming_place, wanted_place
from xpdist._run.recent import Build, Recent, Replay
from xpdist._run.repeated_searches import Repeats
from xpdist._run.results import Matches, Neighbours
from xpdist._run.segments import Block, Runs, Segment, are_alike, query_blocks, runs_for


class Search:
    """Queries, or if None the corpus itself, against a corpus."""

    def __init__(
        self,
        measure: Measure,
        options: Options,
        queries: Rows | None,
        segments: Sequence[Segment],
        mask: Any,
        exclude: Any,
    ) -> None:
        corpus = [segment.rows for segment in segments]
        self._streamed_to = None if queries is None else streaming_place(queries, corpus[0])
        if queries is not None:
            if self._streamed_to is not None:
                wanted_place(options.device, queries)
                queries = on_host(queries)
            queries = matched(queries, corpus[0])[0]
        self.queries, self.segments = corpus if queries is None else [queries], segments
        self.n, self.m = sum(rows.count for rows in self.queries), sum(rows.count for rows in corpus)
        self.lead = leading_shape([self.queries[0], corpus[0]])
        shape = (*self.lead, self.n, self.m)
        kept = len(segments) * all(segment.keep for segment in segments)
        self.call = Call(
            measure, options, [*self.queries, *corpus], math.prod(shape), self._streamed_to, kept
        )
        self.allow = read_filter(self.call.xp, self.call.device, shape, mask, exclude, queries is None)
        self._chosen: dict[bool, list[list[Runs]]] = {}

    def _runs(self, similarity: bool) -> list[list[Runs]]:
        if similarity not in self._chosen:
            self._chosen[similarity] = [
                runs_for(self.call, rows, self.segments, similarity) for rows in self.queries
            ]
        return self._chosen[similarity]

    def _blocks(self, similarity: bool) -> Iterator[Iterator[Block]]:
        return query_blocks(self.queries, self.segments, self._runs(similarity), self.lead, self.allow)

    def _delivered(self, result: Array) -> Array:
        return result if self._streamed_to is None else to_library(result, *self._streamed_to)

    def checked_k(self, k: Any, pad: Any) -> int:
        call, k = self.call, checked_k(k, pad, self.m, self.allow.diagonal is not None)
        shape = (*self.lead, self.n, k)
        size = math.prod(shape) * (ITEM_BYTES[call.dtype] + 8)
        check_fits(
            call.xp, call.device, size, f"A result of shape {shape}", "Lower k, or pass fewer queries."
        )
        return k

    def repeated_nearest(
        self, recent: Recent, key: Key | None, k: Any, similarity: bool, pad: bool
    ) -> Replay | None:
        if key is None:
            return None
        k = self.checked_k(k, pad)
        return self._remembered(
            recent, key, similarity, lambda repeats: partial(repeats.nearest, k, similarity, pad)
        )

    def repeated_within(self, recent: Recent, key: Key | None, similarity: bool) -> Replay | None:
        return self._remembered(recent, key, similarity, lambda repeats: repeats.within)

    def nearest(self, k: int, similarity: bool, pad: bool) -> Neighbours:
        call, xp = self.call, self.call.xp
        shape = (*self.lead, self.n, k := self.checked_k(k, pad))
        with call.working():
            scoring = self._runs(similarity)[0][0][1]
            parts = [
                finished(xp, best_of(xp, blocks, k), k, similarity, scoring)
                for blocks in self._blocks(similarity)
            ]
            values, indices = (
                xp.reshape(concatenated(xp, side, 1), shape) for side in zip(*parts, strict=True)
            )
        if not pad and k and (self.allow.mask is not None or self.allow.labels is not None):
            check_filled(xp, indices)
        return Neighbours(self._delivered(values), self._delivered(indices))

    def _remembered(
        self, recent: Recent, key: Key | None, similarity: bool, build: Callable[[Repeats], Build]
    ) -> Replay | None:
        """The replay of this search and of those like it, if they can have one."""
        call, queries, corpus = self.call, self.queries[0], self.segments[0].rows
        if key is None or not call.is_repeatable or (recent.segments and not are_alike(self.segments)):
            return None
        with call.working():
            ranking, scoring = self._runs(similarity)[0][0]
            # Binding may be what shows that a segment cannot keep anything.
            if not all(segment.keep for segment in recent.segments):
                return None
            operands = [queries] if recent.segments or queries is corpus else [queries, corpus]
            repeats = Repeats(call.measure, ranking, scoring, self.lead, queries.binary)
            return recent.remember(key, call, ranking, operands, build(repeats))

    def values_at(self, indices: Array, similarity: bool) -> Array:
        """The values of neighbours found earlier, with their gradients. Where an index is -1, NaN."""
        xp, parts, first = self.call.xp, [], 0
        flat = xp.reshape(indices, (math.prod(self.lead), *indices.shape[-2:]))
        with self.call.working():
            for blocks in self._blocks(similarity):
                values = math.nan
                for block in blocks:
                    run, count = block.scoring or block.ranking, block.queries.shape[1]
                    own = flat[:, first : first + count, :] - block.first_index
                    own = xp.where((own >= 0) & (own < block.rows.shape[1]), own, -1)
                    if block.rows.shape[1]:
                        found = old_values_at(
                            run.engine, run.job, block.queries, block.rows, own, padded=True
                        )
                        values = xp.where(own >= 0, found, values)
                parts.append(xp.zeros_like(own, dtype=run.job.real) + values)
                first += count
        return xp.reshape(concatenated(xp, parts, 1), indices.shape)

    def candidates(self, k: int, similarity: bool) -> tuple[Array, ...]:
        """The lists of at most `k` that this corpus adds to the search of a larger one. See `finished`."""
        xp = self.call.xp
        with self.call.working():
            parts = [best_of(xp, blocks, k) for blocks in self._blocks(similarity)]
        return tuple(concatenated(xp, field, 1) for field in zip(*parts, strict=True))

    def within(self, radius: Any, min_similarity: Any) -> Matches:
        call, xp = self.call, self.call.xp
        if self.lead:
            raise ValueError(
                f"within() takes rows of shape (n, d), not batches with leading axes {self.lead}; "
                "call it for each batch, or use knn()"
            )
        radius, least = read_limits(call.measure, call.dtype, radius, min_similarity)
        with call.working():
            parts = [within_of(xp, blocks, radius, least) for blocks in self._blocks(least is not None)]
        return Matches.among(self.m, *map(self._delivered, stack_matches(xp, parts)))
