"""Packing by the kernel, and unpacking, give what NumPy does."""

import sys

import numpy as np
import pytest
from support.processors import before_a_guard_page, use_processor

import xpdist as xd
from xpdist._inputs import packing
from xpdist._inputs.rows import ArrayRows


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("processor", ["host", "avx2"])
@pytest.mark.parametrize("bitorder", ["big", "little"])
def test_rows_of_any_length_both_ways(monkeypatch, processor, bitorder):
    use_processor(monkeypatch, processor)
    monkeypatch.setattr(packing, "LEAST_COMPILED", 1)
    for d in (*range(1, 18), 63, 64, 65, 166, 256):
        x = before_a_guard_page(np.random.default_rng(d).random((2, 11, d)) < 0.6)
        truth = before_a_guard_page(np.packbits(x, axis=-1, bitorder=bitorder))
        np.testing.assert_array_equal(ArrayRows(x, "x").packed(bitorder), truth, strict=True)
        np.testing.assert_array_equal(xd.Bits(truth, d, bitorder=bitorder).unpack(), x, strict=True)


@pytest.mark.parametrize(
    "kind", ["bool", "uint8", "int16", "longlong", "float16", "float32", "float64", ">f4"]
)
def test_any_value_but_zero_is_a_set_bit(kind):
    values = [0, -0.0, 1, np.nan, -np.inf, 1e-40] if "f" in kind else [0, 0, 1, 2, -128, 256]
    x = np.random.default_rng(0).choice(values, (20_011, 123))
    x = (x if "f" in kind else x.astype(int)).astype(kind)
    with xd.config(threads=3):
        bits = xd.pack_bits(x)
        np.testing.assert_array_equal(bits.packed, np.packbits(x != 0, axis=1), strict=True)
        np.testing.assert_array_equal(bits.unpack(), x != 0, strict=True)


def test_large_rows_stay_in_their_library(backend):
    x = np.random.default_rng(0).random((3000, 99)) < 0.3
    bits = xd.pack_bits(backend.asarray(x, "bool"))
    np.testing.assert_array_equal(backend.numpy(bits.packed), np.packbits(x, axis=1))
    np.testing.assert_array_equal(backend.numpy(bits.unpack()), x)
