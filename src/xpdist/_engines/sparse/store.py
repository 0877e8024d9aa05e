"""Matrices, triangles and listed pairs of sparse rows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from xpdist._base.arrays import Array, anywhere
from xpdist._base.spans import length, spans
from xpdist._engines.base import Executable
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.store import Store, mirrored
from xpdist._engines.sparse import tuning
from xpdist._engines.sparse.listed import ListedPairs
from xpdist._engines.sparse.sweep import SparsePlan, Sweep, producer_for, usable_threads
from xpdist._engines.sparse.sweep import estimates as estimates
from xpdist._llvm.parallel import parallel_map


def build(problem: Problem, plan: SparsePlan) -> Executable:
    return partial(_listed if problem.kind == "listed" else _matrix, problem, plan)


def _matrix(problem: Problem, plan: SparsePlan, job: Job, pairs: Pairs, store: Store) -> Array:
    sweep, n = Sweep(problem, plan, job, pairs), problem.n
    shape = (1, n, problem.m) if pairs.kind == "all" else (1, n * (n - 1) // 2)
    result = np.empty(shape, job.dtype) if store.out is None else store.out

    def write(rows: slice, columns: slice, tile: Array) -> None:
        if anywhere(flagged := np.isnan(tile)):
            queries, values, indices = sweep.hits(rows, columns, tile, flagged)
            tile[queries, indices - columns.start] = values
        if pairs.kind == "all":
            result[0, rows, columns] = tile
            return
        for row, values in enumerate(tile, rows.start):
            first, origin = max(row + 1, columns.start), row * (2 * n - row - 3) // 2 - 1
            result[0, origin + first : origin + max(columns.stop, first)] = values[first - columns.start :]

    sweep.run(write)
    # Weights are multiplied into one side, which is all that keeps the arithmetic from being symmetric.
    if pairs.kind == "all" and problem.same and problem.symmetric and job.graph and job.graph.feature_params:
        for rows in sweep.bands:
            result[0, rows, rows] = mirrored(job, result[0, rows, rows])
            result[0, rows, : rows.start] = result[0, : rows.start, rows].T
    return result


def _listed(problem: Problem, plan: SparsePlan, job: Job, pairs: Pairs, store: Store) -> Array:
    left, right = pairs.numbers or (np.arange(problem.n),) * 2
    if plan.method == "inverted index":
        return _picked(Sweep(problem, plan, replace(job, advance=ignore_progress), pairs), job, left, right)
    producer, threads = producer_for(problem, job), usable_threads(job)
    room = job.max_memory // threads

    def task(some: slice) -> Array:
        values = ListedPairs(pairs.x, pairs.y, left[some], right[some], room // 2).values(producer)
        job.advance(length(some))
        return values

    step = min(room // tuning.BYTES_A_PAIR, tuning.LISTED_TASK_PAIRS)
    return np.concatenate(parallel_map(task, spans(problem.n, step), threads))


def _picked(sweep: Sweep, job: Job, left: Array, right: Array) -> Array:
    """Picks listed pairs from tiles. They are sorted by band and corpus row, so a tile's are consecutive."""
    values, m = np.empty(len(left), job.dtype), sweep.pairs.y.shape[0]
    keys = np.repeat([rows.start * m for rows in sweep.bands], [*map(length, sweep.bands)])[left] + right
    order = np.argsort(keys)
    keys = keys[order]

    def pick(rows: slice, columns: slice, tile: Array) -> None:
        own = order[slice(*keys.searchsorted(rows.start * m + np.array([columns.start, columns.stop])))]
        values[own] = tile[left[own] - rows.start, right[own] - columns.start]
        job.advance(len(own))

    sweep.run(pick)
    return sweep.recompute(values, left, right)
