"""Sphere exclusion: each row in turn becomes a leader, unless an earlier leader is within the bound."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from xpdist._api.search import within
from xpdist._base.arrays import Array, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options
from xpdist._base.pickling import picklable
from xpdist._base.spans import length, spans
from xpdist._inputs.labels import HostArray
from xpdist._run.arguments import Metric
from xpdist.cluster._searches import Bound, distinct, list_edges, nearest_lists, read_bounded
from xpdist.cluster._space import Space

# Butina lists this many neighbours of each row. Rows that have more are searched again among themselves.
_LISTED = 8
# One search has at most so many pairs, as each may be a hit, which takes about this much memory in all.
_MOST_PAIRS, _BYTES_A_HIT = 2**22, 64


@picklable("cluster.Leaders")
class Leaders(NamedTuple):
    """The result of `leaders`."""

    indices: Array
    """The picked rows, in ascending order."""


@picklable("cluster.ButinaClusters")
class ButinaClusters(NamedTuple):
    """The result of `butina`."""

    labels: Array
    """Each row's cluster. Clusters are numbered in the order in which they were formed."""
    indices: Array
    """Each cluster's central row."""


@untraced
@hosted()
def leaders(
    x: Any,
    *,
    radius: float | None = None,
    min_similarity: float | None = None,
    metric: Metric = None,
    **params: Any,
) -> Leaders:
    """Picks each row in turn unless an earlier pick is within the bound, as RDKit's `LeaderPicker` does.

    No two picks are within the bound of each other, and every other row is within it of a pick. The bound is
    `radius` or `min_similarity`, as in `within`.

    Examples
    --------
    >>> xd.cluster.leaders([[0], [1], [2], [3], [9]], radius=1)
    Leaders(indices=array([0, 2, 4]))
    """
    space, bound = read_bounded(x, radius, min_similarity, metric, params)
    each = np.arange(len(space))
    return Leaders(space.placed(each[_first_leaders(space, each, bound) == each]))


@untraced
@hosted()
def butina(
    x: Any,
    *,
    radius: float | None = None,
    min_similarity: float | None = None,
    metric: Metric = None,
    **params: Any,
) -> ButinaClusters:
    """Taylor-Butina clusters, as RDKit's `Butina.ClusterData` gives them without reordering.

    Rows are ranked by how many others are within the bound, most first and then by higher index. Each row in
    turn that has no cluster yet becomes a centre, and takes all such rows within the bound. The bound is
    `radius` or `min_similarity`, as in `within`.

    Examples
    --------
    >>> xd.cluster.butina([[0], [1], [2], [3], [9]], radius=1)
    ButinaClusters(labels=array([1, 0, 0, 0, 2]), indices=array([2, 0, 4]))
    """
    space, bound = read_bounded(x, radius, min_similarity, metric, params)
    rows, copies = distinct(space, bound.holds_for_copies(space))
    each, last_copy = np.arange(len(rows)), copies.first.copy()
    np.maximum.at(last_copy, copies.inverse, np.arange(len(space)))

    lists = nearest_lists(rows, _LISTED, **bound._asdict()).indices
    is_crowded = lists[:, -1] >= 0
    left, right = list_edges(np.where(is_crowded[:, None], -1, lists))
    # A crowded row learns of its other neighbours from their lists, which are complete.
    ends = np.r_[left, right[is_crowded[right]]], np.r_[right, left[is_crowded[right]]]
    counts = copies.counts + np.bincount(ends[0], copies.counts[ends[1]], len(rows)).astype(float)
    counts[is_crowded] += _neighbour_weights(rows.take(each[is_crowded]), bound, copies.counts[is_crowded])

    # From here on rows are numbered by rank. Those after the last crowded one need no further search.
    order = np.lexsort((last_copy, counts))[::-1]
    ranks, searched = np.argsort(order), np.flatnonzero(is_crowded[order]).max(initial=-1) + 1
    leader = np.r_[_first_leaders(rows, order[:searched], bound), each[searched:]]
    by_rank = np.argsort(ranks[right])
    _follow(leader, ranks[right[by_rank]], ranks[left[by_rank]])
    labels = (np.cumsum(leader == each) - 1)[leader][ranks]
    return ButinaClusters(
        space.placed(labels[copies.inverse]), space.placed(last_copy[order[leader == each]])
    )


def _first_leaders(space: Space, order: HostArray, bound: Bound) -> HostArray:
    """For each place in `order`, that of the first leader within the bound, or its own if it is a leader."""
    leader, pending, pairs = np.arange(len(order)), np.arange(len(order)), _pairs_a_search(space)
    with space.progress(len(order), "rows") as bar:
        while len(pending):
            block, pending = np.split(pending, [math.isqrt(pairs)])
            left, right = _hits(space.take(order[block]), None, bound)
            _follow(leader, block[left], block[right])
            new = block[leader[block] == block]
            centres = space.take(order[new])
            for span in spans(len(pending), pairs // len(new)):
                left, right = _hits(space.take(order[pending[span]]), centres, bound)
                np.minimum.at(leader, pending[span][left], new[right])
            is_left = leader[pending] == pending
            bar.update(len(block) + np.count_nonzero(~is_left))
            pending = pending[is_left]
    return leader


def _follow(leader: HostArray, left: HostArray, right: HostArray) -> None:
    """Each row of `left` in turn, if it still leads, claims its later rows in `right`. `left` ascends."""
    left, right = left[left < right], right[left < right]
    starts = np.flatnonzero(np.diff(left, prepend=-1, append=-1)).tolist()
    for row, (start, stop) in zip(left[starts[:-1]].tolist(), itertools.pairwise(starts), strict=True):
        if leader[row] == row:
            np.minimum.at(leader, right[start:stop], row)


def _neighbour_weights(space: Space, bound: Bound, weights: HostArray) -> HostArray:
    """For each row, the sum of the weights of the others within the bound. Each pair is compared once."""
    totals, bands = np.zeros(len(space)), spans(len(space), math.isqrt(_pairs_a_search(space)))
    with space.progress(math.comb(len(space), 2), "pairs") as bar:
        for a, b in itertools.combinations_with_replacement(bands, 2):
            left, right = _hits(space.window(a), None if a == b else space.window(b), bound)
            totals[a] += np.bincount(left, weights[b][right], length(a))
            if a != b:
                totals[b] += np.bincount(right, weights[a][left], length(b))
            bar.update(math.comb(length(a), 2) if a == b else length(a) * length(b))
    return totals


def _pairs_a_search(space: Space) -> int:
    limit = current_options(space.options).max_memory
    return _MOST_PAIRS if limit is None else max(limit // _BYTES_A_HIT, 1)


def _hits(queries: Space, corpus: Space | None, bound: Bound) -> tuple[HostArray, HostArray]:
    """The query, ascending, and the corpus row of each pair within the bound."""
    right, left = queries.run(within, corpus, **bound._asdict()).edges()
    return left, right
