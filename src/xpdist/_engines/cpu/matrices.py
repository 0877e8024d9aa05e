"""Matrices and listed pairs: choosing kernels for them, and the tasks and scratch of those."""

from __future__ import annotations

import struct
from typing import NamedTuple

from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, address
from xpdist._engines.cpu.kernels.matrix import (
    Layout,
    listed_kernel,
    pairwise_kernel,
    tile_shape,
    tiled_kernel,
)
from xpdist._engines.cpu.kernels.panels import Panels
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._engines.cpu.kernels.sweep import band_bytes
from xpdist._engines.cpu.parts import Grain, computed_pairs, pairs_in, parts
from xpdist._engines.cpu.results import Fill, Sizes
from xpdist._engines.cpu.schedule import Schedule
from xpdist._engines.cpu.workload import BLOCK_BYTES, PAIRWISE_PENALTY, TINY, Host, Workload
from xpdist._engines.job import Job
from xpdist._engines.tiles import ceil_div

# Each band packs the columns again, which for this many rows costs about one part in fifty.
BAND_ROWS = 512
TASKS_A_THREAD = 8
# Each task prepares its own rows and columns, which for fewer pairs than this is much of its work.
LEAST_TASK = 2**16

_packed_arrays, _packed_rest = struct.Struct("3q").pack, struct.Struct("14q").pack


class _Source(NamedTuple):
    """An operand, all but its address."""

    reader: Kernel | None
    row_bytes: int
    """The scratch that reading a row takes."""
    steps: tuple[int, ...]

    @staticmethod
    def of(load: Workload, rows: Host) -> _Source:
        program, size = load.program, load.program.stored.size
        steps = rows.strides[0] if rows.ndim == 3 and len(rows) > 1 else 0, *rows.strides[-2:]
        if rows.flags.c_contiguous and (program.plan.packed or rows.dtype == program.plan.dtype):
            return _Source(None, 0, (0, steps[0], load.d * size, size))
        reader = reading_kernel(program.machine, rows.dtype, program.real)
        return _Source(reader, load.d * size, (reader.address, *steps))


class _Method(NamedTuple):
    kernel: Kernel
    grain: Grain
    block_columns: int
    scratch: tuple[int, ...] = ()


def matrix(machine: Machine, job: Job, x: Host, y: Host | None) -> tuple[Fill, Sizes]:
    """For operands laid out as these, with or without a batch axis."""
    layout = Layout.MIRRORED if y is None and job.formula.symmetric else Layout.FULL
    y = x if y is None else y
    shape = *max(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2]
    return _matrix_fill(Workload(machine, job, x.shape[-1]), x, y, layout), shape


def condensed(machine: Machine, job: Job, x: Host, _: None) -> tuple[Fill, Sizes]:
    *lead, n, d = x.shape
    return _matrix_fill(Workload(machine, job, d), x, x, Layout.CONDENSED), (*lead, n * (n - 1) // 2)


def pairs(
    machine: Machine, job: Job, x: Host, y: Host, chosen: tuple[Host, Host] | None = None
) -> tuple[Fill, Sizes]:
    """The `chosen` row numbers must outlive the result, and their rows must need no reading."""
    load, count = Workload(machine, job, x.shape[1]), len(x if chosen is None else chosen[0])
    sources, pair_work = (
        (_Source.of(load, x), _Source.of(load, y)),
        load.program.work(load.d) * PAIRWISE_PENALTY,
    )
    threads = load.crew_for(count * pair_work)
    step = max(min(load.task_pairs(pair_work), ceil_div(count, threads if threads == 1 else 4 * threads)), 1)
    read = _fitting(
        step, min(BLOCK_BYTES, job.max_memory // threads), sources[0].row_bytes + sources[1].row_bytes
    )
    kernel, ranges = (
        listed_kernel(load.program),
        ((i, min(i + step, count)) for i in range(0, max(count, 1), step)),
    )
    tasks = [(kernel, (start, stop, read), stop - start) for start, stop in ranges]
    schedule = Schedule(
        machine, tasks, count * pair_work, threads, [read * source.row_bytes for source in sources]
    )
    return _fill(load, schedule, sources, 0, 0, 0, *((0, 0) if chosen is None else map(address, chosen))), (
        count,
    )


def _fitting(most: int, room: int, size: int) -> int:
    return max(min(most, room // size), 1) if size else most


def _matrix_fill(load: Workload, x: Host, y: Host, layout: Layout) -> Fill:
    extent = max(len(x), len(y)) if x.ndim == 3 else 1, x.shape[-2], y.shape[-2]
    sources = _Source.of(load, x), _Source.of(load, y)
    read = sources[0].row_bytes, sources[1].row_bytes
    key = extent, load.d, layout, read
    if key not in load.job.decided:
        load.job.decided[key] = _schedule(load, extent, layout, read)
    return _fill(load, load.job.decided[key], sources, layout, *extent[1:], 0, 0)


def _fill(load: Workload, schedule: Schedule, sources: tuple[_Source, _Source], *fields: int) -> Fill:
    rest = _packed_rest(*sources[0].steps, *sources[1].steps, load.d, *fields) + load.parameters
    # The call has the addresses of the readers and of the parameters, which must live as long as it does.
    held = load, sources
    return lambda x, y, out: schedule.run(_packed_arrays(x, y, out) + rest, held[0].job.advance)


def _schedule(
    load: Workload, extent: tuple[int, int, int], layout: Layout, read: tuple[int, int]
) -> Schedule:
    (batches, n, m), program, pair_work = extent, load.program, load.program.work(load.d)
    size = batches * computed_pairs(n, m, layout)
    work = (size + batches * (n + m) * PAIRWISE_PENALTY) * pair_work
    threads, method = load.crew_for(work), None
    # A single pair repeats the folds over its own rows, which tiles do once.
    if size * pair_work > TINY * (1 if program.row_folds else 4):
        method = _tiles(load, n, m, load.job.max_memory // threads, read)
    if method is None:
        pair_work *= PAIRWISE_PENALTY
        work, threads = size * pair_work, load.crew_for(size * pair_work)
        method = _single_pairs(load, n, m, load.job.max_memory // threads, read)
    count = 1 if threads == 1 else threads * min(max(size // (threads * LEAST_TASK), 1), TASKS_A_THREAD)
    cut = parts(extent, layout, min(load.task_pairs(pair_work), ceil_div(size, count)), method.grain, threads)
    tasks = [(method.kernel, (*part, method.block_columns), pairs_in(part, layout)) for part in cut]
    height = max(part[3] - part[2] for _, part, _ in tasks)
    scratch = height * read[0], method.block_columns * read[1], *method.scratch
    return Schedule(program.machine, tasks, work, threads, scratch)


def _single_pairs(load: Workload, n: int, m: int, room: int, read: tuple[int, int]) -> _Method:
    """Each side is read once for each row of the other, so a part of it must stay in the cache."""
    rows, columns = (
        _fitting(
            _fitting(count, BLOCK_BYTES, load.d * load.program.stored.size * (others > 1 or size > 0)),
            room // 2,
            size,
        )
        for count, others, size in ((n, m, read[0]), (m, n, read[1]))
    )
    return _Method(pairwise_kernel(load.program), Grain(1, 1, rows), columns)


def _tiles(load: Workload, n: int, m: int, room: int, read: tuple[int, int]) -> _Method | None:
    """How to tile within a thread's `room`, or None if tiles do not fit or would not pay."""
    program = load.program
    if program.plan.tiling is None or n < 4 or m < 3:
        return None
    flag, (planes, stats), shape = (
        program.real.size,
        band_bytes(program.unguarded, load.d),
        tile_shape(program),
    )
    layout = Panels(program.unguarded, shape.width)
    panel, staging = layout.size(load.d), layout.staging_size(load.d, 0)
    size = panel + shape.width * (flag + read[1])
    panels = min(max(BLOCK_BYTES // size, 1), ceil_div(m, shape.width), (room // 2 - staging) // size)
    rows = min(n, _band_rows(load, m, planes + read[0]), room // 2 // (planes + stats + flag + read[0]))
    if panels < 1 or rows < 1:
        return None
    scratch = rows * planes, rows * stats, panels * panel, staging, (rows + panels * shape.width) * flag
    return _Method(
        tiled_kernel(program), Grain(shape.height, shape.lanes, rows), panels * shape.width, scratch
    )


def _band_rows(load: Workload, m: int, plane_bytes: int) -> int:
    if m <= BAND_ROWS:
        # Against so few columns, short bands would make tasks too short.
        return max(min(BAND_ROWS * BAND_ROWS // m, BLOCK_BYTES // max(plane_bytes, 1)), BAND_ROWS)
    # Cheap pairs wait for the result's fresh pages, which a short band finds still in the cache.
    return BAND_ROWS if load.program.work(load.d) > 96 else BAND_ROWS // 4
