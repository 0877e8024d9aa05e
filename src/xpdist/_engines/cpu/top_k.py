"""The k nearest rows of each query on the CPU: the executables of both ways to select them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.cache import remembered
from xpdist._base.spans import ceil_div
from xpdist._engines.base import Executable
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.search.candidates import list_capacity, write_top_k_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY, MAX_INT64
from xpdist._engines.cpu.search.cost import sample_for
from xpdist._engines.cpu.search.materialise import materialise_for
from xpdist._engines.cpu.search.planner import SMALLEST_PLAN, all_estimates, quickest, search_estimates
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem
from xpdist._engines.cpu.search.streaming import Scanner, Stream, open_thresholds
from xpdist._engines.cpu.search.streaming_tasks import Task, streaming_for
from xpdist._engines.cpu.search.window import Window
from xpdist._engines.cpu.tasks import threads_for
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._llvm.native import Scratch, address
from xpdist._llvm.parallel import share

_INDEX = np.dtype(np.int64)


def estimates(problem: Problem) -> dict[SearchPlan, float]:
    return search_estimates(SearchProblem.of(problem))


def build(problem: Problem, plan: SearchPlan) -> Executable:
    return (_materialising if plan.selection == "materialise" else _streaming)(
        SearchProblem.of(problem), plan
    )


def _materialising(search: SearchProblem, plan: SearchPlan) -> Executable:
    problem, fill = search.problem, materialise_for(search, plan).fill
    shape, dtype = (search.batches, search.n, search.k), np.dtype(problem.dtype)

    def run(job: Job, pairs: Pairs, top_k: TopK) -> Nearest:
        values, indices = np.empty(shape, dtype), np.empty(shape, _INDEX)
        if fill(job, pairs, address(values), address(indices), 0, 0):
            return Nearest(values, indices)
        # The prefilter gave up, having reported all of its pairs as finished.
        fallback = remembered(("without a prefilter", problem), lambda: _without_prefilter(search))
        return fallback(replace(job, advance=ignore_progress), pairs, top_k)

    return run


def _without_prefilter(search: SearchProblem) -> Executable:
    exact = {plan: seconds for plan, seconds in all_estimates(search).items() if plan.prefilter is None}
    return build(search.problem, quickest(search, exact) or SMALLEST_PLAN)


def _streaming(search: SearchProblem, plan: SearchPlan) -> Executable:
    streaming, shape = streaming_for(search, plan), (search.batches, search.n, search.k)
    bands, apart = streaming.bands()

    def run(job: Job, pairs: Pairs, top_k: TopK) -> Nearest:
        stream, whole = Stream(streaming, job, pairs), Window.whole(pairs)
        values, indices = np.empty(shape, job.dtype), np.empty(shape, _INDEX)

        def work(some: Iterator[tuple[slice, slice]]) -> None:
            for band in some:
                _search_band(
                    stream,
                    whole.part(*band),
                    streaming.threads // apart,
                    Nearest(values[band], indices[band]),
                    top_k.radius,
                )

        share(work, bands, apart)
        return Nearest(values, indices)

    return run


def _search_band(stream: Stream, window: Window, threads: int, out: Nearest, radius: float) -> None:
    if not stream.streaming.plan.sampled_thresholds:
        _stream_into(out, stream, window, threads, stream.job.advance, radius)
        return
    stride, rank = sample_for(stream.streaming.search.k)
    sample = Nearest(np.empty((1, window.n, rank), stream.job.dtype), np.empty((1, window.n, rank), _INDEX))
    _stream_into(sample, stream, window._replace(stride=stride), threads, ignore_progress, radius)
    last = sample.indices[0, :, -1]
    thresholds = np.where(last < 0, radius, sample.distances[0, :, -1]), np.where(last < 0, MAX_INT64, last)
    _stream_into(out, stream, window, threads, stream.job.advance, radius, thresholds)
    # The queries whose thresholds were too tight to leave k rows are searched again without them.
    if (short := np.flatnonzero((out.indices[0, :, -1] < 0) & (last >= 0))).size:
        again = Nearest(out.distances.take(short, 1), out.indices.take(short, 1))
        _stream_into(
            again,
            stream,
            window._replace(x=window.x.take(short, 1), query_numbers=short),
            threads,
            ignore_progress,
            radius,
        )
        out.distances[:, short], out.indices[:, short] = again.distances, again.indices


def _stream_into(
    out: Nearest,
    stream: Stream,
    window: Window,
    threads: int,
    advance: Callable[[int], object],
    radius: float,
    first_thresholds: tuple[Array, Array] | None = None,
) -> None:
    """Gathers a list of candidates for each query, and sorts the best into `out`, which is contiguous."""
    program, tasks = stream.streaming.search.program, stream.streaming.tasks(window, threads)
    queries, k = window.batches * window.n, out.indices.shape[2]
    thresholds, threshold_indices = open_thresholds(queries, stream.job.dtype, radius)
    warm_up = 2 * tuning.WARM_UP_PAIRS + 4 * k
    if first_thresholds is not None:
        thresholds[:queries], threshold_indices[:queries] = first_thresholds
        warm_up = tuning.WARM_UP_PAIRS + k
    capacity, counts = list_capacity(k, window.m), np.zeros((queries, 2), np.int64)
    entries = Scratch(queries * capacity * ENTRY.size)

    def gather(some: Iterator[Task]) -> None:
        scanner = Scanner(stream, window, tasks.most_queries, warm_up)
        state = scanner.state
        state.k, state.capacity, state.entries, state.counts = k, capacity, entries.parts[0], address(counts)
        state.thresholds, state.threshold_indices = address(thresholds), address(threshold_indices)
        state.is_shared = tasks.threads > 1
        for task in some:
            scanner.scan(task)
            advance(window.batches * task.pairs)

    share(gather, tasks.taken(range(tasks.total)), tasks.threads)
    threads = threads_for(queries * k * tuning.SORTING_WORK, threads)
    step = min(ceil_div(queries, threads), ceil_div(tuning.SORTED_AT_ONCE, k))
    write, results = (
        write_top_k_kernel(program.machine, program.real),
        (address(out.distances), address(out.indices)),
    )

    def sort(starts: Iterator[int]) -> None:
        for start in starts:
            write.run(
                entries.parts[0], address(counts), k, capacity, start, min(start + step, queries), *results
            )

    share(sort, range(0, queries, step), threads)
