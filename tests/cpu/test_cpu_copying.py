"""The kernels that only move values give what NumPy does."""

import numpy as np
import pytest

import xpdist as xd


@pytest.mark.parametrize("shape", [(92,), (127,), (200,), (777,), (3, 65), (2, 2, 401), (5000, 2)])
def test_squareform_both_ways(shape, dtype):
    *lead, n = shape
    condensed = np.random.default_rng(0).random((*lead, n * (n - 1) // 2)).astype(dtype)
    condensed[..., 0] = np.nan
    square = xd.squareform(condensed, to="square")
    with xd.config(engine="portable"):
        np.testing.assert_array_equal(square, xd.squareform(condensed, to="square"), strict=True)
    np.testing.assert_array_equal(xd.squareform(square), condensed, strict=True)
    np.testing.assert_array_equal(xd.squareform(square.mT), condensed, strict=True)


@pytest.mark.parametrize("place", [(1, 0), (0, 600), (600, 599), (300, 17), (64, 63)])
def test_one_unequal_entry_is_noticed(place):
    square = np.zeros((601, 601))
    square[place] = -0.0
    assert not xd.squareform(square).any()
    square[place] = 1
    with pytest.raises(ValueError, match=rf"\[{min(place)}, {max(place)}\]"):
        xd.squareform(square)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda rows: np.asfortranarray(rows, np.float32)[3:, ::-2],
        lambda rows: np.asfortranarray(rows, ">f8"),
        lambda rows: rows[::-1],
        lambda rows: np.int64(9 * rows),
        np.float16,
    ],
)
def test_converted_rows(form):
    rows = form(np.random.default_rng(0).standard_normal((9001, 35)))
    found = xd.knn(rows, rows[:5], k=5, metric="manhattan").values
    plain = np.ascontiguousarray(rows, found.dtype)
    np.testing.assert_array_equal(found, xd.knn(plain, plain[:5], k=5, metric="manhattan").values)
