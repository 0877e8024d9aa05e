"""A forward and a backward pass, as in a training loop."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Work, peer
from benchmarks.peers.families import peers_of
from benchmarks.works import Gradient

WIDTH = 128


def matrix(on, metric, rows, target):
    return Case(
        f"training/{metric}-{rows}",
        f"{metric.capitalize()} forward and backward, {rows:,}² × {WIDTH}",
        lambda bench: Gradient(*data.gaussian(bench, rows, rows, WIDTH), metric),
        peers_of("gradient", metric, on=on, queries=rows, width=WIDTH),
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


def chamfer_by(nearest):
    """The loss from the indices that `nearest` finds, which carry no gradient."""

    def one_way(x, y):
        partners = y.gather(1, nearest(x.detach(), y.detach()).expand_as(x))
        return (x - partners).norm(dim=-1).mean()

    return lambda x, y: one_way(x, y) + one_way(y, x)


@peer("SciPy KDTree")
def tree_clouds(work, bench):
    from scipy.spatial import KDTree

    pool = bench.cleanup.enter_context(ThreadPoolExecutor(bench.threads))

    def in_cloud(x, y):
        return KDTree(y, balanced_tree=False, compact_nodes=False).query(x, [1])[1]

    def nearest(x, y):
        return bench.tensor(np.stack(list(pool.map(in_cloud, x.numpy(), y.numpy()))))

    return work.differentiating(bench, chamfer_by(nearest))


@peer("KeOps")
def keops_clouds(work, bench):
    from pykeops.torch import LazyTensor

    def nearest(x, y):
        return ((LazyTensor(x[:, :, None]) - LazyTensor(y[:, None])) ** 2).sum(-1).argmin(dim=2)

    return replace(work.differentiating(bench, chamfer_by(nearest)), compiles=True)


def chamfer(on, batches, points):
    def build(bench):
        shape = (2, batches, bench.rows(points), 3)
        return Chamfer(*np.random.default_rng(0).normal(size=shape).astype("float32"))

    title = f"Chamfer loss and its gradient, {batches} clouds of {points:,} points"
    peers = torch_clouds, tree_clouds if on == "cpu" else keops_clouds
    return Case("training/chamfer", title, build, peers, 2, on=on)


CASES = [
    matrix("cpu", "manhattan", 4096, 4),
    *(
        matrix(on, metric, rows, 1.5 if rows == 4096 else 1)
        for on in ("cpu", "gpu")
        for metric in ("euclidean", "cosine")
        for rows in (4096, 1024, 256)
    ),
    chamfer("cpu", 16, 1024),
    chamfer("gpu", 64, 2048),
]
