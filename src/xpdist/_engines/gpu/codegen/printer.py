"""Printing graphs as Triton source. Names and numbers come from this package, never from a user's text."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import triton
import triton.language as tl

from xpdist._engines.gpu.kernels import common, loads
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, passes, walk

ROWS = {ROW_A: "a", ROW_B: "b"}
"""Device functions take their pointers to rows in arguments of these names."""
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_EXACT = {
    **{op: f"{{}} {sign} {{}}" for op, sign in _INFIX.items()},
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "sqrt")},
    **{op: f"{op}({{}})" for op in ("exp", "log", "log1p", "sin", "cos", "asin", "tanh")},
    **{op: f"tl.{op}({{}}, {{}}, propagate_nan=tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "pow": "power(*tl.broadcast({}, {}))",
    "remainder": "fmod(*tl.broadcast({}, {}))",
    "signbit": "signbit({})",
    # Triton negates by subtracting from 0, which loses the sign of 0.
    "neg": "{} * -1",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "frozen": "{}",
}
# In float32, Triton's plain division and square root are the GPU's approximate ones.
_EXACT_FLOAT32 = _EXACT | {"div": "tl.div_rn(*tl.broadcast({}, {}))", "sqrt": "tl.sqrt_rn({})"}
_FAST_FLOAT32 = _EXACT | {"pow": "fast_pow({}, {})"}
# These operations do not amplify the relative error of an argument.
_STABLE = ("mul", "div", "sqrt", "abs", "neg", "where", "maximum", "minimum", "frozen", *FEATURE_REDUCTIONS)


def approximable(roots: Iterable[Node]) -> frozenset[Node]:
    """Finds the nodes whose last bits can only affect the last bits of `roots`, so may use fast math."""
    nodes = walk(roots)
    fragile = walk(argument for each in nodes if each.op not in _STABLE for argument in each.args)
    return frozenset(nodes).difference(fragile)


def tuple_of(items: Iterable[str]) -> str:
    # Triton cannot pass an empty tuple.
    return f"({', '.join(items) or 'tl.zeros((1, 1), tl.int32)'},)"


class TritonPrinter:
    """Prints the source of one device function, a line at a time. Every value in it has two axes.

    Its argument ``params`` holds a pointer for each per-feature parameter, and then the scalar parameters.
    """

    def __init__(self, graph: Graph, arguments: str, fast_math: frozenset[Node] = frozenset()) -> None:
        self.graph, self.fast_math, self.dtype = graph, fast_math, f"tl.{graph.dtype}"
        self.known: dict[Node, str] = {}
        """This maps each node that has been printed to the expression that names its value."""
        self.load_feature_param = "tl.load({} + at, inside, 0)"
        self.divisors_in_range = False
        """If this is set, no divisor that matters is 0, infinite, or near overflow or underflow."""
        self._arguments, self._lines, self._depth = arguments, list[str](), 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    def returning(self, expression: str) -> Self:
        self.line(f"return {expression}")
        return self

    def bind(self, argument: str, leaves: Iterable[Node], skip: str = "0") -> None:
        """Declares that the tuple `argument` holds the values of `leaves`, after `skip` other items."""
        self.known |= {leaf: f"{argument}[{skip} + {i}]" for i, leaf in enumerate(leaves)}

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Prints a loop or a branch, whose variables are forgotten after it."""
        outer = dict(self.known)
        self.line(header)
        self._depth += 1
        yield
        self._depth, self.known = self._depth - 1, outer

    def values(self, roots: Sequence[Node], shape: str | None = None) -> list[str]:
        """Prints whatever `roots` still need, and returns their values, broadcast to `shape` if given."""
        for each in walk(roots, self.known):
            self.known[each] = self.let(self._expression(each, *(self.known[a] for a in each.args)))
        return [f"tl.broadcast_to({self.known[n]}, {shape})" if shape else self.known[n] for n in roots]

    def value(self, root: Node, shape: str | None = None) -> str:
        return self.values([root], shape)[0]

    def load_row(self, pointer: str) -> str:
        """Prints a load of the features `at`, which converts compact rows and leaves others as they are."""
        conversion = "" if self.graph.packed else f".to({self.dtype})"
        return self.let(f"tl.load({pointer} + at, inside, 0){conversion}")

    def load_rows(self, roots: Sequence[Node], rows: Mapping[Node, str], first: str) -> None:
        """Prints loads of ``WIDTH`` features, from `first` on, of those `rows` that `roots` need."""
        self.line(f"at = {first} + tl.arange(0, WIDTH)[None, :]")
        self.line("inside = at < d")
        for row in walk(roots, self.known):
            if row in rows:
                self.known[row] = self.load_row(rows[row])

    def reduce(self, roots: Sequence[Node], rows: Mapping[Node, str] = ROWS) -> None:
        """Prints a loop over the features for each pass that `roots` need. `rows` names the pointers.

        The function must have the arguments ``d`` and ``WIDTH``. Each block of features is summed as a
        tree, and the blocks in float64, so the error does not grow with the length of the rows.
        """
        zeros = f"tl.zeros({next(iter(rows.values()))}.shape, tl.float64)"
        for group in passes(roots, self.known):
            terms = [each.args[0] for each in group]
            self.values([each for each in walk(terms, self.known) if not each.wide])
            acc = {each: self.let(zeros + (' - float("inf")' if each.op == "max" else "")) for each in group}
            with self.block("for start in range(0, d, WIDTH):"):
                self.load_rows(terms, rows, "start")
                for each, name in acc.items():
                    self.line(f"{name} = {self._reduce_block(name, each.op, each.args[0])}")
            self.known |= {each: self.let(f"{name}.to({self.dtype})") for each, name in acc.items()}

    def _reduce_block(self, acc: str, op: str, term: Node) -> str:
        if self.graph.packed:
            words = " & ".join(self.known[row] for row in term.args or (term,))
            return f"{acc} + tl.sum(popcount({words}), 1)[:, None].to(tl.float64)"
        if op == "max":
            return f"running_max({acc}, {self.value(term)}, inside)"
        return f"{acc} + tl.sum(tl.where(inside, {self.value(term)}, 0), 1)[:, None].to(tl.float64)"

    def _expression(self, current: Node, *args: str) -> str:
        op, label, graph = current.op, current.label, self.graph
        if op == "constant":
            return self._constant(label)
        if op == "feature_param":
            return self.load_feature_param.format(f"params[{graph.feature_params.index(label)}]")
        if op == "scalar":
            position = len(graph.feature_params) + graph.scalars.index(label)
            return f"float_argument(params[{position}], {self.dtype})"
        if op == "real":
            return f"{args[0]}.to({self.dtype})"
        if graph.dtype != "float32":
            return _EXACT[op].format(*args)
        if op == "div" and self.divisors_in_range:
            return f"divide_in_range(*tl.broadcast({args[0]}, {args[1]}))"
        return (_FAST_FLOAT32 if current in self.fast_math else _EXACT_FLOAT32)[op].format(*args)

    def _constant(self, value: float | bool) -> str:
        if isinstance(value, bool):
            return f"tl.full((1, 1), {int(value)}, tl.int32) != 0"
        with np.errstate(over="ignore"):
            value = float(np.dtype(self.graph.dtype).type(value))
        negative_zero = value == 0 and math.copysign(1, value) < 0
        return f'tl.full((1, 1), float("{value!r}"), {self.dtype})' + (" * -1" if negative_zero else "")

    def jit(self, name: str) -> Any:
        """Makes the Triton function. Equal sources get equal names, so Triton's disk cache finds them."""
        body = "\n".join([f"({self._arguments}):", *self._lines, ""])
        name = f"{name}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
        source, file = f"def {name}{body}", f"<xpdist {name}>"
        # Triton reads a function's source from the line cache, as a traceback would.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        scope = vars(common) | {"ldg_vector": loads.ldg_vector, "__name__": __name__}
        exec(compile(source, file, "exec"), scope)
        return triton.jit(scope[name])


class DeviceFunctions:
    """A measure's device functions and constants, which a kernel takes as one argument, like a functor."""

    def __init__(self, graph: Graph, **members: Any) -> None:
        self.dtype, self.packed = getattr(tl, graph.dtype), graph.packed
        described: list[Any] = [graph.dtype, graph.packed]
        helpers = ""
        for name, member in members.items():
            printed = isinstance(member, TritonPrinter)
            made = member.jit(name) if printed else tl.constexpr(member)
            setattr(self, name, made)
            described.append(made.fn.__name__ if printed else (name, member))
            helpers += getattr(made, "cache_key", "")
        self._digest = hashlib.sha256(repr(described).encode()).hexdigest()[:24]
        # Triton caches compiled kernels under this key, so it must change with any helper that they call.
        self.cache_key = self._digest + helpers

    def __repr__(self) -> str:
        return f"functions_{self._digest}"
