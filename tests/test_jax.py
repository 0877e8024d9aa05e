"""JAX's arrays and transforms, with torch's gradients as the reference."""

import numpy as np
import pytest
from support.cases import Case, every_case

import xpdist as xd

jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
jnp = jax.numpy

X, Y = Case("euclidean", {}).draw("float64", (4, 3), (4, 3))
Y[1] = X[0]

CALLS = {
    "cdist": lambda x, y: xd.cdist(x, y),
    "swapped": lambda x, y: xd.cdist(y, x),
    "square": lambda x, y: xd.cdist(x),
    "pdist": lambda x, y: xd.pdist(x[np.array([0, 1, 0, 3])]),
    "paired": lambda x, y: xd.paired(x[:1], y),
    "similarity": lambda x, y: xd.similarity(x, y),
    "knn": lambda x, y: xd.knn(x, y, k=2).values,
    "index": lambda x, y: xd.Index(y).knn(x, k=2).values,
    "tiles": lambda x, y: xd.cdist(x, y, max_memory=1000),
    "weights": lambda x, y: xd.cdist(y, w=abs(x[0])),
    "masked branch": lambda x, y: xd.cdist(
        x, y, xd.custom(lambda xp, a, b: xp.where(a > b, xp.log(a - b), 0.0))
    ),
    "captured": lambda x, y: xd.cdist(
        y, metric=xd.custom(lambda xp, a, b: (x[0, 0] * x[1] * (a - b)) ** 2, lambda xp, t: xp.sqrt(t))
    ),
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def loss_of(call, y):
    return lambda x: ((call(x, y) + 1) ** 2).sum()


def torch_gradient(call, x, y):
    x = torch.tensor(x, requires_grad=True)
    with xd.config(engine="portable"):
        # Measures of bits and labels do not depend on x as far as torch can see.
        (loss_of(call, torch.tensor(y))(x) + 0 * x.sum()).backward()
    return x.grad.numpy()


@pytest.mark.parametrize("name", CALLS)
def test_every_call_is_differentiated_and_compiled_against_a_constant_corpus(name):
    loss, truth = loss_of(CALLS[name], jnp.asarray(Y)), torch_gradient(CALLS[name], X, Y)
    assert np.isfinite(truth).all()
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(jnp.asarray(X)), truth, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "call",
    [CALLS["square"], lambda x, y: xd.knn(x, k=2).values, lambda x, y: xd.within(x, y, radius=2).values],
    ids=["square", "knn among themselves", "within"],
)
def test_gradients_without_compiling(call):
    found = jax.grad(loss_of(call, jnp.asarray(Y)))(jnp.asarray(X))
    np.testing.assert_allclose(found, torch_gradient(call, X, Y), rtol=1e-9, atol=1e-12, equal_nan=False)


@every_case
def test_every_measure_has_the_gradient_that_torch_gets(case):
    (x,) = case.draw("float64", (4, 3))
    x[1], x[2, 0] = x[0], 0
    measure = xd.measure(case.name, **case.params(x)).fit(x)

    def call(x, y):
        return xd.cdist(x, metric=measure)

    found = jax.jit(jax.grad(loss_of(call, x)))(jnp.asarray(x))
    np.testing.assert_allclose(found, torch_gradient(call, x, x), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "cosine"])
def test_second_derivatives_are_those_that_torch_gets(name):
    loss = loss_of(lambda x, y: xd.cdist(x, metric=name), None)
    with xd.config(engine="portable"):
        truth = torch.autograd.functional.hessian(loss, torch.tensor(X))
    np.testing.assert_allclose(jax.jit(jax.hessian(loss))(jnp.asarray(X)), truth, rtol=1e-9, atol=1e-12)


def test_vmap_gives_the_rows_of_the_matrix():
    y = jnp.asarray(Y)
    np.testing.assert_allclose(jax.vmap(lambda row: xd.paired(row, y))(jnp.asarray(X)), xd.cdist(X, Y))
