"""The searches that the algorithms share, each of which holds a bounded number of hits for every row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.matrices import paired
from xpdist._api.search import knn
from xpdist._inputs.labels import HostArray
from xpdist._measures.base import real_parameter
from xpdist._run.arguments import Metric
from xpdist._run.limits import asks_similarity
from xpdist._run.results import Neighbours
from xpdist.cluster._space import Copies, Space

# A search across components that has no more pairs than this is not split further.
_UNSPLIT_PAIRS = 2**22


class Bound(NamedTuple):
    """Exactly one of the two is set."""

    radius: float | None = None
    min_similarity: float | None = None

    def holds_for_copies(self, space: Space) -> HostArray:
        """Whether each row is within this bound of itself, which under ``"dot"`` it need not be."""
        with np.errstate(over="ignore"):
            if self.radius is not None:
                return ~(space.own_distances() > self.radius)
            return space.run(paired, space, similarity=True) >= self.min_similarity


def read_bounded(
    x: Any, radius: Any, min_similarity: Any, metric: Metric, params: dict[str, Any]
) -> tuple[Space, Bound]:
    """The arguments of a public call that takes a bound."""
    similarity = asks_similarity(radius, min_similarity)
    name, given = ("min_similarity", min_similarity) if similarity else ("radius", radius)
    if np.isnan(value := real_parameter(name, given)):
        raise ValueError(f"{name} must be a number, not NaN, which no value is within")
    space = Space.read(x, metric, params, similarity=similarity)
    if not similarity and value < (least := space.measure.info.range[0]):
        raise ValueError(f"radius must be at least {least:g} for {space.measure.info.name!r}, not {radius!r}")
    return space, Bound(**{name: value})


def distinct(space: Space, mergeable: HostArray) -> tuple[Space, Copies]:
    """One of each set of equal rows. Rows that are not `mergeable` count as unlike all others."""
    copies = space.copies(mergeable)
    return space if len(copies.first) == len(space) else space.take(copies.first), copies


def nearest_lists(space: Space, k: int, **arguments: Any) -> Neighbours:
    """The `k` nearest other rows of each, with padding. This is the longest step, so it shows its bar."""
    k = max(min(k, len(space)), 1)
    return space.run(knn, k=k, pad=True, progress=space.shows_progress, **arguments)


def list_edges(indices: HostArray) -> tuple[HostArray, HostArray]:
    """The row and the neighbour of each entry of these lists that is not padding."""
    return np.nonzero(found := indices >= 0)[0], indices[found]


def nearest_outside(
    space: Space,
    queries: HostArray,
    corpus: HostArray,
    roots: HostArray,
    groups: HostArray | None = None,
    **arguments: Any,
) -> Iterator[tuple[HostArray, Neighbours]]:
    """Some `queries` with their `knn` in a part of `corpus`, until each has met all other components.

    The components are split in two, each half is searched for the other's queries, and so on within the
    halves. A filter alone would leave a query's own component to be scanned, and defeat every prefilter.
    """

    def search(some: HostArray, rows: HostArray, **filters: Any) -> Iterator[tuple[HostArray, Neighbours]]:
        if len(some) and len(rows):
            filters |= {} if groups is None else {"groups": (groups[some], groups[rows])}
            values, indices = space.take(some).run(knn, space.take(rows), pad=True, **filters, **arguments)
            yield some, Neighbours(values, np.where(indices < 0, -1, rows[indices]))

    if not len(queries) or (lowest := roots[corpus].min()) == roots[corpus].max():
        return
    if len(queries) * len(corpus) <= _UNSPLIT_PAIRS:
        yield from search(queries, corpus, exclude=(roots[queries], roots[corpus]))
        return
    pivot = max(np.median(roots[corpus]), lowest + 1)
    for side in np.less, np.greater_equal:
        some, is_own = queries[side(roots[queries], pivot)], side(roots[corpus], pivot)
        yield from search(some, corpus[~is_own])
        yield from nearest_outside(space, some, corpus[is_own], roots, groups, **arguments)


def linked(roots: HostArray, left: HostArray, right: HostArray) -> HostArray:
    """A vectorised union-find: the lowest row of each row's component, after joining `left` to `right`."""
    roots = roots.copy()
    while True:
        left, right = roots[left], roots[right]
        if not (apart := left != right).any():
            return roots
        left, right = left[apart], right[apart]
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(further := roots[roots], roots):
            roots = further
