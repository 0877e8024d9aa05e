"""First derivatives through every call, against independent formulas."""

import numpy as np
import pytest
from support.backends import BACKENDS
from support.cases import every_case
from support.gradients import (
    PLAIN,
    assert_close,
    check,
    check_matrix,
    gaussian,
    gradients,
    leaves,
    on_fused_torch,
    on_torch,
    plain_matrix,
    seed_for,
    torch,
)
from support.processors import use_processor

import xpdist as xd

# One of each kind of backward kernel: a plain fold, saved values, prepared rows, totals, and pair by pair.
KINDS = ["manhattan", "euclidean", "cosine", "tanimoto", "chebyshev"]


@on_torch
@every_case
def test_every_measure_has_the_slope_of_its_reference(backend, case):
    x, y = case.draw("float64", (5, 9), (6, 9))
    given = {"x": x, "y": y} | {k: v for k, v in case.params(x).items() if k in ("w", "V")}
    rng, fixed = np.random.default_rng(1), case.params(x)
    tensors = dict(zip(given, leaves(backend, *given.values()), strict=True))
    values = xd.cdist(metric=case.name, **(fixed | tensors))
    if not values.requires_grad:
        assert case.reference.draw.__name__ == "sparse_counts"
        return
    seed = seed_for(values)
    found = torch.autograd.grad(values, list(tensors.values()), seed, materialize_grads=True)

    def loss(name, step):
        moved = fixed | given | {name: given[name] + step}
        a, b = moved.pop("x")[:, None], moved.pop("y")[None]
        with np.errstate(all="ignore"):
            return np.sum(case.reference.distance(a, b, **moved) * backend.numpy(seed))

    for (name, array), gradient in zip(given.items(), found, strict=True):
        assert torch.isfinite(gradient).all()
        # Zeros lie on the edge of some domains, and counts have no slope at all.
        direction = rng.normal(size=array.shape) * (np.nan_to_num(array) != 0)
        direction *= name == "w" or case.reference.draw.__name__ != "sparse_counts"
        slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
        assert np.sum(backend.numpy(gradient) * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)


@on_torch
@pytest.mark.parametrize("metric", [*KINDS, "dot"])
@pytest.mark.parametrize("shape", [(1, 1, 2), (67, 101, 3), (50, 33, 70)], ids=str)
def test_matrices(backend, metric, shape):
    n, m, d = shape
    check_matrix(metric, *gaussian(backend, "float32", (n, d), (m, d)))


@on_fused_torch
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_matrices_of_several_tiles(backend, metric):
    check_matrix(metric, *gaussian(backend, "float32", (230, 40), (600, 40)))


@on_torch
@pytest.mark.parametrize("metric", ["manhattan", "euclidean", "cosine", "tanimoto", "dot"])
def test_weights_of_which_one_is_zero(backend, metric):
    (w,) = leaves(backend, np.arange(9) / 4)
    check_matrix(metric, *gaussian(backend, "float64", (7, 9), (12, 9)), w)


@on_torch
@pytest.mark.parametrize(
    "shapes", [((3, 5, 9), (3, 6, 9)), ((5, 9), (3, 6, 9)), ((2, 1, 5, 9), (3, 6, 9))], ids=str
)
@pytest.mark.parametrize("metric", ["euclidean", "tanimoto"])
def test_batches_broadcast(backend, metric, shapes):
    check_matrix(metric, *gaussian(backend, "float64", *shapes))


@on_torch
@pytest.mark.parametrize("metric", ["euclidean", "tanimoto"])
def test_little_memory_changes_nothing(backend, metric):
    # Blocks of a few rows. The GPU engine reckons with more scratch for each.
    (w,), options = (
        leaves(backend, np.arange(9) / 4),
        {"max_memory": 400_000 if backend.engine == "gpu" else 60_000},
    )
    x, y = gaussian(backend, "float64", (2, 19, 9), (1, 14, 9))
    check_matrix(metric, x, y, w, options=options)
    upper = tuple(torch.triu_indices(19, 19, 1))
    check(
        lambda x, w: xd.pdist(x, metric, w=w, **options),
        lambda x, w: plain_matrix(metric)(x, x, w)[:, upper[0], upper[1]],
        *(x, w),
    )
    check(
        lambda x, w: xd.paired(x, x[:, :1], metric, w=w, max_memory=2000),
        lambda x, w: PLAIN[metric](x, x[:, :1], w),
        *(x, w),
    )


@on_torch
@pytest.mark.parametrize("metric", KINDS)
def test_the_other_calls(backend, metric):
    x, y = gaussian(backend, "float32", (20, 33), (20, 33))
    plain, upper = plain_matrix(metric), tuple(torch.triu_indices(20, 20, 1))
    check(lambda x: xd.cdist(x, metric=metric), lambda x: plain(x, x), x)
    check(lambda x: xd.pdist(x, metric), lambda x: plain(x, x)[upper], x)
    check(lambda x, y: xd.paired(x, y, metric), lambda x, y: plain(x, y).diagonal(), x, y)
    check(lambda x, y: xd.paired(x, y[0], metric), lambda x, y: plain(x, y)[:, 0], x, y)
    check(lambda x, y: xd.knn(x, y, k=3, metric=metric)[0], lambda x, y: plain(x, y).sort()[0][:, :3], x, y)
    check(lambda x: xd.knn(x, k=3, metric=metric)[0], lambda x: plain(x, x).sort()[0][:, 1:4], x)
    radius = plain(x, y).flatten().sort()[0][60:62].mean().item()

    def inside(x, y):
        ordered = plain(x, y).sort()[0]
        return ordered[ordered <= radius]

    check(lambda x, y: xd.within(x, y, radius=radius, metric=metric)[0], inside, x, y)


@on_torch
def test_similarities(backend):
    x, y = gaussian(backend, "float32", (8, 33), (20, 33))
    plain = plain_matrix("cosine")
    check(xd.similarity, lambda x, y: 1 - plain(x, y), x, y)
    check(
        lambda x, y: xd.knn(x, y, k=3, similarity=True)[0],
        lambda x, y: 1 - plain(x, y).sort()[0][:, :3],
        x,
        y,
    )


@on_torch
@pytest.mark.parametrize(
    "reduce",
    [torch.sum, lambda d: d.sum(0).square(), lambda d: d.sum(1).square(), lambda d: d.T.square().flatten()],
    ids=["no strides", "one row", "one column", "transposed"],
)
def test_seeds_with_any_strides(backend, reduce):
    plain = plain_matrix("euclidean")
    x, y = gaussian(backend, "float32", (40, 33), (50, 33))
    check(lambda x, y: reduce(xd.cdist(x, y)), lambda x, y: reduce(plain(x, y)), x, y)


@on_torch
def test_one_side_alone_and_strided_rows(backend):
    x, y = gaussian(backend, "float32", (33, 9), (12, 33))
    plain, fixed = plain_matrix("cosine"), y.detach()
    check(lambda x: xd.cdist(x.T, fixed, "cosine"), lambda x: plain(x.T, fixed.double()), x)
    check(lambda x: xd.cdist(fixed, x.T, "cosine"), lambda x: plain(fixed.double(), x.T), x)


@on_torch
@pytest.mark.parametrize("metric", KINDS)
def test_values_are_those_without_gradients_and_gradients_repeat(backend, metric):
    x, y = gaussian(backend, "float32", (70, 33), (9, 33))
    assert torch.equal(xd.cdist(x, y, metric), xd.cdist(x.detach(), y.detach(), metric))
    for call in (xd.cdist, lambda x, y, metric: xd.knn(x, y, k=4, metric=metric)[0]):
        first, second = (gradients(lambda x, y, call=call: call(x, y, metric), x, y) for _ in range(2))
        assert all(map(torch.equal, first, second))


@on_torch
def test_gower_has_gradients_in_its_numeric_columns(backend):
    nan = float("nan")
    x, y = leaves(backend, [[0, 1, 2], [nan, 2, 3]], [[4, 1, 0], [1, 3, nan]], dtype="float64")
    gower = xd.Gower(nominal=[1], ranges={0: (0, 4), 2: (0, 8)})
    found = torch.autograd.grad(xd.cdist(x, y, gower).sum(), (x, y))
    truth = [[-1 / 12 - 1 / 8, 0, 1 / 24], [0, 0, 1 / 16]], [[1 / 12, 0, -1 / 24 - 1 / 16], [1 / 8, 0, 0]]
    assert_close(found, leaves(backend, *truth))


@on_torch
@pytest.mark.parametrize("traces", [True, False])
def test_custom_measures_reach_the_tensors_that_they_use(backend, traces):
    x, y, scale = gaussian(backend, "float64", (6, 9), (7, 9), (9,))

    def ours(x, y, scale, call=xd.cdist):
        def term(xp, a, b):
            gap = (a - b) * scale
            return xp.tanh(gap) * xp.sin(a) + xp.maximum(a, b), xp.log1p(gap**2 if traces else gap.square())

        return call(x, y, metric=xd.custom(term, lambda xp, t: xp.exp(t[0] / 9) + xp.sqrt(t[1])))

    def plain(x, y, scale):
        a, b = x[:, None], y[None]
        gap = (a - b) * scale
        return ((gap.tanh() * a.sin() + a.maximum(b)).sum(-1) / 9).exp() + gap.square().log1p().sum(-1).sqrt()

    check(ours, plain, x, y, scale)
    fixed = x.detach(), y.detach()
    check(lambda s: ours(*fixed, s), lambda s: plain(*fixed, s), scale)
    check(
        lambda s: ours(*fixed, s, lambda *rows, metric: xd.knn(*rows, k=2, metric=metric)[0]),
        lambda s: plain(*fixed, s).sort()[0][:, :2],
        scale,
    )


@on_torch
def test_a_custom_measure_with_a_learned_exponent(backend):
    x, y, (power,) = *gaussian(backend, "float64", (6, 9), (7, 9)), leaves(backend, 1.3)
    check(
        lambda x, y, p: xd.cdist(x, y, xd.custom(lambda xp, a, b: xp.abs(a - b) ** p)),
        lambda x, y, p: ((x[:, None] - y).abs() ** p).sum(-1),
        *(x, y, power),
    )


@on_torch
@pytest.mark.parametrize("copy", [True, False])
def test_an_index_gives_gradients_for_each_search(backend, copy):
    x, y, more = gaussian(backend, "float32", (5, 33), (30, 33), (4, 33))
    index = xd.Index(y, copy=copy)
    index.add(more)
    wide = [each.detach().double().requires_grad_() for each in (x, y, more)]
    truth = gradients(lambda x, *y: plain_matrix("euclidean")(x, torch.cat(y)).sort()[0][:, :9], *wide)
    for _ in range(2):
        assert_close(gradients(lambda x, *_: index.knn(x, k=9).values, x, y, more), truth)


@pytest.mark.parametrize("processor", ["baseline", "avx2"])
@pytest.mark.parametrize("metric", ["manhattan", "tanimoto"])
def test_other_processors(monkeypatch, processor, metric):
    use_processor(monkeypatch, processor)
    check_matrix(metric, *gaussian(BACKENDS["torch"], "float32", (53, 37), (201, 37)))
