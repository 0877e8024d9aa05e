"""Search to a stated recall on real rows, beside approximate indexes that are tuned to the same recall.

The rows are read from the folder that XPDIST_DATA names. The peers' indexes are built once, and are kept in
the cache folder.
"""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import xpdist as xd
from benchmarks import real
from benchmarks.case import Accuracy, Case, Contender, peer
from benchmarks.works import Nearest, Within

DATA = {
    "sift": ("sift_128.npy", "euclidean", "SIFT descriptors"),
    "fashion": ("fashion_784.npy", "euclidean", "Fashion-MNIST"),
    "minilm": ("minilm_wordnet_384.npy", "cosine", "MiniLM embeddings"),
    "xlmr": ("xlmr_tokens_768.npy", "cosine", "XLM-R token embeddings"),
}
QUERIES, CHECKED, MOST_EFFORT = 10_000, 2000, 2000


def loaded(file, bench):
    if not (path := Path(os.environ.get("XPDIST_DATA", "XPDIST_DATA")) / file).exists():
        raise ModuleNotFoundError(name=str(path))
    rows = np.load(path)
    return rows[: bench.rows(len(rows))]


@dataclass(kw_only=True)
class Approximate(Nearest):
    """With `y`, a calibrated Index is searched. Without, a whole graph is made from nothing."""

    recall: float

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
        index = xd.Index(self.y, self.metric)
        index.calibrate(self.x, k=self.k, recall=self.recall)
        search = functools.partial(index.knn, self.x, k=self.k, recall=self.recall)
        self.reached = self.recall_of(search().indices[self.sample])
        return Contender(search)

    def tuned(self, search):
        """`search(queries, effort)` with the least effort that finds as much as ours did."""
        queries, effort = self.x[self.sample], 2
        while effort < MOST_EFFORT and self.recall_of(search(queries, effort)) < self.reached:
            effort += 1 + effort // 20
        return Contender(lambda: (None, search(self.x, effort)))

    def built(self, kind, write):
        return str(real.cached(kind, [str(self.y.shape), self.y[:: len(self.y) // 9].tobytes().hex()], write))


def faiss_index(work, recipe):
    import faiss

    def write(path):
        index = faiss.index_factory(work.y.shape[1], recipe)
        if hasattr(index, "hnsw"):
            index.hnsw.efConstruction = 64
        index.train(work.y[: int(120 * len(work.y) ** 0.5)])
        index.add(work.y)
        faiss.write_index(index, str(path))

    return faiss, faiss.read_index(work.built(f"{recipe}.faiss", write))


@peer("FAISS HNSW")
def hnsw(work, bench):
    faiss, index = faiss_index(work, "HNSW24")
    return work.tuned(lambda x, e: index.search(x, work.k, params=faiss.SearchParametersHNSW(efSearch=e))[1])


@peer("FAISS fast-scan")
def fast_scan(work, bench):
    m, d = work.y.shape
    faiss, index = faiss_index(work, f"IVF{int(2 * m**0.5)},PQ{d // 2}x4fs,RFlat")

    def search(x, effort):
        faiss.extract_index_ivf(index).nprobe, index.k_factor = effort, 5 if work.recall < 0.98 else 10
        return index.search(x, work.k)[1]

    return work.tuned(search)


@peer("SymphonyQG")
def symphony(work, bench):
    from rabitqlib import SymqgIndex

    def write(path):
        index = SymqgIndex(work.y.shape[1], seed=0)
        index.add(work.y, num_threads=bench.threads)
        index.save(path)

    def search(x, effort):
        found = index.search(x, work.k, max(effort, work.k), num_threads=bench.threads)
        return next(array for array in found if array.dtype.kind != "f").astype(np.int64)

    index = SymqgIndex.load(work.built("symphony", write))
    return work.tuned(search)


@peer("pynndescent")
def descent(work, bench):
    from pynndescent import NNDescent

    # Its lists begin with the row itself, and with fewer places than this it misses the recall.
    def graph():
        return NNDescent(work.x, work.metric, n_neighbors=2 * work.k, n_jobs=bench.threads).neighbor_graph[0]

    return Contender(graph, lambda indices: (None, indices[:, 1 : work.k + 1]), compiles=True)


def approximate(bench, name, recall, *, whole):
    file, metric, _ = DATA[name]
    rows, n = loaded(file, bench), bench.rows(QUERIES)
    if metric == "cosine":
        # The peers rank by Euclidean distance, which agrees with cosine on unit rows.
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return Approximate(*((rows, None) if whole else (rows[-n:], rows[:-n])), metric, recall=recall)


def fingerprints(bench):
    rows = np.random.default_rng(0).permutation(loaded("moses_morgan2048_packed.npy", bench))
    return (xd.Bits(part, 2048, bitorder="big") for part in np.split(rows, [bench.rows(1000)]))


@peer("xpdist without folded bits")
def unfolded(work, bench):
    return replace(work, options={"plan": {"folded_bits": False}}).ours(bench)


CASES = [
    *(
        Case(
            f"recall/{name}-{recall}",
            f"{title}, 10,000 queries of a calibrated Index, k=10, recall {recall}",
            functools.partial(approximate, name=name, recall=recall, whole=False),
            (hnsw, fast_scan, symphony),
            2,
        )
        for name, (*_, title) in DATA.items()
        for recall in (0.95, 0.99)
    ),
    *(
        Case(
            f"recall/{name}-graph",
            f"{DATA[name][2]}, the whole 10-NN graph, recall 0.95",
            functools.partial(approximate, name=name, recall=0.95, whole=True),
            (descent,),
            2.5,
        )
        for name in ("sift", "minilm")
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
