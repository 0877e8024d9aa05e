"""A custom measure means what it would mean in NumPy, or is refused."""

import numpy as np
import pytest

import xpdist as xd

X = np.array([[2.5, 0, 1.25, -0.5], [-3.75, 1, 0, 7.125], [0.375, -2, 5.5, 3]])
Y = np.array([[3.75, 1, 1.875, 0.25], [0, -1.5, 6, -7.5]])
MASK = np.array([True, False, True, True])


def whole(xp, a):
    return xp.astype(a, xp.int64)


def doubled_through_another_name(xp, a, b):
    gap = other_name = a - b
    other_name *= 2
    return xp.abs(gap)


TRACED = {
    "bool": lambda xp, a, b: xp.astype(a, bool) != xp.astype(b, np.bool_),
    "asarray": lambda xp, a, b: xp.asarray(a, dtype=xp.bool) ^ xp.asarray(b, dtype="?"),
    "int": lambda xp, a, b: xp.abs(xp.astype(a, int) - xp.asarray(b, dtype=np.int64)),
    "no negative zero": lambda xp, a, b: (1 / whole(xp, a) > 0) & (1 / -whole(xp, b) > 0),
    "dtype of an integer": lambda xp, a, b: xp.astype(a, (whole(xp, b) * 2).dtype) * b,
    "dtype of a quotient": lambda xp, a, b: xp.astype(a, (whole(xp, b) / 2).dtype) * b,
    "dtype of a comparison": lambda xp, a, b: xp.astype(a, (a < b).dtype) * b,
    "dtype tests": lambda xp, a, b: (
        a * b * (a.dtype == np.float64) + (b.dtype == xp.float32) + a.dtype.itemsize
    ),
    "issubdtype": lambda xp, a, b: a - b if np.issubdtype(a.dtype, np.floating) else a + b,
    "finfo": lambda xp, a, b: a * b + xp.finfo(np.float32).bits,
    "full_like": lambda xp, a, b: xp.full_like(whole(xp, a), 2.5) * b + xp.full_like(a > b, 3),
    "ones_like": lambda xp, a, b: ~xp.ones_like(a, dtype=xp.bool) | (a > b),
    "boolean products": lambda xp, a, b: ~((a > 0) * (b > 0)) ^ xp.maximum(a > 1, b > 1),
    "counts": lambda xp, a, b: xp.astype(a > 0, float) + (b > 0) + xp.astype(a > b, int),
    "mask": lambda xp, a, b: MASK & (a > b),
    "trunc": lambda xp, a, b: xp.trunc(a) * b,
    "NaN bound": lambda xp, a, b: xp.isnan(xp.clip(a, xp.sqrt(b), None)),
    "computed exponent": lambda xp, a, b: (a - b) ** (xp.ones_like(a) * 3),
    "infinite exponent": lambda xp, a, b: ((a - b) / 99) ** xp.inf,
    "floor division": lambda xp, a, b: a // 2 + b % 2,
    "whole division": lambda xp, a, b: xp.astype(a, (whole(xp, a) % 3).dtype) + whole(xp, a) // whole(xp, b),
    "numbers as arguments": lambda xp, a, b: (
        xp.hypot(a, 2) + xp.atan2(1, b) + xp.real(a) * xp.conj(b) + 7 % (a + 9)
    ),
    "in place": doubled_through_another_name,
}
UNTRACED = {
    "xor": lambda xp, a, b: whole(xp, a) ^ whole(xp, b),
    "invert": lambda xp, a, b: ~whole(xp, a) & (whole(xp, b) | 2),
    "int8": lambda xp, a, b: xp.astype(a, xp.int8) * xp.astype(b, xp.int8) * 50,
    "float32": lambda xp, a, b: xp.astype(a * 0.1, xp.float32) - xp.astype(b, xp.float32),
    "shape": lambda xp, a, b: (a - b) / a.shape[-1],
}


def expected(term, x=X, y=Y):
    with np.errstate(all="ignore"):
        return np.array([[term(np, a, b).sum(dtype=float) for b in y] for a in x])


@pytest.mark.parametrize("name", [*TRACED, *UNTRACED])
def test_terms_give_what_numpy_gives(backend, name):
    term, x, y = (TRACED | UNTRACED)[name], backend.asarray(X), backend.asarray(Y)
    assert xd.explain(x, y, xd.custom(term)).engine == (backend.engine if name in TRACED else "portable")
    found = xd.cdist(x, y, xd.custom(term), engine=None if name in TRACED else "portable")
    np.testing.assert_allclose(backend.numpy(found), expected(term), rtol=1e-12)


def test_a_wider_cast_is_made():
    measure = xd.custom(lambda xp, a, b: (xp.astype(a, float) + 1e9) - (xp.astype(b, float) + 1e9))
    assert xd.paired(np.float32([3]), np.float32([1]), measure) == 2


def test_a_cast_to_integers_passes_no_gradient():
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y, requires_grad=True)
    measure = xd.custom(lambda xp, a, b: xp.astype(a, int) * b * (a.dtype == torch.float64))
    xd.cdist(x, y, measure).sum().backward()
    assert not x.grad.any()
    np.testing.assert_array_equal(y.grad, np.tile(np.trunc(X).sum(0), (2, 1)))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
@pytest.mark.parametrize("term", [lambda xp, a, b: a ^ b, lambda xp, a, b: a & ~b])
def test_bitwise_operators_read_rows_of_booleans_and_integers(dtype, term):
    rows = np.array([[0, 1, 6, 2**60 + 1], [1, 1, 3, 2**60 + 2], [0, 0, 200, 2**60]]).astype(dtype)
    measure, truth = xd.custom(term), expected(term, rows, rows)
    assert xd.explain(rows, metric=measure).engine == ("cpu" if dtype == "bool" else "portable")
    np.testing.assert_array_equal(xd.cdist(rows, metric=measure), truth)
    np.testing.assert_array_equal(xd.knn(rows, rows, k=3, metric=measure).values, np.sort(truth))


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        (lambda xp, a, b: a ^ b, TypeError, "on floats"),
        (lambda xp, a, b: ~(a - b), TypeError, "on floats"),
        (lambda xp, a, b: (a > 0) + (b > 0), TypeError, "adds two booleans"),
        (lambda xp, a, b: a / xp.sum(a) - b, ValueError, "keepdims=True"),
        (lambda xp, a, b: a / xp.sum(a, axis=-1) - b, ValueError, "keepdims=True"),
        (lambda xp, a, b: a - xp.max(b, axis=0, keepdims=True), ValueError, "axis=-1"),
        (lambda xp, a, b: a / np.linalg.norm(a) - b, ValueError, "many pairs at once"),
        (lambda xp, a, b: (a - b) / len(a), ValueError, r"a\.shape\[-1\]"),
        (lambda xp, a, b: a if a[0] > b[0] else b, ValueError, "xp.where"),
    ],
)
def test_what_would_change_its_meaning_is_refused(term, error, message):
    with pytest.raises(error, match=message):
        xd.cdist(X, Y, xd.custom(term))
