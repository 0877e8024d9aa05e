"""The three ways to scan a corpus, with the scratch that each needs and what it keeps of the corpus."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Hashable

from xpdist._base.arrays import to_numpy
from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu.frame import frame_of
from xpdist._engines.cpu.kernels.prefilter import codes
from xpdist._engines.cpu.kernels.prefilter.streaming import prefiltered_stream_kernel
from xpdist._engines.cpu.kernels.program import LONG_ROW_VECTORS, Program
from xpdist._engines.cpu.kernels.search.streaming import (
    has_popcount_bound,
    pairwise_stream_kernel,
    tiled_stream_kernel,
)
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes, shape_for
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._engines.cpu.tasks import scheduled
from xpdist._engines.cpu.tuning import BLOCK_BYTES, READING
from xpdist._engines.cpu.workload import PAIRWISE_PENALTY, Workload
from xpdist._engines.pairs import Corpus
from xpdist._llvm.native import Kernel, Scratch, address

MOST_QUERIES = 2**12
"""In one call of a kernel. Packing the corpus again for each such band costs next to nothing."""
# Fewer queries than this leave most rows of a tile idle.
FEW_QUERIES = 3
# The screen is about this many times as fast as a direct scan.
SCREEN_GAIN = 4
# A scan lets few pairs through, so its second bound must cost next to nothing beside a product of codes.
BOUNDED_TWICE = 256
# Transposing a row costs about as much as this many more queries, and then saves this share of their time.
TRANSPOSING, TRANSPOSED_GAIN = 32, 0.25
# Rows of fewer vectors stay in the nearest cache. That halves their transposing, and lets narrow panels pay.
NEAR_VECTORS = 32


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

    def pack_ahead(self, corpus: Corpus, room: int) -> bool:
        """Packs the whole corpus for this search if that fits, and tells whether it is now packed."""
        return False


class Pairwise(Method):
    slowness = PAIRWISE_PENALTY

    def __init__(self, load: Workload) -> None:
        self._program = load.program
        self.columns = 64 * ceil_div(BLOCK_BYTES, 64 * load.d * load.program.stored.size)

    def kernel(self, both_ways: bool) -> Kernel:
        return pairwise_stream_kernel(self._program)

    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        return [self.columns], None


class _Packed(Method):
    """A method that reads panels, which `_pack` makes with `_settings`."""

    _kept: Scratch | None = None
    shape: TileShape
    staging: int
    _key: Hashable

    def __init__(self, load: Workload, m: int, room: int, width: int, panel: int, query_bytes: int) -> None:
        self._load, self._width, self._panel = load, width, panel
        cached = BLOCK_BYTES // self.read_size(width)
        panels = max(min(cached, ceil_div(m, width), room // 2 // max(panel, 1)), 1)
        self.columns, self.most_queries = (
            panels * width,
            min(MOST_QUERIES, (room - panels * panel) // max(query_bytes, 1)),
        )

    @property
    def fits(self) -> bool:
        return self.most_queries > 0

    @abstractmethod
    def _pack(self) -> Kernel: ...

    @abstractmethod
    def _settings(self, corpus: Corpus) -> bytes: ...

    def _scratch(self, whole_corpus: bool, *sizes: int) -> tuple[list[int], Scratch]:
        kept = self._kept.parts[0] if self._kept is not None and whole_corpus else 0
        scratch = Scratch(0 if kept else self.columns // self._width * self._panel, self.staging, 8, *sizes)
        ctypes.c_int64.from_address(scratch.parts[2]).value = 0
        return [self.columns, kept, *scratch.parts], scratch

    def whole_size(self, m: int) -> int:
        return ceil_div(m, self._width) * self._panel

    def read_size(self, m: int) -> int:
        """What the tiles read of so many rows."""
        return self.whole_size(m)

    def kept_in(self, corpus: Corpus) -> Scratch:
        """The panels of the whole corpus, which an earlier search may have packed."""
        return corpus.derived(self._key, lambda: self._packed_whole(corpus))

    def keep(self, corpus: Corpus) -> None:
        self._kept = self.kept_in(corpus)

    def pack_ahead(self, corpus: Corpus, room: int) -> bool:
        if self._kept is None and self.whole_size(corpus.rows.shape[1]) <= room:
            self._kept = self._packed_whole(corpus)
        return self._kept is not None

    def _packed_whole(self, corpus: Corpus) -> Scratch:
        load, y = self._load, to_numpy(corpus.rows)[0]
        (m, d), pack, work = y.shape, self._pack(), len(y) * load.program.work(load.d) * READING
        panels, threads = Scratch(self.whole_size(m)), load.crew_for(work)
        step, tasks = even_step(m, min(self.columns, ceil_div(m, 2 * threads)), self._width), []
        for start in range(0, m, step):
            rows, target = address(y) + start * y.strides[0], panels.parts[0] + self.whole_size(start)
            tasks.append((pack, (d, min(step, m - start), rows, d, target), 0))
        scheduled(tasks, work, threads, [self.staging]).run(self._settings(corpus))
        return panels


class Tiled(_Packed):
    def __init__(
        self, load: Workload, n: int, m: int, room: int, program: Program, keep: bool, prune: bool = False
    ) -> None:
        """`program` is the load's, or that unguarded. PanelLayout to `keep` suit any number of queries."""
        d, straight = load.d, _goes_straight(load, n, m, keep)
        shape = (
            shape_for(program, 4 * program.lanes)._replace(vectors=1) if straight else shape_for(program, m)
        )
        self.shape = _lowered(shape, n)
        self.layout = PanelLayout(program, shape.width, prune and has_popcount_bound(program), straight)
        self._key = self.layout
        self._band = (*band_bytes(program, d), 16 * self.layout.by_popcount)
        panel = self.layout.size(d)
        room -= self.layout.staging_size(d, shape.width * max(min(BLOCK_BYTES, room) // max(panel, 1), 1))
        super().__init__(load, m, room, shape.width, panel, sum(self._band))
        self.staging = self.layout.staging_size(d, self.columns)

    def read_size(self, m: int) -> int:
        return max(self.whole_size(m), ceil_div(m, self._width) * self.layout.vectors_size(self._load.d))

    @staticmethod
    def pays(load: Workload, n: int, keep: bool) -> bool:
        program = load.program
        # On its own, a pair of short rows spends most of its time on any folds of each row.
        short = load.d <= 8 or (bool(program.row_reductions) and 1 < program.partials < program.lanes)
        return program.graph.tiling is not None and (keep or n >= FEW_QUERIES or short)

    def _pack(self) -> Kernel:
        return pack_kernel(self.layout)

    def _settings(self, corpus: Corpus) -> bytes:
        return self._load.parameters

    def kernel(self, both_ways: bool) -> Kernel:
        return tiled_stream_kernel(self.layout, self.shape, both_ways)

    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        return self._scratch(whole_corpus, *(queries * size for size in self._band))


class Screened(_Packed):
    def __init__(self, load: Workload, n: int, m: int, room: int) -> None:
        d, shape = load.d, codes.code_shape(load.program.machine)
        self.shape, self._key = _lowered(shape, n), (load.program.machine, "codes")
        query_bytes = 4 * (codes.code_words(d) + codes.metadata_words(load.program))
        self.staging = codes.code_staging_size(load.program, d)
        room -= self.staging + 2 * codes.ENCODED_AT_ONCE * 4 * codes.metadata_words(load.program)
        super().__init__(load, m, room, shape.width, codes.code_panel_size(load.program, d), query_bytes)

    @staticmethod
    def applies(load: Workload) -> bool:
        graph = load.program.graph
        if graph.packed or not graph.monotone or graph.reach is None or graph.tiling is None:
            return False
        suitable = graph.tiling.geometry is not None and load.d <= codes.LONGEST_ROW
        return suitable and codes.has_int8_dot(load.program.machine)

    def adapt(self, corpus: Corpus) -> None:
        """Settles what rows are measured from, which a scan needs before it encodes any."""
        self._frame = frame_of(self._load, corpus)

    def _settings(self, corpus: Corpus) -> bytes:
        return frame_of(self._load, corpus).settings.tobytes()

    def _pack(self) -> Kernel:
        return codes.code_pack_kernel(self._load.program)

    def kernel(self, both_ways: bool) -> Kernel:
        program = self._load.program
        twice = codes.has_norms(program) and self._load.d >= BOUNDED_TWICE
        return prefiltered_stream_kernel(program, self.shape, both_ways, twice)

    def arguments(self, queries: int, whole_corpus: bool) -> tuple[list[int], Scratch | None]:
        tables = 4 * codes.metadata_words(self._load.program) * (queries + 2 * codes.ENCODED_AT_ONCE)
        arguments, scratch = self._scratch(whole_corpus, 4 * queries * codes.code_words(self._load.d), tables)
        return [*arguments[:-2], address(self._frame.settings), *arguments[-2:]], scratch


def _goes_straight(load: Workload, n: int, m: int, keep: bool) -> bool:
    """Whether long rows would not repay transposed panels, for few queries or with many lanes left idle."""
    program = load.program
    if program.graph.packed or load.d < LONG_ROW_VECTORS * program.lanes:
        return False
    is_near = load.d < NEAR_VECTORS * program.lanes
    columns = m + -m % shape_for(program, m if is_near else 4 * program.lanes).width
    return columns * (n if keep else n + TRANSPOSING // (1 + is_near)) * (1 - TRANSPOSED_GAIN) > m * n


def _lowered(shape: TileShape, n: int) -> TileShape:
    """A lower tile, if few queries would leave many rows of that one idle."""
    if n < FEW_QUERIES:
        return shape._replace(height=1)
    return (
        shape._replace(height=4) if shape.height > 4 and n + -n % 4 < n + -n % shape.height <= 12 else shape
    )
