"""Evaluates a graph on a group of rows or pairs at once, with one member of the group in each vector lane.

The values are bit for bit those of `single_pair`. For rows of up to a few hundred features that spends most
of its time on merging lanes and on the scalar epilogue, both of which a group vectorises.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from xpdist._engines.cpu.kernels.printer import Combiner, Printer
from xpdist._engines.cpu.kernels.program import SHORT_ROW, Program, cost
from xpdist._engines.cpu.kernels.single_pair import PairList, RowEvaluator, RowList
from xpdist._engines.cpu.kernels.transpose import short_rows_kernel
from xpdist._ir.nodes import ROW_A, Node, walk
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I8, Pointer, Value

# Prefetching runs at most this many features past the last row, as an unmapped page is slow to look up.
MAX_OVERRUN = 512


class _GroupEvaluator(RowEvaluator):
    """Evaluates the `count` list items from number `first` on. Lanes beyond them are undefined."""

    def __init__(self, printer: Printer, lists: Mapping[Node, RowList], d: Value, first: Value, count: Value):
        super().__init__(printer, {}, d)
        self._lists, self._first, self._count = lists, first, count

    @contextmanager
    def members(self, roots: Sequence[Node], together: int = 1) -> Iterator[tuple[Value, list[RowEvaluator]]]:
        """Loops over the members, `together` at a time. Each gets its lane of what prepared `roots` need."""
        builder, real, stored = self.builder, self.program.real, {}
        needed = [*roots, *(argument for each in walk(roots, self.known) for argument in each.args)]
        for each in dict.fromkeys(needed):
            if each in self.known and self.known[each].lanes > 1:
                stored[each] = builder.stack(real, self.program.lanes)
                stored[each][0] = self.known[each].to(real)
        with builder.loop(0, self._count, together) as lane:
            members = []
            for turn in range(together):
                place = (lane + turn).at_most(self._count - 1) if turn else lane
                rows = {leaf: rows.at(self._first + place) for leaf, rows in self._lists.items()}
                members.append(member := RowEvaluator(self.printer, rows, self.d))
                own = {n: at[place].differs(0) if n.boolean else at[place] for n, at in stored.items()}
                member.known = self.known | own
            yield lane, members

    def _reduce(self, reductions: Sequence[Node], lanes: int, others: Sequence[RowEvaluator]) -> list[Value]:
        program, count, work = self.program, len(reductions), cost(reductions)
        are_floats = all(rows.rows.kind == program.real for rows in self._lists.values())
        if program.partials == 1 and program.machine.masks_loads and are_floats:
            return self._reduce_transposed(reductions)
        buffers = [self.builder.stack(program.element, program.lanes * lanes) for _ in reductions]
        # A cheap term leaves the processor waiting for the last addition, so members are interleaved.
        together = 1 if program.graph.packed or work > 24 else 2 if work > 4 else min(4, program.lanes)
        with self.members(reductions, together) as (lane, members):
            for place, partials in enumerate(members[0].partials(reductions, lanes, members[1:])):
                buffers[place % count][(lane + place // count) * lanes] = partials
        loaded = [[buffer.load(v * program.lanes, program.lanes) for v in range(lanes)] for buffer in buffers]
        combiners = map(Combiner.of, reductions)
        return [each.merge_runs(runs).to(program.real) for each, runs in zip(combiners, loaded, strict=True)]

    def _reduce_transposed(self, reductions: Sequence[Node]) -> list[Value]:
        """Short rows have a single partial accumulator, so each lane can add up its own member's terms."""
        builder, printer, real, lanes = self.builder, self.printer, self.program.real, self.program.lanes
        if not self.rows:
            self.rows = {leaf: builder.stack(real, SHORT_ROW * lanes) for leaf in self._lists}
            for rows, target in zip(self._lists.values(), self.rows.values(), strict=True):
                with builder.when(rows.step.differs(0) | self._first.equals(0)):
                    extent = self._first, self._count, self.d
                    builder.call(short_rows_kernel(self.program.machine, real), *rows, *extent, target)
        running = printer.accumulators(reductions, lanes)
        with builder.loop(0, self.d) as feature:
            known = self.known | {leaf: rows.load(feature * lanes, lanes) for leaf, rows in self.rows.items()}
            known |= {leaf: at[feature] for leaf, at in printer.feature_parameters(reductions).items()}
            printer.accumulate(reductions, running, known)
        return [each.value for each in running]

    def write(self, target: Pointer, values: Value) -> None:
        builder, lanes = self.builder, self.program.lanes
        with builder.when(self._count.equals(lanes)):
            target.store(0, values)
        with builder.when(self._count.differs(lanes)):
            target.store(0, values, builder.first_lanes(self._count, lanes))


@cached
def group_score_kernel(program: Program) -> Kernel:
    """Does what `score_kernel` does, a group at a time, and calls it for the flagged pairs."""
    builder, lanes = Builder(program.machine, "group_score"), program.lanes
    pairs, spilled = PairList(builder, program), builder.stack(program.real, lanes)
    fallbacks = builder.variable(0)
    with builder.loop(0, pairs.count, lanes) as first:
        count, target = (pairs.count - first).at_most(lanes), pairs.out + first * pairs.out_step
        group = _GroupEvaluator(pairs.printer, pairs.sides, pairs.d, first, count)
        values, *flags = (each.splat(lanes) for each in group.values(program.value_and_flag))
        with builder.when(pairs.out_step.equals(1)):
            group.write(target, values)
        with builder.when(pairs.out_step.differs(1)):
            spilled[0] = values
            with builder.loop(0, count) as lane:
                target[lane * pairs.out_step] = spilled[lane]
        if flags:
            with builder.each_bit(flags[0].bitmask() & builder.first_bits(count)) as lane:
                fallbacks.value += pairs.recompute(first + lane)
    return builder.finish(fallbacks.value)


@cached
def prologue_kernel(program: Program, side: Side) -> Kernel:
    """Writes the row vectors and row scalars of the `count` rows of a `RowList`.

    A row's vectors lie one after another, and are not written if the input rows serve as they are.
    Scalar s of row r goes to ``scalars[s * pitch + r]``.
    """
    builder, lanes = Builder(program.machine, "prologue"), program.lanes
    parameters, (d, count), rows = builder.pointer(), builder.integers(2), RowList.declare(builder, program)
    (vectors, scalars), pitch = builder.pointers(program.element, program.real), builder.integer()
    printer, length = Printer(program, parameters), program.padded_length(d) * len(side.vectors)
    with builder.loop(0, count, lanes) as first:
        group = _GroupEvaluator(printer, {ROW_A: rows}, d, first, (count - first).at_most(lanes))
        group.prepare([*side.scalars, *side.vectors])
        for position, values in enumerate(group.values(side.scalars)):
            group.write(scalars + (pitch * position + first), values.splat(lanes))
        if program.writes_vectors(side):
            with group.members(side.vectors) as (lane, (member,)):
                ahead = rows.step * lanes
                ahead = (first + lane + lanes < count).select(ahead, ahead.at_most(MAX_OVERRUN))
                _write_vectors(member, side.vectors, vectors + (first + lane) * length, ahead)
    return builder.finish()


def _write_vectors(member: RowEvaluator, roots: Sequence[Node], target: Pointer, ahead: Value) -> None:
    program, row, d = member.program, member.rows[ROW_A], member.d
    if program.graph.packed:
        target[program.padded_length(d) - 2], target[program.padded_length(d) - 1] = 0, 0
        for at, mask in member.builder.vectors(0, d, program.machine.vector_bytes):
            target.cast(I8).store(at, row.load(at, program.machine.vector_bytes, mask), mask)
        return
    lanes = program.lanes if program.machine.masks_loads else program.row_lanes
    for at, mask in member.builder.vectors(0, d, lanes):
        # Memory is idle during this pass, and the next group's first pass would otherwise wait for it.
        (row + (ahead + at)).prefetch()
        for position, value in enumerate(member.printer(roots, member.leaves(roots, at, lanes, mask))):
            target.store(d * position + at, value.splat(lanes), mask)
