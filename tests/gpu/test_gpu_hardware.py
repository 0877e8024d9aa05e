"""What only a real GPU shows: tensor cores' rounding, streams, graphs, memory and very large results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import BACKENDS, selected
from support.cases import ABSOLUTE, RELATIVE
from support.gpu import HARD, hard_rows

import xpdist as xd
from xpdist._base.arrays import free_memory

REAL = [name for name in selected() if BACKENDS[name].engine == "gpu" and BACKENDS[name].device_name != "cpu"]
pytestmark = pytest.mark.parametrize("backend", REAL, indirect=True)


def gaussian(backend, *shape, seed=0):
    return backend.asarray(np.random.default_rng(seed).standard_normal(shape, dtype="float32"))


def torch_only(backend):
    if backend.library != "torch":
        pytest.skip("it uses torch's own instruments")
    return pytest.importorskip("torch")


@pytest.mark.parametrize("d", [256, 768, 1024, 3072, 4000])
@pytest.mark.parametrize("name", ["sqeuclidean", "cosine", "tanimoto", "dot"])
def test_truncation_stays_within_the_table(backend, kernels, name, d):
    # Terms of one sign are the worst for a sum that truncates. The rows lie at every angle to each other.
    rng = np.random.default_rng(0)
    spread = np.geomspace(0.02, 2, 1024)[:, None]
    sides = rng.choice([-1, 1, 1, 1], (2, 1024, 1)) * (1 + spread * rng.normal(size=(2, 1024, d)))
    x, y = (backend.asarray(side, "float32") for side in sides)
    found, truth = (backend.numpy(xd.cdist(x, y, name, dtype=kind)) for kind in ("float32", "float64"))
    assert "tensor_core_matrix" in kernels
    norms = np.linalg.norm(sides, axis=-1)
    scale = np.outer(*norms) if name == "dot" else 1
    allowed = RELATIVE["float32"] * truth if name == "sqeuclidean" else ABSOLUTE["float32"] * scale
    assert (np.abs(found - truth) / allowed).max() <= 1


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("name", ["euclidean", "cosine", "dot"])
def test_large_searches_of_hard_rows(backend, name, kind):
    x, y = map(backend.asarray, hard_rows(kind, 300, 60_000, 128))
    exact = backend.numpy(xd.paired(x[:, None], y[None], name))
    values, indices = backend.numpy(xd.knn(x, y, k=10, metric=name))
    np.testing.assert_array_equal(values, np.take_along_axis(exact, indices, -1))
    np.testing.assert_allclose(values, np.sort(exact)[:, :10], rtol=1e-5, atol=1e-9 * (name == "cosine"))
    radius = float(np.nanmedian(values[:, 0]))
    offsets = backend.numpy(xd.within(x, y, radius=radius, metric=name).offsets)
    np.testing.assert_array_equal(np.diff(offsets), (exact <= radius).sum(-1))


def test_a_repeated_call_reads_its_own_arrays_and_parameters(backend):
    kept = []
    for seed, p in enumerate([1.3, 1.3, 2.7, 2, 2]):
        x, y, w = (
            gaussian(backend, 900, 96, seed=seed),
            gaussian(backend, 40_000, 96, seed=9),
            np.full(96, seed + 1),
        )
        matrix, found = xd.cdist(x, y[:1000], p=p, w=w), xd.knn(x[:50], y, k=3, p=p, w=w)
        kept.append((x, y, matrix, found))
        exact = backend.numpy(xd.paired(x[:50, None], y[None], p=p, w=w))
        np.testing.assert_allclose(backend.numpy(matrix)[:50], exact[:, :1000], rtol=1e-5)
        np.testing.assert_array_equal(backend.numpy(found.values), np.sort(exact)[:, :3])


REPEATED = {
    "matrix": lambda x, y, w: xd.cdist(x, y),
    "weighted": lambda x, y, w: xd.cdist(x, y, w=w),
    "symmetric": lambda x, y, w: xd.cdist(x),
    "batches": lambda x, y, w: xd.cdist(x.reshape(4, -1, 96), y.reshape(4, -1, 96)),
    "condensed": lambda x, y, w: xd.pdist(x),
    "pairs": lambda x, y, w: xd.paired(x, y, w=w),
}


@pytest.mark.parametrize("name", REPEATED)
def test_replays_follow_rows_that_move(backend, name):
    flat, w, call = gaussian(backend, 5200 * 96), np.arange(1.0, 97), REPEATED[name]
    # The first rows are the same on both sides, and the fourth are not aligned.
    starts = [(0, 0), (0, 96), (192, 96), (1, 2), *[(96 * step, 0) for step in range(6)]]
    operands = [[flat[start : start + 5000 * 96].reshape(5000, 96) for start in pair] for pair in starts]
    results = [call(x, y, w) for x, y in operands]
    for found, (x, y) in zip(results, operands, strict=True):
        with xd.config(dtype="float64"):
            truth = call(x, y, w)
        assert backend.xp.all(abs(found - truth) <= 1e-4 * truth)


def test_a_repeated_search_reads_its_own_filter(backend):
    x, y = gaussian(backend, 20, 64), gaussian(backend, 50_000, 64, seed=1)
    index, exact = xd.Index(y), backend.numpy(xd.paired(x[:, None], y[None]))
    for seed, shape in enumerate([(20, 50_000), (20, 50_000), (50_000,), (50_000,)]):
        mask = np.random.default_rng(seed).random(shape) < 0.3
        found = backend.numpy(index.knn(x, k=3, mask=mask))
        np.testing.assert_array_equal(found.indices, np.argsort(np.where(mask, exact, np.inf))[:, :3])


def test_threads_on_their_own_streams_share_an_index(backend):
    cuda, y = backend.xp.cuda, gaussian(backend, 200_000, 64)
    index, expected = xd.Index(y), backend.numpy(xd.knn(y[:8] * 2, y, k=5).indices)

    def search(row):
        stream = cuda.Stream() if backend.library == "torch" else cuda.Stream(non_blocking=True)
        with stream:
            return [backend.numpy(index.knn(y[row : row + 1] * 2, k=5).indices)[0] for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        found = np.array(list(pool.map(search, range(8))))
    assert (found == expected[:, None]).all()


def test_work_is_queued_on_the_current_stream(backend):
    torch = torch_only(backend)
    x = gaussian(backend, 2048, 64)
    expected, later = xd.cdist(x, x + 1), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert torch.equal(xd.cdist(x, later.copy_(x + 1)), expected)


@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
def test_a_matrix_can_be_captured_in_a_graph(backend, name):
    torch = torch_only(backend)
    x, y, graph = gaussian(backend, 2048, 64), gaussian(backend, 2048, 64, seed=1), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(5):
            xd.cdist(x, y, name)
    with torch.cuda.graph(graph, stream=stream):
        found = xd.cdist(x, y, name)
    x[:100] = y[:100]
    graph.replay()
    assert torch.equal(found, xd.cdist(x, y, name))
    assert not found.diagonal()[:100].any()


def test_torch_and_cupy_in_one_process(backend):
    other = BACKENDS["cupy" if backend.library == "torch" else "torch-cuda"]
    if reason := other.missing():
        pytest.skip(reason)
    found = [each.numpy(xd.cdist(gaussian(each, 2048, 64), engine="fused")) for each in (backend, other)]
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "jaccard"])
@pytest.mark.parametrize("kind", ["offset", "equal rows", "few tight clusters"])
def test_scratch_stays_within_max_memory(backend, name, kind):
    torch, memory = torch_only(backend), 2**25
    x, y = (
        backend.asarray(rows > 0 if name == "jaccard" else rows)
        for rows in hard_rows(kind, 2000, 150_000, 128)
    )
    x, y = (xd.pack_bits(x), xd.pack_bits(y)) if name == "jaccard" else (x, y)
    for call in (lambda: [xd.cdist(x, y, name)], lambda: xd.knn(x, y, k=20, metric=name)):
        torch.cuda.reset_peak_memory_stats()
        with xd.config(max_memory=memory):
            result = call()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= memory
        del result


@pytest.mark.parametrize(("name", "d"), [("manhattan", 4), ("euclidean", 32)])
def test_more_than_two_billion_values(backend, name, d):
    if free_memory(backend.xp, backend.device) < 2**35:
        pytest.skip("it needs 32 GiB free on the GPU")
    x = gaussian(backend, 66_001, d)
    last = backend.numpy(xd.paired(x[-3:, None], x[None], name))
    np.testing.assert_allclose(backend.numpy(xd.cdist(x[18_000:], x, name)[-3:]), last, rtol=1e-4)
    np.testing.assert_allclose(
        backend.numpy(xd.pdist(x, name)[-3:]), last[[0, 0, 1], [-2, -1, -1]], rtol=1e-4
    )
