"""Unfinished sums, extremes and log-sum-exps, and how those of separate corpus rows are joined."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from xpdist._base.arrays import Array, Namespace, Precision, device_of, namespace, to_library

Op: TypeAlias = Literal["sum", "mean", "min", "max", "logsumexp", "softmax"]
Labels: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]


class Partial(NamedTuple):
    """Arrays (batches, n, columns) of floats, over each query's allowed pairs, whose scores are s.

    There is a column for each label of `by`, and otherwise one. With `values` v, `sums` has one for each of
    theirs. A field that is not listed here is None.

    =========  ====================  ===================  ===================
    op         sums                  weights              peaks
    =========  ====================  ===================  ===================
    sum        Σ s, or Σ s v
    mean       Σ s                   the number of pairs
    min, max                                              min s, max s
    logsumexp                        Σ exp(s - shift)     max s, or near that
    softmax    Σ exp(s - shift) v    Σ exp(s - shift)     max s, or near that
    =========  ====================  ===================  ===================

    The shift is the peak if that is finite, and otherwise 0. Over no pairs, sums and weights are 0, and the
    peak is -inf, or inf for min. A score of NaN makes the sums and weights NaN, and the peak of min and max.
    """

    sums: Array = None
    weights: Array = None
    peaks: Array = None

    def map(self, convert: Callable[[Array], Array]) -> Partial:
        return Partial(*(field if field is None else convert(field) for field in self))


FIELDS: dict[Op, tuple[str, ...]] = {
    "sum": ("sums",),
    "mean": ("sums", "weights"),
    "min": ("peaks",),
    "max": ("peaks",),
    "logsumexp": ("weights", "peaks"),
    "softmax": ("sums", "weights", "peaks"),
}


def no_peak(op: Op) -> float:
    return math.inf if op == "min" else -math.inf


def shift_of(peaks: Array) -> Array:
    xp = namespace(peaks)
    return xp.where(xp.isfinite(peaks), peaks, 0.0)


def extreme(xp: Namespace, op: str) -> Callable[[Array, Array], Array]:
    """The lesser of two for "min", or else the greater. NaN spreads, and the first gets a tie's gradient."""
    if xp is np:
        return np.minimum if op == "min" else np.maximum
    return lambda a, b: xp.where((b < a if op == "min" else b > a) | xp.isnan(b), b, a)


def joined(op: Op, first: Partial, second: Partial) -> Partial:
    """The result over the pairs of both."""
    peaks, both = None, [first, second]
    if first.peaks is not None:
        xp = namespace(first.peaks)
        peaks = extreme(xp, op)(first.peaks, second.peaks)
        if first.weights is not None:
            shift = shift_of(peaks)
            both = [Partial(*each[:2]).map(xp.exp(each.peaks - shift).__mul__) for each in both]
    sums, weights = (a if a is None else a + b for a, b in zip(both[0][:2], both[1][:2], strict=True))
    return Partial(sums, weights, peaks)


def finished(op: Op, result: Partial, dtype: Precision | None = None) -> Array:
    """The array (batches, n, columns) that the caller is given, rounded to any `dtype`."""
    sums, weights, peaks = result
    found = peaks if sums is None else sums
    xp = namespace(found)
    if weights is not None:
        # The stand-in for a weight of 0 keeps NaN out of the gradients.
        empty = weights == 0
        weights = xp.where(empty, 1.0, weights)
        found = xp.log(weights) + shift_of(peaks) if op == "logsumexp" else sums / weights
        found = xp.where(empty, -math.inf if op == "logsumexp" else math.nan, found)
    return found if dtype is None else xp.astype(found, getattr(xp, dtype), copy=False)


def columns_at(array: Array, places: Labels, empty: float) -> Array:
    """Some columns of `array`. The place after its last gives `empty`."""
    xp, device = namespace(array), device_of(array)
    if places.max(initial=-1) == array.shape[-1]:
        spare = xp.full((*array.shape[:-1], 1), empty, dtype=array.dtype, device=device)
        array = xp.concat([array, spare], axis=-1)
    return xp.take(array, to_library(places, xp, device), axis=-1)


def by_label(array: Array, labels: Labels, join: Callable[[Array, Array], Array], empty: float) -> Array:
    """A column for each label that is present, in ascending order, which joins its columns two by two."""
    order, given = np.argsort(labels, kind="stable"), labels
    labels = labels[order]
    if isinstance(join, np.ufunc):
        runs = array if np.array_equal(labels, given) else np.take(array, order, -1)
        return join.reduceat(runs, np.flatnonzero(np.diff(labels, prepend=-1)), -1)
    while True:
        first = np.flatnonzero((np.arange(len(labels)) - np.searchsorted(labels, labels)) % 2 == 0)
        has_second = np.append(labels, -1)[first + 1] == labels[first]
        second = np.where(has_second, np.append(order, 0)[first + 1], len(order))
        array = join(columns_at(array, order[first], empty), columns_at(array, second, empty))
        labels, order = labels[first], np.arange(len(first))
        if (labels[1:] != labels[:-1]).all():
            return array


class Labelled(NamedTuple):
    """A result that has columns for only some labels, so that its size follows the rows that it covers."""

    labels: Labels | None
    """They ascend. None if the call has no labels."""
    result: Partial

    def spread(self, op: Op, labels: Labels | None) -> Partial:
        """With a column for each of these `labels`, which include its own."""
        if labels is None or self.labels is None or len(labels) == len(self.labels):
            return self.result
        places = np.full(len(labels), len(self.labels))
        places[np.searchsorted(labels, self.labels)] = np.arange(len(self.labels))
        fields = zip(self.result, (0.0, 0.0, no_peak(op)), strict=True)
        return Partial(*(a if a is None else columns_at(a, places, empty) for a, empty in fields))


def all_joined(op: Op, parts: Iterable[Labelled]) -> Labelled:
    """Joins them in a balanced tree, so that rounding errors grow only with the logarithm of their number."""
    waiting: list[Labelled] = []

    def join_last() -> None:
        second, first = waiting.pop(), waiting.pop()
        labels = (
            None if first.labels is None or second.labels is None else np.union1d(first.labels, second.labels)
        )
        waiting.append(Labelled(labels, joined(op, first.spread(op, labels), second.spread(op, labels))))

    for count, part in enumerate(parts, 1):
        waiting.append(part)
        # As in counting in binary, a tree waits for each digit that is 1.
        while len(waiting) > count.bit_count():
            join_last()
    while len(waiting) > 1:
        join_last()
    return waiting[0]
