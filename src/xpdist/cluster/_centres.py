"""What k-means and k-medoids share: their arguments, weighted samples, and greedy k-means++."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpdist._api.matrices import cdist
from xpdist._api.search import knn
from xpdist._base.options import whole_number
from xpdist._inputs.labels import HostArray
from xpdist.cluster._space import Space

# Seeds are chosen within a sample of this many rows. It is drawn afresh once it has given a quarter of its
# rows, or has lost three quarters of its cost, as it then no longer stands for the rows that are left.
_POOL = 1024


def read_count(k: Any, space: Space) -> int:
    if (count := whole_number("k", k, 1, "a whole number")) > len(space):
        raise ValueError(f"k={count} is more than the {len(space)} rows of x; lower k")
    return count


def read_seed(seed: Any) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, 0, "a whole number"))


def addable(values: HostArray, space: Space) -> HostArray:
    """Distances that can be added up as costs. Rounding may take those of a custom measure just below 0."""
    low, high = values.min(initial=0), values.max(initial=0)
    if space.measure.info.name == "dot" or not (high < math.inf and low >= -1e-5 * max(high, 1)):
        found = "negative" if high < math.inf else f"{high}"
        raise ValueError(
            f"some distances between rows of x are {found} under {space.measure.info.name!r}, so their sum "
            "means nothing; drop such rows, fill their gaps with xd.impute, or use another metric"
        )
    return values


def drawn(rng: np.random.Generator, mass: HostArray, count: int) -> HostArray:
    """Row numbers in proportion to `mass`: one from each of `count` equal parts of its total."""
    totals = mass.cumsum()
    places = (np.arange(1, count + 1) - rng.random(count)) / count
    return np.searchsorted(totals, places * totals[-1])


def weighted_sample(rng: np.random.Generator, mass: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """At most `count` rows, drawn by `mass`, and how many rows each of them stands for."""
    if np.count_nonzero(mass) <= count:
        return np.flatnonzero(mass), np.ones(np.count_nonzero(mass))
    numbers, times = np.unique(drawn(rng, mass, count), return_counts=True)
    return numbers, times * (mass.sum() / count / mass[numbers])


def seeds(space: Space, k: int, rng: np.random.Generator, power: int) -> HostArray:
    """`k` distinct rows. Each is the best of a few that are drawn by their cost, a `power` of the distance.

    All rows are searched once for each batch of seeds, rather than once for each row that is tried.
    """

    def as_costs(distances: HostArray) -> HostArray:
        return np.maximum(addable(distances, space), 0, dtype=np.float64) ** power

    picks, seen, costs = [int(rng.integers(len(space)))], 0, np.full(len(space), math.inf)
    with space.progress(k, "seeds") as bar:
        while len(picks) < k:
            new, seen = np.array(picks[seen:]), len(picks)
            nearest = addable(space.run(knn, space.take(new), k=1).values[:, 0], space)
            if seen == 1 and (top := float(nearest.max())) > 0 and power * abs(math.log10(top)) > 290:
                raise ValueError(
                    f"rows of x are up to {top:g} apart, so float64 cannot hold the loss; rescale them"
                )
            costs = np.minimum(costs, as_costs(nearest))
            costs[new] = 0
            if not costs.any():
                raise ValueError(
                    f"k={k} is more than the {seen} distinct rows of x, from which all others are at "
                    f"distance 0 under {space.measure.info.name!r}; lower k"
                )
            pool, weights = weighted_sample(rng, costs, min(_POOL, 64 * k))
            pooled, left = space.take(pool), costs[pool] * weights
            matrix, spent = pooled.run(cdist, pooled), left.sum() / 4
            np.fill_diagonal(matrix, 0)
            while len(picks) < min(k, seen + _POOL // 4) and left.sum() > spent:
                tried = drawn(rng, left, 2 + int(math.log(k)))
                after = np.minimum(as_costs(matrix[tried]) * weights, left)
                best = after.sum(axis=1).argmin()
                picks.append(int(pool[tried[best]]))
                left = after[best]
            bar.update(len(picks) - bar.n)
    return np.array(picks)
