"""A corpus that is prepared once and searched many times."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from xpdist._api.growing import Extended, can_extend, compacted, owned
from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import is_symbolic, untraced
from xpdist._base.handles import Findable
from xpdist._base.options import current_options, flag, only_options, split_options
from xpdist._inputs.reading import read
from xpdist._inputs.rows import Rows
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric, check_rows, learnt, matched, read_metric, require_similarity
from xpdist._run.keys import key_of, nearest_request
from xpdist._run.limits import asks_similarity
from xpdist._run.recent import Recent
from xpdist._run.results import Matches, Neighbours
from xpdist._run.searching import Search
from xpdist._run.segments import Segment, are_alike


class Index(Findable):
    """An exact search index. Several threads may query it, and add to it, at once.

    Parameters
    ----------
    corpus
        Rows ``(..., m, d)``. Queries and added rows take their dtype.
    metric, **params
        As in `cdist`. The measure is fitted on `corpus`, and `add` does not change that. Options given
        here are the defaults of each search.
    copy
        Whether the index keeps its own copy. Without one, `corpus` must not change while the index is in
        use. A memory-mapped corpus is never copied.

    Examples
    --------
    >>> index = xd.Index([[5], [1]])
    >>> index.add([[-2]])
    >>> index.knn([[0]], k=2).indices
    array([[1, 2]])
    """

    @untraced
    def __init__(self, corpus: Any, metric: Metric = None, *, copy: bool = True, **params: Any) -> None:
        rows = read(corpus, "corpus")
        options, params = split_options(params)
        measure = read_metric(metric, params, [rows], similarity=False)
        self._measure = learnt(measure, [rows], current_options(options))
        self._options = options | {"dtype": current_options(options).dtype or rows.precision}
        if flag("copy", copy) and not rows.memory_mapped:
            rows = owned(rows, current_options(options))
        self._recent = Recent([Segment(rows, keep=True)])
        self._adding = threading.Lock()
        # A search for nothing finds any parameter that does not suit the rows now, not at the first query.
        self.knn(rows.window(slice(0, 0)).source, k=0, progress=False)
        self._plain_dtype = self._segments[0].plain_dtype

    @property
    def measure(self) -> Measure:
        """The fitted measure."""
        return self._measure

    @property
    def _segments(self) -> Sequence[Segment]:
        return self._recent.segments

    def __len__(self) -> int:
        return sum(segment.rows.count for segment in self._segments)

    def __repr__(self) -> str:
        first = self._segments[0].rows
        return (
            f"Index({len(self)} rows of {first.width} features, metric={self._measure.info.name!r}, "
            f"dtype={self._options['dtype']}, device={first.device})"
        )

    @untraced
    def add(self, rows: Any) -> None:
        """Appends a copy of `rows`, which take the next indices."""
        added, first = matched(self._read(rows, "rows"), self._segments[0].rows)
        if added.shape[:-2] != first.shape[:-2]:
            raise ValueError(
                f"rows has shape {added.shape}, but the corpus has leading axes {first.shape[:-2]}"
            )
        with self._adding:
            *earlier, last = self._segments
            if self._plain_dtype is not None and can_extend(last, added, self._plain_dtype):
                segments = compacted([*earlier, Extended(last, added)])
            else:
                segments = compacted([*earlier, last, self._accepted(added)])
            alike = are_alike([self._segments[0], *segments])
            self._recent = Recent(segments, self._recent if alike else None)

    def _accepted(self, rows: Rows) -> Segment:
        """Rows that the measure refuses must be refused before they become part of the corpus."""
        options = current_options(self._options | {"progress": False})
        rows, first = owned(rows, options), self._segments[0].rows
        segment = Segment(rows, keep=True)
        if self._plain_dtype is None or not first.can_join(rows):
            none = rows.window(slice(0, 0))
            Search(self._measure, options, none, [segment], None, None).nearest(0, False, False)
        rows.name = first.name
        return segment

    def knn(
        self,
        queries: Any = None,
        *,
        k: int,
        similarity: bool = False,
        mask: Any = None,
        exclude: tuple[Any, Any] | None = None,
        pad: bool = False,
        **options: Any,
    ) -> Neighbours:
        """As `xd.knn`. With no queries, the corpus is searched among itself."""
        if is_symbolic(self._segments[0].rows.storage if queries is None else queries):
            request = {"k": k, "similarity": similarity, "mask": mask, "exclude": exclude, "pad": pad}
            return as_operator("knn", index=self, queries=queries, **request, **options)
        recent = self._current()
        key = key_of(nearest_request(k, similarity, pad), queries, None, None, options)
        if (replay := recent[key]) is None:
            search = self._search(recent, queries, flag("similarity", similarity), mask, exclude, options)
            if (replay := search.repeated_nearest(recent, key, k, similarity, pad)) is None:
                return search.nearest(k, similarity, pad)
        return replay(queries, None, mask, exclude)

    def within(
        self,
        queries: Any = None,
        *,
        radius: float | None = None,
        min_similarity: float | None = None,
        mask: Any = None,
        exclude: tuple[Any, Any] | None = None,
        **options: Any,
    ) -> Matches:
        """As `xd.within`. With no queries, the corpus is searched among itself."""
        if is_symbolic(self._segments[0].rows.storage if queries is None else queries):
            request = {"radius": radius, "min_similarity": min_similarity, "mask": mask, "exclude": exclude}
            return as_operator("within", index=self, queries=queries, **request, **options)
        recent, similarity = self._current(), asks_similarity(radius, min_similarity)
        key = key_of(("within", similarity), queries, None, None, options)
        if (replay := recent[key]) is None:
            search = self._search(recent, queries, similarity, mask, exclude, options)
            if (replay := search.repeated_within(recent, key, similarity)) is None:
                return search.within(radius, min_similarity)
        return replay(queries, None, mask, exclude, radius, min_similarity)

    def _current(self) -> Recent:
        """The segments as they are now, with their replays."""
        recent = self._recent
        # Only the first can be the user's own tensor, which may since have begun to be trained.
        if not recent.segments[0].keep:
            recent.clear()
        return recent

    def _read(self, data: Any, name: str) -> Rows:
        rows = read(data, name)
        check_rows(self._measure, rows)
        return rows

    def _search(
        self, recent: Recent, queries: Any, similarity: bool, mask: Any, exclude: Any, given: dict[str, Any]
    ) -> Search:
        options = self._options | only_options(given, "a search of an Index, whose metric is fixed,")
        if options["dtype"] != self._options["dtype"]:
            raise ValueError(
                f"dtype={options['dtype']} differs from this Index's {self._options['dtype']}; "
                "pass dtype= where the Index is built"
            )
        if similarity:
            require_similarity(self._measure)
        rows = None if queries is None else self._read(queries, "queries")
        return Search(self._measure, current_options(options), rows, recent.segments, mask, exclude)

    def __getstate__(self) -> dict[str, Any]:
        # What engines derive suits only this machine, and is rebuilt on the first search.
        parts = [segment.rows.source for segment in self._segments]
        return {"parts": parts, "measure": self._measure, "options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._measure, self._options, self._adding = state["measure"], state["options"], threading.Lock()
        self._recent = Recent([Segment(read(part, "corpus"), keep=True) for part in state["parts"]])
        self._plain_dtype = None
