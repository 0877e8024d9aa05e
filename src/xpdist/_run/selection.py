"""The rows that a call takes, in the order in which it takes them. They are gathered a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpdist._base.arrays import Array, Namespace, device_of, namespace, to_library
from xpdist._base.spans import broadcast_window
from xpdist._engines.pairs import Filter
from xpdist._engines.reductions.threshold import Inside
from xpdist._engines.reductions.top_k import Nearest


class Selection(NamedTuple):
    """Row numbers (..., count), with the call's leading axes or ones. None stands for all rows in order.

    The driver's blocks, its result and the groups and candidates of its filter count rows by their places
    here. The rest of the filter still counts them as the user does.
    """

    queries: Array = None
    corpus: Array = None
    """The rows of each segment come before those of the next. A group's rows are in ascending order."""
    counts: tuple[int, ...] = ()
    """How many of `corpus` belong to each segment."""

    def map(self, convert: Callable[[Array], Array]) -> Selection:
        corpus = None if self.corpus is None else convert(self.corpus)
        if self.queries is self.corpus or self.queries is None:
            return Selection(None if self.queries is None else corpus, corpus, self.counts)
        return Selection(convert(self.queries), corpus, self.counts)

    def copies_mask(self, allow: Filter) -> bool:
        """Whether `window` makes an array with a value for each pair."""
        is_full = allow.mask is not None and min(allow.mask.shape[-2:]) > 1
        moved = allow.diagonal is not None and allow.labels is not None and self.queries is not self.corpus
        return moved or (is_full and not (self.queries is self.corpus is None))

    def window(self, allow: Filter, queries: slice, rows: slice) -> Filter:
        """As `Filter.window`, for a selection with one batch."""
        some = allow.window(queries, rows)
        if self.queries is self.corpus is None:
            return some
        given = self.corpus if self.queries is None else self.queries
        xp, device = namespace(given), device_of(given)
        left, right = (
            xp.arange(span.start, span.stop, dtype=xp.int64, device=device) if own is None else own[0, span]
            for own, span in ((self.queries, queries), (self.corpus, rows))
        )
        mask, labels = allow.mask, allow.labels
        if mask is not None:
            mask = (
                broadcast_window(mask, slice(None), queries) if self.queries is None else taken(mask, left, 1)
            )
            mask = taken(mask, right, 2)
        labels = labels and (taken(labels[0], left, 1), taken(labels[1], right, 1))
        if allow.diagonal is None or self.queries is self.corpus:
            return some._replace(mask=mask, labels=labels)
        # The two sides are in different orders, so a row no longer meets itself on a diagonal.
        if labels is None:
            return some._replace(mask=mask, labels=(left[None, :], right[None, :]), diagonal=None)
        others = left[None, :, None] != right
        return some._replace(mask=others if mask is None else mask & others, labels=labels, diagonal=None)

    def unsorted(self, xp: Namespace, array: Array) -> Array:
        """An array (batches, n, ...) with its queries in the user's order. The selection has 2-D arrays."""
        if self.queries is None:
            return array
        places = xp.argsort(self.queries, axis=-1)
        if places.shape[0] == 1:
            return xp.take(array, places[0, :], axis=1)
        places = xp.reshape(places, (*places.shape, *(1,) * (array.ndim - 2)))
        return xp.take_along_axis(array, xp.broadcast_to(places, array.shape), axis=1)

    def nearest(self, xp: Namespace, found: Nearest) -> Nearest:
        """The result with the user's row numbers, and in the user's order. The selection has 2-D arrays."""
        if self.corpus is not None:
            batches, n, k = found.indices.shape
            places = xp.reshape(xp.clip(found.indices, 0, None), (batches, n * k))
            numbers = xp.broadcast_to(self.corpus, (batches, self.corpus.shape[1]))
            indices = xp.reshape(xp.take_along_axis(numbers, places, axis=1), (batches, n, k))
            found = found._replace(indices=xp.where(found.indices < 0, -1, indices))
        return Nearest(*(self.unsorted(xp, array) for array in found.arrays()))

    def inside(self, xp: Namespace, found: Inside) -> Inside:
        """As `nearest`."""
        if self.corpus is not None:
            found = found._replace(indices=xp.take(self.corpus[0, :], found.indices))
        return found if self.queries is None else found.of_queries(xp.argsort(self.queries[0, :]))


EVERY_ROW = Selection()


def taken(array: Array, numbers: Array, axis: int) -> Array:
    """Some places along an axis of an array of any library, unless that axis has length 1 and broadcasts."""
    if array.shape[axis] == 1 and array.ndim == 3:
        return array
    xp = namespace(array)
    return xp.take(array, to_library(numbers, xp, device_of(array)), axis=axis)
