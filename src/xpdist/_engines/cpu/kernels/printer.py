"""Prints the nodes of a graph as LLVM instructions, for scalars and vectors alike.

Every kernel evaluates its formula through a `Printer`, which is why they all round alike.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xpdist._engines.cpu.kernels.program import Program
from xpdist._ir.evaluation import OPERATORS
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import THRESHOLD, Node, is_nonnegative, node, translate, walk
from xpdist._llvm import elementary
from xpdist._llvm.native import address
from xpdist._llvm.values import BOOL, F64, I64, Pointer, Value, Variable

# Each partial accumulator sums this many terms at a time, and those sums are added in float64.
SUM_CHUNK = 128


def maximum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_least(b))


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_most(b))


_RULES: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    "abs": operator.abs,
    **{op: getattr(elementary, op) for op in ("exp", "log", "log1p", "sin", "cos", "asin", "tanh")},
    "eq": Value.equals,
    "ne": Value.differs,
    "sqrt": Value.sqrt,
    "where": Value.select,
    "pow": elementary.power,
    "maximum": maximum,
    "minimum": minimum,
    "remainder": operator.mod,
    "signbit": lambda x: x.bits() < 0,
    "floor": lambda x: x.apply("floor"),
}


def packed_parameters(graph: Graph, scalars: Mapping[str, Any], arrays: Sequence[Any]) -> bytes:
    """Packs what `Printer` reads: each per-feature parameter's address, then each scalar as a float64."""
    layout = f"{len(arrays)}q{len(graph.scalars)}d"
    return struct.pack(layout, *map(address, arrays), *[scalars[name] for name in graph.scalars])


class Printer:
    """Prints the graphs of a program into one function."""

    def __init__(self, program: Program, parameters: Pointer) -> None:
        self.program, self.parameters, self.builder = program, parameters, parameters.builder
        graph, real = program.graph, program.real
        self._feature_params = {
            node("feature_param", label=name): self.builder.at(parameters.cast(I64)[place], real)
            for place, name in enumerate(graph.feature_params)
        }
        self._scalars = {
            node("scalar", label=name): parameters.cast(F64)[place].to(real)
            for place, name in enumerate(graph.scalars, len(graph.feature_params))
        }

    def __call__(self, roots: Iterable[Node], known: Mapping[Node, Value]) -> list[Value]:
        """Emits each root. `known` holds the values of their leaves and of their feature reductions."""
        return translate(roots, {**self._scalars, **known}, self._rule)

    def _rule(self, current: Node, *arguments: Value) -> Value:
        if current.op == "constant":
            return self.builder.constant(current.label, BOOL if current.boolean else self.program.real)
        if current.op == "real":
            return arguments[0].select(self.builder.constant(1, self.program.real), 0)
        return _RULES[current.op](*arguments)

    def feature_parameters(self, roots: Iterable[Node]) -> dict[Node, Pointer]:
        """Returns the address of each per-feature parameter that the roots use."""
        return {leaf: self._feature_params[leaf] for leaf in walk(roots) if leaf in self._feature_params}

    def accumulators(self, reductions: Sequence[Node], lanes: int) -> list[Variable]:
        return [self.builder.variable(Combiner.of(r).identity, self.program.real, lanes) for r in reductions]

    def opaque_one(self) -> Value | None:
        return self.builder.opaque(1, self.program.real) if self.program.machine.has_fma else None

    def accumulate(
        self,
        reductions: Sequence[Node],
        accumulators: Sequence[Variable],
        known: Mapping[Node, Value],
        mask: Value | None = None,
        one: Value | None = None,
    ) -> None:
        """Adds one more term to each reduction. This is the only place where a formula's product is fused.

        Given `opaque_one`, plain additions become fused multiply-adds too. They round alike, and on
        processors with separate adders that leaves the adders free for the subtractions.
        """
        terms = [reduction.args[0] for reduction in reductions]
        products = [
            t.args if (r.op, t.op) == ("sum", "mul") else (t,) for r, t in zip(reductions, terms, strict=True)
        ]
        values = iter(self([factor for factors in products for factor in factors], known))
        for reduction, factors, running in zip(reductions, products, accumulators, strict=True):
            combiner, old, term = Combiner.of(reduction), running.value, next(values)
            factor = next(values) if len(factors) == 2 else one
            new = term.fma(factor, old) if combiner.is_sum and factor is not None else combiner.add(old, term)
            running.value = new if mask is None else mask.select(new, old)

    def surrogate_bound(self, threshold: Value) -> Value:
        """Converts a threshold on a pair's value into a bound on its accumulator. NaN stays NaN."""
        assert self.program.graph.surrogate_bound is not None
        (bound,) = self([self.program.graph.surrogate_bound], {THRESHOLD: threshold})
        return threshold.is_nan().select(threshold, bound)


class Combiner(NamedTuple):
    """The binary operation of a feature reduction, which is a sum or else a maximum."""

    is_sum: bool = True
    nonnegative: bool = False

    @staticmethod
    def of(reduction: Node) -> Combiner:
        return Combiner(reduction.op == "sum", is_nonnegative(reduction))

    @property
    def identity(self) -> float:
        return 0 if self.is_sum or self.nonnegative else -math.inf

    def add(self, running: Value, term: Value) -> Value:
        # The sign of a zero or a NaN is cleared, as `merge` would rank either below everything.
        return self.merge(running, abs(term) if self.nonnegative and not self.is_sum else term)

    def merge(self, a: Value, b: Value) -> Value:
        if self.is_sum:
            return a + b
        # As integers, floats without a sign keep their order and NaN is the largest.
        return a.bits().at_least(b.bits()).view(a.kind) if self.nonnegative else maximum(a, b)

    # The next three methods merge partial accumulators in the same tree, and so they round alike.
    def merge_lanes(self, vector: Value) -> Value:
        return vector.across_lanes(self.merge)

    def merge_vectors(self, partials: Sequence[Value]) -> Value:
        while half := len(partials) // 2:
            partials = list(map(self.merge, partials[:half], partials[half:]))
        return partials[0]

    def merge_runs(self, vectors: list[Value]) -> Value:
        """Merges each run of ``len(vectors)`` neighbouring lanes into one lane of the result."""
        while half := len(vectors) // 2:
            lows = [lane for lane in range(2 * vectors[0].lanes) if not lane & half]
            vectors = [
                self.merge(left.shuffle(right, lows), left.shuffle(right, (lane + half for lane in lows)))
                for left, right in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]


SUM = Combiner()
