"""The compiled form of `panels.portable_tile`. It rounds exactly as that does."""

from __future__ import annotations

import numpy as np

from xpdist._arrays import Array, Precision
from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, address, cached
from xpdist._engines.cpu.jit.values import F32, F64, I32, I64, Value
from xpdist._engines.cpu.kernels.printer import Printer, packed_parameters
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.sparse.expansion import Expansion
from xpdist._engines.sparse.panels import Panel, Queries
from xpdist._engines.sparse.rows import Sparse
from xpdist._graph.tiling import plane, stat, total


@cached
def _kernel(machine: Machine, expansion: Expansion, dtype: Precision) -> Kernel:
    build, lanes = Builder(machine, "sparse_tile"), machine.vector_bytes // F64.size
    printer = Printer(Program(machine, expansion.plan, 1), build.pointer())
    ends, starts, stops, rows = (build.pointer(kind) for kind in (I64, I64, I64, I32))
    a_planes, a_stats, b_planes, b_stats, sums = (build.pointer(F64) for _ in range(5))
    out = build.pointer(F32 if dtype == "float32" else F64)
    n, m, a_stored, b_stored = build.integers(4)
    a, b = expansion.a, expansion.b
    totals = [sums + m * place for place in range(len(expansion.crosses))]

    with build.loop(0, n) as query:
        with build.loop(ends[query], ends[query + 1]) as own:
            mine = {plane("a", i): a_planes[a_stored * i + own] for i in range(len(a.planes))}
            with build.loop(starts[own], stops[own]) as other:
                theirs = {plane("b", i): b_planes[b_stored * i + other] for i in range(len(b.planes))}
                row = rows[other].to(I64)
                for running, cross in zip(totals, printer(expansion.crosses, mine | theirs), strict=True):
                    running[row] = running[row] + cross
        mine = {stat("a", i): a_stats[n * i + query].spread(lanes) for i in range(len(a.stats))}

        def finish(row: Value, mask: Value | None) -> None:
            known = mine | {stat("b", i): b_stats.load(m * i + row, lanes, mask) for i in range(len(b.stats))}
            for place, running in enumerate(totals):
                known[total(place)] = running.load(row, lanes, mask)
                running.store(row, build.constant(0, F64, lanes), mask)
            out.store(m * query + row, printer([expansion.value], known)[0].to(out.kind), mask)

        whole = m & -lanes
        with build.loop(0, whole, lanes) as row:
            finish(row, None)
        finish(whole, build.first_lanes(m - whole, lanes))
    return build.finish()


def compiled_tile(machine: Machine, sparse: Sparse, block: Queries, panel: Panel) -> Array:
    queries = block.rows
    expansion, dtype, values = sparse.expansion, sparse.job.dtype, sparse.parameters
    parameters = packed_parameters(expansion.plan, values, [values[name] for name in expansion.plan.columns])
    tile, sums = np.empty((queries.count, panel.count), dtype), np.zeros(len(expansion.crosses) * panel.count)
    arrays = (
        *(queries.ends, *panel.find(block), panel.rows),
        *(queries.planes, queries.stats, panel.planes, panel.stats, sums, tile),
    )
    sizes = queries.count, panel.count, queries.planes.shape[1], panel.planes.shape[1]
    _kernel(machine, expansion, dtype).run(parameters, *map(address, arrays), *sizes)
    return tile
