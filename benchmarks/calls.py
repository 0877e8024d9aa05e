"""Work for the public calls that are neither a plain matrix nor a plain search."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks import truth
from benchmarks.bench import Bench
from benchmarks.case import Accuracy, Contender
from benchmarks.works import Matrix, Nearest, Pairs
from xpdist._base.arrays import to_numpy


def exactly(found: Any, true: np.ndarray) -> Accuracy:
    right = np.array_equal(to_numpy(found), true)
    return Accuracy(float(not right), right)


class Similarities(Matrix):
    """Judged as the distances that they stand for."""

    def as_distances(self, values: Any) -> Any:
        return -values if self.metric == "dot" else 1 - values

    def ours(self, bench: Bench) -> Contender:
        x, y = self.placed(bench, self.x), self.placed(bench, self.y)
        return Contender(functools.partial(xd.similarity, x, y, **self.keywords), self.as_distances)


class Condensed(Pairs):
    def ours(self, bench: Bench) -> Contender:
        return Contender(functools.partial(xd.pdist, self.placed(bench, self.x), **self.keywords))

    def check(self, result: Any) -> Accuracy:
        n = len(self.x)
        rows, j = np.nonzero(self.sample[:, None] < np.arange(n))
        i = self.sample[rows]
        values = to_numpy(result)[n * i - (i + 1) * (i + 2) // 2 + j]
        return Accuracy(*self.value_error(values, self.truth[rows, j]))


class Paired(Pairs):
    def pair_count(self) -> int:
        return len(self.x)

    def ours(self, bench: Bench) -> Contender:
        x, y = self.placed(bench, self.x), self.placed(bench, self.y)
        return Contender(functools.partial(xd.paired, x, y, **self.keywords))

    def check(self, result: Any) -> Accuracy:
        true = truth.distances(self.x[self.sample], self.y[self.sample], self.metric, self.params).diagonal()
        return Accuracy(*self.value_error(to_numpy(result)[self.sample], true))


class ToSquare(Pairs):
    """`squareform` of the distances among `x`."""

    def pair_count(self) -> int:
        return 0

    def given(self) -> list[Any]:
        return [self.forms[0]]

    @functools.cached_property
    def forms(self) -> tuple[np.ndarray, np.ndarray]:
        """What is given, and what must come back."""
        square = xd.cdist(self.x)
        return square[~np.tri(len(square), dtype=bool)], square

    def ours(self, bench: Bench) -> Contender:
        return Contender(functools.partial(xd.squareform, self.placed(bench, self.forms[0])))

    def check(self, result: Any) -> Accuracy:
        return exactly(result, self.forms[1])


class ToCondensed(ToSquare):
    @functools.cached_property
    def forms(self) -> tuple[np.ndarray, np.ndarray]:
        return ToSquare(self.x, None).forms[::-1]


class Packing(Pairs):
    def pair_count(self) -> int:
        return 0

    def ours(self, bench: Bench) -> Contender:
        return Contender(
            functools.partial(xd.pack_bits, self.placed(bench, self.x)), lambda bits: bits.packed
        )

    def check(self, result: Any) -> Accuracy:
        return exactly(result, np.packbits(self.x != 0, axis=1))


class MostSimilar(Nearest):
    def ours(self, bench: Bench) -> Contender:
        call = self.searching(bench, "knn", k=self.k, similarity=True).call
        return Contender(call, lambda found: (Similarities.as_distances(self, found[0]), found[1]))


class Masked(Nearest):
    """Two rows of the corpus in three may be returned."""

    @functools.cached_property
    def mask(self) -> np.ndarray:
        return np.random.default_rng(5).random(len(self.corpus)) < 2 / 3

    def allowed(self, queries: np.ndarray) -> np.ndarray:
        return self.mask[None]

    def ours(self, bench: Bench) -> Contender:
        return self.searching(bench, "knn", k=self.k, mask=self.placed(bench, self.mask))

    @functools.cached_property
    def eligible(self) -> np.ndarray:
        return np.where(self.allowed(self.sample), self.truth, np.nan)


class Excluding(Masked):
    """Rows are in seven classes, and none may be returned for a query of its own class."""

    @functools.cached_property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(self.x)) % 7, np.arange(len(self.corpus)) % 7

    def allowed(self, queries: np.ndarray) -> np.ndarray:
        return self.labels[0][queries, None] != self.labels[1]

    def ours(self, bench: Bench) -> Contender:
        labels = tuple(self.placed(bench, own) for own in self.labels)
        return self.searching(bench, "knn", k=self.k, exclude=labels)


@dataclass(kw_only=True)
class Growing(Nearest):
    """An index is built from the first of several parts of the corpus, and searched after each is added."""

    parts: int

    def rounds(self) -> int:
        return self.parts

    def ours(self, bench: Bench) -> Contender:
        x, first, *others = (
            self.placed(bench, rows) for rows in (self.x, *np.array_split(self.y, self.parts))
        )

        def grow() -> xd.Neighbours:
            index = xd.Index(first, **self.keywords)
            found = index.knn(x, k=min(self.k, len(index)))
            for rows in others:
                index.add(rows)
                found = index.knn(x, k=min(self.k, len(index)))
            return found

        return Contender(grow)


@dataclass(kw_only=True)
class Grouped(Pairs):
    """One matrix for each of many groups of rows, no two of them alike in size. The last is judged."""

    groups: int

    @functools.cached_property
    def parts(self) -> list[tuple[np.ndarray, ...]]:
        rng = np.random.default_rng(7)
        cuts = (np.sort(rng.permutation(len(rows) - 1)[: self.groups - 1] + 1) for rows in (self.x, self.y))
        return list(zip(*map(np.split, (self.x, self.y), cuts), strict=False))

    def rounds(self) -> int:
        return self.groups

    def pair_count(self) -> int:
        return sum(len(x) * len(y) for x, y in self.parts)

    def looping(self, matrix: Any, place: Any = np.asarray) -> Contender:
        parts = [(place(x), place(y)) for x, y in self.parts]
        return Contender(lambda: tuple(matrix(x, y) for x, y in parts))

    def ours(self, bench: Bench) -> Contender:
        return self.looping(functools.partial(xd.cdist, **self.keywords), bench.place)

    def check(self, result: Any) -> Accuracy:
        return Matrix(*self.parts[-1], self.metric).check(result[-1])


class Batched:
    """Rows have a leading axis, and the last batch is judged."""

    def check(self, result: Any) -> Accuracy:
        last = dataclasses.replace(self, x=self.x[-1], y=None if self.y is None else self.y[-1])
        found = [part[-1] for part in result] if isinstance(result, tuple) else result[-1]
        return super(Batched, last).check(found)


class BatchedMatrix(Batched, Matrix):
    pass


class BatchedNearest(Batched, Nearest):
    def __post_init__(self) -> None:
        self.k = min(self.k, self.corpus.shape[-2] - (self.y is None))
