"""The k nearest rows where the corpus is short or the queries are few, from all of each query's values.

A scan pays for each of the many pairs that meet a query's limit before that has tightened, and takes Python
to set up. This way is worked out once for some shapes, and then runs natively.
"""

from __future__ import annotations

import itertools
import struct
from typing import NamedTuple

from xpdist._engines.cpu.frame import frame_of
from xpdist._engines.cpu.jit.native import Kernel, Scratch, address
from xpdist._engines.cpu.kernels import codes
from xpdist._engines.cpu.kernels.brief import TALLEST_PAIRWISE, brief_kernel
from xpdist._engines.cpu.kernels.estimates import TALLEST_BAND, estimating_kernel, list_pitch
from xpdist._engines.cpu.kernels.ordering import ENTRY
from xpdist._engines.cpu.kernels.selection import merging_kernel, row_pitch, workspace_size
from xpdist._engines.cpu.kernels.state import NO_DIAGONAL, Filters
from xpdist._engines.cpu.kernels.sweep import band_bytes
from xpdist._engines.cpu.methods import READING, SCREEN_GAIN, Screened, Tiled
from xpdist._engines.cpu.results import Sizes
from xpdist._engines.cpu.schedule import Schedule, Task
from xpdist._engines.cpu.window import on_host, set_filters
from xpdist._engines.cpu.workload import BLOCK_BYTES, Workload, even_step
from xpdist._engines.job import Corpus, Filter, Form
from xpdist._engines.tiles import ceil_div

# In the units of `Program.work`: picking a list, and more for each of its places.
LIST_WORK, PLACE_WORK = 2**13, 2**11
# Up to this many queries make one band, and threads take separate parts of the corpus.
ONE_BAND = 24
WIDEST_PART = 2**14
NEAR_BYTES, CACHED_BYTES = 2**14, 2 * BLOCK_BYTES
"""What stays in the first level of the cache, and in the second."""
TASKS_A_THREAD = 4
# Rows this long come from memory to be scored, so a band is made tall for its queries to share them.
LONG_ROW = 1024

_packed = struct.Struct("6q").pack


class Request(NamedTuple):
    """The shapes of the operands, with their batch axes, and the form of every call's filter."""

    load: Workload
    x: Sizes
    y: Sizes
    k: int
    form: Form
    same: bool
    """The queries are the corpus."""


class Brief:
    """Computes each pair on its own."""

    needs_corpus = False
    """Even if that is not kept."""

    def __init__(self, request: Request, pair_work: int, row_work: int, least_task: int = 1) -> None:
        """A task spends `row_work` on each row of the corpus, which `least_task` queries repay."""
        load, x, y, k, (mask, labels, diagonal), _ = request
        self._load, self._k, self._extent = load, k, (max(x[0], y[0]), x[1], y[1])
        self._filtered = mask is not None or labels is not None
        self._filters = bytes(Filters(diagonal=NO_DIAGONAL if diagonal is None else diagonal))
        (batches, n, m), size, list_work = self._extent, load.job.item_bytes, LIST_WORK + k * PLACE_WORK
        self._work = batches * (n * (m * pair_work + list_work) + m * row_work)
        pairs = load.task_pairs(pair_work + list_work // m)
        self._threads = threads = load.crew_for(self._work)
        width, queries = m, batches * n
        if batches == 1 and n <= ONE_BAND:
            most = min(CACHED_BYTES // (n * size), WIDEST_PART, pairs // n, max(ceil_div(m, threads), 16 * k))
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
        self._schedule: Schedule | None = None

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        """The rows of a band, and the kernel's scratch, for a task of this size."""
        band = min(n, TALLEST_PAIRWISE)
        return band, (band * row_pitch(m) * self._load.job.item_bytes, workspace_size(m))

    def _kernel(self) -> Kernel:
        return brief_kernel(self._load.program, None, self._filtered)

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
        self._schedule = Schedule(self._load.program.machine, tasks, self._work, self._threads, self._scratch)
        return self._schedule

    def fill(self, x: int, y: int, values: int, indices: int, corpus: Corpus | None, allow: Filter) -> bool:
        """Takes the addresses of the arrays, and tells whether it has filled them: a screen may give up."""
        filters, load, schedule = self._filters, self._load, self._schedule or self._scheduled()
        if self._filtered:
            allow = on_host(allow)
            filters = bytes(set_filters(Filters(), allow))
        panels, advance = self._prepared(corpus) if corpus else (0, 0), load.job.advance
        if not self._lists:
            return not schedule.run(filters + _packed(x, y, values, indices, *panels) + self._rest, advance)
        lists, merge = Scratch(*self._lists), merging_kernel(load.program.machine, load.program.real)
        if schedule.run(filters + _packed(x, y, *lists.parts[:2], *panels) + self._rest, advance):
            return False
        merge.run(*lists.parts, values, indices, self._parts, self._extent[1], self._k)
        return True


def _band_rows(method: Tiled | Screened, n: int, m: int, row_bytes: int, least: int = 0) -> int:
    """Each band reads all of the panels, so if those outgrow the cache it must be tall."""
    height = method.shape.height
    if method.whole_size(m) <= CACHED_BYTES:
        tiles = max(NEAR_BYTES // (row_bytes * height), 1)
    else:
        tiles = max(CACHED_BYTES // (row_bytes * height), 4)
    return n if n <= ONE_BAND else even_step(n, max(min(tiles, 8) * height, least), height)


class TiledBrief(Brief):
    """If `keep`, the corpus holds the panels. Otherwise each task packs its own."""

    def __init__(self, request: Request, keep: bool) -> None:
        load, work = request.load, request.load.program.work(request.load.d)
        self._tiled = Tiled(
            load, request.x[1], request.y[1], load.job.max_memory, False, load.program.unguarded
        )
        self._keep, reading = keep, 2 if keep else READING
        super().__init__(request, work, work * reading, 16 * reading)

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        tiled, program = self._tiled, self._tiled.layout.program
        row = row_pitch(m) * program.real.size
        band = _band_rows(tiled, n, m, row)
        planes, stats = (band * size for size in band_bytes(program, self._load.d))
        panels, hazards = (
            0 if self._keep else tiled.whole_size(m if band < n else 1),
            n * program.real.size + row,
        )
        return band, (band * row, workspace_size(m), planes, stats, panels, tiled.staging, hazards)

    def _kernel(self) -> Kernel:
        return brief_kernel(self._load.program, self._tiled.shape, self._filtered)

    def _prepared(self, corpus: Corpus) -> tuple[int, int]:
        return self._tiled.kept_in(corpus).parts[0] if self._keep else 0, 0


class ScreenedBrief(Brief):
    """The corpus holds the codes, which count as scratch unless it is to `keep` them."""

    needs_corpus = True

    def __init__(self, request: Request, keep: bool) -> None:
        load, m = request.load, request.y[1]
        self._screen = Screened(load, request.x[1], m, load.job.max_memory)
        self._least_band = min(load.d // 6, TALLEST_BAND - 8) if load.d >= LONG_ROW else 0
        work = load.program.work(load.d) // SCREEN_GAIN + 16
        super().__init__(request, work, 2 * work, max(2 * ONE_BAND, self._least_band))
        self.memory += 0 if keep else self._screen.whole_size(m)

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        row = 4 * row_pitch(m)
        band = _band_rows(self._screen, n, m, row, self._least_band)
        words, lists = 4 * band * codes.code_words(self._load.d), band * list_pitch(self._k) * ENTRY.size
        table = 4 * codes.table_words(self._load.program) * (band + codes.GROUP)
        return band, (band * row, workspace_size(m), words, table, self._screen.staging, lists)

    def _kernel(self) -> Kernel:
        return estimating_kernel(self._load.program, self._screen.shape, self._filtered)

    def _prepared(self, corpus: Corpus) -> tuple[int, int]:
        return self._screen.kept_in(corpus).parts[0], address(frame_of(self._load, corpus).settings)
