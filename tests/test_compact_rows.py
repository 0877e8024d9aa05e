"""Rows of float16, bfloat16, int8 and uint8 are searched as they are, and give the results of floats."""

import tracemalloc

import numpy as np
import pytest

import xpdist as xd

COMPACT = ["float16", "bfloat16", "int8", "uint8"]


def compact(backend, name, shape, seed=0):
    """Rows of that dtype, and their values as float32."""
    if not hasattr(backend.xp, name):
        pytest.skip(f"{backend.library} has no {name}")
    values = np.random.default_rng(seed).integers(-128, 128, shape) + 128 * (name == "uint8")
    rows = backend.asarray(values / (7 if "float" in name else 1), "float32")
    rows = backend.xp.astype(rows, getattr(backend.xp, name))
    return rows, backend.xp.astype(rows, backend.xp.float32)


def assert_same(backend, found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(backend.numpy(mine), backend.numpy(theirs), strict=True)


@pytest.mark.parametrize(
    ("name", "metric", "d"),
    [
        ("float16", "cosine", 20),
        ("bfloat16", "euclidean", 7),
        ("int8", "dot", 12),
        ("uint8", "manhattan", 20),
    ],
)
def test_an_index_gives_the_results_of_its_float_copy(backend, name, metric, d):
    rows, floats = compact(backend, name, (35, d))
    index, copy, queries = xd.Index(rows, metric), xd.Index(floats, metric), floats[:5, :] + 0.3
    similarity = metric in ("cosine", "dot")
    for asked in queries, None:
        assert_same(backend, *(each.knn(asked, k=3, similarity=similarity) for each in (index, copy)))
    radius = float(copy.knn(queries, k=3).values[0, 2])
    assert_same(backend, *(each.within(queries, radius=radius) for each in (index, copy)))


def test_queries_get_the_gradients_that_a_float_copy_gives():
    torch = pytest.importorskip("torch")
    rows, queries = torch.randn(50, 8).bfloat16(), torch.randn(4, 8, requires_grad=True)
    for k in 2, 20:
        found = [xd.Index(each, "cosine").knn(queries, k=k).values.sum() for each in (rows, rows.float())]
        assert torch.equal(*(torch.autograd.grad(each, queries)[0] for each in found))


@pytest.mark.parametrize("engine", ["auto", "portable"])
@pytest.mark.parametrize(("name", "most"), [("float32", 1.3), ("float16", 1.6), ("int8", 1.1)])
def test_an_index_takes_little_more_memory_than_its_rows(name, most, engine):
    rows = np.random.default_rng(0).integers(-128, 128, (8000, 384)).astype(name)
    options = {"metric": "cosine", "engine": engine, "plan": {"prefilter": "int8"}, "max_memory": 2**22}
    xd.Index(rows, **options).knn(rows[:1], k=1)
    tracemalloc.start()
    index = xd.Index(rows, **options)
    index.knn(rows[:1], k=1)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < most * rows.nbytes
    assert peak < kept + 2**22


@pytest.mark.parametrize("name", COMPACT)
def test_added_rows_stay_compact_only_if_that_loses_nothing(backend, name):
    rows, floats = compact(backend, name, (12, 5))
    index, copy = xd.Index(rows[:4, :]), xd.Index(floats[:4, :])
    for each in index, copy:
        each.add(rows[4:8, :])
        each.add(floats[8:, :])
    # The host reads JAX's bfloat16 as float32.
    assert index.rows().dtype == (floats if (backend.name, name) == ("jax", "bfloat16") else rows).dtype
    for added in floats[:2, :] + 0.001, floats[:1, :] + 70_000.5, rows[:2, :]:
        for each in index, copy:
            each.add(added)
    assert_same(backend, [index.rows()], [copy.rows()])
    if backend.name != "triton-interpreter":
        assert_same(backend, *(each.knn(floats[:2, :], k=17) for each in (index, copy)))


def test_a_single_search_makes_no_copy_of_its_corpus():
    rows = np.random.default_rng(0).integers(0, 256, (20_000, 100), "uint8")
    expected = xd.knn(rows[:1], rows.astype("float32"), k=3)
    xd.knn(rows[:1], rows, k=3)
    tracemalloc.start()
    found = xd.knn(rows[:1], rows, k=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes
    np.testing.assert_array_equal(found, expected)
