"""Algebra on graphs: products and powers in the operations that engines have, and proofs of symmetry."""

from __future__ import annotations

import math

from xpdist._ir.nodes import ROW_A, ROW_B, Node, constant, is_nonnegative, node, substitute, translate, walk

LARGEST_EXPANDED_POWER = 32


def product(left: Node, right: Node) -> Node:
    # Squaring makes abs redundant, and abs has no second derivative at 0.
    if left is right and left.op == "abs":
        left = right = left.args[0]
    return node("mul", left, right)


def power(base: Node, exponent: Node) -> Node:
    """Whole and half powers become multiplications and at most one square root."""
    p = exponent.label
    if exponent.op != "constant" or not math.isfinite(p):
        # Only built-in formulas have a scalar parameter for an exponent, and their bases are never negative.
        plain = is_nonnegative(base) or any(each.op == "scalar" for each in walk([exponent]))
        return node("pow", base, exponent) if plain else _signed_power(base, exponent)
    if p < 0:
        return node("div", constant(1.0), power(base, constant(-p)))
    if p in (0, 0.5, 1):
        return constant(1.0) if p == 0 else base if p == 1 else node("sqrt", base)
    if p % 1 == 0.5 and p <= LARGEST_EXPANDED_POWER:
        return node("mul", power(base, constant(p - 0.5)), node("sqrt", base))
    if p % 1:
        return node("pow", base, exponent)
    half = power(base, constant(p // 2))
    return node("mul", product(half, half), base) if p % 2 else product(half, half)


def _signed_power(base: Node, exponent: Node) -> Node:
    """A "pow" takes no negative base, but an exponent that is not yet known may be whole."""
    negative, half = node("lt", base, constant(0.0)), node("mul", exponent, constant(0.5))
    whole, even = (node("eq", node("floor", value), value) for value in (exponent, half))
    sign = node("where", even, constant(1.0), node("where", whole, constant(-1.0), constant(math.nan)))
    size = node("pow", node("where", negative, node("neg", base), base), exponent)
    return node("mul", node("where", negative, sign, constant(1.0)), size)


_COMMUTATIVE = ("maximum", "minimum", "eq", "ne", "and", "or", "xor")
_EVEN, _ODD = ("abs", "cos"), ("sin", "asin", "tanh", "sum", "frozen")


def is_symmetric(value: Node) -> bool:
    """True only if swapping the two rows is certain to give the same value, apart from rounding."""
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
