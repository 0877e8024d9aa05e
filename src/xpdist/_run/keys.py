"""All that decides how a call is run, as a key that is quick to make and to compare."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from xpdist._base.arrays import Signature, is_cheap_to_read, is_trained, signature, to_numpy
from xpdist._base.options import current_options
from xpdist._inputs.bits import Bits
from xpdist._measures.base import Measure

Shape: TypeAlias = tuple[int, ...]
Key: TypeAlias = tuple[Any, ...]
"""The signatures of two operands, of which the second may be (), and then all the rest."""

_SIMPLE = frozenset((str, int, float, bool, type(None)))
# Longer parameters would take too long to compare, and too much memory to hold on to.
MOST_VALUES = 2**13


def key_of(call: Hashable, x: Any, y: Any, metric: Any, params: dict[str, Any]) -> Key | None:
    """None if it takes more than a glance at the arguments to tell."""
    first = signature(x) or _of_bits(x)
    second = () if y is None else signature(y) or _of_bits(y)
    if first is None or second is None or call is None:
        return None
    if metric is None or type(metric) is str:
        if not params:
            return first, second, call, metric, current_options()
        values = _contents(params.values())
    elif isinstance(metric, Measure):
        held = () if metric.sealed else [getattr(metric, name) for name in metric.info.parameters]
        values = _contents([*held, *params.values()])
    else:
        return None
    return None if values is None else (first, second, call, metric, current_options(), *params, values)


def nearest_request(k: Any, similarity: Any, pad: Any) -> Hashable:
    """The `call` of a search for the k nearest. None has other types checked each time."""
    return ("knn", k, similarity, pad) if type(k) is int and type(similarity) is type(pad) is bool else None


def shapes_in(key: Key) -> list[Shape]:
    return [key[0][0], key[1][0]] if key[1] else [key[0][0]]


def family_of(key: Key) -> Hashable:
    """The key without its numbers of rows."""
    return _any_count(key[0]), key[1] and _any_count(key[1]), key[2:]


def _any_count(operand: Signature) -> Hashable:
    shape = operand[0]
    return len(shape), shape[:-2], shape[-1:], operand[1:]


def _of_bits(x: Any) -> Signature | None:
    if type(x) is not Bits or (packed := signature(x.packed)) is None:
        return None
    return x.shape, x.bitorder, *packed[1:]


def _contents(values: Iterable[Any]) -> Hashable:
    """The values as they are now, or None if one is not a plain number or a few of them."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SIMPLE or isinstance(value, np.number):
            # True equals 1, but only one of them is a number here.
            found += kind, value
        elif kind is list or kind is tuple:
            if len(value) > MOST_VALUES or not _SIMPLE.issuperset(kinds := frozenset(map(type, value))):
                return None
            found += kinds, tuple(value)
        else:
            if (form := signature(value)) is None or is_trained(value):
                return None
            if (
                not is_cheap_to_read(value)
                or (host := to_numpy(value)).size > MOST_VALUES
                or host.dtype.hasobject
            ):
                return None
            found += form, host.tobytes()
    return tuple(found)
