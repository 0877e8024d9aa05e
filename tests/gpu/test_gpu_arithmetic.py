"""Every operation that the printer knows gives what the portable engine gives, at awkward values too."""

import numpy as np
import pytest
from support.gpu import on_gpu_engine

import xpdist as xd

pytestmark = on_gpu_engine

TERMS = {
    "divide": lambda xp, a, b: a / b,
    "negate": lambda xp, a, b: 1 / -(a * b),
    "root": lambda xp, a, b: xp.sqrt(a * b),
    "power": lambda xp, a, b: xp.abs(a) ** b,
    "floor": lambda xp, a, b: xp.floor(a / b),
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "minimum": lambda xp, a, b: xp.minimum(a, b),
    "logic": lambda xp, a, b: xp.where((a < b) ^ ~((a == b) | (a != a)) & (b <= 1), 0.1, -1 / 3),
    **{
        name: lambda xp, a, b, name=name: getattr(xp, name)(a * b)
        for name in ("exp", "log", "log1p", "sin", "cos", "asin", "tanh")
    },
}


def awkward(dtype):
    tiny = np.finfo(dtype).smallest_normal
    values = [0, -0.0, tiny / 8, 1e-9, 0.3, -0.7, 1, 3, -2, 49, 1e4, np.inf, -np.inf, np.nan]
    return np.array(values, dtype)[:, None]


@pytest.mark.parametrize("name", TERMS)
def test_operations(backend, name, dtype):
    rows, measure = awkward(dtype), xd.custom(TERMS[name])
    found = backend.numpy(xd.cdist(backend.asarray(rows), backend.asarray(rows), measure, engine="fused"))
    info = np.finfo(dtype)
    expected = xd.cdist(rows, rows, measure, engine="portable")
    np.testing.assert_allclose(found, expected, rtol=8 * info.eps, atol=2 * info.smallest_subnormal)


@pytest.mark.parametrize("method", [None, "simt"])
def test_the_maximum_of_a_row_with_nan_is_nan(backend, force, method, dtype):
    if method:
        force(method)
    x = backend.asarray([[np.nan, 1, 0], [0, np.nan, np.inf], [0, -np.inf, 1], [2, -3, 1]], dtype)
    found = xd.cdist(x, backend.asarray([[0, 0, 0]], dtype), "chebyshev")
    np.testing.assert_array_equal(backend.numpy(found)[:, 0], [np.nan, np.nan, np.inf, 3])


def test_scalars_keep_float64_precision(backend):
    found = xd.paired(backend.asarray([1.0, 1.0]), backend.asarray([0.0, 0.0]), p=1.1)
    np.testing.assert_allclose(backend.numpy(found), 2 ** (1 / 1.1), rtol=1e-14)


def test_an_unaligned_view_gives_the_same_bits(backend):
    flat = backend.asarray(np.random.default_rng(0).normal(size=1 + 5 * 256), "float32")
    view = backend.xp.reshape(flat[1:], (5, 256))
    copy = backend.xp.asarray(view, copy=True)
    found = [backend.numpy(xd.cdist(rows, copy, "cosine")) for rows in (view, copy)]
    np.testing.assert_array_equal(*found)
    assert not found[0].diagonal().any()
