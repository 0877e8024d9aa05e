"""k-means, k-medoids, silhouettes and farthest points, on real embeddings and fingerprints."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks import data, real
from benchmarks.case import Accuracy, Case, Contender, Work, peer


@dataclass
class Centres(Work):
    """A result is the centres' rows. Its error is how far its loss is above that of `reference`."""

    x: np.ndarray
    k: int
    metric: Any
    find: Callable
    reference: Callable
    slack: float

    def ours(self, bench):
        return Contender(lambda: self.find(self))

    def loss(self, centres):
        return xd.knn(self.x, centres, k=1, metric=self.metric).values.sum(dtype=float)

    @functools.cached_property
    def bar(self):
        return self.loss(self.reference(self))

    def check(self, result):
        excess = self.loss(result) / self.bar - 1
        return Accuracy(max(excess, 0), excess <= self.slack)


def medoids(work):
    return work.x[xd.cluster.kmedoids(work.x, work.k, work.metric).medoids]


def pam_medoids(work, most=20_000):
    x, peer = work.x[:most], importlib.import_module("kmedoids")
    return x[peer.fasterpam(xd.cdist(x, metric=work.metric), work.k, random_state=0).medoids]


@peer("FasterPAM on our matrix")
def fasterpam(work, bench):
    importlib.import_module("kmedoids")
    return Contender(lambda: pam_medoids(work))


def means(work):
    return xd.cluster.kmeans(work.x, work.k, rounds=10).centroids


def faiss_means(work):
    model = importlib.import_module("faiss").Kmeans(
        work.x.shape[1], work.k, niter=10, max_points_per_centroid=len(work.x)
    )
    model.train(work.x)
    return model.centroids


@peer("FAISS")
def faiss(work, bench):
    importlib.import_module("faiss")
    return Contender(lambda: faiss_means(work))


@peer("SuperKMeans")
def superkmeans(work, bench):
    from superkmeans import SuperKMeans

    settings = {"hierarchical": False, "iters": 10, "early_termination": False, "sampling_fraction": 1.0}
    return Contender(lambda: SuperKMeans(work.k, work.x.shape[1], **settings).train(work.x))


@dataclass
class Farthest(Work):
    x: Any
    k: int

    def ours(self, bench):
        return Contender(lambda: xd.cluster.farthest_points(self.x, self.k).indices)

    def check(self, result):
        """Some of the picks must be as far from those before them as any row is."""
        picks, error = np.asarray(result, np.int64), 0.0
        for step in np.geomspace(1, self.k - 1, 8).astype(int):
            gaps = xd.knn(self.x, self.x[picks[:step]], k=1).values[:, 0]
            error = max(error, float(1 - gaps[picks[step]] / gaps.max()))
        return Accuracy(error, error <= 1e-5)


@peer("RDKit")
def rdkit(work, bench):
    from rdkit.DataStructs import CreateFromBinaryText
    from rdkit.SimDivFilters.rdSimDivPickers import MaxMinPicker

    prints = [CreateFromBinaryText(row.tobytes()) for row in work.x.packed]
    return Contender(
        lambda: MaxMinPicker().LazyBitVectorPick(prints, len(prints), work.k, firstPicks=[0]), list
    )


@peer("fpsample")
def fpsample(work, bench):
    from fpsample import fps_sampling

    return Contender(lambda: fps_sampling(work.x, work.k, start_idx=0))


class Silhouettes(Work):
    def __init__(self, bench):
        self.x = real.definitions(bench, 20_000)
        self.labels = np.arange(len(self.x)) % 20

    def ours(self, bench):
        return Contender(lambda: xd.cluster.silhouette(self.x, self.labels))

    def check(self, result):
        sums = xd.cdist(self.x[:20], self.x, dtype="float64") @ np.eye(20)[self.labels]
        sizes = np.bincount(self.labels)
        a, b = sums.diagonal() / (sizes - 1), (sums / sizes + np.diag([np.inf] * 20)).min(axis=1)
        error = float(abs(result[:20] - (b - a) / np.maximum(a, b)).max())
        return Accuracy(error, error <= 1e-5)


@peer("scikit-learn")
def scikit_learn(work, bench):
    from sklearn.metrics import silhouette_samples

    return Contender(lambda: silhouette_samples(work.x, work.labels))


def embeddings_by_medoids(bench):
    return Centres(real.definitions(bench, 20_000), 20, "euclidean", medoids, pam_medoids, 0.005)


def table_by_medoids(bench):
    x = data.mixed(bench, 1_000_000, 1)[0]
    return Centres(
        x,
        20,
        xd.Gower(nominal=data.NOMINAL_COLUMNS).fit(x),
        medoids,
        functools.partial(pam_medoids, most=5000),
        0.005,
    )


def embeddings_by_means(bench):
    x = real.definitions(bench)
    return Centres(x, min(1024, len(x) // 10), "sqeuclidean", means, faiss_means, 0.005)


def molecules(bench):
    x = real.moses(bench)
    return Farthest(x, min(2000, len(x) // 4))


def far_embeddings(bench):
    x = real.definitions(bench)
    return Farthest(x, min(1000, len(x) // 4))


CASES = [
    Case("centres/kmedoids", "k-medoids, 20 of 20,000 embeddings", embeddings_by_medoids, [fasterpam], 4),
    Case("centres/kmedoids-gower", "k-medoids, 20 of 1,000,000 mixed rows", table_by_medoids, limit=60),
    Case(
        "centres/kmeans",
        "k-means, 1,024 centres of 117,659 embeddings, 10 rounds",
        embeddings_by_means,
        [superkmeans, faiss],
        2,
    ),
    Case("centres/maxmin", "MaxMin, 2,000 of 200,000 molecules", molecules, [rdkit], 5),
    Case("centres/farthest", "Farthest points, 1,000 of 117,659 embeddings", far_embeddings, [fpsample], 20),
    Case("centres/silhouette", "Silhouettes of 20,000 embeddings", Silhouettes, [scikit_learn], 5),
]
