"""Higher derivatives, forward mode, and the transforms of torch.func."""

import numpy as np
import pytest
from support.cases import every_case
from support.gradients import (
    PLAIN,
    assert_close,
    gaussian,
    leaves,
    on_fused_torch,
    on_torch,
    plain_matrix,
    seed_for,
    torch,
)

import xpdist as xd

# torch's own decompositions for forward mode are scripted, which it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
func = torch.func

CALLS = {
    "cdist": lambda x, y, **params: xd.cdist(x, y, **params),
    "square": lambda x, y, **params: xd.cdist(x, **params)[..., 0, 1:] * y.sum(),
    "pdist": lambda x, y, **params: xd.pdist(x, **params) * y.sum(),
    "paired": lambda x, y, **params: xd.paired(x, y[..., :1, :], **params),
    "knn": lambda x, y, **params: xd.knn(x, y, k=2, **params).values,
    "knn among": lambda x, y, **params: xd.knn(x, k=2, **params).values * y.sum(),
    "squareform": lambda x, y, **params: xd.squareform(xd.pdist(x, **params), to="square") * y.sum(),
}
slow_in_interpreter = pytest.mark.skip_backends("triton-interpreter", reason="it makes hundreds of launches")


def check_all_orders(function, inputs):
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)


@on_torch
@slow_in_interpreter
@pytest.mark.parametrize("name", [*CALLS, "within"])
def test_gradcheck_of_each_call(backend, name):
    call = CALLS.get(name, lambda x, y, **params: xd.within(x, y, radius=2, **params).values)
    inputs = *gaussian(backend, "float64", (4, 3), (5, 3)), *leaves(backend, [0.5, 1, 2.0])
    check_all_orders(lambda x, y, w: call(x, y, w=w), inputs)


@on_torch
@slow_in_interpreter
@pytest.mark.parametrize(
    "params",
    [{"p": 1.7}, {"p": 0.5}, *({"metric": m} for m in ("chebyshev", "correlation", "tanimoto", "canberra"))],
    ids=str,
)
def test_gradcheck_of_each_kind_of_formula(backend, params):
    check_all_orders(lambda x, y: xd.cdist(x, y, **params), gaussian(backend, "float64", (2, 3, 4), (5, 4)))


@on_torch
def test_hessians(backend):
    x, y = leaves(backend, [0.0, 0], [3.0, 4])
    truth = [[0.128, -0.096], [-0.096, 0.072]]
    found = func.hessian(lambda x: xd.paired(x, y))(x), func.jacrev(func.jacrev(lambda x: xd.paired(x, y)))(x)
    for hessian in (*found, torch.autograd.functional.hessian(lambda x: xd.cdist(x[None], y[None]).sum(), x)):
        np.testing.assert_allclose(backend.numpy(hessian), truth, rtol=1e-12)
    # At its minimum this loss gives the distance a seed of 0, which still has a derivative.
    hessian = func.hessian(lambda x: (xd.paired(x, y) - 5) ** 2)(x)
    np.testing.assert_allclose(backend.numpy(hessian), [[0.72, 0.96], [0.96, 1.28]], rtol=1e-12)
    assert not func.hessian(lambda x: xd.paired(x, y))(y).any()


@on_torch
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_grad_and_jvp(backend, metric):
    x, y, w = (each.detach() for each in gaussian(backend, "float64", (4, 9), (5, 9), (9,)))
    inputs, changes = (x, y, w.abs()), (y[:4], y.flip(0), w)

    def results(matrix):
        loss = func.grad(lambda *given: matrix(*given).square().sum(), argnums=(0, 1, 2))
        return (*loss(*inputs), func.jvp(matrix, inputs, changes)[1], *func.jvp(loss, inputs, changes)[1])

    assert_close(results(lambda x, y, w: xd.cdist(x, y, metric, w=w)), results(plain_matrix(metric)))


@on_torch
@slow_in_interpreter
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("axes", [(0, 0, None), (1, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_vmap_agrees_with_a_loop(backend, name, axes):
    shapes = [(4, 3), (5, 3), (3,)]
    shapes = [s if axis is None else (*s[:axis], 2, *s[axis:]) for s, axis in zip(shapes, axes, strict=True)]
    inputs = [each.detach().abs() for each in gaussian(backend, "float64", *shapes)]

    def values(x, y, w):
        return CALLS[name](x, y, w=w)

    def everything(*given):
        return values(*given), *func.grad(lambda *rows: values(*rows, given[2]).square().sum(), (0, 1))(
            *given[:2]
        )

    places = [
        [a if axis is None else a.select(axis, i) for a, axis in zip(inputs, axes, strict=True)]
        for i in range(2)
    ]
    truth = [torch.stack(parts) for parts in zip(*(everything(*place) for place in places), strict=True)]
    assert_close(func.vmap(everything, axes)(*inputs), truth)


@on_fused_torch
@slow_in_interpreter
@every_case
def test_every_measure_under_vmap(backend, case):
    x, y = case.draw("float64", (2, 4, 9), (2, 5, 9))
    found = func.vmap(lambda a, b: xd.cdist(a, b, **case.keywords(x)))(backend.asarray(x), backend.asarray(y))
    case.check_matrix(backend.numpy(found), x, y)


@on_torch
def test_backward_through_vmap_over_batches(backend):
    x, y = gaussian(backend, "float64", (2, 3, 4, 9), (5, 9))
    found, truth = func.vmap(xd.cdist, (0, None))(x, y), plain_matrix("euclidean")(x, y)
    assert_close(*(torch.autograd.grad(each, (x, y), seed_for(each)) for each in (found, truth)))


@on_torch
def test_gradients_of_weights_for_each_sample(backend):
    x, y, w = (each.detach().abs() for each in gaussian(backend, "float64", (3, 9), (3, 9), (9,)))
    found = func.vmap(func.grad(lambda w, a, b: xd.paired(a, b, w=w)), (None, 0, 0))(w, x, y)
    truth = func.vmap(func.grad(lambda w, a, b: PLAIN["euclidean"](a, b, w)), (None, 0, 0))(w, x, y)
    assert_close([found], [truth])


@on_torch
def test_searches_under_transforms(backend):
    x, y = (each.detach() for each in gaussian(backend, "float64", (2, 4, 9), (6, 9)))
    labels, index = backend.asarray([[0, 1, 0, 1], [2, 2, 1, 1]]), xd.Index(y)
    others = backend.asarray([0, 0, 1, 1, 2, 2])
    found = func.vmap(lambda x, own: index.knn(x, k=4, exclude=(own, others)).indices)(x, labels)
    assert torch.equal(found, xd.knn(x, y, k=4, exclude=(labels, others)).indices)
    with pytest.raises(ValueError, match="filters leave"):
        func.vmap(lambda x, own: index.knn(x, k=5, exclude=(own, others)).indices)(x, labels)
    with pytest.raises(ValueError, match="fit"):
        func.vmap(lambda x: xd.cdist(x, y, "seuclidean"))(x)
    assert func.vmap(lambda x: xd.cdist(x, y))(x[:0]).shape == (0, 4, 6)
    with pytest.raises(ValueError, match="cannot run under vmap"):
        func.vmap(lambda x: xd.within(x, y, radius=9).values)(x)
    found = func.grad(lambda x: xd.within(x, y, radius=99).values.sum() * xd.cdist(y).mean())(x[0])
    assert_close(
        [found], [func.grad(lambda x: plain_matrix("euclidean")(x, y).sum())(x[0]) * xd.cdist(y).mean()]
    )
