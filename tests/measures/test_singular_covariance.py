"""Mahalanobis refuses features that are dependent up to the rounding of the input, and no others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpdist as xd

A, B, C = np.random.default_rng(0).standard_normal((3, 60))


def dependent(dtype, offset):
    a, b = (A + offset).astype(dtype), (B + offset).astype(dtype)
    return np.c_[a, C.astype(dtype), b, a + b]


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 20), ("float32", 1e5), ("float64", 1e12)])
def test_a_rounded_sum_is_singular(backend, dtype, offset):
    with pytest.raises(ValueError, match=r"singular, as features \[0, 2, 3\]"):
        xd.pdist(backend.asarray(dependent(dtype, offset)), "mahalanobis")


def test_the_dtype_that_was_given_decides():
    x, shares = dependent("float32", 20), np.exp(np.c_[A, B, C] / 50).astype("float32")
    for rows in ([dependent("float16", 20)], [x[:2].astype(float), x], [shares / shares.sum(1)[:, None]]):
        with pytest.raises(ValueError, match="singular"):
            xd.cdist(*rows, metric="mahalanobis", dtype="float64")
    frame = pytest.importorskip("pandas").DataFrame(x).astype({1: float})
    with pytest.raises(ValueError, match="singular"):
        xd.pdist(frame, "mahalanobis")


@pytest.mark.parametrize(
    "x",
    [
        np.c_[A * 1e-12, B * 1e12, C + 1e7].astype("float32"),
        np.c_[A + 20, B + 20, A + B + 40 + C / 1e4].astype("float32"),
        np.c_[A + 20, B + 20, A + B + 40 + C / 1e6] * [1, 1e9, 1e-9],
        (2**40 + np.c_[A * 1e5, A * 1e5 + B]).astype("int64"),
    ],
    ids=["ill-scaled", "correlated", "correlated in float64", "integers"],
)
def test_independent_features_are_not(backend, x):
    gaps = x - x[0].astype(float)
    whitened = np.linalg.qr(gaps - gaps.mean(axis=0))[0] * np.sqrt(len(x) - 1)
    assert_allclose(backend.numpy(xd.pdist(backend.asarray(x), "mahalanobis")), xd.pdist(whitened), rtol=1e-2)
