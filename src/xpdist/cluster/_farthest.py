"""Farthest-point sampling, which chemists call MaxMin."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.matrices import cdist, paired
from xpdist._api.search import knn
from xpdist._base.arrays import Array, is_array, to_numpy, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import flag, whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._inputs.plain import plain_array
from xpdist._run.arguments import Metric
from xpdist._statistics.data import coded, read_labels
from xpdist.cluster._space import Space

# Picks are made among the farthest share of the rows, then among that share of those, and so on down to so
# few rows that their matrix is cheap. Groups of up to `_SMALL` rows on average advance together instead.
_SHARE, _FEW, _SMALL = 1 / 4, 256, 512


@picklable("cluster.Picks")
class Picks(NamedTuple):
    """The result of `farthest_points`."""

    indices: Array
    """Row numbers, in the order in which they were picked."""
    distances: Array
    """From each pick to the nearest earlier one. Those of `start` are infinite."""


@untraced
@hosted()
def farthest_points(
    x: Any,
    k: int,
    metric: Metric = None,
    *,
    start: Any = 0,
    groups: Any = None,
    pad: bool = False,
    **params: Any,
) -> Picks:
    """`k` rows that are spread out: each is the farthest from those before it, with ties to the lower index.

    No row is picked twice. A distance of NaN counts as infinite.

    Parameters
    ----------
    metric, **params
        As in `cdist`.
    start
        The number of the first row, or of several that are already picked. They count towards `k`.
    groups
        A label for each row. Each group then gets `k` picks of its own, and the results are ``(groups, k)``,
        in the order of the labels. A group that has no row in `start` begins with its first.
    pad
        Where there are fewer than `k` rows, fill with index -1 and NaN instead of raising.

    Examples
    --------
    >>> xd.cluster.farthest_points([[0], [1], [4], [10]], 3)
    Picks(indices=array([0, 3, 2]), distances=array([inf, 10.,  4.]))
    """
    space, k = Space.read(x, metric, params), whole_number("k", k, 1, "a whole number")
    start, codes = _read_start(start, len(space)), np.zeros(len(space), np.int64)
    if groups is not None:
        codes = coded(read_labels(groups, "groups", None, len(space)))[0]
    members = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    labels, firsts, sizes = np.unique(codes[members], return_index=True, return_counts=True)
    if not flag("pad", pad) and k > sizes.min(initial=k):
        whose = "x" if groups is None else "the smallest group"
        raise ValueError(f"k={k} is more than the {sizes.min()} rows of {whose}; lower k, or pass pad=True")

    # The rows of `start` come first in their groups' lists, in the order given.
    start = start[np.argsort(codes[start], kind="stable")][np.count_nonzero(codes[start] < 0) :]
    owners = np.searchsorted(labels, codes[start])
    given = np.bincount(owners, minlength=len(labels))
    if given.max(initial=0) > k:
        raise ValueError(
            f"k={k} is less than the {given.max()} rows of start, which count towards it; raise k"
        )
    indices = np.full((len(labels), k), -1)
    indices[:, 0] = members[firsts]
    indices[owners, np.arange(len(start)) - np.searchsorted(owners, owners)] = start
    distances = np.where(indices < 0, np.nan, np.inf).astype(space.window(slice(0, 1)).own_distances().dtype)

    with space.progress(int(np.minimum(sizes, k).sum()), "picks") as bar:
        if len(labels) > 1 and len(members) <= _SMALL * len(labels):
            _pick_together(space, members, firsts, sizes, Picks(indices, distances), bar)
        else:
            for group, numbers in enumerate(np.split(members, firsts[1:]) if len(labels) else []):
                rows = space if groups is None else space.take(numbers)
                known = np.searchsorted(numbers, indices[group, : max(given[group], 1)])
                gaps = _narrowed(rows, np.full(len(rows), np.inf, distances.dtype), known)
                bar.update(len(known))
                new, values = _pick(rows, gaps, min(k, len(rows)) - len(known), (-math.inf, 0), bar)
                places = group, slice(len(known), len(known) + len(new))
                indices[places], distances[places] = numbers[new], values
    return Picks(*(space.placed(each[0] if groups is None else each) for each in (indices, distances)))


def _read_start(start: Any, n: int) -> HostArray:
    if not n:
        raise ValueError("x has no rows to pick from")
    numbers = np.atleast_1d(to_numpy(plain_array(start, "start")) if is_array(start) else start)
    is_integers = numbers.ndim == 1 and len(numbers) and numbers.dtype.kind in "iu"
    if not (is_integers and numbers.min() >= 0 and numbers.max() < n and len(set(numbers)) == len(numbers)):
        raise ValueError(f"start must be one or more distinct row numbers from 0 to {n - 1}, not {numbers}")
    return numbers.astype(np.int64)


def _narrowed(rows: Space, gaps: HostArray, picks: HostArray) -> HostArray:
    """Each row's gap, the distance to its nearest pick, after more picks. That of a pick is -inf."""
    gaps = np.fmin(gaps, rows.run(knn, rows.take(picks), k=1).values[:, 0])
    gaps[picks] = -np.inf
    return gaps


def _pick(
    rows: Space, gaps: HostArray, count: int, rival: tuple[float, int], bar: Any
) -> tuple[list[int], list[float]]:
    """Up to `count` picks and their gaps, for as long as they beat the best row outside of `rows`.

    `rival` is that row's gap, and minus the number of these rows that come before it, so that it settles
    ties. Gaps only shrink, so rows with small ones need not see the picks until those are as small.
    """
    picks: list[int] = []
    values: list[float] = []
    matrix = rows.run(cdist, rows) if len(rows) <= _FEW else None
    while len(picks) < count and (gaps[best := int(gaps.argmax())], -best) > rival:
        if matrix is not None:
            picks.append(best)
            values.append(gaps[best])
            gaps = np.fmin(gaps, matrix[best])
            gaps[best] = -np.inf
            bar.update()
            continue
        size = max(int(len(rows) * _SHARE), _FEW)
        edge = np.partition(gaps, -size - 1)[-size - 1]
        inside, tied = gaps > edge, np.flatnonzero(gaps == edge)
        inside[tied[: (room := size - np.count_nonzero(inside))]] = True
        numbers = np.flatnonzero(inside)
        gap, place = max(rival, (edge, -tied[room]))
        inner = gap, -int(np.searchsorted(numbers, -place))
        new, found = _pick(rows.take(numbers), gaps[numbers], count - len(picks), inner, bar)
        picks, values = picks + numbers[new].tolist(), values + found
        if len(picks) == count or (gap, place) == rival:
            break
        gaps = _narrowed(rows, gaps, numbers[new])
    return picks, values


def _pick_together(
    space: Space, members: HostArray, firsts: HostArray, sizes: HostArray, picks: Picks, bar: Any
) -> None:
    """Fills the empty places of `picks`, with one step for all groups at a time."""
    gaps = np.full(len(space), np.inf, picks.distances.dtype)
    for step in range(min(picks.indices.shape[1], sizes.max())):
        own = gaps[members]
        widest = np.maximum.reduceat(own, firsts)
        tied = np.flatnonzero(own == np.repeat(widest, sizes))
        is_open = (picks.indices[:, step] < 0) & (step < sizes)
        picks.indices[is_open, step] = members[tied[np.searchsorted(tied, firsts[is_open])]]
        picks.distances[is_open, step] = widest[is_open]
        latest = picks.indices[:, step]
        pairs = space.placed(members), space.placed(np.repeat(latest, sizes))
        gaps[members] = np.fmin(own, space.run(paired, space, pairs=pairs))
        gaps[latest[latest >= 0]] = -np.inf
        bar.update(np.count_nonzero(latest >= 0))
