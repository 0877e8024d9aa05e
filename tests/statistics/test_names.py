"""Names survive: results as frames of the input's library, and calls on some of the columns."""

import datetime as dt
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

nw = pytest.importorskip("narwhals.stable.v2")
nan = np.nan
HOMES = {
    "id": [2**60 + 1, 2**60 + 2, 2**60 + 3, 2**60 + 4, 2**60 + 5],
    "area": [40.0, None, 60.0, 120.0, 100.0],
    "kind": ["flat", "flat", None, "villa", "villa"],
    "price": [100, 110, 150, 400, 380],
    "sold": [dt.datetime(2020, 1, day) for day in (1, 2, 3)] + [None, dt.datetime(2021, 1, 1)],
}
NUMBERS = np.array([[100, 40], [110, nan], [150, 60], [400, 120], [380, 100]])
LABELS = list("vwxyz")


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def frame(library, columns):
    return library.table(columns) if library.__name__ == "pyarrow" else library.DataFrame(columns)


@pytest.fixture
def homes(library):
    made = frame(library, HOMES)
    return made.set_axis(LABELS) if library.__name__ == "pandas" else made


def cells(native):
    """The columns as lists, with None for a missing value. Outside pandas a NaN is not one."""
    table = nw.from_native(native)
    columns = {name: (table[name].to_list(), table[name].is_null().to_list()) for name in table.columns}
    return {
        name: [None if gap else own for own, gap in zip(*both, strict=True)] for name, both in columns.items()
    }


def picked(native, names):
    return nw.from_native(native).select(names).to_native()


def again(thing, tmp_path):
    xd.save(pickle.loads(pickle.dumps(thing)), tmp_path / "thing")
    return xd.load(tmp_path / "thing")


def test_a_search_of_frames_gives_a_long_table_by_their_index(homes, library):
    rows, names = picked(homes, ["price"]), LABELS if library.__name__ == "pandas" else list(range(5))
    found = xd.knn(rows, k=2, radius=40)
    pairs = [(0, 1, 10), (1, 0, 10), (1, 2, 40), (2, 1, 40), (3, 4, 20), (4, 3, 20)]
    expected = [(names[query], names[neighbour], value) for query, neighbour, value in pairs]
    for result in found, xd.within(rows, radius=40), pickle.loads(pickle.dumps(found)):
        table = result.to_frame()
        assert type(table) is type(homes)
        assert list(cells(table)) == ["query", "neighbour", "value"]
        assert list(zip(*cells(table).values(), strict=True)) == expected
    assert cells(xd.within(rows, radius=40).row(-1).to_frame())["query"] == [names[4]]
    assert cells(xd.knn([[399]], rows, k=1).to_frame()) == {
        "query": [0],
        "neighbour": [names[3]],
        "value": [1],
    }
    assert cells(xd.within(rows, radius=1).to_frame()) == {"query": [], "neighbour": [], "value": []}


@pytest.mark.parametrize("ids", [[7, 8, 9], ["a", "b", "c"], None])
def test_a_search_of_an_index_gives_its_ids(backend, library, ids):
    index = xd.Index(backend.asarray(np.array([[0.0], [1], [5]])), ids=ids)
    first, second, third = ids or range(3)
    index.remove(first)
    found = index.knn(backend.asarray(np.array([[0.0]])), k=3, pad=True).to_frame(library.__name__)
    assert cells(found) == {"query": [0, 0], "neighbour": [second, third], "value": [1, 5]}
    among = cells(index.within(radius=4).to_frame(library.__name__))
    assert (among["query"], among["neighbour"]) == ([second, third], [third, second])


def test_odd_results_and_indices(pd):
    rows = pd.DataFrame({"x": [0, 1]}, pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]))
    assert xd.knn(rows, k=1).to_frame()["neighbour"].tolist() == [("b", 2), ("a", 1)]
    assert xd.Index(rows).knn(rows, k=1).to_frame()["query"].tolist() == [("a", 1), ("b", 2)]
    with pytest.raises(ValueError, match="leading axes"):
        xd.knn(np.zeros((2, 2, 1)), k=1).to_frame()
    with pytest.raises(ValueError, match="library must be"):
        xd.knn(rows, k=1).to_frame("os")


@pytest.mark.parametrize("name", sorted(set(xd.stats.__all__) - {"FiveNumbers", "grouped_median", "modes"}))
def test_a_statistic_keeps_the_names(homes, name):
    function, arguments = getattr(xd.stats, name), [[0.1, 0.9]] * (name == "quantile")
    expected = np.atleast_2d(function(NUMBERS, *arguments))
    table = function(homes, *arguments, columns=["price", "area"], as_frame=True)
    assert type(table) is type(homes)
    assert list(cells(table)) == ["price", "area"]
    assert_allclose(nw.from_native(table).to_numpy(), expected)
    assert_allclose(np.atleast_2d(function(NUMBERS, *arguments, columns=-1)), expected[:, 1:])


def test_modes_are_padded_and_pandas_labels_the_rows(homes, library):
    found = cells(xd.stats.modes(homes, columns=["kind", "id"], as_frame=True))
    assert found == {"kind": ["flat", "villa", None, None, None], "id": HOMES["id"]}
    if library.__name__ == "pandas":
        assert xd.stats.five_number(homes["area"], as_frame=True).loc["median", "area"] == 80
        assert xd.stats.outliers(homes["area"], as_frame=True).index.tolist() == LABELS


@pytest.mark.parametrize("name", ["zscore", "minmax", "rank_scale", "binarize", "discretize"])
def test_other_columns_pass_through_a_transform(homes, name, tmp_path):
    function = getattr(xd.prepare, name)
    price, area = ([None if v != v else v for v in own] for own in function(NUMBERS).T.tolist())
    table = function(homes, columns=["price", "area"], as_frame=True)
    assert list(cells(table).items()) == list((HOMES | {"price": price, "area": area}).items())
    assert nw.from_native(table).schema["sold"] == nw.from_native(homes).schema["sold"]
    assert list(getattr(table, "index", LABELS)) == LABELS
    fitted = again(function.fit(homes, columns=["price", "area"], as_frame=True), tmp_path)
    assert cells(fitted(homes)) == cells(table)
    later = picked(homes, ["price", "kind", "area"])
    assert list(cells(fitted(later))) == ["area", "kind", "price"]
    assert fitted(homes, as_frame=False)[0, :4].tolist() == [2**60 + 1, area[0], "flat", price[0]]
    with pytest.raises(ValueError, match="'area' is in the fitted data"):
        fitted(picked(homes, ["price"]))


def test_new_columns_take_the_place_of_those_they_come_from(homes, library):
    table = cells(xd.prepare.one_hot(homes, columns="kind", as_frame=True))
    assert list(table) == ["id", "area", "kind_flat", "kind_villa", "price", "sold"]
    assert table["kind_villa"] == [False, False, False, True, True]
    table = cells(xd.prepare.pca(homes, 1, columns=["area", "price"], as_frame=True))
    assert list(table) == ["id", "pc1", "kind", "sold"]
    pytest.importorskip("scipy")
    counts = xd.prepare.term_counts(homes["kind"], as_frame=True)
    assert cells(counts) == {"flat": [1, 1, 0, 0, 0], "villa": [0, 0, 0, 1, 1]}
    square = frame(library, {"a": [0.0, 1], "b": [1.0, 1]})
    assert cells(xd.prepare.minmax(square, as_frame=True)) == {"a": [0, 1], "b": [0, 0]}
    with pytest.raises(ValueError, match="more than one column named 'a_x'"):
        xd.prepare.one_hot(frame(library, {"a": ["x"], "a_x": [1]}), columns="a", as_frame=True)


def test_columns_of_an_array_go_by_position(backend, dtype):
    rows = backend.asarray(NUMBERS.astype(dtype))
    found = backend.numpy(xd.prepare.minmax(rows, columns=[1]))
    assert found.dtype == dtype
    assert_array_equal(found, np.c_[NUMBERS[:, 0], [0, nan, 0.25, 1, 0.75]])
    above = backend.numpy(xd.prepare.binarize(rows, {0: 120, 1: 110}, columns=[1, 0]))
    assert_array_equal(above, [[0, 0], [0, nan], [1, 0], [1, 1], [1, 0]])
    assert xd.prepare.one_hot.fit(rows, columns=1).labels[0] == (1, 40)
    with pytest.raises(ValueError, match="column 1 of x holds an infinity"):
        xd.prepare.zscore(backend.asarray(np.array([[0, np.inf], [0, 1]])), columns=1)


def test_bad_columns_are_named(pd):
    homes = pd.DataFrame(HOMES)
    for columns, message in (["aera"], "Did you mean 'area'"), (["area", "area"], "twice"):
        with pytest.raises(ValueError, match=message):
            xd.stats.mean(homes, columns=columns)
    with pytest.raises(ValueError, match=r"column 0 of x holds integers.*as_frame=True"):
        xd.prepare.zscore(np.array([[2**60 + 1, 1], [2**60, 2]]), columns=1)


def test_terms_and_compare_name_the_columns(homes, library):
    gower, (a, b) = (
        xd.Gower(ignore=["id"], weights={"price": 2}),
        "vx" if library.__name__ == "pandas" else (0, 2),
    )
    fitted, rows = gower.fit(homes), nw.from_native(homes)
    first = rows[:1].to_native()
    table = fitted.terms(first, homes, columns=["price", "area"], as_frame=True)
    assert_array_equal(np.array(list(cells(table).values()), float).T, fitted.terms(first, homes)[:, [3, 1]])
    assert list(getattr(table, "index", LABELS)) == LABELS
    found = cells(gower.compare(homes, a, b))
    assert found["column"] == ["sold", "price", "area", "kind"]
    assert (found["a"], found["b"]) == (
        ["2020-01-01", "100", "40.0", "flat"],
        ["2020-01-03", "150", "60.0", None],
    )
    assert_allclose(found["difference"][:3], [2 / 366, 1 / 6, 1 / 4])
    assert_allclose(sum(found["term"][:3]), xd.cdist(homes, homes, gower)[0, 2])
    assert cells(fitted.compare(homes, first, b)) == found
    for wrong in 9, homes:
        with pytest.raises(ValueError, match=r"^b.* must be"):
            gower.compare(homes, a, wrong)


def test_a_description_as_a_frame(homes, library):
    found = cells(xd.describe(picked(homes, ["area", "kind"])).to_frame())
    assert list(found)[:6] == ["column", "type", "missing", "distinct", "mode", "mean"]
    assert (found["type"], found["mode"], found["median"]) == (
        ["ratio", "binary"],
        [None, "flat"],
        [80, None],
    )
    latest = cells(pickle.loads(pickle.dumps(xd.describe(homes))).to_frame())["max"]
    assert [str(value) for value in latest[::4]] == [str(2**60 + 5), "2021-01-01 00:00:00"]


def test_groups_are_described_as_pandas_does(homes):
    groups = pickle.loads(pickle.dumps(xd.describe(homes, by="kind")))
    assert list(groups) == ["flat", "villa", None]
    assert list(groups["flat"]) == ["id", "area", "price", "sold"]
    assert [(own.count, own["price"].mean, own["area"].missing) for own in groups.values()] == [
        (2, 105, 1),
        (2, 390, 0),
        (1, 150, 0),
    ]
    table = cells(groups.to_frame())
    assert (table["group"][::4], table["rows"][::4]) == (["flat", "villa", None], [2, 2, 1])
    assert repr(groups).startswith("group flat\ncolumn")


def test_a_column_has_one_type_in_all_groups():
    rows = [[0, "a", 1], [1, "b", 1], [-5, "c", 0], [nan, "c", 1]]
    groups = xd.describe(rows, by=["<b>", "<b>", "y", "z"])
    assert [own.type for own in groups["<b>"].values()] == ["interval", "nominal", "binary"]
    assert (groups["<b>"][0].std, groups["y"][2].mean, groups["z"][0].type) == (0.5, 0, "interval")
    assert "<b>" not in groups._repr_html_()


def test_some_columns_are_filled_while_all_are_measured(homes):
    gower = xd.Gower(ignore=["id"])
    whole, some = cells(xd.impute(homes, 1, gower)), cells(xd.impute(homes, 1, gower, columns=["area"]))
    assert some == HOMES | {"area": whole["area"]} != whole
    with pytest.raises(ValueError, match="'id', which the measure leaves out"):
        xd.impute(homes, 1, gower, columns=["id"])


def test_a_fitted_imputer_fills_other_rows_from_its_donors(homes, library, tmp_path):
    gower = xd.Gower(ignore=["id"])
    fill = again(xd.impute.fit(homes, 1, gower, threads=1), tmp_path)
    assert cells(fill(homes)) == cells(xd.impute(homes, 1, gower))
    assert nw.from_native(fill(homes)).schema == nw.from_native(homes).schema
    assert str(2**60 + 1) not in repr(vars(fill))
    later = {"kind": [None, "flat"], "price": [375, 100], "sold": [None, None], "area": [None, 40.0]}
    filled = {"kind": ["villa", "flat"], "sold": [HOMES["sold"][4], HOMES["sold"][0]], "area": [100, 40]}
    assert cells(fill(frame(library, later))) == later | filled
    with pytest.raises(ValueError, match="'area' is in the fitted data"):
        fill(picked(homes, ["kind", "price", "sold"]))


def test_columns_that_are_filled_or_passed_through_keep_their_types(pd, library):
    donors = pd.DataFrame(
        {
            "x": [0.0, 1, 9],
            "size": pd.Categorical(["m", "s", "l"], ["s", "m", "l"], ordered=True),
            "shop": pd.Categorical(["a", "b", "c"]),
            "open": pd.array([True, False, True], "boolean"),
            "code": pd.array([1, 2, 3], "Int16"),
            "at": pd.date_range("2020-01-01", periods=3, tz="Asia/Tokyo", unit="us"),
        }
    )
    later = donors.iloc[[0, 2]].assign(
        shop=lambda rows: rows["shop"].astype(str).astype(pd.CategoricalDtype(["a", "c"]))
    )
    later["shop"] = later["shop"].cat.remove_categories("c")
    later.iloc[1, 1:] = None
    fill = xd.impute.fit(donors, 1, xd.Gower(nominal=["code"]))
    if library is not pd:
        later = pytest.importorskip("pyarrow").Table.from_pandas(later, preserve_index=False)
        later = library.from_arrow(later) if library.__name__ == "polars" else later
    found = fill(later)
    assert cells(found) == cells(donors.iloc[[0, 2]])
    assert nw.from_native(found).schema == nw.from_native(later).schema
    scaled = xd.prepare.minmax(later, columns="x", as_frame=True)
    assert nw.from_native(scaled).schema == nw.from_native(later).schema


def test_a_fitted_imputer_of_arrays_matches_scikit_learn(backend, tmp_path):
    reference = pytest.importorskip("sklearn.impute").KNNImputer(n_neighbors=3)
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((90, 6)) < 0.1, nan, rng.standard_normal((90, 6)))
    donors, expected = rows[:60].copy(), reference.fit(rows[:60]).transform(rows[60:])
    fill = xd.impute.fit(backend.asarray(donors), 3)
    donors[:] = 0
    assert_allclose(backend.numpy(again(fill, tmp_path)(backend.asarray(rows[60:]))), expected)
    with pytest.raises(ValueError, match="fitted data had 6"):
        fill(rows[:, :5])


def test_a_listed_row_that_lacks_all_its_text_is_filled():
    fill = xd.impute.fit([[1, "a"], [9, "b"]], 1, xd.Gower(nominal=[1]))
    assert fill([[8, None]]).tolist() == [[8, "b"]]


@pytest.mark.parametrize(
    "call",
    [
        lambda rows, own: xd.stats.mean(rows["v"], weights=own),
        lambda rows, own: xd.describe(rows, by=own)[1]["v"].mean,
        lambda rows, own: xd.knn(rows, k=1, groups=own).values,
        lambda rows, own: xd.knn(rows[:1], rows, k=1, exclude=([1], own)).values,
        lambda rows, own: xd.Index(rows, groups=own).knn([[0]], k=1, groups=1).values,
        lambda rows, own: xd.cluster.silhouette(rows, own),
    ],
)
def test_a_series_in_another_order_than_its_frame_is_refused(call):
    frame = pytest.importorskip("pandas").DataFrame({"v": [30, 10, 20, 45], "g": [1, 2, 1, 2]})
    ordered = frame.sort_values("v")
    with pytest.raises(ValueError, match=r"in another order.*\.loc\[frame.index\].*to_numpy"):
        call(ordered[["v"]], frame["g"])
    expected = call(ordered[["v"]], [2, 1, 1, 2])
    assert_array_equal(call(ordered[["v"]], ordered["g"]), expected)
    assert_array_equal(call(ordered[["v"]], ordered["g"].set_axis(list("abcd"))), expected)


def test_a_series_is_held_against_the_rows_that_it_is_for():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"v": [30, 10, 20, 45]})
    ordered, kept = frame.sort_values("v"), frame["v"] > 25
    with pytest.raises(ValueError, match="in another order"):
        xd.knn(np.array([[10]]), ordered, k=1, mask=kept)
    for found in xd.Index(frame).knn(ordered, k=1, mask=kept), xd.knn(ordered, frame, k=1, mask=kept):
        assert found.indices[:, 0].tolist() == [0, 0, 0, 3]
    for index in pd.MultiIndex.from_product([[0, 1]] * 2), pd.Index(range(4), "Int64"), [0, 1, 0, 1]:
        assert xd.stats.mean(frame["v"], weights=pd.Series([1, 0, 1, 0], index)) == 25


def test_an_imputed_arrow_table_goes_back_to_pandas():
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"x": [0.0, 1, 2], "b": pd.array([1, None, 2], "Int64")}, pd.RangeIndex(5, 8))
    assert xd.impute(pa.Table.from_pandas(frame), k=2).to_pandas()["b"].to_dict() == {5: 1, 6: 1.5, 7: 2}


def test_a_threshold_takes_the_dtype_of_its_column(library):
    frame = nw.from_dict({"a": np.float32([0.1, 0.2]), "b": np.array([0.1, 0.2])}, backend=library)
    assert xd.prepare.binarize(frame.to_native(), 0.1).tolist() == [[0, 0], [1, 1]]


def test_a_filled_time_is_never_cut_to_the_unit_of_its_column(library):
    def frame(times):
        return nw.from_dict({"x": np.array([1.0, 10]), "d": times}, backend=library).to_native()

    fill = xd.impute.fit(frame(np.array([1500, 2500], "m8[us]")), 1)
    filled = nw.from_native(fill(frame(np.array(["NaT", 7], "m8[ms]"))))["d"]
    assert filled.to_list() == [dt.timedelta(microseconds=1500), dt.timedelta(milliseconds=7)]
    fill = xd.impute.fit(frame(np.array(["9999-12-31", "2020-01-01"], "M8[us]")), 1)
    with pytest.raises(ValueError, match="round it to microseconds"):
        fill(frame(np.array(["NaT", "2020-01-01T00:00:00.000000001"], "M8[ns]")))


def test_a_filled_number_never_overflows():
    with pytest.raises(ValueError, match="float16, which cannot hold"):
        xd.impute.fit(np.array([[1, 1e5], [9, 2]]), 1)(np.array([[1, nan]], "float16"))
