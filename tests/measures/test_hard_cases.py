"""Offsets, extreme scales, empty rows, domains and gradients of the measures on real rows."""

import math
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from support.cases import CASES, RELATIVE, Case, assert_ordered, assert_within
from support.reference import some_precisions

import xpdist as xd
from xpdist._inputs.reading import read
from xpdist._ir.graph import graph_of
from xpdist._measures.base import Setting

REAL = ["correlation", "seuclidean", "mahalanobis", "canberra", "braycurtis", "ruzicka", "jensenshannon"]
REAL_CASES = [case for case in CASES if case.name in (*REAL, "nan_euclidean", "haversine")]


def distances(backend, x, y, name, **params):
    return backend.numpy(xd.cdist(backend.asarray(x), backend.asarray(y), name, **params))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_formula_can_be_tiled(case):
    (x,) = case.draw("float64", (3, 4))
    measure, rows = xd.measure(case.name, **case.params(x)), read(x, "x")
    formula = measure.learn([rows]).bind(Setting((rows,), np, "cpu", "float64", False)).formula
    assert graph_of(formula, "float64").tiling is not None


@pytest.mark.parametrize("name", ["correlation", "canberra", "braycurtis", "ruzicka", "jensenshannon"])
@pytest.mark.parametrize("scale", [1e-38, 6e37])
def test_scale_free_measures_neither_overflow_nor_underflow(backend, name, scale):
    if backend.name == "cupy-portable" and scale < 1:
        pytest.skip("CuPy flushes subnormal float32 numbers to zero")
    case = Case(name, {})
    x, y = (np.clip(rows, -5, 5) * np.float32(scale) for rows in case.draw("float32", (5, 40), (6, 40)))
    case.check_matrix(distances(backend, x, y, name), x, y)


@pytest.mark.parametrize("case", [c for c in REAL_CASES if c.name != "haversine"], ids=str)
def test_large_offsets_and_near_duplicates(backend, case):
    (x,) = case.draw("float32", (8, 12))
    x[:4] += 30_000
    y = np.concatenate([x, np.nextafter(x, np.float32(np.inf))])
    found = distances(backend, x, y, case.name, **case.params(x))
    case.check_matrix(found, x, y)
    assert (np.diag(found) == 0).all()


def test_correlation_ignores_an_offset_in_float64(backend):
    x, y = (np.round(rows * 100) for rows in Case("correlation", {}).draw("float64", (4, 30), (5, 30)))
    Case("correlation", {}).check_matrix(distances(backend, x + 1e15, y - 1e13, "correlation"), x, y)


def test_constant_rows_are_empty_for_correlation(backend, dtype):
    rows = np.array([[0.1, 0.1, 0.1], [0.7, 0.7, 0.7], [0.7, 0.7, 9]], dtype=dtype)
    np.testing.assert_array_equal(distances(backend, rows[:2].copy(), rows, "correlation"), np.ones((2, 3)))
    assert (distances(backend, rows, rows, "correlation", w=[0.3, 0.6, 0], empty=1) == 0).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("canberra", [0, 2]), ("braycurtis", [0, 1]), ("ruzicka", [1, 1]), ("jensenshannon", [0, np.nan])],
)
def test_all_zero_rows(backend, name, expected):
    np.testing.assert_array_equal(distances(backend, [[0.0, 0]], [[0.0, 0], [3, 4]], name), [expected])


def test_rows_with_nothing_in_common_are_exactly_as_far_as_can_be(backend):
    x, y = Case("ruzicka", {}).draw("float32", (9, 60), (9, 60))
    x[:, ::2], y[:, 1::2] = 0, 0
    assert (distances(backend, x, y, "ruzicka") == 1).all()
    assert (distances(backend, x, y, "braycurtis") == 1).all()
    np.testing.assert_allclose(distances(backend, x, y, "jensenshannon", base=2), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("ruzicka", [1.0, -2], "y holds -2"),
        ("jensenshannon", [np.nan, -2], "y holds -2"),
        ("haversine", [48.85, 2.35], "np.radians"),
    ],
)
def test_values_outside_the_domain_raise_on_the_host_and_are_nan_on_a_gpu(backend, name, row, message):
    if backend.device_name.startswith("cuda"):
        assert np.isnan(distances(backend, [[1.0, 1]], [row, [1, 1]], name)).tolist() == [[True, False]]
    else:
        with pytest.raises(ValueError, match=message):
            distances(backend, [[1.0, 1]], [row], name)


def test_nan_euclidean_scales_up_what_is_present(backend):
    x = np.array([[3e20, np.nan, 4e20, np.nan], [np.nan] * 4, [np.inf, 0, 0, 0]], dtype="float32")
    found = distances(backend, x, np.zeros((1, 4), "float32"), "nan_euclidean")
    np.testing.assert_allclose(found[:, 0], [5e20 * math.sqrt(2), np.nan, np.inf], rtol=1e-6)


def test_haversine_near_the_antipode_the_pole_and_the_date_line(backend, dtype):
    x = np.array([[0.3, 0.2], [math.pi / 2 - 1e-6, 1], [0.5, 3.141592]], dtype=dtype)
    y = np.array([[-0.3, 0.2 - math.pi + 1e-7], [math.pi / 2 - 1e-6, -2], [0.5, -3.141592]], dtype=dtype)
    truth = Case("haversine", {}).matrix(x, y)
    assert_within(distances(backend, x, y, "haversine"), truth, 2 * np.finfo(dtype).eps * truth + 1e-15)


def test_ties_made_by_rounding_to_float32_go_by_index(backend):
    corpus = np.array([[1, 3e-5], [1, 2e-5], [1, 1e-5], [1.5, 0]], dtype="float32")
    x, y = backend.asarray(np.zeros((1, 2), "float32")), backend.asarray(corpus)
    assert_ordered(*backend.numpy(xd.knn(x, y, k=4, metric="haversine")))
    assert backend.numpy(xd.within(x, y, radius=1, metric="haversine")).indices.tolist() == [0, 1, 2]


def correlated(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 4)) @ some_precisions(4) * [1, 1e-6, 1e6, 3]


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_a_matrix_learns_from_both_sides_and_a_search_from_the_corpus(backend, name):
    scipy = pytest.importorskip("scipy.spatial.distance")
    x, y = correlated(6, seed=1), correlated(20)
    np.testing.assert_allclose(distances(backend, x, y, name), scipy.cdist(x, y, name), rtol=1e-10)
    fitted = pickle.loads(pickle.dumps(xd.measure(name).fit(backend.asarray(y))))
    found = backend.numpy(xd.knn(backend.asarray(x), backend.asarray(y), k=1, metric=name))
    np.testing.assert_allclose(found.values[:, 0], xd.cdist(x, y, fitted).min(1), rtol=1e-12)


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_learning_ignores_offsets_and_values_that_are_not_finite(name):
    x = np.round(np.random.default_rng(0).normal(size=(30, 3)) * 100)
    spoiled = np.concatenate([x + 1e13, [[np.nan] * 3, [np.inf] * 3]])
    np.testing.assert_allclose(xd.cdist(spoiled, metric=name)[:30, :30], xd.cdist(x, metric=name), rtol=1e-10)


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_learning_does_not_copy_the_corpus(name):
    corpus = np.random.default_rng(0).random((250_000, 8), dtype="float32")
    tracemalloc.start()
    xd.measure(name).fit(corpus)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.nbytes / 2


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_variances_need_not_fit_in_float32(backend, scale):
    x = np.random.default_rng(0).normal(size=(9, 3)).astype("float32")
    scaled = x * np.float32(2.0 ** round(math.log2(scale)))
    truth = xd.cdist(x.astype(float), x.astype(float), "seuclidean")
    assert_within(distances(backend, scaled, scaled, "seuclidean"), truth, RELATIVE["float32"] * truth)


def test_mahalanobis_in_float64_on_close_rows(backend):
    rng, VI = np.random.default_rng(0), some_precisions(5)
    x = rng.normal(size=(70, 5)) + 1e9
    y = x + 1e-4 * rng.normal(size=x.shape)
    exact = np.vectorize(Fraction, otypes=[object])
    gaps = exact(x) - exact(y)
    truth = np.sqrt(((gaps @ exact(VI)) * gaps).sum(1).astype(float))
    np.testing.assert_allclose(np.diag(distances(backend, x, y, "mahalanobis", VI=VI)), truth, rtol=1e-10)
    assert distances(backend, x[5:6], x, "mahalanobis", VI=VI)[0, 5] == 0


def test_gradients_reach_given_variances_and_are_refused_for_a_given_matrix():
    torch = pytest.importorskip("torch")
    x, V = (
        torch.tensor(correlated(3)[:, ::3]),
        torch.tensor([0.5, 2], dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradcheck(lambda V: xd.pdist(x, "seuclidean", V=V), (V,))
    with pytest.raises(ValueError, match="cholesky"):
        xd.pdist(x, "mahalanobis", VI=torch.diag(V))


def test_a_singular_or_asymmetric_matrix_is_its_quadratic_form():
    assert xd.paired([0, 0], [1, 2], "mahalanobis", VI=[[1, 2], [0, 1]]) == pytest.approx(3)


@pytest.mark.parametrize(
    ("rows", "name", "params", "message"),
    [
        ([[1, 0.1], [2, 0.1], [4, 0.1]], "seuclidean", {}, "feature 1 has variance 0"),
        ([[1, 2]], "seuclidean", {}, "at least 2 rows"),
        ([[1, 2]], "seuclidean", {"V": [1, 0]}, r"V\[1\] is 0"),
        ([[1, 2]], "seuclidean", {"V": [1]}, "2 features"),
        ([[1, 2], [3, 5]], "mahalanobis", {}, "at least 3 rows"),
        ([[1, 2], [2, 4], [4, 8], [0, 0]], "mahalanobis", {}, "singular"),
        ([[1, 2]], "mahalanobis", {"VI": [[1, 0], [0, -1]]}, "negative eigenvalue"),
        ([[1, 2]], "mahalanobis", {"VI": [1, 2]}, "square matrix"),
        ([[1, 2]], "jensenshannon", {"base": 1}, "above 1"),
        ([[1, 2, 3]], "haversine", {}, "takes two"),
    ],
)
def test_refusals_name_the_cause(rows, name, params, message):
    with pytest.raises(ValueError, match=message):
        xd.cdist(rows, metric=name, **params)


@pytest.mark.parametrize("case", REAL_CASES, ids=str)
def test_gradients_are_right_and_stay_finite_at_special_points(case):
    torch = pytest.importorskip("torch")
    x, y = case.draw("float64", (2, 4), (3, 4))
    keywords = case.keywords(x)
    inside = [torch.tensor(np.abs(rows) / 2 + 0.1, requires_grad=True) for rows in (x, y)]
    assert torch.autograd.gradcheck(lambda a, b: xd.cdist(a, b, **keywords), inside)
    antipode = [[-x[0, 0], x[0, 1] + math.pi]] if case.name == "haversine" else x[:1] * [0, 1, 1, 0]
    special = torch.tensor(np.concatenate([x, x, 0 * x, 0 * x + 1, antipode]), requires_grad=True)
    xd.cdist(special, **keywords).nansum().backward()
    assert special.grad.isfinite().all()


@pytest.mark.parametrize("p", [0.5, 1, 3, np.inf])
def test_minkowski_is_declared_a_metric_only_where_it_is_one(p):
    direct, first_leg, second_leg = xd.pdist([[0, 0], [1, 1], [1, 0]], p=p)
    assert xd.measure("minkowski", p=p).info.true_metric == (direct <= first_leg + second_leg)
    assert not xd.measures()["minkowski"].true_metric


def test_angular_is_accurate_near_both_ends(backend, dtype):
    gaps = np.array([0, 1e-7, 1e-5, 1e-3, 0.3, 0.33])
    angles = np.r_[gaps, np.pi / 2, np.pi - gaps]
    rows = (3 * np.c_[np.cos(angles), np.sin(angles)]).astype(dtype)
    x, y = backend.asarray(rows[:1].copy()), backend.asarray(rows)
    tolerance = 8 * np.finfo(dtype).eps
    distances = backend.numpy(xd.cdist(x, y, "angular"))[0]
    np.testing.assert_allclose(distances, angles / np.pi, rtol=4 * tolerance)
    assert distances[[0, 6, 7]].tolist() == [0, 0.5, 1]
    similarities = backend.numpy(xd.similarity(x, y, "angular"))[0]
    np.testing.assert_allclose(similarities[7:11], gaps[:4] / np.pi, rtol=tolerance, atol=1e-15)


def test_spearman_is_scipy_s_with_ties_and_infinities(backend):
    stats = pytest.importorskip("scipy.stats")
    x = np.random.default_rng(0).integers(-2, 3, (6, 12)).astype(float)
    x[0, :3], x[1, 2] = (np.inf, -np.inf, -0.0), np.nan
    found = backend.numpy(xd.similarity(backend.asarray(x), metric="spearman"))
    np.testing.assert_allclose(found, [[stats.spearmanr(a, b)[0] for b in x] for a in x], atol=1e-14)


def test_spearman_ranks_before_it_rounds():
    assert xd.pdist([[1, 1 + 1e-12, 2], [1, 2, 3]], "spearman", dtype="float32").tolist() == [0]
