"""Searches that pick from all of a query's values give what sorting those values does."""

import sys
from functools import partial

import numpy as np
import pytest
from support.processors import before_a_guard_page, following, record_calls, use_processor
from support.searches import check_knn, check_within

import xpdist as xd
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.prefilter.products import has_int8_dot
from xpdist._engines.cpu.search.kd_tree import KdTree
from xpdist._engines.cpu.search.producers import ExactTiles, Int8Tiles
from xpdist._engines.cpu.search.streaming import Stream


@pytest.fixture
def _materialising():
    with following(selection="materialise", prefilter=None):
        yield


def awkward_rows(shape, dtype, seed):
    """Ties, a few undefined or extreme rows, and in float64 rows that float32 cannot tell apart."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal(shape)
    rows[..., ::3, :] = np.round(rows[..., ::3, :]) + 1e-9 * rng.integers(0, 3, rows[..., ::3, :].shape)
    rows[..., 5::41, :] *= 1e-25
    rows[..., 7::53, 0] = rng.choice([np.nan, np.inf], rows[..., 7::53, 0].shape)
    return rows.astype(dtype)


def exact(x, y, metric="euclidean"):
    return xd.paired(x[..., :, None, :], y[..., None, :, :], metric)


@pytest.mark.usefixtures("_materialising")
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_every_length_of_row_and_of_list(metric, dtype):
    for n, m in [(1, 1), (3, 31), (9, 63), (1, 64), (30, 65), (2, 129), (61, 700), (11, 2111)]:
        x, y = awkward_rows((n, 3), dtype, 0), awkward_rows((m, 3), dtype, 1)
        for k in {min(k, m) for k in (1, 2, 13, 14, 64, 65, 300, m)}:
            check_knn(xd.knn(x, y, k=k, metric=metric), exact(x, y, metric))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("metric", ["euclidean", "correlation", "chebyshev"])
def test_few_queries_among_long_rows(metric, dtype):
    for n, m, d in [(1, 3, 96), (2, 601, 131), (8, 130, 2100)]:
        y = before_a_guard_page(awkward_rows((m, d), dtype, 1))
        with following(selection="materialise", prefilter=None, tiles="single pairs"):
            check_knn(xd.knn(y[-n:], y, k=m, metric=metric), exact(y[-n:], y, metric))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("selection", ["materialise", "streaming"])
@pytest.mark.parametrize(
    ("processor", "metric", "precision", "weighted"),
    [
        ("host", "euclidean", "float32", False),
        ("host", "cosine", "float64", True),
        ("host", "chebyshev", "float32", False),
        ("host", "braycurtis", "float32", False),
        ("avx2", "manhattan", "float32", True),
        ("baseline", "euclidean", "float64", False),
    ],
)
def test_unpacked_tiles_give_the_values_of_single_pairs(
    monkeypatch, selection, processor, metric, precision, weighted
):
    use_processor(monkeypatch, processor)
    for n, m, d in [(17, 33, 96), (61, 301, 131), (13, 18, 513), (31, 70, 2048), (25, 21, 4203)]:
        x, y = (before_a_guard_page(awkward_rows((count, d), precision, count)) for count in (n, m))
        params = {"metric": metric, **({"w": before_a_guard_page(np.linspace(1, 2, d))} if weighted else {})}
        values = xd.paired(x[:, None], y, **params)
        radius = np.sort(values, None)[n * m // 2]
        with following(selection=selection, prefilter=None, tiles="unpacked"):
            check_knn(xd.knn(x, y, k=m, **params), values)
            check_within(xd.within(x, y, radius=radius, **params), values, radius)


@pytest.mark.usefixtures("_materialising")
@pytest.mark.parametrize(("threads", "room"), [(1, 2**24), (3, 2**24), (3, 2**17)])
def test_hits_from_every_task_and_range_of_queries(monkeypatch, threads, room, dtype):
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    monkeypatch.setattr(tuning, "MOST_LIST_BYTES", room)
    rng = np.random.default_rng(0)
    for n, m in [(1, 2), (5, 64), (403, 129), (90, 333)]:
        x, y = awkward_rows((n, 5), dtype, 0), awkward_rows((m, 5), dtype, 1)
        values, mask, labels = exact(x, y), rng.random((n, m)) < 0.5, (np.arange(n) % 3, np.arange(m) % 3)
        for radius in (0, 2, np.inf):
            search = partial(xd.within, radius=radius, threads=threads)
            check_within(search(x, y), values, radius)
            check_within(search(x, y, mask=mask), values, radius, mask)
            check_within(search(x, y, exclude=labels), values, radius, labels[0][:, None] != labels[1])
            check_within(search(y), exact(y, y), radius, ~np.eye(m, dtype=bool))


@pytest.mark.parametrize(("radius", "streams"), [(0.01, 1), (1.0, 0)])
def test_a_sample_tells_few_hits_from_many(monkeypatch, radius, streams):
    made = record_calls(monkeypatch, Stream, "__init__")
    rows = np.random.default_rng(0).standard_normal((3000, 3), np.float32)
    with following(selection="adaptive"):
        check_within(xd.within(rows, radius=radius), exact(rows, rows), radius, ~np.eye(3000, dtype=bool))
    assert len(made) == streams


@pytest.mark.usefixtures("_materialising")
@pytest.mark.parametrize("order", ["rising", "falling", "equal", "periodic"])
def test_rows_in_an_order_that_misleads(order):
    places = np.arange(1500, dtype=np.float32)
    y = {
        "rising": places,
        "falling": 1500 - places,
        "equal": 0 * places,
        "periodic": places % 32 - places / 2000,
    }
    x = np.zeros((4, 1), np.float32)
    for k in (1, 10, 200):
        check_knn(xd.knn(x, y[order][:, None], k=k), exact(x, y[order][:, None]))


@pytest.mark.usefixtures("_materialising")
@pytest.mark.parametrize(("n", "lead"), [(1, ()), (7, ()), (50, ()), (30, (3,))])
@pytest.mark.parametrize("threads", [1, 3])
def test_filters_of_any_stride_in_every_part(monkeypatch, n, lead, threads):
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    monkeypatch.setattr(tuning, "WIDEST_PART", 128)
    rng, m = np.random.default_rng(0), 333
    x, y = awkward_rows((*lead, n, 13), "float32", 0), awkward_rows((*lead, m, 13), "float32", 1)
    values, mask = exact(x, y), rng.random((*lead, n, m)) < rng.random((*lead, n, 1)) ** 3
    own, theirs = rng.integers(0, 2, (*lead, n)), rng.integers(0, 2, (*lead, 2 * m))
    for k in (1, 20, 200):
        for given in (mask, np.asfortranarray(mask), mask[..., :1, :], mask[..., :1]):
            check_knn(xd.knn(x, y, k=k, mask=given, pad=True, threads=threads), values, given)
        for labels in (theirs[..., :m], theirs[..., ::2]):
            found = xd.knn(x, y, k=k, mask=~mask, exclude=(own, labels), pad=True, threads=threads)
            check_knn(found, values, ~mask & (own[..., None] != labels[..., None, :]))
        check_knn(xd.knn(y, k=k, threads=threads), exact(y, y), ~np.eye(m, dtype=bool))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.usefixtures("_materialising")
@pytest.mark.parametrize("processor", ["host", "baseline", "avx2"])
def test_each_processor_stays_inside_the_arrays(monkeypatch, processor):
    use_processor(monkeypatch, processor)
    x, y = (before_a_guard_page(awkward_rows((count, 19), "float32", count)) for count in (67, 135))
    mask, labels = before_a_guard_page(np.ones((67, 135), bool)), before_a_guard_page(np.arange(135) % 5)
    for k in (3, 100):
        found = xd.knn(x, y, k=k, mask=mask, exclude=(labels[:67], labels))
        check_knn(found, exact(x, y), labels[:67, None] != labels)


@pytest.mark.parametrize(
    ("shape", "maker", "name"),
    [((900, 9), ExactTiles, "pack"), ((30000, 133), Int8Tiles, "pack"), ((2**20, 2), KdTree, "__init__")],
    ids=["panels", "codes", "tree"],
)
def test_an_index_prepares_its_rows_once_enough_queries_have_come(monkeypatch, shape, maker, name):
    if maker is Int8Tiles and not has_int8_dot(use_processor(monkeypatch, "host")):
        pytest.skip("this processor has no int8 prefilter")
    made = record_calls(monkeypatch, maker, name)
    x, y = awkward_rows((1, shape[1]), "float32", 0), awkward_rows(shape, "float32", 1)
    index = xd.Index(y, threads=1)
    first = index.knn(x, k=5)
    assert not made
    for _ in range(2100):
        last = index.knn(x, k=5)
    np.testing.assert_array_equal(last, first)
    assert len(made) == 1
    check_knn(first, exact(x, y))
