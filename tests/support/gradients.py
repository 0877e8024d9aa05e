"""Gradients of xpdist's calls, and of plain torch formulas in float64 to hold them against."""

import numpy as np
import pytest

import xpdist as xd
from support.backends import BACKENDS, selected

torch = pytest.importorskip("torch")

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}


def _on(condition):
    return pytest.mark.parametrize(
        "backend", [name for name in selected() if condition(BACKENDS[name])], indirect=True
    )


on_torch = _on(lambda backend: backend.library == "torch")
on_cuda = _on(lambda backend: backend.name == "torch-cuda")
on_fused_torch = _on(lambda backend: backend.library == "torch" and backend.engine != "portable")


def leaves(backend, *arrays, dtype=None):
    return [backend.asarray(np.array(array), dtype).requires_grad_() for array in arrays]


def gaussian(backend, dtype, *shapes, seed=0):
    rng = np.random.default_rng(seed)
    return leaves(backend, *(rng.normal(size=shape) for shape in shapes), dtype=dtype)


def seed_for(values):
    drawn = np.random.default_rng(9).normal(size=tuple(values.shape)).astype("float32")
    return torch.as_tensor(drawn).to(values)


def gradients(function, *inputs):
    """Of the result's entries, weighted by fixed random numbers."""
    values = function(*inputs)
    return torch.autograd.grad(values, inputs, seed_for(values), materialize_grads=True)


def _root(total, p):
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / p))


def _cosine(a, b, w):
    u, v = (rows / (w * rows**2).sum(-1, keepdim=True).sqrt() for rows in (a, b))
    return (w * (u - v) ** 2).sum(-1) / 2


PLAIN = {
    "manhattan": lambda a, b, w: (w * (a - b).abs()).sum(-1),
    "euclidean": lambda a, b, w: _root((w * (a - b) ** 2).sum(-1), 2),
    "sqeuclidean": lambda a, b, w: (w * (a - b) ** 2).sum(-1),
    "minkowski": lambda a, b, w, p: _root((w * (a - b).abs() ** p).sum(-1), p),
    "chebyshev": lambda a, b, w: (a - b).abs().amax(-1),
    "cosine": _cosine,
    "dot": lambda a, b, w: -(w * a * b).sum(-1),
    "tanimoto": lambda a, b, w: (w * (a - b) ** 2).sum(-1) / (w * (a * a + b * b - a * b)).sum(-1),
}


def plain_matrix(metric, **params):
    return lambda x, y, w=1: PLAIN[metric](x[..., :, None, :], y[..., None, :, :], w, **params)


def assert_close(found, truth):
    for ours, true in zip(found, truth, strict=True):
        assert ours.shape == true.shape
        top = true.double().abs().max().clamp(min=1e-300) if true.numel() else 1
        error, size = ((ours.double() - true) / top).norm(), (true.double() / top).norm()
        assert error <= TOLERANCE[ours.dtype] * size, f"off by {error / size:.2g} of the norm"


def check(ours, plain, *inputs):
    wide = [each.detach().double().requires_grad_() for each in inputs]
    assert_close(gradients(ours, *inputs), gradients(plain, *wide))


def check_matrix(metric, *inputs, options=None, **params):
    def ours(x, y, w=None):
        return xd.cdist(x, y, metric, w=w, **params, **(options or {}))

    check(ours, plain_matrix(metric, **params), *inputs)
