"""A `Program` is what kernels are compiled for and cached by: a graph, a processor and a summation order.

It also gives the types of the rows, and the rough costs from which plans are estimated.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xpdist._base.arrays import compact_name
from xpdist._engines.cpu.kernels.converting import converting
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, FUNCTIONS, ROW_A, ROW_B, Node, substitute, walk
from xpdist._ir.tiling import Side, Tiling, split
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import cached
from xpdist._llvm.values import F32, F64, I8, I32, LaneType, Size

# A row with fewer features than this is summed in order, in one accumulator.
SHORT_ROW = 12
# A row that fills this many vectors has a partial accumulator for each lane.
LONG_ROW_VECTORS = 6


@dataclass(frozen=True, eq=False)
class Program:
    machine: Machine
    graph: Graph
    partials: int
    """Feature j goes to partial accumulator ``j % partials``. For a single pair these are vector lanes."""
    query_dtype: np.dtype[Any] | None = None
    corpus_dtype: np.dtype[Any] | None = None
    """Each is set if those rows are compact. Loading them converts them, so all arithmetic stays the same."""

    @cached_property
    def real(self) -> LaneType:
        return F32 if self.graph.dtype == "float32" else F64

    @cached_property
    def stored(self) -> LaneType:
        """The element type of the corpus rows. The row length `d` counts these, so bytes for packed bits."""
        if self.corpus_dtype is not None:
            return converting(self.corpus_dtype, self.real)
        return I8 if self.graph.packed else self.real

    @cached_property
    def for_queries(self) -> Program:
        """The program whose `stored` rows are the queries."""
        is_same = self.query_dtype is self.corpus_dtype
        return self if is_same else replace(self, corpus_dtype=self.query_dtype)

    @property
    def item_bytes(self) -> int:
        """The size of a row's element once it has been loaded."""
        return 1 if self.graph.packed else self.real.size

    @cached_property
    def element(self) -> LaneType:
        """The element type of row vectors and panels."""
        return I32 if self.graph.packed else self.real

    @cached_property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.element.size

    @property
    def row_lanes(self) -> int:
        """The lanes for a reduction over one row alone, whose summation order no tile has to match."""
        return 1 if self.partials == 1 else self.lanes

    @property
    def tiling(self) -> Tiling:
        assert self.graph.tiling is not None
        return self.graph.tiling

    @property
    def value_and_flag(self) -> list[Node]:
        """The graph of a pair's fast value, followed by that of its recompute flag if it has one."""
        return [root for root in (self.graph.fast_path, self.graph.recompute) if root is not None]

    @cached_property
    def unguarded(self) -> Program:
        """This program without overflow guards in its prologue, for kernels that evaluate those lazily."""
        if self.graph.overflow_guard is None:
            return self
        tiling = split(self.graph.fast_path, self.graph.recompute)
        return replace(self, graph=replace(self.graph, tiling=tiling))

    def padded_length(self, d: Size) -> Size:
        """Returns the elements in one row vector. Packed bits are padded to an even number of words."""
        return (d + 7) >> 3 << 1 if self.graph.packed else d

    def uses_rows(self, side: Side) -> bool:
        """Returns whether the input rows serve as the side's row vectors, with no padding or converting."""
        return side.vectors == (ROW_A,) and self.stored == self.real

    def writes_vectors(self, side: Side) -> bool:
        return bool(side.vectors) and not self.uses_rows(side)

    def needs_prologue(self, side: Side) -> bool:
        return bool(side.scalars) or self.writes_vectors(side)

    def _reductions(self, rows: int) -> list[Node]:
        nodes = walk([self.graph.fast_path])
        return [each for each in nodes if each.op in FEATURE_REDUCTIONS and len(each.sides) == rows]

    @cached_property
    def row_reductions(self) -> tuple[Node, ...]:
        """The feature reductions that read only one row of a pair, such as norms, written for row "a"."""
        return tuple(dict.fromkeys(substitute(each, {ROW_B: ROW_A}) for each in self._reductions(1)))

    @cached_property
    def pair_reduction(self) -> Node:
        """The feature reduction that reads both rows. The graph must have exactly one."""
        (reduction,) = self._reductions(2)
        return reduction

    @cached_property
    def term_cost(self) -> int:
        """Roughly how many instructions each feature of a pair takes."""
        return cost([self.graph.fast_path] if self.graph.tiling is None else self.graph.tiling.accumulators)

    @cached_property
    def fallback_cost(self) -> int:
        return 0 if self.graph.recompute is None else 5 * cost([self.graph.definition])

    def work(self, d: int) -> int:
        """Estimates the 32-bit lane operations of one pair in a tile. This is the unit of work."""
        return d * self.term_cost * self.item_bytes // 4 + 32

    def prologue_work(self, d: int) -> int:
        """Estimates the work of one row's prologue."""
        return (10 * d * self.item_bytes // 4 + 300) * len(self.row_reductions)

    def single_work(self, d: int) -> int:
        """Estimates the work of one pair outside any tile, which may use only a part of each vector."""
        if self.graph.packed:
            return 4 * d + 600
        if self.partials == 1:
            return self.work(d) + 8 * d * self.real.size + 100 + self.prologue_work(d) // 4
        return -(-d // self.partials) * 16 * (self.term_cost + 2) + 250 + 2 * self.prologue_work(d)


def cost(roots: Iterable[Node]) -> int:
    """Estimates the instructions that evaluating the graphs takes."""
    slow = {"pow": 50, **dict.fromkeys(FUNCTIONS, 30), "floor": 1, "div": 8, "sqrt": 8}
    return sum(slow.get(current.op, 1) for current in walk(roots) if current.args)


_program = cached(Program)


def program_for(machine: Machine, graph: Graph, d: int, dtypes: Sequence[Any] = (None, None)) -> Program:
    """Given the `dtypes` of the queries and the corpus, its kernels read compact ones where they lie."""
    lanes = machine.vector_bytes // (4 if graph.dtype == "float32" else 8)
    # Each partial accumulator costs a tile as much as a few features do, so short rows have few of them.
    partials = (
        1 if graph.packed or d < SHORT_ROW else lanes if d >= LONG_ROW_VECTORS * lanes else min(lanes, 4)
    )
    compact = [dtype if compact_name(dtype) and not graph.packed else None for dtype in dtypes]
    return _program(machine, graph, partials, *compact)
