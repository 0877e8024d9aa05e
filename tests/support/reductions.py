"""What `reduce` should give, from a whole matrix of scores in NumPy."""

import numpy as np

OPS = ("sum", "mean", "min", "max", "logsumexp")
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def reduced(scores, op, allowed=True, values=None, by=None):
    scores = np.asarray(scores, float)
    allowed = np.broadcast_to(allowed, scores.shape)
    if by is not None:
        columns = [reduced(scores, op, allowed & (by == label)) for label in range(max(by) + 1)]
        return np.stack(columns, axis=-1)
    with np.errstate(all="ignore"):
        if op == "min":
            return -reduced(-scores, "max", allowed)
        if op in ("max", "logsumexp"):
            fold = np.maximum if op == "max" else np.logaddexp
            return fold.reduce(np.where(allowed, scores, -np.inf), axis=-1, initial=-np.inf)
        if op == "mean":
            return reduced(scores, "sum", allowed) / allowed.sum(-1)
        if op == "softmax":
            shares = np.exp(scores - reduced(scores, "logsumexp", allowed)[..., None])
            return np.where(allowed.any(-1)[..., None], reduced(shares, "sum", allowed, values), np.nan)
        if values is None:
            return np.where(allowed, scores, 0).sum(-1)
        return np.where(allowed[..., None], scores[..., None] * values[..., None, :, :], 0).sum(-2)


def assert_reduced(found, truth):
    assert found.shape == truth.shape
    tolerance, size = TOLERANCE[found.dtype.name], np.abs(truth[np.isfinite(truth)]).max(initial=0)
    np.testing.assert_allclose(found, truth, rtol=tolerance, atol=tolerance * size)
