"""The boundary at which JAX's arrays, and those of a device with no float64, enter and leave a public call.

Everything inside may count on 64-bit types. These arrays are therefore worked on by the host: JAX's as NumPy
views of their memory, and the others as copies. Only what JAX is tracing, or holds on an accelerator, stays
in JAX, which is given 64-bit types for the length of the call. Results return in dtypes that their home has.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import numpy as np

from xpdist._base import jax_support
from xpdist._base.arrays import (
    Array,
    Device,
    F,
    Namespace,
    device_of,
    dtype_name,
    is_array,
    is_instance,
    is_symbolic,
    is_transformed,
    library,
    namespace,
    on_device_of,
    to_library,
    to_numpy,
)
from xpdist._base.handles import Findable
from xpdist._base.options import current_options, split_options
from xpdist._base.row_order import check_row_order

_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32"}
_NO_ARRAYS = frozenset((str, int, float, bool, type(None)))
# Whether this call is made of JAX's operations, and its integers will become int32 without being looked at.
NARROWS_RESULTS = ContextVar("xpdist narrows results", default=False)


class Home(NamedTuple):
    """Where such arrays come from, and where the results go."""

    xp: Namespace
    device: Device
    """None if JAX is tracing them."""

    @property
    def is_jax(self) -> bool:
        return library(self.xp) == "jax"

    @property
    def reaches_host(self) -> bool:
        return not self.is_jax or (self.device is not None and _platform(self.device) == "cpu")

    def lacks(self, dtype: str) -> bool:
        if dtype not in _NARROWER:
            return False
        return not jax_support.has_x64() if self.is_jax else dtype not in _dtypes(*self)

    def check_dtype(self, params: dict[str, Any]) -> None:
        """Raises if a call's options, or those of `config`, ask for a precision that is not to be had."""
        options = split_options({"dtype": params["dtype"]})[0] if "dtype" in params else None
        if current_options(options).dtype == "float64" and self.lacks("float64"):
            raise ValueError(f"dtype='float64' cannot be given, as {self._lacking()}, or leave dtype out")

    def _lacking(self) -> str:
        if self.is_jax:
            return "JAX has 64-bit types switched off; call jax.config.update('jax_enable_x64', True)"
        return f"{library(self.xp)} has no such type on {self.device}; move the rows to the CPU"

    def to_host(self, array: Array) -> Array:
        if library(self.xp) == "torch":
            # A tensor stays one, and so keeps its gradient.
            return array.cpu()
        # NumPy has no bfloat16 of its own, and many of its functions refuse JAX's.
        values = to_numpy(array)
        return values.astype(np.float32) if dtype_name(values.dtype) == "bfloat16" else values

    def from_host(self, array: Array) -> Array:
        """A result that the host has made, or that JAX has made with 64-bit types."""
        name, xp = dtype_name(array.dtype), namespace(array)
        if not name.startswith(("bool", "int", "uint", "float", "bfloat")):
            return array
        if self.lacks(name):
            if name != "float64" and xp is np and array.size:
                self._check_range(array, _NARROWER[name])
            with np.errstate(over="ignore"):
                array = xp.astype(array, getattr(xp, _NARROWER[name]))
        if not self.is_jax:
            return to_library(array, *self)
        if xp is not np:
            return array
        # This shares aligned memory. An array on the default device stays free to move, as JAX's own are.
        jax = sys.modules["jax"]
        placed = jax.device_put(array)
        is_elsewhere = isinstance(self.device, jax.Device) and device_of(placed) != self.device
        return jax.device_put(array, self.device) if is_elsewhere else placed

    def _check_range(self, array: Array, narrower: str) -> None:
        limits = np.iinfo(narrower)
        for value in (int(array.min()), int(array.max())):
            if not limits.min <= value <= limits.max:
                raise ValueError(
                    f"the result holds {value}, which is beyond {narrower}, and {self._lacking()}"
                )


def _platform(device: Device) -> str:
    """An array that is spread over several of JAX's devices has its sharding for a device."""
    return str(next(iter(getattr(device, "device_set", (device,)))).platform)


@functools.cache
def _dtypes(xp: Namespace, device: Device) -> frozenset[str]:
    return frozenset(xp.__array_namespace_info__().dtypes(device=device))


def _is_bits(value: Any) -> bool:
    return hasattr(type(value), "like") and hasattr(value, "packed")


def _array_in(rows: Any) -> Any:
    while isinstance(rows, list | tuple) and rows:
        rows = rows[0]
    return rows.packed if _is_bits(rows) else rows


def home_of(rows: Any) -> Home | None:
    """None for all rows that are worked on where they are, with nothing done at the boundary."""
    # Most calls that come here have tensors, and should lose no time.
    if is_instance(rows, "torch", "Tensor") and (rows.is_cpu or rows.is_cuda):
        return None
    rows = _array_in(rows)
    if type(rows) is np.ndarray or is_symbolic(rows):
        return None
    if not is_array(rows) or (name := library(xp := namespace(rows))) in ("numpy", "cupy", "dask"):
        return None
    home = Home(xp, device_of(rows))
    if name == "jax":
        return home
    return home if hasattr(xp, "__array_namespace_info__") and home.lacks("float64") else None


def mapped(convert: Callable[[Array], Array], value: Any, seen: dict[int, Any] | None = None) -> Any:
    """`value` with each array in it converted. An array that occurs twice is still one array afterwards."""
    seen = {} if seen is None else seen
    if type(value) in _NO_ARRAYS:
        return value
    if id(value) not in seen:
        seen[id(value)] = _mapped(functools.partial(mapped, convert, seen=seen), convert, value)
    return seen[id(value)]


def _mapped(inner: Callable[[Any], Any], convert: Callable[[Array], Array], value: Any) -> Any:
    if type(value) is dict:
        return {key: inner(each) for key, each in value.items()}
    if _is_bits(value):
        return value.like(inner(value.packed))
    if not isinstance(value, list | tuple):
        return convert(value) if is_array(value) else value
    if _NO_ARRAYS.issuperset(map(type, value)):
        return value
    items = list(map(inner, value))
    if not hasattr(value, "_fields"):
        return tuple(items) if isinstance(value, tuple) else items
    result = type(value)(*items)
    # The result of a search has further arrays beside its fields.
    for name, each in getattr(value, "__dict__", {}).items():
        setattr(result, name, inner(each) if is_array(each) else each)
    return result


def to_host(value: Any) -> Any:
    """`value` with all of the arrays in it that have a `Home` as the host's."""
    return mapped(lambda x: home.to_host(x) if (home := home_of(x)) and home.reaches_host else x, value)


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if not isinstance(value, list | tuple):
            yield value.packed if _is_bits(value) else value
        elif not _NO_ARRAYS.issuperset(map(type, value)):
            yield from _leaves(value)


def holds_tracers(*values: Any) -> bool:
    return is_transformed(*_leaves(values))


def stays_in_jax(home: Home, *values: Any) -> bool:
    """Whether a call with these arguments must be made of JAX's operations."""
    if not home.is_jax:
        return False
    if not home.reaches_host:
        return True
    # A function, a measure or an index may hold an array that is being traced.
    return jax_support.is_tracing() and (
        holds_tracers(*values) or any(callable(each) or isinstance(each, Findable) for each in values)
    )


def in_jax(home: Home, name: str, work: Callable[[], Any]) -> Any:
    token = NARROWS_RESULTS.set(NARROWS_RESULTS.get() or home.lacks("int64"))
    try:
        with jax_support.with_x64():
            result = work()
    except jax_support.unknown_value_errors() as error:
        raise TypeError(
            f"{name}() must read values that JAX is tracing, as its steps or the shape of its result depend "
            "on them, so it cannot run like this under jit, vmap or grad. Call it outside the transform, fit "
            "any measure or transform there, and keep k, bounds and options constant. knn() with radius= is "
            "a within() of fixed shape."
        ) from error
    finally:
        NARROWS_RESULTS.reset(token)
    return mapped(home.from_host, result)


def hosted(*operands: str, resident: bool = False) -> Callable[[F], F]:
    """Marks a public call whose rows are the parameters `operands`, by default its first.

    If a call brings none, the `_home` and `_storage` of a method's object say where its `resident` rows are.
    As this is where a call's arguments are seen together, pandas' labels of rows are compared here too.
    """

    def decorate(function: F) -> F:
        parameters = inspect.signature(function).parameters
        by_position = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        places = [
            (name, by_position.index(name) if name in by_position else sys.maxsize)
            for name in operands or by_position[:1]
        ]
        (first_name, first_place), (last_name, last_place) = places[0], places[-1]
        takes_options = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            first = args[first_place] if first_place < len(args) else kwargs.get(first_name)
            last = args[last_place] if last_place < len(args) else kwargs.get(last_name)
            if type(first) is np.ndarray and (last is None or type(last) is np.ndarray):
                return function(*args, **kwargs)
            if hasattr(type(first), "iloc") or hasattr(type(last), "iloc"):
                corpus = None if resident else first if last is None else last
                check_row_order(first, corpus, dict(zip(by_position, args, strict=False)) | kwargs)
            is_own = resident and first is None
            if "cupy" in sys.modules and not is_symbolic(None):
                array = args[0]._storage if is_own else _array_in(first)
                if is_instance(array, "cupy", "ndarray"):
                    with on_device_of(array):
                        return function(*args, **kwargs)
            home = args[0]._home if is_own else home_of(first)
            if home is None or is_symbolic(None):
                return function(*args, **kwargs)
            if takes_options:
                home.check_dtype(kwargs)
            if stays_in_jax(home, *args, *kwargs.values()):
                return in_jax(home, function.__name__, lambda: function(*args, **kwargs))
            others = (args[place] if place < len(args) else kwargs.get(name) for name, place in places[1:])
            if any(other is not None and home_of(other) != home for other in others):
                # The call itself says that its operands are in two places.
                return function(*args, **kwargs)
            host_args, host_kwargs = to_host((args, kwargs))
            result = mapped(home.from_host, function(*host_args, **host_kwargs))
            if (out := kwargs.get("out")) is None:
                return result
            out[...] = result
            return out

        return cast(F, wrapper)

    return decorate
