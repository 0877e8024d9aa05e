"""Any graph over one row or one pair, vectorised along the features."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from xpdist._engines.cpu.kernels.printer import BLOCK, Fold, Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._ir.nodes import ROW_A, ROW_B, Node, passes, substitute, walk
from xpdist._llvm.builder import Builder, each_vector
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F64, I32, I64, Pointer, Value, Variable


class RowEvaluator:
    """Evaluates graphs on the given rows, with one loop for each pass, and remembers the folds."""

    def __init__(self, printer: Printer, rows: Mapping[Node, Pointer], d: Value) -> None:
        self.printer, self.rows, self.d = printer, rows, d
        self.builder, self.program = printer.builder, printer.program
        self.known: dict[Node, Value] = {}

    def values(self, roots: Sequence[Node]) -> list[Value]:
        """Scalars that do not vary along the features."""
        self.prepare(roots)
        return self.printer(roots, self.known)

    def exact_value(self, repairs: Variable | None = None) -> Value:
        """Of a pair: the graph's quick value, or its definition where that is in doubt.

        `repairs` counts the times that the definition finds an ordinary number, neither 0 nor infinite.
        """
        graph = self.program.graph
        quick, *doubt = self.values([graph.quick] if graph.doubt is None else [graph.quick, graph.doubt])
        value = Variable(quick)
        if doubt:
            with self.builder.when(doubt[0], rarely=True):
                value.value = exact = self.values([graph.definition])[0]
                if repairs is not None:
                    repairs.value += ((abs(exact) > 0) & (abs(exact) < math.inf)).to(I64)
        return value.value

    def prepare(self, roots: Sequence[Node], others: Sequence[RowEvaluator] = ()) -> None:
        """Computes all that `roots` need which does not vary along the features.

        `others` know as much of other real rows. They share the loops, in which a long sum waits for itself.
        """
        for folds in passes(roots, self.known):
            for rows in (self, *others):
                rows._hoist([fold.args[0] for fold in folds])
            for lanes in dict.fromkeys(map(self._lanes, folds)):
                some = [fold for fold in folds if self._lanes(fold) == lanes]
                totals = self._totals(some, lanes, others)
                for place, rows in enumerate((self, *others)):
                    rows.known.update(zip(some, totals[place * len(some) :], strict=False))
        self._hoist(roots)

    def _lanes(self, fold: Node) -> int:
        if self.program.graph.packed:
            return self.program.machine.vector_bytes // I64.size
        return self.program.partials if len(fold.sides) == 2 else self.program.row_lanes

    def _hoist(self, roots: Sequence[Node]) -> None:
        fixed = [current for current in walk(roots, self.known) if not current.wide]
        self.known.update(zip(fixed, self.printer(fixed, self.known), strict=True))

    def leaves(
        self, roots: Sequence[Node], place: Value, lanes: int, mask: Value | None
    ) -> dict[Node, Value]:
        """What the printer needs for one vector of features of prepared `roots`."""
        sources = {**self.rows, **self.printer.columns(roots)}
        needed = (current for current in walk(roots, self.known) if current in sources)
        return self.known | {leaf: sources[leaf].load(place, lanes, mask) for leaf in needed}

    def _totals(self, folds: Sequence[Node], lanes: int, others: Sequence[RowEvaluator]) -> list[Value]:
        rules = itertools.cycle(map(Fold.of, folds))
        return [
            next(rules).across(each).to(self.program.real) for each in self.partials(folds, lanes, others)
        ]

    def partials(self, folds: Sequence[Node], lanes: int, others: Sequence[RowEvaluator] = ()) -> list[Value]:
        """The folds of these rows and then of the `others`, each with its lanes still to be merged."""
        if self.program.graph.packed:
            return [count for rows in (self, *others) for count in rows._counts(folds)]
        builder, real, d = self.builder, self.program.real, self.d
        rules = [Fold.of(fold) for fold in folds] * (1 + len(others))
        running = [Variable(builder.constant(rule.start, real, lanes)) for rule in rules]
        overall = [Variable(builder.constant(rule.start, F64, lanes)) for rule in rules]

        def add(place: Value, mask: Value | None) -> None:
            before = [total.value for total in running]
            after: list[Value] = []
            for rows in (self, *others):
                own = before[len(after) : len(after) + len(folds)]
                after += self.printer.advance(folds, own, rows.leaves(folds, place, lanes, mask))
            for total, old, new in zip(running, before, after, strict=True):
                total.value = new if mask is None else mask.select(new, old)

        with builder.loop(0, d, BLOCK * lanes) as first:
            for total, rule in zip(running, rules, strict=True):
                total.value = builder.constant(rule.start, real, lanes)
            each_vector(first, d.at_most(first + BLOCK * lanes), lanes, add)
            with builder.when(d > BLOCK * lanes, rarely=True):
                for total, so_far, rule in zip(running, overall, rules, strict=True):
                    so_far.value = rule.merge(so_far.value, total.value.to(F64))
                    total.value = so_far.value.to(real)
        return [total.value for total in running]

    def _counts(self, folds: Sequence[Node]) -> list[Value]:
        builder, size = self.builder, self.program.machine.vector_bytes
        running = [Variable(builder.constant(0, I64, size // 8)) for _ in folds]

        def add(place: Value, mask: Value | None) -> None:
            words = {row: source.load(place, size, mask).view(I64) for row, source in self.rows.items()}
            for total, fold in zip(running, folds, strict=True):
                total.value += common_bits(fold.args[0], words).apply("ctpop")

        each_vector(0, self.d, size, add)
        return [total.value.to(I32) for total in running]


def common_bits(term: Node, words: Mapping[Node, Value]) -> Value:
    """A term of a packed formula, which is a row or a product of rows."""
    if term in words:
        return words[term]
    assert term.op == "mul"
    return common_bits(term.args[0], words) & common_bits(term.args[1], words)


@cached
def score_kernel(program: Program, informed: bool = False) -> Kernel:
    """Writes the exact values of `count` pairs, and returns how many were repaired.

    Pair t is the row at ``x + left[t] * x_step`` with the row at ``y + right[t] * y_step``, and goes to
    ``out[t * out_step]``. A null list stands for t itself. If `informed`, it also takes the program's
    `row_reductions` as (pairs, folds, 2 rows), and so reads each row only once.
    """
    builder = Builder(program.machine, "score")
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    operands = [(builder.pointer(program.stored), builder.integer(), builder.pointer(I64)) for _ in "xy"]
    out, out_step = builder.pointer(program.real), builder.integer()
    given = builder.pointer(program.real) if informed else None
    folds = [fold for own in program.row_reductions for fold in (own, substitute(own, {ROW_A: ROW_B}))]
    printer, repairs = Printer(program, parameters), builder.variable(0)
    with builder.loop(0, count) as pair:
        a, b = (rows + listed(numbers, pair) * step for rows, step, numbers in operands)
        row_program = RowEvaluator(printer, {ROW_A: a, ROW_B: b}, d)
        if given is not None:
            row_program.known |= {fold: given[pair * len(folds) + place] for place, fold in enumerate(folds)}
        out[pair * out_step] = row_program.exact_value(repairs)
    return builder.finish(repairs.value)


def listed(numbers: Pointer, place: Value) -> Value:
    """``numbers[place]``, or for a null list `place` itself."""
    number = Variable(place)
    with place.builder.when(numbers.exists()):
        number.value = numbers[place]
    return number.value
