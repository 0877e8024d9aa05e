"""A set of pairs: two arrays of rows, and which of their rows are to be compared."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from xpdist._base.arrays import Array, compact_name, namespace, to_library
from xpdist._base.spans import broadcast_window, stable_order
from xpdist._engines.job import Job
from xpdist._engines.stored_codes import StoredCodes

T = TypeVar("T")
Shape = tuple[int, ...]
PairKind = Literal["all", "triangle", "listed"]


class Corpus:
    """Rows that are searched, with whatever an engine has derived from them, such as int8 codes."""

    def __init__(self, rows: Array, order: Array = None) -> None:
        self.rows, self.order = rows, order
        """If there is an order, what is derived describes the rows with those numbers, one after another."""
        self.reads = 0
        """How much an engine has read it so far, by which it judges whether to derive anything."""
        self.codes: StoredCodes | None = None
        """The int8 codes that the CPU engine has made, or that were adopted for it."""
        self._derived: dict[Hashable, Any] = {}
        # Each process has a lock, as a forked child may inherit one without the thread that holds it.
        self._locks: dict[int, threading.RLock] = {}

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """The result of `build`, which runs once even if several threads ask. If it fails, none is kept."""
        if key not in self._derived:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                if key not in self._derived:
                    self._derived[key] = build()
        return self._derived[key]

    def exported(self) -> dict[str, Array]:
        """What has been derived so far and can be stored, as NumPy arrays that hold no addresses."""
        return {} if self.codes is None else self.codes.named()

    def adopt(self, arrays: Mapping[str, Array]) -> None:
        """Takes what `exported` gave for equal rows, with no copy. It raises ValueError if a shape is wrong.

        The arrays may be read-only. An engine ignores those that it cannot use.
        """
        self.codes = StoredCodes.among(arrays, *self.rows.shape[-2:]) or self.codes


class Cells:
    """A corpus cut into `count` cells. Its rows stay where they are, and keep their numbers."""

    def __init__(self, assignments: Array, count: int, codes: StoredCodes | None = None) -> None:
        self.assignments, self.count = assignments, count
        """The cell of each row, as NumPy integers."""
        self.codes = codes
        """Codes in the `order` of the cells, if they have been loaded."""
        self._ordered = weakref.WeakKeyDictionary[Corpus, Corpus]()

    @cached_property
    def order(self) -> Array:
        """The numbers of the rows, by cell."""
        return stable_order(self.assignments)

    @cached_property
    def edges(self) -> Array:
        """Cell j holds the rows ``order[edges[j] : edges[j + 1]]``."""
        return self.assignments[self.order].searchsorted(np.arange(self.count + 1))

    def window(self, rows: slice) -> Cells | None:
        """The cells of some consecutive rows. None would mean that every query meets all of those."""
        assignments = self.assignments[rows]
        return self if len(assignments) == len(self.assignments) else Cells(assignments, self.count)

    def exported(self) -> dict[str, Array]:
        """As `Corpus.exported`, for the searches so far."""
        return next(filter(None, map(Corpus.exported, list(self._ordered.values()))), {})

    def ordered(self, corpus: Corpus) -> Corpus:
        """Where an engine keeps what it derives from the corpus in the order of the cells."""
        if (found := self._ordered.get(corpus)) is None:
            found = Corpus(corpus.rows, self.order)
            found.codes = self.codes
            found = self._ordered.setdefault(corpus, found)
        return found


def is_compact(job: Job, rows: Array) -> bool:
    return job.compact and rows.dtype != job.real and compact_name(rows.dtype) is not None


def widened(job: Job, rows: Array) -> Array:
    """The rows in the dtype in which the formula is computed, if they are compact."""
    if not is_compact(job, rows):
        return rows
    return job.xp.astype(rows, job.xp.float64 if job.formula.double else job.real)


class FilterForm(NamedTuple):
    """All of a `Filter` but its values and strides."""

    mask: Shape | None = None
    labels: tuple[Shape, Shape] | None = None
    diagonal: int | None = None
    grouped: bool = False
    probed: bool = False


class Filter(NamedTuple):
    """Which pairs of query i and corpus row j count. All of its conditions must hold."""

    mask: Array | None = None
    """Booleans (batches, n, m), true where allowed. Any axis may have length 1, and any stride."""
    labels: tuple[Array, Array] | None = None
    """int64 (batches, n) and (batches, m), with any strides and perhaps one batch. Equals are left out."""
    diagonal: int | None = None
    """Leaves out the pairs with j == i + diagonal, which compare a row with itself."""
    groups: tuple[Array, Array] | None = None
    """Ascending int64 (1, n) and (1, m). Only equals are kept, so the pairs are a list of blocks, and an
    engine's work must follow the sizes of those. `spans` gives them."""
    candidates: Array = None
    """Integers (batches, n, c): each query's only rows. Those out of range stand for none. Engines never
    meet this, as the pairs are then listed one by one, and any `groups` need not ascend."""
    probes: tuple[Array, Cells] | None = None
    """int64 (1, n, p), and the cells that those number. A query keeps the rows of its cells, which are
    distinct, with -1 for none. A search is quickest if each query's first cell is its nearest."""

    @property
    def is_active(self) -> bool:
        return any(condition is not None for condition in self)

    @property
    def form(self) -> FilterForm:
        mask = None if self.mask is None else self.mask.shape
        labels = self.labels and (self.labels[0].shape, self.labels[1].shape)
        return FilterForm(mask, labels, self.diagonal, self.groups is not None, self.probes is not None)

    @property
    def arrays(self) -> tuple[Array, ...]:
        each = (
            self.mask,
            *(self.labels or ()),
            *(self.groups or ()),
            self.candidates,
            *(self.probes or ())[:1],
        )
        return tuple([array for array in each if array is not None])

    def map(self, convert: Callable[[Array], Array]) -> Filter:
        """The filter with each of its arrays converted, in the order of `arrays`."""
        mask, labels, diagonal, groups, candidates, probes = self
        if mask is labels is groups is candidates is probes is None:
            return self
        mask = None if mask is None else convert(mask)
        labels, groups = (pair and (convert(pair[0]), convert(pair[1])) for pair in (labels, groups))
        candidates = None if candidates is None else convert(candidates)
        probes = probes and (convert(probes[0]), probes[1])
        return Filter(mask, labels, diagonal, groups, candidates, probes)

    def spans(self) -> tuple[Array, Array]:
        """For each query, where the corpus rows of its group start and stop. Neither array ever falls."""
        assert self.groups is not None
        xp, (queries, rows) = namespace(self.groups[0]), (codes[0, :] for codes in self.groups)
        starts, stops = (xp.searchsorted(rows, queries, side=side) for side in ("left", "right"))
        return xp.astype(starts, xp.int64, copy=False), xp.astype(stops, xp.int64, copy=False)

    def window(self, queries: slice, corpus: slice, batches: slice = slice(None)) -> Filter:
        """The filter for some of the queries against some of the corpus, each counted from 0."""
        mask, labels, diagonal, groups, candidates, probes = self
        if mask is not None:
            mask = broadcast_window(mask, batches, queries, corpus)
        labels, groups = (
            pair and (broadcast_window(pair[0], batches, queries), broadcast_window(pair[1], batches, corpus))
            for pair in (labels, groups)
        )
        if diagonal is not None:
            diagonal += (queries.start or 0) - (corpus.start or 0)
        if candidates is not None:
            candidates = broadcast_window(candidates, batches, queries)
            candidates = candidates - corpus.start if corpus.start else candidates
        if probes is not None:
            cells = probes[1].window(corpus)
            probes = (probes[0][:, queries, :], cells) if cells else None
        return Filter(mask, labels, diagonal, groups, candidates, probes)

    def allowed(self, job: Job, n: int, m: int) -> Array:
        """Booleans that broadcast to (batches, n, m)."""
        xp = job.xp
        allowed = xp.ones((1, 1, 1), dtype=xp.bool, device=job.device) if self.mask is None else self.mask
        if self.labels is not None:
            allowed = allowed & (self.labels[0][:, :, None] != self.labels[1][:, None, :])
        if self.groups is not None:
            allowed = allowed & (self.groups[0][:, :, None] == self.groups[1][:, None, :])
        if self.probes is not None:
            cells, assignments = (
                self.probes[0],
                to_library(self.probes[1].assignments, xp, job.device, xp.int64),
            )
            probed = xp.zeros((1, n, m), dtype=xp.bool, device=job.device)
            for rank in range(cells.shape[2]):
                probed = probed | (cells[:, :, rank : rank + 1] == assignments)
            allowed = allowed & probed
        if self.diagonal is not None:
            own = xp.arange(n, device=job.device)[:, None] + self.diagonal
            allowed = allowed & (own != xp.arange(m, device=job.device))
        return allowed

    def allowed_at(self, job: Job, counts: Array, rows: Array) -> Array:
        """`counts`, less where a query may not return its `rows`. Both are (batches, n, c)."""
        xp, n = job.xp, rows.shape[1]
        if self.diagonal is not None:
            counts = counts & (rows != xp.arange(n, device=job.device)[:, None] + self.diagonal)

        def at_rows(array: Array) -> Array:
            places = xp.astype(xp.clip(rows, 0, array.shape[2] - 1), xp.int64)
            return xp.take_along_axis(array, places, axis=2)

        if self.mask is not None:
            counts = counts & at_rows(self.mask)
        if self.labels is not None:
            counts = counts & (self.labels[0][:, :, None] != at_rows(self.labels[1][:, None, :]))
        if self.groups is not None:
            counts = counts & (self.groups[0][:, :, None] == at_rows(self.groups[1][:, None, :]))
        return counts


NO_FILTER, NO_FILTER_FORM = Filter(), FilterForm()


class Extent(NamedTuple):
    """The size of a set of pairs, or of the blocks into which it is cut."""

    batches: int
    n: int
    m: int


class Pairs(NamedTuple):
    """Rows are contiguous arrays of the job's library, device and dtype, unless the engine `reads` others.

    If the formula is packed, they are uint8 with zero padding. The job says whether they may be `compact`.

    ========  ======================================  ====================================================
    kind      rows                                    pairs
    ========  ======================================  ====================================================
    all       (batches, n, d) and (batches, m, d)     each with each. One operand may have a single batch
    triangle  (batches, n, d), and y is x             row i with row j > i
    listed    (n, d) and (m, d)                       those of `numbers`, or else row i with row i
    ========  ======================================  ====================================================
    """

    kind: PairKind
    x: Array
    y: Array
    """If it is `x` itself, a symmetric formula gives exactly symmetric values."""
    allow: Filter = NO_FILTER
    numbers: tuple[Array, Array] | None = None
    """Two contiguous int64 arrays of row numbers."""
    corpus: Corpus | None = None
    """What is kept about `y`, if that will be searched again. It does not count against `max_memory`."""

    @property
    def extent(self) -> Extent:
        x, y = self.x.shape, self.y.shape
        if self.kind == "listed":
            return Extent(1, x[0] if self.numbers is None else self.numbers[0].shape[0], 1)
        return Extent(y[0] if x[0] == 1 else x[0], x[1], y[1])
