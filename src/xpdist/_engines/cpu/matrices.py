"""Matrices and listed pairs: cutting them into tasks for the kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpdist._engines.cpu.jit.native import Kernel, Scratch, address
from xpdist._engines.cpu.kernels.matrix import CALL_FIELDS, Layout, pairwise_kernel, tiled_kernel
from xpdist._engines.cpu.kernels.panels import Panels
from xpdist._engines.cpu.kernels.rows import score_kernel
from xpdist._engines.cpu.kernels.sweep import band_bytes, shape_for
from xpdist._engines.cpu.kernels.tile import Shape
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.workload import (
    BLOCK_BYTES,
    PAIRWISE_PENALTY,
    TINY,
    Host,
    Workload,
    batch_step,
    even_step,
)
from xpdist._engines.job import Job
from xpdist._engines.tiles import ceil_div

# Each band packs the columns again, which for this many rows costs about one part in fifty.
BAND_ROWS = 512
TASKS_A_THREAD = 8
# Each task prepares its own rows and columns, which for fewer pairs than this is much of its work.
LEAST_TASK = 2**16
HUGE_PAGE = 2**21

_packed_call = struct.Struct(f"{CALL_FIELDS}q").pack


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


def empty_result(job: Job, shape: tuple[int, ...]) -> Host:
    """A large one lies wholly on huge pages. Otherwise its ends would take hundreds of page faults."""
    count, spare = math.prod(shape), HUGE_PAGE // job.item_bytes
    if count < 8 * spare or job.max_memory < 64 * HUGE_PAGE:
        return np.empty(shape, job.dtype)
    memory = np.empty(count + 2 * spare, job.dtype)
    first = -address(memory) % HUGE_PAGE // job.item_bytes
    return memory[first : first + count].reshape(shape)


def fill_matrix(load: Workload, x: Host, y: Host, out: Host, layout: Layout) -> None:
    batches, n, m, d, program = out.shape[0], x.shape[1], y.shape[1], load.d, load.program
    operands = address(x), batch_step(x), address(y), batch_step(y), address(out)
    call = _packed_call(*operands, layout, n, m, d) + load.parameters
    pair_work = program.work(d)
    # A single pair repeats the folds over its own rows, which tiles do once.
    if out.size * pair_work <= TINY * (1 if program.row_folds else 4):
        pairwise_kernel(program).run(call, 0, batches, 0, n, 0, m)
        load.job.advance(out.size)
        return
    key = out.shape, n, d
    if key not in load.job.decided:
        load.job.decided[key] = _schedule(load, batches, n, m, out.size)
    kernel, tiles, steps, threads = load.job.decided[key]

    def work(parts: Iterator[Part]) -> None:
        scratch = None if tiles is None else Scratch(*tiles.scratch)
        extras = () if tiles is None or scratch is None else (tiles.block_columns, *scratch.parts)
        for part in parts:
            kernel.run(call, *part, *extras)
            load.job.advance(_pairs_in(part, layout))

    share(work, _parts((batches, n, m), steps, layout, threads), threads)


def _schedule(
    load: Workload, batches: int, n: int, m: int, size: int
) -> tuple[Kernel, _Tiles | None, tuple[int, int, int], int]:
    """The kernel, its tiles, the batches, rows and columns of a task, and the threads, for `size` pairs."""
    program, pair_work = load.program, load.program.work(load.d)
    threads = load.threads_for((size + batches * (n + m) * PAIRWISE_PENALTY) * pair_work)
    tiles = _tiles_for(load, n, m, threads)
    if tiles is None:
        kernel, pair_work = pairwise_kernel(program), pair_work * PAIRWISE_PENALTY
        threads = load.threads_for(size * pair_work)
    else:
        kernel = tiled_kernel(program, tiles.shape)
    tasks = threads * min(max(size // (threads * LEAST_TASK), 1), TASKS_A_THREAD)
    task_pairs = min(load.task_pairs(pair_work), ceil_div(size, tasks) if threads > 1 else batches * n * m)
    steps = (
        _pairwise_steps(load, n, m, task_pairs) if tiles is None else _tiled_steps(tiles, n, m, task_pairs)
    )
    return kernel, tiles, (max(task_pairs // (n * m), 1), *steps), threads


def _tiles_for(load: Workload, n: int, m: int, threads: int) -> _Tiles | None:
    """How to tile within the memory allowed, or None if tiles do not fit or would not pay."""
    program, room = load.program, load.job.max_memory // threads
    if program.plan.tiling is None or n < 4 or m < 3:
        return None
    planes, stats = band_bytes(program, load.d)
    for shape in (shape_for(program, m), shape_for(program, 1)):
        layout = Panels(program, shape.width)
        panel, staging = layout.size(load.d), layout.staging_size(load.d, 0)
        panels = min(max(BLOCK_BYTES // panel, 1), ceil_div(m, shape.width), (room // 2 - staging) // panel)
        rows = min(n, _band_rows(load, m, planes), room // 2 // max(planes + stats, 1))
        if panels > 0 and rows > 0:
            return _Tiles(
                shape, rows, panels * shape.width, (rows * planes, rows * stats, panels * panel, staging)
            )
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


def listed_pairs(load: Workload, x: Host, y: Host, chosen: tuple[Host, Host] | None) -> Host:
    d, score = load.d, score_kernel(load.program)
    out = np.empty(len(x if chosen is None else chosen[0]), load.job.dtype)
    count, pair_work = len(out), load.program.work(d) * PAIRWISE_PENALTY
    threads = load.threads_for(count * pair_work)
    step = max(min(load.task_pairs(pair_work), ceil_div(count, threads if threads == 1 else 4 * threads)), 1)

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            if chosen is None:
                pairs = address(x[start:]), d, 0, address(y[start:]), d, 0
            else:
                pairs = address(x), d, address(chosen[0][start:]), address(y), d, address(chosen[1][start:])
            some = min(step, count - start)
            score.run(load.parameters, d, some, *pairs, address(out[start:]), 1)
            load.job.advance(some)

    share(work, range(0, count, step), threads)
    return out
