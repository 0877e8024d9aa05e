"""Data frames as the rows of any measure."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))

COLUMNS = {"a": [1, 4, 0, 2], "b": [0.5, 2.0, 0.0, 7.0], "c": [True, False, True, True]}
ARRAY = np.column_stack(list(COLUMNS.values()))
REORDERED = dict(reversed(COLUMNS.items()))


@pytest.fixture(
    params=[pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch], ids=["pandas", "polars", "arrow", "batch"]
)
def table(request):
    return request.param


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "jaccard", "hamming", "seuclidean"])
def test_a_numeric_frame_is_its_array_with_columns_matched_by_name(table, metric):
    found = xd.cdist(table(REORDERED), pd.DataFrame(COLUMNS), metric)
    assert type(found) is np.ndarray
    assert found.dtype == np.float64
    assert_array_equal(found, xd.cdist(ARRAY, ARRAY.copy(), metric))


def test_every_call(table):
    frame = table(COLUMNS)
    assert_array_equal(xd.pdist(frame), xd.pdist(ARRAY))
    assert_array_equal(xd.cdist(frame, ARRAY, max_memory=500), xd.cdist(ARRAY))
    assert_array_equal(xd.cdist(frame, out=np.empty((4, 4))), xd.cdist(ARRAY))
    assert_array_equal(xd.paired(table(REORDERED), frame), np.zeros(4))
    assert_array_equal(xd.knn(frame, k=2), xd.knn(ARRAY, k=2))
    assert_array_equal(xd.within(frame, radius=3).indices, xd.within(ARRAY, radius=3).indices)
    assert xd.cdist(frame, dtype="float32").dtype == np.float32


def test_an_index_grows_and_pickles(table):
    index = xd.Index(table(COLUMNS), "manhattan")
    for added in (table(REORDERED), ARRAY, pd.DataFrame(COLUMNS).astype(float)):
        index.add(added)
    expected = xd.knn(ARRAY, np.tile(ARRAY, (4, 1)), k=6, metric="manhattan")
    assert_array_equal(pickle.loads(pickle.dumps(index)).knn(table(REORDERED), k=6), expected)
    with pytest.raises(ValueError, match="column 'c' is in corpus but not in"):
        index.add(table({"a": [1], "b": [2]}))
    assert len(index) == 16


def test_an_index_owns_its_copy():
    values = ARRAY.copy()
    index = xd.Index(pd.DataFrame(values, copy=False))
    values[:] = 0
    assert_array_equal(pickle.loads(pickle.dumps(index)).knn(k=1), xd.knn(ARRAY, k=1))


def test_a_missing_value_is_nan(table):
    assert_array_equal(xd.cdist(table({"a": [1, None, 4]}))[0], [0, np.nan, 3])


def test_other_columns_name_gower(table):
    with pytest.raises(TypeError, match=r"column 'colour' of x holds text.*'gower'"):
        xd.cdist(table({"a": [1], "colour": ["red"]}))


def test_categories_of_numbers_are_not_numbers():
    with pytest.raises(TypeError, match=r"column 'a' of x holds categories.*'gower'"):
        xd.cdist(pd.DataFrame({"a": [1, 2]}, dtype="category"))


def test_frames_with_other_columns_are_refused(table):
    x, y = table({"a": [1], "b": [2]}), table({"a": [1]})
    with pytest.raises(ValueError, match="column 'b' is in x but not in y"):
        xd.cdist(x, y)
    with pytest.raises(ValueError, match="column 'b' is in corpus but not in queries"):
        xd.knn(y, x, k=1)


def test_a_duplicate_column_is_refused():
    for frame in (
        pd.DataFrame([[1, 2, 3]], columns=list("abb")),
        pa.table([[1], [2], [3]], names=list("abb")),
    ):
        with pytest.raises(ValueError, match="x has more than one column named 'b'"):
            xd.cdist(frame)


def test_columns_may_have_any_names_and_rows_any_index():
    for columns in ([2, 0, 1], pd.MultiIndex.from_tuples([("x", 1), ("x", 2), ("y", 1)])):
        frame = pd.DataFrame(ARRAY, index=[7, 7, 3, 1], columns=columns)
        assert_array_equal(xd.cdist(frame.iloc[:, ::-1], frame), xd.cdist(ARRAY))


def test_lazy_frames_and_series():
    with pytest.raises(TypeError, match=r"x is a lazy frame.*collect"):
        xd.cdist(pl.LazyFrame(COLUMNS))
    for series in (pd.Series, pl.Series):
        with pytest.raises(ValueError, match=r"x is a Series.*to_frame"):
            xd.cdist(series([1, 2]))
        assert xd.paired(series([0, 0]), series([3, 4])) == 5


def test_labels_to_exclude_may_be_columns():
    for labels in (pd.Series(["a", None, "a", None], dtype="string"), pl.Series(["a", None, "a", None])):
        found = xd.knn([[0], [5], [1], [6]], k=1, exclude=(labels, labels))
        assert_array_equal(found.indices[:, 0], [1, 3, 1, 1])


def test_no_frame_library_is_imported_for_other_rows():
    code = (
        "import sys, xpdist as xd; xd.pdist([[0, 'x'], [1, 'y']], 'gower', nominal=[1], engine='portable');"
        "assert not {'narwhals', 'pandas', 'polars', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("first", ["float64", "float32", "int64", "bool"])
def test_numeric_columns_are_read_together_as_they_are_apart(library, first):
    x = np.random.default_rng(0).integers(2, size=(300, 4)) * [1, 0.1, 2**24 + 1, 1]
    x[5, 3] = np.nan
    columns = {"a": x[:, 0].astype(first), "b": x[:, 1], "c": x[:, 2], "d": x[:, 3]}
    frame = pytest.importorskip(library).DataFrame(columns)
    frame = frame.fill_nan(None) if library == "polars" else frame
    np.testing.assert_array_equal(xd.stats.midrange(frame), xd.stats.midrange(x))
    for left in (frame, frame[["d", "c", "b", "a"]]):
        np.testing.assert_array_equal(xd.cdist(left, frame, max_memory=2**14), xd.cdist(x, x))


@pytest.mark.parametrize("names", [("lat", "lon"), ("pickupLatitude", "pickupLongitude"), ("phi", "lam")])
def test_haversine_never_takes_the_longitude_for_the_latitude(table, names):
    lat, lon = names
    north, ten, twenty = np.radians([[60], [10], [20]])
    x, y, turned = map(table, ({lat: north, lon: ten}, {lat: north, lon: twenty}, {lon: twenty, lat: north}))
    assert xd.cdist(x, y, "haversine") == pytest.approx(0.0872, abs=1e-4)
    with pytest.raises(ValueError, match="latitude first"):
        xd.cdist(x, turned, "haversine")
    if lat == "phi":
        with pytest.raises(ValueError, match="unclear which is the latitude"):
            xd.Index(x, "haversine").knn(turned, k=1)
    else:
        assert xd.Index(x, "haversine").knn(turned, k=1).values == xd.cdist(x, y, "haversine")
        with pytest.raises(ValueError, match="latitude first"):
            xd.Index(turned, "haversine")


@pytest.mark.parametrize("kind", [float, "Int64", "category", "string", object])
def test_a_column_may_be_named_nan(kind):
    frame = pd.get_dummies(pd.Series([1, 2, None, 1, None]).astype(kind), dummy_na=True)
    array = frame.to_numpy(float)
    for metric in ("jaccard", "hamming", "seuclidean", "gower"):
        expected = xd.cdist(array[:2], array[2:], metric)
        assert_allclose(xd.cdist(frame[:2], frame[2:], metric), expected, 1e-14)
        assert_allclose(xd.cdist(frame.iloc[:2, ::-1], frame[2:], metric), expected, 1e-14)
        index = pickle.loads(pickle.dumps(xd.Index(frame[:3], metric)))
        index.add(frame[3:])
        assert_array_equal(index.knn(frame[2:3], k=2).indices, [[2, 4]])
    assert xd.cdist(frame[:1], frame[2:], xd.Gower(ignore=[float("nan")]))[0, 0] == 0.5
    assert xd.cdist(frame[:1], frame[2:], "manhattan", w=frame.sum()[::-1])[0, 0] == 4
    assert xd.describe(frame)[np.nan].type == "binary"


def test_a_frame_of_one_column_of_vectors_is_their_array():
    x = np.random.default_rng(0).random((5, 3), dtype="float32")
    fixed = pa.table({"v": pa.FixedSizeListArray.from_arrays(x.ravel(), 3)})
    for frame in (
        *(make({"v": list(x)}) for make in (pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch)),
        pl.DataFrame({"v": x}),
        pa.concat_tables([fixed[:2], fixed[2:]]),
        fixed.to_pandas(types_mapper=pd.ArrowDtype),
    ):
        assert_array_equal(xd.cdist(frame[1:], frame), xd.cdist(x[1:], x), strict=True)
        assert_array_equal(xd.Index(frame, "cosine").knn(x, k=2), xd.knn(x, x, k=2, metric="cosine"))


def test_other_lists_in_a_frame_are_refused(table):
    for columns in ({"v": [[1, 2], [3]]}, {"v": [[1, 2], None]}, {"v": [[1, 2], [3, 4]], "id": [7, 8]}):
        with pytest.raises(TypeError, match=r"column 'v' of x holds lists.*x\['v'\] alone"):
            xd.cdist(table(columns))


def test_a_column_named_nan_is_prepared_and_filled():
    frame = pd.get_dummies(pd.Series(["a", "b", None, None]), dummy_na=True, dtype=float)
    assert_allclose(xd.prepare.minmax.fit(frame)(frame.iloc[:2, ::-1]), frame[:2])
    assert_array_equal(xd.impute(frame.mask(np.eye(4, 3, -1) * [0, 0, 1] > 0), 1), frame)
