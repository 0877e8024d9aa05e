"""Gradients where plain formulas give NaN, overflow or cancel."""

import numpy as np
import pytest
from support.gpu import hard_rows
from support.gradients import (
    assert_close,
    check,
    check_matrix,
    gaussian,
    leaves,
    on_torch,
    plain_matrix,
    torch,
)

import xpdist as xd

NAN, INF = float("nan"), float("inf")


def gradient_of_sum(backend, call, x, *others, dtype="float32"):
    (x,) = leaves(backend, x, dtype=dtype)
    return backend.numpy(
        torch.autograd.grad(call(x, *(backend.asarray(y, dtype) for y in others)).sum(), x)[0]
    )


@on_torch
def test_zero_distance(backend):
    found = gradient_of_sum(backend, xd.cdist, [[1, 2], [4, 6]])
    np.testing.assert_allclose(found, [[-1.2, -1.6], [1.2, 1.6]], rtol=1e-6)


@on_torch
@pytest.mark.parametrize("call", [xd.cdist, xd.paired])
@pytest.mark.parametrize(
    ("params", "y", "truth"),
    [
        ({"p": INF}, [3, 3], [-0.5, -0.5]),
        ({"p": INF}, [0, 0], [0, 0]),
        ({"p": 100}, [3, 4], [-4.276e-13, -1]),
        ({"p": 100}, [0.003, 0.004], [-4.276e-13, -1]),
        ({"p": 20}, [80, 0], [-1, 0]),
        ({"p": 2}, [3e20, 4e20], [-0.6, -0.8]),
        ({"p": 2}, [3e-30, 4e-30], [-0.6, -0.8]),
        ({"p": 1}, [0, 4], [0, -1]),
        ({"p": 0.5}, [0, 4], [0, -1]),
        ({"p": 0.3}, [0, 0], [0, 0]),
        ({"p": 2, "w": [1, 0]}, [3, INF], [-1, 0]),
        ({"metric": "cosine"}, [3, 4], [0, 0]),
        ({"metric": "tanimoto"}, [0, 0], [0, 0]),
        ({"metric": "canberra"}, [0, 0], [0, 0]),
        ({"metric": "nan_euclidean"}, [3, NAN], [-(2**0.5), 0]),
    ],
    ids=str,
)
def test_special_points(backend, call, params, y, truth):
    found = gradient_of_sum(backend, lambda x, y: call(x, y, **params) * 2.0**-30, [[0, 0]], [y])
    np.testing.assert_allclose(found * 2.0**30, [truth], rtol=2e-4)


@on_torch
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "tanimoto", "dot", "chebyshev"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_row_that_is_not_finite_spoils_only_its_own_pairs(backend, metric, value):
    x, y = gaussian(backend, "float32", (4, 33), (6, 33))

    def ours(x, y, call=xd.cdist):
        return call(x, torch.cat([y, torch.full_like(y[:1], value)]), metric)[:, :6]

    check(ours, plain_matrix(metric), x, y)
    check(
        lambda x, y: ours(x, y, lambda x, y, metric: xd.paired(x[:, None], y, metric)),
        plain_matrix(metric),
        x,
        y,
    )


@on_torch
def test_maxima_with_ties_in_some_rows(backend):
    x, y = gaussian(backend, "float32", (9, 20), (12, 20))
    check_matrix("chebyshev", torch.cat([x, x.round()]), torch.cat([y[:6].round(), x[:2]]))
    signed = xd.custom(lambda xp, a, b: a * b, lambda xp, top: top**3, fold="max")
    check(
        lambda x, y: xd.cdist(x.round(), y, signed) + xd.cdist(x, y.round(), signed),
        lambda x, y: (x.round()[:, None] * y).amax(-1) ** 3 + (x[:, None] * y.round()).amax(-1) ** 3,
        x,
        y,
    )


@on_torch
def test_searches_leave_out_nan_rows_and_padding(backend):
    found = gradient_of_sum(backend, lambda x, y: xd.knn(x, y, k=1)[0], [[0, 0]], [[3, 4], [NAN, 0]])
    np.testing.assert_allclose(found, [[-0.6, -0.8]], rtol=1e-6)

    def padded(x, y):
        return xd.knn(x, y, k=3, pad=True, mask=[False, True])[0].nan_to_num()

    np.testing.assert_allclose(
        gradient_of_sum(backend, padded, [[0, 0]], [[NAN, 0], [3, 4]]), found, rtol=1e-6
    )


@on_torch
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize(
    "kind", ["offset", "few tight clusters", "sorted clusters", "giant rows", "tiny scale", "giant column"]
)
def test_rows_on_which_products_cancel(backend, metric, kind):
    x, y = leaves(backend, *hard_rows(kind, 70, 130, 40))
    check_matrix(metric, x, y)
    # A loss on the nearest pairs alone has no far pairs to hide an error behind.
    plain = plain_matrix(metric)
    near = plain(x.double(), y.double()).argsort()[:, :5]
    check(lambda x, y: xd.cdist(x, y, metric).gather(1, near), lambda x, y: plain(x, y).gather(1, near), x, y)


@on_torch
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "tanimoto"])
def test_rows_in_one_direction_with_equal_seeds(backend, metric):
    x, y = (rows + 30 for rows in gaussian(backend, "float32", (2, 40, 33), (2, 90, 33)))
    check(lambda x, y: xd.cdist(x, y, metric).sum(), lambda x, y: plain_matrix(metric)(x, y).sum(), x, y)


@on_torch
@pytest.mark.parametrize("metric", ["cosine", "tanimoto"])
@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_measures_without_a_scale(backend, metric, scale):
    check_matrix(metric, *(rows * scale for rows in gaussian(backend, "float32", (5, 33), (7, 33))))


@on_torch
@pytest.mark.parametrize(("n", "m", "d"), [(0, 2, 3), (2, 0, 3), (2, 2, 0), (1, 1, 3)])
def test_empty_results_keep_their_graph(backend, n, m, d):
    x, y = gaussian(backend, "float32", (n, d), (m, d))
    results = [xd.pdist(x[:1]), xd.knn(x, y, k=0)[0], xd.within(x, y, radius=-1)[0], xd.paired(x[:0], y[:0])]
    for result in results + [xd.cdist(x, y)] * (n != 1):
        found = torch.autograd.grad(result.sum(), (x, y), materialize_grads=True)
        assert_close(found, [torch.zeros_like(x), torch.zeros_like(y)])


@on_torch
@pytest.mark.skip_backends("triton-interpreter", reason="it would take minutes")
@pytest.mark.parametrize("call", [xd.cdist, lambda x, y, metric: xd.paired(x[0], y, metric)])
def test_a_row_in_very_many_pairs(backend, call):
    def tenths(x, y):
        return call(x, y, "manhattan") * 0.1

    found = gradient_of_sum(backend, tenths, [[1.0]], np.zeros((300_000, 1)))
    np.testing.assert_allclose(found, [[30_000]], rtol=1e-4)


@pytest.mark.parametrize("name", ["cosh", "sinh"])
def test_a_hyperbolic_function_has_a_finite_slope_far_below_zero(name):
    x = torch.tensor([[-60.0], [60.0]], requires_grad=True)
    found = xd.paired(x, torch.zeros(2, 1), xd.custom(lambda xp, a, b: getattr(xp, name)(a - b)))
    expected = getattr(torch, name)(x)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), x) for each in (found, expected)), rtol=1e-5, atol=0
    )
