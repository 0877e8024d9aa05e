"""A corpus as segments of rows, each of which may keep its encoded rows for later searches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from xpdist._base.arrays import Array, Precision, contiguous, in_inference_mode, in_transform
from xpdist._engines.pairs import Corpus
from xpdist._engines.stored_codes import StoredCodes
from xpdist._inputs.columns import Content
from xpdist._inputs.joining import is_numeric
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import as_table
from xpdist._measures.base import Binding, OwnValues
from xpdist._run.batches import as_batches
from xpdist._run.bound import BoundMeasure

# This is more than any engine waits for before it derives something from a corpus.
MANY_READS = 2**30


class Segment:
    """Consecutive rows of a corpus. If they are to be searched again, it keeps what was made of them."""

    def __init__(self, rows: Rows, *, keep: bool) -> None:
        self.rows = rows
        self.keep = keep and not getattr(rows.storage, "requires_grad", False)
        self._kept: dict[tuple[Any, ...], Any] = {}
        self._adopted: dict[str, Array] = {}
        # Another machine might encode rows a little differently, so codes of encoded rows are not stored.
        self._storable: list[Corpus] = []

    @cached_property
    def contents(self) -> list[Content]:
        """What each column holds."""
        if is_numeric(self.rows):
            return ["numbers" if self.rows.count else "nothing"] * self.rows.width
        return ["nothing" if each.is_blank() else each.content for each in as_table(self.rows).columns()]

    def _key(self, *parts: Any) -> tuple[Any, ...]:
        """Tensors that are made in a transform or in inference mode are of no use to searches outside it."""
        return parts if parts in self._kept else (*parts, *_modes())

    def binding(
        self, bind: Callable[[Sequence[Rows], bool], Binding], queries: Rows, similarity: bool
    ) -> Binding:
        if not self.keep:
            return bind([self.rows] if queries is self.rows else [queries, self.rows], similarity)
        key = self._key("binding", queries.binary, queries.sparse, similarity)
        if key in self._kept:
            return self._kept[key]
        # The binding must suit all later queries of this kind, so it is shown none of their rows.
        binding = bind([queries.window(slice(0, 0)), self.rows], similarity)
        if not binding.lasting:
            self.keep = False
            return binding
        return self._kept.setdefault(key, binding)

    def kept(self, bound: BoundMeasure, queries_kind: tuple[bool, bool]) -> Corpus:
        """All of the rows, with one axis of batches, encoded for queries that are binary or sparse or not."""
        key = self._key("corpus", queries_kind)
        if key not in self._kept:
            encoded = as_batches(bound.encode(self.rows), self.rows.shape[:-2])
            corpus = Corpus(contiguous(encoded))
            if isinstance(bound.binding.encode, OwnValues):
                corpus.adopt(self._adopted)
                self._storable.append(corpus)
            self._kept.setdefault(key, corpus)
        return self._kept[key]

    def expect_searches(self) -> None:
        """Makes engines derive all that would repay many searches, for each kind of queries seen so far."""
        for kept in list(self._kept.values()):
            if isinstance(kept, Corpus):
                kept.reads += MANY_READS

    def exported(self) -> dict[str, Array]:
        """As `Corpus.exported`, for the searches so far."""
        return next(filter(None, map(Corpus.exported, self._storable)), self._adopted)

    def adopt(self, arrays: Mapping[str, Array]) -> None:
        """As `Corpus.adopt`, before the first search."""
        if (codes := StoredCodes.among(arrays, self.rows.count, self.rows.width)) is not None:
            self._adopted = codes.named()


def _modes() -> list[str]:
    return ["transform"] * in_transform() + ["inference"] * in_inference_mode()


def are_alike(segments: Sequence[Segment], dtype: Precision) -> bool:
    """Whether they hold dense rows of one kind, and keep what is made of them.

    Rows in the working `dtype` are of one kind with compact ones, as a search takes both as they are.
    """
    first = segments[0].rows

    def is_like_first(rows: Rows) -> bool:
        if first.can_join(rows):
            return rows.bitorder == first.bitorder
        return first.is_compact and isinstance(rows, ArrayRows) and rows.is_numbers(dtype)

    return not first.sparse and all(segment.keep and is_like_first(segment.rows) for segment in segments)


def by_segment(segments: Sequence[Segment], numbers: Array) -> Iterator[tuple[Segment, Array]]:
    """Each segment, with the numbers within it of those of some ascending rows that it holds."""
    start = 0
    for segment in segments:
        first, last = numbers.searchsorted([start, stop := start + segment.rows.count])
        yield segment, numbers[first:last] - start
        start = stop
