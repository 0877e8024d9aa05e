"""Each measure as plain torch code, fused by `torch.compile`: what a user would write for speed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks.bench import Bench
from benchmarks.case import Contender, peer
from benchmarks.data import NOMINAL_COLUMNS
from benchmarks.peers.tensors import floats, tensors_of, unit_rows
from benchmarks.works import Gradient, Matrix, Pairs

Formula = Callable[[Any, Any, Pairs], Any]


def _broadcast(formula: Formula) -> Formula:
    """`formula` is given every pair of rows, and reduces the last axis."""
    return lambda x, y, work: formula(x[..., :, None, :], y[..., None, :, :], work)


def _counted(formula: Callable[[Any, Any, Any, int], Any]) -> Formula:
    """`formula` is given the features in both sets, in the first only, in the second only, and in all."""

    def matrix(x: Any, y: Any, work: Pairs) -> Any:
        both = x @ y.T
        return formula(both, x.sum(1)[:, None] - both, y.sum(1) - both, x.shape[1])

    return matrix


def _mean_of_known(terms: Any) -> Any:
    known = terms == terms
    return terms.where(known, 0).sum(-1) / known.to(terms.dtype).sum(-1)


def _jensenshannon(a: Any, b: Any, work: Pairs) -> Any:
    a, b = a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)
    mean = (a + b) / 2
    return ((a * (a / mean).log() + b * (b / mean).log()).sum(-1) / 2).sqrt()


def _haversine(a: Any, b: Any, work: Pairs) -> Any:
    # Float32 loses the accuracy between points that are nearly opposite.
    dtype, a, b = a.dtype, a.double(), b.double()
    north, east = (((a[..., axis] - b[..., axis]) / 2).sin() ** 2 for axis in (0, 1))
    return 2 * (north + a[..., 0].cos() * b[..., 0].cos() * east).sqrt().asin().to(dtype)


def _yule(both: Any, first: Any, second: Any, width: int) -> Any:
    crossed = first * second
    return (2 * crossed / (both * (width - both - first - second) + crossed)).nan_to_num()


def _gower(a: Any, b: Any, work: Pairs) -> Any:
    # With numbers scaled to a range of 1 and labels as whole numbers, one term serves both.
    return _mean_of_known((a - b).abs().clamp(max=1))


_EUCLIDEAN = _broadcast(lambda a, b, _: ((a - b) ** 2).sum(-1).sqrt())
_GOWER_WITHOUT_GAPS = _broadcast(lambda a, b, _: (a - b).abs().clamp(max=1).mean(-1))

FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("euclidean", "seuclidean", "mahalanobis"), _EUCLIDEAN),
    "sqeuclidean": _broadcast(lambda a, b, _: ((a - b) ** 2).sum(-1)),
    "cosine": _broadcast(lambda a, b, work: 1 - (unit_rows(work, a) * unit_rows(work, b)).sum(-1)),
    "manhattan": _broadcast(lambda a, b, _: (a - b).abs().sum(-1)),
    "chebyshev": _broadcast(lambda a, b, _: (a - b).abs().amax(-1)),
    "minkowski": _broadcast(lambda a, b, work: ((a - b).abs() ** work.order).sum(-1) ** (1 / work.order)),
    "canberra": _broadcast(lambda a, b, _: ((a - b).abs() / (a.abs() + b.abs())).sum(-1)),
    "braycurtis": _broadcast(lambda a, b, _: (a - b).abs().sum(-1) / (a + b).abs().sum(-1)),
    "ruzicka": _broadcast(lambda a, b, _: 1 - a.minimum(b).sum(-1) / a.maximum(b).sum(-1)),
    "hamming": _broadcast(lambda a, b, _: (a != b).to(a.dtype).mean(-1)),
    "nan_euclidean": _broadcast(lambda a, b, _: (_mean_of_known((a - b) ** 2) * a.shape[-1]).sqrt()),
    "jensenshannon": _broadcast(_jensenshannon),
    "haversine": _broadcast(_haversine),
    "gower": _broadcast(_gower),
    "jaccard": _counted(lambda both, a, b, width: (a + b) / (both + a + b)),
    "dice": _counted(lambda both, a, b, width: (a + b) / (2 * both + a + b)),
    "rogerstanimoto": _counted(lambda both, a, b, width: 2 * (a + b) / (width + a + b)),
    "russellrao": _counted(lambda both, a, b, width: 1 - both / width),
    "sokalsneath": _counted(lambda both, a, b, width: 2 * (a + b) / (both + 2 * (a + b))),
    "yule": _counted(_yule),
}


def _compiled(formula: Formula, work: Pairs) -> Callable[[Any, Any], Any]:
    import torch

    torch.compiler.reset()
    return torch.compile(lambda x, y: formula(floats(work, x), floats(work, y), work), dynamic=False)


def _scaled(work: Matrix, name: str) -> Matrix:
    """Applies what a measure learns from the rows. That is done off the clock, in the peer's favour."""
    if name not in ("gower", "seuclidean", "mahalanobis"):
        return work
    rows, dtype = work.learnt_from().astype(float), work.x.dtype
    if name == "mahalanobis":
        whitening = np.linalg.cholesky(np.linalg.inv(np.cov(rows.T)))
        return Matrix(*((side @ whitening).astype(dtype) for side in (work.x, work.corpus)))
    scales = rows.std(axis=0, ddof=1)
    if name == "gower":
        nominal = np.isin(np.arange(rows.shape[1]), NOMINAL_COLUMNS)
        scales = np.where(nominal, 1, np.nanmax(rows, axis=0) - np.nanmin(rows, axis=0))
    return Matrix(*((side / scales).astype(dtype) for side in (work.x, work.corpus)))


@peer("torch.compile")
def matrix(work: Matrix, bench: Bench) -> Contender:
    name = work.metric.info.name if isinstance(work.metric, xd.Measure) else work.metric
    complete = name == "gower" and not np.isnan(work.learnt_from()).any()
    x, y = tensors_of(_scaled(work, name), bench)
    compiled = _compiled(_GOWER_WITHOUT_GAPS if complete else FORMULAS[name], work)
    return Contender(lambda: compiled(x, y), compiles=True)


@peer("torch.compile")
def triangle(work: Pairs, bench: Bench) -> Contender:
    """The whole matrix, whose upper triangle is taken off the clock."""
    return replace(matrix.set_up(work, bench), read=lambda square: square[~np.tri(len(square), dtype=bool)])


@peer("torch.compile")
def gradient(work: Gradient, bench: Bench) -> Contender:
    return work.differentiating(bench, _compiled(FORMULAS[work.metric], work), compiles=True)
