"""Evaluating a graph on the arrays of any Array API library."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from xpdist._base.arrays import Array, Device, Namespace, detached
from xpdist._ir.nodes import Node, walk

OPERATORS: dict[str, Callable[..., Array]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne", "xor")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "frozen": detached,
}


class Evaluator:
    """Evaluates graphs in one library, dtype and device, with features along the last axis."""

    def __init__(
        self, xp: Namespace, dtype: object, device: Device, parameters: Mapping[str, Array | float]
    ) -> None:
        self.xp, self.dtype, self.device, self.parameters = xp, dtype, device, parameters
        self._numbers: dict[Node, Array] = {}

    def __call__(self, roots: Sequence[Node], known: Mapping[Node, Array]) -> list[Array]:
        """The value of each root, given at least the rows among the `known` nodes."""
        order, values = walk(roots, known), dict(known)
        uses = Counter([*roots, *(argument for current in order for argument in current.args)])
        for current in order:
            values[current] = self._apply(current, *(values[argument] for argument in current.args))
            # Intermediates are as large as a tile times its features, so each is freed at once.
            uses.subtract(current.args)
            for argument in current.args:
                if not uses[argument]:
                    values.pop(argument, None)
        return [values[root] for root in roots]

    def _apply(self, current: Node, *args: Array) -> Array:
        xp, op = self.xp, current.op
        if op in OPERATORS:
            return OPERATORS[op](*args)
        if op == "feature_param":
            return self.parameters[current.label]
        if op in ("constant", "scalar"):
            return self._number(current)
        if op == "real":
            return xp.astype(args[0], self.dtype)
        if op in ("sum", "max"):
            # The sum of no features is 0, and so by our convention is their maximum.
            reduce = xp.max if op == "max" and args[0].shape[-1] else xp.sum
            return reduce(args[0], axis=-1, keepdims=True)
        return getattr(xp, op)(*args)

    def _number(self, current: Node) -> Array:
        if current not in self._numbers:
            value = current.label if current.op == "constant" else self.parameters[current.label]
            dtype = self.xp.bool if current.boolean else self.dtype
            self._numbers[current] = self.xp.full((), value, dtype=dtype, device=self.device)
        return self._numbers[current]
