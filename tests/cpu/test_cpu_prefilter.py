"""The int8 prefilter rules out nothing that an exact search finds, and does rule out most of the rest."""

import sys

import numpy as np
import pytest
from support.processors import before_a_guard_page, following, use_processor
from support.searches import check_knn, check_within

import xpdist as xd
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.prefilter.products import has_int8_dot
from xpdist._engines.cpu.search.materialise import Materialise
from xpdist._engines.cpu.search.producers import ExactTiles, Int8Tiles
from xpdist._engines.cpu.search.streaming import Scanner

ENDLESS_BUDGET = 2**40


def with_values(rows, place, value):
    rows[place] = value
    return rows


def worst_rounding(rng, shape, level):
    """Each row's entries lie about halfway between two codes, and all round the same way.

    A third of the rows are zero and a third negative, which keeps the centre at zero.
    """
    rows = with_values(
        np.full(shape, level + 0.5) + rng.uniform(-0.01, 0.01, (shape[0], 1)), np.s_[:, 0], 127
    )
    return rows * rng.integers(-1, 2, (shape[0], 1))


KINDS = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "offset": lambda rng, shape: rng.standard_normal(shape) + 3000,
    "tight clusters": lambda rng, shape: (
        rng.integers(0, 2, (shape[0], 1)) * 2 - 1 + 1e-5 * rng.standard_normal(shape)
    ),
    "ties": lambda rng, shape: rng.integers(-1, 2, shape) * (rng.random(shape) < 0.1),
    "codes that lose nothing": lambda rng, shape: with_values(rng.integers(-2, 3, shape), np.s_[:, 0], 127),
    "worst for a gap": lambda rng, shape: worst_rounding(rng, shape, 1),
    "worst for a product": lambda rng, shape: worst_rounding(rng, shape, 120),
    "on a line": lambda rng, shape: rng.standard_normal((shape[0], 1)) * rng.standard_normal(shape[1]),
    "every scale": lambda rng, shape: (
        rng.standard_normal(shape) * 10.0 ** rng.integers(-44, 37, (shape[0], 1))
    ),
    "one scale": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.integers(-42, 37),
    "giant column": lambda rng, shape: with_values(rng.standard_normal(shape), np.s_[::2, 1], 1e6),
    "nan": lambda rng, shape: with_values(rng.standard_normal(shape), np.s_[::7, 3], np.nan),
    "inf": lambda rng, shape: with_values(rng.standard_normal(shape), np.s_[::7, 3], np.inf),
}


@pytest.fixture
def scanners(monkeypatch):
    """Makes every search stream through a prefilter that never gives up. Holds the scanners."""
    made, start = [], Scanner.__init__

    def start_with_budget(self, *arguments):
        start(self, *arguments)
        self.state.budget, self.state.max_budget = ENDLESS_BUDGET, 2 * ENDLESS_BUDGET
        made.append(self)

    monkeypatch.setattr(Scanner, "__init__", start_with_budget)
    monkeypatch.setattr(tuning, "SECOND_BOUND_FEATURES", 150)
    with following(selection="streaming", prefilter="int8"):
        yield made


def use_int8_processor(monkeypatch, name):
    if not has_int8_dot(use_processor(monkeypatch, name)):
        pytest.skip("this processor has no int8 prefilter")


each_formula = pytest.mark.parametrize(
    ("processor", "metric", "precision", "weighted"),
    [
        *(("host", metric, "float32", False) for metric in ("euclidean", "sqeuclidean", "cosine", "dot")),
        *(("host", metric, "float64", True) for metric in ("euclidean", "dot")),
        ("host", "cosine", "float32", True),
        ("avx2", "euclidean", "float32", False),
    ],
)


@each_formula
def test_the_prefilter_loses_nothing(monkeypatch, scanners, processor, metric, precision, weighted):
    use_int8_processor(monkeypatch, processor)
    rng = np.random.default_rng(0)
    for name, kind in [*KINDS.items()] * 3:
        d = rng.integers(96, 200)
        rows = kind(rng, (440, d)).astype(precision)
        x, y = rows[:40], rows[30:]
        params = {"metric": metric, **({"w": 10 ** rng.uniform(-3, 3, d)} if weighted else {})}

        def both(x=x, y=y, params=params):
            nearest = xd.knn(x, y, k=25, **params)
            radius = np.nan_to_num(np.sort(nearest.values[:, -1])[25])
            return [*nearest, *xd.within(x, y, radius=radius, **params)]

        prefiltered = both()
        with following(prefilter=None):
            for found, expected in zip(prefiltered, both(), strict=True):
                np.testing.assert_array_equal(found, expected, err_msg=name)


@pytest.mark.parametrize(
    ("metric", "scale"),
    [("euclidean", 1), ("euclidean", 1e-25), ("euclidean", 1e25), ("cosine", 1), ("dot", 1)],
)
def test_the_prefilter_lets_few_through_in_vain(monkeypatch, scanners, metric, scale):
    use_int8_processor(monkeypatch, "host")
    rows = np.random.default_rng(0).standard_normal((3050, 100), np.float32) * np.float32(scale)
    xd.knn(rows[:50], rows[50:], k=5, metric=metric, threads=1)
    # Each pair earns a twentieth of what one that passes in vain costs.
    assert scanners[-1].state.budget > ENDLESS_BUDGET


def test_giving_up_loses_nothing(monkeypatch):
    use_int8_processor(monkeypatch, "host")
    order = []
    for method in (ExactTiles, Int8Tiles):
        monkeypatch.setattr(
            method, "kernel", lambda self, both, f=method.kernel: order.append(type(self)) or f(self, both)
        )
    rng = np.random.default_rng(0)
    y = rng.standard_normal((20000, 100), np.float32)
    y[3000:6000] = y[3000] + 1e-5 * y[6000:9000]
    x = y[3000:3050]
    with following(selection="streaming", prefilter="int8"):
        found = xd.knn(x, y, k=5, threads=1)
    assert ExactTiles in order
    assert order[-1] is Int8Tiles
    np.testing.assert_array_equal(
        found.indices, np.argsort(xd.paired(x[:, None], y), axis=1, kind="stable")[:, :5]
    )


@pytest.fixture
def outcomes(monkeypatch):
    """Makes every search start from estimates. Holds whether each was finished that way."""
    finished, fill = [], Materialise.fill
    monkeypatch.setattr(Materialise, "fill", lambda *given: finished.append(fill(*given)) or finished[-1])
    with xd.config(plan={"selection": "materialise", "prefilter": "int8"}):
        yield finished


@each_formula
def test_estimates_lose_nothing(monkeypatch, outcomes, processor, metric, precision, weighted):
    """Two queries start with enough budget to score every pair."""
    use_int8_processor(monkeypatch, processor)
    rng = np.random.default_rng(0)
    for kind in [*KINDS.values()] * 3:
        d = rng.integers(96, 200)
        rows = kind(rng, (440, d)).astype(precision)
        x, y = rows[6:8], rows[7:]
        params = {"metric": metric, **({"w": 10 ** rng.uniform(-3, 3, d)} if weighted else {})}
        for k in (1, 25):
            check_knn(xd.knn(x, y, k=k, **params), xd.paired(x[:, None], y, **params))
    assert outcomes == [True] * 6 * len(KINDS)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(("n", "d"), [(1, 33), (7, 33), (130, 33), (300, 1100)])
def test_estimates_with_filters_in_every_part_and_band(monkeypatch, outcomes, n, d):
    use_int8_processor(monkeypatch, "host")
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    monkeypatch.setattr(tuning, "WIDEST_PART", 256)
    rng, m = np.random.default_rng(0), 701
    x, y = (before_a_guard_page(rng.standard_normal((count, d), np.float32)) for count in (n, m))
    mask, labels = rng.random((n, m)) < rng.random((n, 1)) ** 4, (np.arange(n) % 3, np.arange(m) % 3)
    with xd.config(threads=3):
        values = xd.paired(x[:, None], y, "cosine")
        check_knn(xd.knn(x, y, k=4, metric="cosine", mask=mask, pad=True), values, mask)
        check_knn(xd.knn(x, y, k=4, metric="cosine", exclude=labels), values, labels[0][:, None] != labels[1])
        check_knn(xd.knn(y[:333], k=2), xd.paired(y[:333, None], y[:333]), ~np.eye(333, dtype=bool))
    assert outcomes == [True] * 3


def rows_at_right_angles(dtype):
    """Queries are large in their even entries and rows in their odd ones, and all others round to zero.

    What each code loses then lies along the other row, for which the second bound is tight. Rows of
    zeros keep the centre there.
    """
    rng, odd = np.random.default_rng(0), np.arange(160) % 2 == 1
    x, y = (np.where(big, 127, rng.uniform(0.49, 0.499, (n, 1))) for n, big in ((30, ~odd), (100, odd)))
    return x.astype(dtype), np.concatenate([y, np.zeros((300, 160))]).astype(dtype)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_the_second_bound_where_it_is_tight(monkeypatch, scanners, metric, dtype):
    use_int8_processor(monkeypatch, "host")
    x, y = rows_at_right_angles(dtype)
    values = xd.paired(x[:, None], y, metric)
    radius = np.sort(values[:, :100], None)[1500]
    check_within(xd.within(x, y, radius=radius, metric=metric), values, radius)


def test_an_exact_search_takes_over_where_estimates_tell_little(monkeypatch, outcomes):
    use_int8_processor(monkeypatch, "host")
    rows = KINDS["tight clusters"](np.random.default_rng(0), (2000, 64)).astype(np.float32)
    check_knn(xd.knn(rows[:99], rows, k=3), xd.paired(rows[:99, None], rows))
    assert outcomes[0] is False
