"""A model of the rounding of tensor cores, and hard rows for the GPU's kernels."""

import numpy as np
import pytest

from support.backends import BACKENDS, selected

on_gpu_engine = pytest.mark.parametrize(
    "backend", [name for name in selected() if BACKENDS[name].engine == "gpu"], indirect=True
)


# For each generation: a compute capability, the products in one addition, and its fraction bits.
TENSOR_CORES = {
    "ampere": (80, 8, 24),
    "hopper": (90, 16, 25),
    "blackwell": (100, 16, 25),
    "rtx 50": (120, 16, 25),
}


def _exponents(values, dtype):
    """Subnormal numbers have the least normal exponent, and zeros take no part in alignment."""
    return np.where(values == 0, -999, np.maximum(np.frexp(values)[1] - 1, np.finfo(dtype).minexp))


def _truncated(values, exponent):
    return np.ldexp(np.trunc(np.ldexp(values, -exponent)), exponent)


def truncating_product(a, b, total, width, bits):
    """``total + a @ b`` as tensor cores compute it, `width` products at a time."""
    a_exponents, b_exponents = _exponents(a, a.dtype), _exponents(b, b.dtype)
    a, b, total = (each.astype("float64") for each in (a, b, total))
    for start in range(0, len(b), width):
        some = slice(start, start + width)
        largest = (a_exponents[:, some, None] + b_exponents[some]).max(1)
        last_bit = np.maximum(largest, _exponents(total, "float32")) - bits
        products = _truncated(a[:, some, None] * b[some], last_bit[:, None])
        total = _truncated(total, last_bit) + products.sum(1)
        total = _truncated(total, _exponents(total, "float32") - 23)
    return total.astype("float32")


def _changes(rows):
    """Which rows differ from the one before."""
    return np.r_[True, (rows[1:] != rows[:-1]).any(1)]


def round_as(monkeypatch, generation):
    """Makes Triton's interpreter pass for that generation of GPU, and round its products in the same way."""
    from triton.runtime import interpreter

    from support.interpreter import ENGINE

    capability, width, bits = TENSOR_CORES[generation]

    def create_dot(builder, a, b, total, *_):
        # Most of a tile is padding, whose repeated rows and columns are computed only once.
        down, across = _changes(np.c_[a.data, total.data]), _changes(np.r_[b.data, total.data].T)
        found = truncating_product(a.data[down], b.data[:, across], total.data[down][:, across], width, bits)
        return interpreter.TensorHandle(found[down.cumsum() - 1][:, across.cumsum() - 1], total.dtype.scalar)

    monkeypatch.setattr(ENGINE.gpu, "capability", capability)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)


def _clusters(rng, rows, count, spread, ordered=False):
    labels = rng.integers(count, size=len(rows))
    return rng.normal(size=(count, rows.shape[1]))[np.sort(labels) if ordered else labels] + spread * rows


def _with_row(factor):
    return lambda rng, rows: rows * np.where(np.arange(len(rows)) % 97 == 0, factor, 1)[:, None]


def _with_value(value):
    return lambda rng, rows: np.where(rng.random(rows.shape) < 0.03 / rows.shape[1], value, rows)


HARD = {
    "offset": lambda rng, rows: rows + 3000,
    "few tight clusters": lambda rng, rows: _clusters(rng, rows, 2, 1e-3),
    "many tight clusters": lambda rng, rows: _clusters(rng, rows, 150, 1e-3),
    "sorted clusters": lambda rng, rows: _clusters(rng, rows, 5, 0.1, ordered=True),
    "equal rows": lambda rng, rows: rows[:1] + 0 * rows,
    "giant rows": _with_row(1e17),
    "tiny rows": _with_row(1e-17),
    "empty rows": _with_row(0),
    "giant column": lambda rng, rows: rows * np.where(np.arange(rows.shape[1]) == 1, 1e6, 1),
    "tiny scale": lambda rng, rows: rows * 1e-17,
    "huge scale": lambda rng, rows: rows * 1e17,
    "nan": _with_value(np.nan),
}


def hard_rows(kind, n, m, d):
    """Queries and a corpus in float32, drawn together."""
    rng = np.random.default_rng(3)
    rows = HARD[kind](rng, rng.normal(size=(n + m, d))).astype("float32")
    queries = np.isin(np.arange(n + m), np.linspace(0, n + m - 1, n).astype(int))
    return rows[queries], rows[~queries]
