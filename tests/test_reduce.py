"""`reduce` against the same reduction of a whole matrix in NumPy."""

import tracemalloc

import numpy as np
import pytest
from support.cases import Case, main_cases
from support.reductions import OPS, assert_reduced, reduced

import xpdist as xd

RNG = np.random.default_rng(0)
X, Y, BIAS, VALUES = (RNG.normal(size=shape) for shape in ((7, 3), (23, 3), 23, (23, 2)))
D = np.linalg.norm(X[:, None] - Y, axis=-1)
# Label 3 has no rows.
BY = RNG.choice([0, 1, 2, 4], 23)
MASK = RNG.random((7, 23)) < 0.6
MASK[2] = False
SMALL = {"max_memory": 4000}
EVERY_FORM = [
    *((op, {}) for op in OPS),
    *((op, {"by": BY}) for op in OPS),
    *((op, {"values": VALUES}) for op in ("sum", "softmax")),
]
every_form = pytest.mark.parametrize(
    ("op", "form"), EVERY_FORM, ids=["-".join([op, *form]) for op, form in EVERY_FORM]
)
not_interpreted = pytest.mark.skip_backends("triton-interpreter", reason="tests/gpu has the GPU's reducer")


def decay(xp, d):
    return -1.7 * d


def run(backend, *rows, **arguments):
    arguments = {k: backend.asarray(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    return backend.numpy(xd.reduce(*map(backend.asarray, rows), **arguments))


@not_interpreted
@every_form
def test_each_op_in_one_block_and_in_many(backend, op, form):
    # Integers have to be converted, so the driver cuts them into blocks.
    x, y = (np.round(4 * rows).astype(np.int64) for rows in (X, Y))
    truth = reduced(decay(np, xd.cdist(x, y)) + BIAS, op, MASK, **form)
    given = {"op": op, "kernel": decay, "bias": BIAS, "mask": MASK, "dtype": "float64", **form}
    for options in ({}, SMALL):
        assert_reduced(run(backend, x, y, **given, **options), truth)


@not_interpreted
@main_cases
def test_each_kind_of_measure_among_the_rows_themselves(backend, case):
    (x,) = case.draw("float32", (19, 9))
    found = run(backend, x, metric=case.name)
    assert found.dtype == np.float32 or x.dtype == bool
    assert_reduced(found, reduced(case.matrix(x, x), "sum", ~np.eye(19, dtype=bool)))


def test_a_row_is_left_out_of_its_own_result_unless_it_is_passed_twice(backend):
    x = backend.asarray([[0.0], [1.0], [5.0]])
    assert backend.numpy(xd.reduce(x, op="min")).tolist() == [1, 1, 4]
    assert backend.numpy(xd.reduce(x, x, op="min")).tolist() == [0, 0, 0]


@not_interpreted
@pytest.mark.parametrize("options", [{}, SMALL])
def test_leading_axes_broadcast(backend, options):
    x, y, bias, values = (RNG.normal(size=s) for s in ((2, 1, 4, 3), (3, 5, 3), (2, 1, 5), (3, 5, 2)))
    labels = RNG.integers(3, size=(2, 1, 4)), RNG.integers(3, size=5)
    scores = decay(np, Case("euclidean", {}).matrix(x, y)) + bias[..., None, :]
    given = {"kernel": decay, "bias": bias, "values": values, "exclude": tuple(map(backend.asarray, labels))}
    found = run(backend, x, y, op="softmax", **given, **options)
    assert_reduced(found, reduced(scores, "softmax", labels[0][..., None] != labels[1], values))


@not_interpreted
@pytest.mark.parametrize(("op", "form"), [("logsumexp", {"by": BY}), ("softmax", {"values": VALUES})])
@pytest.mark.parametrize("lead", [(), (2,)])
@pytest.mark.parametrize("order", [np.asarray, np.sort])
def test_groups_in_any_order(backend, op, form, lead, order):
    rng, y = np.random.default_rng(1), np.broadcast_to(Y, (*lead, *Y.shape))
    asked, held = order(rng.integers(1, 5, (*lead, 7))), order(rng.integers(4, size=(*lead, 23)))
    given, matrix = {"op": op, "kernel": decay, "bias": BIAS, **form}, Case("euclidean", {}).matrix
    found = run(backend, X, y, groups=tuple(map(backend.asarray, (asked, held))), mask=MASK, **given)
    allowed = MASK & (asked[..., None] == held[..., None, :])
    assert_reduced(found, reduced(decay(np, matrix(X, y)) + BIAS, op, allowed, **form))
    allowed = ~np.eye(23, dtype=bool) & (held[..., None] == held[..., None, :])
    truth = reduced(decay(np, matrix(y, y)) + BIAS, op, allowed, **form)
    assert_reduced(run(backend, y, groups=held, **given, **SMALL), truth)


def test_a_mask_that_keeps_few_rows():
    x, y, bias = RNG.normal(size=(9, 64)), RNG.normal(size=(2000, 64)), RNG.normal(size=2000)
    given = {"by": np.arange(2000) % 3, "op": "mean"}
    truth = reduced(xd.cdist(x, y) + bias, allowed=bias > 2, **given)
    assert_reduced(xd.reduce(x, y, bias=bias, mask=bias > 2, **given), truth)


@not_interpreted
@every_form
def test_nan_spreads_but_not_from_a_barred_pair(backend, op, form):
    y, bias, form = Y.copy(), BIAS.copy(), {name: array.copy() for name, array in form.items()}
    y[0, 0] = bias[1] = np.nan
    form.get("values", VALUES.copy())[2, 1] = np.nan
    truth = reduced(decay(np, np.linalg.norm(X[:, None] - y, axis=-1)) + bias, op, MASK, **form)
    assert 0 < np.isnan(truth).sum() < truth.size
    assert_reduced(run(backend, X, y, op=op, kernel=decay, bias=bias, mask=MASK, **form), truth)


@pytest.mark.parametrize("op", [*OPS, "softmax"])
def test_no_rows(backend, op):
    for n, m in ((3, 0), (0, 3)):
        form = {"values": VALUES[:m]} if op == "softmax" else {}
        assert_reduced(
            run(backend, X[:n], Y[:m], op=op, kernel=decay, **form), reduced(D[:n, :m], op, **form)
        )
    if op != "softmax":
        assert run(backend, X, Y[:0], op=op, kernel=decay, by=[]).shape == (7, 0)


@not_interpreted
def test_exponentials_do_not_overflow(backend):
    x, y, bias = X.astype("float32"), Y.astype("float32"), np.where(BY == 0, -np.inf, 0)
    for scale in (-1e6, 1e6):
        given = {"kernel": lambda xp, d, scale=scale: scale * d, "bias": bias}
        assert_reduced(run(backend, x, y, op="logsumexp", **given), reduced(scale * D + bias, "logsumexp"))
        found = run(backend, x, y, op="softmax", values=VALUES, **given)
        assert_reduced(found, reduced(scale * D + bias, "softmax", values=VALUES))
    assert (run(backend, x, y, op="logsumexp", kernel=decay, bias=-bias) == np.inf).all()


@not_interpreted
def test_a_million_terms_are_accurate_and_repeat_on_any_threads(backend):
    x, y = np.zeros((1, 1), "float32"), np.full((10**6, 1), 0.1, "float32")
    found = [run(backend, x, y, metric="manhattan", threads=threads, max_memory=2**22) for threads in (1, 3)]
    assert found[0] == found[1] == pytest.approx(10**6 * float(y[0, 0]), rel=1e-5)


@not_interpreted
def test_a_kernel_is_read_anew_for_each_call(backend):
    for width in (0.3, backend.asarray(0.7), backend.asarray([0.9])):
        found = run(backend, X, Y, kernel=lambda xp, d, width=width: xp.exp(-d / width) + (d - 3) ** 3)
        size = width if isinstance(width, float) else backend.numpy(width)
        assert_reduced(found, reduced(np.exp(-D / size) + (D - 3) ** 3, "sum"))
    power = backend.asarray(3.0)
    assert_reduced(run(backend, X, Y, kernel=lambda xp, d: (d - 3) ** power), reduced((D - 3) ** 3, "sum"))
    assert run(backend, X, Y, kernel=lambda xp, d: d < 2).tolist() == (D < 2).sum(1).tolist()
    assert run(backend, X, Y, kernel=lambda xp, d: 3).tolist() == [69] * 7


def untraceable(xp, d):
    return xp.reshape(xp.atan(d), d.shape)


def test_a_kernel_that_cannot_be_traced_runs_on_tiles(backend):
    found = run(backend, X, Y, op="max", kernel=untraceable, mask=MASK, by=BY)
    assert_reduced(found, reduced(np.arctan(D), "max", MASK, by=BY))


def test_frames_bits_and_sparse_rows():
    bits = RNG.random((30, 70)) < 0.3
    others = ~np.eye(30, dtype=bool)
    found = xd.reduce(xd.pack_bits(bits), op="mean", similarity=True)
    assert_reduced(found, reduced(xd.similarity(bits, metric="tanimoto"), "mean", others))
    rows = pytest.importorskip("scipy.sparse").csr_array(bits * RNG.random(bits.shape))
    for options in ({}, {"max_memory": 2**15}):
        found = xd.reduce(rows, metric="cosine", op="min", by=np.arange(30) % 4, **options)
        assert_reduced(found, reduced(xd.cdist(rows, metric="cosine"), "min", others, by=np.arange(30) % 4))
    table = pytest.importorskip("pandas").DataFrame(
        {"size": Y[:, 0], "kind": np.where(BY, "a", "b"), "bias": BIAS}
    )
    found = xd.reduce(table[:5], table, xd.Gower(), bias=table["bias"], **SMALL)
    assert_reduced(found, reduced(xd.cdist(table[:5], table, xd.Gower()) + BIAS, "sum"))


def test_a_measure_learns_as_in_cdist_and_float32_stays_float32():
    x, y = X.astype("float32"), Y.astype("float32")
    found = xd.reduce(x, y, "mahalanobis", op="logsumexp", kernel=decay, bias=BIAS)
    assert found.dtype == np.float32
    assert_reduced(found, reduced(decay(np, xd.cdist(x, y, "mahalanobis")) + BIAS, "logsumexp"))


@every_form
def test_dask_arrays_give_a_lazy_result(op, form):
    da, scale = pytest.importorskip("dask.array"), np.array(-1.7)
    x, y = da.from_array(X, ((4, 0, 3), 2)), da.from_array(Y, ((5, 0, *[2] * 9), 3))
    given = {"op": op, "kernel": lambda xp, d: scale * d, "bias": da.from_array(BIAS, 4), **form}
    between, among = xd.reduce(x, y, mask=MASK, **given), xd.reduce(y, groups=BY % 2, **given)
    scale += 1
    others = ~np.eye(23, dtype=bool) & (BY[:, None] % 2 == BY % 2)
    for lazy, matrix, allowed in ((between, D, MASK), (among, xd.cdist(Y), others)):
        truth = reduced(decay(np, matrix) + BIAS, op, allowed, **form)
        assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, truth.shape, truth.dtype)
        assert_reduced(lazy.compute(scheduler="synchronous"), truth)


@pytest.mark.parametrize(
    ("op", "form"), [("logsumexp", {"by": np.arange(23) // 4}), ("softmax", {"values": VALUES})]
)
def test_jax_can_jit_and_differentiate(op, form):
    jax, groups = pytest.importorskip("jax"), (np.arange(7) % 2, np.arange(23) % 2)

    def total(x, bias, scale):
        given = {"kernel": lambda xp, d: scale * xp.log(d), "bias": bias, "groups": groups, **form}
        return (xd.reduce(x, y + 0 * x[0], op=op, exclude=(np.arange(7), np.arange(23)), **given) ** 2).sum()

    # The first rows coincide, which makes their barred pair's score infinite.
    y, point, step = np.concatenate([X[:1], Y[1:]]), (X, BIAS, np.array(-1.3)), 1e-6
    with jax.enable_x64():
        value, slopes = jax.jit(jax.value_and_grad(total, (0, 1, 2)))(*point)
    assert float(value) == pytest.approx(total(*point), rel=1e-12)
    for place, slope in enumerate(slopes):
        way = np.random.default_rng(0).normal(size=slope.shape)
        ends = [total(*point[:place], point[place] + by * way, *point[place + 1 :]) for by in (step, -step)]
        assert (np.asarray(slope) * way).sum() == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=1e-5)


def test_explain_shows_the_plan():
    assert xd.explain(X, Y, op="softmax", kernel=decay, values=VALUES).plan.kernel
    assert "array operations" in xd.explain(X, Y, op="sum", kernel=untraceable).plan.method


@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_scratch_stays_within_max_memory(engine):
    x, by, limit = RNG.normal(size=(500, 2)), RNG.integers(120, size=500), 2**20
    for form in ({"op": "logsumexp", "by": by}, {"op": "softmax", "values": x}):
        xd.reduce(x, kernel=decay, engine=engine, max_memory=limit, **form)
        tracemalloc.start()
        found = xd.reduce(x, kernel=decay, engine=engine, max_memory=limit, **form)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= limit + found.nbytes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"op": "median"}, ValueError, "op must be one of .* not 'median'"),
        ({"op": "logsumexp"}, ValueError, "favour the farthest"),
        ({"op": "softmax", "kernel": decay}, ValueError, "needs values"),
        ({"op": "max", "values": VALUES}, ValueError, "values goes with"),
        ({"values": VALUES, "by": BY}, ValueError, "cannot be combined"),
        ({"values": BIAS}, ValueError, r"values must have shape.*values\[..., None\]"),
        ({"bias": BIAS[:7]}, ValueError, r"bias must have shape.*not \(7,\)"),
        ({"bias": D}, ValueError, "no leading axes"),
        ({"bias": ["a"] * 23}, TypeError, "bias must hold real numbers"),
        ({"by": BY[:7]}, ValueError, "one label for each of 23 rows"),
        ({"by": BY - 1}, ValueError, "from 0 up, not -1"),
        ({"by": BIAS}, TypeError, "by must be integers"),
        ({"by": BY * 10**14}, ValueError, "without gaps"),
        ({"kernel": np.exp}, TypeError, r"kernel must be a function kernel\(xp, d\)"),
        ({"kernel": lambda d: -d}, TypeError, r"kernel must be a function kernel\(xp, d\)"),
        ({"kernel": lambda xp, d: None}, TypeError, "must return an array"),
        ({"kernel": lambda xp, d: d * BIAS}, ValueError, r"shape \(23,\).*bias="),
        ({"kernel": lambda xp, d: d / xp.max(d)}, ValueError, "must be elementwise"),
        ({"kernel": lambda xp, d: d - d.mean(-1, keepdims=True)}, ValueError, "must be elementwise"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        xd.reduce(X, Y, **arguments)
