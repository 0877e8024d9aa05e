"""What the screen measures rows from. Any frame would be right, and a good one makes its bound tight."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.pairs import Corpus
from xpdist._ir.tiling import Side
from xpdist._llvm.native import address

SAMPLE_SIZES = 81, 27, 9, 3, 1
SPREAD_SAMPLE = 9


class Frame(NamedTuple):
    settings: Host
    """As `encode_kernel` takes them."""
    owners: object
    """Of the memory that they point to."""


def frame_of(load: Workload, corpus: Corpus) -> Frame:
    return corpus.derived("frame", lambda: _frame(load, to_numpy(corpus.rows)[0]))


def _frame(load: Workload, y: Host) -> Frame:
    """For a gap: a centre, each feature's factor, and the power of two in those that makes gaps near 1."""
    tiling, centre, factors, zoom = load.program.tiling, y, np.ones(load.d, y.dtype), 1.0
    if tiling.geometry == "gap":
        sample = _sample(load, y)
        centre = _middle(sample)
        if tiling.weight is not None:
            factors = np.sqrt(to_numpy(load.job.formula.parameters[tiling.weight]))
        if tiling.is_length:
            zoom = _zoom(sample[:: max(len(sample) // SPREAD_SAMPLE, 1)], centre, factors)
            factors = factors * zoom
    settings = struct.pack("3qd", load.parameters_address, address(centre), address(factors), zoom)
    return Frame(np.frombuffer(settings, np.uint8), (load, centre, factors))


def _sample(load: Workload, y: Host) -> Host:
    """Evenly spaced rows, as the measure prepares them."""
    program, (m, d) = load.program, y.shape
    most = min(max(load.job.max_memory // (8 * y[0].nbytes), 1), m)
    count = next(size for size in SAMPLE_SIZES if size <= most)
    stride = m // count
    if program.uses_rows(program.tiling.b):
        return y[::stride][:count]
    sample, folds = np.empty((count, d), y.dtype), np.empty(len(program.row_reductions) * count, y.dtype)
    planes = prologue_kernel(program, Side(program.tiling.b.planes, program.row_reductions))
    planes.run(load.parameters, d, count, address(y), stride * d, 0, address(sample), address(folds), count)
    return sample


def _middle(sample: Host) -> Host:
    """Medians of three, and of three of those and so on, which a few giant or undefined rows do not move."""
    while third := len(sample) // 3:
        a, b, c = sample[:third], sample[third : 2 * third], sample[2 * third :]
        sample = np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))
    return np.where(np.isfinite(sample[0]), sample[0], 0)


def _zoom(sample: Host, centre: Host, factors: Host) -> float:
    with np.errstate(all="ignore"):
        spread = float(np.sort(np.abs((sample - centre) * factors).max(axis=1))[len(sample) // 2])
        if not 0 < spread < math.inf:
            return 1.0
        widest = np.finfo(centre.dtype).maxexp - 2
        wanted = 2.0 ** min(max(-math.frexp(spread)[1], -widest), widest)
        # A factor must not lose digits to underflow, nor overflow.
        return wanted if (factors * wanted / wanted == factors).all() else 1.0
