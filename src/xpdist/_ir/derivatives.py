"""Derivatives of graphs, of any order and in either mode, as further graphs.

They use two operations of their own, ``scaled`` and ``divided``: a change times or over a number, which
is 0 if the change is, even where that number is NaN. That keeps a branch that `where` did not take out of
the result. `lowered` spells them out for the engines.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from xpdist._ir.nodes import FEATURE_REDUCTIONS, Node, constant, node, translate, walk

ZERO, ONE = constant(0.0), constant(1.0)

add, sub, mul, where = (partial(node, op) for op in ("add", "sub", "mul", "where"))

_FLAT = ("frozen", "floor", "real")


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


def _divided(change: Node, divisor: Node) -> Node:
    return node("divided", change, divisor)


def _is_zero(value: Node) -> Node:
    return node("eq", value, ZERO)


def _times_sign(change: Node, value: Node) -> Node:
    # Comparing the two sides of a difference saves taking it.
    high, low = value.args if value.op == "sub" else (value, ZERO)
    return where(node("lt", low, high), change, where(node("lt", high, low), negated(change), ZERO))


def _through_product(current: Node, position: int, change: Node) -> Node:
    left, right = current.args
    if left is right:
        return ZERO if position else scaled(scaled(change, constant(2.0)), left)
    return scaled(change, left if position else right)


def _through_quotient(current: Node, position: int, change: Node) -> Node:
    return _divided(negated(scaled(change, current)) if position else change, current.args[1])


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


def _through_max(current: Node, position: int, change: Node) -> Node:
    tied = node("eq", current.args[0], current)
    return where(tied, _divided(change, node("sum", node("real", tied))), ZERO)


_RULES: dict[str, Callable[[Node, int, Node], Node]] = {
    "add": lambda value, position, change: change,
    "sum": lambda value, position, change: change,
    "sub": lambda value, position, change: negated(change) if position else change,
    "neg": lambda value, position, change: negated(change),
    "abs": lambda value, position, change: _times_sign(change, value.args[0]),
    "where": lambda value, position, change: where(
        value.args[0], *((change, ZERO) if position == 1 else (ZERO, change))
    ),
    "sqrt": lambda value, position, change: where(
        _is_zero(value), ZERO, _divided(scaled(change, constant(0.5)), value)
    ),
    "exp": lambda value, position, change: scaled(change, value),
    "log": lambda value, position, change: _divided(change, value.args[0]),
    "log1p": lambda value, position, change: _divided(change, add(ONE, value.args[0])),
    "sin": lambda value, position, change: scaled(change, node("cos", value.args[0])),
    "cos": lambda value, position, change: scaled(negated(change), node("sin", value.args[0])),
    "asin": lambda value, position, change: _divided(
        change, node("sqrt", mul(sub(ONE, value.args[0]), add(ONE, value.args[0])))
    ),
    "tanh": lambda value, position, change: scaled(change, sub(ONE, mul(value, value))),
    **dict.fromkeys(("mul", "scaled"), _through_product),
    **dict.fromkeys(("div", "divided"), _through_quotient),
    **dict.fromkeys(("maximum", "minimum"), _through_extreme),
    "pow": _through_power,
    "max": _through_max,
}
"""The derivative of a node by its argument at `position`, times `change`, feature by feature."""


def _plus(first: Node, second: Node) -> Node:
    return second if first is ZERO else first if second is ZERO else add(first, second)


def _summed(term: Node, like: Node) -> Node:
    """The sum over the features of `like`, also of a term that is the same for each."""
    return node("sum", term if term.wide else where(node("ne", like, like), term, term))


def _varying(roots: Iterable[Node], leaves: Iterable[Node]) -> dict[Node, None]:
    """The nodes that have a derivative by any of the `leaves`, each after its arguments."""
    found = dict.fromkeys(leaves)
    for current in walk(roots):
        if not current.boolean and current.op not in _FLAT and any(a in found for a in current.args):
            found[current] = None
    return found


def gradients(seeds: Iterable[tuple[Node, Node]], leaves: Sequence[Node]) -> tuple[Node, ...]:
    """Reverse mode: the gradient by each leaf of the sum of (root times its seed) over the `seeds`."""
    seeds = list(seeds)
    varying = _varying((root for root, _ in seeds), leaves)
    found = dict.fromkeys(varying, ZERO)

    def receive(target: Node, change: Node, source: Node) -> None:
        if target in found and change is not ZERO:
            spread = source.wide and not target.wide
            found[target] = _plus(found[target], _summed(change, source) if spread else change)

    for root, seed in seeds:
        receive(root, seed, seed)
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
            folded = current.op in FEATURE_REDUCTIONS and change is not ZERO
            found[current] = _summed(change, current.args[0]) if folded else change
    return tuple(found.get(root, ZERO) for root in roots)


def is_masked(change: Node, number: Node) -> Node | None:
    """Where a selection has made `change` 0. Other zeros meet NaN only in a pair that is itself NaN."""
    return _is_zero(change) if any(each.op == "where" for each in walk([change])) else None


def either_is_zero(change: Node, number: Node) -> Node:
    """For higher derivatives, in which both factors may be changes."""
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
