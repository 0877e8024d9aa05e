"""Tile producers: the layout in which each reads the corpus, its scratch, and its streaming kernel."""

from __future__ import annotations

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.prefilter import codes, own_codes
from xpdist._engines.cpu.kernels.prefilter.products import code_shape
from xpdist._engines.cpu.kernels.prefilter.streaming import prefiltered_stream_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.block_list import gathering_pack_kernel
from xpdist._engines.cpu.kernels.search.selection import WORD
from xpdist._engines.cpu.kernels.search.streaming import pairwise_stream_kernel, tiled_stream_kernel
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes, shape_for
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem, TileKind
from xpdist._engines.cpu.search.quantiser import Quantiser, digest, fit_quantiser
from xpdist._engines.cpu.tasks import address_of, kernel_parameters, native_threads_for, scheduled, task_size
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus
from xpdist._engines.stored_codes import BOUND_WORDS, PANEL_ROWS, StoredCodes, panel_count
from xpdist._llvm.native import CACHE_LINE, Kernel, Scratch, address


class Producer(ABC):
    """It computes or bounds the values of a band of queries against a block of corpus rows."""

    columns: int
    """How many corpus rows a block has."""
    most_queries = tuning.TALLEST_PROBING_BAND

    @abstractmethod
    def kernel(self, both_ways: bool) -> Kernel:
        """The streaming kernel. With `both_ways` it offers each value to both of its rows."""

    def arguments(self, queries: int, panels: int, settings: int) -> tuple[list[int], Scratch | None]:
        """What the kernel takes after its ranges, and the scratch of one thread that those point into.

        `panels` is the address of the whole corpus's panels, or null, and `settings` that of a quantiser.
        """
        return [self.columns], None


class SinglePairs(Producer):
    def __init__(self, search: SearchProblem) -> None:
        self._program, self._is_listed = search.program, search.is_listed
        self.columns = WORD * ceil_div(tuning.BLOCK_BYTES, WORD * search.row_bytes)

    def kernel(self, both_ways: bool) -> Kernel:
        return pairwise_stream_kernel(self._program, self._is_listed)


class PanelReader(Producer):
    """A producer that reads the corpus as panels, each of which holds `shape.width` rows."""

    key: Hashable
    """Producers with equal keys can read each other's panels."""
    staging: int
    """The bytes of scratch that making a block of panels takes."""

    def __init__(
        self, search: SearchProblem, shape: TileShape, panel: int, query_bytes: int, room: int
    ) -> None:
        """A block of panels of `panel` bytes each shares `room` with the band's prepared queries."""
        self.search, self.shape, self._panel = search, shape, panel
        cached = tuning.BLOCK_BYTES // self.read_size(shape.width)
        panel += shape.width * search.gathered_bytes
        panels = max(min(cached, ceil_div(search.m, shape.width), room // 2 // max(panel, 1)), 1)
        self.columns = panels * shape.width
        self.most_queries = min(self.most_queries, (room - panels * panel) // max(query_bytes, 1))

    @abstractmethod
    def _pack_kernel(self) -> Kernel: ...

    def size(self, rows: int) -> int:
        """The bytes that the panels of so many rows take."""
        return ceil_div(rows, self.shape.width) * self._panel

    def read_size(self, rows: int) -> int:
        """The bytes that tiles read for so many rows."""
        return ceil_div(rows, self.shape.width) * self._panel

    def pack(self, y: Array, settings: bytes, panels: int, order: Array = None) -> None:
        """Packs a whole corpus (m, d), given the measure's parameters or a quantiser's settings."""
        (m, d), kernel = y.shape, self._pack_kernel()
        scratch, size = [self.staging], self.search.stored_bytes
        if order is not None:
            kernel = gathering_pack_kernel(self.search.program.machine, kernel)
            scratch.append(self.columns * size)
        work = m * self.search.program.work(d) * tuning.PACKING_QUERIES
        threads = native_threads_for(work, self.search.problem.threads)
        step, tasks = (
            even_step(m, min(self.columns, task_size(m, threads, self.shape.width)), self.shape.width),
            [],
        )
        for start in range(0, m, step):
            rows, target = address(y) + start * y.strides[0], panels + self.size(start)
            source = (rows, d) if order is None else (address(y), size, address(order[start:]))
            tasks.append((kernel, (d, min(step, m - start), *source, target), 0))
        scheduled(tasks, work, threads, scratch).run(settings)

    @abstractmethod
    def prepared(self, job: Job, corpus: Corpus, y: Array, packs: bool) -> Prepared:
        """What its kernel needs of the rows (m, d), which if it `packs` includes the panels of them all."""

    def _with_scratch(self, panels: int, *sizes: int) -> tuple[list[int], Scratch]:
        held = ctypes.sizeof(ctypes.c_int64)
        scratch = Scratch(0 if panels else self.size(self.columns), self.staging, held, *sizes)
        # The kernel notes here which queries it has prepared, which at first are none.
        ctypes.c_int64.from_address(scratch.parts[2]).value = 0
        return [self.columns, panels, *scratch.parts], scratch


class ExactTiles(PanelReader):
    def __init__(self, search: SearchProblem, plan: SearchPlan, program: Program, room: int) -> None:
        """`program` is that of the search, with or without its overflow guards."""
        d, shape, by_popcount = search.d, tile_shape(search, plan.tiles), plan.prefilter == "popcount"
        if plan.folded_bits and shape.height > 1:
            shape = shape._replace(height=max(shape.height, tuning.LOWEST_FOLDED_TILE))
        self.layout = PanelLayout(
            program, shape.width, by_popcount, plan.tiles == "unpacked", plan.folded_bits
        )
        self.key = self.layout
        # Ordering the queries by their popcounts takes two integers for each.
        self._query_bytes, panel = (*band_bytes(program, d), 16 * by_popcount), self.layout.size(d)
        room -= self.layout.staging_size(
            d, shape.width * max(min(tuning.BLOCK_BYTES, room) // max(panel, 1), 1)
        )
        super().__init__(search, shape, panel, sum(self._query_bytes), room)
        self.staging = self.layout.staging_size(d, self.columns)

    def read_size(self, rows: int) -> int:
        # Unpacked panels leave the rows where they are.
        return ceil_div(rows, self.shape.width) * max(self._panel, self.layout.vectors_size(self.search.d))

    def _pack_kernel(self) -> Kernel:
        return pack_kernel(self.layout)

    def prepared(self, job: Job, corpus: Corpus, y: Array, packs: bool) -> Prepared:
        if not packs:
            return Prepared()
        panels = Scratch(self.size(len(y)))
        self.pack(y, kernel_parameters(job), panels.parts[0])
        return Prepared(panels.parts[0], 0, panels)

    def kernel(self, both_ways: bool) -> Kernel:
        return tiled_stream_kernel(self.layout, self.shape, both_ways, self.search.is_listed)

    def arguments(self, queries: int, panels: int, settings: int) -> tuple[list[int], Scratch | None]:
        return self._with_scratch(panels, *(queries * size for size in self._query_bytes))


class Int8Tiles(PanelReader):
    def __init__(self, search: SearchProblem, room: int) -> None:
        program, d = search.program, search.d
        self.key, self.staging = (program.machine, "int8"), codes.code_staging_size(program, d)
        self.code_bytes, self.metadata_bytes = 4 * codes.code_words(d), 4 * codes.metadata_words(program)
        room -= self.staging + 2 * codes.ENCODED_AT_ONCE * self.metadata_bytes
        shape = int8_shape(search)
        panel = shape.width * (self.code_bytes + self.metadata_bytes)
        super().__init__(search, shape, panel, self.code_bytes + self.metadata_bytes, room)
        if own_codes.has_own_codes(program):
            # The codes of a block are then in the staging, which is free once its metadata has been made.
            self.staging = max(self.staging, self.columns * self.code_bytes + own_codes.OVERRUN)

    def size(self, rows: int) -> int:
        panels = ceil_div(rows, self.shape.width) * (self.shape.width // PANEL_ROWS)
        return panels * codes.code_panel_size(self.search.program, self.search.d)

    def _pack_kernel(self) -> Kernel:
        return codes.code_pack_kernel(self.search.program)

    def prepared(self, job: Job, corpus: Corpus, y: Array, packs: bool) -> Prepared:
        program, stored = self.search.program, corpus.codes
        words = codes.kept_code_words(program, self.search.d), codes.metadata_words(program) - BOUND_WORDS
        # Only the codes of a kept corpus can be exported, and the digest would slow a single small search.
        form = [*words, digest(program, job) if self.search.problem.reuse else 0]
        if stored is not None and stored.form.tolist() == form and stored.centre.dtype == job.dtype:
            quantiser = Quantiser(job, stored.centre, stored.factors, stored.scale)
            return Prepared(address(stored.panels), address_of(quantiser.settings), (quantiser, stored))
        quantiser = fit_quantiser(program, job, y)
        if not packs:
            return Prepared(0, address_of(quantiser.settings), quantiser)
        panels = _empty_panels(len(y), sum(words) + BOUND_WORDS)
        self.pack(y, quantiser.settings, address(panels), corpus.order)
        corpus.codes = StoredCodes(np.array(form, np.int64), *quantiser.arrays, panels)
        return Prepared(address(panels), address_of(quantiser.settings), (quantiser, panels))

    def kernel(self, both_ways: bool) -> Kernel:
        program = self.search.program
        twice = codes.has_norms(program) and self.search.d >= tuning.SECOND_BOUND_FEATURES
        return prefiltered_stream_kernel(program, self.shape, both_ways, twice, self.search.is_listed)

    def arguments(self, queries: int, panels: int, settings: int) -> tuple[list[int], Scratch | None]:
        metadata = (queries + 2 * codes.ENCODED_AT_ONCE) * self.metadata_bytes
        arguments, scratch = self._with_scratch(panels, queries * self.code_bytes, metadata)
        return [*arguments[:-2], settings, *arguments[-2:]], scratch


def _empty_panels(m: int, words: int) -> Array:
    """They start on a cache line. Places beyond the last row are zeros, so that no file gets stray memory."""
    shape = panel_count(m), words, PANEL_ROWS
    memory = np.empty(math.prod(shape) + CACHE_LINE // 4, np.int32)
    panels = memory[-address(memory) % CACHE_LINE // 4 :][: math.prod(shape)].reshape(shape)
    panels[m // PANEL_ROWS :] = 0
    return panels


def tile_shape(search: SearchProblem, tiles: TileKind) -> TileShape:
    if tiles == "packed":
        return _lowered(shape_for(search.program, search.m), search.n)
    # An unpacked tile is one vector wide, and as high as the tile for a long corpus.
    height, _, lanes = shape_for(search.program, WORD)
    return _lowered(TileShape(height, 1, lanes), search.n)


def int8_shape(search: SearchProblem) -> TileShape:
    shape = code_shape(search.program.machine)
    if not own_codes.has_own_codes(search.program):
        return _lowered(shape, search.n)
    if search.n <= tuning.IN_PLACE_QUERIES * (search.d // search.program.machine.vector_bytes):
        return shape._replace(height=min(search.n, own_codes.IN_PLACE_HEIGHT))
    return _lowered(shape, max(search.n, tuning.LOW_TILE))


def _lowered(shape: TileShape, n: int) -> TileShape:
    """A lower tile, if n queries would leave many rows of that one idle."""
    low = tuning.LOW_TILE
    if n <= low // 2:
        return TileShape(1, shape.vectors, shape.lanes)
    if low < shape.height and n + -n % low < n + -n % shape.height <= 3 * low:
        return TileShape(low, shape.vectors, shape.lanes)
    return shape


class Prepared(NamedTuple):
    """What a call has derived from its corpus. The addresses are null for what it has not."""

    panels: int = 0
    settings: int = 0
    """The address of the quantiser's settings."""
    owners: object = None
    """Whatever owns the memory of both."""


def prepare(reader: PanelReader, job: Job, corpus: Corpus, y: Array, *, packs: bool) -> Prepared:
    """Fits a quantiser if the reader needs one, and if it `packs`, makes the panels of all rows (m, d)."""
    return corpus.derived(reader.key, lambda: reader.prepared(job, corpus, y, packs))
