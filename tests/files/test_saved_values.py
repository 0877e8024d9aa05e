"""Measures, transforms and labels come back from a file as they were."""

import datetime as dt
import decimal
import enum
import fractions
import uuid

import numpy as np
import pytest
from support.saved import ROWS, TABLE, gower

import xpdist as xd


@pytest.fixture
def again(tmp_path):
    def run(thing, **arguments):
        xd.save(thing, tmp_path / "thing")
        loaded = xd.load(tmp_path / "thing", **arguments)
        assert type(loaded) is type(thing)
        return loaded

    return run


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize("name", xd.measures())
def test_every_measure_keeps_its_parameters(name, again):
    given = {"w": [1, 0.5], "empty": np.nan, "alpha": np.float32(0.1), "p": np.inf, "base": 3}
    rows, info = ROWS[:, :2] / 100, xd.measures()[name]
    plain = xd.measure(name, **{key: value for key, value in given.items() if key in info.parameters})
    assert again(plain).fitted == plain.fitted
    loaded = again(fitted := plain.fit(rows))
    assert loaded.info == fitted.info
    with xd.config(engine="portable"):
        np.testing.assert_array_equal(xd.pdist(rows[:4], loaded), xd.pdist(rows[:4], fitted))


def test_parameters_stay_with_their_columns(again, pd):
    frame = pd.DataFrame(ROWS, columns=["a", np.nan, ("b", 1)])
    for measure in xd.measure("seuclidean").fit(frame), xd.measure("l1", w=frame.iloc[0]):
        expected = xd.pdist(frame, measure)
        np.testing.assert_allclose(xd.pdist(frame.iloc[:, ::-1], again(measure)), expected)


def test_a_weight_that_is_being_trained_is_saved_as_it_is_then(again):
    w = pytest.importorskip("torch").tensor([1.0, 2, 3], requires_grad=True)
    np.testing.assert_array_equal(again(xd.measure("cosine", w=w)).w, [1, 2, 3])


def test_gower_keeps_what_was_declared_and_what_was_fitted(again, pd):
    assert repr(again(gower())) == repr(gower())
    frame = pd.DataFrame(TABLE).assign(
        band=pd.cut([1, 5, 9, 1, 5, 9], [0, 3, 6, 10]),
        long=2**60 + np.arange(6),
        when=pd.date_range("2020-01-01 00:00:00.000000001", periods=6, tz="Europe/Paris"),
    )
    loaded = again(fitted := gower().fit(frame))
    assert repr(loaded) == repr(fitted)
    np.testing.assert_array_equal(loaded.encode(frame), fitted.encode(frame))
    np.testing.assert_array_equal(xd.pdist(frame, loaded), xd.pdist(frame, fitted))


@pytest.mark.parametrize("name", ["binarize", "discretize", "minmax", "pca", "rank_scale", "zscore"])
def test_a_transform_keeps_the_digits_of_long_integers(name, again):
    rows = 2**60 + (2 * ROWS).astype(np.int64)
    fitted = getattr(xd.prepare, name).fit(rows, *["mean"] * (name == "binarize"))
    np.testing.assert_array_equal(again(fitted)(rows + 1), fitted(rows + 1))


def test_labels_of_any_plain_type_come_back_equal(again, pd):
    zoned = dt.datetime(2020, 1, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=2)))
    labels = [
        *("\ud800\0é", "", b"\xff", 2**70, 0.1, np.inf, np.float32(0.1), 2j, ("a", (1, None))),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), frozenset({1, "x"})),
        *(zoned, zoned.date(), zoned.time(), dt.timedelta(-1, 2, 3)),
        *(np.datetime64(5, "ns"), np.timedelta64(7, "D"), pd.Timestamp(1), pd.Timedelta(11)),
        *(pd.Period("2020Q1"), pd.Interval(pd.Timestamp(0), pd.Timestamp(9), "left")),
    ]
    loaded = again(xd.Index(np.fromiter(labels, object)[:, None], "hamming", engine="portable"))
    assert loaded.rows()[:, 0].tolist() == labels


def test_what_a_file_cannot_hold_is_refused_and_the_earlier_file_stays(tmp_path):
    xd.save(xd.measure("cosine"), path := tmp_path / "thing")
    colours = np.array([[colour] for colour in enum.Enum("Colour", "red green")])
    for thing, message in [
        (xd.custom(lambda xp, a, b: a - b), "custom measure.*metric="),
        (xd.prepare.zscore, "fitted transform"),
        (xd.Index(colours, "hamming"), "Colour.red.*cannot be saved"),
    ]:
        with pytest.raises(TypeError, match=message):
            xd.save(thing, path)
    with pytest.raises(TypeError, match="name of a file"):
        xd.load(3)
    assert xd.load(path).info.name == "cosine"
    assert list(tmp_path.iterdir()) == [path]
