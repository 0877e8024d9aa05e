"""Matrices and listed pairs: cutting them into tasks for the kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xpdist._engines.cpu.jit.native import address
from xpdist._engines.cpu.kernels.matrix import Layout, listed_kernel, pairwise_kernel, tiled_kernel
from xpdist._engines.cpu.kernels.panels import Panels
from xpdist._engines.cpu.kernels.sweep import band_bytes, shape_for
from xpdist._engines.cpu.kernels.tile import Shape
from xpdist._engines.cpu.results import Fill
from xpdist._engines.cpu.schedule import Schedule
from xpdist._engines.cpu.workload import BLOCK_BYTES, PAIRWISE_PENALTY, TINY, Host, Workload, even_step
from xpdist._engines.tiles import ceil_div

# Each band packs the columns again, which for this many rows costs about one part in fifty.
BAND_ROWS = 512
TASKS_A_THREAD = 8
# Each task prepares its own rows and columns, which for fewer pairs than this is much of its work.
LEAST_TASK = 2**16

_packed_arrays, _packed_rest = struct.Struct("3q").pack, struct.Struct("6q").pack


class Part(NamedTuple):
    first_batch: int
    last_batch: int
    top: int
    bottom: int
    left: int
    right: int


class _Tiles(NamedTuple):
    shape: Shape
    band_rows: int
    block_columns: int
    scratch: tuple[int, ...]


def matrix_filler(load: Workload, x: Sequence[int], y: Sequence[int], layout: Layout) -> Fill:
    """For operands of these shapes, with their batch axes."""
    batches, n, m, d, key = max(x[0], y[0]), x[1], y[1], load.d, (*x, *y, layout)
    if key not in load.job.decided:
        load.job.decided[key] = _schedule(load, batches, n, m, layout)
    steps = 0 if x[0] == 1 else n * d, 0 if y[0] == 1 else m * d
    return _filler(load, load.job.decided[key], *steps, layout, n, m)


def _filler(load: Workload, schedule: Schedule, *fields: int) -> Fill:
    rest, run = _packed_rest(*fields, load.d) + load.parameters, schedule.run
    return lambda x, y, out: run(_packed_arrays(x, y, out) + rest, load.job.advance)


def _schedule(load: Workload, batches: int, n: int, m: int, layout: Layout) -> Schedule:
    program, pair_work = load.program, load.program.work(load.d)
    size = batches * (n * (n - 1) // 2 if layout is Layout.CONDENSED else n * m)
    # A single pair repeats the folds over its own rows, which tiles do once.
    if size * pair_work <= TINY * (1 if program.row_folds else 4):
        return Schedule(program.machine, [(pairwise_kernel(program), (0, batches, 0, n, 0, m), size)], 0, 1)
    work = (size + batches * (n + m) * PAIRWISE_PENALTY) * pair_work
    tiles = _tiles_for(load, n, m, load.crew_for(work))
    if tiles is None:
        kernel, pair_work = pairwise_kernel(program), pair_work * PAIRWISE_PENALTY
        work = size * pair_work
    else:
        kernel = tiled_kernel(program, tiles.shape)
    threads = load.crew_for(work)
    count = threads * min(max(size // (threads * LEAST_TASK), 1), TASKS_A_THREAD)
    task_pairs = min(load.task_pairs(pair_work), ceil_div(size, count) if threads > 1 else batches * n * m)
    steps = (
        _pairwise_steps(load, n, m, task_pairs) if tiles is None else _tiled_steps(tiles, n, m, task_pairs)
    )
    parts = _parts((batches, n, m), (max(task_pairs // (n * m), 1), *steps), layout, threads)
    extra, scratch = ((), ()) if tiles is None else ((tiles.block_columns,), tiles.scratch)
    tasks = [(kernel, (*part, *extra), _pairs_in(part, layout)) for part in parts]
    return Schedule(program.machine, tasks, work, threads, scratch)


def _tiles_for(load: Workload, n: int, m: int, threads: int) -> _Tiles | None:
    """How to tile within the memory allowed, or None if tiles do not fit or would not pay."""
    program, room = load.program, load.job.max_memory // threads
    if program.plan.tiling is None or n < 4 or m < 3:
        return None
    flag, (planes, stats) = program.real.size, band_bytes(program.unguarded, load.d)
    for shape in (shape_for(program, m), shape_for(program, 1)):
        layout = Panels(program.unguarded, shape.width)
        panel, staging = layout.size(load.d), layout.staging_size(load.d, 0)
        fitting = (room // 2 - staging) // (panel + shape.width * flag)
        panels = min(max(BLOCK_BYTES // panel, 1), ceil_div(m, shape.width), fitting)
        rows = min(n, _band_rows(load, m, planes), room // 2 // (planes + stats + flag))
        if panels > 0 and rows > 0:
            columns = panels * shape.width
            scratch = rows * planes, rows * stats, panels * panel, staging, (rows + columns) * flag
            return _Tiles(shape, rows, columns, scratch)
    return None


def _band_rows(load: Workload, m: int, plane_bytes: int) -> int:
    if m <= BAND_ROWS:
        # Against so few columns, short bands would make tasks too short.
        return max(min(BAND_ROWS * BAND_ROWS // m, BLOCK_BYTES // max(plane_bytes, 1)), BAND_ROWS)
    # Cheap pairs wait for the result's fresh pages, which a short band finds still in the cache.
    return BAND_ROWS if load.program.work(load.d) > 96 else BAND_ROWS // 4


def _tiled_steps(tiles: _Tiles, n: int, m: int, pairs: int) -> tuple[int, int]:
    width = tiles.shape.width
    most = min(tiles.band_rows, max(math.isqrt(pairs), pairs // m), max(pairs // width, tiles.shape.height))
    height = min(even_step(n, most, tiles.shape.height), tiles.band_rows)
    return height, even_step(m, pairs // height, width)


def _pairwise_steps(load: Workload, n: int, m: int, pairs: int) -> tuple[int, int]:
    """The longer side is read once for each row of the shorter, so a part of it must stay in the cache."""
    cached_rows = max(2 * BLOCK_BYTES // (load.d * load.program.stored.size), 1)
    longer = min(max(n, m), pairs, pairs if min(n, m) == 1 else cached_rows)
    return (longer, pairs // longer) if n > m else (pairs // longer, longer)


def _parts(
    extent: tuple[int, int, int], steps: tuple[int, int, int], layout: Layout, threads: int
) -> Iterator[Part]:
    """Neighbours in this order are in different bands, so that threads fault in different pages."""
    (batches, n, m), (together, height, width) = extent, steps
    for batch in range(0, batches, together):
        for group in range(0, n, height * threads):
            for offset in range(0, m if layout is Layout.FULL else m - group, width):
                for top in range(group, min(group + height * threads, n), height):
                    left = offset if layout is Layout.FULL else top + offset
                    if left < m:
                        last = min(batch + together, batches)
                        yield Part(batch, last, top, min(top + height, n), left, min(left + width, m))


def _pairs_in(part: Part, layout: Layout) -> int:
    """How many entries of the result the part fills."""
    height, width = part.bottom - part.top, part.right - part.left

    def above(shift: int) -> int:
        """Entries with column >= row + shift, as a sum of triangles."""
        return sum(
            row_sign * column_sign * math.comb(max(column - row - shift + 1, 0), 2)
            for row, row_sign in ((part.top, 1), (part.bottom, -1))
            for column, column_sign in ((part.right, 1), (part.left, -1))
        )

    count = height * width if layout is Layout.FULL else above(1) + above(0) * (layout is Layout.MIRRORED)
    return count * (part.last_batch - part.first_batch)


def pairs_filler(load: Workload, count: int, chosen: tuple[Host, Host] | None = None) -> Fill:
    """The `chosen` row numbers must outlive it."""
    kernel, pair_work = listed_kernel(load.program), load.program.work(load.d) * PAIRWISE_PENALTY
    threads = load.crew_for(count * pair_work)
    step = max(min(load.task_pairs(pair_work), ceil_div(count, threads if threads == 1 else 4 * threads)), 1)
    sizes = ((first, min(step, count - first)) for first in range(0, max(count, 1), step))
    schedule = Schedule(
        load.program.machine, [(kernel, own, own[1]) for own in sizes], count * pair_work, threads
    )
    return _filler(load, schedule, *((0, 0) if chosen is None else map(address, chosen)), 0, 0, 0)
