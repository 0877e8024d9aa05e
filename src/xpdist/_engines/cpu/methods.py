"""The three ways to scan a corpus, with the scratch that each needs and what it keeps of the corpus."""

from __future__ import annotations

import ctypes
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator

import numpy as np

from xpdist._arrays import to_numpy
from xpdist._engines.cpu.jit.native import Kernel, Scratch, address
from xpdist._engines.cpu.kernels import codes
from xpdist._engines.cpu.kernels.panels import Panels, pack_kernel
from xpdist._engines.cpu.kernels.rows import side_kernel
from xpdist._engines.cpu.kernels.scan import can_prune, pairwise_scan_kernel, tiled_scan_kernel
from xpdist._engines.cpu.kernels.screen import screened_scan_kernel
from xpdist._engines.cpu.kernels.sweep import band_bytes, shape_for
from xpdist._engines.cpu.kernels.tile import Shape
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.workload import BLOCK_BYTES, PAIRWISE_PENALTY, Host, Workload
from xpdist._engines.job import Corpus
from xpdist._engines.tiles import ceil_div
from xpdist._graph.tiling import Side

MOST_QUERIES = 2**12
"""In one call of a kernel. Packing the corpus again for each such band costs next to nothing."""
# Fewer queries than this leave most rows of a tile idle.
FEW_QUERIES = 3
# Reading and packing a row costs about as much as this many more queries.
READING = 8
CENTRE_SAMPLE = 63


class Method(ABC):
    columns: int
    """In a block. Calls must start at multiples of it if the method has kept anything."""
    most_queries = MOST_QUERIES
    slowness = 1
    """Compared with a tile."""

    @abstractmethod
    def kernel(self, both_ways: bool) -> Kernel: ...

    @abstractmethod
    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        """Those after the ranges, for one thread, and the scratch that they point into."""

    def pack_ahead(self, y: Host, room: int) -> bool:
        return False


class Pairwise(Method):
    slowness = PAIRWISE_PENALTY

    def __init__(self, load: Workload) -> None:
        self._program = load.program
        self.columns = 64 * ceil_div(BLOCK_BYTES, 64 * load.d * load.program.stored.size)

    def kernel(self, both_ways: bool) -> Kernel:
        return pairwise_scan_kernel(self._program)

    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        return [self.columns], None


class _Packed(Method):
    """A method that reads panels, which `_pack` makes with `_settings`."""

    _kept: Scratch | None = None
    _settings: int
    _staging: int
    _key: Hashable

    def __init__(self, load: Workload, m: int, room: int, width: int, panel: int, query_bytes: int) -> None:
        self._load, self._width, self._panel = load, width, panel
        panels = min(max(BLOCK_BYTES // panel, 1), ceil_div(m, width), max(room // 2 // panel, 1))
        self.columns, self.most_queries = (
            panels * width,
            min(MOST_QUERIES, (room - panels * panel) // max(query_bytes, 1)),
        )

    @property
    def fits(self) -> bool:
        return self.most_queries > 0

    @abstractmethod
    def _pack(self) -> Kernel: ...

    def _scratch(self, whole_corpus: bool, *sizes: int) -> tuple[list[int], Scratch]:
        kept = self._kept.parts[0] if self._kept is not None and whole_corpus else 0
        scratch = Scratch(0 if kept else self.columns // self._width * self._panel, self._staging, 8, *sizes)
        ctypes.c_int64.from_address(scratch.parts[2]).value = 0
        return [self.columns, kept, *scratch.parts], scratch

    def kept_in(self, corpus: Corpus) -> Scratch:
        """The panels of the whole corpus, which an earlier search may have packed."""
        return corpus.derived(self._key, lambda: self._packed_whole(to_numpy(corpus.rows)[0]))

    def keep(self, corpus: Corpus) -> None:
        self._kept = self.kept_in(corpus)

    def pack_ahead(self, y: Host, room: int) -> bool:
        """Packs the whole corpus for this search if it fits, and tells whether it is now packed."""
        if self._kept is None and ceil_div(len(y), self._width) * self._panel <= room:
            self._kept = self._packed_whole(y)
        return self._kept is not None

    def _packed_whole(self, y: Host) -> Scratch:
        (m, d), pack, step = y.shape, self._pack(), self.columns
        panels = Scratch(ceil_div(m, self._width) * self._panel)

        def work(starts: Iterator[int]) -> None:
            staging = Scratch(self._staging)
            for start in starts:
                target = panels.parts[0] + start // self._width * self._panel
                pack.run(
                    self._settings, d, min(step, m - start), address(y[start:]), d, target, staging.parts[0]
                )

        share(work, range(0, m, step), self._load.threads_for(y.nbytes * PAIRWISE_PENALTY))
        return panels


class Tiled(_Packed):
    def __init__(self, load: Workload, n: int, m: int, room: int, prune: bool) -> None:
        program, d, shape = load.program, load.d, shape_for(load.program, m)
        self.shape = _lowered(shape, n)
        self.layout = Panels(program, shape.width, prune and can_prune(program))
        self._key = program.machine, shape.width, self.layout.by_count
        self._band = (*band_bytes(program, d), 16 * self.layout.by_count)
        panel = self.layout.size(d)
        room -= self.layout.staging_size(d, shape.width * max(min(BLOCK_BYTES, room) // panel, 1))
        super().__init__(load, m, room, shape.width, panel, sum(self._band))
        self._settings, self._staging = load.parameters_address, self.layout.staging_size(d, self.columns)

    @staticmethod
    def pays(load: Workload, n: int, keep: bool) -> bool:
        return load.program.plan.tiling is not None and (keep or n >= FEW_QUERIES or load.d <= 8)

    def _pack(self) -> Kernel:
        return pack_kernel(self.layout)

    def kernel(self, both_ways: bool) -> Kernel:
        return tiled_scan_kernel(self.layout, self.shape, both_ways)

    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        return self._scratch(whole_corpus, *(queries * size for size in self._band))


class Screened(_Packed):
    def __init__(self, load: Workload, n: int, m: int, room: int) -> None:
        d, shape = load.d, codes.code_shape(load.program.machine)
        self._shape, self._key = _lowered(shape, n), (load.program.machine, "codes")
        query_bytes = 4 * (codes.code_words(d) + codes.table_words(load.program))
        self._staging = codes.code_staging_size(load.program, d)
        room -= self._staging + 2 * codes.GROUP * 4 * codes.table_words(load.program)
        super().__init__(load, m, room, shape.width, codes.code_panel_size(load.program, d), query_bytes)

    @staticmethod
    def applies(load: Workload) -> bool:
        plan = load.program.plan
        if plan.packed or not plan.monotone or plan.reach is None or plan.tiling is None:
            return False
        suitable = plan.tiling.geometry is not None and load.d <= codes.LONGEST_ROW
        return suitable and codes.has_byte_products(load.program.machine)

    def adapt(self, corpus: Corpus, y: Host) -> None:
        """Settles what rows are measured from, which must be done before anything is encoded."""
        self._frame = centre, factors, zoom = corpus.derived("frame", lambda: _frame(self._load, y))
        settings = struct.pack("3qd", self._load.parameters_address, address(centre), address(factors), zoom)
        self._packed_settings = np.frombuffer(bytearray(settings), np.uint8)
        self._settings = address(self._packed_settings)

    def _pack(self) -> Kernel:
        return codes.code_pack_kernel(self._load.program)

    def kernel(self, both_ways: bool) -> Kernel:
        return screened_scan_kernel(self._load.program, self._shape, both_ways)

    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        tables = 4 * codes.table_words(self._load.program) * (queries + 2 * codes.GROUP)
        arguments, scratch = self._scratch(whole_corpus, 4 * queries * codes.code_words(self._load.d), tables)
        return [*arguments[:-2], self._settings, *arguments[-2:]], scratch


def _lowered(shape: Shape, n: int) -> Shape:
    """A lower tile, if few queries would leave many rows of that one idle."""
    if n < FEW_QUERIES:
        return shape._replace(height=1)
    return (
        shape._replace(height=4) if shape.height > 4 and n + -n % 4 < n + -n % shape.height <= 12 else shape
    )


def _frame(load: Workload, y: Host) -> tuple[Host, Host, float]:
    """A centre, a factor for each feature, and the power of two in those that makes gaps of about 1.

    Any would be right. Medians are not moved by a few giant or undefined rows.
    """
    tiling, (m, d) = load.program.tiling, y.shape
    count = max(min(CENTRE_SAMPLE, load.job.max_memory // (8 * y[0].nbytes)), 1)
    stride = max(m // count, 1)
    sample = y[::stride][:count].copy()
    if not load.program.uses_rows(tiling.b):
        planes = side_kernel(load.program, Side(tiling.b.planes, load.program.row_folds))
        folds = np.empty(len(load.program.row_folds) * len(sample), y.dtype)
        planes.run(
            load.parameters,
            d,
            len(sample),
            address(y),
            stride * d,
            0,
            address(sample),
            address(folds),
            len(sample),
        )
    middle = np.sort(sample, axis=0)[len(sample) // 2]
    centre, factors, zoom = np.where(np.isfinite(middle), middle, 0), np.ones(d, y.dtype), 1.0
    if tiling.weight is not None:
        factors = np.sqrt(to_numpy(load.job.formula.parameters[tiling.weight]))
    with np.errstate(all="ignore"):
        spread = float(np.sort(np.abs((sample - centre) * factors).max(axis=1))[len(sample) // 2])
        if tiling.is_length and 0 < spread < math.inf:
            widest = np.finfo(y.dtype).maxexp - 2
            wanted = 2.0 ** min(max(-math.frexp(spread)[1], -widest), widest)
            # A factor must not lose digits to underflow, nor overflow.
            zoom = wanted if np.array_equal(factors * wanted / wanted, factors) else 1.0
    return centre, factors * zoom, zoom
