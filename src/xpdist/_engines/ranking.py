"""The order of search results, in any array library: by value, NaN last, then by index."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    detached,
    device_of,
    in_transform,
    is_cheap_to_read,
    is_cuda,
    is_host,
    to_numpy,
    tracks_gradient,
)

# Below this distance, equal similarities may hide a true difference, so those rows stay nearest first.
# Above it they differ by less than a search may be off by, and go by index.
TOLD_APART = 1 / 64


def best_first(xp: Namespace, values: Array, indices: Array) -> Array:
    """The order along the last axis. Equal values keep their places, and index -1 goes after NaN."""
    if xp is np:
        return np.lexsort((indices < 0, values), axis=-1)
    undefined = xp.isnan(values)
    # Libraries disagree on where NaN sorts, and on whether -0.0 comes before 0.0.
    order = xp.argsort(xp.where(undefined, math.inf, values + 0.0), axis=-1, stable=True)
    tier = xp.astype(undefined, xp.int8) + xp.astype(indices < 0, xp.int8)
    by_tier = xp.argsort(xp.take_along_axis(tier, order, axis=-1), axis=-1, stable=True)
    return xp.take_along_axis(order, by_tier, axis=-1)


def reordered(xp: Namespace, order: Array, *arrays: Array) -> tuple[Array, ...]:
    return tuple(xp.take_along_axis(array, order, axis=-1) for array in arrays)


def most_similar_first(
    xp: Namespace, distances: Array, values: Array, indices: Array, queries: Array | None = None
) -> tuple[Array, ...]:
    """Lists that are in the order of `distances` in that of their similarities, which round separately.

    With `queries`, they are one run of hits, whose order of queries stays. The arrays may be overwritten.
    """
    if values.shape[-1] < 2:
        return values, indices
    # A GPU is worth a wait here, as sorting takes a hundred launches and is rarely needed.
    readable = is_cheap_to_read(values) or (is_cuda(xp, device_of(values)) and not in_transform())
    if queries is None and not readable:
        return _by_similarity(xp, distances, values, indices, queries)
    plain, earlier, later = detached(values), (..., slice(None, -1)), (..., slice(1, None))
    unsure = plain[later] >= plain[earlier]
    unsure = unsure if queries is None else unsure & (queries[later] == queries[earlier])
    if not xp.any(unsure):
        return values, indices
    near = xp.clip(distances, None, TOLD_APART)
    tied = (near[later] == near[earlier]) & (indices[later] < indices[earlier])
    misplaced = unsure & (tied | (plain[later] > plain[earlier]))
    if not xp.any(misplaced):
        return values, indices
    if not is_host(xp, device_of(values)) or tracks_gradient(values):
        return _by_similarity(xp, distances, values, indices, queries)
    # Few lists have such a place, and only those are sorted.
    misplaced, views = to_numpy(misplaced), [to_numpy(field) for field in (distances, values, indices)]
    if queries is None:
        wrong, owned = misplaced.any(axis=-1), None
    else:
        owned = to_numpy(queries)
        wrong = np.isin(owned, owned[1:][misplaced])
        owned = owned[wrong]
    views[1][wrong], views[2][wrong] = _by_similarity(
        np, views[0][wrong], views[1][wrong], views[2][wrong], owned
    )
    return values, indices


def _by_similarity(
    xp: Namespace, distances: Array, values: Array, indices: Array, queries: Array | None
) -> tuple[Array, ...]:
    keys, near = -detached(values), xp.clip(distances, None, TOLD_APART)
    order = xp.argsort(indices, axis=-1)
    for key in (near, keys):
        order = reordered(xp, best_first(xp, *reordered(xp, order, key, indices)), order)[0]
    if queries is not None:
        order = xp.take(order, xp.argsort(xp.take(queries, order), stable=True))
    return reordered(xp, order, values, indices)


def merge_nearest(xp: Namespace, k: int, *lists: Sequence[Array]) -> tuple[Array, ...]:
    """The k best of several (values, indices, ...) lists, which are given from lower indices to higher."""
    joined = [xp.concat(parts, axis=-1) for parts in zip(*lists, strict=True)]
    order = best_first(xp, joined[0], joined[1])
    return reordered(xp, order[..., : min(k, order.shape[-1])], *joined)


class Hits(NamedTuple):
    """Pairs found by a bounded search, as flat arrays."""

    queries: Array
    indices: Array
    values: Array


def owners(xp: Namespace, offsets: Array, count: int) -> Array:
    """For each of `count` hits, the query that it belongs to."""
    places = xp.arange(count, dtype=xp.int64, device=device_of(offsets))
    return xp.astype(xp.searchsorted(offsets, places, side="right"), xp.int64, copy=False) - 1


def offsets_of(xp: Namespace, queries: Array, n: int) -> Array:
    """The inverse of `owners`, for hits that are in the order of their queries."""
    starts = xp.arange(n + 1, dtype=xp.int64, device=device_of(queries))
    return xp.astype(xp.searchsorted(queries, starts), xp.int64, copy=False)


def by_query_then_value(xp: Namespace, queries: Array, values: Array) -> Array:
    """The order of hits. Equal values of one query keep their places."""
    if xp is not np:
        order = xp.argsort(values + 0.0, stable=True)
        return xp.take(order, xp.argsort(xp.take(queries, order), stable=True))
    bits = len(values).bit_length()
    if bits < 10 or int(np.ptp(queries)).bit_length() + 2 * bits > 63:
        return np.lexsort((values, queries))
    # The same, through the two sorts that NumPy does with SIMD.
    by_value = np.argsort(values)
    ascending = values[by_value]
    keys = (queries[by_value] - queries.min()).astype(np.int64, copy=False) << bits
    keys[1:] += np.cumsum((ascending[1:] != ascending[:-1]) & ~np.isnan(ascending[:-1]))
    return np.sort(keys << bits | by_value) & ((1 << bits) - 1)


def shifted(xp: Namespace, indices: Array, first: int) -> Array:
    """Indices within a block as indices in the corpus. -1 stays."""
    return xp.where(indices < 0, indices, indices + first) if first else indices


def merge_matches(xp: Namespace, parts: Sequence[Sequence[Array]]) -> tuple[Array, ...]:
    """One (values, indices, offsets, ...) from those of the same queries, from lower indices to higher."""
    if len(parts) == 1:
        return tuple(parts[0])
    queries = xp.concat([owners(xp, part[2], part[0].shape[0]) for part in parts])
    values, indices, offsets, *others = zip(*parts, strict=True)
    fields = [xp.concat(field) for field in (values, indices, *others)]
    fields = list(reordered(xp, by_query_then_value(xp, queries, fields[0]), *fields))
    return fields[0], fields[1], sum(offsets[1:], offsets[0]), *fields[2:]


def stack_matches(xp: Namespace, parts: Sequence[Sequence[Array]]) -> tuple[Array, Array, Array]:
    """One (values, indices, offsets) from those of consecutive blocks of queries."""
    values, indices, offsets = zip(*parts, strict=True)
    if len(parts) == 1:
        return values[0], indices[0], offsets[0]
    before = itertools.accumulate(earlier.shape[0] for earlier in values)
    ends = [offsets[0], *(later[1:] + count for later, count in zip(offsets[1:], before, strict=False))]
    return xp.concat(values), xp.concat(indices), xp.concat(ends)
