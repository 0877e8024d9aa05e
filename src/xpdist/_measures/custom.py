"""The user's own measure."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from xpdist._base.arrays import Array, Namespace, copied, device_of, is_array, library, namespace, to_library
from xpdist._ir.formula import Formula
from xpdist._ir.nodes import FOLDS, ROW_A, ROW_B, Node, constant, node
from xpdist._ir.tracing import CAPTURE, TraceError, Tracer, as_real
from xpdist._measures.base import Binding, Measure, MeasureInfo, Setting, on_numbers
from xpdist._measures.capture import traced_formula


def custom(
    term: Callable[..., Any], finish: Callable[..., Any] | None = None, fold: Literal["sum", "max"] = "sum"
) -> Measure:
    """A measure of your own, ``finish(xp, fold(term(xp, a, b)))``, which runs in the same fused kernels.

    The functions are read anew at each call, so they may use numbers, and arrays with one value a feature,
    that you change in between. If they cannot be traced they run portably, and `explain` says why.

    Parameters
    ----------
    term
        ``term(xp, a, b)``: elementwise in the features `a` and `b` of two rows, where `xp` is an Array API
        namespace. It may return a tuple, whose members are folded separately.
    finish
        ``finish(xp, total)``: elementwise in the folded term, or in a tuple of them.
    fold
        ``"sum"`` or ``"max"``, over the features.

    Examples
    --------
    >>> lorentzian = xd.custom(lambda xp, a, b: xp.log1p(xp.abs(a - b)))
    >>> xd.cdist([[0, 0]], [[0, 0], [1, 3]], lorentzian).round(3)
    array([[0.   , 2.079]])
    """
    _check_function("term", term, "xp", "a", "b")
    if finish is not None:
        _check_function("finish", finish, "xp", "total")
    if not isinstance(fold, str) or fold not in FOLDS:
        raise ValueError(f"fold must be 'sum' or 'max', not {fold!r}; for a mean, divide the sum in finish")
    return Custom(term, finish, fold)


def _check_function(name: str, function: Any, *arguments: str) -> None:
    form = f"{name} must be a function {name}({', '.join(arguments)})"
    # A ufunc would take its last argument for the array to write into.
    if not callable(function) or isinstance(function, np.ufunc):
        raise TypeError(f"{form}, not {function!r}")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise TypeError(
            f"{form}, not one that takes {inspect.signature(function)}; xp is the array namespace"
        ) from None
    except ValueError:
        # Some compiled functions have no signature to check.
        return


@dataclass(frozen=True, eq=False)
class Custom(Measure):
    info = MeasureInfo("custom", "finish(fold(term(x, y)))", range=(-math.inf, math.inf), symmetric=False)

    term: Callable[..., Any]
    finish: Callable[..., Any] | None
    fold: str

    def bind(self, setting: Setting) -> Binding:
        try:
            formula = traced_formula(self._graph, setting)
        except Exception as error:
            # Whatever fails on symbols may work on arrays. If it does not, the user sees that error.
            reason = f"tracing it raised {type(error).__name__}: {error}"
            reason = str(error) if isinstance(error, TraceError) else reason
            formula = Formula(self._on_arrays, symmetric=False, untraceable=reason)
        return replace(on_numbers(formula, setting), lasting=False)

    def may_use_tensors(self) -> bool:
        """Whether the functions take a torch tensor from around them, or cannot be traced to tell."""
        used: list[Array] = []

        def capture(array: Array) -> Node:
            used.append(array)
            return node("column", label="any")

        token = CAPTURE.set(capture)
        try:
            self._graph(Tracer("float64"))
        except Exception:
            return True
        finally:
            CAPTURE.reset(token)
        return any(library(namespace(array)) == "torch" for array in used)

    def _value(self, xp: Namespace, a: Array, b: Array, folded: Callable[[Any], Array]) -> Any:
        terms = self.term(xp, a, b)
        if not isinstance(terms, tuple | list):
            return folded(terms) if self.finish is None else self.finish(xp, folded(terms))
        if self.finish is None:
            raise TypeError(f"term returns {len(terms)} values, so finish(xp, totals) must make one of them")
        return self.finish(xp, tuple(map(folded, terms)))

    def _graph(self, xp: Tracer) -> Node:
        # Selecting between two copies of a value spreads it over the pairs without changing it.
        everywhere = node("lt", ROW_A, ROW_B)

        def folded(term: Any) -> Array:
            real = as_real(term)
            return xp.symbol(node(self.fold, real if real.wide else node("where", everywhere, real, real)))

        value = as_real(self._value(xp, xp.symbol(ROW_A), xp.symbol(ROW_B), folded))
        if value.wide:
            raise TraceError("finish gives one value a feature")
        each_pair = node("lt", node("sum", node("real", everywhere)), constant(0.0))
        return value if len(value.sides) == 2 else node("where", each_pair, value, value)

    def _on_arrays(self, xp: Namespace, a: Array, b: Array) -> Array:
        shape = tuple(xp.broadcast_arrays(a, b)[0].shape)

        def folded(term: Any) -> Array:
            fold = xp.max if self.fold == "max" and shape[-1] else xp.sum
            return fold(_spread("term", term, shape, a), axis=-1, keepdims=True)

        # The copies keep an update in place, such as `a -= 1`, away from the caller's rows.
        return _spread("finish", self._value(xp, copied(a), copied(b), folded), (*shape[:-1], 1), a)


def _spread(name: str, result: Any, shape: tuple[int, ...], like: Array) -> Array:
    """What a user's function returned, in the library and dtype of `like` and with that shape."""
    if not is_array(result) and not isinstance(result, int | float):
        raise TypeError(f"{name} must return an array, not {type(result).__name__}")
    xp = namespace(like)
    array = to_library(result, xp, device_of(like), like.dtype)
    # A function written for one pair of vectors would give one number for a whole tile of pairs.
    fits = array.ndim == len(shape) and array.shape[-1] == shape[-1]
    if not fits or any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"{name} must be elementwise, but it gave shape {tuple(array.shape)} where {shape} was due; "
            "it sees many pairs at once, and the fold over the features is done for you"
        )
    return xp.broadcast_to(array, shape)
