"""Peers on the CPU. Each has every core if it can use them, and builds any index off the clock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.case import Contender, peer
from benchmarks.data import NOMINAL_COLUMNS
from benchmarks.truth import SCIPY_NAMES
from benchmarks.works import Matrix, Nearest, Pairs, Within

# Queries at a time, where a search has to be built from a matrix.
QUERY_BLOCK = 32
THREADED_PAIRS = 10**5
# The name of each measure's constant in FAISS, and what turns its values into distances.
FAISS_METRICS: dict[str, tuple[str, Callable[[np.ndarray, Pairs], np.ndarray]]] = {
    "euclidean": ("L2", lambda squares, _: np.sqrt(np.maximum(squares, 0))),
    "sqeuclidean": ("L2", lambda values, _: values),
    "manhattan": ("L1", lambda values, _: values),
    "chebyshev": ("Linf", lambda values, _: values),
    "minkowski": ("Lp", lambda powers, work: powers ** (1 / work.order)),
    "cosine": ("INNER_PRODUCT", lambda products, _: 1 - products),
    "dot": ("INNER_PRODUCT", lambda products, _: -products),
    "canberra": ("Canberra", lambda values, _: values),
    "braycurtis": ("BrayCurtis", lambda values, _: values),
    "ruzicka": ("Jaccard", lambda similarities, _: 1 - similarities),
    "nan_euclidean": ("NaNEuclidean", lambda squares, _: np.sqrt(squares)),
    "jensenshannon": ("JensenShannon", lambda squares, _: np.sqrt(squares)),
}


def as_matches(values: Sequence[np.ndarray], indices: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    return np.concatenate(values), np.concatenate(indices), np.cumsum([0, *map(len, indices)])


def start_sklearn() -> None:
    """Lets scikit-learn list the thread pools now. If it finds FAISS's among them, it runs on one core."""
    with contextlib.suppress(ImportError):
        from sklearn.neighbors import NearestNeighbors

        NearestNeighbors(n_neighbors=1, algorithm="brute").fit([[0.0]]).kneighbors([[0.0]])


def _on_every_core(
    work: Matrix, bench: Bench, dtype: str, fill: Callable[[slice, np.ndarray], Any]
) -> Contender:
    """A matrix whose rows are shared among threads, each of which calls ``fill(rows, out)``."""
    pool = bench.cleanup.enter_context(ThreadPoolExecutor(bench.threads))
    edges = np.linspace(0, len(work.x), min(bench.threads, len(work.x)) + 1).astype(int).tolist()
    shares = list(map(slice, edges, edges[1:]))

    def matrix() -> np.ndarray:
        out = np.empty((len(work.x), len(work.corpus)), dtype)
        list(pool.map(lambda rows: fill(rows, out[rows]), shares))
        return out

    return Contender(matrix)


@peer("SciPy")
def scipy_matrix(work: Matrix, bench: Bench) -> Contender:
    from scipy.spatial.distance import cdist

    x, y, name, params = work.x, work.corpus, SCIPY_NAMES.get(work.metric, work.metric), work.params
    # Threads would slow a small call, and would each learn a measure's parameters from their own rows.
    if len(x) * len(y) < THREADED_PAIRS or len(x) < bench.threads or not work.measure.fitted:
        return Contender(lambda: cdist(x, y, name, **params))
    return _on_every_core(
        work, bench, "float64", lambda rows, out: cdist(x[rows], y, name, out=out, **params)
    )


@peer("scikit-learn")
def sklearn_matrix(work: Matrix, bench: Bench) -> Contender:
    from sklearn.metrics import pairwise_distances

    # Matrix products use every core by themselves.
    jobs = None if work.metric in ("euclidean", "cosine", "nan_euclidean") else bench.threads
    return Contender(lambda: pairwise_distances(work.x, work.y, work.metric, n_jobs=jobs, **work.params))


def _sklearn_index(work: Pairs) -> tuple[Any, Any]:
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(algorithm="brute", metric=work.metric, **work.params).fit(work.corpus)
    return index, None if work.y is None else work.x


@peer("scikit-learn")
def sklearn_nearest(work: Nearest, bench: Bench) -> Contender:
    index, queries = _sklearn_index(work)
    return Contender(lambda: index.kneighbors(queries, work.k), lambda found: narrowed(work, *found))


@peer("scikit-learn")
def sklearn_within(work: Within, bench: Bench) -> Contender:
    index, queries = _sklearn_index(work)
    return Contender(
        lambda: index.radius_neighbors(queries, work.radius, sort_results=True),
        lambda found: narrowed(work, *as_matches(*found)),
    )


def narrowed(work: Pairs, values: np.ndarray, *rest: np.ndarray) -> tuple[np.ndarray, ...]:
    """A peer that widens its values is judged by the tolerances of its input."""
    return values.astype(np.result_type(work.x.dtype, np.float32), copy=False), *rest


def _faiss_metric(work: Pairs) -> tuple[int, float, Callable[[np.ndarray], np.ndarray]]:
    """Its metric and argument, and what turns its values into distances."""
    import faiss

    name, read = FAISS_METRICS[work.metric]
    argument = work.order if work.metric == "minkowski" else 0
    return getattr(faiss, f"METRIC_{name}"), argument, lambda values: read(values, work)


def _unit_rows(work: Pairs, rows: np.ndarray) -> np.ndarray:
    """Rows whose plain products are the similarities, if the measure is cosine or correlation."""
    if work.metric not in ("cosine", "correlation"):
        return rows
    rows = narrowed(work, rows)[0]
    rows = rows - rows.mean(axis=1, keepdims=True) if work.metric == "correlation" else rows
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


@peer("NumPy")
def numpy_matrix(work: Matrix, bench: Bench) -> Contender:
    """One product of unit rows. It gives similarities, which are turned into distances off the clock."""

    def products() -> np.ndarray:
        x = _unit_rows(work, work.x)
        return x @ (x if work.y is None else _unit_rows(work, work.y)).T

    return Contender(products, lambda found: -found if work.metric == "dot" else 1 - found)


@peer("FAISS")
def faiss_matrix(work: Matrix, bench: Bench) -> Contender:
    import faiss

    (metric, argument, read), x, y = _faiss_metric(work), work.x, work.corpus
    return Contender(
        lambda: faiss.pairwise_distances(_unit_rows(work, x), _unit_rows(work, y), metric, argument), read
    )


def faiss_index(work: Pairs) -> tuple[Any, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    import faiss

    metric, argument, read = _faiss_metric(work)
    x, y = _unit_rows(work, work.x), _unit_rows(work, work.corpus)
    index = faiss.IndexFlat(y.shape[1], metric)
    index.metric_arg = argument
    index.add(y)
    return index, x, read


@peer("FAISS")
def faiss_nearest(work: Nearest, bench: Bench) -> Contender:
    index, x, read = faiss_index(work)
    # It has no search of rows among themselves: the custom is to ask for one more and drop the first.
    own = int(work.y is None)
    return Contender(
        lambda: index.search(x, work.k + own), lambda found: (read(found[0][:, own:]), found[1][:, own:])
    )


@peer("FAISS")
def faiss_within(work: Within, bench: Bench) -> Contender:
    index, x, read = faiss_index(work)
    bound = 1 - work.radius if work.metric == "cosine" else work.radius**2
    return Contender(
        lambda: index.range_search(x, bound), lambda found: (read(found[1]), found[2], found[0].astype(int))
    )


def _numkong_rows(work: Pairs) -> tuple[np.ndarray, np.ndarray, str, dict[str, str]]:
    if work.metric == "tanimoto":
        return work.x.packed, work.corpus.packed, "jaccard", {"dtype": "uint1"}
    x, y = (np.ascontiguousarray(rows) for rows in (work.x, work.corpus))
    return x, y, {"cosine": "angular"}.get(work.metric, work.metric), {}


@peer("NumKong")
def numkong_matrix(work: Matrix, bench: Bench) -> Contender:
    import numkong

    x, y, name, keywords = _numkong_rows(work)
    # It is several times faster writing its own result type into an array that NumPy allocated.
    dtype = "float32" if x.dtype == np.uint8 else "float64"

    def read(matrix: np.ndarray) -> np.ndarray:
        return matrix if dtype == "float32" else narrowed(work, matrix)[0]

    if len(x) * len(y) < THREADED_PAIRS:
        return Contender(lambda: np.asarray(numkong.cdist(x, y, name, out_dtype=dtype, **keywords)), read)
    threaded = _on_every_core(
        work, bench, dtype, lambda rows, out: numkong.cdist(x[rows], y, name, out=out, **keywords)
    )
    return Contender(threaded.call, read)


def smallest(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argpartition(matrix, k - 1, axis=1)[:, :k]
    values = np.take_along_axis(matrix, indices, axis=1)
    order = np.argsort(values, axis=1)
    return np.take_along_axis(values, order, axis=1), np.take_along_axis(indices, order, axis=1)


@peer("NumKong")
def numkong_nearest_bits(work: Nearest, bench: Bench) -> Contender:
    import numkong

    x, y = work.x.packed, numkong.hammings_pack(work.corpus.packed)
    pool = bench.cleanup.enter_context(ThreadPoolExecutor(bench.threads))

    def search(start: int) -> tuple[np.ndarray, np.ndarray]:
        return smallest(np.asarray(numkong.jaccards_packed(x[start : start + QUERY_BLOCK], y)), work.k)

    starts = range(0, len(x), QUERY_BLOCK)
    return Contender(lambda: [np.vstack(side) for side in zip(*pool.map(search, starts), strict=True)])


@peer("NumKong")
def numkong_nearest_of_few(work: Nearest, bench: Bench) -> Contender:
    import numkong

    x, y, name, keywords = _numkong_rows(work)

    # Its own threads do not help when one side has few rows.
    pool = bench.cleanup.enter_context(ThreadPoolExecutor(bench.threads))
    parts, dtype = np.array_split(y, bench.threads), np.result_type(x.dtype, np.float32).name

    def distances(part: np.ndarray) -> np.ndarray:
        return np.asarray(numkong.cdist(x, part, name, out_dtype=dtype, **keywords))

    def search() -> tuple[np.ndarray, np.ndarray]:
        if len(x) * len(y) < THREADED_PAIRS:
            return smallest(distances(y), work.k)
        return smallest(np.hstack(list(pool.map(distances, parts))), work.k)

    return Contender(search)


@peer("gower")
def gower_matrix(work: Matrix, bench: Bench) -> Contender:
    import gower

    nominal = np.isin(np.arange(work.x.shape[1]), NOMINAL_COLUMNS)
    return Contender(lambda: gower.gower_matrix(work.x, work.y, cat_features=nominal))
