"""Evaluates any graph on one row or one pair of rows, with the vector lanes along the features.

`score_kernel` defines the exact value of a pair. Every search must reproduce that value bit for bit.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from xpdist._engines.cpu.kernels.printer import SUM_CHUNK, Combiner, Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._ir.nodes import ROW_A, ROW_B, Node, passes, substitute, walk
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F64, I32, I64, Pointer, Value, Variable

# This many pairs share a loop, which hides the latency of each one's chain of additions.
INTERLEAVED = 4


class RowEvaluator:
    """Emits one loop for each pass that a graph needs over the given rows, and keeps results in `known`."""

    def __init__(self, printer: Printer, rows: Mapping[Node, Pointer], d: Value) -> None:
        self.printer, self.rows, self.d = printer, rows, d
        self.builder, self.program = printer.builder, printer.program
        self.known: dict[Node, Value] = {}

    def values(self, roots: Sequence[Node]) -> list[Value]:
        """Evaluates graphs that do not vary along the features."""
        self.prepare(roots)
        return self.printer(roots, self.known)

    def prepare(self, roots: Sequence[Node], others: Sequence[RowEvaluator] = ()) -> None:
        """Computes every part of `roots` that does not vary along the features.

        The `others` do the same for their own rows, interleaved in the same loops.
        """
        for reductions in passes(roots, self.known):
            for rows in (self, *others):
                rows._hoist([reduction.args[0] for reduction in reductions])
            for lanes in dict.fromkeys(map(self._lanes, reductions)):
                some = [reduction for reduction in reductions if self._lanes(reduction) == lanes]
                results = self._reduce(some, lanes, others)
                for place, rows in enumerate((self, *others)):
                    rows.known.update(zip(some, results[place * len(some) :], strict=False))
        self._hoist(roots)

    def _lanes(self, reduction: Node) -> int:
        if self.program.graph.packed:
            return self.program.machine.vector_bytes // I64.size
        return self.program.partials if len(reduction.sides) == 2 else self.program.row_lanes

    def _hoist(self, roots: Sequence[Node]) -> None:
        fixed = [current for current in walk(roots, self.known) if not current.wide]
        self.known.update(zip(fixed, self.printer(fixed, self.known), strict=True))

    def leaves(self, roots: Sequence[Node], at: Value, lanes: int, mask: Value | None) -> dict[Node, Value]:
        """Loads what the printer needs to evaluate prepared `roots` on one vector of features."""
        sources = {**self.rows, **self.printer.feature_parameters(roots)}
        needed = (current for current in walk(roots, self.known) if current in sources)
        return self.known | {leaf: sources[leaf].load(at, lanes, mask) for leaf in needed}

    def _reduce(self, reductions: Sequence[Node], lanes: int, others: Sequence[RowEvaluator]) -> list[Value]:
        combiners, real = itertools.cycle(map(Combiner.of, reductions)), self.program.real
        return [next(combiners).merge_lanes(v).to(real) for v in self.partials(reductions, lanes, others)]

    def partials(self, reductions: Sequence[Node], lanes: int, others: Sequence[RowEvaluator]) -> list[Value]:
        """Returns the reductions of these rows and then of the `others`, with their lanes not yet merged."""
        if self.program.graph.packed:
            return [count for rows in (self, *others) for count in rows._popcounts(reductions)]
        builder, real, d = self.builder, self.program.real, self.d
        each = {rows: self.printer.accumulators(reductions, lanes) for rows in (self, *others)}
        chunks, combiners = list(itertools.chain(*each.values())), [*map(Combiner.of, reductions)] * len(each)
        overall = [builder.variable(combiner.identity, F64, lanes) for combiner in combiners]
        with builder.loop(0, d, SUM_CHUNK * lanes) as first:
            for chunk, combiner in zip(chunks, combiners, strict=True):
                chunk.value = builder.constant(combiner.identity, real, lanes)
            for at, mask in builder.vectors(first, d.at_most(first + SUM_CHUNK * lanes), lanes):
                for rows, own in each.items():
                    self.printer.accumulate(reductions, own, rows.leaves(reductions, at, lanes, mask), mask)
            with builder.when(d > SUM_CHUNK * lanes, rarely=True):
                for chunk, so_far, combiner in zip(chunks, overall, combiners, strict=True):
                    so_far.value = combiner.merge(so_far.value, chunk.value.to(F64))
                    chunk.value = so_far.value.to(real)
        return [chunk.value for chunk in chunks]

    def _popcounts(self, reductions: Sequence[Node]) -> list[Value]:
        builder, size = self.builder, self.program.machine.vector_bytes
        counts = [builder.variable(0, I64, size // 8) for _ in reductions]
        for at, mask in builder.vectors(0, self.d, size):
            words = {row: source.load(at, size, mask).view(I64) for row, source in self.rows.items()}
            for count, reduction in zip(counts, reductions, strict=True):
                count.value += _common_bits(reduction.args[0], words).apply("ctpop")
        return [count.value.to(I32) for count in counts]


def _common_bits(term: Node, words: Mapping[Node, Value]) -> Value:
    """Evaluates a term of a formula on packed bits, which is a row or a product of rows."""
    if term in words:
        return words[term]
    assert term.op == "mul"
    return _common_bits(term.args[0], words) & _common_bits(term.args[1], words)


def listed(numbers: Pointer, place: Value) -> Value:
    """Returns ``numbers[place]``, or `place` itself if the list is null."""
    number = Variable(place)
    with place.builder.when(numbers.exists()):
        number.value = numbers[place]
    return number.value


class RowList(NamedTuple):
    """Three kernel arguments that put item t at ``rows + numbers[t] * step``. A step of 0 repeats a row."""

    rows: Pointer
    step: Value
    numbers: Pointer

    @staticmethod
    def declare(builder: Builder, program: Program) -> RowList:
        return RowList(builder.pointer(program.stored), builder.integer(), builder.pointer(I64))

    def at(self, place: Value) -> Pointer:
        return self.rows + listed(self.numbers, place) * self.step


class PairList:
    """Declares the arguments of a scoring kernel, which writes pair t's value to ``out[t * out_step]``."""

    def __init__(self, builder: Builder, program: Program) -> None:
        parameters, (self.d, self.count) = builder.pointer(), builder.integers(2)
        self.sides = {
            ROW_A: RowList.declare(builder, program.for_queries),
            ROW_B: RowList.declare(builder, program),
        }
        self.out, self.out_step = builder.pointer(program.real), builder.integer()
        self.printer = Printer(program, parameters)

    def evaluator(self, pair: Value) -> RowEvaluator:
        return RowEvaluator(self.printer, {leaf: rows.at(pair) for leaf, rows in self.sides.items()}, self.d)

    def recompute(self, pair: Value) -> Value:
        a, b = (rows.at(pair) for rows in self.sides.values())
        return score_one(self.printer, self.d, a, b, self.out + pair * self.out_step)


@cached
def score_kernel(program: Program) -> Kernel:
    """Writes the exact values of a `PairList`: the fast value, or the fallback if the recompute flag is set.

    It returns how many fallbacks gave an ordinary number, neither 0 nor infinite.
    """
    builder = Builder(program.machine, "score")
    pairs, fallbacks = PairList(builder, program), builder.variable(0)
    with builder.loop(0, pairs.count) as number:
        pair = pairs.evaluator(number)
        fast, *flag = pair.values(program.value_and_flag)
        value = Variable(fast)
        if flag:
            with builder.when(flag[0], rarely=True):
                value.value = exact = pair.values([program.graph.definition])[0]
                fallbacks.value += ((abs(exact) > 0) & (abs(exact) < math.inf)).to(I64)
        pairs.out[number * pairs.out_step] = value.value
    return builder.finish(fallbacks.value)


def score_one(printer: Printer, d: Value, a: Pointer, b: Pointer, out: Pointer) -> Value:
    kernel = score_kernel(printer.program)
    return printer.builder.call(kernel, printer.parameters, d, 1, a, 0, None, b, 0, None, out, 0)


@cached
def interleaved_score_kernel(program: Program, one_query: bool) -> Kernel:
    """Does what `score_kernel` does, faster for long rows, given the program's `row_reductions`.

    `given` holds them as (pairs, reductions, query or corpus row). With `one_query`, a single query meets
    consecutive corpus rows, and `given` holds only the query's reductions, `step` apart.
    """
    builder = Builder(program.machine, "interleaved_score")
    pairs, given, step = PairList(builder, program), builder.pointer(program.real), builder.integer()
    x, y, roots = pairs.sides[ROW_A], pairs.sides[ROW_B], program.value_and_flag
    both = [r for own in program.row_reductions for r in (own, substitute(own, {ROW_A: ROW_B}))]

    def evaluator(number: Value) -> RowEvaluator:
        if one_query:
            pair = RowEvaluator(pairs.printer, {ROW_A: x.rows, ROW_B: y.rows + number * y.step}, pairs.d)
            pair.known = {reduction: given[step * i] for i, reduction in enumerate(program.row_reductions)}
        else:
            pair = pairs.evaluator(number)
            pair.known = {reduction: given[number * len(both) + i] for i, reduction in enumerate(both)}
        return pair

    with builder.loop(0, pairs.count, INTERLEAVED) as first:
        numbers = [(first + turn).at_most(pairs.count - 1) for turn in range(INTERLEAVED)]
        group, flags = list(map(evaluator, numbers)), []
        group[0].prepare(roots, group[1:])
        for number, pair in zip(numbers, group, strict=True):
            pairs.out[number * pairs.out_step], *flag = pair.values(roots)
            flags += [each.to(I64) << (number - first) for each in flag]
        if flags:
            with builder.each_bit(reduce(operator.or_, flags)) as turn:
                pairs.recompute(first + turn)
    return builder.finish()
