"""Refusing values for which a measure is not defined, where looking at them needs no wait for a GPU."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import Array, Namespace, detached, is_cheap_to_read, namespace, to_numpy
from xpdist._inputs.rows import Rows
from xpdist._measures.arithmetic import largest
from xpdist._measures.base import Binding


def value_below(values: Array, least: float) -> float | None:
    """The lowest of `values`, if that is below `least` and cheap to find. NaN is passed over."""
    if not math.prod(values.shape) or not is_cheap_to_read(values):
        return None
    if namespace(values).min(detached(values)) >= least:
        return None
    lowest = float(np.fmin.reduce(to_numpy(values), axis=None))
    return lowest if lowest < least else None


def without_negatives(binding: Binding, metric: str, way_out: str) -> Binding:
    def encode(rows: Rows) -> Array:
        values = binding.encode(rows)
        if (lowest := value_below(values, 0)) is not None:
            raise ValueError(
                f"{rows.name} holds {lowest:g}, but {metric} takes no negative values; {way_out}"
            )
        return values

    return replace(binding, encode=encode)


def has_negative(xp: Namespace, a: Array) -> Array:
    """For a formula, which must give NaN for the rows that could not be checked."""
    return largest(xp, -a) > 0
