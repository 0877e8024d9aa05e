"""All that an index holds, as named arrays. `add` and `remove` replace it whole, and never change it.

Each row has a *slot*: its number among the rows of all segments, removed or not. Slots follow the order of
arrival. A row's *position* is its number among the live rows alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Device, Namespace, in_inference_mode, in_transform, to_library
from xpdist._index.ledgers import Ledger, Names, Numbers, PackedText
from xpdist._inputs.labels import NO_CODE, HostArray
from xpdist._run.segments import Segment

# Up to this many of the latest removals are kept apart, so that one more need not copy all the others.
MOST_RECENT = 2**9

NO_SLOTS, _NO_LABEL = np.empty(0, np.int64), np.array([NO_CODE])


class Removed:
    """The slots of the removed rows that the segments still hold, in two ascending int64 arrays."""

    def __init__(self, older: HostArray = NO_SLOTS, recent: HostArray = NO_SLOTS) -> None:
        self._older, self._recent, self.count = older, recent, len(older) + len(recent)
        self._mask: tuple[Hashable, Array] = None, None

    @cached_property
    def slots(self) -> HostArray:
        """All of them, ascending."""
        return _merged(self._older, self._recent)

    def plus(self, slots: HostArray) -> Removed:
        """With further distinct slots, in any order."""
        recent = _merged(self._recent, slots)
        return (
            Removed(_merged(self._older, recent))
            if len(recent) > MOST_RECENT
            else Removed(self._older, recent)
        )

    def before(self, slots: HostArray | int) -> HostArray:
        """How many removed rows come before each of `slots`."""
        return self._older.searchsorted(slots) + self._recent.searchsorted(slots)

    def has(self, slots: HostArray) -> HostArray:
        found = np.zeros(slots.shape, bool)
        for part in self._older, self._recent:
            if len(part):
                found |= part.take(part.searchsorted(slots), mode="clip") == slots
        return found

    def live(self, size: int) -> HostArray:
        """A boolean for each of `size` slots, true unless its row has been removed."""
        flags = np.ones(size, bool)
        flags[self._older] = flags[self._recent] = False
        return flags

    def mask(self, size: int, xp: Namespace, device: Device) -> Array:
        """`live` in a library. The last one is kept, so that a search need not send it to a GPU."""
        key, (kept_for, mask) = (size, xp, str(device), in_inference_mode()), self._mask
        if key != kept_for:
            mask = to_library(self.live(size), xp, device)
            if not in_transform():
                self._mask = key, mask
        return mask


def _merged(first: HostArray, second: HostArray) -> HostArray:
    both = np.concatenate([first, second])
    both.sort(kind="stable")
    return both


class Groups(NamedTuple):
    """The group of each row, such as its tenant."""

    codes: Numbers
    """For each slot, the place of its label in `labels`, or -1 if it has none."""
    labels: Names
    """Distinct Python values, none of them missing."""

    def appended(self, codes: HostArray, labels: HostArray) -> Groups:
        """With further rows, whose `codes` count their own distinct `labels`."""
        known, places = self.labels, self.labels.last(labels)
        if len(unseen := (places < 0).nonzero()[0]):
            places[unseen] = np.arange(len(known), len(known) + len(unseen))
            known = known.appended(labels[unseen])
        return Groups(self.codes.appended(np.concatenate([places, _NO_LABEL])[codes]), known)

    def taken(self, slots: HostArray) -> Groups:
        """Those of some rows alone, without the labels that none of them has."""
        codes = self.codes.at(slots)
        used = np.bincount(codes + 1, minlength=len(self.labels) + 1)[1:] > 0
        renumbered = np.append(used.cumsum() - 1, NO_CODE)[codes]
        return Groups(Numbers(renumbered), Names(self.labels.at(used.nonzero()[0])))


class Store(NamedTuple):
    """Its arrays hold no addresses, and any of them may be a read-only memory map. Make one with `of`."""

    segments: list[Segment]
    """At least one. The rows of each are in their own library, on their own device."""
    fixed: int
    """How many of the first segments are mapped or borrowed. Those are never joined, copied or written to."""
    ids: Ledger
    """For each slot, on the host: `Numbers`, or `Names` that are strings. No live row shares its id with a
    later slot."""
    next_id: int
    """The next default id, which is above every integer id that the index has had. With string ids it
    counts the rows that have arrived. So it is 0 only if the index has never had a row."""
    removed: Removed
    groups: Groups | None
    frames: str | None = None
    """The library of the data frames that it was given, if any: "pandas", "polars" or "pyarrow"."""

    @classmethod
    def of(
        cls,
        segments: Sequence[Segment],
        *,
        fixed: int = 0,
        ids: HostArray | PackedText | range | None = None,
        next_id: int | None = None,
        removed: HostArray = NO_SLOTS,
        codes: HostArray | None = None,
        labels: HostArray | PackedText | None = None,
        frames: str | None = None,
    ) -> Store:
        """A store of arrays that are taken on trust, and neither read nor copied.

        `ids` are int64, strings (as objects, or packed), or by default the slots. `next_id` is by default
        the number of slots. `removed` holds ascending int64 slots. With stored groups, `codes` is int64, and
        `labels` is an array of objects, or packed strings.
        """
        size = sum(segment.rows.count for segment in segments)
        ids = range(size) if ids is None else ids
        are_names = isinstance(ids, PackedText) or (isinstance(ids, np.ndarray) and ids.dtype == object)
        return cls(
            list(segments),
            fixed,
            Names(ids) if are_names else Numbers(ids),
            size if next_id is None else next_id,
            Removed(removed),
            None if codes is None else Groups(Numbers(codes), Names(labels)),
            frames,
        )

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.ids)

    @property
    def live_count(self) -> int:
        return len(self.ids) - self.removed.count

    def live(self) -> HostArray:
        """A boolean for each slot, true unless its row has been removed."""
        return self.removed.live(self.size)

    @property
    def has_names(self) -> bool:
        """Whether its ids are strings."""
        return type(self.ids) is Names

    @property
    def is_plain(self) -> bool:
        """Whether every row's id and position are simply its slot."""
        return type(self.ids.values) is range and not self.removed.count

    def live_slots(self) -> HostArray:
        return self.live().nonzero()[0]

    def find(self, ids: HostArray) -> HostArray:
        """The slot of the live row with each of the 1-D `ids`, or -1."""
        if (ids.dtype == object) != self.has_names:
            return np.full(len(ids), NO_CODE)
        slots = self.ids.last(ids)
        if self.removed.count and len(slots) and slots.item(slots.argmax()) >= 0:
            slots[self.removed.has(slots)] = NO_CODE
        return slots

    def slots_of(self, ids: HostArray, name: str) -> HostArray:
        """As `find`, but it raises for an id that no live row has. `name` is the argument."""
        slots = self.find(ids)
        if len(slots) and slots.item(first := slots.argmin()) < 0:
            kind = "strings" if self.has_names else "integers"
            hint = "" if (ids.dtype == object) == self.has_names else f", whose ids are {kind}"
            raise KeyError(
                f"{name} holds {ids.item(first)!r}, which is not in this Index{hint}; "
                "`id in index` tells which are"
            )
        return slots
