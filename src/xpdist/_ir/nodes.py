"""The expression graph: immutable nodes, shared whenever they are equal.

Operation                   Meaning
row                         the features of the row ``label``, which is "a" or "b"
feature_param, scalar       the parameter named ``label``, with one value a feature or a single value
constant, threshold         the float or bool ``label``; the argument of a formula's `surrogate_bound`
row_vector, row_scalar      the result ``label = (side, position)`` of a tiling's prologue, see `Side`
accumulator                 the result of a tiling's feature reduction number ``label``
add sub mul div neg abs     IEEE arithmetic; see also `FUNCTIONS`
sqrt, pow                   NaN for a negative base; their derivative at a base of 0 is 0
remainder, signbit          exact, of arguments that are not negative; a boolean that tells -0 from 0
maximum, minimum            NaN if either argument is
lt le eq ne, and or xor not booleans; of the comparisons, only ``ne`` is true of NaN
where, real, frozen         selection; a boolean as 0 or 1; its argument, with no derivative
sum, max                    the feature reductions; ``max`` is NaN if any feature is
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from xpdist._base.forking import held_across_forks

FUNCTIONS = ("exp", "log", "log1p", "sin", "cos", "asin", "tanh", "floor")
FEATURE_REDUCTIONS = ("sum", "max")
_BOOLEAN = ("lt", "le", "eq", "ne", "and", "or", "xor", "not", "signbit")

T = TypeVar("T")


class Node:
    """One operation. Build nodes with `node`, so that equal expressions are the same object."""

    __slots__ = ("__weakref__", "args", "boolean", "depth", "label", "op", "sides", "wide")

    def __init__(self, op: str, args: tuple[Node, ...], label: Any) -> None:
        self.op, self.args, self.label = op, args, label
        self.boolean: bool = op in _BOOLEAN or isinstance(label, bool)
        inherits = op not in FEATURE_REDUCTIONS and any(a.wide for a in args)
        self.wide: bool = inherits or op in ("row", "feature_param", "row_vector")
        """Whether the value varies along the features."""
        own = label[0] if op in ("row", "row_vector", "row_scalar") else "ab" if op == "accumulator" else ""
        self.sides: frozenset[str] = frozenset(own).union(*(a.sides for a in args))
        """Which of the rows "a" and "b" the value depends on."""
        self.depth: int = max((a.depth for a in args), default=0) + (op in FEATURE_REDUCTIONS)
        """How many passes over the features, one after another, the value needs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(node, label=self.label), (self.op, *self.args)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args)) if self.args else self.label})"


_NODES: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_INTERNING = held_across_forks(threading.Lock())


def node(op: str, *args: Node, label: Any = None) -> Node:
    # The label's text tells apart what == does not: 0.0 and -0.0, 1.0 and True. It also makes NaN equal.
    key = (op, args, repr(label))
    with _INTERNING:
        found = _NODES.get(key)
        if found is None:
            found = _NODES[key] = Node(op, args, label)
        return found


def constant(value: float | bool) -> Node:
    return node("constant", label=value if isinstance(value, bool) else float(value))


ROW_A, ROW_B, THRESHOLD = node("row", label="a"), node("row", label="b"), node("threshold")


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, each after its arguments, stopping at those that are `known`."""
    ordered: dict[Node, None] = {}
    _visit(roots, known, ordered)
    return list(ordered)


def _visit(nodes: Iterable[Node], known: Container[Node], ordered: dict[Node, None]) -> None:
    # A nested function would refer to itself, and keep the arrays in `known` until garbage is collected.
    for current in nodes:
        if current not in ordered and current not in known:
            _visit(current.args, known, ordered)
            ordered[current] = None


def translate(roots: Iterable[Node], known: Mapping[Node, T], rule: Callable[..., T]) -> list[T]:
    """The value of each root, where ``rule(node, *argument_values)`` gives any that is not `known`."""
    roots, values = list(roots), dict(known)
    for current in walk(roots, known):
        values[current] = rule(current, *(values[a] for a in current.args))
    return [values[root] for root in roots]


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return translate([root], replacements, lambda old, *args: node(old.op, *args, label=old.label))[0]


def passes(roots: Iterable[Node], known: Container[Node] = ()) -> list[list[Node]]:
    """The feature reductions under `roots`, in groups that one loop over the features can compute."""
    found = [n for n in walk(roots, known) if n.op in FEATURE_REDUCTIONS]
    return [[n for n in found if n.depth == depth] for depth in sorted({n.depth for n in found})]


def pair_reductions(*roots: Node) -> list[Node]:
    """The feature reductions under `roots` that read both rows."""
    return [n for n in walk(roots) if n.op in FEATURE_REDUCTIONS and len(n.sides) == 2]


def is_nonnegative(current: Node) -> bool:
    """Whether the value is certain to be NaN or at least zero."""
    if current.op == "constant":
        return bool(current.label >= 0)
    if current.op == "mul" and current.args[0] is current.args[1]:
        return True
    if current.op in ("add", "mul", "div", "minimum", "frozen", *FEATURE_REDUCTIONS):
        return all(map(is_nonnegative, current.args))
    if current.op == "maximum":
        return any(map(is_nonnegative, current.args))
    if current.op == "where":
        return all(map(is_nonnegative, current.args[1:]))
    return current.op in ("abs", "sqrt", "pow", "exp", "real")
