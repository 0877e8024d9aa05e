"""Matrices and pairs: rows read in their own types and strides, short rows, repairs, and parts."""

import sys
import tracemalloc

import numpy as np
import pytest
from support.processors import before_a_guard_page, use_processor

import xpdist as xd
from xpdist._engines.cpu import parts, store, tuning
from xpdist._engines.cpu.kernels.matrix.call import MatrixLayout

RNG = np.random.default_rng(0)
guarded = np.copy if sys.platform == "win32" else before_a_guard_page


def unaligned(rows):
    return np.frombuffer(b"." + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


LAYOUTS = {
    "rows": guarded,
    "columns": lambda rows: guarded(np.ascontiguousarray(rows.T)).T,
    "every other feature": lambda rows: np.repeat(rows, 2, -1)[..., ::2],
    "some features": lambda rows: guarded(np.concatenate([rows, rows], -1))[..., rows.shape[-1] :],
    "backwards": lambda rows: rows[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
    "unaligned": unaligned,
}


def numbers(dtype, *shape):
    if np.dtype(dtype).kind == "f":
        return (RNG.standard_normal(shape) * 100).astype(dtype)
    # Booleans may hold any byte, and integers of either sign must reach their top bits.
    octets = RNG.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8)
    # Integers that float32 would round are refused, so only their top three bytes are set.
    octets[..., :-3] = 0
    return octets.view(dtype)[..., 0]


def every_call(x, y, metric, **options):
    some = y[..., : x.shape[-2], :]
    with xd.config(**options):
        found = [
            xd.cdist(a, b, metric) for a, b in ((x, y), (y, None), (x[..., :2, :], y), (y, x[..., :1, :]))
        ]
        return [*found, xd.pdist(y, metric), xd.paired(x, some, metric)]


def assert_reads_as_a_copy(x, y, metric="sqeuclidean", **options):
    found = every_call(x, y, metric, **options)
    copies = (np.array(rows, found[0].dtype, order="C") for rows in (x, y))
    for ours, expected in zip(found, every_call(*copies, metric, **options), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("dtype", "?bBhHiIqQefd")
def test_every_type_and_layout_reads_as_its_copy(dtype, precision):
    x, y = numbers(dtype, 67, 19), numbers(dtype, 301, 19)
    # The same shapes with other strides are repeats of the same call.
    for layout in LAYOUTS.values():
        assert_reads_as_a_copy(layout(x), layout(y), "manhattan", dtype=precision)


@pytest.mark.parametrize("processor", ["host", "avx2", "baseline"])
@pytest.mark.parametrize("d", [1, 3, 33])
def test_reading_in_many_parts(monkeypatch, processor, d):
    use_processor(monkeypatch, processor)
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    for dtype, layout in (("h", "rows"), ("f", "columns"), ("e", "some features")):
        x, y = (LAYOUTS[layout](numbers(dtype, count, d)) for count in (530, 1100))
        assert_reads_as_a_copy(x, y, threads=3)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_reading_batches(layout):
    x, y = layout(numbers("h", 3, 40, 19)), layout(numbers("f", 3, 90, 19))
    assert_reads_as_a_copy(x, y)
    assert_reads_as_a_copy(x[:1], y)
    assert_reads_as_a_copy(np.broadcast_to(x[0], x.shape), y[0])


def test_reading_tensors():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(numbers("f", 19, 90))
    for rows in (x.T, x.T.half(), x.T.bfloat16(), x.long(), x > 0, x[::2, 1::3]):
        for _ in range(2):
            found = xd.cdist(rows, rows[:9], "manhattan")
            plain = rows.to(found.dtype).contiguous()
            assert torch.equal(found, xd.cdist(plain, plain[:9], "manhattan"))


@pytest.mark.parametrize("n", [1, 9, 5000])
def test_reading_keeps_within_the_memory_allowed(n):
    x, y, limit = numbers("h", n, 400), numbers("h", 5000, 400), 2**19

    def call():
        return xd.paired(x, y, max_memory=limit) if n == len(y) else xd.cdist(x, y, max_memory=limit)

    call()
    tracemalloc.start()
    try:
        size = call().nbytes
        assert tracemalloc.get_traced_memory()[1] <= size + limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("processor", "metric", "precision"),
    [
        ("host", "euclidean", "float32"),
        ("host", "cosine", "float64"),
        ("host", "correlation", "float32"),
        ("avx2", "chebyshev", "float32"),
        ("avx2", "tanimoto", "float64"),
        ("baseline", "cosine", "float32"),
    ],
)
def test_groups_of_pairs_have_the_bits_of_single_ones(monkeypatch, processor, metric, precision):
    use_processor(monkeypatch, processor)
    for d in (1, 3, 4, 5, 11, 12, 33, 99, 2100):
        x, y = numbers(precision, 51, d), numbers(precision, 51, d)
        x[1], y[2], x[3, 0], y[4, -1], x[5], y[5] = y[1], 0, np.nan, np.inf, x[5] * 1e-30, y[5] * 1e-30
        x[50] *= 1e30
        params, results = {"w": RNG.random(d)} if metric == "cosine" else {}, []
        for kernel in ("single pairs", "vectors of pairs"):
            with xd.config(plan={"kernel": kernel}):
                results.append(
                    [
                        xd.paired(guarded(x), guarded(y), metric, **params),
                        xd.paired(x[:48], y[:48], metric, **params),
                        xd.paired(x[:5, None], y[None], metric, **params),
                        xd.cdist(guarded(x), y[5:6], metric, **params),
                        xd.cdist(y[5:6], guarded(x), metric, **params),
                    ]
                )
        for single, grouped in zip(*results, strict=True):
            np.testing.assert_array_equal(grouped, single)


@pytest.mark.parametrize("metric", ["euclidean", "jaccard"])
@pytest.mark.parametrize(("n", "m", "d"), [(2, 2, 3), (3, 1, 11), (2, 3, 40)])
def test_many_batches_of_a_few_pairs(monkeypatch, metric, n, m, d):
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    x, y = (guarded(numbers("f", 1001, count, d).clip(0)) for count in (n, m))
    for a, b in ((x, y), (x[:1], y), (x, y[0]), (x, None)):
        expected = xd.paired(a[..., None, :], (a if b is None else b)[..., None, :, :], metric)
        np.testing.assert_array_equal(xd.cdist(a, b, metric, threads=3), expected)
    np.testing.assert_array_equal(xd.pdist(x, metric, threads=3), expected[:, *np.triu_indices(n, 1)])
    assert xd.explain(x, y, metric).plan.kernel == "vectors of batches"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_hazards_are_found_wherever_they_lie_among_equal_rows(monkeypatch, threads, scale):
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    rows = (RNG.random((3, 1500, 70)) < 0.01).astype(np.float32)
    rows[1, [0, 700, 1499]] = RNG.random((3, 70)) * scale
    rows[2, 1400:] = RNG.random((100, 70)) * scale
    x, wide = rows[:, ::11].copy(), rows.astype(np.float64)
    np.testing.assert_allclose(xd.cdist(x, rows, threads=threads), xd.cdist(wide[:, ::11], wide), rtol=1e-5)
    np.testing.assert_allclose(xd.pdist(rows[1], threads=threads), xd.pdist(wide[1]), rtol=1e-5)


@pytest.mark.parametrize(
    ("metric", "params", "scale"),
    [
        ("euclidean", {}, 1e-25),
        ("euclidean", {"w": np.arange(13.0)}, 1e25),
        ("minkowski", {"p": 90}, 1e-6),
        ("tanimoto", {}, 1e20),
    ],
)
def test_extreme_rows_are_computed_in_float64(monkeypatch, metric, params, scale):
    used, widen = [], store._fill_in_float64
    monkeypatch.setattr(store, "_fill_in_float64", lambda *given: used.append(1) or widen(*given))
    monkeypatch.setattr(tuning, "WORTH_A_SAMPLE", 2**16)
    ordinary = numbers("f", 401, 13) / 100
    rows = ordinary * np.float32(scale)
    rows[7], rows[9, 3] = rows[8], np.nan
    calls = [
        lambda x: xd.cdist(x[:200], x, metric, **params),
        lambda x: xd.cdist(x, None, metric, threads=3, **params),
        lambda x: xd.pdist(x, metric, out=guarded(np.zeros(401 * 200, x.dtype)), **params),
        lambda x: xd.cdist(np.asfortranarray(x), x[::2], metric, **params),
    ]
    for call in calls:
        used.clear()
        found = call(guarded(rows))
        np.testing.assert_array_equal(found, call(rows.astype(np.float64)).astype(np.float32), strict=True)
        assert used
        if metric != "minkowski":
            # A repeat with other values decides again.
            np.testing.assert_allclose(call(ordinary), call(ordinary.astype(np.float64)), rtol=1e-5)
            assert len(used) == 1


@pytest.mark.parametrize("layout", MatrixLayout)
def test_parts_cover_each_entry_once(layout):
    for _ in range(200):
        batches, n, m, pairs, band = map(int, np.exp(RNG.random(5) * [1.5, 5, 5, 10, 6]))
        m, grain = (
            m if layout is MatrixLayout.FULL else n,
            parts.Grain(*map(int, RNG.integers(1, 17, 2)), band),
        )
        visits, counted = np.zeros((batches, n, m), int), 0
        for part in parts.parts(visits.shape, layout, pairs, grain, 3):
            assert 0 < part.bottom - part.top <= band
            visits[part.first_batch : part.last_batch, part.top : part.bottom, part.left : part.right] += 1
            counted += parts.pairs_in(part, layout)
        assert (visits[:, *np.triu_indices(n, -n * (layout is MatrixLayout.FULL), m)] == 1).all()
        assert counted == batches * (n * (n - 1) // 2 if layout is MatrixLayout.CONDENSED else n * m)


def test_extreme_rows_are_still_rounded_to_the_working_dtype():
    rows = RNG.random((400, 5)) * 1e-25
    near = rows.astype(np.float32).astype(np.float64)
    assert not np.diag(xd.cdist(rows, near, dtype="float32")).any()


@pytest.mark.parametrize("limit", [2**16, 2**17, 2**18, 2**20])
def test_little_memory_leaves_values_the_same_on_any_number_of_threads(limit):
    rows = RNG.random((400, 50), np.float32)
    for y in (rows, rows[::-1]):
        alone = xd.cdist(rows, y, max_memory=limit, threads=1)
        for threads in (2, 8, 32):
            np.testing.assert_array_equal(xd.cdist(rows, y, max_memory=limit, threads=threads), alone)


def test_a_matrix_does_not_depend_on_those_of_nearby_sizes_before_it():
    x, y = (numbers("f", 512, 16) * np.float32(1e30) for _ in "xy")
    for n, m in [(384, 384), (300, 300), (250, 500), (256, 512), (250, 250), (200, 230)]:
        found = xd.cdist(guarded(x[:n]), guarded(y[:m]))
        np.testing.assert_allclose(found, xd.cdist(x[:n], y[:m], dtype="float64"), rtol=1e-5)
    after_others = xd.cdist(x[:256], y)
    np.testing.assert_array_equal(after_others, xd.cdist(x[:256], y, max_memory=2**29))
