"""Every call against the reference, on random shapes, strides, dtypes, memory limits and special values."""

import numpy as np
import pytest
from support.cases import Case, assert_ordered, assert_within

import xpdist as xd

SIZES = (1, 2, 3, 5, 16, 17, 33, 64, 65, 90)
WIDTHS = (1, 2, 3, 7, 11, 16, 33)
# The dtype that rows are given in, and the one that they are worked in.
DTYPES = (("float32", "float32"),) * 3 + (("int16", "float32"), ("float64", "float64"), ("int64", "float64"))


def with_special_rows(rng, rows):
    for row in rng.integers(rows.shape[-2], size=rng.integers(5)):
        other, feature = rows[..., rng.integers(rows.shape[-2]), :], rng.integers(rows.shape[-1])
        rows[..., row, :] = (other, other * (1 + 2**-18), 0, other * 1e25, other * 1e-25)[rng.integers(5)]
        if rng.random() < 0.3:
            rows[..., row, feature] = rng.choice([np.nan, np.inf, -np.inf, -0.0])
    return np.where(np.isfinite(rows) & ((np.abs(rows) > 1e30) | (np.abs(rows) < 1e-30)), 0, rows)


def laid_out(rng, backend, rows):
    """The same values, perhaps as a view with other strides."""
    return (
        lambda: backend.asarray(rows),
        lambda: backend.asarray(np.swapaxes(rows, -1, -2)).mT,
        lambda: backend.asarray(np.repeat(rows, 2, axis=-1))[..., 1::2],
        lambda: backend.asarray(np.repeat(rows, 3, axis=-2))[..., ::3, :],
    )[rng.integers(4)]()


class Trial:
    def __init__(self, backend, case, seed, sizes=SIZES, widths=WIDTHS, special=with_special_rows):
        self.rng = rng = np.random.default_rng(seed)
        given, worked = DTYPES[rng.integers(len(DTYPES))]
        (n, m), d = rng.choice(sizes, 2), rng.choice(widths)
        leads = (((), ()),) * 4 + (((2,), (2,)), ((), (3,)), ((2, 1), (2,)))
        shapes = ((*lead, count, d) for lead, count in zip(leads[rng.integers(7)], (n, m), strict=True))
        drawn = case.draw("float64", *shapes, seed=seed)
        drawn = [(special(rng, rows) if given == worked else rows * 3).astype(given) for rows in drawn]
        self.backend, self.case = backend, case
        self.x, self.y = (rows.astype(worked) for rows in drawn)
        self.given = [laid_out(rng, backend, rows) for rows in drawn]
        self.keywords = case.keywords(self.x) | {"max_memory": (None, 2**17, 2**20)[rng.integers(3)]}

    def call(self, function, *operands, **request):
        return self.backend.numpy(function(*operands, **request, **self.keywords))

    def check_matrices(self):
        case, x, y = self.case, self.x, self.y
        case.check_matrix(self.call(xd.cdist, *self.given), x, y)
        case.check_matrix(self.call(xd.cdist, self.given[1]), y, y)
        upper = (..., *np.triu_indices(x.shape[-2], 1))
        truth, error = case.matrix(x, x)[upper], case.allowed_error(x, x)[upper]
        assert_within(self.call(xd.pdist, self.given[0]), truth, error)

    def check_searches(self):
        case, x, y, rng = self.case, self.x, self.y, self.rng
        n, m = x.shape[-2], y.shape[-2]
        case.check_neighbours(self.call(xd.knn, *self.given, k=int(rng.integers(m)) + 1), x, y)
        if m > 1:
            found = self.call(xd.knn, self.given[1], k=int(rng.integers(min(m - 1, 9))) + 1)
            case.check_neighbours(found, y, y, ~np.eye(m, dtype=bool))
        mask = (rng.random((n, m)) < 0.6) | (np.arange(m) == 0)
        index = xd.Index(self.given[1][..., : m // 2, :], **self.keywords)
        index.add(self.given[1][..., m // 2 :, :])
        found = index.knn(self.given[0], k=int(mask.sum(axis=1).min()), mask=mask)
        case.check_neighbours(self.backend.numpy(found), x, y, mask)
        if x.ndim == y.ndim == 2:
            self._check_within()

    def _check_within(self):
        exact = self.call(xd.paired, self.given[0][:, None, :], self.given[1][None, ...])
        self.case.check_matrix(exact, self.x, self.y)
        radius = np.nan_to_num(np.sort(exact, axis=None)[self.rng.integers(exact.size) // 4])
        values, indices, offsets = self.call(xd.within, *self.given, radius=float(radius))
        for row, start, stop in zip(exact, offsets, offsets[1:], strict=False):
            np.testing.assert_array_equal(np.sort(indices[start:stop]), np.flatnonzero(row <= radius))
            np.testing.assert_array_equal(values[start:stop], row[indices[start:stop]])
            assert_ordered(values[start:stop], indices[start:stop])


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "cosine", "jaccard"])
@pytest.mark.skip_backends("strict-no-float64", reason="the results must be float64")
def test_random_problems(backend, name):
    slow = backend.name == "triton-interpreter"
    for seed in range(2 if slow else 10):
        trial = Trial(backend, Case(name, {}), [seed, len(name)], SIZES[:6] if slow else SIZES)
        trial.check_matrices()
        trial.check_searches()
