"""The offset and scales by which rows become int8 codes. Any would be right, and good ones bound tightly."""

from __future__ import annotations

import hashlib
import math
import struct

import numpy as np

from xpdist._base.arrays import Array, to_numpy
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.prefilter.own_codes import has_own_codes
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.tasks import address_of, kernel_parameters
from xpdist._engines.job import Job
from xpdist._ir.nodes import ROW_A, walk
from xpdist._ir.tiling import Side
from xpdist._llvm.native import address


class Quantiser:
    """It owns the memory to which its `settings` point."""

    def __init__(self, job: Job, centre: Array, factors: Array, scale: Array) -> None:
        self.arrays, self._formula, self._parameters = (
            (centre, factors, scale),
            job.formula,
            kernel_parameters(job),
        )
        addresses = address_of(self._parameters), address(centre), address(factors)
        self.settings = struct.pack("3qd", *addresses, scale[0])
        """The record that `encode_kernel` takes."""


def fit_quantiser(program: Program, job: Job, y: Array) -> Quantiser:
    """For a corpus (m, d). Only a measure of differences allows an offset or scales."""
    tiling, common_scale = program.tiling, 1.0
    offset, scales = np.zeros(y.shape[1], job.dtype), np.ones(y.shape[1], job.dtype)
    # A row that is its own code can take off only a centre in its own units.
    if tiling.geometry == "difference" and (tiling.b.vectors == (ROW_A,) or not has_own_codes(program)):
        sample = _sample(program, kernel_parameters(job), y, job.max_memory)
        offset = _median_of_medians(sample)
        if tiling.weight is not None:
            scales = np.sqrt(to_numpy(job.formula.parameters[tiling.weight]))
        if tiling.is_length:
            common_scale = _common_scale(sample[:: math.isqrt(len(sample))], offset, scales)
            scales = scales * common_scale
    return Quantiser(job, offset, scales, np.array([common_scale]))


def digest(program: Program, job: Job) -> int:
    """Stands for all that the codes of given rows depend on, besides the quantiser."""
    tiling, parameters = program.tiling, job.formula.parameters
    nodes = walk([*tiling.b.vectors, *program.row_reductions])
    places = {each: place for place, each in enumerate(nodes)}
    graph = [(each.op, each.label, [places[argument] for argument in each.args]) for each in nodes]
    # A sum over a row rounds differently in vectors of another width, and so does the row that it scales.
    rounding = (program.row_lanes, program.machine.has_fma) if program.row_reductions else None
    hashed = hashlib.sha256(repr((job.dtype, tiling.geometry, tiling.is_length, graph, rounding)).encode())
    for name in sorted(parameters):
        hashed.update(to_numpy(parameters[name]).astype("<f8").tobytes())
    return int.from_bytes(hashed.digest()[:8], "little", signed=True)


def _sample(program: Program, parameters: bytes, y: Array, memory: int) -> Array:
    """Evenly spaced rows, as the measure prepares them. Their number is a power of three."""
    (m, d), count, dtype = y.shape, tuning.QUANTISER_SAMPLE, program.graph.dtype
    # The medians make several copies of the sample.
    while count > max(min(memory // (8 * d * program.real.size), m), 1):
        count //= 3
    stride = m // count
    if program.uses_rows(program.tiling.b):
        return y[::stride][:count]
    sample, scalars = np.empty((count, d), dtype), np.empty(len(program.row_reductions) * count, dtype)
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
