"""The user's own measures."""

import math
import pickle

import numpy as np
import pytest
from support.cases import Case

import xpdist as xd
from xpdist._inputs.reading import read
from xpdist._ir.graph import graph_of
from xpdist._measures.base import Setting

X, Y = Case("manhattan", {}).draw("float64", (7, 5), (9, 5))
A, B = X[:, None], Y[None]


def gap(xp, a, b):
    return xp.abs(a - b)


def square(xp, a, b):
    return (a - b) ** 2


def root(xp, total):
    return xp.sqrt(total)


def formula_of(measure):
    return measure.bind(Setting((read(X, "x"),), np, "cpu", "float64", False)).formula


def plan_for(measure):
    return graph_of(formula_of(measure), "float64")


def matrix(backend, measure):
    return backend.numpy(xd.cdist(backend.asarray(X), backend.asarray(Y), measure))


@pytest.mark.parametrize(
    ("name", "params", "measure"),
    [
        ("manhattan", {}, xd.custom(gap)),
        ("chebyshev", {}, xd.custom(gap, fold="max")),
        ("euclidean", {}, xd.custom(square, root)),
        ("dot", {}, xd.custom(lambda xp, a, b: a * b, lambda xp, t: -t)),
        ("minkowski", {"p": 3}, xd.custom(lambda xp, a, b: abs(a - b) ** 3, lambda xp, t: t ** (1 / 3))),
    ],
)
def test_a_built_in_formula_gives_its_values_on_its_engine(backend, name, params, measure):
    case = Case(name, params)
    x, y = case.draw("float32", (11, 6), (150, 6))
    a, b = backend.asarray(x), backend.asarray(y)
    assert xd.explain(a, b, measure).engine == backend.engine
    assert plan_for(measure).monotone
    case.check_matrix(backend.numpy(xd.cdist(a, b, measure)), x, y)
    nearest = backend.numpy(xd.knn(a, b, k=4, metric=measure))
    case.check_neighbours(nearest, x, y)
    inside = backend.numpy(xd.within(a[:1, :], b, radius=float(nearest.values[0, -1]), metric=measure))
    np.testing.assert_array_equal(inside.indices, nearest.indices[0])


def test_search_by_a_rising_inner_product_finds_the_smallest(backend):
    measure = xd.custom(lambda xp, a, b: a * b)
    found = backend.numpy(xd.knn(backend.asarray(X), backend.asarray(Y), k=2, metric=measure))
    np.testing.assert_array_equal(found.indices, np.argsort(X @ Y.T)[:, :2])


def untraced(function):
    def asking_for_a_shape(xp, first, *rest):
        assert (first[0] if isinstance(first, tuple) else first).shape
        return function(xp, first, *rest)

    return asking_for_a_shape


@pytest.mark.parametrize("wrap", [lambda function: function, untraced], ids=["traced", "untraced"])
@pytest.mark.parametrize(
    ("term", "finish", "truth"),
    [
        (lambda xp, a, b: a, None, (A + 0 * B).sum(-1)),
        (lambda xp, a, b: b * b, None, (B * B + 0 * A).sum(-1)),
        (lambda xp, a, b: xp.full_like(a, 3), None, np.full((7, 9), 15)),
        (gap, lambda xp, total: xp.ones_like(total), np.ones((7, 9))),
        (lambda xp, a, b: a > b, None, (A > B).sum(-1)),
        (gap, lambda xp, total: total > 5, np.abs(A - B).sum(-1) > 5),
        (
            lambda xp, a, b: (a * b, a * a, b == b),
            lambda xp, t: t[0] / t[1] + t[2],
            (A * B).sum(-1) / (A * A).sum(-1) + 5,
        ),
    ],
)
def test_odd_terms_still_give_every_pair_a_value(backend, wrap, term, finish, truth):
    np.testing.assert_allclose(matrix(backend, xd.custom(wrap(term), finish)), truth, rtol=1e-12)


def test_a_changed_variable_changes_the_result_but_not_the_plan(backend):
    cap, weights, graphs = 0.3, np.arange(5.0), set()
    measure = xd.custom(lambda xp, a, b: xp.clip(xp.abs(a - b), None, cap) * weights)
    index = xd.Index(backend.asarray(Y), measure)
    for cap in (0.3, 0.7, 1.9):
        weights += 1
        truth = (np.minimum(np.abs(A - B), cap) * weights).sum(-1)
        np.testing.assert_allclose(matrix(backend, measure), truth, rtol=1e-12)
        nearest = backend.numpy(index.knn(backend.asarray(X), k=1))
        np.testing.assert_allclose(nearest.values[:, 0], truth.min(1), rtol=1e-12)
        graphs.add(plan_for(measure))
    assert len(graphs) == 1


def test_equal_measures_share_a_plan():
    assert len({plan_for(xd.custom(lambda xp, a, b: xp.tanh(a - b) ** 2)) for _ in range(3)}) == 1


def test_negative_factors_are_not_taken_for_weights(backend):
    signs = np.array([1.0, -1, 2, -2, 1])
    measure = xd.custom(lambda xp, a, b: signs * (a - b) ** 2)
    assert plan_for(measure).tiling.geometry is None
    np.testing.assert_allclose(matrix(backend, measure), (signs * (A - B) ** 2).sum(-1), rtol=1e-11)


@pytest.mark.parametrize(
    ("term", "symmetric"),
    [
        (gap, True),
        (lambda xp, a, b: 3 * (a - b) * (a - b) / (1 + abs(a) + abs(b)), True),
        (lambda xp, a, b: (a - b) * (xp.exp(a) - xp.exp(b)), True),
        (lambda xp, a, b: xp.maximum(a, b) - xp.minimum(b, a) + xp.cos(a - b), True),
        (lambda xp, a, b: a - b, False),
        (lambda xp, a, b: (a - b) ** 3, False),
        (lambda xp, a, b: xp.sin(a - b), False),
        (lambda xp, a, b: abs(a - 2 * b), False),
        (lambda xp, a, b: abs(a - b + 1), False),
        (lambda xp, a, b: xp.maximum(a - b, 0.0), False),
        (lambda xp, a, b: (a - b) / (a + b), False),
    ],
)
def test_symmetry_is_assumed_only_where_it_is_certain(term, symmetric):
    assert formula_of(xd.custom(term)).symmetric == symmetric
    np.testing.assert_allclose(xd.cdist(X, metric=xd.custom(term)), term(np, A, X[None]).sum(-1), atol=1e-12)


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda xp, a, b: xp.atan(xp.subtract(*xp.broadcast_arrays(a, b))), "xp.broadcast_arrays"),
        (lambda xp, a, b: np.arctan(a - b), "TypeError"),
        (lambda xp, a, b: np.vectorize(math.atan)(a - b), "NumPy directly"),
    ],
)
def test_what_cannot_be_traced_runs_portably_and_says_why(term, reason):
    measure = xd.custom(term)
    np.testing.assert_allclose(xd.cdist(X, Y, measure), np.arctan(A - B).sum(-1), atol=1e-12)
    explanation = xd.explain(X, Y, measure)
    assert explanation.engine == "portable"
    assert reason in explanation.reason
    with pytest.raises(ValueError, match=reason):
        xd.cdist(X, Y, measure, engine="fused")


def test_an_update_in_place_does_not_reach_the_rows():
    def term(xp, a, b):
        a *= 2
        return np.abs(a - b)

    x = X.copy()
    np.testing.assert_allclose(xd.cdist(x, Y, xd.custom(term)), np.abs(2 * A - B).sum(-1))
    np.testing.assert_array_equal(x, X)


def test_gradients_reach_the_rows_and_the_tensors_that_a_term_uses():
    torch = pytest.importorskip("torch")
    x, y, scale = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (X[:2], Y[:3], 1.5))

    def distances(x, y, scale):
        return xd.cdist(x, y, xd.custom(lambda xp, a, b: xp.log1p(scale * (a - b) ** 2), root))

    assert torch.autograd.gradcheck(distances, (x, y, scale))


def test_a_measure_of_named_functions_can_be_pickled():
    index = pickle.loads(pickle.dumps(xd.Index(Y, xd.custom(square, root))))
    np.testing.assert_array_equal(index.knn(X, k=3).indices, xd.knn(X, Y, k=3).indices)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: xd.custom("abs"), TypeError, r"term\(xp, a, b\)"),
        (lambda: xd.custom(lambda a, b: a - b), TypeError, r"not one that takes \(a, b\)"),
        (lambda: xd.custom(gap, lambda total: total), TypeError, r"finish\(xp, total\)"),
        (lambda: xd.custom(gap, fold="mean"), ValueError, "'sum' or 'max'"),
        (lambda: xd.custom(lambda xp, a, b: (a, b)), TypeError, "2 values"),
        (lambda: xd.custom(lambda xp, a, b: None), TypeError, "term must return"),
        (lambda: xd.custom(lambda xp, a, b: xp.sum(a - b, axis=-1)), ValueError, "elementwise"),
        (lambda: xd.custom(lambda xp, a, b: xp.sum(a - b)), ValueError, "elementwise"),
        (lambda: xd.custom(lambda xp, a, b: np.linalg.norm(a - b)), ValueError, "elementwise"),
        (lambda: xd.custom(gap, lambda xp, t: t * np.ones(5)), ValueError, "finish must be elementwise"),
    ],
)
def test_bad_functions_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        xd.cdist(X, Y, build())


def test_a_negative_gap_takes_whole_powers_from_an_array(backend):
    powers = np.array([2.0, 3.0, 0.5])
    measure = xd.custom(lambda xp, a, b: (a - b) ** powers)
    found = xd.cdist(backend.asarray([[0.0, 0, 4]]), backend.asarray([[3.0, 2, 0], [0, 0, 5]]), measure)
    np.testing.assert_allclose(backend.numpy(found), [[9 - 8 + 2, np.nan]], rtol=1e-6)
