"""JAX transformations, under which only some of a call's arrays are traced."""

import numpy as np
import pytest

import xpdist as xd

jax = pytest.importorskip("jax")
jnp = jax.numpy

# Indices are int64, which JAX narrows by default.
pytestmark = pytest.mark.filterwarnings("ignore:Explicitly requested dtype.*int64")

X, Y = np.random.default_rng(0).random((2, 5, 3), dtype=np.float32)
CALLS = {
    "cdist": xd.cdist,
    "similarity": xd.similarity,
    "paired": xd.paired,
    "knn": lambda x, y: xd.knn(x, y, k=2).values,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_either_operand_may_be_a_constant_under_jit(call):
    x, y, expected = jnp.asarray(X), jnp.asarray(Y), call(X, Y)
    np.testing.assert_allclose(jax.jit(lambda traced: call(traced, y))(x), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda traced: call(x, traced))(y), expected, rtol=1e-5)


def test_gradient_against_a_constant_corpus():
    corpus = jnp.asarray(Y)
    found = jax.grad(lambda x: xd.cdist(x, corpus, "sqeuclidean").sum())(jnp.asarray(X))
    np.testing.assert_allclose(found, 2 * (X[:, None] - Y).sum(axis=1), atol=1e-5)


def test_vmap_against_a_constant_corpus():
    corpus = jnp.asarray(Y)
    found = jax.vmap(lambda row: xd.cdist(row[None], corpus)[0])(jnp.asarray(X))
    np.testing.assert_allclose(found, xd.cdist(X, Y), rtol=1e-5)


def test_gradient_of_a_search_with_constant_mask_and_weights():
    corpus, mask, w = jnp.asarray(Y), jnp.arange(5) == 1, jnp.asarray([1.0, 2.0, 3.0])

    def loss(x):
        return xd.knn(x, corpus, k=1, metric="sqeuclidean", mask=mask, w=w).values.sum()

    np.testing.assert_allclose(jax.grad(loss)(jnp.asarray(X)), 2 * w * (X - Y[1]), atol=1e-5)
