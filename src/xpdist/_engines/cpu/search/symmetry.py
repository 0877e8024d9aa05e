"""Whether a graph gives the very same bits when its two rows change places."""

from __future__ import annotations

from functools import lru_cache

from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, Node, node, translate

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "eq", "ne", "and", "or", "xor")
_EVEN, _ODD = ("abs", "cos"), ("sin", "asin", "tanh", "frozen")


def _standard(current: Node, *arguments: tuple[Node, bool]) -> tuple[Node, bool]:
    """One node for all expressions that round alike up to their sign, and whether this one is negated."""
    op, bare, signs = current.op, [a for a, _ in arguments], [negated for _, negated in arguments]
    if op in ("mul", "div", *_ODD):
        negated = sum(signs) % 2 == 1
    else:
        negated = False
        if op not in _EVEN:
            bare = [node("neg", a) if sign else a for a, sign in arguments]
    if op in _COMMUTATIVE or op == "sub":
        ordered = sorted(bare, key=id)
        negated, bare = negated ^ (op == "sub" and ordered != bare), ordered
    return node(op, *bare, label=current.label), negated


@lru_cache(maxsize=256)
def rounds_symmetrically(graph: Graph) -> bool:
    roots = [root for root in (graph.definition, graph.fast_path, graph.recompute) if root is not None]
    swapped = {ROW_A: (ROW_B, False), ROW_B: (ROW_A, False)}
    # Each node is kept until the end, since one that was made again might sort differently.
    made: list[tuple[Node, bool]] = []

    def rule(current: Node, *arguments: tuple[Node, bool]) -> tuple[Node, bool]:
        made.append(_standard(current, *arguments))
        return made[-1]

    return translate(roots, {}, rule) == translate(roots, swapped, rule)
