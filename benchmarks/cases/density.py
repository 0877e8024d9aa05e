"""Butina, leaders, DBSCAN and HDBSCAN on real fingerprints and embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks import real
from benchmarks.case import Accuracy, Case, Contender, Work, peer

# Both libraries put a pair that is exactly on these radii inside.
BUTINA_RADIUS, LEADERS_RADIUS = 0.35, 0.65
EPS, MIN_SAMPLES = 0.8, 5


@dataclass
class Clustering(Work):
    """A result is one label a row. It is checked against an exact peer, up to the numbering of the labels."""

    x: Any
    call: Callable[[Any], np.ndarray]
    reference: Callable[[Any], np.ndarray]
    least_agreement: float = 1.0
    truth: np.ndarray | None = None

    def ours(self, bench):
        return Contender(lambda: self.call(self.x))

    def check(self, result):
        from sklearn.metrics import adjusted_rand_score

        self.truth = self.reference(self.x) if self.truth is None else self.truth
        agreement = adjusted_rand_score(self.truth, result)
        return Accuracy(1 - agreement, agreement >= self.least_agreement)


def as_rdkit(bits):
    from rdkit.DataStructs import CreateFromBinaryText

    return [CreateFromBinaryText(row.tobytes()) for row in bits.packed]


def rdkit_butina(fingerprints):
    from rdkit.DataStructs import BulkTanimotoSimilarity
    from rdkit.ML.Cluster.Butina import ClusterData

    distances, labels = [], np.empty(len(fingerprints), int)
    for row, own in enumerate(fingerprints):
        distances += BulkTanimotoSimilarity(own, fingerprints[:row], returnDistance=True)
    for label, members in enumerate(ClusterData(distances, len(labels), BUTINA_RADIUS, isDistData=True)):
        labels[list(members)] = label
    return labels


def rdkit_leaders(fingerprints, threads=1):
    from rdkit.SimDivFilters import LeaderPicker

    picks = LeaderPicker().LazyBitVectorPick(
        fingerprints, len(fingerprints), LEADERS_RADIUS, numThreads=threads
    )
    return flags(list(picks), len(fingerprints))


def flags(picks, count):
    return np.bincount(picks, minlength=count)


def core_labels(labels, core):
    """Libraries may give a border row to different clusters, so it counts as noise."""
    return np.where(flags(core, len(labels)), labels, -1)


def our_dbscan(x):
    labels, core = xd.cluster.dbscan(x, radius=EPS, min_samples=MIN_SAMPLES)
    return core_labels(labels, np.flatnonzero(core))


def sklearn_dbscan(x):
    from sklearn.cluster import DBSCAN

    model = DBSCAN(EPS, min_samples=MIN_SAMPLES, n_jobs=-1).fit(x)
    return core_labels(model.labels_, model.core_sample_indices_)


def sklearn_hdbscan(x):
    """On the whole matrix, which for long rows is far quicker than scikit-learn's trees."""
    from sklearn.cluster import HDBSCAN
    from sklearn.metrics import euclidean_distances

    # With one array on both sides, NumPy calls a symmetric product that crashes in OpenBLAS at this size.
    matrix = euclidean_distances(x.astype(float), x.astype(float))
    np.fill_diagonal(matrix, 0)
    return HDBSCAN(MIN_SAMPLES, metric="precomputed", copy=False).fit_predict(matrix)


@peer("RDKit")
def butina_peer(work, bench):
    fingerprints = as_rdkit(work.x)
    return Contender(lambda: rdkit_butina(fingerprints))


@peer("RDKit")
def leaders_peer(work, bench):
    fingerprints = as_rdkit(work.x)
    return Contender(lambda: rdkit_leaders(fingerprints, bench.threads))


@peer("scikit-learn")
def scikit_learn(work, bench):
    return Contender(lambda: work.reference(work.x))


@peer("fast-hdbscan")
def fast(work, bench):
    from fast_hdbscan import HDBSCAN

    # Its min_samples does not count the row itself.
    model = HDBSCAN(min_cluster_size=MIN_SAMPLES, min_samples=MIN_SAMPLES - 1)
    return Contender(lambda: model.fit_predict(work.x), compiles=True)


CASES = [
    Case(
        "density/butina",
        f"Butina clusters of 10,000 Morgan fingerprints at {BUTINA_RADIUS}",
        lambda bench: Clustering(
            real.moses(bench, 10_000),
            lambda x: xd.cluster.butina(x, radius=BUTINA_RADIUS).labels,
            lambda x: rdkit_butina(as_rdkit(x)),
        ),
        [butina_peer],
        100,
    ),
    Case(
        "density/leaders",
        f"Leaders among 100,000 Morgan fingerprints at {LEADERS_RADIUS}",
        lambda bench: Clustering(
            real.moses(bench, 100_000),
            lambda x: flags(xd.cluster.leaders(x, radius=LEADERS_RADIUS).indices, len(x)),
            lambda x: rdkit_leaders(as_rdkit(x)),
        ),
        [leaders_peer],
        5,
    ),
    Case(
        "density/dbscan",
        f"DBSCAN of 50,000 × 384 MiniLM sentence embeddings, radius {EPS}",
        lambda bench: Clustering(real.definitions(bench, 50_000), our_dbscan, sklearn_dbscan, 0.999),
        [scikit_learn],
        8,
    ),
    Case(
        "density/hdbscan",
        "HDBSCAN of 20,000 × 384 MiniLM sentence embeddings",
        # Libraries break the many ties of mutual reachability differently, which moves some rows.
        lambda bench: Clustering(
            real.definitions(bench, 20_000),
            lambda x: xd.cluster.hdbscan(x, min_cluster_size=MIN_SAMPLES).labels,
            sklearn_hdbscan,
            0.9,
        ),
        [scikit_learn, fast],
        4,
    ),
]
