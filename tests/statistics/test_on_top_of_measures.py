"""Converting distances, checking the axioms, finding duplicates and filling missing values."""

import datetime as dt

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

nan, inf = np.nan, np.inf
ROWS = np.random.default_rng(0).random((40, 4))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("complement", [1, 0, -2, -inf, nan]),
        ("reciprocal", [1, 1 / 2, 1 / 4, 0, nan]),
        ("exponential", [1, np.exp(-1), np.exp(-3), 0, nan]),
        ("minmax", [1, 2 / 3, 0, -inf, nan]),
    ],
)
def test_conversions(backend, dtype, method, expected):
    d = np.array([[[0, 1, 3, inf, nan]]], dtype)
    found = xd.to_similarity(backend.asarray(d), method)
    assert backend.numpy(found).dtype == dtype
    assert_allclose(backend.numpy(found), [[expected]], rtol=1e-6)
    assert_allclose(
        backend.numpy(xd.to_distance(found, method)), d / 3 if method == "minmax" else d, rtol=1e-6
    )
    assert backend.numpy(xd.to_similarity(backend.asarray(d[0, :0]), method)).shape == (0, 5)
    assert backend.numpy(xd.to_similarity(backend.asarray(0, dtype), method)) == 1


def test_metrics_pass_despite_rounding(backend, dtype):
    on_a_line = np.outer(ROWS[:, 0], [1, 2, 3]) * 1e4
    for rows, metric in ((on_a_line, "euclidean"), (ROWS, "manhattan"), (ROWS, "gower"), (ROWS[:0], "l1")):
        assert xd.check_metric(xd.cdist(backend.asarray(rows, dtype), metric=metric))


def test_the_worst_triple_is_found(backend):
    for scale in (1, 1e-20):
        d = xd.cdist(ROWS, metric="cosine") * scale
        check = xd.check_metric(backend.asarray(xd.squareform(d)))
        assert (bool(check), check.positivity, check.symmetry, check.triangle) == (False, True, True, False)
        i, j, k = check.triple
        assert_allclose(d[i, k] - d[i, j] - d[j, k], (d[:, None] - d[:, :, None] - d).max())


@pytest.mark.parametrize(
    ("d", "holds", "said"),
    [
        ([[0, 1], [2, 0]], (True, False, True), "d[1, 0] = 2 but d[0, 1] = 1"),
        ([[1, 1], [1, 0]], (False, True, True), "d[0, 0] = 1 is not 0"),
        ([[0, -1], [-1, 0]], (False, True, False), "d[0, 1] = -1 is negative"),
        ([[0, -1], [2, 0]], (False, False, True), "is negative"),
        ([1, inf, 1], (True, True, False), "d[0, 2] = inf exceeds"),
        ([1, inf, inf], (True, True, True), "a metric"),
        ([1, nan, 5], (True, True, True), "2 missing entries"),
    ],
)
def test_each_axiom(backend, d, holds, said):
    check = xd.check_metric(backend.asarray(d))
    assert (check.positivity, check.symmetry, check.triangle) == holds
    assert said in str(check)


def test_duplicates_are_connected_components(backend):
    components = pytest.importorskip("scipy.sparse.csgraph").connected_components
    x = np.random.default_rng(1).random((200, 2))
    count, labels = components(xd.cdist(x) <= 0.06)
    expected = [own.tolist() for label in range(count) if len(own := np.flatnonzero(labels == label)) > 1]
    assert [backend.numpy(group).tolist() for group in xd.duplicates(backend.asarray(x), 0.06)] == expected
    assert xd.duplicates(backend.asarray(x)) == xd.duplicates(backend.asarray(x[:0])) == []


def test_duplicates_far_apart_and_in_tables():
    groups = xd.duplicates((np.arange(1200) % 400)[:, None])
    assert_array_equal(groups, np.arange(1200).reshape(3, 400).T)
    table = [[1, "a"], [9, "b"], [1.1, "a"], [1, "b"]]
    assert_array_equal(xd.duplicates(table, 0.05, xd.Gower(nominal=[1])), [[0, 2]])
    assert_array_equal(xd.duplicates(xd.pack_bits(np.eye(3)[[0, 1, 0]])), [[0, 2]])


def test_impute_matches_scikit_learn(backend, dtype):
    imputer = pytest.importorskip("sklearn.impute").KNNImputer(n_neighbors=3)
    x = np.where(np.random.default_rng(2).random(ROWS.shape) < 0.25, nan, ROWS).astype(dtype)
    x[0] = nan
    given = backend.asarray(np.c_[x, x[:, 0] * nan])
    found = backend.numpy(xd.impute(given, 3))
    assert found.dtype == dtype
    assert_allclose(found[:, :4], imputer.fit_transform(x.astype(float)), rtol=1e-6)
    assert np.isnan(found[:, 4]).all()
    assert_array_equal(backend.numpy(given)[:, :4], x)
    assert_array_equal(backend.numpy(xd.impute(backend.asarray([[1, 2], [3, 4]]))), [[1, 2], [3, 4]])


def test_impute_never_averages_labels(backend):
    x = backend.asarray([[0, nan, nan], [1, 10, 1], [2, 40, 9], [3, 40, 2], [99, 10, 9]])
    gower = xd.Gower(nominal=[1], ordinal={2: [1, 2, 9]})
    assert backend.numpy(xd.impute(x, 3, gower))[0].tolist() == [0, 40, 2]
    assert backend.numpy(xd.impute(x, 2, gower))[0].tolist() == [0, 10, 1]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_impute_returns_the_same_kind_of_frame(library):
    module, days = pytest.importorskip(library), [dt.datetime(2020, 1, day) for day in (1, 2, 9)]
    columns = {
        "at": [0.0, 1, 2, 50],
        "n": [None, 1, 2, 9],
        "c": [None, "a", "a", "b"],
        "flag": [None, True, True, False],
        "day": [None, *days],
        "id": [None, "p", "q", "r"],
    }
    frame = module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
    if library == "pandas":
        frame = frame.astype({"c": "category", "n": "Int64"}).rename(columns={"n": 7}).set_axis([5, 5, 3, 1])
    filled = xd.impute(frame, 2, xd.Gower(ignore=["id"]))
    assert type(filled) is type(frame)
    assert [own.missing for own in xd.describe(filled).values()] == [0, 0, 0, 0, 0, 1]
    assert [own.missing for own in xd.describe(frame).values()] == [0, 1, 1, 1, 1, 1]
    if library == "pandas":
        assert (filled["c"].dtype, filled.index.tolist()) == (frame["c"].dtype, [5, 5, 3, 1])
    first = {"pandas": lambda: filled.iloc[0], "polars": lambda: filled.row(0)}.get(
        library, lambda: filled.to_pylist()[0].values()
    )
    assert list(first())[:5] == [0, 1.5, "a", True, days[0]]


def test_impute_fills_a_binary_column_with_one_of_its_values(backend):
    x = backend.asarray([[0, nan], [1, 0], [2, 1], [3, 1], [4, 0], [5, 1], [nan, nan]])
    for metric in (None, "gower"):
        assert backend.numpy(xd.impute(x, 5, metric))[[0, 6], 1].tolist() == [1, 1]
        assert backend.numpy(xd.impute(x, 2, metric))[0, 1] == 0
    assert backend.numpy(xd.impute(x, 5, xd.Gower(numeric=[1])))[0, 1] == 0.6


def test_impute_lists_and_records():
    assert xd.impute(np.array([[2**60 + 1]])).tolist() == [[2**60 + 1]]
    assert xd.impute([[0, None], [1, 4], [2, 5]]).tolist() == [[0, 4.5], [1, 4], [2, 5]]
    assert xd.impute([[0, None], [1, "a"], [9, "b"]], 1, xd.Gower(nominal=[1]))[0].tolist() == [0, "a"]
    records = np.array([(nan, "a"), (2, "a"), (9, "b")], dtype=[("x", float), ("c", "U1")])
    assert xd.impute(records, 1)["x"].tolist() == [2, 2, 9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xd.to_similarity([1], "gauss"), "'reciprocal'"),
        (lambda: xd.to_similarity([1, -1]), "d holds -1"),
        (lambda: xd.to_distance([-0.5], "exponential"), "s holds -0.5"),
        (lambda: xd.check_metric(ROWS), "xd.pdist"),
        (lambda: xd.check_metric([1], tolerance=-1), "tolerance"),
        (lambda: xd.duplicates(ROWS, "cosine"), "radius"),
        (lambda: xd.impute([[1, nan], [1, 2]], metric="euclidean"), "cannot compare rows with missing"),
        (lambda: xd.impute(xd.pack_bits(ROWS > 0.5)), "no missing values"),
        (lambda: xd.to_similarity(xd.knn(ROWS, k=1)), r"\.values"),
        (lambda: xd.impute(ROWS, 0), "k must"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_equal_rows_are_duplicates_whatever_they_hold(backend):
    def groups(x, *args):
        return [backend.numpy(group).tolist() for group in xd.duplicates(backend.asarray(x), *args)]

    x = [[1, nan], [inf, 0], [1, nan], [inf, -0.0], [1, 2], [1, 2.01], [nan, 1]]
    assert groups(x) == [[0, 2], [1, 3]]
    assert groups(x, 0.1) == [[0, 2], [1, 3], [4, 5]]
    assert groups(np.array([[2**60], [2**60 + 1], [2**60]])) == [[0, 2]]
    with pytest.raises(ValueError, match="radius must be at least 0"):
        groups(x, -1)


def test_equal_rows_of_a_mixed_frame_are_those_of_pandas():
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    pools = {"n": [1, 2, nan], "t": ["a", "b", None], "d": pd.to_datetime(["2020", "2021", None])}
    frame = pd.DataFrame(
        {name: pd.Series(pool).array[rng.integers(3, size=40)] for name, pool in pools.items()}
    )
    later = sorted(row for group in xd.duplicates(frame) for row in group[1:])
    assert later == np.flatnonzero(frame.duplicated()).tolist()


def test_impute_leaves_long_integers_whole():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"at": [0, 1, 2, 3], "id": [2**60 + 5, None, 2**60 + 1, 2**60 + 3]})
    assert (xd.impute(frame, 3)["id"] - 2**60).to_list() == [5, 3, 1, 3]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_impute_fills_a_column_of_vectors(library):
    module, cells = pytest.importorskip(library), [[0.0, 10.0], [1.0, nan], [9.0, 90.0]]
    frame = (module.table if library == "pyarrow" else module.DataFrame)({"vector": cells})
    for data in frame, frame["vector"]:
        assert xd.impute(data, 1).tolist() == [[0, 10], [1, 10], [9, 90]]


@pytest.mark.parametrize(
    "names", [["at", nan, "c"], ["at", 7, nan], [2, 1, 0], [("a", 1), ("a", nan), ("b", 1)]]
)
def test_impute_keeps_the_columns_whatever_their_names(names):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame([[0, 10, "a"], [1, nan, None], [9, 90, "b"]], [5, 5, 3], pd.Index(names))
    filled = xd.impute(frame, 1)
    pd.testing.assert_frame_equal(filled, frame.ffill())
    assert frame.isna().sum().tolist() == [0, 1, 1]


def test_booleans_need_no_metric_to_be_cleaned():
    x = np.array([[1, 1, 0], [1, 1, 1], [0, 0, 0]], dtype=bool)
    assert_array_equal(xd.duplicates(x, 1), [[0, 1]])
    assert_array_equal(xd.duplicates(x, 1.5), [[0, 1, 2]])
    assert_array_equal(xd.duplicates(xd.pack_bits(x), 0.4), [[0, 1]])
    assert_array_equal(xd.impute(x), x)
