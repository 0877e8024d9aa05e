"""Sparse documents."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.case import Case, Contender, peer
from benchmarks.peers import cpu
from benchmarks.works import Matrix, Nearest

TERMS = 2**22


@functools.lru_cache(maxsize=2)
def documents(count, stop_words, seed):
    """Counts of 150 words a document, drawn by Zipf's law, less the `stop_words` commonest."""
    from scipy import sparse

    rng, words = np.random.default_rng(seed), 150
    ranks = np.exp(rng.uniform(np.log(stop_words + 1), np.log(TERMS), count * words)).astype(np.int64)
    terms = (ranks * 2654435761 % TERMS).astype(np.int32)
    ends = np.arange(0, len(terms) + 1, words, dtype=np.int32)
    counts = sparse.csr_array((np.ones(len(terms), np.float32), terms, ends), shape=(count, TERMS))
    counts.sum_duplicates()
    return counts


class OnDocuments:
    """Judges by SciPy's sparse arithmetic, which on whole counts is exact."""

    @functools.cached_property
    def truth(self):
        few, rows = self.x[self.sample].astype(float), self.corpus.astype(float)
        if self.metric == "manhattan":
            return np.array([abs(rows - few[np.full(rows.shape[0], i)]).sum(1) for i in range(few.shape[0])])
        products, own, other = (few @ rows.T).toarray(), few.power(2).sum(1)[:, None], rows.power(2).sum(1)
        if self.metric == "cosine":
            return 1 - products / np.sqrt(own * other)
        return np.sqrt(own + other - 2 * products)


@dataclass(kw_only=True)
class NearestDocuments(OnDocuments, Nearest):
    pass


@dataclass
class DocumentMatrix(OnDocuments, Matrix):
    pass


@peer("SciPy")
def scipy_nearest(work, bench):
    """A sparse product. Unlike scikit-learn, it prepares the corpus once if xpdist has an `Index`."""
    pool = bench.cleanup.enter_context(ThreadPoolExecutor(bench.threads))

    def prepare():
        return work.y.T.tocsr(), work.y.power(2).sum(1)

    prepared = prepare() if work.indexed else None

    def search():
        columns, squares = prepared or prepare()

        def best(start):
            x = work.x[start : start + cpu.QUERY_BLOCK]
            products, own = (x @ columns).toarray(), x.power(2).sum(1)[:, None]
            if work.metric == "cosine":
                values, indices = cpu.smallest(products / -np.sqrt(squares), work.k)
                return 1 + values / np.sqrt(own), indices
            values, indices = cpu.smallest(squares - 2 * products, work.k)
            return np.sqrt(values + own), indices

        lists = pool.map(best, range(0, work.x.shape[0], cpu.QUERY_BLOCK))
        return [np.vstack(side) for side in zip(*lists, strict=True)]

    return Contender(search)


def drawn(bench, n, m, stop_words):
    return documents(bench.rows(n), stop_words, 0), documents(bench.rows(m), stop_words, 1)


def remark(stop_words):
    return f", without the {stop_words} commonest" if stop_words else ""


def search(name, metric, n, stop_words=0, indexed=False, m=100_000):
    return Case(
        f"sparse/{name}",
        f"{metric.capitalize()} search{' of an `Index`' * indexed}, {n:,} in {m:,} documents over "
        f"4 million terms{remark(stop_words)}, k=10",
        lambda bench: NearestDocuments(*drawn(bench, n, m, stop_words), metric, indexed=indexed),
        (cpu.sklearn_nearest,) if metric == "manhattan" else (cpu.sklearn_nearest, scipy_nearest),
        2,
        scratch=True,
    )


def matrix(name, metric, n, stop_words, target):
    return Case(
        f"sparse/{name}",
        f"{metric.capitalize()} matrix, {n:,}² documents over 4 million terms{remark(stop_words)}",
        lambda bench: DocumentMatrix(*drawn(bench, n, n, stop_words), metric),
        (cpu.sklearn_matrix,),
        target,
    )


CASES = [
    search("cosine", "cosine", 1000),
    search("cosine-rare-terms", "cosine", 1000, stop_words=200),
    search("euclidean", "euclidean", 1000),
    search("manhattan", "manhattan", 100),
    search("few-queries", "euclidean", 5, m=20_000),
    search("one-query", "cosine", 1, indexed=True),
    matrix("matrix", "cosine", 4000, 0, 2),
    matrix("small-matrix", "euclidean", 300, 200, 1),
]
