"""Cutting a result into tiles, and putting it together from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from xpdist._base.arrays import Array, Namespace, is_writable
from xpdist._engines.job import Job

Tile = Callable[[slice, slice], Array]
"""The values (batches, rows, columns) for some rows of x and some rows of y."""


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    """Consecutive slices of at most `step`. An empty range has one, so that results keep their shape."""
    step = max(step, 1)
    for first in range(start, max(stop, start + 1), step):
        yield slice(first, min(first + step, stop))


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def length(span: slice) -> int:
    return span.stop - span.start


def concatenated(xp: Namespace, parts: Sequence[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=axis)


def mirrored(job: Job, square: Array) -> Array:
    """The upper triangle on both sides of the diagonal."""
    places = job.xp.arange(square.shape[-1], device=job.device)
    return job.xp.where(places[:, None] <= places, square, square.mT)


def assemble(
    job: Job,
    tile: Tile,
    shape: tuple[int, int, int],
    steps: tuple[int, int],
    *,
    symmetric: bool,
    out: Array | None,
) -> Array:
    """A matrix from its tiles. If it is `symmetric`, the lower triangle is a copy of the upper."""
    _, n, m = shape
    height, width = (min(steps),) * 2 if symmetric else steps
    if out is None and (job.tracked or not is_writable(job.xp) or (height >= n and width >= m)):
        bands = [[tile(rows, columns) for columns in spans(m, width)] for rows in spans(n, height)]
        whole = concatenated(job.xp, [concatenated(job.xp, band, axis=2) for band in bands], axis=1)
        return mirrored(job, whole) if symmetric else whole
    out = job.xp.empty(shape, dtype=job.real, device=job.device) if out is None else out
    for rows in spans(n, height):
        for columns in spans(m, width, rows.start if symmetric else 0):
            values = tile(rows, columns)
            out[:, rows, columns] = mirrored(job, values) if symmetric and rows == columns else values
            if symmetric and rows != columns:
                out[:, columns, rows] = values.mT
    return out


def assemble_condensed(job: Job, tile: Tile, shape: tuple[int, int], width: int, out: Array | None) -> Array:
    """The upper triangle of (batches, n, n), row by row, from tiles that are at most `width` on a side."""
    xp, (batches, n) = job.xp, shape
    # A band of rows is held with the places of its entries, and the steps that lead to them.
    height = min(job.max_memory // max(batches * n * 48, 1), width, max(n // 8, 64))

    def band(rows: slice) -> Array:
        values = concatenated(
            job.xp, [tile(rows, columns) for columns in spans(n, width, rows.start)], axis=2
        )
        own = xp.arange(length(rows), device=job.device)
        # Row r of the band starts (r + 1) * (r + 2) / 2 places later in the square than in the triangle.
        ends = (own + 1) * (values.shape[2] - 1) - own * (own + 1) // 2
        places = xp.arange(_above(n, rows.stop) - _above(n, rows.start), device=job.device)
        row = xp.searchsorted(ends, places, side="right")
        flat = xp.reshape(values, (batches, values.shape[1] * values.shape[2]))
        return xp.take(flat, places + (row + 1) * (row + 2) // 2, axis=1)

    if out is None and (job.tracked or not is_writable(xp)):
        return concatenated(job.xp, [band(rows) for rows in spans(n, height)], axis=1)
    out = xp.empty((batches, _above(n, n)), dtype=job.real, device=job.device) if out is None else out
    for rows in spans(n, height):
        out[:, _above(n, rows.start) : _above(n, rows.stop)] = band(rows)
    return out


def _above(n: int, rows: int) -> int:
    """How many entries above the diagonal of an n by n matrix lie in its first `rows` rows."""
    return rows * (2 * n - rows - 1) // 2
