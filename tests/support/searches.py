"""Checking searches against the very values that `paired` gives."""

import numpy as np

import xpdist as xd
from xpdist._engines.pairs import Cells, Corpus, Pairs
from xpdist._run.driver import Driver
from xpdist._run.search import search_request


def exact_matrix(backend, x, y, metric, **params):
    left, right = backend.asarray(x[..., :, None, :]), backend.asarray(y[..., None, :, :])
    return backend.numpy(xd.paired(left, right, metric, **params))


def check_knn(found, exact, allowed=True):
    """The search gave the very values of `paired`, in the order of a stable sort."""
    allowed, k = np.broadcast_to(allowed, exact.shape), found.indices.shape[-1]
    order = np.lexsort((np.where(allowed, exact, 0), ~allowed))[..., :k]
    present = np.take_along_axis(allowed, order, -1)
    np.testing.assert_array_equal(found.indices, np.where(present, order, -1))
    np.testing.assert_array_equal(
        found.values, np.where(present, np.take_along_axis(exact, order, -1), np.nan)
    )


def check_within(found, exact, radius, allowed=True):
    queries, indices = np.nonzero((exact <= radius) & allowed)
    order = np.lexsort((exact[queries, indices], queries))
    np.testing.assert_array_equal(found.offsets, np.searchsorted(queries, np.arange(len(exact) + 1)))
    np.testing.assert_array_equal(found.indices, indices[order])
    np.testing.assert_array_equal(found.values, exact[queries, indices][order])


def check_searches(backend, x, y, metric, k, allowed=True, **options):
    exact, rows = exact_matrix(backend, x, y, metric), (backend.asarray(x), backend.asarray(y))
    check_knn(backend.numpy(xd.knn(*rows, k=k, metric=metric, pad=True, **options)), exact, allowed)
    if exact.ndim == 2:
        radius = float(np.sort(exact, axis=None)[len(x) * k - 1])
        found = xd.within(*rows, radius=radius, metric=metric, **options)
        check_within(backend.numpy(found), exact, radius, allowed)


def reduced(reduction, x, y, allow, metric="euclidean", kept=False):
    """The engine's result for a filter that no public argument makes."""
    bound = Driver.start(search_request("knn", False), x, y, metric, {})[0].bound
    pairs = Pairs("all", x[None], y[None], allow.map(lambda array: array[None]))
    return bound.engine.run(bound.job, pairs._replace(corpus=Corpus(pairs.y) if kept else None), reduction)


def probes_of(n, m, cells, seed=0):
    """The probes, and the pairs that they allow. One cell is empty."""
    rng = np.random.default_rng(seed)
    homes = rng.permutation(np.sort(rng.integers(0, m, cells - 1)).searchsorted(np.arange(m)))
    homes[homes == 3] = 4
    probed = rng.random((n, cells)).argsort(axis=1)[:, :5]
    probed[rng.random(probed.shape) < 0.3] = -1
    return (probed, Cells(homes, cells)), (probed[:, :, None] == homes).any(axis=1)
