"""Searches whose queries and segments go to the engine whole, ready to be repeated."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xpdist._base.arrays import Array, detached
from xpdist._engines.base import RepeatedSearch
from xpdist._engines.pairs import Corpus, Filter
from xpdist._measures.base import Measure
from xpdist._run.blocks import best_of, finished, scores, within_of
from xpdist._run.call import Run
from xpdist._run.filters import check_filled, read_filter
from xpdist._run.keys import Shape
from xpdist._run.limits import read_limits
from xpdist._run.recent import Replay
from xpdist._run.results import Matches, Neighbours
from xpdist._run.segments import Block, Segment


@dataclass(frozen=True)
class Repeats:
    """Builds the replays of a search. Each takes the operands, `mask`, `exclude`, and then any bounds."""

    measure: Measure
    ranking: Run
    scoring: Run | None
    lead: tuple[int, ...]
    binary: bool
    """Whether the queries are."""

    def nearest(
        self, k: int, similarity: bool, pad: bool, shapes: Sequence[Shape], segments: Sequence[Segment]
    ) -> Replay | None:
        search, xp = _Whole(self, shapes, segments), self.ranking.job.xp
        if not 0 < k <= search.shape[-1] - search.among_themselves:
            return None
        tracked = self.ranking.job.tracked or (self.scoring is not None and self.scoring.job.tracked)

        def in_blocks(x: Array, y: Array, allow: Filter) -> Sequence[Array]:
            found = finished(xp, best_of(xp, search.blocks(x, y, allow), k), k, similarity, self.scoring)
            return [xp.reshape(side, (*search.shape[:-1], k)) for side in found]

        find = in_blocks if tracked or self.lead or len(segments) > 1 else search.in_one_step(k)

        def replay(x: Array, y: Array, mask: Any, exclude: Any) -> Neighbours:
            if mask is None and exclude is None:
                return Neighbours(*find(x, y, search.unfiltered))
            values, indices = find(x, y, search.filter(mask, exclude))
            if not pad:
                check_filled(xp, indices)
            return Neighbours(values, indices)

        return replay

    def within(self, shapes: Sequence[Shape], segments: Sequence[Segment]) -> Replay | None:
        search, job = _Whole(self, shapes, segments), self.ranking.job

        def replay(x: Array, y: Array, mask: Any, exclude: Any, radius: Any, min_similarity: Any) -> Matches:
            allow = search.unfiltered if mask is None and exclude is None else search.filter(mask, exclude)
            limits = read_limits(self.measure, job.dtype, radius, min_similarity)
            return Matches.among(search.shape[-1], *within_of(job.xp, search.blocks(x, y, allow), *limits))

        return None if self.lead else replay


class _Whole:
    """A search of operands with fixed shapes. If there are `segments`, they are its corpus."""

    def __init__(self, repeats: Repeats, shapes: Sequence[Shape], segments: Sequence[Segment]) -> None:
        self._ranking, self._scoring, self._lead = repeats.ranking, repeats.scoring, repeats.lead
        self._kept = [
            segment.kept(self._ranking, (repeats.binary, False), self._lead) for segment in segments
        ]
        m = sum(segment.rows.count for segment in segments) if segments else shapes[-1][-2]
        self.shape = (*self._lead, shapes[0][-2], m)
        self.among_themselves = len(shapes) == 1 and not segments
        self.unfiltered = self.filter(None, None)

    def filter(self, mask: Any, exclude: Any) -> Filter:
        job = self._ranking.job
        return read_filter(job.xp, job.device, self.shape, mask, exclude, self.among_themselves)

    def blocks(self, x: Array, y: Array | None, allow: Filter) -> Iterator[Block]:
        x = self._ranking.with_batches(x, self._lead)
        if not self._kept:
            rows = x if y is None else self._ranking.with_batches(y, self._lead)
            yield Block(self._ranking, self._scoring, x, rows, Corpus(detached(rows)), 0, allow)
        first = 0
        for corpus in self._kept:
            place = slice(first, first := first + corpus.rows.shape[1])
            window = allow.window(slice(None), place) if allow.is_active else allow
            yield Block(self._ranking, self._scoring, x, corpus.rows, corpus, place.start, window)

    def in_one_step(self, k: int) -> RepeatedSearch:
        """For one corpus, no batches and no gradients."""
        engine, job, scoring = self._ranking.engine, self._ranking.job, self._scoring
        kept, by_form = self._kept[0] if self._kept else None, dict[Hashable, RepeatedSearch]()

        def find(x: Array, y: Array, allow: Filter) -> tuple[Array, Array]:
            form = None if allow is self.unfiltered else allow.form
            if form not in by_form:
                by_form[form] = engine.repeated_nearest(job, k, kept)
            values, indices = by_form[form](x, y, allow)
            if scoring is None:
                return values, indices
            if scoring.from_distance is None:
                rows = (x if y is None else y)[None] if kept is None else kept.rows
                found = scores(scoring, x[None], rows, values[None], indices[None], padded=form is not None)[
                    0
                ]
            else:
                found = scoring.from_distance(values)
            values, indices = scoring.engine.most_similar_first(scoring.job, values, found, indices)
            return values, indices

        return find
