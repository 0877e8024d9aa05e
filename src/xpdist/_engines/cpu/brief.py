"""The k nearest rows where the corpus is short or the queries are few, from all of each query's values.

A scan saves work on the pairs that miss a query's limit, but pays for each of the many that meet it before it
has tightened, and takes Python to set up. This way is worked out once for some shapes and then runs natively.
"""

from __future__ import annotations

import itertools
import struct

from xpdist._engines.cpu.jit.native import Scratch
from xpdist._engines.cpu.kernels.brief import brief_kernel
from xpdist._engines.cpu.kernels.ordering import ENTRY
from xpdist._engines.cpu.kernels.selection import merging_kernel, row_pitch, workspace_size
from xpdist._engines.cpu.kernels.state import NO_DIAGONAL, Filters
from xpdist._engines.cpu.kernels.sweep import band_bytes
from xpdist._engines.cpu.methods import READING, Tiled
from xpdist._engines.cpu.results import Sizes
from xpdist._engines.cpu.schedule import Schedule, Task
from xpdist._engines.cpu.window import on_host, set_filters
from xpdist._engines.cpu.workload import BLOCK_BYTES, PAIRWISE_PENALTY, Workload, even_step
from xpdist._engines.job import Corpus, Filter
from xpdist._engines.tiles import ceil_div

# In the units of `Program.work`: picking a list, and more for each of its places.
LIST_WORK, PLACE_WORK = 2**13, 2**11
# Fewer pairs do not repay packing panels.
LEAST_TILED = 512
# Up to this many queries make one band, and threads take separate columns.
ONE_BAND = 24
WIDEST_PART = 2**14
NEAR_BYTES = 2**14
"""Values that stay in the first-level cache."""
TASKS_A_THREAD = 4

_packed_arrays, _packed_sizes = struct.Struct("5q").pack, struct.Struct("6q").pack


class Brief:
    """For operands of these shapes, with their batch axes, and for filters of the form of `allow`."""

    def __init__(self, load: Workload, x: Sizes, y: Sizes, k: int, allow: Filter, keep: bool) -> None:
        program, d, item_bytes = load.program, load.d, load.job.item_bytes
        self._load, self._k, self._extent = load, k, (max(x[0], y[0]), x[1], y[1])
        batches, n, m = self._extent
        self._filtered = allow.mask is not None or allow.labels is not None
        self._filters = bytes(Filters(diagonal=NO_DIAGONAL if allow.diagonal is None else allow.diagonal))
        tiles = batches * n * m >= LEAST_TILED and Tiled.pays(load, n, keep)
        self._tiled = Tiled(load, n, m, load.job.max_memory, prune=False) if tiles else None
        self._keeps = keep and tiles
        pair_work = program.work(d) * (1 if tiles else PAIRWISE_PENALTY)
        reading = m * program.work(d) * (2 if keep or not tiles else READING)
        self._work = batches * (n * (m * pair_work + LIST_WORK + k * PLACE_WORK) + reading)
        self._threads, width, task_pairs = load.crew_for(self._work), m, load.task_pairs(pair_work)
        if batches == 1 and n <= ONE_BAND:
            most = min(2 * BLOCK_BYTES // (n * item_bytes), WIDEST_PART, task_pairs // n)
            width = min(even_step(m, min(most, max(ceil_div(m, self._threads), 16 * k)), 64), m)
        self._parts = ceil_div(m, width)
        rows = batches * n if self._parts > 1 else _queries_a_task(batches * n, self._threads)
        rows = max(min(rows, task_pairs // width), 1)
        self._steps = max(rows // n, 1), even_step(n, rows), width
        band, self._scratch = self._sizes(*self._steps[1:])
        places = self._parts * k
        self._lists = (places * n * item_bytes, places * n * 8, places * ENTRY.size) if width < m else ()
        self.memory = self._threads * sum(self._scratch) + sum(self._lists)
        steps = 0 if x[0] == 1 else n * d, 0 if y[0] == 1 else m * d
        self._rest = _packed_sizes(*steps, n, d, k, band) + load.parameters
        self._schedule: Schedule | None = None

    def _sizes(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        """The rows of a band, and the scratch of `brief_kernel`, for a task of this size."""
        program, d, row = self._load.program, self._load.d, row_pitch(m) * self._load.job.item_bytes
        if self._tiled is None:
            return 1, (row, workspace_size(m), 0, 0, 0, 0)
        layout, height = self._tiled.layout, self._tiled.shape.height
        panels = ceil_div(m, layout.width) * layout.size(d)
        # Each band reads all of the panels, so if those outgrow the second-level cache it must be tall.
        wanted = NEAR_BYTES if panels <= 2 * BLOCK_BYTES else 2 * BLOCK_BYTES
        band = n if n <= ONE_BAND else min(min(max(wanted // (row * height), 1), 8) * height, n)
        planes, stats = (band * size for size in band_bytes(program, d))
        own = 0 if self._keeps else panels if band < n else layout.size(d)
        return band, (band * row, workspace_size(m), planes, stats, own, layout.staging_size(d, 0))

    def _scheduled(self) -> Schedule:
        program, n, tasks = self._load.program, self._extent[1], list[Task]()
        kernel = brief_kernel(program, None if self._tiled is None else self._tiled.shape, self._filtered)
        cuts = (
            [(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self._extent, self._steps, strict=True)
        )
        for (first, last), (top, bottom), (left, right) in itertools.product(*cuts):
            ranges = first, last, top, bottom, left, right, left // self._steps[2] * n
            tasks.append((kernel, ranges, (last - first) * (bottom - top) * (right - left)))
        self._schedule = Schedule(program.machine, tasks, self._work, self._threads, self._scratch)
        return self._schedule

    def fill(self, x: int, y: int, corpus: Corpus | None, allow: Filter, values: int, indices: int) -> None:
        """Takes the addresses of the arrays. The corpus is needed only if it is kept."""
        filters, kept, load, schedule = self._filters, 0, self._load, self._schedule or self._scheduled()
        if self._filtered:
            allow = on_host(allow)
            filters = bytes(set_filters(Filters(), allow))
        if self._keeps and self._tiled and corpus:
            kept = self._tiled.kept_in(corpus).parts[0]
        if not self._lists:
            schedule.run(filters + _packed_arrays(x, y, values, indices, kept) + self._rest, load.job.advance)
            return
        lists, merge = Scratch(*self._lists), merging_kernel(load.program.machine, load.program.real)
        schedule.run(filters + _packed_arrays(x, y, *lists.parts[:2], kept) + self._rest, load.job.advance)
        merge.run(*lists.parts, values, indices, self._parts, self._extent[1], self._k)


def _queries_a_task(queries: int, threads: int) -> int:
    """Each task packs the corpus again, which takes many queries to repay."""
    tasks = min(max(queries // (threads * 16 * READING), 1), TASKS_A_THREAD)
    return queries if threads == 1 else ceil_div(queries, threads * tasks)
