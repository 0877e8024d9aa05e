"""Panels and tiles by the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.cpu.kernels.printer import packed_parameters
from xpdist._engines.job import Job
from xpdist._engines.sparse import kernels
from xpdist._engines.sparse.rows import Prepared, Sparse
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address
from xpdist._llvm.values import LaneType, integers

# From one row in so many, a feature is quicker to add as a strip. An index spends less memory on that.
STRIP_SHARE, KEPT_STRIP_SHARE, LEAST_CROWDED = 6, 2, 8
# Up to this many stored values of queries, a table of their features stays in the cache.
MOST_FILTERED = 2**15
_EVERYTHING = np.ones(2, bool)


class Panel(NamedTuple):
    arrays: tuple[Array, ...]
    addresses: tuple[int, ...]
    sizes: tuple[int, int, int, int]
    """Rows, values, bits of a bucket's number, and the values from which a bucket has a strip."""


def _index(rows: Prepared) -> LaneType:
    return integers(8 * rows.features.itemsize)


def _pitch(rows: int) -> int:
    return rows + -rows % kernels.LINE


def _aligned(size: int) -> Array:
    """Zeros that start on a cache line."""
    memory = np.zeros(size + kernels.LINE)
    return memory[-address(memory) // memory.itemsize % kernels.LINE :]


class CompiledSparse(Sparse):
    def __init__(self, machine: Machine, job: Job) -> None:
        super().__init__(job)
        graph, self._machine, self._wanted = self.expansion.graph, machine, _EVERYTHING
        self._packed = packed_parameters(
            graph, self.parameters, [self.parameters[name] for name in graph.feature_params]
        )

    def prepared(self, side: Side, matrix: Any) -> Prepared:
        # Most calls compensate only a few pairs, which would not repay compiling a kernel.
        if self.expansion.graph.feature_params or self.is_compensated:
            return super().prepared(side, matrix)
        ends, values = matrix.indptr.astype(np.int64), matrix.data
        planes = values[None] if side.vectors == (ROW_A,) else np.empty((len(side.vectors), len(values)))
        stats = np.empty((len(side.scalars), len(ends) - 1))
        kernel = kernels.preparing_kernel(self._machine, self.expansion.graph, side)
        kernel.run(self._packed, *map(address, (ends, values, planes, stats)), len(ends) - 1)
        return Prepared(ends, matrix.indices, planes, stats)

    def only_for(self, features: Array) -> None:
        if len(features) <= min(MOST_FILTERED, self.job.max_memory // 256):
            bits = len(features).bit_length() + 4
            self._wanted = np.zeros(1 << bits, bool)
            self._wanted[(features.astype(np.int64) * kernels.MULTIPLIER).view(np.uint64) >> 64 - bits] = True

    def inverted(self, rows: Prepared, kept: bool) -> Panel:
        machine, (planes, stored), m = self._machine, rows.planes.shape, rows.count
        picked, features = np.empty(stored, np.int64), address(rows.features)
        count = kernels.picking_kernel(machine, _index(rows)).run(
            address(rows.ends),
            features,
            address(self._wanted),
            address(picked),
            m,
            65 - len(self._wanted).bit_length(),
        )
        bits = max(count.bit_length(), kernels.ROW_BITS)
        crowded = max(m // (KEPT_STRIP_SHARE if kept else STRIP_SHARE), LEAST_CROWDED)
        starts, entries = np.zeros((1 << bits) + 1, np.int32), np.empty(count + kernels.SPARE, np.int64)
        values = np.empty(planes * count + kernels.SPARE)
        held = address(starts), address(entries), address(values)
        spread = kernels.inverting_kernel(machine, _index(rows), planes).run(
            address(picked), features, *held[:2], address(rows.planes), held[2], count, stored, bits, crowded
        )
        del picked
        pitch = _pitch(m)
        strips, notes = _aligned(spread * planes * pitch), np.empty(3 * (count // crowded + 1), np.int64)
        if spread:
            kernels.spreading_kernel(machine, planes).run(
                *held, address(strips), address(notes), count, pitch, bits, crowded
            )
        arrays: tuple[Array, ...] = starts, entries, notes, values, strips, rows.stats
        return Panel(arrays, tuple(map(address, arrays)), (m, count, bits, crowded))

    def tile(self, queries: Prepared, panel: Any) -> Array:
        expansion, dtype, m = self.expansion, self.job.dtype, panel.sizes[0]
        tile, sums = (
            np.empty((queries.count, m), dtype),
            _aligned(len(expansion.crosses) * (_pitch(m) + kernels.SPARE)),
        )
        kernels.tile_kernel(self._machine, expansion, dtype, _index(queries)).run(
            self._packed,
            *map(address, (queries.ends, queries.features)),
            *panel.addresses,
            *map(address, (queries.planes, queries.stats, sums, tile)),
            queries.count,
            *panel.sizes,
        )
        return tile
