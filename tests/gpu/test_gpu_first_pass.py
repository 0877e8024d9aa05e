"""Searches through each first pass, which the general tests are too small to reach."""

import numpy as np
import pytest
from support.cases import Case, main_cases
from support.gpu import HARD, hard_rows, on_gpu_engine
from support.searches import check_knn, check_searches, check_within, exact_matrix

import xpdist as xd
from xpdist._engines import choice

pytestmark = on_gpu_engine
each_method = pytest.mark.parametrize("method", ["simt", "tensor cores"])


def little_memory(name):
    """Just enough for the tile kernels. Rows that have to be packed leave them half."""
    return 1_200_000 if name == "jaccard" else 600_000


@each_method
@main_cases
def test_searches_return_the_values_of_paired(backend, force, kernels, method, case, dtype):
    force(method)
    x, y = case.draw(dtype, (7, 24), (1100, 24))
    y[[5, 6, 900]] = x[2]
    check_searches(backend, x, y, case.name, 4)
    multiplied = case.name == "jaccard" or (method == "tensor cores" and case.name != "manhattan")
    assert ("tensor_core_keys" if multiplied else "simt_keys") in kernels


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("name", ["euclidean", "cosine", "tanimoto", "dot"])
def test_bounds_on_hard_rows(backend, force, name, kind):
    force("tensor cores")
    case, (x, y) = Case(name, {}), hard_rows(kind, 5, 700, 20)
    exact, rows = exact_matrix(backend, x, y, name), (backend.asarray(x), backend.asarray(y))
    found = backend.numpy(xd.knn(*rows, k=3, metric=name))
    np.testing.assert_array_equal(found.values, np.take_along_axis(exact, found.indices, -1))
    np.testing.assert_allclose(found.values, np.sort(exact)[:, :3], rtol=1e-5)
    assert kind != "equal rows" or (found.indices == np.arange(3)).all()
    case.check_matrix(exact, x, y)
    radius = float(np.sort(exact, axis=None)[20])
    check_within(backend.numpy(xd.within(*rows, radius=radius, metric=name)), exact, radius)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e-41), ("float32", 1e-25), ("float32", 3e37), ("float64", 1e-200)]
)
def test_lengths_are_prefiltered_at_any_scale(backend, force, kernels, dtype, scale):
    force("tensor cores")
    x, y = (rows * scale for rows in Case("euclidean", {}).draw(dtype, (4, 16), (900, 16)))
    check_searches(backend, x, y, "euclidean", 3)
    assert "simt_keys" not in kernels


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_flagged_groups_of_the_simt_kernel_are_recomputed(backend, force, scale):
    force("simt")
    x, y = Case("euclidean", {}).draw("float32", (3, 3), (400, 3))
    x[1], y[::50] = x[1] * scale, y[::50] * scale
    check_searches(backend, x, y, "euclidean", 1, mask=np.arange(400) != 100, allowed=np.arange(400) != 100)


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "jaccard"])
@pytest.mark.parametrize(("k", "m"), [(1, 9000), (70, 9000), (2100, 9000), (300, 300)])
def test_any_k(backend, force, name, k, m):
    force("tensor cores")
    x, y = Case(name, {}).draw(
        "float32", (2, 4 if name != "jaccard" else 40), (m, 4 if name != "jaccard" else 40)
    )
    check_searches(backend, x, y, name, k)


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "jaccard"])
@pytest.mark.parametrize("kind", ["pairs", "rows", "few", "labels"])
def test_filters(backend, force, name, kind):
    force("tensor cores")
    rng, (x, y) = np.random.default_rng(1), Case(name, {}).draw("float32", (6, 16), (900, 16))
    # The first queries are too far off for their bounds to tell rows apart, and go to the SIMT kernel.
    x[1:3] *= 1e4
    y[::7, 0] = np.nan
    if kind == "labels":
        labels = rng.integers(8, size=6), rng.integers(8, size=900)
        allowed, options = labels[0][:, None] != labels[1], {"exclude": labels}
    else:
        allowed = rng.random((900,) if kind == "rows" else (6, 900)) < (0.004 if kind == "few" else 0.8)
        options = {"mask": allowed}
    check_searches(backend, x, y, name, 4, allowed, **options)


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "jaccard"])
def test_self_search_in_blocks(backend, force, name):
    force("tensor cores")
    (x,) = Case(name, {}).draw("float32", (260, 8))
    x[200:] = x[:60]
    exact, others, rows = exact_matrix(backend, x, x, name), ~np.eye(260, dtype=bool), backend.asarray(x)
    check_knn(backend.numpy(xd.knn(rows, k=2, metric=name, max_memory=little_memory(name))), exact, others)
    check_within(
        backend.numpy(xd.within(rows, radius=0, metric=name, max_memory=little_memory(name))),
        exact,
        0,
        others,
    )


@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
def test_a_corpus_in_blocks(backend, force, kernels, name):
    force("tensor cores")
    x, y = Case(name, {}).draw("float32", (3, 32), (2500, 32))
    check_searches(backend, x, y, name, 5, max_memory=600_000)
    assert kernels.count("tensor_core_keys") + kernels.count("simt_keys") > 2


@each_method
@pytest.mark.parametrize("batches", [(3, 1), (1, 3), (3, 3)])
def test_batches(backend, force, method, batches):
    force(method)
    x, y = Case("euclidean", {}).draw("float32", (batches[0], 4, 8), (batches[1], 300, 8))
    allowed = np.random.default_rng(2).random((3, 4, 300)) < 0.7
    check_searches(backend, x, y, "euclidean", 3, allowed, mask=allowed)


@pytest.mark.parametrize("name", ["cosine", "manhattan", "jaccard"])
def test_an_index_too_large_to_keep_prepared_is_searched_in_blocks(
    backend, monkeypatch, force, kernels, name
):
    force("tensor cores")
    monkeypatch.setattr("xpdist._engines.gpu.first_pass.free_memory", lambda xp, device: 0)
    x, y = Case(name, {}).draw("float32", (1, 32), (2500, 32))
    index = xd.Index(backend.asarray(y), name, max_memory=little_memory(name))
    check_knn(backend.numpy(index.knn(backend.asarray(x), k=5)), exact_matrix(backend, x, y, name))
    assert kernels.count("tensor_core_keys") + kernels.count("simt_keys") > 1


@pytest.mark.parametrize("name", ["cosine", "manhattan", "jaccard"])
def test_an_index_prepares_its_corpus_once(backend, force, kernels, name):
    force("tensor cores")
    x, y = Case(name, {}).draw("float32", (1, 16), (700, 16))
    index, exact = xd.Index(backend.asarray(y), name), exact_matrix(backend, x, y, name)
    index.knn(backend.asarray(x), k=1)
    kernels.clear()
    check_knn(backend.numpy(index.knn(backend.asarray(x), k=5)), exact)
    assert sum(kernel.startswith("make_") for kernel in kernels) == 1


@pytest.mark.parametrize("processors", [1, 10**6])
@pytest.mark.parametrize(("m", "k"), [(250, 3), (1300, 1), (1300, 40)])
def test_the_simt_kernel_in_long_and_short_chunks(backend, monkeypatch, force, processors, m, k):
    force("simt")
    monkeypatch.setattr(choice.fused_engine(backend.xp, backend.device).gpu, "processors", processors)
    check_searches(backend, *Case("manhattan", {}).draw("float32", (70, 3), (m, 3)), "manhattan", k)
