"""Launching scans, which reduce tiles of the caller's rows as they compute them, and need no scratch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, contiguous, to_library
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu import tile_shapes, tuning
from xpdist._engines.gpu.codegen.forward import pair_functions
from xpdist._engines.gpu.codegen.unpacked import unpacked_functions
from xpdist._engines.gpu.compiling import Kernel
from xpdist._engines.gpu.kernels.arguments import Spans
from xpdist._engines.gpu.launcher import Launcher, raw_rows
from xpdist._engines.gpu.matrices import unpacked_chunk
from xpdist._engines.gpu.search_rows import SearchRows
from xpdist._engines.gpu.tile_shapes import ScanKernel, ScanShape
from xpdist._engines.job import Job
from xpdist._engines.pairs import Cells, Pairs
from xpdist._engines.problem import Problem


class Scan(NamedTuple):
    """A set of pairs as the kernels of a scan take it."""

    search: SearchRows
    spans: Spans
    shape: ScanShape

    @staticmethod
    def of(problem: Problem, job: Job, pairs: Pairs, kernel: ScanKernel) -> Scan:
        """The array library finds the spans, so this cannot be among captured launches."""
        launcher, allow, spans = Launcher(problem.engine.gpu, job, pairs.x, pairs.y), pairs.allow, Spans()
        if allow.groups is not None:
            allow = allow._replace(groups=(contiguous(allow.groups[0]), contiguous(allow.groups[1])))
        if allow.probes is not None:
            spans, allow = _probed_spans(job, *allow.probes), allow._replace(probes=None)
        elif allow.groups is not None:
            spans = Spans(*allow.spans())
        if kernel == "pairs":
            shape = tile_shapes.pairwise_scan_shape(launcher.d, launcher.element_bytes)
        else:
            shape = tile_shapes.unpacked_scan_shape(launcher.tiling, job.item_bytes)
        return Scan(SearchRows(launcher, *launcher.readable(pairs.x, pairs.y), allow), spans, shape)

    @property
    def key(self) -> tuple[Any, ...]:
        """With the graph and the kinds of filters, this settles the launches."""
        search = self.search
        filters = [(each.shape, search.launcher.gpu.strides(each)) for each in search.allow.arrays]
        return self.shape, search.x.shape, search.y.shape, search.allow.diagonal, *filters

    @property
    def arrays(self) -> tuple[Array, ...]:
        spans = (each for each in self.spans if each is not None)
        return self.search.x, self.search.y, *self.search.allow.arrays, *spans

    @property
    def span_count(self) -> int:
        """The spans of a batch."""
        return self.search.extent.n if self.spans.queries is None else self.spans.queries.shape[0]

    @property
    def bands(self) -> int:
        """The tiles of queries in all batches."""
        return self.search.extent.batches * ceil_div(self.span_count, self.shape.spread)

    def parts(self, most: int, copies: int = 1) -> int:
        """Into how many parts to cut each span, up to `most`, if each part has that many programs."""
        wanted = tuning.WARPS_A_PROCESSOR * self.search.launcher.gpu.processors
        return max(min(wanted // (self.bands * copies * self.shape.warps), most, tuning.MOST_PARTS), 1)

    def launch(self, kernel: Kernel, parts: int, *args: Any, copies: int = 1, **settings: Any) -> None:
        search, launcher, shape = self.search, self.search.launcher, self.shape
        vector, chunk = launcher.row_settings["VECTOR"], unpacked_chunk(launcher.d)
        if shape.width is None:
            unroll = max(shape.unroll // vector, 1)
            functions = unpacked_functions(launcher.graph, vector, unroll, chunk is not None)
        else:
            functions = pair_functions(launcher.graph)
        if self.spans.queries is None:
            # The spans stand for the groups.
            search = search._replace(allow=search.allow._replace(groups=None))
        x = raw_rows(search.x)._replace(size=self.span_count)
        launcher.launch(
            kernel,
            self.bands * parts * copies,
            *(x, raw_rows(search.y), search.kernel_filter, self.spans, parts, *args),
            *(launcher.d, chunk, launcher.parameters),
            **{"SCAN": functions, "SHAPE": shape, "num_warps": shape.warps} | settings,
        )


def spans_a_query(problem: Problem) -> int:
    return problem.blocks or 1


def _probed_spans(job: Job, probes: Array, cells: Cells) -> Spans:
    """A span for each probe. They are sorted by cell, so that the queries of a tile share their rows."""
    xp = job.xp
    if not probes.shape[2]:
        probes = xp.full((*probes.shape[:2], 1), -1, dtype=xp.int64, device=job.device)
    probed = xp.reshape(probes, (-1,))
    by_cell = xp.argsort(probed, stable=True)
    # The cell -1 comes first, and has no rows.
    edges, order = (
        to_library(each, xp, job.device, xp.int64) for each in (np.r_[0, cells.edges], cells.order)
    )
    probed = probed[by_cell]
    return Spans(edges[probed + 1], edges[probed + 2], by_cell // probes.shape[2], order)
