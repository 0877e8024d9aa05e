"""The k nearest rows where the corpus is short or the queries are few, from all of each query's values.

A scan pays for each of the many pairs that meet a query's limit before that has tightened, and takes Python
to set up. This way is worked out once for some shapes, and then runs natively.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu.frame import frame_of
from xpdist._engines.cpu.kernels.prefilter import codes
from xpdist._engines.cpu.kernels.prefilter.materialise import (
    MAX_PREFILTER_BAND,
    list_pitch,
    prefiltered_materialise_kernel,
)
from xpdist._engines.cpu.kernels.program import LONG_ROW_VECTORS
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.kernels.search.filters import NO_DIAGONAL, FilterFields
from xpdist._engines.cpu.kernels.search.materialise import (
    L1_BYTES,
    L2_BYTES,
    MAX_PAIRWISE_BAND,
    materialise_kernel,
)
from xpdist._engines.cpu.kernels.search.selection import merge_top_k_kernel, row_pitch, workspace_size
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes
from xpdist._engines.cpu.methods import FEW_QUERIES, SCREEN_GAIN, Screened, Tiled
from xpdist._engines.cpu.tasks import scheduled
from xpdist._engines.cpu.tuning import READING
from xpdist._engines.cpu.window import on_host, set_filters
from xpdist._engines.cpu.workload import PAIRWISE_PENALTY, Host, Workload
from xpdist._engines.job import ignore_progress
from xpdist._engines.pairs import Corpus, Filter, FilterForm, Shape
from xpdist._llvm.native import Kernel, Scratch, address
from xpdist._llvm.schedule import Schedule, Task

# In the units of `Program.work`: picking a list, and more for each of its places.
LIST_WORK, PLACE_WORK = 2**13, 2**11
# Up to this many queries make one band, and threads take separate parts of the corpus.
ONE_BAND = 24
WIDEST_PART = 2**14
TASKS_A_THREAD = 4
# Rows this long come from memory to be scored, so a band is made tall for its queries to share them.
LONG_ROW = 1024
# Fewer pairs do not repay transposing rows.
LEAST_TILED = 512
# The work of a search within a radius is reckoned as for this many neighbours.
USUAL_HITS = 16

_packed, _packed_addresses = struct.Struct("6q").pack, struct.Struct("8qd").pack


class Request(NamedTuple):
    """The shapes of the operands, with their batch axes, and the form of every call's filter."""

    load: Workload
    x: Shape
    y: Shape
    k: int
    form: FilterForm
    same: bool
    """The queries are the corpus."""
    within: bool = False
    """The lists hold the rows within a radius, of which there is room for k."""


class Brief:
    """Computes each pair on its own."""

    needs_corpus = False
    """Even if that is not kept."""

    def __init__(self, request: Request, pair_work: int, row_work: int, least_task: int = 1) -> None:
        """A task spends `row_work` on each row of the corpus, which `least_task` queries repay."""
        load, x, y, k, (mask, labels, diagonal), _, self._within = request
        self._load, self._k, self._extent = load, k, (max(x[0], y[0]), x[1], y[1])
        self._filtered = mask is not None or labels is not None
        self._filters = bytes(FilterFields(diagonal=NO_DIAGONAL if diagonal is None else diagonal))
        (batches, n, m), size = self._extent, load.job.item_bytes
        list_work = LIST_WORK + (min(k, USUAL_HITS) if self._within else k) * PLACE_WORK
        self._work = batches * (n * (m * pair_work + list_work) + m * row_work)
        pairs = load.task_pairs(pair_work + list_work // m)
        self._threads = threads = load.crew_for(self._work)
        width, queries = m, batches * n
        if batches == 1 and n <= ONE_BAND and not self._within:
            most = min(L2_BYTES // (n * size), WIDEST_PART, pairs // n, max(ceil_div(m, threads), 16 * k))
            width = min(even_step(m, most, 64), m)
        if width == m and threads > 1:
            queries = ceil_div(
                queries, threads * min(max(queries // (threads * least_task), 1), TASKS_A_THREAD)
            )
        queries = max(min(queries, pairs // width), 1)
        height, self._parts = even_step(n, queries), ceil_div(m, width)
        self._steps, places = (max(queries // n, 1), height, width), self._parts * k
        band, self._scratch = self._band(height, width)
        self._lists = (places * n * size, places * n * 8, places * ENTRY.size) if width < m else ()
        self.memory = threads * sum(self._scratch) + sum(self._lists)
        steps = (0 if shape[0] == 1 else shape[1] * load.d for shape in (x, y))
        self._rest = _packed(*steps, n, load.d, k, band) + load.parameters
        # Even if it is not needed yet, so that a longer corpus has nothing more to compile.
        self._merge = merge_top_k_kernel(load.program.machine, load.program.real)
        self._schedule: Schedule | None = None

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        """The rows of a band, and the kernel's scratch, for a task of this size."""
        band = min(n, MAX_PAIRWISE_BAND)
        return band, (band * row_pitch(m) * self._load.job.item_bytes, workspace_size(m))

    def _kernel(self) -> Kernel:
        return materialise_kernel(self._load.program, None, self._filtered, self._within)

    def _prepared(self, corpus: Corpus) -> tuple[int, int]:
        """The addresses of its panels and of their settings, or null."""
        return 0, 0

    def _scheduled(self) -> Schedule:
        kernel, n, tasks = self._kernel(), self._extent[1], list[Task]()
        cuts = (
            [(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self._extent, self._steps, strict=True)
        )
        for (first, last), (top, bottom), (left, right) in itertools.product(*cuts):
            ranges = first, last, top, bottom, left, right, left // self._steps[2] * n
            tasks.append((kernel, ranges, (last - first) * (bottom - top) * (right - left)))
        self._schedule = scheduled(tasks, self._work, self._threads, self._scratch)
        return self._schedule

    def fill(self, x: int, y: int, values: int, indices: int, corpus: Corpus | None, allow: Filter) -> bool:
        """Takes the addresses of the arrays, and tells whether it has filled them: a screen may give up."""
        panels, advance = self._prepared(corpus) if corpus else (0, 0), self._load.job.advance
        flag = ctypes.c_int64()
        rest = *panels, ctypes.addressof(flag), 0, 0
        if not self._lists:
            return not self._run(allow, _packed_addresses(x, y, values, indices, *rest), advance)
        lists = Scratch(*self._lists)
        if self._run(allow, _packed_addresses(x, y, *lists.parts[:2], *rest), advance):
            return False
        self._merge.run(*lists.parts, values, indices, self._parts, self._extent[1], self._k)
        return True

    def room_for_hits(self) -> tuple[Host, Host]:
        pairs = self._extent[1] * self._extent[2]
        return np.empty(pairs, self._load.job.dtype), np.empty(pairs, np.int64)

    def hits(
        self, x: Host, y: Host, radius: float, allow: Filter, room: tuple[Host, Host] | None = None
    ) -> tuple[Host, Host, Host]:
        """Values, indices and offsets. Each task lists its hits from where its first query has room."""
        (_, n, m), height = self._extent, self._steps[1]
        lists, offsets = room or self.room_for_hits(), np.zeros(n + 1, np.int64)
        arrays = address(x), address(y), address(lists[0]), address(lists[1])
        self._run(allow, _packed_addresses(*arrays, 0, 0, 0, address(offsets) + 8, radius), ignore_progress)
        np.add.accumulate(offsets, out=offsets)
        if height >= n:
            return lists[0][: offsets[n]].copy(), lists[1][: offsets[n]].copy(), offsets
        ends = [*offsets[:n:height].tolist(), int(offsets[n])]
        spans = [
            slice(t * height * m, t * height * m + b - a) for t, (a, b) in enumerate(itertools.pairwise(ends))
        ]
        values, indices = (np.concatenate([each[span] for span in spans]) for each in lists)
        return values, indices, offsets

    def _run(self, allow: Filter, addresses: bytes, advance: Callable[[int], object]) -> int:
        filters = self._filters
        if self._filtered:
            allow = on_host(allow)
            filters = bytes(set_filters(FilterFields(), allow))
        return (self._schedule or self._scheduled()).run(filters + addresses + self._rest, advance)


def _band_rows(method: Tiled | Screened, n: int, m: int, row_bytes: int, least: int = 0) -> int:
    """Each band reads all of the panels, so if those outgrow the cache it must be tall."""
    height = method.shape.height
    if method.read_size(m) <= L2_BYTES:
        tiles = max(L1_BYTES // (row_bytes * height), 1)
    else:
        tiles = max(L2_BYTES // (row_bytes * height), 4)
    return n if n <= ONE_BAND else even_step(n, max(min(tiles, 8) * height, least), height)


class TiledBrief(Brief):
    """If `keep`, the corpus holds the panels. Otherwise each task packs its own."""

    def __init__(self, request: Request, keep: bool) -> None:
        load, work = request.load, request.load.program.work(request.load.d)
        (_, n, _), (_, m, _) = request.x, request.y
        self._tiled = Tiled(load, n, m, load.job.max_memory, load.program.unguarded, keep)
        self._keep, reading = keep, 2 if keep else READING
        super().__init__(request, work, work * reading, 16 * reading)

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        tiled, program = self._tiled, self._tiled.layout.program
        row, features = row_pitch(m) * program.real.size, self._load.d * program.real.size
        band = _band_rows(tiled, n, m, row + tiled.layout.unpacked * features)
        # A single band needs no panel twice, which is better where those far outweigh it.
        if not self._keep and tiled.read_size(m) > max(L2_BYTES, 2 * n * (row + features)):
            band = n
        planes, stats = (band * size for size in band_bytes(program, self._load.d))
        panels, hazards = (
            0 if self._keep else tiled.whole_size(m if band < n else 1),
            n * program.real.size + row,
        )
        return band, (band * row, workspace_size(m), planes, stats, panels, tiled.staging, hazards)

    def _kernel(self) -> Kernel:
        return materialise_kernel(
            self._load.program, (self._tiled.layout, self._tiled.shape), self._filtered, self._within
        )

    def _prepared(self, corpus: Corpus) -> tuple[int, int]:
        return self._tiled.kept_in(corpus).parts[0] if self._keep else 0, 0


class ScreenedBrief(Brief):
    """The corpus holds the codes, which count as scratch unless it is to `keep` them."""

    needs_corpus = True

    def __init__(self, request: Request, keep: bool) -> None:
        load, m = request.load, request.y[1]
        self._screen = Screened(load, request.x[1], m, load.job.max_memory)
        self._least_band = min(load.d // 6, MAX_PREFILTER_BAND - 8) if load.d >= LONG_ROW else 0
        work = load.program.work(load.d) // SCREEN_GAIN + 16
        super().__init__(request, work, 2 * work, max(2 * ONE_BAND, self._least_band))
        self.memory += 0 if keep else self._screen.whole_size(m)

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        row = 4 * row_pitch(m)
        band = _band_rows(self._screen, n, m, row, self._least_band)
        words, lists = 4 * band * codes.code_words(self._load.d), band * list_pitch(self._k) * ENTRY.size
        table = 4 * codes.metadata_words(self._load.program) * (band + codes.ENCODED_AT_ONCE)
        return band, (band * row, workspace_size(m), words, table, self._screen.staging, lists)

    def _kernel(self) -> Kernel:
        return prefiltered_materialise_kernel(self._load.program, self._screen.shape, self._filtered)

    def _prepared(self, corpus: Corpus) -> tuple[int, int]:
        return self._screen.kept_in(corpus).parts[0], address(frame_of(self._load, corpus).settings)


def unscreened(request: Request, keep: bool) -> Brief:
    if _has_tiles(request, keep):
        return TiledBrief(request, keep)
    work = request.load.program.work(request.load.d) * PAIRWISE_PENALTY
    return Brief(request, work, 2 * work)


def _has_tiles(request: Request, keep: bool) -> bool:
    load, (batches, n, d), (corpora, m, _), *_ = request
    program = load.program
    if program.graph.tiling is None or program.graph.packed or d < LONG_ROW_VECTORS * program.lanes:
        return max(batches, corpora) * n * m >= LEAST_TILED and Tiled.pays(load, n, keep)
    # One query or two would share little in a tile, unless it is the work on each row's planes.
    return keep or n >= (2 if program.row_reductions else FEW_QUERIES)
