"""Many rows or pairs at a time. All that does not vary along the features then has one of them in each lane.

The values are bit for bit those of `rows.py`, whose time for rows of up to a few hundred features goes
mostly on merging lanes and on scalars that wait for each other.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xpdist._engines.cpu.kernels.printer import Fold, Printer
from xpdist._engines.cpu.kernels.program import SHORT_ROW, Program, cost
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, listed, score_kernel
from xpdist._engines.cpu.kernels.transpose import turning_kernel
from xpdist._ir.nodes import ROW_A, ROW_B, Node, walk
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder, each_vector
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I8, I64, Pointer, Value, Variable

# Fetching leads by at most this many features past the last row, as a page that is not there is slow to miss.
BEYOND = 512


class _Listed(NamedTuple):
    """Three arguments of a kernel: rows, the step between them, and a list of their numbers or null."""

    rows: Pointer
    step: Value
    numbers: Pointer

    @staticmethod
    def taken_by(builder: Builder, program: Program) -> _Listed:
        return _Listed(builder.pointer(program.stored), builder.integer(), builder.pointer(I64))

    def at(self, place: Value) -> Pointer:
        return self.rows + listed(self.numbers, place) * self.step


class _Group(RowEvaluator):
    """The `count` members from `first` on. Lanes beyond them are undefined."""

    def __init__(
        self, printer: Printer, lists: Mapping[Node, _Listed], d: Value, first: Value, count: Value
    ) -> None:
        super().__init__(printer, {}, d)
        self._lists, self._first, self._count = lists, first, count

    @contextmanager
    def members(self, roots: Sequence[Node], together: int = 1) -> Iterator[tuple[Value, list[RowEvaluator]]]:
        """Loops over the members, a few at a time, each of which knows what it needs for prepared `roots`."""
        builder, real, stored = self.builder, self.program.real, {}
        needed = [*roots, *(argument for each in walk(roots, self.known) for argument in each.args)]
        for each in dict.fromkeys(needed):
            if each in self.known and self.known[each].lanes > 1:
                stored[each] = builder.stack(real, self.program.lanes)
                stored[each][0] = self.known[each].to(real)
        with builder.loop(0, self._count, together) as lane:
            members = []
            for place in (
                (lane + turn).at_most(self._count - 1) if turn else lane for turn in range(together)
            ):
                rows = {leaf: rows.at(self._first + place) for leaf, rows in self._lists.items()}
                members.append(member := RowEvaluator(self.printer, rows, self.d))
                own = {n: at[place].differs(0) if n.boolean else at[place] for n, at in stored.items()}
                member.known = self.known | own
            yield lane, members

    def _totals(self, folds: Sequence[Node], lanes: int, others: Sequence[RowEvaluator]) -> list[Value]:
        builder, program = self.builder, self.program
        if program.partials == 1 and program.machine.masks_loads and not program.graph.packed:
            return self._turned_totals(folds)
        squares = [builder.stack(program.element, program.lanes * lanes) for _ in folds]
        # Each sum waits for itself, unless it has many other instructions or other sums to run meanwhile.
        together = (
            1 if program.graph.packed or cost(folds) > 24 else 2 if cost(folds) > 4 else min(4, program.lanes)
        )
        with self.members(folds, together) as (lane, members):
            for place, partials in enumerate(members[0].partials(folds, lanes, members[1:])):
                squares[place % len(folds)][(lane + place // len(folds)) * lanes] = partials
        loaded = [[square.load(v * program.lanes, program.lanes) for v in range(lanes)] for square in squares]
        return [
            merged(Fold.of(fold), each).to(program.real) for fold, each in zip(folds, loaded, strict=True)
        ]

    def _turned_totals(self, folds: Sequence[Node]) -> list[Value]:
        """Short rows have a single strand, so each lane can add up its own member's terms."""
        builder, real, lanes = self.builder, self.program.real, self.program.lanes
        if not self.rows:
            self.rows = {leaf: builder.stack(real, SHORT_ROW * lanes) for leaf in self._lists}
            for rows, target in zip(self._lists.values(), self.rows.values(), strict=True):
                with builder.when(rows.step.differs(0) | self._first.equals(0)):
                    extent = self._first, self._count, self.d
                    builder.call(turning_kernel(self.program.machine, real), *rows, *extent, target)
        running = [Variable(builder.constant(Fold.of(fold).start, real, lanes)) for fold in folds]
        with builder.loop(0, self.d) as feature:
            known = self.known | {leaf: rows.load(feature * lanes, lanes) for leaf, rows in self.rows.items()}
            known |= {leaf: column[feature] for leaf, column in self.printer.columns(folds).items()}
            after = self.printer.advance(folds, [total.value for total in running], known)
            for total, new in zip(running, after, strict=True):
                total.value = new
        return [total.value for total in running]

    def write(self, target: Pointer, values: Value) -> None:
        builder, lanes = self.builder, self.program.lanes
        with builder.when(self._count.equals(lanes)):
            target.store(0, values)
        with builder.when(self._count.differs(lanes)):
            target.store(0, values, builder.first_lanes(self._count, lanes))


def merged(fold: Fold, vectors: list[Value]) -> Value:
    """Each member has as many neighbouring lanes as there are vectors. They merge as in `Fold.across`."""
    while half := len(vectors) // 2:
        lows = [lane for lane in range(2 * vectors[0].lanes) if not lane & half]
        vectors = [
            fold.merge(left.shuffle(right, lows), left.shuffle(right, (lane + half for lane in lows)))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@cached
def group_score_kernel(program: Program) -> Kernel:
    """As `score_kernel`, to which it leaves the pairs in doubt."""
    builder, graph, lanes = Builder(program.machine, "group_score"), program.graph, program.lanes
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    lists = {leaf: _Listed.taken_by(builder, program) for leaf in (ROW_A, ROW_B)}
    out, out_step = builder.pointer(program.real), builder.integer()
    printer, spilled = Printer(program, parameters), builder.stack(program.real, lanes)
    repairs = builder.variable(0)
    with builder.loop(0, count, lanes) as first:
        some, target = (count - first).at_most(lanes), out + first * out_step
        group = _Group(printer, lists, d, first, some)
        roots = [graph.quick] if graph.doubt is None else [graph.quick, graph.doubt]
        values, *doubt = (each.splat(lanes) for each in group.values(roots))
        with builder.when(out_step.equals(1)):
            group.write(target, values)
        with builder.when(out_step.differs(1)):
            spilled[0] = values
            with builder.loop(0, some) as lane:
                target[lane * out_step] = spilled[lane]
        if doubt:
            with builder.each_bit(doubt[0].bitmask() & builder.first_bits(some)) as lane:
                a, b = ((rows.at(first + lane), 0, None) for rows in lists.values())
                place = target + lane * out_step
                repairs.value += builder.call(score_kernel(program), parameters, d, 1, *a, *b, place, 0)
    return builder.finish(repairs.value)


@cached
def prologue_kernel(program: Program, side: Side) -> Kernel:
    """The planes and stats of `count` rows that are `step` apart, in the order of `places` if there are any.

    A row's planes lie one after another, and are not written if the program uses the rows themselves.
    Stat s of row r goes to ``stats[s * pitch + r]``.
    """
    builder, lanes = Builder(program.machine, "side"), program.lanes
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    rows = _Listed.taken_by(builder, program)
    planes, stats, pitch = builder.pointer(program.element), builder.pointer(program.real), builder.integer()
    printer, length = Printer(program, parameters), program.plane_length(d) * len(side.planes)
    with builder.loop(0, count, lanes) as first:
        group = _Group(printer, {ROW_A: rows}, d, first, (count - first).at_most(lanes))
        group.prepare([*side.stats, *side.planes])
        for position, values in enumerate(group.values(side.stats)):
            group.write(stats + (pitch * position + first), values.splat(lanes))
        if not program.uses_rows(side):
            with group.members(side.planes) as (lane, (member,)):
                ahead = rows.step * lanes
                ahead = (first + lane + lanes < count).select(ahead, ahead.at_most(BEYOND))
                _write_planes(member, side.planes, planes + (first + lane) * length, ahead)
    return builder.finish()


def _write_planes(member: RowEvaluator, planes: Sequence[Node], target: Pointer, ahead: Value) -> None:
    program, row, d = member.program, member.rows[ROW_A], member.d
    lanes = program.lanes if program.machine.masks_loads else program.row_lanes

    def write(place: Value, mask: Value | None) -> None:
        # The next group's first pass would otherwise wait for memory, which idles during the later ones.
        (row + (ahead + place)).prefetch()
        for position, value in enumerate(member.printer(planes, member.leaves(planes, place, lanes, mask))):
            target.store(d * position + place, value.splat(lanes), mask)

    def copy(place: Value, mask: Value | None) -> None:
        target.cast(I8).store(place, row.load(place, program.machine.vector_bytes, mask), mask)

    if program.graph.packed:
        target[program.plane_length(d) - 2], target[program.plane_length(d) - 1] = 0, 0
        each_vector(0, d, program.machine.vector_bytes, copy)
    else:
        each_vector(0, d, lanes, write)
