"""The two searches and their arguments: what `knn`, `within` and `Index` share."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from xpdist._arrays import (
    ITEM_BYTES,
    Array,
    Namespace,
    Precision,
    in_transform,
    to_library,
)
from xpdist._calls.arguments import leading_shape, matched
from xpdist._calls.blocks import best_of, finished, scores, within_of
from xpdist._calls.call import Call
from xpdist._calls.filters import read_filter
from xpdist._calls.placement import on_host, streaming_place, wanted_place
from xpdist._calls.recent import REPLAYS, remember
from xpdist._calls.results import Matches, Neighbours
from xpdist._calls.segments import Block, Segment, query_blocks, runs_for
from xpdist._engines.capacity import check_fits
from xpdist._engines.ranking import most_similar_first, stack_matches
from xpdist._engines.sinks import values_at
from xpdist._engines.tiles import concatenated
from xpdist._inputs.rows import Rows
from xpdist._measures.base import Measure, real_parameter
from xpdist._options import Options, flag, whole_number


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

    def _blocks(self, similarity: bool) -> Iterator[Iterator[Block]]:
        self._runs = [
            [runs_for(self.call, rows, s, similarity) for s in self.segments] for rows in self.queries
        ]
        return query_blocks(self.queries, self.segments, self._runs, self.lead, self.allow)

    def _delivered(self, result: Array) -> Array:
        return result if self._streamed_to is None else to_library(result, *self._streamed_to)

    def nearest(self, k: int, similarity: bool, pad: bool) -> Neighbours:
        call, xp = self.call, self.call.xp
        k = checked_k(k, pad, self.m, self.allow.diagonal is not None)
        shape = (*self.lead, self.n, k)
        size = math.prod(shape) * (ITEM_BYTES[call.dtype] + 8)
        check_fits(xp, call.device, size, f"A result of shape {shape}", "Lower k, or pass fewer queries.")
        with call.working():
            parts = [
                finished(xp, best_of(xp, blocks, k), k, similarity) for blocks in self._blocks(similarity)
            ]
            values, indices = (
                xp.reshape(concatenated(xp, side, 1), shape) for side in zip(*parts, strict=True)
            )
        if not pad and k and (self.allow.mask is not None or self.allow.labels is not None):
            check_filled(xp, indices)
        return Neighbours(self._delivered(values), self._delivered(indices))

    def remember_nearest(self, key: Hashable, k: int) -> None:
        """Lets searches like the last one, whose only filter is themselves, go straight to the engine."""
        call, operands, allow = self.call, [self.queries[0], self.segments[0].rows], self.allow
        if self.lead or not (k and self.n and call.is_repeatable):
            return
        segment, (run, scoring) = self.segments[0], self._runs[0][0]
        kept = next(segment.blocks(run, operands[0], ()))[2] if segment.keep else None

        nearest = run.engine.repeated_nearest(run.job, k, kept)

        def replay(x: Array, y: Array | None) -> Neighbours:
            values, indices = nearest(x, y, allow)
            if scoring is not None:
                searched = (x if y is None else y)[None] if kept is None else kept.rows
                similarities = scores(scoring, x[None], searched, values[None], indices[None], padded=False)
                values, indices = most_similar_first(run.job.xp, values, similarities[0], indices)
            return Neighbours(values, indices)

        tracked = run.job.tracked or (scoring is not None and scoring.job.tracked)
        if not (tracked or any(getattr(rows.storage, "requires_grad", False) for rows in operands)):
            given, table = (operands, REPLAYS) if kept is None else (operands[:1], segment.replays)
            remember(key, call, run, given, replay, table)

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
                        found = values_at(run.engine, run.job, block.queries, block.rows, own, padded=True)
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
        least = None if min_similarity is None else _in_dtype("min_similarity", min_similarity, call.dtype)
        if least is not None:
            # The search is by distance, widened by the rounding between the two. Similarities then decide.
            radius = call.measure.distance_at(least)
            if math.isfinite(radius):
                radius += 16 * float(np.finfo(call.dtype).eps) * (1 + abs(radius))
        radius = _in_dtype("radius", radius, call.dtype)
        with call.working():
            parts = [within_of(xp, blocks, radius, least) for blocks in self._blocks(least is not None)]
        return Matches.among(self.m, *map(self._delivered, stack_matches(xp, parts)))


def asks_similarity(radius: Any, min_similarity: Any) -> bool:
    if (radius is None) == (min_similarity is None):
        raise TypeError(
            f"within() takes exactly one of radius and min_similarity, not radius={radius!r} and "
            f"min_similarity={min_similarity!r}"
        )
    return min_similarity is not None


def _in_dtype(name: str, bound: Any, dtype: Precision) -> float:
    """The bound as the values' dtype holds it. A finite one stays finite."""
    value, most = real_parameter(name, bound), float(np.finfo(dtype).max)
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN, which no value is within")
    return value if math.isinf(value) else float(np.dtype(dtype).type(min(max(value, -most), most)))


def checked_k(k: Any, pad: Any, m: int, leave_self_out: bool) -> int:
    k, eligible = whole_number("k", k, 0, "a whole number of neighbours"), max(m - leave_self_out, 0)
    if not flag("pad", pad) and k > eligible:
        others = " other than the query itself" if leave_self_out else ""
        raise ValueError(
            f"k={k} is more than the {eligible} rows of the corpus{others}; "
            "lower k, or pass pad=True to fill with index -1 and NaN"
        )
    return k


def check_filled(xp: Namespace, indices: Array, first_query: int = 0) -> None:
    if in_transform():
        # Under vmap, only the tensor that holds all of the mapped results can be looked at.
        from xpdist._torch.engine import inspected

        inspected(lambda plain: check_filled(xp, plain, first_query), indices)
        return
    (short,) = xp.nonzero(xp.reshape(indices[..., -1] < 0, (-1,)))
    if short.shape[0]:
        first, k = int(short[0]), indices.shape[-1]
        left = int(xp.count_nonzero(xp.reshape(indices, (-1, k))[first, :] >= 0))
        query = first_query + first % indices.shape[-2]
        raise ValueError(
            f"k={k} is more than the {left} rows that the filters leave for query {query}; "
            "lower k, or pass pad=True to fill with index -1 and NaN"
        )
