"""Which peers a case has. They follow from what it computes, so that no row can leave out a strong one."""

from __future__ import annotations

from benchmarks.case import Peer
from benchmarks.peers import calls, compiled, cpu, tensors

# Up to here a matrix product gains little, so trees and fused loops compete with it.
FEW_FEATURES = 32
# Up to here a search is bound by reading the corpus, so a plain vectorised scan competes with a product.
FEW_QUERIES = 16

MINKOWSKI = {"euclidean", "manhattan", "chebyshev", "minkowski"}
PRODUCTS = {"euclidean", "sqeuclidean", "cosine"}
SETS = {"jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule"}
IN_SCIPY = {
    *MINKOWSKI,
    *PRODUCTS,
    *SETS,
    *("hamming", "correlation", "seuclidean", "mahalanobis", "canberra", "braycurtis", "jensenshannon"),
}
# For other measures, scikit-learn only calls SciPy.
IN_SKLEARN = {"euclidean", "cosine", "manhattan", "nan_euclidean", "haversine"}


def peers_of(
    call: str, metric: str, *, on: str, queries: int, width: int, dtype: str = "float32"
) -> list[Peer]:
    """`call` is a key of `benchmarks.cases.sweep.WORKS`, or "gradient"."""
    host, narrow = on == "cpu", width <= FEW_FEATURES
    # FAISS has no float64, which is also the precision in which 64-bit integers are compared.
    faiss = host and dtype not in ("float64", "int64") and metric in cpu.FAISS_METRICS
    in_torch = metric in MINKOWSKI or metric == "cosine" or (metric == "tanimoto" and not host)
    fused = metric in compiled.FORMULAS and (narrow or metric not in PRODUCTS)
    by_squares = metric in ("euclidean", "cosine")
    searches = {
        tensors.torch_nearest: in_torch,
        calls.scipy_tree: host and narrow and metric in MINKOWSKI,
        # On a CPU, FAISS and scikit-learn search in this way.
        tensors.torch_nearest_by_product: not host and metric == "euclidean",
        tensors.flashlib_nearest: not host and by_squares,
        tensors.keops_nearest: not host and (metric == "manhattan" or (narrow and by_squares)),
    }
    unbatched_searches = searches | {
        cpu.faiss_nearest: faiss,
        # Its cosine search is not fused: it stores blocks of the matrix, as torch does, but more slowly.
        cpu.sklearn_nearest: host and metric in MINKOWSKI,
        cpu.numkong_nearest_of_few: host and by_squares and queries <= FEW_QUERIES,
        cpu.numkong_nearest_bits: host and metric == "tanimoto",
        calls.faiss_binary: host and metric == "hamming_count",
    }
    matrices = {tensors.torch_matrix: in_torch, compiled.matrix: fused}
    squareforms = {calls.scipy_squareform: host}
    candidates = {
        "cdist": matrices
        | {
            cpu.faiss_matrix: faiss,
            cpu.scipy_matrix: host and metric in IN_SCIPY,
            cpu.sklearn_matrix: host and metric in IN_SKLEARN,
            cpu.numpy_matrix: host and metric in ("cosine", "correlation"),
            cpu.numkong_matrix: host and metric in (*PRODUCTS, "tanimoto"),
            cpu.gower_matrix: host and metric == "gower",
        },
        "batched-cdist": matrices,
        "grouped-cdist": {calls.scipy_by_group: host, calls.torch_by_group: True},
        "gradient": {tensors.torch_gradient: True, compiled.gradient: fused},
        "similarity": {
            calls.torch_similarities: True,
            calls.sklearn_similarities: host,
            cpu.numpy_matrix: host,
        },
        "pdist": {
            calls.scipy_condensed: host,
            calls.torch_condensed: metric in MINKOWSKI,
            calls.torch_triangle: by_squares,
            compiled.triangle: fused,
        },
        "paired": {calls.torch_paired: True, calls.sklearn_paired: host},
        "to-square": squareforms | {calls.torch_to_square: True},
        "to-condensed": squareforms,
        "pack_bits": {calls.numpy_packing: host},
        "knn": unbatched_searches,
        "knn-similarity": unbatched_searches,
        "batched-knn": searches,
        "knn-mask": {calls.torch_filtered: True, calls.faiss_masked: faiss},
        "knn-exclude": {calls.torch_filtered: True},
        "within": {cpu.faiss_within: faiss, cpu.sklearn_within: host and (metric in MINKOWSKI or not faiss)},
        "index-add": {calls.faiss_growing: faiss},
    }[call]
    return [peer for peer, competes in candidates.items() if competes]
