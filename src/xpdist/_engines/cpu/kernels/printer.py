"""Printing graphs as instructions, for scalars and vectors alike."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xpdist._engines.cpu.kernels.program import Program
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import Node, is_nonnegative, node, translate, walk
from xpdist._llvm import elementary
from xpdist._llvm.native import address
from xpdist._llvm.values import BOOL, F64, I64, Pointer, Value

# Each strand is summed in blocks of this many terms, whose sums are added in float64.
BLOCK = 128


def maximum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_least(b))


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_most(b))


_RULES: dict[str, Callable[..., Value]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    **{op: getattr(elementary, op) for op in ("exp", "log", "log1p", "sin", "cos", "asin", "tanh")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "sqrt": Value.sqrt,
    "where": Value.select,
    "pow": elementary.power,
    "maximum": maximum,
    "minimum": minimum,
    "floor": lambda x: x.apply("floor"),
    "frozen": lambda x: x,
}


def packed_parameters(graph: Graph, scalars: Mapping[str, Any], columns: Sequence[Any]) -> bytes:
    """The address of each column and then each scalar as a float64, which is what `Printer` reads."""
    layout = f"{len(columns)}q{len(graph.scalars)}d"
    return struct.pack(layout, *map(address, columns), *[scalars[name] for name in graph.scalars])


class Printer:
    """Prints the graphs of a program into one function."""

    def __init__(self, program: Program, parameters: Pointer) -> None:
        self.program, self.parameters, self.builder = program, parameters, parameters.builder
        graph, real = program.graph, program.real
        self._columns = {
            node("column", label=name): self.builder.at(parameters.cast(I64)[place], real)
            for place, name in enumerate(graph.columns)
        }
        self._scalars = {
            node("scalar", label=name): parameters.cast(F64)[place].to(real)
            for place, name in enumerate(graph.scalars, len(graph.columns))
        }

    def __call__(self, roots: Iterable[Node], known: Mapping[Node, Value]) -> list[Value]:
        """The value of each root, given its rows, columns, planes, stats and folds."""
        return translate(roots, {**self._scalars, **known}, self._rule)

    def _rule(self, current: Node, *arguments: Value) -> Value:
        if current.op == "constant":
            return self.builder.constant(current.label, BOOL if current.boolean else self.program.real)
        if current.op == "real":
            return arguments[0].select(self.builder.constant(1, self.program.real), 0)
        return _RULES[current.op](*arguments)

    def columns(self, roots: Iterable[Node]) -> dict[Node, Pointer]:
        return {leaf: self._columns[leaf] for leaf in walk(roots) if leaf in self._columns}

    def advance(
        self,
        folds: Sequence[Node],
        totals: Sequence[Value],
        known: Mapping[Node, Value],
        one: Value | None = None,
    ) -> list[Value]:
        """The running totals after one more term. This is the only place where a formula's product fuses.

        Given `one`, a term with no product is multiplied by it. That rounds alike, and on processors with
        separate adders leaves those to the differences.
        """
        terms = [fold.args[0] for fold in folds]
        parts = [
            t.args if (f.op, t.op) == ("sum", "mul") else (t,) for f, t in zip(folds, terms, strict=True)
        ]
        values = iter(self([factor for factors in parts for factor in factors], known))

        def step(fold: Fold, total: Value, term: Value, factor: Value | None = one) -> Value:
            return term.fma(factor, total) if fold.is_sum and factor is not None else fold.step(total, term)

        return [
            step(Fold.of(fold), total, *(next(values) for _ in factors))
            for fold, factors, total in zip(folds, parts, totals, strict=True)
        ]


class Fold(NamedTuple):
    """How terms combine."""

    is_sum: bool = True
    nonnegative: bool = False

    @staticmethod
    def of(fold: Node) -> Fold:
        return Fold(fold.op == "sum", is_nonnegative(fold))

    @property
    def start(self) -> float:
        return 0 if self.is_sum or self.nonnegative else -math.inf

    def step(self, total: Value, term: Value) -> Value:
        # The sign of a zero or a NaN is cleared, as `merge` would rank either below everything.
        return self.merge(total, abs(term) if self.nonnegative and not self.is_sum else term)

    def merge(self, a: Value, b: Value) -> Value:
        if self.is_sum:
            return a + b
        # As integers, floats without a sign keep their order and NaN is the largest.
        return a.bits().at_least(b.bits()).view(a.kind) if self.nonnegative else maximum(a, b)

    def across(self, vector: Value) -> Value:
        while vector.lanes > 1:
            vector = self.merge(*vector.halves())
        return vector

    def among(self, partials: Sequence[Value]) -> Value:
        """Merges in the order in which `across` merges lanes, and so rounds as it does."""
        while half := len(partials) // 2:
            partials = list(map(self.merge, partials[:half], partials[half:]))
        return partials[0]
