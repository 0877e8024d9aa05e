"""xd.stats against NumPy, SciPy and the textbook."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.backends import reference_data

import xpdist as xd

nan, inf = np.nan, np.inf


def quantiles(*shares):
    return lambda x: np.nanquantile(x, shares, axis=0)


EXPECTED = {
    "mean": lambda x: np.nanmean(x, axis=0),
    "median": lambda x: np.nanmedian(x, axis=0),
    "midrange": lambda x: (np.nanmin(x, axis=0) + np.nanmax(x, axis=0)) / 2,
    "iqr": lambda x: np.subtract(*quantiles(0.75, 0.25)(x)),
    "variance": lambda x: np.nanvar(x, axis=0),
    "std": lambda x: np.nanstd(x, axis=0),
    "mean_absolute_deviation": lambda x: np.nanmean(abs(x - np.nanmean(x, axis=0)), axis=0),
}


def expected(name, x):
    with warnings.catch_warnings(action="ignore"):
        return EXPECTED[name](np.asarray(x, dtype=np.float64))


def awkward(count, dtype):
    """Columns that are plain, far from 0, partly missing, wholly missing and constant."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, 5)) + np.array([3, 1e6, 5, 0, 0])
    x[rng.random(count) < 0.2, 2], x[:, 3], x[:, 4] = nan, nan, 0.1
    return x.astype(dtype)


@pytest.mark.parametrize("name", EXPECTED)
def test_columns_match_numpy(backend, dtype, name):
    for x in (awkward(30_001, dtype), awkward(10, dtype), awkward(30_001, dtype)[:, [0, 1, 4]].copy()):
        found = backend.numpy(getattr(xd.stats, name)(backend.asarray(x)))
        assert found.dtype == dtype
        assert_allclose(found, expected(name, x), rtol=1e-6 if dtype == "float32" else 1e-10, atol=1e-12)
        if name in ("variance", "std", "mean_absolute_deviation", "iqr"):
            assert found[-1] == 0


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.skip_backends("strict-no-float64", reason="the results must be float64")
def test_vectors_integers_and_empty_input(backend, name):
    function, values = getattr(xd.stats, name), [100, 127, -128, 127, 3, 9]
    for kind, result in (("int8", "float32"), ("int64", "float64"), ("bool", "float32")):
        found = backend.numpy(function(backend.asarray(values, kind)))
        assert (found.shape, found.dtype) == ((), result)
        assert_allclose(found, expected(name, np.array(values, kind)), rtol=1e-6)
    assert_array_equal(backend.numpy(function(backend.asarray(np.empty((0, 2))))), [nan, nan])
    assert backend.numpy(function(backend.asarray(np.empty((3, 0))))).shape == (0,)


@pytest.mark.parametrize("name", EXPECTED)
def test_any_memory_order(name):
    x = awkward(5000, "float32")[:, :2].repeat(3, axis=1)
    for view in (np.asfortranarray(x), x[::-2, ::2], x.astype(">f4"), x[:, 1], x[:, 0].astype("float16")):
        assert_allclose(getattr(xd.stats, name)(view), expected(name, view), rtol=1e-6)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_frames_and_their_columns(library):
    module = pytest.importorskip(library)
    columns = {"a": [1, None, 4, 4], "b": [0.5, 2.5, None, 3.0], "c": ["x", "y", "y", None]}
    make = module.table if library == "pyarrow" else module.DataFrame
    frame = make(columns)
    assert_array_equal(xd.stats.mean(make({name: columns[name] for name in "ab"})), [3, 2])
    assert xd.stats.median(frame["a"]) == 4
    assert [found.tolist() for found in xd.stats.modes(frame)] == [[4], [0.5, 2.5, 3], ["y"]]
    with pytest.raises(TypeError, match="column 'c' of x holds text"):
        xd.stats.mean(frame)


def test_extreme_sizes(backend):
    for dtype, size in (("float32", 1e38), ("float32", 1e-30), ("float64", 5e307), ("float64", 1e-200)):
        x = backend.asarray(np.array([[1, 2], [3, 2], [3, 2], [1, 2]]) * size, dtype)
        assert_allclose(backend.numpy(xd.stats.std(x)), [size, 0], rtol=1e-6)
        for name in ("mean", "median", "midrange"):
            assert_allclose(backend.numpy(getattr(xd.stats, name)(x)), [2 * size] * 2, rtol=1e-6)


def test_a_rare_value_does_not_spoil_the_spread(backend, dtype):
    x = np.random.default_rng(3).standard_normal((100_000, 3)).astype(dtype)
    x[0, 0], x[1:, 1], x[7, 1], x[:-5, 2] = 1e3, 0.1, 0.2, nan
    for name in ("std", "mean_absolute_deviation"):
        found = backend.numpy(getattr(xd.stats, name)(backend.asarray(x)))
        truth = [expected(name, column) for column in x.T]
        assert_allclose(found, truth, rtol=1e-6 if dtype == "float32" else 1e-10)


def test_infinities_are_values(backend):
    x = backend.asarray([[1, -inf, 1, inf], [2, 0, inf, nan], [inf, inf, inf, 1]])
    assert_array_equal(backend.numpy(xd.stats.mean(x)), [inf, nan, inf, inf])
    assert_array_equal(backend.numpy(xd.stats.median(x)), [2, 0, inf, inf])
    assert_array_equal(backend.numpy(xd.stats.std(x)), [nan] * 4)
    assert backend.numpy(xd.stats.outliers(backend.asarray([1, 2, 3, 4, inf]))).tolist() == [0, 0, 0, 0, 1]


def test_weighted_and_trimmed_means(backend):
    trim_mean = pytest.importorskip("scipy.stats").trim_mean
    x, w = awkward(101, "float64")[:, :3], np.arange(101.0)
    known = ~np.isnan(x).T
    weighted = [np.average(column[kept], weights=w[kept]) for column, kept in zip(x.T, known, strict=True)]
    trimmed = [trim_mean(column[kept], 0.15) for column, kept in zip(x.T, known, strict=True)]
    for width in (2, 3):
        rows = backend.asarray(x[:, :width])
        assert_allclose(backend.numpy(xd.stats.mean(rows, weights=w)), weighted[:width], rtol=1e-13)
        assert_allclose(backend.numpy(xd.stats.mean(rows, trim=0.15)), trimmed[:width], rtol=1e-13)
    assert backend.numpy(xd.stats.mean(backend.asarray([inf, 2, 4]), weights=[0, 1, 1])) == 3
    tiny = backend.asarray([1e-30, 3e-30], "float32")
    assert_allclose(backend.numpy(xd.stats.mean(tiny, weights=tiny)), 2.5e-30, rtol=1e-6)


def test_quantiles_and_sample_variance(backend):
    x = awkward(50, "float64")[:, :3]
    rows, shares = backend.asarray(x), [[0, 0.1], [0.73, 1]]
    assert_allclose(backend.numpy(xd.stats.quantile(rows, shares)), quantiles(*shares)(x), rtol=1e-15)
    assert_allclose(backend.numpy(xd.stats.five_number(rows)), quantiles(0, 0.25, 0.5, 0.75, 1)(x))
    assert backend.numpy(xd.stats.five_number(rows[:, 0]).maximum) == x[:, 0].max()
    assert_allclose(backend.numpy(xd.stats.variance(rows, ddof=1)), np.nanvar(x, axis=0, ddof=1))
    assert np.isnan(backend.numpy(xd.stats.std(rows[:1, 0], ddof=1)))


def test_outliers_lie_strictly_beyond_the_fences(backend):
    x = backend.asarray([[-1, -1.5], [2, 2], [3, 3], [4, 4], [7, 7.5], [nan, nan]], "float32")
    assert np.argwhere(backend.numpy(xd.stats.outliers(x))).tolist() == [[0, 1], [4, 1]]


def test_modes(backend):
    found = xd.stats.modes(
        backend.asarray([[2, nan, nan], [1, nan, nan], [2, 7, nan], [1, nan, nan], [0, 5, nan]])
    )
    assert [backend.numpy(own).tolist() for own in found] == [[1, 2], [5, 7], []]
    large = 2**60 + np.array([0, 1, 1])
    assert backend.numpy(xd.stats.modes(backend.asarray(large))).tolist() == [2**60 + 1]
    assert backend.numpy(xd.stats.modes(backend.asarray([True, False, True]))).tolist() == [True]


def test_grouped_median(backend):
    counts = backend.asarray([[1, 2, 0, nan], [4, 0, 0, 2], [0, 2, 0, 0]])
    assert_array_equal(backend.numpy(xd.stats.grouped_median([0, 10, 20, 40], counts)), [13.75, 15, nan, 15])


def test_textbook_values(backend):
    cases = {case["name"]: case for case in json.loads(reference_data("textbook.json").read_text("utf-8"))}
    for name in ("grouped_median_from_20", "grouped_median_from_21"):
        edges, counts = (backend.asarray(cases[name]["inputs"][key]) for key in ("edges", "frequencies"))
        assert_allclose(backend.numpy(xd.stats.grouped_median(edges, counts)), cases[name]["exact"])
    ages = backend.asarray(cases["ages_z_scores"]["inputs"]["x"])
    found = xd.stats.mean_absolute_deviation(ages)
    assert_allclose(backend.numpy(found), cases["ages_mean_absolute_deviation"]["exact"])
    found = xd.prepare.zscore(ages, spread="mean_absolute")
    assert_allclose(backend.numpy(found)[:4], cases["ages_z_scores"]["exact"])


@pytest.mark.parametrize("name", EXPECTED)
def test_gradients(name):
    torch = pytest.importorskip("torch")
    x = torch.tensor(awkward(12, "float64")[:, [0, 2]], requires_grad=True)
    assert x.isnan().any()
    assert torch.autograd.gradcheck(getattr(xd.stats, name), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xd.stats.mean([1, 2], trim=0.5), "trim"),
        (lambda: xd.stats.mean([1, 2], trim=0.1, weights=[1, 1]), "one of the two"),
        (lambda: xd.stats.mean([1, 2], weights=[1]), "each of 2 rows"),
        (lambda: xd.stats.mean([1, 2], weights=[1, -1]), "not negative"),
        (lambda: xd.stats.mean([1, 2], weights=[1, nan]), "finite"),
        (lambda: xd.stats.mean(np.ones((2, 2, 2))), "shape"),
        (lambda: xd.stats.mean([1j]), "real numbers"),
        (lambda: xd.stats.mean(["1", "2"]), "holds text"),
        (lambda: xd.stats.quantile([1, 2], 50), "percentile"),
        (lambda: xd.stats.std([1, 2], ddof=-1), "ddof"),
        (lambda: xd.stats.grouped_median([0, 1], [1, 2]), "one more"),
        (lambda: xd.stats.grouped_median([0, 2, 1], [1, 2]), "increase"),
        (lambda: xd.stats.grouped_median([0, 1, 2], [1, -2]), "not negative"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_modules_load_on_first_use():
    code = (
        "import sys, xpdist as xd\n"
        "assert not [name for name in sys.modules if name.startswith(('xpdist._statistics', 'xpdist.p'))]\n"
        "assert all(getattr(xd, name) for name in xd.__all__) and set(xd.__all__) <= set(dir(xd))\n"
        "assert not {'matplotlib', 'scipy'} & set(sys.modules) and not hasattr(xd, 'statistics')"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_variance_is_not_the_square_of_a_rounded_root(backend):
    assert float(xd.stats.variance(backend.asarray([1, 2, 3, 4]))) == 1.25
    assert float(xd.stats.variance(backend.asarray([1, 2, 3, 4, 5]), ddof=1)) == 2.5


@pytest.mark.parametrize("shape", [(20, 300), (65, 3), (9000, 1), (9000, 3)])
@pytest.mark.parametrize("order", "CF")
def test_spreads_far_from_zero_in_every_layout(dtype, shape, order):
    x = np.asarray(np.random.default_rng(0).standard_normal(shape) + 1e5, dtype, order)
    gaps = x.astype(float) - 1e5
    gaps -= gaps.mean(axis=0)
    tolerance = 2e-6 if dtype == "float32" else 1e-12
    assert_allclose(xd.stats.variance(x), (gaps**2).mean(axis=0), rtol=tolerance)
    assert_allclose(xd.stats.mean_absolute_deviation(x), abs(gaps).mean(axis=0), rtol=tolerance)
    assert_allclose(xd.prepare.zscore(x), gaps / gaps.std(axis=0), atol=tolerance)


def test_a_nan_with_a_sign_is_missing_too(backend, dtype):
    x = np.r_[-nan, np.arange(5000), -nan].astype(dtype)
    assert float(xd.stats.median(backend.asarray(x))) == 2499.5


def test_weights_of_one_row_may_be_a_reversed_view(backend):
    found = xd.stats.mean(backend.asarray([[2.0, 3]]), weights=np.ones(1)[::-1])
    assert backend.numpy(found).tolist() == [2, 3]
