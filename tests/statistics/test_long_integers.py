"""Integers beyond 2**53, such as nanosecond timestamps, give what the same values less their offset give."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

START = 1_700_000_000_000_000_000
SMALL = np.array([[0, 4], [100, 1], [1, 0], [7, 2], [3, 3], [5, 9]])
LATER = np.array([[2, 1], [60, 8]])
CALLS = {
    **{name: getattr(xd.stats, name) for name in ("std", "variance", "mean_absolute_deviation", "iqr")},
    "outliers": xd.stats.outliers,
}
TRANSFORMS = [
    ("zscore", (), "origin"),
    ("zscore", ("mean_absolute",), "origin"),
    ("minmax", (), "origin"),
    ("pca", (), "mean"),
    ("rank_scale", (), "levels"),
    ("binarize", ("mean",), "thresholds"),
    ("binarize", ("median",), "thresholds"),
    *(("discretize", (3, method), "edges") for method in ("width", "frequency", "kmeans")),
]


@pytest.mark.parametrize("start", [START + 77, -(2**63), 2**63 - 101])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.skip_backends("strict-no-float64", reason="the results must be float64")
def test_spreads(backend, name, start):
    found = CALLS[name](backend.asarray(SMALL + np.array([start, 0])))
    assert_allclose(backend.numpy(found), CALLS[name](SMALL), rtol=1e-13)


@pytest.mark.parametrize(("name", "args", "learnt"), TRANSFORMS)
def test_transforms(backend, name, args, learnt):
    function, offset = getattr(xd.prepare, name), np.array([START + 77, 0])
    plain = function.fit(SMALL, *args)
    fitted = pickle.loads(pickle.dumps(function.fit(backend.asarray(SMALL + offset), *args)))
    for rows in (SMALL, LATER):
        assert_allclose(backend.numpy(fitted(backend.asarray(rows + offset))), plain(rows), atol=1e-12)
    for found, expected, start in zip(getattr(fitted, learnt), getattr(plain, learnt), offset, strict=True):
        assert_allclose(found, expected + start, rtol=1e-15)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("gap", [[], [None]])
def test_frames(library, gap):
    module = pytest.importorskip(library)

    def frame(start):
        times, sizes = [start + time for time in (0, 100, 1)] + gap, [0.5, 2, 1, *gap]
        if library == "pandas":
            return module.DataFrame({"t": module.array(times, "Int64") if gap else times, "size": sizes})
        return (module.table if library == "pyarrow" else module.DataFrame)({"t": times, "size": sizes})

    for call in (*CALLS.values(), *(getattr(xd.prepare, name) for name in ("zscore", "pca", "rank_scale"))):
        assert_allclose(call(frame(START)), call(frame(0)), atol=1e-12)
    assert xd.stats.iqr(frame(START)["t"]) == 50


@pytest.mark.parametrize("start", [START, 2**64 - 101, 10**30])
@pytest.mark.parametrize("gap", [[], [None], [np.nan]], ids=str)
def test_lists(start, gap):
    values = [start, start + 100, start + 1, *gap]
    assert_allclose(xd.stats.std(values), np.std([0, 100, 1]))
    assert_allclose(xd.stats.std([[value, 0.5] for value in values]), [np.std([0, 100, 1]), 0])


def test_a_threshold_is_compared_exactly(backend):
    x = backend.asarray(START + np.array([[0, 100], [100, 0], [1, 1]]))
    for threshold in (START + 1, [START + 1, START + 1], np.int64(START + 1)):
        assert backend.numpy(xd.prepare.binarize(x, threshold)).tolist() == [[0, 1], [1, 0], [0, 0]]
    assert backend.numpy(xd.prepare.binarize(x, [START, 0.5])).tolist() == [[0, 1], [1, 1], [1, 1]]


def test_small_values_among_long_ones_keep_their_digits():
    x = np.array([1, 2, START, START + 10**6, START + 10**7])
    assert xd.stats.five_number(x).minimum == 1
    assert xd.prepare.rank_scale(x).tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert xd.prepare.binarize(x, 1).tolist() == [0, 1, 1, 1, 1]
    assert xd.stats.iqr([0, START, START + 1, START + 2, START + 3]) == 2


def test_ranks_that_no_offset_keeps_are_refused():
    x = [1, 2, START, START + 1]
    for call in (xd.prepare.rank_scale, lambda x: xd.prepare.discretize(x, 4, "frequency")):
        with pytest.raises(ValueError, match="convert it to float64"):
            call(x)
    assert_array_equal(xd.prepare.rank_scale(x, x) * 3, [0, 1, 2, 3])


def test_impute_does_not_round_a_list():
    assert xd.impute([[0, START + 1], [1, None], [9, START + 5]], 1)[:, 1].tolist() == [START + 1] * 2 + [
        START + 5
    ]


def test_conversion_by_the_range(backend):
    found = xd.to_similarity(backend.asarray(START + np.array([[0, 100], [25, 50]])), "minmax")
    assert backend.numpy(found).tolist() == [[1, 0], [0.75, 0.5]]
