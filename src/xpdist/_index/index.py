"""A corpus that is prepared once and searched many times."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xpdist._api.search import search_for
from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import (
    Precision,
    is_array,
    is_symbolic,
    is_trained,
    is_writable,
    namespace,
    on_device_of,
    to_numpy,
    untraced,
)
from xpdist._base.cache import CACHE, recalled
from xpdist._base.forking import ProcessLock
from xpdist._base.handles import Findable, findable
from xpdist._base.hosting import Home, holds_tracers, home_of, hosted, in_jax, mapped, stays_in_jax, to_host
from xpdist._base.options import current_options, flag, only_options, split_options, whole_number
from xpdist._base.pickling import picklable
from xpdist._base.row_order import check_row_order
from xpdist._index.arguments import id_array, id_list
from xpdist._index.changes import purged, purged_if_due, with_new_ids
from xpdist._index.contents import rows_at
from xpdist._index.growing import Extended, can_extend, compacted, comparable_with, owned, stored_like
from xpdist._index.store import Store
from xpdist._index.translating import in_slots, with_ids, with_labels
from xpdist._index.warming import Rehearsal, build_lookups, is_long
from xpdist._inputs.labels import HostArray
from xpdist._inputs.new_frames import frame_library
from xpdist._inputs.reading import read
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.base import Measure, OwnValues, Setting, adapted
from xpdist._measures.gower.measure import Gower
from xpdist._measures.integers import refuse_rounded_integers
from xpdist._run.arguments import (
    Metric,
    check_rows,
    learnt,
    matched,
    read_metric,
    require_similarity,
)
from xpdist._run.call import Call, Request
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.keys import family_of, key_of
from xpdist._run.limits import asks_similarity, checked_k, checked_recall
from xpdist._run.placement import Place, brought_to, moved, on_host, streaming_place
from xpdist._run.results import Matches, Neighbours
from xpdist._run.search import Search, knn_request, search_request
from xpdist._run.segments import Segment, are_alike

if TYPE_CHECKING:
    from os import PathLike

    from xpdist._index.calibration import Calibration
    from xpdist._index.files import Origin
    from xpdist._partition.survey import Survey


class State(NamedTuple):
    """All that can change. It is replaced whole, so no search, fork or interrupt meets half a change."""

    measure: Measure
    store: Store
    kind: Hashable = None
    """Stands for the measure and the segments in the key of a call. None if the segments differ in kind."""


@picklable("Index")
@findable
class Index(Findable):
    """A search index. Several threads may query it, add to it and remove from it at once.

    Parameters
    ----------
    corpus
        Rows ``(..., m, d)``. Queries take their working dtype. Rows of float16, bfloat16, int8 or uint8
        stay so, as do added rows that their dtype holds exactly.
    metric, **params
        As in `cdist`. The measure is fitted on `corpus`, and `add` changes nothing that it has learnt.
        Options given here are the defaults of each search.
    ids
        Distinct strings, or integers from 0 up. By default rows are numbered as they arrive, and no number
        is reused or shifted.
    groups
        A label for each row, such as its tenant, or one for all. Every search must then say whose rows it
        may see.
    copy
        Whether the index keeps its own copy. Without one, each search reads `corpus` as it is then, and
        nothing is prepared ahead. A memory-mapped corpus is never copied.

    Examples
    --------
    >>> index = xd.Index([[5], [1]])
    >>> index.add([[-2]])
    >>> index.knn([[0]], k=2).indices
    array([[1, 2]])
    >>> index.remove(1)
    >>> index.knn([[0]], k=2).ids
    array([[2, 0]])
    """

    _rehearsals: tuple[Rehearsal, ...] = ()
    _calibration: Calibration | None = None
    _origin: Origin | None = None
    _takes_any_library = False
    """Whether queries of any library are converted. They are for a loaded index, whose user did not choose
    its library, and for rows that are held on the host in place of their own device."""
    _home: Home | None = None
    """Where its rows came from, if that is JAX or a device with no float64."""

    @untraced
    def __init__(
        self,
        corpus: Any,
        metric: Metric = None,
        *,
        ids: Any = None,
        groups: Any = None,
        copy: bool = True,
        **params: Any,
    ) -> None:
        if (home := home_of(corpus)) is None:
            return self._build(corpus, corpus, metric, ids, groups, copy, params)
        home.check_dtype(params)
        self._home, given = home, (corpus, metric, ids, groups)
        # JAX's arrays never change, so there is nothing to follow in one.
        lent = None if home.is_jax else corpus
        if stays_in_jax(home, *given, *params.values()):
            return in_jax(home, "Index", partial(self._build, lent, *given, copy, params))
        self._takes_any_library = True
        corpus, ids, groups = to_host((corpus, ids, groups))
        return self._build(lent, corpus, metric, ids, groups, copy, params)

    def _build(
        self,
        lent: Any,
        corpus: Any,
        metric: Metric,
        ids: Any,
        groups: Any,
        copy: bool,
        params: dict[str, Any],
    ) -> None:
        """`lent` is the caller's own object, which each search reads again if there is to be no `copy`."""
        rows = read(corpus, "corpus")
        check_row_order(corpus, corpus, {"ids": ids, "groups": groups})
        store = with_new_ids(Store.of([], frames=frame_library(corpus)), rows.count, ids, groups, False)
        options, params = split_options(params)
        # Only a parameter that is being trained is followed.
        params = {
            name: to_numpy(value) if _is_plain_tensor(value) else value for name, value in params.items()
        }
        given, settings = read_metric(metric, params, [rows], similarity=False), current_options(options)
        measure, self._learns = learnt(given, [rows], settings), not given.fitted
        self._options = options | {"dtype": settings.dtype or rows.precision}
        can_change = lent is not None and not isinstance(lent, list | tuple)
        borrows = (not flag("copy", copy) and can_change) or rows.memory_mapped
        if copy and not borrows:
            with on_device_of(rows.storage):
                rows = owned(_trimmed(measure, rows), settings)
        store = store._replace(segments=[Segment(rows, keep=True)], fixed=int(borrows))
        self._start(measure, store, lent if borrows else None)
        # A search for nothing finds any parameter that does not suit the rows now, not at the first query.
        self.knn(rows.window(slice(0, 0)).source, k=0, groups=False, progress=False)

    @classmethod
    def _of(cls, measure: Measure, options: dict[str, Any], store: Store, *, learns: bool) -> Index:
        """An index of a fitted measure and a store that no other index has. Nothing is read or checked.

        `options` are the defaults of its searches, and must name the working dtype. `learns` says whether
        the measure was fitted on the corpus, so that Gower may take in the labels of added rows.
        """
        index = cls.__new__(cls)
        index._options, index._learns = options, learns
        index._start(measure, store, None)
        return index

    def _start(self, measure: Measure, store: Store, borrowed: Any) -> None:
        """`borrowed` is the caller's own object from which the first segment was read, or None."""
        self._borrowed, self._changing = borrowed, ProcessLock()
        # A tensor can be changed with no trace, as through `.data`, so nothing made from one stays valid.
        self._keep = not any(_is_tensor(getattr(measure, name, None)) for name in measure.info.parameters)
        for segment in store.segments:
            segment.keep &= self._keep
        store.segments[0].keep &= borrowed is None
        self._state = State(
            measure, store, object() if are_alike(store.segments, self._options["dtype"]) else None
        )

    @property
    def measure(self) -> Measure:
        """The fitted measure."""
        return self._state.measure

    @property
    def _segments(self) -> Sequence[Segment]:
        return self._state.store.segments

    @property
    def _storage(self) -> Any:
        return self._segments[0].rows.storage

    def __len__(self) -> int:
        state = self._state
        return sum(rows.count for rows in self._parts(state)) - state.store.removed.count

    @untraced
    def __contains__(self, id: object) -> bool:
        try:
            ids = id_array(id, "id")
        except (TypeError, ValueError):
            return False
        return not ids.ndim and bool(self._current().store.find(ids.reshape(1))[0] >= 0)

    @property
    @untraced
    def ids(self) -> HostArray:
        """The ids of the live rows in order of arrival, as a new NumPy array of int64 or of strings."""
        store = self._current().store
        return store.ids.at(store.live_slots())

    @property
    @untraced
    def groups(self) -> HostArray | None:
        """The stored label of each of `ids`, as a new NumPy array of objects. None if it stores no groups."""
        store = self._current().store
        if store.groups is None:
            return None
        return np.append(store.groups.labels.array, [None])[store.groups.codes.at(store.live_slots())]

    @untraced
    def rows(self, ids: Any = None) -> Any:
        """A copy of the rows with these `ids`, in their order, or of all live rows in order of arrival.

        They are of the kind that was given: an array, `Bits`, a sparse matrix or a data frame. Columns that
        the measure ignores are left out of a frame, and blank in an array.
        """
        measure, store, _ = self._current()
        slots = store.live_slots() if ids is None else store.slots_of(id_list(ids, "ids"), "ids")
        with on_device_of(self._storage):
            return self._at_home(rows_at(store, slots, measure))

    def _at_home(self, rows: Any) -> Any:
        return rows if self._home is None else mapped(self._home.from_host, rows)

    def __repr__(self) -> str:
        first = self._parts(self._state)[0]
        return (
            f"Index({len(self)} rows of {first.width} features, metric={self.measure.info.name!r}, "
            f"dtype={self._options['dtype']}, device={(self._home or first).device})"
        )

    def _parts(self, state: State) -> list[Rows]:
        """The rows of each segment as they are now."""
        first, *later = (segment.rows for segment in state.store.segments)
        return [first if self._borrowed is None else read(self._lent(), "corpus"), *later]

    def _lent(self) -> Any:
        return self._borrowed if self._home is None else to_host(self._borrowed)

    def _current(self) -> State:
        """The state, with a borrowed corpus read and checked afresh."""
        state = self._state
        if self._borrowed is None:
            return state
        store, dtype = state.store, self._options["dtype"]
        built, (rows, *later) = store.segments[0].rows, self._parts(state)
        if dtype == built.precision == "float32" != rows.precision:
            raise ValueError(
                f"corpus has changed to dtype {rows.storage.dtype} since this Index was built with "
                "copy=False, and the Index works in float32; build it again"
            )
        if later and (rows.shape, rows.device) != (built.shape, built.device):
            raise ValueError(
                f"corpus has changed from shape {built.shape} on {built.device} to {rows.shape} on "
                f"{rows.device}, which no longer suits the rows that were added to this Index; build it again"
            )
        if rows.count != built.count:
            if not store.is_plain or store.groups is not None:
                raise ValueError(
                    f"corpus has changed from {built.count} rows to {rows.count}, which no longer suits the "
                    "ids, groups or removals of this Index; build it again"
                )
            store = Store.of([Segment(rows, keep=False)], fixed=1, frames=store.frames)
        if isinstance(rows, Table):
            rows = rows.aligned_with(built)
        check_rows(state.measure, rows)
        segments = [Segment(rows, keep=False), *state.store.segments[1:]]
        form = key_of(tuple(self._options.items()), self._lent(), None, state.measure, {})
        return State(state.measure, store._replace(segments=segments), None if later else form)

    @cached_property
    def _plain_dtype(self) -> Precision | None:
        """The dtype in which the measure takes rows, if it looks at no value and changes none."""
        none = self._parts(self._state)[0].window(slice(0, 0))
        setting = Setting((none, none), none.xp, none.device, self._options["dtype"], False)
        encode = adapted(self.measure, setting).encode
        return encode.dtype if isinstance(encode, OwnValues) else None

    @untraced
    @hosted("rows")
    def add(self, rows: Any, *, ids: Any = None, groups: Any = None, replace: bool = False) -> None:
        """Appends a copy of `rows`. If it raises, nothing has changed.

        Parameters
        ----------
        ids
            One for each row. By default, the numbers after the greatest that the index has had.
        groups
            A label for each row, or one for all. An index that stores groups needs them.
        replace
            Whether a row takes the place of one with the same id, which otherwise raises. It then counts as
            having just arrived.
        """
        replace, frames = flag("replace", replace), frame_library(rows)
        self._changing.run(partial(self._add, read(rows, "rows"), ids, groups, replace, frames))

    def _add(self, rows: Rows, ids: Any, groups: Any, replace: bool, frames: str | None) -> None:
        state = self._current()
        measure, segments, first = state.measure, state.store.segments, state.store.segments[0].rows
        check_rows(measure, rows)
        rows = brought_to(first, rows)[0] if self._takes_any_library else rows
        rows = matched(_in_known_order(rows, segments), first)[0]
        if rows.shape[:-2] != first.shape[:-2]:
            raise ValueError(
                f"rows has shape {rows.shape}, but the corpus has leading axes {first.shape[:-2]}"
            )
        refuse_rounded_integers(measure, [rows], self._options["dtype"])
        rows = comparable_with(measure, rows, segments)
        store, dtype = with_new_ids(state.store, rows.count, ids, groups, replace), self._plain_dtype
        if not rows.count:
            return
        if not (state.store.next_id or store.fixed or isinstance(first, Table)):
            # An empty array has nothing to say about the types or names of the columns.
            segments = segments[1:]
        if self._learns and isinstance(measure, Gower):
            measure = measure.grown([segment.rows for segment in segments], rows)
        if measure is not state.measure:
            segments = [Segment(segment.rows, keep=segment.keep) for segment in segments]
        if dtype:
            rows = stored_like(first, rows, dtype)
        is_open = len(segments) > store.fixed and not (
            self._calibration and self._calibration.probes(segments[-1])
        )
        if dtype and is_open and can_extend(segments[-1].rows, rows, dtype):
            segments = [*segments[:-1], Extended(segments[-1], rows)]
        else:
            segments = [*segments, self._accepted(measure, rows, first)]
        store = store._replace(frames=frames) if frames and not store.frames else store
        self._publish(state, measure, Store(compacted(segments, store.fixed), *store[1:]))

    @untraced
    def remove(self, ids: Any) -> None:
        """Removes the rows with these ids, or with this one. An unknown id raises, and none is removed."""
        with on_device_of(self._storage):
            self._changing.run(partial(self._remove, id_list(ids, "ids")))

    def _remove(self, ids: HostArray) -> None:
        measure, store, _ = state = self._current()
        slots = store.slots_of(ids, "ids")
        removed = store.removed.plus(np.unique(slots) if len(slots) > 1 else slots)
        self._publish(state, measure, store._replace(removed=removed))

    def _publish(self, before: State, measure: Measure, changed: Store) -> None:
        """Makes a change visible. In a warm index, its long segments are first prepared for searches."""
        store, old = purged_if_due(changed), before.store.segments
        segments, kind, dtype = store.segments, before.kind, self._options["dtype"]
        if segments is not old and not (
            kind and measure is before.measure and are_alike([old[0], *segments], dtype)
        ):
            kind = object() if are_alike(segments, dtype) else None
        if self._rehearsals:
            for segment in [each for each in segments if each not in old and is_long(each)]:
                for rehearsal in self._rehearsals:
                    rehearsal.for_segment(partial(self._rehearse, measure), segment)
            if store is not changed:
                build_lookups(store)
        if self._calibration and (store is not changed or measure is not before.measure):
            # Its survey knows rows by their slots, and its centres as the earlier measure encoded them.
            self._calibration = self._calibration.expired()
        self._state = State(measure, store, kind)

    def _accepted(self, measure: Measure, rows: Rows, first: Rows) -> Segment:
        """A copy of `rows`. If the measure refuses them, it must do so before they are part of the corpus."""
        options = current_options(self._options | {"progress": False})
        segment = Segment(rows := owned(_trimmed(measure, rows), options), keep=self._keep)
        if self._plain_dtype is None or not first.can_join(rows):
            none = rows.window(slice(0, 0))
            call = Call(search_request("knn", False), measure, options, [none, rows])
            Search(Driver(call, [none], [segment]), Operands(none, [segment])).nearest(0, False)
        rows.name = first.name
        return segment

    @hosted("queries", resident=True)
    def knn(
        self,
        queries: Any = None,
        *,
        k: int,
        similarity: bool = False,
        farthest: bool = False,
        radius: Any = None,
        min_similarity: Any = None,
        mask: Any = None,
        exclude: Any = None,
        groups: Any = None,
        candidates: Any = None,
        only: Any = None,
        pad: bool = False,
        recall: float | None = None,
        **options: Any,
    ) -> Neighbours:
        """As `xd.knn`. With no queries, the corpus is searched among itself.

        The result has `.ids`. `only` holds the ids of the only rows to search. `candidates` holds ids too,
        but `mask` goes by position in `ids`. If the index stores groups, `groups` and `exclude` take the
        queries' labels, or one for all, and a search needs one of them or ``groups=False``. With `recall`,
        even a single query can skip rows once the index has had `calibrate`.
        """
        if is_symbolic(self._storage if queries is None else queries):
            given = {"k": k, "similarity": similarity, "farthest": farthest, "pad": pad}
            given |= {"radius": radius, "min_similarity": min_similarity}
            given |= {"mask": mask, "exclude": exclude, "groups": groups, "candidates": candidates}
            return as_operator("knn", index=self, queries=queries, only=only, **given, **options)
        request = knn_request(similarity, farthest, radius, min_similarity)
        store, search = self._search(
            request, queries, Filters(mask, exclude, groups, candidates, only), recall, options
        )
        if store.removed.count and radius is min_similarity is None:
            checked_k(k, pad, store.live_count, False)
        found = with_ids(store, search.nearest(k, pad, radius, min_similarity))
        return found if queries is not None and search.call.is_cached else with_labels(store, found, queries)

    @hosted("queries", resident=True)
    def within(
        self,
        queries: Any = None,
        *,
        radius: Any = None,
        min_similarity: Any = None,
        mask: Any = None,
        exclude: Any = None,
        groups: Any = None,
        candidates: Any = None,
        only: Any = None,
        recall: float | None = None,
        **options: Any,
    ) -> Matches:
        """As `xd.within`, with ids, filters and groups as in `knn`."""
        if is_symbolic(self._storage if queries is None else queries):
            given = {"radius": radius, "min_similarity": min_similarity}
            given |= {"mask": mask, "exclude": exclude, "groups": groups, "candidates": candidates}
            return as_operator("within", index=self, queries=queries, only=only, **given, **options)
        request = search_request("within", asks_similarity(radius, min_similarity))
        store, search = self._search(
            request, queries, Filters(mask, exclude, groups, candidates, only), recall, options
        )
        found = with_ids(store, search.within(radius, min_similarity))
        return found if queries is not None and search.call.is_cached else with_labels(store, found, queries)

    @untraced
    @hosted("sample_queries")
    def calibrate(self, sample_queries: Any, *, k: int, recall: float) -> None:
        """Cuts the corpus into cells, and works out how many a search must probe to reach `recall`.

        Later calls of `knn` with `recall=`, at most this `k` and no filter then reach their recall in the
        long run, on queries like the sample, however few each call has. The index keeps the sample, and
        calibrates on it again when rows have been added or removed. A sample of under ``15 / (1 - recall)``
        queries proves little, and leaves searches slow or exact.

        Examples
        --------
        >>> index = xd.Index([[5], [1], [-2]])
        >>> index.calibrate([[0], [4]], k=2, recall=0.95)
        >>> index.knn([[0]], k=2, recall=0.95).recall
        1.0
        """
        from xpdist._index.calibration import Calibration, kept_sample

        k, recall = whole_number("k", k, 1, "a whole number of neighbours"), checked_recall(recall)
        if self._borrowed is not None or not self._keep:
            raise ValueError(
                "calibrate() needs rows and a measure that cannot change unseen, but this Index reads its "
                "caller's array or a trained parameter. Build it with copy=True and detached parameters, or "
                "for a memory-mapped corpus, save it and calibrate xd.load(path, mmap=True)."
            )
        if not read(sample_queries, "sample_queries").count:
            raise ValueError("sample_queries has no rows; calibrate() needs queries like those to come")

        def calibrate() -> None:
            measure, store, _ = state = self._current()
            rows = self._read_call(
                search_request("knn", False), measure, store.segments, sample_queries, {}, None
            )[1]
            assert rows is not None
            fresh = Calibration(kept_sample(_trimmed(measure, rows), recall), k)
            self._calibration = fresh.renewed(store, partial(self._start_survey, state))

        self._changing.run(calibrate)

    def _start_survey(self, state: State, sample: Rows) -> tuple[Driver, Operands]:
        return self._start_search(search_request("knn", False), state, sample.source, {"progress": False})

    def _calibrated_state(self) -> tuple[State, Calibration | None]:
        """The two as they were at one moment."""
        return self._changing.run(lambda: (self._current(), self._calibration))

    def _survey(self, store: Store, recall: float) -> Survey | None:
        """That of the calibration, which is first made again if a search of `store` needs that."""

        def renew() -> None:
            state, calibration = self._current(), self._calibration
            if calibration and calibration.is_due(state.store, recall):
                self._calibration = calibration.renewed(state.store, partial(self._start_survey, state))

        if self._calibration and self._calibration.is_due(store, recall):
            self._changing.run(renew)
        return self._calibration.survey if self._calibration else None

    @untraced
    @hosted("queries")
    def warm_up(self, queries: Any, **search: Any) -> None:
        """Does now all of the compiling and preparing that later searches would otherwise stall for.

        From then on, `add` and `remove` prepare any long segment that they make before searches can see it.

        Parameters
        ----------
        queries
            Rows like the coming queries, and as many as one call will bring at most.
        **search
            The arguments of `knn`, or with no `k` those of `within`. Call it for each kind of search. Stored
            groups need no label here.
        """
        if not (rows := read(queries, "queries")).count:
            raise ValueError("queries has no rows; warm_up() needs at least one like those to come")
        if search.get("groups") is None:
            search["groups"] = False
        (self.knn if "k" in search else self.within)(
            queries, **search | ({"pad": True} if "k" in search else {})
        )
        self._changing.run(partial(self._warm_up, rehearsal := Rehearsal(rows, search)))
        if search.get("recall") and "k" in search:
            asked = {name: search[name] for name in ("k", "recall", "similarity") if name in search}
            for n in rehearsal.batches:
                self.knn(rows.window(slice(0, n)).source, groups=False, pad=True, **asked)

    def _warm_up(self, rehearsal: Rehearsal) -> None:
        measure, store, _ = self._current()
        rehearsal.for_store(partial(self._rehearse, measure), store)
        build_lookups(store)
        self._rehearsals = (*self._rehearsals, rehearsal)

    def _rehearse(
        self, measure: Measure, request: Request, store: Store, queries: Any, options: dict[str, Any]
    ) -> tuple[Driver, Operands]:
        return self._start_search(request, State(measure, store), queries, options)

    def _search(
        self, request: Request, queries: Any, filters: Filters, recall: Any, given: dict[str, Any]
    ) -> tuple[Store, Search]:
        """The store as it is now, and a search that counts rows by slot. `filters` are the user's."""
        state, recall = self._current(), 1 if recall is None else checked_recall(recall)
        if queries is None and state.store.removed.count:
            # Removed rows must not be queries. Copying the others takes little time beside such a search.
            state = State(state.measure, purged(state.store))
        if self._takes_any_library and "jax" in sys.modules and holds_tracers(queries, filters):
            state = _in_jax(state)
        store, (driver, operands) = state.store, self._start_search(request, state, queries, given)
        chosen = filters
        if filters.is_active or store.removed.count or store.groups:
            chosen = in_slots(store, filters, (*driver.lead, driver.extent.n, store.live_count))
        if recall == 1:
            return store, Search(driver, operands, chosen)
        is_plain = queries is not None and all(each is None or each is False for each in filters)
        return store, search_for(
            recall, driver, operands, chosen, partial(self._survey, store, recall), is_plain
        )

    def _start_search(
        self, request: Request, state: State, queries: Any, given: dict[str, Any]
    ) -> tuple[Driver, Operands]:
        measure, segments, kind = state.measure, state.store.segments, state.kind
        key = key_of((request, kind), queries, None, None, given) if kind else None
        # A driver depends on the size of each segment, and a call does not.
        sized = key and (key, *[segment.rows.shape for segment in segments])
        if (driver := CACHE.get(sized)) is None:
            if (call := recalled(family_of(key))) is not None:
                (queries,) = call.checked([queries], segments)
            else:
                call, queries = self._read_call(request, measure, segments, queries, given, family_of(key))
            asked = [segment.rows for segment in segments] if queries is None else [queries]
            driver = Driver(call, asked, segments, sized)
        return driver, Operands(queries, segments)

    def _read_call(
        self,
        request: Request,
        measure: Measure,
        segments: Sequence[Segment],
        queries: Any,
        given: dict[str, Any],
        key: Hashable,
    ) -> tuple[Call, Rows | None]:
        options = self._options | only_options(given, "a search of an Index, whose metric is fixed,")
        if options["dtype"] != self._options["dtype"]:
            raise ValueError(
                f"dtype={options['dtype']} differs from this Index's {self._options['dtype']}; "
                "pass dtype= where the Index is built"
            )
        if request.similarity:
            require_similarity(measure)
        chosen, corpus = current_options(options), [segment.rows for segment in segments]
        if queries is None:
            return Call(request, measure, chosen, corpus), None
        rows = read(queries, "queries")
        check_rows(measure, rows)
        delivery = streaming_place(rows, corpus[0])
        if delivery:
            rows = on_host(rows, chosen)
        elif self._takes_any_library:
            rows, delivery = brought_to(corpus[0], rows)
        rows = matched(_in_known_order(rows, segments), corpus[0])[0]
        return Call(request, measure, chosen, [rows, *corpus], delivery, key), rows

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the index to one file, which `xd.load` opens. See `xd.save`."""
        # The modules for files are too slow to import with the package.
        from xpdist._index.files import save

        save(self, path)

    def __getstate__(self) -> dict[str, Any]:
        # What engines derive suits only this machine, and is rebuilt on the first search.
        measure, store, _ = self._current()
        # A model that is copied together with its index still shares its weights with it.
        borrows = self._borrowed is not None and not store.segments[0].rows.memory_mapped
        with on_device_of(self._storage):
            store = purged(store, int(borrows))
        parts, groups = [segment.rows for segment in store.segments], store.groups
        if isinstance(measure, Gower):
            parts = [measure.without_ignored(rows) for rows in parts]
        return {
            "parts": self._at_home([rows.source for rows in parts]),
            "measure": measure,
            "options": self._options,
            "learns": self._learns,
            "borrows": borrows,
            "takes_any_library": self._takes_any_library,
            "calibration": self._calibration and (self._calibration.sample.source, self._calibration.k),
            "store": {
                "ids": None if type(store.ids.values) is range else store.ids.array,
                "next_id": store.next_id,
                "removed": store.removed.slots,
                "codes": groups and groups.codes.array,
                "labels": groups and groups.labels.array,
                "frames": store.frames,
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._options, self._learns = state["options"], state.get("learns", True)
        self._home = home = home_of(state["parts"][0])
        self._takes_any_library = home.reaches_host if home else state.get("takes_any_library", False)
        parts = [read(to_host(part), "corpus") for part in state["parts"]]
        borrows = state.get("borrows") or parts[0].memory_mapped
        segments = [Segment(rows, keep=True) for rows in parts]
        store = Store.of(segments, fixed=int(borrows), **state.get("store", {}))
        self._start(state["measure"], store, state["parts"][0] if borrows else None)
        if state.get("calibration") and not borrows:
            from xpdist._index.calibration import Calibration

            self._calibration = Calibration(read(state["calibration"][0], "queries"), state["calibration"][1])


def _in_jax(state: State) -> State:
    """The same rows as constants of a function that JAX is tracing."""
    place = Place(sys.modules["jax"].numpy, None)
    segments = [Segment(moved(segment.rows, place), keep=False) for segment in state.store.segments]
    return State(state.measure, state.store._replace(segments=segments))


def _is_tensor(value: Any) -> bool:
    """Whether `value` is an array of a kind that a measure may hold without copying it."""
    return is_array(value) and namespace(value) is not np and is_writable(namespace(value))


def _is_plain_tensor(value: Any) -> bool:
    return _is_tensor(value) and not is_trained(value) and not is_symbolic(value)


def _in_known_order(rows: Rows, segments: Sequence[Segment]) -> Rows:
    """Frames are matched with each other by name, even in an index that began with an array."""
    if isinstance(rows, Table):
        for segment in segments:
            if isinstance(segment.rows, Table) and set(segment.rows.names) == set(rows.names):
                return rows.aligned_with(segment.rows)
    return rows


def _trimmed(measure: Measure, rows: Rows) -> Rows:
    """Tables that differ only in the columns that they ignore can then be joined."""
    return measure.without_ignored(rows) if isinstance(measure, Gower) and isinstance(rows, Table) else rows
