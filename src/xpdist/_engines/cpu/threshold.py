"""All rows within a radius on the CPU. Streaming is quicker over pairs, and materialising over hits."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div, even_step, length, spans
from xpdist._engines.base import Executable
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.candidates import bucket_hits_kernel, write_hits_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.search.cost import seconds
from xpdist._engines.cpu.search.materialise import Materialise
from xpdist._engines.cpu.search.planner import (
    all_estimates,
    queries_with_room_for_hits,
    quickest,
    search_estimates,
)
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem
from xpdist._engines.cpu.search.streaming import Scanner, Stream, open_thresholds
from xpdist._engines.cpu.search.streaming_tasks import Task, scattered, streaming_for
from xpdist._engines.cpu.search.window import Window
from xpdist._engines.cpu.tasks import threads_for
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import NO_FILTER_FORM, Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.threshold import Inside, Threshold, check_hits, one_after_another
from xpdist._llvm.native import address
from xpdist._llvm.parallel import share


def estimates(problem: Problem) -> dict[SearchPlan, float]:
    """The estimates are for few hits. A streaming plan that more hits could overtake becomes adaptive."""
    search = SearchProblem.of(problem)
    found = search_estimates(search)
    best = min(found, key=found.__getitem__)
    if best.selection == "streaming" and _break_even(search, best) is not None:
        found[best._replace(selection="adaptive")], found[best] = (
            found[best],
            math.nextafter(found[best], math.inf),
        )
    return found


def build(problem: Problem, plan: SearchPlan) -> Executable:
    search = SearchProblem.of(problem)
    if plan.selection == "materialise":
        return _materialising(search, plan)
    streaming = plan._replace(selection="streaming")
    few = _streaming(search, streaming)
    rival = _break_even(search, streaming) if plan.selection == "adaptive" else None
    if rival is None:
        return few
    materialise, hits = rival
    many = _materialising(search, materialise)
    # The sample has even rows of x and odd rows of y, in case the two are the same array.
    queries = slice(0, None, 2 * ceil_div(search.n, 2 * tuning.SAMPLED_QUERIES))
    rows = slice(min(1, search.m - 1), None, 2 * ceil_div(search.m, 2 * tuning.SAMPLED_ROWS))
    n, m = len(range(search.n)[queries]), len(range(search.m)[rows])
    sample = search._replace(problem=problem._replace(filter=NO_FILTER_FORM), n=n, m=m)
    try_sample = _materialising(sample, materialise._replace(keeps_prepared=False))

    def run(job: Job, pairs: Pairs, threshold: Threshold) -> Inside:
        some = Pairs("all", np.ascontiguousarray(pairs.x[:, queries]), np.ascontiguousarray(pairs.y[:, rows]))
        found = try_sample(replace(job, advance=ignore_progress), some, _of_queries(threshold, queries))
        return (many if len(found.indices) / (n * m) * search.m >= hits else few)(job, pairs, threshold)

    return run


def _of_queries(threshold: Threshold, queries: slice) -> Threshold:
    return threshold.converted(lambda radii: radii[queries])


def _break_even(search: SearchProblem, streaming: SearchPlan) -> tuple[SearchPlan, float] | None:
    """The best plan that materialises, and the hits a query from which it is quicker, if it ever is."""
    rivals = {plan: time for plan, time in all_estimates(search).items() if plan.selection == "materialise"}
    sample_bytes = (tuning.SAMPLED_QUERIES + tuning.SAMPLED_ROWS) * search.row_bytes
    if sample_bytes > search.problem.max_memory // 3 or (rival := quickest(search, rivals)) is None:
        return None
    lead = max(seconds(search, rival) - seconds(search, streaming), 0)
    lag = seconds(search, streaming, search.m) - seconds(search, rival, search.m)
    return (rival, search.m * lead / (lead + lag)) if lag > 0 else None


class _Tally:
    """Refuses a result that will not fit, as soon as the hits so far show it.

    Work is taken in a scattered order, or sorted rows would seem to have far more hits than they do.
    """

    def __init__(self, job: Job, pairs: int) -> None:
        self._job, self._all, self._lock = job, pairs, threading.Lock()
        self._hits = self._pairs = 0

    def add(self, hits: int, pairs: int) -> None:
        with self._lock:
            self._hits, self._pairs = self._hits + hits, self._pairs + pairs
            check_hits(self._job, self._hits, self._pairs / self._all)


def _materialising(search: SearchProblem, plan: SearchPlan) -> Executable:
    n, m = search.n, search.m
    step = even_step(n, queries_with_room_for_hits(search))
    bands = list(spans(n, step))
    by_size = {size: Materialise(search._replace(n=size), plan) for size in {step, length(bands[-1])}}

    def run(job: Job, pairs: Pairs, threshold: Threshold) -> Inside:
        room = np.empty(step * m, job.dtype), np.empty(step * m, np.int64)
        if step == n:
            return _hits(by_size[n], job, pairs, threshold.radius, room)
        tally, found = _Tally(job, n * m), dict[int, Inside]()
        for number in scattered(len(bands)):
            queries = bands[number]
            band = pairs._replace(x=pairs.x[:, queries], allow=pairs.allow.window(queries, slice(None)))
            radius = _of_queries(threshold, queries).radius
            found[number] = _hits(by_size[length(queries)], job, band, radius, room)
            tally.add(len(found[number].indices), length(queries) * m)
        return one_after_another([found[number] for number in range(len(bands))])

    return run


def _hits(
    materialise: Materialise, job: Job, pairs: Pairs, radius: float | Array, room: tuple[Array, Array]
) -> Inside:
    """`room` has a value and an index for each pair."""
    (values, indices), n, m, height = room, pairs.x.shape[1], pairs.y.shape[1], materialise.task_queries
    offsets, radii = np.zeros(n + 1, np.int64), np.empty(n, job.dtype)
    radii[:] = radius
    materialise.fill(
        job, pairs, address(values), address(indices), address(offsets) + offsets.itemsize, address(radii)
    )
    np.add.accumulate(offsets, out=offsets)
    if height >= n:
        return Inside(values[: offsets[n]].copy(), indices[: offsets[n]].copy(), offsets)
    counts = np.diff(offsets[:n:height], append=offsets[n]).tolist()
    filled = [slice(task * height * m, task * height * m + count) for task, count in enumerate(counts)]
    return Inside(
        np.concatenate([values[span] for span in filled]),
        np.concatenate([indices[span] for span in filled]),
        offsets,
    )


def _streaming(search: SearchProblem, plan: SearchPlan) -> Executable:
    streaming = streaming_for(search, plan)
    bands, apart = streaming.bands()

    def run(job: Job, pairs: Pairs, threshold: Threshold) -> Inside:
        stream, whole = Stream(streaming, job, pairs), Window.whole(pairs)
        tally, found = _Tally(job, streaming.pairs(whole)), dict[int, Inside]()

        def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                window, radius = whole.part(*bands[number]), _of_queries(threshold, bands[number][1]).radius
                found[number] = _search_band(stream, window, streaming.threads // apart, radius, tally)

        share(work, scattered(len(bands)), apart)
        return one_after_another([found[number] for number in range(len(bands))])

    return run


def _entries(count: int) -> Array:
    return np.empty((count, ENTRY.size), np.uint8)


def _search_band(
    stream: Stream, window: Window, threads: int, radius: float | Array, tally: _Tally
) -> Inside:
    streaming, job, tasks = stream.streaming, stream.job, stream.streaming.tasks(window, threads)
    thresholds, threshold_indices = open_thresholds(window.n, job.dtype, radius)
    # The index of an entry has the query's number above this many bits.
    shift = window.m.bit_length()

    def gather(some: Iterator[Task]) -> list[Array]:
        scanner, chunks = Scanner(stream, window, tasks.most_queries, tuning.WARM_UP_PAIRS // 2), []
        state = scanner.state
        state.thresholds, state.threshold_indices = address(thresholds), address(threshold_indices)
        state.query_shift = shift

        def count_hits(task: Task, buffer: Array) -> int:
            state.entries, state.capacity, state.hits = address(buffer), len(buffer), 0
            scanner.scan(task)
            return state.hits

        buffer = _entries(min(tuning.FIRST_HITS, window.n * window.m, streaming.room // 2 // ENTRY.size + 1))
        for task in some:
            hits = count_hits(task, buffer)
            tally.add(hits, task.pairs)
            if hits > len(buffer):
                buffer = _entries(min(2 * hits, task.pairs))
                count_hits(task, buffer)
            if hits:
                chunks.append(buffer[:hits].copy())
            job.advance(task.pairs)
        return chunks

    chunks = list(
        itertools.chain.from_iterable(share(gather, tasks.taken(scattered(tasks.total)), tasks.threads))
    )
    return _sorted_hits(streaming.search.program, chunks, window.n, shift, threads)


def _sorted_hits(program: Program, chunks: list[Array], n: int, shift: int, threads: int) -> Inside:
    """A counting sort groups the entries by query, freeing each chunk as it goes. Then each is sorted."""
    bucket, write = bucket_hits_kernel(program.machine), write_hits_kernel(program.machine, program.real)
    offsets = np.zeros(n + 1, np.int64)
    for chunk in chunks:
        bucket.run(address(chunk), len(chunk), shift, address(offsets[1:]), 0)
    np.cumsum(offsets, out=offsets)
    count, places = int(offsets[-1]), offsets.copy()
    hits = _entries(count)
    while chunks:
        chunk = chunks.pop()
        bucket.run(address(chunk), len(chunk), shift, address(places), address(hits))
    values, indices = np.empty(count, program.graph.dtype), np.empty(count, np.int64)

    def sort(ranges: Iterator[tuple[int, int]]) -> None:
        for first, last in ranges:
            write.run(address(hits), address(offsets), first, last, shift, address(values), address(indices))

    edges = [*np.searchsorted(offsets, np.arange(0, count, tuning.SORTED_AT_ONCE)).tolist(), n]
    share(sort, itertools.pairwise(edges), threads_for(count * tuning.SORTING_WORK, threads))
    return Inside(values, indices, offsets)
