"""Between the user's ids, positions and labels, and the slots by which a search counts rows."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from xpdist._base.arrays import (
    Array,
    device_of,
    in_transform,
    is_array,
    is_transformed,
    namespace,
    readable_values,
    to_library,
    to_numpy,
)
from xpdist._base.hosting import NARROWS_RESULTS
from xpdist._index.arguments import id_array, id_list, read_labels
from xpdist._index.ledgers import objects
from xpdist._index.store import Groups, Store
from xpdist._inputs.columns import column_of, comparable, listed
from xpdist._inputs.labels import NO_CODE, HostArray
from xpdist._inputs.new_frames import Style
from xpdist._run.filters import Filters, check_mask
from xpdist._run.labels import label_pair
from xpdist._run.long_table import RowLabels
from xpdist._run.results import UNREADABLE, Matches, Neighbours

Found = TypeVar("Found", Neighbours, Matches)

# The code of a query's label that no row has. Unlike NO_CODE, it does not equal that of a row with no label.
UNKNOWN = NO_CODE - 1
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,19}")


def in_slots(store: Store, given: Filters, shape: tuple[int, ...]) -> Filters:
    """The filters of a search whose matrix over the live rows would have `shape`.

    `given` holds the user's arguments, with `only` in place of `rows`.
    """
    mask, exclude, groups, candidates, only = given
    rows = None if only is None else np.unique(store.slots_of(id_list(only, "only"), "only"))
    if store.groups is not None and groups is None and (exclude is None or isinstance(exclude, tuple)):
        raise TypeError(
            "this Index stores groups, so a search needs groups= or exclude= with the queries' labels, "
            "or groups=False to search all rows"
        )
    exclude = _sides(store, "exclude", exclude, shape)
    groups = None if groups is False else _sides(store, "groups", groups, shape)
    if groups is not None and store.groups is not None and not isinstance(given.groups, tuple):
        asked = np.unique(groups[0])
        if rows is None:
            rows = store.groups.codes.every(asked)
            rows = rows[~store.removed.has(rows)] if store.removed.count else rows
        else:
            rows = rows[np.isin(store.groups.codes.at(rows), asked)]
        groups = groups if len(asked) > 1 else None
    if candidates is not None and not _are_slots(store, candidates):
        candidates = _candidates(store, candidates)
    if store.removed.count:
        mask = None if mask is None else _for_each_slot(store, check_mask(mask, shape))
        if rows is None and candidates is None:
            first = store.segments[0].rows
            live = store.removed.mask(store.size, first.xp, first.device)
            mask = live if mask is None else to_library(mask, first.xp, first.device, first.xp.bool) & live
    return Filters(mask, exclude, groups, candidates, rows)


def _sides(store: Store, name: str, given: Any, shape: tuple[int, ...]) -> Any:
    """The labels of the queries and of each slot."""
    if given is None:
        return None
    if store.groups is not None and not isinstance(given, tuple):
        return _query_codes(store.groups, name, given, shape[-2]), store.groups.codes.array
    if not store.removed.count:
        return given
    queries, corpus = label_pair(name, given, (shape[-2], shape[-1]), one_operand=False)
    return queries, _for_each_slot(store, corpus) if store.live_count else np.full(store.size, None)


def _query_codes(groups: Groups, name: str, given: Any, count: int) -> HostArray:
    codes, labels = read_labels(given, name)
    if codes.ndim and codes.shape[-1] != count:
        raise ValueError(
            f"{name} must be one label for each of {count} queries, or one for all, not shape {codes.shape}"
        )
    known = np.concatenate([groups.labels.last(labels), [NO_CODE]])
    if len(unknown := labels[known[:-1] < 0]):
        _check_spellings(groups, name, unknown.tolist())
    known[known < 0] = UNKNOWN
    return known[codes] if codes.ndim else np.full(count, known[codes])


def _check_spellings(groups: Groups, name: str, unknown: list[Any]) -> None:
    """A label that no row has is no error, but 7 in place of a stored "7" would silently match nothing."""
    asked, stored = listed(name, unknown).content, groups.labels
    # Numbers and text may meet unless they are spelled alike. One label spares most calls a look at them all.
    held = column_of(name, stored.values[:1]).content
    is_apart = {asked, held} != {"numbers", "text"} and not comparable(asked, held)
    if is_apart and column_of(name, stored.array).content == held:
        raise TypeError(f"{name} holds {asked}, but the labels of this Index are {held}; convert it")
    respelt: dict[Any, Any] = {str(label): label for label in unknown if type(label) is int}
    respelt |= {int(label): label for label in unknown if type(label) is str and _WHOLE.fullmatch(label)}
    if respelt and (is_stored := groups.labels.last(objects(list(respelt))) >= 0).any():
        label, given = list(respelt.items())[is_stored.argmax()]
        raise TypeError(f"{name} holds {given!r}, but this Index has the label {label!r}; convert it")


def _are_slots(store: Store, ids: Any) -> bool:
    """Whether these ids need no looking up. Unknown ones do, so that they raise as in any other index."""
    if not (store.is_plain and store.size) or isinstance(ids, list | tuple):
        return False
    seen = readable_values(ids) if is_array(ids) else None
    return seen is None or not (seen.dtype.kind in "iu" and seen.size and seen.max() >= store.size)


def _candidates(store: Store, given: Any) -> HostArray:
    ids = id_array(given, "candidates", padded=True)
    present, slots = ids != (None if ids.dtype == object else -1), np.full(ids.shape, -1)
    slots[present] = store.slots_of(ids[present], "candidates")
    return slots


def _for_each_slot(store: Store, by_position: Array) -> Array:
    """The array with its last axis by slot. A removed row gets the value of some live row."""
    xp, count = namespace(by_position), by_position.shape[-1]
    if count == 1:
        places = np.zeros(store.size, np.int64)
    elif count:
        places = np.maximum(store.live().cumsum() - 1, 0)
    else:
        return np.zeros((*by_position.shape[:-1], store.size), bool)
    return xp.take(by_position, to_library(places, xp, device_of(by_position)), axis=by_position.ndim - 1)


def with_ids(store: Store, found: Found) -> Found:
    """The result of a search by slots, as the user sees it."""
    if store.is_plain:
        return found
    slots = positions = found.indices
    if store.removed.count:
        positions = _renumbered(store, slots, lambda some: some - store.removed.before(some))
    if not store.has_names:
        if store.next_id > 2**31 and NARROWS_RESULTS.get():
            raise ValueError(
                f"this Index has had the id {store.next_id - 1}, which the 32-bit indices of its library "
                "cannot hold; in JAX, enable jax_enable_x64"
            )
        return found._labelled(
            store.live_count, _renumbered(store, slots, store.ids.at), None, positions, slots
        )
    if is_transformed(slots):
        return found._labelled(store.live_count, positions, UNREADABLE, positions, slots)
    on_host = to_numpy(slots)
    names, present = np.full(on_host.shape, None), on_host >= 0
    names[present] = store.ids.at(on_host[present])
    return found._labelled(store.live_count, positions, names, positions, slots)


def with_labels(store: Store, found: Found, queries: Any) -> Found:
    """The result with what `to_frame` calls its queries: a frame's index, or ids if they are the corpus."""
    library, labels, _ = Style.of(queries)
    if queries is None and not store.is_plain:
        labels = store.ids.at(store.live_slots())
    return found._about(RowLabels(library or store.frames, labels))


def _renumbered(store: Store, slots: Array, numbers: Callable[[HostArray], HostArray]) -> Array:
    """The `numbers` of `slots`, in their library. Padding stays -1."""
    xp, device = namespace(slots), device_of(slots)
    if not store.size:
        return slots
    if in_transform() or device is None:
        # Slots that are being traced cannot be read, so they pick from a table of all the numbers.
        return to_library(np.append(numbers(np.arange(store.size)), -1), xp, device)[slots]
    on_host = to_numpy(slots)
    return to_library(np.where(on_host < 0, -1, numbers(on_host)), xp, device, slots.dtype)
