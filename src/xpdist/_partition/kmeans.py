"""Lloyd's k-means, whose rounds are searches for each row's nearest centroid."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, detached, device_of, is_host, namespace, to_library, to_numpy
from xpdist._base.spans import concatenated, spans, stable_order
from xpdist._base.sparse_view import csr
from xpdist._inputs.labels import HostArray
from xpdist._llvm.parallel import parallel_map
from xpdist._partition.sampling import drawn
from xpdist._run.driver import Driver
from xpdist._run.search import Search, search_request

# Sums are taken over this many rows at a time, and then over those sums, which keeps rounding errors small.
RUN = 16
# A mean whose features are within this many typical distances of 0 is accurate with no origin taken off.
FAR = 16
# So many values are gathered at a time. A CPU then finds them in its cache, and a GPU has few launches.
HOST_GATHERED, GPU_GATHERED = 2**17, 2**24


class Clusters(NamedTuple):
    labels: HostArray
    """Each row's nearest centroid, or -1 if none is at a finite distance."""
    centroids: Array
    """In the library of the rows, and in their working dtype. For cosine they have length 1."""
    loss: float
    """The sum of the squared Euclidean distances, or of the cosine distances, to those centroids."""


def kmeans(rows: Array, k: int, *, rounds: int, cosine: bool = False, **options: Any) -> Clusters:
    """Lloyd's rounds from `k` rows that are drawn at random. `rows` is an array (n, d), and 1 <= k <= n."""
    return lloyd(rows, rows_at(rows, drawn(rows.shape[0], k)), rounds=rounds, cosine=cosine, **options)


def lloyd(
    rows: Array,
    start: Array,
    *,
    rounds: int,
    cosine: bool = False,
    on_round: Callable[[], Any] = lambda: None,
    **options: Any,
) -> Clusters:
    """Moves the centroids from `start` until the loss stops falling, or at most `rounds` times.

    `rows` may also be a CSR matrix. The centroids are always dense.
    """
    rows, xp, metric = detached(rows), namespace(start), "cosine" if cosine else "euclidean"

    def assigned(centroids: Array) -> tuple[Clusters, HostArray]:
        distances, labels = _nearest(rows, centroids, metric, options)
        is_finite = np.isfinite(distances)
        losses = np.where(is_finite, distances, 0).astype(np.float64) ** (1 if cosine else 2)
        return Clusters(np.where(is_finite, labels, -1), centroids, float(losses.sum())), losses

    def inverse_lengths(some: Array) -> HostArray:
        zero = xp.zeros_like(start[:1, :])
        lengths = _nearest(some, zero, "euclidean", options)[0].astype(float)
        # Float32 cannot hold the length of every float32 row.
        if ((lengths > 0) & ~((lengths > 2.0**-100) & (lengths < 2.0**100))).any():
            lengths = _nearest(some, zero, "euclidean", options | {"dtype": "float64"})[0]
        return np.divide(
            1, lengths, out=np.zeros_like(lengths), where=lengths >= np.finfo(lengths.dtype).tiny
        )

    def scaled(centroids: Array) -> Array:
        if not cosine:
            return centroids
        factors = to_library(inverse_lengths(centroids)[:, None], xp, device_of(start))
        return xp.astype(xp.astype(centroids, xp.float64) * factors, real)

    call = Driver.start(_NEAREST, rows, rows[:1, :], metric, options)[0].call
    # Other libraries have threads of their own, or state that belongs to the calling thread.
    real, threads = getattr(xp, call.dtype), call.options.cores if xp is np else 1
    weights = inverse_lengths(rows) if cosine else None
    found, losses = assigned(scaled(xp.astype(detached(start), real)))
    for _ in range(rounds):
        before = found
        found, losses = assigned(scaled(_moved(rows, before, losses, weights, threads)))
        on_round()
        if before.loss <= found.loss < math.inf and np.array_equal(before.labels < 0, found.labels < 0):
            return min(found, before, key=lambda each: each.loss)
    return found


_NEAREST = search_request("kmeans", False)


def _nearest(rows: Array, centroids: Array, metric: str, options: dict[str, Any]) -> list[HostArray]:
    found = Search(*Driver.start(_NEAREST, rows, centroids, metric, options)).nearest(1, False)
    return [to_numpy(field)[:, 0] for field in found]


def _moved(
    rows: Array, before: Clusters, losses: HostArray, weights: HostArray | None, threads: int
) -> Array:
    """The mean of each cluster. An empty one moves to one of the rows that add most to the loss."""
    k, real = before.centroids.shape[0], before.centroids.dtype
    members = stable_order(before.labels)[np.count_nonzero(before.labels < 0) :]
    counts = np.bincount(before.labels + 1, minlength=k + 1)[1:]
    if len(empty := np.flatnonzero(counts == 0)):
        # A row of zeros has no direction, so it would attract no row under cosine.
        is_useless = (before.labels < 0) | (weights is not None and weights == 0)
        worst = np.argsort(np.where(is_useless, 1, -losses), kind="stable")[: len(empty)]
        members = np.insert(members, counts.cumsum()[empty], worst)
        counts[empty] = 1
    shares, firsts = np.repeat(1 / counts, counts), counts.cumsum() - counts
    if weights is not None:
        # Only the direction of a mean counts, so each cluster's weights may be scaled into range.
        own = weights[members]
        shares *= own / np.maximum.reduceat(own, firsts).clip(np.finfo(float).tiny).repeat(counts)
    if hasattr(rows, "indptr"):
        # SciPy adds up a whole cluster in one run, which only float64 does accurately.
        means = csr((shares, members, np.append(firsts, len(members))), shape=(k, rows.shape[0]))
        return (means @ rows).toarray().astype(real, copy=False)
    # Clusters that lie far from 0 for their size are measured from one of their rows, which rounds less.
    xp, origins = namespace(rows), None
    if weights is None and not xp.all(xp.abs(before.centroids) < FAR * math.sqrt(np.median(losses))):
        origins = xp.astype(rows_at(rows, members[firsts]), real)
    sums, counts = _sums_of_runs(rows, members, shares, counts, real, threads, origins)
    while (count := sums.shape[0]) > k:
        sums, counts = _sums_of_runs(sums, np.arange(count), np.ones(count), counts, real, threads)
    return sums if origins is None else origins + sums


def _sums_of_runs(
    rows: Array,
    members: HostArray,
    shares: HostArray,
    counts: HostArray,
    real: Any,
    threads: int,
    origins: Array = None,
) -> tuple[Array, HostArray]:
    """The weighted sums of each cluster's `members`, less its origin, in runs of `RUN`; and how many runs."""
    xp, device, runs = namespace(rows), device_of(rows), -(-counts // RUN)
    starts, stops = counts.cumsum() - counts, np.repeat(counts.cumsum(), runs)[:, None]
    firsts = np.repeat(starts - RUN * (runs.cumsum() - runs), runs) + RUN * np.arange(runs.sum())
    places = firsts[:, None] + np.arange(RUN)
    # A short run repeats its last row, with a weight of 0.
    held = np.minimum(places, stops - 1)
    numbers = to_library(members[held].reshape(-1), xp, device)
    owners = to_library(np.arange(len(runs)).repeat(runs), xp, device)
    weights = to_library((shares[held] * (places < stops))[:, None, :], xp, device, real)

    def summed(span: slice) -> Array:
        some = xp.astype(xp.take(rows, numbers[RUN * span.start : RUN * span.stop], axis=0), real, copy=False)
        some = xp.reshape(some, (-1, RUN, rows.shape[1]))
        if origins is not None:
            some -= xp.take(origins, owners[span], axis=0)[:, None, :]
        # Other libraries may multiply matrices in a lower precision, as under TF32 or autocast.
        own = weights[span, ...]
        return (own @ some)[:, 0, :] if xp is np else xp.sum(own.mT * some, axis=1)

    most = HOST_GATHERED if is_host(xp, device) else GPU_GATHERED
    parts = spans(len(firsts), most // max(RUN * rows.shape[1], 1))
    return concatenated(xp, parallel_map(summed, parts, threads)), runs


def rows_at(rows: Array, numbers: HostArray) -> Array:
    xp = namespace(rows)
    return xp.take(rows, to_library(numbers, xp, device_of(rows)), axis=0)
