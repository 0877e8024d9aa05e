"""What torch.compile traces in place of `reduce`.

An operator cannot take a function, so the kernel is run on stand-ins that record its steps as text. The
tensors and numbers that it uses become arguments of the operator, which runs the steps as a kernel again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from xpdist._base.handles import PUBLIC, findable
from xpdist._run.terms import check_op
from xpdist._torch.compiling import _outside_the_graph, traced_call

_WORDS = {"True": True, "False": False, "None": None}
_BINARY = ("add", "sub", "mul", "truediv", "pow", "and_", "or_", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# For an operator with a tensor on one side, the compiler calls a function that has one of these names.
_REFLECTED = {"__rsub__": "sub", "__rdiv__": "truediv", "__rpow__": "pow"}
_OPERATORS = {
    spelling.format(name.strip("_")): name
    for name in (*_BINARY, *_COMPARISONS)
    for spelling in ("{}", "{}_", "__{}__", "bitwise_{}")
} | {"div": "truediv", **_REFLECTED}
_DTYPES = ("bool", "int64", "float32", "float64")


class _Recorder:
    """The kernel's `xp`. A step is "owner.name operand keyword=operand", and its operands are words.

    Those are "step0" for the pairs' values and "step1" for the first step's result, "kernel0" for the first
    of the `arguments`, and `_WORDS`.
    """

    inf, nan, pi, e = math.inf, math.nan, math.pi, math.e

    def __init__(self) -> None:
        self.steps: list[str] = []
        self.arguments: dict[str, Any] = {}

    def word(self, value: Any) -> str:
        if isinstance(value, _Value):
            return value.word
        if value is None or isinstance(value, bool):
            return str(value)
        if not isinstance(value, (torch.Tensor, int, float, torch.SymInt, torch.SymFloat)):
            raise TypeError("an operator takes only tensors and numbers")
        name = f"kernel{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def step(self, function: str, *args: Any, **keywords: Any) -> _Value:
        words = [self.word(each) for each in args] + [f"{key}={self.word(keywords[key])}" for key in keywords]
        self.steps.append(" ".join([function, *words]))
        return _Value(self, f"step{len(self.steps)}")

    def __getattr__(self, name: str) -> Any:
        return self.step(f"dtype.{name}") if name in _DTYPES else partial(self.step, f"xp.{name}")


def _operator(name: str, swap: bool = False) -> Callable[..., _Value]:
    def method(self: _Value, *others: Any) -> _Value:
        return self.recorder.step(f"operator.{name}", *((*others, self) if swap else (self, *others)))

    return method


class _Value:
    def __init__(self, recorder: _Recorder, word: str) -> None:
        self.recorder, self.word = recorder, word

    @property
    def dtype(self) -> _Value:
        return self.recorder.step("value.dtype", self)

    __add__, __sub__, __mul__, __truediv__, __pow__, __and__, __or__, __xor__ = map(_operator, _BINARY)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__, __rand__, __ror__, __rxor__ = map(
        partial(_operator, swap=True), _BINARY
    )
    __iadd__, __isub__, __imul__, __itruediv__ = map(_operator, ("iadd", "isub", "imul", "itruediv"))
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("neg", "pos", "abs", "invert"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, _COMPARISONS)  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Value:
        """Without this, the compiler would not try our reflection of a tensor's operator."""
        # The compiler can compare a function's name, but not look it up.
        found = [name for name in _OPERATORS if function.__name__ == name]
        if not found or kwargs or len(args) != 2:
            raise TypeError("an operator takes no kernel that calls torch on the pairs' values")
        left, right = args[::-1] if found[0] in _REFLECTED else args
        recorder = (left if isinstance(left, _Value) else right).recorder
        return recorder.step(f"operator.{_OPERATORS[found[0]]}", left, right)

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch on its data")


def traced_reduce(kernel: Any, given: dict[str, Any]) -> Any:
    check_op(given["op"], kernel, given["values"], given["by"], given["similarity"])
    if kernel is None:
        return traced_call("recorded_reduce", given)
    recorder = _Recorder()
    try:
        last = recorder.word(kernel(recorder, _Value(recorder, "step0")))
    except (TypeError, AttributeError):
        return _outside_the_graph("reduce", {**given, "kernel": kernel})
    steps = ";".join([*recorder.steps, last])
    return traced_call("recorded_reduce", {**given, "steps": steps, **recorder.arguments})


@findable
def recorded_reduce(steps: str | None = None, **given: Any) -> Any:
    """`reduce`, with a kernel that a `_Recorder` has seen."""
    arguments = {key: given.pop(key) for key in list(given) if key.startswith("kernel")}

    def kernel(xp: Any, values: Any) -> Any:
        assert steps is not None
        known, (*lines, last) = {"step0": values, **_WORDS, **arguments}, steps.split(";")
        for number, line in enumerate(lines, 1):
            function, *words = line.split()
            owner, name = function.split(".")
            args = [known[word] for word in words if "=" not in word]
            keywords = {key: known[word] for key, _, word in (each.partition("=") for each in words) if word}
            found = getattr(args[0] if owner == "value" else operator if owner == "operator" else xp, name)
            known[f"step{number}"] = found(*args, **keywords) if owner in ("operator", "xp") else found
        return known[last]

    return PUBLIC["reduce"](kernel=None if steps is None else kernel, **given)
