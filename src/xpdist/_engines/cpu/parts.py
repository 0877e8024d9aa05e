"""Cutting a matrix into the parts that tasks fill."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.matrix.call import MatrixLayout


class Part(NamedTuple):
    first_batch: int
    last_batch: int
    top: int
    bottom: int
    left: int
    right: int


class Grain(NamedTuple):
    """Parts are best a multiple of `rows` high and of `columns` wide, and are at most `band` high."""

    rows: int
    columns: int
    band: int


def computed_pairs(n: int, m: int, layout: MatrixLayout) -> int:
    return n * m if layout is MatrixLayout.FULL else n * (n + 1) // 2


def parts(
    extent: tuple[int, int, int], layout: MatrixLayout, pairs: int, grain: Grain, threads: int
) -> Iterator[Part]:
    """Each computes about this many `pairs`.

    Neighbours in this order are in different bands, so that threads fault in different pages.
    """
    batches, n, m = extent
    together = max(pairs // computed_pairs(n, m, layout), 1)
    bands = list((_rectangles if layout is MatrixLayout.FULL else _trapezia)(n, m, pairs, grain))
    groups = (
        itertools.zip_longest(*bands[first : first + threads]) for first in range(0, len(bands), threads)
    )
    cells = [cell for group in groups for turn in group for cell in turn if cell is not None]
    for batch in range(0, batches, together):
        for cell in cells:
            yield Part(batch, min(batch + together, batches), *cell)


_Band = list[tuple[int, int, int, int]]


def _band(top: int, bottom: int, left: int, right: int, cuts: float, grain: Grain) -> _Band:
    width = ceil_div(right - left, max(round(cuts), 1) * grain.columns) * grain.columns
    return [(top, bottom, start, min(start + width, right)) for start in range(left, right, width)]


def _rectangles(n: int, m: int, pairs: int, grain: Grain) -> Iterator[_Band]:
    """Each part prepares its own rows and columns, of which a square has the fewest."""
    most = min(max(math.isqrt(pairs), ceil_div(pairs, m)), ceil_div(pairs, min(grain.columns, m)), grain.band)
    fewest, count = ceil_div(n, most), ceil_div(n * m, pairs)
    # The count is a multiple of the threads, and any other would leave some of them idle.
    bands = next((bands for bands in range(fewest, 2 * fewest + 2) if count % bands == 0), fewest)
    height = min(ceil_div(n, bands * grain.rows) * grain.rows, grain.band)
    for top in range(0, n, height):
        yield _band(top, min(top + height, n), 0, m, ceil_div(count, ceil_div(n, height)), grain)


def _trapezia(n: int, m: int, pairs: int, grain: Grain) -> Iterator[_Band]:
    """Bands grow as they get shorter, and are cut only where they would otherwise be flat."""
    top, side = 0, math.isqrt(pairs)
    while width := n - top:
        whole = width - math.isqrt(max(width * width - 2 * pairs, 0))
        height = ceil_div(whole if 2 * whole >= side else side, grain.rows) * grain.rows
        height = min(height, grain.band, width)
        yield _band(top, top + height, top, m, height * (width - height / 2) / pairs, grain)
        top += height


def pairs_in(part: Part, layout: MatrixLayout) -> int:
    """How many entries of the result the part fills."""
    height, width = part.bottom - part.top, part.right - part.left

    def above(shift: int) -> int:
        """Entries with column >= row + shift, as a sum of triangles."""
        return sum(
            row_sign * column_sign * math.comb(max(column - row - shift + 1, 0), 2)
            for row, row_sign in ((part.top, 1), (part.bottom, -1))
            for column, column_sign in ((part.right, 1), (part.left, -1))
        )

    mirrored = layout is MatrixLayout.MIRRORED
    count = height * width if layout is MatrixLayout.FULL else above(1) + above(0) * mirrored
    return count * (part.last_batch - part.first_batch)
