"""`reduce` by each of the GPU engine's plans."""

import numpy as np
import pytest
from support.cases import Case
from support.gpu import on_gpu_engine
from support.reductions import assert_reduced, reduced

import xpdist as xd

pytestmark = on_gpu_engine
each_plan = pytest.mark.parametrize("kernel", ["pairs", "unpacked", "tiles"])
RNG = np.random.default_rng(0)
X, Y, BIAS, VALUES = (RNG.normal(size=shape) for shape in ((5, 2), (70, 2), 70, (70, 9)))
# Label 1 has no rows, and query 2 no pairs.
BY = RNG.choice([0, 2], 70)
MASK = (RNG.random((5, 70)) < 0.7) & (np.arange(5) != 2)[:, None]
EUCLIDEAN = Case("euclidean", {})
FORMS = {
    "sum": {"values": VALUES},
    "mean": {"by": BY},
    "min": {"by": np.sort(BY)},
    "max": {},
    "logsumexp": {},
    "softmax": {"values": VALUES[:, :3]},
}


def decay(xp, d):
    return -7.5 * d


def run(backend, x, y, plan, **arguments):
    arguments = {k: backend.asarray(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    rows = backend.asarray(x), backend.asarray(y)
    return backend.numpy(xd.reduce(*rows, plan={"kernel": plan}, **arguments))


@each_plan
@pytest.mark.parametrize("op", FORMS)
def test_each_op_spreads_nan_but_not_from_a_barred_pair(backend, kernels, kernel, op):
    y, mask = Y.copy(), MASK.copy()
    y[40], mask[:, 40] = np.nan, np.arange(5) == 3
    truth = reduced(decay(np, EUCLIDEAN.matrix(X, y)) + BIAS, op, mask, **FORMS[op])
    assert_reduced(run(backend, X, y, kernel, op=op, kernel=decay, bias=BIAS, mask=mask, **FORMS[op]), truth)
    assert (kernels[0] == "aggregate_scores") == (kernel != "tiles")


@pytest.mark.parametrize("kernel", ["pairs", "unpacked"])
def test_groups_with_labels_in_any_order(backend, kernel):
    groups, by = (np.array([0, 0, 1, 3, 3]), np.repeat([0, 2, 3], [20, 35, 15])), BY // 2
    truth = reduced(EUCLIDEAN.matrix(X, Y), "mean", groups[0][:, None] == groups[1], by=by)
    assert_reduced(run(backend, X, Y, kernel, op="mean", by=by, groups=groups), truth)


def test_flagged_pairs_are_recomputed_in_place(backend):
    x, y = ((rows[:5] * 1e30).astype("float32") for rows in (X, Y))
    by = np.arange(5) % 2
    truth = reduced(EUCLIDEAN.matrix(x, y), "min", by=by)
    assert_reduced(run(backend, x, y, "unpacked", op="min", by=by), truth)


def test_batches_of_stored_tiles_in_little_memory(backend):
    x, values, bias = (
        np.stack([X[:2], X[3:]]),
        np.stack([VALUES[:, :2], VALUES[:, 2:4]]),
        np.stack([BIAS, -BIAS]),
    )
    truth = reduced(decay(np, EUCLIDEAN.matrix(x, Y)) + bias[:, None], "softmax", values=values)
    for options in ({}, {"max_memory": 1000}):
        given = {"op": "softmax", "kernel": decay, "bias": bias, "values": values, **options}
        assert_reduced(run(backend, x, Y, "tiles", **given), truth)


def test_infinite_scores(backend):
    for bias in (np.where(BY == 0, -np.inf, 1e3), np.where(np.arange(70) == 50, np.inf, 1e3)):
        truth = reduced(decay(np, EUCLIDEAN.matrix(X, Y)) + bias, "logsumexp")
        assert_reduced(run(backend, X, Y, "unpacked", op="logsumexp", kernel=decay, bias=bias), truth)
