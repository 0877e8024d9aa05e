"""What a training loop expects of an operator: precision, memory, streams, graphs and workers."""

import multiprocessing
import weakref

import pytest
from support.gradients import (
    assert_close,
    check,
    gaussian,
    gradients,
    leaves,
    on_cuda,
    on_fused_torch,
    on_torch,
    plain_matrix,
    torch,
)

import xpdist as xd


@on_torch
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_autocast_and_tf32_change_nothing(backend, metric):
    x, y = (rows + 100 * (metric == "euclidean") for rows in gaussian(backend, "float32", (70, 33), (9, 33)))
    truth, before = gradients(lambda x, y: xd.cdist(x, y, metric), x, y), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.device.type, dtype=torch.bfloat16):
            assert xd.cdist(x, y, metric).dtype == torch.float32
            found = gradients(lambda x, y: xd.cdist(x, y, metric), x, y)
    finally:
        torch.set_float32_matmul_precision(before)
    assert all(map(torch.equal, found, truth))


@on_torch
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_inputs_are_worked_in_float32(backend, half):
    x, y = (rows.to(getattr(torch, half)) for rows in leaves(backend, [[0.0, 0]], [[384.0, 512]]))
    distance = xd.cdist(x, y)
    assert (distance.dtype, distance.item()) == (torch.float32, 640)
    assert torch.equal(torch.autograd.grad(distance, x)[0], x.new_tensor([[-0.6, -0.8]]))


@on_torch
def test_an_infinite_seed_reaches_the_gradient_scaler(backend):
    x, y = gaussian(backend, "float32", (4, 33), (5, 33))
    for metric in ("euclidean", "manhattan", "cosine"):
        (found,) = torch.autograd.grad(xd.cdist(x, y, metric)[0, 0] * float("inf"), x)
        assert not found[0].isfinite().any()
        assert not found[1:].any()


@on_torch
def test_results_may_be_changed_in_place_or_checkpointed(backend):
    x, y = gaussian(backend, "float32", (4, 33), (5, 33))
    plain = plain_matrix("manhattan")
    check(lambda x, y: xd.cdist(x, y, "manhattan").mul_(2), lambda x, y: plain(x, y) * 2, x, y)
    checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
    check(lambda x, y: checkpoint(xd.cdist, x, y, use_reentrant=False), plain_matrix("euclidean"), x, y)


class Allocations(pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode):
    """The most bytes that the results of torch's operations held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and (key := id(storage := result.untyped_storage())) not in self.live
        ):
            self.live[key] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, key, None)
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@on_torch
@pytest.mark.skip_backends("triton-interpreter", reason="it would take minutes")
@pytest.mark.parametrize(
    "metric", ["tanimoto", xd.custom(lambda xp, a, b: (a - b).square())], ids=["traced", "not"]
)
def test_no_pass_holds_every_feature_of_every_pair(backend, metric):
    x, y = gaussian(backend, "float32", (128, 256), (128, 256))
    limit, inputs, output = 2**22, 2 * 128 * 256 * 4, 128 * 128 * 4
    with Allocations() as seen:
        values = xd.cdist(x, y, metric, max_memory=limit)
        found = torch.autograd.grad(values.square().sum(), (x, y), create_graph=metric == "tanimoto")
        if metric == "tanimoto":
            torch.autograd.grad(found[0].square().sum(), (x, y))
    assert seen.peak < limit + 6 * (inputs + output) < output * 256 / 2


@on_fused_torch
@pytest.mark.skip_backends("triton-interpreter", "torch-cuda", reason="only the CPU has threads")
def test_gradients_do_not_depend_on_the_threads(backend):
    x, y = gaussian(backend, "float32", (500, 64), (700, 64))
    one, three = (gradients(lambda x, y, t=t: xd.cdist(x, y, "cosine", threads=t), x, y) for t in (1, 3))
    assert all(map(torch.equal, one, three))


class NearestDistances:
    def __init__(self):
        self.rows = torch.arange(600 * 64.0).reshape(600, 64).sin()

    def __len__(self):
        return 2

    def __getitem__(self, place):
        rows = self.rows.clone().requires_grad_()
        xd.cdist(rows, threads=2)[place].sum().backward()
        return rows.grad


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd refuses a fork once it has threads for a GPU")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_data_loader_workers_after_a_fork():
    data = NearestDistances()
    truth = [data[0], data[1]]
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=1, multiprocessing_context="fork", timeout=30
    )
    assert all(map(torch.equal, loader, truth))


@on_cuda
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "tanimoto"])
def test_a_step_on_a_side_stream_can_be_captured(backend, metric):
    x, y, other = gaussian(backend, "float32", (700, 128), (900, 128), (700, 128))

    def step():
        return torch.autograd.grad(xd.cdist(x, y, metric).square().sum() + xd.pdist(x, metric).sum(), (x, y))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = step()
    torch.cuda.current_stream().wait_stream(stream)
    assert_close(first, step())
    with torch.cuda.graph(graph):
        found = step()
    x.detach().copy_(other.detach())
    graph.replay()
    assert all(map(torch.equal, found, step()))
