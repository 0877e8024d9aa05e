"""The tile producer that calls compiled kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.cpu.kernels.printer import packed_parameters
from xpdist._engines.job import Job
from xpdist._engines.sparse import kernels, tuning
from xpdist._engines.sparse.kernels import LINE, SPARE
from xpdist._engines.sparse.producer import PreparedCsr, SparseProducer
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address


class Panel(NamedTuple):
    """A hash table of stored values, as `kernels.tile_kernel` takes it."""

    rows: int
    arguments: tuple[int, ...]
    arrays: tuple[Array, ...]
    """They keep the addresses among the arguments valid."""


def _aligned_zeros(size: int) -> Array:
    memory = np.zeros(size + LINE)
    return memory[-address(memory) // memory.itemsize % LINE :]


class CompiledProducer(SparseProducer):
    _wanted = np.ones(2, bool)
    """Whether a query may have a feature, by the top bits of the feature's hash."""

    def __init__(self, machine: Machine, job: Job) -> None:
        super().__init__(job)
        self._machine, graph, given = machine, self.expansion.graph, self.parameters
        self._packed = packed_parameters(graph, given, [given[name] for name in graph.feature_params])

    def prepared(self, side: Side, matrix: Any) -> PreparedCsr:
        # Most calls compensate only a few pairs, which would not repay compiling a kernel.
        if self.expansion.graph.feature_params or self.expansion.is_compensated:
            return super().prepared(side, matrix)
        ends, values = matrix.indptr.astype(np.int64), matrix.data
        vectors = values[None] if side.vectors == (ROW_A,) else np.empty((len(side.vectors), len(values)))
        scalars = np.empty((len(side.scalars), len(ends) - 1))
        kernel = kernels.prologue_kernel(self._machine, self.expansion.graph, side)
        kernel.run(self._packed, *map(address, (ends, values, vectors, scalars)), len(ends) - 1)
        return PreparedCsr(ends, matrix.indices, vectors, scalars)

    def only_for(self, features: Array) -> None:
        if len(features) <= min(tuning.MAX_FILTERED_VALUES, self.job.max_memory // 256):
            bits = len(features).bit_length() + 4
            self._wanted = np.zeros(1 << bits, bool)
            self._wanted[(features.astype(np.int64) * kernels.MULTIPLIER).view(np.uint64) >> 64 - bits] = True

    def inverted(self, rows: PreparedCsr, kept: bool) -> Panel:
        machine, (vectors, stored), m = self._machine, rows.vectors.shape, len(rows.ends) - 1
        picked, features, size = np.empty(stored, np.int64), address(rows.features), rows.features.itemsize
        wanted, shift = address(self._wanted), 65 - len(self._wanted).bit_length()
        pick = kernels.filter_kernel(machine, size)
        count = pick.run(address(rows.ends), features, wanted, address(picked), m, shift)
        bits = max(count.bit_length(), kernels.ROW_BITS)
        crowded = max(m // (tuning.KEPT_STRIP_SHARE if kept else tuning.STRIP_SHARE), tuning.MIN_STRIP_ROWS)
        starts, entries = np.zeros((1 << bits) + 1, np.int32), np.empty(count + SPARE, np.int64)
        values = np.empty(vectors * count + SPARE)
        table = address(starts), address(entries), address(values), count, bits, crowded
        invert = kernels.invert_kernel(machine, size, vectors)
        dense = invert.run(*table, address(picked), features, address(rows.vectors), stored)
        del picked
        pitch = m + -m % LINE
        strips = _aligned_zeros(dense * vectors * pitch)
        headers = np.empty(3 * (count // crowded + 1), np.int64)
        if dense:
            kernels.strip_kernel(machine, vectors).run(*table, address(strips), address(headers), pitch)
        arguments = (*table, *map(address, (strips, headers, rows.scalars)), m)
        return Panel(m, arguments, (starts, entries, values, strips, headers, rows.scalars))

    def tile(self, queries: PreparedCsr, panel: Any) -> Array:
        n, m, dtype = len(queries.ends) - 1, panel.rows, self.job.dtype
        tile = np.empty((n, m), dtype)
        sums = _aligned_zeros(len(self.expansion.cross_terms) * (m + -m % LINE + SPARE))
        kernel = kernels.tile_kernel(self._machine, self.expansion, dtype, queries.features.itemsize)
        kernel.run(self._packed, *panel.arguments, *map(address, (*queries, sums, tile)), n)
        return tile
