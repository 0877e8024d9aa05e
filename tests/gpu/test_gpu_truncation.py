"""Tensor cores truncate as they add. The interpreter is made to do so as each generation of GPU does."""

import numpy as np
import pytest
from support.cases import Case
from support.gpu import TENSOR_CORES, on_gpu_engine, round_as, truncating_product

import xpdist as xd
from xpdist._engines import choice

pytestmark = on_gpu_engine


@pytest.fixture(params=TENSOR_CORES)
def kernels(request, backend, monkeypatch, force, kernels):
    if backend.name == "triton-interpreter":
        round_as(monkeypatch, request.param)
    force("tensor cores")
    return kernels


def spiked(rng, n, d):
    """Two large features at any angle, then many of one sign whose products truncation just drops."""
    angles = rng.uniform(0, np.pi / 2, n) * (np.arange(n) % 3 > 0)
    small = 0.99 * 2.0 ** rng.choice([-12.5, -12, -11.5], (n, 1))
    return np.c_[np.cos(angles), np.sin(angles), np.repeat(small, d - 2, 1)] * 1.001


def decaying(rng, n, d):
    """Variances fall as they do after PCA."""
    return (1 + np.geomspace(0.1, 2, n)[:, None] * rng.normal(size=(n, d))) / np.arange(1, d + 1)


def mirrored(kind, d):
    """Each row of y is there with both signs, so that centring does not shrink them."""
    rng = np.random.default_rng(0)
    x, y = kind(rng, 16, d), kind(rng, 16, d)
    return x.astype("float32"), np.r_[y, -y].astype("float32")


def without_fallback(monkeypatch):
    """Leaves NaN for each flagged pair, so that no recomputed tile hides the estimates around it."""
    from xpdist._engines.gpu import matrices

    def blank(launcher, block, flags):
        m, bits = block.y.shape[1], flags.bits
        columns = launcher.job.xp.arange(m, device=bits.device)
        block.output.data[bits[..., columns // 32] >> columns % 32 & 1 == 1] = np.nan

    monkeypatch.setattr(matrices, "simt", blank)


@pytest.mark.parametrize("generation", TENSOR_CORES)
def test_the_model_drops_products_below_its_last_bit(backend, generation):
    _, width, bits = TENSOR_CORES[generation]
    a, one = np.full((1, width), 2.0**-12, "float16"), np.ones((1, 1), "float32")
    b = np.full((width, 1), 2.0 ** (12 - bits), "float16")
    assert truncating_product(a, b, one, width, bits) == 1 + 2.0**-21
    assert truncating_product(a, b * np.float16(0.99), one, width, bits) == 1


# The longest rows that one running sum may take on any generation, and some that need promotion.
LENGTHS = {
    "dot": [32, 128, 256, 768],
    "cosine": [64, 128, 1280],
    "tanimoto": [64, 128, 768],
    "sqeuclidean": [64, 128, 384, 768],
    "euclidean": [128, 256, 768, 1536],
}


@pytest.mark.parametrize(("name", "d"), [(name, d) for name in LENGTHS for d in LENGTHS[name]])
def test_estimates_are_within_the_table_or_flagged(backend, monkeypatch, kernels, name, d):
    without_fallback(monkeypatch)
    x, y = (np.concatenate(sides) for sides in zip(mirrored(spiked, d), mirrored(decaying, d), strict=True))
    case, found = Case(name, {}), backend.numpy(xd.cdist(backend.asarray(x), backend.asarray(y), name))
    assert "tensor_core_matrix" in kernels
    flagged = np.isnan(found)
    assert flagged.mean() < 0.3
    case.check_matrix(np.where(flagged, case.matrix(x, y), found).astype("float32"), x, y)


@pytest.mark.parametrize(("name", "d"), [("cosine", 128), ("tanimoto", 128), ("cosine", 256)])
def test_rows_far_from_the_centre_are_recomputed(backend, kernels, name, d):
    x, y = mirrored(spiked, d)
    y[1:15] = y[-1]
    Case(name, {}).check_matrix(backend.numpy(xd.cdist(backend.asarray(x), backend.asarray(y), name)), x, y)


@pytest.mark.parametrize("kernels", ["ampere"], indirect=True)
def test_a_search_keeps_a_row_whose_product_is_all_rounded_down(backend, kernels):
    # Narrowing to float16 loses almost half a unit of the first feature, and truncation loses all the others.
    query = np.full((1, 12_800), 0.995 * 2.0**-12, "float32")
    query[0, 0] = 1 + 0.99 * 2.0**-11
    corpus = np.zeros((32, query.size), "float32")
    corpus[0], best = query, query[0].astype(float) @ query[0]
    corpus[1, 0] = (best - 3e-5) / query[0, 0]
    found = xd.knn(backend.asarray(query), backend.asarray(corpus), k=1, metric="dot")
    assert "tensor_core_keys" in kernels
    assert backend.numpy(found.indices) == 0


def test_gradients_of_one_large_term_and_many_small_ones(backend, monkeypatch, kernels):
    if backend.library != "torch":
        pytest.skip("only torch has gradients")
    # With no processors to fill, one program sums all rows, as it does when there are many on both sides.
    monkeypatch.setattr(choice.fused_engine(backend.xp, backend.device).gpu, "processors", 0)
    x, y = backend.asarray(np.ones((2, 16), "float32")), backend.asarray(np.ones((2048, 16), "float32"))
    seed = np.repeat(0.99 * 2.0 ** np.array([[-24], [-23]]), 2048, 1).astype("float32")
    seed[:, 0] = 1
    xd.similarity(x.requires_grad_(), y, "dot").backward(backend.asarray(seed))
    assert "split_for_gradients" in kernels
    np.testing.assert_allclose(backend.numpy(x.grad)[:, 0], seed.sum(1, dtype="float64"), rtol=1e-4)
