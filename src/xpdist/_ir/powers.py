"""Products and powers, in the operations that engines have."""

from __future__ import annotations

import math

from xpdist._ir.nodes import Node, constant, is_nonnegative, node, walk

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
