"""The order of search results, in any array library: by value, NaN last, then by index."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    detached,
    device_of,
    from_host,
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


def first_k(xp: Namespace, values: Array, indices: Array, k: int) -> Array:
    """The first `k` of `best_first`. On the host, long lists are partitioned first and not sorted whole."""
    if not 0 < 4 * k < values.shape[-1] or not is_host(xp, device_of(values)) or in_transform():
        return best_first(xp, values, indices)[..., : min(k, values.shape[-1])]
    values, indices = to_numpy(values), to_numpy(indices)
    # NumPy partitions with SIMD only where there is no NaN.
    keys = np.fmin(values, np.inf)
    kept = keys <= np.partition(keys, k - 1, axis=-1)[..., k - 1 : k]
    # A list with a tie for its last place keeps too many, and is sorted whole.
    tied = np.count_nonzero(kept, axis=-1) > k
    kept[tied] = np.arange(values.shape[-1]) < k
    nearest = np.flatnonzero(kept).reshape(*values.shape[:-1], k) % values.shape[-1]
    (order,) = reordered(np, best_first(np, *reordered(np, nearest, values, indices)), nearest)
    order[tied] = best_first(np, values[tied], indices[tied])[..., :k]
    return from_host(order, xp)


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
