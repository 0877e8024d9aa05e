"""Searches in which each query probes some cells of a partition. They give what the CPU's engine does."""

import numpy as np
import pytest
from support.gpu import on_gpu_engine
from support.searches import probes_of, reduced

import xpdist as xd
from xpdist._engines.pairs import Filter
from xpdist._engines.reductions.threshold import Threshold
from xpdist._engines.reductions.top_k import TopK

pytestmark = on_gpu_engine
SCANS = {"best_in_spans", "within_spans"}


def whole_rows(n, m, dtype="float32"):
    """Their Manhattan distances are exact on any engine, and tie from cell to cell."""
    rng = np.random.default_rng(0)
    return [rng.integers(3, size=(count, 3)).astype(dtype) for count in (n, m)]


def check_against_cpu(backend, x, y, allow, k, radius):
    rows, moved = (backend.asarray(x), backend.asarray(y)), allow.map(backend.asarray)
    for reduction in (TopK(k), Threshold(radius)):
        expected = reduced(reduction, x, y, allow, "manhattan")
        if isinstance(reduction, Threshold):
            reduction = reduction.converted(backend.asarray)
        found = reduced(reduction, *rows, moved, "manhattan")
        for ours, theirs in zip(found[:-1], expected[:-1], strict=True):
            np.testing.assert_array_equal(backend.numpy(ours), theirs)


@pytest.mark.parametrize("kernel", ["pairs", "unpacked"])
def test_probes_combine_with_other_filters(backend, kernels, kernel, dtype):
    (x, y), (probes, _) = whole_rows(9, 150, dtype), probes_of(9, 150, 8)
    y[7], probes[0][4] = np.nan, -1
    labels, mask = (np.arange(9) % 4, np.arange(150) % 4), np.random.default_rng(1).random((9, 150)) < 0.9
    radii = np.r_[np.inf, -1, np.arange(7) % 3].astype(dtype)
    with xd.config(plan={"kernel": kernel}):
        check_against_cpu(backend, x, y, Filter(mask, labels, 2, probes=probes), 6, radii)
    assert set(kernels) >= SCANS


def test_a_long_cell_is_cut_into_parts(backend):
    (x, y), (probes, _) = whole_rows(2, 300), probes_of(2, 300, 5)
    with xd.config(plan={"kernel": "unpacked"}):
        check_against_cpu(backend, x, y, Filter(probes=probes), 1, 1.0)


def test_probes_in_little_memory(backend, kernels):
    (x, y), (probes, _) = whole_rows(4, 60), probes_of(4, 60, 6)
    with xd.config(max_memory=9000):
        check_against_cpu(backend, x, y, Filter(probes=probes), 3, np.array([9, 0, 1, 0], "float32"))
    assert min(map(kernels.count, SCANS)) > 1


@pytest.mark.parametrize("width", [0, 2])
def test_queries_that_probe_nothing_find_nothing(backend, width):
    (x, y), ((_, cells), _) = whole_rows(3, 20), probes_of(3, 20, 5)
    check_against_cpu(backend, x, y, Filter(probes=(np.full((3, width), -1), cells)), 2, 9.0)


def test_a_stated_recall_is_exact_unless_a_plan_asks_for_the_partition(backend, kernels):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(8, size=(count, 1)) * 50.0 + rng.random((count, 2)) for count in (150, 250))
    expected, rows = xd.knn(x, y, k=2), (backend.asarray(x), backend.asarray(y))
    exact = xd.knn(*rows, k=2, recall=0.8)
    assert not SCANS & set(kernels)
    np.testing.assert_array_equal(backend.numpy(exact.indices), expected.indices)
    found = xd.knn(*rows, k=2, recall=0.8, plan={"partition": True})
    assert "best_in_spans" in kernels
    on_cpu = xd.knn(x, y, k=2, recall=0.8, plan={"partition": True})
    np.testing.assert_array_equal(backend.numpy(found.indices), on_cpu.indices)
    assert found.recall == on_cpu.recall >= 0.8
