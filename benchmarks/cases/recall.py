"""Search to a stated recall on real rows, beside approximate indexes that are tuned to the same recall.

The rows are read from the folder that XPDIST_DATA names. Cases on the same rows share their indexes.
"""

import functools
import time
from dataclasses import dataclass, field, replace

import numpy as np

import xpdist as xd
from benchmarks import real
from benchmarks.bench import Bench
from benchmarks.case import Accuracy, Case, Contender, peer
from benchmarks.works import Nearest, Within

DATA = {
    "sift": ("sift_128.npy", "euclidean", "SIFT descriptors"),
    "fashion": ("fashion_784.npy", "euclidean", "Fashion-MNIST"),
    "minilm": (real.DEFINITIONS, "cosine", "MiniLM embeddings"),
    "xlmr": ("xlmr_tokens_768.npy", "cosine", "XLM-R token embeddings"),
}
RECALLS = 0.9, 0.95, 0.99
QUERIES, SAMPLE_QUERIES, CHECKED, MOST_EFFORT = 10_000, 4096, 2000, 2000


@dataclass(kw_only=True)
class Approximate(Nearest):
    """With `y`, a calibrated Index is searched. Without, a whole graph is made from nothing."""

    recall: float
    calibration: np.ndarray | None = None
    """Other queries than those that are timed."""
    indexes: dict = field(default_factory=dict)
    """Each library's index of `y`, with the seconds that it took to build."""
    singly: bool = False
    """Whether each query is a call of its own."""

    @functools.cached_property
    def sample(self):
        return np.arange(0, len(self.x), -(-len(self.x) // CHECKED))

    @functools.cached_property
    def farthest(self):
        """The distance of each sampled query's last true neighbour, by our exact search."""
        rank = self.k + (self.y is None)
        return xd.knn(self.x[self.sample], self.corpus, k=rank, metric=self.metric).values[:, -1:]

    def recall_of(self, indices):
        found = xd.paired(self.x[self.sample, None], self.corpus[indices], self.metric)
        return float(np.mean((found <= self.farthest) & (indices >= 0)))

    def check(self, result):
        share = self.recall_of(result[1][self.sample])
        # The sample's own error is about a tenth of the share that may be missed.
        return Accuracy(0.0, share >= self.recall - (1 - self.recall) / 5, share)

    def ours(self, bench):
        if self.y is None:
            return Contender(lambda: xd.knn(self.x, k=self.k, metric=self.metric, recall=self.recall))

        def build():
            index = xd.Index(self.y, self.metric)
            index.calibrate(self.calibration, k=self.k, recall=self.recall)
            # The codes are made by the first searches, and belong to the building.
            index.knn(self.calibration[:CHECKED], k=self.k, recall=self.recall)
            return index

        # The first time compiles the kernels.
        self.built("compiled", build)
        index, seconds = self.built(("xpdist", self.recall), build)
        search = self._calls(lambda x: index.knn(x, k=self.k, recall=self.recall).indices)
        self.reached = self.recall_of(search()[1][self.sample])
        return Contender(search, build_seconds=seconds)

    def _calls(self, search):
        if self.singly:
            return lambda: (None, np.concatenate([search(row[None]) for row in self.x]))
        return lambda: (None, search(self.x))

    def tuned(self, build, search):
        """`search(index, queries, effort)` with the least effort that finds as much as ours did."""
        (index, seconds), queries, effort = self.built(build.__qualname__, build), self.x[self.sample], 2
        while effort < MOST_EFFORT and self.recall_of(search(index, queries, effort)) < self.reached:
            effort += 1 + effort // 16
        return Contender(self._calls(lambda x: search(index, x, effort)), build_seconds=seconds)

    def built(self, name, build):
        if name not in self.indexes:
            start = time.perf_counter()
            self.indexes[name] = build(), time.perf_counter() - start
        return self.indexes[name]

    @property
    def cells(self):
        return int(2 * len(self.y) ** 0.5)


@peer("FAISS HNSW")
def hnsw(work, bench):
    import faiss

    def build():
        index = faiss.IndexHNSWFlat(work.y.shape[1], 24)
        index.hnsw.efConstruction = 64
        index.add(work.y)
        return index

    def search(index, x, effort):
        index.hnsw.efSearch = effort
        return index.search(x, work.k)[1]

    return work.tuned(build, search)


@peer("FAISS fast-scan")
def fast_scan(work, bench):
    import faiss

    def build():
        d = work.y.shape[1]
        index = faiss.index_factory(d, f"IVF{work.cells},PQ{d // 2}x4fs,RFlat")
        index.train(work.y[: 60 * work.cells])
        index.add(work.y)
        return index

    def search(index, x, effort):
        faiss.extract_index_ivf(index).nprobe, index.k_factor = effort, 5 if work.recall < 0.98 else 20
        return index.search(x, work.k)[1]

    return work.tuned(build, search)


@peer("SymphonyQG")
def symphony(work, bench):
    from rabitqlib import SymqgIndex

    def build():
        index = SymqgIndex(work.y.shape[1], seed=0)
        index.add(work.y, num_threads=bench.threads)
        return index

    def search(index, x, effort):
        found = index.search(x, work.k, max(effort, work.k), num_threads=min(bench.threads, len(x)))
        return next(array for array in found if array.dtype.kind != "f").astype(np.int64)

    return work.tuned(build, search)


@peer("LoRANN")
def low_rank(work, bench):
    import lorann

    def build():
        is_unit = work.metric == "cosine"
        kept = None if work.y.shape[1] < 200 else 256 if is_unit else 128
        index = lorann.LorannIndex(work.y, work.cells, kept, 8, distance=lorann.IP if is_unit else lorann.L2)
        index.build(n_threads=bench.threads)
        return index

    return work.tuned(
        build, lambda index, x, e: index.search(x, work.k, e, 60 + 3 * e, n_threads=bench.threads)
    )


@peer("ScaNN")
def anisotropic(work, bench):
    from scann import scann_ops_pybind

    def build():
        is_unit = work.metric == "cosine"
        index = (
            scann_ops_pybind.builder(work.y, work.k, "dot_product" if is_unit else "squared_l2")
            .tree(work.cells, 20, 60 * work.cells, spherical=is_unit, quantize_centroids=is_unit)
            .score_ah(2, anisotropic_quantization_threshold=0.2 if is_unit else np.nan)
            .reorder(100)
            .set_n_training_threads(bench.threads)
            .build()
        )
        index.set_num_threads(bench.threads)
        return index

    def search(index, x, effort):
        settings = {"leaves_to_search": effort, "pre_reorder_num_neighbors": 40 + effort // 2}
        return index.search_batched_parallel(x, **settings)[0].astype(np.int64)

    return work.tuned(build, search)


@peer("pynndescent")
def descent(work, bench):
    from pynndescent import NNDescent

    # Its lists begin with the row itself, and with fewer places than this it misses the recall.
    def lists():
        return NNDescent(work.x, work.metric, n_neighbors=2 * work.k, n_jobs=bench.threads).neighbor_graph[0]

    return Contender(lists, lambda indices: (None, indices[:, 1 : work.k + 1]), compiles=True)


@functools.lru_cache(maxsize=1)
def _rows_and_indexes(name, scale):
    file, metric, _ = DATA[name]
    rows = real.stored(file, Bench(scale=scale))
    if metric == "cosine":
        # The peers rank by Euclidean distance, which agrees with cosine on unit rows.
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows, {}


def approximate(bench, name, recall, *, singly=False, metric=None):
    (rows, indexes), n = _rows_and_indexes(name, bench.scale), bench.rows(QUERIES)
    corpus, calibration, queries = np.split(rows, [-n - bench.rows(SAMPLE_QUERIES), -n])
    given = {"recall": recall, "calibration": calibration, "indexes": {} if metric else indexes}
    queries = queries[:CHECKED] if singly or metric else queries
    return Approximate(queries, corpus, metric or DATA[name][1], singly=singly, **given)


def graph(bench, name):
    return Approximate(_rows_and_indexes(name, bench.scale)[0], None, DATA[name][1], recall=0.95)


@peer("xpdist, exact")
def exact(work, bench):
    index = xd.Index(work.y, work.metric)
    return Contender(lambda: index.knn(work.x, k=work.k))


def fingerprints(bench):
    rows, n = real.moses(bench), bench.rows(1000)
    return rows[:n], rows[n:]


@peer("xpdist without folded bits")
def unfolded(work, bench):
    return replace(work, options={"plan": {"folded_bits": False}}).ours(bench)


def _cases_of(name):
    title, rows = DATA[name][2], functools.partial(approximate, name=name)
    for recall in RECALLS:
        yield Case(
            f"recall/{name}-{recall}",
            f"{title}, 10,000 queries of a calibrated Index, k=10, recall {recall}",
            functools.partial(rows, recall=recall),
            (hnsw, fast_scan, symphony, low_rank, anisotropic),
            2,
        )
    yield Case(
        f"recall/{name}-singly",
        f"{title}, 2,000 calls of one query, recall 0.95",
        functools.partial(rows, recall=0.95, singly=True),
        (hnsw, symphony),
    )
    if name in ("sift", "minilm"):
        whole = functools.partial(graph, name=name)
        yield Case(
            f"recall/{name}-graph", f"{title}, the whole 10-NN graph, recall 0.95", whole, (descent,), 2.5
        )


CASES = [
    *(case for name in DATA for case in _cases_of(name)),
    Case(
        "recall/manhattan",
        "SIFT descriptors, Manhattan, 2,000 queries of a calibrated Index, k=10, recall 0.95",
        functools.partial(approximate, name="sift", recall=0.95, metric="manhattan"),
        (exact,),
        10,
    ),
    Case(
        "recall/morgan-k10",
        "Morgan fingerprints of MOSES, 1,000 in 199,000, exact Tanimoto, k=10",
        lambda bench: Nearest(*fingerprints(bench), "tanimoto"),
        (unfolded,),
        3,
    ),
    Case(
        "recall/morgan-0.65",
        "Morgan fingerprints of MOSES, 1,000 in 199,000, exact Tanimoto at least 0.65",
        lambda bench: Within(*fingerprints(bench), "tanimoto", min_similarity=0.65),
        (unfolded,),
        5,
    ),
]
