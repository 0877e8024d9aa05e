"""The elementary functions of the kernels, against NumPy in higher precision."""

import numpy as np
import pytest
from support.processors import engine_for

from xpdist._llvm import elementary
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import address
from xpdist._llvm.values import F32, F64

TRUTHS = {name: getattr(np, name) for name in ("exp", "log", "log1p", "sin", "cos", "tanh")} | {
    "asin": np.arcsin
}
MOST_ULP = 4


def run(processor, function, *arguments):
    """The results with the widest vectors, having checked that scalars give the same."""
    machine, dtype = engine_for(processor).machine, arguments[0].dtype
    kind, builder = F32 if dtype == np.float32 else F64, Builder(machine, "function")
    sources, target, count = (
        [builder.pointer(kind) for _ in arguments],
        builder.pointer(kind),
        len(arguments[0]),
    )
    for row, lanes in enumerate((machine.vector_bytes // kind.size, 1)):
        with builder.loop(0, count, lanes) as place:
            target[place + row * count] = function(*(source.load(place, lanes) for source in sources))
    results = np.empty((2, count), dtype)
    builder.finish().run(*map(address, arguments), address(results))
    np.testing.assert_array_equal(results[0], results[1])
    return results[0]


def arguments_of_every_size(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [
        0,
        1,
        0.5,
        0.75,
        1.5,
        2,
        np.inf,
        np.nan,
        info.max,
        info.smallest_normal,
        info.smallest_subnormal,
    ]
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 3000))
    near = [rng.uniform(0, top, 1500) for top in (1, 4, 100, 800, 1e4)]
    values = np.concatenate(
        [special, sizes, *near, np.arange(1, 1000) * np.pi / 2, 1 + 2.0 ** -np.arange(60)]
    )
    return np.resize(np.concatenate([values, -values]), 24000).astype(dtype)


def ulp_errors(found, function, *arguments):
    wider = np.float64 if found.dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        truth = function(*(argument.astype(wider) for argument in arguments))
        rounded = truth.astype(found.dtype)
        ordinary = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary])
        return np.abs(found - truth)[ordinary] / np.spacing(
            np.minimum(np.abs(rounded[ordinary]), np.finfo(found.dtype).max / 1.5)
        )


@pytest.mark.parametrize("processor", ["host", "baseline"])
@pytest.mark.parametrize("name", TRUTHS)
def test_function_is_right_to_a_few_ulp(processor, name, dtype):
    x = arguments_of_every_size(dtype)
    assert ulp_errors(run(processor, getattr(elementary, name), x), TRUTHS[name], x).max() <= MOST_ULP


@pytest.mark.parametrize("processor", ["host", "baseline"])
def test_power_is_right_to_a_few_ulp(processor, dtype):
    powers = np.array([1.7, 1 / 1.7, 0.01, -2.3, 0, 40.5, np.inf, -np.inf], dtype)
    x = np.abs(arguments_of_every_size(dtype))
    found = run(processor, elementary.power, np.tile(x, len(powers)), np.repeat(powers, len(x)))
    for p, results in zip(powers, found.reshape(len(powers), -1), strict=True):
        assert ulp_errors(results, np.power, x, p).max() <= (MOST_ULP + 1.5 * abs(p) if np.isfinite(p) else 0)


def test_power_of_a_negative_number_is_nan(dtype):
    x = np.resize(np.array([-1, -2.5, -1e-30, -np.inf], dtype), 16)
    assert np.isnan(run("host", elementary.power, x, np.full_like(x, 1.7))).all()
