"""Rehearsing searches, so that the real ones find their kernels compiled and their rows prepared.

The kernels that a search needs follow from its plan, its filter, and the numbers of queries and of rows.
Adding, removing and filtering change all of those, so a rehearsal goes through them on stand-in rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from xpdist._api.explain import explained
from xpdist._base.arrays import to_numpy
from xpdist._engines.base import Plan
from xpdist._index.changes import taken
from xpdist._index.growing import SHORT_BYTES
from xpdist._index.ledgers import objects
from xpdist._index.store import NO_SLOTS, Store
from xpdist._inputs.plain import plain_array
from xpdist._inputs.rows import Rows
from xpdist._run.call import Request
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.limits import asks_similarity
from xpdist._run.search import Search, knn_request, search_request
from xpdist._run.segments import Segment

# Batches of every size up to this are tried, as their tiles differ, and from there on each power of two.
FEW_QUERIES = 8
# Every plan is tried on so many rows: fewer than a tile is wide, and several tiles of them.
FEW_ROWS = 2, 256
# Rows yet to come are stood in for by up to this many, in steps of this factor.
MOST_STAND_INS, ROW_STEP = 2**16, 4

Start = Callable[[Request, Store, Any, dict[str, Any]], tuple[Driver, Operands]]
"""Begins a search of a store for some queries, with some options."""


class Rehearsal:
    """One kind of search that an index has been told to expect. `given` holds its arguments."""

    def __init__(self, queries: Rows, given: dict[str, Any]) -> None:
        options = {
            name: value
            for name, value in given.items()
            if name not in ("only", "pad", "recall", *Filters._fields)
        }
        self._queries, self._k = queries.joined(), options.pop("k", None)
        self._bounds = [_typical(name, options.pop(name, None)) for name in ("radius", "min_similarity")]
        if self._k is None:
            self._request = search_request("within", asks_similarity(*self._bounds))
        else:
            kind = options.pop("similarity", False), options.pop("farthest", False)
            self._request = knn_request(*kind, *self._bounds)
        self._options, self._is_grouped = options | {"progress": False}, given["groups"] is not False
        sizes = {*range(1, min(queries.count, FEW_QUERIES) + 1), *_steps(queries.count, 2)}
        self.batches = sorted(sizes)

    def for_store(self, start: Start, store: Store) -> None:
        """Prepares its segments, and compiles for searches of some of its rows and of rows yet to come."""
        sample = max((segment.rows for segment in store.segments), key=lambda rows: rows.count)
        # An index that starts empty will come to hold rows like its queries.
        sample = sample if sample.count else self._queries

        most = min(4 * SHORT_BYTES // sample.row_bytes + 1, MOST_STAND_INS)
        stand_ins = [
            taken(sample, np.arange(count) % sample.count) for count in (*FEW_ROWS, *_steps(most, ROW_STEP))
        ]
        for rows in stand_ins:
            self.for_segment(start, Segment(rows, keep=True))
        is_grouped = self._is_grouped or store.groups is not None
        # Rows that a filter picks are searched as those of a segment that keeps nothing are.
        for keep, masked, grouped in itertools.product([True, False], [False, True], {False, is_grouped}):
            segments, filters = (
                [Segment(rows, keep=keep) for rows in stand_ins],
                partial(_filters, masked, grouped),
            )
            plans = {plan for segment in segments for plan in self._plans(start, segment, filters)}
            for plan, segment, n in itertools.product(plans, segments[: len(FEW_ROWS)], self.batches):
                self._run(self._search(start, segment, n, filters, plan=plan))
        for segment in store.segments:
            self._run(self._search(start, segment, 1, _selected))
            self.for_segment(start, segment)

    def for_segment(self, start: Start, segment: Segment) -> None:
        """Prepares it as if it had been searched for long, with and without removed rows."""
        self._run(self._search(start, segment, 1, partial(_filters, False, False)))
        segment.expect_searches()
        for n, masked in itertools.product(self.batches, [False, True]):
            self._run(self._search(start, segment, n, partial(_filters, masked, False)))

    def _search(
        self, start: Start, segment: Segment, n: int, filters: Callable[[int, int], Filters], **options: Any
    ) -> Search:
        queries = self._queries.window(slice(0, n)).source
        begun = start(self._request, Store.of([segment]), queries, self._options | options)
        return Search(*begun, filters(n, segment.rows.count))

    def _run(self, search: Search) -> None:
        if self._k is None:
            search.within(*self._bounds)
        else:
            search.nearest(self._k, True, *self._bounds)

    def _plans(self, start: Start, segment: Segment, filters: Callable[[int, int], Filters]) -> list[Plan]:
        """Those among which the engine chooses."""
        search = self._search(start, segment, self._queries.count, filters)
        reduction = (search.threshold(*self._bounds) if self._k is None else search.top_k(self._k, True))[1]
        found = search.call.guarded(explained, search.driver, reduction, search.operands)
        return [plan for plan, seconds in found.estimates if plan and seconds < math.inf]


def _filters(masked: bool, grouped: bool, n: int, m: int) -> Filters:
    groups = np.zeros(n, np.int64), np.zeros(m, np.int64)
    return Filters(mask=np.arange(m) != 1 if masked else None, groups=groups if grouped else None)


def _selected(n: int, m: int) -> Filters:
    return Filters(rows=np.arange(min(m, 1)))


def _typical(name: str, bound: Any) -> float | None:
    """A single bound, which suits any number of queries."""
    return None if bound is None else float(to_numpy(plain_array(bound, name)).flat[0])


def _steps(most: int, factor: int) -> Iterator[int]:
    yield from itertools.takewhile(most.__gt__, (factor**power for power in itertools.count()))
    yield most


def is_long(segment: Segment) -> bool:
    """Whether preparing it would hold up a search noticeably."""
    rows = segment.rows
    return rows.count > MOST_STAND_INS or rows.count * rows.row_bytes > 2 * SHORT_BYTES


def build_lookups(store: Store) -> None:
    """Sorts or hashes the ids and groups now, which the first use of them would otherwise wait for."""
    store.ids.last(NO_SLOTS)
    if store.groups is not None:
        store.groups.codes.every(NO_SLOTS)
        store.groups.labels.last(objects([]))
