"""Rehearsing searches, so that the real ones find their kernels compiled and their rows prepared.

A search's plan, and with it the kernels that it needs, follows from the numbers of queries and of rows.
Adding, removing and filtering change those, so a rehearsal goes through sizes in steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._index.changes import taken
from xpdist._index.growing import SHORT_BYTES
from xpdist._index.ledgers import objects
from xpdist._index.store import Store
from xpdist._inputs.plain import plain_array
from xpdist._inputs.rows import Rows
from xpdist._run.filters import Filters
from xpdist._run.segments import Segment

# The factors between the numbers of queries, and between the numbers of rows, that are tried.
QUERY_STEP, ROW_STEP = 2, 4
# Added rows are stood in for by up to this many. A longer segment is rehearsed by the call that makes it.
MOST_STAND_INS = 2**16

Run = Callable[[Store, Any, Filters, dict[str, Any]], Any]
"""Searches a store for some queries, with filters that count rows by slot, and with other arguments."""


class Rehearsal(NamedTuple):
    """One kind of search that an index has been told to expect."""

    queries: Rows
    arguments: dict[str, Any]
    """Those that suit any number of queries and any rows."""

    @classmethod
    def of(cls, queries: Rows, given: dict[str, Any]) -> Rehearsal:
        arguments = {name: value for name, value in given.items() if name not in (*Filters._fields, "only")}
        for name in {"radius", "min_similarity"} & arguments.keys():
            if arguments[name] is not None:
                arguments[name] = float(np.median(to_numpy(plain_array(arguments[name], name))))
        return cls(
            queries.joined(), arguments | ({"pad": True} if "k" in given else {}) | {"progress": False}
        )

    def for_store(self, run: Run, store: Store) -> None:
        """Prepares its segments, and compiles for searches of some of its rows and of rows yet to come."""
        for segment in store.segments:
            self.for_segment(run, segment)
        # An index that starts empty will come to hold rows like its queries.
        sample = max((segment.rows for segment in store.segments), key=lambda rows: rows.count)
        sample = sample if sample.count else self.queries
        for count in _steps(min(4 * SHORT_BYTES // sample.row_bytes, MOST_STAND_INS), ROW_STEP):
            rows = taken(sample, np.arange(count) % sample.count)
            self._in_batches(run, Store.of([Segment(rows, keep=False)]), Filters())
            self.for_segment(run, Segment(rows, keep=True))
        for count in _steps(store.size, ROW_STEP):
            self._in_batches(run, store, Filters(rows=np.arange(count)), grouped=store.groups is not None)

    def for_segment(self, run: Run, segment: Segment) -> None:
        """Prepares it as if it had been searched for long, with and without removed rows."""
        store = Store.of([segment])
        run(store, self.queries.window(slice(0, 1)).source, Filters(), self.arguments)
        segment.expect_searches()
        self._in_batches(run, store, Filters())
        self._in_batches(run, store, Filters(mask=np.arange(store.size) > 0))

    def _in_batches(self, run: Run, store: Store, filters: Filters, *, grouped: bool = False) -> None:
        for count in _steps(self.queries.count, QUERY_STEP):
            queries = self.queries.window(slice(0, count)).source
            run(store, queries, filters, self.arguments)
            if grouped and count > 1:
                groups = np.arange(count) % 2, np.arange(store.size) % 2
                run(store, queries, filters._replace(groups=groups), self.arguments)


def _steps(most: int, factor: int) -> Iterator[int]:
    count = 1
    while count < most:
        yield count
        count *= factor
    if most:
        yield most


def is_long(segment: Segment) -> bool:
    """Whether preparing it would hold up a search noticeably."""
    return (
        segment.rows.count > MOST_STAND_INS or segment.rows.count * segment.rows.row_bytes > 2 * SHORT_BYTES
    )


def build_lookups(store: Store) -> None:
    """Sorts or hashes the ids and groups now, which the first use of them would otherwise wait for."""
    none = np.empty(0, np.int64)
    store.ids.last(none)
    if store.groups is not None:
        store.groups.codes.every(none)
        store.groups.labels.last(objects([]))
