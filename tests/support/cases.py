"""A measure with its parameters, and the checks of results against the reference."""

from dataclasses import dataclass

import numpy as np
import pytest

from support.reference import REFERENCES

RELATIVE = {"float32": 1e-4, "float64": 1e-10}
ABSOLUTE = {"float32": 1e-5, "float64": 1e-12}
# Rows may swap in a search when their distances differ by less than (relative, absolute).
SWAP = {"float32": (1e-5, 1e-9), "float64": (1e-12, 1e-18)}


@dataclass(frozen=True)
class Case:
    name: str
    variant: dict

    @property
    def reference(self):
        return REFERENCES[self.name]

    def __str__(self):
        return "-".join([self.name, *(k if callable(v) else f"{k}={v}" for k, v in self.variant.items())])

    def draw(self, dtype, *shapes, seed=0):
        rng, width = np.random.default_rng(seed), self.reference.width
        return [self.reference.draw(rng, (*s[:-1], width or s[-1])).astype(dtype) for s in shapes]

    def params(self, rows):
        return {k: v(rows.shape[-1]) if callable(v) else v for k, v in self.variant.items()}

    def keywords(self, rows):
        return {"metric": self.name, **self.params(rows)}

    def _on_all_pairs(self, function, x, y):
        a, b = x[..., :, None, :].astype(float), y[..., None, :, :].astype(float)
        with np.errstate(all="ignore"):
            return function(a, b, **self.params(x))

    def matrix(self, x, y):
        return self._on_all_pairs(self.reference.distance, x, y)

    def allowed_error(self, x, y):
        """The accuracy table's bound for each entry of the matrix."""
        truth = self.matrix(x, y)
        if self.reference.scale is None:
            return RELATIVE[x.dtype.name] * np.abs(truth)
        return np.broadcast_to(
            ABSOLUTE[x.dtype.name] * self._on_all_pairs(self.reference.scale, x, y), truth.shape
        )

    def check_matrix(self, found, x, y):
        assert found.dtype == x.dtype
        assert_within(found, self.matrix(x, y), self.allowed_error(x, y))

    def check_neighbours(self, found, x, y, allowed=True):
        """`found` holds the true neighbours among the `allowed` pairs, in order, with accurate values."""
        values, indices = found
        assert (values.dtype, indices.dtype) == (x.dtype, np.int64)
        truth, error = self.matrix(x, y), self.allowed_error(x, y)
        allowed = np.broadcast_to(allowed, truth.shape)
        assert (indices >= 0).all()
        assert np.take_along_axis(allowed, indices, -1).all()
        assert (np.diff(np.sort(indices)) > 0).all()
        chosen = np.take_along_axis(truth, indices, -1)
        assert_within(values, chosen, np.take_along_axis(error, indices, -1))
        best = np.sort(np.where(allowed, truth, np.nan))[..., : indices.shape[-1]]
        relative, absolute = SWAP[x.dtype.name]
        signed = self.name == "dot"
        slack = error.max(-1, keepdims=True) if signed else absolute * (self.reference.scale is not None)
        assert_within(chosen, best, relative * np.abs(best) + slack)
        assert_ordered(values, indices)


def assert_within(found, truth, error):
    assert found.shape == truth.shape
    with np.errstate(invalid="ignore"):
        right = (np.abs(found - truth) <= error) & np.isfinite(truth)
    right |= (found == truth) | (np.isnan(found) & np.isnan(truth))
    assert right.all(), (
        f"{np.sum(~right)} wrong at {np.argwhere(~right)[0]}: {found[~right][:3]}, not {truth[~right][:3]}"
    )


def assert_ordered(values, indices):
    """By value with NaN last, and then by index."""
    order = np.lexsort((indices, values), axis=-1)
    assert (order == np.arange(values.shape[-1])).all()


CASES = [Case(name, variant) for name, reference in REFERENCES.items() for variant in reference.variants]
every_case = pytest.mark.parametrize("case", CASES, ids=str)
# One of each kind of kernel: a plain fold, the two geometries, prepared rows, and packed bits.
main_cases = pytest.mark.parametrize(
    "case", [Case(name, {}) for name in ("manhattan", "euclidean", "cosine", "dot", "jaccard")], ids=str
)
