"""A corpus as segments of rows, and a search as blocks of queries against blocks of those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from xpdist._base.arrays import Array, detached, in_inference_mode, in_transform, tracks_gradient
from xpdist._base.spans import spans
from xpdist._engines.pairs import Corpus, Filter
from xpdist._inputs.columns import Content
from xpdist._inputs.joining import is_numeric
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import as_table
from xpdist._measures.base import Binding
from xpdist._run.call import Call, Run

Runs = tuple[Run, Run | None]
"""The `ranking` and the `scoring` of a `Block`."""


class Segment:
    """Consecutive rows of a corpus. If they are to be searched again, it keeps what was made of them."""

    def __init__(self, rows: Rows, *, keep: bool) -> None:
        self.rows = rows
        self.keep = keep and not getattr(rows.storage, "requires_grad", False)
        self._kept: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def contents(self) -> list[Content]:
        """What each column holds."""
        if is_numeric(self.rows):
            return ["numbers" if self.rows.count else "nothing"] * self.rows.width
        return ["nothing" if each.is_blank() else each.content for each in as_table(self.rows).columns()]

    def _key(self, *parts: Any) -> tuple[Any, ...]:
        """Tensors that are made in a transform or in inference mode are of no use to searches outside it."""
        return parts if parts in self._kept else (*parts, *_modes())

    def binding(self, call: Call, queries: Rows, similarity: bool) -> Binding:
        if not self.keep:
            return call.bind([self.rows] if queries is self.rows else [queries, self.rows], similarity)
        key = self._key("binding", queries.binary, queries.sparse, similarity)
        if key in self._kept:
            return self._kept[key]
        # The binding must suit all later queries of this kind, so it is shown none of their rows.
        binding = call.bind([queries.window(slice(0, 0)), self.rows], similarity)
        if not binding.lasting:
            self.keep = False
            return binding
        return self._kept.setdefault(key, binding)

    def kept(self, run: Run, kind: tuple[bool, bool], lead: tuple[int, ...]) -> Corpus:
        """All of the rows, encoded for queries of that `kind`: binary or not, and sparse or not."""
        key = self._key("corpus", kind, lead)
        if key not in self._kept:
            self._kept.setdefault(
                key, Corpus(run.batches(self.rows, slice(0, self.rows.count), lead), keep=True)
            )
        return self._kept[key]

    def blocks(self, run: Run, queries: Rows, lead: tuple[int, ...]) -> Iterator[tuple[slice, Array, Corpus]]:
        """Each block's place, its encoded rows, and the same without gradients for the engine to search."""
        if self.keep:
            corpus = self.kept(run, (queries.binary, queries.sparse), lead)
            yield slice(0, self.rows.count), corpus.rows, corpus
            return
        for span in spans(self.rows.count, run.step(self.rows)):
            encoded = run.batches(self.rows, span, lead)
            yield span, encoded, Corpus(detached(encoded))


def _modes() -> list[str]:
    return ["transform"] * in_transform() + ["inference"] * in_inference_mode()


def are_alike(segments: Sequence[Segment]) -> bool:
    """Whether they hold dense rows of one kind, and keep what is made of them."""
    first = segments[0].rows
    return not first.sparse and all(
        segment.keep and first.can_join(segment.rows) and segment.rows.bitorder == first.bitorder
        for segment in segments
    )


class Block(NamedTuple):
    """Some queries against some rows of the corpus."""

    ranking: Run
    """Finds the neighbours, by distance."""
    scoring: Run | None
    """Computes the values to return, where they are similarities or must carry gradients."""
    queries: Array
    rows: Array
    """`queries` and `rows` are encoded, with their gradients."""
    corpus: Corpus
    first_index: int
    allow: Filter

    @property
    def plain_queries(self) -> Array:
        return self.corpus.rows if self.queries is self.rows else detached(self.queries)


def query_blocks(
    queries: Sequence[Rows],
    segments: Sequence[Segment],
    all_runs: Sequence[Sequence[Runs]],
    lead: tuple[int, ...],
    allow: Filter,
) -> Iterator[Iterator[Block]]:
    """For each block of queries in turn, its blocks of the corpus from the first row to the last."""
    first_query = 0
    for rows, runs in zip(queries, all_runs, strict=True):
        for span in spans(rows.count, min(ranking.step(rows) for ranking, _ in runs)):
            place = slice(first_query + span.start, first_query + span.stop)
            yield _corpus_blocks(rows, span, place, segments, runs, lead, allow)
        first_query += rows.count


def runs_for(call: Call, queries: Rows, segments: Sequence[Segment], similarity: bool) -> list[Runs]:
    """Lists are merged field by field, so if the values from one segment carry gradients, all are scored."""
    runs = [_runs_for(call, queries, segment, similarity) for segment in segments]
    scored = any(scoring is not None for _, scoring in runs)
    return [(ranking, scoring or ranking) for ranking, scoring in runs] if scored else runs


def _runs_for(call: Call, queries: Rows, segment: Segment, similarity: bool) -> Runs:
    operands, binding = [queries, segment.rows], segment.binding(call, queries, False)
    ranking = call.run(binding, operands, gradients=False)
    if similarity:
        return ranking, call.run(segment.binding(call, queries, True), operands)
    tracked = tracks_gradient(queries.storage, segment.rows.storage, *binding.formula.parameters.values())
    return ranking, call.run(binding, operands) if tracked else None


def _corpus_blocks(
    queries: Rows,
    span: slice,
    place: slice,
    segments: Sequence[Segment],
    runs: Sequence[Runs],
    lead: tuple[int, ...],
    allow: Filter,
) -> Iterator[Block]:
    first_row = 0
    for segment, (ranking, scoring) in zip(segments, runs, strict=True):
        encoded = None
        for columns, rows, corpus in segment.blocks(ranking, queries, lead):
            same = queries is segment.rows and span == columns
            if encoded is None and not same:
                encoded = ranking.batches(queries, span, lead)
            rows_place = slice(first_row + columns.start, first_row + columns.stop)
            window = allow.window(place, rows_place)
            yield Block(ranking, scoring, rows if same else encoded, rows, corpus, rows_place.start, window)
        first_row += segment.rows.count
