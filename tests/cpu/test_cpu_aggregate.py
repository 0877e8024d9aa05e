"""The fused sums, extremes and log-sum-exps give what reducing the whole matrix in float64 does."""

import sys
import tracemalloc

import numpy as np
import pytest
from support.processors import before_a_guard_page, use_processor

import xpdist as xd

OPS = "sum", "mean", "min", "max", "logsumexp"


def falling(xp, d):
    return -3 * d


def reduced(scores, allowed, op, values=None):
    """The result, and the size of the terms against which its error is judged."""
    empty = {"sum": 0, "mean": 0, "min": np.inf}.get(op, -np.inf)
    terms = np.where(allowed, scores, empty)
    if op in ("min", "max"):
        found = getattr(np, op)(terms, axis=-1, initial=empty)
        return found, 1 + abs(found)
    if op in ("logsumexp", "softmax"):
        total = np.logaddexp.reduce(terms, axis=-1, initial=-np.inf)
        if op == "logsumexp":
            return total, 1 + abs(total)
        terms = np.exp(terms - total[..., None])
    if values is not None:
        terms = terms[..., None, :] * np.where(
            allowed[..., None, :], values.swapaxes(-1, -2)[..., None, :, :], 0
        )
    count = allowed.sum(-1) if op == "mean" else 1
    return terms.sum(-1) / count, abs(terms).sum(-1) / count


def check(x, y, metric="sqeuclidean", *, op, plan="tiles", allowed=True, **given):
    scores = falling(np, xd.cdist(x, x if y is None else y, metric).astype("float64"))
    scores += given.get("bias", np.zeros(1))[..., None, :]
    allowed, by = np.broadcast_to(allowed & given.get("mask", True), scores.shape), given.get("by")
    with np.errstate(all="ignore"):
        if by is None:
            expected, size = reduced(scores, allowed, op, given.get("values"))
        else:
            each = [reduced(scores[..., by == i], allowed[..., by == i], op) for i in range(by.max() + 1)]
            expected, size = np.stack(each, -1)
        found = xd.reduce(x, y, metric, op=op, kernel=falling, plan={"kernel": plan}, **given)
        assert found.shape == expected.shape
        is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        is_near = abs(found - expected) <= (1e-5 if found.dtype == "float32" else 1e-12) * size
    assert (is_same | (is_near & np.isfinite(expected))).all()


def rows(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).random(shape).astype(dtype)


@pytest.mark.parametrize("op", OPS)
def test_every_edge_of_a_panel_and_of_a_block(op, dtype):
    for n, m in [(9, 1), (16, 125), (17, 126), (70, 251), (600, 7)]:
        x, y, bias = rows(n, 3, dtype=dtype), rows(m, 3, dtype=dtype, seed=1), rows(m, dtype=dtype)
        y[m // 2, 0] = np.nan if n == 17 else 0
        check(x, y, op=op, bias=bias)


@pytest.mark.parametrize("op", ["mean", "max", "logsumexp"])
def test_filters_keep_out_undefined_rows(op):
    rng, x, y = np.random.default_rng(0), rows(2, 37, 3), rows(2, 300, 3, seed=1)
    y[:, ::50] = np.nan
    mask = (rng.random((2, 37, 300)) < 0.7) & (np.arange(300) % 50 > 0)
    mask[0, 3], mask[1, :16, :200], mask[1, 20, 50] = False, False, True
    for each in mask, np.asfortranarray(mask), mask[0, 0], mask[:, :, 1:2]:
        check(x, y, op=op, mask=each)
    ours, theirs = rng.integers(0, 3, 37), rng.integers(0, 3, 300)
    check(x[0], y, op=op, exclude=(ours, theirs), mask=mask, allowed=ours[:, None] != theirs)
    check(rows(140, 3), None, op=op, allowed=~np.eye(140, dtype=bool))


@pytest.mark.parametrize("plan", ["tiles", "vectors of pairs"])
def test_groups_of_any_size_with_gaps_between_them(plan):
    rng = np.random.default_rng(0)
    for n, m, groups in [(300, 400, 150), (40, 3000, 200), (500, 700, 3), (20, 9, 40)]:
        ours, theirs = np.sort(rng.integers(0, groups, n)), np.sort(rng.integers(0, groups, m))
        given = {"groups": (ours, theirs), "allowed": ours[:, None] == theirs}
        check(rows(n, 3), rows(m, 3, seed=1), op="mean", plan=plan, **given)


@pytest.mark.parametrize("op", ["mean", "max", "logsumexp"])
def test_labels_in_any_order(op):
    rng, x, y = np.random.default_rng(0), rows(35, 3), rows(1500, 3, seed=1)
    for count in (3, 700):
        by = rng.integers(0, count, 1500)
        for each in by, np.sort(by):
            check(x, y, op=op, by=each, mask=rng.random((35, 1500)) < 0.9)


@pytest.mark.parametrize("op", ["sum", "softmax"])
def test_values_of_any_width(op):
    x, y, mask = rows(2, 21, 3), rows(270, 3, seed=1), np.arange(270) != 100
    for columns in (1, 7):
        values = rows(2, 270, columns) - 0.5
        values[:, 100] = np.nan
        check(x, y, op=op, values=values, mask=mask)
    check(x, y, op=op, values=rows(270, 11), bias=rows(2, 270))


def test_scores_that_are_infinite_or_far_apart():
    x, y = rows(20, 3), rows(400, 3, seed=1)
    for bias in np.linspace(-1e4, 1e4, 400), np.linspace(1e4, -1e4, 400), np.full(400, -np.inf):
        check(x, y, op="logsumexp", bias=bias.astype("float32"))
    for place in (0, 200, 399):
        check(x, y, op="logsumexp", bias=np.where(np.arange(400) == place, np.inf, 500).astype("float32"))


def test_a_measure_that_is_not_symmetric():
    lopsided = xd.custom(lambda xp, a, b: a * xp.log(a / b))
    check(rows(19, 14) + 1, rows(140, 14, seed=1) + 1, lopsided, op="max")


@pytest.mark.parametrize("n", [1, 3])
def test_few_queries_fill_their_vectors_with_rows(n):
    x, y, bias, mask = rows(n, 3), rows(333, 3, seed=1), rows(333), rows(n, 333) < 0.9
    check(x, y, op="softmax", plan="vectors of pairs", bias=bias, values=rows(333, 2), mask=mask)
    check(x, y, op="min", plan="vectors of pairs", bias=bias, by=np.arange(333) // 70)


def test_bits():
    check(rows(19, 200) < 0.3, rows(140, 200, seed=1) < 0.3, "jaccard", op="max")


def test_pairs_that_must_be_recomputed():
    x, y = rows(19, 14), rows(140, 14, seed=1)
    x[3], y[7], y[131] = x[3] * 1e-25, y[7] * 1e25, y[131] * 1e-25
    found = xd.reduce(x, y, op="max", by=np.arange(140), plan={"kernel": "tiles"})
    np.testing.assert_allclose(found, xd.cdist(x.astype("float64"), y.astype("float64")), rtol=1e-5)


@pytest.mark.parametrize("op", ["sum", "logsumexp"])
def test_a_million_terms_are_summed_accurately_and_alike_on_any_threads(op):
    x, y = rows(2, 3), rows(1_000_003, 3, seed=1)
    check(x, y, op=op)
    groups = np.arange(700) // 90, np.arange(20_000) // 2_600
    for operands, given in [((x, y), {}), ((rows(700, 3), y[:20_000]), {"groups": groups})]:
        found = [
            xd.reduce(*operands, "sqeuclidean", op=op, kernel=falling, threads=t, **given) for t in (1, 7)
        ]
        assert found[0].tobytes() == found[1].tobytes()


def test_a_long_band_is_done_in_steps():
    """With so little memory the corpus is not cut into parts, and the one task must return to Python."""
    x, y, by = rows(8, 3), rows(3_000_000, 3, seed=1), np.arange(3_000_000) // 1000 % 20
    found = xd.reduce(x, y, "sqeuclidean", op="mean", by=by, max_memory=2**14, threads=1)
    np.testing.assert_allclose(found, xd.reduce(x, y, "sqeuclidean", op="mean", by=by), rtol=1e-6)


def test_many_labels_in_any_order_stay_within_max_memory():
    x, y, by, limit = rows(17, 3), rows(30_000, 3, seed=1), np.arange(30_000)[::-1], 2**21
    expected = xd.reduce(x, y, op="max", by=by, max_memory=limit)
    tracemalloc.start()
    xd.reduce(x, y, op="max", by=by, max_memory=limit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= limit + expected.nbytes
    np.testing.assert_allclose(expected, xd.cdist(x, y)[:, ::-1], rtol=1e-6)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("processor", ["host", "baseline"])
def test_nothing_is_read_beyond_an_array(processor, monkeypatch):
    use_processor(monkeypatch, processor)
    arrays = rows(21, 13), rows(131, 13, seed=1), rows(131), rows(131, 7), rows(21, 131) < 0.8
    x, y, bias, values, mask = map(before_a_guard_page, arrays)
    check(x, y, "cosine", op="softmax", bias=bias, values=values, mask=mask)
