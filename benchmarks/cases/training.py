"""A forward and a backward pass, as in a training loop."""

from dataclasses import dataclass

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Work, peer
from benchmarks.peers import tensors
from benchmarks.works import Gradient

WIDTH = 128


def matrix(on, metric, rows, target, peers=(tensors.torch_gradient,)):
    return Case(
        f"training/{metric}-{rows}",
        f"{metric.capitalize()} forward and backward, {rows:,}² × {WIDTH}",
        lambda bench: Gradient(*data.gaussian(bench, rows, rows, WIDTH), metric),
        peers,
        target,
        on=on,
    )


def torch_chamfer(x, y):
    import torch

    distances = torch.cdist(x, y)
    return distances.min(-1).values.mean() + distances.min(-2).values.mean()


@dataclass
class Chamfer(Work):
    """The mean distance from each point to the nearest of the other cloud, and its gradient."""

    x: np.ndarray
    y: np.ndarray

    def differentiating(self, bench, loss):
        import torch

        x, y = (bench.tensor(clouds).requires_grad_() for clouds in (self.x, self.y))
        return Contender(lambda: torch.autograd.grad(loss(x, y), (x, y)))

    def ours(self, bench):
        return self.differentiating(
            bench, lambda x, y: xd.knn(x, y, k=1).values.mean() + xd.knn(y, x, k=1).values.mean()
        )

    def check(self, result):
        import torch

        x, y = (torch.as_tensor(clouds[0]).double().requires_grad_() for clouds in (self.x, self.y))
        (true,) = torch.autograd.grad(torch_chamfer(x, y) / len(self.x), x)
        error = float((result[0][0].cpu() - true).norm() / true.norm())
        return Accuracy(error, error <= 1e-4)


@peer("torch")
def torch_clouds(work, bench):
    return work.differentiating(bench, torch_chamfer)


def chamfer(on, batches, points):
    def build(bench):
        shape = (2, batches, bench.rows(points), 3)
        return Chamfer(*np.random.default_rng(0).normal(size=shape).astype("float32"))

    title = f"Chamfer loss and its gradient, {batches} clouds of {points:,} points"
    return Case("training/chamfer", title, build, (torch_clouds,), 2, on=on)


CASES = [
    matrix("cpu", "manhattan", 4096, 4, (tensors.compiled_manhattan_gradient, tensors.torch_gradient)),
    *(
        matrix(on, metric, rows, 1.5 if rows == 4096 else 1)
        for on in ("cpu", "gpu")
        for metric in ("euclidean", "cosine")
        for rows in (4096, 1024, 256)
    ),
    chamfer("cpu", 16, 1024),
    chamfer("gpu", 64, 2048),
]
