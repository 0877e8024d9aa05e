"""The queries of a search, of which any can be searched apart from the rest, exactly or in some cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, to_library, to_numpy
from xpdist._base.spans import concatenated, spans
from xpdist._engines.pairs import NO_FILTER, Filter
from xpdist._engines.reductions.threshold import Inside, Threshold, one_after_another
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import Rows
from xpdist._partition import tuning
from xpdist._partition.sampling import drawn
from xpdist._run.call import Call
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import coded
from xpdist._run.segments import Segment
from xpdist._run.selection import Selection

Found = Nearest | Inside


class Hits(NamedTuple):
    """The neighbours of some queries, on the host, by query and best first."""

    counts: HostArray
    rows: HostArray
    distances: HostArray

    @property
    def owners(self) -> HostArray:
        return np.arange(len(self.counts)).repeat(self.counts)


class Batch:
    """`operands` have their filter, but no selection. `radius` bounds the neighbours of a top-k."""

    def __init__(
        self, driver: Driver, operands: Operands, reduction: TopK | Threshold, radius: Array = None
    ) -> None:
        self.driver, self.call, self.reduction, self.radius = driver, driver.call, reduction, radius
        (_, self.n, self.m), (self.parts, self.segments) = driver.extent, driver.rows(operands)
        self._allow = coded(operands.allow.map(lambda array: array[None, ...]), operands.coder)

    def placed(self, numbers: HostArray) -> Array:
        return to_library(numbers, self.call.xp, self.call.device)

    def drawn(self, count: int, seed: int) -> HostArray:
        """The ascending numbers of up to `count` queries, at random."""
        return drawn(self.n, count, seed)

    def bands(self, numbers: HostArray | None, probes: int = 0) -> Iterator[tuple[Rows, HostArray]]:
        """These queries, or all, with their numbers, as many at a time as have room for so many `probes`."""
        size, first = tuning.PROBE_BYTES * probes + 1, 0
        if numbers is not None:
            size += self.parts[0].row_bytes + 3 * self.m * Selection(numbers).copies_mask(self._allow)
        step = min(self.call.max_memory // 8 // size, tuning.BAND * self.driver.bound.job.threads)
        for rows in self.parts:
            start, first = first, first + rows.count
            own = (
                np.arange(start, first)
                if numbers is None
                else numbers[(start <= numbers) & (numbers < first)]
            )
            for span in spans(len(own), step) if len(own) else ():
                if numbers is not None:
                    yield rows.take(self.placed(own[span] - start)), own[span]
                else:
                    yield rows if step >= len(own) else rows.window(span), own[span]

    def search(
        self,
        numbers: HostArray | None,
        probes: int = 0,
        choose: Callable[[Rows], tuple[Array, Any]] | None = None,
        segments: Sequence[Segment] | None = None,
    ) -> Found:
        """The result for these queries, or all. `choose` gives the probes of a filter for some of them."""
        found, corpus = [], list(segments or self.segments)
        for rows, own in self.bands(numbers, probes):
            allow, reduction = self._filter(own), self.reduction
            is_whole = len(own) == self.n and not segments
            driver = self.driver if is_whole else Driver(self._halved, [rows], corpus)
            if isinstance(reduction, Threshold) and reduction.setting:
                reduction = Threshold(reduction.at(self.placed(own)))
            allow = allow._replace(probes=choose(rows)) if choose else allow
            found.append(driver.reduce(reduction, Operands(rows, corpus, allow)))
            self.driver.bound.job.advance(len(own) * self.m * (numbers is None))
        if isinstance(self.reduction, Threshold):
            return one_after_another(found)
        fields = zip(*map(Nearest.arrays, found), strict=True)
        return Nearest(*(concatenated(self.call.xp, field, 1) for field in fields))

    @cached_property
    def _halved(self) -> Call:
        """The call with half of its memory, which leaves the rest for the cells and the probes."""
        call, options = self.call, self.call.inner_options
        options = options._replace(max_memory=options.max_memory and options.max_memory // 2 + 1)
        return Call(
            call.request, call.measure, options, [self.parts[0], self.segments[0].rows], call.delivery
        )

    def _filter(self, numbers: HostArray) -> Filter:
        """The filter of some queries, without an axis of batches."""
        if not self._allow.is_active:
            return NO_FILTER
        first, count, rows = int(numbers[0]), len(numbers), slice(0, self.m)
        if numbers[-1] - first < count:
            some = self._allow.window(slice(first, first + count), rows)
        else:
            some = Selection(self.placed(numbers[None])).window(self._allow, slice(0, count), rows)
        return some.map(lambda array: array[0, ...])

    def hits(self, found: Found, numbers: HostArray, places: HostArray | None = None) -> Hits:
        """What was `found` for these queries, which are all that it holds or else at some `places` in it.

        A neighbour at a distance of NaN is left out, as any other such row ties with it.
        """
        places = np.arange(len(numbers)) if places is None else places
        distances, rows = to_numpy(found.distances), to_numpy(found.indices)
        if isinstance(found, Inside):
            offsets = to_numpy(found.offsets)
            counts = offsets[places + 1] - offsets[places]
            own = (offsets[places] - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
            return Hits(counts, rows[own], distances[own])
        radius = np.inf if self.radius is None else self.radius
        distances, rows = distances[0, places], rows[0, places]
        counts = distances <= (radius if isinstance(radius, float) else to_numpy(radius)[numbers, None])
        return Hits(counts.sum(axis=1), rows[counts], distances[counts])

    def truth(self, numbers: HostArray) -> Hits:
        return self.hits(self.search(numbers), numbers)

    def amended(self, found: Found, most_hits: float) -> Found:
        """The result, with those queries searched exactly that found under k rows or over `most_hits`."""
        xp = self.call.xp
        if isinstance(found, Nearest):
            # Within a radius, a short list is no sign that its cells held too few rows.
            again = (to_numpy(found.indices[0, :, -1]) < 0) & (self.radius is None)
        else:
            again = np.diff(to_numpy(found.offsets)) > most_hits
        if not len(numbers := again.nonzero()[0]):
            return found
        exact = self.search(numbers)
        places = np.where(again, self.n + again.cumsum() - 1, np.arange(self.n))
        if isinstance(found, Nearest):
            assert isinstance(exact, Nearest)
            both = (xp.concat(field, axis=1) for field in zip(found.arrays(), exact.arrays(), strict=True))
            return Nearest(*(xp.take(field, self.placed(places), axis=1) for field in both))
        assert isinstance(exact, Inside)
        return one_after_another([found, exact]).of_queries(self.placed(places))
