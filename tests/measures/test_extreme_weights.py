"""Weights near, or beyond, the ends of the dtype's range."""

import numpy as np
import pytest

import xpdist as xd

ROWS = np.array([[1, 0, 3, 2, 0], [2, 5, 0, 2, 0], [0, 1, 1, 7, 4]], float)
W = np.array([0.9, 0.5, 0.7, 0.3, 0.8])
SCALES = {"float32": [1e-60, 1e-37, 3e38, 1e60], "float64": [1e-307, 1.7e308]}


@pytest.mark.parametrize("name", ["cosine", "correlation", "tanimoto", "ruzicka", "hamming", "yule"])
def test_only_ratios_of_weights_matter(backend, dtype, name):
    for scale in SCALES[dtype]:
        found = backend.numpy(xd.pdist(backend.asarray(ROWS.astype(dtype)), name, w=W * scale))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, xd.pdist(ROWS, name, w=W, engine="portable"), atol=1e-6)


def test_weights_that_float32_cannot_hold(backend):
    rows = backend.asarray(np.array([[0, 0], [3, 4]], "float32"))
    for w, distance in ((1e60, 5e30), (1e-60, 5e-30)):
        np.testing.assert_allclose(backend.numpy(xd.knn(rows, k=1, w=[w, w]).values), distance, rtol=1e-6)
    assert backend.numpy(xd.pdist(rows, "chebyshev", w=[1, 1e-60])) == 4
    sets = backend.asarray(np.array([[1, 1], [1, 0]], bool))
    np.testing.assert_allclose(
        backend.numpy(xd.cdist(sets, metric="tversky", alpha=1e60)), [[0, 1], [0.5, 0]]
    )


def test_a_small_exponent_does_not_overflow_its_weights(backend):
    rows = backend.asarray(np.array([[0, 0], [0, 2]], "float32"))
    np.testing.assert_allclose(backend.numpy(xd.pdist(rows, p=0.05, w=[1000, 1])), 2, rtol=1e-4)


@pytest.mark.skip_backends("cupy-portable", reason="CuPy flushes subnormal float32 numbers to zero")
def test_weights_do_not_round_the_least_numbers(backend, dtype):
    rows = backend.asarray(ROWS.astype(dtype) * np.finfo(dtype).smallest_subnormal)
    found = backend.numpy(xd.pdist(rows, "braycurtis", w=W))
    np.testing.assert_allclose(found, xd.pdist(ROWS, "braycurtis", w=W, engine="portable"), atol=1e-6)


def test_the_largest_weights_on_sparse_rows():
    rows = pytest.importorskip("scipy.sparse").csr_array([[1e-10], [3e-10]])
    np.testing.assert_allclose(xd.pdist(rows, "sqeuclidean", w=[1e308]), 4e288, rtol=1e-12)


@pytest.mark.parametrize("readable", [True, False])
def test_dot_with_weights_of_a_huge_range(backend, monkeypatch, readable):
    if not readable:
        monkeypatch.setattr("xpdist._measures.inner_product.is_cheap_to_read", lambda w: False)
    x, y = np.random.default_rng(0).random((2, 20, 16), dtype="float32") + 0.5
    x[:, 0], y[:, 0], x[:, 1], y[:, 1] = 1e9 * x[:, 0], 1e9 * y[:, 0], 1e-3 * x[:, 1], 1e-3 * y[:, 1]
    w = np.array([1e-12, 1e11, 0, *[1] * 13])
    with xd.config(plan={"tensor_cores": True}):
        found = xd.similarity(backend.asarray(x), backend.asarray(y), "dot", w=backend.asarray(w))
        best = xd.knn(backend.asarray(x), backend.asarray(y), k=1, metric="dot", w=backend.asarray(w))
    np.testing.assert_allclose(-backend.numpy(best.values)[:, 0], ((x * w) @ y.T).max(axis=1), rtol=2e-6)
    np.testing.assert_allclose(backend.numpy(found), (x * w) @ y.T, rtol=2e-6)


@pytest.mark.parametrize(("name", "parameter"), [("euclidean", "w"), ("seuclidean", "V")])
@pytest.mark.skip_backends("jax", reason="its arrays cannot be written to")
def test_a_parameter_that_cannot_be_read_is_still_copied(backend, monkeypatch, name, parameter):
    for module in ("weights", "standardised"):
        monkeypatch.setattr(f"xpdist._measures.{module}.is_cheap_to_read", lambda values: False)
    given = backend.asarray([1.0, 1.0])
    measure = xd.measure(name, **{parameter: given})
    given[0] = 100
    assert backend.numpy(xd.pdist(backend.asarray([[0.0, 0], [3, 4]]), measure)).tolist() == [5]
