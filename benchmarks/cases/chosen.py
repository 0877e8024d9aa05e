"""Searches among some of the pairs: candidates, and the few rows that a mask keeps."""

import functools
from dataclasses import dataclass

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.works import Nearest


@dataclass(kw_only=True)
class Among(Nearest):
    """A search with either `candidates` or a `mask` of the corpus."""

    choice: dict[str, np.ndarray]

    def ours(self, bench):
        return self.searching(bench, "knn", k=self.k, **self.choice)

    def demand(self, result):
        return None

    @functools.cached_property
    def eligible(self):
        allowed = np.zeros(self.truth.shape, bool) | self.choice.get("mask", False)
        if "candidates" in self.choice:
            np.put_along_axis(allowed, self.choice["candidates"][self.sample], True, axis=1)
        return np.where(allowed, self.truth, np.nan)


def reranking(bench):
    x, y = data.gaussian(bench, 470, 120_000, 384)
    rng, count = np.random.default_rng(0), min(1000, len(y))
    return Among(x, y, choice={"candidates": np.stack([rng.choice(len(y), count, replace=False) for _ in x])})


def masked(bench):
    x, y = data.gaussian(bench, 200, 200_000, 128)
    kept = np.random.default_rng(0).choice(len(y), max(len(y) // 1000, 10), replace=False)
    return Among(x, y, choice={"mask": np.isin(np.arange(len(y)), kept)})


@peer("FAISS by index")
def faiss_by_index(work, bench):
    import faiss

    rows = work.choice["candidates"]

    def rerank():
        squares = np.empty(rows.shape, np.float32)
        faiss.fvec_L2sqr_by_idx(
            *map(faiss.swig_ptr, (squares, work.x, work.y, rows)), work.x.shape[1], *rows.shape
        )
        best = np.argpartition(squares, work.k - 1)[:, : work.k]
        best = np.take_along_axis(best, np.argsort(np.take_along_axis(squares, best, 1)), 1)
        return np.sqrt(np.take_along_axis(squares, best, 1)), np.take_along_axis(rows, best, 1)

    return Contender(rerank)


@peer("xpdist on gathered rows")
def gathered(work, bench):
    def search():
        rows = np.flatnonzero(work.choice["mask"])
        values, indices = xd.knn(work.x, work.y[rows], k=work.k)
        return values, rows[indices]

    return Contender(search)


CASES = [
    Case(
        "chosen/candidates", "Re-ranking 470 queries × 1,000 candidates × 384", reranking, [faiss_by_index], 2
    ),
    Case("chosen/mask", "200 queries, with a mask that keeps 0.1% of 200,000 × 128", masked, [gathered], 0.5),
]
