"""Cutting leading axes into blocks, so that neither broadcasting nor encoding copies too much at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Namespace, namespace
from xpdist._base.spans import broadcast_window, ceil_div, length, spans
from xpdist._engines.pairs import Filter, Shape

# An operand that repeats along some axes and not others has to be copied. A block of this many bytes is
# work enough to hide the cost of a call, so copying more of it at once would gain nothing.
MOST_REPEATED_BYTES = 2**22


class Batches(NamedTuple):
    """Consecutive batches, which are also a box within the leading axes."""

    flat: slice
    box: tuple[slice, ...]

    @property
    def shape(self) -> Shape:
        return tuple(map(length, self.box))

    def of(self, array: Array, trailing: int) -> Array:
        """These batches of an array whose axes before the `trailing` ones broadcast to the leading axes."""
        own = self.box[len(self.box) - (array.ndim - trailing) :]
        return as_batches(broadcast_window(array, *own), self.shape, trailing)

    def of_filter(self, allow: Filter) -> Filter:
        return allow.map(lambda array: self.of(array, array.ndim - len(self.box)))


def as_batches(array: Array, lead: Shape, trailing: int = 2) -> Array:
    """`array` with its leading axes broadcast to `lead` and made into one, or one of length 1."""
    if array.ndim == trailing:
        return array[None, ...]
    xp, tail, count = namespace(array), tuple(array.shape[-trailing:]), math.prod(array.shape[:-trailing])
    if count not in (1, math.prod(lead)):
        array, count = xp.broadcast_to(array, (*lead, *tail)), math.prod(lead)
    return xp.reshape(array, (count, *tail))


def from_batches(xp: Namespace, array: Array, lead: Shape) -> Array:
    """A result with its one axis of batches as the leading axes `lead`."""
    if len(lead) == 1:
        return array
    # The gradient of indexing would be copied into an array of zeros, and that of squeezing is a view.
    if not lead and hasattr(array, "squeeze"):
        return array.squeeze(0)
    return xp.reshape(array, (*lead, *array.shape[1:]))


def own_batches(own: Shape, block: Shape) -> int:
    """How many batches an operand with the leading axes `own` has within a `block`."""
    return math.prod(map(min, own[::-1], block[::-1]))


def repeated_bytes(own: Shape, block: Shape, batch_bytes: int, room: int) -> int:
    """The share of `room` that broadcasting such an operand to a `block` takes."""
    if own_batches(own, block) in (1, math.prod(block)):
        return 0
    return math.prod(block) * batch_bytes * max(room // MOST_REPEATED_BYTES, 1)


def cut_batches(lead: Shape, scratch: Callable[[Shape], int], room: int) -> Iterator[Batches]:
    """Blocks whose `scratch`, a function of their shape, fits in `room`, unless they are single batches."""
    if 0 in lead or not lead or scratch(lead) <= room:
        yield Batches(slice(0, math.prod(lead)), tuple(slice(0, size) for size in lead))
        return

    def shape(axis: int, step: int) -> Shape:
        return (1,) * axis + (step,) + lead[axis + 1 :]

    axis = next((axis for axis in range(len(lead)) if scratch(shape(axis, 1)) <= room), len(lead) - 1)
    step, inner, first = room // max(ceil_div(scratch(shape(axis, 2)), 2), 1), lead[axis + 1 :], 0
    for outer in np.ndindex(lead[:axis]):
        for span in spans(lead[axis], step):
            index = (*(slice(i, i + 1) for i in outer), span, *(slice(0, size) for size in inner))
            yield Batches(slice(first, first := first + length(span) * math.prod(inner)), index)
