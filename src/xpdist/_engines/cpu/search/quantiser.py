"""The offset and scales by which rows become int8 codes. Any would be right, and good ones bound tightly."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, to_numpy
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.tasks import address_of, kernel_parameters
from xpdist._engines.job import Job
from xpdist._ir.tiling import Side
from xpdist._llvm.native import address


class Quantiser(NamedTuple):
    settings: bytes
    """The record that `encode_kernel` takes."""
    owners: object
    """Whatever owns the memory to which the settings point."""


def fit_quantiser(program: Program, job: Job, y: Array) -> Quantiser:
    """For a corpus (m, d). Only a measure of differences allows an offset or scales."""
    tiling, parameters = program.tiling, kernel_parameters(job)
    offset, scales, common_scale = y, np.ones(y.shape[1], y.dtype), 1.0
    if tiling.geometry == "difference":
        sample = _sample(program, parameters, y, job.max_memory)
        offset = _median_of_medians(sample)
        if tiling.weight is not None:
            scales = np.sqrt(to_numpy(job.formula.parameters[tiling.weight]))
        if tiling.is_length:
            common_scale = _common_scale(sample[:: math.isqrt(len(sample))], offset, scales)
            scales = scales * common_scale
    settings = struct.pack("3qd", address_of(parameters), address(offset), address(scales), common_scale)
    return Quantiser(settings, (job.formula, parameters, offset, scales))


def _sample(program: Program, parameters: bytes, y: Array, memory: int) -> Array:
    """Evenly spaced rows, as the measure prepares them. Their number is a power of three."""
    (m, d), count = y.shape, tuning.QUANTISER_SAMPLE
    # The medians make several copies of the sample.
    while count > max(min(memory // (8 * y[0].nbytes), m), 1):
        count //= 3
    stride = m // count
    if program.uses_rows(program.tiling.b):
        return y[::stride][:count]
    sample, scalars = np.empty((count, d), y.dtype), np.empty(len(program.row_reductions) * count, y.dtype)
    prologue = prologue_kernel(program, Side(program.tiling.b.vectors, program.row_reductions))
    prologue.run(parameters, d, count, address(y), stride * d, 0, address(sample), address(scalars), count)
    return sample


def _median_of_medians(sample: Array) -> Array:
    """Medians of three, and of three of those and so on, which a few giant or undefined rows do not move."""
    while third := len(sample) // 3:
        a, b, c = sample[:third], sample[third : 2 * third], sample[2 * third :]
        sample = np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))
    return np.where(np.isfinite(sample[0]), sample[0], 0)


def _common_scale(sample: Array, offset: Array, scales: Array) -> float:
    """The power of two that brings the largest entry of a typical row near 1."""
    with np.errstate(all="ignore"):
        spread = float(np.sort(np.abs((sample - offset) * scales).max(axis=1))[len(sample) // 2])
        if not 0 < spread < math.inf:
            return 1.0
        widest = np.finfo(offset.dtype).maxexp - 2
        wanted = 2.0 ** min(max(-math.frexp(spread)[1], -widest), widest)
        # A scale must not lose digits to underflow, nor overflow.
        return wanted if (scales * wanted / wanted == scales).all() else 1.0
