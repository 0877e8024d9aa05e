"""Associations, selection, supervised bins and shapes of columns, against pandas, SciPy and scikit-learn."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

nan = np.nan
RNG = np.random.default_rng(0)
ROWS = (RNG.standard_normal((200, 5)) @ np.triu(np.ones((5, 5)))).round(1)
GAPS = np.where(RNG.random(ROWS.shape) < [0, 0.1, 0.5, 0.9, 0], nan, ROWS)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def stats():
    return pytest.importorskip("scipy.stats")


def bundled(name):
    return getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")(return_X_y=True)


@pytest.mark.parametrize("name", ["span", "skewness", "geometric_mean", "harmonic_mean", "entropy"])
def test_statistics_match_scipy(backend, dtype, stats, name):
    function = {
        "span": np.ptp,
        "skewness": stats.skew,
        "geometric_mean": stats.gmean,
        "harmonic_mean": stats.hmean,
        "entropy": lambda own: stats.entropy(np.unique(own, return_counts=True)[1], base=2),
    }[name]
    rows = np.c_[np.exp(GAPS), abs(GAPS[:, 0]), np.full(200, nan)].astype(dtype)
    expected = [function(own[own == own].astype(float)) for own in rows.T[:-1]] + [nan]
    found = backend.numpy(getattr(xd.stats, name)(backend.asarray(rows)))
    assert found.dtype == dtype
    assert_allclose(found, expected, rtol=1e-6 if dtype == "float32" else 1e-12)
    assert np.isnan(getattr(xd.stats, name)(rows[:0])).all()


def test_statistics_of_awkward_values(stats):
    whole = np.array([0, 1, 1, 2, 9])
    for values in whole + 2**60, whole * 1e200, whole * 1e-200, whole + 1e15:
        assert_allclose(xd.stats.skewness(values, ddof=1), stats.skew(whole, bias=False))
    assert xd.stats.span(whole + 2**60) == 9
    assert np.isnan([xd.stats.skewness([0.1] * 7), xd.stats.skewness([1, 2], ddof=1)]).all()
    assert xd.stats.harmonic_mean([0.0, -0.0, 1]) == xd.stats.geometric_mean([0, 1]) == 0
    assert_allclose(xd.stats.geometric_mean([1e300] * 9), 1e300)
    with pytest.raises(ValueError, match="column 1 of x holds -2"):
        xd.stats.geometric_mean([[1, 1], [1, -2]])


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.parametrize("rows", [ROWS, GAPS], ids=["complete", "gaps"])
def test_correlations_match_pandas(backend, pd, method, rows):
    found = backend.numpy(xd.associations(backend.asarray(rows), method))
    assert_allclose(found, pd.DataFrame(rows).corr(method), atol=1e-14)
    assert_array_equal(found, found.T)
    assert_array_equal(found.diagonal(), 1)


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_each_pair_is_judged_on_its_own_rows(method):
    rows = np.array(
        [
            [0, 1e9 + 1, 1e9 + 2, 1e9 + 3],
            [nan, 3, 2, 1],
            [7, 0.1, 0.1, 0.1],
            [1, nan, nan, nan],
            [np.inf, 1, 2, 3],
        ]
    ).T
    assert_allclose(xd.associations(rows, method)[1], [-1, 1, nan, nan, -1])
    assert np.isnan(xd.associations(rows, method)[0, 4]) == (method == "pearson")
    assert np.isnan(xd.associations(rows[:0], method)).all()
    assert_allclose(xd.associations(np.array([[2**60 + 1, 1], [2**60 + 2, 2], [2**60, 0]]), method), 1)


def test_times_and_levels_have_an_order_and_text_has_none(pd):
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime([3, 2, 1], unit="ns") + pd.Timedelta(days=20000),
            "size": pd.Categorical(["s", "m", "l"], ["s", "m", "l"], ordered=True),
            "name": ["a", "b", "c"],
        }
    )
    found = xd.associations(frame, columns=["size", "at"], as_frame=True)
    assert_allclose(found.loc["at", "size"], -1)
    with pytest.raises(TypeError, match=r"'name' of data holds labels.*'cramer'"):
        xd.associations(frame, "spearman")


def test_associations_of_labels_match_scipy_and_scikit_learn(stats):
    information = pytest.importorskip("sklearn.metrics").mutual_info_score
    rows = np.c_[GAPS // 2, np.arange(200) % 90, np.arange(200) // 2]
    cramer, bits = (
        xd.associations(rows, method, nominal=[5, 6]) for method in ("cramer", "mutual_information")
    )
    for i, j in np.ndindex(cramer.shape):
        a, b = rows[:, [i, j]][~np.isnan(rows[:, [i, j]]).any(axis=1)].astype(int).T
        assert_allclose(cramer[i, j], stats.contingency.association(stats.contingency.crosstab(a, b).count))
        assert_allclose(bits[i, j], information(a, b) / np.log(2), atol=1e-14)


def test_amounts_are_binned_so_that_distinct_values_tell_nothing():
    rows = np.random.default_rng(1).random((2000, 2))
    found = xd.associations(np.c_[rows, np.exp(rows[:, 0]), np.ones(2000)], "cramer")[0]
    assert_allclose(found, [1, 0.07, 1, nan], atol=0.03)
    assert_allclose(xd.associations(rows, "mutual_information")[0, 0], np.log2(10))


@pytest.mark.parametrize(("name", "score"), [("wine", "f_classif"), ("diabetes", "f_regression")])
def test_select_ranks_as_scikit_learn_does(backend, name, score):
    (x, y), selection = bundled(name), pytest.importorskip("sklearn.feature_selection")
    reference = selection.SelectKBest(getattr(selection, score), k=4).fit(x, y)
    fitted = xd.prepare.select.fit(backend.asarray(x), target=backend.asarray(y), k=4)
    assert list(fitted.scores) == np.argsort(-reference.scores_).tolist()
    assert_array_equal(backend.numpy(fitted(backend.asarray(x))), reference.transform(x))


def test_select_drops_repeats_and_is_not_misled_by_ids_or_gaps(pd, tmp_path):
    a, b, noise = np.random.default_rng(2).standard_normal((3, 300))
    frame = pd.DataFrame(
        {
            "id": [f"row {place}" for place in range(300)],
            "rare": np.where(np.arange(300) < 2, a, nan),
            "a": a,
            "minus": 5 - a + noise / 10,
            "side": np.where(b > 0, "up", "down"),
            "same": np.where(b > 0, "U", "D"),
            "y": np.where(2 * a + b > 0, "yes", "no"),
        }
    )
    assert list(xd.prepare.select(frame, max_association=0.9)) == ["id", "rare", "a", "side", "y"]
    assert list(xd.prepare.select(frame, max_association=0.9, columns=["same", "side"])) == [
        name for name in frame if name != "side"
    ]
    xd.save(xd.prepare.select.fit(frame, target="y", k=2, max_association=0.9), tmp_path / "kept")
    fitted = pickle.loads(pickle.dumps(xd.load(tmp_path / "kept")))
    assert fitted(frame.iloc[:, -2::-1]).equals(frame[["a", "side"]])
    for method in "pearson", "spearman", "cramer", "mutual_information":
        assert list(xd.prepare.select(frame[["rare", "a"]], target=a + b, k=1, method=method)) == ["a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs max_association"),
        ({"k": 1}, "pass target="),
        ({"max_association": 90}, "from 0 to 1"),
        ({"target": 0, "k": 5}, "more than the 4 columns"),
        ({"target": 0, "k": 1, "columns": [0, 1]}, "also in columns"),
        ({"target": [1, 2], "k": 1}, "each of 200 rows"),
        ({"target": np.ones(200), "k": 1}, "fewer than two"),
    ],
)
def test_select_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        xd.prepare.select(ROWS, **arguments)


def test_entropy_bins_are_the_leaves_of_a_decision_tree(backend):
    (x, y), tree = bundled("wine"), pytest.importorskip("sklearn.tree").DecisionTreeClassifier
    x[::7, 0] = nan
    fitted = xd.prepare.discretize.fit(backend.asarray(x), 4, "entropy", target=y)
    for values, edges, bins in zip(
        x.T, fitted.edges, backend.numpy(fitted(backend.asarray(x))).T, strict=True
    ):
        known = values == values
        nodes = tree(criterion="entropy", max_leaf_nodes=4).fit(values[known, None], y[known]).tree_
        assert_allclose(edges[1:-1], np.sort(nodes.threshold[nodes.feature == 0]), rtol=1e-6)
        assert_array_equal(bins, np.where(known, np.digitize(values, edges[1:-1]), nan))


def test_description_length_gives_the_known_cuts_of_iris():
    x, y = bundled("iris")
    fitted = xd.prepare.discretize.fit(np.c_[x, y], None, "entropy", target=-1)
    cuts = [own[1:-1] for own in fitted.edges]
    assert_allclose(cuts, [[5.55, 6.15], [2.95, 3.35], [2.45, 4.75], [0.8, 1.75]])
    assert_array_equal(fitted(np.c_[x, y])[:, -1], y)


def test_entropy_bins_of_awkward_columns():
    rows = [[1, nan, 1], [1, nan, np.nextafter(1, 2)], [1, nan, 5]]
    found = xd.prepare.discretize(rows, method="entropy", target=["a", "b", None])
    assert_array_equal(found, [[0, nan, 0], [0, nan, 1], [0, nan, 1]])
    for arguments, message in ({}, "go together"), ({"target": RNG.random(200)}, "needs classes"):
        with pytest.raises(ValueError, match=message):
            xd.prepare.discretize(ROWS, method="entropy", **arguments)
