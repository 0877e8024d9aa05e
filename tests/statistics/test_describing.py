"""The types that `describe` infers, its statistics, and how it prints."""

import datetime as dt

import numpy as np
import pytest

import xpdist as xd


def test_types_and_their_statistics():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "weight": [1, 2, 2, 11],
            "celsius": [-1.0, None, 3, 4],
            "day": pd.to_datetime(["2020-01-01", "2020-01-03", None, "2020-01-08"]),
            "wait": pd.to_timedelta([1, 2, 3, 6], unit="h"),
            "size": pd.Categorical(["L", "S", "S", "XL"], ["S", "M", "L", "XL"], ordered=True),
            "city": ["x", "y", "z", "y"],
            "sex": ["f", "m", "f", "m"],
            "flag": [0, 1, 1, 1],
            "none": [None] * 4,
            "lists": [[1], [2], [], []],
        }
    )
    found = xd.describe(frame)
    assert found["weight"] == ("ratio", 0, 3, (2,), 4, pytest.approx(16.5**0.5), 1, 1.75, 2, 4.25, 11)
    assert found["celsius"][:5] == ("interval", 1, 3, None, 2)
    assert (found["day"].type, found["day"].mean) == ("interval", dt.datetime(2020, 1, 4))
    assert (found["wait"].type, found["wait"].median) == ("ratio", dt.timedelta(hours=2.5))
    assert found["size"] == ("ordinal", 0, 3, ("S",), None, None, "S", "S", "S", "L", "XL")
    assert found["city"] == ("nominal", 0, 3, ("y",), *[None] * 7)
    assert found["sex"][:5] == ("binary", 0, 2, ("f", "m"), None)
    assert found["flag"][:6] == ("binary", 0, 2, (1,), 0.75, None)
    assert (found["none"][:2], found["lists"].type) == (("empty", 4), "nested")
    assert "2020-01-04" in repr(found)
    assert repr(xd.describe(frame[:0])).endswith("0 rows, 10 columns")


def test_arrays_and_declared_columns(backend):
    x = backend.asarray([[1e6, 3, 1, 1], [1e6 + 0.25, 5, 2, np.inf], [1e6 + 1, 7, 2, 2]], "float32")
    found = xd.describe(x, nominal=[1], ordinal={2: [3, 2, 1]})
    assert [own.type for own in found.values()] == ["ratio", "nominal", "ordinal", "ratio"]
    assert (found[2].minimum, found[3].mean, found[3].median) == (2, np.inf, 2)
    assert "1000000.25" in repr(found)


def test_large_integers_keep_their_differences():
    found = xd.describe(2**62 + np.array([0, 2]))[0]
    assert (found.std, found.maximum) == (1, 2**62 + 2)


def test_text_that_reads_as_numbers_is_pointed_out():
    rows = [["1,5"], ["2,5"], ["7"]]
    assert "reads as numbers, such as '1,5'" in repr(xd.describe(rows))
    assert not xd.describe(rows, nominal=[0]).notes


def test_names_and_labels_stay_text():
    records = np.array([("<i>\n", 1), ("<i>\n", 2)], dtype=[("<b>&\x1b[2J\u202e", "U5"), ("名前", int)])
    found = xd.describe(records)
    lines = repr(found).split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    assert r"<b>&\x1b[2J\u202e" in lines[1]
    assert lines[2].index("ratio") == lines[0].index("type") - 2
    page = found._repr_html_()
    assert ("&lt;b&gt;&amp;" in page, "<b>" in page, "<i>" in page) == (True, False, False)


def test_a_wide_table_is_cut_short():
    found = xd.describe(np.eye(70))
    assert (len(found), len(repr(found).splitlines())) == (70, 62)
