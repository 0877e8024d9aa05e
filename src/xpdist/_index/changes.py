"""What `add` and `remove` do to a store's ids and groups, and how removed rows give their memory back."""

from __future__ import annotations

import itertools
from typing import Any

from xpdist._base.arrays import to_library
from xpdist._index.arguments import GREATEST_ID, new_ids, read_labels
from xpdist._index.growing import compacted
from xpdist._index.ledgers import Names, Numbers, objects
from xpdist._index.store import NO_SLOTS, Groups, Removed, Store
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._run.segments import Segment, by_segment

# Removed rows are dropped once they are this share of the rows in memory. A search then reads at most a
# fifteenth more than the live rows, and a removal costs the copying of fifteen rows on average.
MOST_REMOVED = 1 / 16
# Dropping rows rewrites the ids of mapped rows too, so each of those counts as this share of a row.
FIXED_WEIGHT = 1 / 16


def with_new_ids(store: Store, count: int, ids: Any, groups: Any, replace: bool) -> Store:
    """The store with the user's ids and groups for `count` more rows. Its segments still lack those rows."""
    known, next_id, removed = store.ids, store.next_id, store.removed
    if ids is None:
        _check_default_ids(store, count, replace)
        assert isinstance(known, Numbers)
        known, next_id = known.counted_on(next_id, count), next_id + count
    elif len(ids := new_ids(ids, count)):
        are_names = ids.dtype == object
        if not next_id:
            known = Names(objects([])) if are_names else Numbers(NO_SLOTS)
        elif are_names != store.has_names:
            given, held = ("strings", "integers") if are_names else ("integers", "strings")
            raise TypeError(f"ids are {given}, but those of this Index are {held}; convert them")
        elif len(present := (slots := store.find(ids))[slots >= 0]):
            if not replace:
                raise ValueError(
                    f"ids holds {ids.item((slots >= 0).argmax())!r}, which is already in this Index; "
                    "pass replace=True to replace its row"
                )
            removed = removed.plus(present)
        known = known.appended(ids)
        next_id = next_id + count if are_names else max(next_id, ids.item(ids.argmax()) + 1)
    if groups is not None or store.groups is not None:
        groups = _with_labels(store, count, groups)
    return Store(store.segments, store.fixed, known, next_id, removed, groups, store.frames)


def _check_default_ids(store: Store, count: int, replace: bool) -> None:
    if replace:
        raise TypeError("replace=True needs ids=, which say what rows to replace")
    if store.has_names:
        raise TypeError("this Index has strings as ids, so add() needs ids=, with one for each row")
    if store.next_id + count > GREATEST_ID:
        raise ValueError(f"no default ids are left after id {store.next_id - 1}; pass ids=")


def _with_labels(store: Store, count: int, given: Any) -> Groups:
    if given is None:
        raise TypeError(
            "this Index stores groups, so add() needs groups=, with a label for each row or for all"
        )
    if store.groups is None and store.next_id:
        raise TypeError("groups were given, but this Index stores none; pass groups= where it is built")
    codes, labels = read_labels(given, "groups")
    if codes.shape != (count,):
        if codes.ndim:
            raise ValueError(
                f"groups must be one label for each of {count} rows, or one for all, not shape {codes.shape}"
            )
        codes = codes.repeat(count)
    return (store.groups or Groups(Numbers(NO_SLOTS), Names(objects([])))).appended(codes, labels)


def purged_if_due(store: Store) -> Store:
    """The store, without its removed rows if they have become too many."""
    if not (count := store.removed.count):
        return store
    fixed = store.fixed and sum(segment.rows.count for segment in store.segments[: store.fixed])
    count -= int(store.removed.before(fixed)) if fixed else 0
    is_due = count > MOST_REMOVED * (store.size - fixed + FIXED_WEIGHT * fixed)
    return purged(store, store.fixed) if is_due else store


def purged(store: Store, fixed: int = 0) -> Store:
    """The store without its removed rows, except those of the first `fixed` segments."""
    if not store.removed.count:
        return store
    boundary, kept = sum(segment.rows.count for segment in store.segments[:fixed]), store.live()
    kept[:boundary] = True
    slots, segments = kept.nonzero()[0], store.segments[:fixed]
    for segment, own in itertools.islice(by_segment(store.segments, slots), fixed, None):
        if len(own) < segment.rows.count:
            segment = Segment(taken(segment.rows, own), keep=segment.keep)
        # The first segment stays even if it is empty, as queries are matched with it.
        if len(own) or not segments:
            segments = compacted([*segments, segment], store.fixed)
    removed = Removed(store.removed.slots[: store.removed.before(boundary)].copy())
    groups = store.groups and store.groups.taken(slots)
    return Store(segments, fixed, store.ids.taken(slots), store.next_id, removed, groups, store.frames)


def taken(rows: Rows, numbers: HostArray) -> Rows:
    """A copy of some rows that does not keep the others alive."""
    some = rows.take(to_library(numbers, rows.xp, rows.device))
    # A table gathers its columns only when they are asked for.
    return some.joined() if isinstance(some, Table) else some
