"""The kinds of work that most cases are, each with its check against float64 on a sample of rows."""

from __future__ import annotations

import functools
import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks import truth
from benchmarks.bench import Bench
from benchmarks.case import Accuracy, Contender, Demand, Work
from xpdist._base.arrays import dtype_name, to_numpy

# What the accuracy page promises: for unbounded values, bounded values, and near ties (relative, absolute).
TOLERANCES = {"float32": (1e-4, 1e-5, 1e-5, 1e-9), "float64": (1e-10, 1e-12, 1e-12, 1e-15)}
SAMPLE_ROWS = 100
# The sample is thinned to keep its pairs times features under this, for each core.
SAMPLE_WORK = 6e8


@dataclass
class Pairs(Work):
    """Work on the pairs of host rows `x` and `y`. If `y` is None, on those of `x`."""

    x: Any
    y: Any
    metric: Any = "euclidean"
    _: KW_ONLY
    params: dict[str, Any] = field(default_factory=dict)
    """The measure's."""
    options: dict[str, Any] = field(default_factory=dict)
    """Those of `xd.config`."""
    tensors: bool = False
    """Whether xpdist is given torch tensors on the CPU too."""

    def placed(self, bench: Bench, rows: Any) -> Any:
        return bench.tensor(rows) if self.tensors and rows is not None else bench.place(rows)

    @property
    def corpus(self) -> Any:
        return self.x if self.y is None else self.y

    @property
    def keywords(self) -> dict[str, Any]:
        return {"metric": self.metric, **self.params, **self.options}

    @property
    def order(self) -> float:
        """The p of a Minkowski distance."""
        return self.params.get("p") or {"manhattan": 1, "euclidean": 2, "chebyshev": np.inf}[self.metric]

    @functools.cached_property
    def measure(self) -> xd.Measure:
        return xd.measure(self.metric, **self.params) if isinstance(self.metric, str) else self.metric

    def learnt_from(self) -> Any:
        return self.corpus

    def pair_count(self) -> int:
        """Each pair of rows among themselves counts once."""
        return math.prod(self.x.shape[:-1]) * self.corpus.shape[-2] // (1 if self.y is not None else 2)

    def given(self) -> list[Any]:
        return [self.x] if self.y is None else [self.x, self.y]

    def demand(self, result: Any) -> Demand:
        results = list(result) if isinstance(result, tuple) else [result]
        size = sum(getattr(array, "packed", array).nbytes for array in (*self.given(), *results))
        # Sets are compared a word at a time, by other instructions.
        sets = isinstance(self.x, xd.Bits) or self.x.dtype == bool
        wide = dtype_name(getattr(results[0], "dtype", None)) == "float64"
        return Demand(
            size, 0 if sets else self.pair_count() * self.x.shape[-1], "float64" if wide else "float32"
        )

    @functools.cached_property
    def sample(self) -> np.ndarray:
        m, width = self.corpus.shape
        work = m * (width / 16 if isinstance(self.corpus, xd.Bits) else width)
        count = int(np.clip(SAMPLE_WORK * Bench().threads / work, 8, SAMPLE_ROWS))
        return np.unique(np.linspace(0, self.x.shape[0] - 1, count).astype(np.int64))

    @functools.cached_property
    def truth(self) -> np.ndarray:
        """The distances from the sample to the corpus."""
        few = self.x.iloc[self.sample] if hasattr(self.x, "iloc") else self.x[self.sample]
        if self.measure.fitted:
            return truth.distances(few, self.corpus, self.metric, self.params)
        return truth.distances(few, self.corpus, self.measure.fit(self.learnt_from()), {})

    def value_error(self, values: np.ndarray, true: np.ndarray) -> tuple[float, bool]:
        """The largest error, and whether it is within the promise."""
        relative, absolute, *_ = TOLERANCES[dtype_name(values.dtype)]
        low, high = self.measure.info.range
        with np.errstate(all="ignore"):
            errors = np.abs(values - true)
            if np.isinf(high):
                # A signed value may cancel to nothing, so the largest stands in for the product of the norms.
                errors /= np.abs(true).max(initial=0) if low < 0 else np.abs(true)
        errors[(values == true) | (np.isnan(values) & np.isnan(true))] = 0
        error = float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
        return error, error <= (relative if np.isinf(high) else absolute)


@dataclass
class Matrix(Pairs):
    def learnt_from(self) -> Any:
        return self.x if self.y is None else np.concatenate([self.x, self.y])

    def ours(self, bench: Bench) -> Contender:
        x, y = self.placed(bench, self.x), self.placed(bench, self.y)
        return Contender(functools.partial(xd.cdist, x, y, **self.keywords))

    def check(self, result: Any) -> Accuracy:
        return Accuracy(*self.value_error(to_numpy(result[self.sample]), self.truth))


@dataclass(kw_only=True)
class Search(Pairs):
    indexed: bool = False
    """Whether the corpus is prepared off the clock, as it always is for a peer with an index."""

    def searching(self, bench: Bench, call: str, **request: Any) -> Contender:
        x, y = self.placed(bench, self.x), self.placed(bench, self.y)
        if not self.indexed:
            return Contender(functools.partial(getattr(xd, call), x, y, **request, **self.keywords))
        index = xd.Index(x if y is None else y, **self.keywords)
        return Contender(functools.partial(getattr(index, call), None if y is None else x, **request))

    @functools.cached_property
    def eligible(self) -> np.ndarray:
        """`truth`, with NaN where a row meets itself."""
        distances = self.truth.copy()
        if self.y is None:
            distances[np.arange(len(self.sample)), self.sample] = np.nan
        return distances

    def near(self, dtype: Any, distances: Any, others: Any) -> np.ndarray:
        """Where rows at these distances may swap."""
        *_, relative, absolute = TOLERANCES[dtype_name(dtype)]
        bounded = np.isfinite(self.measure.info.range[1])
        return np.isclose(distances, others, rtol=relative, atol=absolute * bounded, equal_nan=True)


@dataclass(kw_only=True)
class Nearest(Search):
    k: int = 10

    def __post_init__(self) -> None:
        self.k = min(self.k, self.corpus.shape[0] - (self.y is None))

    def ours(self, bench: Bench) -> Contender:
        return self.searching(bench, "knn", k=self.k)

    @functools.cached_property
    def best(self) -> np.ndarray:
        return np.sort(np.partition(self.eligible, self.k - 1, axis=1)[:, : self.k], axis=1)

    def check(self, result: Any) -> Accuracy:
        values, indices = (to_numpy(part[self.sample]) for part in result)
        true = np.take_along_axis(self.eligible, indices.astype(np.int64), axis=1)
        distinct = np.diff(np.sort(indices, axis=1), axis=1).all(axis=1)
        right = float(np.mean(self.near(values.dtype, true, self.best).all(axis=1) & distinct))
        error, close = self.value_error(values, true)
        return Accuracy(error, close and right == 1, right)


@dataclass(kw_only=True)
class Within(Search):
    radius: float | None = None
    min_similarity: float | None = None

    def ours(self, bench: Bench) -> Contender:
        return self.searching(bench, "within", radius=self.radius, min_similarity=self.min_similarity)

    def check(self, result: Any) -> Accuracy:
        values, indices, offsets = map(to_numpy, result)
        radius = self.radius
        if radius is None:
            radius, values = 1 - self.min_similarity, 1 - values
        errors, right = [], []
        for true, query in zip(self.eligible, self.sample, strict=True):
            own = slice(offsets[query], offsets[query + 1])
            disputed = np.setxor1d(indices[own], np.flatnonzero(true <= radius), assume_unique=True)
            right.append(self.near(values.dtype, true[disputed], radius).all())
            errors.append(self.value_error(values[own], true[indices[own]]))
        return Accuracy(max(errors)[0], max(errors)[1] and all(right), float(np.mean(right)))


@dataclass
class Gradient(Pairs):
    """A matrix, and the gradients of its sum with respect to both sides."""

    def differentiating(self, bench: Bench, matrix: Any, compiles: bool = False) -> Contender:
        import torch

        x, y = (bench.tensor(rows).requires_grad_() for rows in (self.x, self.y))
        weights = torch.ones(len(x), len(y), dtype=x.dtype, device=x.device)
        return Contender(lambda: torch.autograd.grad(matrix(x, y), (x, y), weights), compiles=compiles)

    def ours(self, bench: Bench) -> Contender:
        return self.differentiating(bench, functools.partial(xd.cdist, **self.keywords))

    def check(self, result: Any) -> Accuracy:
        import torch

        x = torch.as_tensor(self.x[self.sample]).double().requires_grad_()
        y = torch.as_tensor(self.y).double()
        if self.metric == "cosine":
            matrix = 1 - torch.nn.functional.normalize(x) @ torch.nn.functional.normalize(y).T
        else:
            matrix = torch.cdist(x, y, self.order)
        true = torch.autograd.grad(matrix.sum(), x)[0].numpy()
        found = to_numpy(result[0])[self.sample]
        error = float(np.linalg.norm(found - true) / np.linalg.norm(true))
        return Accuracy(error, error <= (1e-4 if found.dtype == np.float32 else 1e-9))
