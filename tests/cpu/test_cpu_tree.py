"""The k-d tree finds exactly what a direct scan does, and gives way to it where it does not pay."""

import numpy as np
import pytest
from support.processors import FEATURES, following, record_calls, use_processor

import xpdist as xd
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.search.streaming import Scanner

MEASURES = [
    ("euclidean", {}),
    ("manhattan", {}),
    ("chebyshev", {}),
    ("sqeuclidean", {"w": [1e-9, 1, 1e9]}),
]


def awkward_rows(dtype, count, seed):
    """Scattered rows, a grid that is full of ties, and a few extreme or undefined ones."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, 3))
    rows[::3] = np.round(rows[::3] * 2) / 2
    rows[5::97] *= rng.choice([1e-25, 1e25], (len(rows[5::97]), 1))
    rows[7::211, 1] = rng.choice([np.nan, np.inf, -np.inf], len(rows[7::211]))
    return rows.astype(dtype)


def searches(x, y, **keywords):
    mask = np.random.default_rng(0).random(len(y)) < 0.3
    labels = np.arange(len(x)) % 3, np.arange(len(y)) % 3
    return [
        *xd.knn(x, y, k=1, **keywords),
        *xd.knn(x, y, k=40, mask=mask, pad=True, **keywords),
        *xd.knn(y, k=6, **keywords),
        *xd.Index(y, **keywords).knn(x, k=9, exclude=labels, pad=True),
        *xd.within(x, y, radius=0.5, **keywords),
    ]


def assert_same_as_direct(x, y, **keywords):
    found = []
    for prefilter in ("k-d tree", None):
        with following(prefilter=prefilter):
            found.append(searches(x, y, **keywords))
    for ours, direct in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, direct)


@pytest.fixture
def never_giving_up(monkeypatch):
    monkeypatch.setattr(tuning, "WARM_UP_PAIRS", 2**30)


@pytest.mark.usefixtures("never_giving_up")
@pytest.mark.parametrize(("metric", "params"), MEASURES)
def test_the_tree_loses_nothing(metric, params, dtype):
    for count in (13, 256, 257, 4100):
        x, y = awkward_rows(dtype, 300, 0), awkward_rows(dtype, count, 1)
        assert_same_as_direct(x, y, metric=metric, **params)


@pytest.mark.parametrize("processor", FEATURES)
def test_the_tree_on_other_processors(monkeypatch, processor):
    use_processor(monkeypatch, processor)
    assert_same_as_direct(awkward_rows("float32", 99, 0), awkward_rows("float32", 999, 1))


@pytest.mark.parametrize(("spread", "gives_up"), [(1, False), (0, True)])
def test_the_direct_scan_takes_over_where_all_rows_tie(monkeypatch, spread, gives_up):
    x, y = (np.random.default_rng(count).random((count, 2), np.float32) for count in (1100, 5000))
    direct = record_calls(monkeypatch, Scanner, "_run")
    with following(prefilter="k-d tree"):
        found = xd.knn(x, y * spread, k=3)
    scanned = sum(task.bottom - task.top for _, _, task in direct)
    assert scanned > 1000 if gives_up else scanned == 0
    expected = np.argsort(xd.paired(x[::9, None], y[None] * spread), kind="stable")[:, :3]
    np.testing.assert_array_equal(found.indices[::9], expected)
