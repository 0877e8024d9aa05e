"""The gradients of `reduce`, in eager mode, under torch.func and compiled, against those of plain torch."""

import numpy as np
import pytest
from support.gradients import (
    assert_close,
    check,
    gaussian,
    gradients,
    on_fused_torch,
    on_torch,
    plain_matrix,
    torch,
)
from support.reductions import OPS

import xpdist as xd

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
]
not_interpreted = pytest.mark.skip_backends("triton-interpreter", reason="it feeds the same kernels")

BY = np.array([2, 0, 0, 1, 2, 2, 0, 1, 1, 0, 2])
MASK = (np.arange(6)[:, None] + np.arange(11)) % 5 > 0
FORMS = [*((op, form) for op in OPS for form in ("plain", "by")), ("sum", "values"), ("softmax", "values")]


def plain(scores, op, allowed, values=None, by=None):
    if by is not None:
        return torch.stack([plain(scores, op, allowed & (by == label)) for label in range(max(by) + 1)], -1)
    allowed = torch.as_tensor(allowed, device=scores.device)
    if op in ("sum", "mean"):
        scores = scores.where(allowed, 0)
        total = scores.sum(-1) if values is None else scores @ values
        return total if op == "sum" else total / allowed.sum(-1)
    scores = scores.where(allowed, torch.inf if op == "min" else -torch.inf)
    if op == "softmax":
        return scores.softmax(-1) @ values
    return getattr(scores, op if op == "logsumexp" else f"a{op}")(-1)


def both(op, form, allowed=MASK, metric="euclidean", function=lambda xp, d, t: xp.log1p(d) * t, **options):
    """Our call and plain torch's, as functions of all that can have a gradient."""

    def extra(values):
        return {"by": BY} if form == "by" else {"values": values} if form == "values" else {}

    def ours(x, y, w, bias, values, t):
        given = {"op": op, "kernel": lambda xp, d: function(xp, d, t), "bias": bias, "mask": MASK, "w": w**2}
        return xd.reduce(x, y, metric, **given, **extra(values), **options)

    def theirs(x, y, w, bias, values, t):
        scores = function(torch, plain_matrix(metric)(x, y, w**2), t) + bias[..., None, :]
        return plain(scores, op, allowed, **extra(values))

    return ours, theirs


def inputs(backend, dtype="float64", lead=()):
    return gaussian(backend, dtype, (*lead, 6, 3), (11, 3), 3, (*lead, 11), (11, 2), ())


@on_torch
@not_interpreted
@pytest.mark.parametrize(("op", "form"), FORMS)
def test_gradients_reach_every_input(backend, op, form):
    check(*both(op, form), *inputs(backend))
    check(*both(op, form, max_memory=6000), *inputs(backend, lead=(2,)))


@on_torch
@not_interpreted
@pytest.mark.parametrize(("op", "form"), [("max", "by"), ("softmax", "values")])
def test_groups(backend, op, form):
    groups = np.arange(6) % 2, np.arange(11) // 2 % 2
    ours, theirs = both(op, form, allowed=MASK & (groups[0][:, None] == groups[1]), groups=groups)
    check(lambda *given: ours(*given).nan_to_num(0, 0, 0), theirs, *inputs(backend))


@on_fused_torch
@not_interpreted
@pytest.mark.parametrize("metric", ["dot", "tanimoto", "chebyshev"])
def test_measures_whose_kernels_read_other_things_than_the_values(backend, metric):
    check(*both("mean", "plain", metric=metric, function=lambda xp, d, t: d * d * t), *inputs(backend))


@on_fused_torch
def test_a_contrastive_loss_among_the_rows_themselves(backend):
    def ours(x):
        return xd.reduce(x, op="logsumexp", similarity=True, kernel=lambda xp, s: s / 0.07)

    def theirs(x):
        return plain((1 - plain_matrix("cosine")(x, x)) / 0.07, "logsumexp", ~np.eye(9, dtype=bool))

    check(ours, theirs, *gaussian(backend, "float32", (9, 5)))


@on_torch
@not_interpreted
def test_a_kernel_that_cannot_be_traced(backend):
    functions = both("softmax", "values", function=lambda xp, d, t: (d * t).atan(), max_memory=20000)
    check(*functions, *inputs(backend))


@on_torch
@not_interpreted
def test_gradients_reach_a_bias_beside_rows_that_have_none(backend):
    x, y, w, bias, values, t = inputs(backend)
    fixed = [each.detach() for each in (x, y, w)]
    ours, theirs = both("softmax", "values")
    check(lambda *rest: ours(*fixed, *rest), lambda *rest: theirs(*fixed, *rest), bias, values, t)
    with pytest.raises(TypeError, match="bias requires a gradient"):
        xd.reduce(np.ones((2, 3)), np.ones((11, 3)), bias=bias)


@on_torch
@not_interpreted
@pytest.mark.parametrize("op", [*OPS, "softmax"])
def test_a_barred_pair_gives_no_gradient_and_no_nan(backend, op):
    x, y, _, bias, values, t = inputs(backend)
    mask = torch.ones((6, 11), dtype=torch.bool, device=x.device)
    mask[0], mask[:, 0] = False, False

    def run(x, y, bias, values, t, mask=None):
        extra = {"values": values} if op == "softmax" else {}
        return xd.reduce(x, y, op=op, kernel=lambda xp, d: t * xp.log(d), bias=bias, mask=mask, **extra)

    def spoilt(*given):
        first = [torch.cat([each[:1] * 0 + torch.nan, each[1:]]) for each in given[:4]]
        return run(*first, given[4], mask)[1:]

    check(spoilt, lambda *given: run(*(each[1:] for each in given[:4]), given[4]), x, y, bias, values, t)


@on_torch
@not_interpreted
def test_a_sharp_softmax_has_the_gradient_of_a_minimum(backend):
    def ours(x, y):
        return xd.reduce(x, y, op="logsumexp", kernel=lambda xp, d: -d / 3e-10) * -3e-10

    check(ours, lambda x, y: torch.cdist(x, y).amin(-1), *gaussian(backend, "float32", (6, 3), (11, 3)))


@on_fused_torch
@not_interpreted
def test_nothing_of_the_size_of_the_matrix_is_saved(backend):
    sizes, (x,) = [], gaussian(backend, "float32", (300, 2))
    with torch.autograd.graph.saved_tensors_hooks(lambda a: sizes.append(a.numel()) or a, lambda a: a):
        xd.reduce(x, op="logsumexp", kernel=lambda xp, d: -d).sum().backward()
    assert 0 < sum(sizes) < 20 * 300


@on_fused_torch
@not_interpreted
def test_higher_derivatives_are_refused(backend):
    (x,) = gaussian(backend, "float64", (4, 2))
    (slope,) = torch.autograd.grad(xd.reduce(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        slope.square().sum().backward()
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.func.jvp(xd.reduce, (x,), (x,))


@on_torch
@not_interpreted
@pytest.mark.parametrize(("op", "form"), [("softmax", "values"), ("min", "by")])
@pytest.mark.parametrize("mapped", [(0,), (1, 4), (3,), (2, 5)])
def test_vmap_and_grad(backend, op, form, mapped):
    given = [torch.stack([a, a + 0.5]) if place in mapped else a for place, a in enumerate(inputs(backend))]
    axes, (ours, theirs) = tuple(0 if place in mapped else None for place in range(6)), both(op, form)
    check(torch.vmap(ours, axes), torch.vmap(theirs, axes), *given)
    each = [torch.vmap(torch.func.grad(lambda *a, f=f: f(*a).sum(), (0, 3, 5)), axes) for f in (ours, theirs)]
    assert_close(*(function(*given) for function in each))


@on_fused_torch
@not_interpreted
def test_autocast_narrows_nothing(backend):
    given, ours = inputs(backend, "float32"), both("softmax", "values")[0]
    with torch.autocast(given[0].device.type, torch.bfloat16):
        found = ours(*given), *gradients(ours, *given)
    assert all(map(torch.equal, found, (ours(*given), *gradients(ours, *given))))


@on_fused_torch
@not_interpreted
def test_compiled_in_one_graph(backend):
    def step(x, y, t, width):
        def kernel(xp, d):
            left = xp.clip(t * d, max=5) + (t - d) * (t + d) + t.exp() ** d / width + t / (1 + d)
            right = -d / t + (d - t) * (d + t) * t + d**t
            return left / 9 + right / 7 + xp.astype((d > 2 + t) & (2 + t < 3 * d) & (t < 9), d.dtype)

        near = xd.reduce(x, y, op="softmax", kernel=kernel, bias=y[:, 0], values=y)
        return near.sum(1) + xd.reduce(x, op="min", by=torch.arange(len(x), device=x.device) % 2).sum(1)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, width in ((5, 0.3), (8, 0.6)):
        given = gaussian(backend, "float64", (n, 3), (11, 3), ())
        assert torch.equal(compiled(*given, width), step(*given, width))
        assert_close(*(gradients(lambda *a, f=f, w=width: f(*a, w), *given) for f in (compiled, step)))


@on_fused_torch
@not_interpreted
@pytest.mark.parametrize("kernel", [lambda xp, d: d.atan(), lambda xp, d: torch.exp(-d)])
def test_a_compiled_call_leaves_the_graph_for_a_kernel_in_torch(backend, kernel):
    torch.compiler.reset()
    (x,) = gaussian(backend, "float64", (5, 3))
    found = torch.compile(lambda x: xd.reduce(x, kernel=kernel) + 1, backend="aot_eager")(x)
    assert torch.equal(found, xd.reduce(x, kernel=kernel) + 1)


@on_torch
@not_interpreted
@pytest.mark.parametrize(("op", "form"), [("min", "plain"), ("logsumexp", "plain"), ("softmax", "values")])
def test_many_small_groups_of_unequal_sizes(backend, op, form):
    groups = np.random.default_rng(0).permutation(np.arange(40).repeat(2 + np.arange(40) % 5))
    allowed = (groups[:, None] == groups) & ~np.eye(len(groups), dtype=bool)

    def ours(x, bias, values, t):
        given = {"groups": groups, "bias": bias, "values": values if form == "values" else None}
        return xd.reduce(x, metric="sqeuclidean", op=op, kernel=lambda xp, d: d * t, **given)

    def theirs(x, bias, values, t):
        return plain((x[:, None] - x).square().sum(-1) * t + bias, op, allowed, values)

    check(ours, theirs, *gaussian(backend, "float64", (len(groups), 3), len(groups), (len(groups), 2), ()))


@pytest.mark.parametrize(
    "total",
    [
        lambda x, y, erf: xd.reduce(x, y, kernel=lambda xp, d: erf(d)),
        lambda x, y, erf: xd.cdist(x, y, xd.custom(lambda xp, a, b: erf(a - b))),
    ],
    ids=["kernel", "custom"],
)
def test_a_function_that_changes_out_of_sight_before_backward_raises(total):
    x, widths = torch.zeros(1, 1, requires_grad=True), [1.0]
    loss = total(x, torch.ones(1, 1), lambda d: torch.erf(d / widths[0])).sum()
    widths[0] = 5.0
    with pytest.raises(RuntimeError, match="gives other values now"):
        loss.backward()


def test_an_untraced_function_keeps_the_variables_of_its_turn_in_a_loop():
    x, y = torch.zeros(1, 1, requires_grad=True), torch.ones(1, 1)
    widths = [torch.tensor(width, requires_grad=True) for width in (1.0, 5.0)]
    expected = sum(torch.erf((y - x) / t).sum() for t in widths)
    for loss in (
        sum(xd.reduce(x, y, kernel=lambda xp, d: torch.erf(d / t)).sum() for t in widths),  # noqa: B023
        sum(xd.cdist(x, y, xd.custom(lambda xp, a, b: torch.erf((b - a) / t))).sum() for t in widths),  # noqa: B023
    ):
        found = torch.autograd.grad(loss, [x, *widths])
        torch.testing.assert_close(found, torch.autograd.grad(expected, [x, *widths], retain_graph=True))


def test_an_untraced_kernel_over_no_rows_has_a_gradient_of_zero():
    x = torch.ones(2, 3, requires_grad=True)
    xd.reduce(x, torch.ones(0, 3), kernel=lambda xp, d: torch.erf(d)).sum().backward()
    assert not x.grad.any()


def test_numpy_arguments_may_be_reused_before_backward():
    x, y = torch.zeros(1, 1, requires_grad=True), torch.tensor([[1.0], [-1.0], [-2.0]])
    mask, bias = np.array([True, True, False]), np.float32([0, 5, 0])
    least = xd.reduce(x, y, op="min", mask=mask, bias=bias)
    mask[:], bias[:] = [False, True, True], [5, 0, 0]
    least.backward()
    assert x.grad == -1
