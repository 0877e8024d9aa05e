"""Peers that take torch tensors, on the CPU or on a GPU. TF32 stays off, as it is by default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import xpdist as xd
from benchmarks.bench import Bench
from benchmarks.case import Contender, peer
from benchmarks.works import Gradient, Matrix, Nearest, Pairs

# Entries of the matrix at a time, where a search has to be built from one.
CPU_ENTRIES, GPU_ENTRIES = 2**21, 2**30


def tensors_of(work: Pairs, bench: Bench) -> tuple[Any, Any]:
    """Bits are unpacked to float16 off the clock, at 16 times their size."""
    import torch

    def tensor(rows: Any) -> Any:
        if not isinstance(rows, xd.Bits):
            return bench.tensor(rows)
        packed = bench.tensor(rows.packed)
        shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
        return ((packed[..., None] >> shifts) & 1).flatten(1).half()

    return tensor(work.x), tensor(work.corpus)


def floats(work: Pairs, rows: Any) -> Any:
    """In the precision in which xpdist works on them."""
    if isinstance(work.x, xd.Bits) or (rows.is_floating_point() and rows.itemsize >= 4):
        return rows
    return rows.float() if rows.itemsize < 4 else rows.double()


def unit_rows(work: Pairs, rows: Any) -> Any:
    import torch

    rows = floats(work, rows)
    return torch.nn.functional.normalize(rows, dim=-1) if work.metric == "cosine" else rows


def _tanimoto(x: Any, y: Any, y_counts: Any) -> Any:
    # Counts up to 2048 are exact in float16.
    both = (x @ y.T).float()
    return both / (x.sum(1).float()[:, None] + y_counts - both)


def eager_matrix(work: Pairs) -> Callable[[Any, Any], Any]:
    import torch

    if work.metric == "cosine":
        return lambda x, y: 1 - unit_rows(work, x) @ unit_rows(work, y).T
    order = work.order
    if work.x.dtype.kind != "f":
        return lambda x, y: torch.cdist(floats(work, x), floats(work, y), order)
    return lambda x, y: torch.cdist(x, y, order)


@peer("torch")
def torch_matrix(work: Matrix, bench: Bench) -> Contender:
    x, y = tensors_of(work, bench)
    if work.metric == "tanimoto":
        return Contender(lambda: _tanimoto(x, y, y.sum(1).float()), lambda similarities: 1 - similarities)
    matrix = eager_matrix(work)
    return Contender(lambda: matrix(x, y))


@peer("torch")
def torch_gradient(work: Gradient, bench: Bench) -> Contender:
    return work.differentiating(bench, eager_matrix(work))


def _without_own(work: Nearest, values: Any, indices: Any) -> tuple[Any, Any]:
    """Among rows themselves, the custom is to ask for one more neighbour and drop the first."""
    own = int(work.y is None)
    return values[..., own:], indices[..., own:]


@peer("torch")
def torch_nearest(work: Nearest, bench: Bench) -> Contender:
    import torch

    (x, corpus), k = tensors_of(work, bench), work.k + (work.y is None)
    fits = len(x) * len(corpus) <= (GPU_ENTRIES if bench.on_gpu else CPU_ENTRIES)
    if x.ndim > 2 or (fits and work.metric not in ("cosine", "tanimoto")):
        matrix = eager_matrix(work)
        return Contender(
            lambda: matrix(x, corpus).topk(k, largest=False), lambda found: _without_own(work, *found)
        )
    prepared = unit_rows(work, corpus) if work.indexed else None
    similar, (n, m) = work.metric in ("cosine", "tanimoto"), (len(x), len(corpus))
    # A GPU is fastest on whole rows of the matrix, and a CPU on tiles that stay in its cache.
    rows, columns = (max(GPU_ENTRIES // m, 1), m) if bench.on_gpu else (n, max(CPU_ENTRIES // n, 8 * k))

    def search() -> list[Any]:
        y = unit_rows(work, corpus) if prepared is None else prepared
        counts = y.sum(1).float() if work.metric == "tanimoto" else None

        def best_in(queries: Any, start: int) -> tuple[Any, Any]:
            part = slice(start, start + columns)
            if counts is not None:
                scores = _tanimoto(queries, y[part], counts[part])
            else:
                scores = queries @ y[part].T if similar else torch.cdist(queries, y[part], work.order)
            values, indices = scores.topk(min(k, scores.shape[1]), largest=similar)
            return values, indices + start if start else indices

        def best(queries: Any) -> tuple[Any, Any]:
            lists = [best_in(queries, start) for start in range(0, m, columns)]
            if len(lists) == 1:
                return lists[0]
            values, indices = (torch.cat(side, dim=1) for side in zip(*lists, strict=True))
            values, places = values.topk(k, largest=similar)
            return values, indices.gather(1, places)

        return [torch.cat(side) for side in zip(*map(best, unit_rows(work, x).split(rows)), strict=True)]

    return Contender(
        search, lambda found: _without_own(work, 1 - found[0] if similar else found[0], found[1])
    )


def _from_squares(work: Nearest) -> Callable[[Any], Any]:
    """Reads squared Euclidean distances, which between unit rows are twice the cosine distance."""
    return lambda found: _without_own(
        work, found[0] / 2 if work.metric == "cosine" else found[0].clamp(min=0).sqrt(), found[1]
    )


@peer("torch.addmm")
def torch_nearest_by_product(work: Nearest, bench: Bench) -> Contender:
    """`torch.cdist` copies the corpus and takes the root of every entry, which a search does not need."""
    import torch

    (queries, corpus), k = tensors_of(work, bench), work.k + (work.y is None)
    step = max((GPU_ENTRIES if bench.on_gpu else CPU_ENTRIES) // corpus.shape[:-1].numel(), 1)
    add_product = torch.addmm if corpus.ndim == 2 else torch.baddbmm

    def prepare() -> tuple[Any, Any]:
        y = floats(work, corpus)
        return y.mT, torch.linalg.vector_norm(y, dim=-1).square().unsqueeze(-2)

    prepared = prepare() if work.indexed else None

    def search() -> list[Any]:
        x, (columns, squares) = floats(work, queries), prepared or prepare()
        lists = [
            add_product(squares, block, columns, alpha=-2).topk(k, largest=False)
            for block in x.split(step, dim=-2)
        ]
        values, indices = (torch.cat(side, dim=-2) for side in zip(*lists, strict=True))
        return [values + x.square().sum(-1, keepdim=True), indices]

    return Contender(search, _from_squares(work))


@peer("flashlib")
def flashlib_nearest(work: Nearest, bench: Bench) -> Contender:
    from flashlib import flash_knn

    (x, corpus), k = tensors_of(work, bench), work.k + (work.y is None)
    prepared = unit_rows(work, corpus) if work.indexed else None
    return Contender(
        lambda: flash_knn(unit_rows(work, x), unit_rows(work, corpus) if prepared is None else prepared, k),
        _from_squares(work),
        compiles=True,
    )


@peer("KeOps")
def keops_nearest(work: Nearest, bench: Bench) -> Contender:
    from pykeops.torch import LazyTensor

    (x, y), k = tensors_of(work, bench), work.k + (work.y is None)

    def search() -> Any:
        a, b = (unit_rows(work, rows).contiguous() for rows in (x, y))
        differences = LazyTensor(a[..., :, None, :]) - LazyTensor(b[..., None, :, :])
        terms = differences.abs() if work.metric == "manhattan" else differences**2
        return terms.sum(-1).Kmin_argKmin(k, dim=x.ndim - 1)

    if work.metric == "manhattan":
        return Contender(search, lambda found: _without_own(work, *found), compiles=True)
    return Contender(search, _from_squares(work), compiles=True)
