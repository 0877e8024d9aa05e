"""Rows that share too little of the weight have no distance."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

RNG = np.random.default_rng(0)
ROWS = np.c_[RNG.random((24, 3)) * [1, 30, 0.7], RNG.integers(2, size=(24, 2))]
ROWS[RNG.random(ROWS.shape) < 0.25] = np.nan
WEIGHTS = np.array([1, 2, 3, 3, 1])


def gower(min_shared):
    return xd.Gower(nominal=[3], asymmetric=[4], weights=dict(enumerate(WEIGHTS)), min_shared=min_shared)


@pytest.mark.parametrize("tenths", [3, 7, 9, 10])
def test_pairs_below_the_share_are_nan_and_those_at_it_are_not(backend, dtype, tenths):
    rows, known = backend.asarray(ROWS.astype(dtype)), ROWS == ROWS
    plain = backend.numpy(xd.cdist(rows, rows, gower(0)))
    expected = np.where((known * WEIGHTS) @ known.T >= tenths, plain, np.nan)
    fitted = gower(tenths / 10).fit(rows)
    assert_allclose(backend.numpy(xd.cdist(rows, rows, fitted)), expected, rtol=1e-6)
    assert_array_equal(
        np.isnan(backend.numpy(fitted.terms(rows[:1, :], rows))).all(axis=1), np.isnan(expected[0])
    )


def test_searches_files_and_other_calls_keep_to_it(tmp_path):
    xd.save(pickle.loads(pickle.dumps(gower(0.7).fit(ROWS))), tmp_path / "gower")
    fitted, expected = xd.load(tmp_path / "gower"), xd.cdist(ROWS, ROWS, gower(0.7))
    assert_allclose(xd.knn(ROWS, ROWS, k=24, metric=fitted).values, np.sort(expected))
    assert_allclose(xd.similarity(fitted.encode(ROWS), fitted.encode(ROWS), fitted), 1 - expected)
    assert repr(fitted).endswith("min_shared=0.7")
    assert xd.duplicates([[1, np.nan], [1, np.nan], [2, 2]], 0.1, xd.Gower(min_shared=1))[0].tolist() == [
        0,
        1,
    ]
    with pytest.raises(ValueError, match="min_shared is a share"):
        xd.Gower(min_shared=3)
