"""Choosing the kernel for a matrix or for listed pairs, and its tasks and scratch."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Literal, NamedTuple

from xpdist._base.cache import keep
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.matrix import Layout, listed_kernel, pairwise_kernel, stacked_kernel
from xpdist._engines.cpu.kernels.panels import Panels
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.sweep import band_bytes
from xpdist._engines.cpu.kernels.tiled import tile_shape, tiled_kernel
from xpdist._engines.cpu.parts import Grain, computed_pairs, pairs_in, parts
from xpdist._engines.cpu.workload import BLOCK_BYTES, Workload
from xpdist._llvm.native import Kernel
from xpdist._llvm.schedule import Schedule
from xpdist._llvm.values import F32, Kind

# Each band packs the columns again, which for this many rows costs about one part in fifty.
BAND_ROWS = 512
TASKS_A_THREAD = 8
# Each task prepares its own rows and columns, which for fewer pairs than this is much of its work.
LEAST_TASK = 2**16
# In units of work: that of pairs which take less time than Python does to ask for them, that of starting on
# a row or column of single pairs, and that of starting on a batch's tiles.
FEW_PAIRS, LINE_WORK, BATCH_WORK = 2**17, 2**12, 2**13
# Batches with no more pairs than this cannot fill a vector from one row or column.
STACKED_PAIRS = 64
# Pairs times features, and bytes.
MOST_ROUGH_WORK, ROOM_FOR_ANY_TILES = 2**23, 2**28


class Problem(NamedTuple):
    batches: int
    n: int
    m: int
    layout: Layout
    read: tuple[int, int]
    """The scratch that reading a row of x and of y takes."""

    @property
    def pairs(self) -> int:
        return self.batches * computed_pairs(self.n, self.m, self.layout)


class _Method(NamedTuple):
    kernel: Kernel
    work: int
    grain: Grain
    block_columns: int
    scratch: tuple[int, ...] = ()
    threads: int | None = None
    """If memory may allow fewer than the work is worth."""


class _Costs(NamedTuple):
    """The work of a pair on its own and in a tile, and of packing and preparing a row; and a tile's grain."""

    single: int
    pair: int
    packing: int
    preparing: int
    height: int
    lanes: int


_Kind = Literal["few", "groups", "tiles"]
_ROUGH: dict[Hashable, Schedule] = {}


@lru_cache(maxsize=256)
def _costs(program: Program, d: int) -> _Costs:
    shape = None if program.graph.tiling is None else tile_shape(program)
    works = (
        program.single_work(d),
        program.work(d),
        3 * d * program.stored.size + 128,
        program.preparing_work(d),
    )
    return _Costs(*works, *((1, 1) if shape is None else (shape.height, shape.lanes)))


def listed_schedule(load: Workload, count: int, read: tuple[int, int]) -> Schedule:
    pair_work = load.program.single_work(load.d)
    work = count * pair_work
    kernel, threads = listed_kernel(load.program, work > FEW_PAIRS), load.crew_for(work)
    step = max(min(load.task_pairs(pair_work), ceil_div(count, threads if threads == 1 else 4 * threads)), 1)
    together = _fitting(step, min(BLOCK_BYTES, load.job.max_memory // threads), sum(read))
    ranges = [(start, min(start + step, count)) for start in range(0, max(count, 1), step)]
    tasks = [(kernel, (start, stop, together), stop - start) for start, stop in ranges]
    return Schedule(tasks, work, threads, [together * size for size in read])


def matrix_schedule(load: Workload, problem: Problem) -> Schedule:
    return _schedule_for(load, problem, _kind(load.program, load.d, problem))


def rough_schedule(load: Workload, problem: Problem) -> Schedule | None:
    """One that problems of about this size share, with the kernel and so the values of `matrix_schedule`.

    Its tasks are less even, but a small problem is done sooner than its own schedule would be worked out.
    """
    (batches, n, m, layout, read), job = problem, load.job
    if batches > 1 or n * m * load.d > MOST_ROUGH_WORK or job.max_memory < ROOM_FOR_ANY_TILES:
        return None
    kind, rounded = (
        _kind(load.program, load.d, problem),
        (1 << (n - 1).bit_length(), 1 << (m - 1).bit_length()),
    )
    key = load.program, load.d, job.threads, job.max_memory, kind, rounded, layout, read
    if (schedule := _ROUGH.get(key)) is None:
        schedule = keep(_ROUGH, key, _schedule_for(load, Problem(1, *rounded, layout, read), kind))
    return schedule


def _kind(program: Program, d: int, problem: Problem) -> _Kind:
    work = problem.pairs * _costs(program, d).single
    if work <= FEW_PAIRS:
        return "few"
    if program.graph.tiling is not None and _tiled_work(program, d, problem) < work + _line_work(
        program, problem
    ):
        return "tiles"
    return "groups"


def _is_stacked(program: Program, problem: Problem) -> bool:
    return (
        problem.batches >= program.lanes and problem.n * problem.m <= STACKED_PAIRS and not any(problem.read)
    )


def _line_work(program: Program, problem: Problem) -> int:
    return 0 if _is_stacked(program, problem) else problem.batches * min(problem.n, problem.m) * LINE_WORK


def _schedule_for(load: Workload, problem: Problem, kind: _Kind) -> Schedule:
    program = load.program
    work = problem.pairs * _costs(program, load.d).single
    if kind == "few":
        return _schedule(load, problem, _pairwise(load, problem, work, False))
    work += _line_work(program, problem)
    method = _tiles(load, problem, program.real) if kind == "tiles" else None
    if method is None:
        stacked = _is_stacked(program, problem)
        method = _stacks(load, problem, work) if stacked else _pairwise(load, problem, work, True)
    return _schedule(load, problem, method)


def narrowing_schedule(load: Workload, problem: Problem) -> Schedule | None:
    """For a float64 program with a tiling and a float32 result. None if tiles do not fit."""
    method = _tiles(load, problem, F32)
    return None if method is None else _schedule(load, problem, method)


def _schedule(load: Workload, problem: Problem, method: _Method) -> Schedule:
    size, layout, threads = problem.pairs, problem.layout, method.threads or load.crew_for(method.work)
    count = 1 if threads == 1 else threads * min(max(size // (threads * LEAST_TASK), 1), TASKS_A_THREAD)
    task_pairs = min(load.task_pairs(method.work // size), ceil_div(size, count))
    cut = list(parts(problem[:3], layout, task_pairs, method.grain, threads))
    tasks = [(method.kernel, (*part, method.block_columns), pairs_in(part, layout)) for part in cut]
    height = max(part.bottom - part.top for part in cut)
    scratch = height * problem.read[0], method.block_columns * problem.read[1], *method.scratch
    return Schedule(tasks, method.work, threads, scratch)


def _fitting(most: int, room: int, size: int) -> int:
    return max(min(most, room // size), 1) if size else most


def _pairwise(load: Workload, problem: Problem, work: int, grouped: bool) -> _Method:
    room, row_bytes = load.job.max_memory // load.crew_for(work) // 2, load.d * load.program.stored.size

    def most(count: int, others: int, read: int) -> int:
        # Each side is read once for each row of the other, so a part of it must stay in the cache.
        return _fitting(_fitting(count, BLOCK_BYTES, row_bytes) if others > 1 or read else count, room, read)

    rows, columns = most(problem.n, problem.m, problem.read[0]), most(problem.m, problem.n, problem.read[1])
    return _Method(pairwise_kernel(load.program, grouped), work, Grain(1, 1, rows), columns)


def _stacks(load: Workload, problem: Problem, work: int) -> _Method:
    program, n, m = load.program, problem.n, problem.m
    groups = _fitting(16, BLOCK_BYTES // 16, program.lanes * (n + m) * load.d * program.stored.size)
    return _Method(stacked_kernel(program), work, Grain(n, m, n), groups * program.lanes)


def _tiled_work(program: Program, d: int, problem: Problem) -> int:
    """With the lanes and rows that the edges leave empty, and packing."""
    (batches, n, m, layout, _), (_, pair, packing, preparing, height, lanes) = problem, _costs(program, d)
    rows, columns = n + -n % height, m + -m % lanes
    area = rows * columns if layout is Layout.FULL else rows * (columns + lanes) // 2
    return batches * (area * pair + columns * packing + (n + m) * preparing + BATCH_WORK)


def _tiles(load: Workload, problem: Problem, result: Kind) -> _Method | None:
    """None if tiles do not fit in the memory allowed."""
    (_, n, m, _, read), program, work = problem, load.program, _tiled_work(load.program, load.d, problem)
    memory, flag, shape = load.job.max_memory // 2, program.real.size, tile_shape(program)
    layout, (planes, stats) = Panels(program.unguarded, shape.width), band_bytes(program.unguarded, load.d)
    panel, staging = layout.size(load.d), layout.staging_size(load.d, 0)
    size, row = panel + shape.width * (flag + read[1]), planes + stats + flag + read[0]
    # Tiles round otherwise than single pairs do, so whether they are used must not depend on the threads.
    if not (threads := min(load.crew_for(work), memory // max(size + staging, row))):
        return None
    room = memory // threads
    panels = min(max(BLOCK_BYTES // size, 1), ceil_div(m, shape.width), (room - staging) // size)
    rows = min(n, _band_rows(load, m, planes + read[0]), room // row)
    columns, grain = panels * shape.width, Grain(shape.height, shape.lanes, rows)
    scratch = rows * planes, rows * stats, panels * panel, staging, (rows + columns) * flag
    return _Method(tiled_kernel(program, result), work, grain, columns, scratch, threads)


def _band_rows(load: Workload, m: int, plane_bytes: int) -> int:
    if m <= BAND_ROWS:
        # Against so few columns, short bands would make tasks too short.
        return max(min(BAND_ROWS * BAND_ROWS // m, BLOCK_BYTES // max(plane_bytes, 1)), BAND_ROWS)
    # Cheap pairs wait for the result's fresh pages, which a short band finds still in the cache.
    return BAND_ROWS if load.program.work(load.d) > 96 else BAND_ROWS // 4
