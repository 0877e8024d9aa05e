"""The work that each kernel would take to store a set of pairs, and its tasks and scratch."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from xpdist._base.spans import ceil_div, length, spans
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.matrix.call import MatrixLayout
from xpdist._engines.cpu.kernels.matrix.pairwise import listed_kernel, pairwise_kernel, stacked_kernel
from xpdist._engines.cpu.kernels.matrix.tiled import tile_shape, tiled_kernel
from xpdist._engines.cpu.kernels.program import program_for
from xpdist._engines.cpu.kernels.search.materialise import L1_BYTES
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout
from xpdist._engines.cpu.parts import Grain, computed_pairs, pairs_in, parts
from xpdist._engines.cpu.tasks import native_threads_for, scheduled, task_pairs, task_size
from xpdist._engines.pairs import Shape
from xpdist._engines.problem import Problem
from xpdist._llvm.native import Kernel
from xpdist._llvm.schedule import Schedule
from xpdist._llvm.values import LaneType

StoreKernel = Literal["single pairs", "vectors of pairs", "vectors of batches", "tiles"]
"""One pair at a time, which compiles soonest; a pair in each lane, from along a row or column or from
across the batches; or register tiles against packed panels."""


class _OperandLayout(NamedTuple):
    """An operand as the kernels read it. Steps are in bytes."""

    dtype: np.dtype[Any]
    batch_step: int
    row_step: int
    feature_step: int
    read_bytes: int
    """The scratch into which a row is converted, or 0 if it is read in place."""


class _Tasks(NamedTuple):
    kernel: Kernel
    grain: Grain
    block_columns: int
    threads: int
    scratch: tuple[int, ...] = ()


class Matrix:
    """A problem whose values are to be stored."""

    def __init__(self, problem: Problem) -> None:
        assert problem.graph is not None
        # Numbered rows are scattered, so they cannot be converted in runs.
        dtypes = (None, None) if problem.listed is None else (problem.x_dtype, problem.y_dtype)
        self.problem, self.program = (
            problem,
            program_for(problem.engine.machine, problem.graph, problem.d, dtypes),
        )
        self.extent = batches, n, m = problem.batches, problem.n, problem.m
        self.layout = MatrixLayout.CONDENSED if problem.kind == "triangle" else MatrixLayout.FULL
        if problem.kind == "all" and problem.same and problem.symmetric:
            self.layout = MatrixLayout.MIRRORED
        self.pairs = batches * computed_pairs(n, m, self.layout)
        self.sources = (
            self._source(problem.x_shape, problem.x_dtype, problem.x_strides),
            self._source(problem.y_shape, problem.y_dtype, problem.y_strides),
        )
        self._read = self.sources[0].read_bytes, self.sources[1].read_bytes

    def _source(self, shape: Shape, dtype: np.dtype[Any], strides: Shape | None) -> _OperandLayout:
        in_place = strides is None and (
            self.program.graph.packed or dtype == self.problem.dtype or self.problem.listed is not None
        )
        row = shape[-1] * dtype.itemsize
        steps = strides or (shape[-2] * row, row, dtype.itemsize)
        batch_step = steps[0] if len(shape) == 3 and shape[0] > 1 else 0
        read_bytes = 0 if in_place else shape[-1] * self.program.real.size
        return _OperandLayout(dtype, batch_step, steps[-2], steps[-1], read_bytes)

    def work(self) -> dict[StoreKernel, float]:
        """For each kernel that can run. Kernels round differently, so the threads must play no part."""
        (batches, n, m), few = self.extent, tuning.FEW_PAIRS
        single = self.pairs * self.program.single_work(self.problem.d)
        found: dict[StoreKernel, float] = {"single pairs": single if single <= few else math.inf}
        if self.problem.kind == "listed":
            return found | {"vectors of pairs": few + single}
        if batches >= self.program.lanes and n * m <= tuning.STACKED_PAIRS and not any(self._read):
            found["vectors of batches"] = few + single
        else:
            found["vectors of pairs"] = few + single + batches * min(n, m) * tuning.LINE_WORK
        if self.program.graph.tiling is not None and self._tile_threads():
            found["tiles"] = few + self.tiled_work()
        return found

    def schedule(self, kernel: StoreKernel, result: LaneType | None = None) -> Schedule:
        """Tiles can round their values to another `result` type."""
        if self.problem.kind == "listed":
            return self.listed_schedule(self.pairs, vectors=kernel != "single pairs")
        work = self.pairs * self.program.single_work(self.problem.d)
        work = work if kernel == "single pairs" else int(self.work()[kernel]) - tuning.FEW_PAIRS
        threads = native_threads_for(work, self.problem.threads)
        if kernel == "tiles":
            chosen = self._tiles(min(threads, self._tile_threads()), result or self.program.real)
        elif kernel == "vectors of batches":
            chosen = self._batches(threads)
        else:
            chosen = self._pairwise(threads, vectors=kernel != "single pairs")
        size, layout, threads = self.pairs, self.layout, chosen.threads
        most = min(task_pairs(self.program, work // size), task_size(size, threads, tuning.LEAST_TASK))
        cut = list(parts(self.extent, layout, most, chosen.grain, threads))
        tasks = [(chosen.kernel, (*part, chosen.block_columns), pairs_in(part, layout)) for part in cut]
        height = max([part.bottom - part.top for part in cut])
        scratch = height * self._read[0], chosen.block_columns * self._read[1], *chosen.scratch
        return scheduled(tasks, work, threads, scratch)

    def listed_schedule(self, count: int, *, vectors: bool = False) -> Schedule:
        pair_work = self.program.single_work(self.problem.d)
        threads = native_threads_for(count * pair_work, self.problem.threads)
        step = min(task_pairs(self.program, pair_work), task_size(count, threads, self.program.lanes))
        room, kernel = self.problem.max_memory // threads, listed_kernel(self.program, vectors)
        together = _fitting(step, min(tuning.BLOCK_BYTES, room), sum(self._read))
        tasks = [(kernel, (span.start, span.stop, together), length(span)) for span in spans(count, step)]
        return scheduled(tasks, count * pair_work, threads, [together * size for size in self._read])

    def _pairwise(self, threads: int, *, vectors: bool) -> _Tasks:
        room, row_bytes = self.problem.max_memory // threads // 2, self.problem.d * self.program.stored.size

        def most(count: int, others: int, read: int) -> int:
            # Each side is read once for each row of the other, so a part of it must stay in the cache.
            cached = _fitting(count, tuning.BLOCK_BYTES, row_bytes) if others > 1 or read else count
            return _fitting(cached, room, read)

        _, n, m = self.extent
        rows, columns = most(n, m, self._read[0]), most(m, n, self._read[1])
        return _Tasks(pairwise_kernel(self.program, vectors), Grain(1, 1, rows), columns, threads)

    def _batches(self, threads: int) -> _Tasks:
        program, (_, n, m) = self.program, self.extent
        size = program.lanes * (n + m) * self.problem.d * program.stored.size
        groups = _fitting(tuning.STACKED_GROUPS, L1_BYTES, size)
        return _Tasks(stacked_kernel(program), Grain(n, m, n), groups * program.lanes, threads)

    def tiled_work(self) -> int:
        """It includes the lanes and rows that the edges leave empty, and packing the panels."""
        (batches, n, m), program, d = self.extent, self.program, self.problem.d
        shape = tile_shape(program)
        rows, columns = n + -n % shape.height, m + -m % shape.lanes
        area = rows * columns if self.layout is MatrixLayout.FULL else rows * (columns + shape.lanes) // 2
        packing = columns * (d * program.stored.size * tuning.PACKED_BYTE_WORK + tuning.PACKED_ROW_WORK)
        prologues = (n + m) * program.prologue_work(d)
        return batches * (area * program.work(d) + packing + prologues + tuning.BATCH_WORK)

    def _tile_bytes(self) -> tuple[int, int, int, int]:
        """The scratch for a panel, for packing it, and for a row's vectors and its scalars."""
        layout, d = PanelLayout(self.program.unguarded, tile_shape(self.program).width), self.problem.d
        return layout.size(d), layout.staging_size(d, 0), *band_bytes(self.program.unguarded, d)

    def _tile_threads(self) -> int:
        """How many threads could each hold one panel and one row."""
        (panel, staging, vectors, scalars), flag = self._tile_bytes(), self.program.real.size
        columns = panel + tile_shape(self.program).width * (flag + self._read[1])
        row = vectors + scalars + flag + self._read[0]
        return self.problem.max_memory // 2 // max(columns + staging, row)

    def _tiles(self, threads: int, result: LaneType) -> _Tasks:
        (_, n, m), read, shape = self.extent, self._read, tile_shape(self.program)
        (panel, staging, vectors, scalars), flag = self._tile_bytes(), self.program.real.size
        size, room = panel + shape.width * (flag + read[1]), self.problem.max_memory // 2 // threads
        panels = min(max(tuning.BLOCK_BYTES // size, 1), ceil_div(m, shape.width), (room - staging) // size)
        rows = min(n, self._band_rows(vectors + read[0]), room // (vectors + scalars + flag + read[0]))
        columns, grain = panels * shape.width, Grain(shape.height, shape.lanes, rows)
        scratch = rows * vectors, rows * scalars, panels * panel, staging, (rows + columns) * flag
        return _Tasks(tiled_kernel(self.program, result), grain, columns, threads, scratch)

    def _band_rows(self, row_bytes: int) -> int:
        m, usual = self.extent[2], tuning.BAND_ROWS
        if m <= usual:
            # Against so few columns, short bands would make tasks too short.
            return max(min(usual * usual // m, tuning.BLOCK_BYTES // max(row_bytes, 1)), usual)
        # Cheap pairs wait for the result's fresh pages, which a short band finds still in the cache.
        return usual if self.program.work(self.problem.d) > tuning.CHEAP_PAIR_WORK else tuning.CHEAP_BAND_ROWS


def _fitting(most: int, room: int, size: int) -> int:
    return max(min(most, room // size), 1) if size else most
