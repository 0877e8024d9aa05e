"""Materialise-and-select: all values of a band of queries are stored, and the best are picked from those.

Streaming pays for every pair that passes a query's threshold before that has tightened, and takes Python to
set up. This way is a `Schedule`, which is worked out once for some shapes and then runs natively.
"""

from __future__ import annotations

import ctypes
import itertools
import struct

from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.prefilter.codes import ENCODED_AT_ONCE
from xpdist._engines.cpu.kernels.prefilter.materialise import (
    MAX_PREFILTER_BAND,
    list_pitch,
    prefiltered_materialise_kernel,
)
from xpdist._engines.cpu.kernels.search.block_list import materialise_blocks_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.kernels.search.filters import NO_DIAGONAL, FilterFields
from xpdist._engines.cpu.kernels.search.materialise import (
    L1_BYTES,
    L2_BYTES,
    MAX_PAIRWISE_BAND,
    materialise_kernel,
)
from xpdist._engines.cpu.kernels.search.selection import WORD, merge_top_k_kernel, row_pitch, workspace_size
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes
from xpdist._engines.cpu.search.block_list import QUERIES, BlockList
from xpdist._engines.cpu.search.cost import work_of
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem
from xpdist._engines.cpu.search.producers import ExactTiles, Int8Tiles, PanelReader, Prepared, prepare
from xpdist._engines.cpu.search.window import aligned, set_filter
from xpdist._engines.cpu.tasks import kernel_parameters, native_threads_for, scheduled, task_pairs, task_size
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._llvm.native import Kernel, Scratch, address
from xpdist._llvm.schedule import Schedule, Task

_pack, _pack_sizes = struct.Struct("9q").pack, struct.Struct("6q").pack
_NO_FILTER, _NOTHING = bytes(FilterFields(diagonal=NO_DIAGONAL)), Prepared()


class Materialise:
    """The tasks and scratch of a plan. A radius search needs room for each query to hit all m rows."""

    def __init__(self, search: SearchProblem, plan: SearchPlan) -> None:
        self._search, self._plan, problem, program = search, plan, search.problem, search.program
        n, m, d, k = search.n, search.m, search.d, search.k or search.m
        self._has_arrays = problem.filter.mask is not None or problem.filter.labels is not None
        self._is_filtered = self._has_arrays or problem.filter.diagonal is not None
        self._work = work_of(search, plan)
        self._threads = native_threads_for(self._work, problem.threads)
        self._tiles: PanelReader | None = None
        self._least_band = 0
        if plan.prefilter == "int8":
            self._tiles = Int8Tiles(search, problem.max_memory)
            # Long rows that pass the prefilter come from memory, so many queries had better share them.
            self._least_band = min(d // tuning.FEATURES_A_BAND_ROW, MAX_PREFILTER_BAND - tuning.BAND_TILES)
        elif plan.tiles != "single pairs":
            self._tiles = ExactTiles(search.typical, plan, program.unguarded, problem.max_memory)
        self._task_batches, self.task_queries, self._task_rows = self._task_extent()
        band, self._scratch = self._band(self.task_queries, self._task_rows)
        self._parts = 1 if search.is_listed else ceil_div(m, self._task_rows)
        """Each part of the corpus gives every query a list of its own."""
        places = self._parts * k
        self._lists = (places * n * program.real.size, places * n * 8, places * ENTRY.size) * (places > k)
        self.memory = self._threads * sum(self._scratch) + sum(self._lists)
        if isinstance(self._tiles, Int8Tiles) and not plan.keeps_prepared:
            self.memory += self._tiles.size(m)
        batch_steps = n * d * (problem.x_shape[0] > 1), m * d * (problem.y_shape[0] > 1)
        self._sizes = _pack_sizes(*batch_steps, n, d, k, band)
        self._schedule: Schedule | None = None

    def _task_extent(self) -> tuple[int, int, int]:
        """The batches, queries and corpus rows of a task. Few queries share out the corpus instead."""
        search, threads = self._search, self._threads
        batches, n, m, k = search.batches, search.n, search.m, search.k
        pairs, rows = task_pairs(search.program, ceil_div(self._work, batches * n * m)), m
        if batches == 1 and k and n <= tuning.FEW_QUERIES:
            cached = min(L2_BYTES // (n * search.program.real.size), tuning.WIDEST_PART, pairs // n)
            rows = min(even_step(m, min(cached, max(ceil_div(m, threads), tuning.ROWS_A_PLACE * k)), WORD), m)
        queries = batches * n
        if rows == m and threads > 1:
            repacks = isinstance(self._tiles, ExactTiles) and not self._plan.keeps_prepared
            least = tuning.PACKED_BAND if repacks else max(2 * tuning.FEW_QUERIES, self._least_band)
            queries = task_size(queries, threads, least)
        queries = min(queries, max(pairs // rows, self._least_band, 1))
        return max(queries // n, 1), even_step(n, queries), rows

    def _band(self, n: int, m: int) -> tuple[int, tuple[int, ...]]:
        """For a task of n queries and m rows: the queries in a band, and the kernel's parts of scratch."""
        search, tiles, workspace = self._search, self._tiles, workspace_size(m)
        row = row_pitch(m) * search.program.real.size
        if isinstance(tiles, Int8Tiles):
            # Estimates are float32 in either precision.
            row = row_pitch(m) * 4
            band = self._band_height(tiles, n, m, row)
            codes, metadata = band * tiles.code_bytes, (band + ENCODED_AT_ONCE) * tiles.metadata_bytes
            lists = band * list_pitch(search.k) * ENTRY.size
            return band, (band * row, workspace, codes, metadata, tiles.staging, lists)
        if not isinstance(tiles, ExactTiles):
            band = min(n, MAX_PAIRWISE_BAND)
            return band, (band * row, workspace)
        band = self._band_height(tiles, n, m, row + tiles.layout.unpacked * search.row_bytes)
        kept = self._plan.keeps_prepared
        # A single band needs no panel twice, which is better where the panels far outweigh it.
        if not kept and tiles.read_size(m) > max(L2_BYTES, 2 * n * (row + search.row_bytes)):
            band = n
        vectors, scalars = band_bytes(tiles.layout.program, search.d)
        panels, guards = 0 if kept else tiles.size(m if band < n else 1), n * search.program.real.size + row
        return band, (band * row, workspace, band * vectors, band * scalars, panels, tiles.staging, guards)

    def _band_height(self, tiles: PanelReader, n: int, m: int, query_bytes: int) -> int:
        """Each band reads all of the panels, so if those outgrow the cache it must be tall."""
        if n <= tuning.FEW_QUERIES:
            return n
        height, most = tiles.shape.height, tuning.BAND_TILES
        cache, fewest = (L1_BYTES, 1) if tiles.read_size(m) <= L2_BYTES else (L2_BYTES, most // 2)
        count = min(max(cache // (query_bytes * height), fewest), most)
        return even_step(n, max(count * height, self._least_band), height)

    def _kernel(self) -> Kernel:
        program, tiles = self._search.program, self._tiles
        if isinstance(tiles, Int8Tiles):
            return prefiltered_materialise_kernel(program, tiles.shape, self._has_arrays)
        layout = (tiles.layout, tiles.shape) if isinstance(tiles, ExactTiles) else None
        return materialise_kernel(program, layout, self._has_arrays, not self._search.k)

    def _scheduled(self) -> Schedule:
        """This compiles, so it waits for the first call: the planner makes a `Materialise` for its memory."""
        search, kernel, tasks = self._search, self._kernel(), list[Task]()
        steps = self._task_batches, self.task_queries, self._task_rows
        cuts = (
            [(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip((search.batches, search.n, search.m), steps, strict=True)
        )
        for (first, last), (top, bottom), (left, right) in itertools.product(*cuts):
            ranges = first, last, top, bottom, left, right, left // self._task_rows * search.n
            tasks.append((kernel, ranges, (last - first) * (bottom - top) * (right - left)))
        # It is compiled even for one part, so that a corpus that grows has nothing more to compile.
        self._merge = merge_top_k_kernel(search.program.machine, search.program.real)
        self._schedule = scheduled(tasks, self._work, self._threads, self._scratch)
        return self._schedule

    def _schedule_for(self, pairs: Pairs) -> tuple[Schedule, object]:
        """The schedule of a call, and whatever must live while that runs."""
        return self._schedule or self._scheduled(), None

    def fill(self, job: Job, pairs: Pairs, values: int, indices: int, counts: int, radii: int) -> bool:
        """Takes the addresses of the results, and tells whether it has filled them: a prefilter may give up.

        In a radius search each task lists its hits from the place where its first query has room, and
        writes how many each query has to `counts`. `radii` is the address of a radius for each query.
        """
        (schedule, _addressed), plan = self._schedule_for(pairs), self._plan
        filters, prepared, gave_up = _NO_FILTER, _NOTHING, 0
        if self._is_filtered:
            allow = aligned(pairs.allow)
            filters = bytes(set_filter(FilterFields(), allow))
        if self._tiles is not None and (plan.keeps_prepared or plan.prefilter):
            prepared = prepare(self._tiles, job, plan.corpus_of(pairs), pairs.y[0], packs=True)
            flag = ctypes.c_int64()
            gave_up = ctypes.addressof(flag)
        lists = Scratch(*self._lists) if self._lists else None
        targets = (values, indices) if lists is None else lists.parts[:2]
        call = _pack(address(pairs.x), address(pairs.y), *targets, *prepared[:2], gave_up, counts, radii)
        if schedule.run(filters + call + self._sizes + kernel_parameters(job), job.advance):
            return False
        if lists is not None:
            self._merge.run(*lists.parts, values, indices, self._parts, self._search.n, self._search.k)
        return True


class GroupedMaterialise(Materialise):
    """A top-k search within groups. Each task is a run of blocks, and the scratch suits the largest."""

    def _task_extent(self) -> tuple[int, int, int]:
        search, sizes = self._search, self._search.problem.blocks
        most = task_pairs(search.program, search.program.single_work(search.d)) // sizes.widest
        even = task_size(search.n, self._threads, tuning.PACKED_BAND)
        return search.batches, min(sizes.tallest, even, max(most // search.batches, 1)), sizes.widest

    def _schedule_for(self, pairs: Pairs) -> tuple[Schedule, object]:
        search, threads = self._search, self._threads
        kernel = materialise_blocks_kernel(search.program.machine, self._kernel())
        count = max(
            ceil_div(self._work, tuning.LONGEST_TASK), (threads > 1) * threads * tuning.TASKS_A_THREAD
        )
        runs = BlockList.of_groups(pairs.allow).cut(QUERIES, self.task_queries).runs(count)
        share = search.batches * search.n * search.m // len(runs)
        tasks = [(kernel, (search.batches, address(run.table), len(run.table)), share) for run in runs]
        return scheduled(tasks, self._work, threads, self._scratch), runs


def materialise_for(search: SearchProblem, plan: SearchPlan) -> Materialise:
    return (GroupedMaterialise if search.is_listed else Materialise)(search, plan)
