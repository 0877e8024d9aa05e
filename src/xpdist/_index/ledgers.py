"""Columns of ids and labels, which grow at their end and can say where a value is.

A ledger never changes. A longer one shares the memory and the lookups of the one that it was made from, so
appending takes no time in proportion to its length. Lookups are built when they are first needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from xpdist._base.forking import ProcessLock
from xpdist._inputs.labels import NO_CODE, HostArray

# Up to this many of the newest numbers are scanned, which is quicker than sorting them in at each append.
MOST_UNSORTED = 2**13
# Up to this many numbers are looked for one at a time, which is quicker than sorting the newest.
FEW_WANTED = 32
# Names enter a dictionary this many at a time, as no other thread can run until such a step is over.
LEARNT_AT_ONCE = 2**13


@dataclass(frozen=True)
class PackedText:
    """Strings in two arrays, which may be memory maps. Only those that are asked for are decoded."""

    utf8: HostArray
    """uint8: all of the strings, end to end. Lone surrogates are passed through."""
    offsets: HostArray
    """int64: string i is ``utf8[offsets[i]:offsets[i + 1]]``."""

    @classmethod
    def of(cls, strings: Iterable[str]) -> PackedText:
        encoded = [each.encode("utf-8", "surrogatepass") for each in strings]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, places: HostArray | slice) -> HostArray:
        """The strings at 1-D `places`, as an array of objects."""
        text, starts, stops = self.utf8.data, self.offsets[:-1][places], self.offsets[1:][places]
        each = zip(starts.tolist(), stops.tolist(), strict=True)
        return objects([str(text[start:stop], "utf-8", "surrogatepass") for start, stop in each])


def objects(values: list[Any]) -> HostArray:
    return np.fromiter(values, object, len(values))


class _Sorted(NamedTuple):
    """The first numbers of a ledger in ascending order, and where each of them is."""

    numbers: HostArray
    places: HostArray | None
    """None if they were in order already."""


@dataclass
class _Shared:
    """What a ledger has in common with those that were made from it by appending."""

    length: int
    """That of the longest of them, which alone may write on in `room`."""
    room: HostArray | None = None
    ascending: _Sorted | None = None
    latest: dict[Any, int] = field(default_factory=dict)
    """The last place of each of the first `known` names."""
    known: int = 0
    learning: ProcessLock = field(default_factory=ProcessLock)


class Ledger:
    def __init__(self, values: Any, shared: _Shared | None = None) -> None:
        self.values, self._shared = values, shared or _Shared(len(values))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def array(self) -> HostArray:
        """All of the values. It must not be written to."""
        return self.values[:]

    def at(self, places: HostArray) -> HostArray:
        """The values at 1-D `places`."""
        return self.values[places]

    def last(self, wanted: HostArray) -> HostArray:
        """The last place of each of the 1-D `wanted`, or `NO_CODE`."""
        raise NotImplementedError

    def taken(self, places: HostArray) -> Self:
        """A new ledger of the values at `places`."""
        return type(self)(self.at(places))

    def appended(self, more: HostArray) -> Self:
        stop = (start := len(self.values)) + len(more)
        shared = self._shared if self._shared.length == start else _Shared(start)
        shared.length, room = stop, shared.room
        if room is None or len(room) < stop:
            room = np.empty(stop + stop // 4 + 64, more.dtype)
            room[:start] = self.array
            shared.room = room
        room[start:stop] = more
        return type(self)(room[:stop], shared)


class Numbers(Ledger):
    """Integers from 0 up. `values` is an int64 array, or ``range(n)``, which takes no memory."""

    @property
    def array(self) -> HostArray:
        return np.arange(len(self)) if type(self.values) is range else self.values

    def at(self, places: HostArray) -> HostArray:
        return places if type(self.values) is range else self.values[places]

    def counted_on(self, start: int, count: int) -> Numbers:
        """With `count` numbers from `start` appended."""
        if type(self.values) is range and start == len(self):
            return Numbers(range(start + count))
        return self.appended(np.arange(start, start + count))

    def last(self, wanted: HostArray) -> HostArray:
        if type(self.values) is range:
            # A negative number is beyond the end when it is read as unsigned.
            return np.where(wanted.view(np.uint64) < len(self.values), wanted, NO_CODE)
        head = self._head()
        tail = self.values[len(head.numbers) :]
        if len(wanted) <= FEW_WANTED:
            return np.array([_last_of_one(head, tail, number) for number in wanted.tolist()], np.int64)
        newer = _last(_sorted(tail), wanted)
        return np.where(newer < 0, _last(head, wanted), newer + len(head.numbers))

    def every(self, wanted: HostArray) -> HostArray:
        """The ascending places of all that equal one of the distinct `wanted`."""
        numbers, places = self._head()
        starts, stops = numbers.searchsorted(wanted), numbers.searchsorted(wanted, "right")
        counts = stops - starts
        found = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
        found = found if places is None else places[found]
        tail = self.values[len(numbers) :]
        newer = (tail == wanted if len(wanted) == 1 else np.isin(tail, wanted)).nonzero()[0]
        return np.concatenate([found if len(wanted) == 1 else np.sort(found), newer + len(numbers)])

    def _head(self) -> _Sorted:
        """All but the newest few numbers, sorted."""
        head, count = self._shared.ascending, len(self)
        if head is not None and len(head.numbers) > count:
            # A longer ledger has sorted its numbers since this one was made.
            if head.places is None:
                return _Sorted(head.numbers[:count], None)
            return _Sorted(head.numbers[own := head.places < count], head.places[own])
        if head is None or count - len(head.numbers) > MOST_UNSORTED:
            head = self._shared.ascending = _sorted(self.array, head)
        return head


def _sorted(numbers: HostArray, head: _Sorted | None = None) -> _Sorted:
    """Equal numbers stay in their order. If `head` has the first of them sorted, the rest are merged in."""
    if (numbers[1:] >= numbers[:-1]).all():
        return _Sorted(numbers, None)
    places = np.arange(len(numbers))
    if head is not None and head.places is not None:
        places[: len(head.places)] = head.places
        numbers = np.concatenate([head.numbers, numbers[len(head.places) :]])
    order = numbers.argsort(kind="stable")
    return _Sorted(numbers[order], places[order])


def _last(among: _Sorted, wanted: HostArray) -> HostArray:
    if not len(among.numbers):
        return np.full(len(wanted), NO_CODE)
    found = among.numbers.searchsorted(wanted, "right") - 1
    return np.where(
        among.numbers[found] == wanted, found if among.places is None else among.places[found], -1
    )


def _last_of_one(head: _Sorted, tail: HostArray, number: int) -> int:
    if len(tail) and len(equal := (tail == number).nonzero()[0]):
        return len(head.numbers) + equal.item(-1)
    place = int(head.numbers.searchsorted(number, "right")) - 1
    if place < 0 or head.numbers.item(place) != number:
        return NO_CODE
    return place if head.places is None else head.places.item(place)


class Names(Ledger):
    """Strings, or any other hashable labels. `values` is an array of objects, or a `PackedText`."""

    def last(self, wanted: HostArray) -> HostArray:
        shared, count, names = self._shared, len(self), wanted.tolist()
        if shared.known < count:
            shared.learning.run(self._learn)
        places = list(map(shared.latest.get, names, itertools.repeat(NO_CODE)))
        if max(places, default=NO_CODE) >= count:
            # A longer ledger has taken in some of these names since this one was made.
            asked = set(names)
            own = {name: place for place, name in enumerate(self.array.tolist()) if name in asked}
            places = list(map(own.get, names, itertools.repeat(NO_CODE)))
        return np.array(places, np.int64)

    def _learn(self) -> None:
        shared = self._shared
        while (known := shared.known) < len(self):
            names = self.values[known : known + LEARNT_AT_ONCE].tolist()
            shared.latest.update(zip(names, itertools.count(known)))
            shared.known = known + len(names)
