"""Columns whose type hides what they are: dates and numbers as text, and saved row numbers."""

import datetime as dt
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))

DAYS = [dt.datetime(2024, 3, day, 14, 5) for day in (9, 10, 13)]


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def table(request):
    return request.param


def first_row(x, y=None, **declared):
    return xd.cdist(x, y, xd.Gower(**declared))[0]


@pytest.mark.parametrize(
    "values",
    [
        *(
            [day.strftime(spelling) for day in DAYS]
            for spelling in (
                "%Y-%m-%d",
                "%Y-%m-%d %H:%M",
                "%Y-%m-%dT%H:%M:%S.%fZ",
                "%Y%m%dT%H%M",
                "%G-W%V-%u",
            )
        ),
        ["2024-01-01T12:00+02:00", "2024-01-01T11:00Z", "2024-01-01T09:00-05:00"],
    ],
    ids=lambda values: values[0],
)
def test_iso_text_is_dates(table, values):
    frame = table({"c": [*values, None, ""]})
    for declared in ({}, {"numeric": ["c"]}, {"ranges": {"c": values[::2]}}):
        assert_allclose(first_row(frame, **declared), [0, 0.25, 1, np.nan, np.nan])
    assert_array_equal(first_row(frame, nominal=["c"]), [0, 1, 1, np.nan, 1])
    summary = xd.describe(frame)
    assert (summary["c"][:2], len(summary.notes)) == (("interval", 2), 1)
    assert xd.describe(frame, nominal=["c"])["c"].type == "nominal"


def test_iso_text_meets_dates_in_any_call(table):
    text, dates = table({"c": [day.isoformat() for day in DAYS]}), table({"c": DAYS})
    for x, y in ((text, dates), (dates, text), (text[:1], dates), (dates[:1], text)):
        assert_allclose(first_row(x, y), [0, 0.25, 1])
    index = pickle.loads(pickle.dumps(xd.Index(text, "gower")))
    index.add(table({"c": ["2024-04-01"]}))
    assert_array_equal(index.knn(table({"c": ["2024-03-30", "2024-03-14"]}), k=1).indices, [[3], [2]])
    with pytest.raises(ValueError, match="holds '3/4/2024', which is not a number or an ISO date"):
        index.knn(table({"c": ["3/4/2024"]}), k=1)
    assert_allclose(first_row(table({"c": ["2023-07", "2023-08", "2023-09"]})), [0, 0.5, 1])
    holed = table({"n": [0, 1, 9], "c": ["2024-03-09", None, "2024-05-01"]})
    assert np.asarray(xd.impute(holed, 1)["c"])[1] == "2024-03-09"


def assert_in_doubt(frame, message):
    with pytest.raises(ValueError, match=message):
        first_row(frame)
    assert first_row(frame, nominal=["c"])[1] == 1
    assert len(xd.describe(frame).notes) == 1
    assert not xd.describe(frame, nominal=["c"]).notes


@pytest.mark.parametrize(
    "spelling",
    [
        *("%m/%d/%Y", "%d/%m/%y", "%d.%m.%Y", "%d-%m-%Y", "%Y/%m/%d", "%m/%d/%Y %I:%M %p", "%d-%b-%y"),
        *("%B %d, %Y", "%d %b %Y", "%d%b%Y", "%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y"),
        *("%d/%b/%Y:%H:%M:%S -0700", "%Y-%m-%d %H:%M:%S UTC"),
    ],
)
def test_other_spellings_of_dates_are_refused(table, spelling):
    frame = table({"c": [day.strftime(spelling) for day in DAYS]})
    assert_in_doubt(frame, r"column 'c' holds text that reads as dates.*nominal=\['c'\]")


@pytest.mark.parametrize("odd", ["NA", "2024-02-30", "2024-03-01T10:00Z"])
def test_iso_dates_beside_what_is_not_one_of_them_are_refused(table, odd):
    assert_in_doubt(table({"c": ["2024-03-09", "2024-03-10", odd]}), "reads as dates")


@pytest.mark.parametrize("marker", ["NA", "N/A", "n/a", "null", "NULL", "?", " ?", "-", "", "NaN", "#N/A"])
def test_numbers_among_markers_of_missing_values_are_refused(table, marker):
    assert_in_doubt(table({"c": ["41", "36", marker, "18", marker]}), "column 'c' holds text.*as numbers")


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3+", "NA"],
        ["0-4", "5-9", "10-14"],
        ["NA", "EU", "AS"],
        ["NA", "?", "-"],
        ["May", "June", "Jan 2020", "3 Feb"],
        ["1234-56-78", "9999-13-45"],
        ["2012-13", "2013-14"],
        ["2024-03-09", "pending"],
    ],
    ids=str,
)
def test_labels_stay_labels(table, values):
    assert (first_row(table({"c": values}))[1:] == 1).all()
    assert not xd.describe(table({"c": values})).notes


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "rownames", ""])
@pytest.mark.parametrize(
    "numbers",
    [np.arange(40), np.arange(101, 141), np.random.default_rng(0).permutation(999)[:40], np.arange(40) % 20],
    ids=["all", "sliced", "sampled", "joined"],
)
def test_a_saved_index_is_refused(table, name, numbers):
    frame = table({name: numbers, "n": np.arange(40) % 2})
    for metric in ("gower", "euclidean"):
        with pytest.raises(ValueError, match=r"only numbers the rows.*ignore=.*numeric="):
            xd.knn(frame, k=1, metric=metric)
    assert first_row(frame, ignore=[name])[2] == 0
    assert xd.cdist(frame, metric=xd.Gower(numeric=[name]).fit(frame))[0, 2] > 0
    assert "only numbers the rows" in repr(xd.describe(frame))


@pytest.mark.parametrize(
    ("name", "index"), [("rownames", [f"car {row}" for row in range(40)]), ("__index_level_1__", [7, 3, 7])]
)
def test_a_saved_index_of_any_kind_is_refused(table, name, index):
    with pytest.raises(ValueError, match="as a saved index does"):
        xd.cdist(table({name: index, "n": np.arange(len(index)) % 2}), metric="gower")


def test_other_counts_and_other_unnamed_columns_are_features(table):
    frame = table({"Unnamed: 0": [0, 4, 1], "step": [0, 1, 2]})
    assert_allclose(first_row(frame), [0, 0.75, 0.625])
    assert xd.cdist(frame, metric="manhattan")[0, 1] == 5
    assert not xd.describe(pl.Series([0, 1, 2])).notes
