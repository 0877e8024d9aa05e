"""Running an Array API function on symbols, to obtain its graph."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from xpdist._base.arrays import Array, Precision, detached, dtype_name, is_array
from xpdist._ir.algebra import power, product
from xpdist._ir.functions import COMPOSED
from xpdist._ir.nodes import FUNCTIONS, Node, constant, is_nonnegative, node

_BUILT_IN = {"int": "int64", "float": "float64", "longlong": "int64"}


def name_of(dtype: object) -> str:
    """NumPy's name for a dtype of any library, a Python type, or a text such as "f4"."""
    if isinstance(dtype, DType):
        return dtype.name
    name = dtype_name(np.dtype(dtype) if isinstance(dtype, str) else dtype)
    return _BUILT_IN.get(name, name)


class DType:
    """A dtype that equals its counterpart in every library, as one trace serves all. NumPy accepts it."""

    def __init__(self, name: str) -> None:
        self.name, self.dtype = name, np.dtype(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dtype"), name)

    def __eq__(self, other: object) -> bool:
        return name_of(other) == self.name

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.name


BOOL, INT64, FLOAT32, FLOAT64 = map(DType, ("bool", "int64", "float32", "float64"))


_DTYPES = {repr(dtype): dtype for dtype in (BOOL, INT64, FLOAT32, FLOAT64)}

CAPTURE: ContextVar[Callable[[Array], Node] | None] = ContextVar("xpdist capture", default=None)
"""Gives the node for an array that a traced function takes from outside its arguments."""


class TraceError(TypeError):
    """A function does something that has no place in a graph."""


class BitsOfFloatsError(TraceError):
    """A function takes floats for bits, which has a meaning only if the rows were integers."""


class AmbiguousError(TypeError):
    """A function has two plausible meanings, so it must not be run on real arrays either."""


def frozen(x: Array) -> Array:
    """`x` with no derivative, which formulas need and the Array API lacks."""
    return Symbol(x.xp, node("frozen", as_real(x)), x.dtype) if isinstance(x, Symbol) else detached(x)


def _kind(value: object) -> str:
    """NumPy's letter for the kind of a symbol, array or number: "b", "i" or "f"."""
    name = name_of(getattr(value, "dtype", type(value)))
    if "complex" in name:
        raise TraceError("it uses complex numbers")
    return "b" if name == "bool" else "i" if "int" in name else "f"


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


def _on_reals(op: str) -> Callable[..., Node]:
    return lambda *args: node(op, *map(as_real, args))


def _on_booleans(op: str) -> Callable[..., Node]:
    return lambda *args: node(op, *map(_as_boolean, args))


_UNARY: dict[str, Callable[..., Node]] = {
    **{name: _on_reals(name) for name in (*FUNCTIONS, "abs", "sqrt", "signbit")},
    "logical_not": _on_booleans("not"),
    "negative": _on_reals("neg"),
    "positive": as_real,
}
_BINARY: dict[str, Callable[..., Node]] = {
    **{name: _on_reals(name) for name in ("add", "maximum", "minimum")},
    **{f"logical_{op}": _on_booleans(op) for op in ("and", "or", "xor")},
    "subtract": _on_reals("sub"),
    "multiply": lambda a, b: product(as_real(a), as_real(b)),
    "divide": _on_reals("div"),
    "pow": lambda a, b: power(as_real(a), as_real(b)),
    "less": _on_reals("lt"),
    "less_equal": _on_reals("le"),
    "greater": lambda a, b: node("lt", as_real(b), as_real(a)),
    "greater_equal": lambda a, b: node("le", as_real(b), as_real(a)),
    "equal": _on_reals("eq"),
    "not_equal": _on_reals("ne"),
}
# These are written in terms of the others, and so take symbols and not nodes.
_COMPOSITE: dict[str, Callable[[Tracer, Any], Symbol]] = {
    "square": lambda xp, x: x**2,
    "sign": lambda xp, x: xp.where(x > 0, 1, xp.where(x < 0, -1, abs(frozen(x)))),
    "ceil": lambda xp, x: -xp.floor(-x) if _kind(x) == "f" else xp.floor(x),
    "trunc": lambda xp, x: xp.where(x < 0, xp.ceil(x), xp.floor(x)),
    "log2": lambda xp, x: xp.log(x) * (1 / math.log(2)),
    "log10": lambda xp, x: xp.log(x) * (1 / math.log(10)),
    **dict.fromkeys(("real", "conj"), lambda xp, x: xp.asarray(x, copy=True)),
    "isnan": lambda xp, x: x != x,
    "isinf": lambda xp, x: abs(x) == math.inf,
    "isfinite": lambda xp, x: abs(x) < math.inf,
}
# Both groups give integers from integers. From booleans, the first gives booleans and the second integers.
_KEEP_DTYPE = ("abs", "floor", "maximum", "minimum", "multiply")
_KEEP_INTEGERS = ("add", "subtract", "negative", "positive", "pow")


def _operator(name: str, *, swap: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: object) -> Symbol:
        return self.xp.apply(name, *((*others, self) if swap else (self, *others)))

    return method


def _with_variants(name: str) -> tuple[Callable[..., Symbol], ...]:
    """A binary operator, its reflection, and its in-place form, which every alias of the array sees."""

    def in_place(self: Symbol, other: object) -> Symbol:
        vars(self).update(vars(self.xp.apply(name, self, other)))
        return self

    return _operator(name), _operator(name, swap=True), in_place


class Symbol:
    """Stands for an array while a function is traced. Its node may hold any dtype as floats."""

    __array_ufunc__ = None

    def __init__(self, xp: Tracer, value: Node, dtype: DType) -> None:
        self.xp, self.node, self.dtype = xp, value, dtype

    __add__, __radd__, __iadd__ = _with_variants("add")
    __sub__, __rsub__, __isub__ = _with_variants("subtract")
    __mul__, __rmul__, __imul__ = _with_variants("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _with_variants("divide")
    __pow__, __rpow__, __ipow__ = _with_variants("pow")
    __mod__, __rmod__, __imod__ = _with_variants("remainder")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _with_variants("floor_divide")
    __and__, __rand__, __iand__ = _with_variants("bitwise_and")
    __or__, __ror__, __ior__ = _with_variants("bitwise_or")
    __xor__, __rxor__, __ixor__ = _with_variants("bitwise_xor")
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("negative", "positive", "abs", "bitwise_not"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(_operator, ("equal", "not_equal"))  # type: ignore[assignment]

    def __bool__(self) -> NoReturn:
        raise TraceError("it branches on its data with `if`, `and` or `or`; xp.where can be traced")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError("it calls NumPy directly; the functions of `xp` can be traced")


class Tracer:
    """The `xp` of a traced function: the elementwise part of the Array API, and reductions over the features.

    Its values are booleans, 64-bit integers, or floats of the working dtype. Whatever NumPy would compute
    differently raises `TraceError`, so that the function is run on real arrays.
    """

    inf, nan, pi, e = math.inf, math.nan, math.pi, math.e

    def __init__(self, dtype: Precision, binary: bool = False) -> None:
        self._real = FLOAT32 if dtype == "float32" else FLOAT64
        self._binary = binary
        """Whether the rows were booleans before they became floats."""

    def symbol(self, value: Node) -> Symbol:
        return Symbol(self, value, BOOL if value.boolean else self._real)

    def __getattr__(self, name: str) -> Any:
        if name in _DTYPES:
            return _DTYPES[name]
        if name in _COMPOSITE:
            return partial(_COMPOSITE[name], self)
        if name not in _UNARY and name not in _BINARY and name not in COMPOSED:
            raise TraceError(f"it uses xp.{name}, which cannot be traced")
        return partial(self.apply, name)

    def apply(self, name: str, *args: object) -> Symbol:
        """An elementwise function, with the kind of result that NumPy gives."""
        if name in COMPOSED:
            return self._composed(name, *args)
        if name.startswith("bitwise"):
            self._require_booleans(args)
            name = name.replace("bitwise", "logical")
        if len(args) != (1 if name in _UNARY else 2):
            raise TraceError(f"it gives xp.{name} {len(args)} arguments")
        value = (_UNARY if name in _UNARY else _BINARY)[name](*args)
        if name not in _KEEP_DTYPE and name not in _KEEP_INTEGERS:
            return self.symbol(value)
        dtype = self._promoted(*args)
        if dtype is BOOL and name == "add":
            raise AmbiguousError(
                "a custom measure adds two booleans, which NumPy reads as `or`; write p | q for that, or "
                "xp.astype(p, a.dtype) + q to count them"
            )
        if dtype is INT64 and name == "pow" and not is_nonnegative(as_real(args[1])):
            raise TraceError("it raises integers to a power that may be negative")
        if dtype is INT64 or (dtype is BOOL and name in _KEEP_INTEGERS):
            return self._integer(value)
        return Symbol(self, value, dtype)

    def _composed(self, name: str, *args: object) -> Symbol:
        reals = [self.symbol(as_real(argument)) for argument in args]
        value: Symbol = COMPOSED[name](self, *reals)
        if name not in ("round", "remainder", "floor_divide") or self._promoted(*args) is self._real:
            return value
        # Among integers, NumPy's division by 0 gives 0.
        return self._integer(self.where(reals[-1] == 0, 0, value).node)

    def _integer(self, whole: Node) -> Symbol:
        # Adding 0 turns -0 into 0, as integers have no -0.
        unsigned = constant(whole.label + 0) if whole.op == "constant" else node("add", whole, constant(0))
        return Symbol(self, unsigned, INT64)

    def _promoted(self, *args: object) -> DType:
        kinds = set(map(_kind, args))
        return self._real if "f" in kinds else INT64 if "i" in kinds else BOOL

    def _require_booleans(self, args: Sequence[object]) -> None:
        for argument in args:
            is_row = isinstance(argument, Symbol) and argument.node.op == "row"
            if (kind := _kind(argument)) == "i":
                raise TraceError("it uses &, |, ^ or ~ on integers")
            if kind == "f" and not (is_row and self._binary):
                raise BitsOfFloatsError(
                    "a custom measure uses &, |, ^ or ~ on floats; compare them first, as in "
                    "(a != 0) & (b != 0), or cast them with xp.astype(a, xp.int64)"
                )

    def finfo(self, dtype: object) -> Any:
        return np.finfo(name_of(dtype.dtype if isinstance(dtype, Symbol) else dtype))

    def astype(self, x: object, dtype: object, *, copy: bool = True) -> Symbol:
        name, kind = name_of(dtype), _kind(x)
        if not copy and isinstance(x, Symbol) and x.dtype == name:
            return x
        if name == "bool":
            return self.symbol(_as_boolean(x))
        if name == "int64":
            return self._integer(as_real(self.trunc(self.symbol(as_real(x))) if kind == "f" else x))
        if self._real == name or (kind == "b" and name in _DTYPES):
            return self.symbol(as_real(x))
        raise TraceError(f"it casts to {name}, and the work is in {self._real}")

    def asarray(
        self, x: object, dtype: object = None, *, copy: bool | None = None, device: object = None
    ) -> Symbol:
        return self.astype(x, self._promoted(x) if dtype is None else dtype, copy=bool(copy))

    def full_like(self, x: object, fill_value: object, *, dtype: object = None) -> Symbol:
        return self.astype(fill_value, self._promoted(x) if dtype is None else dtype)

    zeros_like, ones_like = partialmethod(full_like, fill_value=0), partialmethod(full_like, fill_value=1)

    def where(self, condition: object, yes: object, no: object) -> Symbol:
        chosen = node("where", _as_boolean(condition), as_real(yes), as_real(no))
        dtype = self._promoted(yes, no)
        return Symbol(self, node("ne", chosen, constant(0)) if dtype is BOOL else chosen, dtype)

    def reciprocal(self, x: Symbol) -> Symbol:
        if _kind(x) != "f":
            raise TraceError("it takes xp.reciprocal of integers or booleans")
        return 1 / x

    def clip(self, x: Symbol, min: Any = None, max: Any = None) -> Symbol:
        for bound, is_beyond in ((min, operator.lt), (max, operator.gt)):
            if bound is not None:
                # A bound that is NaN makes the result NaN.
                missing, beyond = bound != bound, is_beyond(x, bound)
                x = self.where(beyond if missing is False else beyond | missing, bound, x)
        return x

    def min(self, x: Symbol, *, axis: object = None, keepdims: object = False) -> Symbol:
        return self.astype(-self.max(-x, axis=axis, keepdims=keepdims), self._promoted(x))

    def _reduce(self, op: str, x: Symbol, *, axis: object = None, keepdims: object = False) -> Symbol:
        if axis != -1 or not keepdims or not as_node(x).wide:
            raise TraceError(f"xp.{op} can be traced only over the features, with axis=-1, keepdims=True")
        dtype = self._promoted(x)
        return Symbol(self, node(op, as_real(x)), INT64 if dtype is BOOL and op == "sum" else dtype)

    sum, max = partialmethod(_reduce, "sum"), partialmethod(_reduce, "max")
