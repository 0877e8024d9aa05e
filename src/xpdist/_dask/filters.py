"""The arguments that choose pairs, cut into the chunks of the rows."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpdist._base.arrays import Array, namespace
from xpdist._dask.lazy_call import Key, LazyCall, chunked
from xpdist._run.filters import Filters, check_candidates, check_mask, row_numbers
from xpdist._run.labels import label_pair


class LazyFilters(NamedTuple):
    """Each is None, or a Dask array in the chunks of the rows."""

    mask: Any = None
    excluded_queries: Any = None
    excluded_rows: Any = None
    query_groups: Any = None
    row_groups: Any = None
    candidates: Any = None

    @staticmethod
    def of(lazy: LazyCall, given: Filters) -> LazyFilters:
        counts = lazy.x.counts, lazy.y.counts
        shape, mask, candidates = (sum(counts[0]), sum(counts[1])), None, None
        if given.mask is not None:
            mask = check_mask(given.mask, shape)
            sides = zip(mask.shape, counts, strict=True)
            mask = chunked(mask, tuple(side if size == sum(side) else (1,) for size, side in sides))
        if given.candidates is not None:
            candidates = chunked(check_candidates(given.candidates, shape), (counts[0], -1))

        def labels(name: str, pair: Any) -> list[Any]:
            if pair is None:
                return [None, None]
            sides = label_pair(name, pair, shape, one_operand=lazy.x is lazy.y)
            if odd := [side.shape for side in sides if side.ndim > 1]:
                raise ValueError(f"with Dask, {name} must hold one label for each row, not shape {odd[0]}")
            return [chunked(side, (chunks,)) for side, chunks in zip(sides, counts, strict=True)]

        return LazyFilters._make(
            [mask, *labels("exclude", given.exclude), *labels("groups", given.groups), candidates]
        )

    @property
    def arrays(self) -> list[Any]:
        return [array for array in self if array is not None]

    def chunks(self, i: int, j: int) -> list[Key | None]:
        """What stands for their parts in a task on chunk i of the queries and chunk j of the corpus."""
        places = (i, j), (i,), (j,), (i,), (j,), (i, 0)
        # An axis of one chunk broadcasts.
        return [
            None if array is None else (array.name, *map(operator.mod, place, array.numblocks))
            for array, place in zip(self, places, strict=True)
        ]


def chunk_filters(parts: Sequence[Array], rows: slice, m: int) -> Filters:
    """Within a task, from the values of `LazyFilters.chunks`. The chunk holds these `rows` of `m`."""
    mask, *labels, candidates = parts
    exclude, groups = (
        None if labels[first] is None else tuple(labels[first : first + 2]) for first in (0, 2)
    )
    if candidates is not None:
        numbers = row_numbers("candidates", candidates, m)
        inside = (numbers >= rows.start) & (numbers < rows.stop)
        candidates = namespace(numbers).where(inside, numbers - rows.start, -1)
    return Filters(mask, exclude, groups, candidates)


def chunk_spans(counts: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0))))
