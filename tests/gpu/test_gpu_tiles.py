"""Matrices on the tile kernels, which the general tests are too small to reach."""

import numpy as np
import pytest
from support.cases import Case, assert_within, every_case, main_cases
from support.gpu import HARD, hard_rows, on_gpu_engine

import xpdist as xd

pytestmark = on_gpu_engine
each_method = pytest.mark.parametrize("method", ["unpacked", "simt", "tensor cores"])
EUCLIDEAN = Case("euclidean", {})


def cdist(backend, case, x, y=None, **options):
    others = None if y is None else backend.asarray(y)
    return backend.numpy(xd.cdist(backend.asarray(x), others, **case.keywords(x), **options))


@every_case
def test_every_measure_on_the_simt_kernel(backend, force, case, dtype):
    force("simt")
    x, y = case.draw(dtype, (33, 11), (132, 11))
    case.check_matrix(cdist(backend, case, x, y), x, y)


@every_case
def test_every_measure_on_the_unpacked_kernel(backend, force, case, dtype):
    force("unpacked")
    x, y = case.draw(dtype, (132, 11), (19, 11))
    y[17] = x[129]
    case.check_matrix(cdist(backend, case, x, y), x, y)


@pytest.mark.parametrize("shape", [(3, 70, 36), (70, 3, 65), (9, 31, 4), (21, 132, 1), (68, 5, 130)])
@pytest.mark.parametrize(
    "case", [EUCLIDEAN, Case("cosine", {}), Case("euclidean", {"w": np.arange})], ids=str
)
def test_unpacked_tiles_of_any_shape(backend, force, kernels, case, shape):
    force("unpacked")
    n, m, d = shape
    x, y = case.draw("float32", (n, d), (m, d))
    x[1], y[1] = x[1] * 1e-30, y[1] * 1e-30
    y[-1] = x[-1]
    found = cdist(backend, case, x, y)
    assert kernels == ["unpacked_matrix"]
    case.check_matrix(found, x, y)
    assert found[-1, -1] == 0


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("name", ["euclidean", "correlation", "tanimoto"])
def test_hard_rows_unpacked(backend, force, name, kind):
    force("unpacked")
    case, (x, y) = Case(name, {}), hard_rows(kind, 15, 120, 7)
    case.check_matrix(cdist(backend, case, x, y), x, y)


@pytest.mark.parametrize("shape", [(2,), (31,), (64,), (3, 65), (2, 2, 131)])
def test_squareform_in_one_launch(backend, monkeypatch, shape, dtype):
    from xpdist._api import squareform

    (*lead, n), above = shape, (..., *np.triu_indices(shape[-1], 1))
    condensed = np.random.default_rng(0).random((*lead, n * (n - 1) // 2)).astype(dtype)
    condensed[..., 0], square = np.nan, np.zeros((*lead, n, n), dtype)
    square[above] = square.mT[above] = condensed
    monkeypatch.delattr(squareform, "_upper")
    monkeypatch.setattr(squareform, "LEAST_COMPILED", 1)
    for factor in (1, 2):
        found = xd.squareform(backend.asarray(factor * condensed), to="square")
        np.testing.assert_array_equal(backend.numpy(found), factor * square, strict=True)
        for given in (found, backend.xp.matrix_transpose(found)):
            np.testing.assert_array_equal(
                backend.numpy(xd.squareform(given)), factor * condensed, strict=True
            )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean", "cosine", "correlation", "tanimoto", "dot"])
def test_estimates_are_accurate_and_equal_rows_exact(backend, force, kernels, name, weighted, dtype):
    force("tensor cores")
    case = Case(name, {"w": np.arange} if weighted else {})
    x, y = case.draw(dtype, (70, 68), (132, 68))
    y[129] = x[5]
    found = cdist(backend, case, x, y)
    assert "tensor_core_matrix" in kernels
    case.check_matrix(found, x, y)
    assert name == "dot" or found[5, 129] == 0


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("name", ["euclidean", "cosine", "tanimoto", "dot"])
def test_estimates_on_hard_rows(backend, force, name, kind):
    force("tensor cores")
    case, (x, y) = Case(name, {}), hard_rows(kind, 64, 130, 20)
    case.check_matrix(cdist(backend, case, x, y), x, y)


@each_method
def test_rows_beyond_the_range_of_squares_spoil_nothing(backend, force, method, dtype):
    force(method)
    x, y = EUCLIDEAN.draw(dtype, (64, 20), (130, 20))
    x[1], x[2], y[3], y[4], y[5, 0] = x[1] * 1e30, x[2] * 1e-30, y[3] * 1e30, y[4] * 1e-30, np.inf
    EUCLIDEAN.check_matrix(cdist(backend, EUCLIDEAN, x, y), x, y)


@pytest.mark.parametrize(
    ("method", "name", "d"),
    [("simt", "manhattan", 301), ("tensor cores", "cosine", 900), ("tensor cores", "euclidean", 3100)],
)
def test_long_rows_are_summed_in_blocks(backend, force, method, name, d):
    force(method)
    case = Case(name, {})
    x, y = case.draw("float32", (64, d), (64, d))
    y[:32] = x[:32] + np.linspace(0.05, 2, 32, dtype="float32")[:, None] * y[:32]
    case.check_matrix(cdist(backend, case, x, y)[:32], x[:32], y)


@pytest.mark.parametrize("bits", [7, 168, 256, 2048])
def test_bit_counts_are_exact(backend, force, bits, dtype):
    force("tensor cores")
    x, y = np.split(np.random.default_rng(0).random((200, bits)) < 0.3, [67])
    both = x.astype(dtype) @ y.T.astype(dtype)
    either = (x.sum(1)[:, None] + y.sum(1)).astype(dtype) - both
    found = backend.numpy(xd.similarity(backend.asarray(x), backend.asarray(y), "tanimoto", dtype=dtype))
    np.testing.assert_array_equal(found, both / np.maximum(either, 1))


@each_method
@main_cases
def test_one_operand_gives_a_symmetric_matrix_and_its_triangle(backend, force, method, case):
    force(method)
    (x,) = case.draw("float32", (2, 150, 9))
    x[:, 100:140] = x[:, :40]
    found = cdist(backend, case, x)
    case.check_matrix(found, x, x)
    np.testing.assert_array_equal(found, found.mT)
    above = (slice(None), *np.triu_indices(150, 1))
    condensed = backend.numpy(xd.pdist(backend.asarray(x), case.name))
    assert_within(condensed, case.matrix(x, x)[above], case.allowed_error(x, x)[above])


@each_method
@pytest.mark.parametrize("batches", [(3, 1), (1, 3), (3, 3)])
def test_batches(backend, force, method, batches):
    force(method)
    x, y = EUCLIDEAN.draw("float32", (batches[0], 65, 8), (batches[1], 68, 8))
    y += np.arange(batches[1], dtype="float32")[:, None, None]
    EUCLIDEAN.check_matrix(cdist(backend, EUCLIDEAN, x, y), x, y)


@pytest.mark.parametrize(("method", "memory"), [("simt", 70_000), ("tensor cores", 400_000)])
def test_blocks_within_little_memory(backend, force, kernels, method, memory):
    force(method)
    (x,) = EUCLIDEAN.draw("float32", (530, 5))
    x[520] = x[3]
    found = cdist(backend, EUCLIDEAN, x, max_memory=memory)
    assert kernels.count("recompute_pairs") == 3
    EUCLIDEAN.check_matrix(found, x, x)
    condensed = backend.numpy(xd.pdist(backend.asarray(x), max_memory=memory))
    np.testing.assert_array_equal(condensed, found[np.triu_indices(530, 1)])
