"""Peers that take torch tensors, on the CPU or on a GPU. TF32 stays off, as it is by default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks.bench import Bench
from benchmarks.case import Contender, peer
from benchmarks.data import NOMINAL_COLUMNS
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


def _floats(work: Pairs, rows: Any) -> Any:
    """In the precision in which xpdist works on them."""
    if isinstance(work.x, xd.Bits) or (rows.is_floating_point() and rows.itemsize >= 4):
        return rows
    return rows.float() if rows.itemsize < 4 else rows.double()


def unit_rows(work: Pairs, rows: Any) -> Any:
    import torch

    rows = _floats(work, rows)
    return torch.nn.functional.normalize(rows) if work.metric == "cosine" else rows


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
        return lambda x, y: torch.cdist(_floats(work, x), _floats(work, y), order)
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


@peer("torch")
def torch_nearest(work: Nearest, bench: Bench) -> Contender:
    import torch

    x, corpus = tensors_of(work, bench)
    prepared = unit_rows(work, corpus) if work.indexed else None
    similar, (n, m) = work.metric in ("cosine", "tanimoto"), (len(x), len(corpus))
    # A GPU is fastest on whole rows of the matrix, and a CPU on tiles that stay in its cache.
    rows, columns = (max(GPU_ENTRIES // m, 1), m) if bench.on_gpu else (n, max(CPU_ENTRIES // n, 8 * work.k))

    def search() -> list[Any]:
        y = unit_rows(work, corpus) if prepared is None else prepared
        counts = y.sum(1).float() if work.metric == "tanimoto" else None

        def best_in(queries: Any, start: int) -> tuple[Any, Any]:
            part = slice(start, start + columns)
            if counts is not None:
                scores = _tanimoto(queries, y[part], counts[part])
            else:
                scores = queries @ y[part].T if similar else torch.cdist(queries, y[part], work.order)
            values, indices = scores.topk(min(work.k, scores.shape[1]), largest=similar)
            return values, indices + start if start else indices

        def best(queries: Any) -> tuple[Any, Any]:
            lists = [best_in(queries, start) for start in range(0, m, columns)]
            if len(lists) == 1:
                return lists[0]
            values, indices = (torch.cat(side, dim=1) for side in zip(*lists, strict=True))
            values, places = values.topk(work.k, largest=similar)
            return values, indices.gather(1, places)

        return [torch.cat(side) for side in zip(*map(best, unit_rows(work, x).split(rows)), strict=True)]

    return Contender(search, lambda found: (1 - found[0] if similar else found[0], found[1]))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _manhattan(x: Any, y: Any) -> Any:
    return (x[:, None] - y[None]).abs().sum(-1)


@peer("torch.compile")
def compiled_manhattan(work: Matrix, bench: Bench) -> Contender:
    (x, y), matrix = tensors_of(work, bench), _compiled(_manhattan)
    return Contender(lambda: matrix(x, y), compiles=True)


@peer("torch.compile")
def compiled_manhattan_gradient(work: Gradient, bench: Bench) -> Contender:
    return work.differentiating(bench, _compiled(_manhattan), compiles=True)


@peer("torch.compile")
def compiled_gower(work: Matrix, bench: Bench) -> Contender:
    def gower(x: Any, y: Any) -> Any:
        # With numbers scaled to a range of 1 and labels as whole numbers, one term serves both.
        terms = (x[:, None] - y[None]).abs().clamp(max=1)
        known = terms == terms
        return terms.where(known, 0).sum(-1) / known.to(terms.dtype).sum(-1)

    rows = work.learnt_from()
    ranges = np.nanmax(rows, axis=0) - np.nanmin(rows, axis=0)
    ranges[NOMINAL_COLUMNS] = 1
    x, y, matrix = bench.tensor(work.x / ranges), bench.tensor(work.corpus / ranges), _compiled(gower)
    return Contender(lambda: matrix(x, y), compiles=True)


def _from_squares(work: Pairs) -> Callable[[Any], Any]:
    """Reads squared Euclidean distances, which between unit rows are twice the cosine distance."""
    return lambda found: (found[0] / 2 if work.metric == "cosine" else found[0].sqrt(), found[1])


@peer("flashlib")
def flashlib_nearest(work: Nearest, bench: Bench) -> Contender:
    from flashlib import flash_knn

    x, y = tensors_of(work, bench)
    return Contender(
        lambda: flash_knn(unit_rows(work, x), unit_rows(work, y), work.k), _from_squares(work), compiles=True
    )


@peer("KeOps")
def keops_nearest(work: Nearest, bench: Bench) -> Contender:
    from pykeops.torch import LazyTensor

    x, y = tensors_of(work, bench)

    def search() -> Any:
        differences = LazyTensor(unit_rows(work, x)[:, None, :]) - LazyTensor(unit_rows(work, y)[None, :, :])
        terms = differences.abs() if work.metric == "manhattan" else differences**2
        return terms.sum(-1).Kmin_argKmin(work.k, dim=1)

    return Contender(search, tuple if work.metric == "manhattan" else _from_squares(work), compiles=True)
