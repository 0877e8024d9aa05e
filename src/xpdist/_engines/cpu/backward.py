"""Gradients: cutting them into tasks that each own some rows, so that threads never add to the same place."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache

from xpdist._arrays import Array
from xpdist._engines.backward import Backward, Listing
from xpdist._engines.base import Engine
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, Scratch
from xpdist._engines.cpu.kernels.gradients import listed_gradient_kernel
from xpdist._engines.cpu.kernels.program import Program, program_for
from xpdist._engines.cpu.kernels.pushing import TILE, band_gradient_kernel, scratch_sizes
from xpdist._engines.cpu.kernels.rows import side_kernel
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.workload import LONGEST_TASK, PAIRWISE_PENALTY, Workload
from xpdist._engines.job import Job
from xpdist._engines.tiles import ceil_div
from xpdist._graph.pulling import Derivative, Pull
from xpdist._graph.tiling import Side

# Gradients need not round as values do, so rows this long or longer all use whole vectors.
SHORT_ROW, LONG_ROW = 8, 2**20
# Whole vectors of coefficients, and whole groups of rows whatever their height.
FEWEST_ROWS = 48

_Task = tuple[Kernel, str, tuple[int, int, int, int]]
"""A kernel, its side, and ranges of batches and of rows."""


class CpuBackward(Backward):
    most_pairs = 2**22

    def __init__(self, engine: Engine, machine: Machine) -> None:
        super().__init__(engine)
        self._machine = machine

    def _start(self, job: Job, d: int) -> tuple[Workload, Program]:
        load = Workload(self._machine, job, d)
        return load, load.program if d < SHORT_ROW else program_for(
            self._machine, load.program.plan, LONG_ROW
        )

    def reads(self, seed: Array) -> bool:
        return seed.stride(2) <= 1

    def block(
        self, job: Job, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array]
    ) -> list[Array]:
        (batches, n, m), d = inputs[0].shape, x.shape[2]
        load, program = self._start(job, d)
        kept: list[Array] = []
        fields = _operand(load, program, derivative.a, x, kept)
        fields += (
            fields
            if x is y and derivative.a == derivative.b
            else _operand(load, program, derivative.b, y, kept)
        )
        for each in inputs:
            fields += (each.data_ptr(), *each.stride())
        tasks, sizes, work = _schedule(program, derivative, batches, n, m, d, job.threads)
        results, calls = [], {}
        for pull in derivative.pulls:
            count = n if pull.side == "a" else m
            results.append(x.new_empty((len(pull.targets) * batches, count, d)))
            out = results[-1].data_ptr(), batches * count * d
            calls[pull.side] = struct.pack(f"{3 + len(fields)}q", d, *out, *fields)

        def run(mine: Iterator[_Task]) -> None:
            scratch = Scratch(*sizes)
            for kernel, side, ranges in mine:
                kernel.run(calls[side], load.parameters, *ranges, *scratch.parts)

        share(run, tasks, min(load.threads_for(work), job.max_memory // 2 // sum(sizes)))
        return results

    def listed(
        self, job: Job, pull: Pull, own: Array, other: Array, seed: Array, listing: Listing | None
    ) -> Array:
        count, d = own.shape
        load, program = self._start(job, d)
        kernel, out = listed_gradient_kernel(program, pull), own.new_empty((len(pull.targets), count, d))
        lists = (0, 0, 0) if listing is None else (each.data_ptr() for each in listing)
        arguments = own.data_ptr(), other.data_ptr(), *lists, seed.data_ptr(), seed.stride(0), out.data_ptr()
        total = (seed.shape[0] + count) * program.work(d) * 2 * PAIRWISE_PENALTY
        threads = load.threads_for(total)
        step = ceil_div(count, max(ceil_div(total, LONGEST_TASK), 1 if threads == 1 else 4 * threads))

        def work(tops: Iterator[int]) -> None:
            scratch = Scratch(8 * d * len(pull.targets))
            for top in tops:
                kernel.run(
                    load.parameters, d, *arguments, count * d, *scratch.parts, top, min(top + step, count)
                )

        share(work, range(0, count, step), threads)
        return out


@lru_cache(maxsize=64)
def _schedule(
    program: Program, derivative: Derivative, batches: int, n: int, m: int, d: int, threads: int
) -> tuple[list[_Task], list[int], int]:
    """The tasks of a block, the scratch of a thread, and the work in all."""
    pair_work = program.work(d) * (1 if derivative.pulls[0].tiled else 2 * PAIRWISE_PENALTY)
    tasks, sizes = [], []
    for pull in derivative.pulls:
        count, others = (n, m) if pull.side == "a" else (m, n)
        kernel = band_gradient_kernel(program, derivative, pull, 1 if d <= program.lanes else 2)
        rows = max(min(LONGEST_TASK // (others * pair_work), batches * count // (2 * threads - 1)), 1)
        if pull.tiled is not None:
            band = TILE[pull.side][pull.side == "b"]
            grain = band if 2 * rows > band else FEWEST_ROWS
            rows = ceil_div(rows, grain) * grain
        together = max(rows // count, 1)
        tasks += [
            (kernel, pull.side, (batch, min(batch + together, batches), top, min(top + rows, count)))
            for batch in range(0, batches, together)
            for top in range(0, count, rows)
        ]
        sizes.append(scratch_sizes(program, pull, n, m, d))
    return (
        tasks,
        list(map(max, zip(*sizes, strict=True))),
        batches * n * m * pair_work * len(derivative.pulls),
    )


def _operand(load: Workload, program: Program, side: Side, rows: Array, kept: list[Array]) -> tuple[int, ...]:
    """An operand's part of the call. The array that holds its planes and stats is appended to `kept`."""
    (batches, size, d), source = rows.shape, rows.data_ptr()
    plain, count = program.uses_rows(side), batches * size
    if plain and not side.stats:
        return size, batches, source, source, 0
    plane_size = 0 if plain else count * d * len(side.planes)
    kept.append(rows.new_empty((plane_size + count * len(side.stats),)))
    planes = kept[-1].data_ptr()
    stats = planes + plane_size * program.real.size
    side_kernel(program, side).run(load.parameters, d, count, source, d, None, planes, stats, count)
    return size, batches, source, source if plain else planes, stats
