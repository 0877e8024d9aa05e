"""JAX transformations, with 64-bit types switched off as they are by default."""

import numpy as np
import pytest

import xpdist as xd

jax = pytest.importorskip("jax")
jnp = jax.numpy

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


# These labels would all be equal in 32 bits.
GROUPS = np.array([0, 1, 0, 1, 1]) << 32
WHITENED = xd.measure("mahalanobis").fit(np.concatenate([X, Y]))
INDEX = {"corpus": Y, "ids": [9, 7, 5, 3, 1], "groups": GROUPS}
LIKE_TORCH = {
    "cdist in a loop": lambda x, y, _: xd.cdist(x, y, max_memory=32 * 30),
    "pdist": lambda x, y, _: xd.squareform(xd.squareform(xd.pdist(x))),
    "paired": lambda x, y, _: xd.paired(x, y, "cosine"),
    "knn in groups": lambda x, y, _: xd.knn(x, k=1, groups=GROUPS).values,
    "knn in float64": lambda x, y, _: xd.knn(x, y, k=2, metric=WHITENED).values,
    "reduce": lambda x, y, _: xd.reduce(x, y, op="softmax", kernel=lambda xp, d: -d * x[0, 0], values=y),
    "Index": lambda x, y, index: index.knn(x, k=2, groups=GROUPS).values,
}


@pytest.mark.parametrize("call", LIKE_TORCH.values(), ids=LIKE_TORCH)
def test_transforms_of_a_compiled_call_give_the_values_of_torch(call):
    """JAX transforms what it has traced after the call has returned, when 64-bit types are off again."""
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    with xd.config(engine="portable"):
        (expected := call(x, y, xd.Index(**INDEX | {"corpus": y}))).sum().backward()
        index = xd.Index(**INDEX | {"corpus": (y := jnp.asarray(Y))})
    compiled = jax.jit(lambda x: ((values := call(x, y, index)).sum(), values))
    slopes, values = jax.jit(jax.vmap(jax.grad(compiled, has_aux=True)))(jnp.asarray(X)[None])
    assert values.dtype == slopes.dtype == jnp.float32
    np.testing.assert_allclose(values[0], expected.detach(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(slopes[0], x.grad, rtol=1e-5, atol=1e-6)


def test_a_measure_keeps_its_float64_under_jit():
    # In float32, the distance between two such near places would be off by several percent.
    places = np.float32([[0.9, 2.5], [0.9000003, 2.500001]])
    found = jax.jit(lambda x: xd.pdist(x, "haversine"))(jnp.asarray(places))
    np.testing.assert_allclose(found, xd.pdist(places.astype(float), "haversine"), rtol=1e-6)


def test_a_fitted_gower_keeps_nothing_of_a_trace():
    measure = xd.measure("gower").fit(X)
    for rows in (X, Y[:3]):
        found = jax.jit(lambda x: xd.cdist(x, metric=measure))(jnp.asarray(rows))
        np.testing.assert_allclose(found, xd.cdist(rows, metric=measure, engine="portable"), rtol=1e-5)


def test_indices_under_jit_are_those_of_the_search_and_ids_are_never_truncated():
    x = jnp.asarray(X)
    with xd.config(engine="portable"):
        index = xd.Index(jnp.asarray(Y), ids=INDEX["ids"])
        found = jax.jit(lambda x: index.knn(x, k=2).indices)(x)
        np.testing.assert_array_equal(found, index.knn(x, k=2).indices, strict=True)
        index.add(x[:1], ids=[2**32])
    with pytest.raises(ValueError, match=r"4294967296.*jax_enable_x64"):
        jax.jit(lambda x: index.knn(x, k=2).indices)(x)


def test_filters_that_leave_too_few_rows_raise_when_the_compiled_search_runs():
    search = jax.jit(lambda x, mask: xd.knn(x, x, k=2, mask=mask).values)
    with pytest.raises(Exception, match="k=2 is more than the 1 rows that the filters leave"):
        search(jnp.asarray(X), jnp.arange(5) == 1).block_until_ready()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: xd.within(x, radius=1),
        lambda x: xd.cluster.dbscan(x, radius=1),
        lambda x: xd.cdist(x, metric="mahalanobis"),
        lambda x: xd.duplicates(x),
    ],
)
def test_a_call_that_needs_values_says_so_under_jit(call):
    with pytest.raises(TypeError, match=r"must read values that JAX is tracing.*outside the transform"):
        jax.jit(call)(jnp.asarray(X))


def test_asking_for_float64_under_jit_raises():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(lambda x: xd.cdist(x, dtype="float64"))(jnp.asarray(X))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y, kept: xd.reduce(x, y, mask=kept),
        lambda x, y, kept: xd.knn(x, y, k=5, mask=kept, pad=True).values,
        lambda x, y, kept: xd.paired(x, y, pairs=([0, 1], [1, -1])),
    ],
    ids=["reduce", "knn", "paired"],
)
def test_a_row_that_is_left_out_puts_no_nan_into_a_gradient(call):
    kept = np.arange(5) > 0
    slopes = jax.jit(jax.grad(lambda x, y: jnp.nansum(call(x, y, kept))))
    np.testing.assert_array_equal(slopes(X, np.where(kept[:, None], Y, np.nan)), slopes(X, Y))


@pytest.mark.parametrize("by", [None, [0, 0]])
def test_the_first_of_equal_extremes_gets_the_gradient(by):
    y = jnp.array([[1.0], [-1.0]])
    assert jax.grad(lambda x: xd.reduce(x, y, op="min", by=by).sum())(jnp.zeros((1, 1))) == -1


def test_a_kernel_of_jax_functions_may_use_a_traced_number():
    def total(exp, width):
        return xd.reduce(
            jnp.asarray(X), jnp.asarray(Y), kernel=lambda xp, d: (exp or xp.exp)(-d / width)
        ).sum()

    np.testing.assert_allclose(jax.grad(total, 1)(jnp.exp, 2.0), jax.grad(total, 1)(None, 2.0), rtol=1e-5)


def test_a_result_from_a_transform_raises_for_what_it_has_lost():
    for ids, lost in (
        ([50, 40, 30, 20, 10], lambda found: found.edges()),
        (list("abcde"), lambda found: found.ids),
    ):
        index = xd.Index(jnp.asarray(Y), ids=ids)
        found = jax.jit(lambda x: index.knn(x, k=2))(X)  # noqa: B023
        np.testing.assert_array_equal(found.indices, index.knn(X, k=2).indices)
        with pytest.raises(ValueError, match=r"keeps only its values|rebuilt from its arrays"):
            lost(found)
