"""Searches through scikit-learn's interface, and on a Dask cluster."""

import importlib
import tempfile
from pathlib import Path

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, Peer, peer
from benchmarks.cases.search import SIZES, within
from benchmarks.peers.cpu import as_matches
from benchmarks.works import Nearest, Within


class FitAndSearch(Nearest):
    def through(self, module, **params):
        kind = importlib.import_module(module).NearestNeighbors
        return Contender(
            lambda: (
                kind(n_neighbors=self.k, metric=self.metric, **params)
                .fit(self.corpus)
                .kneighbors(self.y if self.y is None else self.x)
            ),
            lambda found: (found[0].astype(self.x.dtype), found[1]),
        )

    def ours(self, bench):
        return self.through("xpdist.sklearn")


class FitAndSearchRadius(Within):
    def through(self, module, **params):
        kind = importlib.import_module(module).NearestNeighbors
        return Contender(
            lambda: (
                kind(radius=self.radius, **params).fit(self.y).radius_neighbors(self.x, sort_results=True)
            ),
            lambda found: as_matches([values.astype(self.x.dtype) for values in found[0]], found[1]),
        )

    def ours(self, bench):
        return self.through("xpdist.sklearn")


BRUTE_FORCE = (
    Peer("scikit-learn", lambda work, bench: work.through("sklearn.neighbors", algorithm="brute")),
)


def estimator(name, metric, dtype):
    return Case(
        f"sklearn/{name}",
        f"`fit` and `kneighbors`, {metric.capitalize()}, 1,000 in 200,000 × 128, {dtype}",
        lambda bench: FitAndSearch(*data.gaussian(bench, *SIZES["cpu"], 128, dtype), metric),
        BRUTE_FORCE,
        3,
    )


def radius_estimator(bench):
    work = within(bench, "euclidean", 100 / 200_000)
    return FitAndSearchRadius(work.x, work.y, radius=work.radius)


class OnTwoWorkers(Nearest):
    """Each worker has read half of the corpus from a file already."""

    def ours(self, bench):
        import dask
        import dask.array as da
        from distributed import Client, LocalCluster

        local = {
            "host": "127.0.0.1",
            "dashboard_address": "127.0.0.1:0",
            "scheduler_kwargs": {"dashboard": False},
        }
        cluster = bench.cleanup.enter_context(LocalCluster(n_workers=2, threads_per_worker=1, **local))
        bench.cleanup.enter_context(Client(cluster))
        folder = bench.cleanup.enter_context(tempfile.TemporaryDirectory())
        paths = [Path(folder, f"{half}.npy") for half in range(2)]
        chunks = []
        for path, rows in zip(paths, np.array_split(self.y, 2), strict=True):
            np.save(path, rows)
            chunks.append(da.from_delayed(dask.delayed(np.load)(path), rows.shape, rows.dtype))
        corpus = da.concatenate(chunks).persist()
        return Contender(lambda: dask.compute(*xd.knn(self.x, corpus, k=self.k, metric=self.metric)))


@peer("xpdist, two threads")
def two_threads(work, bench):
    alone = Nearest(work.x, work.y, work.metric, k=work.k, options={"threads": 2})
    return Contender(alone.ours(bench).call, compiles=True)


CASES = [
    estimator("euclidean", "euclidean", "float32"),
    estimator("euclidean-float64", "euclidean", "float64"),
    estimator("cosine", "cosine", "float32"),
    estimator("manhattan", "manhattan", "float32"),
    Case(
        "sklearn/radius",
        "`fit` and `radius_neighbors`, Euclidean, 1,000 in 200,000 × 128, float32",
        radius_estimator,
        BRUTE_FORCE,
        3,
    ),
    *(
        Case(
            f"dask/{metric}",
            f"{metric.capitalize()} search on two one-thread workers, {n:,} in 400,000 × 128, k=10",
            lambda bench, metric=metric, n=n: OnTwoWorkers(*data.gaussian(bench, n, 400_000, 128), metric),
            (two_threads,),
            0.8,
        )
        for metric, n in (("euclidean", 10_000), ("manhattan", 2500))
    ),
]
