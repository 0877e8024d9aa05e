"""The exact minimum spanning tree, by Borůvka's algorithm on lists of neighbours.

Each component takes its lightest known edge, once no unknown edge can be lighter. To tell when that is, every
row has a *floor* under the weights of its unknown edges. Only rows whose floor is too low are searched again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, to_numpy, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._run.arguments import Metric
from xpdist._run.results import Neighbours
from xpdist.cluster._searches import distinct, linked, nearest_lists, nearest_outside
from xpdist.cluster._space import Space

# Lists go this many neighbours beyond the core distance. Shorter ones leave more rows to be searched again.
_SPARE = 12


@picklable("cluster.SpanningTree")
class SpanningTree(NamedTuple):
    """The result of `spanning_tree`."""

    edges: Array
    """int64 ``(n - 1, 2)``: the two rows of each edge, the lower first."""
    weights: Array
    """``(n - 1,)``, ascending."""

    def linkage(self) -> HostArray:
        """The single-linkage hierarchy, as the NumPy matrix that `scipy.cluster.hierarchy` reads."""
        count, merges = self.weights.shape[0] + 1, []
        parents, sizes = list(range(2 * count - 1)), [1] * count

        def top(node: int) -> int:
            while parents[node] != node:
                parents[node] = parents[parents[node]]
                node = parents[node]
            return node

        for merged, ends in enumerate(to_numpy(self.edges).tolist(), count):
            a, b = sorted(map(top, ends))
            parents[a] = parents[b] = merged
            sizes.append(sizes[a] + sizes[b])
            merges.append((a, b))
        return np.column_stack([np.reshape(merges, (-1, 2)), to_numpy(self.weights), sizes[count:]]).astype(
            float
        )


class _Edges(NamedTuple):
    left: HostArray
    right: HostArray
    weights: HostArray

    @classmethod
    def listed(cls, rows: HostArray, found: Neighbours, cores: HostArray) -> _Edges:
        """The edges from `rows` to their neighbours, less padding and NaN."""
        is_edge = ~np.isnan(found.values)
        left, right = rows[np.nonzero(is_edge)[0]], found.indices[is_edge]
        return cls(left, right, np.maximum(found.values[is_edge], np.maximum(cores[left], cores[right])))

    @classmethod
    def joined(cls, parts: list[_Edges]) -> _Edges:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, places: HostArray) -> _Edges:
        return _Edges(*(field[places] for field in self))

    def lightest(self, roots: HostArray) -> tuple[HostArray, HostArray]:
        """For each root, the weight and place of its component's lightest edge; NaN if it has none.

        All components break ties by place, so the edges that they choose form no cycle.
        """
        least, places = np.full(len(roots), np.nan, self.weights.dtype), np.full(len(roots), len(self.left))
        sides = roots[self.left], roots[self.right]
        for side in sides:
            np.fmin.at(least, side, self.weights)
        for side in sides:
            ties = np.flatnonzero(self.weights == least[side])
            np.minimum.at(places, side[ties], ties)
        return least, places


@untraced
@hosted()
def spanning_tree(x: Any, *, min_samples: int = 1, metric: Metric = None, **params: Any) -> SpanningTree:
    """The exact minimum spanning tree of all pairs of rows.

    With `min_samples` above 1, a pair's weight is its *mutual reachability*: the greatest of its distance
    and the two rows' core distances. A row's core distance is that to its `min_samples`-th nearest row,
    counting itself as the first.

    Examples
    --------
    >>> tree = xd.cluster.spanning_tree([[0], [9], [1], [3]])
    >>> tree.edges.tolist(), tree.weights
    ([[0, 2], [2, 3], [1, 3]], array([1., 2., 6.]))
    """
    space = Space.read(x, metric, params)
    return SpanningTree(*map(space.placed, tree_of(space, min_samples)))


def tree_of(space: Space, min_samples: Any, *, merge_copies: bool = True) -> SpanningTree:
    """The tree in NumPy. Among equal weights, the edges between copies of a row come first."""
    min_samples = whole_number("min_samples", min_samples, 1, "a whole number of rows")
    if min_samples > max(len(space), 1):
        raise ValueError(f"min_samples={min_samples} is more than the {len(space)} rows of x; lower it")
    rows, copies = distinct(space, (space.own_distances() == 0) & merge_copies)
    lists = nearest_lists(rows, min_samples - 1 + _SPARE)
    if len(rows) < len(space) and (lists.values < 0).any():
        # With negative distances, a row's copies need not be its nearest rows.
        return tree_of(space, min_samples, merge_copies=False)
    reached = copies.counts[:, None] + np.cumsum(copies.counts[lists.indices], axis=1)
    cores = lists.values[np.arange(len(rows)), np.argmax(reached >= min_samples, axis=1)]
    cores = np.where(np.isnan(cores), np.inf, cores)
    cores[copies.counts >= min_samples] = -np.inf

    left, right, weights = _boruvka(rows, lists, cores)
    if len(weights) < len(rows) - 1:
        raise ValueError(
            f"x falls into {len(rows) - len(weights)} sets of rows with only NaN distances between them, so "
            "no tree spans it; fill the gaps with xd.impute, or drop rows that share no columns with the rest"
        )
    later = np.flatnonzero(copies.first[copies.inverse] != np.arange(len(space)))
    to_copies = _Edges(
        copies.first[copies.inverse[later]], later, np.maximum(cores[copies.inverse[later]], 0)
    )
    edges = _Edges.joined([to_copies, _Edges(copies.first[left], copies.first[right], weights)])
    edges = edges.at(np.argsort(edges.weights, kind="stable"))
    return SpanningTree(np.sort(np.column_stack(edges[:2]), axis=1), edges.weights)


def _boruvka(space: Space, lists: Neighbours, cores: HostArray) -> _Edges:
    """The edges of the tree, or of a forest if NaN distances leave no more."""
    each = roots = np.arange(len(space))
    known = _Edges.listed(each, lists, cores)
    # NaN ranks last, and so a floor is NaN if all of the row's edges are known.
    floors, tree, k = np.maximum(lists.values[:, -1], cores), [known.at(each[:0])], 1
    with space.progress(max(len(space) - 1, 0), "edges") as bar:
        while roots.any():
            least, places = known.lightest(roots)
            is_unsure = ~np.isnan(floors) & ~(floors >= least[roots])
            is_ready = ~np.isnan(least)
            is_ready[roots[is_unsure]] = False
            # The largest component is never searched for, as the others will find it.
            queries = each[is_unsure & (roots != np.bincount(roots).argmax())]
            if is_ready.any() and (k == 1 or not len(queries)):
                tree.append(known.at(np.unique(places[is_ready])))
                roots, k = linked(roots, *tree[-1][:2]), 1
                known = known.at(np.flatnonzero(roots[known.left] != roots[known.right]))
                bar.update(len(tree[-1].left))
            elif len(queries):
                parts, floors[queries] = [known], np.nan
                for some, found in nearest_outside(space, queries, each, roots, k=k):
                    parts.append(_Edges.listed(some, found, cores))
                    floors[some] = np.fmin(floors[some], np.maximum(found.values[:, -1], cores[some]))
                # A row stays unsure only if the rows that it found have greater core distances than it.
                known, k = _Edges.joined(parts), 4 * k
            else:
                break
    return _Edges.joined(tree)
