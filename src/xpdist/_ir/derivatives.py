"""Derivatives of graphs, of any order and in either mode, as further graphs.

A *change* is a tangent or a cotangent. The operations ``scaled`` and ``divided`` multiply or divide a change
by a number, and give 0 if the change is 0 even where that number is NaN. That keeps a branch that `where` did
not take out of the result. `lowered` rewrites them in the operations that engines know.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from xpdist._ir.nodes import FEATURE_REDUCTIONS, Node, constant, node, translate, walk

ZERO, ONE = constant(0.0), constant(1.0)
add, sub, mul, where = (partial(node, op) for op in ("add", "sub", "mul", "where"))
_divided, _FLAT = partial(node, "divided"), ("frozen", "floor", "real")


def negated(value: Node) -> Node:
    if value.op == "constant":
        return constant(0.0 - value.label)
    if value.op == "where":
        return where(value.args[0], *map(negated, value.args[1:]))
    return value.args[0] if value.op == "neg" else node("neg", value)


def scaled(change: Node, factor: Node) -> Node:
    if ONE in (change, factor):
        return factor if change is ONE else change
    return node("mul" if "constant" in (change.op, factor.op) else "scaled", change, factor)


def _is_zero(value: Node) -> Node:
    return node("eq", value, ZERO)


def _through_abs(current: Node, position: int, change: Node) -> Node:
    # Comparing the two sides of a difference saves taking it.
    high, low = current.args[0].args if current.args[0].op == "sub" else (current.args[0], ZERO)
    return where(node("lt", low, high), change, where(node("lt", high, low), negated(change), ZERO))


def _through_product(current: Node, position: int, change: Node) -> Node:
    left, right = current.args
    if left is right:
        return ZERO if position else scaled(scaled(change, constant(2.0)), left)
    return scaled(change, left if position else right)


def _through_power(current: Node, position: int, change: Node) -> Node:
    base, exponent = current.args
    if position:
        slope = mul(current, node("log", base))
    else:
        change, slope = scaled(change, exponent), node("pow", base, sub(exponent, ONE))
    return where(_is_zero(base), ZERO, scaled(change, slope))


def _through_extreme(current: Node, position: int, change: Node) -> Node:
    tied, chosen = node("eq", *current.args), node("eq", current.args[position], current)
    return where(tied, scaled(change, constant(0.5)), where(chosen, change, ZERO))


def _whole_quotient(remainder: Node) -> Node:
    top, bottom = remainder.args
    return node("floor", add(node("div", sub(top, remainder), bottom), constant(0.5)))


def _through_max(current: Node, position: int, change: Node) -> Node:
    tied = node("eq", current.args[0], current)
    return where(tied, _divided(change, node("sum", node("real", tied))), ZERO)


# A rule takes a node v, the position i of one of its arguments, and a change c. It gives c times the
# derivative of v by that argument, feature by feature.
_RULES: dict[str, Callable[[Node, int, Node], Node]] = {
    **dict.fromkeys(("add", "sum"), lambda v, i, c: c),
    "sub": lambda v, i, c: negated(c) if i else c,
    "neg": lambda v, i, c: negated(c),
    "abs": _through_abs,
    "div": lambda v, i, c: _divided(negated(scaled(c, v)) if i else c, v.args[1]),
    "where": lambda v, i, c: where(v.args[0], *((c, ZERO) if i == 1 else (ZERO, c))),
    "sqrt": lambda v, i, c: where(_is_zero(v), ZERO, _divided(scaled(c, constant(0.5)), v)),
    "exp": lambda v, i, c: scaled(c, v),
    "log": lambda v, i, c: _divided(c, v.args[0]),
    "log1p": lambda v, i, c: _divided(c, add(ONE, v.args[0])),
    "sin": lambda v, i, c: scaled(c, node("cos", v.args[0])),
    "cos": lambda v, i, c: scaled(negated(c), node("sin", v.args[0])),
    "asin": lambda v, i, c: _divided(c, node("sqrt", mul(sub(ONE, v.args[0]), add(ONE, v.args[0])))),
    "tanh": lambda v, i, c: scaled(c, sub(ONE, mul(v, v))),
    **dict.fromkeys(("mul", "scaled"), _through_product),
    **dict.fromkeys(("maximum", "minimum"), _through_extreme),
    "pow": _through_power,
    "remainder": lambda v, i, c: scaled(negated(c), _whole_quotient(v)) if i else c,
    "max": _through_max,
}
_RULES["divided"] = _RULES["div"]


def _plus(first: Node, second: Node) -> Node:
    return second if first is ZERO else first if second is ZERO else add(first, second)


def _summed(term: Node, like: Node) -> Node:
    """The sum of `term` over the features of `like`, even if the term is the same for each of them."""
    return node("sum", term if term.wide else where(node("ne", like, like), term, term))


def _varying(roots: Iterable[Node], leaves: Iterable[Node]) -> dict[Node, None]:
    """The nodes that have a derivative by any of the `leaves`, each after its arguments."""
    found = dict.fromkeys(leaves)
    for current in walk(roots):
        if not current.boolean and current.op not in _FLAT and any(a in found for a in current.args):
            found[current] = None
    return found


def gradients(outputs: Iterable[tuple[Node, Node]], leaves: Sequence[Node]) -> tuple[Node, ...]:
    """Reverse mode: the gradient by each leaf, given the `outputs` as pairs of a root and its cotangent."""
    outputs = list(outputs)
    varying = _varying((root for root, _ in outputs), leaves)
    found = dict.fromkeys(varying, ZERO)

    def receive(target: Node, change: Node, source: Node) -> None:
        if target in found and change is not ZERO:
            spread = source.wide and not target.wide
            found[target] = _plus(found[target], _summed(change, source) if spread else change)

    for root, cotangent in outputs:
        receive(root, cotangent, cotangent)
    for current in reversed(varying):
        for position, argument in enumerate(current.args):
            if argument in varying and found[current] is not ZERO:
                receive(argument, _RULES[current.op](current, position, found[current]), current)
    return tuple(found[leaf] for leaf in leaves)


def tangents(roots: Sequence[Node], changes: Mapping[Node, Node]) -> tuple[Node, ...]:
    """Forward mode: how each root changes when some leaves change by their `changes`."""
    found = dict(changes)
    for current in _varying(roots, changes):
        if current not in changes:
            change = ZERO
            for position, argument in enumerate(current.args):
                if found.get(argument, ZERO) is not ZERO:
                    change = _plus(change, _RULES[current.op](current, position, found[argument]))
            reduced = current.op in FEATURE_REDUCTIONS and change is not ZERO
            found[current] = _summed(change, current.args[0]) if reduced else change
    return tuple(found.get(root, ZERO) for root in roots)


def is_masked(change: Node, number: Node) -> Node | None:
    """Whether a selection has made `change` 0. Other zeros meet NaN only in a pair that is itself NaN."""
    return _is_zero(change) if any(each.op == "where" for each in walk([change])) else None


def either_is_zero(change: Node, number: Node) -> Node:
    """The condition for higher derivatives, in which both factors may be changes."""
    return node("or", _is_zero(change), _is_zero(number))


def lowered(
    roots: Iterable[Node],
    vanishes: Callable[[Node, Node], Node | None] = lambda change, number: _is_zero(change),
) -> tuple[Node, ...]:
    """The roots in operations that engines know. A product is 0 where ``vanishes(change, number)``."""

    def rule(current: Node, *args: Node) -> Node:
        if current.op not in ("scaled", "divided"):
            return node(current.op, *args, label=current.label)
        plain = node("mul" if current.op == "scaled" else "div", *args)
        condition = vanishes(args[0], args[1] if current.op == "scaled" else ONE)
        return plain if condition is None else where(condition, ZERO, plain)

    return tuple(translate(roots, {}, rule))
