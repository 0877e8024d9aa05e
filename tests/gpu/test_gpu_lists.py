"""Selecting and sorting each query's candidates, at the sizes and with the ties that steer their kernels."""

import numpy as np
import pytest
from support.cases import Case
from support.gpu import on_gpu_engine
from support.searches import check_knn, check_searches, check_within, exact_matrix

import xpdist as xd
from xpdist._engines.reductions.ranking import TOLD_APART

pytestmark = on_gpu_engine


@pytest.mark.parametrize("kind", ["spread", "tied", "undefined"])
@pytest.mark.parametrize(
    ("n", "m", "k"), [(11, 33, 1), (5, 61, 8), (9, 300, 9), (2, 2500, 70), (1, 9001, 2100)]
)
def test_the_least_of_any_values(backend, dtype, kind, n, m, k):
    rng = np.random.default_rng(m)
    x, y = np.ones((n, 1), dtype), rng.normal(size=(m, 1)) * 10.0 ** rng.integers(-30, 30, (m, 1))
    x[1::2] = -1
    if kind == "tied":
        y = rng.integers(-2, 3, (m, 1))
    elif kind == "undefined":
        y = rng.choice([np.nan, np.nan, np.inf, 0, 1], (m, 1), p=[0.45, 0.45, 0.04, 0.03, 0.03])
    y, allowed = y.astype(dtype), rng.random(m) < (0.2 if kind == "undefined" else 1)
    found = xd.knn(backend.asarray(x), backend.asarray(y), k=k, metric="dot", mask=allowed, pad=True)
    check_knn(backend.numpy(found), exact_matrix(backend, x, y, "dot"), allowed)


@pytest.mark.parametrize("method", ["simt", "tensor cores"])
@pytest.mark.parametrize(("m", "k"), [(1, 1), (61, 1), (203, 2)])
def test_many_queries_in_few_rows(backend, force, method, m, k):
    force(method)
    x, y = Case("euclidean", {}).draw("float32", (1031, 5), (m, 5))
    y[m // 2 :: 9] = y[m // 2]
    check_searches(backend, x, y, "euclidean", k)


@pytest.mark.parametrize(("queries", "rows"), [(1, 40), (1, 700), (9, 400)], ids=["none", "one", "all"])
def test_candidates_that_overflow_are_listed_by_the_host(backend, force, kernels, queries, rows):
    force("tensor cores")
    x, y = Case("cosine", {}).draw("float32", (9, 16), (900, 16))
    x[:queries] = y[100 : 100 + rows] = x[4]
    found = xd.knn(backend.asarray(x), backend.asarray(y), k=3, metric="cosine", max_memory=600_000)
    check_knn(backend.numpy(found), exact_matrix(backend, x, y, "cosine"))
    assert "append_candidates" in kernels
    assert ("list_candidates" in kernels, "simt_keys" in kernels) == (rows > 40, rows == 700)


@pytest.mark.parametrize("name", ["cosine", "manhattan", "jaccard"])
@pytest.mark.parametrize("way", ["one piece", "overflow", "steps"])
def test_hits_are_the_same_with_one_wait_or_in_steps(backend, force, kernels, name, way):
    force("tensor cores", one_piece=way != "steps")
    x, y = Case(name, {}).draw("float32", (30, 24), (500, 24))
    x[4:], y[100:200], allowed = x[4], x[4], np.arange(500) != 120
    exact, rows = exact_matrix(backend, x, y, name), (backend.asarray(x), backend.asarray(y))
    # Rows that have to be packed leave the engine half of the memory.
    memory = 600_000 * (1 + (name == "jaccard")) if way == "overflow" else None
    for radius in (float(np.sort(exact, axis=None)[2900]), 0.0, -1.0):
        found = xd.within(*rows, radius=radius, metric=name, mask=allowed, max_memory=memory)
        check_within(backend.numpy(found), exact, radius, allowed)
    assert ("count_hits" in kernels, "list_candidates" in kernels) == (way != "steps", way != "one piece")


@pytest.mark.parametrize("name", ["cosine", "tanimoto"])
@pytest.mark.parametrize("k", [2, 45, 300])
def test_equal_similarities_go_by_index(backend, kernels, name, k):
    rng = np.random.default_rng(0)
    # Rows so near to each other that their distances differ where their similarities do not.
    x = np.array([[1, 0], [1, 0.1], [0, 1], [np.nan, 0], [1, 0.3]], "float32")
    y = (np.array([1, 0.3]) + 4e-7 * rng.normal(size=(300, 2))).astype("float32")
    y[7] = np.nan
    rows, options = map(backend.asarray, (x, y)), {"k": k, "metric": name, "pad": True}
    rows, options["mask"] = list(rows), np.arange(300) % 11 > 0
    distances, indices = backend.numpy(xd.knn(*rows, **options))
    exact = exact_matrix(backend, x, y, name, similarity=True)
    values = np.where(indices < 0, np.nan, np.take_along_axis(exact, indices, -1))
    order = np.lexsort((indices, np.minimum(distances, TOLD_APART), -values, indices < 0))
    assert k == 2 or (order != np.arange(k)).any()
    for _ in range(2):
        found = backend.numpy(xd.knn(*rows, similarity=True, **options))
        np.testing.assert_array_equal(found.indices, np.take_along_axis(indices, order, -1))
        np.testing.assert_array_equal(found.values, np.take_along_axis(values, order, -1))
    assert "order_similarities" in kernels


@pytest.mark.parametrize(("n", "size"), [(3, 166), (70, 1024), (70, 2048), (70, 2100)])
def test_bits_of_any_length(backend, force, kernels, n, size):
    force("tensor cores")
    rng = np.random.default_rng(size)
    x, y = rng.random((n, size)) < 0.5, rng.random((150, size)) < rng.random((150, 1))
    x[0] = y[9] = True
    both = x.astype("float32") @ y.T.astype("float32")
    either = x.sum(1, dtype="float32")[:, None] + y.sum(1, dtype="float32") - both
    rows = [backend.asarray(xd.pack_bits(side)) for side in (x, y)]
    np.testing.assert_array_equal(backend.numpy(xd.cdist(*rows)), (either - both) / either)
    check_knn(backend.numpy(xd.knn(*rows, k=4)), (either - both) / either)
    assert {"tensor_core_matrix", "tensor_core_keys"} <= set(kernels)


@pytest.mark.parametrize("name", ["cosine", "manhattan"])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_repeated_search_reads_its_own_arrays(backend, force, name, indexed):
    force("tensor cores")
    rng, weights = np.random.default_rng(4), np.arange(1.0, 18)
    # An interpreter replays nothing.
    rounds = 3 if backend.device_name == "cpu" else 12
    queries, y = Case(name, {}).draw("float32", (4 * rounds + 1, 17), (3000 if rounds > 3 else 300, 17))
    y[100:2500] = y[100]
    queries[5] = y[100]
    placed, rows = backend.asarray(queries), backend.asarray(y)
    index, exact = xd.Index(rows, name, w=weights), exact_matrix(backend, queries, y, name, w=weights)
    for turn in range(rounds):
        some, step = slice(first := 4 * turn + (turn % 5 == 4), first + 3), 1 + turn % 2
        labels = rng.integers(4, size=3), rng.integers(4, size=step * len(y))
        options = {"k": 3, "exclude": (backend.asarray(labels[0]), backend.asarray(labels[1])[::step])}
        if indexed:
            found = index.knn(placed[some], **options)
        else:
            found = xd.knn(placed[some], rows, metric=name, w=weights, **options)
        check_knn(backend.numpy(found), exact[some], labels[0][:, None] != labels[1][::step])
