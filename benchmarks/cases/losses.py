"""Losses over all pairs of a batch, forward and backward, for which plain torch holds the matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Work, peer

TEMPERATURE, BLUR = 0.07, 0.05


@dataclass
class Loss(Work):
    x: np.ndarray
    y: np.ndarray
    reduced: Callable
    plain: Callable

    def differentiating(self, bench, loss):
        import torch

        x, y = (bench.tensor(rows).requires_grad_() for rows in (self.x, self.y))
        return Contender(lambda: torch.autograd.grad(loss(x, y), (x, y)))

    def ours(self, bench):
        return self.differentiating(bench, self.reduced)

    def check(self, result):
        import torch

        rows = [torch.as_tensor(each).double().requires_grad_() for each in (self.x, self.y)]
        pairs = zip(result, torch.autograd.grad(self.plain(*rows), rows), strict=True)
        error = max(float((found.cpu() - true).norm() / true.norm()) for found, true in pairs)
        return Accuracy(error, error <= 1e-4)


@peer("torch")
def torch_loss(work, bench):
    return work.differentiating(bench, work.plain)


def unit(rows):
    return rows / rows.norm(dim=1, keepdim=True)


def info_nce(x, y, metric="dot"):
    x, y = (unit(x), unit(y)) if metric == "dot" else (x, y)
    every = xd.reduce(x, y, metric, similarity=True, op="logsumexp", kernel=lambda xp, s: s / TEMPERATURE)
    return (every - xd.paired(x, y, metric, similarity=True) / TEMPERATURE).mean()


def plain_info_nce(x, y):
    import torch

    logits = (unit(x) / TEMPERATURE) @ unit(y).T
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(x), device=x.device))


def softmin(x, y):
    return xd.reduce(x, y, "sqeuclidean", op="logsumexp", kernel=lambda xp, d: -d / BLUR).mean()


def plain_softmin(x, y):
    return ((x @ (2 / BLUR * y).T - y.square().sum(1) / BLUR).logsumexp(1) - x.square().sum(1) / BLUR).mean()


def loss(name, title, rows, width, reduced, plain, target):
    return Case(
        f"losses/{name}",
        f"{title}, forward and backward, {rows:,}² × {width}",
        lambda bench: Loss(*data.gaussian(bench, rows, rows, width), reduced, plain),
        [torch_loss],
        target,
    )


CASES = [
    loss("info-nce", "InfoNCE", 8192, 384, info_nce, plain_info_nce, 1.3),
    loss(
        "info-nce-cosine",
        "InfoNCE by cosine",
        8192,
        384,
        lambda *a: info_nce(*a, "cosine"),
        plain_info_nce,
        1.3,
    ),
    loss("softmin", "A step of Sinkhorn", 8192, 3, softmin, plain_softmin, 2),
]
