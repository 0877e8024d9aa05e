"""Gower's measure on data frames, and on arrays and lists with text."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd
from xpdist._inputs.columns import Column
from xpdist._measures.gower.tables import TableEncoder

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))

NAN = np.nan
DAYS = [dt.datetime(2024, 3, day) for day in (29, 30)] + [dt.datetime(2024, 4, 2), None]
ZONED = [day and day.replace(tzinfo=dt.UTC) for day in DAYS]
DATES = [day and day.date() for day in DAYS]
DURATIONS = [dt.timedelta(seconds=1), dt.timedelta(seconds=2), dt.timedelta(seconds=5), None]
TIMES = [dt.time(1), dt.time(2), dt.time(5), None]
NUMBERS, HUGE = [1, 2, 5, None], [2**62 + 1, 2**62 + 2, 2**62 + 5, None]
DECIMALS = [Decimal(f"1000000000000000.0{digit}") for digit in (1, 2, 5)] + [None]
TEXT, FLAGS = ["x", "y", "x", None], [True, False, True, None]
LEVELS, RANKED = list("edcba"), ["e", "d", "a", None]


def frame_of(column):
    if isinstance(column, pd.Series | pl.Series):
        return pd.DataFrame({"c": column}) if isinstance(column, pd.Series) else pl.DataFrame({"c": column})
    return pa.table({"c": column})


def objects(values):
    return pd.Series(values, dtype=object)


def first_row(x, y=None, metric="gower", **options):
    return xd.cdist(x, y, metric, **options)[0]


def describe(column):
    return f"{type(column).__module__.partition('.')[0]}-{getattr(column, 'dtype', None) or column.type}"


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def table(request):
    return request.param


MEASURED = [
    *(pd.Series(NUMBERS, dtype=kind) for kind in ("Int64", "UInt8", "Float32", float, "int64[pyarrow]")),
    pd.Series([1, 2, 5, NAN], dtype="Sparse[float]"),
    pd.Series(HUGE, dtype="Int64"),
    pd.Series([2**64 - 5, 2**64 - 4, 2**64 - 1, None], dtype="UInt64"),
    *(pd.Series(values) for values in (DAYS, DURATIONS)),
    pd.Series(ZONED).dt.tz_convert("Europe/Oslo"),
    pd.Series(DAYS).dt.to_period("D"),
    pd.Series(pd.to_datetime([10**18 + 1, 10**18 + 2, 10**18 + 5, None])).where([True] * 3 + [False]),
    *map(objects, (NUMBERS, HUGE, DECIMALS, DAYS, ZONED, DATES, TIMES, DURATIONS)),
    objects([10**30 + 1, 10**30 + 2, 10**30 + 5, pd.NA]),
    objects([1, 2.0, np.float32(5), pd.NaT]),
    pd.Series(pd.Categorical(RANKED, LEVELS, ordered=True)),
    pd.Series(pd.Categorical([9, 3, 4, None], [9, 3, 1, 2, 4], ordered=True)),
    pd.cut(pd.Series([0.5, 1.5, 4.5, NAN]), range(6)),
    *(
        kind(values)
        for kind in (pl.Series, pa.array)
        for values in (NUMBERS, HUGE, DECIMALS, [1.0, 2, 5, NAN])
    ),
    *(kind(values) for kind in (pl.Series, pa.array) for values in (DAYS, ZONED, DATES, TIMES, DURATIONS)),
    pl.Series(ZONED).dt.convert_time_zone("Europe/Oslo"),
    pl.Series(HUGE, dtype=pl.Int128),
    pl.Series(NUMBERS).cast(pl.Time),
    pa.array(NUMBERS, pa.time32("s")),
    pl.Series(RANKED, dtype=pl.Enum(LEVELS)),
    pa.DictionaryArray.from_arrays([0, 1, 4, None], LEVELS, ordered=True),
    pa.chunked_array([[1, 2], [5, None]]),
]

NOMINAL = [
    *(
        pd.Series(TEXT, dtype=kind)
        for kind in (object, "str", "string[python]", "string[pyarrow]", "category")
    ),
    *(
        objects(["x", "y", "x", missing])
        for missing in (NAN, pd.NA, pd.NaT, np.float32("nan"), Decimal("nan"))
    ),
    *(pd.Series(FLAGS, dtype=kind) for kind in (object, "boolean", "bool[pyarrow]")),
    pd.Series([7, 8, 7, None], dtype="category"),
    objects(["x", 3, "x", None]),
    *(kind(values) for kind in (pl.Series, pa.array) for values in (TEXT, FLAGS, [b"x", b"y", b"x", None])),
    pl.Series(TEXT, dtype=pl.Categorical),
    pa.array(TEXT, pa.large_string()),
    pa.array(TEXT, pa.string_view()),
    pa.array(TEXT).dictionary_encode(null_encoding="encode"),
    pa.chunked_array([pa.array(TEXT[:2]).dictionary_encode(), pa.array(TEXT[2:]).dictionary_encode()]),
    pa.array([7.0, 8, 7, NAN]).dictionary_encode(),
]


@pytest.mark.parametrize("column", MEASURED, ids=describe)
def test_numeric_and_ordinal_columns_are_inferred(column, dtype):
    tolerance = 1e-7 if dtype == "float32" else 1e-13
    assert_allclose(first_row(frame_of(column), dtype=dtype), [0, 0.25, 1, NAN], rtol=0, atol=tolerance)
    assert_array_equal(first_row(frame_of(column), nominal=["c"], dtype=dtype), [0, 1, 1, NAN])


@pytest.mark.parametrize("column", NOMINAL, ids=describe)
def test_nominal_columns_are_inferred(column):
    assert_array_equal(first_row(frame_of(column)), [0, 1, 0, NAN])


@pytest.mark.parametrize("columns", [MEASURED, NOMINAL], ids=["measured", "nominal"])
def test_every_column_can_be_indexed_and_has_no_rows_too(columns):
    for frame in map(frame_of, columns):
        index = xd.Index(frame, "gower")
        index.add(frame)
        index.add(frame[:0])
        found = pickle.loads(pickle.dumps(index)).knn(frame[1:2], k=2)
        assert_array_equal(found, [[[0, 0]], [[1, 5]]])
        assert "c " in repr(index.measure)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()], ids=str)
def test_arrow_text_and_categories_may_have_no_chunks(kind):
    for column in (text := pa.array(TEXT, kind)), text.dictionary_encode():
        queries = pa.table({"c": pa.chunked_array([], column.type)})
        assert xd.cdist(queries, pa.table({"c": column}), "gower").shape == (0, 4)


def test_missing_values_drop_their_column(table):
    frame = table({"n": [0, 1, 4, None], "t": ["x", "y", None, None], "blank": [None] * 4})
    expected = [[0, 0.625, 1, NAN], [0.625, 0, 0.75, NAN], [1, 0.75, 0, NAN], [NAN] * 4]
    assert_array_equal(xd.cdist(frame, metric="gower"), expected)
    assert_array_equal(xd.cdist(frame[:1], metric="gower"), [[0]])
    assert_array_equal(first_row(table({"n": [1], "t": [NAN], "blank": ["z"]}), frame), [0.25, 0, 0.75, NAN])


def test_columns_match_by_name_and_labels_by_value_across_libraries(table):
    corpus = pd.DataFrame({"t": pd.Categorical(list("abc"), list("cab")), "code": [1, 2, 3], "day": DAYS[:3]})
    queries = table({"day": DATES[2:3] * 2, "code": [3.0, 3.5], "t": ["c", "z"]})
    fitted = xd.Gower(nominal=["code"]).fit(corpus)
    assert_allclose(3 * xd.cdist(queries, corpus, fitted), [[3, 2.75, 0], [3, 2.75, 2]])
    assert_allclose(3 * xd.cdist(queries, queries, fitted), [[0, 2], [2, 0]])
    assert_array_equal(xd.knn(queries, corpus, k=1, metric="gower", nominal=["code"]).indices, [[2], [2]])


def test_times_match_across_units_and_zones():
    instants = pd.Series(ZONED[:3])
    x = frame_of(instants.dt.as_unit("s").dt.tz_convert("Asia/Tokyo"))
    y = frame_of(instants.dt.as_unit("ns") + pd.to_timedelta([0, 0, 1]))
    assert_allclose(first_row(x, y), [0, 0.25, 1], rtol=1e-12)
    assert_array_equal(xd.cdist(x, y, "gower", nominal=["c"]).diagonal(), [0, 0, 1])
    assert_array_equal(first_row(x, ranges={"c": (ZONED[0], ZONED[1])}), [0, 1, 4])
    with pytest.raises(TypeError, match=r"column 'c' of x holds dates with a time zone.*compared with dates"):
        first_row(x, frame_of(pd.Series(DAYS)))


def test_text_does_not_silently_differ_from_numbers(table):
    with pytest.raises(TypeError, match=r"column 'zip' of x holds numbers, such as 1234.*compared with text"):
        first_row(table({"zip": [1234]}), table({"zip": ["1234"]}), nominal=["zip"])


def test_two_orders_of_categories_must_agree():
    def ordered(levels):
        return frame_of(pd.Series(pd.Categorical(["a"], list(levels), ordered=True)))

    assert_array_equal(first_row(ordered("abc"), frame_of(pd.Series(["b", "c"]))), [0.5, 1])
    assert first_row(ordered("ac"), ordered("abc")) == [0]
    with pytest.raises(ValueError, match="column 'c' is ordered as"):
        first_row(ordered("ca"), ordered("abc"))


@pytest.mark.parametrize(
    "values",
    [["1,5", "2,25"], [*"123456789", "?"], ["01234", "98765"], ["$1,200", "", " -3e5 ", "40%"]],
    ids=str,
)
def test_text_that_reads_as_numbers_is_ambiguous(table, values):
    with pytest.raises(ValueError, match=r"column 'c' holds text.*nominal=\['c'\]"):
        first_row(table({"c": values}))
    assert first_row(table({"c": values}), nominal="c")[-1] == 1


def test_text_with_enough_words_is_nominal_and_declared_numerals_are_read(table):
    assert first_row(table({"c": [*"12345678", "?", "x"]}))[1] == 1
    assert_array_equal(first_row(table({"c": ["1", " 2.0", "5e0", ""]}), numeric=["c"]), [0, 0.25, 1, NAN])
    with pytest.raises(ValueError, match="column 'c' of x holds '1,5', which is not a number"):
        first_row(table({"c": ["1", "1,5"]}), numeric=["c"])


@pytest.mark.parametrize(
    ("values", "kinds", "message"),
    [
        ([1.0, np.inf], {}, "column 'c' of x holds inf"),
        ([1, -2], {"log": ["c"]}, "column 'c' of x holds -2"),
        (
            ["low", "top"],
            {"ordinal": {"c": ["low", "high"]}},
            "column 'c' of x holds 'top', which is not among",
        ),
        (["yes", "no"], {"asymmetric": ["c"]}, "column 'c' of x holds 'yes', but an asymmetric"),
        ([[1], [2]], {}, r"column 'c' of x holds lists.*ignore=\['c'\]"),
        ([1, 2], {"nominal": ["cc"]}, "nominal names column 'cc'.*Did you mean 'c'"),
        ([1, 2], {"weights": {"c": -1}}, "weight of column 'c' is -1"),
    ],
)
def test_refusals_name_the_column(table, values, kinds, message):
    with pytest.raises(ValueError, match=message):
        first_row(table({"c": values}), **kinds)


def test_both_sides_need_the_same_columns_unless_they_are_ignored(table):
    corpus, queries = table({"a": [0, 4], "target": [[1], [2]]}), table({"a": [1]})
    index = xd.Index(corpus, xd.Gower(ignore=["target"]))
    index.add(queries)
    assert_array_equal(index.knn(queries, k=3).values, [[0, 0.25, 0.75]])
    assert_array_equal(xd.cdist(corpus, queries, "gower", ignore=["target"]), [[0.25], [0.75]])
    with pytest.raises(ValueError, match="column 'target' is in y but not in x"):
        xd.cdist(queries, corpus, "gower")
    with pytest.raises(ValueError, match="column 'target' is in x but not in the fitted data"):
        xd.cdist(corpus, metric=xd.Gower().fit(queries))


def test_an_index_of_a_frame_grows_in_any_form(table):
    index = xd.Index(table({"n": [0, 4], "t": ["a", "b"]}), "gower")
    index.add(table({"t": ["new", "b"], "n": [2, 8]}))
    index.add([[1.0, "new"]])
    for queries in (table({"t": ["new"], "n": [2]}), [[2, "new"]]):
        assert_array_equal(index.knn(queries, k=4), [[[0, 0.125, 0.75, 0.75]], [[2, 4, 0, 1]]])
    assert_array_equal(index.knn(k=1).indices[:, 0], [4, 3, 4, 1, 2])


def test_an_index_of_an_array_takes_frames_by_position(table):
    index = pickle.loads(pickle.dumps(xd.Index([[0, 2**53], [4, 2**53 + 1]], xd.Gower(nominal=[1]))))
    assert_array_equal(index.knn(table({"n": [1.0], "id": [2**53 + 1]}), k=2), [[[0.375, 0.625]], [[1, 0]]])


def test_blocks_of_a_frame_share_their_labels(table):
    rng = np.random.default_rng(0)
    frame = table({"t": [f"label {code}" for code in rng.integers(0, 20, 40)], "n": rng.integers(0, 9, 40)})
    assert_array_equal(xd.cdist(frame, metric="gower", max_memory=2000), xd.cdist(frame, metric="gower"))
    assert_array_equal(
        xd.knn(frame, k=3, metric="gower", max_memory=2000), xd.knn(frame, k=3, metric="gower")
    )


def test_encoded_rows_are_safe_to_narrow_and_unseen_labels_match_nothing(backend, dtype):
    corpus = pd.DataFrame({"time": 1.7e9 + np.array([0, 10, 40]), "t": ["a", "b", None]})
    fitted = xd.Gower().fit(corpus)
    queries = fitted.encode(pd.DataFrame({"t": ["z", "b"], "time": [1.7e9, 1.7e9 + 10]}))
    queries, rows = backend.asarray(queries, dtype), backend.asarray(fitted.encode(corpus), dtype)
    assert rows.shape == corpus.shape
    assert_allclose(backend.numpy(xd.cdist(queries, rows, fitted)), [[0.5, 0.625, 1], [0.625, 0, 0.75]], 1e-6)
    assert_allclose(backend.numpy(xd.paired(queries, queries, fitted)), [0.5, 0], 1e-6)


def test_encoded_and_raw_rows_meet_only_where_that_is_exact():
    frame = pd.DataFrame({"n": [0, 4], "t": ["a", "b"]})
    fitted = xd.Gower().fit(frame)
    assert_array_equal(xd.Index(fitted.encode(frame), fitted).knn(frame, k=1), [[[0], [0]], [[0], [1]]])
    with pytest.raises(ValueError, match="encode both or neither"):
        xd.Index(frame, fitted).knn(fitted.encode(frame), k=1)


def test_the_values_of_a_numeric_frame_are_not_taken_for_encoded_rows():
    frame = pd.DataFrame({"n": [100.0, 101, 104], "code": [7, 8, 7], "l": [1, 10, 100]})
    fitted = xd.Gower(nominal=["code"], log=["l"]).fit(frame)
    for rows in (frame.to_numpy(), fitted.encode(frame)):
        assert_allclose(xd.cdist(rows, metric=fitted), xd.cdist(frame, metric=fitted), rtol=1e-14)


def test_fit_prints_what_it_found_and_terms_follow_that_order(table):
    frame = table({"n": [0, 4], "t": ["a", "b"], "size": ["S", "L"], "day": DATES[:2], "id": [1, 2]})
    measure = xd.Gower(ordinal={"size": ["S", "M", "L"]}, ignore=["id"], weights={"t": 0.5, "n": 1.5})
    fitted = measure.fit(frame)
    assert not measure.fitted
    assert repr(fitted).splitlines() == [
        "column  kind     weight  values",
        "n       numeric  1.5     0 to 4",
        "t       nominal  0.5     2 labels",
        "size    ordinal  1       'S' < 'M' < 'L'",
        "day     numeric  1       2024-03-29 to 2024-03-30",
        "id      ignore",
    ]
    other = table({"day": DATES[:1], "size": ["M"], "t": ["b"], "n": [2]})
    assert fitted.columns == ["n", "t", "size", "day", "id"]
    assert_allclose(4 * fitted.terms(frame, other), [[0.75, 0.5, 0.5, 0, NAN], [0.75, 0, 0.5, 1, NAN]])


def test_a_series_is_a_row_whose_values_go_by_name():
    frame = pd.DataFrame({"n": [0, 1, 4], "m": [8, 4, 0], "t": ["a", "b", "a"]})
    fitted, typed = xd.Gower().fit(frame), pd.Series({"t": "a", "m": 0, "n": 1})
    assert_allclose(3 * fitted.terms(typed, frame.iloc[0]), [0.25, 1, 0])
    assert_allclose(3 * xd.paired(typed, frame, fitted), [1.25, 1.5, 0.75])
    assert xd.paired(pd.Series({"x": 0, "y": 1}), pd.Series({"y": 5, "x": 3})) == 5


def test_long_integers_in_a_list_are_not_rounded_by_the_floats_beside_them():
    assert xd.pdist([[2**53, 0.5], [2**53 + 1, 0.5]], xd.Gower(nominal=[0])) == 0.5


def test_arrays_and_lists_with_text():
    rows, expected = [[0, "x"], [1, "y"], [4, NAN]], [0.625, 1, 0.75]
    for given in (rows, np.array(rows, dtype=object)):
        assert_array_equal(xd.pdist(given, xd.Gower(nominal=[1])), expected)
    assert_array_equal(xd.pdist(np.array(rows[:2]), xd.Gower(nominal=[1])), [1])
    assert_array_equal(xd.pdist(np.array([(0, "x"), (4, "x")], dtype="i4, U1"), "gower"), [0.5])
    assert_array_equal(xd.Index([[0, 1], [4, 2]], "gower").knn([[1, None]], k=2).values, [[0.25, 0.75]])
    with pytest.raises(ValueError, match=r"column 1 of x holds 'x'.*nominal=\[1\]"):
        xd.pdist(rows, "gower")


def test_a_wide_table_is_encoded_as_a_long_one_is(table):
    x = np.random.default_rng(0).choice([1, 2, 4, NAN], size=(12, 8))
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 7, x[:, 1] > 1, x[:, 2] + 1e9, NAN
    frame = table({str(place): column for place, column in enumerate(x.T)})
    fitted = xd.Gower(nominal=["1", "4"], log=["5"], ignore=["6"]).fit(frame)
    for rows in (frame, table({str(place): column for place, column in enumerate(x.T + 1)})):
        assert_array_equal(fitted.encode(rows[:5]), fitted.encode(rows)[:5])
        assert_array_equal(xd.cdist(rows[:5], frame, fitted), xd.cdist(rows, frame, fitted)[:5])
    with pytest.raises(ValueError, match="column '7' of data holds inf"):
        fitted.encode(table({str(place): [np.inf if place == 7 else 1.0] for place in range(8)}))


def test_the_blocks_of_a_wide_mixed_table_are_not_read_column_by_column(table, monkeypatch):
    random = np.random.default_rng(0)
    kinds = {
        "text": lambda: random.choice(["a", "b", None], 40).tolist(),
        "label": lambda: random.integers(5, size=40),
        "rank": lambda: random.integers(3, size=40),
        "count": lambda: random.integers(100, size=40),
        "real": lambda: random.choice([0.5, 2, 7, NAN], 40),
    }
    x, y = (table({f"{kind}{i}": make() for kind, make in kinds.items() for i in range(20)}) for _ in "xy")
    ranks = {f"rank{i}": [2, 0, 1] for i in range(20)}
    measure = xd.Gower(nominal=[f"label{i}" for i in range(20)], ordinal=ranks).fit(y)
    with monkeypatch.context() as patch:
        patch.setattr(TableEncoder, "_all_columns", lambda self, rows: None)
        expected = xd.cdist(x, y, measure)
    monkeypatch.delattr(Column, "window")
    np.testing.assert_allclose(xd.cdist(x, y, measure, max_memory=2**15), expected, rtol=1e-14)
