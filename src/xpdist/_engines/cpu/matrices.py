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
    stacked_kernel,
    tile_shape,
    tiled_kernel,
)
from xpdist._engines.cpu.kernels.panels import Panels
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._engines.cpu.kernels.sweep import band_bytes
from xpdist._engines.cpu.parts import Grain, computed_pairs, pairs_in, parts
from xpdist._engines.cpu.results import Fill, Sizes
from xpdist._engines.cpu.schedule import Schedule
from xpdist._engines.cpu.workload import BLOCK_BYTES, Host, Workload
from xpdist._engines.job import Job
from xpdist._engines.tiles import ceil_div

# Each band packs the columns again, which for this many rows costs about one part in fifty.
BAND_ROWS = 512
TASKS_A_THREAD = 8
# Each task prepares its own rows and columns, which for fewer pairs than this is much of its work.
LEAST_TASK = 2**16
# In units of work: that of pairs which take less time than Python does to ask for them, that of starting on
# a row or column of single pairs, and that of starting on a batch's tiles.
FEW_PAIRS, LINE_WORK, BATCH_WORK = 2**18, 2**12, 2**13
# Batches with no more pairs than this cannot fill a vector from one row or column.
STACKED_PAIRS = 64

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
    sources, pair_work = (_Source.of(load, x), _Source.of(load, y)), load.program.single_work(load.d)
    work, read = count * pair_work, [source.row_bytes for source in sources]
    kernel, threads = listed_kernel(load.program, work > FEW_PAIRS), load.crew_for(work)
    step = max(min(load.task_pairs(pair_work), ceil_div(count, threads if threads == 1 else 4 * threads)), 1)
    together = _fitting(step, min(BLOCK_BYTES, job.max_memory // threads), sum(read))
    ranges = [(start, min(start + step, count)) for start in range(0, max(count, 1), step)]
    tasks = [(kernel, (start, stop, together), stop - start) for start, stop in ranges]
    schedule = Schedule(machine, tasks, work, threads, [together * size for size in read])
    numbers = (0, 0) if chosen is None else map(address, chosen)
    return _fill(load, schedule, sources, 0, 0, 0, *numbers), (count,)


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
    (batches, n, m), program = extent, load.program
    size = batches * computed_pairs(n, m, layout)
    work, method = size * program.single_work(load.d), None
    is_few = work <= FEW_PAIRS
    stacks = n * m <= STACKED_PAIRS and batches >= program.lanes and not is_few and not any(read)
    if not stacks:
        work += batches * min(n, m) * LINE_WORK
    if (
        not is_few
        and program.plan.tiling is not None
        and (tiled := batches * _tiled_work(load, n, m, layout)) < work
    ):
        method = _tiles(load, n, m, load.job.max_memory // load.crew_for(tiled), read)
        work = work if method is None else tiled
    threads = load.crew_for(work)
    count = 1 if threads == 1 else threads * min(max(size // (threads * LEAST_TASK), 1), TASKS_A_THREAD)
    task_pairs = min(load.task_pairs(work // size), ceil_div(size, count))
    if method is None and stacks:
        stack = _fitting(256, BLOCK_BYTES // program.lanes, (n + m) * load.d * program.stored.size)
        method = _Method(
            stacked_kernel(program), Grain(n, m, n), ceil_div(stack, program.lanes) * program.lanes
        )
    elif method is None:
        rows, columns = (_cached_rows(load, *side, threads) for side in ((n, m, read[0]), (m, n, read[1])))
        method = _Method(pairwise_kernel(program, not is_few), Grain(1, 1, rows), columns)
    cut = parts(extent, layout, task_pairs, method.grain, threads)
    tasks = [(method.kernel, (*part, method.block_columns), pairs_in(part, layout)) for part in cut]
    height = max(part[3] - part[2] for _, part, _ in tasks)
    scratch = height * read[0], method.block_columns * read[1], *method.scratch
    return Schedule(program.machine, tasks, work, threads, scratch)


def _cached_rows(load: Workload, count: int, others: int, read: int, threads: int) -> int:
    """Pair by pair, each side is read once for each row of the other, so a part must stay in the cache."""
    if others > 1 or read:
        count = _fitting(count, BLOCK_BYTES, load.d * load.program.stored.size)
    return _fitting(count, load.job.max_memory // threads // 2, read)


def _tiled_work(load: Workload, n: int, m: int, layout: Layout) -> int:
    """Of one batch, with the lanes and rows that the edges leave empty, and packing."""
    program, d, shape = load.program, load.d, tile_shape(load.program)
    rows, columns = ceil_div(n, shape.height) * shape.height, ceil_div(m, shape.lanes) * shape.lanes
    area = rows * columns if layout is Layout.FULL else rows * (columns + shape.lanes) // 2
    packing = columns * (3 * d * program.stored.size + 128)
    return area * program.work(d) + packing + (n + m) * program.preparing_work(d) + BATCH_WORK


def _tiles(load: Workload, n: int, m: int, room: int, read: tuple[int, int]) -> _Method | None:
    """How to tile within a thread's `room`, or None if tiles do not fit."""
    program = load.program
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
