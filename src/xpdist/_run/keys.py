"""The keys under which calls are cached: all that decides how a call runs, but the values of its rows.

Reading arguments and binding a measure take longer than a small call's arithmetic. They do not depend on the
numbers of rows, so a loop over groups of any sizes shares one `Call`, under the key of their family.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from xpdist._base.arrays import Signature, is_cheap_to_read, is_trained, signature, to_numpy
from xpdist._base.options import OPTIONS
from xpdist._inputs.bits import Bits
from xpdist._measures.base import Measure

Key: TypeAlias = tuple[Any, ...]
"""The signatures of two operands, of which the second may be (), and then all the rest."""

_SIMPLE = frozenset((str, int, float, bool, type(None)))
# Longer parameters would take too long to compare, and too much memory to hold on to.
MOST_VALUES = 2**13


def key_of(request: Hashable, x: Any, y: Any, metric: Any, params: dict[str, Any]) -> Key | None:
    """None if the arguments have to be read in full each time. `y` may be None."""
    first = signature(x) or _of_bits(x)
    second = () if y is None else signature(y) or _of_bits(y)
    if first is None or second is None:
        return None
    if metric is None or type(metric) is str:
        if not params:
            return first, second, request, metric, OPTIONS.get()
        values = _contents(params.values())
    elif isinstance(metric, Measure):
        held = () if metric.sealed else [getattr(metric, name) for name in metric.info.parameters]
        values = _contents([*held, *params.values()])
    else:
        return None
    return None if values is None else (first, second, request, metric, OPTIONS.get(), *params, values)


def family_of(key: Key | None) -> Hashable:
    """The key without its numbers of rows."""
    return key and (_any_count(key[0]), key[1] and _any_count(key[1]), key[2:])


def _any_count(operand: Signature) -> Hashable:
    shape = operand[0]
    return len(shape), shape[:-2], shape[-1:], operand[1:]


def _of_bits(x: Any) -> Signature | None:
    if type(x) is not Bits or (packed := signature(x.packed)) is None:
        return None
    return x.shape, x.bitorder, x.fps_type, *packed[1:]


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
            if (form := signature(value)) is None or is_trained(value) or not is_cheap_to_read(value):
                return None
            if (host := to_numpy(value)).size > MOST_VALUES:
                return None
            found += form, host.tobytes()
    return tuple(found)
