"""Running rows that live on the host on another device's engine, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import Array, Device, Namespace, contiguous, free_memory, to_library, to_numpy
from xpdist._base.spans import length, spans
from xpdist._base.transfer import uploads
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.legacy import (
    assemble,
    assemble_condensed,
    merge_matches,
    merge_nearest,
    shifted,
    stack_matches,
)
from xpdist._engines.pairs import Corpus, Filter
from xpdist._engines.reductions.threshold import check_hits

# Large enough to amortise a search's launches, small enough that the first copy is a short wait.
STREAMED_BLOCK_BYTES = 2**28


def moved(job: Job, xp: Namespace, device: Device) -> Job:
    """The job on another device. Half of its memory is left for the blocks that are sent there."""
    parameters = {
        name: value if isinstance(value, float) else to_library(value, xp, device)
        for name, value in job.formula.parameters.items()
    }
    formula = replace(job.formula, parameters=parameters)
    return replace(job, formula=formula, xp=xp, device=device, max_memory=job.max_memory // 2 + 1)


class RemoteEngine(Engine):
    """Takes and returns NumPy arrays, and has `engine` run the job `there`."""

    def __init__(self, engine: Engine, there: Job, *, resident: bool) -> None:
        """If `resident`, a corpus that will be searched again stays on the device where it fits."""
        self.name, self._engine, self._there, self._resident = engine.name, engine, there, resident

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        symmetric = y is None and job.formula.symmetric
        y = x if y is None else y
        shape = max(x.shape[0], y.shape[0]), x.shape[1], y.shape[1]
        side = math.isqrt(job.max_memory // 4 // (shape[0] * job.item_bytes))

        def tile(rows: slice, columns: slice) -> Array:
            return to_numpy(
                self._engine.matrix(self._there, self._sent(x[:, rows]), self._sent(y[:, columns]))
            )

        steps = min(side, _step(job, x)), min(side, _step(job, y))
        return assemble(job, tile, shape, steps, symmetric=symmetric, out=out)

    def condensed(self, job, x, out=None):
        tile = lambda r, c: self.matrix(job.halved(), contiguous(x[:, r, :]), contiguous(x[:, c, :]))  # noqa: E731
        return assemble_condensed(job.halved(), tile, x.shape[:2], x.shape[1], out)

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        def part(span: slice) -> Array:
            left, right = (span, span) if chosen is None else (chosen[0][span], chosen[1][span])
            return to_numpy(self._engine.pairs(self._there, self._sent(x[left]), self._sent(y[right])))

        count = len(x if chosen is None else chosen[0])
        return np.concatenate([part(span) for span in spans(count, _step(job, x[None]))])

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        xp, parts = self._there.xp, []
        for rows in spans(x.shape[1], _step(job, x)):
            queries, best = self._sent(x[:, rows]), list[tuple[Array, ...]]()
            for columns, block, window in self._blocks(job, corpus, rows, allow):
                values, indices = self._engine.nearest(
                    self._there, queries, block, min(k, length(columns)), window
                )
                found = values, shifted(xp, indices, columns.start)
                best = [merge_nearest(xp, k, *best, found) if best else found]
            parts.append([to_numpy(side) for side in best[0]])
        values, indices = (np.concatenate(side, axis=1) for side in zip(*parts, strict=True))
        return values, indices

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        parts, count = [], 0
        for rows in spans(x.shape[1], _step(job, x)):
            queries, found = self._sent(x[:, rows]), []
            for columns, block, window in self._blocks(job, corpus, rows, allow):
                values, indices, offsets = map(
                    to_numpy, self._engine.within(self._there, queries, block, radius, window)
                )
                found.append((values, indices + columns.start, offsets))
                count += len(values)
                check_hits(
                    job, count, (rows.start + length(rows) * columns.stop / corpus.rows.shape[1]) / x.shape[1]
                )
            parts.append(merge_matches(np, found))
        return stack_matches(np, parts)

    def _sent(self, array: Array) -> Array:
        return to_library(array, self._there.xp, self._there.device)

    def _blocks(
        self, job: Job, corpus: Corpus, queries: slice, allow: Filter
    ) -> Iterator[tuple[slice, Corpus, Filter]]:
        """The corpus on the device, in order, each block with its part of the filter."""
        xp, device, y = self._there.xp, self._there.device, corpus.rows
        step, kept = _step(job, y), None
        if allow.mask is not None and min(allow.mask.shape[1:]) > 1:
            step = min(step, job.max_memory // 8 // (allow.mask.shape[0] * length(queries)))
        elif corpus.keep and self._resident:
            kept = corpus.derived((xp, str(device)), lambda: self._resident_copy(y))
        cuts = list(spans(y.shape[1], step if kept is None else y.shape[1]))
        blocks = map(Corpus, uploads((y[:, cut] for cut in cuts), xp, device)) if kept is None else [kept]
        for cut, block in zip(cuts, blocks, strict=True):
            window = allow.window(queries, cut)
            mask = None if window.mask is None else self._sent(window.mask)
            labels = window.labels and (self._sent(window.labels[0]), self._sent(window.labels[1]))
            yield cut, block, Filter(mask, labels, window.diagonal)

    def _resident_copy(self, y: Array) -> Corpus | None:
        # What the engine derives from the rows takes about as much again.
        fits = 3 * y.nbytes < free_memory(self._there.xp, self._there.device)
        return Corpus(self._sent(y), keep=True) if fits else None


def _step(job: Job, rows: Array) -> int:
    """How many rows to send at once: a block of queries and three of the corpus share half the memory."""
    row_bytes = rows.shape[0] * rows.shape[2] * rows.itemsize
    return max(min(job.max_memory // 8, STREAMED_BLOCK_BYTES) // row_bytes, 1)
