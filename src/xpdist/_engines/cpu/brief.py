"""The k nearest rows where the corpus is short or the queries are few, from all of each query's values.

A scan pays for each of the many pairs that meet a query's limit before that has tightened, and takes Python
to set up. This way is worked out once for some shapes, and then runs natively.
"""

from __future__ import annotations

import itertools
import struct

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
from xpdist._engines.cpu.workload import BLOCK_BYTES, PAIRWISE_PENALTY, Workload, even_step
from xpdist._engines.job import Corpus, Filter
from xpdist._engines.tiles import ceil_div

# In the units of `Program.work`: picking a list, and more for each of its places.
LIST_WORK, PLACE_WORK = 2**13, 2**11
# Up to this many queries make one band, and threads take separate columns.
ONE_BAND = 24
WIDEST_PART = 2**14
NEAR_BYTES = 2**14
"""Values that stay in the first-level cache."""
TASKS_A_THREAD = 4
# Rows this long come from memory to be scored, so a band is made tall for its queries to share them.
LONG_ROW = 1024

_packed_arrays, _packed_sizes = struct.Struct("6q").pack, struct.Struct("6q").pack


class Brief:
    """For operands of these shapes, with their batch axes, and for filters of the form of `allow`.

    With no `method`, each pair is computed on its own. If `keep`, the corpus holds the method's panels.
    """

    def __init__(
        self,
        load: Workload,
        x: Sizes,
        y: Sizes,
        k: int,
        allow: Filter,
        method: Tiled | Screened | None,
        keep: bool,
    ) -> None:
        d, item_bytes = load.d, load.job.item_bytes
        self._load, self._k, self._method, self._extent = load, k, method, (max(x[0], y[0]), x[1], y[1])
        batches, n, m = self._extent
        self._filtered = allow.mask is not None or allow.labels is not None
        self._filters = bytes(Filters(diagonal=NO_DIAGONAL if allow.diagonal is None else allow.diagonal))
        self.screens = isinstance(method, Screened)
        self._reads_whole = method if keep or self.screens else None
        work = load.program.work(d)
        pair_work = (
            work * PAIRWISE_PENALTY if method is None else work // SCREEN_GAIN + 16 if self.screens else work
        )
        reading = m * pair_work * (READING if method and not self._reads_whole else 2)
        self._work = batches * (n * (m * pair_work + LIST_WORK + k * PLACE_WORK) + reading)
        self._threads, width, task_pairs = load.crew_for(self._work), m, load.task_pairs(pair_work)
        if batches == 1 and n <= ONE_BAND:
            most = min(2 * BLOCK_BYTES // (n * item_bytes), WIDEST_PART, task_pairs // n)
            width = min(even_step(m, min(most, max(ceil_div(m, self._threads), 16 * k)), 64), m)
        self._least_band = min(d // 6, TALLEST_BAND - 8) if self.screens and d >= LONG_ROW else 0
        self._parts = ceil_div(m, width)
        rows = batches * n if self._parts > 1 else self._queries_a_task(batches * n)
        rows = max(min(rows, task_pairs // width), 1)
        self._steps = max(rows // n, 1), even_step(n, rows), width
        band, self._scratch = self._sizes(*self._steps[1:])
        places = self._parts * k
        self._lists = (places * n * item_bytes, places * n * 8, places * ENTRY.size) if width < m else ()
        whole = self._reads_whole.whole_size(m) if self._reads_whole and not keep else 0
        self.memory = self._threads * sum(self._scratch) + sum(self._lists) + whole
        steps = 0 if x[0] == 1 else n * d, 0 if y[0] == 1 else m * d
        self._rest = _packed_sizes(*steps, n, d, k, band) + load.parameters
        self._schedule: Schedule | None = None

    def _queries_a_task(self, queries: int) -> int:
        """Each task reads the corpus again, and may pack it, which takes many queries to repay."""
        least = max(2 * ONE_BAND, self._least_band) if self._reads_whole else 16 * READING
        tasks = min(max(queries // (self._threads * least), 1), TASKS_A_THREAD)
        return queries if self._threads == 1 else ceil_div(queries, self._threads * tasks)

    def _sizes(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        """The rows of a band, and the kernel's scratch, for a task of this size."""
        program, d, method = self._load.program, self._load.d, self._method
        row = row_pitch(m) * (4 if self.screens else program.real.size)
        if method is None:
            band = min(n, TALLEST_PAIRWISE)
            return band, (band * row, workspace_size(m), 0, 0, 0, 0, 0)
        height, panels = method.shape.height, method.whole_size(m)
        # Each band reads all of the panels, so if those outgrow the second-level cache it must be tall.
        tiles = (
            NEAR_BYTES // (row * height)
            if panels <= 2 * BLOCK_BYTES
            else max(2 * BLOCK_BYTES // (row * height), 4)
        )
        band = (
            n
            if n <= ONE_BAND
            else even_step(n, max(min(max(tiles, 1), 8) * height, self._least_band), height)
        )
        if self.screens:
            table, lists = (
                4 * codes.table_words(program) * (band + codes.GROUP),
                list_pitch(self._k) * ENTRY.size,
            )
            encoding = 4 * band * codes.code_words(d), table, method.staging
            return band, (band * row, workspace_size(m), *encoding, band * lists)
        own = 0 if self._reads_whole else panels if band < n else method.whole_size(1)
        sides, hazards = (
            [band * size for size in band_bytes(program.unguarded, d)],
            n * program.real.size + row,
        )
        return band, (band * row, workspace_size(m), *sides, own, method.staging, hazards)

    def _kernel(self) -> Kernel:
        if self._method is None:
            return brief_kernel(self._load.program, None, self._filtered)
        build = estimating_kernel if self.screens else brief_kernel
        return build(self._load.program, self._method.shape, self._filtered)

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
        """Takes the addresses of the arrays, and the corpus if it is kept or screened. A screen may fail."""
        filters, whole, load, schedule = (
            self._filters,
            (0, 0),
            self._load,
            self._schedule or self._scheduled(),
        )
        if self._filtered:
            allow = on_host(allow)
            filters = bytes(set_filters(Filters(), allow))
        if self._reads_whole and corpus:
            settings = address(frame_of(load, corpus).settings) if self.screens else 0
            whole = self._reads_whole.kept_in(corpus).parts[0], settings
        advance = load.job.advance
        if not self._lists:
            return not schedule.run(
                filters + _packed_arrays(x, y, values, indices, *whole) + self._rest, advance
            )
        lists, merge = Scratch(*self._lists), merging_kernel(load.program.machine, load.program.real)
        if schedule.run(filters + _packed_arrays(x, y, *lists.parts[:2], *whole) + self._rest, advance):
            return False
        merge.run(*lists.parts, values, indices, self._parts, self._extent[1], self._k)
        return True
