"""The compiled reductions of columns, and the transforms that work on many columns at once."""

import cProfile
import math
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.processors import before_a_guard_page, use_processor

import xpdist as xd
from xpdist._inputs.labels import factorize
from xpdist._llvm.parallel import parallel_map

NAMES = ("mean", "midrange", "variance", "mean_absolute_deviation")
ORDERS = {
    "across": lambda x: x,
    "down": lambda x: x.T.copy().T,
    "strided": lambda x: x.repeat(2, axis=1)[::-1, ::2],
}


def drawn(shape, dtype="float64"):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) + 1e4 * (np.arange(shape[1]) % 3)
    x[rng.random(shape) < 0.1 * (np.arange(shape[1]) % 2)] = np.nan
    return x.astype(dtype)


def assert_as_portable(x, tolerance):
    weights = np.arange(len(x)) % 3 + (len(x) == 1)
    for call in (*(getattr(xd.stats, name) for name in NAMES), lambda x: xd.stats.mean(x, weights=weights)):
        found = call(x)
        with xd.config(engine="portable"):
            assert_allclose(found, call(x), rtol=tolerance, atol=tolerance / 100, strict=True)


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_gives_the_portable_values(dtype, order):
    for shape in ((1, 1), (1, 9), (2, 300), (17, 3), (513, 8), (1100, 261)):
        assert_as_portable(ORDERS[order](drawn(shape, dtype)), 2e-6 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("kind", ["bool", "int8", "uint16", "uint64"])
def test_whole_numbers_are_read_as_they_are(kind):
    assert_as_portable(np.random.default_rng(0).integers(-3, 3, (70, 11)).astype(kind), 1e-6)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("processor", ["host", "avx2"])
def test_nothing_is_read_past_the_end(monkeypatch, processor):
    use_processor(monkeypatch, processor)
    x, weights = before_a_guard_page(drawn((37, 13))), before_a_guard_page(np.ones(13))
    for rows in (x, x.T):
        assert_allclose(xd.stats.variance(rows), np.nanvar(rows, axis=0))
    assert_allclose(xd.stats.mean(x.T, weights=weights), np.nanmean(x, axis=1))


@pytest.mark.parametrize("order", ["across", "down"])
def test_threads_change_no_bit(order):
    x = ORDERS[order](drawn((1500, 333)))
    x[:, 5] += 1e9
    for name in NAMES:
        found = []
        for threads in (1, 3):
            with xd.config(threads=threads):
                found.append(getattr(xd.stats, name)(x))
        assert_array_equal(*found)


def test_long_columns_keep_their_digits():
    x = np.full((1_000_000, 2), 0.1)
    x[7, 1] = math.nextafter(0.1, 1)
    for rows in (x, np.asfortranarray(x)):
        assert_allclose(xd.stats.mean(rows), 0.1, rtol=1e-13)
        assert_allclose(xd.stats.variance(rows), [0, (x[7, 1] - 0.1) ** 2 * (1e-6 - 1e-12)], rtol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_blocks_follow_max_memory(dtype, name):
    x = drawn((50_000, 8), dtype)
    x[:, 0], x[:, 2] = 0.1, np.nan
    with xd.config(engine="portable", max_memory=2**18):
        tracemalloc.start()
        getattr(xd.stats, name)(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**18


def test_tensors_take_the_threads_of_torch(monkeypatch):
    torch, asked = pytest.importorskip("torch"), []

    def counted(function, tasks, threads):
        asked.append(threads)
        return parallel_map(function, tasks, threads)

    monkeypatch.setattr("xpdist._statistics.kernels.parallel_map", counted)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    xd.stats.mean(x := torch.ones(2000, 512))
    with xd.config(threads=3):
        xd.stats.mean(x)
    assert asked == [1, 3]


def test_tied_columns_are_cut_together():
    x = np.random.default_rng(0).geometric(np.linspace(0.1, 0.9, 400), (60, 400)).astype(float)
    x[:50, ::7] = np.nan
    edges = xd.prepare.discretize.fit(x, 5, "frequency").edges
    for found, column in zip(edges, x.T, strict=True):
        assert_array_equal(found, xd.prepare.discretize.fit(column, 5, "frequency").edges[0])
    (profile := cProfile.Profile()).runcall(xd.prepare.discretize.fit, x, 5, "frequency")
    assert sum(entry.callcount for entry in profile.getstats()) < 3 * x.shape[1]


@pytest.mark.parametrize("bins", [1, 2, 3, 8, 9, 40])
def test_bins_are_those_of_a_search_of_each_column(backend, bins):
    x = drawn((900, 41)).round(1)
    x[:, 2], x[:, 3], x[:800, 4] = 7, np.nan, 1e4
    later = np.r_[x, np.full((1, 41), np.inf), np.full((1, 41), -np.inf)]
    later[0, 3] = 1
    for method in ("width", "frequency"):
        fitted = xd.prepare.discretize.fit(backend.asarray(x), bins, method)
        truth = np.array(
            [
                np.searchsorted(edges[1:-1], own, "right")
                for edges, own in zip(fitted.edges, later.T, strict=True)
            ]
        )
        truth = np.where(np.isnan(later) | (np.arange(41) == 3), np.nan, truth.T)
        assert_array_equal(backend.numpy(fitted(backend.asarray(later))), truth)


def test_ranks_are_those_of_each_column(backend):
    x = drawn((900, 41)).round(1)
    x[:, 2], x[:, 3], x[:, 4], x[:, 20] = 7, np.nan, np.arange(900) % 2, np.arange(900) % 3
    fitted, later = (
        xd.prepare.rank_scale.fit(backend.asarray(x), {20: [2, 1, 0]}),
        x + 0.03 * (np.arange(41) != 20),
    )
    found = backend.numpy(fitted(backend.asarray(later)))
    assert_array_equal(found[:, [2, 3, 20]], np.c_[0 * x[:, 2], x[:, 3], 1 - x[:, 20] / 2])
    for place in set(range(41)) - {2, 3, 20}:
        levels = np.unique(x[:, place][~np.isnan(x[:, place])])
        assert_allclose(found[:, place], np.interp(later[:, place], levels, np.linspace(0, 1, len(levels))))


@pytest.mark.parametrize("shape", [(30, 200), (90, 40), (3000, 6)])
@pytest.mark.parametrize(("decay", "offset"), [(0.8, 3), (0.8, 1e4), (0.03, 0)])
def test_components_are_those_of_a_singular_value_decomposition(backend, dtype, shape, decay, offset):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(shape) * decay ** np.arange(shape[1]) + offset).astype(dtype)
    gaps = x.astype(float) - offset
    left, sizes, _ = np.linalg.svd(gaps - gaps.mean(axis=0), full_matrices=False)
    found = backend.numpy(xd.prepare.pca(backend.asarray(x), 4))
    assert_allclose(abs(found) / sizes[:4], abs(left[:, :4]), atol=1e-7 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("kind", ["bool", "int8", "uint64", "float32", "float64"])
def test_whole_labels_are_coded_as_by_sorting(kind):
    values = np.random.default_rng(0).integers(0 if kind == "uint64" else -128, 128, 700).astype(kind)
    for odd in (values[1], *[np.nan, 0.5, np.inf] * (values.dtype.kind == "f")):
        values[5] = odd
        codes, labels = factorize(values)
        assert_array_equal(labels, np.unique(values[values == values]), strict=True)
        assert_array_equal(codes, np.where(values == values, np.searchsorted(labels, values), -1))


def test_equal_rows_among_many():
    x = np.random.default_rng(0).integers(3, size=(900, 7)).astype(float)
    x[x == 2] = np.nan
    _, kinds, counts = np.unique(np.nan_to_num(x, nan=2), axis=0, return_inverse=True, return_counts=True)
    truth = sorted(np.flatnonzero(kinds == kind).tolist() for kind in np.flatnonzero(counts > 1))
    assert [group.tolist() for group in xd.duplicates(x)] == truth


@pytest.mark.parametrize("shape", [(3001, 3), (70, 130)])
def test_short_rows_are_scaled_as_long_ones(dtype, shape):
    x = drawn(shape, dtype)
    before, gaps = x.copy(), x - np.nanmean(x.astype(float), axis=0)
    assert_allclose(
        xd.prepare.zscore(x), gaps / np.nanstd(gaps, axis=0), atol=1e-6 if dtype == "float32" else 1e-10
    )
    assert_array_equal(x, before)
