"""torch.compile, and tensors that have a shape and no values."""

import subprocess
import sys

import numpy as np
import pytest
from support.gradients import assert_close, gaussian, gradients, on_fused_torch, torch

import xpdist as xd

pytestmark = [
    # torch's compiler imports parts of torch that torch has deprecated.
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    # It means to hide this one, which it cannot once warnings are errors.
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
    pytest.mark.skip_backends("triton-interpreter", reason="the operator runs the same eager calls"),
]

GOWER = xd.Gower().fit(np.random.default_rng(0).normal(size=(9, 5)))
LORENTZIAN = xd.custom(lambda xp, a, b: xp.log1p(xp.abs(a - b)))


def labels(rows):
    return torch.arange(rows.shape[0], device=rows.device) % 3


CALLS = {
    "cdist": lambda x, y: xd.to_distance(xd.to_similarity(xd.cdist(x, y))),
    "weights": lambda x, y: xd.cdist(x, y, p=1.5, w=y[0].abs()) + xd.cdist(x, y, w=[1, 2, 0, 4, 5]),
    "similarity": lambda x, y: xd.similarity(x, dtype=torch.float64) * y.sum(),
    "pdist": lambda x, y: xd.squareform(xd.pdist(x, "manhattan")) * xd.squareform(xd.cdist(y)).sum(),
    "paired": lambda x, y: xd.paired(x[:, None], y, "tanimoto", similarity=True),
    "objects": lambda x, y: xd.cdist(x, y, GOWER) + xd.cdist(x, y, LORENTZIAN),
    "learning": lambda x, y: xd.cdist(x.half(), y.half(), "seuclidean") * xd.contingency(x.relu(), y).both,
    "knn": lambda x, y: xd.knn(x, y, k=2, exclude=(labels(x), labels(y))).values,
    "knn among": lambda x, y: xd.knn(x, k=3, similarity=True).values * y.sum(),
    "within": lambda x, y: xd.within(x, y, radius=2.5).values,
}


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **({"backend": "aot_eager", "fullgraph": True} | options))


def assert_same(ours, eager, *inputs):
    assert torch.equal(ours(*inputs), eager(*inputs))
    assert_close(gradients(ours, *inputs), gradients(eager, *inputs))


@on_fused_torch
@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_all_sizes(backend, name):
    function = compiled(CALLS[name], dynamic=True)
    assert_same(function, CALLS[name], *gaussian(backend, "float32", (6, 5), (9, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(function, CALLS[name], *gaussian(backend, "float32", (11, 5), (8, 5)))


@on_fused_torch
def test_an_index_and_its_weights(backend):
    x, y, more, w = gaussian(backend, "float32", (6, 5), (9, 5), (2, 5), (5,))
    w.detach().abs_()
    index, measure = xd.Index(y, w=w, copy=False), xd.measure("cosine", w=w)
    index.add(more)

    def search(x, *_, k=4):
        return index.knn(x, k=k).values + index.knn(k=k).values.sum() + xd.cdist(x, metric=measure).sum()

    function = compiled(search, dynamic=True)
    assert_same(function, search, x, y, more, w)
    assert torch.equal(function(x, k=3), search(x, k=3))


@on_fused_torch
def test_one_graph_follows_the_ids_groups_and_removals_of_an_index(backend):
    x, y = gaussian(backend, "float32", (4, 5), (30, 5))
    index = xd.Index(y, ids=range(100, 40, -2), groups=np.arange(30) % 3, copy=False)
    index.remove([100, 98])

    def search(x, _):
        near, inside = (
            index.knn(x, k=2, groups=labels(x)),
            index.within(x, radius=3, exclude=0, only=[50, 52, 54]),
        )
        return near, near.values + inside.values.sum() + near.ids

    function = compiled(search, dynamic=True)
    for stance, id in ("default", 96), ("default", 94), ("fail_on_recompile", 60):
        index.remove(id)
        with torch.compiler.set_stance(stance):
            assert_same(lambda *rows: function(*rows)[1], lambda *rows: search(*rows)[1], x, y)
            found, expected = function(x, y)[0], search(x, y)[0]
        assert torch.equal(found.edges(), expected.edges())
        assert found.corpus_size == len(index)
    mapped = torch.vmap(lambda query: index.knn(query[None], k=2, groups=False).ids[0])(x)
    assert torch.equal(mapped, index.knn(x, k=2, groups=False).ids)
    named = xd.Index(y[:2], ids=["a", "b"])
    assert compiled(lambda x: named.knn(x, k=1), fullgraph=False)(y[1:2]).ids.tolist() == [["b"]]


@on_fused_torch
def test_what_cannot_be_an_operator_leaves_the_graph_with_its_gradients(backend):
    x, y, scale = gaussian(backend, "float32", (6, 5), (9, 5), (5,))
    measure = xd.custom(lambda xp, a, b: xp.abs(a - b) * scale)

    def closing(x, y, scale):
        return xd.cdist(x, y, measure) * 2

    def building(x, y, scale):
        return xd.cdist(x, y, xd.measure("minkowski", p=3, w=scale.abs())) + xd.Index(y).knn(x, k=1).values

    def transforming(x, y, scale):
        return torch.func.jvp(lambda x: xd.cdist(x, y), (x,), (x * scale,))[1]

    for function in (closing, building, transforming):
        assert_same(compiled(function, fullgraph=False), function, x, y, scale)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="uses no other tensors"):
        compiled(closing)(x, y, scale)


@on_fused_torch
def test_opcheck(backend):
    from xpdist._torch.operators import call

    tensors = gaussian(backend, "float32", (6, 5), (9, 5))
    torch.library.opcheck(call, ("cdist\nx=tensor\ny=tensor\np=real", tensors, [], [1.5], torch.float32))
    torch.library.opcheck(
        call, ("knn\nqueries=tensor\ncorpus=tensor\nk=integer", tensors, [2], [], torch.float32)
    )


@pytest.mark.parametrize("name", [name for name in CALLS if name != "within"])
def test_meta_tensors(name):
    real = [torch.randn(shape, requires_grad=True) for shape in ((6, 5), (9, 5))]
    empty = [each.detach().to("meta").requires_grad_() for each in real]
    found, truth = CALLS[name](*empty), CALLS[name](*real)
    assert (found.device.type, found.shape, found.dtype) == ("meta", truth.shape, truth.dtype)
    assert [each.shape for each in torch.autograd.grad(found.sum(), empty)] == [each.shape for each in real]


def test_meta_tensors_of_any_size_are_checked():
    rows = torch.empty((10**7, 64), device="meta")
    assert xd.cdist(rows).shape == (10**7, 10**7)
    assert xd.Index(rows).knn(k=2).indices.shape == (10**7, 2)
    with pytest.raises(ValueError, match="same features"):
        xd.cdist(rows, rows[:, 1:])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace` is deprecated")
def test_tracers_that_run_on_real_tensors_record_the_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    rows = torch.arange(6.0).reshape(3, 2)
    for traced in (make_fx(lambda x: xd.cdist(x))(rows), torch.jit.trace(lambda x: xd.cdist(x), rows)):
        assert torch.equal(traced(rows * 2), xd.cdist(rows) * 2)


def test_the_first_call_may_be_a_compiled_one():
    script = """
import sys, xpdist as xd
assert "torch" not in sys.modules
import torch
print(torch.compile(xd.cdist, backend="eager", fullgraph=True)(torch.tensor([[0.0, 0], [3, 4]]))[0, 1].item())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "5.0\n"
