"""How `duplicates` treats missing values and rows with many copies."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpdist as xd

nan = np.nan


def groups(*args, **params):
    return [np.from_dlpack(group).tolist() for group in xd.duplicates(*args, **params)]


def components(linked):
    reach = linked | linked.T | np.eye(len(linked), dtype=bool)
    for _ in range(len(linked).bit_length()):
        reach = reach @ reach
    found = {tuple(np.flatnonzero(row).tolist()) for row in reach}
    return sorted(list(group) for group in found if len(group) > 1)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("metric", ["gower", "hamming"])
def test_a_gap_does_not_link_different_rows(library, metric):
    module = pytest.importorskip(library)
    table = module.table if library == "pyarrow" else module.DataFrame
    frame = table({"t": [*"aaaa", None, None], "n": [1.0, 2.0, None, None, None, None]})
    assert groups(frame[:3], 0, metric) == []
    assert groups(frame, 0, metric) == groups(frame, 0.49, metric) == [[2, 3], [4, 5]]
    assert groups(frame, 0.5, metric) == [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize("metric", ["gower", "hamming", "nan_euclidean", "euclidean", None])
@pytest.mark.parametrize("radius", [0, 0.13, 0.26])
def test_gaps_equal_each_other_and_differ_fully_from_values(backend, metric, radius):
    x = np.random.default_rng(0).choice([0, 0.125, 0.25, 1, nan], size=(90, 4))
    x[:12] = x[12:24]
    a, b = x[:, None], x[None]
    gaps, one_gap = np.nan_to_num(abs(a - b)), np.isnan(a) != np.isnan(b)
    if metric in ("gower", "hamming"):
        distances = np.where(one_gap, 1, gaps if metric == "gower" else gaps > 0).mean(axis=-1)
    else:
        distances = np.linalg.norm(np.where(one_gap, np.inf, gaps), axis=-1)
    found = xd.duplicates(backend.asarray(x), radius, metric)
    assert [backend.numpy(group).tolist() for group in found] == components(distances <= radius)


def test_a_gap_differs_from_an_absent_trait():
    assert groups([[0, 0], [0, 0], [0, nan], [1, 0]], 0.9, "gower", asymmetric=[0, 1]) == [[0, 1]]


@pytest.mark.parametrize(("metric", "radius"), [("dot", -3), ("russellrao", 0.5), ("seuclidean", 1.3)])
def test_copies_count_as_any_other_rows_do(metric, radius):
    x = np.random.default_rng(0).choice([0.0, 0, 1, 2], size=(12, 4))[[*range(12), *[0] * 20, *range(6)]]
    assert groups(x, radius, metric) == components(xd.cdist(x, metric=metric) <= radius)


def test_sparse_rows_are_equal_by_value():
    sparse = pytest.importorskip("scipy.sparse")
    rows = sparse.csr_array(([1.0, 2, 0, 2, 1, 1, 1, 1], [0, 2, 1, 2, 0, 0, 2, 2], [0, 2, 5, 8, 8, 8]))
    assert groups(rows) == groups(rows, 0.1, "manhattan") == [[0, 1, 2], [3, 4]]
    assert rows.nnz == 8


@pytest.mark.parametrize("form", ["array", "frame", "bits", "sparse"])
def test_many_copies_are_one_group(form):
    x = np.random.default_rng(0).integers(2, size=(600, 64)).astype(float)
    x[::2], metric = x[0], "jaccard"
    if form == "frame":
        x = pytest.importorskip("pandas").DataFrame(x).assign(id=[[row] for row in range(600)])
        metric = xd.Gower(ignore=["id"])
    elif form != "array":
        x = xd.pack_bits(x) if form == "bits" else pytest.importorskip("scipy.sparse").csr_array(x)
    assert_array_equal(xd.duplicates(x, 0.01, metric), [np.arange(0, 600, 2)])


@pytest.mark.parametrize("gaps", [False, True])
def test_groups_with_more_near_rows_than_a_list_holds(gaps):
    rng = np.random.default_rng(0)
    x = np.repeat([0, 1, 2, 4, 5], 30)[:, None] + rng.normal(size=(150, 2)) * 0.02
    x[::2, 1] = nan if gaps else x[::2, 1]
    one_gap = np.isnan(x)[:, None, 1] != np.isnan(x)[:, 1]
    distances = np.nanmax(abs(x[:, None] - x), axis=-1)
    assert groups(x, 0.95, "chebyshev") == components((distances <= 0.95) & ~one_gap)


def test_an_asymmetric_measure_links_either_way():
    # The first row holds each of 30 others, and they hold none of one another.
    x = np.r_[np.ones((1, 30)), np.eye(30)]
    for alpha, beta in (0, 1), (1, 0):
        assert groups(x, 0.1, "tversky", alpha=alpha, beta=beta) == [list(range(31))]


def test_unfolded_fingerprints_are_compared_by_tanimoto():
    vectors = pytest.importorskip("rdkit.DataStructs")
    rows = [vectors.SparseBitVect(2**20) for _ in range(3)]
    for row, bits in zip(rows, ([1, 2, 3, 4], [1, 2, 3], [9]), strict=True):
        row.SetBitsFromList(bits)
    assert [group.tolist() for group in xd.duplicates(rows, 0.3)] == [[0, 1]]
