"""Both directions of `squareform`, each in one launch."""

from __future__ import annotations

import math

from xpdist._base.arrays import Array, dtype_name
from xpdist._engines.gpu.compiling import Kernel
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels import squareform
from xpdist._engines.gpu.shapes import triangle_tiles


def squared(gpu: Gpu, condensed: Array, n: int) -> Array:
    """Symmetric matrices with a zero diagonal, from contiguous condensed ones."""
    return _moved(gpu, squareform.to_square, condensed, tuple(condensed.shape[:-1]), (n, n), n)


def condensed(gpu: Gpu, square: Array) -> Array:
    """The entries above the diagonals of contiguous matrices."""
    *lead, _, n = square.shape
    return _moved(gpu, squareform.to_condensed, square, tuple(lead), (math.comb(n, 2),), n)


def _moved(
    gpu: Gpu, kernel: Kernel, source: Array, lead: tuple[int, ...], each: tuple[int, ...], n: int
) -> Array:
    out = gpu.empty(lead + each, dtype_name(source.dtype))
    programs, settings = triangle_tiles(math.prod(lead), n)
    gpu.launch(gpu.stream(), kernel, programs, (source, out, n), settings)
    return out
