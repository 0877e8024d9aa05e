"""Running an Array API function on symbols, to obtain its graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from xpdist._base.arrays import Array, Precision, detached, is_array
from xpdist._ir.nodes import FUNCTIONS, Node, constant, is_nonnegative, node

LARGEST_EXPANDED_POWER = 32

CAPTURE: ContextVar[Callable[[Array], Node] | None] = ContextVar("xpdist capture", default=None)
"""Gives the node for an array that a traced function takes from outside its arguments."""


class TraceError(TypeError):
    """A function does something that has no place in a graph."""


def frozen(x: Array) -> Array:
    """`x` with no derivative: the one thing that formulas need and the Array API lacks."""
    return Symbol(node("frozen", x.node), x.dtype) if isinstance(x, Symbol) else detached(x)


def as_node(value: object) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, bool | np.bool_):
        return constant(bool(value))
    if isinstance(value, numbers.Real):
        return constant(float(value))
    if is_array(value) and (capture := CAPTURE.get()) is not None:
        return capture(value)
    raise TraceError(f"it uses a {type(value).__name__} that is neither an argument nor a plain number")


def as_real(value: object) -> Node:
    found = as_node(value)
    if found.op == "constant":
        return constant(float(found.label))
    return node("real", found) if found.boolean else found


def _as_boolean(value: object) -> Node:
    found = as_node(value)
    return found if found.boolean else node("ne", found, constant(0.0))


def _product(left: Node, right: Node) -> Node:
    # Squaring makes abs redundant, and abs has no second derivative at 0.
    if left is right and left.op == "abs":
        left = right = left.args[0]
    return node("mul", left, right)


def _power(base: Node, exponent: Node) -> Node:
    """Whole and half powers become multiplications and at most one square root."""
    p = exponent.label
    if (exponent.wide or exponent.sides) and not is_nonnegative(base):
        return _signed_power(base, exponent)
    if exponent.op != "constant" or not math.isfinite(p):
        return node("pow", base, exponent)
    if p < 0:
        return node("div", constant(1.0), _power(base, constant(-p)))
    if p in (0, 0.5, 1):
        return constant(1.0) if p == 0 else base if p == 1 else node("sqrt", base)
    if p % 1 == 0.5 and p <= LARGEST_EXPANDED_POWER:
        return node("mul", _power(base, constant(p - 0.5)), node("sqrt", base))
    if p % 1:
        return node("pow", base, exponent)
    half = _power(base, constant(p // 2))
    return node("mul", _product(half, half), base) if p % 2 else _product(half, half)


def _signed_power(base: Node, exponent: Node) -> Node:
    """A "pow" takes no negative base, but an exponent that comes from data may be whole."""
    negative, half = node("lt", base, constant(0.0)), node("mul", exponent, constant(0.5))
    whole, even = (node("eq", node("floor", value), value) for value in (exponent, half))
    sign = node("where", even, constant(1.0), node("where", whole, constant(-1.0), constant(math.nan)))
    size = node("pow", node("where", negative, node("neg", base), base), exponent)
    return node("mul", node("where", negative, sign, constant(1.0)), size)


def _operator(build: Callable[..., Node], *, swap: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: object) -> Symbol:
        return Symbol(build(*others, self) if swap else build(self, *others), self.dtype)

    return method


def _on_reals(op: str) -> Callable[..., Node]:
    return lambda *args: node(op, *map(as_real, args))


def _on_booleans(op: str) -> Callable[..., Node]:
    return lambda *args: node(op, *map(_as_boolean, args))


def _where(condition: object, yes: object, no: object) -> Node:
    chosen = node("where", _as_boolean(condition), as_real(yes), as_real(no))
    return node("ne", chosen, constant(0.0)) if as_node(yes).boolean and as_node(no).boolean else chosen


_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: _on_reals(name) for name in (*FUNCTIONS, "add", "abs", "sqrt", "maximum", "minimum")},
    **{f"logical_{op}": _on_booleans(op) for op in ("and", "or", "xor", "not")},
    "subtract": _on_reals("sub"),
    "multiply": lambda a, b: _product(as_real(a), as_real(b)),
    "divide": _on_reals("div"),
    "negative": _on_reals("neg"),
    "positive": as_real,
    "pow": lambda a, b: _power(as_real(a), as_real(b)),
    "less": _on_reals("lt"),
    "less_equal": _on_reals("le"),
    "greater": lambda a, b: node("lt", as_real(b), as_real(a)),
    "greater_equal": lambda a, b: node("le", as_real(b), as_real(a)),
    "equal": _on_reals("eq"),
    "not_equal": _on_reals("ne"),
    "where": _where,
}


class Symbol:
    """Stands for an array while a function is traced."""

    __array_ufunc__ = None

    def __init__(self, value: Node, dtype: Precision) -> None:
        self.node, self.dtype = value, dtype

    __add__, __radd__ = _operator(_ELEMENTWISE["add"]), _operator(_ELEMENTWISE["add"], swap=True)
    __sub__, __rsub__ = _operator(_ELEMENTWISE["subtract"]), _operator(_ELEMENTWISE["subtract"], swap=True)
    __mul__, __rmul__ = _operator(_ELEMENTWISE["multiply"]), _operator(_ELEMENTWISE["multiply"], swap=True)
    __truediv__ = _operator(_ELEMENTWISE["divide"])
    __rtruediv__ = _operator(_ELEMENTWISE["divide"], swap=True)
    __pow__, __rpow__ = _operator(_ELEMENTWISE["pow"]), _operator(_ELEMENTWISE["pow"], swap=True)
    __and__ = __rand__ = _operator(_ELEMENTWISE["logical_and"])
    __or__ = __ror__ = _operator(_ELEMENTWISE["logical_or"])
    __xor__ = __rxor__ = _operator(_ELEMENTWISE["logical_xor"])
    __invert__ = _operator(_ELEMENTWISE["logical_not"])
    __neg__, __pos__ = _operator(_ELEMENTWISE["negative"]), _operator(_ELEMENTWISE["positive"])
    __abs__ = _operator(_ELEMENTWISE["abs"])
    __lt__, __le__ = _operator(_ELEMENTWISE["less"]), _operator(_ELEMENTWISE["less_equal"])
    __gt__, __ge__ = _operator(_ELEMENTWISE["greater"]), _operator(_ELEMENTWISE["greater_equal"])
    __eq__ = _operator(_ELEMENTWISE["equal"])  # type: ignore[assignment]
    __ne__ = _operator(_ELEMENTWISE["not_equal"])  # type: ignore[assignment]

    def __bool__(self) -> NoReturn:
        raise TraceError("it branches on its data with `if`, `and` or `or`; xp.where can be traced")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError("it calls NumPy directly; the functions of `xp` can be traced")


class Tracer:
    """The `xp` of a traced function: the elementwise part of the Array API, and folds over the features."""

    inf, nan, pi, e = math.inf, math.nan, math.pi, math.e
    bool = "bool"

    def __init__(self, dtype: Precision) -> None:
        self.dtype = dtype

    def symbol(self, value: Node) -> Symbol:
        return Symbol(value, self.dtype)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _ELEMENTWISE:
            raise TraceError(f"it uses xp.{name}, which cannot be traced")
        return lambda *args: self.symbol(_ELEMENTWISE[name](*args))

    def finfo(self, dtype: object) -> Any:
        return np.finfo(self.dtype)

    def astype(self, x: Symbol, dtype: object) -> Symbol:
        return self.symbol(_as_boolean(x) if dtype == "bool" else as_real(x))

    def asarray(self, x: object, **_: object) -> Symbol:
        return self.symbol(as_node(x))

    def full_like(self, x: Symbol, fill_value: float) -> Symbol:
        return self.symbol(constant(float(fill_value)))

    def zeros_like(self, x: Symbol) -> Symbol:
        return self.full_like(x, 0)

    def ones_like(self, x: Symbol) -> Symbol:
        return self.full_like(x, 1)

    def square(self, x: Symbol) -> Symbol:
        return x * x

    def reciprocal(self, x: Symbol) -> Symbol:
        return 1 / x

    def sign(self, x: Symbol) -> Symbol:
        return self.where(x > 0, 1, self.where(x < 0, -1, frozen(x)))

    def ceil(self, x: Symbol) -> Symbol:
        return -self.floor(-x)

    def log2(self, x: Symbol) -> Symbol:
        return self.log(x) * (1 / math.log(2))

    def log10(self, x: Symbol) -> Symbol:
        return self.log(x) * (1 / math.log(10))

    def isnan(self, x: Symbol) -> Symbol:
        return x != x

    def isinf(self, x: Symbol) -> Symbol:
        return abs(x) == math.inf

    def isfinite(self, x: Symbol) -> Symbol:
        return abs(x) < math.inf

    def clip(self, x: Symbol, min: object = None, max: object = None) -> Symbol:
        x = x if min is None else self.where(x < min, min, x)
        return x if max is None else self.where(x > max, max, x)

    def sum(self, x: Symbol, *, axis: object = None, keepdims: object = False) -> Symbol:
        return self._fold("sum", x, axis, keepdims)

    def max(self, x: Symbol, *, axis: object = None, keepdims: object = False) -> Symbol:
        return self._fold("max", x, axis, keepdims)

    def min(self, x: Symbol, *, axis: object = None, keepdims: object = False) -> Symbol:
        return -self._fold("max", -x, axis, keepdims)

    def _fold(self, op: str, x: Symbol, axis: object, keepdims: object) -> Symbol:
        if axis != -1 or not keepdims or not as_node(x).wide:
            raise TraceError(f"xp.{op} can be traced only over the features, with axis=-1, keepdims=True")
        return self.symbol(node(op, as_real(x)))
