"""The user's own measure."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    Precision,
    contiguous,
    copied,
    device_of,
    is_array,
    library,
    namespace,
    plain_arithmetic,
    to_library,
    to_numpy,
)
from xpdist._base.pickling import picklable
from xpdist._base.recomputing import as_it_is_now
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._ir.formula import Formula
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, constant, node
from xpdist._ir.tracing import AmbiguousError, BitsOfFloatsError, TraceError, Tracer, as_real, name_of
from xpdist._measures.base import Binding, Measure, MeasureInfo, Setting, on_numbers
from xpdist._measures.capture import traced, traced_formula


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
    check_function("term", term, "xp", "a", "b")
    if finish is not None:
        check_function("finish", finish, "xp", "total")
    if not isinstance(fold, str) or fold not in FEATURE_REDUCTIONS:
        raise ValueError(f"fold must be 'sum' or 'max', not {fold!r}; for a mean, divide the sum in finish")
    return Custom(term, finish, fold)


def check_function(name: str, function: Any, *arguments: str) -> None:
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


@picklable("custom")
@dataclass(frozen=True, eq=False)
class Custom(Measure):
    info = MeasureInfo("custom", "finish(fold(term(x, y)))", range=(-math.inf, math.inf), symmetric=False)

    term: Callable[..., Any]
    finish: Callable[..., Any] | None
    fold: str

    def bind(self, setting: Setting) -> Binding:
        try:
            return replace(on_numbers(traced_formula(self._graph, setting), setting), lasting=False)
        except AmbiguousError:
            raise
        except BitsOfFloatsError as error:
            if not all(map(_holds_integers, setting.operands)):
                raise TypeError(str(error)) from None
            formula = self._untraced(setting, "it uses &, |, ^ or ~ on rows of integers", "int64")
            return Binding(formula, lambda rows: contiguous(rows.storage), lasting=False)
        except Exception as error:
            # Whatever fails on symbols may work on arrays. If it does not, the user sees that error.
            reason = f"tracing it raised {type(error).__name__}: {error}"
            reason = str(error) if isinstance(error, TraceError) else reason
        return replace(on_numbers(self._untraced(setting, reason, setting.dtype), setting), lasting=False)

    def _untraced(self, setting: Setting, reason: str, row_dtype: str) -> Formula:
        if not vars(self).get("_separates_pairs"):
            self._require_separate_pairs(setting, row_dtype)
        now = replace(self, term=as_it_is_now(self.term), finish=as_it_is_now(self.finish))
        return Formula(partial(now._on_arrays, setting.dtype), symmetric=False, untraceable=reason)

    def _require_separate_pairs(self, setting: Setting, row_dtype: str) -> None:
        """Raises if a pair's value depends on the other pairs that the functions are given with it."""
        # Four pairs, of which some have only values below 1, as the functions may need.
        sample = np.random.default_rng(0).random((2, 2, 2, setting.width)) * [[1], [9]]
        a, b = (to_library(rows.astype(row_dtype), setting.xp, setting.device) for rows in sample)

        def values(pairs: Iterable[tuple[Array, Array]]) -> Array | None:
            try:
                found = [self._on_arrays(setting.dtype, setting.xp, *pair) for pair in pairs]
                return np.concatenate([to_numpy(each).ravel() for each in found])
            except Exception:
                return None

        with plain_arithmetic(setting.xp, setting.device), np.errstate(all="ignore"):
            together = values([(a, b)])
            alone = values((a[i, j, :], b[i, j, :]) for i, j in np.ndindex(2, 2))
        # If both fail, the sample may be outside the functions' domain. Any other error will come again.
        if together is None and alone is None:
            return
        if together is None or alone is None or not np.allclose(together, alone, 1e-3, 1e-5, equal_nan=True):
            raise ValueError(
                "a custom measure must be elementwise, but this one treats a pair differently when it sees "
                "many pairs at once; reduce only with axis=-1, keepdims=True, count the features with "
                "a.shape[-1], and use xp.where in place of `if`"
            )
        object.__setattr__(self, "_separates_pairs", True)

    def may_use_tensors(self) -> bool:
        """Whether the functions take a torch tensor from around them, or cannot be traced to tell."""
        used: list[Array] = []

        def capture(array: Array) -> Node:
            used.append(array)
            return node("feature_param", label="any")

        try:
            traced(self._graph, Tracer("float64", binary=True), capture)
        except Exception:
            return True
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

    def _on_arrays(self, dtype: Precision, xp: Namespace, a: Array, b: Array) -> Array:
        shape = tuple(xp.broadcast_arrays(a, b)[0].shape)
        convert = partial(to_library, xp=xp, device=device_of(a), dtype=getattr(xp, dtype))

        def folded(term: Any) -> Array:
            fold = xp.max if self.fold == "max" and shape[-1] else xp.sum
            return fold(_spread("term", term, shape, convert), axis=-1, keepdims=True)

        # The copies keep an update in place, such as `a -= 1`, away from the caller's rows.
        return _spread("finish", self._value(xp, copied(a), copied(b), folded), (*shape[:-1], 1), convert)


def _holds_integers(rows: Rows) -> bool:
    return isinstance(rows, ArrayRows) and (rows.binary or "int" in name_of(rows.storage.dtype))


def _spread(name: str, result: Any, shape: tuple[int, ...], convert: Callable[[Any], Array]) -> Array:
    """What a user's function returned, converted and with that shape."""
    if not is_array(result) and not isinstance(result, int | float):
        raise TypeError(f"{name} must return an array, not {type(result).__name__}")
    array = convert(result)
    # A function written for one pair of vectors would give one number for a whole tile of pairs.
    fits = array.ndim == len(shape) and array.shape[-1] == shape[-1]
    if not fits or any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"{name} must be elementwise, but it gave shape {tuple(array.shape)} where {shape} was due; "
            "it sees many pairs at once, and the fold over the features is done for you"
        )
    return namespace(array).broadcast_to(array, shape)
