"""What the kernels of one formula have in common."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FOLDS, FUNCTIONS, ROW_A, ROW_B, Node, substitute, walk
from xpdist._ir.tiling import Side, Tiling, split
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import cached
from xpdist._llvm.values import F32, F64, I8, I32, LaneType, Size

SHORT_ROW = 12
# A row of this many vectors has a strand for each lane.
LONG_ROW_VECTORS = 6


@dataclass(frozen=True, eq=False)
class Program:
    """A graph, for one machine and one range of row lengths."""

    machine: Machine
    graph: Graph
    partials: int
    """A row is summed in this many interleaved partial accumulators."""

    @cached_property
    def real(self) -> LaneType:
        return F32 if self.graph.dtype == "float32" else F64

    @cached_property
    def stored(self) -> LaneType:
        """What rows are made of. Their length, always called d, counts these."""
        return I8 if self.graph.packed else self.real

    @cached_property
    def element(self) -> LaneType:
        """What planes are made of."""
        return I32 if self.graph.packed else self.real

    @cached_property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.element.size

    @property
    def row_lanes(self) -> int:
        """For work on one row alone, whose order no tile has to follow."""
        return 1 if self.partials == 1 else self.lanes

    @property
    def tiling(self) -> Tiling:
        assert self.graph.tiling is not None
        return self.graph.tiling

    @cached_property
    def unguarded(self) -> Program:
        """The same with no hazards among its stats, for kernels that look for them only once in doubt."""
        graph = self.graph
        return (
            self
            if graph.hazard is None
            else replace(self, graph=replace(graph, tiling=split(graph.quick, graph.doubt)))
        )

    def plane_length(self, d: Size) -> Size:
        """Packed rows are padded to an even number of words."""
        return (d + 7) >> 3 << 1 if self.graph.packed else d

    def uses_rows(self, side: Side) -> bool:
        """Whether the rows can stand for the side's planes. Packed ones need padding to whole words."""
        return side.planes == (ROW_A,) and not self.graph.packed

    @cached_property
    def row_reductions(self) -> tuple[Node, ...]:
        """The folds of a pair's value that need only one of its rows, in terms of row "a"."""
        folds = (n for n in walk([self.graph.quick]) if n.op in FOLDS and len(n.sides) == 1)
        return tuple(dict.fromkeys(substitute(fold, {ROW_B: ROW_A}) for fold in folds))

    @cached_property
    def pair_fold(self) -> Node:
        """The fold of a pair's value that needs both rows, for a graph that has just one."""
        (fold,) = (n for n in walk([self.graph.quick]) if n.op in FOLDS and len(n.sides) == 2)
        return fold

    @cached_property
    def term_cost(self) -> int:
        """Roughly how many instructions each feature of a pair takes."""
        return cost([self.graph.quick] if self.graph.tiling is None else self.graph.tiling.totals)

    @cached_property
    def fallback_cost(self) -> int:
        return 0 if self.graph.doubt is None else 5 * cost([self.graph.definition])

    def work(self, d: int) -> int:
        """Roughly how many operations on a lane a pair takes."""
        return d * self.term_cost * self.stored.size // 4 + 32

    def prologue_work(self, d: int) -> int:
        """The same for the folds and planes of one row."""
        return (10 * d * self.stored.size // 4 + 300) * len(self.row_reductions)

    def single_work(self, d: int) -> int:
        """The same for a pair outside any tile, which may use only a part of each vector."""
        if self.graph.packed:
            return 4 * d + 600
        if self.partials == 1:
            return self.work(d) + 8 * d * self.real.size + 100 + self.prologue_work(d) // 4
        return -(-d // self.partials) * 16 * (self.term_cost + 2) + 250 + 2 * self.prologue_work(d)


def cost(roots: Iterable[Node]) -> int:
    slow = {"pow": 50, **dict.fromkeys(FUNCTIONS, 30), "floor": 1, "div": 8, "sqrt": 8}
    return sum(slow.get(current.op, 1) for current in walk(roots) if current.args)


_program = cached(Program)


def program_for(machine: Machine, graph: Graph, d: int) -> Program:
    # A tile pays for each strand as for a few features, so short rows have few.
    if graph.packed or d < SHORT_ROW:
        return _program(machine, graph, 1)
    lanes = machine.vector_bytes // (4 if graph.dtype == "float32" else 8)
    return _program(machine, graph, lanes if d >= LONG_ROW_VECTORS * lanes else min(lanes, 4))
