"""The functions that the tracer composes from simpler ones, against NumPy in higher precision."""

import numpy as np
import pytest

import xpdist as xd

UNARY = ["acos", "acosh", "asinh", "atan", "atanh", "cosh", "expm1", "sinh", "tan", "round", "signbit"]
BINARY = ["atan2", "hypot", "logaddexp", "copysign", "floor_divide", "remainder", "nextafter"]
NAMES = UNARY + BINARY
EXACT = ("round", "signbit", "copysign", "floor_divide", "remainder", "nextafter")
MOST_ULP = 6


def applied(xp, name, a, b):
    return getattr(xp, name)(*(a, b)[: 1 + (name in BINARY)])


def arguments(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0, 0.5, 1, 1.5, 2, 2.5, 0.1, 89, 710, np.inf, np.nan, info.max, info.smallest_normal]
    special = np.array([*special, info.smallest_subnormal, 1 - info.epsneg, 1 + info.eps], dtype)
    sizes = [
        np.exp2(rng.uniform(info.minexp, info.maxexp - 1, 200)),
        *(rng.uniform(0, t, 200) for t in (1, 4, 99)),
    ]
    drawn = [rng.choice([-1, 1], 800) * np.concatenate(sizes) for _ in "ab"]
    grid = np.meshgrid(*[np.r_[special, -special]] * 2)
    return [np.r_[own.ravel(), rest].astype(dtype)[:, None] for own, rest in zip(grid, drawn, strict=True)]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_special_values(backend, dtype, name):
    a, b = arguments(dtype)
    # The greatest of one term is that term, with the sign of a zero, which a sum would lose.
    measure = xd.custom(lambda xp, a, b: applied(xp, name, a, b), fold="max")
    assert xd.explain(backend.asarray(a), metric=measure).engine == backend.engine
    found = backend.numpy(xd.paired(backend.asarray(a), backend.asarray(b), measure))
    wider = dtype if name in EXACT else np.float64 if dtype == "float32" else np.longdouble
    with np.errstate(all="ignore"):
        truth = applied(np, name, a.astype(wider), b.astype(wider))[:, 0].astype(dtype)
        # Where its two parts cancel, logaddexp is right only beside the size of those parts.
        size = np.maximum(abs(truth), name == "logaddexp")
        allowed = (name not in EXACT) * MOST_ULP * np.spacing(np.minimum(size, np.finfo(dtype).max / 1.5))
        right = (abs(found - truth) <= allowed) | (np.isnan(found) & np.isnan(truth))
        right = (right | (found == truth)) & ((truth != 0) | (np.signbit(found) == np.signbit(truth)))
        if backend.name == "torch-portable" and name in ("floor_divide", "remainder"):
            # Torch's own remainder is NaN where the quotient overflows.
            right |= np.isinf(a / b)[:, 0]
    assert right.all(), np.c_[a, b, found, truth][~right][:5]


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in ("signbit", "nextafter", "floor_divide")]
)
def test_derivatives_equal_those_of_torch(name):
    torch = pytest.importorskip("torch")
    values = torch.tensor([-0.0, 0.0, 0.25, -0.5, 0.75, -0.875, 1.5, -3.0, 40.0, 1e9], dtype=torch.float64)
    a, b = (own.reshape(-1, 1).requires_grad_() for own in torch.meshgrid(values, values, indexing="ij"))
    truth = applied(torch, name, a, b)[:, 0]
    found = xd.paired(a, b, xd.custom(lambda xp, a, b: applied(xp, name, a, b)))
    smooth = truth.isfinite() & ((a != 0) | ((b != 0) & (name != "copysign")) | (name in UNARY))[:, 0]
    ours, theirs = (torch.autograd.grad(own.sum(), (a, b), materialize_grads=True) for own in (found, truth))
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own[smooth], other[smooth], rtol=1e-12, atol=1e-16)


def test_the_poincare_distance_runs_fused(backend):
    def finish(xp, t):
        return xp.acosh(1 + 2 * t[0] / ((1 - t[1]) * (1 - t[2])))

    def term(xp, a, b):
        return (a - b) ** 2, a**2, b**2

    x = np.random.default_rng(0).uniform(-0.4, 0.4, (20, 5))
    rows, measure = backend.asarray(x), xd.custom(term, finish)
    assert xd.explain(rows, metric=measure).engine == backend.engine
    truth = finish(np, [each.sum(-1) for each in term(np, x[:, None], x[None])])
    np.testing.assert_allclose(backend.numpy(xd.cdist(rows, metric=measure)), truth, rtol=1e-12)
