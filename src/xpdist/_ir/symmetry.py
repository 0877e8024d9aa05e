"""Proving that a graph gives the same value when its two rows change places."""

from __future__ import annotations

import math

from xpdist._ir.nodes import ROW_A, ROW_B, Node, node, substitute, translate

_COMMUTATIVE = ("maximum", "minimum", "eq", "ne", "and", "or", "xor")
_EVEN, _ODD = ("abs", "cos"), ("sin", "asin", "tanh", "sum", "frozen")


def is_symmetric(value: Node) -> bool:
    """True only if that is certain, apart from rounding."""
    swapped = substitute(value, {ROW_A: ROW_B, ROW_B: ROW_A})
    first, second = translate([value, swapped], {}, _canonical)
    return first is second


def _signed(sign: int, value: Node) -> Node:
    return value if sign > 0 else node("neg", value)


def _sign_and_size(value: Node) -> tuple[int, Node]:
    return (-1, value.args[0]) if value.op == "neg" else (1, value)


def _spread(op: str, value: Node) -> tuple[Node, ...]:
    return value.args if value.op == op else (value,)


def _canonical(current: Node, *args: Node) -> Node:
    """One form for expressions that differ only in the order of their operands and the place of a sign."""
    op, parts = current.op, [_sign_and_size(argument) for argument in args]
    sign, sizes = math.prod(sign for sign, _ in parts), [size for _, size in parts]
    if op in ("add", "sub"):
        directions = (1, 1 if op == "add" else -1)
        terms = [
            (direction * outer * inner, size)
            for direction, (outer, side) in zip(directions, parts, strict=True)
            for inner, size in map(_sign_and_size, _spread("add", side))
        ]
        terms.sort(key=lambda term: (id(term[1]), term[0]))
        lead = terms[0][0]
        return _signed(lead, node("add", *(_signed(lead * own, size) for own, size in terms)))
    if op == "mul":
        return _signed(sign, node(op, *sorted((f for size in sizes for f in _spread(op, size)), key=id)))
    if op == "neg":
        return _signed(-sign, sizes[0])
    if op == "div" or op in _ODD:
        return _signed(sign, node(op, *sizes))
    if op in _EVEN:
        return node(op, *sizes)
    return node(op, *(sorted(args, key=id) if op in _COMMUTATIVE else args), label=current.label)
