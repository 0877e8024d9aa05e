"""Gradients: cutting them into tasks that each own some rows, so that threads never add to the same place."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.cache import remembered
from xpdist._base.spans import ceil_div, spans
from xpdist._engines.backward import Backward, Elementwise, Listing
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.elementwise import elementwise_kernel
from xpdist._engines.cpu.kernels.gradients import (
    COEFFICIENT_BLOCK,
    band_gradient_kernel,
    listed_gradient_kernel,
    scratch_sizes,
)
from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.program import LONG_ROW_VECTORS, Program, cost, program_for
from xpdist._engines.cpu.tasks import kernel_parameters, native_threads_for, scheduled, task_size
from xpdist._engines.job import Job
from xpdist._ir.nodes import Node
from xpdist._ir.tiled_vjp import VALUE
from xpdist._ir.tiling import Side
from xpdist._ir.vjp import VJP, Derivative
from xpdist._llvm.native import address
from xpdist._llvm.schedule import Schedule

# Whole vectors of coefficients, and whole groups of rows whatever their height.
FEWEST_ROWS = 48


class CpuBackward(Backward):
    most_pairs, takes_views = tuning.GRADIENT_PAIRS, True

    def _program(self, job: Job, d: int) -> Program:
        """Gradients need not round as values do, so all but the shortest rows use whole vectors."""
        assert job.graph is not None
        long_row = LONG_ROW_VECTORS * self.engine.machine.vector_bytes
        return program_for(self.engine.machine, job.graph, d if d < tuning.GRADIENT_VECTOR_ROW else long_row)

    def reads(self, seed: Array) -> bool:
        return seed.stride(2) <= 1

    def elementwise(self, job: Job, roots: Elementwise, inputs: Mapping[Node, Array]) -> list[Array]:
        batches, n, m = shape = inputs[VALUE].shape
        program = self._program(job, tuning.GRADIENT_VECTOR_ROW)
        arrays = [np.array(each, copy=None, order="C", ndmin=3) for each in inputs.values()]
        leaves = tuple(zip(inputs, [each.shape[2] > 1 for each in arrays], strict=True))
        results = [np.empty(shape, job.dtype) for _ in roots.stored]
        results += [np.empty(shape[:2], job.dtype) for _ in roots.summed]
        fields = [n, m]
        for each in arrays:
            count, height, width = each.shape
            fields += address(each), height * width * (count > 1), width * (height > 1)
        fields += map(address, results)

        def schedule() -> Schedule:
            kernel, rows = elementwise_kernel(program, roots, leaves), batches * n
            work = rows * m * cost((*roots.stored, *roots.summed))
            threads = native_threads_for(work, job.threads)
            tasks = [
                (kernel, (some.start, some.stop), 0) for some in spans(rows, task_size(rows, threads, 1))
            ]
            return scheduled(tasks, work, threads)

        call = struct.pack(f"{len(fields)}q", *fields) + kernel_parameters(job)
        remembered(("elementwise", program, roots, leaves, shape, job.threads), schedule).run(call)
        return results

    def block(
        self, job: Job, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array]
    ) -> list[Array]:
        (batches, n, m), d = inputs[0].shape, x.shape[2]
        program, parameters = self._program(job, d), kernel_parameters(job)
        kept: list[Array] = []
        fields = _operand(parameters, program, derivative.a, x, kept)
        shared = x is y and derivative.a == derivative.b
        fields += fields if shared else _operand(parameters, program, derivative.b, y, kept)
        for each in inputs:
            fields += (each.data_ptr(), *each.stride())
        results, outs = [], {"a": (0, 0), "b": (0, 0)}
        for vjp in derivative.vjps:
            count = n if vjp.side == "a" else m
            results.append(x.new_empty((len(vjp.targets) * batches, count, d)))
            outs[vjp.side] = results[-1].data_ptr(), batches * count * d
        call = struct.pack(f"{5 + len(fields)}q", d, *outs["a"], *outs["b"], *fields)
        schedule = remembered(
            ("backward", program, derivative, batches, n, m, d, job.threads, job.max_memory),
            lambda: _schedule(job, program, derivative, batches, n, m, d),
        )
        schedule.run(call + parameters)
        return results

    def listed(
        self, job: Job, vjp: VJP, own: Array, other: Array, seed: Array, listing: Listing | None
    ) -> Array:
        count, d = own.shape
        program, parameters = self._program(job, d), kernel_parameters(job)
        kernel, out = listed_gradient_kernel(program, vjp), own.new_empty((len(vjp.targets), count, d))
        lists = (0, 0, 0) if listing is None else (each.data_ptr() for each in listing)
        arguments = own.data_ptr(), other.data_ptr(), *lists, seed.data_ptr(), seed.stride(0), out.data_ptr()
        total = (seed.shape[0] + count) * program.work(d) * tuning.UNTILED_GRADIENT
        threads = native_threads_for(total, job.threads)
        step = min(ceil_div(count, ceil_div(total, tuning.LONGEST_TASK)), task_size(count, threads, 1))
        tasks = [(kernel, (top, min(top + step, count)), 0) for top in range(0, count, step)]
        schedule = scheduled(tasks, total, threads, [8 * d * len(vjp.targets)])
        schedule.run(struct.pack("10q", d, *arguments, count * d) + parameters)
        return out


def _schedule(
    job: Job, program: Program, derivative: Derivative, batches: int, n: int, m: int, d: int
) -> Schedule:
    pair_work = program.work(d) * (1 if derivative.vjps[0].tiled else tuning.UNTILED_GRADIENT)
    work = batches * n * m * pair_work * len(derivative.vjps)
    tasks, sizes, threads = [], [], native_threads_for(work, job.threads)
    for vjp in derivative.vjps:
        count, others = (n, m) if vjp.side == "a" else (m, n)
        kernel = band_gradient_kernel(program, derivative, vjp, 1 if d <= program.lanes else 2)
        rows = max(min(tuning.LONGEST_TASK // (others * pair_work), batches * count // (2 * threads - 1)), 1)
        if vjp.tiled is not None:
            band = COEFFICIENT_BLOCK[vjp.side][vjp.side == "b"]
            grain = band if 2 * rows > band else FEWEST_ROWS
            rows = ceil_div(rows, grain) * grain
        together = max(rows // count, 1)
        tasks += [
            (kernel, (batch, min(batch + together, batches), top, min(top + rows, count)), 0)
            for batch in range(0, batches, together)
            for top in range(0, count, rows)
        ]
        sizes.append(scratch_sizes(program, vjp, n, m, d))
    scratch = list(map(max, zip(*sizes, strict=True)))
    return scheduled(tasks, work, min(threads, job.max_memory // 2 // sum(scratch)), scratch)


def _operand(
    parameters: bytes, program: Program, side: Side, rows: Array, kept: list[Array]
) -> tuple[int, ...]:
    """An operand's part of the call. The array that holds its vectors and scalars is appended to `kept`."""
    (batches, size, d), source = rows.shape, rows.data_ptr()
    plain, count = program.uses_rows(side), batches * size
    if plain and not side.scalars:
        return size, batches, source, source, 0
    plane_size = 0 if plain else count * d * len(side.vectors)
    kept.append(rows.new_empty((plane_size + count * len(side.scalars),)))
    vectors = kept[-1].data_ptr()
    scalars = vectors + plane_size * program.real.size
    prologue_kernel(program, side).run(parameters, d, count, source, d, None, vectors, scalars, count)
    return size, batches, source, source if plain else vectors, scalars
