"""Printing graphs as Triton functions. Names and numbers come from here alone, never from a user's text."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl

from xpdist._engines.gpu.kernels import common
from xpdist._engines.gpu.kernels.loads import peek_features
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, Node, passes, walk

_EXACT = {
    **{op: f"{{}} {sign} {{}}" for op, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()},
    **{op: f"{{}} {sign} {{}}" for op, sign in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()},
    **{op: f"{{}} {sign} {{}}" for op, sign in {"and": "&", "or": "|", "xor": "^"}.items()},
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "sqrt")},
    **{op: f"{op}({{}})" for op in ("exp", "log", "log1p", "sin", "cos", "asin", "tanh")},
    **{op: f"tl.{op}({{}}, {{}}, propagate_nan=tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "pow": "power({}, {})",
    # Triton negates by subtracting from 0, which loses the sign of 0.
    "neg": "{} * -1",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "frozen": "{}",
}
# In float32, Triton's plain division and square root are the GPU's approximate ones.
_EXACT_FLOAT32 = {"div": "tl.div_rn(*tl.broadcast({}, {}))", "sqrt": "tl.sqrt_rn({})"}
_ROUGH_FLOAT32 = {"div": "{} / {}", "sqrt": "tl.sqrt({})", "pow": "rough_power({}, {})"}
# An argument's relative error passes through these no larger than it came.
_STABLE = ("mul", "div", "sqrt", "abs", "neg", "where", "maximum", "minimum", "frozen", *FEATURE_REDUCTIONS)


def tolerant(roots: Iterable[Node]) -> frozenset[Node]:
    """The nodes whose last bits can only reach the last bits of `roots`, so they may be approximated."""
    nodes = walk(roots)
    fragile = walk(argument for each in nodes if each.op not in _STABLE for argument in each.args)
    return frozenset(nodes).difference(fragile)


class Function:
    """The source of one function, built a line at a time. Every value in it has two axes.

    It has an argument ``parameters``: a pointer for each of the graph's columns, then its scalars.
    """

    def __init__(self, graph: Graph, arguments: str, rough: frozenset[Node] = frozenset()) -> None:
        self.graph, self.rough, self.dtype = graph, rough, f"tl.{graph.dtype}"
        self.known: dict[Node, str] = {}
        """The variable that holds each node that has been printed."""
        self.column = "tl.load({} + at, inside, 0)"
        """How to read a column, given its pointer."""
        self.moderate = False
        """Whether no divisor that matters is 0, infinite or near the ends of the range."""
        self._arguments, self._lines, self._depth = arguments, list[str](), 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """A loop or branch, whose variables are forgotten after it."""
        outer = dict(self.known)
        self.line(header)
        self._depth += 1
        yield
        self._depth, self.known = self._depth - 1, outer

    def values(self, roots: Sequence[Node]) -> list[str]:
        """Prints whatever `roots` still need, and gives their variables."""
        for each in walk(roots, self.known):
            self.known[each] = self.let(self._expression(each, *(self.known[a] for a in each.args)))
        return [self.known[root] for root in roots]

    def value(self, root: Node) -> str:
        return self.values([root])[0]

    def folds(self, roots: Sequence[Node], rows: Mapping[Node, str]) -> None:
        """Prints a loop for each pass that `roots` need over `rows`, which are columns of pointers.

        The function must have the arguments ``d`` and ``WIDTH``. Each block of features is summed as a
        tree, and the blocks in float64, so the error does not grow with the length of the rows.
        """
        zeros = f"tl.zeros({next(iter(rows.values()))}.shape, tl.float64)"
        for group in passes(roots, self.known):
            terms = [fold.args[0] for fold in group]
            self.values([each for each in walk(terms, self.known) if not each.wide])
            totals = [self.let(zeros + (' - float("inf")' if fold.op == "max" else "")) for fold in group]
            with self.block("for start in range(0, d, WIDTH):"):
                self.line("at = start + tl.arange(0, WIDTH)[None, :]")
                self.line("inside = at < d")
                for row in walk(terms, self.known):
                    if row in rows:
                        self.known[row] = self.let(f"tl.load({rows[row]} + at, inside, 0)")
                for total, fold in zip(totals, group, strict=True):
                    self.line(f"{total} = {self._gather(total, fold)}")
            for total, fold in zip(totals, group, strict=True):
                self.known[fold] = self.let(f"{total}.to({self.dtype})")

    def _gather(self, total: str, fold: Node) -> str:
        term = fold.args[0]
        if self.graph.packed:
            words = " & ".join(self.known[row] for row in term.args or (term,))
            return f"{total} + tl.sum(count_bits({words}), 1)[:, None].to(tl.float64)"
        if fold.op == "max":
            return f"largest_so_far({total}, {self.value(term)}, inside)"
        return f"{total} + tl.sum(tl.where(inside, {self.value(term)}, 0), 1)[:, None].to(tl.float64)"

    def _expression(self, current: Node, *args: str) -> str:
        op, graph = current.op, self.graph
        if op == "constant":
            return self._constant(current.label)
        if op == "feature_param":
            return self.column.format(f"parameters[{graph.feature_params.index(current.label)}]")
        if op == "scalar":
            place = len(graph.feature_params) + graph.scalars.index(current.label)
            return f"real(parameters[{place}], {self.dtype})"
        if op == "real":
            return f"{args[0]}.to({self.dtype})"
        if op == "div" and self.moderate and graph.dtype == "float32":
            return f"divide_moderate({args[0]}, {args[1]})"
        special = _ROUGH_FLOAT32 if current in self.rough else _EXACT_FLOAT32
        return (special[op] if op in special and graph.dtype == "float32" else _EXACT[op]).format(*args)

    def _constant(self, value: float | bool) -> str:
        if isinstance(value, bool):
            return f"tl.full((1, 1), {int(value)}, tl.int32) != 0"
        with np.errstate(over="ignore"):
            value = float(np.dtype(self.graph.dtype).type(value))
        negative_zero = value == 0 and math.copysign(1, value) < 0
        return f'tl.full((1, 1), float("{value!r}"), {self.dtype})' + (" * -1" if negative_zero else "")

    def source(self, name: str) -> str:
        return "\n".join([f"def {name}({self._arguments}):", *self._lines, ""])


def jit(name: str, function: Function) -> Any:
    """The function as Triton takes it. Equal sources give equal names, so its disk cache finds them."""
    name = f"{name}_{hashlib.sha256(function.source(name).encode()).hexdigest()[:16]}"
    source, file = function.source(name), f"<xpdist {name}>"
    # Triton reads a function's source, as a traceback would.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {**vars(common), "peek_features": peek_features, "tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
