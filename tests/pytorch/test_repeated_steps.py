"""What may change between the forward and the backward pass, and between one step and the next."""

import pytest
from support.gradients import assert_close, check, gaussian, gradients, on_torch, plain_matrix, torch

import xpdist as xd

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
plain = plain_matrix("euclidean")


def nearest_other(distances):
    return distances.fill_diagonal_(float("inf")).amin(1)


slow_in_interpreter = pytest.mark.skip_backends("triton-interpreter", reason="it makes hundreds of launches")


@on_torch
@pytest.mark.parametrize("max_memory", [None, pytest.param(20_000, marks=slow_in_interpreter)])
def test_euclidean_results_may_be_changed_in_place(backend, max_memory):
    (x,) = gaussian(backend, "float32", (11, 33))
    above = tuple(torch.triu_indices(11, 11, 1))
    with xd.config(max_memory=max_memory):
        for _ in range(2):
            check(lambda x: nearest_other(xd.cdist(x, x)), lambda x: nearest_other(plain(x, x).clone()), x)
        check(lambda x: xd.cdist(x[None]).mul_(3), lambda x: plain(x, x)[None] * 3, x)
        check(lambda x: xd.pdist(x).mul_(3), lambda x: plain(x, x)[above] * 3, x)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_results_may_be_changed_in_place(compiler):
    x = torch.randn(6, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    compiled = torch.compile(lambda x: nearest_other(xd.cdist(x)), fullgraph=True, backend=compiler)
    check(compiled, lambda x: nearest_other(plain(x, x).clone()), x)


@on_torch
def test_saved_rows_may_come_back_in_another_layout(backend):
    def by_columns(saved):
        return saved.mT.contiguous().mT if saved.ndim > 1 else saved

    x, y = gaussian(backend, "float32", (5, 33), (5, 33))
    with torch.autograd.graph.saved_tensors_hooks(by_columns, lambda saved: saved):
        check(xd.cdist, plain, x, y)
        check(xd.paired, lambda x, y: plain(x, y).diagonal(), x, y)


@on_torch
def test_steps_of_one_shape_differ_in_rows_seeds_and_alignment(backend):
    for step in range(6):
        flat, y = gaussian(backend, "float32", (7 * 32 + 1,), (7, 32), seed=step)
        x = flat.detach()[step % 2 :][: 7 * 32].view(7, 32).requires_grad_()
        y = x if step == 2 else torch.nn.Parameter(y)
        check(
            lambda x, y: checkpoint(xd.cdist, x, y, use_reentrant=False),
            plain,
            x,
            y.detach().requires_grad_(),
        )
        for reduced in (torch.sum, torch.t, torch.square):
            truth = gradients(lambda x, y, f=reduced: f(plain(x, y)), x, y)
            assert_close(gradients(lambda x, y, f=reduced: f(xd.cdist(x, y)), x, y), truth)


@on_torch
def test_an_index_follows_a_corpus_that_was_frozen_at_first(backend):
    queries, corpus = (rows.detach() for rows in gaussian(backend, "float32", (3, 33), (9, 33)))
    index = xd.Index(corpus, copy=False)
    index.knn(queries, k=1)
    corpus.mul_(2).requires_grad_()
    truth = gradients(lambda y: plain(queries, y).amin(1, keepdim=True), corpus)
    assert_close(gradients(lambda _: index.knn(queries, k=1).values, corpus), truth)


def test_a_weight_that_training_makes_negative_is_refused():
    w = torch.nn.Parameter(torch.ones(2))
    measure = xd.measure("manhattan", w=w)
    w.data[1] = -1
    with pytest.raises(ValueError, match=r"w\[1\] is -1"):
        xd.cdist(torch.eye(2), metric=measure)
