"""Peers for the work in `benchmarks.calls`, and the trees that search rows of few features."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks import calls
from benchmarks.bench import Bench
from benchmarks.case import Contender, peer
from benchmarks.peers.cpu import faiss_index, narrowed
from benchmarks.peers.tensors import CPU_ENTRIES, GPU_ENTRIES, eager_matrix, tensors_of, unit_rows
from benchmarks.truth import SCIPY_NAMES
from benchmarks.works import Nearest


@peer("scikit-learn")
def sklearn_similarities(work: calls.Similarities, bench: Bench) -> Contender:
    from sklearn.metrics.pairwise import cosine_similarity, linear_kernel

    kernel = linear_kernel if work.metric == "dot" else cosine_similarity
    return Contender(lambda: kernel(work.x, work.y), work.as_distances)


@peer("torch")
def torch_similarities(work: calls.Similarities, bench: Bench) -> Contender:
    x, y = tensors_of(work, bench)
    return Contender(lambda: unit_rows(work, x) @ unit_rows(work, y).T, work.as_distances)


@peer("SciPy")
def scipy_condensed(work: calls.Condensed, bench: Bench) -> Contender:
    from scipy.spatial.distance import pdist

    return Contender(lambda: pdist(work.x, SCIPY_NAMES.get(work.metric, work.metric), **work.params))


@peer("torch")
def torch_condensed(work: calls.Condensed, bench: Bench) -> Contender:
    import torch

    x, order = tensors_of(work, bench)[0], work.order
    return Contender(lambda: torch.pdist(x, order))


@peer("torch matrix")
def torch_triangle(work: calls.Condensed, bench: Bench) -> Contender:
    """`torch.pdist` uses no matrix product, so it can be quicker to compute both triangles."""
    import torch

    x, matrix = tensors_of(work, bench)[0], eager_matrix(work)
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    upper = rows * len(x) + columns
    return Contender(lambda: matrix(x, x).take(upper))


@peer("scikit-learn")
def sklearn_paired(work: calls.Paired, bench: Bench) -> Contender:
    from sklearn.metrics.pairwise import paired_distances

    return Contender(lambda: paired_distances(work.x, work.y, metric=work.metric))


@peer("torch")
def torch_paired(work: calls.Paired, bench: Bench) -> Contender:
    import torch

    x, y = tensors_of(work, bench)
    if work.metric == "cosine":
        return Contender(lambda: torch.cosine_similarity(x, y), lambda similarities: 1 - similarities)
    order = work.order
    return Contender(lambda: torch.linalg.vector_norm(x - y, order, dim=1))


@peer("SciPy")
def scipy_squareform(work: calls.ToSquare, bench: Bench) -> Contender:
    from scipy.spatial.distance import squareform

    given = work.forms[0]
    return Contender(lambda: squareform(given))


@peer("torch")
def torch_to_square(work: calls.ToSquare, bench: Bench) -> Contender:
    import torch

    condensed, n = bench.tensor(work.forms[0]), len(work.x)

    def square() -> Any:
        upper = condensed.new_zeros(n, n)
        upper[tuple(torch.triu_indices(n, n, 1, device=upper.device))] = condensed
        return upper + upper.T

    return Contender(square)


@peer("NumPy")
def numpy_packing(work: calls.Packing, bench: Bench) -> Contender:
    return Contender(lambda: np.packbits(work.x != 0 if work.x.dtype.kind == "f" else work.x, axis=1))


@peer("FAISS")
def faiss_masked(work: calls.Masked, bench: Bench) -> Contender:
    import faiss

    index, x, read = faiss_index(work)
    bitmap = np.packbits(work.mask, bitorder="little")
    return Contender(
        lambda: index.search(x, work.k, params=faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bitmap))),
        lambda found: (read(found[0]), found[1]),
    )


@peer("torch")
def torch_filtered(work: calls.Masked, bench: Bench) -> Contender:
    import torch

    (x, y), matrix = tensors_of(work, bench), eager_matrix(work)
    barred = bench.tensor(~work.allowed(np.arange(len(x)))).expand(len(x), -1)
    step = max((GPU_ENTRIES if bench.on_gpu else CPU_ENTRIES) // len(y), 64)

    def best(queries: Any, own: Any) -> Any:
        return matrix(queries, y).masked_fill_(own, torch.inf).topk(work.k, largest=False)

    return Contender(
        lambda: [torch.cat(side) for side in zip(*map(best, x.split(step), barred.split(step)), strict=True)]
    )


@peer("FAISS")
def faiss_growing(work: calls.Growing, bench: Bench) -> Contender:
    import faiss

    def grow() -> Any:
        index = faiss.IndexFlatL2(work.y.shape[1])
        for rows in np.array_split(work.y, work.parts):
            index.add(rows)
            found = index.search(work.x, work.k)
        return found

    return Contender(grow, lambda found: (np.sqrt(found[0]), found[1]))


@peer("SciPy KDTree")
def scipy_tree(work: Nearest, bench: Bench) -> Contender:
    """The tree is built on the clock, unless xpdist has an `Index`."""
    from scipy.spatial import KDTree

    def build(corpus: np.ndarray) -> Any:
        return KDTree(corpus, balanced_tree=False, compact_nodes=False)

    built, own, order = build(work.corpus) if work.indexed else None, int(work.y is None), work.order
    ranks = range(1 + own, work.k + 1 + own)

    def search(x: np.ndarray, corpus: np.ndarray) -> Any:
        return (built or build(corpus)).query(x, ranks, p=order, workers=bench.threads)

    if work.x.ndim > 2:
        return Contender(
            lambda: list(map(search, work.x, work.corpus)),
            lambda found: narrowed(work, *map(np.stack, zip(*found, strict=True))),
        )
    return Contender(lambda: search(work.x, work.corpus), lambda found: narrowed(work, *found))


@peer("FAISS")
def faiss_binary(work: Nearest, bench: Bench) -> Contender:
    import faiss

    index = faiss.IndexBinaryFlat(work.y.n_bits)
    index.add(work.y.packed)
    return Contender(
        lambda: index.search(work.x.packed, work.k), lambda found: (found[0].astype(np.float32), found[1])
    )


@peer("SciPy")
def scipy_by_group(work: calls.Grouped, bench: Bench) -> Contender:
    from scipy.spatial.distance import cdist

    return work.looping(lambda x, y: cdist(x, y, SCIPY_NAMES[work.metric]))


@peer("torch")
def torch_by_group(work: calls.Grouped, bench: Bench) -> Contender:
    return work.looping(eager_matrix(work), bench.tensor)
